"""Later parameters, warm starts and added members do not change a model's fitted members."""

import copy
import sys

import joblib
import numpy as np
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from jaxcart import (
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    load,
    save,
)
from tests.ensembles.tables import COUNTS, FRAME, PRICE, THREE, TWO, X, Y, get_members

MAX_FLOAT = np.finfo(np.float64).max


@pytest.mark.parametrize("rates", [(0.3, 0.03, 0.5), (0.0, 0.2, 0.0), (0.1, 0.0, 0.7)])
def test_iterations_keep_learning_rate_after_warm_start(rates):
    model, stages = GradientBoostingRegressor(warm_start=True), []
    for n_fits, rate in enumerate(rates, 1):
        model.set_params(n_estimators=2 * n_fits, learning_rate=rate).fit(X, Y)
        stages.append(model.predict(X))
    model.set_params(learning_rate=9.0)
    assert_array_equal(model.learning_rates_, np.repeat(rates, 2))
    assert_array_equal(list(model.staged_predict(X))[1::2], stages)
    expected = np.full(240, Y.mean())
    for member, rate in zip(model.estimators_[:, 0], np.repeat(rates, 2)):
        step = DecisionTreeRegressor(max_depth=3).fit(X, Y - expected).predict(X)
        assert_allclose(member.predict(X), step, atol=1e-12)
        expected += rate * step
    assert_allclose(model.predict(X), expected, atol=1e-12)
    assert_allclose(model.to_sklearn().predict(X), expected, atol=1e-12)
    assert_allclose(model.to_jax()(X), expected, atol=1e-5)
    assert_allclose(model.train_score_[-1], np.mean((Y - expected) ** 2))


def test_classifier_warm_start_with_other_loss_raises():
    model = GradientBoostingClassifier(n_estimators=3, warm_start=True).fit(X, TWO)
    expected = model.predict_proba(X)
    model.set_params(loss="exponential", learning_rate=1.0, n_estimators=5, init="zero")
    with pytest.raises(ValueError, match="cannot change loss from 'log_loss'"):
        model.fit(X, TWO)
    assert_array_equal(model.predict_proba(X), expected)
    assert_allclose(model.to_jax().predict_proba(X), expected, atol=1e-6)


def test_oob_improvement_after_loss_change_uses_new_loss():
    model = GradientBoostingRegressor(
        n_estimators=2, subsample=0.5, warm_start=True, random_state=0
    )
    model.fit(X, 100 * Y).set_params(n_estimators=3, loss="absolute_error").fit(X, 100 * Y)
    assert 0 < model.oob_improvement_[2] < model.oob_scores_[2] / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameters", "weight", "n_initial_rows"),
    [({"max_samples": 0.3}, None, 240), ({}, COUNTS + 9, 240), ({}, None, 200)],
    ids=["smaller samples", "other weights", "more rows"],
)
def test_members_keep_samples_after_warm_start(parameters, weight, n_initial_rows):
    forest = RandomForestRegressor(30, warm_start=True, random_state=0)
    samples = forest.fit(X[:n_initial_rows], Y[:n_initial_rows]).estimators_samples_
    forest.set_params(n_estimators=35, oob_score=True, **parameters).fit(X, Y, weight)
    assert_array_equal(forest.estimators_samples_[:30], samples)
    is_out_of_bag = np.array(
        [~np.isin(np.arange(240), rows) for rows in forest.estimators_samples_]
    )
    expected = np.average([member.predict(X) for member in forest], axis=0, weights=is_out_of_bag)
    assert_allclose(forest.oob_prediction_, expected)


@pytest.mark.parametrize("rows", [np.arange(240)[::-1], np.arange(200), np.arange(40, 240)])
def test_oob_score_with_warm_start_on_other_rows_raises(rows):
    forest = RandomForestRegressor(3, warm_start=True, random_state=0).fit(X, Y)
    with pytest.raises(ValueError, match="grown on other rows"):
        forest.set_params(n_estimators=5, oob_score=True).fit(X[rows], Y[rows])
    assert len(forest) == 3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [RandomForestRegressor, GradientBoostingRegressor])
def test_warm_start_learns_new_categories_and_keeps_old_leaves(model_type, tmp_path):
    is_old = FRAME["shape"].isin(["b", "c", "e"]) & (FRAME["colour"] != "blue")
    model = model_type(n_estimators=4, warm_start=True, random_state=0).fit(
        FRAME[is_old], PRICE[is_old]
    )
    leaves = model.apply(FRAME)
    model.set_params(n_estimators=30).fit(FRAME, PRICE)
    assert_array_equal(model.apply(FRAME)[:, :4], leaves)
    assert model.schema_ == clone(model).set_params(n_estimators=1).fit(FRAME, PRICE).schema_
    blue, missing = (model.predict(FRAME.assign(colour=c)).mean() for c in ("blue", None))
    assert blue - missing > 3
    save(model, tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict(FRAME), model.predict(FRAME))


