"""Concurrent compilation of a job's kernels.

In sequence they take half a second longer on a CPU. An accelerator needs a program for each size
that the buffers shrink to, and each takes seconds.
"""

from collections.abc import Hashable

import jax
import numpy as np

from jaxcart.cache.kernel import CachedKernel
from jaxcart.growth.features.layout import PreparedBlock
from jaxcart.growth.job import GrowthJob
from jaxcart.kernels.growth import allocation, steps
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.splitters.interface import KernelConfig
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.threads import map_threads

type _Call = tuple[CachedKernel, tuple[object, ...]]  # a kernel and its arguments

_precompiled_keys: set[Hashable] = set()


def precompile_kernels(
    job: GrowthJob, inputs: GrowthInputs, block: PreparedBlock, is_single_call: bool, n_threads: int
) -> None:
    """Load or compile on `n_threads` the kernels that a driver will call for `job`.

    `inputs` and `block` supply the argument shapes.
    """
    config, sizes, layout = job.config, job.workspace_sizes, job.layout
    shapes = job.row_capacity, inputs.weight is None, inputs.seed.shape, layout.buffer_capacity
    root_config = config.fit_to_roots(int(np.sum(inputs.n_included)))
    key = config, root_config, sizes, shapes, layout.n_blocks, is_single_call, block.device
    is_placed = isinstance(block.features.first_feature, jax.Array)
    if key in _precompiled_keys or (is_placed and layout.n_blocks > 1):  # perhaps on many devices
        return
    if job.n_search_threads > 1:  # whose search has arguments that only its driver creates
        return
    with use_kernel_settings():
        calls = _list_calls(job, root_config, inputs, block, is_single_call)
    if is_placed:  # a program also depends on the device of its arguments
        calls = [(kernel, _place_arguments(args, block)) for kernel, args in calls]
    map_threads(lambda call: call[0].precompile(*call[1]), calls, n_threads)
    _precompiled_keys.add(key)


def _place_arguments(arguments: tuple[object, ...], block: PreparedBlock) -> tuple[object, ...]:
    """Return `arguments` with each array as an abstract one on the device of `block`."""

    def place_array(array: object) -> object:
        if not isinstance(array, np.ndarray | jax.ShapeDtypeStruct):
            return array
        is_weak, sharding = getattr(array, "weak_type", False), block.features.n_features.sharding
        return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=is_weak, sharding=sharding)

    return jax.tree.map(place_array, arguments)


def _list_calls(
    job: GrowthJob,
    root_config: KernelConfig,
    inputs: GrowthInputs,
    block: PreparedBlock,
    is_single_call: bool,
) -> list[_Call]:
    """Return the calls that the driver makes for `job`, whose first level has `root_config`."""
    config, sizes, columns, features = job.config, job.workspace_sizes, *block[1:]
    min_decrease = np.zeros(inputs.seed.shape)
    if is_single_call:
        return [(steps.grow_tree, (config, sizes, inputs, columns, features, min_decrease))]
    calls: list[_Call] = [(allocation.initialize_growth, (config, sizes, inputs, columns))]
    state, workspace, best = allocation.initialize_growth.eval_shape(config, sizes, inputs, columns)
    if job.layout.n_blocks > 1:
        best_splits = [best] * job.layout.n_blocks
        return [
            (steps.compute_node_statistics, (config, (features.monotonic, min_decrease), state)),
            (
                steps.apply_splits,
                (config, (features, best_splits, min_decrease), (state, workspace)),
            ),
            (steps.find_best_splits, (config, (state, features), (workspace, best))),
            (allocation.allocate_workspace, (config, sizes, state, columns)),
            *calls,
        ]
    if root_config != config:
        calls.append((steps.drop_zero_weight_rows, (config, state, workspace.columns)))
    level_calls: list[_Call] = []
    for level_config in _list_level_configs(job, root_config):
        if level_config != config:
            calls.append((allocation.shrink_buffers, (level_config, state)))
            state, new_workspace, best = allocation.shrink_buffers.eval_shape(level_config, state)
            workspace = config.splitter.restore_columns(new_workspace, workspace)
        arguments = level_config, (features, min_decrease, np.int64(0)), (state, workspace, best)
        level_calls.append((steps.grow_levels, arguments))
    return level_calls + calls  # the slowest first


def _list_level_configs(job: GrowthJob, root_config: KernelConfig) -> list[KernelConfig]:
    """Return `root_config`, and all smaller sizes if no limit ends the growth of `job` early."""
    configs, n_rows = [root_config], job.layout.n_rows
    if job.params.get_max_depth(n_rows) >= n_rows - 1 and not job.params.max_leaf_nodes:
        while n_remaining_rows := configs[-1].backend.shrink_threshold:
            configs.append(configs[-1].shrink_to_fit(n_remaining_rows))
    return configs
