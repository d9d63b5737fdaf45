"""The properties of a feature matrix from which a growth strategy is chosen."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.growth.features.deduplication import hash_row_sample
from jaxcart.kernels.splitters.histogram.state import N_BINS
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace
from jaxcart.runtime.matrices import count_stored_nans

SAMPLE_ROW_COUNT = 2**8  # rows from which the number of distinct values is estimated
REDUCTION_WIDTH = 2**6  # rows that `find_missing_features` treats as one long row


def find_missing_features(X: AnyArray | sparse.csr_array) -> NDArray[np.bool_]:
    """Return a mask of the columns of `X` that contain NaN."""
    if isinstance(X, sparse.csr_array):
        return count_stored_nans(X) > 0
    if not math.isnan(X.min()):
        return np.zeros(X.shape[1], bool)
    if isinstance(X, np.ndarray) and X.flags.c_contiguous:
        # NumPy reduces slowly over many short rows, so reduce over fewer, longer ones first.
        n_reduced = len(X) // REDUCTION_WIDTH * REDUCTION_WIDTH
        groups = X[:n_reduced].reshape(-1, REDUCTION_WIDTH, X.shape[1])
        X = np.concatenate([groups.min(0) if n_reduced else X[:0], X[n_reduced:]])
    return np.asarray(get_array_namespace(X).isnan(X).any(axis=0))


@dataclass(frozen=True, eq=False)
class DatasetProfile:
    """What is known of a feature matrix before it is sorted or binned.

    The cached properties read `host_matrix` on first use, since most strategies need none of them.
    """

    n_rows: int
    # By feature. False for categorical features, in which "missing" is one more category.
    has_missing_values: NDArray[np.bool_]
    categorical: NDArray[np.bool_] | None = None  # by feature; None if no feature is categorical
    host_matrix: NumpyArray | None = None  # None if the matrix is sparse, traced or on a GPU
    is_deduplicated: bool = False  # whether duplicate rows have been merged already
    is_sparse: bool = False
    n_entries: int = 0  # that a sparse matrix stores

    @property
    def n_features(self) -> int:
        """The number of columns of the matrix."""
        return len(self.has_missing_values)

    @cached_property
    def estimated_bin_counts(self) -> tuple[int, ...]:
        """For each feature, about how many histogram bins it would get."""
        assert self.host_matrix is not None
        sample = np.sort(self.host_matrix[:: max(1, self.n_rows // SAMPLE_ROW_COUNT)], axis=0)
        n_distinct = 1 + (sample[1:] > sample[:-1]).sum(0)
        # A feature with many distinct values in the sample has still more in the whole matrix.
        return tuple(np.minimum(n_distinct + n_distinct**2 // 64, N_BINS).tolist())

    @cached_property
    def max_category_count(self) -> int:
        """An upper bound on the categories of any feature, one of which is "missing"; 0 if none."""
        assert self.host_matrix is not None
        features = () if self.categorical is None else np.flatnonzero(self.categorical)
        max_codes = (np.fmax.reduce(self.host_matrix[:, index], initial=0) for index in features)
        return int(max(max_codes, default=-2)) + 2

    @cached_property
    def row_sample_hashes(self) -> NDArray[np.uint64] | None:
        """The result of `hash_row_sample`: None unless the matrix has many duplicate rows."""
        if self.host_matrix is None or self.is_deduplicated:
            return None
        return hash_row_sample(self.host_matrix)
