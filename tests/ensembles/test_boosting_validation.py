"""Boosting with `X_val`: its scores, the best round, early stopping and invalid validation sets."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import huber
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxcart import GradientBoostingClassifier, GradientBoostingRegressor, load, save
from jaxcart.ensembles.boosting.gradient_trees import LeafFinder
from jaxcart.testing import audit
from tests.ensembles.tables import (
    COUNTS,
    FRAME,
    PRICE,
    THREE,
    VISITS,
    X,
    Y,
    assert_same_members,
    mark_slow,
)

TRAIN, VALID = slice(0, 160), slice(160, None)
OVERFITTING = {"n_estimators": 30, "learning_rate": 0.5}


def fit_with_validation(model, y=Y, features=X, **kwargs):
    """Return a clone of `model` that is fitted on the rows `TRAIN` and validated on `VALID`."""
    validation_set = {"X_val": features[VALID], "y_val": y[VALID]} | kwargs
    return clone(model).fit(features[TRAIN], y[TRAIN], **validation_set)


@pytest.mark.parametrize(
    ("model", "features", "y", "compute_loss"),
    [
        (GradientBoostingRegressor(), X, Y, mean_squared_error),
        (GradientBoostingRegressor(init=LinearRegression()), X, Y, mean_squared_error),
        (GradientBoostingRegressor(subsample=0.7, random_state=0), X, Y, mean_squared_error),
        (GradientBoostingClassifier(), X, np.array(list("cab"))[THREE], log_loss),
        mark_slow(GradientBoostingRegressor(loss="poisson"), X, VISITS, mean_poisson_deviance),
        mark_slow(GradientBoostingRegressor(), FRAME, PRICE + Y, mean_squared_error),
    ],
    ids=["squared", "init", "subsample", "classes", "poisson", "frame"],
)
def test_validation_set_truncates_model_to_best_round(model, features, y, compute_loss):
    model = clone(model).set_params(**OVERFITTING)
    full = clone(model).fit(features[TRAIN], y[TRAIN])
    stages = getattr(full, "staged_predict_proba", full.staged_predict)(features[VALID])
    losses = [compute_loss(y[VALID], stage, sample_weight=COUNTS[VALID]) for stage in stages]
    actual = fit_with_validation(model, y, features, sample_weight_val=COUNTS[VALID])
    assert_allclose(actual.validation_score_[1:], np.negative(losses))
    best = actual.best_iteration_
    assert best == actual.n_estimators_ == np.argmin(losses) + 1 < 30
    for name in {"train_score_", "oob_scores_", "oob_improvement_"} & vars(full).keys():
        assert_array_equal(getattr(actual, name), getattr(full, name)[:best])
    full.estimators_ = full.estimators_[:best]
    assert_same_members(actual, full)


def test_first_validation_score_is_loss_of_baseline():
    model = fit_with_validation(GradientBoostingRegressor(n_estimators=2))
    assert_allclose(model.validation_score_[0], -np.mean((Y[VALID] - Y[TRAIN].mean()) ** 2))


@pytest.mark.parametrize("n_iter_no_change", [1, 4])
def test_early_stopping_ends_n_iter_no_change_rounds_after_best(n_iter_no_change):
    model = GradientBoostingRegressor(n_iter_no_change=n_iter_no_change, tol=0, **OVERFITTING)
    model = fit_with_validation(model)
    assert len(model.validation_score_) - 1 == model.best_iteration_ + n_iter_no_change < 30
    assert model.estimators_[0, 0].tree_.n_node_samples[0] == 160
    assert audit(model, X[TRAIN], Y[TRAIN]).n_trees == model.best_iteration_
    model = fit_with_validation(model.set_params(tol=1e9))
    assert len(model.validation_score_) - 1 == n_iter_no_change


def test_no_improving_round_keeps_first_round():
    model = fit_with_validation(GradientBoostingRegressor(n_estimators=4), y_val=-Y[VALID])
    assert model.validation_score_.argmax() == 0
    assert model.best_iteration_ == model.n_estimators_ == 1


def test_warm_start_keeps_earlier_rounds_and_scores():
    single = fit_with_validation(GradientBoostingRegressor(n_estimators=8))
    model = fit_with_validation(GradientBoostingRegressor(n_estimators=3, warm_start=True))
    model.set_params(n_estimators=8).fit(X[TRAIN], Y[TRAIN], X_val=X[VALID], y_val=Y[VALID])
    assert_array_equal(model.validation_score_, single.validation_score_)
    model.set_params(n_estimators=12).fit(X[TRAIN], Y[TRAIN], X_val=X[VALID], y_val=-Y[VALID])
    assert (model.best_iteration_, len(model.validation_score_)) == (8, 13)
    assert_same_members(model, single)
    model.fit(X[TRAIN], Y[TRAIN])
    assert (model.best_iteration_, len(model.validation_score_), len(model)) == (None, 0, 12)


def test_validation_fraction_records_scores_and_keeps_all_rounds():
    model = GradientBoostingRegressor(n_iter_no_change=3, random_state=0, **OVERFITTING)
    losses = []
    model.fit(X, Y, monitor=lambda _, __, details: losses.append(details["validation_score"]))
    assert_array_equal(model.validation_score_[1:], np.negative(losses))
    assert model.best_iteration_ == np.argmin(losses) + 1 < model.n_estimators_ == len(losses)


def test_huber_validation_loss_has_one_threshold():
    model = GradientBoostingRegressor(loss="huber", alpha=0.51, n_estimators=5)
    distances = abs(Y[TRAIN] - np.median(Y[TRAIN]))
    delta = np.quantile(distances, 0.51, method="inverted_cdf")
    stages = clone(model).fit(X[TRAIN], Y[TRAIN]).staged_predict(X[VALID])
    expected = [-huber(delta, Y[VALID] - stage).mean() for stage in stages]
    assert_allclose(fit_with_validation(model).validation_score_[1:], expected)


def test_validation_set_traverses_each_tree_once(monkeypatch):
    traversed, find_leaves = [], LeafFinder.find_leaves

    def record_trees(self, trees):
        leaves = find_leaves(self, trees)
        traversed.extend(tree for tree in trees if len(leaves[0]) == 80)
        return leaves

    monkeypatch.setattr(LeafFinder, "find_leaves", record_trees)
    fit_with_validation(GradientBoostingRegressor(n_estimators=5))
    assert len(traversed) == len(set(traversed)) == 5


def test_validation_labels_may_lack_classes():
    rows = np.flatnonzero(THREE[VALID] == 2) + 160
    model = GradientBoostingClassifier(n_estimators=1)
    model = fit_with_validation(model, THREE, X_val=X[rows], y_val=THREE[rows])
    assert_allclose(model.validation_score_[1], model.predict_log_proba(X[rows])[:, 2].mean())


@pytest.mark.slow
def test_sparse_or_accelerator_validation_matches_dense_cpu(data_parallel):
    model = GradientBoostingRegressor(n_estimators=5)
    expected = fit_with_validation(model).validation_score_
    actual = fit_with_validation(model, X_val=sparse.csr_array(X[VALID]))
    assert_array_equal(actual.validation_score_, expected)
    data_parallel()
    assert_array_equal(fit_with_validation(model).validation_score_, expected)


def test_pipeline_transforms_and_routes_validation_set(tmp_path):
    model = GradientBoostingRegressor(**OVERFITTING)
    expected = fit_with_validation(model)
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(X_val=True, y_val=True)
        pipeline = make_pipeline(StandardScaler(), model, transform_input=["X_val"])
        pipeline.fit(X[TRAIN], Y[TRAIN], X_val=X[VALID], y_val=Y[VALID])
    save(model, tmp_path / "model")
    restored = load(tmp_path / "model")
    assert_allclose(restored.validation_score_, expected.validation_score_)
    assert (restored.best_iteration_, restored.has_validation_set_) == (len(expected), True)


@pytest.mark.parametrize(
    ("y", "arguments", "message"),
    [
        (Y, {"y_val": None}, "got y_val=None"),
        (Y, {"X_val": None}, "got X_val=None"),
        (Y, {"X_val": None, "y_val": None, "sample_weight_val": COUNTS}, "got X_val=None"),
        (Y, {"X_val": X[VALID, :4]}, "X_val.*4 features"),
        (Y, {"y_val": Y}, "y_val.*80 rows"),
        (Y, {"y_val": Y[VALID] * np.nan}, "y_val.*NaN"),
        (Y, {"y_val": X[VALID]}, r"y_val must have one output; got shape \(80, 5\)"),
        (Y, {"sample_weight_val": -np.ones(80)}, "sample_weight_val.*-1"),
        (Y * 1e200, {}, "validation loss overflowed in round 1"),
        (Y * 1e-200, {}, "validation loss underflows"),
        (THREE, {"y_val": THREE[VALID] + 1}, r"classes of y; got \[3\]"),
    ],
)
def test_invalid_validation_set_raises(y, arguments, message):
    model_type = GradientBoostingClassifier if y is THREE else GradientBoostingRegressor
    with pytest.raises(ValueError, match=message):
        fit_with_validation(model_type(n_estimators=2), y, **arguments)
