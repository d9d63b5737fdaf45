"""Gradient boosting: agreement with scikit-learn, warm starts, subsampling and early stopping."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, mean_pinball_loss, r2_score

from jaxcart import GradientBoostingClassifier, GradientBoostingRegressor, batched_r2
from jaxcart.ensembles.boosting.replay import replay_boosting
from tests.ensembles.tables import COUNTS, THREE, TWO, X, Y, assert_same_members

LOSSES = [
    *(
        (GradientBoostingRegressor(n_estimators=8, loss=loss), Y)
        for loss in ["squared_error", "absolute_error", "huber", "quantile"]
    ),
    (GradientBoostingClassifier(n_estimators=8), TWO),
    (GradientBoostingClassifier(n_estimators=8, loss="exponential"), TWO),
    (GradientBoostingClassifier(n_estimators=8), THREE),
]
for_each_loss = pytest.mark.parametrize(
    ("model", "y"), LOSSES, ids=[f"{model.loss}-{len(set(y))}" for model, y in LOSSES]
)


def predict_scores(model):
    """Return the raw predictions of `model` for `X`."""
    return getattr(model, "decision_function", model.predict)(X)


def create_sklearn_model(model):
    """Return scikit-learn's unfitted estimator with the parameters of `model`."""
    names = "loss", "init", "n_estimators", "max_depth", "min_samples_leaf", "learning_rate"
    return getattr(ensemble, type(model).__name__)(**{name: getattr(model, name) for name in names})


@for_each_loss
def test_each_loss_matches_sklearn(model, y):
    """Random real weights prevent ties, both between splits and in quantiles."""
    weight = np.random.default_rng(1).uniform(1, 2, 240)
    actual = clone(model).set_params(min_samples_leaf=10, max_depth=2).fit(X, y, weight)
    expected = create_sklearn_model(actual).fit(X, y, weight)
    assert_allclose(predict_scores(actual), predict_scores(expected), atol=1e-10)
    assert_allclose(actual.train_score_, expected.train_score_)
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-10)
    assert_array_equal(actual.apply(X), expected.apply(X))
    if y is not Y:
        assert_allclose(actual.predict_proba(X), expected.predict_proba(X))
        assert_allclose(actual.predict_log_proba(X), expected.predict_log_proba(X))
        assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (GradientBoostingRegressor(init=LinearRegression()), Y),
        (GradientBoostingRegressor(init="zero"), Y),
        (GradientBoostingClassifier(init=LogisticRegression()), TWO),
        (GradientBoostingClassifier(init=LogisticRegression()), THREE),
    ],
)
def test_init_matches_sklearn(model, y):
    actual = clone(model).set_params(n_estimators=4, min_samples_leaf=10).fit(X, y)
    assert_allclose(
        predict_scores(actual),
        predict_scores(clone(create_sklearn_model(actual)).fit(X, y)),
        atol=1e-3,
    )
    assert not hasattr(actual.init, "coef_")


@for_each_loss
def test_integer_weights_match_shuffled_duplicate_rows(model, y):
    counts = np.minimum(COUNTS, 2).astype(int) * (np.arange(240) < 190)
    rows = np.random.default_rng(2).permutation(np.repeat(np.arange(240), counts))
    repeated = predict_scores(clone(model).fit(X[rows], y[rows]))
    assert_allclose(predict_scores(clone(model).fit(X, y, counts)), repeated, atol=1e-12)
    assert_allclose(predict_scores(clone(model).fit(X, y, counts * 1e-7)), repeated, atol=1e-12)


