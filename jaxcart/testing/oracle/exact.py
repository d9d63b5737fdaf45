"""The built-in criteria in exact arithmetic.

The *cost* of a set of rows is its total weight times its impurity. Targets `y` and `weights` are
sequences of integers or fractions. Logarithms are the only inexact values, and have 150 digits.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Context
from fractions import Fraction
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.floats import TOLERANCE

Exact = int | Fraction
CostFunction = Callable[[Sequence[Exact], Sequence[Exact]], Fraction]

LOG_FRACTION_BITS = 512  # logarithms are fixed-point numbers with this many fractional bits
_DECIMAL_CONTEXT = Context(prec=170)


def to_integers(values: NDArray[np.float64]) -> tuple[NDArray[np.object_], Fraction]:
    """Return Python integers and a power of two, `unit`, such that `values == integers * unit`."""
    mantissa, exponent = np.frexp(values)
    significand = np.ldexp(mantissa, 53).astype(np.int64)
    trailing_zeros = np.maximum(np.frexp(significand & -significand)[1] - 1, 0)
    exponent = exponent + trailing_zeros - 53
    min_exponent = int(exponent[significand != 0].min()) if significand.any() else 0
    shifts = np.maximum(exponent - min_exponent, 0).astype(object)
    return (significand >> trailing_zeros).astype(object) << shifts, Fraction(2) ** min_exponent


def to_float(x: Fraction | float) -> float:
    """Return the float nearest to `x`, which is infinite if `x` overflows."""
    try:
        return float(x)
    except OverflowError:
        return math.inf if x > 0 else -math.inf


def compute_midpoint(low: float, high: float) -> float:
    """Return the float `t` nearest to the mean of `low` and `high`, with `low <= t < high`."""
    if math.isinf(low) or math.isinf(high):
        return low
    midpoint = float((Fraction(low) + Fraction(high)) / 2)
    return midpoint if midpoint < high else low


@cache
def _compute_small_log(n: int) -> int:
    """Return ln(`n`) in fixed point, by `decimal`, which is slow. `n` has at most 10 bits."""
    return int(_DECIMAL_CONTEXT.multiply(_DECIMAL_CONTEXT.ln(n), 1 << LOG_FRACTION_BITS))


@lru_cache(2**17)
def _compute_fixed_point_log(x: Exact) -> int:
    """Return ln(`x`) × 2**LOG_FRACTION_BITS.

    With a the 10 leading bits of x, ln(x / a) = 2 atanh((x − a) / (x + a)), whose series converges
    quickly. That is far faster than `decimal`, and the Poisson cost takes a logarithm per row.
    """
    if x.denominator != 1:
        return _compute_fixed_point_log(x.numerator) - _compute_fixed_point_log(x.denominator)
    n = int(x)
    shift = max(n.bit_length() - 10, 0)
    leading = n >> shift << shift
    power = ((n - leading) << LOG_FRACTION_BITS) // (n + leading)
    series, square, exponent = 0, power * power >> LOG_FRACTION_BITS, 1
    while power:
        series += power // exponent
        power, exponent = power * square >> LOG_FRACTION_BITS, exponent + 2
    return _compute_small_log(n >> shift) + shift * _compute_small_log(2) + 2 * series


def compute_log(x: Exact) -> Fraction:
    """Return the natural logarithm of `x`, to 150 digits."""
    return Fraction(_compute_fixed_point_log(x), 1 << LOG_FRACTION_BITS)


def sum_class_weights(y: Sequence[Exact], weights: Sequence[Exact]) -> dict[Exact, Exact]:
    """Return the total of `weights` for each class code that occurs in `y`."""
    totals: dict[Exact, Exact] = {}
    for class_index, weight in zip(y, weights):
        totals[class_index] = totals.get(class_index, 0) + weight
    return totals


def compute_mean(y: Sequence[Exact], weights: Sequence[Exact]) -> Fraction:
    """Return the mean of `y`, weighted by `weights`."""
    return Fraction(sum(target * weight for target, weight in zip(y, weights)), sum(weights))


def compute_median_range(
    y: Sequence[Exact], weights: Sequence[Exact], slack: Fraction
) -> tuple[Exact, Exact]:
    """Return the least and the greatest weighted median of `y`.

    A median is a target with at most (1 + `slack`) / 2 of the `weights` on each side of it.
    """
    pairs, half = sorted(zip(y, weights)), sum(weights) * (1 + slack) / 2

    def find_last_median(ordered_pairs: Iterable[tuple[Exact, Exact]]) -> Exact:
        cumulative_weight: Exact = 0
        for target, weight in ordered_pairs:  # noqa: B007
            cumulative_weight += weight
            if cumulative_weight * half.denominator > half.numerator:
                break
        return target

    return find_last_median(reversed(pairs)), find_last_median(pairs)


def compute_median(y: Sequence[Exact], weights: Sequence[Exact]) -> Fraction:
    """Return the midpoint of the least and the greatest weighted median of `y`."""
    return Fraction(sum(compute_median_range(y, weights, Fraction(TOLERANCE) / 2)), 2)


def compute_gini_cost(y: Sequence[Exact], weights: Sequence[Exact]) -> Fraction:
    """Return the total weight times the Gini impurity of the class codes `y`."""
    total, class_weights = sum(weights), sum_class_weights(y, weights).values()
    return total - Fraction(sum(weight**2 for weight in class_weights), total)


def compute_entropy_cost(y: Sequence[Exact], weights: Sequence[Exact]) -> Fraction:
    """Return the total weight times the entropy, in bits, of the class codes `y`."""
    log_total = _compute_fixed_point_log(sum(weights))
    class_weights = sum_class_weights(y, weights).values()
    nats = sum(weight * (log_total - _compute_fixed_point_log(weight)) for weight in class_weights)
    return Fraction(nats, _compute_fixed_point_log(2))


def compute_squared_error_cost(y: Sequence[Exact], weights: Sequence[Exact]) -> Fraction:
    """Return the weighted sum of the squared deviations of `y` from its mean."""
    sum_of_squares = sum(weight * target * target for target, weight in zip(y, weights))
    return sum_of_squares - sum(weights) * compute_mean(y, weights) ** 2


def compute_absolute_error_cost(y: Sequence[Exact], weights: Sequence[Exact]) -> Fraction:
    """Return the weighted sum of the absolute deviations of `y` from its median."""
    median = compute_median_range(y, weights, Fraction(0))[0]
    deviations = (abs(Fraction(target - median)) for target in y)
    return sum((weight * deviation for deviation, weight in zip(deviations, weights)), Fraction(0))


def compute_poisson_cost(y: Sequence[Exact], weights: Sequence[Exact]) -> Fraction:
    """Return half the weighted Poisson deviance of `y` from its mean."""
    log_mean = _compute_fixed_point_log(compute_mean(y, weights) or 1)
    terms = (
        weight * target * (_compute_fixed_point_log(target) - log_mean)
        for target, weight in zip(y, weights)
        if target
    )
    return Fraction(sum(terms), 1 << LOG_FRACTION_BITS)


COST_FUNCTIONS: dict[str, CostFunction] = {
    "gini": compute_gini_cost,
    "entropy": compute_entropy_cost,
    "squared_error": compute_squared_error_cost,
    "absolute_error": compute_absolute_error_cost,
    "poisson": compute_poisson_cost,
}
# Multiplying the targets by c multiplies the cost by c**degree.
COST_DEGREES: dict[CostFunction, int] = {
    compute_gini_cost: 0,
    compute_entropy_cost: 0,
    compute_squared_error_cost: 2,
    compute_absolute_error_cost: 1,
    compute_poisson_cost: 1,
}
