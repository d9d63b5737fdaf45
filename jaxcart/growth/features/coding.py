"""Conversion of a dense or sparse matrix to the integer codes of depth-first growth.

`jaxcart.kernels.depth_first.codes` defines the codes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.growth.features.host_sort import copy_transposed, limit_thread_count, sort_columns
from jaxcart.growth.features.sparse_rows import pad_sparse_rows
from jaxcart.growth.features.value_index import index_values
from jaxcart.kernels.depth_first.chunks import N_LANES
from jaxcart.kernels.depth_first.codes import (
    MAX_CODE,
    CodedFeatures,
    DenseCodes,
    SparseCodes,
    get_float_dtype,
)
from jaxcart.runtime.arrays import NumpyArray, allocate_aligned_zeros, pad_to_capacity
from jaxcart.runtime.capacities import get_feature_capacity, get_key_capacity
from jaxcart.runtime.threads import map_threads

CHUNK_ELEMENTS = 2**15  # the values that are coded together, which stay in the cache
CACHE_LINE_VALUES = 8  # reading fewer columns of a row takes as long
MIN_LONG_COLUMN_ROWS = 2**12  # shorter columns are ranked many at a time
# Rows of more bytes are stored by columns if nodes sample features: a node then reads few of them.
MAX_ROW_MAJOR_BYTES = 128

# The ranks from 0, each feature's distinct values in turn, and their count by feature.
type _RankedColumns = tuple[NumpyArray, NDArray[np.float64], NDArray[np.intp]]


class CodedMatrix(NamedTuple):
    """A matrix as the kernels read it, and the values of its ranks."""

    features: CodedFeatures  # of NumPy arrays
    values: NDArray[np.float64]  # the distinct values of each ranked feature in turn, ascending
    value_starts: NDArray[np.intp]  # by feature: the index in `values` of rank 0
    is_ranked: bool  # every feature

    @property
    def max_ranks(self) -> int:
        """The largest number of ranks of any feature."""
        return int(self.features.n_ranks.max())

    @property
    def entry_capacity(self) -> int:
        """The length of the buffers of a sparse matrix's entries, or 0 for a dense matrix."""
        matrix = self.features.matrix
        return len(matrix.rows) if isinstance(matrix, SparseCodes) else 0

    @property
    def float_code_dtype(self) -> type[np.signedinteger] | None:
        """The type of the float codes, or None if every feature is ranked."""
        return None if self.is_ranked else self.features.matrix.codes.dtype.type

    def decode_values(self, codes: NumpyArray, features: NumpyArray) -> NDArray[np.float64]:
        """Return the value of each of `codes` in the corresponding one of `features`."""
        if self.is_ranked:
            return self.values[self.value_starts[features] + codes]
        magnitudes = np.abs(codes).astype(self.float_code_dtype)
        floats = magnitudes.view(get_float_dtype(magnitudes.dtype))
        values = np.copysign(floats, codes, dtype=float).astype(np.float64, copy=False)
        if len(self.values):
            ranked = np.flatnonzero(np.asarray(self.features.n_ranks)[features] > 0)
            values[ranked] = self.values[self.value_starts[features[ranked]] + codes[ranked]]
        return values


