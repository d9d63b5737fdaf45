import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import shap
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeRegressor as SklearnTree

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, shap_values
from jaxcart.explain import executors
from jaxcart.explain import shap as shap_module
from jaxcart.export.tree_sum import get_tree_sum
from jaxcart.runtime.settings import use_kernel_settings
from tests.explain.reference import compute_by_leaves, compute_by_subsets, make_chain_model
from tests.export.models import ESTIMATOR_NAMES, get_fitted_model, make_dataset, make_labels


@pytest.fixture(params=["sequential", "data-parallel"])
def select_backend(request, data_parallel):
    """Return a function that selects the backend. Call it after fitting, to share kernels."""
    return data_parallel if request.param == "data-parallel" else lambda: None


def predict_explained_output(model, X):
    for method in "decision_function", "predict_proba", "predict":
        if hasattr(model, method):
            return getattr(model, method)(X)


def assert_close(actual, expected, scale=1.0):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13 * scale, strict=True)


def compute_expected_values(model, X):
    tree_sum, rows = get_tree_sum(model), model.schema_.encode(X)
    values = np.array([[compute_by_subsets(tree, row) for tree in tree_sum.trees] for row in rows])
    values = values.reshape(len(rows), -1, len(tree_sum.baseline), *values.shape[2:]).sum(axis=1)
    values = np.moveaxis(values, 1, 2).reshape(*rows.shape, -1) * tree_sum.rate / tree_sum.divisor
    return values[..., 0] if values.shape[-1] == 1 else values


@pytest.mark.slow
@pytest.mark.parametrize("kind", ESTIMATOR_NAMES)
def test_values_with_categories_and_missing_values_match_definition(kind, select_backend):
    model, X = get_fitted_model(kind), make_dataset(True, seed=1, n_rows=70)[0]
    X.loc[::3, "town"] = "Jena"
    X.loc[1, "a"], X.loc[2, "c"] = np.inf, np.nan
    predicted = predict_explained_output(model, X)
    select_backend()
    values, base_values = shap_values(model, X)
    assert_close(values[:6], compute_expected_values(model, X[:6]))
    assert_close(values.sum(axis=1) + base_values, predicted)
    assert (base_values == base_values[0]).all()


@given(
    arrays(float, (24, 4), elements=st.sampled_from([0, 1, 2, 3, np.nan]), fill=st.nothing()),
    arrays(float, 20, elements=st.integers(-3, 3), fill=st.nothing()),
)
def test_values_of_random_small_trees_match_definition(X, y):
    model = DecisionTreeRegressor(categorical_features=[0]).fit(X[:20], y)
    assert_close(shap_values(model, X[18:]).values, compute_expected_values(model, X[18:]))


@pytest.mark.parametrize("kind", ESTIMATOR_NAMES[:2] + ESTIMATOR_NAMES[4:])
def test_values_match_shap_package(kind):
    X, y = make_dataset(False)
    classes = ("a", "b") if "Boosting" in kind else ("a", "b", "c")  # shap's limit
    X, y = X.fillna(0.25).to_numpy(), make_labels(y, classes) if "Classifier" in kind else y
    model = copy.copy(get_fitted_model(kind)).fit(X, y)
    explainer, actual = shap.TreeExplainer(model.to_sklearn()), shap_values(model, X)
    np.testing.assert_allclose(actual.values, explainer.shap_values(X), rtol=0, atol=1e-12)
    np.testing.assert_allclose(actual.base_values[0], explainer.expected_value, rtol=0, atol=1e-12)


def test_result_works_with_shap_plots():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    model, X = get_fitted_model("RandomForestRegressor"), make_dataset(True)[0].assign(town="Ulm")
    explanation = shap.Explanation(*shap_values(model, X), data=X.to_numpy(), feature_names=list(X))
    axes = shap.plots.waterfall(explanation[0], show=False)
    assert any("Ulm" in label.get_text() for a in axes.figure.axes for label in a.get_yticklabels())
    pyplot.close("all")


def test_values_with_dates_and_weights_match_definition():
    X, y = make_dataset(True)
    X["c"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.round(100 * y), "us")
    weight = np.arange(len(y)) % 4
    model = DecisionTreeRegressor(max_depth=5).fit(X, y, weight)
    values, base_values = shap_values(model, X)
    assert np.abs(values[:, 2]).max() > 1
    assert_close(values[:6], compute_expected_values(model, X[:6]))
    assert_close(base_values[0], np.average(y, weights=weight))


@pytest.mark.slow
def test_multi_output_values_match_definition():
    X, y = make_dataset(True)
    model = DecisionTreeRegressor(max_depth=5).fit(X, np.c_[y, -(y**2) / 9])
    assert_close(shap_values(model, X).values[:3], compute_expected_values(model, X[:3]))

    model = DecisionTreeClassifier(max_depth=5).fit(X, np.c_[make_labels(y, list("abcde")), y > 3])
    values, base_values = shap_values(model, X)
    expected = compute_expected_values(model, X[:3])
    assert_close(values[0][:3], expected[..., :5])
    assert_close(values[1][:3], expected[..., 5:7])
    for part, base, proba in zip(values, base_values, model.predict_proba(X), strict=True):
        assert_close(part.sum(axis=1) + base, proba)


@pytest.mark.slow
def test_path_with_hundred_features_keeps_precision(select_backend):
    rng = np.random.default_rng(0)
    values = np.zeros(121)
    values[[3, 60, 119, 120]] = 1, -2, 3, 4
    model = make_chain_model(np.arange(120) % 100, rng.integers(1, 4, 121) ** 5, values)
    X = np.ones((3, 100))
    X[1, [50, 70]], X[2] = -1, rng.normal(size=100)
    select_backend()
    expected = np.array([compute_by_leaves(model.tree_, row) for row in X])
    assert_close(shap_values(model, X).values, expected)


