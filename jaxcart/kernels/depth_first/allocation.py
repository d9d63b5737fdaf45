"""The kernel that allocates the buffers of depth-first growth."""

import jax.numpy as jnp
import numpy as np

from jaxcart.cache import cached_jit
from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.depth_first.chunks import N_LANES
from jaxcart.kernels.depth_first.codes import TRANSPOSITION_COST
from jaxcart.kernels.depth_first.queues import Heap, Stack
from jaxcart.kernels.depth_first.state import (
    BinList,
    BlockList,
    CategoryScratch,
    DepthFirstConfig,
    DepthFirstCounts,
    DepthFirstState,
    PendingNode,
    SearchScratch,
    drop_levelwise_fields,
)
from jaxcart.kernels.depth_first.terms import RowTerms, TermLayout
from jaxcart.kernels.growth.allocation import GrowthInputs, allocate_node_table
from jaxcart.kernels.primitives.pytrees import allocate_buffers
from jaxcart.kernels.splitters.categorical.ordering import allocate_groups
from jaxcart.kernels.splitters.sparse_rows import NodeColumns
from jaxcart.kernels.state import CategoryTable


@cached_jit(static_argnums=0)
def allocate_state(config: DepthFirstConfig, inputs: GrowthInputs) -> DepthFirstState:
    """Return zeroed buffers for any batch whose inputs have the shapes of `inputs`."""
    capacity, evaluator = config.row_capacity, config.evaluator
    index, zero, real = jnp.int32(0), jnp.int64(0), jnp.zeros(())
    row = TrainingRows(inputs.y[0], None if inputs.weight is None else inputs.weight[0], index)
    rows = allocate_buffers(capacity, row)
    work = None
    if not evaluator.prepares_rows:
        work = evaluator.allocate_state(config.backend, rows, None)[0]

    nodes = allocate_node_table(config)
    codes = jnp.zeros(config.node_capacity, np.int64)  # in place of the rows next to a threshold
    bounds = (real, real) if config.has_value_bounds else None
    pending_node = PendingNode(index, index, index, jnp.uint64(0), bounds)
    queue_capacity = min(config.node_capacity // 2, capacity)
    return DepthFirstState(
        counts=DepthFirstCounts(zero, zero, zero, zero),
        rows=rows,
        row_positions=jnp.zeros(capacity, np.int32) if config.is_sparse else None,
        work=work,
        nodes=nodes._replace(
            location=drop_levelwise_fields(nodes.location),
            split=nodes.split._replace(low_row=codes, high_row=codes),
        ),
        categories=allocate_buffers(2 * capacity, CategoryTable(index, index, jnp.bool_(False)))
        if config.has_categorical_features
        else None,
        pending=(Heap if config.is_best_first else Stack).allocate(queue_capacity, pending_node),
        best_priorities=Heap.allocate(queue_capacity, None) if config.is_best_first else None,
        scratch=_allocate_scratch(config, rows),
    )


def _allocate_scratch(config: DepthFirstConfig, rows: TrainingRows) -> SearchScratch:
    """Return zeroed buffers for searching any node of a tree on `rows`."""
    layout, capacity = TermLayout.create(config, rows), config.row_capacity
    n_codes, sums = config.code_capacity, jnp.zeros(layout.bin_shape, np.int64)
    bins = allocate_buffers(n_codes, BinList(jnp.int32(0), sums))
    categories = None
    if config.has_categorical_features:
        categories = CategoryScratch(
            groups=allocate_groups(n_codes, layout.term_shapes),
            reordered_bins=bins,
            selected_codes=jnp.zeros(n_codes, np.int32),
            goes_right=jnp.zeros(n_codes, np.int8),
        )
    row_codes = node_columns = blocks = None
    if config.is_sparse:
        row_codes = jnp.zeros(capacity, np.int64)
        n_items = config.entry_capacity // TRANSPOSITION_COST
        node_columns = NodeColumns.allocate(n_items, config.feature_capacity)
    elif config.float_code_dtype is not None:
        row_codes = jnp.zeros((capacity, N_LANES), config.float_code_dtype)
        blocks = allocate_buffers(config.feature_capacity, BlockList(*jnp.zeros(3, np.int32)))
    groups = jnp.zeros(capacity, np.int64) if layout.is_grouped else None
    return SearchScratch(
        row_terms=RowTerms(groups, allocate_buffers(capacity, sums[0])),
        histogram=allocate_buffers(n_codes, sums),
        bin_bitmap=jnp.zeros(n_codes >> 6, np.int64),
        word_bitmap=jnp.zeros(max(2, n_codes >> 12), np.int64),
        bins=bins,
        gains=jnp.zeros(n_codes),
        constant_range=jnp.zeros(config.feature_capacity, np.int64),
        entries=jnp.zeros(capacity, np.int64),
        row_codes=row_codes,
        sides=(jnp.zeros(capacity, np.int32),) * 2,
        categories=categories,
        node_columns=node_columns,
        blocks=blocks,
    )
