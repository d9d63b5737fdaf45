"""The kernels that allocate and shrink the buffers in which a batch of trees grows."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.backends import ParallelBackend
from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.primitives.loops import DISCARD_INDEX
from jaxcart.kernels.primitives.pytrees import PyTree, allocate_buffers
from jaxcart.kernels.primitives.sort_keys import PARTITION_CHUNK_SIZE, RowPermutation, SortedColumns
from jaxcart.kernels.splitters.interface import (
    BestSplit,
    BlockWorkspace,
    KernelConfig,
    SearchConfig,
    WorkspaceSizes,
)
from jaxcart.kernels.splitters.sorting.state import tile_columns
from jaxcart.kernels.state import (
    DROPPED,
    LEFT,
    CategoryTable,
    FrontierNode,
    GrowthCounts,
    GrowthLimits,
    GrowthState,
    NodeLocation,
    NodeTable,
    SplitRecord,
    StatisticsRecord,
)

if TYPE_CHECKING:
    from jaxtyping import Bool, Int64, Real


class GrowthInputs(NamedTuple):
    """The targets, weights and limits of a batch of trees.

    The axis `row` has the rows of `X` once for each tree, and is padded to the row capacity.
    """

    y: PyTree  # see `TrainingRows.y`
    weight: Real[Array, " row"] | None
    is_included: Bool[Array, " row"]  # False for rows of zero weight, and for padding
    # If `SplitEvaluator.sorts_targets`: a sorted column for each output of each tree.
    sorted_y: SortedColumns | None
    limits: GrowthLimits
    n_included: Int64[Array, "*tree"]  # the size of each root
    seed: Int64[Array, "*tree"]


@cached_jit(static_argnums=(0, 1))
def initialize_growth(
    config: KernelConfig,
    sizes: WorkspaceSizes,
    inputs: GrowthInputs,
    columns: SortedColumns | None,
) -> tuple[GrowthState, BlockWorkspace, BestSplit]:
    """Allocate the state of a batch of trees for `inputs`, before any node is created.

    Returns the state, and the result of `allocate_workspace` for the first feature block.
    """
    state = _initialize_state(config, inputs)
    workspace, best = allocate_workspace(config, sizes, state, columns)
    return state, workspace, best


@cached_jit(static_argnums=(0, 1))
def allocate_workspace(
    config: KernelConfig, sizes: WorkspaceSizes, state: GrowthState, columns: SortedColumns | None
) -> tuple[BlockWorkspace, BestSplit]:
    """Return one feature block's workspace, and its buffer of results by frontier node.

    `columns` holds the block's sort keys for `PresortedSplitter`, and is otherwise None.
    """
    workspace, best = config.splitter.allocate_workspace(config, sizes, state, columns)
    return workspace, allocate_buffers(len(state.frontier.node), best)


@cached_jit(static_argnums=0)
def shrink_buffers(
    config: KernelConfig, state: GrowthState
) -> tuple[GrowthState, BlockWorkspace, BestSplit]:
    """Copy `state` to the smaller buffers of `config`, whose backend has fewer lanes.

    The parallel backend processes every row of a buffer, including those already in leaves, so
    deep levels are faster in smaller buffers. Also returns a new workspace and result buffer. The
    caller must complete that workspace with `Splitter.restore_columns`.
    """
    backend = config.backend
    assert isinstance(backend, ParallelBackend)

    def truncate_buffers[T](buffers: T, size: int = backend.n_lanes) -> T:
        return jax.tree.map(lambda buffer: buffer[:size], buffers)

    if config.evaluator.prepares_rows and not config.evaluator.sorts_targets:
        # XLA would copy a workspace that is longer than the lanes before each level writes to it.
        state = state._replace(work=truncate_buffers(state.work))
    state = state._replace(
        rows=truncate_buffers(state.rows),
        moved_rows=truncate_buffers(state.moved_rows),
        side=truncate_buffers(state.side),
        permutation=state.permutation._replace(
            destination=truncate_buffers(state.permutation.destination)
        ),
        frontier=truncate_buffers(state.frontier, backend.n_lanes // 2),
        segment_ids=truncate_buffers(state.segment_ids),
    )
    sizes = WorkspaceSizes(n_keys=0, n_gains=backend.n_candidates * backend.n_lanes)
    workspace, best = allocate_workspace(config, sizes, state, None)
    return state, workspace, best


def _initialize_state(config: KernelConfig, inputs: GrowthInputs) -> GrowthState:
    """Return a state with no nodes, in which every included row is marked to go left.

    The first level then treats the roots like left children, and drops the other rows.
    """
    capacity, limits, sorted_y = len(inputs.is_included), inputs.limits, inputs.sorted_y
    if limits.is_batch and sorted_y is not None:
        sorted_y = sorted_y._replace(n_columns=lax.div(sorted_y.n_columns, limits.n_trees))
        n_keys = (config.evaluator.n_outputs + 1) * (capacity + PARTITION_CHUNK_SIZE)
        sorted_y = tile_columns(sorted_y, limits, n_keys, is_per_tree=True)
    rows = TrainingRows(inputs.y, inputs.weight, limits.create_row_origins(capacity))
    n_batch_rows = limits.n_rows * limits.n_trees
    work, summary = config.evaluator.allocate_state(config.backend, rows, sorted_y)

    index, real, zero, seed = jnp.int32(0), jnp.zeros(()), jnp.int64(0), jnp.uint64(0)
    frontier_node = FrontierNode(index, index, index, index, seed, real, real, real, summary)
    categories = None
    if config.has_categorical_features:
        categories = allocate_buffers(2 * capacity, CategoryTable(index, index, jnp.bool_(False)))
    destination = jnp.full_like(rows.origin, DISCARD_INDEX)
    state = GrowthState(
        limits=limits,
        counts=GrowthCounts(zero, zero, zero, zero),
        total_weight=jnp.zeros(inputs.seed.shape),
        rows=rows,
        moved_rows=None,
        side=jnp.where(inputs.is_included, LEFT, DROPPED).astype(np.int8),
        permutation=RowPermutation(destination, n_batch_rows, n_batch_rows, n_batch_rows),
        work=work,
        # At most half of the nodes are leaves, and each frontier node can become two of them.
        frontier=allocate_buffers(config.node_capacity // 4, frontier_node),
        segment_ids=config.backend.allocate_segment_ids(capacity),
        nodes=_allocate_nodes(config, inputs),
        categories=categories,
    )
    return config.splitter.initialize_state(config, state)


def allocate_node_table(config: SearchConfig) -> NodeTable:
    """Return a zeroed node table, with unbounded predictions if `config` has value bounds."""
    index, real, capacity = jnp.int32(0), jnp.zeros(()), config.node_capacity
    threshold = real if config.has_random_thresholds else None
    node = NodeTable(
        NodeLocation(index, index, index, index, jnp.uint64(0)),
        StatisticsRecord(real, real, jnp.zeros(config.evaluator.value_shape)),
        SplitRecord(index, index, index, index, jnp.int8(0), real, threshold),
        bounds=None,
    )
    nodes = allocate_buffers(capacity, node)
    if not config.has_value_bounds:
        return nodes
    return nodes._replace(bounds=(jnp.full(capacity, -np.inf), jnp.full(capacity, np.inf)))


def _allocate_nodes(config: KernelConfig, inputs: GrowthInputs) -> NodeTable:
    """Return a node table that already has the locations of the roots."""
    nodes = allocate_node_table(config)
    sizes = inputs.n_included.ravel()
    roots = NodeLocation(
        parent=0 * sizes,
        start=sizes.cumsum() - sizes,
        size=sizes,
        offset=jnp.arange(len(sizes)) * inputs.limits.n_rows,
        seed=inputs.seed.ravel(),
    )
    location = jax.tree.map(
        lambda buffer, values: buffer.at[: len(values)].set(values.astype(buffer.dtype)),
        nodes.location,
        roots,
    )
    return nodes._replace(location=location)
