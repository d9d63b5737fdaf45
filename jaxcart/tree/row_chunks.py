"""Presenting the rows of a matrix as the fixed-size arrays that the CPU's traversal kernels read.

A chunk may be overwritten by the next one.
"""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcart.kernels.predict.sparse_traversal import FIRST_ENTRY, SparseChunk
from jaxcart.runtime.arrays import (
    ALIGNMENT_BYTES,
    NumpyArray,
    allocate_aligned_zeros,
    count_bytes_to_alignment,
)
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.floats import to_sortable_bits_in_place

CHUNK_SIZE = 2**18  # dense elements, unless one row has more
MIN_ENTRY_CAPACITY = 2**17  # 1.5 MiB, so that the kernel finds the copied entries in the cache
ROW_CAPACITY = 2**15  # of a sparse chunk
# The kernel widens float32 itself, and XLA before JAX 0.12 would flush subnormal values to zero.
_VIEWED_DTYPES = [np.float64] if jax.__version_info__ < (0, 12) else [np.float64, np.float32]


class RowChunk(NamedTuple):
    """The consecutive `rows` of a matrix. Dense ones start at `first_element` of `buffers`."""

    rows: range
    buffers: NumpyArray | SparseChunk
    first_element: int = 0


def _allocate_sparse_buffers(entry_capacity: int) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """Return the `row_starts`, `features` and `values` of a chunk of `entry_capacity` entries."""
    return (
        allocate_aligned_zeros(ROW_CAPACITY, np.int32),
        allocate_aligned_zeros(entry_capacity, np.int32),
        allocate_aligned_zeros(entry_capacity, np.float64),
    )


class _ThreadBuffers(threading.local):
    """Each thread's reusable buffers, which spare a call the page faults of new ones."""

    def __init__(self) -> None:
        self.dense = allocate_aligned_zeros(CHUNK_SIZE, np.float64)
        self.sparse = _allocate_sparse_buffers(MIN_ENTRY_CAPACITY)


_thread_buffers = _ThreadBuffers()


def iterate_dense_chunks(
    X: NumpyArray, max_rows: int, as_sortable_bits: bool, rows: range
) -> Iterator[RowChunk]:
    """Return the `rows` of `X` in chunks of at most `max_rows`, as floats or `as_sortable_bits`.

    The float chunks of a large, contiguous `X` are views of it, except for a few rows at its ends.
    """
    is_large = X.size >= 2 * CHUNK_SIZE and X.shape[1] * X.itemsize < CHUNK_SIZE
    is_viewable = (
        is_large and X.dtype in _VIEWED_DTYPES and X.flags.c_contiguous and X.flags.aligned
    )
    if is_viewable and not as_sortable_bits:
        return _view_rows(X, max_rows, rows)
    return _copy_rows(X, max_rows, rows, as_sortable_bits)


def _copy_rows(
    X: NumpyArray, max_rows: int, rows: range, as_sortable_bits: bool = False
) -> Iterator[RowChunk]:
    """Yield the chunks of `iterate_dense_chunks` as float64 copies."""
    buffer, n_features = _thread_buffers.dense, X.shape[1]
    if n_features > CHUNK_SIZE:
        buffer = allocate_aligned_zeros(round_up_capacity(n_features, CHUNK_SIZE, 0), np.float64)
    step = min(max_rows, len(buffer) // n_features)
    for start in rows[::step]:
        stop = min(start + step, rows.stop)
        elements = buffer[: (stop - start) * n_features]
        elements.reshape(-1, n_features)[:] = X[start:stop]
        if as_sortable_bits:
            to_sortable_bits_in_place(elements, np.isnan(elements))
        yield RowChunk(range(start, stop), buffer.view(np.uint64) if as_sortable_bits else buffer)


def _view_rows(X: NumpyArray, max_rows: int, rows: range) -> Iterator[RowChunk]:
    """Yield the chunks of `iterate_dense_chunks` as aligned views, which JAX does not copy."""
    n_features, unit = X.shape[1], ALIGNMENT_BYTES // X.itemsize
    offset = count_bytes_to_alignment(X) // X.itemsize
    aligned = X.reshape(-1)[offset : offset + (X.size - offset) // unit * unit]
    start = min(max(rows.start, -(-offset // n_features)), rows.stop)
    # The last row is a copy, since JAX references a call's arguments until its next call.
    stop = max(min(rows.stop - 1, (offset + len(aligned)) // n_features), start)
    yield from _copy_rows(X, max_rows, range(rows.start, start))
    while start < stop:
        element = start * n_features - offset
        first = min(element // unit * unit, len(aligned) - CHUNK_SIZE)
        n_rows = min(max_rows, stop - start, (first + CHUNK_SIZE - element) // n_features)
        view = aligned[first : first + CHUNK_SIZE]
        yield RowChunk(range(start, start + n_rows), view, element - first)
        start += n_rows
    yield from _copy_rows(X, max_rows, range(stop, rows.stop))


def iterate_sparse_chunks(X: sparse.csr_array, max_rows: int, rows: range) -> Iterator[RowChunk]:
    """Yield the `rows` of `X` in chunks of at most `max_rows`.

    `X` must have no duplicate entries, so that any row fits in a chunk.
    """
    capacity = round_up_capacity(X.shape[1] + FIRST_ENTRY, MIN_ENTRY_CAPACITY, 2**23)
    buffers = _thread_buffers.sparse
    if capacity != MIN_ENTRY_CAPACITY:
        buffers = _allocate_sparse_buffers(capacity)
    row_starts, features, values = buffers
    start, max_rows = rows.start, min(max_rows, ROW_CAPACITY - 1)
    while start < rows.stop:
        first_entry = X.indptr[start]
        offsets = X.indptr[start : min(rows.stop, start + max_rows) + 1] - first_entry
        n_rows = int(offsets.searchsorted(capacity - FIRST_ENTRY, "right")) - 1
        source = slice(first_entry, X.indptr[start + n_rows])
        target = slice(FIRST_ENTRY, FIRST_ENTRY + offsets[n_rows])
        row_starts[: n_rows + 1] = FIRST_ENTRY + offsets[: n_rows + 1]
        features[target], values[target] = X.indices[source], X.data[source]
        yield RowChunk(range(start, start + n_rows), SparseChunk._make(buffers))
        start += n_rows
