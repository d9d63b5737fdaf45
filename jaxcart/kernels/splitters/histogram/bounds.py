"""Upper bounds on the gain of the splits that lie within a bin.

A histogram gives the exact gain at every boundary between two bins. A split within a multi-valued
bin sends an unknown part of that bin's rows left, but the bin's totals limit how much it can gain.
If that limit is below the best gain found so far, the bin's rows need not be sorted. Every bound
has a margin for its own rounding, and a bound of NaN excludes nothing.

**Squared error and Gini impurity.** Both are sums of squared deviations from the node's mean: Gini
impurity is the squared error of one-hot class vectors. Let the node have weight W. If the left
child has weight u, and its weighted deviations add up to E, then

    gain = |E|² W / (u (W − u)).

As the threshold moves through a bin, the point (u, E) follows an unknown path between its two known
values at the bin's boundaries. Let the bin have weight m, and let q be the weighted sum of its
rows' squared deviations. By the Cauchy-Schwarz inequality, E stays within √(m q) / 2 of the
straight line between those two values. The gain is convex in (u, E), so its maximum over that band
is at a corner:

    √gain ≤ max over the two boundaries of [ √(boundary gain) + √(m q W / (4 u (W − u))) ].

The *spread* of a bin is m q W / 4.

**Entropy.** The gain is convex in the left child's weights by class. From the bin's left boundary
to a split within it, the gain therefore rises by at most the gradient at that split times the
weights that moved. The gradient for a class is log₂(its fraction on the left / its fraction on the
right), and the statistics at the two boundaries limit that ratio.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.criteria import SplitEvaluator
from jaxcart.kernels.criteria.additive import AdditiveEvaluator
from jaxcart.kernels.criteria.class_counts import ClassCountEvaluator
from jaxcart.kernels.criteria.criterion import Side
from jaxcart.kernels.criteria.gini_entropy import Entropy
from jaxcart.kernels.criteria.squared_error import SQUARED_ERROR
from jaxcart.kernels.primitives.fixed_point import Limbs, decode_limbs, round_small_to_int64
from jaxcart.kernels.primitives.pytrees import tree_subtract
from jaxcart.kernels.primitives.sort_keys import ROW_BITS
from jaxcart.kernels.splitters.histogram.node import BinnedNode, BinStatistics, get_row_count
from jaxcart.runtime.floats import TOLERANCE

# The unit of a regressor's summed squares, as a fraction of the reference node's cost. In this
# unit, the sum over any rows fits in the bits above the row count.
SQUARE_UNIT = 2.0**-30
MIN_COST = 2.0**-700  # in a node of lower cost a gain may have underflowed, so bounds are NaN
SAFETY_FACTOR = 1 + 2.0**-20  # far more than the rounding error of a bound's few operations


def has_gain_bound(evaluator: SplitEvaluator) -> bool:
    """Return whether there is a bound for `evaluator`, which `HistogramSplitter` requires.

    Weights that need at most two limbs are resolved so finely that their rounding cannot inflate
    the sums of squares.
    """
    is_squared_error = (
        isinstance(evaluator, AdditiveEvaluator) and evaluator.criterion is SQUARED_ERROR
    )
    is_supported = is_squared_error or isinstance(evaluator, ClassCountEvaluator)
    return is_supported and evaluator.n_outputs == 1 and evaluator.n_limbs <= 2


def compute_row_statistics(node: BinnedNode, row: Array) -> BinStatistics:
    """Return what `row` adds to its bin in each histogram of `node`.

    For a regressor, the bits above the row count hold the row's weighted squared distance from the
    node's centre, which is its mean rounded to a float. No float is closer to the mean, so these
    squares add up to at most twice the cost. Each is rounded up by two units, which covers the
    rounding in the bounds. With at most `MAX_ROWS` rows, the total is under 2**32 units.
    """
    terms, evaluator = node.compute_row_terms(row), node.search.config.evaluator
    if not isinstance(evaluator, AdditiveEvaluator):
        return terms
    assert node.reference_cost is not None
    square = evaluator.compute_squared_deviation(node.search.node_view, row)
    n_units = round_small_to_int64(square * (_invert_cost(node.reference_cost) / SQUARE_UNIT)) + 2
    return *terms[:-1], (n_units << ROW_BITS) + 1


@dataclass(frozen=True)
class GainBound(ABC):
    """A bound on the gains within the bins of one node.

    A bin is given by `before` and `after`, the statistics of the left child at its two boundaries.
    `is_within_headroom` is a fast test that excludes most bins, and `compute_max_gain` is a tighter
    but slower bound for the remaining ones.
    """

    node: BinnedNode
    total: BinStatistics  # of all the node's rows

    @abstractmethod
    def compute_headroom(self, boundary_gain: Array, min_gain: Array) -> Array:
        """Return how far a gain must rise from `boundary_gain` to reach `min_gain`.

        `boundary_gain` is at least the gain at every bin boundary of a feature. The result is in
        the unit that `is_within_headroom` takes.
        """

    @abstractmethod
    def is_within_headroom(
        self, headroom: Array, before: BinStatistics, after: BinStatistics
    ) -> Array:
        """Return True only if no split within the bin can rise by `headroom`."""

    @abstractmethod
    def compute_max_gain(self, before: BinStatistics, after: BinStatistics) -> Array:
        """Return an upper bound on the gain of every split within the bin."""


@dataclass(frozen=True)
class SumOfSquaresBound(GainBound):
    """The bound for squared error and Gini impurity.

    Internally, gains and squares are fractions of the node's cost.
    """

    inverse_cost: Array

    @abstractmethod
    def _sum_squares(self, statistics: BinStatistics) -> Array:
        """Return the weighted squared deviations from the node's mean, summed over `statistics`."""

    def compute_headroom(self, boundary_gain: Array, min_gain: Array) -> Array:
        target = jnp.sqrt((min_gain * self.inverse_cost - TOLERANCE) / SAFETY_FACTOR)
        difference = target - self._compute_root(boundary_gain)
        return jnp.where(difference > 0, difference * difference, 0.0)

    def is_within_headroom(
        self, headroom: Array, before: BinStatistics, after: BinStatistics
    ) -> Array:
        """Test the bound at both corners, in a form that needs no square root or division."""
        spread = self._compute_spread(tree_subtract(after, before))
        product_before, product_after = (
            left * right
            for left, right in (self.node.compute_candidate(end).weights for end in (before, after))
        )
        return (spread < headroom * product_before) & (spread < headroom * product_after)

    def compute_max_gain(self, before: BinStatistics, after: BinStatistics) -> Array:
        first, last = self.node.compute_candidate(before), self.node.compute_candidate(after)
        spread, node_weight = self._compute_spread(tree_subtract(after, before)), sum(first.weights)

        def compute_corner_bound(gain: Array, left_weight: Array, right_weight: Array) -> Array:
            root = self._compute_root(gain) + jnp.sqrt(spread / (left_weight * right_weight))
            return jnp.where(left_weight * right_weight > 0, root * root, np.inf)

        band_bound = jnp.maximum(
            *(compute_corner_bound(boundary.gain, *boundary.weights) for boundary in (first, last))
        )
        # That bound is infinite in a feature's first and last bin. But |E|² is also at most the
        # weight of either child times its sum of squares.
        left_bound = self._sum_squares(after) * node_weight / last.weights[1]
        right_squares = self._sum_squares(tree_subtract(self.total, before))
        right_bound = right_squares * node_weight / first.weights[0]
        bound = jnp.minimum(band_bound, jnp.minimum(left_bound, right_bound))
        return (bound * SAFETY_FACTOR + TOLERANCE) / self.inverse_cost

    def _compute_root(self, gain: Array) -> Array:
        """Return an upper bound on the square root of `gain`, as a fraction of the cost."""
        return jnp.sqrt(jnp.abs(gain) * self.inverse_cost + TOLERANCE)

    def _compute_spread(self, bin_statistics: BinStatistics) -> Array:
        """Return m q W / 4 for the bin with `bin_statistics`."""
        bin_weight, other_weight = self.node.compute_candidate(bin_statistics).weights
        return bin_weight * self._sum_squares(bin_statistics) * (bin_weight + other_weight) / 4


