"""The distribution of the training targets in each leaf of a regression tree."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.arrays import NumpyArray, make_attributes_read_only
from jaxcart.tree.structure import Tree

_WEIGHT_UNIT = 2.0**62  # the fixed-point weight of a whole leaf


@dataclass(frozen=True, eq=False)
class LeafTargets:
    """One output's training targets by leaf, without the rows that they came from.

    Pickles hold instances, so the class, its module and its fields must keep their names.

    Attributes
    ----------
    offsets : ndarray of shape (leaves + 1,)
        Leaf i, counted in node order, has the entries ``offsets[i]:offsets[i + 1]``.
    values : ndarray of shape (entries,)
        The distinct targets of each leaf, in ascending order.
    cdf : ndarray of shape (entries,)
        The fraction of the leaf's weight on the targets up to and including that value.
    """

    offsets: NDArray[np.intp]
    values: NDArray[np.float64]
    cdf: NDArray[np.float64]

    def __post_init__(self) -> None:
        make_attributes_read_only(self)

    def __setstate__(self, state: dict[str, NumpyArray]) -> None:
        LeafTargets.__init__(self, **state)  # makes the arrays read-only

    @classmethod
    def from_sorted_rows(
        cls, leaves: NDArray[np.integer], values: NDArray[np.float64], weights: NDArray[np.float64]
    ) -> Self:
        """Return the distributions of rows with ascending targets `values`, and `weights`.

        `leaves` holds each row's leaf node. Every leaf must have a positive total weight.
        """
        keys = np.sort(leaves.astype(np.int64) << 32 | np.arange(len(leaves)))
        leaves, order = keys >> 32, keys & 2**32 - 1
        values, weights = values[order], weights[order]
        is_leaf_end = np.append(leaves[1:] != leaves[:-1], True)
        stops = np.flatnonzero(is_leaf_end) + 1
        sizes = np.diff(stops, prepend=0)
        starts = stops - sizes

        # A float prefix sum would carry the rounding error of all earlier leaves. An integer one
        # wraps around, and its differences within a leaf are exact.
        fractions = weights / np.add.reduceat(weights, starts).repeat(sizes)
        sums = np.append(0, np.rint(fractions * _WEIGHT_UNIT).astype(np.int64).cumsum())
        cdf = (sums[1:] - sums[starts].repeat(sizes)) / (sums[stops] - sums[starts]).repeat(sizes)

        is_entry_end = is_leaf_end | np.append(values[1:] != values[:-1], True)
        offsets = np.append(0, np.flatnonzero(is_leaf_end[is_entry_end]) + 1)
        return cls(offsets, values[is_entry_end], cdf[is_entry_end])

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        """The size of the arrays, in bytes."""
        return self.offsets.nbytes + self.values.nbytes + self.cdf.nbytes

    def merge_leaves(self, tree: Tree, pruned: Tree) -> Self:
        """Convert these distributions of `tree` to those of its pruned copy `pruned`."""
        # Each new leaf replaces consecutive old ones, and has as many rows as they have together.
        old_row_ends, new_row_ends = (t.n_node_samples[t.is_leaf].cumsum() for t in (tree, pruned))
        new_leaves = new_row_ends.searchsorted(old_row_ends)
        old_weights, new_weights = (t.weighted_n_node_samples[t.is_leaf] for t in (tree, pruned))
        fractions, starts = np.diff(self.cdf, prepend=0), self.offsets[:-1]
        fractions[starts] = self.cdf[starts]
        sizes, order = np.diff(self.offsets), self.values.argsort()
        weights = fractions * (old_weights / new_weights[new_leaves]).repeat(sizes)
        leaves = new_leaves.repeat(sizes)
        return self.from_sorted_rows(leaves[order], self.values[order], weights[order])
