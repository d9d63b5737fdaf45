"""Assignment of one feature's values to histogram bins.

A feature with few enough distinct values gets a bin for each. Otherwise some bins are
*multi-valued*, and each row's exact rank is kept too, so that the kernels can search inside a bin.
Missing values have a bin of their own, after all the others.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.features import host_sort
from jaxcart.growth.features.value_index import index_values
from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK
from jaxcart.kernels.splitters.histogram.state import N_BINS
from jaxcart.runtime.arrays import NumpyArray


class BinnedFeature(NamedTuple):
    """One feature's bins. The arrays by bin do not include the bin of the missing values."""

    codes: NumpyArray  # by row: the bin index, as uint8 or uint16
    max_ranks: NDArray[np.intp]  # by bin: the rank of its largest value
    is_multi_valued: NDArray[np.bool_]  # by bin
    has_missing_values: bool

    @property
    def n_bins(self) -> int:
        """The number of bins, including that of the missing values."""
        return len(self.max_ranks) + self.has_missing_values

    @property
    def is_16bit(self) -> bool:
        """Whether the codes need two bytes."""
        return len(self.max_ranks) >= N_BINS


def bin_feature(
    values: NDArray[np.float64], ranks: NDArray[np.uint32], max_bins: int, max_wide_bins: int
) -> BinnedFeature:
    """Bin `values`, which are overwritten. If a bin is multi-valued, fill `ranks` for each row.

    With at most `max(max_bins, max_wide_bins)` distinct values, each gets a bin. With more, they
    share at most `max_bins` bins.
    """
    max_values = max(max_bins, max_wide_bins)
    if (index := index_values(values)) is None:
        return _bin_by_sorting(values, ranks, max_bins, max_values)
    has_missing_values = index.has_missing_values
    n_values = len(index.values) - has_missing_values
    if n_values <= max_values:
        codes = index.indices.astype(_get_code_dtype(n_values), copy=False)
        is_multi_valued = np.zeros(n_values, bool)
        return BinnedFeature(codes, np.arange(1, n_values + 1), is_multi_valued, has_missing_values)

    indices = index.indices.astype(np.intp)
    counts = np.bincount(indices, minlength=n_values)[:n_values]
    max_ranks = _find_bin_ends(counts.cumsum(), max_bins, max_values) + 1
    np.add(indices, 1, out=ranks, casting="unsafe")
    if has_missing_values:
        np.putmask(ranks, indices == n_values, MISSING_LAST_RANK)
    value_counts = _to_differences(max_ranks)
    codes = _repeat_codes(np.append(value_counts, 1)).take(indices)
    return BinnedFeature(codes, max_ranks, value_counts > 1, has_missing_values)


def _get_code_dtype(n_value_bins: int) -> type[np.uint8 | np.uint16]:
    """Return the smallest type for the codes of `n_value_bins` bins and the missing values' bin."""
    return np.uint8 if n_value_bins < N_BINS else np.uint16


def _repeat_codes(counts: NDArray[np.intp]) -> NumpyArray:
    """Return the code of each bin `counts` times. The last bin is that of the missing values."""
    return np.arange(len(counts), dtype=_get_code_dtype(len(counts) - 1)).repeat(counts)


def _to_differences(cumulative: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the array whose cumulative sum is `cumulative`."""
    differences = cumulative.copy()
    differences[1:] -= cumulative[:-1]
    return differences


def _find_bin_ends(
    cumulative_counts: NDArray[np.intp], max_bins: int, max_values: int
) -> NDArray[np.intp]:
    """Return the index of the last distinct value of each bin.

    `cumulative_counts` gives for each distinct value the number of rows that are at most that
    value. Beyond `max_values` values, they share `max_bins` bins. Those are narrower at both ends
    of the range, where the bound on the gain within a bin is loosest.
    """
    if len(cumulative_counts) <= max_values:
        return np.arange(len(cumulative_counts))
    quantiles = np.sin(np.arange(1, max_bins) * (np.pi / 2 / max_bins)) ** 2
    ends = cumulative_counts.searchsorted(quantiles * cumulative_counts[-1])
    # A value that spans two quantiles gets a bin of its own, so the previous value ends a bin too.
    frequent_values = ends[1:][(ends[1:] == ends[:-1]) & (ends[1:] > 0)]
    return np.unique(np.concatenate([ends, frequent_values - 1, [len(cumulative_counts) - 1]]))


def _bin_by_sorting(
    values: NDArray[np.float64], ranks: NDArray[np.uint32], max_bins: int, max_values: int
) -> BinnedFeature:
    """Implement `bin_feature` for any `values`, by sorting them in place."""
    keys = values.view(np.uint64)
    host_sort.sort_columns(keys[None])
    sorted_ranks = (keys >> np.uint64(32)).astype(np.uint32)
    rows = np.bitwise_and(keys, np.uint64(2**32 - 1), out=keys).view(np.int64)
    value_ranks = sorted_ranks[: sorted_ranks.searchsorted(np.uint32(MISSING_LAST_RANK))]
    is_last_of_value = np.append(value_ranks[1:] != value_ranks[:-1], len(value_ranks) > 0)
    cumulative_counts = np.flatnonzero(is_last_of_value) + 1
    bin_ends = _find_bin_ends(cumulative_counts, max_bins, max_values)
    bin_row_counts = _to_differences(np.append(cumulative_counts[bin_ends], len(rows)))
    is_multi_valued = _to_differences(bin_ends + 1) > 1
    codes = np.empty(len(rows), _get_code_dtype(len(bin_ends)))
    codes[rows] = _repeat_codes(bin_row_counts)
    if is_multi_valued.any():
        # Consecutive ranks give sub-bins of equal sizes, and take fewer passes to sort.
        value_ranks[0] = 1
        value_ranks[1:] = is_last_of_value[:-1]
        value_ranks.cumsum(out=value_ranks)
        ranks[rows] = sorted_ranks
    max_ranks = bin_ends + 1
    return BinnedFeature(codes, max_ranks, is_multi_valued, bool(bin_row_counts[-1]))
