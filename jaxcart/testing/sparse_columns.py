"""A sparse `X` behind the indexing that the checks use on a dense one."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse


class SparseColumns:
    """The transpose of the sparse `X`, of which only the indexed elements are made dense."""

    def __init__(self, X: sparse.csr_array) -> None:
        self._by_row, self._by_feature = X, X.T.tocsr()

    def __len__(self) -> int:
        """Return the number of features."""
        return int(self._by_row.shape[1])

    def __getitem__(
        self, key: tuple[int | NDArray[np.intp], NDArray[np.intp]]
    ) -> NDArray[np.float64]:
        """Return the elements at `key`: a feature or features of shape (n, 1), and rows."""
        features, rows = key
        block = self._by_feature[np.ravel(features)][:, rows].toarray().astype(np.float64)
        return block if np.ndim(features) else block[0]

    def find_stored_features(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the features that have a stored entry in any of `rows`, in ascending order."""
        return np.unique(self._by_row[rows].indices).astype(np.intp)
