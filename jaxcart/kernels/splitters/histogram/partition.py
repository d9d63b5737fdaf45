"""Applying the split that the histogram search selected: moving rows and recording the split.

The rows follow `DoubleBufferedRowLayout`. One pass copies a node's rows to the same range in the
other half of the buffers, which the left child fills from the start and the right child from the
end. The same pass finds the two rows on either side of the threshold.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.sequential.vectorized import VectorizedSegment
from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.primitives.bitmaps import for_each_set_bit
from jaxcart.kernels.primitives.loops import (
    fori_loop,
    fori_loop_prefetched,
    read_element,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import tree_add, tree_zeros_like
from jaxcart.kernels.primitives.sort_keys import (
    MISSING_LAST_RANK,
    ROW_BITS,
    ROW_MASK,
    move_missing_first,
)
from jaxcart.kernels.splitters.histogram.categories import append_categories, has_category
from jaxcart.kernels.splitters.histogram.node import BinnedNode, BinStatistics
from jaxcart.kernels.splitters.histogram.pool import uses_approximate_search
from jaxcart.kernels.splitters.histogram.row_chunks import (
    RowChunk,
    for_each_chunk,
    map_origins,
    pack_signs,
)
from jaxcart.kernels.splitters.histogram.state import (
    IS_CATEGORICAL,
    BestBinnedSplit,
    BinnedFeatures,
    get_feature_index,
)
from jaxcart.kernels.splitters.node_search import NodeSearch, update_if
from jaxcart.kernels.splitters.row_layouts import get_index_in_other_half
from jaxcart.kernels.state import DROPPED, LEFT, RIGHT, CategoryTable, GrowthState, SplitRecord


class SplitRecords(NamedTuple):
    """The parts of `GrowthState` that a split is recorded in."""

    splits: SplitRecord
    categories: CategoryTable | None
    n_categories: Array

    @classmethod
    def from_state(cls, state: GrowthState) -> "SplitRecords":
        """Return the records of `state`."""
        return cls(state.nodes.split, state.categories, state.counts.n_categories)

    def store_in_state(self, state: GrowthState) -> GrowthState:
        """Return `state` with these records."""
        return state._replace(
            nodes=state.nodes._replace(split=self.splits),
            categories=self.categories,
            counts=state.counts._replace(n_categories=self.n_categories),
        )


class _ChildState(NamedTuple):
    """One child in the loop of `_partition_rows`, which defines a row's distance."""

    next_row: Array  # the index at which the child's next row is written
    min_distance: Array
    max_distance: Array


# The row buffers, and the states of the left and the right child.
type _PartitionState = tuple[TrainingRows, _ChildState, _ChildState]


def partition_node(
    search: NodeSearch[BinnedFeatures],
    best: BestBinnedSplit,
    min_decrease: Array,
    rows: TrainingRows,
) -> tuple[TrainingRows, SplitRecord, Array]:
    """Partition the node's `rows` by the split `best`.

    Returns the rows, the split's record, and whether its impurity decrease reaches `min_decrease`.
    The node's rows are still intact in their original half of the buffers, so it remains a leaf
    unless `record_split` follows.
    """
    rows, split = _partition_rows(_create_node(search, rows), best)
    gain = _compute_exact_gain(_create_node(search, rows), best, split.n_left)
    decrease, is_sufficient = search.compute_impurity_decrease(gain, min_decrease)
    return rows, split._replace(impurity_decrease=decrease), is_sufficient


def record_split(
    search: NodeSearch[BinnedFeatures],
    best: BestBinnedSplit,
    split: SplitRecord,
    rows: TrainingRows,
    records: SplitRecords,
) -> SplitRecords:
    """Return `records` with `split`, which `partition_node` returned with `rows` for `best`."""
    node, categories, n_categories = _create_node(search, rows), *records[1:]
    splits = write_element(records.splits, search.frontier_node.node, split)
    if categories is not None:
        categories, n_categories = update_if(
            search.segment,
            node.has_flag(IS_CATEGORICAL, split.feature),
            lambda _, buffers: append_categories(node, best, *buffers),
            (categories, n_categories),
        )
    return SplitRecords(splits, categories, n_categories)


def write_leaf_indices(state: GrowthState, leaves: Array) -> Array:
    """Return `leaves` with the index of each row's leaf, at the row's index in `X`.

    `state` holds one finished tree. Every leaf's segment still has its rows, since a node writes
    only to its own range of the buffers.
    """
    location, origins = state.nodes.location, state.rows.origin

    def write_if_leaf(node: Array, leaves: Array) -> Array:
        fields = location.start, location.size, state.nodes.split.n_left
        start, size, n_left = read_element(fields, node)
        return fori_loop_prefetched(
            start,
            start + size * (n_left == 0),
            lambda row, _: read_element(origins, row),
            lambda _, origin, leaves: write_element(leaves, origin, node),
            leaves,
            4,
        )

    return fori_loop(0, state.counts.n_nodes, write_if_leaf, leaves)


