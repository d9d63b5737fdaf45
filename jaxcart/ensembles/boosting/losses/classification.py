"""The losses for classification. `y` holds class codes, and each leaf takes one Newton step."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import scipy
from jax.tree_util import register_dataclass

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.grouped_statistics import create_reducer
from jaxcart.ensembles.boosting.losses.base import LeafSteps, LeafUpdateInputs
from jaxcart.ensembles.boosting.losses.newton import NewtonLoss, bound_remainder
from jaxcart.inputs.weights import SampleWeight
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace

MIN_PROBABILITY = np.finfo(np.float64).eps  # of a class before boosting, so that scores are finite
MIN_HESSIAN = 1e-150  # below this mean hessian, all of a leaf's probabilities are 0 or 1


class ClassificationLoss(NewtonLoss):
    """A loss whose raw predictions determine the probabilities of `n_classes` classes."""

    n_classes: int
    summary: AnyArray | None  # `summarize_predictions` at the start of the iteration

    @abstractmethod
    def compute_log_proba(self, raw_predictions: Floats) -> Floats:
        """Return the log probabilities for `raw_predictions`, shape (n_classes, n_rows)."""

    @abstractmethod
    def _apply_link(self, proba: Floats) -> Floats:
        """Return the raw predictions for `proba`, of shape (n_classes, n_rows) and in (0, 1)."""

    @property
    def hessian_function(self) -> Callable[[AnyArray], AnyArray]:
        """The function that gives each row's second derivative."""
        return self._compute_hessian

    @staticmethod
    def _compute_hessian(negative_gradient: AnyArray) -> AnyArray:
        """Return each row's second derivative. For the log loss, that is p (1 - p)."""
        error = get_array_namespace(negative_gradient).abs(negative_gradient)  # either p or 1 - p
        return error * (1 - error)

    def specialize_for_iteration(
        self, y: AnyArray, summary: AnyArray, weight: AnyArray | None
    ) -> Self:
        """Return this loss with `summary` stored for `compute_negative_gradient`."""
        return replace(self, summary=summary)  # type: ignore[type-var]  # subclasses are dataclasses

    def to_raw_predictions(self, proba: Floats) -> Floats:
        """Convert (n_classes, n_rows) `proba` to finite raw predictions."""
        return self._apply_link(np.clip(proba, MIN_PROBABILITY, 1 - MIN_PROBABILITY))

    def compute_baseline(self, y: NumpyArray, weight: SampleWeight) -> Floats:
        """Return the raw predictions for each class's fraction of the total `weight`."""
        totals = np.bincount(y, weight, self.n_classes)
        return self.to_raw_predictions(totals[:, None] / totals.sum())[:, 0]

    def compute_leaf_values(self, inputs: LeafUpdateInputs) -> AnyArray:
        """Return each leaf's Newton step."""
        return self.compute_regularized_values(inputs, 0.0)

    def compute_regularized_values(
        self, inputs: LeafUpdateInputs, penalty: AnyArray | float
    ) -> AnyArray:
        """Return the Newton steps with `penalty`, or 0 where the gradient and hessian vanish."""
        if (hessian := inputs.mean_hessian) is None:
            row_hessians = self._compute_hessian(inputs.negative_gradient)
            hessian = inputs.group_by_node().compute_mean(row_hessians, n_limbs=1)
        hessian = hessian + penalty
        xp, negative_gradient = get_array_namespace(hessian), inputs.mean_negative_gradient
        is_converged = (hessian <= MIN_HESSIAN) & (xp.abs(negative_gradient) <= 2 * MIN_HESSIAN)
        return negative_gradient / xp.where(is_converged, np.inf, xp.maximum(hessian, MIN_HESSIAN))

    def compute_total_hessian(
        self, negative_gradient: AnyArray, tree_weight: AnyArray | None
    ) -> AnyArray:
        """Return the total of `tree_weight` times the mean hessian for `negative_gradient`."""
        hessians = self._compute_hessian(negative_gradient)
        mean = create_reducer(hessians, tree_weight).compute_mean(hessians)
        return mean * super().compute_total_hessian(negative_gradient, tree_weight)

    def compute_loss_changes(self, inputs: LeafUpdateInputs, updates: AnyArray) -> AnyArray:
        """Return the change in each leaf's mean loss from its entry of `updates`, (n_nodes,).

        The other scores are taken as fixed. Computing the change from the gradient avoids the
        cancellation in a difference of two losses.
        """
        xp, negative_gradient = get_array_namespace(updates), inputs.negative_gradient
        odds_change = xp.expm1(-xp.sign(negative_gradient) * updates[inputs.leaves])
        row_changes = self._to_loss_change(xp.abs(negative_gradient) * odds_change)
        return inputs.group_by_node().compute_mean(row_changes, n_limbs=1)

    def _to_loss_change(self, relative_change: AnyArray) -> AnyArray:
        """Convert the `relative_change` of exp(loss) to the change in the loss."""
        return get_array_namespace(relative_change).log1p(relative_change)