def test_very_deep_tree_values_sum_to_prediction():
    rng = np.random.default_rng(0)
    model = make_chain_model(rng.integers(40, size=3000), np.ones(3001, int), rng.normal(size=3001))
    X = np.linspace(0, 0.7, 8)[:, None] + rng.random((8, 40)) / 100
    values, base_values = shap_values(model, X)
    assert_close(values.sum(axis=1) + base_values, model.predict(X), 10)


def test_target_offset_keeps_precision():
    features, weights, values = np.arange(9) % 4, np.arange(1, 11), np.arange(10.0) ** 2
    X = np.random.default_rng(0).normal(1, size=(20, 4))
    near, far = (
        shap_values(make_chain_model(features, weights, values + c), X).values for c in (0, 1e15)
    )
    assert_close(far, near)


def test_values_do_not_depend_on_chunks_and_blocks(select_backend, monkeypatch):
    model, X = (
        get_fitted_model("RandomForestClassifier", max_depth=None),
        make_dataset(True, n_rows=300)[0],
    )
    large = copy.copy(model).set_params(n_jobs=2)
    large.estimators_ = model.estimators_ * 9
    expected = shap_values(model, X).values
    assert_close(shap_values(model, X[:2]).values, expected[:2])
    select_backend()
    for name, value in {"CHUNK_SPLITS": 1, "BLOCK_WORK": 1, "MAX_DEVICE_ELEMENTS": 2**15}.items():
        monkeypatch.setattr(executors, name, value)
    assert_close(shap_values(large, X).values, expected)
    ((executor, _),) = shap_module._explainers[large]._executors
    assert len(executor._chunks[0]) > 1 and executor.choose_block_size(len(X), 2) < len(X)


@pytest.mark.slow
def test_model_without_splits_gives_zero_values():
    X, y = make_dataset(True)
    values, base_values = shap_values(
        get_fitted_model("DecisionTreeRegressor").prune(ccp_alpha=1e9), X
    )
    assert_close(values, np.zeros(X.shape))
    assert_close(base_values, np.full(len(X), y.mean()))
    values, base_values = shap_values(DecisionTreeClassifier().fit(X, ["a"] * len(X)), X)
    assert_close(values, np.zeros((*X.shape, 1)))
    assert_close(base_values, np.ones((len(X), 1)))


def test_refitted_model_gives_new_values():
    (X, y), model = make_dataset(True), copy.copy(get_fitted_model("DecisionTreeRegressor"))
    before = shap_values(model, X).values
    assert_close(shap_values(model.fit(X, -y), X).values, -before)


def test_jax_rows_give_jax_results():
    model, X = (
        make_chain_model(np.arange(4), np.arange(1, 6), np.arange(5.0)),
        np.eye(4, dtype="f4") - 0.5,
    )
    for actual, expected in zip(shap_values(model, jnp.asarray(X)), shap_values(model, X)):
        assert isinstance(actual, jax.Array)
        np.testing.assert_array_equal(actual, expected.astype("f4"), strict=True)


def test_progress_bar_appears_only_after_delay(monkeypatch, capsys):
    model, X = get_fitted_model("DecisionTreeRegressor"), make_dataset(True)[0]
    monkeypatch.setattr(executors, "BLOCK_WORK", 1)
    monkeypatch.setattr(shap_module, "PROGRESS_DELAY_SECONDS", 1e6)
    shap_values(model, X)
    monkeypatch.setattr(shap_module, "PROGRESS_DELAY_SECONDS", 0)
    shap_values(model, X, progress=False)
    assert capsys.readouterr().err == ""
    shap_values(model, X)
    assert "SHAP: 100%" in capsys.readouterr().err


def test_invalid_input_raises():
    model, (X, y) = get_fitted_model("DecisionTreeRegressor"), make_dataset(True)
    with pytest.raises(ValueError, match="town"):
        shap_values(model, X.drop(columns="town"))
    with pytest.raises(NotFittedError):
        shap_values(DecisionTreeRegressor(), X)
    with pytest.raises(TypeError, match="scikit-learn"):
        shap_values(SklearnTree().fit(X[["a"]], y), X[["a"]])
    wide = make_chain_model(np.array([9999]), np.ones(2, int), np.arange(2.0))
    with pytest.raises(MemoryError, match="result of shape"):
        shap_values(wide, np.broadcast_to(0.0, (10**9, 10**4)))


def capture_kernel_arguments(kernel, monkeypatch):
    calls, original = [], getattr(executors, kernel)
    monkeypatch.setattr(executors, kernel, lambda *args: calls.append(args) or args[1])
    shap_values(get_fitted_model("DecisionTreeClassifier"), make_dataset(True)[0])
    return original, calls[0]


def test_sequential_kernel_is_native_and_updates_in_place(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("needs the CPU compiler")
    kernel, arguments = capture_kernel_arguments("add_shap_values_sequential", monkeypatch)
    with use_kernel_settings():
        text = kernel.lower(*arguments).compile().as_text()
    assert len(re.findall(r" call\(.*xla_cpu_small_call", text)) == 1
    assert not re.search(r" (sort|scatter|custom-call)\(|\[(128|512),[\d,]+\]\S* copy\(", text)


def test_parallel_kernel_lowers_for_cuda(monkeypatch, data_parallel):
    get_fitted_model("DecisionTreeClassifier")
    data_parallel()
    kernel, arguments = capture_kernel_arguments("add_shap_values_parallel", monkeypatch)
    with use_kernel_settings():
        text = kernel.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.scatter" in text
    assert "callback" not in text
