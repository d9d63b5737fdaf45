"""The cost-complexity pruning path, and pruning along it."""

import numpy as np
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.pruning.cost_complexity import compute_pruning_path, prune_cost_complexity
from jaxcart.tree.structure import LEAF, UNDEFINED, Tree


def make_column(n):
    return np.arange(n, dtype=float)[:, None]


def make_chain_tree(decreases):
    """Return a tree with a leaf on the left of every split, and these impurity `decreases`."""
    n = 2 * len(decreases) + 1
    node = np.arange(n)
    is_split = (node % 2 == 0) & (node < n - 1)
    decrease = np.zeros(n)
    decrease[is_split] = decreases
    rows = np.where(is_split, (n + 1 - node) // 2, 1)
    return Tree(
        n_features=1,
        n_classes=np.ones(1, int),
        children_left=np.where(is_split, node + 1, LEAF),
        children_right=np.where(is_split, node + 2, LEAF),
        feature=np.where(is_split, 0, UNDEFINED),
        threshold=np.where(is_split, node / 2, UNDEFINED),
        missing_go_to_left=np.zeros(n, np.uint8),
        impurity=np.zeros(n),
        impurity_decrease=decrease,
        n_node_samples=rows,
        weighted_n_node_samples=rows.astype(float),
        value=np.zeros((n, 1, 1)),
        category_offsets=np.zeros(n + 1, int),
        category_codes=np.zeros(0, np.int32),
        category_left=np.zeros(0, bool),
    )


def test_iris_path_matches_reference_values():
    X, y = load_iris(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=42)
    model = DecisionTreeClassifier().fit(X, y)
    path = model.cost_complexity_pruning_path(X, y)
    alphas = [0, 0.00669643, 0.00867347, 0.01339286, 0.02266484, 0.26355965, 0.33625638]
    impurities = [0, 0.01339286, 0.0307398, 0.04413265, 0.06679749, 0.33035714, 0.66661352]
    assert model.get_depth() == 6
    assert_allclose(path.ccp_alphas, alphas, rtol=0, atol=1e-8)
    assert_allclose(path.impurities, impurities, rtol=0, atol=1e-8)
    pruned = model.prune(ccp_alpha=path.ccp_alphas[3])
    assert pruned.tree_.node_count == 7
    assert round(pruned.score(X_test, y_test), 3) == 0.921


def test_path_without_ties_matches_scikit_learn():
    rng = np.random.default_rng(0)
    X = rng.random((200, 3), np.float32).astype(float)
    y, weight = X[:, 0] + rng.normal(size=200), rng.uniform(0.5, 2, 200)
    actual, expected = (
        model.cost_complexity_pruning_path(X, y, sample_weight=weight)
        for model in (DecisionTreeRegressor(), sklearn.tree.DecisionTreeRegressor(random_state=0))
    )
    assert_allclose(actual.ccp_alphas, expected.ccp_alphas, atol=1e-12)
    assert_allclose(actual.impurities, expected.impurities, atol=1e-12)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (0, 0.1), (0, 1e-100), (2**45, 1)])
def test_equal_links_are_one_step_at_any_scale(shift, scale):
    y = shift + scale * np.array([1, 4, 21, 24])  # each pair saves 4.5 / 4, and the root 400 / 4
    model = DecisionTreeRegressor().fit(make_column(4), y)
    alphas, impurities = compute_pruning_path(model.tree_)
    assert_allclose(alphas / scale**2, [0, 1.125, 100], rtol=1e-13)
    assert_allclose(impurities / scale**2, [0, 2.25, 102.25], rtol=1e-13)
    probes = scale**2 * np.array([1.124999, 1.125, 99.9999, 100, np.inf])
    assert [model.prune(ccp_alpha=alpha).get_n_leaves() for alpha in probes] == [4, 2, 2, 1, 1]


def test_zero_gain_branch_is_pruned_at_any_positive_alpha():
    tree = make_chain_tree([3, 0, 0])
    assert_array_equal(compute_pruning_path(tree), [[0, 3], [0, 3]])
    assert prune_cost_complexity(tree, 0).n_leaves == 4
    assert prune_cost_complexity(tree, 5e-324).n_leaves == 2


def test_zero_gain_split_above_useful_splits_is_kept():
    X = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    model = DecisionTreeRegressor().fit(X, [0, 6, 6, 0])
    assert_allclose(compute_pruning_path(model.tree_), [[0, 3], [0, 9]])
    assert model.prune(ccp_alpha=2.9).get_n_leaves() == 4


def test_tiny_link_below_huge_link_keeps_own_step():
    assert_array_equal(compute_pruning_path(make_chain_tree([1e30, 1e-30]))[0], [0, 1e-30, 1e30])


def test_single_leaf_has_one_step():
    tree = make_chain_tree([])
    assert_array_equal(compute_pruning_path(tree), [[0], [0]])
    assert prune_cost_complexity(tree, 1).node_count == 1


def test_very_deep_tree_prunes_in_subquadratic_time():
    """Quadratic work would not finish."""
    depth = 100_000
    increasing = np.arange(1.0, depth + 1)
    assert_array_equal(compute_pruning_path(make_chain_tree(increasing))[0], [0, increasing.mean()])
    decreasing_tree = make_chain_tree(increasing[::-1])
    assert_array_equal(compute_pruning_path(decreasing_tree)[0], np.append(0, increasing))
    assert prune_cost_complexity(decreasing_tree, 10).max_depth == depth - 10
