"""Operations on a feature matrix that may be dense or sparse.

A sparse feature matrix is a `csr_array` of float32 or float64, with sorted indices and no duplicate
entries. It has no `len`, its `size` counts only the stored entries, and `np.asarray` wraps it in an
object array, so code that may receive one uses `shape` and these functions.
"""

from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.memory import require_memory

type HostMatrix = NumpyArray | sparse.csr_array
type AnyMatrix = jax.Array | HostMatrix


def to_canonical_csr(X: sparse.sparray | sparse.spmatrix) -> sparse.csr_array:
    """Return the 2D `X` in CSR format, with sorted indices and duplicate entries summed.

    The result shares the arrays of an `X` that is already in that form.
    """
    matrix = sparse.csr_array(X)  # a new object, without the format flags that `X` has cached
    if not matrix.has_canonical_format:
        matrix = matrix.copy() if X.format == "csr" else matrix
        matrix.sum_duplicates()  # in place
    return matrix


def to_host_matrix(X: AnyMatrix) -> HostMatrix:
    """Return `X` unchanged if it is sparse, and otherwise as a NumPy array."""
    return X if isinstance(X, sparse.csr_array) else np.asarray(X)


def to_dense_matrix(X: AnyMatrix) -> AnyArray:
    """Return a dense copy of `X` if it is sparse, and otherwise `X`.

    Raises MemoryError if the copy would not fit.
    """
    if not isinstance(X, sparse.csr_array):
        return X
    n_bytes = X.shape[0] * X.shape[1] * X.dtype.itemsize
    require_memory(n_bytes, f"a dense copy of the sparse X of shape {X.shape}")
    return X.toarray()


def count_matrix_bytes(X: AnyMatrix) -> int:
    """Return the memory that `X` occupies."""
    arrays = (X.data, X.indices, X.indptr) if isinstance(X, sparse.csr_array) else (X,)
    return sum(array.nbytes for array in arrays)


def count_stored_nans(X: sparse.csr_array) -> NDArray[np.intp]:
    """Return the number of NaN in each column of the sparse `X`."""
    return np.bincount(X.indices[np.isnan(X.data)], minlength=X.shape[1])


def read_elements(X: HostMatrix, rows: NumpyArray, features: NumpyArray) -> NumpyArray:
    """Return `X[rows, features]` as a dense array, for one-dimensional indices of equal length."""
    return X[rows, features] if len(rows) else np.zeros(0, X.dtype)  # SciPy's would be sparse


def create_column_reader(X: HostMatrix) -> Callable[[int], NumpyArray]:
    """Return a function from a feature index to that column of `X`, as a dense array."""
    if not isinstance(X, sparse.csr_array):
        return X.T.__getitem__
    columns = X.tocsc()

    def read_column(feature: int) -> NumpyArray:
        entries = slice(*columns.indptr[feature : feature + 2])
        column = np.zeros(columns.shape[0], columns.dtype)
        column[columns.indices[entries]] = columns.data[entries]
        return column

    return read_column


def create_block_reader(X: HostMatrix, features: NDArray[np.intp]) -> Callable[[slice], NumpyArray]:
    """Return a function from a slice of rows to `X[rows, features]`, as a dense array."""
    if not isinstance(X, sparse.csr_array):
        return lambda rows: X[rows].T[features].T
    selected = X[:, features]
    return lambda rows: selected[rows].toarray()
