"""How far a printed threshold may be rounded, and when "or missing" may be omitted.

A printed tree must send every training row to the same leaf as the tree itself does, and also any
rows that the caller passes. This module finds how much freedom those rows leave.
"""

import math
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.profile import find_missing_features
from jaxcart.protocols import TreeModel, is_boosting_member, is_forest_member
from jaxcart.runtime.matrices import HostMatrix, create_column_reader
from jaxcart.tree.structure import SPLIT_NUMERIC, Tree

type _Floats = NDArray[np.float64]
type _Indices = NDArray[np.integer]


class ThresholdRanges:
    """The constraints on printing the tree of `model`.

    They cover its training rows and, optionally, the encoded `rows` that end in `leaves`.

    Attributes
    ----------
    ranges : dict
        Maps `(feature, threshold)` to `(low, high)`. Any `t` with `low <= t < high` splits the rows
        as `threshold` does, in every node that has this split.
    has_missing_values : array of shape (n_features,)
        Whether a missing value reached a split on the feature, or occurs in `rows`.
    """

    def __init__(
        self,
        model: TreeModel,
        rows: HostMatrix | None = None,
        leaves: _Indices | None = None,
    ) -> None:
        tree = model.tree_
        nodes = np.flatnonzero(tree.split_kind == SPLIT_NUMERIC)
        features, thresholds = tree.feature[nodes], tree.threshold[nodes]
        lows, highs = tree.neighbours[nodes].T
        is_unknown = np.isnan(lows) | np.isnan(highs)
        lows = np.where(is_unknown, thresholds, lows)
        highs = np.where(is_unknown, np.nextafter(thresholds, np.inf), highs)
        if _may_have_unsampled_rows(model):
            _narrow_for_unsampled_rows(features, thresholds, lows, highs)
        n_missing_splits = np.bincount(tree.feature[tree.saw_missing], minlength=tree.n_features)
        self.has_missing_values = n_missing_splits > 0
        if rows is not None and leaves is not None:
            _narrow_for_rows(tree, nodes, rows, leaves, lows, highs)
            self.has_missing_values |= find_missing_features(rows)
        self.ranges: dict[tuple[int, float], tuple[float, float]] = {}
        if surrogates := tree.surrogates:
            numeric = surrogates.take(np.flatnonzero(~np.isnan(surrogates.threshold)))
            features = np.append(features, numeric.feature)
            thresholds = np.append(thresholds, numeric.threshold)
            lows, highs = np.hstack([(lows, highs), numeric.neighbours.T])
        splits = zip(features.tolist(), thresholds.tolist())
        for split, low, high in zip(splits, lows.tolist(), highs.tolist()):
            earlier_low, earlier_high = self.ranges.get(split, (low, high))
            self.ranges[split] = max(earlier_low, low), min(earlier_high, high)


def _may_have_unsampled_rows(model: TreeModel) -> bool:
    """Return whether `model` is an ensemble member that may have been grown on a row sample."""
    if is_boosting_member(model):
        return True
    return is_forest_member(model) and model.n_draws_ is not None


def _narrow_for_rows(
    tree: Tree,
    nodes: _Indices,
    rows: HostMatrix,
    leaves: _Indices,
    lows: _Floats,
    highs: _Floats,
) -> None:
    """Narrow `lows` and `highs`, in place, so that each of `nodes` keeps `rows` on their sides.

    `leaves` has the leaf of each row. Nodes are numbered depth first, so once the rows are sorted
    by leaf, those of any subtree are contiguous.
    """
    order = np.argsort(leaves, kind="stable")
    boundaries = nodes, tree.children_right[nodes], tree.subtree_end[nodes]
    starts, middles, stops = leaves[order].searchsorted(boundaries)
    read_column = create_column_reader(rows)
    for split in np.flatnonzero(starts < stops).tolist():
        column = read_column(tree.feature[nodes[split]])
        left, right = order[starts[split] : middles[split]], order[middles[split] : stops[split]]
        lows[split] = np.fmax.reduce(column[left].astype(np.float64), initial=lows[split])
        highs[split] = np.fmin.reduce(column[right].astype(np.float64), initial=highs[split])


def _narrow_for_unsampled_rows(
    features: _Indices, thresholds: _Floats, lows: _Floats, highs: _Floats
) -> None:
    """Narrow `lows` and `highs`, in place, for training rows that the tree may not have seen.

    Their values are unknown. They are assumed to have at most one more decimal than any known value
    of the same feature, so each range shrinks to the two such decimals around its threshold.
    """
    decimals_by_feature: dict[int, int] = {}
    for feature, value in zip(np.tile(features, 2).tolist(), np.append(lows, highs).tolist()):
        if math.isfinite(value):
            decimals = -int(Decimal(repr(value)).normalize().as_tuple().exponent)
            decimals_by_feature[feature] = max(decimals_by_feature.get(feature, 0), decimals)
    for split in np.flatnonzero(np.isfinite(thresholds)).tolist():
        threshold = thresholds.item(split)
        scale = 10 ** (decimals_by_feature.get(features.item(split), 0) + 1)
        numerator, denominator = threshold.as_integer_ratio()
        n_steps = numerator * scale // denominator
        # The next decimal may be exactly above the threshold, and still parse to the same float.
        n_steps += (n_steps + 1) / scale <= threshold
        next_value = max((n_steps + 1) / scale, math.nextafter(threshold, math.inf))
        lows[split] = max(lows[split], n_steps / scale)
        highs[split] = min(highs[split], next_value)
