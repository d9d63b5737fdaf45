"""Choose leaf values such that no iteration increases the loss of the rows it was fitted on.

The steps that the loss computed are kept unless they are shown to be harmful. A bound that needs
only node-sized arrays accepts most iterations, and only the others cost a pass over the rows.

All arrays here have shape (n_scores, n_nodes). A leaf's *update* is its value times the learning
rate.
"""

from collections.abc import Callable

import numpy as np

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.losses import MAX_UPDATE, LeafSteps, Loss, NewtonLoss


def safeguard_leaves(
    loss: NewtonLoss,
    leaves: LeafSteps,
    learning_rate: float,
    compute_loss_changes: Callable[[Floats], Floats],
) -> Floats:
    """Return the values of `leaves`, with a safe step wherever the Newton step overshoots.

    A step overshoots if its update exceeds `MAX_UPDATE` or increases the loss of the leaf's rows.
    `compute_loss_changes` maps updates to the change in each leaf's loss, by a pass over the rows.
    """
    updates = learning_rate * leaves.step
    is_unproven = loss.find_unproven_leaves(leaves, updates)
    if not is_unproven.any():
        return leaves.step
    overshoots = abs(updates) > MAX_UPDATE
    if (is_undecided := is_unproven & ~overshoots).any():
        overshoots |= is_undecided & (compute_loss_changes(np.where(is_undecided, updates, 0)) > 0)
    return np.where(overshoots, _compute_safe_values(loss, leaves, learning_rate), leaves.step)


def safeguard_iteration(
    loss: Loss,
    leaves: LeafSteps,
    values: Floats,
    learning_rate: float,
    is_loss_increased: Callable[[Floats], bool],
    constrain_values: Callable[[Floats], Floats],
) -> Floats:
    """Return the leaf `values`, unless together they increase the iteration's loss.

    In that case return the safe steps of `leaves`, halved until they do not. `is_loss_increased`
    evaluates candidate values by a pass over the rows. Every candidate first goes through
    `constrain_values`, which may move values towards 0 to give them an order that halving keeps.
    """

    def is_acceptable(candidate: Floats) -> bool:
        is_proven = loss.is_descent_proven(leaves, learning_rate * candidate)
        return is_proven or not is_loss_increased(candidate)

    values = constrain_values(values)
    if is_acceptable(values):
        return values
    values = constrain_values(_compute_safe_values(loss, leaves, learning_rate))
    # A step is safe only while the other scores are fixed, and the trees of all classes move.
    while values.any() and not is_acceptable(values):
        values = values / 2
    return values


def _compute_safe_values(loss: Loss, leaves: LeafSteps, learning_rate: float) -> Floats:
    """Return the safe steps of `leaves`, reduced so that a `learning_rate` above 1 is safe too."""
    return loss.compute_safe_steps(leaves) / max(1.0, learning_rate)
