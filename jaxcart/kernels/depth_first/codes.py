"""The features as integer codes, in a dense or a sparse matrix.

A *code* orders and equates exactly as its float64 value does, and a missing value has the highest.
It is the value's rank among the feature's distinct values, from 0. For a numeric feature under the
random splitter it is the value's own bits, as `encode_float` gives them, so nothing is sorted.
Such *float codes* are int32 if float32 holds every value of a dense matrix, and otherwise int64.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.depth_first.chunks import (
    N_LANES,
    Lane,
    for_each_chunk,
    read_chunk_inline,
    write_chunk,
)
from jaxcart.kernels.depth_first.state import SearchScratch
from jaxcart.kernels.primitives.loops import (
    fori_loop,
    prevent_fusion,
    read_element,
    read_element_inline,
    write_element,
)
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.splitters.sparse_rows import SparseRows, transpose_rows

if TYPE_CHECKING:
    from jaxtyping import Int32, Int64, Integer

MAX_CODE = 2**63 - 1
NO_POSITION = 2**31 - 1  # of a row of weight 0
_LOW_HALF = 2**32 - 1
_BISECTION_STEP_COST = 2  # relative to testing one stored entry
TRANSPOSITION_COST = 4  # of one of a node's entries, in the same unit


def get_float_dtype(code_dtype: DTypeLike) -> np.dtype:
    """Return the type of the values that float codes of `code_dtype` stand for."""
    return np.dtype(f"f{np.dtype(code_dtype).itemsize}")


def encode_float(value: Array, code_dtype: DTypeLike) -> Array:
    """Return the highest code of `code_dtype` whose value is at most the float64 `value`.

    A value's code is the bits of its magnitude, with its sign. `value` must not be NaN.
    """
    rounded = value.astype(get_float_dtype(code_dtype))
    bits = lax.bitcast_convert_type(rounded, code_dtype)
    code = lax.select(bits < 0, -(bits & np.iinfo(code_dtype).max), bits)
    return code if rounded.dtype == value.dtype else code - (decode_float(code) > value)


def decode_float(code: Array) -> Array:
    """Return the float64 whose `encode_float` is `code`."""
    bits = lax.select(code < 0, -code | np.iinfo(code.dtype).min, code)
    return lax.bitcast_convert_type(bits, get_float_dtype(code.dtype)).astype(np.float64)


type RowCodeReader = Callable[[Array], Array]  # from a row's index in its node to its code


class NodeEntries(NamedTuple):
    """The stored entries of one feature in one node. Its other rows have `implicit_code`.

    The rest of the last chunk repeats the first entry's code, with a row whose term is 0.
    """

    n_entries: Array
    read_row: Callable[[Lane], Lane]  # of an entry: its index among the node's rows
    read_code_inline: Callable[[Lane], Array]  # for use inside a `prevent_fusion` function
    implicit_code: Array | None  # None if every row has an entry

    def read_code(self, entry: Lane) -> Array:
        """Return the code of `entry` as an int64, by a separate call."""
        return prevent_fusion(lambda: self.read_code_inline(entry).astype(np.int64))()


class DenseCodes(NamedTuple):
    """A flat matrix of codes, by rows or by columns.

    A *block* is `N_LANES` consecutive features. A row's float codes in a block are always adjacent,
    so that one instruction reads them.
    """

    codes: Integer[Array, " element"]
    row_stride: Int64[Array, ""]
    block_stride: Int64[Array, ""]
    lane_stride: Int64[Array, ""]  # between the features of a block; 1 for float codes

    def _get_offset(self, feature: Array) -> Array:
        """Return the index in `codes` of `feature` in the first row."""
        block, lane = Lane.from_index(feature)
        return block * self.block_stride + lane * self.lane_stride

    def list_block_entries(
        self, segment: Segment, block: Array, scratch: SearchScratch
    ) -> NodeEntries:
        """Return the entries of `block` in `segment`, of which each has a vector of float codes."""
        offset = block * self.block_stride

        def read_codes(entry: Lane) -> Array:
            start = entry.read_inline(scratch.entries) + offset
            return read_chunk_inline(self.codes, Lane.from_index(start).chunk)

        return NodeEntries(segment.size, lambda row: row, read_codes, None)

    def get_row_starts(self, origins: Array) -> Array:
        """Return the index in `codes` of the first feature of each of the rows `origins`."""
        return (origins & _LOW_HALF) * (self.row_stride & _LOW_HALF)  # one instruction in AVX2

    def list_entries(
        self,
        segment: Segment,
        origins: Array,
        row_positions: Array | None,
        feature: Array,
        scratch: SearchScratch,
    ) -> tuple[NodeEntries, SearchScratch]:
        """Return the entries of `feature` in `segment`, whose row starts are `scratch.entries`."""
        offset = self._get_offset(feature)

        def read_code(entry: Lane) -> Array:
            return read_element_inline(self.codes, entry.read_inline(scratch.entries) + offset)

        return NodeEntries(segment.size, lambda row: row, read_code, None), scratch

    def read_row_codes(
        self,
        segment: Segment,
        origins: Array,
        row_positions: Array | None,
        feature: Array,
        scratch: SearchScratch,
    ) -> tuple[RowCodeReader, SearchScratch]:
        """Return the reader of `feature` for the rows of `segment`, and `scratch` as it is."""
        offset = self._get_offset(feature)

        def read_code(row: Array) -> Array:
            index = read_element_inline(scratch.entries, row) + offset
            return read_element_inline(self.codes, index).astype(np.int64)

        return prevent_fusion(read_code), scratch


class SparseCodes(NamedTuple):
    """The codes of the nonzero values, column by column, as in SciPy's CSC format."""

    codes: Integer[Array, " code"]  # the first half by column, and the second half by row
    rows: Int32[Array, " entry"]  # ascending within each column
    column_starts: Int64[Array, " feature"]
    zero_codes: Int64[Array, " feature"]
    by_row: SparseRows  # the same entries

    def transpose_small_node(self, search: NodeSearch, scratch: SearchScratch) -> SearchScratch:
        """Return `scratch` with the entries of the node of `search`, grouped by feature.

        It lists none if reading the columns of the node's candidate features takes less time.
        """
        segment, limits, origins = search.segment, search.state.limits, search.state.rows.origin

        def count_entries(position: Array) -> Array:
            start, stop = self.by_row.get_entry_range(read_element(origins, position))
            return stop - start

        assert scratch.node_columns is not None
        n_stored = read_element(self.column_starts, limits.n_features)
        budget = lax.div(n_stored * limits.max_features, limits.n_features * TRANSPOSITION_COST)
        is_small = segment.compute_sum(count_entries) < budget
        rows = segment.take_prefix(segment.size * is_small)
        columns = transpose_rows(self.by_row, rows, origins, scratch.node_columns)
        return scratch._replace(node_columns=columns)

    def list_entries(
        self,
        segment: Segment,
        origins: Array,
        row_positions: Array | None,
        feature: Array,
        scratch: SearchScratch,
    ) -> tuple[NodeEntries, SearchScratch]:
        """Return the nonzero entries of `feature` in `segment`, which are listed in `scratch`.

        `origins` maps a position to its row of the matrix, and `row_positions` is the inverse. If
        `transpose_small_node` has listed the node's entries, they are copied. Otherwise a large
        node tests every entry of the column, and a small one looks up each of its rows there. Each
        step writes `entry << 32 | row` after the list, and keeps it only if it matches.
        """
        columns = scratch.node_columns
        assert columns is not None
        first_item, n_items = columns.get_item_range(feature)
        first = read_element(self.column_starts, feature)
        n_stored = read_element(self.column_starts, feature + 1) - first
        n_stored *= columns.n_features == 0
        bisects = _BISECTION_STEP_COST * segment.size * (64 - lax.clz(n_stored)) < n_stored

        def test_entry(entry: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            entries, count = carry
            position = cast(Array, read_element(row_positions, read_element(self.rows, entry)))
            row = position - segment.start
            is_in_node = row.astype(np.uint64) < segment.size.astype(np.uint64)
            return write_element(entries, count, entry << 32 | row), count + is_in_node

        def look_up_row(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (entries, count), origin = carry, read_element(origins, segment.start + row)

            def halve_range(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
                start, length = bounds
                middle = start + (length >> 1)
                start = lax.select(read_element(self.rows, middle) <= origin, middle, start)
                return start, length - (length >> 1)

            entry, _ = lax.while_loop(lambda bounds: bounds[1] > 1, halve_range, (first, n_stored))
            is_stored = read_element(self.rows, entry) == origin
            return write_element(entries, count, entry << 32 | row), count + is_stored

        def copy_item(index: Array, entries: Array) -> Array:
            item = read_element(columns.items, first_item + index)
            return write_element(entries, index, item + (np.int64(len(self.rows)) << 32))

        assert row_positions is not None
        carry = fori_loop(0, n_items, copy_item, scratch.entries), n_items
        carry = fori_loop(first, first + n_stored * ~bisects, test_entry, carry)
        entries, count = fori_loop(0, segment.size * bisects, look_up_row, carry)
        padding = read_element(entries, 0 * count) & ~_LOW_HALF | segment.size
        for index in range(N_LANES - 1):
            entries = write_element(entries, count + index, padding)

        def read_row(entry: Lane) -> Lane:
            return Lane.from_index(entry.read_buffer(entries) & _LOW_HALF)

        def read_code(entry: Lane) -> Array:
            return read_element_inline(self.codes, entry.read_inline(entries) >> 32 & _LOW_HALF)

        zero_code = read_element(self.zero_codes, feature)
        result = NodeEntries(count, read_row, read_code, zero_code)
        return result, scratch._replace(entries=entries)

    def read_row_codes(
        self,
        segment: Segment,
        origins: Array,
        row_positions: Array | None,
        feature: Array,
        scratch: SearchScratch,
    ) -> tuple[RowCodeReader, SearchScratch]:
        """Return the reader of `feature` for the rows of `segment`, which reads from `scratch`."""
        entries, scratch = self.list_entries(segment, origins, row_positions, feature, scratch)

        def write_zero_codes(chunk: Array, codes: Array) -> Array:
            return write_chunk(codes, chunk, lax.broadcast(zero_code, [N_LANES]))

        def write_entry(index: Array, codes: Array) -> Array:
            row = read_element(scratch.entries, index) & _LOW_HALF
            return write_element(codes, row, entries.read_code(Lane.from_index(index)))

        zero_code = read_element(self.zero_codes, feature)
        assert scratch.row_codes is not None
        codes = for_each_chunk(segment.size, write_zero_codes, scratch.row_codes)
        codes = fori_loop(0, entries.n_entries, write_entry, codes)
        return partial(read_element, codes), scratch._replace(row_codes=codes)


class CodedFeatures(NamedTuple):
    """The `FeatureBlock.tables` of depth-first growth."""

    matrix: DenseCodes | SparseCodes
    n_ranks: Int64[Array, " feature"]  # 0 for a feature of float codes
    missing_code: Int64[Array, " feature"]  # the last rank if it is NaN's, or the dtype's maximum
