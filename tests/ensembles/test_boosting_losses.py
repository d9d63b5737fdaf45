"""Every loss converges: no iteration increases it, and frequent targets do not stall it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import huber, log_expit, log_softmax
from sklearn.base import clone
from sklearn.dummy import DummyClassifier

from jaxcart import GradientBoostingClassifier, GradientBoostingRegressor
from jaxcart.ensembles.boosting import booster, raw_predictions
from jaxcart.ensembles.boosting.losses import BinomialLoss
from jaxcart.ensembles.boosting.replay import replay_boosting
from jaxcart.testing import audit
from tests.ensembles.tables import COUNTS, RARE, THREE, TWO, X, Y, assert_same_members, mark_slow

REGRESSION_LOSSES = ["squared_error", "absolute_error", "quantile", "huber"]
CLASS_COUNTS = {"log_loss": 2, "exponential": 2, "multiclass": 4}


def make_problem(loss, seed, is_weighted):
    """Return `X`, `y` and weights, with rare classes or with frequent and outlying targets."""
    generator = np.random.default_rng(seed)
    features = generator.integers(0, generator.choice([2, 5, 50]), (60, 5)).astype(float)
    weight = 10 ** generator.uniform(-3, 3, 60) if is_weighted else np.ones(60)
    signal = features[:, 0] / features.max() + generator.standard_cauchy(60) / 9
    if loss in REGRESSION_LOSSES:
        return features, signal.clip(np.quantile(signal, generator.choice([0, 0.6, 0.95]))), weight
    rare_counts = generator.integers(1, 8, CLASS_COUNTS[loss] - 1)
    return (
        features,
        np.searchsorted(rare_counts.cumsum(), signal.argsort().argsort(), "right"),
        weight,
    )


def compute_losses(loss, y, raw_scores, delta):
    """Return each row's loss for `raw_scores` of shape (n_scores, n_rows)."""
    residuals, margins = y - raw_scores[0], (2 * y - 1) * raw_scores[0]
    return {
        "squared_error": lambda: residuals**2,
        "absolute_error": lambda: abs(residuals),
        "quantile": lambda: np.maximum(0.9 * residuals, -0.1 * residuals),
        "huber": lambda: huber(delta, residuals),
        "log_loss": lambda: -log_expit(margins),
        "exponential": lambda: np.exp(-margins),
        "multiclass": lambda: -log_softmax(raw_scores, axis=0)[y, np.arange(len(y))],
    }[loss]()


@pytest.mark.parametrize(
    "loss",
    [
        "squared_error",
        "huber",
        "log_loss",
        *map(mark_slow, ["absolute_error", "quantile", "exponential", "multiclass"]),
    ],
)
@settings(max_examples=settings().max_examples // 2)
@given(
    seed=st.integers(0, 10**6),
    learning_rate=st.sampled_from([0.1, 0.5, 1.0, 1.7, 5.0]),
    subsample=st.sampled_from([1.0, 0.6]),
    is_weighted=st.booleans(),
)
def test_iteration_never_increases_in_bag_loss(loss, seed, learning_rate, subsample, is_weighted):
    features, y, weight = make_problem(loss, seed, is_weighted)
    model_type = (
        GradientBoostingRegressor if loss in REGRESSION_LOSSES else GradientBoostingClassifier
    )
    model = model_type(
        n_estimators=5, max_depth=2, learning_rate=learning_rate, subsample=subsample
    )
    model.set_params(loss=loss.replace("multiclass", "log_loss"), random_state=seed)
    model.fit(features, y, weight)
    stages = getattr(model, "staged_decision_function", model.staged_predict)(features)
    iterations = replay_boosting(model, features, y, weight).iterations
    for stage, (_, raw_scores, gradients, in_bag, _) in zip(stages, iterations, strict=True):
        delta = abs(gradients).max()  # the Huber gradient is clipped there
        before, after = (
            in_bag @ compute_losses(loss, y, scores, delta) / in_bag.sum()
            for scores in (raw_scores, stage.reshape(len(y), -1).T)
        )
        assert after <= before * (1 + 1e-10) + 1e-15
    if seed % 2:
        audit(model, features, y, weight)


@pytest.mark.parametrize("learning_rate", [0.1, 1.0])
@pytest.mark.parametrize(
    "counts",
    [
        [[1e5, 1], [5, 5]],
        [[1e7, 1], [1, 99]],
        mark_slow([[1e5, 1e5, 0], [6, 0, 4]]),
        mark_slow([[1e6, 1, 1, 1], [1, 5, 3, 1]]),
    ],
    ids=str,
)
def test_rare_class_probabilities_converge_to_frequencies(counts, learning_rate):
    """`counts` holds the weight of each class in each of two groups of rows."""
    groups, y = np.indices(np.shape(counts)).reshape(2, -1)
    model = GradientBoostingClassifier(learning_rate=learning_rate)
    model.fit(groups[:, None], y, np.ravel(counts))
    expected = counts / np.sum(counts, axis=1, keepdims=True)
    assert_allclose(model.predict_proba([[0], [1]]), expected, atol=0.01)


@pytest.mark.parametrize("y", [TWO, THREE])
def test_saturated_initial_probabilities_recover(y):
    model = GradientBoostingClassifier(init=DummyClassifier(strategy="most_frequent"))
    assert model.set_params(n_estimators=20, learning_rate=0.5).fit(X, y).score(X, y) > 0.85


@pytest.mark.parametrize("y", [TWO, THREE, Y])
def test_safeguard_keeps_steps_that_decrease_loss(y, monkeypatch):
    model = GradientBoostingRegressor(loss="huber") if y is Y else GradientBoostingClassifier()
    safeguarded = clone(model.set_params(n_estimators=10, learning_rate=0.5)).fit(X, y)
    monkeypatch.setattr(booster, "safeguard_leaves", lambda loss, leaves, *_: leaves.step)
    monkeypatch.setattr(booster, "safeguard_iteration", lambda loss, leaves, values, *_: values)
    assert_same_members(safeguarded, model.fit(X, y))


@pytest.mark.parametrize(
    ("loss", "alpha"),
    [("absolute_error", 0.5), ("quantile", 0.02), ("quantile", 0.9), ("huber", 0.9)],
)
@pytest.mark.parametrize(
    ("values", "counts"),
    [
        ([0, 100], [95, 5]),
        ([0, -100], [70, 30]),
        ([7, 107, 207], [70, 25, 5]),
        ([-100, 0, 100, 200], [4, 92, 2, 2]),
    ],
    ids=str,
)
def test_frequent_targets_are_all_learned(loss, alpha, values, counts):
    features, y = np.arange(100.0)[:, None], np.repeat(values, counts)
    model = GradientBoostingRegressor(loss=loss, alpha=alpha, learning_rate=0.3, n_estimators=30)
    assert_allclose(model.fit(features, y).predict(features), y, atol=1)


@pytest.mark.parametrize("loss", REGRESSION_LOSSES[1:])
def test_frequent_targets_fit_invariant_to_copies_and_scale(loss):
    y, counts = (Y - 3).clip(0), np.minimum(COUNTS, 2).astype(int) * (np.arange(240) < 190)
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(240), counts))
    model = GradientBoostingRegressor(loss=loss, n_estimators=8)
    expected = model.fit(X[rows], y[rows]).predict(X)
    assert np.ptp(expected) > 0
    assert_allclose(model.fit(X, y, counts * 1e-7).predict(X), expected, atol=1e-12)
    assert_array_equal(model.fit(X[rows], y[rows] * 2.0**-300).predict(X), expected * 2.0**-300)


