"""The distributions of `max_features` and of the random splitter, with fixed seeds."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from jaxcart import DecisionTreeRegressor

MIN_P_VALUE = 1e-4
STEP = np.repeat([0.0, 1.0], 10)


def fit_stumps(X, y, n_trees=400, **parameters):
    model = DecisionTreeRegressor(max_depth=1, **parameters)
    return [model.set_params(random_state=seed).fit(X, y).tree_ for seed in range(n_trees)]


def make_ranked_features(count):
    """Return `count` features, of which feature k has k rows on the wrong side of `STEP`."""
    return (np.arange(20)[:, None] >= 10 + np.arange(count)).astype(float)


def assert_frequencies(outcomes, probabilities):
    counts, probabilities = (
        np.bincount(outcomes, minlength=len(probabilities)),
        np.array(probabilities, float),
    )
    assert not counts[probabilities == 0].any()
    expected = probabilities[probabilities > 0] / probabilities.sum() * len(outcomes)
    assert stats.chisquare(counts[probabilities > 0], expected).pvalue > MIN_P_VALUE


@pytest.mark.slow
@pytest.mark.parametrize(("n_features", "max_features"), [(7, 1), (3, 2), (5, 2), (8, 3)])
def test_node_selects_best_of_uniform_feature_sample(n_features, max_features):
    X = make_ranked_features(n_features)
    root_features = [tree.feature[0] for tree in fit_stumps(X, STEP, max_features=max_features)]
    draws = list(combinations(range(n_features), max_features))
    assert_frequencies(root_features, np.bincount(np.min(draws, axis=1), minlength=n_features))


def test_constant_features_count_toward_max_features():
    X = np.column_stack([make_ranked_features(2), np.zeros((20, 4))])
    root_features = [tree.feature[0] for tree in fit_stumps(X, STEP, max_features=2)]
    assert_frequencies(root_features, [8, 7, 0, 0, 0, 0])  # both are drawn once in 15 times


@pytest.mark.parametrize("n_features", [6, 60])
def test_sampling_continues_until_feature_varies(n_features):
    X, y = np.zeros((30, n_features)), np.arange(30.0)
    X[:, 4] = y
    for seed in range(5):
        model = DecisionTreeRegressor(max_features=1, random_state=seed).fit(X, y)
        assert_array_equal(model.predict(X), y)


def test_nodes_sample_features_independently():
    X = np.repeat(np.arange(128.0)[:, None], 5, axis=1)
    tree = DecisionTreeRegressor(max_features=1, random_state=0).fit(X, X[:, 0]).tree_
    children = np.flatnonzero(~tree.is_leaf)[1:]
    offsets = (tree.feature[children] - tree.feature[tree.parent[children]]) % 5
    assert_frequencies(offsets, [1] * 5)


@pytest.mark.parametrize("infinities", [[], [np.inf], [-np.inf], [-np.inf, np.inf, np.inf]])
def test_random_thresholds_uniform_over_finite_range(infinities):
    X = np.array([[-2, -1.9, 0, 8, *infinities]]).T
    thresholds = [
        tree.threshold[0] for tree in fit_stumps(X, np.arange(len(X)), 200, splitter="random")
    ]
    assert stats.kstest(thresholds, stats.uniform(-2, 10).cdf).pvalue > MIN_P_VALUE


def test_random_splitter_selects_best_candidate():
    X = make_ranked_features(4)[:, [3, 1, 0, 2, 0]]
    assert {tree.feature[0] for tree in fit_stumps(X, STEP, 20, splitter="random")} == {2}


@pytest.mark.parametrize(
    "values",
    [np.arange(6) * 5e-324, 1 + np.arange(6) * 2.0**-52, [-np.inf, -1.7e308, 0, 1.7e308, np.inf]],
)
def test_random_splitter_separates_any_distinct_values(values):
    X, y = np.array([values]).T, np.arange(len(values))
    for seed in range(10):
        model = DecisionTreeRegressor(splitter="random", random_state=seed).fit(X, y)
        assert_array_equal(model.predict(X), y)


@pytest.mark.slow
def test_random_splitter_sends_missing_values_either_way():
    X = np.array([[1, 2, np.nan]]).T
    trees = fit_stumps(X, [0, 9, 0], splitter="random")
    assert_frequencies([tree.missing_go_to_left[0] for tree in trees], [1, 1])


@pytest.mark.slow
def test_random_splitter_assigns_categories_uniformly():
    X = np.array([[0, 1, 2, np.nan]]).T
    trees = fit_stumps(X, [0, 9, 0, 3], splitter="random", categorical_features=[0])
    left = np.array([[*tree.category_left, tree.missing_go_to_left[0]] for tree in trees])
    assert_frequencies(np.nonzero(left)[1], [1] * 4)
    assert len(np.unique(left, axis=0)) == 2**4 - 2
