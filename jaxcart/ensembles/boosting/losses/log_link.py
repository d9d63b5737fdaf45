"""The regression losses whose one score is the logarithm of the prediction.

Their hessians can differ by orders of magnitude between rows. A tree on the plain gradients would
spend its splits on the rows with large hessians, so these trees are fitted to each row's Newton
step, weighted by its hessian. A node's mean is then the Newton step of its rows.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from jax.tree_util import register_dataclass

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.losses.base import LeafUpdateInputs
from jaxcart.ensembles.boosting.losses.newton import NewtonLoss
from jaxcart.ensembles.boosting.losses.regression import SquaredErrorLoss
from jaxcart.inputs.weights import SampleWeight
from jaxcart.runtime.arrays import AnyArray, get_array_namespace

# Lower bounds on a row's hessian. Raising a hessian only shortens the step, so it keeps the bounds
# of `NewtonLoss` valid.
# Relative to the mean of y. Predictions of zero counts tend to 0, and their weights would vanish.
MIN_POISSON_HESSIAN = 2.0**-20
# The step of a target far below its prediction would dominate the tree's impurity.
MIN_GAMMA_HESSIAN = 0.125


class LogLinkLoss(NewtonLoss):
    """A deviance of positive predictions. Gradients and hessians are those of half the deviance."""

    has_weighted_trees: ClassVar[bool] = True

    @abstractmethod
    def _compute_row_changes(self, y: AnyArray, raw: AnyArray, update: AnyArray) -> AnyArray:
        """Return the change in each row's half deviance when `update` is added to `raw`."""

    def compute_baseline(self, y: Floats, weight: SampleWeight) -> Floats:
        """Return the logarithm of the weighted mean of `y`. Raise ValueError if the mean is 0."""
        mean = SquaredErrorLoss().compute_baseline(y, weight)
        if not mean[0] > 0:
            raise ValueError(
                "A loss with a log link requires a positive weighted mean of y in the training "
                f"rows; got {mean[0]}."
            )
        return np.log(mean)

    def compute_leaf_values(self, inputs: LeafUpdateInputs) -> AnyArray:
        """Return each leaf's Newton step, which the tree already holds."""
        return inputs.mean_negative_gradient

    def compute_loss_changes(self, inputs: LeafUpdateInputs, updates: AnyArray) -> AnyArray:
        """Return the change in each leaf's loss from `updates`, over the leaf's hessian."""
        changes = self._compute_row_changes(
            inputs.y, inputs.raw_predictions, updates[inputs.leaves]
        )
        return inputs.group_by_node().compute_mean(changes, n_limbs=1)


@register_dataclass
@dataclass(frozen=True)
class PoissonLoss(LogLinkLoss):
    """The deviance 2 (y log(y / μ) - y + μ) of a prediction μ, whose hessian is μ."""

    mean_target: float = 1.0

    @property
    def _hessian_unit(self) -> float:
        """The hessian that gives a tree weight of 1, so that weights do not scale with y.

        It is not `mean_target`, since weights of 1 would compile other kernels for the first tree.
        """
        return self.mean_target / 2

    def check_targets(self, y: Floats, name: str) -> None:
        """Raise ValueError if `y`, the argument `name`, has a negative value."""
        if y.min() < 0:
            raise ValueError(
                f"loss='poisson' requires non-negative {name}; row {y.argmin()} has {y.min()}."
            )

    def specialize_for_targets(self, y: Floats, weight: SampleWeight) -> "PoissonLoss":
        """Return this loss with the `mean_target` of `y`, unless that is 0."""
        mean = float(SquaredErrorLoss().compute_baseline(y, weight)[0])
        return replace(self, mean_target=mean) if mean > 0 else self

    def compute_pointwise_loss(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the deviance. Rounding could make it negative where μ is nearly y."""
        xp, raw = get_array_namespace(raw_predictions), raw_predictions[0]
        log_ratio = xp.log(xp.where(y > 0, y, 1)) - raw
        return 2 * xp.maximum(y * log_ratio + (xp.exp(raw) - y), 0)

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return y - μ, in multiples of `_hessian_unit`."""
        return (y - get_array_namespace(raw_predictions).exp(raw_predictions)) / self._hessian_unit

    def compute_tree_weight(self, negative_gradient: AnyArray, raw: AnyArray) -> AnyArray:
        """Return μ, or its lower bound, in multiples of `_hessian_unit`."""
        xp = get_array_namespace(raw)
        return xp.maximum(xp.exp(raw), MIN_POISSON_HESSIAN * self.mean_target) / self._hessian_unit

    def compute_regularized_values(self, inputs: LeafUpdateInputs, penalty: AnyArray) -> AnyArray:
        """Return the Newton steps with `penalty`, converted to multiples of `_hessian_unit`."""
        return super().compute_regularized_values(inputs, penalty / self._hessian_unit)

    def compute_total_hessian(
        self, negative_gradient: AnyArray, tree_weight: AnyArray | None
    ) -> AnyArray:
        """Return the total of `tree_weight`, converted from multiples of `_hessian_unit`."""
        return super().compute_total_hessian(negative_gradient, tree_weight) * self._hessian_unit

    def _compute_row_changes(self, y: AnyArray, raw: AnyArray, update: AnyArray) -> AnyArray:
        xp = get_array_namespace(raw)
        return xp.exp(raw) * xp.expm1(update) - y * update


@register_dataclass
@dataclass(frozen=True)
class GammaLoss(LogLinkLoss):
    """The deviance 2 (log(μ / y) + y / μ - 1) of a prediction μ, whose hessian is y / μ."""

    def check_targets(self, y: Floats, name: str) -> None:
        """Raise ValueError if `y`, the argument `name`, has a value that is not positive."""
        if y.min() <= 0:
            raise ValueError(
                f"loss='gamma' requires positive {name}; row {y.argmin()} has {y.min()}."
            )

    def compute_pointwise_loss(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the deviance."""
        xp = get_array_namespace(raw_predictions)
        log_ratio = xp.log(y) - raw_predictions[0]
        return 2 * (xp.expm1(log_ratio) - log_ratio)

    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return y / μ - 1."""
        return y / get_array_namespace(raw_predictions).exp(raw_predictions) - 1

    def compute_tree_weight(self, negative_gradient: AnyArray, raw: AnyArray) -> AnyArray:
        """Return y / μ, or its lower bound."""
        return get_array_namespace(raw).maximum(negative_gradient + 1, MIN_GAMMA_HESSIAN)

    def _compute_row_changes(self, y: AnyArray, raw: AnyArray, update: AnyArray) -> AnyArray:
        xp = get_array_namespace(raw)
        return update + y / xp.exp(raw) * xp.expm1(-update)
