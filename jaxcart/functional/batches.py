"""Growth of a batch of trees in one JAX program, with no step on the host."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxcart.cache import cached_jit
from jaxcart.functional.arguments import FitOptions
from jaxcart.functional.float32_rows import SortedValues, adjust_float32_thresholds
from jaxcart.functional.limits import Limits
from jaxcart.functional.packing import TreeArrays, pack_trees
from jaxcart.functional.pruning import prune_batch
from jaxcart.growth.features.layout import BlockLayout
from jaxcart.growth.features.sorting import sort_targets
from jaxcart.growth.job import GrowthJob, compute_row_limits
from jaxcart.growth.profile import DatasetProfile
from jaxcart.growth.strategy import (
    SplitterName,
    StrategyOverrides,
    Workload,
    choose_batch_size,
    choose_strategy,
    record_strategy,
)
from jaxcart.growth.targets import TargetBatch, scale_targets
from jaxcart.kernels.backends import ParallelBackend
from jaxcart.kernels.criteria import WeightProperties, create_split_evaluator
from jaxcart.kernels.growth import allocation, steps
from jaxcart.kernels.primitives.loops import COMPILER_OPTIONS
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.interface import SearchConfig
from jaxcart.kernels.state import FeatureBlock, GrowthLimits
from jaxcart.runtime.devices import Device

# A tree of at most this depth gains too little from smaller buffers to pay for compiling them.
MAX_FIXED_BUFFER_DEPTH = 12


@dataclass(frozen=True)
class BatchConfig:
    """The static argument of `grow_batch`."""

    options: FitOptions
    search_config: SearchConfig
    splitter: SplitterName
    is_weighted: bool
    n_features_with_missing: int  # but not which ones: static arguments are written to disk


class BatchPlan(NamedTuple):
    """How a stack of trees grows: in equal batches, which share one program."""

    config: BatchConfig
    layout: BlockLayout
    is_parallel: bool  # whether the backend is
    # (batch, tree). The last tree is repeated to fill the last batch.
    tree_indices: NDArray[np.intp]


def plan_batches(
    options: FitOptions,
    profile: DatasetProfile,
    n_trees: int,
    weight_properties: WeightProperties | None,
    device: Device,
    overrides: StrategyOverrides,
) -> BatchPlan:
    """Return how to grow `n_trees` trees on `device`. Raises MemoryError if a batch cannot fit."""
    params, n_classes = options.params, None if options.n_classes is None else [options.n_classes]
    n_batches = -(-n_trees // choose_batch_size(profile, params, [device], overrides))
    batch_size, is_weighted = -(-n_trees // n_batches), weight_properties is not None
    evaluator = create_split_evaluator(params.criterion, n_classes, 1, False, weight_properties)
    workload = Workload(evaluator, batch_size, is_weighted, is_traced=True)
    strategy = choose_strategy(profile, params, workload, [device], 1, overrides)
    record_strategy(strategy, profile)
    job = GrowthJob.create(profile, params, evaluator, strategy, device)
    job.require_memory([device], include_features=True)
    growth_options = options._replace(has_leaf_limit=False, has_alpha=False)  # one program for all
    n_with_missing = int(profile.has_missing_values.sum())
    return BatchPlan(
        BatchConfig(growth_options, job.search_config, job.splitter, is_weighted, n_with_missing),
        job.layout,
        strategy.backend == "parallel",
        np.arange(n_batches * batch_size).clip(max=n_trees - 1).reshape(n_batches, batch_size),
    )


@cached_jit(static_argnums=0, compiler_options=COMPILER_OPTIONS)
def grow_batch(
    batch_config: BatchConfig,
    data: tuple[Array, SortedColumns | None, FeatureBlock],
    y: Array,
    weight: Array | None,
    seeds: Array,
    limits: Limits,
) -> tuple[TreeArrays, Array]:
    """Grow a tree for each of the (tree,) `seeds`, on the (tree, row) float64 `y` and `weight`.

    `data` is the (row, feature) matrix, with the sorted columns and tables of its single block.
    `limits` have shape (tree, setting), and the trees grow as deep as the deepest setting needs.
    Returns the result of `pack_trees`.
    """
    (X, columns, features), search_config = data, batch_config.search_config
    params, evaluator = batch_config.options.params, search_config.evaluator
    (n_trees, n_rows), is_parallel = y.shape, isinstance(search_config.backend, ParallelBackend)
    if weight is not None:
        y = jnp.where(weight > 0, y, 0)
    scaled = scale_targets(evaluator, batch_config.is_weighted, y[..., None], weight)
    targets = TargetBatch(evaluator, scaled)
    sorted_y = sort_targets(y.T, None, is_parallel=is_parallel) if evaluator.sorts_targets else None

    # The buffer sizes depend only on how many features have missing values.
    has_missing_values = np.arange(X.shape[1]) < batch_config.n_features_with_missing
    is_presorted = batch_config.splitter == "presorted"
    layout = BlockLayout.create(n_rows, has_missing_values, 1, is_presorted)
    job = GrowthJob(search_config, batch_config.splitter, layout, params, n_trees)
    config = job.config
    inputs = job.create_inputs(targets, seeds, sorted_y, range(n_trees * n_rows))
    inputs = inputs._replace(limits=_replace_limits(job, targets, inputs.limits, limits))
    buffers = allocation.initialize_growth(config, job.workspace_sizes, inputs, columns)
    min_decrease = job.pad_tree_values(targets.scale_impurity(limits.min_impurity_decrease[:, 0]))
    arguments = features, min_decrease, np.int64(n_rows + 1)

    is_shallow = params.get_max_depth(n_rows) <= MAX_FIXED_BUFFER_DEPTH
    if isinstance(config.backend, ParallelBackend) and is_shallow:
        config = replace(config, backend=replace(config.backend, can_shrink=False))
    # `grow_levels` stops once the active rows fit smaller buffers. No host can choose the next
    # size, so the program goes through all of them.
    while config.backend.shrink_threshold:
        state, old_workspace, _ = steps.grow_levels(config, arguments, buffers)
        config = config.shrink_to_fit(config.backend.shrink_threshold)
        state, workspace, best_split = allocation.shrink_buffers(config, state)
        buffers = state, config.splitter.restore_columns(workspace, old_workspace), best_split
    state, _, _ = steps.grow_levels(config, arguments, buffers)
    return pack_trees(batch_config.options, job, targets, state, X)


def _replace_limits(
    job: GrowthJob, targets: TargetBatch, growth_limits: GrowthLimits, limits: Limits
) -> GrowthLimits:
    """Return `growth_limits` with the stopping rules of the (tree, setting) `limits`."""
    min_weight_fraction = limits.min_weight_fraction_leaf[:, 0]
    min_split, min_leaf = compute_row_limits(
        (limits.min_samples_split[:, 0], limits.min_samples_leaf[:, 0], min_weight_fraction),
        targets.scaled.n_nonzero_weight_rows,
        is_weighted=targets.scaled.weight is not None,
    )
    max_depth = jnp.minimum(limits.max_depth, limits.max_leaf_nodes - 1).max()
    return growth_limits._replace(
        max_depth=jnp.minimum(max_depth, job.layout.n_rows).astype(np.int64),
        min_samples_split=jnp.asarray(job.pad_tree_values(min_split)),
        min_samples_leaf=jnp.asarray(job.pad_tree_values(min_leaf)),
        min_weight_fraction_leaf=jnp.asarray(job.pad_tree_values(min_weight_fraction)),
    )


def finish_batch(
    options: FitOptions,
    n_slots: int,
    grown: tuple[TreeArrays, Array],
    limits: Limits,
    sorted_values: SortedValues | None,
    has_one_depth: bool,
    is_parallel: bool,
) -> tuple[TreeArrays, Array | None]:
    """Return the models for the (tree, setting) `limits`, from `grown`, a result of `grow_batch`.

    If they need pruning, they have `n_slots`. `has_one_depth` says that all have one `max_depth`.
    Also returns the mask of features from `adjust_float32_thresholds`, if given `sorted_values`.
    """
    (trees, gains), inseparable_features = grown, None
    if sorted_values is not None:
        nodes = trees.nodes
        thresholds, inseparable_features = adjust_float32_thresholds(
            nodes.links, nodes.float32_thresholds, nodes.float64_thresholds, sorted_values
        )
        trees = trees._replace(nodes=nodes._replace(float32_thresholds=thresholds))
    has_limit = options.has_leaf_limit or options.has_alpha or not has_one_depth
    if has_limit or limits.max_depth.shape[1] > 1:
        trees = prune_batch(n_slots, options.has_leaf_limit, is_parallel, trees, gains, limits)
    return trees, inseparable_features