@pytest.mark.parametrize(
    ("model_type", "attribute"),
    [
        (RandomForestRegressor, "estimators_samples_"),
        (GradientBoostingRegressor, "learning_rates_"),
    ],
)
def test_refitted_member_loses_ensemble_attributes(model_type, attribute):
    model = model_type(n_estimators=2).fit(X, Y)
    member = get_members(model)[0].fit(X[:50], Y[:50])
    assert vars(member).keys() == vars(clone(member).fit(X[:50], Y[:50])).keys()
    with pytest.raises(ValueError, match="estimators_ holds a tree that"):
        getattr(model, attribute)


@pytest.mark.parametrize(("write_model", "read_model"), [(joblib.dump, joblib.load), (save, load)])
def test_shared_weights_are_stored_once(write_model, read_model, tmp_path):
    def measure_file_size(weight):
        forest = RandomForestRegressor(10, max_depth=1, warm_start=True, random_state=0).fit(X, Y)
        forest.set_params(n_estimators=30).fit(X, Y, weight)
        forest.set_params(n_estimators=50).fit(X, Y, None if weight is None else weight[::-1])
        write_model(forest, tmp_path / "forest")
        for restored in read_model(tmp_path / "forest"), copy.copy(forest):
            assert all(
                map(np.array_equal, restored.estimators_samples_, forest.estimators_samples_)
            )
            assert vars(restored).keys() == vars(forest).keys()
        return (tmp_path / "forest").stat().st_size

    assert measure_file_size(COUNTS) - measure_file_size(None) < 5 * COUNTS.nbytes


def test_concatenated_forests_keep_samples():
    first = RandomForestRegressor(2, random_state=0).fit(X, Y)
    second = RandomForestRegressor(2, random_state=0).fit(X[:100], Y[:100])
    samples = first.estimators_samples_ + second.estimators_samples_
    expected = (first.predict(X) + second.predict(X)) / 2
    first.estimators_ += second.estimators_
    assert_allclose(first.predict(X), expected)
    assert all(map(np.array_equal, first.estimators_samples_, samples))


@pytest.mark.parametrize("model_type", [RandomForestRegressor, GradientBoostingRegressor])
def test_members_with_other_categories_or_columns_raise(model_type):
    def fit_model(frame):
        return model_type(n_estimators=2).fit(frame, PRICE)

    others = {
        "levels": fit_model(FRAME.replace({"colour": {"red": "pink"}})),
        "column names": fit_model(FRAME.rename(columns={"colour": "hue"})),
    }
    for difference, other in others.items():
        model = fit_model(FRAME)
        model.estimators_ = np.concatenate([model.estimators_, other.estimators_])
        with pytest.raises(ValueError, match=f"Tree 2 of estimators_ has other {difference}"):
            model.predict(FRAME)
        with pytest.raises(ValueError, match=difference):
            model.to_jax()


def test_sklearn_tree_as_member_raises():
    forest = RandomForestRegressor(2).fit(X, Y)
    forest.estimators_.append(sklearn.tree.DecisionTreeRegressor().fit(X, Y))
    with pytest.raises(TypeError, match="tree 2 of estimators_; got scikit-learn's"):
        forest.predict(X)


def test_members_with_other_classes_raise():
    forest = RandomForestClassifier(2).fit(X, THREE)
    forest.estimators_ += clone(forest).fit(X, THREE + 1).estimators_
    with pytest.raises(ValueError, match="other classes"):
        forest.predict(X)


@pytest.mark.slow
@pytest.mark.parametrize("value", [1e308, -MAX_FLOAT, 1e-310])
def test_forest_predicts_extreme_targets(value):
    forest = RandomForestRegressor(35, oob_score=lambda *_: 0, random_state=0)
    forest.fit(X, np.full(240, value))
    assert_allclose(forest.predict(X), value, rtol=1e-12)
    assert_allclose(forest.oob_prediction_, value, rtol=1e-12)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber"])
def test_boosting_near_max_float_scales_exactly(loss):
    y = np.where(X[:, 0] > np.median(X[:, 0]), 1.5, -1.5)
    model = GradientBoostingRegressor(loss=loss, n_estimators=10)
    expected = model.fit(X, y).predict(X) * 2.0**1023
    assert_array_equal(model.fit(X, y * 2.0**1023).predict(X), expected)
    assert_array_equal(list(model.staged_predict(X))[-1], expected)


def test_early_stopping_with_infinite_loss_raises():
    with pytest.raises(ValueError, match="validation loss overflowed"):
        GradientBoostingRegressor(n_iter_no_change=2).fit(X, Y * 1e200)


def test_monitor_has_constant_cost_and_immutable_models():
    event_counts, models = [0], []

    def count_event(*_):
        event_counts[-1] += 1
        return count_event

    def record_model(index, model, details):
        event_counts.append(0)
        models.append(model)

    model, previous = GradientBoostingRegressor(n_estimators=60, max_depth=1), sys.gettrace()
    clone(model).set_params(n_estimators=1).fit(X, Y)
    sys.settrace(count_event)  # counts the executed lines and calls of Python code
    try:
        model.fit(X, Y, monitor=record_model)
    finally:
        sys.settrace(previous)
    assert np.median(event_counts[50:59]) <= np.median(event_counts[2:11]) + 10
    assert np.shares_memory(models[40].estimators_, models[50].estimators_)
    assert_array_equal(models[4].train_score_, model.train_score_[:5])
    assert_array_equal(models[4].predict(X), list(model.staged_predict(X))[4])
