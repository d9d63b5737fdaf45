"""Dividing large selected bins into *sub-bins*, so that fewer of their rows need sorting.

The slack of a `GainBound` grows with a bin's row count. In a large node whose best gain is close to
noise, it excludes few bins. One more pass over their rows sums them by sub-bin, which is a range of
2**shift ranks within a bin, and the same bound then excludes nearly all sub-bins.

A bound also covers the splits at both ends of its range. So a split between two sub-bins can win
only if neither is excluded, and the scan of the remaining rows then evaluates it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.primitives.loops import (
    fori_loop,
    fori_loop_prefetched,
    read_element,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import tree_add
from jaxcart.kernels.primitives.sort_keys import get_key_rank, get_key_row, pack_key
from jaxcart.kernels.splitters.histogram.bounds import GainBound, compute_row_statistics
from jaxcart.kernels.splitters.histogram.build import clear_histogram
from jaxcart.kernels.splitters.histogram.node import (
    BinnedNode,
    BinStatistics,
    Histogram,
    read_bin_statistics,
)
from jaxcart.kernels.splitters.histogram.state import N_BINS

UNDIVIDED_SHIFT = 32  # no rank has that many bits, so each bin is one sub-bin
MIN_SUB_BINS_PER_BIN = 3  # with fewer, the extra pass costs more than it saves


def get_sub_bin_capacity(row_capacity: int) -> int:
    """Return the length of a table of sub-bins for `row_capacity` rows: a power of two."""
    return min(max(4 * N_BINS, 1 << row_capacity.bit_length() - 4), 2**14)


class SubBins(NamedTuple):
    """The sub-bins of one feature in one node. An index wraps around the length of the tables."""

    shift: Array
    # Of the rows to the left of each sub-bin. `exclude_sub_bins` first sums each one's own here.
    left_statistics: Array
    is_selected: Array

    def get_index(self, code: Array, rank: Array) -> Array:
        """Return the index of the sub-bin of `rank`, which is in the bin `code`."""
        return code + (rank >> self.shift)

    def get_max_rank(self, rank: Array) -> Array:
        """Return the highest rank that shares a sub-bin with `rank`, if it shares its bin."""
        return rank | (1 << self.shift) - 1


def choose_shift(
    node: BinnedNode,
    histogram: Histogram,
    feature: Array,
    n_bins: Array,
    n_rows: Array,
    capacity: int,
) -> Array:
    """Return `SubBins.shift` for `n_bins` selected bins of `histogram`, with `n_rows` rows in all.

    The indices of the sub-bins then span fewer than `capacity` entries.
    """
    target_rows = node.bins.sizes.n_sub_bin_rows
    last_value_code = read_element(node.bins.missing_code, feature) - 1
    last_code = lax.min(histogram.get_code(histogram.size - 1), last_value_code)
    min_rank, _ = _get_rank_range(node, feature, histogram.get_code(jnp.int64(0)))
    _, max_rank = _get_rank_range(node, feature, last_code)
    n_sub_bins = jnp.clip(lax.div(node.search.segment.size, target_rows), 1, capacity // 2)
    shift = 64 - lax.clz(lax.div(max_rank - min_rank, n_sub_bins))
    return jnp.where(n_rows >= MIN_SUB_BINS_PER_BIN * target_rows * n_bins, shift, UNDIVIDED_SHIFT)


def exclude_sub_bins(
    bound: GainBound,
    histogram: Histogram,
    feature: Array,
    initial_left: BinStatistics,
    is_bin_selected: Array,
    min_gain: Array,
    carry: tuple[SubBins, Array, Array],
) -> tuple[SubBins, Array, Array]:
    """Drop the rows of the sub-bins in which no split can reach `min_gain`.

    `carry` is (sub-bins, rows, row count), where the rows are those of the bins in
    `is_bin_selected`. Returns it with the remaining rows, and with their `left_statistics`.
    """
    node, (sub_bins, rows, n_rows) = bound.node, carry

    def get_indices(bin_index: Array) -> tuple[Array, Array]:
        """Return the first sub-bin of a bin, and their count, which is 0 unless it is selected."""
        code = histogram.get_code(bin_index)
        first, last = (
            sub_bins.get_index(code, end) for end in _get_rank_range(node, feature, code)
        )
        return first, (last + 1 - first) * read_element(is_bin_selected, code)

    def clear_bin(bin_index: Array, table: Array) -> Array:
        return clear_histogram(table, *get_indices(bin_index))

    def find_sub_bin(position: Array, carry: tuple[Array, Array]) -> Array:
        row = get_key_row(read_element(carry[0], position))
        origin = node.search.get_origin(row)
        code, rank = node.read_code(feature, origin), node.read_stored_rank(feature, origin)
        return pack_key(sub_bins.get_index(code, rank), row)

    def add_row(position: Array, key: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (rows, table), index = carry, get_key_rank(key)
        terms = node.to_vector(compute_row_statistics(node, get_key_row(key)))
        table = write_element(table, index, read_element(table, index) + terms)
        return write_element(rows, position, key), table

    def check_sub_bin(
        index: Array, carry: tuple[BinStatistics, Array, Array]
    ) -> tuple[BinStatistics, Array, Array]:
        before, table, is_selected = carry
        statistics = read_bin_statistics(table, index)
        after = tree_add(before, statistics)
        is_excluded = bound.compute_max_gain(before, after) < min_gain  # False for NaN
        # This depends on the read above, so XLA updates the table in place.
        table = write_element(table, index, node.to_vector(after) - node.to_vector(statistics))
        return after, table, write_element(is_selected, index, ~is_excluded)

    def check_bin(
        bin_index: Array, carry: tuple[BinStatistics, Array, Array]
    ) -> tuple[BinStatistics, Array, Array]:
        first, count = get_indices(bin_index)
        _, table, is_selected = fori_loop(first, first + count, check_sub_bin, carry)
        return tree_add(carry[0], histogram.read_statistics(bin_index)), table, is_selected

    def keep_if_selected(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, count = carry
        key = read_element(rows, position)
        return write_element(rows, count, key), count + read_element(is_selected, get_key_rank(key))

    table = fori_loop(0, histogram.size, clear_bin, sub_bins.left_statistics)
    rows, table = fori_loop_prefetched(
        jnp.int64(0), n_rows, find_sub_bin, add_row, (rows, table), 2
    )
    initial = initial_left, table, sub_bins.is_selected
    _, table, is_selected = fori_loop(0, histogram.size, check_bin, initial)
    rows, n_rows = fori_loop(0, n_rows, keep_if_selected, (rows, jnp.int64(0)))
    return SubBins(sub_bins.shift, table, is_selected), rows, n_rows


def _get_rank_range(node: BinnedNode, feature: Array, code: Array) -> tuple[Array, Array]:
    """Return the lowest and the highest rank that the bin `code` of `feature` can hold."""
    is_first = code == read_element(node.bins.first_code, feature)
    previous_max_rank = node.read_max_rank_entry(feature, code - 1) >> 1
    return jnp.where(is_first, 0, previous_max_rank + 1), node.read_max_rank_entry(
        feature, code
    ) >> 1
