"""Conversion of trees for float32 rows, with a check that training rows keep their leaves.

`float32` adjusts the thresholds. This module finds the features for which that is not enough. The
model does not store its training rows, so the evidence depends on the row:

- A row that a tree grew on keeps its leaf if the neighbours (`Tree.neighbours`) of every split stay
  on their sides.
- A row outside the tree's sample does if the values that `Tree.float32_sides` describes stay too.
- Rows that the caller passes as `X` are run through both versions of the trees.

Each is a proof. Where the first two are inconclusive, the caller must pass `X`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.export.float32 import (
    Floats,
    NumericSplits,
    adjust_thresholds,
    replace_thresholds,
    round_to_float32,
)
from jaxcart.export.tree_sum import TreeSum
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.protocols import Model, encode_features
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.matrices import HostMatrix, to_host_matrix
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from jaxcart.tree.float32_sides import LEFT_SIDE, RIGHT_SIDE
from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates

_REFIT_ADVICE = "Subtract an offset from it or round it to float32, and fit again."
_PASS_X_ADVICE = "Pass the training rows as X to have them checked."


class Float32Trees(NamedTuple):
    """Trees for float32 rows, and the features by which they may route a row differently."""

    trees: list[Tree]
    errors: dict[int, str]  # by feature index: the text that follows "Feature 'name' " in a message


@np.errstate(all="ignore")
def convert_to_float32(model: Model, tree_sum: TreeSum, X: MatrixLike = None) -> Float32Trees:
    """Adjust the trees of `tree_sum`, which describes `model`, for float32 rows, and check them.

    `X`, if not None, stands for all the training rows that the splits' neighbours do not cover.
    """
    matrix = None
    if X is not None:
        matrix = to_host_matrix(encode_features(model, X)).astype(np.float64, copy=False)
    splits = NumericSplits.from_trees(tree_sum.trees)
    adjusted = adjust_thresholds(splits, matrix)
    trees = replace_thresholds(tree_sum.trees, splits.node_indices, adjusted)
    errors = _find_merged_neighbours(splits, adjusted)
    if surrogates := trees[0].routing_surrogates:  # only a single tree has any
        surrogates, surrogate_errors = _adjust_surrogates(surrogates, matrix)
        trees, errors = [replace(trees[0], surrogates=surrogates)], surrogate_errors | errors
    if matrix is not None:
        return Float32Trees(trees, errors or _find_misrouted_row(tree_sum.trees, trees, matrix))
    return Float32Trees(trees, _find_unproven_splits(splits, adjusted) | errors)


def _adjust_surrogates(
    surrogates: Surrogates, matrix: Floats | None
) -> tuple[Surrogates, dict[int, str]]:
    """Return `surrogates` adjusted for the rows `matrix` in float32, and the errors by feature."""
    splits = NumericSplits.from_trees([surrogates])
    adjusted, thresholds = adjust_thresholds(splits, matrix), surrogates.threshold.copy()
    thresholds[splits.node_indices] = adjusted
    return replace(surrogates, threshold=thresholds), _find_merged_neighbours(splits, adjusted)


def _find_merged_neighbours(splits: NumericSplits, adjusted: Floats) -> dict[int, str]:
    """Return an error for each feature where a threshold in `adjusted` misroutes a neighbour."""
    left, right = splits.left_neighbour, splits.right_neighbour
    split_indices = np.flatnonzero(_is_misrouted(left, right, adjusted))
    features, first_indices = np.unique(splits.feature[split_indices], return_index=True)
    return {
        feature: f"is split between {left.item(index)!r} and {right.item(index)!r}, which are "
        f"equal in float32. {_REFIT_ADVICE}"
        for feature, index in zip(features.tolist(), split_indices[first_indices])
    }


def _find_unproven_splits(splits: NumericSplits, adjusted: Floats) -> dict[int, str]:
    """Return an error for each feature where a threshold in `adjusted` may misroute a row."""
    other_side = np.where(round_to_float32(splits.threshold) <= adjusted, RIGHT_SIDE, LEFT_SIDE)
    out_of_sample = dict.fromkeys(
        np.unique(splits.feature[splits.sides & other_side > 0]).tolist(),
        "may have values outside a tree's sample that cross its threshold in float32 (see "
        f"tree_.float32_sides). {_PASS_X_ADVICE}",
    )
    return out_of_sample | dict.fromkeys(
        np.unique(splits.feature[np.isnan(splits.left_neighbour)]).tolist(),
        "may be split between values that are equal in float32, which the model does not record "
        f"(tree_.neighbours is NaN). {_PASS_X_ADVICE}",
    )


def _is_misrouted(left: Floats, right: Floats, thresholds: Floats) -> NDArray[np.bool_]:
    """Return whether, in float32, `left` goes right or `right` goes left at `thresholds`."""
    return (round_to_float32(left) > thresholds) | (round_to_float32(right) <= thresholds)


def _find_misrouted_row(
    trees: Sequence[Tree], float32_trees: Sequence[Tree], matrix: HostMatrix
) -> dict[int, str]:
    """Return the error for the first row of `matrix` that changes leaves, or an empty dict.

    `trees` get the rows in float64, and their adjusted copies `float32_trees` get them in float32.
    """
    device = resolve_devices("cpu")[0]
    expected = EnsemblePredictor(trees).iterate_leaves(matrix, device=device)
    actual = EnsemblePredictor(float32_trees).iterate_leaves(
        matrix.astype(np.float32), device=device
    )
    for tree, expected_leaves, actual_leaves in zip(trees, expected, actual):
        if len(row_indices := np.flatnonzero(expected_leaves != actual_leaves)):
            row_index = row_indices[0]
            # The paths diverge at the lowest common ancestor of the two leaves.
            node, later_leaf = sorted([expected_leaves[row_index], actual_leaves[row_index]])
            while tree.subtree_end[node] <= later_leaf:
                node = tree.parent[node]
            feature = tree.feature.item(node)
            value = float(matrix[row_index, feature])
            return {
                feature: f"is {value!r} in row {row_index} of X, which "
                f"crosses the threshold {tree.threshold.item(node)!r} when rounded to float32. "
                f"{_REFIT_ADVICE}"
            }
    return {}
