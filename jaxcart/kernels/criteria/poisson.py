"""The Poisson criterion: half the mean Poisson deviance, y·log(y / mean) − (y − mean)."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcart.kernels.criteria.criterion import Criterion, Side

# Below this relative deviation, a series replaces the closed form. At the limit the closed form
# loses 5 bits to cancellation, and ten terms of the series reach full precision.
_MAX_SERIES_RATIO = 2.0**-5


def _compute_half_deviance(deviation: Array, centre: Array) -> Array:
    """Return y·log(y / centre) − (y − centre), for y = `centre` + `deviation`.

    With r = deviation / centre, that is centre × ((1 + r)·log(1 + r) − r), whose series is
    centre × (r²/2 − r³/6 + r⁴/12 − ...).
    """
    ratio = jnp.where(centre > 0, deviation / centre, 0.0)
    series = jnp.zeros_like(ratio)
    for n in range(11, 1, -1):
        series = 1 / (n * (n - 1)) - ratio * series
    closed_form = jnp.where(ratio > -1, (1 + ratio) * jnp.log(1 + ratio), 0.0) - ratio
    use_series = jnp.abs(ratio) < _MAX_SERIES_RATIO
    return centre * jnp.where(use_series, ratio * ratio * series, closed_form)


def _compute_statistics(y: Array, centre: Array) -> tuple[Array, Array, Array]:
    """Return whether `y` is positive, and its deviation and half deviance from `centre`."""
    return y > 0, y - centre, _compute_half_deviance(y - centre, centre)


def _compute_impurity(averages: Sequence[Array], centre: Array) -> Array:
    """Return the mean half deviance from the exact mean, given the `averages` about `centre`."""
    _, mean_deviation, mean_half_deviance = averages
    return mean_half_deviance - _compute_half_deviance(mean_deviation, centre)


class _PoissonCriterion(Criterion):
    """The Poisson criterion, with a closed form for its gain."""

    n_searched = 1
    degree = 1
    convex = needs_positive_sides = True

    def gain(self, left: Side, right: Side, centre: Array) -> Array:
        """Return the weighted half deviance of the means of `left` and `right` from the node's.

        The gain is -inf unless each side has a positive target, since a prediction must be above 0.
        """
        # The node's exact mean is `centre + offset`.
        offset = (left.deviation + right.deviation) / (left.weight + right.weight)
        left_gain, right_gain = (
            side.weight
            * _compute_half_deviance(side.deviation / side.weight - offset, centre + offset)
            for side in (left, right)
        )
        has_positive_sides = (left.sums[0] > 0) & (right.sums[0] > 0)
        return jnp.where(has_positive_sides, left_gain + right_gain, -jnp.inf)


POISSON = _PoissonCriterion(_compute_statistics, _compute_impurity)
