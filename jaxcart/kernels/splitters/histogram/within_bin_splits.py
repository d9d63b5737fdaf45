"""Evaluating the splits that lie within multi-valued bins.

This runs after all bin boundaries have been evaluated, when the best gain is already nearly known.
A `GainBound` then excludes almost every bin. The rows of the remaining *selected* bins are sorted
by rank and scanned, which makes the search exact. `sub_bins` first narrows down large bins.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.primitives.bitmaps import for_each_set_bit
from jaxcart.kernels.primitives.loops import (
    fori_loop,
    read_element,
    run_if,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import tree_add, tree_zeros_like
from jaxcart.kernels.primitives.sort_keys import get_key_rank, get_key_row, pack_key
from jaxcart.kernels.splitters.histogram.bin_boundary_splits import for_each_missing_direction
from jaxcart.kernels.splitters.histogram.bounds import GainBound
from jaxcart.kernels.splitters.histogram.node import (
    BestSplitState,
    BinnedNode,
    BinStatistics,
    Histogram,
    SearchCarry,
    get_row_count,
    read_bin_statistics,
)
from jaxcart.kernels.splitters.histogram.row_chunks import (
    RowChunk,
    for_each_chunk,
    map_origins,
    pack_signs,
)
from jaxcart.kernels.splitters.histogram.state import get_feature_index
from jaxcart.kernels.splitters.histogram.sub_bins import (
    UNDIVIDED_SHIFT,
    SubBins,
    choose_shift,
    exclude_sub_bins,
)


class _ScanPosition(NamedTuple):
    """A position in the sorted rows: the rows before it, and where its bin and sub-bin end."""

    left: BinStatistics
    bin_max_rank: Array
    sub_bin_max_rank: Array


def evaluate_within_bins(
    bound: GainBound, histogram: Histogram, feature_key: Array, carry: SearchCarry
) -> SearchCarry:
    """Evaluate the splits within the bins of `histogram` that `bound` cannot exclude.

    Returns the updated `carry`, whose workspace must have this feature's `boundary_gains`.
    """
    node, feature = bound.node, get_feature_index(feature_key)

    def scan_bins(
        missing_go_to_left: Array, initial_left: BinStatistics, n_bins: Array, carry: SearchCarry
    ) -> SearchCarry:
        def scan_selected_bins(
            buffers: tuple[BestSplitState, Array, Array, Array],
        ) -> tuple[BestSplitState, Array, Array, Array]:
            best, left_table, flags, keys = buffers
            left_table = _write_left_statistics(histogram, initial_left, n_bins, left_table)
            keys, n_rows = _list_selected_rows(node, feature, is_selected, keys)
            shift = choose_shift(node, histogram, feature, n_selected, n_rows, len(flags))
            arguments = bound, histogram, feature, initial_left, is_selected, best.selected.min_gain
            sub_bins, keys, n_rows = run_if(
                shift != UNDIVIDED_SHIFT,
                partial(exclude_sub_bins, *arguments),
                (SubBins(shift, left_table, flags), keys, n_rows),
            )
            keys = _sort_rows(node, feature, keys, n_rows)
            best = _scan_rows(node, feature_key, missing_go_to_left, keys, n_rows, sub_bins, best)
            return best, sub_bins.left_statistics, sub_bins.is_selected, keys

        best, workspace = carry
        gain_index = 2 * histogram.candidate_index + missing_go_to_left
        is_selected, n_selected = _select_bins(
            bound,
            histogram,
            feature,
            initial_left,
            n_bins,
            read_element(workspace.boundary_gains, gain_index),
            best.selected.min_gain,
            workspace.is_bin_selected,
        )
        buffers = workspace.left_statistics, workspace.is_sub_bin_selected, workspace.sort_buffer
        best, left_table, flags, keys = run_if(n_selected > 0, scan_selected_bins, (best, *buffers))
        return best, workspace._replace(
            is_bin_selected=is_selected,
            left_statistics=left_table,
            is_sub_bin_selected=flags,
            sort_buffer=keys,
        )

    return for_each_missing_direction(node, histogram, feature, scan_bins, carry)


def _select_bins(
    bound: GainBound,
    histogram: Histogram,
    feature: Array,
    initial_left: BinStatistics,
    n_bins: Array,
    boundary_gain: Array,
    min_gain: Array,
    is_selected: Array,
) -> tuple[Array, Array]:
    """Select those of the first `n_bins` bins in which a split may reach `min_gain`.

    `boundary_gain` is the highest gain between them. Returns `is_selected`, shape (N_BINS,),
    updated at the codes of all nonempty bins, and the number of selected bins.
    """
    node, search = bound.node, bound.node.search
    headroom = bound.compute_headroom(boundary_gain, min_gain)

    def check_bin(
        index: Array, carry: tuple[BinStatistics, Array, Array]
    ) -> tuple[BinStatistics, Array, Array]:
        before, n_selected, is_selected = carry
        code, bin_statistics = histogram.get_code(index), histogram.read_statistics(index)
        after = tree_add(before, bin_statistics)

        def may_reach_min_gain() -> Array:
            is_multi_valued = node.read_max_rank_entry(feature, code) & 1 == 1
            has_allowed_size = (get_row_count(after) > search.min_left_size) & (
                get_row_count(before) < search.max_left_size
            )
            return lax.cond(
                is_multi_valued & has_allowed_size & (get_row_count(bin_statistics) > 1),
                lambda: ~(bound.compute_max_gain(before, after) < min_gain),  # True for NaN
                lambda: jnp.bool_(False),
            )

        is_excluded = bound.is_within_headroom(headroom, before, after)
        if search.config.has_missing_values:
            # `boundary_gain` omits the first bin's left boundary, which has only missing values.
            is_excluded &= get_row_count(before) != get_row_count(initial_left)
        should_select = lax.cond(is_excluded, lambda: jnp.bool_(False), may_reach_min_gain)
        return after, n_selected + should_select, write_element(is_selected, code, should_select)

    # The loop skips the last bin if it holds missing values that go left.
    is_selected = write_element(is_selected, histogram.get_code(histogram.size - 1), jnp.int64(0))
    initial = initial_left, jnp.int64(0), is_selected
    _, n_selected, is_selected = fori_loop(0, n_bins, check_bin, initial)
    return is_selected, n_selected


def _write_left_statistics(
    histogram: Histogram, initial_left: BinStatistics, n_bins: Array, left_table: Array
) -> Array:
    """Write the statistics to the left of each of `n_bins` bins to `left_table`, by code."""

    def write_bin(index: Array, carry: tuple[BinStatistics, Array]) -> tuple[BinStatistics, Array]:
        before, left_table = carry
        after = tree_add(before, histogram.read_statistics(index))
        return after, write_element(left_table, histogram.get_code(index), jnp.stack(before))

    return fori_loop(0, n_bins, write_bin, (initial_left, left_table))[1]


def _list_selected_rows(
    node: BinnedNode, feature: Array, is_selected: Array, keys: Array
) -> tuple[Array, Array]:
    """Fill the sort buffer `keys`, from index 0, with the rows of the selected bins.

    Returns the buffer and the number of those rows.
    """

    def get_sign(origin: Array) -> Array:
        return -read_element(is_selected, node.read_code(feature, origin))

    def append_chunk(chunk: RowChunk, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def append_row(lane: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            keys, n_rows = carry
            return write_element(keys, n_rows, chunk.first_row + lane), n_rows + 1

        signs = map_origins(get_sign, chunk.read_rows(node.search.state.rows.origin))
        return for_each_set_bit(chunk.bitmap & pack_signs(signs), append_row, carry)

    return for_each_chunk(node.search.segment, append_chunk, (keys, jnp.int64(0)))


def _sort_rows(node: BinnedNode, feature: Array, keys: Array, n_rows: Array) -> Array:
    """Return the sort buffer `keys` with the rows of its first `n_rows` keys sorted by rank."""

    def create_key(_: Array, key: Array) -> Array:
        row = get_key_row(key)
        return pack_key(node.read_stored_rank(feature, node.search.get_origin(row)), row)

    rows = replace(node.search.segment, start=jnp.int64(0), size=n_rows)
    return rows.sort_by_rank(keys, create_key)


def _scan_rows(
    node: BinnedNode,
    feature_key: Array,
    missing_go_to_left: Array,
    keys: Array,
    n_rows: Array,
    sub_bins: SubBins,
    best: BestSplitState,
) -> BestSplitState:
    """Update `best` with the splits between the first `n_rows` sorted `keys`, within each bin.

    At the start of each sub-bin, the left child's statistics are reloaded from `sub_bins`.
    """
    feature, zero = get_feature_index(feature_key), jnp.int64(0)

    def evaluate_split_before(
        index: Array, carry: tuple[BestSplitState, _ScanPosition, Array]
    ) -> tuple[BestSplitState, _ScanPosition, Array]:
        def start_next_sub_bin() -> _ScanPosition:
            code = node.read_row_code(feature, row)
            left = read_bin_statistics(sub_bins.left_statistics, sub_bins.get_index(code, rank))
            max_rank = node.read_max_rank_entry(feature, code) >> 1
            return _ScanPosition(left, max_rank, lax.min(max_rank, sub_bins.get_max_rank(rank)))

        best, previous, previous_rank = carry
        rank, row = get_key_rank(read_element(keys, index)), get_key_row(read_element(keys, index))
        is_valid = (previous_rank < rank) & (rank <= previous.bin_max_rank)
        position = lax.cond(rank > previous.sub_bin_max_rank, start_next_sub_bin, lambda: previous)
        threshold_key = 2 * (rank - 1) + missing_go_to_left
        best, _ = node.evaluate_split(best, feature_key, threshold_key, position.left, is_valid)
        left = tree_add(position.left, node.compute_row_terms(row))
        return best, position._replace(left=left), rank

    zeros = tree_zeros_like(read_bin_statistics(sub_bins.left_statistics, zero))
    return fori_loop(
        0, n_rows, evaluate_split_before, (best, _ScanPosition(zeros, zero, zero), zero)
    )[0]
