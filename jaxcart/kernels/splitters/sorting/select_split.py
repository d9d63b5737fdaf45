"""Selecting and recording a node's split, given the best gain of each column.

The first pass of a sorting splitter keeps no thresholds. This module finds the first column that
ties with the best gain of all blocks, and rescans it for the first threshold that ties. "First"
follows the tie rule of `jaxcart.kernels.splitters.node_search`.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.interface import Write
from jaxcart.kernels.primitives.loops import DISCARD_INDEX, fori_loop, read_element
from jaxcart.kernels.primitives.sort_keys import MISSING_FIRST_RANK, MISSING_LAST_RANK, ROW_MASK
from jaxcart.kernels.splitters.node_search import NodeSearch, update_if
from jaxcart.kernels.splitters.sorting.node import OrderedRows, SortedNode
from jaxcart.kernels.splitters.sorting.scratch import ScanScratch
from jaxcart.kernels.splitters.sorting.state import BestGain
from jaxcart.kernels.splitters.sorting.threshold_scan import ColumnScan, scan_thresholds
from jaxcart.kernels.state import DROPPED, LEFT, RIGHT, CategoryTable, SplitRecord
from jaxcart.runtime.capacities import MAX_FEATURES

RANK_SENTINEL = 2**62  # greater than any rank
MAX_CANDIDATES = 2 * MAX_FEATURES
INFINITY_BITS = np.float64(np.inf).view(np.int64)


class SplitOutputs(NamedTuple):
    """The parts of `GrowthState` that a split is written to."""

    splits: SplitRecord
    sides: Array
    categories: CategoryTable | None
    n_categories: Array


class SelectionBuffers(NamedTuple):
    """The buffers that the loop over the frontier's nodes updates."""

    scratch: ScanScratch
    outputs: SplitOutputs


def split_if_best(
    node: SortedNode,
    gains: Array,
    block_results: Sequence[BestGain],
    min_decrease: Array,
    buffers: SelectionBuffers,
) -> SelectionBuffers:
    """Return `buffers` with the split of `node`, if this block has it and it is good enough.

    `gains` is this block's `SortingWorkspace.gains`, and `block_results` starts with this block's.
    If an earlier block has a tied split, it has already split the node.
    """
    search = node.search
    results = read_element(list(block_results), search.segment.index)
    block_gains = _get_eligible_gains(search, results)
    best_gain = reduce(lax.max, block_gains)
    decrease, is_sufficient = search.compute_impurity_decrease(best_gain, min_decrease)
    is_unsplit = read_element(buffers.outputs.splits.n_left, search.frontier_node.node) == 0
    margin = search.tie_margin
    should_split = (block_gains[0] >= best_gain - margin) & is_sufficient & is_unsplit

    def split_node(segment: Segment, buffers: SelectionBuffers) -> SelectionBuffers:
        selector = _SplitSelector(
            node.replace_segment(segment),
            gains,
            results[0].first_draw,
            best_gain - margin,
            decrease,
        )
        return selector.select_split(buffers)

    return update_if(search.segment, should_split, split_node, buffers)


def _get_eligible_gains(search: NodeSearch, results: list[BestGain]) -> list[Array]:
    """Return each block's gain from `results`, or -inf if its feature is not a true candidate.

    A block whose features are all constant in the first `max_features` draws searches a later draw.
    That result counts only if no other block has a varying feature in an earlier draw.
    """
    last_draws = [
        lax.max(result.first_draw, search.state.limits.max_features - 1)
        for result in results
        if result.first_draw is not None
    ]
    if not last_draws:
        return [result.gain for result in results]
    earliest = reduce(lax.min, last_draws)
    return [
        jnp.where(last_draw == earliest, result.gain, -np.inf)
        for last_draw, result in zip(last_draws, results)
    ]


