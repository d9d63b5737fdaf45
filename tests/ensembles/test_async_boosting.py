"""Boosting gives the same model with asynchronous and with synchronous tree growth."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from jaxcart import GradientBoostingClassifier, GradientBoostingRegressor
from jaxcart.ensembles.boosting import booster, gradient_trees, raw_predictions
from jaxcart.growth import splitter_selection
from jaxcart.growth.async_driver import AsyncDriver
from jaxcart.growth.grower import TreeGrower
from jaxcart.growth.strategy import override_strategy
from tests.oracle import assert_same_tree

pytestmark = pytest.mark.skipif(
    "config.getoption('--platform') != 'cpu'", reason="only a CPU grows trees asynchronously"
)

N_ITERATIONS = 6


def force_async_growth():
    """Return a context in which small datasets grow asynchronously, with histogram subtraction."""
    return override_strategy(splitter="histogram", driver="async", min_subtraction_rows=17)


@pytest.fixture(autouse=True)
def default_to_synchronous_growth(monkeypatch):
    """Make fits outside `force_async_growth` synchronous."""
    monkeypatch.setattr(splitter_selection, "MIN_ASYNC_ROWS", 2**30)


@pytest.fixture
def calls(monkeypatch):
    """Return a list that gets "start" for each asynchronous tree, and "assemble" for each batch."""
    names = []

    def record_calls(method, name):
        def wrapper(*args):
            names.append(name)
            return method(*args)

        return wrapper

    monkeypatch.setattr(AsyncDriver, "start_tree", record_calls(AsyncDriver.start_tree, "start"))
    assemble_trees = record_calls(gradient_trees.assemble_trees, "assemble")
    monkeypatch.setattr(gradient_trees, "assemble_trees", assemble_trees)
    return names


def make_dataset(n_classes=0):
    """Return `X` and `y`, with `n_classes` classes of equal size, or with float targets for 0."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(200, 5)).round(1)
    X[:, 4] = np.abs(2 * X[:, 4]).round()  # valid as category codes
    y = X[:, 0] * X[:, 1] + X[:, 2] + X[:, 4] % 2 + generator.normal(size=len(X))
    return X, np.argsort(np.argsort(y)) * n_classes // len(y) if n_classes else 1e3 * y


def assert_same_model(actual, expected):
    """Assert that two boosting models have the same trees, seeds and training losses."""
    assert actual.estimators_.shape == expected.estimators_.shape
    for member, expected_member in zip(actual.estimators_.flat, expected.estimators_.flat):
        assert member.random_state == expected_member.random_state
        assert_same_tree(member.tree_, expected_member.tree_, ignored_fields=["impurity_decrease"])
    assert_array_equal(actual.train_score_, expected.train_score_)


