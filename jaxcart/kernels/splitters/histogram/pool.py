"""Histogram subtraction: the larger child's histograms are its parent's minus its sibling's.

Only the smaller of two siblings then has to read its rows. `HistogramWorkspace.histograms` is
divided into *slots*, each of which holds all histograms of one node, and a large node keeps its
slot until the next level. Slot 0 is for histograms that are not kept, and also stands for "no
slot".

Class counts subtract exactly. A regressor's sums are fixed-point numbers whose scale differs from
node to node, and subtraction keeps the scale of the *reference node*: the last ancestor that built
its histograms from its own rows. Gains on that scale differ slightly from the node's own, so the
search is *approximate*. If its best split leads by more than the possible error, that split is the
exact best one. Otherwise the node is searched again on its own scale.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.criteria.class_counts import ClassCountEvaluator
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import allocate_buffers, tree_where
from jaxcart.kernels.splitters.histogram.bounds import MIN_COST
from jaxcart.kernels.splitters.histogram.node import BinnedNode, BinStatistics, read_bin_statistics
from jaxcart.kernels.splitters.histogram.state import BinnedFeatures, HistogramPool
from jaxcart.kernels.splitters.interface import KernelConfig, SearchConfig
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.splitters.row_layouts import get_index_in_other_half
from jaxcart.kernels.state import FrontierNode
from jaxcart.runtime.floats import TOLERANCE

MAX_SLOTS = 2**6
UNUSED = -2  # matches no node id, and is an expired depth
MAX_APPROXIMATE_ROWS = 2**24
# The tie margin of an approximate search, as a fraction of √(reference cost × node cost). With up
# to MAX_APPROXIMATE_ROWS rows, and each weight resolved to 2**-40 of itself, a fixed-point scale
# changes √gain by under 2**-37 √(reference cost). Two gains on two scales thus differ by under
# 2**-34 √(reference cost × node cost), and the exact tie margin is smaller still.
APPROXIMATE_MARGIN = 2.0**-32
# The minimum cost per row for an approximate search, as a fraction of the reference cost. Below it,
# the rounded squares would make the gain bounds loose.
MIN_RELATIVE_ROW_COST = 2.0**-25


def uses_subtraction(config: SearchConfig, row_capacity: int) -> bool:
    """Return whether histograms are subtracted under `config`, with `row_capacity` rows.

    With feature sampling, a node has few features in common with its parent.
    """
    if config.samples_features:
        return False
    if isinstance(config.evaluator, ClassCountEvaluator):
        return config.evaluator.has_integer_weights
    return row_capacity <= MAX_APPROXIMATE_ROWS


def uses_approximate_search(config: SearchConfig, row_capacity: int) -> bool:
    """Return whether the subtraction of `uses_subtraction` applies, and is inexact."""
    return uses_subtraction(config, row_capacity) and not config.evaluator.n_classes


def allocate_pool(
    config: KernelConfig, row_capacity: int, frontier_node: FrontierNode, n_statistics: int
) -> HistogramPool | None:
    """Return an empty pool, or None without subtraction. `frontier_node` provides the shapes."""
    if not uses_subtraction(config, row_capacity):
        return None
    reference = None
    if uses_approximate_search(config, row_capacity):
        reference = allocate_buffers(MAX_SLOTS, frontier_node)
    unused = jnp.full(MAX_SLOTS, UNUSED, np.int64)
    return HistogramPool(unused, unused, jnp.zeros((MAX_SLOTS, n_statistics), np.int64), reference)


class HistogramSource(NamedTuple):
    """The steps that produce one node's histograms: sum `rows`, and then possibly subtract them."""

    rows: Segment  # the node's own rows, its smaller sibling's, or none
    slot_size: Array | int = 0  # in entries; slot s starts at entry s × slot_size
    target_slot: Array | int = 0  # receives the histograms of `rows`
    minuend_slot: Array | None = None  # from which they are then subtracted, unless it is 0
    node_slot: Array | int = 0  # ends up with the node's histograms
    reference: FrontierNode | None = None  # if `uses_approximate_search`

    def create_node(self, search: NodeSearch[BinnedFeatures]) -> BinnedNode:
        """Return the node of `search`, in the weight unit and scale of the reference node."""
        frontier_node, reference = search.frontier_node, self.reference
        if reference is None:
            return BinnedNode(search, frontier_node.cost, search.tie_margin)
        cost = _convert_cost(frontier_node, reference)
        converted = frontier_node._replace(
            cost=cost, weight_fraction=reference.weight_fraction, summary=reference.summary
        )
        approximate_margin = APPROXIMATE_MARGIN * jnp.sqrt(cost) * jnp.sqrt(reference.cost)
        margin = jnp.where(self.is_approximate(search), approximate_margin, TOLERANCE * cost)
        return BinnedNode(replace(search, frontier_node=converted), reference.cost, margin)

    def is_approximate(self, search: NodeSearch[BinnedFeatures]) -> Array:
        """Return whether the node of `search` uses the fixed-point scale of an ancestor."""
        if self.reference is None:
            return jnp.bool_(False)
        return self.reference.node != search.frontier_node.node