@dataclass(frozen=True)
class SquaredErrorBound(SumOfSquaresBound):
    """Takes the squares from the statistics, where they are measured from the node's centre c.

    With d = mean − c:  Σ w (y − mean)² = Σ w (y − c)² − 2 d Σ w (y − c) + d² Σ w.
    """

    square_factor: Array
    deviation_factor: Array
    weight_factor: Array

    @classmethod
    def create(cls, node: BinnedNode, total: BinStatistics) -> "SquaredErrorBound":
        """Return the bound for `node`, whose rows add up to `total`."""
        assert node.reference_cost is not None
        inverse_cost = _invert_cost(node.search.frontier_node.cost)
        sums = _decode_regression_sums(node, total)
        shift = sums.deviation / sums.weight
        return cls(
            node,
            total,
            inverse_cost,
            square_factor=SQUARE_UNIT * node.reference_cost * inverse_cost,
            deviation_factor=-2 * shift * inverse_cost,
            weight_factor=shift**2 * inverse_cost,
        )

    def _sum_squares(self, statistics: BinStatistics) -> Array:
        sums = _decode_regression_sums(self.node, statistics)
        squares = (statistics[-1] >> ROW_BITS).astype(float) * self.square_factor
        return squares + sums.deviation * self.deviation_factor + sums.weight * self.weight_factor


