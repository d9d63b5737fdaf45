"""One random threshold for each of a block of numeric features, in two passes over a node's rows.

The first pass finds each feature's range, from which its threshold is drawn. The second sums the
rows on the left of it. Both work on float codes, so no feature is ever sorted.

In a dense matrix, a block has `N_LANES` consecutive features, one in each lane of a vector, so they
share most instructions. In a sparse matrix it is one feature, and has no axis.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.depth_first.chunks import (
    N_LANES,
    Lane,
    for_each_chunk,
    list_lanes,
    reduce_lanes,
)
from jaxcart.kernels.depth_first.codes import (
    NodeEntries,
    decode_float,
    encode_float,
    get_float_dtype,
)
from jaxcart.kernels.depth_first.selection import CodeSplit, PreparedNode, SplitSelection
from jaxcart.kernels.depth_first.state import SearchScratch
from jaxcart.kernels.depth_first.terms import RowTerms
from jaxcart.kernels.primitives.bitmaps import for_each_set_bit
from jaxcart.kernels.primitives.loops import (
    depend_on,
    fori_loop,
    prevent_fusion,
    read_element,
    read_element_inline,
    write_element,
    write_element_inline,
)
from jaxcart.kernels.primitives.pytrees import tree_where
from jaxcart.kernels.state import DROPPED, LEFT, RIGHT

type _Carry = tuple[SplitSelection, Array]  # with the histogram


class Candidates(NamedTuple):
    """The features of one block that a node has drawn."""

    first_feature: Array  # of the block
    lane_mask: Array  # a bit for each drawn feature
    get_draw: Callable[[Array], Array]  # of such a feature


class _CodeRanges(NamedTuple):
    """The range of each feature's codes in a node."""

    lowest: Array
    highest: Array  # including the code of a missing value
    successor: Array  # the highest present code plus 1; only if the matrix has missing values


class _Thresholds(NamedTuple):
    """The random split of each feature, as in `CodeSplit`."""

    value: Array
    max_left_code: Array
    missing_side: Array


def search_random_thresholds(
    node: PreparedNode,
    candidates: Candidates,
    entries: NodeEntries,
    selection: SplitSelection,
    scratch: SearchScratch,
) -> tuple[SplitSelection, SearchScratch, Array]:
    """Return `selection` and `scratch` after `candidates`, and whether one of them varies.

    `entries` are those of their block in `node`.
    """
    search, first_feature = node.search, candidates.first_feature
    assert scratch.row_codes is not None
    codes, ranges = _find_ranges(node, entries, scratch.row_codes)
    scratch, is_dense = scratch._replace(row_codes=codes), not node.config.is_sparse
    lanes = lax.iota(np.int64, N_LANES) if is_dense else 0
    thresholds = _draw_thresholds(node, first_feature + lanes, entries, codes, ranges)
    left_words = None
    if is_dense and node.config.is_vectorized and not node.layout.is_grouped:
        left_words = _sum_block_left_rows(node, codes, thresholds, scratch.row_terms)

    def select_lane[Values](values: Values, lane: Array) -> Values:
        return read_element(values, lane) if is_dense else values

    def evaluate_lane(lane: Array, carry: _Carry) -> _Carry:
        (selection, histogram), feature = carry, first_feature + lane
        threshold = select_lane(thresholds, lane)

        def goes_left(entry: Lane) -> Array:
            code = entry.read_inline(codes)
            return _goes_left(read_element_inline(code, lane) if is_dense else code, threshold)

        if left_words is None:
            left_sums, right_sums, histogram = _sum_sides(
                entries, goes_left, scratch.row_terms, histogram
            )
            if not is_dense:  # the side of the implicit zeros is the node minus the other side
                left_sums = jnp.where(
                    threshold.max_left_code >= 0, node.sums - right_sums, left_sums
                )
        else:
            left_sums = node.layout.join_words(read_element(left_words, lane))[None]
        gain = node.compute_gain(feature, left_sums)
        split = CodeSplit(
            gain=gain,
            feature_order=node.get_feature_order(feature, candidates.get_draw(feature)),
            threshold_order=jnp.int64(0),
            feature=feature,
            max_left_code=threshold.max_left_code,
            min_right_code=threshold.max_left_code + 1,
            missing_side=threshold.missing_side,
            random_threshold=threshold.value,
        )
        selection = selection.raise_best_gain(gain, search.tie_margin)
        is_selected = selection.could_select(gain, split.feature_order)
        branches = lambda old: old._replace(split=split), lambda old: old
        return lax.cond(is_selected, *branches, selection), histogram

    is_varying = ranges.lowest != ranges.highest
    varying_mask = is_varying.astype(np.int64) << lanes
    if is_dense:
        varying_mask = reduce_lanes(lax.bitwise_or, varying_mask)
    lane_mask, carry = candidates.lane_mask & varying_mask, (selection, scratch.histogram)
    selection, histogram = for_each_set_bit(lane_mask, evaluate_lane, carry)
    scratch = node.record_variation(first_feature, is_varying, scratch)
    return selection, scratch._replace(histogram=histogram), lane_mask != 0


