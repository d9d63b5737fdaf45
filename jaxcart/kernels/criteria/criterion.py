"""`Criterion`, the public base of squared error, Poisson deviance and custom criteria."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array


class Side(NamedTuple):
    """The sums over the rows on one side of a split, for one output."""

    weight: Array  # the total weight
    deviation: Array  # the weighted sum of `y - centre`
    sums: Sequence[Array]  # the weighted sum of each of the first `n_searched` statistics


@dataclass(frozen=True)
class Criterion:
    """An impurity that is a function of additive statistics. Leaves predict their weighted mean.

    Both functions are written with ``jax.numpy``, for one output. ``centre`` is the mean of ``y``
    in the node being split: subtract it where that avoids cancellation. Each fit reads the current
    values of the functions' closures and globals.

    Parameters
    ----------
    statistics : callable (y, centre)
        Returns a tuple of arrays for one row. ``y`` is a scalar in a regressor and a one-hot vector
        in a classifier.
    impurity : callable (averages, centre)
        Returns a node's impurity, at least 0, from the weighted averages of the statistics.

    Examples
    --------
    >>> from jaxcart import Criterion, DecisionTreeRegressor
    >>> variance = Criterion(
    ...     statistics=lambda y, centre: (y - centre, (y - centre) ** 2),
    ...     impurity=lambda averages, centre: averages[1] - averages[0] ** 2,
    ... )
    >>> model = DecisionTreeRegressor(criterion=variance).fit([[0], [1]], [2, 6])
    >>> model.tree_.impurity.round(9)
    array([4., 0., 0.])
    """

    statistics: Callable[[Array, Array], Sequence[Array]]
    impurity: Callable[[Sequence[Array], Array], Array]

    # Properties that a subclass may declare, to make the search cheaper.
    n_searched: ClassVar[int | None] = None  # `gain` reads this many leading statistics; None: all
    degree: ClassVar[int | None] = None  # the impurity scales as `y ** degree`
    orderable: ClassVar[bool] = False  # sorting categories by mean target exposes the best subset
    needs_positive_sides: ClassVar[bool] = False  # `gain` forbids a side whose targets are all 0
    convex: ClassVar[bool] = False  # each statistic's magnitude peaks at the minimum or maximum `y`

    def gain(self, left: Side, right: Side, centre: Array) -> Array:
        """Return how much a split reduces weight × impurity. A subclass may use a closed form.

        Parameters
        ----------
        left, right : Side
            The sums on either side of the split.
        centre : array
            The mean of ``y`` in the node.
        """

        def compute_cost(weight: Array, sums: Sequence[Array]) -> Array:
            return weight * self.impurity(tuple(total / weight for total in sums), centre)

        node_weight = left.weight + right.weight
        node_cost = compute_cost(node_weight, [a + b for a, b in zip(left.sums, right.sums)])
        return (
            node_cost
            - compute_cost(left.weight, left.sums)
            - compute_cost(right.weight, right.sums)
        )


def compute_statistics(criterion: Criterion, y: Array, centre: Array) -> tuple[Array, ...]:
    """Return `criterion.statistics(y, centre)` as floats. Raise `TypeError` unless a sequence."""
    statistics = criterion.statistics(y, centre)
    if not isinstance(statistics, tuple | list):
        actual = "an array" if isinstance(statistics, Array) else type(statistics).__name__
        raise TypeError(
            f"criterion.statistics must return a tuple of arrays, even of one; got {actual}."
        )
    return tuple(jnp.asarray(statistic, float) for statistic in statistics)


def compute_impurity(criterion: Criterion, averages: Sequence[Array], centre: Array) -> Array:
    """Return `criterion.impurity(averages, centre)` as a float. Raise `TypeError` unless scalar."""
    impurity = criterion.impurity(averages, centre)
    if shape := jnp.shape(impurity):
        raise TypeError(f"criterion.impurity must return one number; got shape {shape}.")
    return jnp.asarray(impurity, float)
