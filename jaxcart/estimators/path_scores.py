"""Held-out scores of all the subtrees along a pruning path, in one pass.

These scores are functions of a sum of losses over rows. Each row adds its loss to every node above
its leaf, and each node's total counts for the steps of the path at which that node is a leaf. The
work is rows × depth, however many steps there are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcart.metrics import sums_of_squares
from jaxcart.outputs import get_predicted_classes
from jaxcart.tree.structure import Tree

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]
# (row indices, node indices) -> the loss of each row, if the corresponding node predicts it.
type RowLosses = Callable[[Indices, Indices], NDArray[Any]]
# The `scoring` parameter.
type Scoring = str | Callable[..., float] | None


@dataclass(frozen=True, eq=False)
class HeldOutData:
    """A tree, the steps of its pruning path, and test rows that it was not grown on."""

    tree: Tree
    first_leaf_steps: Indices  # (n_nodes,): the first step at which each node has no split
    n_steps: int
    leaves: Indices  # (n_rows,): each row's leaf in the unpruned tree
    y: NDArray[Any]  # (n_rows, n_outputs): targets, or class indices
    weight: Floats  # (n_rows,)

    def compute_mean_loss(self, loss: RowLosses, weight: Floats | None = None) -> Floats:
        """Return the mean of `loss` at each step, weighted by `weight` or else by `self.weight`."""
        weight = self.weight if weight is None else weight
        parent = self.tree.parent
        node_losses = np.zeros(self.tree.node_count)
        rows = np.flatnonzero(weight)
        nodes = self.leaves[rows]
        while len(rows):  # move every row up one level, until it has passed the root
            np.add.at(node_losses, nodes, weight[rows] * loss(rows, nodes))
            rows, nodes = rows[nodes > 0], parent[nodes[nodes > 0]]
        # A node is a leaf from its own first step until just before its parent's.
        start = self.first_leaf_steps
        stop = np.append(self.n_steps, start[parent[1:]])
        return _sum_over_ranges(node_losses, start, stop, self.n_steps) / weight.sum()

    def compute_mean_errors(self, error_function: Callable[[Floats], Floats]) -> Floats:
        """Return the weighted mean of `error_function(y - prediction)`: (n_outputs, n_steps)."""

        def compute_output_errors(y: Floats, value: Floats) -> Floats:
            return self.compute_mean_loss(
                lambda rows, nodes: error_function(y[rows] - value[nodes])
            )

        return np.array(list(map(compute_output_errors, self.y.T, self.tree.value[:, :, 0].T)))


def _sum_over_ranges(values: Floats, start: Indices, stop: Indices, n_steps: int) -> Floats:
    """Return, for each of `n_steps` steps, the sum of the `values` whose `start:stop` contains it.

    As in a segment tree, each range is decomposed into aligned blocks of 1, 2, 4, ... steps, so
    nothing is subtracted. A prefix sum of differences would leave the rounding error of one large
    loss in every later score.
    """
    total, block = np.zeros(n_steps), np.arange(n_steps)
    while (is_nonempty := start < stop).any():
        values, start, stop = values[is_nonempty], start[is_nonempty], stop[is_nonempty]
        first = np.bincount(start, values * (start % 2), block[-1] + 1)
        last = np.bincount(stop - 1, values * (stop % 2), block[-1] + 1)
        total += (first + last)[block]
        start, stop, block = (start + 1) // 2, stop // 2, block // 2
    return total


def _score_accuracy(held_out: HeldOutData, weight: Floats | None = None) -> Floats:
    """Return the fraction of `weight` that is correct in every output, at each step."""
    predicted = get_predicted_classes(held_out.tree)
    return held_out.compute_mean_loss(
        lambda rows, nodes: (held_out.y[rows] == predicted[nodes]).all(axis=1), weight
    )


def _score_classifier(held_out: HeldOutData) -> Floats:
    """Return the accuracy or, if the tree has a loss matrix, the negated mean loss, by step."""
    if (loss_matrix := held_out.tree.loss_matrix) is None:
        return _score_accuracy(held_out)
    actual, predicted = held_out.y[:, 0], get_predicted_classes(held_out.tree)[:, 0]
    return -held_out.compute_mean_loss(
        lambda rows, nodes: loss_matrix[actual[rows], predicted[nodes]]
    )


def _score_balanced_accuracy(held_out: HeldOutData) -> Floats:
    """Return the mean recall of the classes that occur in `held_out`, at each step."""
    class_indices = held_out.y[:, 0]
    totals = np.bincount(class_indices, held_out.weight)
    return _score_accuracy(
        held_out, held_out.weight / np.where(totals > 0, totals, 1)[class_indices]
    )


def _score_neg_log_loss(held_out: HeldOutData) -> Floats:
    """Return the mean log-probability of the true class, at each step."""
    class_indices, probabilities = held_out.y[:, 0], held_out.tree.value[:, 0]
    eps = np.finfo(np.float64).eps  # as scikit-learn clips
    return held_out.compute_mean_loss(
        lambda rows, nodes: np.log(probabilities[nodes, class_indices[rows]].clip(eps, 1 - eps))
    )


def _score_r2(held_out: HeldOutData) -> Floats:
    """Return R², averaged over outputs, at each step. It is NaN for fewer than two rows.

    As in scikit-learn, a constant output scores 1 if it is predicted exactly, and otherwise 0.
    """
    y, weight = held_out.y, held_out.weight
    if len(y) < 2:
        return np.full(held_out.n_steps, np.nan)
    variance = sums_of_squares(y, y, sample_weight=weight, axis=0).sst[:, None] / weight.sum()
    error = held_out.compute_mean_errors(np.square)
    is_constant = variance == 0
    r2 = np.where(is_constant, error == 0, 1 - error / np.where(is_constant, 1, variance))
    return r2.mean(axis=0)


# Returns the score at each step of the pruning path.
type PathScore = Callable[[HeldOutData], Floats]

# The keys are values of `scoring`. None is the default.
_SINGLE_OUTPUT_CLASSIFIER_SCORES: dict[str | None, PathScore] = {
    "balanced_accuracy": _score_balanced_accuracy,
    "neg_log_loss": _score_neg_log_loss,
}
_CLASSIFIER_SCORES: dict[str | None, PathScore] = {
    None: _score_classifier,
    "accuracy": _score_accuracy,
}
_REGRESSOR_SCORES: dict[str | None, PathScore] = {
    None: _score_r2,
    "r2": _score_r2,
    "neg_mean_squared_error": lambda held_out: (
        -held_out.compute_mean_errors(np.square).mean(axis=0)
    ),
    "neg_root_mean_squared_error": lambda held_out: (
        -np.sqrt(held_out.compute_mean_errors(np.square)).mean(axis=0)
    ),
    "neg_mean_absolute_error": lambda held_out: -held_out.compute_mean_errors(np.abs).mean(axis=0),
}


def find_path_score(scoring: Scoring, is_classifier: bool, n_outputs: int) -> PathScore | None:
    """Return the function that computes `scoring` for all steps at once, or None if none does."""
    if callable(scoring):
        return None
    if not is_classifier:
        return _REGRESSOR_SCORES.get(scoring)
    if n_outputs == 1 and scoring in _SINGLE_OUTPUT_CLASSIFIER_SCORES:
        return _SINGLE_OUTPUT_CLASSIFIER_SCORES[scoring]
    return _CLASSIFIER_SCORES.get(scoring)
