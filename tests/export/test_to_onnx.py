"""`export_onnx`, run in ONNX Runtime, agrees with the estimators."""

import re
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    export_onnx,
)
from jaxcart.export import to_onnx
from jaxcart.export.tree_sum import get_tree_sum
from jaxcart.inputs.schema import Schema
from jaxcart.protocols import copy_with
from tests.export.models import (
    get_fitted_model,
    make_chain_model,
    make_column,
    make_dataset,
    make_labels,
    parametrize_estimators,
)

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])


def run_onnx(model, X):
    """Export and validate `model`, and return its outputs for `X` by name."""
    proto = export_onnx(model)
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    results = session.run(None, {"X": np.asarray(model.to_jax().encode(X), float)})
    return dict(zip((output.name for output in session.get_outputs()), results))


def assert_predictions_match(model, X):
    actual = run_onnx(model, X)
    if hasattr(model, "classes_"):
        assert_array_equal(actual["label"], model.predict(X))
        assert_allclose(actual["probabilities"], model.predict_proba(X), atol=1e-14)
    else:
        assert_allclose(actual["prediction"], model.predict(X), atol=1e-13)


@parametrize_estimators()
def test_missing_values_and_categories_match_estimator(estimator_name):
    X = make_dataset(True, seed=1)[0].astype({"zone": float})
    X.loc[::7, "town"], X.loc[::5, "zone"], X.loc[::9, ["zone", "a"]] = "unseen", 10.5, np.nan
    assert_predictions_match(get_fitted_model(estimator_name), X)


@pytest.mark.parametrize("loss", ["log_loss", "exponential"])
def test_binary_boosting_matches_estimator(loss):
    X, y = make_dataset(True)
    assert_predictions_match(
        GradientBoostingClassifier(loss=loss, n_estimators=3).fit(X, make_labels(y, (-3, 8))), X
    )


@pytest.mark.parametrize(
    "values",
    [
        [-np.inf, 0, 1, 1 + 1e-12, 1e300, np.inf, np.nan],
        pd.date_range("2026-03-01", periods=7, freq="s"),
        ["a", "a", "b", "b", None, None, None],
        ["a", "b", None, None, None, None, None],
        pd.Categorical([0.5, 1, 1.5, 2, 33, 64, 65]),
        [f"level {k}" for k in range(150)],
    ],
    ids=["extremes", "seconds", "categories", "mostly missing", "numbers", "many"],
)
def test_values_are_compared_in_float64(values):
    X = pd.DataFrame({"x": values})
    for y in np.arange(len(X)) % 3, X["x"].isna():
        assert_predictions_match(DecisionTreeRegressor().fit(X, y), X)


def test_unseen_numeric_category_matches_predict():
    model = DecisionTreeRegressor(categorical_features=[0])
    model.fit(make_column([1, 2, 3, 4, 4, 4, 4]), [0, 0, 0, 1, 1, 1, 1])
    assert_predictions_match(model, make_column([1, 1.5, 2.5, 3, 33, 65, -1, np.inf, np.nan]))


def test_single_leaf_and_deep_trees_match_predict():
    for depth in 0, 1099:
        assert_predictions_match(make_chain_model(depth), make_column([0, 7, 2000]))


def test_multi_output_classifier_matches_estimator():
    X = make_column([0, 1, 2])
    model = DecisionTreeClassifier().fit(X, [[1, 5], [2, 6], [2, 7]])
    actual = run_onnx(model, X)
    for output in 0, 1:
        assert_array_equal(actual[f"label_{output}"], model.predict(X)[:, output])
        assert_array_equal(actual[f"probabilities_{output}"], model.predict_proba(X)[output])


@pytest.mark.parametrize("row_count", [0, 1, 4, 5, 23])
def test_forest_in_blocks_of_rows_matches_predict(row_count, monkeypatch):
    monkeypatch.setattr(to_onnx, "MAX_BLOCK_VALUES", 4 * 3 * 3)
    model, X = get_fitted_model("RandomForestClassifier"), make_dataset(True, seed=1)[0]
    session = onnxruntime.InferenceSession(export_onnx(model).SerializeToString())
    label, probabilities = session.run(None, {"X": model.to_jax().encode(X)[:row_count]})
    assert_array_equal(label, model.predict(X)[:row_count])
    assert_allclose(probabilities, model.predict_proba(X)[:row_count], atol=1e-15)


def test_value_table_holds_leaves_only():
    model = get_fitted_model("DecisionTreeClassifier")
    shapes = [tuple(tensor.dims) for tensor in export_onnx(model).graph.initializer]
    assert [shape for shape in shapes if len(shape) == 3] == [(model.get_n_leaves(), 1, 3)]


@parametrize_estimators()
def test_size_limit_rejects_only_models_near_or_over_limit(estimator_name, monkeypatch):
    assert_size_estimate_is_tight(get_fitted_model(estimator_name), monkeypatch)


def test_size_limit_is_tight_for_large_tree(monkeypatch):
    assert_size_estimate_is_tight(make_chain_model(20_000), monkeypatch)


def assert_size_estimate_is_tight(model, monkeypatch):
    """Assert that the estimated size of `model` is at least its true size, and not much more."""
    size = len(export_onnx(model).SerializeToString())
    monkeypatch.setattr(to_onnx, "MAX_BYTES", 1.1 * size + 12_000)
    export_onnx(model)
    monkeypatch.setattr(to_onnx, "MAX_BYTES", size - 1)
    with pytest.raises(ValueError, match="protobuf's limit"):
        export_onnx(model)


def test_forest_over_2_gib_raises_before_building():
    forest = get_fitted_model("RandomForestRegressor")
    member = make_chain_model(20_000)
    tree = replace(member.tree_, value=np.broadcast_to(0.0, (member.tree_.node_count, 10_000, 1)))
    tree_sum = get_tree_sum(forest)._replace(trees=(tree, tree))
    with pytest.raises(ValueError, match=r"3\.00 GiB.*40,002 leaves of 10,000 value"):
        export_onnx(copy_with(forest, _get_tree_sum=lambda: tree_sum))


def test_wide_integer_labels_are_exact_or_raise():
    X, model = make_column([0, 1]), DecisionTreeClassifier()
    for y in [1, 3_000_000_000], [1, 2**63 + 1], [Decimal(4), Decimal(9)]:
        assert run_onnx(model.fit(X, np.array(y, object)), X)["label"].tolist() == y
    with pytest.raises(ValueError, match="classes_"):
        export_onnx(model.fit(X, np.array([1, 10**30 + 1], object)))


def test_documentation_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "deploy.md").read_text("utf-8")
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)
    model = get_fitted_model("DecisionTreeRegressor", False)
    model = copy_with(model, schema_=Schema.create_numeric(3))
    exec(code, {"model": model, "X": make_dataset(False)[0].to_numpy()})
