"""An upper bound on each split candidate's gain: its value in floats, plus a bound on the error.

Targets are measured from the node's exact mean or median, so no term of a gain is larger than the
node's cost. Sums are compensated, and each side is summed separately. The error is then a small
multiple of the unit roundoff times the cost, whatever the row count or the targets' offset.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxcart.testing.audit_case import Floats, Mask
from jaxcart.testing.oracle import exact
from jaxcart.testing.oracle.candidates import CandidateSet
from jaxcart.testing.oracle.nodes import ExactNode

# Relative to the node's cost: 1,024 unit roundoffs. The worst case is a deviance, whose slope near
# a mean of zero multiplies the few roundoffs of a sum by up to 37.
MAX_ROUNDING_ERROR = 2.0**-43
# Relative to the largest weight. Below it, products underflow and floats give no valid bound.
MIN_RELATIVE_WEIGHT = 2.0**-600
# Below this argument the closed form of the deviance loses over 5 bits; 13 series terms lose none.
MAX_SERIES_ARGUMENT = 2.0**-4


class CentredTargets(NamedTuple):
    """One output's targets, or one class's indicator, as `unit × (centre + deviation)`."""

    unit: float
    centre: float
    deviation: Floats  # (row,)


def centre_targets(node: ExactNode, output: int) -> Iterator[CentredTargets]:
    """Yield the centred indicator of each class in `node`, in ascending order, or its targets."""
    case, (low, high) = node.dataset.case, node.target_ranges[output]
    y = case.y[node.rows, output]
    unit = 1.0 if case.n_classes else math.ldexp(0.5, math.frexp(max(-low, high))[1])
    for class_index, value in sorted(node.values[output].items()):
        exact_centre = value / Fraction(unit)
        centre = float(exact_centre)
        scaled = y == class_index if case.n_classes else y / unit
        yield CentredTargets(unit, centre, scaled - centre - float(exact_centre - Fraction(centre)))


class GainUpperBounds:
    """The computation of upper bounds on the gains of `candidates` in the impure `node`."""

    def __init__(self, node: ExactNode, candidates: CandidateSet) -> None:
        self.node, self.candidates, self.dataset = node, candidates, node.dataset
        weight = self.dataset.case.weight[node.rows]
        is_uniform = np.ptp(weight) == 0
        # Dividing by this unit is exact: it gives 1 everywhere, or the unit is a power of two.
        self.weight_unit = weight.max() if is_uniform else 2.0 ** (math.frexp(weight.max())[1] - 1)
        self.weights = weight / self.weight_unit  # (row,)
        self.side_counts = candidates.count_rows()  # (side, candidate)
        self.side_weights = (
            self.side_counts.astype(float) if is_uniform else candidates.sum_sides(self.weights)
        )
        # For absolute error: bounds on each side's median, relative to the node's.
        self._median_range: tuple[Floats, Floats] | None = None

    @np.errstate(all="ignore")
    def compute_bounds(self) -> Floats:
        """Return each candidate's bound, in multiples of the node's margin.

        A bound is -inf if the candidate certainly violates a limit, and inf if floats give none.
        """
        node, dataset = self.node, self.dataset
        bounds = np.zeros(len(self.candidates.feature))
        has_float_formula = dataset.custom_criteria or dataset.cost_function in exact.COST_DEGREES
        if self.weights.min() < MIN_RELATIVE_WEIGHT or not has_float_formula:
            return bounds + np.inf
        for output, (low, high) in enumerate(node.target_ranges):
            if low < high or dataset.custom_criteria:
                gains, unit = self._compute_gains(output)
                scale = unit * Fraction(self.weight_unit) / node.margin / len(node.target_ranges)
                bounds += gains * exact.to_float(scale)
        bounds += MAX_ROUNDING_ERROR * exact.to_float(abs(node.cost) / node.margin)
        bounds[np.isnan(bounds)] = np.inf
        return np.where(self._find_possibly_allowed(), bounds, -np.inf)

    def _compute_gains(self, output: int) -> tuple[Floats, Fraction]:
        """Return each candidate's gain in `output`, and the unit that the targets give it."""
        cost_function, side_weights = self.dataset.cost_function, self.side_weights
        if cost_function is None:
            return self._compute_custom_gains(output), Fraction(1)
        gains = np.zeros(side_weights.shape)
        for targets in centre_targets(self.node, output):
            if cost_function is exact.compute_absolute_error_cost:
                gains += self._compute_median_gains(targets.deviation)
                continue
            # A side gains its weight times the divergence of its mean from the node's.
            shift = self.candidates.sum_sides(self.weights * targets.deviation) / side_weights
            if cost_function in (exact.compute_squared_error_cost, exact.compute_gini_cost):
                gains += side_weights * shift * shift
                if self.dataset.l2_penalty:
                    gains[0] -= self._bound_shrinkage_costs(targets.centre, shift)
            else:
                gains += side_weights * targets.centre * _compute_deviance(shift / targets.centre)
        divisor = math.log(2) if cost_function is exact.compute_entropy_cost else 1
        unit = Fraction(targets.unit) ** exact.COST_DEGREES[cost_function]
        return (gains[0] + gains[1]) / divisor, unit

    def _bound_shrinkage_costs(self, centre: float, shift: Floats) -> Floats:
        """Return a lower bound on what the L2 penalty takes from each candidate's gain.

        The node's mean is `centre`, and the (side, candidate) means are `centre + shift`.
        """
        penalty = exact.to_float(self.dataset.l2_penalty / Fraction(self.weight_unit))
        weights = np.vstack([self.side_weights, self.side_weights.sum(axis=0)])
        means = centre + np.vstack([shift, np.zeros(shift.shape[1])])
        factors = weights / (1 + weights / penalty)
        left, right, parent = means**2 * factors
        magnitudes = ((abs(means) + abs(centre)) ** 2 * factors).sum(axis=0)
        return left + right - parent - MAX_ROUNDING_ERROR * magnitudes

    def _compute_median_gains(self, deviation: Floats) -> Floats:
        """Bound the absolute error that each side saves by using its own median.

        `deviation` is each row's target minus the node's median. Returns (side, candidate).
        """
        candidates, weights, side_weights = self.candidates, self.weights, self.side_weights
        distinct, rank = np.unique(deviation, return_inverse=True)
        terms, total_weight = np.array([weights, weights * deviation]), weights.sum()
        has_exact_sums = len(weights) < 2**30 and not np.any(weights * 2**20 % 1)
        # Rounding may move a median to any target within `weight_error` of half the weight.
        weight_error = float(self.dataset.max_slack) * float(total_weight)
        if has_exact_sums and not self.dataset.monotonic_cst:
            weight_error = 0.0
        ranks, (weight_below, sum_below) = candidates.find_quantiles(
            rank, terms, side_weights / 2 - weight_error
        )
        min_median = max_median = distinct.take(ranks, mode="clip")
        if weight_error:
            ranks, _ = candidates.find_quantiles(rank, terms[:1], side_weights / 2 + weight_error)
            max_median = distinct.take(ranks, mode="clip")
        self._median_range = min_median, max_median
        negative_sum = candidates.sum_sides(np.minimum(terms[1], 0))
        gains = 2 * (sum_below - negative_sum) + min_median * (side_weights - 2 * weight_below)
        if not weight_error:
            return gains
        median_error = 4 * weight_error * (max_median - min_median)
        return gains + median_error + MAX_ROUNDING_ERROR * total_weight * np.abs(min_median)

    def _compute_custom_gains(self, output: int) -> Floats:
        """Return each candidate's gain in `output` by a user's criterion."""
        criterion = self.dataset.custom_criteria[output]
        statistics, centre = self.node.custom_statistics[output]
        sums = np.stack([self.candidates.sum_sides(self.weights * s) for s in statistics.T], -1)
        averages = (sums / self.side_weights[..., None]).reshape(-1, sums.shape[-1])
        side_costs = self.side_weights * criterion.compute_impurity(averages, centre).reshape(2, -1)
        node_cost = exact.to_float(self.node.output_costs[output] / Fraction(self.weight_unit))
        return node_cost - side_costs.sum(axis=0)

    def _find_possibly_allowed(self) -> Mask:
        """Return False for the candidates that violate a limit by more than any rounding error.

        The limits are those of `ExactSplit.find_violated_limit`.
        """
        dataset = self.dataset
        is_allowed = self.side_counts.min(axis=0) >= dataset.params.min_samples_leaf
        if dataset.min_leaf_weight:
            min_weight = dataset.min_leaf_weight * (1 - dataset.max_slack)
            min_weight /= Fraction(self.weight_unit)
            is_allowed &= self.side_weights.min(axis=0) >= exact.to_float(min_weight)
        if dataset.cost_function is exact.compute_poisson_cost:
            for y in dataset.case.y[self.node.rows].T:
                is_allowed &= self.candidates.sum_sides(np.sign(y)).all(axis=0)
        if dataset.monotonic_cst:
            is_allowed &= self._find_possibly_monotonic(np.array(dataset.monotonic_cst))
        return is_allowed

    def _find_possibly_monotonic(self, feature_signs: np.ndarray) -> Mask:
        """Return False for the candidates that certainly violate the monotonic `feature_signs`."""
        node, candidates = self.node, self.candidates
        unit, centre, deviation = list(centre_targets(node, 0))[-1]
        mean_shift = candidates.sum_sides(self.weights * deviation) / self.side_weights
        min_shift, max_shift = self._median_range or (mean_shift, mean_shift)
        error = float(self.dataset.max_slack * node.prediction_scale)
        # Bounds on the (side, candidate) predictions.
        lower, upper = (centre + min_shift) * unit - error, (centre + max_shift) * unit + error
        sign, (min_value, max_value) = feature_signs[candidates.feature], map(float, node.bounds)
        is_in_bounds = ((upper >= min_value) & (lower <= max_value)).all(axis=0)
        is_clipped = self.dataset.conventions.clips_values & (sign == 0)
        is_ordered = ((sign <= 0) | (lower[0] <= upper[1])) & ((sign >= 0) | (upper[0] >= lower[1]))
        return (is_in_bounds | is_clipped) & is_ordered


def _compute_deviance(r: Floats) -> Floats:
    """Return (1 + r)·ln(1 + r) − r, without cancellation for small `r`."""
    series = np.zeros_like(r)
    for n in range(14, 1, -1):
        series *= r
        series += (-1) ** n / (n * (n - 1))
    closed_form = np.where(r > -1, (1 + r) * np.log1p(r), 0) - r
    return np.where(np.abs(r) < MAX_SERIES_ARGUMENT, r * r * series, closed_form)
