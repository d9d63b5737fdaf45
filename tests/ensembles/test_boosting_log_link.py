"""The Poisson and gamma losses: their trees, their domains, and the logarithmic link."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.metrics import mean_tweedie_deviance, r2_score

from jaxcart import GradientBoostingRegressor
from jaxcart.ensembles.boosting.losses import PoissonLoss
from jaxcart.testing import audit
from tests.ensembles.tables import (
    COSTS,
    COUNTS,
    VISITS,
    X,
    Y,
    assert_same_members,
    fit_histogram_boosting,
)
from tests.testing.mutations import assert_audit_fails, edit_node

for_each_loss = pytest.mark.parametrize(
    ("model", "y", "power"),
    [
        (GradientBoostingRegressor(loss="poisson", n_estimators=6), VISITS, 1),
        (GradientBoostingRegressor(loss="gamma", n_estimators=6), COSTS, 2),
    ],
    ids=["poisson", "gamma"],
)


@for_each_loss
def test_log_link_matches_histogram_boosting(model, y, power):
    y = y + COSTS / 9  # integer counts would tie between splits
    model = clone(model).set_params(min_samples_leaf=10).fit(X, y)
    assert_allclose(model.predict(X), fit_histogram_boosting(model, X, y).predict(X), rtol=1e-6)


@for_each_loss
def test_stages_and_scores_are_on_scale_of_y(model, y, power):
    model = clone(model).fit(X, y, COUNTS)
    stages = list(model.staged_predict(X))
    losses = [mean_tweedie_deviance(y, mean, power=power, sample_weight=COUNTS) for mean in stages]
    assert_allclose(model.train_score_, losses)
    assert_array_equal(stages[-1], model.predict(X))
    assert_allclose(model.score(X, y), r2_score(y, stages[-1]))
    assert_allclose(model.baseline_, np.log(np.average(y, weights=COUNTS)))


@for_each_loss
def test_integer_weights_match_duplicate_rows(model, y, power):
    counts = np.minimum(COUNTS, 2).astype(int) * (np.arange(240) < 190)
    rows = np.repeat(np.arange(240), counts)
    weighted, repeated = clone(model).fit(X, y, counts), clone(model).fit(X[rows], y[rows])
    assert_allclose(weighted.predict(X), repeated.predict(X), rtol=1e-12)
    assert_array_equal(*(m[-1][0].tree_.weighted_n_node_samples for m in (weighted, repeated)))


@for_each_loss
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_predictions_scale_with_y(model, y, power, scale):
    model = clone(model).set_params(min_samples_leaf=10)
    expected = model.fit(X, y).predict(X) * scale
    assert_allclose(model.fit(X, y * scale).predict(X), expected, rtol=1e-11)


@for_each_loss
def test_warm_start_matches_single_fit(model, y, power):
    single = clone(model).set_params(subsample=0.6, random_state=0).fit(X, y)
    warm = clone(single).set_params(n_estimators=2, warm_start=True).fit(X, y)
    assert_same_members(warm.set_params(n_estimators=6).fit(X, y), single)
    with pytest.raises(ValueError, match=f"cannot change loss from '{model.loss}' to 'huber'"):
        warm.set_params(loss="huber").fit(X, y)


@for_each_loss
def test_init_estimator_predicts_on_scale_of_y(model, y, power):
    expected = clone(model).set_params(min_samples_leaf=10).fit(X, y)
    actual = clone(expected).set_params(init=DummyRegressor()).fit(X, y)
    assert_allclose(actual.predict(X), expected.predict(X))
    with pytest.raises(ValueError, match=r"positive predictions from init; row 0 has -2\.0"):
        actual.set_params(init=DummyRegressor(strategy="constant", constant=-2)).fit(X, y)


@for_each_loss
@pytest.mark.parametrize("learning_rate", [0.1, 1.0, 4.0])
def test_outliers_never_increase_loss_and_pass_audit(model, y, power, learning_rate):
    y = y * np.where(X[:, 3] > 2, 300, np.where(X[:, 3] < -1, 1e-3, 1))
    model = clone(model).set_params(learning_rate=learning_rate).fit(X, y, COUNTS)
    initial = np.full(240, np.exp(model.baseline_))
    losses = [mean_tweedie_deviance(y, initial, power=power, sample_weight=COUNTS)]
    assert (np.diff([*losses, *model.train_score_]) < 0).all()
    audit(model, X, y, COUNTS)


@pytest.mark.slow
def test_poisson_zero_counts_converge_with_finite_predictions():
    y = np.where(X[:, 0] > 0, 5.0, 0)
    model = GradientBoostingRegressor(loss="poisson", n_estimators=60, learning_rate=1.0).fit(X, y)
    assert (model.predict(X) > 0).all()
    assert_allclose(model.predict(X), y, atol=1e-6)
    audit(model, X, y)


@for_each_loss
def test_audit_fails_for_mutated_value_or_weight(model, y, power):
    model = clone(model).set_params(n_estimators=2, subsample=0.8, random_state=0).fit(X, y)
    audit(model, X, y)
    member = model.estimators_[1, 0]
    leaf = member.tree_.node_count - 1
    model.estimators_[1, 0] = edit_node(member, "value", leaf, lambda value: value + 1e-7)
    assert_audit_fails(f"round 1, node {leaf}: value", model, X, y)
    model.estimators_[1, 0] = edit_node(member, "weighted_n_node_samples", 1, lambda w: w + 1)
    assert_audit_fails("round 1: weight", model, X, y)


def test_audit_fails_for_wrong_hessians(monkeypatch):
    monkeypatch.setattr(PoissonLoss, "compute_tree_weight", lambda _, __, raw: 0 * raw + 2)
    model = GradientBoostingRegressor(loss="poisson", n_estimators=2, device="cpu").fit(X, VISITS)
    assert_audit_fails("round 1: gradient", model, X, VISITS)


@pytest.mark.parametrize(
    ("loss", "y", "arguments", "message"),
    [
        ("poisson", np.append(VISITS[:-1], -0.5), {}, r"non-negative y; row 239 has -0\.5"),
        ("poisson", 0 * Y, {}, r"positive weighted mean of y .* got 0\.0"),
        ("poisson", VISITS, {"sample_weight": VISITS == 0}, "positive weighted mean of y"),
        ("poisson", VISITS, {"X_val": X[:2], "y_val": [1, -3]}, r"y_val; row 1 has -3\.0"),
        ("gamma", np.append(COSTS[:-1], 0), {}, r"positive y; row 239 has 0\.0"),
        ("gamma", COSTS, {"X_val": X[:2], "y_val": [0, 1]}, r"positive y_val; row 0 has 0\.0"),
    ],
)
def test_target_outside_domain_raises(loss, y, arguments, message):
    model = GradientBoostingRegressor(loss=loss)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, **arguments)
    assert not model.__sklearn_is_fitted__()
