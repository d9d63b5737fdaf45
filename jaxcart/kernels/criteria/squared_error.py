"""The squared error criterion: the weighted variance of the targets."""

from collections.abc import Sequence

from jax import Array

from jaxcart.kernels.criteria.criterion import Criterion, Side


def _compute_statistics(y: Array, centre: Array) -> tuple[Array, Array]:
    """Return the deviation of `y` from `centre`, and its square."""
    return y - centre, (y - centre) ** 2


def _compute_variance(averages: Sequence[Array], centre: Array) -> Array:
    """Return the variance, from the `averages` of the deviation and of its square."""
    mean_deviation, mean_square = averages
    return mean_square - mean_deviation**2


class _SquaredErrorCriterion(Criterion):
    """The squared error criterion, whose gain needs only each side's weight and deviation."""

    n_searched = 0
    degree = 2
    orderable = convex = True

    def gain(self, left: Side, right: Side, centre: Array) -> Array:
        """Return w_left·w_right / w × (mean_left − mean_right)², for sides `left` and `right`.

        This form takes one division, and has no difference of squares that could cancel.
        """
        contrast = left.deviation * right.weight - right.deviation * left.weight
        return contrast * (contrast / (left.weight * right.weight * (left.weight + right.weight)))


SQUARED_ERROR = _SquaredErrorCriterion(_compute_statistics, _compute_variance)