def _create_node(search: NodeSearch[BinnedFeatures], rows: TrainingRows) -> BinnedNode:
    """Return a node that reads `rows`. Reading an older version would make XLA copy the buffers."""
    return BinnedNode(replace(search, state=search.state._replace(rows=rows)))


def _partition_rows(node: BinnedNode, best: BestBinnedSplit) -> tuple[TrainingRows, SplitRecord]:
    """Copy the rows of `node` to its children, and return the row buffers and the split's record.

    A row's *distance* has (its rank − the lowest rank that goes right) in the high bits, and its
    index in `X` in the low bits. It is negative for the left child. The largest distance on the
    left and the smallest on the right are those of the two rows beside the threshold.
    """
    search, segment = node.search, node.search.segment
    has_missing_values = search.config.has_missing_values
    feature = get_feature_index(best.selected.feature_key)
    missing_go_to_left = best.selected.threshold_key & 1 == 1
    max_left_rank = best.selected.threshold_key >> 1
    left_start = get_index_in_other_half(search.state.capacity, segment.start)

    def compute_distance(get_rank: Callable[[Array, Array], Array], origin: Array) -> Array:
        rank = get_rank(feature, origin)
        if has_missing_values:
            rank = move_missing_first(rank, missing_go_to_left)
        return ((rank - max_left_rank - 1) << ROW_BITS) + origin

    def get_category_rank(feature: Array, origin: Array) -> Array:
        """Return a rank just to the left or to the right of the threshold."""
        assert best.left_categories is not None
        code = node.read_code(feature, origin)
        return max_left_rank + ~has_category(best.left_categories, code)

    def move_chunk(chunk: RowChunk, state: _PartitionState) -> _PartitionState:
        def move_row(
            step: int, lane: Array, carry: tuple[TrainingRows, _ChildState]
        ) -> tuple[TrainingRows, _ChildState]:
            (rows, child), distance = carry, read_element(distances, lane)
            values = read_element((rows.y, rows.weight), chunk.first_row + lane)
            rows = write_element(rows, child.next_row, TrainingRows(*values, distance & ROW_MASK))
            extremes = lax.min(child.min_distance, distance), lax.max(child.max_distance, distance)
            return rows, _ChildState(child.next_row + step, *extremes)

        rows, left, right = state
        distances = lax.switch(flags, distance_readers, chunk.read_rows(rows.origin))
        is_left = pack_signs(distances)
        rows, left = for_each_set_bit(chunk.bitmap & is_left, partial(move_row, 1), (rows, left))
        rows, right = for_each_set_bit(
            chunk.bitmap & ~is_left, partial(move_row, -1), (rows, right)
        )
        return rows, left, right

    flags = read_element(node.bins.flags, feature)
    rank_readers = [node.derive_rank_from_code, node.read_stored_rank]  # by `flags`
    if search.config.has_categorical_features:
        rank_readers.append(get_category_rank)
    distance_readers = [
        partial(map_origins, partial(compute_distance, get_rank)) for get_rank in rank_readers
    ]
    left, right = (
        _ChildState(start, jnp.int64(2**63 - 1), jnp.int64(-(2**63)))
        for start in (left_start, left_start + segment.size - 1)
    )
    rows, left, right = for_each_chunk(segment, move_chunk, (search.state.rows, left, right))

    side_unless_left: Array | int = DROPPED
    if has_missing_values:
        max_rank = (right.max_distance >> ROW_BITS) + max_left_rank + 1
        side_unless_left = jnp.where(max_rank == MISSING_LAST_RANK, RIGHT, DROPPED)
    return rows, SplitRecord(
        n_left=left.next_row - left_start,
        feature=feature,
        low_row=left.max_distance & ROW_MASK,
        high_row=right.min_distance & ROW_MASK,
        missing_side=jnp.where(missing_go_to_left, LEFT, side_unless_left),
        impurity_decrease=best.gain,  # `partition_node` replaces it
        random_threshold=None,
    )


def _compute_exact_gain(node: BinnedNode, best: BestBinnedSplit, n_left: Array) -> Array:
    """Return the gain of `best` on the node's own fixed-point scale.

    After an approximate search, this sums the partitioned rows, of which `n_left` went left.
    """
    segment, state = node.search.segment, node.search.state
    if not uses_approximate_search(node.search.config, state.capacity):
        return best.gain
    is_approximate, left_start = (
        best.gain == np.inf,
        get_index_in_other_half(state.capacity, segment.start),
    )

    def add_child(
        is_right: Array, carry: tuple[BinStatistics, BinStatistics]
    ) -> tuple[BinStatistics, BinStatistics]:
        """Return the total before and after adding one child."""
        size = jnp.where(is_right == 0, n_left, segment.size - n_left)
        child = VectorizedSegment(segment.index, left_start + is_right * n_left, size)
        return carry[1], tree_add(carry[1], child.compute_sum(node.compute_row_terms))

    zeros = tree_zeros_like(node.compute_row_terms(left_start))
    left, total = fori_loop(0, 2 * is_approximate, add_child, (zeros, zeros))
    exact_gain = node.replace_total(total).compute_candidate(left).gain
    return jnp.where(is_approximate, exact_gain, best.gain)
