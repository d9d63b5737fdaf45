"""A CPU kernel for the quantiles of a mixture of leaf distributions, one leaf from each tree.

A leaf's distribution is a list of *entries* in ascending order: the rank of a target among all the
distinct targets, and the leaf's cumulative weight up to it. A quantile is the lowest rank at which
the cumulative weight of a row's leaves reaches a threshold. Each row takes the cheaper of two
methods, which agree exactly, since the weights are integers:

- Add all entries to a histogram with one bin per rank, and scan the nonempty bins, which a
  two-level bitmap lists. This is linear in the entries, for any number of quantiles.
- For each quantile, bisect the range of ranks, with a binary search in every leaf at each step.
  This is logarithmic in the size of the leaves.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.primitives.bitmaps import WORD_SHIFT, for_each_set_bit, mark_bit
from jaxcart.kernels.primitives.loops import (
    COMPILER_OPTIONS,
    compile_native,
    depend_on,
    fori_loop,
    prevent_fusion,
    read_element,
    run_if,
    write_element,
    write_element_inline,
)


class LeafTable(NamedTuple):
    """The entries of all the leaves of a forest, for one output."""

    offsets: Array  # node i has the entries from `offsets[i]` to `offsets[i + 1]`
    entries: Array  # int64: a rank in the high bits, and a cumulative weight in the low ones
    rank_shift: Array  # the number of low bits

    def read_rank(self, index: Array) -> Array:
        """Return the rank of the entry at `index`."""
        return self.get_rank(read_element(self.entries, index))

    def get_rank(self, entry: Array) -> Array:
        """Return the rank in `entry`."""
        return lax.shift_right_logical(entry, self.rank_shift & 63)

    def get_weight(self, entry: Array) -> Array:
        """Return the cumulative weight in `entry`."""
        return entry & (1 << (self.rank_shift & 63)) - 1


class Windows(NamedTuple):
    """For each tree, the range of entries that is still to be searched in one row's leaf."""

    first: Array  # the leaf's first entry
    start: Array
    middle: Array  # the first entry above the rank that was tested last
    stop: Array


class Scratch(NamedTuple):
    """The kernel's int64 buffers. The first three are all zero between rows, and between calls."""

    histogram: Array  # the weight of each rank
    rank_bitmap: Array  # the nonempty bins of `histogram`
    word_bitmap: Array  # the nonzero words of `rank_bitmap`
    windows: Windows


class _RowSummary(NamedTuple):
    """Totals over the leaves of one row."""

    n_entries: Array
    min_rank: Array
    max_rank: Array


class _Scan(NamedTuple):
    """The loop state of a scan over one row's histogram."""

    histogram: Array
    ranks: Array  # the kernel's result
    weight: Array  # of the bins so far
    quantile: Array  # the index of the first threshold that `weight` has not reached
    threshold: Array  # that threshold


@cached_jit(static_argnums=5, donate_argnums=4, compiler_options=COMPILER_OPTIONS)
def find_quantile_ranks(
    table: LeafTable,
    leaves: Array,
    thresholds: Array,
    sizes: Array,
    scratch: Scratch,
    capacity: int,
) -> tuple[Array, Scratch]:
    """Return the (row, quantile) ranks, flattened into `capacity` int32 elements, and `scratch`.

    `leaves` starts with flattened (tree, row) node indices. `thresholds` has one positive weight
    per quantile, in ascending order, and then a sentinel that no row's total weight reaches.
    `sizes` holds the numbers of trees, rows and quantiles, and the cost of one bisection step in
    one leaf, in histogram entries.
    """
    ranks = jnp.zeros(capacity, np.int32)
    return compile_native(_process_rows)(table, leaves, thresholds, sizes, ranks, scratch)


