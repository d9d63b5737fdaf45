"""The losses for regression. They have one score, so `raw_predictions` has shape (1, n_rows)."""

from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import register_dataclass
from numpy.typing import NDArray

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.grouped_statistics import create_reducer
from jaxcart.ensembles.boosting.losses.base import LeafSteps, LeafUpdateInputs, Loss
from jaxcart.inputs.weights import SampleWeight
from jaxcart.runtime.arrays import AnyArray, get_array_namespace
from jaxcart.runtime.floats import TOLERANCE

FREQUENT_FRACTION = 0.02  # a value of y that has this fraction of the total weight is frequent
# If y has a frequent value, Huber's delta is at least this fraction of the spread of y.
MIN_DELTA_FRACTION = 0.125


def find_frequent_targets(
    y: Floats, weight: SampleWeight, min_fraction: float
) -> NDArray[np.bool_]:
    """Return a mask of the rows whose value of `y` has at least `min_fraction` of the `weight`."""
    _, value_index = np.unique(y, return_inverse=True)
    totals = np.bincount(value_index, None if weight is None else weight / weight.max())
    return (totals >= min_fraction * (1 - TOLERANCE) * totals.sum())[value_index]


def compute_spread(y: Floats, weight: SampleWeight) -> float:
    """Return the median of the nonzero distances of `y` from its median, or 0 if none exists."""
    distance = abs(y - create_reducer(y, weight).compute_quantile(y, 0.5))
    weight = np.where(distance > 0, 1.0 if weight is None else weight, 0)
    return float(create_reducer(y, weight).compute_quantile(distance, 0.5)) if weight.any() else 0.0