def make_zero_inflated_problem():
    """Return `X` and `y` with a 0.1 quantile of 10 in the last 40 rows, and of 0 in the others.

    The stump that fits the gradients best splits at row 100, which leaves zeros on both sides.
    """
    index = np.arange(200.0)
    return index[:, None], 10.0 * ((index >= 160) | (index >= 100) & (index % 3 > 0))


@pytest.mark.parametrize(("alpha", "sign"), [(0.1, 1), (0.9, -1)])
def test_quantile_after_zero_tree_finds_other_splits(alpha, sign):
    features, y = make_zero_inflated_problem()
    model = GradientBoostingRegressor(loss="quantile", alpha=alpha, max_depth=1, learning_rate=0.7)
    model.set_params(n_estimators=25).fit(features, sign * y)
    first_tree = model.estimators_[0, 0].tree_
    assert not first_tree.value[first_tree.is_leaf].any()
    assert_allclose(model.predict(features), sign * 10.0 * (np.arange(200) >= 160), atol=0.1)
    audit(model, features, sign * y)


@pytest.mark.parametrize(
    ("loss", "subsample"), [("quantile", 1.0), ("quantile", 0.8), ("absolute_error", 1.0)]
)
def test_warm_start_after_zero_trees_matches_single_fit(loss, subsample):
    features, y = make_zero_inflated_problem()
    y = y if loss == "quantile" else y * (np.arange(200) % 5 < 2)
    model = GradientBoostingRegressor(loss=loss, alpha=0.1, max_depth=1, random_state=0)
    expected = clone(model.set_params(n_estimators=8, subsample=subsample)).fit(features, y)
    for n_estimators in 1, 4, 8:
        model.set_params(n_estimators=n_estimators, warm_start=True).fit(features, y)
    assert not expected.estimators_[0, 0].predict(features).any()
    assert_same_members(model, expected)
    audit(expected, features, y)


def test_chunked_scores_give_same_model(monkeypatch):
    y = np.where(RARE == 2, 9, np.arange(240) % 3 * 3 + THREE)
    model = GradientBoostingClassifier(n_estimators=3, learning_rate=1.0, subsample=0.8)
    expected = clone(model.set_params(random_state=0, device="cpu")).fit(X, y, COUNTS)
    monkeypatch.setattr(raw_predictions, "CHUNK_ELEMENTS", 700)

    def check_scores(_, partial_model, details):
        assert_array_equal(details["raw_predictions"], partial_model.decision_function(X))

    model.set_params(n_estimators=2, warm_start=True).fit(X, y, COUNTS, monitor=check_scores)
    assert_same_members(model.set_params(n_estimators=3).fit(X, y, COUNTS), expected)
    assert_array_equal(model.train_score_, expected.train_score_)
    assert_array_equal(model.oob_improvement_, expected.oob_improvement_)


def test_binomial_loss_at_any_margin_is_accurate():
    margins = np.outer([-1, 1], np.append(np.geomspace(1e-20, 700, 500), [0, 750, 1e300])).ravel()
    y = np.ones(len(margins), int)
    loss = BinomialLoss().specialize_for_targets(y, None)
    with np.errstate(all="ignore"):
        actual = loss.compute_pointwise_loss(y, loss.summarize_predictions(y, margins[None]))
    assert_allclose(actual, -2 * log_expit(margins), rtol=1e-15)
