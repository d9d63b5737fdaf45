"""The best split of a feature, from a histogram with a bin for each of its distinct values.

1. Each row is added to the bin of its rank, and the bin is marked in a bitmap.
2. The bitmap gives the nonempty bins in ascending order. They are listed with their cumulative
   sums, and cleared for the next feature.
3. Each boundary between two listed bins is a threshold, whose left side is the cumulative sum.

Step 2 visits only the marked bins, so the cost depends on the node's rows and hardly on the number
of distinct values. This is a counting sort that never moves a row.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.sequential.backend import update_maximum
from jaxcart.kernels.depth_first.chunks import (
    for_each_chunk,
    list_lanes,
)
from jaxcart.kernels.depth_first.codes import NodeEntries
from jaxcart.kernels.depth_first.selection import CodeSplit, PreparedNode, SplitSelection
from jaxcart.kernels.depth_first.state import BinList, CategoryScratch, SearchScratch
from jaxcart.kernels.primitives.bitmaps import for_each_set_bit, mark_bit
from jaxcart.kernels.primitives.loops import (
    depend_on,
    fori_loop,
    prevent_fusion,
    read_element,
    run_if,
    write_element,
    write_element_inline,
)
from jaxcart.kernels.primitives.pytrees import zero_unless
from jaxcart.kernels.splitters.categorical.ordering import get_group, order_groups
from jaxcart.kernels.splitters.categorical.subsets import SubsetSums
from jaxcart.kernels.state import DROPPED, LEFT, RIGHT


class _Listing(NamedTuple):
    """The state of step 2."""

    histogram: Array
    bins: BinList
    n_bins: Array
    total: Array  # (group, word): the sums of the bins listed so far


def search_rank_histogram(
    node: PreparedNode,
    feature: Array,
    draw: Array,
    entries: NodeEntries,
    selection: SplitSelection,
    scratch: SearchScratch,
) -> tuple[SplitSelection, SearchScratch, Array]:
    """Return `selection` and `scratch` after `feature`, and whether its `entries` vary."""
    search, feature_order = node.search, node.get_feature_order(feature, draw)
    config, tables = search.config, search.features.tables
    scratch, n_bins, total = _list_bins(node, feature, entries, scratch)

    is_categorical, only_boundary = search.is_categorical(feature), jnp.int64(-1)
    if config.has_categorical_features:
        scratch, only_boundary = run_if(
            is_categorical & (n_bins > 1),
            lambda carry: _order_categories(node, feature, n_bins, carry[0]),
            (scratch, only_boundary),
        )
    last_code = read_element(scratch.bins.code, n_bins - 1)
    has_missing_values = jnp.bool_(False)
    if config.has_missing_values:
        is_last_missing = last_code == read_element(tables.missing_code, feature)
        has_missing_values = is_last_missing & ~is_categorical

    def scan_direction(
        is_missing_left: Array, carry: tuple[SplitSelection, Array]
    ) -> tuple[SplitSelection, Array]:
        """Evaluate every boundary, with the last bin on the left if `is_missing_left` is 1."""
        selection, gains = carry
        missing_sums = None
        if config.has_missing_values:
            last_sums = total - read_element(scratch.bins.cumulative_sums, n_bins - 2)
            missing_sums = zero_unless(is_missing_left == 1, last_sums)

        def compute_gain(boundary: Array) -> Array:
            sums = read_element(scratch.bins.cumulative_sums, boundary)
            gain = node.compute_gain(feature, sums if missing_sums is None else sums + missing_sums)
            if config.has_random_thresholds:
                return jnp.where(boundary == only_boundary, gain, -np.inf)
            return gain

        def store_gain(boundary: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            gain = prevent_fusion(compute_gain)(boundary)
            return write_element(carry[0], boundary, gain), update_maximum(gain, carry[1])

        def select_first_tied(selection: SplitSelection) -> SplitSelection:
            def is_not_tied(boundary: Array) -> Array:
                return ~(read_element(gains, boundary) >= selection.min_tied_gain)

            boundary = lax.while_loop(prevent_fusion(is_not_tied), lambda i: i + 1, 0 * n_bins)
            side = jnp.where(is_missing_left == 1, LEFT, RIGHT)
            split = CodeSplit(
                gain=read_element(gains, boundary),
                feature_order=feature_order,
                threshold_order=2 * boundary + is_missing_left,
                feature=feature,
                max_left_code=read_element(scratch.bins.code, boundary),
                min_right_code=read_element(scratch.bins.code, boundary + 1),
                missing_side=jnp.where(has_missing_values, side, DROPPED).astype(np.int64),
                random_threshold=jnp.float64(0),
            )
            return selection.select_split(split)

        n_boundaries = n_bins - 1 - is_missing_left
        gains, gain = fori_loop(0, n_boundaries, store_gain, (gains, jnp.float64(-np.inf)))
        selection = selection.raise_best_gain(gain, search.tie_margin)
        could_select = selection.could_select(gain, feature_order)
        return lax.cond(could_select, select_first_tied, lambda same: same, selection), gains

    carry = selection, scratch.gains
    if config.has_missing_values:
        n_directions = (n_bins > 1) * (1 + has_missing_values)
        selection, gains = fori_loop(0, n_directions, scan_direction, carry)
    else:
        selection, gains = scan_direction(jnp.int64(0), carry)
    scratch = scratch._replace(gains=gains)

    if scratch.categories is not None:
        is_selected = (selection.split.feature == feature) & (selection.split.gain > -np.inf)
        selection, categories = run_if(
            is_categorical & is_selected,
            lambda carry: _store_selected_categories(scratch.bins, n_bins, *carry),
            (selection, scratch.categories),
        )
        scratch = scratch._replace(categories=categories)
    return selection, scratch, n_bins > 1


def _list_bins(
    node: PreparedNode, feature: Array, entries: NodeEntries, scratch: SearchScratch
) -> tuple[SearchScratch, Array, Array]:
    """Run steps 1 and 2. Return `scratch` with its `bins` filled, their count, and their sums."""
    search, layout = node.search, node.layout
    n_ranks = read_element(search.features.tables.n_ranks, feature)
    fits_register = n_ranks <= 64  # the bitmap is then one word, and never goes to memory

    def add_chunk(chunk: Array, histogram: Array) -> tuple[Array, list[Array]]:
        codes = [entries.read_code(entry) for entry in list_lanes(chunk)]
        for code, row in zip(codes, map(entries.read_row, list_lanes(chunk))):
            if entries.implicit_code is not None:
                histogram = scratch.row_terms.add_row(histogram, entries.implicit_code, row, -1)
            histogram = scratch.row_terms.add_row(histogram, code, row)
        return histogram, codes

    def mark_in_register(chunk: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (histogram, codes), word = add_chunk(chunk, carry[0]), carry[1]
        for code in codes:
            word |= 1 << (code & 63)
        return histogram, word

    def mark_in_memory(chunk: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        (histogram, codes), bitmaps = add_chunk(chunk, carry[0]), carry[1]
        for code in codes:
            bitmaps = mark_bit(bitmaps, code)
        return histogram, bitmaps

    histogram, word = scratch.histogram, 0 * n_ranks
    bitmaps = [scratch.bin_bitmap, scratch.word_bitmap]
    if (zero_code := entries.implicit_code) is not None:
        # The bin of zero starts with all the node's rows, and each stored entry leaves it.
        histogram = write_element(histogram, zero_code, node.sums)
        has_zeros = entries.n_entries < search.segment.size
        word = (has_zeros & fits_register).astype(np.int64) << (zero_code & 63)
        bitmaps = run_if(has_zeros & ~fits_register, lambda b: mark_bit(b, zero_code), bitmaps)

    histogram, word = for_each_chunk(
        entries.n_entries * fits_register, mark_in_register, (histogram, word)
    )
    histogram, (bin_bitmap, word_bitmap) = for_each_chunk(
        entries.n_entries * ~fits_register, mark_in_memory, (histogram, bitmaps)
    )

    def list_word(
        first_word: Array, bit: Array, carry: tuple[_Listing, Array]
    ) -> tuple[_Listing, Array]:
        (listing, bitmap), index = carry, first_word + bit
        word = read_element(bitmap, index)
        listing = for_each_set_bit(word, partial(_list_bin, 64 * index), listing)
        return listing, write_element(bitmap, index, depend_on(0, word))

    def list_words(
        index: Array, carry: tuple[tuple[_Listing, Array], Array]
    ) -> tuple[tuple[_Listing, Array], Array]:
        word = read_element(carry[1], index)
        listed = for_each_set_bit(word, partial(list_word, 64 * index), carry[0])
        return listed, write_element(carry[1], index, depend_on(0, word))

    zero = jnp.int64(0)
    listing = _Listing(histogram, scratch.bins, zero, jnp.zeros(layout.bin_shape, np.int64))
    listing = for_each_set_bit(word, partial(_list_bin, zero), listing)
    n_words = ~fits_register * ((n_ranks + 4095) >> 12)
    (listing, bin_bitmap), word_bitmap = fori_loop(
        0, n_words, list_words, ((listing, bin_bitmap), word_bitmap)
    )
    scratch = scratch._replace(
        histogram=listing.histogram,
        bin_bitmap=bin_bitmap,
        word_bitmap=word_bitmap,
        bins=listing.bins,
    )
    return scratch, listing.n_bins, listing.total


def _list_bin(first_code: Array, bit: Array, listing: _Listing) -> _Listing:
    """Return `listing` with the bin `first_code + bit` moved from its histogram to its list."""

    def add_bin(histogram: Array, code: Array, total: Array) -> Array:
        return read_element(histogram, code) + total

    def clear_bin(histogram: Array, code: Array, total: Array) -> Array:
        return write_element_inline(histogram, code, depend_on(0, total))

    code = first_code + bit
    total = prevent_fusion(add_bin)(listing.histogram, code, listing.total)
    histogram = prevent_fusion(clear_bin)(listing.histogram, code, total)
    bins = write_element(listing.bins, listing.n_bins, BinList(code, total))
    return _Listing(histogram, bins, -~listing.n_bins, total)


def _order_categories(
    node: PreparedNode, feature: Array, n_bins: Array, scratch: SearchScratch
) -> tuple[SearchScratch, Array]:
    """Reorder the `n_bins` listed bins, so that the best subset of categories is a prefix.

    Also returns the boundary after the categories that a random splitter sends left.
    """
    search, layout, bins = node.search, node.layout, scratch.bins
    assert scratch.categories is not None

    @prevent_fusion
    def read_bin(index: Array) -> Array:
        earlier = zero_unless(index > 0, read_element(bins.cumulative_sums, index - 1))
        return read_element(bins.cumulative_sums, index) - earlier

    def read_group(index: Array) -> SubsetSums:
        sums = read_bin(index)
        return layout.count_rows(sums), layout.to_evaluator_sums(sums)

    def append_bin(
        index: Array, carry: tuple[BinList, Array, Array]
    ) -> tuple[BinList, Array, Array]:
        (reordered, total, n_left), source = carry, get_group(groups, index)
        entry = BinList(read_element(bins.code, source), total + read_bin(source))
        n_left += read_element(groups.score, source) == 0
        return write_element(reordered, index, entry), entry.cumulative_sums, n_left

    def copy_bin(index: Array, bins: BinList) -> BinList:
        return write_element(bins, index, read_element(reordered, index))

    categories = replace(search.segment, start=jnp.int64(0), size=n_bins)
    groups = order_groups(search, feature, categories, read_group, scratch.categories.groups)
    initial = scratch.categories.reordered_bins, jnp.zeros(layout.bin_shape, np.int64), 0 * n_bins
    reordered, _, n_left = fori_loop(0, n_bins, append_bin, initial)
    return scratch._replace(
        bins=fori_loop(0, n_bins, copy_bin, bins),
        categories=scratch.categories._replace(groups=groups, reordered_bins=reordered),
    ), n_left - 1


def _store_selected_categories(
    bins: BinList, n_bins: Array, selection: SplitSelection, scratch: CategoryScratch
) -> tuple[SplitSelection, CategoryScratch]:
    """Record the sides of the `n_bins` categories of the selected split, listed in `bins`."""
    boundary = selection.split.threshold_order >> 1

    def store_category(index: Array, scratch: CategoryScratch) -> CategoryScratch:
        code = read_element(bins.code, index)
        return scratch._replace(
            selected_codes=write_element(scratch.selected_codes, index, code),
            goes_right=write_element(scratch.goes_right, code, index > boundary),
        )

    selection = selection._replace(split=selection.split._replace(max_left_code=n_bins))
    return selection, fori_loop(0, n_bins, store_category, scratch)
