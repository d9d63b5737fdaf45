"""The rules that every splitter applies in a node: feature sampling, limits, and ties.

The *gain* of a split is the amount by which it lowers the node's cost, which is weight × impurity.
The best split has the highest gain among those that the limits allow.

**Ties.** A split ties with the best one if its gain is lower by at most `NodeSearch.tie_margin`.
Among tied splits, the order of preference is:

1. the feature with the lowest `NodeSearch.get_tie_priority`, and then the one sampled first;
2. the lowest threshold;
3. sending missing values right.

**Feature sampling.** With `max_features`, a node takes features from a random permutation, and
*draw* i is element i of that permutation. The candidates are the first `max_features` draws. If
they are all constant in the node, the first later draw that varies is the only candidate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.criteria.evaluator import NodeView, SplitCandidate
from jaxcart.kernels.primitives import random
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.splitters.interface import SearchConfig
from jaxcart.kernels.state import CategoryTable, FeatureBlock, FrontierNode, GrowthState
from jaxcart.runtime.capacities import MAX_FEATURES
from jaxcart.runtime.floats import TOLERANCE

MAX_RANDOM_THRESHOLD = 2.0**1022  # in magnitude, so that the width of a range cannot overflow


@dataclass(frozen=True)
class NodeSearch[Tables]:
    """One frontier node and one feature block. Array arguments and results are scalars."""

    config: SearchConfig
    state: GrowthState  # with the limits of this node's tree only
    features: FeatureBlock[Tables]
    segment: Segment  # the node's rows
    frontier_node: FrontierNode

    @classmethod
    def create(
        cls,
        config: SearchConfig,
        state: GrowthState,
        features: FeatureBlock[Tables],
        segment: Segment,
    ) -> Self:
        """Return the search of `features` in `segment`, one of `state.frontier_segments`."""
        frontier_node = read_element(state.frontier, segment.index)
        limits = state.limits.select_tree_entries(state.limits, frontier_node.offset)
        return cls(config, state._replace(limits=limits), features, segment, frontier_node)

    def replace_segment(self, segment: Segment) -> Self:
        """Return a copy that uses `segment`, such as the one that `Segment.run_if` provides."""
        return replace(self, segment=segment)

    @property
    def node_view(self) -> NodeView:
        """The node in the form that the `SplitEvaluator` takes."""
        state = self.state
        return NodeView(self.segment, state.rows, state.work, self.frontier_node.summary)

    def get_origin(self, row: Array) -> Array:
        """Return the index in `X` of `row`, which is an index in `state.rows`."""
        return read_element(self.state.rows.origin, row)

    def is_categorical(self, feature: Array) -> Array:
        """Return whether `feature` is categorical."""
        if self.features.categorical is None:
            return jnp.bool_(False)
        return read_element(self.features.categorical, feature) != 0

    def is_cancelled(self, iteration: Array) -> Array:
        """Return whether the user has interrupted the fit.

        `iteration` must vary in the caller's loop, or the compiler moves the read out of it.
        """
        flags = self.features.cancellation_flags
        if flags is None:
            return jnp.bool_(False)
        return read_element(flags, self.segment.index + iteration) != 0

    def create_category_entry(self, row: Array, goes_left: Array) -> CategoryTable:
        """Return the entry that records on which side this node's split puts `row`'s category."""
        return CategoryTable(self.frontier_node.node, self.get_origin(row), goes_left)

    # Feature sampling

    @property
    def n_candidate_features(self) -> Array:
        """The number of valid indices for `get_candidate_feature`."""
        if self.config.samples_features:
            return self.state.limits.max_features
        return self.features.n_features

    def sample_feature(self, draw: Array) -> tuple[Array, Array]:
        """Return the feature of the node's `draw`, and whether this block has that feature."""
        feature = random.sample_feature(
            self.frontier_node.seed,
            draw,
            self.state.limits.n_features,
            self.config.n_sampling_steps,
        )
        local_index = feature - self.features.first_feature
        return feature, (local_index >= 0) & (local_index < self.features.n_features)

    def find_first_varying_draw(self, is_varying: Callable[[Array], Array]) -> Array:
        """Return the first draw whose feature is in this block and satisfies `is_varying`.

        Returns n_features if there is none. `is_varying` may be given another block's feature.
        """

        def try_next_draw(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            draw = carry[0] + 1
            feature, is_in_block = self.sample_feature(draw)
            is_usable = is_in_block & is_varying(feature)
            return draw, (draw < self.state.limits.n_features) & ~is_usable

        initial = jnp.int64(-1), jnp.bool_(True)
        return lax.while_loop(lambda carry: carry[1], try_next_draw, initial)[0]

    def get_candidate_feature(self, first_draw: Array | None, index: Array) -> tuple[Array, Array]:
        """Return the feature of candidate `index`, and whether this block has to search it.

        `first_draw` comes from `find_first_varying_draw`, or is None without feature sampling.
        Candidate 0 is that draw, which is searched even if it is past `max_features`.
        """
        if first_draw is None:
            return self.features.first_feature + index, jnp.bool_(True)
        limits, draw = self.state.limits, first_draw + index
        feature, is_in_block = self.sample_feature(draw)
        n_allowed_draws = jnp.where(index == 0, limits.n_features, limits.max_features)
        return feature, is_in_block & (draw < n_allowed_draws)

    # Random splits

    def sample_threshold(self, feature: Array, low: Array, high: Array) -> Array:
        """Return this node's random threshold of `feature`, uniform in `[low, high)`."""
        low, high = (
            jnp.clip(end, -MAX_RANDOM_THRESHOLD, MAX_RANDOM_THRESHOLD) for end in (low, high)
        )
        seed = self.frontier_node.seed
        return low + random.sample_uniform(seed, random.THRESHOLD_STREAM, feature) * (high - low)

    def sample_missing_side(self, feature: Array) -> Array:
        """Return 1 if this node's random split of `feature` sends missing values left, else 0."""
        return random.sample_integer(
            2, self.frontier_node.seed, random.MISSING_SIDE_STREAM, feature
        )

    # Ties

    @property
    def tie_margin(self) -> Array:
        """The largest difference between two gains that counts as a tie."""
        return TOLERANCE * self.frontier_node.cost

    def get_tie_priority(self, feature: Array) -> Array:
        """Return the priority of `feature`, in [0, MAX_FEATURES). The lowest wins a tie."""
        seed = self.frontier_node.seed
        shuffled = random.sample_integer(MAX_FEATURES, seed, random.TIE_ORDER_STREAM, feature)
        return jnp.where(self.state.limits.shuffle_ties, shuffled, feature)

    # Limits

    @property
    def has_split_limits(self) -> Array:
        """Whether a limit on the children may forbid some splits."""
        limits = self.state.limits
        has_leaf_limit = (limits.min_samples_leaf > 1) | (limits.min_weight_fraction_leaf > 0)
        return has_leaf_limit | self.config.has_value_bounds

    @property
    def min_left_size(self) -> Array:
        """The smallest row count of the left child that `min_samples_leaf` allows."""
        return self.state.limits.min_samples_leaf

    @property
    def max_left_size(self) -> Array:
        """The largest row count of the left child that `min_samples_leaf` allows."""
        return self.segment.size - self.state.limits.min_samples_leaf

    def is_left_size_allowed(self, n_left: Array) -> Array:
        """Return whether a split with `n_left` rows on the left satisfies `min_samples_leaf`."""
        return (n_left >= self.min_left_size) & (n_left <= self.max_left_size)

    def get_allowed_gain(self, candidate: SplitCandidate, feature: Array) -> Array:
        """Return the gain of `candidate`, a split on `feature`, or -inf if a limit forbids it.

        This checks `min_weight_fraction_leaf` and the monotonic constraints, but not row counts.
        It also applies any L2 penalty, which never raises a gain.
        """
        conditions = []
        # Without weights, the host has converted the weight limit to `min_samples_leaf`.
        if self.state.rows.weight is not None:
            min_fraction = self.state.limits.min_weight_fraction_leaf
            min_weight = min_fraction * (1 - TOLERANCE) / self.frontier_node.weight_fraction
            conditions += [weight >= min_weight for weight in candidate.weights]
        if self.features.monotonic is not None:
            (left, right), error = candidate.get_values(), self.frontier_node.value_error
            if self.state.nodes.bounds is not None:
                lower, upper = read_element(self.state.nodes.bounds, self.frontier_node.node)
                conditions += [
                    (lower - error <= value) & (value <= upper + error) for value in (left, right)
                ]
            constraint = read_element(self.features.monotonic, feature)
            conditions.append((left - right) * constraint <= error)
        gain = candidate.gain
        if (l2_fraction := self.state.limits.l2_fraction) is not None:
            penalty = l2_fraction / self.frontier_node.weight_fraction
            gain -= _compute_shrinkage_cost(candidate, penalty)
            conditions.append(gain >= -self.tie_margin)
            gain = lax.max(gain, 0.0)
        for condition in conditions:
            gain = jnp.where(condition, gain, -np.inf)
        return gain

    def compute_impurity_decrease(self, gain: Array, min_decrease: Array) -> tuple[Array, Array]:
        """Return the impurity decrease of a split with `gain`, and whether it is large enough.

        The decrease is relative to the tree's total weight, and is 0 if `gain` ties with 0.
        It is large enough if it reaches `min_decrease`, the limit of this node's tree.
        """
        margin, fraction = self.tie_margin, self.frontier_node.weight_fraction
        decrease = jnp.where(gain > margin, gain, 0.0) * fraction
        return decrease, (gain + margin) * fraction >= min_decrease


def _compute_shrinkage_cost(candidate: SplitCandidate, penalty: Array) -> Array:
    """Return how much less the squared-error split `candidate` gains under an L2 `penalty`.

    A leaf of weight w and mean m gains (w m)² / (w + `penalty`) in place of w m². By the
    Cauchy-Schwarz inequality, the two children together lose at least as much as their parent.
    """

    def compute_leaf_cost(weight: Array, mean: Array) -> Array:
        return mean * mean * (weight / (1 + weight / penalty))

    (left_weight, right_weight), (left, right) = candidate.weights, candidate.get_values()
    weight = left_weight + right_weight
    mean = (left_weight * left + right_weight * right) / weight
    children_cost = compute_leaf_cost(left_weight, left) + compute_leaf_cost(right_weight, right)
    return lax.max(children_cost - compute_leaf_cost(weight, mean), 0.0)


def update_if[T](
    segment: Segment, condition: Array, update: Callable[[Segment, T], T], buffers: T
) -> T:
    """Return `update(segment, buffers)` if `condition` holds, and otherwise `buffers`."""

    def run_update(segment: Segment, buffers: T) -> tuple[T, tuple[()]]:
        return update(segment, buffers), ()

    return segment.run_if(condition, run_update, buffers, ())[0]
