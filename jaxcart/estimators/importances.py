"""Impurity-based feature importances, including for targets whose variance is beyond float64."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaxcart.kernels.criteria import Criterion
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.tree.structure import Tree

# The range of root variances whose impurities are usable. It is far enough inside the range of
# float64 for sums over many trees, and for the small gains of deep nodes.
MIN_VARIANCE, MAX_VARIANCE = 1e-280, 1e300


def is_variance_out_of_range(trees: Sequence[Tree], criterion: str | Criterion) -> bool:
    """Return whether `trees` have a squared-error `criterion` that overflows or underflows."""
    if criterion not in ("squared_error", "friedman_mse"):
        return False
    variances = [tree.impurity[0] for tree in trees if tree.node_count > 1]
    return bool(variances) and not MIN_VARIANCE < max(variances) < MAX_VARIANCE


def compute_feature_importances(
    trees: Sequence[Tree], criterion: str | Criterion
) -> NDArray[np.float64]:
    """Return the fraction of the total impurity decrease in `trees` that is due to each feature."""
    trees = _rescale_decreases(trees, criterion)
    return normalize_importances(
        np.sum([tree.compute_feature_importances(False) for tree in trees], axis=0)
    )


def compute_surrogate_importances(tree: Tree, criterion: str | Criterion) -> NDArray[np.float64]:
    """Return rpart's variable importances for `tree`, scaled to sum to 1.

    A feature has the impurity decrease of each split on it and, for each of its surrogates, the
    decrease of that node's split times the adjusted agreement.
    """
    (tree,) = _rescale_decreases([tree], criterion)
    totals = tree.compute_feature_importances(False)
    if surrogates := tree.surrogates:
        credits = tree.impurity_decrease[surrogates.node] * surrogates.adjusted_agreement
        np.add.at(totals, surrogates.feature, credits)
    return normalize_importances(totals)


def _rescale_decreases(trees: Sequence[Tree], criterion: str | Criterion) -> Sequence[Tree]:
    """Return `trees`, with decreases from rescaled values if the stored ones are out of range."""
    if not is_variance_out_of_range(trees, criterion):
        return trees
    scale = max(np.abs(tree.value).max() for tree in trees) or 1.0
    return [
        replace(tree, impurity_decrease=_compute_variance_decrease(tree, scale)) for tree in trees
    ]


def normalize_importances(totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `totals` scaled to sum to 1, or unchanged if all are zero."""
    return totals / totals.sum() if totals.any() else totals


@np.errstate(under="ignore")
def _compute_variance_decrease(tree: Tree, scale: float) -> NDArray[np.float64]:
    """Return the variance decrease of each split of `tree`, in units of `scale` squared.

    It is w_left * w_right / w_node * (mean_left - mean_right)², where w is a fraction of the root's
    weight. Raises ValueError if the node values are not means, so that the formula does not hold.
    """
    left, right = tree.children_left, tree.children_right
    mean, fraction = tree.value[:, :, 0] / scale, tree.weighted_n_node_samples
    fraction = fraction / fraction[0]
    pooled_mean = (fraction[left] * mean[left].T + fraction[right] * mean[right].T) / fraction
    tolerance = TOLERANCE + 4 * np.finfo(np.float64).smallest_subnormal / scale
    if (np.abs(pooled_mean.T - mean)[~tree.is_leaf] > tolerance).any():
        raise ValueError(
            "The variance of y is at or beyond the limits of float64, and feature_importances_ "
            "needs it where leaves do not hold means, as under the Huber loss. Rescale y."
        )
    squared_distance = np.square(mean[left] - mean[right]).mean(axis=1)  # 0 in leaves
    return fraction[left] * fraction[right] / fraction * squared_distance
