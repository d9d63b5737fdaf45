"""Preparation of the features for the histogram splitter: the arrays of `BinnedFeatures`.

A value's *code* identifies its bin. Most features have 8-bit codes. A *wide* feature has 16-bit
codes, so that each of its values can have a bin. A row's codes are packed into 64-bit words: first
those of the 8-bit features, and then, from a new word, those of the wide ones.

A node's histograms are one flat array, in which a code's entry is at its feature's histogram offset
plus the code. Each 8-bit feature has `N_BINS` entries. The wide features share one offset, and the
codes of each continue from those of the previous one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.features import host_sort
from jaxcart.growth.features.bin_values import BinnedFeature, bin_feature
from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK
from jaxcart.kernels.splitters.histogram.state import (
    BYTES_PER_WORD,
    HAS_MULTI_VALUED_BINS,
    IS_CATEGORICAL,
    MAX_16BIT_BINS,
    MAX_PAIRWISE_ROWS,
    N_BINS,
    BinLayoutSizes,
    BinnedFeatures,
)
from jaxcart.runtime.arrays import NumpyArray, allocate_aligned_empty, allocate_aligned_zeros
from jaxcart.runtime.capacities import get_histogram_capacity
from jaxcart.runtime.threads import map_threads

MAX_WORD_MAJOR_LEAVES = 2**6  # trees with at most this many leaves read word-major codes faster
MIN_SUBTRACTION_ROWS = 2**9  # a smaller node builds its histograms as fast as it could subtract
SUB_BIN_ROWS = 2**3  # bounding a sub-bin takes as long as sorting and scanning one row
MAX_WIDE_BINS = 2**11  # of one wide feature
# The unused lanes of the last word of wide codes hold the codes 0, 1 and 2, which no feature has.
# With equal codes, each of a row's updates would wait for the previous one.
WIDE_PADDING, FIRST_WIDE_CODE = np.array([0, 0, 1, 2], np.uint16).view(np.int64)[0], 3


class BinningConfig(NamedTuple):
    """The options of binning, which depend on the sizes of a tree's nodes."""

    # Whether a row's words are adjacent. That suits small nodes, whose rows lie far apart.
    is_row_major: bool
    max_bins: int  # for the non-missing values of a feature with 8-bit codes
    max_wide_bins: int  # a feature with at most this many distinct values has a bin for each
    max_pairwise_rows: int  # a node of up to this many rows may compare all pairs of them instead
    min_subtraction_rows: int  # a node of this many rows keeps its histograms for its children
    n_sub_bin_rows: int  # a bin of several times as many rows is divided before it is sorted


class _FeatureEntry(NamedTuple):
    """One feature's entries in the per-feature arrays of `BinnedFeatures`, in their order."""

    byte_offset: int
    code_mask: int
    histogram_offset: int
    first_code: int
    n_bins: int
    missing_code: int
    flags: int
    max_pairwise_rows: int