def code_dense_matrix(
    X: NumpyArray, is_ranked: NDArray[np.bool_], samples_features: bool, n_threads: int
) -> CodedMatrix:
    """Return `X` with ranks for the features in `is_ranked`, and float codes for the others."""
    n_rows, n_features = X.shape
    dtype = _choose_code_dtype(n_rows, is_ranked.all())
    if not is_ranked.all() and _fits_float32(X):
        dtype = np.int32
    width = 1 if is_ranked.all() else N_LANES  # the features that are always adjacent
    n_blocks = -(-n_features // width)
    buffer = allocate_aligned_zeros(get_key_capacity(n_rows * n_blocks * width), dtype)
    is_row_major = n_features * buffer.itemsize <= MAX_ROW_MAJOR_BYTES or not samples_features
    codes = buffer[: n_rows * n_blocks * width].reshape(n_rows, n_blocks, width)
    if not is_row_major:
        codes = codes.reshape(n_blocks, n_rows, width).swapaxes(0, 1)
    if not is_ranked.all():
        _write_float_blocks(X, codes)

    def rank_chunk(features: NDArray[np.intp]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        is_range = features[-1] - features[0] < len(features)
        selector = slice(features[0], features[-1] + 1) if is_range else features
        columns = np.empty((len(features), n_rows))
        copy_transposed(X[:, selector], columns)
        if n_rows >= MIN_LONG_COLUMN_ROWS:
            parts = list(map(rank_long_column, features, columns))
            return np.concatenate(parts), np.array(list(map(len, parts)))
        ranks, values, n_ranks = _rank_integers(columns) or _rank_by_sorting(columns)
        codes[:, features // width, features % width] = ranks.T
        return values, n_ranks

    def rank_long_column(feature: int, column: NDArray[np.float64]) -> NDArray[np.float64]:
        ranks, values = index_values(column) or _rank_by_sorting(column[None])[:2]
        codes[:, feature // width, feature % width] = ranks
        return values

    ranked = np.flatnonzero(is_ranked)
    n_threads = limit_thread_count(n_threads, len(ranked) * n_rows)
    step = max(1, CHUNK_ELEMENTS // n_rows, min(CACHE_LINE_VALUES, len(ranked) // (2 * n_threads)))
    chunks = [ranked[start : start + step] for start in range(0, len(ranked), step)]
    results = map_threads(rank_chunk, chunks, n_threads)
    values, n_ranks = np.zeros(0), np.zeros(n_features, np.intp)
    if results:
        values, n_ranks[ranked] = map(np.concatenate, zip(*results))
    row_stride, stride = width * np.array([n_blocks, 1] if is_row_major else [1, n_rows], np.int64)
    feature_strides = (stride, np.int64(1)) if width > 1 else (N_LANES * stride, stride)
    matrix = DenseCodes._make((buffer, row_stride, *feature_strides))
    return _create_coded_matrix(matrix, values, n_ranks)


def code_sparse_matrix(X: sparse.csr_array, is_ranked: NDArray[np.bool_]) -> CodedMatrix:
    """Return the nonzero values of `X`: ranks for the features in `is_ranked`, else float codes.

    Zero has a rank in every ranked feature. `X` must have no duplicate entries.
    """
    columns = sparse.csc_array(X)
    columns.eliminate_zeros()
    (n_rows, n_features), capacity = X.shape, get_key_capacity(columns.nnz + 1)
    codes = allocate_aligned_zeros(2 * capacity, _choose_code_dtype(n_rows + 1, is_ranked.all()))
    if not is_ranked.all():
        codes.view(np.float64)[: columns.nnz] = columns.data
        _encode_floats(codes[: columns.nnz])
    values, (n_ranks, zero_codes) = np.zeros(0), np.zeros((2, n_features), np.intp)
    if is_ranked.any():
        counts = np.diff(columns.indptr)
        entries = slice(columns.nnz) if is_ranked.all() else is_ranked.repeat(counts).nonzero()
        codes[entries], zero_codes[is_ranked], values, n_ranks[is_ranked] = _rank_entries(
            columns.data[entries], counts[is_ranked]
        )
    columns.data = codes[: columns.nnz]
    rows = columns.tocsr()
    codes[capacity : capacity + rows.nnz] = rows.data
    feature_capacity = get_feature_capacity(n_features + 1)
    matrix = SparseCodes._make(
        (
            codes,
            pad_to_capacity(columns.indices, capacity, np.int32),
            pad_to_capacity(columns.indptr, feature_capacity, np.int64),
            pad_to_capacity(zero_codes, feature_capacity, np.int64),
            pad_sparse_rows(rows),
        )
    )
    return _create_coded_matrix(matrix, values, n_ranks)


def _rank_entries(
    entries: NumpyArray, counts: NumpyArray
) -> tuple[NumpyArray, NumpyArray, NDArray[np.float64], NDArray[np.intp]]:
    """Rank the nonzero `entries` of features that have `counts` consecutive ones each, from 0.

    Returns their ranks, each feature's rank of zero, each feature's distinct values in turn, and
    their count by feature.
    """
    # A key is a feature and the rank of a value in the whole matrix.
    distinct = np.unique(np.concatenate([entries, np.zeros(1)]))
    feature_keys = np.arange(len(counts)) * len(distinct)
    keys = distinct.searchsorted(entries)
    keys += feature_keys.repeat(counts)
    zero_keys = feature_keys + distinct.searchsorted(0)
    all_keys = np.sort(np.concatenate([keys, zero_keys]))
    all_keys = all_keys[np.diff(all_keys, prepend=-1) > 0]
    starts = all_keys.searchsorted(feature_keys)
    ranks = all_keys.searchsorted(keys) - starts.repeat(counts)
    values, n_ranks = distinct[all_keys % len(distinct)], np.diff(starts, append=len(all_keys))
    return ranks, all_keys.searchsorted(zero_keys) - starts, values, n_ranks


def _choose_code_dtype(max_ranks: int, is_ranked: bool | np.bool_) -> type[np.integer]:
    """Return the narrowest dtype for `max_ranks` ranks, or for float codes unless `is_ranked`."""
    return (np.uint16 if max_ranks <= 2**16 else np.int32) if is_ranked else np.int64


def _create_coded_matrix(
    matrix: DenseCodes | SparseCodes, values: NDArray[np.float64], n_ranks: NDArray[np.intp]
) -> CodedMatrix:
    """Return the result for `matrix`, whose features have `n_ranks` consecutive `values` each."""
    value_stops = n_ranks.cumsum()
    is_last_missing = np.isnan(np.append(values, np.zeros(1))[value_stops - 1]) & (n_ranks > 0)
    missing_codes = np.where(
        is_last_missing,
        n_ranks - 1,
        np.iinfo(matrix.codes.dtype).max if not n_ranks.all() else MAX_CODE,
    )
    capacity = get_feature_capacity(len(n_ranks) + 1)
    by_feature = (pad_to_capacity(array, capacity, np.int64) for array in (n_ranks, missing_codes))
    return CodedMatrix(
        CodedFeatures._make((matrix, *by_feature)),
        values,
        value_stops - n_ranks,
        bool(n_ranks.all()),
    )


@np.errstate(all="ignore")
def _fits_float32(X: NumpyArray) -> bool:
    """Return whether each value of `X` is a float32 that XLA does not treat as 0: no subnormal."""

    def is_exact(values: NumpyArray) -> bool:
        rounded = values.astype(np.float32)
        # Subtracting 1 from the magnitude's bits makes those of 0 the highest.
        if ((rounded.view(np.uint32) << 1) - 1).min() < 2**24 - 1:
            return False
        is_equal = rounded == values
        return bool(is_equal.all() or (is_equal | np.isnan(rounded)).all())

    return all(is_exact(X[rows]) for rows in _split_rows(X))


def _split_rows(X: NumpyArray) -> list[slice]:
    """Return row ranges of `X` with about `CHUNK_ELEMENTS` values each."""
    step = max(1, CHUNK_ELEMENTS // X.shape[1])
    return [slice(start, start + step) for start in range(0, len(X), step)]


def _write_float_blocks(X: NumpyArray, codes: NumpyArray) -> None:
    """Write the float codes of `X` to `codes`, of shape (row, block, lane)."""
    block_dtype = np.dtype((np.void, N_LANES * codes.itemsize))  # NumPy copies it as one element
    for rows in _split_rows(X):
        chunk = np.zeros((len(X[rows]), codes[0].size), codes.dtype)
        chunk.view(get_float_dtype(codes.dtype))[:, : X.shape[1]] = X[rows]
        _encode_floats(chunk)
        codes.view(block_dtype)[rows, :, 0] = chunk.view(block_dtype)


def _encode_floats(codes: NumpyArray) -> None:
    """Replace the bit patterns of floats in the integer array `codes` by their float codes."""
    floats, limits = codes.view(get_float_dtype(codes.dtype)), np.iinfo(codes.dtype)
    if not floats.size or (floats.min() >= 0 and codes.min() >= 0):  # no NaN, and no sign bit
        return
    is_missing, is_negative = np.isnan(floats), np.signbit(floats)
    np.subtract(limits.min, codes, out=codes, where=is_negative)  # minus the magnitude's bits
    codes[is_missing] = limits.max


def _rank_integers(columns: NDArray[np.float64]) -> _RankedColumns | None:
    """Rank each row of `columns` by a table. Return None unless all are close integers."""
    low, high = (extreme.reduce(columns, axis=1, keepdims=True) for extreme in (np.fmin, np.fmax))
    with np.errstate(invalid="ignore", over="ignore"):
        width = (high - low).max() + 2
    if width <= 2 * columns.shape[1] and max(-low.min(), high.max()) < 2**52:
        filled = np.fmin(columns, high + 1)  # which replaces NaN
        indices = filled.astype(np.intp)
        if np.array_equal(indices, filled):
            indices += np.arange(len(columns))[:, None] * int(width) - low.astype(np.intp)
            occurs = np.zeros((len(columns), int(width)), bool)
            occurs.ravel()[indices] = True
            ranks_by_value = occurs.cumsum(axis=1, dtype=np.int32) - 1
            values = low + np.arange(int(width))
            values[values > high] = np.nan
            return ranks_by_value.take(indices), values[occurs], ranks_by_value[:, -1] + np.intp(1)
    return None


def _rank_by_sorting(columns: NDArray[np.float64]) -> _RankedColumns:
    """Rank each row of `columns`, which has shape (feature, row)."""
    keys = columns.copy().view(np.uint64)
    sort_columns(keys)
    rows, sparse_ranks = keys.astype(np.uint32), keys >> np.uint64(32)
    is_first = np.ones(keys.shape, bool)
    np.not_equal(sparse_ranks[:, 1:], sparse_ranks[:, :-1], out=is_first[:, 1:])
    sorted_ranks = is_first.astype(np.int32).cumsum(axis=1, dtype=np.int32) - 1
    indices = rows + np.arange(len(columns))[:, None] * columns.shape[1]
    ranks = np.empty(keys.shape, np.int32)
    ranks.ravel()[indices] = sorted_ranks
    return ranks, columns.take(indices.compress(is_first.ravel())), sorted_ranks[:, -1] + np.intp(1)