@for_each_loss
def test_warm_start_and_stages_match_single_fit(model, y):
    single_fit = clone(model).set_params(subsample=0.6, random_state=0).fit(X, y)
    warm_started = clone(single_fit).set_params(n_estimators=3, warm_start=True).fit(X, y)
    stages = list(getattr(single_fit, "staged_decision_function", single_fit.staged_predict)(X))
    assert len(stages) == 8
    assert_array_equal(stages[2].squeeze(), predict_scores(warm_started))
    assert_array_equal(stages[-1].squeeze(), predict_scores(single_fit))
    assert_same_members(warm_started.set_params(n_estimators=8).fit(X, y), single_fit)
    for name in "train_score_", "oob_scores_", "oob_improvement_", "oob_score_":
        assert_array_equal(getattr(warm_started, name), getattr(single_fit, name))


def test_batched_r2_of_stages_matches_train_score():
    model = GradientBoostingRegressor(n_estimators=12).fit(X, Y)
    curve = batched_r2(Y, np.stack(list(model.staged_predict(X))))
    assert_allclose(curve, 1 - model.train_score_ / Y.var())
    assert (np.diff(curve) > 0).all()
    assert_allclose(curve[-1], [model.score(X, Y), r2_score(Y, model.predict(X))])


def test_staged_probabilities_match_train_score(monkeypatch):
    monkeypatch.setattr("jaxcart.tree.ensemble_predictor.MAX_BATCH_LEAVES", 1000)  # 4 trees
    labels = np.array(["low", "middle", "top"])[THREE]
    model = GradientBoostingClassifier(n_estimators=5).fit(X, labels)
    losses = [log_loss(labels, proba) for proba in model.staged_predict_proba(X)]
    assert_allclose(losses, model.train_score_)
    assert_array_equal(list(model.staged_predict(X))[-1], model.predict(X))


def test_quantile_loss_coverage_matches_alpha():
    for alpha in 0.1, 0.8:
        model = GradientBoostingRegressor(loss="quantile", alpha=alpha, n_estimators=30).fit(X, Y)
        assert np.mean(model.predict(X) >= Y) == pytest.approx(alpha, abs=0.05)
        assert_allclose(model.train_score_[-1], mean_pinball_loss(Y, model.predict(X), alpha=alpha))


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_predictions_scale_exactly_with_y(loss):
    model = GradientBoostingRegressor(loss=loss, n_estimators=5)
    expected = model.fit(X, Y).predict(X)
    for scale in 2.0**-700, 2.0**700:
        assert_array_equal(model.fit(X, Y * scale).predict(X), expected * scale)
    assert_array_equal(model.fit(X, np.full(240, 0.1)).predict(X), 0.1)


def test_in_bag_and_out_of_bag_losses_sum_to_total():
    model = GradientBoostingRegressor(n_estimators=5, subsample=0.25, random_state=0).fit(X, Y)
    assert {member.tree_.n_node_samples[0] for member in model.estimators_[:, 0]} == {60}
    errors = [np.mean((Y - stage) ** 2) for stage in model.staged_predict(X)]
    assert_allclose(model.train_score_ / 4 + model.oob_scores_ * 3 / 4, errors)
    assert_allclose(model.oob_improvement_[1:], -np.diff(model.oob_scores_))
    assert 0 < model.oob_improvement_[0] < model.oob_scores_[0] / 4
    other = clone(model).set_params(random_state=1).fit(X, Y)
    assert not np.array_equal(other.predict(X), model.predict(X))
    assert not hasattr(model.set_params(subsample=1.0).fit(X, Y), "oob_scores_")


@pytest.mark.parametrize(("model", "y"), [LOSSES[0], LOSSES[-1]])
def test_early_stopping_stops_at_first_stalled_iteration(model, y):
    model = clone(model).set_params(n_estimators=200, learning_rate=0.5, random_state=0)
    model.set_params(n_iter_no_change=3, validation_fraction=0.25)
    losses = []
    model.fit(X, y, monitor=lambda _, __, details: losses.append(details["validation_score"]))
    assert model.estimators_[0, 0].tree_.n_node_samples[0] == 180
    assert 3 < model.n_estimators_ == len(model.train_score_) == len(losses) < 50
    is_stalled = [losses[i] + model.tol >= max(losses[i - 3 : i]) for i in range(3, len(losses))]
    assert is_stalled == [False] * (len(is_stalled) - 1) + [True]
    assert model.set_params(tol=100.0).fit(X, y).n_estimators_ == 4