def _find_ranges(
    node: PreparedNode, entries: NodeEntries, buffer: Array
) -> tuple[Array, _CodeRanges]:
    """Return `buffer` with the codes of `entries`, and the range of the codes in `node`."""

    def store_code(entry: Lane, codes: Array) -> Array:
        index = entry.chunk * N_LANES + entry.lane
        return write_element_inline(codes, index, entries.read_code_inline(entry))

    def visit_chunk(chunk: Array, carry: tuple[Array, _CodeRanges]) -> tuple[Array, _CodeRanges]:
        codes, (lowest, highest, successor) = carry
        for entry in list_lanes(chunk):
            codes = prevent_fusion(partial(store_code, entry))(codes)

        def fold_codes(include: Callable[[Array, Array], Array], bound: Array) -> Array:
            chunk_codes = (entry.read_inline(codes) for entry in list_lanes(chunk))
            return prevent_fusion(lambda: reduce(include, chunk_codes, bound))()

        if node.search.config.has_missing_values:  # adding 1 wraps their code around to the minimum
            successor = fold_codes(lambda bound, code: lax.max(bound, code + 1), successor)
        lowest, highest = fold_codes(lax.min, lowest), fold_codes(lax.max, highest)
        return codes, _CodeRanges(lowest, highest, successor)

    limits, shape = np.iinfo(buffer.dtype), buffer.shape[1:]
    ranges = _CodeRanges(
        *(jnp.full(shape, x, buffer.dtype) for x in (limits.max, limits.min, limits.min))
    )
    if entries.implicit_code is not None:
        has_zeros = entries.n_entries < node.search.segment.size
        ranges = tree_where(has_zeros, _CodeRanges(*map(jnp.int64, (0, 0, 1))), ranges)
    return for_each_chunk(entries.n_entries, visit_chunk, (buffer, ranges))


def _draw_thresholds(
    node: PreparedNode, features: Array, entries: NodeEntries, codes: Array, ranges: _CodeRanges
) -> _Thresholds:
    """Return the random splits of `features`, whose `entries` have `codes` within `ranges`."""
    search, (lowest, highest, successor) = node.search, ranges
    missing_side = jnp.full_like(lowest, DROPPED)
    if search.config.has_missing_values:
        has_missing_values, highest = highest == np.iinfo(codes.dtype).max, successor - 1
        is_left = (lowest != highest) & (search.sample_missing_side(features) == 1)
        missing_side = jnp.where(has_missing_values, jnp.where(is_left, LEFT, RIGHT), missing_side)
    has_zeros = entries.n_entries < search.segment.size  # only in a sparse matrix
    finite_range = _find_finite_range(codes, entries.n_entries, has_zeros, lowest, highest)
    threshold = search.sample_threshold(features, *map(decode_float, finite_range))
    # XLA compares subnormal values as 0. Both sides must get a row, whatever the rounding.
    max_left_code = encode_float(threshold, codes.dtype)
    max_subnormal_code = 2 ** np.finfo(get_float_dtype(codes.dtype)).nmant - 1
    max_left_code = jnp.where(max_left_code == 0, max_subnormal_code, max_left_code)
    return _Thresholds(
        threshold, lax.max(lax.min(max_left_code, highest - 1), lowest), missing_side
    )


