"""The enumeration of a node's split candidates, and sums over the two sides of each.

A result of shape (side, candidate) has the left side first.
"""

from typing import Protocol

import numpy as np

from jaxcart.testing.audit_case import Floats, Indices, Mask


class CandidateSet(Protocol):
    """Some split candidates of one node. Each attribute has one entry per candidate.

    Ties go to the least `feature`, then the least `max_left_value`, then to missing values on the
    right. No rule orders the subsets of a categorical feature, so their `max_left_value` is inf.
    """

    feature: Indices
    max_left_value: Floats
    missing_go_to_left: Mask

    def compute_left_mask(self, index: int) -> Mask:
        """Return which of the node's rows the candidate at `index` sends left."""

    def count_rows(self) -> Indices:
        """Return the (side, candidate) row counts."""

    def sum_sides(self, values: Floats) -> Floats:
        """Return the (side, candidate) sums of `values`, which has one entry per row."""

    def find_quantiles(
        self, rank: Indices, terms: Floats, min_weight: Floats
    ) -> tuple[Indices, Floats]:
        """Find the least `rank` at which each side's cumulative weight reaches `min_weight`.

        `rank` has shape (row,), and `min_weight` (side, candidate). `terms` has shape (term, row),
        and its first term is the weight. Returns the (side, candidate) ranks, and the
        (term, side, candidate) sums of `terms` over the side's rows of lower rank.
        """


def compute_prefix_sums(values: Floats) -> Floats:
    """Return the `cumsum` of `values` along the last axis, compensated for rounding by TwoSum."""
    sums = values.cumsum(axis=-1)
    before, after = sums[..., :-1], sums[..., 1:]
    increments = after - before
    errors = (before - (after - increments)) + (values[..., 1:] - increments)
    after += errors.cumsum(axis=-1)
    return sums


def _compute_exclusive_prefix_sums(values: Floats) -> Floats:
    """Return `compute_prefix_sums(values)` with a leading zero."""
    zeros = np.zeros((*values.shape[:-1], 1))
    return compute_prefix_sums(np.concatenate([zeros, values], axis=-1))


class ThresholdCandidates:
    """A `CandidateSet` of every boundary between distinct values in `x`, of shape (feature, row).

    Each of the `features` has one column of sorted row indices, with missing values last. One that
    has missing values has a second column with them first, so that they are tried on both sides.
    With `is_categorical`, `x` holds the ranks of categories in some order.
    """

    def __init__(self, features: Indices, x: Floats, *, is_categorical: bool = False) -> None:
        order, feature_count = x.argsort(axis=1), len(x)  # NaN sorts last
        missing_counts = np.isnan(x).sum(axis=1)
        incomplete_features = np.flatnonzero(missing_counts)
        missing_first = (np.roll(order[k], missing_counts[k]) for k in incomplete_features)
        self._order = np.vstack([order, *missing_first])  # (column, position)
        column_sources = np.append(np.arange(feature_count), incomplete_features)
        sorted_x = x[column_sources[:, None], self._order]
        self._is_boundary = (sorted_x[:, :-1] != sorted_x[:, 1:]) & ~np.isnan(sorted_x[:, :-1])
        self._column, positions = np.nonzero(self._is_boundary)
        self._left_count = positions + 1
        self.feature = features[column_sources][self._column]
        self.missing_go_to_left = self._column >= feature_count
        self.max_left_value = sorted_x[:, :-1][self._is_boundary]
        if is_categorical:
            self.max_left_value = np.full(len(positions), np.inf)

    def compute_left_mask(self, index: int) -> Mask:
        """Return which of the node's rows the candidate at `index` sends left."""
        goes_left = np.zeros(self._order.shape[1], bool)
        goes_left[self._order[self._column[index], : self._left_count[index]]] = True
        return goes_left

    def count_rows(self) -> Indices:
        """Return the (side, candidate) row counts."""
        return np.array([self._left_count, self._order.shape[1] - self._left_count])

    def sum_sides(self, values: Floats) -> Floats:
        """Return the (side, candidate) sums of `values`. Neither is derived from the other."""
        sorted_values = values[self._order]
        both_directions = np.array([sorted_values[:, :-1], sorted_values[:, :0:-1]])
        left, right = compute_prefix_sums(both_directions)
        return np.array([left[self._is_boundary], right[:, ::-1][self._is_boundary]])

    def find_quantiles(
        self, rank: Indices, terms: Floats, min_weight: Floats
    ) -> tuple[Indices, Floats]:
        """Implement `CandidateSet.find_quantiles` by a wavelet matrix.

        Each side is a range of positions in its column. The quantile's rank is decided one bit at
        a time, from the highest: the bit is 1 if the range's rows with a 0 there are too light to
        reach `min_weight`. A stable sort of each column by that bit then makes the rows that
        remain eligible a contiguous range again.
        """
        column_count, row_count = self._order.shape
        column_offsets = np.arange(column_count)[:, None] * row_count
        # Positions in a flattened (column, row_count + 1) array of exclusive prefix sums.
        start = self._column * (row_count + 1)
        boundary = start + self._left_count
        ranges = np.array([[start, boundary], [boundary, start + row_count]])  # (end, side, ...)
        quantiles = np.zeros(min_weight.shape, np.intp)
        sums_below = np.zeros((len(terms), *min_weight.shape))
        order = self._order
        for bit in reversed(range(int(rank.max()).bit_length())):
            row_bits = (rank >> bit & 1).astype(bool)
            sorted_bits = row_bits[order]
            prefix_sums = _compute_exclusive_prefix_sums((terms * ~row_bits)[:, order])
            prefix_sums = prefix_sums.reshape(len(terms), -1)
            zero_sums = prefix_sums.take(ranges[1], axis=1) - prefix_sums.take(ranges[0], axis=1)
            is_bit_set = sums_below[0] + zero_sums[0] < min_weight
            sums_below += zero_sums * is_bit_set
            quantiles = 2 * quantiles + is_bit_set
            one_counts = np.zeros((column_count, row_count + 1), np.intp)
            sorted_bits.cumsum(axis=1, out=one_counts[:, 1:])
            ones_before = one_counts.take(ranges)
            first_one = start + row_count - one_counts[self._column, -1]
            ranges = np.where(is_bit_set, first_one + ones_before, ranges - ones_before)
            order = order.take(sorted_bits.argsort(axis=1, kind="stable") + column_offsets)
        return quantiles, sums_below


