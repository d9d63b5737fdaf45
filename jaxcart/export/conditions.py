"""Conditions on one feature: the sets of values that a split sends left and right.

``a & b`` is the intersection of two conditions on the same feature, so the conditions along a path
from the root combine into one for each feature. The SQL export and `display` use them.
"""

import math
from typing import NamedTuple

from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates


class Interval(NamedTuple):
    """The values ``low < x <= high`` of a numeric feature, and NaN if `includes_missing`."""

    feature: int
    low: float | None  # None is no lower bound, which includes -inf
    high: float
    includes_missing: bool

    @property
    def is_empty(self) -> bool:
        """Whether no non-missing value satisfies the condition."""
        return self.low is not None and self.low >= self.high

    def __and__(self, other: "Interval") -> "Interval":
        lows = [low for low in (self.low, other.low) if low is not None]
        return Interval(
            self.feature,
            max(lows, default=None),
            min(self.high, other.high),
            self.includes_missing and other.includes_missing,
        )


class CategorySubset(NamedTuple):
    """A set of values of a categorical feature.

    If `includes_missing` is False, the set is the categories in `codes`. Otherwise it is their
    complement: all other categories, unseen ones included, and missing values.
    """

    feature: int
    codes: frozenset[int]
    includes_missing: bool

    def __and__(self, other: "CategorySubset") -> "CategorySubset":
        if self.includes_missing and other.includes_missing:
            return CategorySubset(self.feature, self.codes | other.codes, True)
        if self.includes_missing:
            return other & self
        codes = self.codes - other.codes if other.includes_missing else self.codes & other.codes
        return CategorySubset(self.feature, codes, False)


Condition = Interval | CategorySubset


def get_split_conditions(tree: Tree, node: int) -> tuple[Condition, Condition]:
    """Return the conditions for going left and for going right at the split `node` of `tree`."""
    feature, threshold = tree.feature.item(node), tree.threshold.item(node)
    missing_go_to_left = bool(tree.missing_go_to_left.item(node))
    if not math.isnan(threshold):
        return (
            Interval(feature, None, threshold, missing_go_to_left),
            Interval(feature, threshold, math.inf, not missing_go_to_left),
        )
    entries = slice(tree.category_offsets[node], tree.category_offsets[node + 1])
    is_opposite_to_missing = tree.category_left[entries] != missing_go_to_left
    codes = frozenset(tree.category_codes[entries][is_opposite_to_missing].tolist())
    return (
        CategorySubset(feature, codes, missing_go_to_left),
        CategorySubset(feature, codes, not missing_go_to_left),
    )


def get_strict_conditions(splits: Tree | Surrogates, index: int) -> tuple[Condition, Condition]:
    """Return the conditions for going left and right at the entry `index` of `splits`.

    A missing value or an unlisted category satisfies neither, and is left to the next surrogate.
    """
    feature, threshold = splits.feature.item(index), splits.threshold.item(index)
    if not math.isnan(threshold):
        low = Interval(feature, None, threshold, False)
        high = Interval(feature, threshold, math.inf, False)
        is_reversed = isinstance(splits, Surrogates) and splits.is_reversed[index]
        return (high, low) if is_reversed else (low, high)
    entries = slice(splits.category_offsets[index], splits.category_offsets[index + 1])
    codes, goes_left = splits.category_codes[entries], splits.category_left[entries]
    return (
        CategorySubset(feature, frozenset(codes[goes_left].tolist()), False),
        CategorySubset(feature, frozenset(codes[~goes_left].tolist()), False),
    )
