"""The first step of a level: create its nodes, compute their statistics, apply stopping rules."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment, SegmentList
from jaxcart.kernels.criteria.evaluator import NodeStatistics
from jaxcart.kernels.growth.children import create_children, set_children_bounds
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.splitters.interface import KernelConfig
from jaxcart.kernels.state import (
    FrontierNode,
    GrowthCounts,
    GrowthLimits,
    GrowthState,
    NodeLocation,
    StatisticsRecord,
)
from jaxcart.runtime.floats import TOLERANCE


class _LevelBuffers(NamedTuple):
    """The parts of `GrowthState` that the loop over a level's nodes updates."""

    statistics: StatisticsRecord
    frontier: FrontierNode
    n_frontier_nodes: Array
    work: PyTree
    segment_ids: Array | None


def create_level(
    config: KernelConfig, state: GrowthState, monotonic: Array | None, min_decrease: Array
) -> GrowthState:
    """Return `state` with one more level: the roots, or the children of the latest splits.

    The new frontier holds the nodes that no stopping rule makes a leaf. `min_decrease` is the
    minimum impurity decrease of a split, with shape (n_trees,) in a batch and otherwise ().
    `monotonic` is `FeatureBlock.monotonic`.
    """
    first_node, backend = state.counts.n_nodes, config.backend
    location, n_splits, n_child_rows = create_children(config, state)
    n_new_nodes = lax.select(state.counts.depth == 0, state.limits.n_trees, 2 * n_splits)
    state = state._replace(nodes=state.nodes._replace(location=location))
    state = config.splitter.row_layout.move_rows(
        backend, state, n_splits, n_new_nodes, n_child_rows
    )
    state = state._replace(
        work=config.evaluator.permute_rows(backend, state.work, state.permutation)
    )
    state = _evaluate_nodes(config, state, first_node, n_new_nodes, min_decrease)
    if monotonic is not None and config.has_value_bounds:
        bounds = set_children_bounds(config, state, first_node, n_splits, monotonic)
        state = state._replace(nodes=state.nodes._replace(bounds=bounds))
    return state


def apply_stopping_rules(
    statistics: NodeStatistics,
    segment: Segment,
    node: Array,
    location: NodeLocation,
    depth: Array,
    limits: GrowthLimits,
    total_weight: Array,
    min_decrease: Array,
) -> tuple[StatisticsRecord, Array, FrontierNode]:
    """Return the record of `node`, whether it may be split, and its entry for the frontier.

    The node has the rows of `segment`, with `statistics`. `limits`, `total_weight` and
    `min_decrease` are those of its tree; a root has no `total_weight` yet, and ignores it.
    """
    weight = statistics.weight * statistics.weight_unit
    fraction = statistics.weight_unit / lax.select(depth == 0, weight, total_weight)
    cost = statistics.weight * statistics.impurity
    can_split = (
        ~statistics.is_pure
        & (location.offset < limits.offset_stop)
        & (location.offset + segment.size > limits.offset_start)
        & (depth < limits.max_depth)
        & (segment.size >= limits.min_samples_split)
        & (statistics.weight * fraction >= 2 * limits.min_weight_fraction_leaf * (1 - TOLERANCE))
        # No split can remove more than the node's whole cost.
        & (cost * fraction * (1 + 2 * TOLERANCE) >= min_decrease)
    )
    entry = FrontierNode(
        node=node,
        start=segment.start,
        size=segment.size,
        offset=location.offset,
        seed=location.seed,
        cost=cost,
        weight_fraction=fraction,
        value_error=statistics.value_error,
        summary=statistics.context,
    )
    return StatisticsRecord(weight, statistics.impurity, statistics.value), can_split, entry


def _evaluate_nodes(
    config: KernelConfig,
    state: GrowthState,
    first_node: Array,
    n_new_nodes: Array,
    min_decrease: Array,
) -> GrowthState:
    """Store the statistics of `n_new_nodes` nodes from `first_node` on, and build the frontier."""
    splitter, location, depth = config.splitter, state.nodes.location, state.counts.depth
    per_tree_values = state.limits, state.total_weight, min_decrease

    def evaluate_node(segment: Segment, buffers: _LevelBuffers) -> _LevelBuffers:
        node = first_node + segment.index
        statistics = splitter.compute_node_statistics(config, segment, state.rows, buffers.work)
        node_location = read_element(location, node)
        limits, total_weight, tree_min_decrease = state.limits.select_tree_entries(
            per_tree_values, node_location.offset
        )
        record, can_split, entry = apply_stopping_rules(
            statistics, segment, node, node_location, depth, limits, total_weight, tree_min_decrease
        )
        records = segment.write_record(buffers.statistics, node, record)
        frontier_index, n_frontier_nodes = segment.reserve_indices(
            buffers.n_frontier_nodes, can_split.astype(np.int64)
        )

        def add_to_frontier(
            segment: Segment, carry: tuple[FrontierNode, PyTree]
        ) -> tuple[tuple[FrontierNode, PyTree], tuple[()]]:
            frontier, work = carry
            work, summary = splitter.prepare_node(
                config, segment, state.rows, work, statistics.context
            )
            frontier = segment.write_record(
                frontier, frontier_index, entry._replace(summary=summary)
            )
            return (frontier, work), ()

        (frontier, work), _ = segment.run_if(
            can_split, add_to_frontier, (buffers.frontier, buffers.work), ()
        )
        segment_ids = segment.record_segment_ids(buffers.segment_ids, frontier_index)
        return _LevelBuffers(records, frontier, n_frontier_nodes, work, segment_ids)

    ranges = location.start, location.size
    segments = SegmentList(
        n_new_nodes, lambda index: read_element(ranges, first_node + index), state.capacity
    )
    initial = _LevelBuffers(
        state.nodes.statistics, state.frontier, jnp.int64(0), state.work, state.segment_ids
    )
    result = config.backend.for_each_segment(segments, evaluate_node, initial)
    counts = GrowthCounts(
        depth + 1, first_node + n_new_nodes, result.n_frontier_nodes, state.counts.n_categories
    )
    root_weights = result.statistics.weight[: state.total_weight.size]
    return state._replace(
        counts=counts,
        total_weight=root_weights.reshape(state.total_weight.shape),
        nodes=state.nodes._replace(statistics=result.statistics),
        frontier=result.frontier,
        segment_ids=result.segment_ids,
        work=result.work,
    )