@pytest.mark.parametrize(
    ("model", "n_classes", "is_weighted"),
    [
        (GradientBoostingRegressor(), 0, False),
        (GradientBoostingRegressor(min_impurity_decrease=1e5, max_depth=6), 0, False),
        (GradientBoostingRegressor(loss="huber", min_samples_leaf=9), 0, False),
        (GradientBoostingRegressor(ccp_alpha=1e4), 0, False),
        (GradientBoostingClassifier(n_jobs=2), 3, False),
        (GradientBoostingClassifier(subsample=0.5, random_state=0, n_jobs=4), 3, False),
        pytest.param(
            GradientBoostingClassifier(l2_regularization=3.0), 3, False, marks=pytest.mark.slow
        ),
        pytest.param(
            GradientBoostingRegressor(monotonic_cst=[0, 0, 1, 0, 0]),
            0,
            False,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            GradientBoostingClassifier(max_features=2, random_state=0),
            2,
            True,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            GradientBoostingClassifier(max_leaf_nodes=7, max_depth=None, categorical_features=[4]),
            3,
            False,
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_async_boosting_matches_synchronous(model, n_classes, is_weighted, calls):
    (X, y), model = make_dataset(n_classes), clone(model).set_params(n_estimators=N_ITERATIONS)
    weight = np.linspace(0.001, 0.003, len(y)) if is_weighted else None
    with force_async_growth():
        actual = clone(model).fit(X, y, weight)
    expected = model.fit(X, y, weight)
    assert calls.count("start") == N_ITERATIONS * (3 if n_classes == 3 else 1)
    assert_same_model(actual, expected)


def test_long_fit_on_small_matrix_is_async_by_default(calls, monkeypatch):
    (X, y), model = make_dataset(3), GradientBoostingClassifier(n_estimators=22)
    expected = clone(model).fit(X, y)
    monkeypatch.setattr(splitter_selection, "MIN_ASYNC_ROWS", len(X))
    assert_same_model(model.fit(X, y), expected)
    assert calls.count("start") == 66


def test_async_boosting_finds_leaves_of_zero_weight_rows(calls):
    def check_predictions(index, partial_model, details):
        assert_array_equal(partial_model.predict(X), details["raw_predictions"][:, 0])

    (X, y), model = make_dataset(), GradientBoostingRegressor(n_estimators=N_ITERATIONS)
    weight = np.arange(len(y)) % 3 > 0
    with force_async_growth():
        actual = clone(model).fit(X, y, weight, monitor=check_predictions)
    assert calls.count("start") == N_ITERATIONS
    assert_same_model(actual, model.fit(X, y, weight))


@pytest.mark.slow
def test_weights_that_need_more_limbs_make_later_iterations_synchronous(calls):
    """The Poisson loss weights each row by its prediction, which falls fast where y is 0."""
    X, y = make_dataset()
    model = GradientBoostingRegressor(loss="poisson", n_estimators=20, learning_rate=1.0)
    counts, weight = (X[:, 2] > 0) * np.abs(y).round(), np.linspace(0.5, 2, len(y))
    with force_async_growth():
        actual = clone(model).fit(X, counts, weight)
    assert 1 < calls.count("start") < 20
    assert_same_model(actual, model.fit(X, counts, weight))


@pytest.mark.slow
def test_weights_that_stop_being_binary_keep_iterations_asynchronous(calls):
    """Only some samples have the one row whose weight is not 1."""
    (X, y), weight = make_dataset(), np.append(2.0, np.ones(199))
    model = GradientBoostingRegressor(n_estimators=12, subsample=0.5, random_state=0)
    with force_async_growth():
        actual = clone(model).fit(X, y, weight)
    assert calls.count("start") == 12
    assert {tree.tree_.weighted_n_node_samples[0] for tree in actual.estimators_.flat} == {100, 101}
    assert_same_model(actual, model.fit(X, y, weight))


def test_async_boosting_in_batches_of_scores_matches_synchronous(calls, monkeypatch):
    (X, y), model = make_dataset(3), GradientBoostingClassifier(n_estimators=N_ITERATIONS)
    expected = clone(model).fit(X, y)
    monkeypatch.setattr(raw_predictions, "CHUNK_ELEMENTS", len(y))  # one score per batch
    with force_async_growth():
        model.fit(X, y)
    assert calls == ["start"] * 3 * N_ITERATIONS + ["assemble"]
    assert_same_model(model, expected)


def test_async_boosting_on_unresolvable_targets_raises(calls):
    X, y = make_dataset()
    y = np.where(X[:, 0] > 1, 1e280, y * 1e-10)
    with force_async_growth(), pytest.raises(ValueError, match="exact splits in float64"):
        GradientBoostingRegressor(n_estimators=1, init="zero").fit(X, y)
    assert calls == ["start", "assemble"]


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_UNASSEMBLED_TREES", 2), ("MAX_UNASSEMBLED_ROWS", 400)]
)
def test_batch_assembly_overlaps_next_iteration(limit, value, calls, monkeypatch):
    monkeypatch.setattr(booster, limit, value)
    (X, y), model = make_dataset(), GradientBoostingRegressor(n_estimators=N_ITERATIONS)
    validation_set = {"X_val": X[::2], "y_val": y[::2]}
    with force_async_growth():
        actual = clone(model).fit(X, y, **validation_set)
    assert calls == ["start"] + ["start", "start", "assemble"] * 2 + ["start", "assemble"]
    assert_same_model(actual, model.fit(X, y, **validation_set))
    assert_array_equal(actual.validation_score_, model.validation_score_)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 50.0, "max_depth": 7},  # gradients from 1 down to 0
        pytest.param({"loss": "exponential"}, marks=pytest.mark.slow),
        pytest.param({"ccp_alpha": 1e-3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_async_leaf_hessians_match_synchronous(options):
    (X, y), model = make_dataset(2), GradientBoostingClassifier(n_estimators=30, **options)
    with force_async_growth():
        actual = clone(model).fit(X, y)
    assert_same_model(actual, model.fit(X, y))


def test_async_monitor_gets_assembled_iterations(calls):
    def check_iteration(index, partial_model, details):
        assert_array_equal(partial_model.predict(X), details["raw_predictions"][:, 0])
        assert partial_model.train_score_[-1] == details["train_score"]
        return index == 2

    X, y = make_dataset()
    with force_async_growth():
        actual = GradientBoostingRegressor().fit(X, y, monitor=check_iteration)
    assert calls == ["start", "assemble"] * 3
    assert_same_model(actual, GradientBoostingRegressor(n_estimators=3).fit(X, y))


@pytest.mark.slow
def test_rejected_async_tree_makes_later_iterations_synchronous(calls, monkeypatch):
    start_tree = AsyncDriver.start_tree

    def reject_third_tree(*args):
        pending = start_tree(*args)
        return None if calls.count("start") == 3 else pending

    monkeypatch.setattr(AsyncDriver, "start_tree", reject_third_tree)
    (X, y), model = make_dataset(), GradientBoostingRegressor(n_estimators=N_ITERATIONS)
    with force_async_growth():
        actual = clone(model).fit(X, y)
    assert calls == ["start"] * 3 + ["assemble"]
    assert_same_model(actual, model.fit(X, y))


@pytest.mark.parametrize("is_async", [True, False])
def test_fit_frees_grower_without_garbage_collector(is_async, calls, monkeypatch):
    references, initialize = [], TreeGrower.__init__

    def record_grower(self, *args, **kwargs):
        references.append(weakref.ref(self))
        initialize(self, *args, **kwargs)

    monkeypatch.setattr(TreeGrower, "__init__", record_grower)
    with force_async_growth() if is_async else override_strategy():
        gc.disable()
        try:
            model = GradientBoostingRegressor(n_estimators=2).fit(*make_dataset())
            growers = [reference() for reference in references]
        finally:
            gc.enable()
    assert (len(model), growers, bool(calls)) == (2, [None], is_async)
