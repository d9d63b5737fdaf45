"""Gini impurity and entropy, as costs: weight × impurity.

Both costs are functions of three numbers:

- `majority`: the weight of one class, which is the largest in the node being split;
- `minority`: the total weight of all other classes;
- `term_sum`: the sum of `compute_term(weight)` over those other classes.

In this form a nearly pure node has no large numbers that cancel, and moving a row changes one term
whatever the number of classes. The formulas are elementwise, and use only operators and
`__array_namespace__`, so they also work on NumPy arrays.
"""

from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.vectors import gather_elements

_MAX_ABS_LOG2_WEIGHT = 512.0  # no weight in a node's unit has a larger logarithm
# Above this ratio of majority to minority weight, the tabulated terms would mostly cancel.
_MAX_TABULATED_RATIO = 256


class ClassImpurity(Protocol):
    """The formulas of an impurity of class weights."""

    def compute_term(self, weight: Array) -> Array:
        """Return the term of a class that has this `weight`."""

    def bound_terms(self, minority: Array) -> Array:
        """Return a bound on Σ |term|, however the weight `minority` is divided among classes."""

    def compute_cost(self, majority: Array, minority: Array, term_sum: Array) -> Array:
        """Return weight × impurity, from the weights `majority` and `minority` and `term_sum`."""


@dataclass(frozen=True)
class Gini:
    """The Gini impurity, G = 1 − Σ p². For integer weights, only the last division rounds."""

    def compute_term(self, weight: Array) -> Array:
        """Return `weight` squared."""
        return weight * weight

    def bound_terms(self, minority: Array) -> Array:
        """Return `minority` squared: the sum of the terms if one class has all of it."""
        return minority * minority

    def compute_cost(self, majority: Array, minority: Array, term_sum: Array) -> Array:
        """Return (w² − `majority`² − `term_sum`) / w, for w = `majority` + `minority`."""
        return (2 * majority * minority + (minority * minority - term_sum)) / (majority + minority)


@dataclass(frozen=True)
class Entropy:
    """The entropy in bits, H = −Σ p·log₂ p."""

    def compute_term(self, weight: Array) -> Array:
        """Return `weight`·log₂ `weight`, which is 0 for a `weight` of 0."""
        return weight * weight.__array_namespace__().log2(weight + (weight == 0))

    def bound_terms(self, minority: Array) -> Array:
        """Return `minority` times the largest magnitude that the logarithm of a weight can have."""
        return _MAX_ABS_LOG2_WEIGHT * minority

    def compute_cost(self, majority: Array, minority: Array, term_sum: Array) -> Array:
        """Return w·log₂ w − `majority`·log₂ `majority` − `term_sum`, for the total weight w."""
        xp = majority.__array_namespace__()
        majority_cost = majority * xp.log1p(minority / (majority + (majority == 0))) / np.log(2)
        return majority_cost + (minority * xp.log2(majority + minority) - term_sum)


@dataclass(frozen=True)
class TabulatedEntropy(Entropy):
    """The entropy of integer weights in JAX, from a table, so that a split needs no logarithm."""

    table: Array  # `Entropy.compute_term` of 0, 1, 2, ..., up to the row capacity

    def compute_term(self, weight: Array) -> Array:
        """Return the entry of `table` for the integer `weight`."""
        return gather_elements(self.table, weight)

    def compute_cost(self, majority: Array, minority: Array, term_sum: Array) -> Array:
        """Return the cost from `table`, or by `Entropy`'s formula if `minority` is very small."""

        def look_up_cost() -> Array:
            return self.compute_term(majority + minority) - self.compute_term(majority) - term_sum

        def evaluate_formula() -> Array:
            cost = Entropy().compute_cost(majority.astype(float), minority.astype(float), term_sum)
            return jnp.where(would_cancel, cost, look_up_cost()) if would_cancel.ndim else cost

        would_cancel = (minority > 0) & (majority > _MAX_TABULATED_RATIO * minority)
        needs_formula = would_cancel.any() if would_cancel.ndim else would_cancel
        return lax.cond(needs_formula, evaluate_formula, look_up_cost)
