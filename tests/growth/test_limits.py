"""Each growth limit at its boundary. `tests/properties` checks them in combination."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcart import DecisionTreeRegressor

X = np.arange(10.0)[:, None]
OUTLIER = [9.0] + [0.0] * 9  # a split is better the nearer it is to the first row


def count_left_rows(y, weight=None, **limits):
    """Return how many rows the root sends left, or None if it is a leaf."""
    tree = DecisionTreeRegressor(**limits).fit(X, y, weight).tree_
    return tree.n_node_samples[1] if tree.node_count > 1 else None


@pytest.mark.parametrize(("limit", "n_left"), [(1, 1), (5, 5), (6, None), (0.2, 2), (0.21, 3)])
def test_min_samples_leaf_boundary(limit, n_left):
    assert count_left_rows(OUTLIER, min_samples_leaf=limit) == n_left


def test_row_fraction_excludes_zero_weight_rows():
    assert count_left_rows(OUTLIER, [1] * 5 + [0] * 5, min_samples_leaf=0.4) == 2


@pytest.mark.parametrize(("limit", "n_left"), [(10, 1), (11, None), (1.0, 1), (10**30, None)])
def test_min_samples_split_boundary(limit, n_left):
    assert count_left_rows(OUTLIER, min_samples_split=limit) == n_left


@pytest.mark.parametrize("weight", [None, np.full(10, 0.1), np.full(10, 0.7)])
@pytest.mark.parametrize(("limit", "n_left"), [(0.3, 3), (0.1 + 0.2, 3), (0.3 + 1e-9, 4), (0.5, 5)])
def test_min_weight_fraction_leaf_boundary(weight, limit, n_left):
    assert count_left_rows(OUTLIER, weight, min_weight_fraction_leaf=limit) == n_left


@pytest.mark.parametrize("scale", [1, 1e-100, 1e100])
@pytest.mark.parametrize(("factor", "n_left"), [(1, 1), (1 + 1e-9, None)])
def test_min_impurity_decrease_boundary(scale, factor, n_left):
    variance = 7.29 * scale**2
    assert (
        count_left_rows(np.multiply(OUTLIER, scale), min_impurity_decrease=variance * factor)
        == n_left
    )


@pytest.mark.parametrize(("limit", "n_leaves"), [(0.1, 3), (0.11, 2)])
def test_impurity_decrease_weighted_by_node_fraction(limit, n_leaves):
    y = [0, 0, 1, 1] + [50] * 6  # the second split removes a variance of 0.25 from 0.4 of the rows
    assert DecisionTreeRegressor(min_impurity_decrease=limit).fit(X, y).get_n_leaves() == n_leaves


@pytest.mark.parametrize(
    ("max_depth", "max_leaf_nodes", "depth", "n_leaves"),
    [(3, None, 3, 8), (3, 9, 3, 8), (3, 4, 2, 4), (None, 17, 5, 17), (10**30, 10**30, 5, 32)],
)
def test_depth_and_leaf_limits_combine(max_depth, max_leaf_nodes, depth, n_leaves):
    model = DecisionTreeRegressor(max_depth=max_depth, max_leaf_nodes=max_leaf_nodes)
    model.fit(np.arange(32)[:, None], np.arange(32))
    assert (model.get_depth(), model.get_n_leaves()) == (depth, n_leaves)


def test_leaf_limit_tie_selects_leftmost_split():
    y = np.array([0, 1, 20, 21, 300, 301, 320, 321]) / 10
    tree = DecisionTreeRegressor(max_leaf_nodes=6).fit(X[:8], y).tree_
    assert_array_equal(tree.n_node_samples[tree.is_leaf], [1, 1, 1, 1, 2, 2])


def test_best_first_ignores_gain_below_poor_split():
    parity = [[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]]
    features, y = np.array([*parity, [1, 0, 0], [1, 1, 1]]), [0, 9, 9, 0, 100, 101]
    model = DecisionTreeRegressor(max_leaf_nodes=3).fit(features, y)
    assert_array_equal(model.predict(features), [4.5] * 4 + [100, 101])


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", [{"max_depth": 13}, pytest.param({"min_samples_leaf": 3}, marks=pytest.mark.slow)]
)
def test_perfect_tree_fills_node_capacity(limit):
    y = np.arange(3 * 2**13)
    model = DecisionTreeRegressor(**limit).fit(y[:, None], y)
    assert_array_equal(model.predict(y[:, None]), y // 3 * 3 + 1)
