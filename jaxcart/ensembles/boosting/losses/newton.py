"""The base class of the losses whose leaves take one Newton step."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.losses.base import LeafSteps, LeafUpdateInputs, Loss
from jaxcart.runtime.arrays import AnyArray

# The most that one tree may add to a score. A larger change of the log odds rounds a probability
# to 0 or 1, also for the rows outside the tree's sample.
MAX_UPDATE = 32.0


class NewtonLoss(Loss):
    """A loss whose third derivative is at most its second in magnitude, as `bound_remainder` needs.

    A Newton step can increase the loss where the hessian is small, as for a rare class. The methods
    about unproven leaves and loss changes let `safeguard.safeguard_leaves` detect that.
    """

    @abstractmethod
    def compute_loss_changes(self, inputs: LeafUpdateInputs, updates: AnyArray) -> AnyArray:
        """Return a positive multiple of the change in each leaf's loss, shape (n_nodes,).

        Each leaf gets its entry of `updates`, and the other scores are taken as fixed.
        """

    def compute_safe_steps(self, leaves: LeafSteps) -> Floats:
        """Return ±log(1 + |step|), which minimizes the bound described in `bound_remainder`."""
        return np.copysign(np.minimum(np.log1p(abs(leaves.step)), MAX_UPDATE), leaves.step)

    def is_descent_proven(self, leaves: LeafSteps, updates: Floats) -> bool:
        """Return whether the bound of `find_unproven_leaves` holds for all `updates`."""
        return not self.find_unproven_leaves(leaves, updates).any()

    def find_unproven_leaves(self, leaves: LeafSteps, updates: Floats) -> NDArray[np.bool_]:
        """Return a mask of the `leaves` whose `updates` may increase their loss or are too large.

        The other scores are taken as fixed.
        """
        magnitude = abs(updates)
        may_increase = magnitude * bound_remainder(magnitude) > abs(leaves.step)
        return may_increase | (magnitude > MAX_UPDATE)


def bound_remainder(magnitude: Floats) -> Floats:
    """Return an upper bound on (exp(x) - 1 - x) / x² at x = `magnitude`, which is non-negative.

    An update d multiplies a row's second derivative by at most exp(|d|). So it changes the loss of
    a leaf with negative gradient G and hessian H by at most -G d + H (exp(|d|) - 1 - |d|).
    """
    magnitude = np.maximum(magnitude, 1e-3)  # the function is increasing, and cancels near 0
    return (np.expm1(magnitude) - magnitude) / magnitude**2
