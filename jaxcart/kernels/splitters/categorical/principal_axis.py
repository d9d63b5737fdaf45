"""The direction in which the mean targets of a node's categories vary most.

With several classes or outputs, a category's mean target is a vector. Ordering the categories along
the first principal component of those vectors is a heuristic for finding a good subset. The
component comes from power iteration, with fixed-point sums so that every backend gets the same one.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.interface import Sums
from jaxcart.kernels.primitives.fixed_point import FixedPointScale
from jaxcart.kernels.primitives.loops import fori_loop

N_POWER_ITERATIONS = 8  # an approximate axis orders the categories as well as an exact one
MIN_DIVISOR = 2.0**-900  # replaces a divisor of zero
AXIS_SCALE = 2.0**20  # the largest component of a rounded axis


def create_initial_axis(variances: Array) -> Array:
    """Return the unit vector of the first coordinate whose variance is, within rounding, largest.

    `variances` and the result have shape (n_dimensions,).
    """
    coordinate = lax.argmax(variances >= variances.max() * (1 - 2.0**-20), 0, np.int64)
    return (jnp.arange(len(variances)) == coordinate).astype(float)


def normalize_axis(axis: Array) -> Array:
    """Scale `axis` so that its largest component has magnitude 1."""
    return axis / lax.max(jnp.abs(axis).max(), MIN_DIVISOR)


def round_axis(axis: Array) -> Array:
    """Scale a normalized `axis` to integers, so that last-place errors cannot change the order."""
    return jnp.round(axis * AXIS_SCALE)


def compute_principal_axis(
    categories: Segment, get_profile: Callable[[Array], tuple[Array, Array]]
) -> Array:
    """Return the rounded principal axis of the weighted profiles, with shape (n_dimensions,).

    For each position of `categories`, `get_profile` returns the category's weight, and the vector
    by which its mean target differs from the node's.
    """
    max_weight, max_component = categories.compute_max(
        lambda position: (get_profile(position)[0], jnp.abs(get_profile(position)[1]).max())
    )
    n_dimensions = len(get_profile(categories.start)[1])
    scale = FixedPointScale.from_bound((categories.size * n_dimensions).astype(float))

    def sum_profiles(get_factor: Callable[[Array], Array]) -> Array:
        """Sum weight × v × `get_factor(v)` over the profiles v, all scaled to at most 1."""

        def get_term(position: Array) -> Sums:
            weight, vector = get_profile(position)
            vector = vector / lax.max(max_component, MIN_DIVISOR)
            return scale.encode(weight / max_weight * vector * get_factor(vector), 1)

        return scale.decode(categories.compute_sum(get_term))

    def multiply_by_covariance(_: Array, axis: Array) -> Array:
        return normalize_axis(sum_profiles(lambda vector: (vector * axis).sum()))

    initial_axis = create_initial_axis(sum_profiles(lambda vector: vector))
    return round_axis(fori_loop(0, N_POWER_ITERATIONS, multiply_by_covariance, initial_axis))
