"""Thresholds for an exported model that receives its rows rounded to float32.

scikit-learn rounds `X` to float32, and so does JAX with x64 off. All the float64 values that round
to the same float32 as a threshold then go to the same child, although some lie on each side of it.
Moving the threshold by less than one float32 step chooses that child. This module chooses it for
the value that the feature is known to have there or, failing that, is most likely to have.

The known values are the splits' neighbours (`Tree.neighbours`): the largest training value that
went left and the smallest that went right. `Tree.float32_sides` covers the rows outside a tree's
sample. `float32_errors` checks the result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.matrices import HostMatrix, create_column_reader
from jaxcart.tree.float32_sides import LEFT_SIDE, RIGHT_SIDE
from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates

type Floats = NDArray[np.float64]

FLOAT32_DIGITS = 6  # decimals with this many significant digits stay distinct in float32
MAX_DECIMAL_DIGITS = 11  # a value with more is assumed to be computed, not measured or typed

_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # exact in float64
_FLOAT32 = np.finfo(np.float32)


def round_to_float32(values: Floats) -> Floats:
    """Return `values` rounded to the nearest float32, as float64."""
    return values.astype(np.float32).astype(np.float64)


def round_to_digits(values: Floats, n_digits: int) -> Floats:
    """Return the floats that are nearest to `values` rounded to `n_digits` significant digits."""
    magnitude = np.nan_to_num(np.floor(np.log10(np.abs(values))), posinf=0, neginf=0)
    exponent = (n_digits - 1 - magnitude).astype(np.intp)
    scale = _POWERS_OF_TEN.take(np.abs(exponent), mode="clip")
    rounded = np.where(
        exponent > 0, np.rint(values * scale) / scale, np.rint(values / scale) * scale
    )
    needs_text = np.abs(exponent) >= len(_POWERS_OF_TEN)  # the scale would be inexact
    rounded[needs_text] = [float(f"{value:.{n_digits}g}") for value in values[needs_text].tolist()]
    return rounded


def is_decimal(values: Floats, n_digits: int) -> NDArray[np.bool_]:
    """Return which `values` have at most `n_digits` significant digits, and are normal float32s.

    "Normal" refers to the magnitude alone, and includes 0.
    """
    is_in_range = (np.abs(values) >= _FLOAT32.tiny) & (np.abs(values) <= _FLOAT32.max)
    return (is_in_range & (round_to_digits(values, n_digits) == values)) | (values == 0)


def _get_sides(splits: Tree | Surrogates) -> NDArray[np.int8]:
    """Return the `float32_sides` of `splits`, or zeros if no training row is out of sample."""
    sides = splits.float32_sides if isinstance(splits, Tree) else None
    return np.zeros(len(splits.feature), np.int8) if sides is None else sides


class NumericSplits(NamedTuple):
    """The splits of some trees that separate two values of a numeric feature, sorted by feature.

    Each array has one element per split. Splits of missing against non-missing values, whose
    threshold is infinite, are left out.
    """

    feature: NDArray[np.intp]
    node_indices: NDArray[np.intp]  # into the concatenated nodes of all the trees
    threshold: Floats
    left_neighbour: Floats  # the largest training value that went left; NaN if unknown
    right_neighbour: Floats  # the smallest training value that went right; NaN if unknown
    sides: NDArray[np.int8]  # `Tree.float32_sides`; 0 in a tree that grew on all the rows

    @classmethod
    def from_trees(cls, trees: Sequence[Tree | Surrogates]) -> "NumericSplits":
        """Collect the numeric splits of `trees`."""
        feature = np.concatenate([tree.feature for tree in trees])
        threshold = np.concatenate([tree.threshold for tree in trees])
        neighbours = np.concatenate([tree.neighbours for tree in trees])
        sides = np.concatenate(list(map(_get_sides, trees)))
        nodes = np.flatnonzero((feature >= 0) & (threshold < np.inf))
        nodes = nodes[feature[nodes].argsort(kind="stable")]
        left, right = neighbours[nodes].T
        return cls(feature[nodes], nodes, threshold[nodes], left, right, sides[nodes])

    def group_by_feature(self) -> Iterator[tuple[int, "NumericSplits"]]:
        """Yield the index and the splits of each feature that has any."""
        bounds = np.flatnonzero(np.diff(self.feature, prepend=-1, append=-1)).tolist()
        for start, stop in pairwise(bounds):
            yield self.feature.item(start), NumericSplits._make(array[start:stop] for array in self)

    def find_nearest(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the nearest of the sorted `values` left and right of each threshold, or NaN."""
        index, padded = values.searchsorted(self.threshold, "right"), np.append(values, np.nan)
        return padded[index - 1], padded[index]

    def guess_values(self) -> Floats:
        """Return, for each threshold, the likeliest feature value that rounds to the same float32.

        In a feature of decimals that is the shortest such decimal: the midpoint of 0.1 and 0.3 is
        near 0.2, which rows outside the node may hold. In any other feature it is the float32.
        """
        threshold, left, right = self.threshold, self.left_neighbour, self.right_neighbour
        rounded = round_to_float32(threshold)
        # A midpoint has one more digit than its neighbours.
        long_decimal = round_to_digits(threshold, MAX_DECIMAL_DIGITS + 1)
        is_between_decimals = np.where(
            np.isnan(left),
            np.isclose(long_decimal, threshold, rtol=1e-14, atol=0),
            is_decimal(left, MAX_DECIMAL_DIGITS) & is_decimal(right, MAX_DECIMAL_DIGITS),
        )
        is_float32 = (round_to_float32(left) == left) & (round_to_float32(right) == right)
        is_short = is_decimal(left, FLOAT32_DIGITS) & is_decimal(right, FLOAT32_DIGITS)
        # A majority is enough, so that an imputed mean does not change the verdict. A feature of
        # float32 values is only taken for decimals if all of them are short.
        has_decimals = self._average_by_feature(is_between_decimals) >= 0.5
        has_decimals &= (self._average_by_feature(is_float32) < 1) | (
            self._average_by_feature(is_short) == 1
        )
        guess = rounded
        for candidate in long_decimal, round_to_digits(threshold, FLOAT32_DIGITS):
            is_plausible = has_decimals & (round_to_float32(candidate) == rounded)
            guess = np.where(is_plausible, candidate, guess)
        return guess

    def _average_by_feature(self, mask: NDArray[np.bool_]) -> Floats:
        """Return, for each split, the mean of `mask` over the splits of the same feature."""
        feature = self.feature
        return np.bincount(feature, mask)[feature] / np.bincount(feature)[feature]


