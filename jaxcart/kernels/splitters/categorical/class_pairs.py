"""A node's weights by category and class, as a sparse matrix, for targets with many classes.

Summing a dense vector of class weights for each row takes time proportional to rows × classes. This
module instead lists the (category, class) pairs that occur, which are at most as many as the rows.

A *group* is the set of the node's rows that have one category. Pair p and group g are stored at the
positions `segment.start + p` and `segment.start + g` of the node's segment.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import GroupedSum, Segment
from jaxcart.kernels.backends.interface import Sums, Write
from jaxcart.kernels.criteria.class_counts import ClassCountEvaluator
from jaxcart.kernels.criteria.evaluator import NodeView, SplitEvaluator
from jaxcart.kernels.primitives.fixed_point import FixedPointScale, Limbs
from jaxcart.kernels.primitives.loops import DISCARD_INDEX, fori_loop, read_element
from jaxcart.kernels.primitives.pytrees import allocate_buffers, tree_subtract, zero_unless
from jaxcart.kernels.splitters.categorical.principal_axis import (
    AXIS_SCALE,
    MIN_DIVISOR,
    N_POWER_ITERATIONS,
    create_initial_axis,
    normalize_axis,
    round_axis,
)
from jaxcart.kernels.splitters.categorical.subsets import MAX_EXHAUSTIVE_CATEGORIES
from jaxcart.kernels.splitters.node_search import update_if

MAX_DENSE_CLASSES = 32  # up to here, adding a vector per row is faster than sorting the rows


class ClassPairBuffers(NamedTuple):
    """The scratch buffers of `ClassPairTable`, each with shape (row capacity,).

    Weights and projections are cumulative within a node: `read_increment` gives one entry's own.
    """

    pairs: tuple[Array, Array, Limbs]  # group, class and weight, sorted by group and then class
    group_weights: Limbs
    group_projections: Array  # fixed-point


def uses_class_pairs(evaluator: SplitEvaluator) -> bool:
    """Return whether `evaluator` has one output with many classes."""
    n_outputs, n_classes = evaluator.value_shape
    is_classifier = isinstance(evaluator, ClassCountEvaluator)
    return is_classifier and n_outputs == 1 and n_classes > MAX_DENSE_CLASSES


def allocate_pair_buffers(evaluator: SplitEvaluator, capacity: int) -> ClassPairBuffers | None:
    """Return buffers for `capacity` rows, or None unless `uses_class_pairs(evaluator)`."""
    if not uses_class_pairs(evaluator):
        return None
    index, weight = jnp.int32(0), (jnp.int64(0),) * evaluator.n_limbs
    element = ClassPairBuffers((index, index, weight), weight, jnp.int64(0))
    return allocate_buffers(capacity, element)


def read_increment[T](cumulative_sums: T, start: Array, position: Array) -> T:
    """Return the term at `position` of `cumulative_sums`, a pytree of sums from `start` on."""
    return tree_subtract(
        read_element(cumulative_sums, position),
        zero_unless(position > start, read_element(cumulative_sums, position - 1)),
    )


class _ClassPair(NamedTuple):
    """The rows of one category that have one class."""

    group: Array
    class_index: Array
    weight: Limbs


class ClassPairTable(NamedTuple):
    """The (category, class) pairs of one node and one feature."""

    evaluator: ClassCountEvaluator
    node: NodeView
    buffers: ClassPairBuffers
    segment: Segment  # the positions of the pairs

    @classmethod
    def create(
        cls,
        evaluator: ClassCountEvaluator,
        node: NodeView,
        buffers: ClassPairBuffers,
        get_row: Callable[[Array], Array],
        get_group_of_row: Callable[[Array], Array],
    ) -> "ClassPairTable":
        """List the pairs of `node` in `buffers`.

        `get_row` maps the node's positions to its rows, sorted by `get_group_of_row` and then
        class.
        """
        segment = node.segment
        class_sum = evaluator.create_grouped_sum(node.rows, node.summary.weight_scale, get_row)

        def get_group(position: Array) -> Array:
            return get_group_of_row(get_row(position))

        def get_class(position: Array) -> Array:
            return class_sum.get_item(position)[0]

        def find_ends(position: Array) -> tuple[Array, Array]:
            """Return whether `position` is the last of its group, and of its pair."""
            is_group_end = get_group(position) != get_group(position + 1)
            is_group_end |= position == segment.stop - 1
            return is_group_end, is_group_end | (get_class(position) != get_class(position + 1))

        def get_term(position: Array) -> tuple[Array, Limbs]:
            return find_ends(position)[1].astype(np.int64), class_sum.get_item(position)[1]

        def write_ends(position: Array, cumulative: tuple[Array, Limbs]) -> list[Write]:
            n_pairs, weight = cumulative
            (is_group_end, is_pair_end), group = find_ends(position), get_group(position)
            pair_index = jnp.where(is_pair_end, segment.start + n_pairs - 1, DISCARD_INDEX)
            return [
                (pair_index, (group, get_class(position), weight)),
                (jnp.where(is_group_end, segment.start + group, DISCARD_INDEX), weight),
            ]

        scan = segment.scan_prefix_sums(
            get_term, write=write_ends, buffers=(buffers.pairs, buffers.group_weights)
        )
        buffers = buffers._replace(pairs=scan.buffers[0], group_weights=scan.buffers[1])
        return cls(evaluator, node, buffers, segment.take_prefix(scan.total[0]))

    def write_cumulative_sums(self, cumulative_sums: Limbs, n_groups: Array) -> Limbs:
        """Return `cumulative_sums` with the dense class weights up to each of `n_groups` groups.

        Each limb has shape (row capacity, n_classes). `n_groups` is at most
        `MAX_EXHAUSTIVE_CATEGORIES`.
        """

        def write_group(group: Array, cumulative_sums: Limbs) -> Limbs:
            def get_weight(position: Array) -> Limbs:
                pair = self._read_pair(position)
                return zero_unless(pair.group <= group, pair.weight)

            def write_sums(segment: Segment, sums: Limbs) -> Limbs:
                index = segment.start + group
                return segment.write_record(sums, index, self._sum_by_class(segment, get_weight))

            return update_if(self.segment, group < n_groups, write_sums, cumulative_sums)

        return fori_loop(0, MAX_EXHAUSTIVE_CATEGORIES, write_group, cumulative_sums)

    def project_on_principal_axis(self) -> tuple[ClassPairBuffers, Callable[[Array], Array]]:
        """Project each group's vector of class fractions on the vectors' principal axis.

        Returns the updated buffers, and a function from a group's position to its projection. This
        is the power iteration of `compute_principal_axis` on the sparse matrix.

        A group's fractions add up to 1, so the node's majority class is left out of every sum and
        derived from the others. The fixed-point scales then resolve the other classes, however
        small their weights are.
        """
        segment, summary = self.segment, self.node.summary
        majority_class = summary.classes.majority_class

        def decode_weight(limbs: Limbs) -> Array:
            return self.evaluator.decode_weight(summary.weight_scale, limbs).astype(float)

        def get_group(position: Array) -> Array:
            return self._read_pair(position).group

        def get_class(position: Array) -> Array:
            return self._read_pair(position).class_index

        def get_weight(position: Array) -> Array:
            return decode_weight(self._read_pair(position).weight)

        def get_fraction(position: Array) -> Array:
            """Return the pair's fraction of its group's weight."""
            group_position = segment.start + get_group(position)
            total = read_increment(self.buffers.group_weights, segment.start, group_position)
            return get_weight(position) / decode_weight(total)

        def zero_if_majority(position: Array, value: Array) -> Array:
            return jnp.where(get_class(position) == majority_class, 0.0, value)

        def get_variance_term(position: Array) -> Array:
            """Return the pair's term in the weighted variance of its class's fraction."""
            return get_weight(position) * (
                get_fraction(position) - read_element(node_fractions, get_class(position))
            )

        def sum_floats_by_class(get_term: Callable[[Array], Array], bound: Array) -> Array:
            scale = FixedPointScale.from_bound(bound)
            return scale.decode(
                self._sum_by_class(segment, lambda position: scale.encode(get_term(position), 1))
            )

        node_fractions = decode_weight(summary.classes.counts) / decode_weight(summary.weight)
        n_classes = len(node_fractions)
        is_majority = jnp.arange(n_classes) == majority_class
        max_fraction, max_variance_term = segment.compute_max(
            lambda position: (
                zero_if_majority(position, get_fraction(position)),
                jnp.abs(get_variance_term(position)),
            )
        )
        max_fraction = lax.max(max_fraction, MIN_DIVISOR)
        # Two components of a scaled axis differ by at most 2 × AXIS_SCALE.
        projection_scale = FixedPointScale.from_bound(2 * AXIS_SCALE * max_fraction * segment.size)

        def read_projection(projections: Array, group_position: Array) -> Array:
            increment = read_increment(projections, segment.start, group_position)
            return projection_scale.decode((increment,))

        def multiply_by_covariance(
            iteration: Array, carry: tuple[Array, Array]
        ) -> tuple[Array, Array]:
            """Return the next axis, and the projections on the current one.

            The last iteration only serves to project on the final, rounded axis.
            """
            axis, projections = carry
            axis = jnp.where(iteration < N_POWER_ITERATIONS, axis * AXIS_SCALE, round_axis(axis))
            axis -= read_element(axis, majority_class)

            def get_projection_term(position: Array) -> Array:
                term = get_fraction(position) * read_element(axis, get_class(position))
                return projection_scale.encode(term, 1)[0]

            def write_projection(position: Array, cumulative: Array) -> list[Write]:
                group = get_group(position)
                is_group_end = (position == segment.stop - 1) | (group != get_group(position + 1))
                return [(jnp.where(is_group_end, segment.start + group, DISCARD_INDEX), cumulative)]

            def get_product_term(position: Array) -> Array:
                group_position = segment.start + get_group(position)
                deviation = read_projection(projections, group_position) - mean_projection
                return zero_if_majority(position, get_weight(position) * deviation / max_fraction)

            (projections,) = segment.scan_prefix_sums(
                get_projection_term, write=write_projection, buffers=[projections]
            ).buffers
            mean_projection = (node_fractions * axis).sum()
            bound = 4 * AXIS_SCALE * n_classes * decode_weight(summary.classes.minority_weight)
            product = sum_floats_by_class(get_product_term, bound)
            return normalize_axis(jnp.where(is_majority, -product.sum(), product)), projections

        variances = sum_floats_by_class(get_variance_term, max_variance_term * segment.size)
        initial = create_initial_axis(variances), self.buffers.group_projections
        _, projections = fori_loop(0, N_POWER_ITERATIONS + 1, multiply_by_covariance, initial)
        buffers = self.buffers._replace(group_projections=projections)
        return buffers, lambda position: read_projection(projections, position)

    def _read_pair(self, position: Array) -> _ClassPair:
        """Return the pair at `position`."""
        groups, classes, weights = self.buffers.pairs
        group, class_index = read_element((groups, classes), position)
        return _ClassPair(group, class_index, read_increment(weights, self.segment.start, position))

    def _sum_by_class(self, segment: Segment, get_term: Callable[[Array], Sums]) -> Sums:
        """Sum `get_term` over the pairs in `segment` by class, with shape (n_classes,)."""
        classes = self.buffers.pairs[1]
        return segment.sum_by_group(
            GroupedSum(
                self.evaluator.n_classes[0],
                lambda position: (read_element(classes, position), get_term(position)),
            )
        )
