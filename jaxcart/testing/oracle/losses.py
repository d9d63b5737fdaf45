"""Boosting's losses by their textbook formulas, and the leaf values that a round must have.

Arrays over rows have shape (score, row), or (row,) for one score. A model has one score, or one
for each class if there are more than two.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, huber, kl_div, log_expit, log_softmax, softmax

from jaxcart.runtime.floats import TOLERANCE
from jaxcart.testing.audit_case import Floats, Indices, Mask

MAX_SUM_ERROR = 1e-11  # the rounding error of a sum of floats, relative to its terms
MAX_UPDATE = 32  # the largest change that one tree may make in a class score
MAX_HALVINGS = 64  # of the steps of a round that would otherwise raise the loss
LOG_LINK_LOSSES = ("poisson", "gamma")


def _compute_quantile(values: Floats, weight: Floats, level: float) -> float:
    """Return the weighted quantile of `values` at `level`, or the midpoint of two that qualify."""
    levels = np.minimum(level * np.array([1 - TOLERANCE, 1 + TOLERANCE]), 1)
    mask = weight > 0
    low, high = np.quantile(values[mask], levels, weights=weight[mask], method="inverted_cdf")
    return low / 2 + high / 2


@dataclass(frozen=True)
class ReferenceLoss:
    """The loss called `name`, on the training targets `y` and their `weight`.

    The baseline, gradients and leaf values each come with a bound on their rounding error.
    """

    name: str
    alpha: float  # of the quantile and the Huber loss
    y: np.ndarray  # (row,): targets, or class codes
    weight: Floats
    n_classes: int | None
    # (row,): the gradients of the rows that `_is_tied` marks, and the bounds on their errors.
    subgradients: Floats | float = 0.0
    subgradient_errors: Floats | float = 0.0

    @property
    def takes_newton_steps(self) -> bool:
        """Whether a leaf's step is its negative gradient over its hessian."""
        return bool(self.n_classes) or self.name in LOG_LINK_LOSSES

    @property
    def quantile_level(self) -> float:
        """The level of the quantile from which a baseline or a leaf value is computed."""
        return self.alpha if self.name == "quantile" else 0.5

    def compute_baseline(self) -> tuple[Floats, float]:
        """Return the constant scores with the least loss; for the Huber loss, the median."""
        y, weight = self.y[self.weight > 0], self.weight[self.weight > 0]
        if self.n_classes:
            fractions = np.bincount(y, weight, self.n_classes) / weight.sum()
            logs = np.log(fractions.clip(2.0**-52, 1 - 2.0**-52))
            if len(logs) > 2:
                return logs - logs.mean(), MAX_SUM_ERROR
            log_odds = np.diff(logs) / (2 if self.name == "exponential" else 1)
            return log_odds, MAX_SUM_ERROR / max(fractions.min(), 2.0**-52)
        if self.name in LOG_LINK_LOSSES:
            return np.log([self._mean]), MAX_SUM_ERROR
        baseline = _compute_quantile(y, weight, self.quantile_level)
        if self.name == "squared_error":  # the mean, summed about the median to avoid cancellation
            baseline += weight / weight.sum() @ (y - baseline)
        return np.array([baseline]), MAX_SUM_ERROR * y.max() - MAX_SUM_ERROR * y.min()

    @np.errstate(all="ignore")
    def compute_negative_gradients(self, raw_predictions: Floats) -> tuple[Floats, Floats]:
        """Return the (score, row) negative gradients at `raw_predictions`.

        Under a log link, each is divided by its row's hessian.
        """
        y, raw, sign = self.y, raw_predictions, 2 * self.y - 1
        if self.name in LOG_LINK_LOSSES:
            hessians = self.compute_hessians(raw[0])
            first, second = (y, np.exp(raw)) if self.name == "poisson" else (y / np.exp(raw), 1)
            return (first - second) / hessians, MAX_SUM_ERROR * ((first + second) / hessians)
        if self.name == "log_loss" and len(raw) > 1:
            is_class = y == np.arange(len(raw))[:, None]
            return is_class - softmax(raw, axis=0), np.full(raw.shape, MAX_SUM_ERROR)
        gradients = {
            "squared_error": lambda: y - raw,
            "absolute_error": lambda: np.where(y < raw, -1.0, 1.0) * self._compute_ramp(raw),
            "quantile": lambda: (self.alpha - (y < raw)) * self._compute_ramp(raw),
            "huber": lambda: np.clip(y - raw, -(delta := self._compute_delta(raw[0])), delta),
            "log_loss": lambda: sign * expit(-sign * raw),
            "exponential": lambda: sign * np.exp(-sign * raw),
        }[self.name]()
        errors = MAX_SUM_ERROR * np.abs(gradients) + np.finfo(float).tiny
        is_tied = self._is_tied(raw)
        gradients = np.where(is_tied, self.subgradients, gradients)
        return gradients, np.where(is_tied, self.subgradient_errors, errors)

    @np.errstate(all="ignore")
    def compute_hessians(self, raw: Floats) -> Floats:
        """Return each row's hessian under a log link at the scores `raw`, or its lower bound."""
        if self.name == "poisson":
            return np.maximum(np.exp(raw), self._mean / 2**20)
        return np.maximum(self.y / np.exp(raw), 1 / 8)

    @np.errstate(all="ignore")
    def compute_total_hessian(self, raw: Floats, gradient: Floats, weight: Floats) -> float:
        """Return the sum of `weight` times the hessians at one score's `raw` and `gradient`."""
        hessians = np.ones(len(raw))
        if self.name in LOG_LINK_LOSSES:
            hessians = self.compute_hessians(raw)
        elif self.n_classes:
            hessians = abs(gradient) * (1 if self.name == "exponential" else 1 - abs(gradient))
        return math.fsum((weight * hessians)[weight > 0])

    @cached_property
    def _mean(self) -> float:
        """The weighted mean of the targets."""
        return float(self.weight / self.weight.sum() @ self.y)

    @np.errstate(all="ignore")
    def update_subgradients(
        self, raw_predictions: Floats, gradients: Floats, weight: Floats, leaf_indices: Indices
    ) -> "ReferenceLoss":
        """Return the loss after a tree with `leaf_indices`, all of whose leaf values are zero.

        The tied rows of each leaf move by one amount, which cancels the leaf's sum of `gradients`
        under `weight`. They stay between the slopes of the loss. All arrays have shape (row,).
        """
        is_tied, weight = self._is_tied(raw_predictions), weight / weight.max()
        if not is_tied.any():
            return self
        gradient_sum, tied_weight, total_weight = (
            np.bincount(leaf_indices, weight * terms)[leaf_indices]
            for terms in (gradients, is_tied, 1)
        )
        slopes = (self.alpha - 1, self.alpha) if self.name == "quantile" else (-1, 1)
        shifted = np.clip(gradients - gradient_sum / tied_weight, *slopes)
        errors = MAX_SUM_ERROR * total_weight / tied_weight
        is_shifted = is_tied & (tied_weight > 0)
        return replace(
            self,
            subgradients=np.where(is_shifted, shifted, self.subgradients),
            subgradient_errors=np.where(is_shifted, errors, self.subgradient_errors),
        )

    def _is_tied(self, raw_predictions: Floats) -> Mask:
        """Return where the loss is not differentiable because a frequent target is predicted."""
        if self.name not in ("absolute_error", "quantile") or not self._spread:
            return np.zeros(raw_predictions.shape, bool)
        return self._is_frequent & (self.y == raw_predictions)

    def _compute_delta(self, raw_predictions: Floats) -> float:
        """Return the residual at which the Huber loss turns from quadratic to linear."""
        delta = _compute_quantile(np.abs(self.y - raw_predictions), self.weight, self.alpha)
        return max(delta, self._spread / 8) if self._is_frequent.any() else delta

    def _compute_ramp(self, raw_predictions: Floats) -> Floats:
        """Return the factor on the gradient of the absolute or the pinball loss.

        It is 1, except that it falls linearly to 0 as a prediction approaches a frequent target.
        """
        distance = np.abs(self.y - raw_predictions)
        return np.where(self._is_frequent & (distance < self._spread), distance / self._spread, 1)

    @cached_property
    def _is_frequent(self) -> Mask:
        """Whether each row's target value has 2% of the weight, or half of a smaller tail."""
        level = self.quantile_level
        tail = self.alpha if self.name == "huber" else min(level, 1 - level)
        _, value_indices = np.unique(self.y, return_inverse=True)
        fractions = np.bincount(value_indices, self.weight / self.weight.sum())
        return fractions[value_indices] >= min(0.02, tail / 2) * (1 - TOLERANCE)

    @cached_property
    def _spread(self) -> float:
        """The median of the nonzero distances from the targets to their median."""
        distance = np.abs(self.y - _compute_quantile(self.y, self.weight, 0.5))
        weight = self.weight * (distance > 0)
        return _compute_quantile(distance, weight, 0.5) if weight.any() else 0.0

    @np.errstate(all="ignore")
    def compute_leaf_values(
        self,
        raw_predictions: Floats,
        negative_gradients: Floats,
        weight: Floats,
        leaf_indices: Sequence[Indices],
        learning_rate: float,
        l2_regularization: float,
        actual: Floats,
        constrain_values: Callable[[Floats], Floats] | None,
    ) -> tuple[Floats, Floats]:
        """Return the (score, node) values that a round's leaves must have.

        `weight` is the round's in-bag weight, and `leaf_indices` has shape (score, row). A leaf
        takes the loss's step, or a damped step if that would overshoot. If the round then raises
        the loss, all leaves take damped steps, which are halved until it does not. Where rounding
        decides one of these conditions, the outcome that gives the `actual` values is returned.
        Under monotonic constraints, `constrain_values` applies to the (node,) values of the one
        tree before the round's loss is compared.
        """
        raw, rate, in_bag_rows = raw_predictions, learning_rate, np.flatnonzero(weight)
        delta = self._compute_delta(raw[0]) if self.name == "huber" else np.inf
        preferred, damped = np.zeros((2, 2, *actual.shape))  # each holds values and error bounds
        is_leaf = np.zeros(actual.shape, bool)
        for score, (gradient, leaves) in enumerate(zip(negative_gradients, leaf_indices)):
            sorted_rows = in_bag_rows[np.argsort(leaves[in_bag_rows], kind="stable")]
            for rows in np.split(sorted_rows, np.flatnonzero(np.diff(leaves[sorted_rows])) + 1):
                node, fractions = leaves[rows[0]], weight[rows] / weight[rows].sum()
                penalty = l2_regularization / weight[rows].sum()
                step = self._compute_step(raw[score], gradient, weight, rows, delta, penalty)
                fallback = np.divide(self._damp_step(step, gradient[rows], fractions), max(1, rate))
                is_damped = self._is_overshoot(rate * step[0], raw[score], gradient, weight, rows)
                if is_damped is None:
                    is_damped = abs(actual[score, node] - step[0]) > step[1]
                preferred[:, score, node] = fallback if is_damped else step
                damped[:, score, node], is_leaf[score, node] = fallback, True
        if constrain_values:  # a leaf may take the value of any other, and so its error
            for values, errors in preferred, damped:
                values[0], errors[0] = constrain_values(values[0]), errors.max()

        fractions = weight[in_bag_rows] / weight[in_bag_rows].sum()
        initial_loss = fractions @ self._compute_losses(raw, delta)[in_bag_rows]
        sensitivities = np.abs(raw * negative_gradients).sum(axis=0)
        if self.name in LOG_LINK_LOSSES:  # the deviance is a difference of terms of this size
            sensitivities = (sensitivities + np.abs(raw[0]) + 1) * self.compute_hessians(raw[0])
        sensitivity = fractions @ sensitivities[in_bag_rows]
        margin = MAX_SUM_ERROR * (initial_loss + sensitivity)
        for values, errors in preferred, *(damped / 2.0**count for count in range(MAX_HALVINGS)):
            updates = rate * np.take_along_axis(values, np.array(leaf_indices), axis=1)
            loss = fractions @ self._compute_losses(raw + updates, delta)[in_bag_rows]
            change, is_actual = loss - initial_loss, (abs(values - actual) <= errors)[is_leaf].all()
            if change < -margin or (is_actual and not change > margin):
                return values, errors
        return preferred[0], preferred[1]

    def _compute_step(
        self,
        raw: Floats,
        negative_gradient: Floats,
        weight: Floats,
        rows: Indices,
        delta: float,
        penalty: float,
    ) -> tuple[float, float]:
        """Return the loss's step in the leaf of `rows`, and its error bound.

        `raw` holds the raw predictions of one score, and `delta` is the Huber loss's. `penalty` is
        added to the mean hessian, which is 1 unless the loss `takes_newton_steps`.
        """
        fractions = weight[rows] / weight[rows].sum()
        if self.name in LOG_LINK_LOSSES:
            hessians, targets = (
                fractions * self.compute_hessians(raw)[rows],
                negative_gradient[rows],
            )
            factors = hessians / (hessians.sum() + penalty)
            return factors @ targets, MAX_SUM_ERROR * np.abs(targets).max()
        if self.n_classes:  # Newton's step, with Friedman's factor for more than two classes
            magnitude = np.abs(negative_gradient[rows])
            hessians = magnitude if self.name == "exponential" else magnitude * (1 - magnitude)
            hessian = fractions @ hessians + penalty
            mean_gradient = fractions @ negative_gradient[rows]
            if hessian <= 1e-150 and abs(mean_gradient) <= 2e-150:
                return 0.0, 0.0
            factor = (1 - 1 / self.n_classes if self.n_classes > 2 else 1) / max(hessian, 1e-150)
            return factor * mean_gradient, factor * MAX_SUM_ERROR * magnitude.max()
        residuals = self.y[rows] - raw[rows]
        step = _compute_quantile(residuals, weight[rows], self.quantile_level)
        if self.name in ("huber", "squared_error"):
            step += fractions @ np.clip(residuals - step, -delta, delta)
        return step / (1 + penalty), MAX_SUM_ERROR * np.abs(residuals).max()

    def _damp_step(
        self, step: tuple[float, float], negative_gradient: Floats, fractions: Floats
    ) -> tuple[float, float]:
        """Return the damped step that replaces a leaf's `step`. Each has its error bound."""
        value, error = step
        if self.takes_newton_steps:
            return np.sign(value) * min(np.log1p(abs(value)), MAX_UPDATE), error / (1 + abs(value))
        if self.name == "huber":
            return fractions @ negative_gradient, MAX_SUM_ERROR * np.abs(negative_gradient).max()
        return step

    def _is_overshoot(
        self, update: float, raw: Floats, negative_gradient: Floats, weight: Floats, rows: Indices
    ) -> bool | None:
        """Return whether the `update` of `rows` must be damped, or None if rounding decides."""
        if not self.takes_newton_steps:
            return False
        if abs(update) > MAX_UPDATE * (1 - 1e-6):
            return True if abs(update) > MAX_UPDATE * (1 + 1e-6) else None
        y, gradient = self.y[rows], negative_gradient[rows]
        fractions = weight[rows] / weight[rows].sum()
        if self.name == "poisson":  # `changes` are those of each row's loss
            changes = np.exp(raw[rows]) * np.expm1(update) - y * update
        elif self.name == "gamma":
            changes = y / np.exp(raw[rows]) * np.expm1(-update) + update
        else:
            changes = np.abs(gradient) * np.expm1(-np.sign(gradient) * update)
            changes = changes if self.name == "exponential" else np.log1p(changes)
        change, margin = fractions @ changes, 1e-6 * fractions @ np.abs(changes)
        return None if abs(change) <= margin else bool(change > 0)

    def _compute_losses(self, raw_predictions: Floats, delta: float) -> Floats:
        """Return each row's loss at `raw_predictions`, with the Huber loss's `delta`."""
        if len(raw_predictions) > 1:
            return -log_softmax(raw_predictions, axis=0)[self.y, np.arange(len(self.y))]
        if self.n_classes:
            margins = (2 * self.y - 1) * raw_predictions[0]
            return np.exp(-margins) if self.name == "exponential" else -log_expit(margins)
        if self.name == "poisson":
            return kl_div(self.y, np.exp(raw_predictions[0]))
        if self.name == "gamma":
            return kl_div(1, self.y / np.exp(raw_predictions[0]))
        residuals, level = self.y - raw_predictions[0], self.quantile_level
        if self.name in ("huber", "squared_error"):
            return huber(delta, residuals)
        return np.maximum(level * residuals, (level - 1) * residuals)
