"""The visit of one pending node: its statistics, its search, its split and its children.

With `max_leaf_nodes`, the pending nodes are ordered by *priority*: the least impurity decrease on
the path to a node. Best-first growth takes splits in that order. Once `max_leaf_nodes - 1` splits
are known, the lowest of their priorities is a minimum for any further split, so few are
superfluous. The host removes those, and applies the tie rule.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.sequential.backend import SequentialSegment
from jaxcart.kernels.depth_first.chunks import ChunkedSegment
from jaxcart.kernels.depth_first.codes import CodedFeatures
from jaxcart.kernels.depth_first.node_rows import NodeRows
from jaxcart.kernels.depth_first.partition import apply_split
from jaxcart.kernels.depth_first.queues import Heap, Stack
from jaxcart.kernels.depth_first.search import search_node
from jaxcart.kernels.depth_first.selection import PreparedNode
from jaxcart.kernels.depth_first.state import (
    DepthFirstConfig,
    DepthFirstState,
    PendingNode,
    drop_levelwise_fields,
)
from jaxcart.kernels.depth_first.terms import TermLayout
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.growth.children import divide_bounds
from jaxcart.kernels.growth.node_statistics import apply_stopping_rules
from jaxcart.kernels.primitives import random
from jaxcart.kernels.primitives.loops import (
    depend_on,
    fori_loop,
    read_element,
    run_if,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import tree_where
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.state import (
    DROPPED,
    FeatureBlock,
    GrowthLimits,
    GrowthState,
    NodeLocation,
    NodeTable,
    StatisticsRecord,
)
from jaxcart.runtime.floats import TOLERANCE

type Carry = tuple[DepthFirstState, Array]  # with the count of elements that this call searched
type _Leaves = tuple[Stack[PendingNode], NodeTable, Array]  # with the number of nodes
type _Bounds = tuple[Array, Array] | None


class DepthFirstArguments(NamedTuple):
    """What one call of `grow_nodes` reads."""

    inputs: GrowthInputs
    features: FeatureBlock[CodedFeatures]
    min_decrease: Array  # of the scaled impurity, for a split; by tree in a batch
    max_splits: Array  # `max_leaf_nodes - 1`, in best-first growth
    is_new_batch: Array | np.bool_  # whether to discard the state's trees, or else to continue
    max_elements: Array  # the call returns after searching about this many feature values


def visit_node(config: DepthFirstConfig, arguments: DepthFirstArguments, carry: Carry) -> Carry:
    """Add the next pending node to the state in `carry`, and split it if a split is allowed.

    Returns the state, and the count of searched elements in `carry` plus this node's.
    """
    (state, n_elements), limits = carry, arguments.inputs.limits
    pending, item, priority = state.pending.pop_item()
    counts, node, min_decrease = state.counts, state.counts.n_nodes, arguments.min_decrease
    min_priority = jnp.float64(0)
    if state.best_priorities is not None:
        min_priority = _get_priority_bound(state.best_priorities, arguments.max_splits)
        min_decrease = lax.max(min_decrease, min_priority)

    segment_type = ChunkedSegment if config.is_vectorized else SequentialSegment
    segment, layout = (
        segment_type(node, item.start, item.size),
        TermLayout.create(config, state.rows),
    )
    rows = NodeRows(layout, arguments.features.tables.matrix, segment, state.rows, state.work)
    statistics, scratch, sums = rows.compute_statistics(state.scratch)
    offset = counts.tree * limits.n_rows + item.start
    location = NodeLocation(node, item.start, item.size, offset, item.seed)
    root_weight = read_element(state.nodes.statistics.weight, counts.root)
    record, can_split, frontier_node = apply_stopping_rules(
        statistics, segment, node, location, item.depth, limits, root_weight, min_decrease
    )
    nodes = _write_leaf(state.nodes, depend_on(node, root_weight), location, record, item.bounds)
    counts = counts._replace(n_nodes=node + 1)
    state = state._replace(counts=counts, nodes=nodes, pending=pending, scratch=scratch)

    def search_and_split(carry: Carry) -> Carry:
        state, current_rows = carry[0], replace(rows, rows=carry[0].rows)
        summary, scratch, total = current_rows.prepare_search(
            statistics.context, state.scratch, sums
        )
        search = NodeSearch(
            config,
            _view_as_growth_state(limits, state),
            arguments.features,
            SequentialSegment(node, item.start, item.size),
            frontier_node._replace(summary=summary),
        )
        prepared = PreparedNode(search, layout, total, state.row_positions)
        selection, scratch, n_draws = search_node(prepared, scratch)
        decrease, is_enough = search.compute_impurity_decrease(selection.best_gain, min_decrease)

        def split_node(state: DepthFirstState) -> DepthFirstState:
            state, n_left = apply_split(search, selection.split, decrease, state)
            children = _create_children(search, item, selection.split.feature, n_left, state)
            pending, heap = state.pending, state.best_priorities
            child_priority = lax.min(priority, decrease)
            for child in reversed(children):  # a stack then returns the left child first
                pending = pending.push_item(child, child_priority)
            heap = heap and _keep_highest(heap, child_priority, arguments.max_splits)
            return state._replace(pending=pending, best_priorities=heap)

        # Few of a sparse feature's rows have entries, but looking for them has a fixed cost.
        draw_cost = 8 + (item.size >> 5) if config.is_sparse else item.size
        state = run_if(is_enough, split_node, state._replace(scratch=scratch))
        return state, carry[1] + item.size + n_draws * draw_cost

    state, n_elements = run_if(
        can_split & (priority >= min_priority), search_and_split, (state, n_elements)
    )
    return _add_single_row_leaves(config, limits, state), n_elements


def _add_single_row_leaves(
    config: DepthFirstConfig, limits: GrowthLimits, state: DepthFirstState
) -> DepthFirstState:
    """Return `state` after the nodes of one row that are next on its stack, if it has one.

    They are up to half of a full tree's nodes, and their statistics need no sums.
    """
    compute_value = partial(config.evaluator.compute_single_row_value, state.rows)
    if not isinstance(state.pending, Stack) or compute_value(state.pending.size) is None:
        return state

    def has_single_row(carry: _Leaves) -> Array:
        return (carry[0].size > 0) & (carry[0].get_top_item().size == 1)

    def add_leaf(carry: _Leaves) -> _Leaves:
        (pending, item, _), nodes, node = carry[0].pop_item(), *carry[1:]
        offset = state.counts.tree * limits.n_rows + item.start
        location = NodeLocation(node, item.start, item.size, offset, item.seed)
        weight, value = state.rows.read_weight(item.start), compute_value(item.start)
        record = StatisticsRecord._make((weight, 0.0, value))
        return pending, _write_leaf(nodes, node, location, record, item.bounds), -~node

    initial = state.pending, state.nodes, state.counts.n_nodes
    pending, nodes, n_nodes = lax.while_loop(has_single_row, add_leaf, initial)
    counts = state.counts._replace(n_nodes=n_nodes)
    return state._replace(pending=pending, nodes=nodes, counts=counts)


def _view_as_growth_state(limits: GrowthLimits, state: DepthFirstState) -> GrowthState:
    """Return the fields of `state` that the rules shared with level-wise growth read."""
    fields: dict[str, Any] = dict.fromkeys(GrowthState._fields)
    fields.update(limits=limits, rows=state.rows, work=state.work, nodes=state.nodes)
    return GrowthState(**fields)


def _write_leaf(
    nodes: NodeTable, node: Array, location: NodeLocation, record: StatisticsRecord, bounds: _Bounds
) -> NodeTable:
    """Return `nodes` with `node` as a leaf that has `location`, `record` and `bounds`."""
    splits = nodes.split  # which may hold a split of an earlier batch
    leaf_fields = splits.n_left, splits.missing_side, splits.impurity_decrease
    n_left, side, decrease = write_element(leaf_fields, node, (0, DROPPED, 0.0))
    return NodeTable(
        write_element(nodes.location, node, drop_levelwise_fields(location)),
        write_element(nodes.statistics, node, record),
        splits._replace(n_left=n_left, missing_side=side, impurity_decrease=decrease),
        write_element(nodes.bounds, node, bounds),
    )


def _create_children(
    search: NodeSearch[CodedFeatures],
    parent: PendingNode,
    feature: Array,
    n_left: Array,
    state: DepthFirstState,
) -> list[PendingNode]:
    """Return the two children of `parent`, whose split on `feature` moved the rows of `state`."""
    ranges = [(parent.start, n_left), (parent.start + n_left, parent.size - n_left)]
    evaluator, monotonic = search.config.evaluator, search.features.monotonic

    def append_value(side: Array, values: list[Array]) -> list[Array]:
        segment = SequentialSegment(side, *tree_where(side == 0, *ranges))
        return [values[1], evaluator.compute_node_statistics(segment, state.rows, state.work).value]

    bounds: Sequence[_Bounds] = [None, None]
    if parent.bounds is not None and monotonic is not None:
        # Only a constrained feature needs the children's predictions before they are visited.
        constraint, zeros = read_element(monotonic, feature), jnp.zeros(evaluator.value_shape)
        values = fori_loop(0, 2 * (constraint != 0), append_value, [zeros, zeros])
        bounds = divide_bounds(parent.bounds, values, constraint)
    seeds = [random.hash_seed(parent.seed, random.CHILD_STREAM, side) for side in (0, 1)]
    return [
        PendingNode(*ranges[side], parent.depth + 1, seeds[side], bounds[side]) for side in (0, 1)
    ]


def _get_priority_bound(heap: Heap[None], max_splits: Array) -> Array:
    """Return the priority below which a split is not among the best `max_splits`, given `heap`."""
    bound = -read_element(heap.priorities, jnp.int64(0)) * (1 - 2 * TOLERANCE)
    return jnp.where(heap.size == max_splits, bound, 0.0)


def _keep_highest(heap: Heap[None], priority: Array, max_size: Array) -> Heap[None]:
    """Return `heap` with `-priority` added, and without its top if it then exceeds `max_size`."""
    heap = heap.push_item(None, -priority)
    return run_if(heap.size > max_size, lambda heap: heap.pop_item()[0], heap)