def _process_rows(
    table: LeafTable, leaves: Array, thresholds: Array, sizes: Array, ranks: Array, scratch: Scratch
) -> tuple[Array, Scratch]:
    """Return `ranks` with the quantiles of every row, and `scratch`. This is a native function."""
    n_trees, n_rows, n_quantiles, step_cost = (read_element(sizes, index) for index in range(4))

    def process_row(row: Array, buffers: tuple[Array, Scratch]) -> tuple[Array, Scratch]:
        def open_windows(windows: Windows) -> tuple[Windows, _RowSummary]:
            return _open_windows(table, leaves, row, n_rows, n_trees, windows)

        def scan_histogram(buffers: tuple[Array, Scratch]) -> tuple[Array, Scratch]:
            ranks, scratch = buffers
            scratch = _fill_histogram(table, n_trees, scratch)
            return _scan_histogram(thresholds, summary, row * n_quantiles, ranks, scratch)

        def bisect_quantile(
            quantile: Array, buffers: tuple[Array, Windows]
        ) -> tuple[Array, Windows]:
            ranks, windows = buffers
            threshold = read_element(thresholds, quantile)
            rank, windows = _bisect_ranks(table, n_trees, threshold, *open_windows(windows))
            return write_element(ranks, row * n_quantiles + quantile, rank), windows

        ranks, scratch = buffers
        windows, summary = open_windows(scratch.windows)
        rank_range = summary.max_rank - summary.min_rank
        bisection_cost = n_quantiles * n_trees * (65 - lax.clz(rank_range)) * step_cost
        uses_histogram = summary.n_entries + (rank_range >> 2 * WORD_SHIFT) < bisection_cost
        buffers = ranks, scratch._replace(windows=windows)
        ranks, scratch = run_if(uses_histogram, scan_histogram, buffers)
        n_bisections = n_quantiles * ~uses_histogram
        ranks, windows = fori_loop(0, n_bisections, bisect_quantile, (ranks, scratch.windows))
        return ranks, scratch._replace(windows=windows)

    return fori_loop(0, n_rows, process_row, (ranks, scratch))


def _open_windows(
    table: LeafTable, leaves: Array, row: Array, n_rows: Array, n_trees: Array, windows: Windows
) -> tuple[Windows, _RowSummary]:
    """Return `windows` set to the whole leaves of `row`, and the totals over those leaves.

    No read waits for another tree's, so the cache misses of the leaves overlap.
    """

    def open_window(tree: Array, carry: tuple[Windows, _RowSummary]) -> tuple[Windows, _RowSummary]:
        windows, summary = carry
        node = read_element(leaves, tree * n_rows + row)
        start, stop = (read_element(table.offsets, i).astype(np.int64) for i in (node, node + 1))
        return write_element(windows, tree, Windows(start, start, start, stop)), _RowSummary(
            summary.n_entries + stop - start,
            lax.min(summary.min_rank, table.read_rank(start)),
            lax.max(summary.max_rank, table.read_rank(stop - 1)),
        )

    summary = _RowSummary(*map(jnp.int64, (0, np.iinfo(np.int64).max, 0)))
    return fori_loop(0, n_trees, open_window, (windows, summary))