@np.errstate(all="ignore")
def adjust_thresholds(splits: NumericSplits, matrix: HostMatrix | None) -> Floats:
    """Return the thresholds of `splits`, each moved by less than a float32 step if necessary.

    `matrix`, if not None, holds encoded rows that should stay in their leaves, as the training rows
    should.
    """
    threshold, rounded = splits.threshold, round_to_float32(splits.threshold)

    def find_sides(left: Floats, right: Floats) -> NDArray[np.integer]:
        has_left, has_right = (round_to_float32(values) == rounded for values in (left, right))
        return LEFT_SIDE * has_left + RIGHT_SIDE * has_right

    # The sides on which values round to `rounded`, in ascending order of precedence.
    evidence = [splits.sides, find_sides(splits.left_neighbour, splits.right_neighbour)]
    if matrix is not None and len(threshold):
        read_column = create_column_reader(matrix)
        nearest = [
            feature_splits.find_nearest(np.unique(read_column(feature)))
            for feature, feature_splits in splits.group_by_feature()
        ]
        evidence.insert(0, find_sides(*np.hstack(nearest)))
    should_go_left = splits.guess_values() <= threshold
    for sides in evidence:
        should_go_left = (sides == LEFT_SIDE) | should_go_left & (sides != RIGHT_SIDE)
    moved = np.where(should_go_left, rounded, np.nextafter(rounded, -np.inf))
    is_correct = should_go_left == (rounded <= threshold)
    return np.where(is_correct | np.isinf(rounded), threshold, moved)


def replace_thresholds(
    trees: Sequence[Tree], node_indices: NDArray[np.intp], values: Floats
) -> list[Tree]:
    """Return copies of `trees` with the thresholds `values` at the concatenated `node_indices`."""
    thresholds = np.concatenate([tree.threshold for tree in trees])
    thresholds[node_indices] = values
    ends = np.cumsum([tree.node_count for tree in trees])
    return [replace(tree, threshold=part) for tree, part in zip(trees, np.split(thresholds, ends))]