class SubsetCandidates:
    """A `CandidateSet` of every partition of the categories of `feature` in two.

    `category` holds each row's category, numbered consecutively from 0.
    """

    def __init__(self, feature: int, category: Indices) -> None:
        category_count = int(category.max()) + 1
        bit_sets = np.arange(1, 2 ** (category_count - 1))
        is_left = bit_sets[:, None] >> np.arange(category_count) & 1 == 1
        self._category = category
        self._is_on_side = np.array([is_left, ~is_left])  # (side, candidate, category)
        self._has_category = np.equal.outer(np.arange(category_count), category)  # (category, row)
        self.feature = np.full(len(bit_sets), feature)
        self.missing_go_to_left = np.zeros(len(bit_sets), bool)  # missing is one of the categories
        self.max_left_value = np.full(len(bit_sets), np.inf)

    def compute_left_mask(self, index: int) -> Mask:
        """Return which of the node's rows the candidate at `index` sends left."""
        return self._is_on_side[0, index][self._category]

    def count_rows(self) -> Indices:
        """Return the (side, candidate) row counts."""
        return self._is_on_side @ np.bincount(self._category)

    def sum_sides(self, values: Floats) -> Floats:
        """Return the (side, candidate) sums of `values`."""
        # NumPy sums the last axis pairwise, which keeps the rounding error small.
        return self._is_on_side @ (self._has_category * values).sum(axis=1)

    def find_quantiles(
        self, rank: Indices, terms: Floats, min_weight: Floats
    ) -> tuple[Indices, Floats]:
        """Implement `CandidateSet.find_quantiles` by a binary search over the ranks."""
        order = rank.argsort()
        # (term, category, position)
        sums = _compute_exclusive_prefix_sums(terms[:, None, order] * self._has_category[:, order])

        def sum_below(rank_limit: Indices) -> Floats:
            category_sums = sums[:, :, rank[order].searchsorted(rank_limit)]
            return np.einsum("tlsc,scl->tsc", category_sums, self._is_on_side)

        quantiles = np.zeros(min_weight.shape, np.intp)
        for bit in reversed(range(int(rank.max()).bit_length())):
            quantiles += (sum_below(quantiles + (1 << bit))[0] < min_weight) << bit
        return quantiles, sum_below(quantiles)