def _fill_histogram(table: LeafTable, n_trees: Array, scratch: Scratch) -> Scratch:
    """Return `scratch` with the entries in its `n_trees` windows added to its histogram."""

    @prevent_fusion
    def add_weight(histogram: Array, rank: Array, weight: Array) -> Array:
        return write_element_inline(histogram, rank, read_element(histogram, rank) + weight)

    def add_entry(index: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        (histogram, *bitmaps), previous_weight = carry
        entry = read_element(table.entries, index)
        rank, weight = table.get_rank(entry), table.get_weight(entry)
        return [
            add_weight(histogram, rank, weight - previous_weight),
            *mark_bit(bitmaps, rank),
        ], weight

    def add_leaf(tree: Array, buffers: list[Array]) -> list[Array]:
        start, stop = read_element((windows.start, windows.stop), tree)
        return fori_loop(start, stop, add_entry, (buffers, jnp.int64(0)))[0]

    histogram, rank_bitmap, word_bitmap, windows = scratch
    buffers = fori_loop(0, n_trees, add_leaf, [histogram, rank_bitmap, word_bitmap])
    return Scratch(buffers[0], buffers[1], buffers[2], windows)


def _pop_element(buffer: Array, index: Array) -> tuple[Array, Array]:
    """Return `buffer[index]`, and `buffer` with a zero there."""

    def clear_element(buffer: Array, index: Array, value: Array) -> Array:
        return write_element_inline(buffer, index, depend_on(0, value))

    value = read_element(buffer, index)
    return value, prevent_fusion(clear_element)(buffer, index, value)


def _scan_histogram(
    thresholds: Array, summary: _RowSummary, first_index: Array, ranks: Array, scratch: Scratch
) -> tuple[Array, Scratch]:
    """Write one row's quantiles to `ranks` from `first_index` on, and clear `scratch`."""

    def visit_rank(rank: Array, scan: _Scan) -> _Scan:
        def write_quantile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            ranks, quantile, _ = state
            ranks = write_element(ranks, first_index + quantile, rank)
            return ranks, quantile + 1, read_element(thresholds, quantile + 1)

        bin_weight, histogram = _pop_element(scan.histogram, rank)
        weight, state = scan.weight + bin_weight, (scan.ranks, scan.quantile, scan.threshold)
        ranks, quantile, threshold = lax.while_loop(
            lambda state: state[2] <= weight, write_quantile, state
        )
        return _Scan(histogram, ranks, weight, quantile, threshold)

    def visit_rank_word(index: Array, carry: tuple[Array, _Scan]) -> tuple[Array, _Scan]:
        word, rank_bitmap = _pop_element(carry[0], index)
        first_rank = index << WORD_SHIFT
        return rank_bitmap, for_each_set_bit(
            word, lambda bit, scan: visit_rank(first_rank + bit, scan), carry[1]
        )

    def visit_top_word(
        index: Array, carry: tuple[Array, tuple[Array, _Scan]]
    ) -> tuple[Array, tuple[Array, _Scan]]:
        word, word_bitmap = _pop_element(carry[0], index)
        first_word = index << WORD_SHIFT
        return word_bitmap, for_each_set_bit(
            word, lambda bit, inner: visit_rank_word(first_word + bit, inner), carry[1]
        )

    scan = _Scan(scratch.histogram, ranks, jnp.int64(0), jnp.int64(0), read_element(thresholds, 0))
    first, last = (rank >> 2 * WORD_SHIFT for rank in (summary.min_rank, summary.max_rank))
    carry = scratch.word_bitmap, (scratch.rank_bitmap, scan)
    word_bitmap, (rank_bitmap, scan) = fori_loop(first, last + 1, visit_top_word, carry)
    return scan.ranks, Scratch(scan.histogram, rank_bitmap, word_bitmap, scratch.windows)


def _bisect_ranks(
    table: LeafTable, n_trees: Array, threshold: Array, windows: Windows, summary: _RowSummary
) -> tuple[Array, Windows]:
    """Return the lowest rank whose cumulative weight reaches `threshold`, and `windows`."""

    def halve_range(
        state: tuple[Array, Array, Array, Windows],
    ) -> tuple[Array, Array, Array, Windows]:
        low, high, was_below, windows = state
        rank = (low + high) >> 1

        def search_leaf(tree: Array, carry: tuple[Windows, Array]) -> tuple[Windows, Array]:
            windows, weight = carry
            first, start, middle, stop = read_element(windows, tree)
            start, stop = lax.select(was_below, middle, start), lax.select(was_below, stop, middle)
            middle = _find_entry_above(table, rank, start, stop)
            leaf_weight = table.get_weight(read_element(table.entries, middle - 1))
            bounds = write_element(windows[1:], tree, (start, middle, stop))
            return Windows(windows.first, *bounds), weight + leaf_weight * (middle > first)

        windows, weight = fori_loop(0, n_trees, search_leaf, (windows, jnp.int64(0)))
        is_below = weight < threshold
        low, high = lax.select(is_below, rank + 1, low), lax.select(is_below, high, rank)
        return low, high, is_below, windows

    state = summary.min_rank, summary.max_rank, jnp.bool_(True), windows
    rank, _, _, windows = lax.while_loop(lambda state: state[0] < state[1], halve_range, state)
    return rank, windows


def _find_entry_above(table: LeafTable, rank: Array, start: Array, stop: Array) -> Array:
    """Return the first entry in `[start, stop)` with a rank above `rank`, or else `stop`."""

    def halve_window(window: tuple[Array, Array]) -> tuple[Array, Array]:
        start, stop = window
        middle = (start + stop) >> 1
        is_above = table.read_rank(middle) > rank
        return lax.select(is_above, start, middle + 1), lax.select(is_above, middle, stop)

    return lax.while_loop(lambda window: window[0] < window[1], halve_window, (start, stop))[0]