@register_dataclass
@dataclass(frozen=True)
class BinomialLoss(ClassificationLoss):
    """The log loss of two classes. The raw prediction is the log odds of the second class."""

    n_classes: int = field(default=2, metadata={"static": True})
    sign: AnyArray | None = None  # (n_rows,): -1 for the first class, and 1 for the second
    summary: AnyArray | None = None

    def specialize_for_targets(self, y: Floats, weight: SampleWeight) -> Self:
        """Return this loss with the `sign` of `y`."""
        return replace(self, sign=2.0 * y - 1)

    def drop_gradient_inputs(self) -> Self:
        """Return this loss without `sign` and `summary`."""
        return replace(self, sign=None, summary=None)

    def summarize_predictions(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return each row's margin, which is the log odds of its class, and exp(margin)."""
        assert self.sign is not None
        xp, margin = get_array_namespace(raw_predictions), self.sign * raw_predictions[0]
        return xp.stack([margin, xp.exp(margin)])

    def compute_pointwise_loss(self, y: AnyArray, summary: AnyArray) -> AnyArray:
        """Return the binomial deviance, which is twice the log loss, as scikit-learn reports it."""
        xp, margin, odds = get_array_namespace(summary), summary[0], summary[1]
        return 2 * (_compute_log1p(xp.minimum(odds, 1 / odds)) - xp.minimum(margin, 0))

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return y - p, in a form that does not cancel as p approaches y."""
        assert self.sign is not None and self.summary is not None
        return self.sign / (1 + self.summary[1:])

    def compute_log_proba(self, raw_predictions: Floats) -> Floats:
        """Return the log sigmoid of minus and of plus `raw_predictions`."""
        margins = np.concatenate([-raw_predictions, raw_predictions])
        return np.minimum(margins, 0) - np.log1p(np.exp(-np.abs(raw_predictions)))

    def _apply_link(self, proba: Floats) -> Floats:
        """Return the log odds of the second class."""
        return scipy.special.logit(proba[1:])


@register_dataclass
@dataclass(frozen=True)
class ExponentialLoss(BinomialLoss):
    """AdaBoost's loss for two classes. The raw prediction is half the log odds."""

    def summarize_predictions(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return exp(-margin), where the margin is the raw prediction signed by the class."""
        assert self.sign is not None
        return get_array_namespace(raw_predictions).exp(-self.sign * raw_predictions)

    def compute_pointwise_loss(self, y: AnyArray, summary: AnyArray) -> AnyArray:
        """Return exp(-margin)."""
        return summary[0]

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the loss, negated for the first class."""
        assert self.sign is not None and self.summary is not None
        return self.sign * self.summary

    def compute_log_proba(self, raw_predictions: Floats) -> Floats:
        """Return the log probabilities for log odds of twice `raw_predictions`."""
        return super().compute_log_proba(2 * raw_predictions)

    def _apply_link(self, proba: Floats) -> Floats:
        """Return half the log odds of the second class."""
        return super()._apply_link(proba) / 2

    @staticmethod
    def _compute_hessian(negative_gradient: AnyArray) -> AnyArray:
        """Return each row's second derivative, which equals its loss."""
        return get_array_namespace(negative_gradient).abs(negative_gradient)

    def _to_loss_change(self, relative_change: AnyArray) -> AnyArray:
        """Return `relative_change`, which for this loss is already the change in the loss."""
        return relative_change


@register_dataclass
@dataclass(frozen=True)
class MultinomialLoss(ClassificationLoss):
    """The log loss of more than two classes. The probabilities are the softmax of the scores."""

    n_classes: int = field(metadata={"static": True})
    # It holds the softmax's normalizer, so the gradient of a batch of scores needs no other scores.
    summary: AnyArray | None = None

    def summarize_predictions(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return each row's maximum score m, its sum of exp(score - m), and its y's score - m."""
        xp, max_score = get_array_namespace(raw_predictions), raw_predictions.max(axis=0)
        shifted = raw_predictions - max_score
        target_score = xp.take_along_axis(shifted, y[None], axis=0)[0]
        return xp.stack([max_score, xp.exp(shifted).sum(axis=0), target_score])

    def compute_pointwise_loss(self, y: AnyArray, summary: AnyArray) -> AnyArray:
        """Return minus the log probability of each row's class."""
        return get_array_namespace(summary).log(summary[1]) - summary[2]

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return one_hot(y) - p for a batch of scores. `y` is relative to its first score."""
        assert self.summary is not None
        xp = get_array_namespace(raw_predictions)
        proba = xp.exp(raw_predictions - self.summary[0]) / self.summary[1]
        return (y == np.arange(len(raw_predictions))[:, None]) - proba

    def compute_regularized_values(
        self, inputs: LeafUpdateInputs, penalty: AnyArray | float
    ) -> AnyArray:
        """Return the Newton steps times Friedman's factor, (n_classes - 1) / n_classes."""
        return super().compute_regularized_values(inputs, penalty) * (1 - 1 / self.n_classes)

    def is_descent_proven(self, leaves: LeafSteps, updates: Floats) -> bool:
        """Return whether the `updates` of all the classes together cannot increase the loss.

        The hessian matrix is at most twice its diagonal, and the range of the updates bounds how
        much that diagonal can grow.
        """
        factor = 2 * (1 - 1 / self.n_classes) * bound_remainder(np.ptp(np.append(updates, 0)))
        return bool((factor * abs(updates) <= abs(leaves.step)).all())

    def compute_log_proba(self, raw_predictions: Floats) -> Floats:
        """Return the log softmax of `raw_predictions`."""
        shifted = raw_predictions - raw_predictions.max(axis=0)
        return shifted - np.log(np.exp(shifted).sum(axis=0))

    def _apply_link(self, proba: Floats) -> Floats:
        """Return the logarithms of `proba`, centred so that each row's scores sum to zero."""
        log_proba = np.log(proba)
        return log_proba - log_proba.mean(axis=0)


def _compute_log1p(values: AnyArray) -> AnyArray:
    """Return log(1 + `values`) for `values` in [0, 1], to about one unit in the last place.

    NumPy's `log1p` takes three times as long as its `log`, so this corrects the sum's rounding.
    """
    if not isinstance(values, np.ndarray):  # XLA would simplify that correction to 0
        return get_array_namespace(values).log1p(values)
    rounded = 1 + values
    return np.log(rounded) + (values - (rounded - 1)) / rounded