def _goes_left(codes: Array, thresholds: _Thresholds) -> Array:
    """Return whether `thresholds` send `codes` left."""
    shift = (thresholds.missing_side == LEFT).astype(codes.dtype)  # wraps missing codes around
    return codes + shift <= thresholds.max_left_code.astype(codes.dtype) + shift


def _sum_block_left_rows(
    node: PreparedNode, codes: Array, thresholds: _Thresholds, row_terms: RowTerms
) -> list[Array]:
    """Return each word of the sums of the rows whose `codes` go left of `thresholds`, by lane."""

    def add_word(word: int, chunk: Array, total: Array) -> Array:
        for row in list_lanes(chunk):
            goes_left = _goes_left(row.read_inline(codes), thresholds)
            total += jnp.where(goes_left, row.read_inline(row_terms.words)[word], 0)
        return total

    def add_chunk(chunk: Array, totals: list[Array]) -> list[Array]:
        return [
            prevent_fusion(partial(add_word, word))(chunk, total)
            for word, total in enumerate(totals)
        ]

    zeros = [jnp.zeros(N_LANES, np.int64)] * node.layout.n_words
    return for_each_chunk(node.search.segment.size, add_chunk, zeros)


def _sum_sides(
    entries: NodeEntries, goes_left: Callable[[Lane], Array], row_terms: RowTerms, histogram: Array
) -> tuple[Array, Array, Array]:
    """Return the sums of the left and of the right `entries`, and `histogram`, which is 0 again."""

    def get_side(entry: Lane) -> Array:
        return goes_left(entry).astype(np.int64)

    def add_chunk(chunk: Array, histogram: Array) -> Array:
        for entry in list_lanes(chunk):
            side = prevent_fusion(partial(get_side, entry))()
            histogram = row_terms.add_row(histogram, side, entries.read_row(entry))
        return histogram

    histogram = for_each_chunk(entries.n_entries, add_chunk, histogram)
    right_sums, left_sums = (read_element(histogram, jnp.int64(side)) for side in (0, 1))
    for side in 0, 1:
        histogram = write_element(histogram, jnp.int64(side), depend_on(0, left_sums, right_sums))
    return left_sums, right_sums, histogram


def _find_finite_range(
    codes: Array, count: Array, has_zeros: Array, lowest: Array, highest: Array
) -> tuple[Array, Array]:
    """Return the range of the finite values among the first `count` `codes`, and 0 if `has_zeros`.

    `lowest` and `highest` include infinities, which would put every threshold beyond all the finite
    values. Only if one of them is infinite are the codes read again.
    """

    def include_code(code: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low = jnp.where(code > -infinity, lax.min(bounds[0], code), bounds[0])
        return low, jnp.where(code < infinity, lax.max(bounds[1], code), bounds[1])

    def scan_codes() -> tuple[Array, Array]:
        bounds = jnp.where(is_unbounded, highest, lowest), jnp.where(is_unbounded, lowest, highest)
        bounds = include_code(jnp.where(has_zeros, 0, lowest), bounds)
        low, high = fori_loop(
            0,
            count,
            lambda i, b: include_code(read_element(codes, i).astype(codes.dtype), b),
            bounds,
        )
        return low, lax.max(high, low)

    infinity = np.array(np.inf, get_float_dtype(codes.dtype)).view(codes.dtype)
    is_unbounded = (lowest == -infinity) | (highest == infinity)
    return lax.cond(is_unbounded.any(), scan_codes, lambda: (lowest, highest))
