"""Conversion of a CSR matrix to the padded buffers in which the kernels read it by rows."""

import numpy as np
from scipy import sparse

from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK
from jaxcart.kernels.splitters.sorting.node_sort import RankedFeatures
from jaxcart.kernels.splitters.sparse_rows import ABSENT_ENTRY, SparseRows
from jaxcart.kernels.state import FeatureBlock
from jaxcart.runtime.arrays import pad_to_capacity
from jaxcart.runtime.capacities import get_key_capacity, get_row_capacity


def pad_sparse_rows(X: sparse.csr_array) -> SparseRows:
    """Return the positions of the stored entries of `X`, in NumPy arrays."""
    row_starts = pad_to_capacity(X.indptr, get_row_capacity(X.shape[0]), np.int64)
    features = pad_to_capacity(X.indices, get_key_capacity(X.nnz + 1), np.int32)
    return SparseRows._make((row_starts, features))


def rank_sparse_features(X: sparse.csr_array, with_values: bool) -> FeatureBlock:
    """Return all of `X` as the block of `SparseSortSplitter`, in NumPy arrays.

    A rank is that of a value in the whole matrix. `with_values` adds the values themselves.
    """
    if not X.data.all():
        X = X.copy()
        X.eliminate_zeros()
    rows = pad_sparse_rows(X)
    distinct = np.unique(np.concatenate([X.data, np.zeros(1)]))
    ranks = pad_to_capacity(distinct.searchsorted(X.data), len(rows.features), np.uint32)
    ranks[ABSENT_ENTRY] = distinct.searchsorted(0)
    ranks += 1  # 0 is `MISSING_FIRST_RANK`
    ranks[: X.nnz][np.isnan(X.data)] = MISSING_LAST_RANK
    values = pad_to_capacity(X.data, len(ranks), np.float64) if with_values else None
    first_feature, n_features, stride = np.array([0, X.shape[1], 0])
    tables = RankedFeatures._make((stride, values, ranks, rows))
    return FeatureBlock(first_feature, n_features, tables)