@register_dataclass
@dataclass(frozen=True)
class SquaredErrorLoss(Loss):
    """The loss (y - prediction)². The gradient is that of half of it, the residual."""

    def compute_baseline(self, y: Floats, weight: SampleWeight) -> Floats:
        """Return the weighted mean of `y`."""
        reducer, half_y = create_reducer(y, weight), y / 2  # differences of halves cannot overflow
        # Centring on the median makes the mean of a constant `y` exactly that constant.
        median = reducer.compute_quantile(half_y, 0.5)
        return np.array([2 * (median + reducer.compute_mean(half_y - median))])

    def compute_pointwise_loss(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the squared residuals."""
        return (y - raw_predictions[0]) ** 2

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the residuals."""
        return y - raw_predictions

    def compute_leaf_values(self, inputs: LeafUpdateInputs) -> AnyArray:
        """Return each leaf's mean residual, which the tree already holds."""
        return inputs.mean_negative_gradient


@register_dataclass
@dataclass(frozen=True)
class PinballLoss(Loss):
    """The loss whose minimizer is the `alpha` quantile.

    Its gradient depends only on the sign of the residual. Rows with a frequent target that is
    already predicted would thus have the same gradient as the rows with larger residuals, and no
    tree would separate the two. So a row's gradient decreases linearly to zero as its absolute
    residual falls below its `ramp_width`.

    If those rows hold the `alpha` quantile of every leaf, all steps are zero, and the same tree
    would be grown forever although other splits may reduce the loss. At a residual of zero, any
    value between the two slopes is a subgradient. So each such tree changes these rows'
    `subgradient` until its leaves have a mean gradient of zero, and the next tree splits elsewhere.
    """

    alpha: float
    ramp_width: AnyArray | None = None  # (n_rows,); 0 unless the row's target is frequent
    subgradient: AnyArray | None = None  # (n_rows,); replaces the ramp at a residual of zero

    @property
    def has_subgradients(self) -> bool:
        """Whether `specialize_for_targets` found a frequent value."""
        return self.subgradient is not None

    def specialize_for_targets(self, y: Floats, weight: SampleWeight) -> "PinballLoss":
        """Return this loss with a `ramp_width` for the frequent values of `y`, if there are any."""
        min_fraction = min(FREQUENT_FRACTION, self.alpha / 2, (1 - self.alpha) / 2)
        is_frequent = find_frequent_targets(y, weight, min_fraction)
        if not is_frequent.any():
            return self
        ramp_width = np.where(is_frequent, compute_spread(y, weight), 0)
        return replace(self, ramp_width=ramp_width, subgradient=np.zeros(len(y)))

    def update_subgradients(self, inputs: LeafUpdateInputs) -> "PinballLoss":
        """Return this loss with a `subgradient` that cancels each leaf's gradient, if in range."""
        assert self.subgradient is not None
        xp, y, reducer = get_array_namespace(inputs.y), inputs.y, inputs.group_by_node()
        is_tied = self._is_tied(y, inputs.raw_predictions)
        tied_mean = reducer.compute_mean(is_tied.astype(np.float64))
        shift = xp.where(
            tied_mean > 0, reducer.compute_mean(inputs.negative_gradient) / tied_mean, 0
        )
        slopes = self._compute_slope(y, y + np.inf), self._compute_slope(y, y)
        shifted = xp.clip(self.subgradient - shift[inputs.leaves], *slopes)
        return replace(self, subgradient=xp.where(is_tied, shifted, self.subgradient))

    def compute_baseline(self, y: Floats, weight: SampleWeight) -> Floats:
        """Return the weighted `alpha` quantile of `y`."""
        return np.array([create_reducer(y, weight).compute_quantile(y, self.alpha)])

    def compute_pointwise_loss(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return each residual times the slope of the loss on its side of zero."""
        return (y - raw_predictions[0]) * self._compute_slope(y, raw_predictions[0])

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the slope of the loss, scaled down within `ramp_width` of the target."""
        slope = self._compute_slope(y, raw_predictions)
        if self.ramp_width is None or self.subgradient is None:
            return slope
        xp = get_array_namespace(raw_predictions)
        distance = xp.abs(y - raw_predictions)
        gradient = slope * xp.where(distance < self.ramp_width, distance / self.ramp_width, 1)
        return xp.where(self._is_tied(y, raw_predictions), self.subgradient, gradient)

    def compute_leaf_values(self, inputs: LeafUpdateInputs) -> AnyArray:
        """Return the `alpha` quantile of each leaf's residuals."""
        residuals = inputs.y - inputs.raw_predictions
        return inputs.group_by_node().compute_quantile(residuals, self.alpha)

    def _is_tied(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return a mask of the rows whose target is frequent and equals `raw_predictions`."""
        assert self.ramp_width is not None
        return (self.ramp_width > 0) & (y == raw_predictions)

    def _compute_slope(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the derivative by the residual: `alpha - 1` if that is negative, else `alpha`."""
        return self.alpha - (y < raw_predictions).astype(np.float64)


@register_dataclass
@dataclass(frozen=True)
class AbsoluteErrorLoss(PinballLoss):
    """The loss |y - prediction|, which is twice the pinball loss of the median."""

    alpha: float = 0.5

    def _compute_slope(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return -1 for a negative residual, and otherwise 1."""
        return 2 * super()._compute_slope(y, raw_predictions)


@register_dataclass
@dataclass(frozen=True)
class HuberLoss(Loss):
    """A loss that is quadratic for absolute residuals up to `delta`, and linear above it.

    In each iteration, `delta` is the `alpha` quantile of the absolute residuals. With a frequent
    target that quantile can be zero or tend to zero. The gradient would then vanish, or depend
    only on the sign of the residual. `min_delta` prevents both.
    """

    alpha: float
    delta: float | AnyArray = np.inf
    min_delta: float = 0.0

    def specialize_for_targets(self, y: Floats, weight: SampleWeight) -> "HuberLoss":
        """Return this loss with a positive `min_delta`, if `y` has a frequent value."""
        if not find_frequent_targets(y, weight, min(FREQUENT_FRACTION, self.alpha / 2)).any():
            return self
        return replace(self, min_delta=MIN_DELTA_FRACTION * compute_spread(y, weight))

    def specialize_for_validation(self, y: Floats, weight: SampleWeight) -> "HuberLoss":
        """Return this loss with the `delta` for the baseline.

        Each iteration's own `delta` would fall with the training residuals, and so lower the
        validation loss of a model that overfits.
        """
        baseline = self.compute_baseline(y, weight)[:, None]
        return self.specialize_for_targets(y, weight).specialize_for_iteration(y, baseline, weight)

    def specialize_for_iteration(
        self, y: AnyArray, raw_predictions: AnyArray, weight: AnyArray | None
    ) -> "HuberLoss":
        """Return this loss with the `delta` for the current `raw_predictions`."""
        xp = get_array_namespace(raw_predictions)
        distance = xp.abs(y - raw_predictions[0])
        quantile = create_reducer(y, weight).compute_quantile(distance, self.alpha)
        return replace(self, delta=xp.maximum(quantile, self.min_delta))

    def compute_baseline(self, y: Floats, weight: SampleWeight) -> Floats:
        """Return the weighted median of `y`, as scikit-learn does."""
        return AbsoluteErrorLoss().compute_baseline(y, weight)

    def compute_pointwise_loss(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return r² / 2 for a residual r up to `delta`, and otherwise delta (|r| - delta / 2)."""
        residuals = y - raw_predictions[0]
        clipped = self._clip_residuals(residuals)
        return clipped * (residuals - clipped / 2)

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the residuals, clipped to ±`delta`."""
        return self._clip_residuals(y - raw_predictions)

    def compute_leaf_values(self, inputs: LeafUpdateInputs) -> AnyArray:
        """Return each leaf's median residual, plus the mean clipped deviation from that median."""
        residuals, reducer = inputs.y - inputs.raw_predictions, inputs.group_by_node()
        median = reducer.compute_quantile(residuals, 0.5)
        deviations = self._clip_residuals(residuals - median[inputs.leaves])
        return median + reducer.compute_mean(deviations)

    def compute_safe_steps(self, leaves: LeafSteps) -> Floats:
        """Return the gradient step, which is safe since the second derivative is at most 1."""
        return leaves.mean_negative_gradient

    def is_descent_proven(self, leaves: LeafSteps, updates: Floats) -> bool:
        """Return whether the quadratic upper bound on the change of the total loss is at most 0."""
        relative_weight = leaves.weight / leaves.weight.max()
        max_changes = relative_weight * updates * (updates / 2 - leaves.mean_negative_gradient)
        return bool(max_changes.sum() <= 0)

    def _clip_residuals(self, residuals: AnyArray) -> AnyArray:
        """Return `residuals` clipped to ±`delta`."""
        return get_array_namespace(residuals).clip(residuals, -self.delta, self.delta)
