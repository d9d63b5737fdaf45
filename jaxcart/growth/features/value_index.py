"""Ranking a column without sorting it, which most columns of a real table allow.

Close integers index a table of the values that occur. Other columns of few distinct values go
through a hash table, so that only the distinct ones are sorted.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.arrays import NumpyArray

MAX_COUNTED_RANGE = 2**16  # integers within this range are counted, and not sorted
# Integers within this range are their own indices: a few unused values cost less than counting.
MAX_DIRECT_RANGE = 16
MAX_HASHED_VALUES = 2**12  # a feature with more distinct values is sorted
SAMPLE_ROW_COUNT = 2**8  # rows from which the method is chosen
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class ValueIndex(NamedTuple):
    """A column as indices into its ascending `values`, of which NaN is the last if it occurs."""

    indices: NumpyArray  # by row
    values: NDArray[np.float64]  # those of at most `MAX_DIRECT_RANGE` close integers may be unused

    @property
    def has_missing_values(self) -> bool:
        """Whether the last value is NaN."""
        return bool(np.isnan(self.values[-1]))


def index_values(values: NDArray[np.float64]) -> ValueIndex | None:
    """Return the index of the contiguous column `values`, or None if it has to be sorted."""
    return _index_integers(values) or _index_by_hashing(values)


@np.errstate(all="ignore")
def _index_integers(values: NDArray[np.float64]) -> ValueIndex | None:
    """Index `values` by subtracting their minimum. Returns None unless they are close integers."""
    sample = values[:: 1 + len(values) // SAMPLE_ROW_COUNT]
    if (np.floor(sample) < sample).any():
        return None
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if not (high - low < min(MAX_COUNTED_RANGE, 2**8 + len(values)) and abs(low) < 2**30):
        return None
    indices, n_values = values.astype(np.int32), int(high - low) + 1
    is_not_integer = indices != values
    indices -= int(low)
    if has_missing_values := bool(is_not_integer.any()):
        if (is_not_integer != np.isnan(values)).any():
            return None
        np.putmask(indices, is_not_integer, n_values)
    candidates = low + np.arange(n_values + has_missing_values)
    candidates[n_values:] = np.nan
    if n_values <= MAX_DIRECT_RANGE:
        return ValueIndex(indices, candidates)
    native_indices, occurs = indices.astype(np.intp), np.zeros(len(candidates), bool)
    occurs[native_indices] = True
    if not occurs.all():
        indices = (occurs.cumsum(dtype=np.int32) - 1).take(native_indices)
    return ValueIndex(indices, candidates[occurs])


def _index_by_hashing(values: NDArray[np.float64]) -> ValueIndex | None:
    """Index `values` through a hash table, in a third of the time of a sort.

    Returns None if there are too many distinct values.
    """
    sample = np.sort(values[:: 1 + len(values) // SAMPLE_ROW_COUNT])
    sample = sample[sample == sample]
    n_increases = np.count_nonzero(sample[1:] > sample[:-1])
    n_repeats = len(sample) - 1 - n_increases
    if n_repeats < n_increases**2 / MAX_HASHED_VALUES:  # the birthday estimate of the value count
        return None
    bits, table_bits = values.view(np.uint64), 12 if n_increases < 32 else 15
    hashes = bits * HASH_MULTIPLIER
    buckets = np.right_shift(hashes, np.uint64(64 - table_bits), out=hashes).view(np.intp)
    hash_table = np.full(2**table_bits, bits[0])  # the first value also marks an empty bucket
    hash_table[buckets] = bits
    used_buckets = np.append(np.flatnonzero(hash_table != bits[0]), buckets[0])
    if len(used_buckets) > min(MAX_HASHED_VALUES, len(hash_table) // 4):
        return None
    colliding_rows = np.flatnonzero(hash_table.take(buckets) != bits)
    candidates = np.append(hash_table[used_buckets].view(np.float64), values[colliding_rows])
    distinct, candidate_indices = np.unique(candidates, return_inverse=True)  # NaN is last
    bucket_indices = np.zeros(len(hash_table), np.min_scalar_type(len(distinct)))
    bucket_indices[used_buckets] = candidate_indices[: len(used_buckets)]
    indices = bucket_indices.take(buckets)
    indices[colliding_rows] = candidate_indices[len(used_buckets) :]
    return ValueIndex(indices, distinct + 0.0)  # which has no -0.0
