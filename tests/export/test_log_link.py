"""Every export, and `shap_values`, follows the log link of the Poisson and gamma losses."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor

from jaxcart import (
    GradientBoostingRegressor,
    export_onnx,
    export_sql,
    load,
    save,
    shap_values,
    stack_models,
)
from jaxcart.protocols import copy_with
from tests.export.databases import evaluate_sql
from tests.export.models import get_fitted_model, make_dataset

X, LOG_MEAN = make_dataset(False)
Y = np.exp(LOG_MEAN / 2)
WEIGHT = np.arange(120) % 3 + 1.0

pytestmark = pytest.mark.slow


@cache
def get_model(loss="poisson"):
    """Return a model of `loss` whose rounds have two learning rates."""
    model = GradientBoostingRegressor(loss=loss, n_estimators=2, warm_start=True).fit(X, Y, WEIGHT)
    return model.set_params(n_estimators=4, learning_rate=0.5).fit(X, Y, WEIGHT)


@pytest.mark.parametrize("baseline", [None, -800.0, 800.0])
def test_sql_matches_predict_or_saturates(baseline, dialect, connection):
    model = get_model()
    if baseline:
        model = copy_with(model, baseline_=np.array([baseline]))
    actual = evaluate_sql(dialect, connection, export_sql(model, dialect), X)
    with np.errstate(over="ignore"):
        expected = model.predict(X).clip(max=np.exp(709.78))
    assert_allclose(actual, expected, rtol=1e-13, atol=1e-320)


def test_onnx_matches_predict():
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(export_onnx(get_model()).SerializeToString())
    (actual,) = session.run(None, {"X": X.to_numpy()})
    assert_allclose(actual, get_model().predict(X), rtol=1e-13)


def test_jax_model_matches_predict():
    models = get_model(), get_model("gamma")
    expected = [model.predict(X) for model in models]
    assert_allclose(stack_models(models)(X), expected, rtol=1e-13)
    function = pickle.loads(pickle.dumps(models[0].to_jax()))
    assert_allclose(jax.jit(function)(jnp.asarray(X.to_numpy())), expected[0], rtol=1e-6)
    with pytest.raises(ValueError, match="kind of prediction"):
        stack_models([models[0], get_fitted_model("GradientBoostingRegressor", False)])
    with jax.enable_x64(False), pytest.raises(ValueError, match="beyond float32"):
        copy_with(models[0], baseline_=np.array([100.0])).to_jax()


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_to_sklearn_gives_histogram_boosting(loss):
    model = copy_with(get_model(loss), min_samples_leaf=0.05, monotonic_cst={"a": 1})
    converted = pickle.loads(pickle.dumps(model.to_sklearn(X)))
    assert type(converted) is HistGradientBoostingRegressor
    assert (converted.loss, converted.n_iter_, converted.min_samples_leaf) == (loss, 4, 6)
    rows = X.assign(a=X["a"].mask(X.index % 5 == 0), c=X["c"].mask(X.index % 7 == 0, np.inf))
    assert_allclose(converted.predict(rows), model.predict(rows), rtol=1e-13)
    assert_allclose(list(converted.staged_predict(X)), list(model.staged_predict(X)), rtol=1e-13)
    assert clone(converted).fit(X, Y).n_iter_ == 4


def test_saved_model_keeps_link_after_loss_is_changed(tmp_path):
    save(copy_with(get_model(), loss="squared_error"), tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict(X), get_model().predict(X))


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_shap_values_sum_to_log_prediction(loss):
    values, base_values = shap_values(get_model(loss), X)
    expected = np.log(get_model(loss).predict(X))
    assert_allclose(values.sum(axis=1) + base_values, expected, atol=1e-13)
    assert_allclose(base_values, np.average(expected, weights=WEIGHT))