@dataclass(frozen=True)
class GiniBound(SumOfSquaresBound):
    """Bounds the squares from the weights by class.

    A row whose class has the fraction p deviates by 1 − p in that class, and by as much in all the
    others together. Its squared deviation is therefore at most 2 (1 − p)².
    """

    class_factors: Array  # shape (n_classes,): the squares per fixed-point unit of weight

    @classmethod
    def create(cls, node: BinnedNode, total: BinStatistics) -> "GiniBound":
        """Return the bound for `node`, whose rows add up to `total`."""
        inverse_cost = _invert_cost(node.search.frontier_node.cost)
        limbs = _get_class_weights(node, total)
        n_units = decode_limbs(tuple(limb.sum() for limb in limbs))
        other_fractions = decode_limbs(tuple(limb.sum() - limb for limb in limbs)) / n_units
        unit = node.compute_candidate(total).weights[0] / n_units
        return cls(node, total, inverse_cost, 2 * other_fractions**2 * unit * inverse_cost)

    def _sum_squares(self, statistics: BinStatistics) -> Array:
        return (decode_limbs(_get_class_weights(self.node, statistics)) * self.class_factors).sum()


@dataclass(frozen=True)
class EntropyBound(GainBound):
    """The bound for entropy."""

    def compute_headroom(self, boundary_gain: Array, min_gain: Array) -> Array:
        return min_gain - boundary_gain - self.node.search.tie_margin

    def is_within_headroom(
        self, headroom: Array, before: BinStatistics, after: BinStatistics
    ) -> Array:
        return self._compute_max_rise(before, after) < headroom

    def compute_max_gain(self, before: BinStatistics, after: BinStatistics) -> Array:
        margin = self.node.search.tie_margin
        boundary_gain = self.node.compute_candidate(before).gain
        return boundary_gain + self._compute_max_rise(before, after) + margin

    def _compute_max_rise(self, before: BinStatistics, after: BinStatistics) -> Array:
        """Return how much a split within the bin can gain over the bin's left boundary."""
        bin_statistics = tree_subtract(after, before)
        in_bin, max_left, min_right = (
            decode_limbs(_get_class_weights(self.node, statistics))
            for statistics in (bin_statistics, after, tree_subtract(self.total, after))
        )
        min_left_weight, max_right_weight = self.node.compute_candidate(before).weights
        max_ratio = max_left * max_right_weight / (min_right * min_left_weight)
        max_log_ratio = jnp.maximum(max_ratio * SAFETY_FACTOR - 1, 0.0)  # ln r ≤ r − 1
        mean_rise = jnp.where(in_bin > 0, in_bin * max_log_ratio, 0.0).sum() / in_bin.sum()
        bin_weight = self.node.compute_candidate(bin_statistics).weights[0]
        return mean_rise * bin_weight * (SAFETY_FACTOR / np.log(2))


def create_gain_bound(node: BinnedNode, total: BinStatistics) -> GainBound:
    """Return the bound for the criterion of `node`, whose rows add up to `total`."""
    evaluator = node.search.config.evaluator
    if not isinstance(evaluator, ClassCountEvaluator):
        return SquaredErrorBound.create(node, total)
    if isinstance(evaluator.impurity, Entropy):
        return EntropyBound(node, total)
    return GiniBound.create(node, total)


def _invert_cost(cost: Array) -> Array:
    """Return 1 / `cost`, or NaN if `cost` is too small for a bound to be reliable."""
    return jnp.where(cost > MIN_COST, 1 / cost, np.nan)


def _get_class_weights(node: BinnedNode, statistics: BinStatistics) -> Limbs:
    """Return a classifier's fixed-point weights in `statistics`, with shape (n_classes,)."""
    return tuple(jax.tree.leaves(node.to_sums(statistics)))


def _decode_regression_sums(node: BinnedNode, statistics: BinStatistics) -> Side:
    """Return a regressor's weight and summed deviation in `statistics`, as floats."""
    evaluator = node.search.config.evaluator
    assert isinstance(evaluator, AdditiveEvaluator)
    sums, n_rows = node.to_sums(statistics), get_row_count(statistics)
    return evaluator.decode_sides(node.search.node_view, sums, n_rows)[0]
