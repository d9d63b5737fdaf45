"""The surrogate splits of a fitted tree, as one table. Pickles name this module and its class."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.arrays import NumpyArray, make_attributes_read_only

_CATEGORY_FIELDS = "category_offsets", "category_codes", "category_left"


@dataclass(frozen=True, eq=False)
class Surrogates:
    """The type of ``tree_.surrogates``: read-only arrays with an entry for each surrogate split.

    They are sorted by node, and within a node by descending agreement.

    Attributes
    ----------
    node : ndarray
        The node whose split the surrogate predicts.
    feature, threshold, is_reversed : ndarray
        A numeric surrogate sends ``x[feature] <= threshold`` left, or right if ``is_reversed``. A
        categorical one has a NaN threshold.
    agreement : ndarray
        The fraction of the weight that the surrogate sends the same way as the split, among the
        node's rows that have the split's feature. A row without the surrogate's feature disagrees.
    adjusted_agreement : ndarray
        ``(agreement - majority) / (1 - majority)``, where the majority is the agreement of sending
        every row to the heavier side.
    neighbours : ndarray of shape (surrogates, 2)
        The training values on either side of a threshold; NaN for a categorical surrogate.
    category_offsets, category_codes, category_left : ndarray
        The categories of each categorical surrogate, and whether each goes left, as in `Tree`.
    """

    node: NDArray[np.intp]
    feature: NDArray[np.intp]
    threshold: NDArray[np.float64]
    is_reversed: NDArray[np.bool_]
    agreement: NDArray[np.float64]
    adjusted_agreement: NDArray[np.float64]
    neighbours: NDArray[np.float64]
    category_offsets: NDArray[np.intp]
    category_codes: NDArray[np.int32]
    category_left: NDArray[np.bool_]

    def __post_init__(self) -> None:
        make_attributes_read_only(self)

    def __setstate__(self, state: dict[str, NumpyArray]) -> None:
        Surrogates.__init__(self, **state)  # makes the arrays read-only

    def __len__(self) -> int:
        return len(self.node)

    def get_indices(self, node: int) -> range:
        """Return the indices of the surrogates of `node`, best first."""
        return range(*self.node.searchsorted([node, node + 1]).tolist())

    def take(self, indices: NDArray[np.intp]) -> "Surrogates":
        """Return the surrogates at `indices`, in that order."""
        counts = np.diff(self.category_offsets)[indices]
        offsets = np.append(0, counts.cumsum())
        shifts = np.repeat(self.category_offsets[indices] - offsets[:-1], counts)
        entries = np.arange(offsets[-1]) + shifts
        arrays = vars(self).items()
        return replace(
            self,
            **{name: array[indices] for name, array in arrays if name not in _CATEGORY_FIELDS},
            category_offsets=offsets,
            category_codes=self.category_codes[entries],
            category_left=self.category_left[entries],
        )


def concatenate_surrogates(tables: Sequence[Surrogates]) -> Surrogates:
    """Return the entries of `tables`, of which there is at least one, as one table."""
    arrays = {
        field.name: np.concatenate([getattr(table, field.name) for table in tables])
        for field in fields(Surrogates)
    }
    counts = np.concatenate([np.diff(table.category_offsets) for table in tables])
    return Surrogates(**arrays | {"category_offsets": np.append(0, counts.cumsum())})