def test_monitor_gets_partial_model_and_stops_fit():
    calls = []

    def check_iteration(index, model, details):
        assert_array_equal(model.predict(X), details["raw_predictions"][:, 0])
        calls.append((index, model.n_estimators_))
        return index == 2

    assert GradientBoostingRegressor().fit(X, Y, monitor=check_iteration).n_estimators_ == 3
    assert calls == [(0, 1), (1, 2), (2, 3)]


@for_each_loss
def test_replayed_gradients_reproduce_members(model, y):
    model = clone(model).set_params(n_estimators=3, subsample=0.5, n_iter_no_change=9)
    model.set_params(random_state=0).fit(X, y, COUNTS)
    iterations = list(replay_boosting(model, X, y, COUNTS).iterations)
    assert len(iterations) == 3
    for members, _, negative_gradients, _, weight in iterations:
        for member, targets in zip(members, negative_gradients, strict=True):
            refitted = clone(member).fit(X, targets, weight)
            assert_array_equal(refitted.tree_.threshold, member.tree_.threshold)


def test_replay_ignores_parameters_set_after_fit():
    model = GradientBoostingRegressor(n_estimators=3, warm_start=True).fit(X, Y)
    stages = [np.full(len(Y), model.baseline_[0]), *model.staged_predict(X)][:3]
    model.set_params(n_estimators=1, loss="absolute_error", learning_rate=0.7)
    for stage, iteration in zip(stages, replay_boosting(model, X, Y).iterations, strict=True):
        assert_array_equal(iteration.raw_predictions[0], stage)
        assert_array_equal(iteration.negative_gradients[0], Y - stage)


def test_separable_classes_give_finite_log_proba():
    model = GradientBoostingClassifier(n_estimators=30, learning_rate=50.0).fit(X, X[:, 0] > 0)
    assert np.isfinite(model.predict_log_proba(X)).all()
    assert_array_equal(model.predict(X), X[:, 0] > 0)


@pytest.mark.parametrize(
    ("model", "y", "weight", "message"),
    [
        (GradientBoostingRegressor(learning_rate=1e200), 1e200 * Y, None, "overflowed.*learning_"),
        (GradientBoostingRegressor(subsample=0), Y, None, "subsample"),
        (GradientBoostingRegressor(alpha=1.0), Y, None, "alpha"),
        (GradientBoostingRegressor(loss="log_loss"), Y, None, "loss"),
        (GradientBoostingRegressor(), np.stack([Y, Y], axis=1), None, "y should be a 1d"),
        (GradientBoostingClassifier(init=LinearRegression()), TWO, None, "init"),
        (GradientBoostingClassifier(loss="exponential"), THREE, None, "needs 2 classes"),
        (GradientBoostingClassifier(), TWO, TWO, "only 1 class"),
        (GradientBoostingClassifier(n_iter_no_change=2), np.arange(240) == 0, None, "validation_"),
    ],
)
def test_invalid_input_raises_and_leaves_model_unfitted(model, y, weight, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, weight)
    assert not model.__sklearn_is_fitted__()


@pytest.mark.parametrize("y", [TWO, THREE], ids=["two", "three"])
def test_last_class_wins_only_beyond_tie_tolerance(y):
    model = GradientBoostingClassifier(n_estimators=1, learning_rate=0.0).fit(X, y)
    for lead, expected_index in (-1, 0), (0, 0), (1e-14, 0), (1e-10, -1), (1e-8, -1), (900, -1):
        model.baseline_ = np.append(np.zeros(len(model.baseline_) - 1), lead)
        assert_array_equal(model.predict(X), model.classes_[expected_index])
