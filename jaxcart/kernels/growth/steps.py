"""The compiled functions that grow trees.

A level takes three steps, each of which processes all the level's nodes:

1. `compute_node_statistics` creates the nodes and decides which may be split: the frontier.
2. `find_best_splits` searches one block of features in each frontier node.
3. `apply_splits` compares the blocks' results, and records each node's split.

With several feature blocks, the host calls the steps one by one and runs the searches concurrently.
With one block, `grow_levels` runs many levels in one call, and `grow_tree` runs all of them.

`min_decrease` is always the minimum impurity decrease of a split. It has shape (n_trees,) in a
batch of several trees, and is otherwise a scalar.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import CachedKernel, cached_jit
from jaxcart.kernels.growth.allocation import GrowthInputs, initialize_growth
from jaxcart.kernels.growth.leaf_means import TargetFunction, compute_leaf_means
from jaxcart.kernels.growth.node_statistics import create_level
from jaxcart.kernels.growth.packed_nodes import PackedNodes
from jaxcart.kernels.primitives.loops import COMPILER_OPTIONS
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.histogram.partition import write_leaf_indices
from jaxcart.kernels.splitters.histogram.state import HistogramWorkspace
from jaxcart.kernels.splitters.interface import (
    BestSplit,
    BlockWorkspace,
    KernelConfig,
    WorkspaceSizes,
)
from jaxcart.kernels.splitters.sorting.splitter import SortingSplitter
from jaxcart.kernels.splitters.sorting.state import SortingWorkspace
from jaxcart.kernels.state import DROPPED, LEFT, CategoryTable, FeatureBlock, GrowthState, NodeTable

GrowthBuffers = tuple[GrowthState, BlockWorkspace, BestSplit]


class GrownTables(NamedTuple):
    """The tables of complete trees, and the number of entries in use in each."""

    nodes: NodeTable
    n_nodes: Array
    categories: tuple[CategoryTable, Array] | None

    @classmethod
    def from_state(cls, state: GrowthState) -> "GrownTables":
        """Return the tables of `state`."""
        categories = state.categories and (state.categories, state.counts.n_categories)
        return cls(state.nodes, state.counts.n_nodes, categories)


class PackedTree(NamedTuple):
    """The result of `grow_tree_with_leaf_indices`."""

    nodes: PackedNodes
    categories: tuple[CategoryTable, Array] | None  # as in `GrownTables`
    # Each row's index in `nodes`, in the first n_rows elements of a longer uint64 array: the sort
    # buffer, which is no longer needed.
    leaves: Array


def _jit_in_place(function: Callable[..., object]) -> CachedKernel:
    """Compile `function(config, inputs, buffers)`, which returns new contents for `buffers`.

    The buffers are donated, so XLA updates them in place and the caller must not use them again.
    """
    return cached_jit(
        function, static_argnums=0, donate_argnums=2, compiler_options=COMPILER_OPTIONS
    )


def _run_kernel[T](function: Callable[..., T], config: KernelConfig, *args: object) -> T:
    """Return `function(config, *args)`, run as one kernel of the backend.

    On a CPU, each step is a separate native function, so that XLA compiles them concurrently.
    """
    return config.backend.wrap_kernel(partial(function, config))(*args)


@_jit_in_place
def drop_zero_weight_rows(
    config: KernelConfig, state: GrowthState, columns: SortedColumns
) -> tuple[dict[str, PyTree], SortedColumns]:
    """Move the rows of the roots to the front of the initial `state`, and of a block's `columns`.

    The first level does that too, but this step lets `shrink_buffers` run before it. Returns only
    the fields of `state` that change, since each of the others would take a launch to copy.
    """
    backend, splitter, zero = config.backend, config.splitter, jnp.int64(0)
    assert isinstance(splitter, SortingSplitter)
    state = splitter.row_layout.move_rows(backend, state, zero, state.limits.n_trees, zero)
    permutation = state.permutation
    columns = splitter.update_columns(config, state, columns)
    n_rows = permutation.n_after
    changed_fields = {
        "rows": state.rows,
        "work": config.evaluator.permute_rows(backend, state.work, permutation),
        "side": jnp.where(jnp.arange(state.capacity) < n_rows, LEFT, DROPPED).astype(np.int8),
        "permutation": permutation._replace(n_before=n_rows),
    }
    return changed_fields, columns


@_jit_in_place
def compute_node_statistics(
    config: KernelConfig, inputs: tuple[Array | None, Array], state: GrowthState
) -> GrowthState:
    """Add a level to `state` with `create_level`. `inputs` is (monotonic, min_decrease)."""
    return _run_kernel(create_level, config, state, *inputs)


@_jit_in_place
def find_best_splits(
    config: KernelConfig,
    inputs: tuple[GrowthState, FeatureBlock],
    buffers: tuple[BlockWorkspace, BestSplit],
) -> tuple[BlockWorkspace, BestSplit]:
    """Return `buffers` after `Splitter.find_best_splits`. `inputs` is (state, features)."""
    return _run_kernel(config.splitter.find_best_splits, config, *inputs, *buffers)


@_jit_in_place
def apply_splits(
    config: KernelConfig,
    inputs: tuple[FeatureBlock, Sequence[BestSplit], Array],
    buffers: tuple[GrowthState, BlockWorkspace],
) -> tuple[GrowthState, BlockWorkspace]:
    """Return `buffers` after `Splitter.apply_splits`.

    `inputs` is (features, the results of all blocks, min_decrease).
    """
    return _run_kernel(config.splitter.apply_splits, config, *buffers, *inputs)


@_jit_in_place
def grow_levels(
    config: KernelConfig, inputs: tuple[FeatureBlock, Array, Array], buffers: GrowthBuffers
) -> GrowthBuffers:
    """Add levels to trees that have a single feature block, and return the updated `buffers`.

    `inputs` is (features, min_decrease, max_levels). The call returns when `Splitter.count_levels`
    reaches `max_levels`, when the frontier is empty, or when the host has to shrink the buffers or
    empty the category table.
    """
    features, min_decrease, max_levels = inputs
    splitter = config.splitter

    def should_continue(buffers: GrowthBuffers) -> Array:
        state, _, _ = buffers
        counts = state.counts
        fills_buffers = state.permutation.n_after > config.backend.shrink_threshold
        has_nodes = (counts.depth == 0) | (counts.n_frontier_nodes > 0)
        is_unfinished = has_nodes & (splitter.count_levels(*counts[:2]) < max_levels)
        return is_unfinished & fills_buffers & (counts.n_categories < state.max_categories)

    def split_frontier(buffers: GrowthBuffers) -> GrowthBuffers:
        state, workspace, best = buffers
        workspace, best = _run_kernel(
            splitter.find_best_splits, config, state, features, workspace, best
        )
        state, workspace = _run_kernel(
            splitter.apply_splits, config, state, workspace, features, [best], min_decrease
        )
        return state, workspace, best

    def grow_level(buffers: GrowthBuffers) -> GrowthBuffers:
        state, workspace, best = buffers
        state = _run_kernel(create_level, config, state, features.monotonic, min_decrease)
        return config.backend.run_step_if(
            state.counts.n_frontier_nodes > 0, split_frontier, (state, workspace, best)
        )

    return lax.while_loop(should_continue, grow_level, buffers)


@cached_jit(static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def grow_tree(
    config: KernelConfig,
    sizes: WorkspaceSizes,
    inputs: GrowthInputs,
    columns: SortedColumns | None,
    features: FeatureBlock,
    min_decrease: Array,
) -> GrownTables:
    """Grow the trees of `inputs` completely, and return their tables.

    This combines `initialize_growth` and `grow_levels`, so the other buffers never leave XLA. It
    cannot shrink the buffers, and the splits must list fewer categories than the row capacity.
    """
    buffers = initialize_growth(config, sizes, inputs, columns)
    state, _, _ = _grow_all_levels(config, features, min_decrease, buffers)
    return GrownTables.from_state(state)


@cached_jit(static_argnums=(0, 1, 2), donate_argnums=6, compiler_options=COMPILER_OPTIONS)
def grow_tree_with_leaf_indices(
    config: KernelConfig,
    sizes: WorkspaceSizes,
    leaf_function: TargetFunction | None,
    inputs: GrowthInputs,
    features: FeatureBlock,
    scalars: Array,
    histograms: Array,
) -> tuple[PackedTree, Array]:
    """Grow a regression tree as `grow_tree` does with `HistogramSplitter`, and find its leaves.

    `scalars` holds `min_decrease`, and the `y_unit` for `compute_leaf_means` of `leaf_function`.
    `histograms` is consumed, and returned for the next call, so that no call has to clear such a
    buffer. Its shape is `HistogramSplitter.get_histogram_shape`, and its contents do not matter.
    """
    min_decrease, y_unit = scalars
    state, workspace, best = initialize_growth(config, sizes, inputs, None)
    assert isinstance(workspace, HistogramWorkspace)
    buffers = state, workspace._replace(histograms=histograms), best
    state, workspace, _ = _grow_all_levels(config, features, min_decrease, buffers)
    assert isinstance(workspace, HistogramWorkspace)
    leaves = config.backend.wrap_kernel(write_leaf_indices)(state, workspace.sort_buffer)
    means = None
    if leaf_function is not None:
        means = config.backend.wrap_kernel(partial(compute_leaf_means, leaf_function))(
            state, y_unit
        )
    nodes, _, categories = GrownTables.from_state(state)
    tree = PackedTree(PackedNodes.from_table(nodes, means), categories, leaves)
    return tree, workspace.histograms


def _grow_all_levels(
    config: KernelConfig, features: FeatureBlock, min_decrease: Array, buffers: GrowthBuffers
) -> GrowthBuffers:
    """Return the `buffers` of `initialize_growth` after the last level."""
    limits = buffers[0].limits
    max_levels = limits.max_depth + 1 if limits.max_leaves is None else limits.max_leaves
    return grow_levels(config, (features, min_decrease, max_levels), buffers)


@_jit_in_place
def compute_root_gains(
    config: KernelConfig,
    inputs: tuple[GrowthState, FeatureBlock, SortingWorkspace, Array],
    gains: Array,
) -> Array:
    """Fill `gains`, shape (row capacity,), with the gain of each split of one feature in the root.

    `inputs` is (state, features, workspace, feature index), after exactly one level. Element i is
    for the split after the first i + 1 rows in sorted order.
    """
    splitter = config.splitter
    assert isinstance(splitter, SortingSplitter)
    return config.backend.wrap_kernel(partial(splitter.write_gains, config, *inputs))(gains)