def choose_binning(n_leaves: int, n_rows: int) -> BinningConfig:
    """Return the options for a tree with up to `n_leaves` leaves on `n_rows` rows.

    A bin costs 6 ns in each node, and the search inside multi-valued bins costs 2 ns for each row
    and level. They break even at rows × levels / (3 × nodes) bins, here rounded up to a power of 2.
    """
    break_even_bins = 2 ** (n_rows * n_leaves.bit_length() // (3 * n_leaves)).bit_length()
    return BinningConfig(
        is_row_major=n_leaves > MAX_WORD_MAJOR_LEAVES,
        max_bins=N_BINS - 1,  # one code is left for missing values
        max_wide_bins=min(break_even_bins, MAX_WIDE_BINS) if break_even_bins > N_BINS else 0,
        max_pairwise_rows=MAX_PAIRWISE_ROWS,
        min_subtraction_rows=MIN_SUBTRACTION_ROWS,
        n_sub_bin_rows=SUB_BIN_ROWS,
    )


def bin_features(
    X: NumpyArray,
    categorical: NDArray[np.bool_] | None,
    config: BinningConfig,
    min_capacity: int,
    n_threads: int,
) -> BinnedFeatures:
    """Bin all the columns of `X` on up to `n_threads`, and return NumPy arrays for the kernels.

    `categorical` is a mask of the features. The buffers of codes and ranks have at least
    `min_capacity` elements, which must not be fewer than `X` has.
    """
    n_rows, capacity = len(X), 1 << (min_capacity - 1).bit_length()
    n_threads = host_sort.limit_thread_count(n_threads, X.size)
    # Only features with multi-valued bins write their ranks, and untouched pages cost no memory.
    ranks = allocate_aligned_empty(capacity, np.uint32)
    features = _bin_columns(X, ranks[: X.size].reshape(-1, n_rows), config, n_threads)
    entries, max_ranks, sizes = _assign_histogram_entries(features, categorical, config)
    codes = allocate_aligned_empty(capacity, np.int64)
    code_strides = _pack_codes(features, entries, codes, config.is_row_major, n_threads)
    feature_arrays = np.zeros((len(_FeatureEntry._fields), len(max_ranks) // N_BINS), np.int32)
    feature_arrays[:, : len(entries)] = np.transpose(entries)
    return BinnedFeatures._make(
        (codes, code_strides, ranks, np.int64(n_rows), max_ranks, sizes, *feature_arrays, None)
    )


def _bin_columns(
    X: NumpyArray, ranks: NDArray[np.uint32], config: BinningConfig, n_threads: int
) -> list[BinnedFeature]:
    """Apply `bin_feature` to each column of `X`, with the (feature, row) buffer `ranks`.

    If the wide features need more than `MAX_16BIT_BINS` codes, the largest get 8-bit codes instead.
    """
    n_rows, n_features = X.shape
    group_size = min(BYTES_PER_WORD, -(-n_features // n_threads))

    def bin_group(start: int) -> list[BinnedFeature]:
        columns = np.empty((min(group_size, n_features - start), n_rows))
        host_sort.copy_transposed(X[:, start : start + group_size], columns)
        return [
            bin_feature(values, feature_ranks, config.max_bins, config.max_wide_bins)
            for values, feature_ranks in zip(columns, ranks[start:])
        ]

    def rebin_in_8_bits(index: int) -> None:
        values = X[:, index].astype(np.float64)
        features[index] = bin_feature(values, ranks[index], config.max_bins, 0)

    groups = map_threads(bin_group, range(0, n_features, group_size), n_threads)
    features = [feature for group in groups for feature in group]
    wide = sorted((item.n_bins, index) for index, item in enumerate(features) if item.is_16bit)
    n_fitting = np.cumsum([n_bins for n_bins, _ in wide]).searchsorted(
        MAX_16BIT_BINS + 1 - FIRST_WIDE_CODE
    )
    map_threads(rebin_in_8_bits, [index for _, index in wide[n_fitting:]], n_threads)
    return features


def _assign_histogram_entries(
    features: list[BinnedFeature], categorical: NDArray[np.bool_] | None, config: BinningConfig
) -> tuple[list[_FeatureEntry], NDArray[np.int64], BinLayoutSizes]:
    """Lay out the codes and histograms of `features`.

    Returns an entry for each feature, `BinnedFeatures.max_ranks` and `BinnedFeatures.sizes`.
    """
    n_wide = sum(feature.is_16bit for feature in features)
    n_8bit = len(features) - n_wide
    first_wide_byte = -(-n_8bit // BYTES_PER_WORD) * BYTES_PER_WORD
    max_ranks = allocate_aligned_zeros(get_histogram_capacity(len(features)) * N_BINS, np.int64)
    next_8bit_byte, next_wide_byte, next_wide_code = 0, first_wide_byte, FIRST_WIDE_CODE
    entries = []
    for index, feature in enumerate(features):
        n_bins, n_value_bins = feature.n_bins, len(feature.max_ranks)
        if feature.is_16bit:
            byte_offset, code_mask, first_code = next_wide_byte, 2**16 - 1, next_wide_code
            histogram_offset = first_wide_byte * N_BINS
            next_wide_byte, next_wide_code = next_wide_byte + 2, next_wide_code + n_bins
        else:
            byte_offset, code_mask = next_8bit_byte, N_BINS - 1
            histogram_offset = byte_offset * N_BINS
            # Histograms lie a multiple of 4 KiB apart, where a CPU's loads wait for unrelated
            # stores (4K aliasing). So the features of a word start at different codes.
            stagger = byte_offset % BYTES_PER_WORD * N_BINS // BYTES_PER_WORD
            first_code = min(stagger, N_BINS - n_bins)
            next_8bit_byte += 1

        flags = HAS_MULTI_VALUED_BINS * bool(feature.is_multi_valued.any())
        # If every bin has one value, no ranks are stored by row, and a code serves as its rank.
        bin_ranks = feature.max_ranks if flags else first_code + 1 + np.arange(n_value_bins)
        feature_max_ranks = max_ranks[histogram_offset + first_code :][:n_bins]
        feature_max_ranks[:n_value_bins] = 2 * bin_ranks + feature.is_multi_valued
        feature_max_ranks[n_value_bins:] = 2 * MISSING_LAST_RANK
        # Comparing the pairs of n rows takes as long as scanning 2n² bins, most of them empty.
        max_pairwise_rows = int(min(2 + (n_bins / 2) ** 0.5, config.max_pairwise_rows))
        if categorical is not None and categorical[index]:
            flags, max_pairwise_rows = IS_CATEGORICAL, 0
        position = byte_offset, code_mask, histogram_offset, first_code
        missing_code = first_code + n_value_bins
        entries.append(_FeatureEntry(*position, n_bins, missing_code, flags, max_pairwise_rows))

    entries_per_word = BYTES_PER_WORD * N_BINS
    n_wide_entries = -(-next_wide_code // entries_per_word) * entries_per_word if n_wide else 0
    n_entries = first_wide_byte * N_BINS + n_wide_entries
    sizes = np.array(
        [n_8bit, n_wide, n_entries, config.min_subtraction_rows, config.n_sub_bin_rows]
    )
    return entries, max_ranks, BinLayoutSizes._make(sizes)


def _pack_codes(
    features: list[BinnedFeature],
    entries: list[_FeatureEntry],
    codes: NDArray[np.int64],
    is_row_major: bool,
    n_threads: int,
) -> tuple[np.int64, np.int64]:
    """Pack the codes of `features` into `codes`, at the byte offsets of their `entries`.

    Returns the strides in `codes` to the next row and to the next word.
    """
    n_rows = len(features[0].codes)
    word_indices = np.array([entry.byte_offset for entry in entries]) // BYTES_PER_WORD
    n_words = int(word_indices.max()) + 1
    used_codes = codes[: n_words * n_rows]
    needs_transpose = is_row_major and n_words > 1
    words = np.empty_like(used_codes) if needs_transpose else used_codes
    words = words.reshape(n_words, n_rows)

    def pack_word(word_index: int) -> None:
        indices = np.flatnonzero(word_indices == word_index)
        words[word_index] = WIDE_PADDING if features[indices[0]].is_16bit else 0
        for index in indices:
            feature, entry = features[index], entries[index]
            dtype = np.dtype(np.uint16 if feature.is_16bit else np.uint8)
            lane_index = entry.byte_offset % BYTES_PER_WORD // dtype.itemsize
            lane = words[word_index].view(dtype)[lane_index :: BYTES_PER_WORD // dtype.itemsize]
            lane[:] = feature.codes + dtype.type(entry.first_code)

    map_threads(pack_word, range(n_words), n_threads)
    if not needs_transpose:
        return np.int64(1), np.int64(n_rows)
    host_sort.copy_transposed(words.T, used_codes.reshape(n_rows, n_words).T)
    return np.int64(n_words), np.int64(1)
