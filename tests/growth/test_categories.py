"""Categorical splits with more categories than the oracle of `tests/properties` can enumerate."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor
from tests.oracle import Oracle, assert_same_tree


def make_categorical_column(n_categories, seed, n_rows=200):
    """Return codes with every category, their column with the last as NaN, and the generator."""
    rng = np.random.default_rng(seed)
    codes = rng.permutation(
        np.append(np.arange(n_categories), rng.choice(n_categories, n_rows - n_categories))
    )
    return codes, np.where(codes == n_categories - 1, np.nan, codes)[:, None], rng


def fit_stump(estimator_type, X, y, weight=None, **parameters):
    return (
        estimator_type(max_depth=1, categorical_features=[0], **parameters).fit(X, y, weight).tree_
    )


def list_subsets(n_categories):
    return (np.arange(1, 2 ** (n_categories - 1))[:, None] >> np.arange(n_categories)) & 1 == 1


def compute_best_decrease(left, y, min_samples_leaf=1):
    """Return the largest decrease in summed variance among the (subset, row) masks `left`.

    For one-hot `y`, summed variance is Gini impurity.
    """
    left = left[np.minimum(left.sum(axis=1), (~left).sum(axis=1)) >= min_samples_leaf]
    n_left, deviation = left.sum(axis=1), left @ (y - y.mean(axis=0))
    return ((deviation**2).sum(axis=1) / (n_left * (len(y) - n_left))).max()


@pytest.mark.parametrize("seed", range(4))
def test_regression_and_binary_splits_optimal_beyond_twelve_categories(seed):
    codes, X, rng = make_categorical_column(15, seed)
    subsets, y = list_subsets(15)[:, codes], rng.normal(size=(len(X), 1))
    tree = fit_stump(DecisionTreeRegressor, X, y)
    assert_allclose(tree.impurity_decrease[0], compute_best_decrease(subsets, y))
    tree = fit_stump(DecisionTreeClassifier, X, y > 0)
    assert_allclose(
        tree.impurity_decrease[0], compute_best_decrease(subsets, np.hstack([y > 0, y <= 0]))
    )


@pytest.mark.parametrize("seed", range(4))
def test_hundred_categories_split_at_best_prefix_by_mean(seed):
    codes, X, rng = make_categorical_column(100, seed)
    y = rng.normal(size=len(X))
    means = (np.bincount(codes, y) / np.bincount(codes))[codes]
    expected = compute_best_decrease(means <= np.unique(means)[:, None], y[:, None])
    assert_allclose(fit_stump(DecisionTreeRegressor, X, y).impurity_decrease[0], expected)


@pytest.mark.parametrize("seed", range(10))
def test_twelve_categories_searched_exhaustively(seed):
    codes, X, rng = make_categorical_column(12, seed)
    subsets, labels = list_subsets(12)[:, codes], rng.integers(0, 5, len(X))
    tree = fit_stump(DecisionTreeClassifier, X, labels)
    assert_allclose(tree.impurity_decrease[0], compute_best_decrease(subsets, np.eye(5)[labels]))
    y = rng.normal(size=(len(X), 1))
    tree = fit_stump(DecisionTreeRegressor, X, y, min_samples_leaf=98)
    assert_allclose(tree.impurity_decrease[0], compute_best_decrease(subsets, y, 98))


def test_multiclass_heuristic_near_best_subset():
    ratios = []
    for seed in range(10):
        codes, X, rng = make_categorical_column(14, seed)
        labels = (rng.integers(0, 5, 14)[codes] + rng.integers(0, 2, len(X))) % 5
        best = compute_best_decrease(list_subsets(14)[:, codes], np.eye(5)[labels])
        ratios.append(fit_stump(DecisionTreeClassifier, X, labels).impurity_decrease[0] / best)
    assert min(ratios) > 0.9 and np.mean(ratios) > 0.98


def test_exhaustive_limit_counts_categories_per_node():
    codes, X, rng = make_categorical_column(24, 0)
    group = codes % 2
    labels = np.where(group, rng.integers(0, 4, len(X)), 4)
    model = DecisionTreeClassifier(max_depth=2, categorical_features=[1])
    tree = model.fit(np.column_stack([group, X]), labels).tree_
    best = compute_best_decrease(
        list_subsets(12)[:, codes[group == 1] // 2], np.eye(5)[labels[group == 1]]
    )
    assert_allclose(tree.impurity_decrease[2], best * group.mean())


def test_category_table_overflow_drained_to_host():
    _, X, _ = make_categorical_column(120, 0, n_rows=120)
    y = 4.0 ** np.arange(120)  # each split separates the largest
    model = DecisionTreeRegressor(categorical_features=[0]).fit(X, y)
    assert len(model.tree_.category_codes) > 50 * len(X)
    assert_array_equal(model.predict(X), y)


def test_unseen_category_follows_missing_category():
    X, y = np.array([[0, 1, 1, 1, 2, np.nan]]).T, [5, 0, 0, 0, 0, 5]
    model = DecisionTreeRegressor(categorical_features=[0]).fit(X, y)
    assert_array_equal(model.tree_.category_codes, [0, 1, 2])
    assert_array_equal(model.predict([[0], [1], [2], [np.nan], [7]]), [5, 0, 0, 5, 5])


def test_category_absent_from_node_goes_to_heavier_child():
    X = np.array([[0, 0, 0, 1, 1, 1], [0, 1, 1, 2, np.nan, 0]]).T
    y = [1, 2, 2, 50, 50, 50]
    model = DecisionTreeRegressor(categorical_features=[1]).fit(X, y)
    assert_array_equal(model.predict([[0, 2], [0, np.nan]]), [2, 2])
    Oracle(model, X, y).audit()


@pytest.mark.parametrize("scale", [1, 0.1, 0.3, 0.7])
def test_equal_means_split_after_first_category_at_any_scale(scale):
    X = np.array([[0, 0, 1, 1, 2, 2, np.nan]]).T
    y, weight = np.array([1, 4, 0, 3, 1, 7, 2]), np.array([2, 1, 1, 2, 5, 1, 3])
    for tree in (
        fit_stump(DecisionTreeRegressor, X, *data)
        for data in [(y * scale, weight), (y, weight * scale)]
    ):
        assert_array_equal([*tree.category_left, tree.missing_go_to_left[0]], [1, 0, 0, 0])


@pytest.mark.parametrize("weight", [[1, 2, 3, 9, 9], [0.1, 0.2, 0.3, 0.9, 0.9], [9, 9, 1, 1, 1]])
@pytest.mark.slow
def test_lower_second_class_fraction_goes_left(weight):
    X = np.array([[0, 0, 1, np.nan, np.nan]]).T
    tree = fit_stump(DecisionTreeClassifier, X, [1, 1, 0, 0, 1], np.divide(weight, 4))
    assert_array_equal(tree.category_left, [False, True])


@pytest.mark.slow
def test_poisson_joins_zero_categories_with_best_other_category():
    """The lightest positive category lacks the lowest mean, so no prefix by mean is optimal."""
    means, weights = np.array([0.0] * 10 + [4, 5, 6]), np.array([9.0] * 10 + [5, 5, 0.1])
    model = DecisionTreeRegressor(criterion="poisson", max_depth=1, categorical_features=[0])
    tree = model.fit(np.arange(13.0)[:, None], means, weights).tree_

    is_left = (np.arange(1, 2**12)[:, None] >> np.arange(13) & 1).astype(bool)
    totals, sizes = (
        np.c_[is_left @ array, ~is_left @ array] for array in (means * weights, weights)
    )
    is_valid = (totals > 0).all(axis=1)
    best = is_left[is_valid][
        (totals[is_valid] * np.log(totals[is_valid] / sizes[is_valid])).sum(1).argmax()
    ]
    assert np.flatnonzero(best).tolist() == [10, 11]
    assert np.flatnonzero(tree.category_left != tree.category_left[0]).tolist() == [10, 11]


@pytest.mark.slow
def test_random_subsets_uniform_with_nonempty_sides():
    def sample_sides(n_categories, seed):
        codes, X, _ = make_categorical_column(n_categories, 0)
        options = {"criterion": "entropy", "splitter": "random", "random_state": seed}
        tree = fit_stump(DecisionTreeClassifier, X, codes % 3, **options)
        return np.append(tree.category_left, tree.missing_go_to_left[0]).astype(int)

    patterns = np.bincount(
        [sample_sides(4, seed) @ [1, 2, 4, 8] for seed in range(700)], minlength=16
    )
    assert patterns[0] == patterns[15] == 0
    assert chisquare(patterns[1:15]).pvalue > 1e-3
    many_sides = np.array([sample_sides(200, seed) for seed in range(60)])
    assert np.abs(many_sides.mean(axis=0) - 0.5).max() < 0.3
    assert 5 < many_sides.sum(axis=1).std() < 9  # binomial: 7.1


def make_many_classes(n_categories, seed):
    codes, X, rng = make_categorical_column(n_categories, seed, n_rows=250)
    labels = (rng.integers(0, 40, n_categories)[codes] + rng.integers(0, 6, len(X))) % 40
    labels[:40] = np.arange(40)
    return codes, X, labels, rng.integers(1, 4, len(X))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("n_categories", [2, 12, 13, 60])
@pytest.mark.slow
def test_forty_classes_match_reference_search(n_categories, seed):
    codes, X, labels, weight = make_many_classes(n_categories, seed)
    tree = fit_stump(DecisionTreeClassifier, X, labels, weight / 3)
    codes, y = codes.repeat(weight), np.eye(40)[labels.repeat(weight)]
    if n_categories <= 12:
        subsets = list_subsets(n_categories)[:, codes]
    else:
        profiles = (np.eye(n_categories)[codes].T @ y / np.bincount(codes)[:, None])[
            codes
        ] - y.mean(0)
        scatter = profiles.T @ profiles
        score = profiles @ np.linalg.matrix_power(scatter, 8)[scatter.diagonal().argmax()]
        subsets = score <= np.unique(score)[:, None]
    assert_allclose(tree.impurity_decrease[0], compute_best_decrease(subsets, y))


@pytest.mark.slow
def test_forty_classes_match_on_parallel_backend(data_parallel):
    _, X, labels, weight = make_many_classes(30, 0)
    model = DecisionTreeClassifier(categorical_features=[0])
    tree = model.fit(X, labels, weight / 3).tree_
    data_parallel()
    assert_same_tree(model.fit(X, labels, weight / 3).tree_, tree, rtol=1e-13)
