"""`monotonic_cst` in boosting holds for the predictions of every loss, after every round."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from jaxcart import GradientBoostingClassifier, GradientBoostingRegressor
from jaxcart.ensembles.boosting import gradient_trees
from jaxcart.testing import audit
from tests.ensembles.tables import THREE, TWO, X, Y
from tests.testing.mutations import assert_audit_fails

CLASSIFICATION_LOSSES = ["log_loss", "exponential"]
REGRESSION_LOSSES = ["squared_error", "absolute_error", "quantile", "huber", "poisson", "gamma"]
N_LEVELS = 6  # of each feature
SIGNS = [1, -1, 0, 0, 1]


def make_problem(loss, seed):
    """Return three features with missing values, heavy-tailed targets for `loss`, and weights."""
    generator = np.random.default_rng(seed)
    features = generator.integers(0, N_LEVELS, (60, 3)).astype(float)
    y = np.sin(features @ generator.normal(size=3)) + features @ generator.normal(size=3) / 4
    y = (y - np.median(y) + generator.standard_cauchy(60) / 3).clip(-9, 9)
    features[(generator.random((60, 3)) < 0.1) | np.eye(60, 3, dtype=bool)] = np.nan
    targets = {"poisson": np.exp(y / 2).round(), "gamma": np.exp(y / 2)}
    targets |= dict.fromkeys(CLASSIFICATION_LOSSES, y > 0)
    return features, targets.get(loss, y), generator.uniform(0.2, 3, 60)


@pytest.mark.slow
@pytest.mark.parametrize("loss", REGRESSION_LOSSES + CLASSIFICATION_LOSSES)
@settings(max_examples=settings().max_examples // 4)
@given(
    seed=st.integers(0, 10**6),
    signs=st.tuples(*[st.sampled_from([1, -1, 0])] * 3).filter(any),
    learning_rate=st.sampled_from([0.1, 1.0, 3.0]),
    subsample=st.sampled_from([1.0, 0.6]),
    l2_regularization=st.sampled_from([0.0, 2.0]),
)
def test_every_stage_is_monotonic_on_whole_grid(loss, seed, signs, **parameters):
    features, y, weight = make_problem(loss, seed)
    is_classifier = loss in CLASSIFICATION_LOSSES
    model_type = GradientBoostingClassifier if is_classifier else GradientBoostingRegressor
    model = model_type(loss=loss, n_estimators=4, monotonic_cst=signs, random_state=seed)
    model.set_params(**parameters).fit(features, y, weight)

    # Thresholds are multiples of 1/2, so these values reach every leaf.
    values = np.append(np.arange(2 * N_LEVELS) / 2, np.nan)
    grid = np.stack(np.meshgrid(values, values, values, indexing="ij"), axis=-1)
    predict_stages = getattr(model, "staged_decision_function", model.staged_predict)
    for stage in predict_stages(grid.reshape(-1, 3)):
        for feature, sign in enumerate(signs):
            curves = np.moveaxis(stage.reshape(grid.shape[:-1]), feature, 0)[:-1]
            assert (sign * np.diff(curves, axis=0) >= 0).all()
    if parameters["subsample"] == 1 and loss != "huber":
        assert (np.diff(model.train_score_) <= 1e-10 * model.train_score_[0]).all()
    audit(model, features, y, weight)


def test_audit_fails_without_constraint_on_leaf_values(monkeypatch):
    model = GradientBoostingClassifier(n_estimators=3, monotonic_cst=SIGNS)
    assert audit(model.fit(X, TWO), X, TWO).checked["monotonic"] == 3
    monkeypatch.setattr(gradient_trees, "constrain_leaf_values", lambda tree, signs, values: values)
    assert_audit_fails("round 0: monotonic", model.fit(X, TWO), X, TWO)


def test_one_feature_converges_to_isotonic_regression():
    x = np.arange(240) % 6
    y = np.array([0, 3, 1, 4, 8, 5.0])[x]
    features = np.pad(x[:, None], [(0, 0), (0, 4)])
    model = GradientBoostingRegressor(n_estimators=40, learning_rate=0.5, monotonic_cst=SIGNS)
    assert_allclose(model.fit(features, y).predict(features[:6]), [0, 2, 2, 4, 6.5, 6.5], atol=0.01)


def test_constraints_by_column_name_match_sequence():
    frame = pd.DataFrame(X, columns=list("abcde"))
    by_name, by_index = (
        GradientBoostingRegressor(n_estimators=4, monotonic_cst=signs).fit(frame, Y).predict(frame)
        for signs in ({"a": 1, "b": -1, "e": 1}, SIGNS)
    )
    assert (by_name == by_index).all()


def test_warm_start_rejects_constraint_that_earlier_rounds_violate():
    model = GradientBoostingRegressor(n_estimators=2, monotonic_cst=SIGNS, warm_start=True)
    assert len(model.fit(X, Y).set_params(n_estimators=3).fit(X, Y)) == 3
    with pytest.raises(ValueError, match=r"round 1 violates monotonic_cst=\[-1,"):
        model.set_params(n_estimators=4, monotonic_cst=[-1, 0, 0, 0, 0]).fit(X, Y)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (GradientBoostingClassifier(monotonic_cst=SIGNS), THREE, "multiclass"),
        (GradientBoostingRegressor(monotonic_cst=[1, 0]), Y, "each of the 5 features"),
        (GradientBoostingRegressor(monotonic_cst=SIGNS, init=LinearRegression()), Y, "got init="),
    ],
)
def test_unsupported_constraint_raises(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