def acquire_histograms(
    search: NodeSearch[BinnedFeatures],
    pool: HistogramPool | None,
    n_entries: int,
    may_reuse: Array,
) -> tuple[HistogramSource, HistogramPool | None]:
    """Decide how the node of `search` gets its histograms, in a buffer of `n_entries` entries.

    Returns that decision, and `pool` with the new assignment of slots. There are three cases:

    1. The parent has a slot. The smaller sibling's rows are summed in a free slot and subtracted
       from the parent's slot, which passes to the larger sibling.
    2. The node has a slot, because its sibling was case 1. No rows need to be summed.
    3. Otherwise, or if `may_reuse` is False, the node sums its own rows.

    To avoid branches, a write that concerns no slot goes to slot 0. Only that slot's total is ever
    read, so the target slot is always written last.
    """
    segment, state, sizes = search.segment, search.state, search.features.tables.sizes
    if pool is None:
        return HistogramSource(segment), None
    location = state.nodes.location
    parent = read_element(location.parent, search.frontier_node.node)
    parent_start, parent_size, n_left = read_element(
        (location.start, location.size, state.nodes.split.n_left), parent
    )
    existing_slot, parent_slot, free_slot = _find_slots(
        search, pool, n_entries, _get_node_id(parent_start, parent_size)
    )

    source_slot = jnp.where(existing_slot > 0, existing_slot, parent_slot)
    is_reused, reference = may_reuse & (source_slot > 0), None
    if pool.reference is not None:
        reference = read_element(pool.reference, source_slot)
        is_reused &= _can_approximate(search, reference) | (
            reference.node == search.frontier_node.node
        )
        reference = tree_where(is_reused, reference, search.frontier_node)

    left = get_index_in_other_half(state.capacity, parent_start), n_left  # as (start, size)
    right = left[0] + n_left, parent_size - n_left
    smaller, larger = tree_where(2 * n_left <= parent_size, (left, right), (right, left))
    should_subtract = is_reused & (existing_slot == 0)
    start, size = tree_where(should_subtract, smaller, (segment.start, segment.size))
    target_slot = jnp.where(
        existing_slot > 0, existing_slot, free_slot * (size >= sizes.min_pooled_rows)
    )
    minuend_slot = should_subtract * parent_slot
    for slot, row_range in (minuend_slot, larger), (target_slot, (start, size)):
        node_ids, depths, references = write_element(
            (pool.node_id, pool.depth, pool.reference),
            slot,
            (_get_node_id(*row_range), state.counts.depth, reference),
        )
        pool = pool._replace(node_id=node_ids, depth=depths, reference=references)
    rows = replace(segment, start=start, size=size * ~(is_reused & (existing_slot > 0)))
    node_slot = jnp.where(start == segment.start, target_slot, minuend_slot)
    source = HistogramSource(
        rows, sizes.n_histogram_entries, target_slot, minuend_slot, node_slot, reference
    )
    return source, pool


