"""Small datasets on which tree implementations often fail, with precomputed answers."""

import pickle

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, split_impurities
from tests.oracle import Oracle

MAX_FLOAT = np.finfo(float).max


def make_column(values, dtype=float):
    return np.array(values, dtype)[:, None]


def get_thresholds(model):
    return model.tree_.threshold[~model.tree_.is_leaf].tolist()


@pytest.mark.parametrize(
    ("low", "high", "threshold"),
    [
        (3.0, 8.0, 5.5),
        (1.8e9, 1.8e9 + 1, 1.8e9 + 0.5),
        (1 + 2**-52, 1 + 2**-51, 1 + 2**-52),  # the midpoint would round up to `high`
        (MAX_FLOAT / 2, MAX_FLOAT, 0.75 * MAX_FLOAT),
        (-MAX_FLOAT, MAX_FLOAT, 0.0),
        (-0.0, 5e-324, 0.0),
        (-5e-324, 0.0, -5e-324),
        (5e-324, 1.5e-323, 1e-323),
        (4.0, inf, 4.0),
        (-inf, 4.0, -inf),
        (-inf, inf, -inf),
    ],
)
def test_threshold_separates_adjacent_values(low, high, threshold):
    model = DecisionTreeClassifier().fit(make_column([high, low]), [1, 0])
    assert get_thresholds(model) == [threshold]
    with np.errstate(all="ignore"):
        probes = [-inf, low, threshold, np.nextafter(threshold, inf), high, inf]
    assert_array_equal(model.predict(make_column(probes)), [0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("pair", [(3.1e38, 3.4e38), (1.0, 1 + 2**-23), (0.0, 2**-149)])
def test_float32_values_get_float64_midpoint(pair):
    X = make_column(pair, np.float32)
    model = DecisionTreeClassifier().fit(X, [0, 1])
    assert get_thresholds(model) == [X.astype(float).mean()]
    assert_array_equal(model.predict(X), [0, 1])


@pytest.mark.parametrize("values", [[0.0, -0.0], [nan, -nan], [inf, inf]])
def test_equal_values_not_split(values):
    assert DecisionTreeRegressor().fit(make_column(values), [1, 2]).get_n_leaves() == 1


def test_single_row_gives_leaf():
    model = DecisionTreeRegressor().fit([[1.0, 2.0]], [0.1])
    assert (model.tree_.node_count, model.tree_.impurity[0]) == (1, 0)
    assert_array_equal(model.predict([[9.0, 9.0]]), [0.1])


@pytest.mark.parametrize("value", [0.1, -MAX_FLOAT, 5e-324, 0.0])
def test_constant_targets_predicted_exactly(value):
    X = make_column(range(7))
    model = DecisionTreeRegressor().fit(X, [value] * 7, np.arange(1, 8) / 7)
    assert (model.tree_.node_count, model.tree_.impurity[0]) == (1, 0)
    assert_array_equal(model.predict(X), [value] * 7)


@pytest.mark.parametrize(
    ("low", "high"),
    [(0, 1e-200), (0, 5e-324), (1, 1 + 2**-52), (1e15, 1e15 + 1), (-MAX_FLOAT, MAX_FLOAT)],
)
def test_step_of_any_size_found(low, high):
    X, y = make_column(range(9)), [low] * 3 + [high] * 6
    model = DecisionTreeRegressor().fit(X, y)
    assert get_thresholds(model) == [2.5]
    assert_array_equal(model.predict(X), y)


def test_small_targets_distinguished_beside_huge_targets():
    X, y = make_column(range(5)), [1e-100, 1e-100, 2e-100, 1e100, 1e100]
    assert_array_equal(DecisionTreeRegressor().fit(X, y).predict(X), y)


@pytest.mark.parametrize("values", [(0, 1), (0.7, 0.1), (1e9 + 0.3, 1e9 - 0.6)])
def test_parity_learned_through_zero_gain_splits(values):
    X = (np.arange(8)[:, None] >> np.arange(3)) & 1
    y = np.take(values, X.sum(axis=1) % 2)
    model = DecisionTreeRegressor().fit(X, y, np.full(8, 0.3))
    assert_array_equal(model.predict(X), y)
    assert not model.tree_.impurity_decrease[model.tree_.depth < 2].any()
    assert_array_equal(model.feature_importances_, [0, 0, 1])


def test_split_without_majority_change_applied():
    model = DecisionTreeClassifier().fit(make_column([1, 1, 2, 2, 2, 2]), [1, 1, 1, 1, 1, 0])
    assert_array_equal(model.predict_proba(make_column([1, 2])), [[0, 1], [0.25, 0.75]])


@pytest.mark.parametrize("weight", [1, 0.1, 1 / 3, 1e-200])
@pytest.mark.parametrize("seed", [0, 1])
def test_tie_selects_first_feature_and_lowest_threshold(weight, seed):
    x = np.arange(8.0)
    X, y = np.column_stack([x * 0, -x, x]), [0.1, 0.1, 0.1, 0.8, 0.8, 0.1, 0.1, 0.1]
    tree = DecisionTreeRegressor(random_state=seed).fit(X, y, np.full(8, weight)).tree_
    assert (tree.feature[0], tree.threshold[0]) == (1, -4.5)


@pytest.mark.parametrize(("difference", "threshold"), [(1e-14, 0.5), (1e-10, 1.5)])
def test_later_split_wins_only_beyond_tolerance(difference, threshold):
    model = DecisionTreeRegressor(max_depth=1).fit(make_column([0, 1, 2]), [-1, 0, 1 + difference])
    assert get_thresholds(model) == [threshold]


def test_zero_weight_row_does_not_move_threshold():
    model = DecisionTreeRegressor().fit(make_column([2, 3, 8]), [1, -50, 4], [0.5, 0, 0.3])
    assert get_thresholds(model) == [5]
    assert_array_equal(model.tree_.n_node_samples, [2, 1, 1])


@pytest.mark.slow
def test_node_with_tiny_weights_has_exact_impurity():
    X, y, weight = make_column(range(5)), [0, 1, 2, 1, 2], [1e30, 1e-30, 1e-30, 1e-30, 1e-30]
    model = DecisionTreeClassifier(criterion="entropy").fit(X, y, weight)
    assert_allclose(model.tree_.impurity[2], 1)
    assert_array_equal(model.predict(X), y)


@pytest.mark.parametrize(
    ("missing_targets", "threshold", "go_left"),
    [([0, 0], 2.5, True), ([6, 6], 2.5, False), ([3, 3], 2.5, False), ([90, 90], inf, False)],
    ids=["like left", "like right", "tied", "like neither"],
)
def test_missing_values_go_to_better_side(missing_targets, threshold, go_left):
    X, y = make_column([1, 2, 3, 4, nan, nan]), [0, 0, 6, 6, *missing_targets]
    model = DecisionTreeRegressor(max_depth=1).fit(X, y)
    assert (get_thresholds(model), model.tree_.missing_go_to_left[0]) == ([threshold], go_left)
    Oracle(model, X, y).audit()


def test_infinity_differs_from_missing():
    X, y = np.array([[5, 5, 5, 5], [inf, nan, inf, nan], [1, 1, 2, 2]]).T, [1, 7, 1, 7]
    model = DecisionTreeRegressor(min_impurity_decrease=9).fit(X, y)
    assert_array_equal(model.predict(X), y)


@pytest.mark.parametrize(("weight", "expected"), [([4, 1, 2], 0), ([3, 1, 2], 5), ([2, 1, 2], 5)])
def test_unseen_missing_values_go_to_heavier_child(weight, expected):
    model = DecisionTreeRegressor().fit(make_column([1, 2, 3]), [0, 5, 5], np.array(weight) / 10)
    assert_array_equal(model.predict([[nan]]), [expected])


@pytest.mark.parametrize(
    ("weight", "median"),
    [([1, 1, 1, 1], 3), ([1, 2, 2, 1], 3), ([3, 1, 1, 1], 1.5), ([1, 1, 1, 4], 9)],
)
def test_absolute_error_predicts_midpoint_of_weighted_medians(weight, median):
    model = DecisionTreeRegressor(criterion="absolute_error")
    model.fit(make_column([nan] * 4), [1, 2, 4, 9], np.array(weight) / 10)
    assert_array_equal(model.predict([[0.0]]), [median])


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_poisson_creates_no_all_zero_leaf(order):
    X, y = make_column(range(7)), [0, 0, 0, 1e-9, 70.7, 0.3, 1e4 / 3][::order]
    model = DecisionTreeRegressor(criterion="poisson").fit(X, y)
    assert model.get_n_leaves() == 4
    assert (model.predict(X) > 0).all()
    Oracle(model, X, y).audit()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_satisfied_monotonic_constraint_keeps_fit(sign):
    X, y = make_column(range(7)), sign * np.array([0.1, 0.2, 0.2, 5, 5.1, 40, 900])
    assert_array_equal(DecisionTreeRegressor(monotonic_cst=[sign]).fit(X, y).predict(X), y)
    assert DecisionTreeRegressor(monotonic_cst=[-sign]).fit(X, y).get_n_leaves() == 1


def test_tree_deeper_than_recursion_limit_fits_and_pickles():
    X, y = make_column(range(1100)), np.tile([1, 0], 550)
    model = pickle.loads(pickle.dumps(DecisionTreeClassifier().fit(X, y)))
    assert model.get_depth() == 1099
    assert_array_equal(model.predict(X), y)


def test_class_probabilities_correctly_rounded():
    y = np.repeat([0, 1], [49, 5])  # 49 × (1 / 49) is less than 1
    probabilities = DecisionTreeClassifier().fit(y[:, None], y).tree_.value[:, 0]
    assert_array_equal(probabilities, [[49 / 54, 5 / 54], [1, 0], [0, 1]])


def test_two_hundred_classes_fit_exactly():
    X, y = make_column(range(250)), np.arange(250) * 7 % 200
    model = DecisionTreeClassifier().fit(X, y)
    assert_array_equal(model.predict(X), y)
    assert_allclose(model.tree_.impurity[0], 1 - (50 * 2**2 + 150) / 250**2)


def test_split_impurities_matches_known_values():
    threshold, J = split_impurities(make_column([4, 1, 2, 2]), ["b", "a", "a", "b"])
    assert_array_equal(threshold[:, [0, 2]], [[1.5, 3]])
    assert_allclose(J, [[1 / 3, inf, 1 / 3]])
    assert_array_equal(
        split_impurities(make_column([4, 1, 1]), [2, 2, 2], "squared_error")[1], [[inf, 0]]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "y", "weight"),
    [
        (DecisionTreeRegressor, [0, 1e100, 0], [1, 1e-100, 1]),
        pytest.param(DecisionTreeClassifier, [1, 0, 1], [1e-100, 1, 1e-80], marks=pytest.mark.slow),
        (DecisionTreeRegressor, [1e300, 1e-10, 2e-10], None),
    ],
)
def test_impurity_below_resolution_raises(estimator, y, weight):
    with pytest.raises(ValueError, match="exact splits in float64"):
        estimator().fit(make_column(range(3)), y, weight)


def test_negligible_weights_beside_impure_rows_accepted():
    model = DecisionTreeRegressor(max_depth=1)
    model.fit(make_column(range(5)), [0, 1, 9, 8, 3], [1, 1, 1, 1, 1e-300])
    assert model.predict([[0], [4]]).tolist() == [0.5, 8.5]
