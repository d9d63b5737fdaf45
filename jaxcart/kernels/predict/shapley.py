"""Path-dependent TreeSHAP: the work of a depth-first traversal at each split, for a tile of rows.

In path-dependent TreeSHAP, a row follows its own branch at a split on a *known* feature. At a
split on an unknown feature it takes both, in proportion to their training weights.

A feature's Shapley value is the integral, over t from 0 to 1, of what knowing it adds to the
expected prediction when each other feature is known with probability t. The integrand is a
polynomial of lower degree than the number of features on a path, so Gauss-Legendre quadrature with
half as many points is exact. At each point t the traversal computes, for every node:

- `probability`: the probability of reaching the node, on the way down;
- `expectation`: the expected prediction from the node on, on the way up.

Both are products and means with weights in [0, 1], so rounding errors add up and are never
amplified. Each split then contributes to its feature once, so a row takes splits × points steps.

A path may test a feature several times. The feature can have been known only if the row *matches*
the path, that is, takes the path's branch at each of those splits.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.loops import read_element, write_element_inline
from jaxcart.kernels.traverse import is_in_left_subset, is_left_of_threshold

# The stacks have a slot for each node on the current path and for its sibling: 2 × depth, plus 1
# for a right child. The root has no sibling, so slot 1 is free to mark the splits that are padding.
ROOT_SLOT, PADDING_SLOT = 0, 1


class ShapSplits[A](NamedTuple):
    """Splits in depth-first order, followed by at least one of padding.

    Each field is an array with a first axis of splits: NumPy on the host, and JAX in a kernel.
    """

    feature: A
    threshold: A  # as in `TraversalArrays`
    missing_go_to_left: A
    entry_start: A  # a categorical split lists `entries[entry_start:entry_stop]`, as in `Subsets`
    entry_stop: A
    slot: A  # the node's slot in the stacks
    left_slot: A  # its left child's; the right child has the next
    # The slot of the path's node just below the nearest ancestor on the same feature, or else
    # `ROOT_SLOT`.
    previous_slot: A
    cover: A  # the product of the weight fractions of the path's branches on the same feature
    left_fraction: A  # of the node's training weight
    right_fraction: A
    is_child_split: A  # (split, side): whether the child is one of these splits
    postorder: A  # the indices of the splits, in the order in which the traversal exits them
    value: A  # (split, side, output): the prediction of a child that is not one of these splits


class Quadrature(NamedTuple):
    """A quadrature rule on [0, 1], or a part of one."""

    points: Array  # (point,)
    weights: Array  # (point,)


class ShapStacks(NamedTuple):
    """The state of a traversal."""

    matches: Array  # (slot, row): 1 if the row matches the path on the feature of the node's parent
    probability: Array  # (slot, point, row)
    expectation: Array  # (slot, output, point, row)
    shap_values: Array  # (feature, output, row): the contributions so far

    @classmethod
    def create(cls, n_slots: int, quadrature: Quadrature, shap_values: Array) -> Self:
        """Return stacks of `n_slots` slots, for a traversal that adds to `shap_values`."""
        (_, n_outputs, n_rows), n_points = shap_values.shape, len(quadrature.points)
        return cls(
            jnp.ones((n_slots, n_rows), np.int64),
            jnp.ones((n_slots, n_points, n_rows)),
            jnp.zeros((n_slots, n_outputs, n_points, n_rows)),
            shap_values,
        )


class ShapVisitor(NamedTuple):
    """The two steps of the traversal. Each takes one split, without the first axis."""

    entries: Array | None  # as in `Subsets`; None if no split is categorical
    quadrature: Quadrature
    X: Array  # (feature, row)
    # Wraps each function that accesses a large buffer. A native CPU loop needs `prevent_fusion`,
    # or XLA would copy the buffer in each iteration.
    isolate: Callable[[Callable[..., Array]], Callable[..., Array]]

    def enter_split(self, split: ShapSplits[Array], stacks: ShapStacks) -> ShapStacks:
        """Return `stacks` with `matches` and `probability` written for both children of `split`."""
        matches = read_element(stacks.matches, split.previous_slot)
        probability = read_element(stacks.probability, split.slot)
        values = read_element(self.X, split.feature)
        matches_left = matches * _evaluate_split(split, self.entries, values)
        matches_right = matches - matches_left
        known = _compute_known_probability(split, self.quadrature)
        for slot, fraction, matches_child, matches_sibling in (
            (split.left_slot, split.left_fraction, matches_left, matches_right),
            (split.left_slot + 1, split.right_fraction, matches_right, matches_left),
        ):
            branch = known, fraction, matches_child, matches_sibling
            stacks = stacks._replace(
                matches=self.isolate(write_element_inline)(stacks.matches, slot, matches_child),
                probability=self.isolate(_write_child_probability)(
                    stacks.probability, slot, probability, *branch
                ),
            )
        return stacks

    def exit_split(self, split: ShapSplits[Array], stacks: ShapStacks) -> ShapStacks:
        """Return `stacks` with the `expectation` of `split` and its feature's contribution added.

        Both children's expectations must be complete. The contribution is proportional to their
        difference.
        """
        matches_left, matches_right = (
            read_element(stacks.matches, split.left_slot + side) for side in (0, 1)
        )
        left_expectation, right_expectation = (
            self.isolate(_read_child_expectation)(
                stacks.expectation,
                split.left_slot + side,
                split.is_child_split[side],
                split.value[side],
            )
            for side in (0, 1)
        )
        known = _compute_known_probability(split, self.quadrature)
        # The derivative of the left branch's probability with respect to this feature's t is
        # `slope` × `deviation`. The former depends only on the point, and the latter on the row.
        slope = split.cover * jnp.square(known / self.quadrature.points[:, None])
        deviation = matches_left * split.right_fraction - matches_right * split.left_fraction
        probability = read_element(stacks.probability, split.slot)
        weight = probability * (self.quadrature.weights[:, None] * slope)
        integrand = weight * (left_expectation - right_expectation)
        integral = reduce(jnp.add, jnp.unstack(integrand, axis=1))
        shap_value = read_element(stacks.shap_values, split.feature) + deviation * integral
        left_probability = _compute_branch_probability(
            known, split.left_fraction, matches_left, matches_right
        )
        return stacks._replace(
            expectation=self.isolate(_write_expectation)(
                stacks.expectation,
                split.slot,
                left_expectation,
                right_expectation,
                left_probability,
            ),
            shap_values=self.isolate(write_element_inline)(
                stacks.shap_values, split.feature, shap_value
            ),
        )


def _evaluate_split(split: ShapSplits[Array], entries: Array | None, values: Array) -> Array:
    """Return whether each of `values`, of shape (row,), goes left at `split`."""

    def compare_threshold(value: Array) -> Array:
        return is_left_of_threshold(value, split.threshold, split.missing_go_to_left)

    if entries is None:
        return jax.vmap(compare_threshold)(values)

    def search_subset(value: Array) -> Array:
        bounds = split.entry_start, split.entry_stop
        return is_in_left_subset(value, entries, *bounds, split.missing_go_to_left)

    is_categorical = split.entry_start < split.entry_stop
    return lax.cond(is_categorical, jax.vmap(search_subset), jax.vmap(compare_threshold), values)


def _compute_known_probability(split: ShapSplits[Array], quadrature: Quadrature) -> Array:
    """Return the (point, 1) probability that the feature of `split` is known.

    It is conditional on a matching row reaching `split`. That happens with probability 1 if the
    feature is known and `split.cover` if it is not, so this is Bayes' rule.
    """
    t = quadrature.points[:, None]
    return t / (t + (1 - t) * split.cover)


def _compute_branch_probability(
    known: Array, fraction: Array, matches_child: Array, matches_sibling: Array
) -> Array:
    """Return the (point, row) probability of the branch that has `fraction` of the weight.

    `known` is from `_compute_known_probability`. A row that matches neither the child nor its
    sibling can only have reached the split with the feature unknown.
    """
    unknown_and_taken = fraction * (1 - known)
    return jnp.where(
        matches_child != 0,
        known + unknown_and_taken,
        jnp.where(matches_sibling != 0, unknown_and_taken, fraction),
    )


def _write_child_probability(stack: Array, slot: Array, parent: Array, *branch: Array) -> Array:
    """Return `stack` with `slot` set to the probability `parent` times that of `branch`."""
    return write_element_inline(stack, slot, parent * _compute_branch_probability(*branch))


def _read_child_expectation(stack: Array, slot: Array, is_split: Array, value: Array) -> Array:
    """Return a child's (output, point, row) expectation: `stack[slot]`, or a leaf's `value`."""
    expectation = lax.dynamic_index_in_dim(stack, slot, 0, False, allow_negative_indices=False)
    return jnp.where(is_split, expectation, value[:, None, None])


def _write_expectation(
    stack: Array, slot: Array, left: Array, right: Array, left_probability: Array
) -> Array:
    """Return `stack` with `slot` set to the mean of `left` and `right` by `left_probability`."""
    return write_element_inline(stack, slot, right + (left - right) * left_probability)