def update_totals(
    source: HistogramSource, pool: HistogramPool | None, rows_total: BinStatistics
) -> tuple[BinStatistics, HistogramPool | None]:
    """Repeat the steps of `source` on the slots' totals, given the `rows_total` of its rows.

    Returns the total of the node's rows, and the updated `pool`.
    """
    if pool is None or source.minuend_slot is None:
        return rows_total, pool
    target_total = jnp.where(
        source.rows.size > 0, jnp.stack(rows_total), read_element(pool.total, source.target_slot)
    )
    difference = read_element(pool.total, source.minuend_slot) - target_total
    totals = write_element(pool.total, source.minuend_slot, difference)
    totals = write_element(totals, source.target_slot, target_total)
    return read_bin_statistics(totals, source.node_slot), pool._replace(total=totals)


def retain_slots(pool: HistogramPool, start: Array, size: Array, depth: Array) -> HistogramPool:
    """Return `pool` with its slots in use marked as written at `depth`, so that none expires.

    The slot of the node whose segment has `start` and `size` is released instead.
    """
    is_retained = (pool.depth != UNUSED) & (pool.node_id != _get_node_id(start, size))
    return pool._replace(depth=jnp.where(is_retained, depth, UNUSED))


def _convert_cost(node: FrontierNode, reference: FrontierNode) -> Array:
    """Return the cost of `node` in the weight unit of `reference`."""
    return node.cost * (node.weight_fraction / reference.weight_fraction)


def _get_node_id(start: Array, size: Array) -> Array:
    """Return a unique id for the node whose segment has this `start` and `size`."""
    return (start << 32) + size


def _find_slots(
    search: NodeSearch[BinnedFeatures], pool: HistogramPool, n_entries: int, parent_id: Array
) -> list[Array]:
    """Return the slot of the node, that of `parent_id`, and a free slot. Each is 0 if absent."""
    segment, depth, sizes = search.segment, search.state.counts.depth, search.features.tables.sizes

    def check_slot(slot: Array, found_slots: list[Array]) -> list[Array]:
        node_id, slot_depth = read_element((pool.node_id, pool.depth), slot)
        matches = (
            node_id == _get_node_id(segment.start, segment.size),
            # The depth test keeps the roots of a batch from taking root 0 for their parent.
            (node_id == parent_id) & (slot_depth == depth - 1),
            (slot_depth < depth - 1) & (found_slots[2] == 0),
        )
        return [jnp.where(is_match, slot, found) for is_match, found in zip(matches, found_slots)]

    n_slots = jnp.minimum(lax.div(np.int64(n_entries), sizes.n_histogram_entries), MAX_SLOTS)
    is_pooled = segment.size >= sizes.min_pooled_rows
    return fori_loop(1, n_slots * is_pooled, check_slot, [jnp.int64(0)] * 3)


def _can_approximate(search: NodeSearch[BinnedFeatures], reference: FrontierNode) -> Array:
    """Return whether the fixed-point scale of `reference` is fine enough for the node."""
    cost = _convert_cost(search.frontier_node, reference)
    is_resolved = cost > MIN_RELATIVE_ROW_COST * search.segment.size * reference.cost
    # `APPROXIMATE_MARGIN` bounds the error of a plain gain, but not that of the children's means.
    if search.config.has_monotonic_constraints or search.state.limits.l2_fraction is not None:
        return jnp.bool_(False)
    if search.state.rows.weight is not None:
        # Two scales may disagree on whether a child reaches the minimum weight.
        is_resolved &= search.state.limits.min_weight_fraction_leaf == 0
    if search.config.has_categorical_features:
        # Under limits, all subsets of categories are compared, and near ties would go unnoticed.
        is_resolved &= ~search.has_split_limits
    return is_resolved & (reference.cost > MIN_COST)