class _SplitSelector(NamedTuple):
    """The search for the first split of `node` whose gain is at least `min_gain`."""

    node: SortedNode
    gains: Array  # `SortingWorkspace.gains`
    first_draw: Array | None
    min_gain: Array
    impurity_decrease: Array

    def select_split(self, buffers: SelectionBuffers) -> SelectionBuffers:
        """Find the split, and return `buffers` with it recorded."""
        node, search = self.node, self.node.search
        first_index = self._find_first_candidate()
        if not search.config.has_missing_values:
            column, position = self._find_first_position(node, buffers.scratch, first_index)
            outputs = _record_split(
                search, buffers.outputs, column, position, self.impurity_decrease
            )
            return SelectionBuffers(column.scratch, outputs)

        def try_column(
            missing_go_to_left: Array, carry: tuple[SelectionBuffers, Array]
        ) -> tuple[SelectionBuffers, Array]:
            """Record the split of one of the feature's columns, if it has the lowest threshold."""
            index, min_rank = node.get_sibling_candidate(first_index, missing_go_to_left), carry[1]

            def rescan_column(
                segment: Segment, buffers: SelectionBuffers
            ) -> tuple[SelectionBuffers, Array]:
                def record_split(
                    segment: Segment, outputs: SplitOutputs
                ) -> tuple[SplitOutputs, Array]:
                    masked, decrease = search.replace_segment(segment), self.impurity_decrease
                    return _record_split(masked, outputs, column, position, decrease), rank

                column, position = self._find_first_position(
                    node.replace_segment(segment), buffers.scratch, index
                )
                rank = column.rows.get_rank(position)
                outputs, new_min_rank = segment.run_if(
                    rank < min_rank, record_split, buffers.outputs, min_rank
                )
                return SelectionBuffers(column.scratch, outputs), new_min_rank

            is_tied = search.segment.reduce_max(self._read_gain(index)) >= self.min_gain
            return search.segment.run_if(is_tied, rescan_column, *carry)

        return fori_loop(0, 2, try_column, (buffers, jnp.int64(RANK_SENTINEL)))[0]

    def _read_gain(self, index: Array) -> Array:
        """Return the best gain of candidate `index`, as a `ScanResult.partial_maximum`."""
        return self.node.search.segment.read_gain_table(self.gains, self.node.n_candidates, index)

    def _find_first_candidate(self) -> Array:
        """Return the index of the first candidate column whose gain reaches `min_gain`."""
        node, search = self.node, self.node.search

        def compute_score(index: Array) -> Array:
            """Pack the tie priority and `index` into an exact float. The first is the highest."""
            priority = search.get_tie_priority(node.get_candidate(self.first_draw, index).feature)
            return -(priority * MAX_CANDIDATES + index).astype(float)

        def score_if_tied(index: Array, _: None) -> tuple[None, Array]:
            is_tied = self._read_gain(index) >= self.min_gain
            return None, lax.cond(is_tied, compute_score, lambda _: -np.inf, index)

        _, _, score = search.segment.fill_gain_table(node.n_candidates, score_if_tied, None, None)
        return (-score).astype(np.int64) & (MAX_CANDIDATES - 1)

    def _find_first_position(
        self, node: SortedNode, scratch: ScanScratch, index: Array
    ) -> tuple[ColumnScan, Array]:
        """Rescan candidate `index`, and return the scan and the first position that ties.

        On a CPU, the rescan uses another compiled copy of the gain formula, which may round
        differently. If no split reaches `min_gain` as a result, this returns the closest one.
        """
        segment = node.search.segment

        def compute_score(position: Array, gain: Array) -> Array:
            """Prefer the smallest shortfall from `min_gain`, and then the lowest `position`.

            The bits of a non-negative float order as the float does. The position replaces the
            lowest of them.
            """
            gain = segment.get_cached_gain(self.gains, node.n_candidates, index, gain)
            shortfall = jnp.where(gain >= self.min_gain, 0.0, jnp.abs(self.min_gain - gain))
            return -(shortfall.view(np.int64) & ~ROW_MASK | position)

        feature, missing_go_to_left, _ = node.get_candidate(self.first_draw, index)
        column = scan_thresholds(
            node,
            scratch,
            feature,
            missing_go_to_left,
            compute_score,
            should_stop=lambda score: score >= -ROW_MASK,  # the shortfall is 0
        )
        return column, jnp.clip(-column.scan.maximum & ROW_MASK, segment.start, segment.stop - 2)


def _record_split(
    search: NodeSearch, outputs: SplitOutputs, column: ColumnScan, position: Array, decrease: Array
) -> SplitOutputs:
    """Return `outputs` with the split of `column` at `position`, and with each row's side."""
    segment, rows = search.segment, column.rows
    missing_side = jnp.where(rows.get_rank(segment.stop - 1) == MISSING_LAST_RANK, RIGHT, DROPPED)
    split = SplitRecord(
        n_left=position + 1 - segment.start,
        feature=rows.feature,
        low_row=search.get_origin(rows.get_row(position)),
        high_row=search.get_origin(rows.get_row(position + 1)),
        missing_side=jnp.where(
            rows.get_rank(segment.start) == MISSING_FIRST_RANK, LEFT, missing_side
        ),
        # An infinite shortfall means that the rescan allowed no split. The host raises on NaN.
        impurity_decrease=jnp.where(column.scan.maximum > -INFINITY_BITS, decrease, np.nan),
        random_threshold=column.random_threshold,
    )
    sides = segment.write_entries(
        outputs.sides,
        lambda index: (rows.get_row(index), jnp.where(index <= position, LEFT, RIGHT)),
    )
    categories, n_categories = outputs.categories, outputs.n_categories
    if categories is not None:
        categories, n_categories = update_if(
            segment,
            search.is_categorical(rows.feature),
            lambda segment, buffers: _append_categories(
                search.replace_segment(segment), rows, position, *buffers
            ),
            (categories, n_categories),
        )
    splits = segment.write_record(outputs.splits, search.frontier_node.node, split)
    return SplitOutputs(splits, sides, categories, n_categories)


def _append_categories(
    search: NodeSearch,
    rows: OrderedRows,
    split_position: Array,
    categories: CategoryTable,
    n_categories: Array,
) -> tuple[CategoryTable, Array]:
    """Append an entry for each category of `rows`, and return `categories` and its new count.

    The categories up to `split_position` go left.
    """
    segment = search.segment

    def is_category_start(position: Array) -> Array:
        is_first = position == segment.start
        is_new_rank = rows.get_rank(position) != rows.get_rank(position - 1)
        return (is_first | is_new_rank).astype(np.int64)

    def write_category(position: Array, count: Array) -> list[Write]:
        entry = search.create_category_entry(rows.get_row(position), position <= split_position)
        index = jnp.where(is_category_start(position), first_index + count - 1, DISCARD_INDEX)
        return [(index, entry)]

    n_new = segment.compute_sum(is_category_start)
    first_index, n_categories = segment.reserve_indices(n_categories, n_new)
    scan = segment.scan_prefix_sums(is_category_start, write=write_category, buffers=[categories])
    return scan.buffers[0], n_categories
