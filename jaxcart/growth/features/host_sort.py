"""Sorting feature columns with NumPy, which on a CPU is several times as fast as XLA.

A *sort key* is a uint64 with the rank of a value in its high half and the row index in its low
half. Ranks compare exactly as the float64 values do, but need not be consecutive. Missing values
have `MISSING_LAST_RANK`.
"""

import numpy as np
from numpy.typing import NDArray

from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.floats import to_sortable_bits_in_place

TRANSPOSE_TILE_ELEMENTS = 2**15  # a tile of this size stays in the cache
MIN_ELEMENTS_PER_THREAD = 2**17  # a smaller sort takes less time than starting a thread saves

_RANK_SHIFT = np.uint64(32)


def limit_thread_count(n_threads: int, n_elements: int) -> int:
    """Return how many of `n_threads` are worth using to sort or bin `n_elements` values."""
    return max(1, min(n_threads, n_elements // MIN_ELEMENTS_PER_THREAD))


def copy_transposed(source: NumpyArray, destination: NumpyArray) -> None:
    """Copy the (row, column) `source` to the (column, row) `destination`, tile by tile."""
    n_rows, n_columns = source.shape
    step = max(1, TRANSPOSE_TILE_ELEMENTS // n_columns) if n_columns > 1 else n_rows
    for row in range(0, n_rows, step):
        destination[:, row : row + step] = source[row : row + step].T


def sort_columns(columns: NDArray[np.uint64]) -> None:
    """Replace the float64 bit patterns in the (column, row) array `columns` by sorted keys.

    NumPy sorts packed integers in 12 ns each, and takes 31 ns for an argsort.
    """
    values = columns.view(np.float64)
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
        is_missing = rounded != rounded
        is_float32 = ((rounded == values) | is_missing).all()
    if is_float32:  # the 32 bits of a value serve as its rank
        np.left_shift(to_sortable_bits_in_place(rounded, is_missing), _RANK_SHIFT, out=columns)
        columns |= np.arange(columns.shape[1], dtype=np.uint64)
        columns.sort()
        return

    order, sorted_bits = _argsort_bits(to_sortable_bits_in_place(values, is_missing))
    columns[:, 0] = 1
    np.not_equal(sorted_bits[:, 1:], sorted_bits[:, :-1], out=columns[:, 1:])
    columns.cumsum(1, out=columns)
    if is_missing.any():
        columns[sorted_bits == ~np.uint64(0)] = MISSING_LAST_RANK
    columns <<= _RANK_SHIFT
    columns |= order.view(np.uint64)


def _argsort_bits(bits: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Return the stable ascending order of each column of `bits`, and the sorted bits.

    The row index replaces the lowest bits, so that a plain sort gives the order. If values differ
    only in those bits, a stable argsort of the nearly sorted result corrects it.
    """
    n_columns, n_rows = bits.shape
    row_mask = np.uint64(2 ** (n_rows - 1).bit_length() - 1)
    packed = bits & ~row_mask
    packed |= np.arange(n_rows, dtype=np.uint64)
    packed.sort()
    packed &= row_mask
    order, column_starts = packed.view(np.int64), np.arange(0, bits.size, n_rows)[:, None]
    sorted_bits = np.ascontiguousarray(bits).take(order + column_starts if n_columns > 1 else order)
    if (sorted_bits[:, 1:] < sorted_bits[:, :-1]).any():
        correction = sorted_bits.argsort(kind="stable") + column_starts
        return order.take(correction), sorted_bits.take(correction)
    return order, sorted_bits


def copy_missing_first(keys: NDArray[np.uint64], destination: NDArray[np.uint64]) -> None:
    """Copy the sorted `keys` to `destination`, with their missing values moved to the front."""
    n_missing = len(keys) - keys.searchsorted(np.uint64(MISSING_LAST_RANK) << _RANK_SHIFT)
    # Only the row index is kept, since MISSING_FIRST_RANK is 0.
    destination[:n_missing] = keys[-n_missing:].astype(np.uint32)
    destination[n_missing:] = keys[:-n_missing]


def rank_columns(columns: NDArray[np.uint64], ranks: NDArray[np.uint32]) -> None:
    """Write to `ranks` the rank, from 1, of each float64 bit pattern in `columns`.

    Both have shape (column, row), and `columns` may be overwritten. The ranks are small, so that a
    radix sort of them needs few passes.
    """
    values = columns.view(np.float64)
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.uint16)
    if np.array_equal(integers, values):  # pixels, counts and codes serve as their own ranks
        np.add(integers, 1, out=ranks, dtype=np.uint32)
        return
    sort_columns(columns)
    sparse_ranks = (columns >> _RANK_SHIFT).astype(np.uint32)
    dense_ranks = np.ones_like(sparse_ranks)
    np.not_equal(sparse_ranks[:, 1:], sparse_ranks[:, :-1], out=dense_ranks[:, 1:])
    dense_ranks.cumsum(1, out=dense_ranks)
    dense_ranks[sparse_ranks == MISSING_LAST_RANK] = MISSING_LAST_RANK
    np.put_along_axis(ranks, columns.astype(np.uint32), dense_ranks, 1)
