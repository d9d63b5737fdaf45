"""Test helpers around the exact oracle of `jaxcart.testing`."""

from dataclasses import fields
from fractions import Fraction
from functools import cached_property

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart.runtime.floats import TOLERANCE
from jaxcart.testing import Report
from jaxcart.testing.auditing import read_cases
from jaxcart.testing.checks.tree import check_tree
from jaxcart.testing.oracle.exact import (
    COST_FUNCTIONS,
    compute_gini_cost,
    compute_log,
    compute_mean,
    compute_midpoint,
    compute_squared_error_cost,
)
from jaxcart.testing.oracle.nodes import ExactDataset, ExactNode
from jaxcart.testing.readers.trees import to_node_arrays

__all__ = [
    "COST_FUNCTIONS",
    "compute_gini_cost",
    "compute_log",
    "compute_mean",
    "compute_midpoint",
    "compute_squared_error_cost",
]

EXACT_TOLERANCE = Fraction(TOLERANCE)
STATISTIC_FIELDS = "impurity", "impurity_decrease", "weighted_n_node_samples", "value"


def list_node_rows(tree, X):
    """Return, for each node of `tree`, the indices of the rows of `X` that reach it."""
    nodes, node_rows = to_node_arrays(tree), {0: np.arange(len(X))}
    for node_index in np.flatnonzero(tree.children_left >= 0):
        rows = node_rows[node_index]
        goes_left = nodes.compute_left_mask(node_index, X[rows, tree.feature[node_index]])
        node_rows.update(zip(nodes.get_children(node_index), (rows[goes_left], rows[~goes_left])))
    return [node_rows[node_index] for node_index in range(tree.node_count)]


def assert_same_tree(actual, expected, *, rtol=0.0, ignored_fields=()):
    """Assert that two trees have equal arrays. `rtol` applies to statistics, and not to splits."""
    for name in {field.name for field in fields(actual)} - set(ignored_fields):
        actual_array, expected_array = getattr(actual, name), getattr(expected, name)
        if rtol and name in STATISTIC_FIELDS:
            scales = {"value": abs(expected.value).max(), "impurity_decrease": expected.impurity[0]}
            atol = rtol * scales.get(name, 0.0)
            assert_allclose(actual_array, expected_array, rtol, atol, err_msg=name)
        else:
            assert_array_equal(actual_array, expected_array, err_msg=name)


def approx_exact(exact, scale=None):
    """Return `pytest.approx(exact)` with the tie tolerance of `scale`, by default of `exact`."""
    margin = EXACT_TOLERANCE * abs(exact if scale is None else scale)
    return pytest.approx(float(exact), rel=2**-51, abs=float(margin))


class Oracle:
    """A fitted tree with its training data. `X` and all row indices omit zero-weight rows.

    `cost` is an exact equivalent of a user's criterion, which `audit` evaluates only in floats.
    """

    def __init__(self, model, X, y, weight=None, cost=None):
        [case] = read_cases(model, X, y, weight)
        self.model, self.tree, self.dataset = model, model.tree_, ExactDataset(case, cost)
        self.X = case.columns.T[self.dataset.root.rows]
        self.total_weight = self.dataset.root.weight

    def audit(self):
        """Assert that the tree passes every check, and return the report."""
        check_tree(self.dataset, report := Report())
        return report

    @cached_property
    def node_rows(self):
        """The indices of each node's rows."""
        return list_node_rows(self.tree, self.X)

    def compute_cost(self, rows):
        """Return the exact weight times impurity of `rows`."""
        return ExactNode(self.dataset, self.dataset.root.rows[list(rows)]).cost

    @cached_property
    def impurity_decreases(self):
        """The exact impurity decrease of each split, or 0 if it is within the tie tolerance."""
        tree, costs = self.tree, list(map(self.compute_cost, self.node_rows))
        splits = zip(costs, tree.children_left, tree.children_right)
        gains = [cost - costs[left] - costs[right] for cost, left, right in splits]
        return [
            gain / self.total_weight if gain > EXACT_TOLERANCE * cost else 0
            for gain, cost in zip(gains, costs)
        ]

    def grow_best_first(self, max_leaf_nodes):
        """Return the subtree that best-first growth reaches with `max_leaf_nodes` leaves."""
        tree, decreases, frontier, split_nodes = self.tree, self.impurity_decreases, [0], []
        while len(split_nodes) + 1 < max_leaf_nodes:
            frontier = sorted(node for node in frontier if not tree.is_leaf[node])
            if not frontier:
                break
            min_decrease = max(decreases[node] for node in frontier) * (1 - EXACT_TOLERANCE)
            best_node = next(node for node in frontier if decreases[node] >= min_decrease)
            split_nodes.append(best_node)
            frontier.remove(best_node)
            frontier += [tree.children_left[best_node], tree.children_right[best_node]]
        return tree.collapse(~np.isin(np.arange(tree.node_count), split_nodes))
