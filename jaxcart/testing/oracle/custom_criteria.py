"""A user's `Criterion`, evaluated in floats on NumPy arrays of any length."""

from collections.abc import Callable
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxcart.kernels.criteria import Criterion
from jaxcart.kernels.criteria.snapshot import snapshot_criterion
from jaxcart.runtime.devices import check_not_forked
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.testing.audit_case import Floats

# Rows are padded to batches of one of these sizes, so that two compilations serve every node.
SMALL_BATCH_SIZE, LARGE_BATCH_SIZE = 64, 8192
# Relative to a statistic's magnitude. It is well above the rounding error of its average.
PERTURBATION = 2.0**-44


class HostCriterion:
    """The functions of `criterion` for one output, which has `n_classes` classes or is numeric.

    All the statistics of a row are flattened into one vector.

    - `compute_statistics(y, centre)` maps encoded targets to a (row, statistic) array.
    - `compute_impurity(averages, centre)` maps a (node, statistic) array to the impurities.
    """

    def __init__(self, criterion: Criterion, n_classes: int | None) -> None:
        def compute_statistics(y: Array, centre: Array) -> tuple[Array, ...]:
            values = criterion.statistics(y, centre)
            if not isinstance(values, tuple | list):
                raise TypeError(
                    "criterion.statistics must return a tuple of arrays, even of one; got a "
                    f"{type(values).__name__}."
                )
            return tuple(jnp.asarray(value, float) for value in values)

        def compute_impurity(averages: Array, centre: Array) -> Array:
            unravel = ravel_pytree(compute_statistics(centre, centre))[1]
            value = jnp.asarray(criterion.impurity(unravel(averages), centre), float)
            if value.shape:
                raise TypeError(
                    f"criterion.impurity must return one number; got shape {value.shape}."
                )
            return value

        self.n_classes = n_classes
        self.compute_impurity = _vectorize_rows(compute_impurity)
        self.compute_statistics = _vectorize_rows(
            lambda y, centre: ravel_pytree(compute_statistics(y, centre))[0]
        )

    def encode_targets(self, y: np.ndarray) -> Floats:
        """Return `y` as the criterion takes it: as numbers, or as one-hot vectors of classes."""
        if self.n_classes is None:
            return np.asarray(y, np.float64)
        return np.equal.outer(y, np.arange(self.n_classes)).astype(np.float64)

    def estimate_rounding_error(
        self, statistics: Floats, weight_fractions: Floats, centre: Floats
    ) -> float:
        """Return how far rounding in the averages of `statistics` can change a node's impurity.

        Each average is perturbed in both directions, and the changes in impurity are summed.
        """
        averages = weight_fractions @ statistics
        perturbations = np.diag(PERTURBATION * (weight_fractions @ np.abs(statistics)))
        points = np.vstack([averages, averages + perturbations, averages - perturbations])
        impurities = self.compute_impurity(points, centre)
        return float(np.nansum(np.abs(impurities[1:] - impurities[0])))


_create_cached_criterion = lru_cache(16)(HostCriterion)


def get_host_criterion(criterion: Criterion, n_classes: int | None) -> HostCriterion:
    """Return the cached `HostCriterion` for `criterion`, at the current values of its closures."""
    snapshot = snapshot_criterion(criterion, None if n_classes is None else [n_classes])
    return _create_cached_criterion(snapshot, n_classes)


def _vectorize_rows(
    function: Callable[[Array, Array], Array],
) -> Callable[[Floats, Floats], Floats]:
    """Return a NumPy function that applies `function(row, centre)` to each of its `rows`."""
    compiled = jax.jit(jax.vmap(function, (0, None)))

    def map_rows(rows: Floats, centre: Floats) -> Floats:
        check_not_forked()
        batch_size = LARGE_BATCH_SIZE if len(rows) > 4 * SMALL_BATCH_SIZE else SMALL_BATCH_SIZE
        batches = np.resize(rows, (-(-len(rows) // batch_size), batch_size, *rows.shape[1:]))
        with use_kernel_settings():
            results = [np.asarray(compiled(batch, np.asarray(centre))) for batch in batches]
        return np.concatenate(results)[: len(rows)]

    return map_rows
