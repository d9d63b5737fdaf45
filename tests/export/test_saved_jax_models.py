"""Pickled `JaxModel` objects that earlier releases wrote must load and predict as they did.

Never rewrite one. ``python -m tests.export.test_saved_jax_models`` writes those that the current
format version lacks.
"""

import json
import pickle
from dataclasses import fields
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcart
from jaxcart.migration import FORMAT_VERSION
from jaxcart.testing import audit

SAVED = Path(__file__).with_name("saved")
CONVERTED = ["JaxModel-tree", "JaxModel-forest", "JaxModel-boosting"]
FUNCTIONAL = ["fit_trees-tree", "fit_trees-stack"]
ROW_COUNT = 60
DEFAULT_TIER_CASES = [("JaxModel-tree", 2), ("fit_trees-tree", 2), ("fit_trees-tree", 3)]
VERSIONS = range(2, FORMAT_VERSION + 1)  # test_saved.py has the one JaxModel of version 1


def make_dataset(first_row=0):
    """Return a frame with missing values, dates and categories, its targets and its weights."""
    row = first_row + np.arange(ROW_COUNT)
    X = pd.DataFrame(
        {
            "size": np.where(row % 7 == 3, np.nan, row * 37 % 101 / 4),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(row * 11 % 53, "D"),
            "town": pd.Series(np.array(["Bonn", "Kiel", "서울", None])[row * 3 % 4], dtype=object),
            "zone": pd.Categorical(np.array([-5, 10, 700])[row % 3]),
        }
    )
    y = X["size"].fillna(30).to_numpy() + row * 11 % 53 / 2 + 15 * (row % 2) + 12 * (row % 3 == 1)
    return X, y, (row + np.arange(3)[:, None]) % 4


def get_fit_trees_inputs(name):
    X, y, weights = make_dataset()
    if name == "fit_trees-tree":
        return X[["size", "day"]], y, None
    return X[["size", "day"]], np.digitize(y, [30, 45]), weights


def create_model(name):
    if name in FUNCTIONAL:
        X, y, weights = get_fit_trees_inputs(name)
        n_classes = None if weights is None else 3
        return jaxcart.fit_trees(X, y, sample_weight=weights, n_classes=n_classes, max_depth=4)
    X, y, _ = make_dataset()
    options = {"n_estimators": 3, "max_depth": 4, "random_state": 0}
    if name == "JaxModel-tree":
        return jaxcart.DecisionTreeRegressor(max_depth=5).fit(X, y).to_jax()
    labels = np.array([-3, 8, 20])[np.digitize(y, [30, 45])]
    if name == "JaxModel-forest":
        return jaxcart.RandomForestClassifier(**options).fit(X, labels).to_jax()
    return jaxcart.GradientBoostingClassifier(**options).fit(X, labels).to_jax()


def encode_new_rows(model, name):
    X = make_dataset(first_row=500)[0][:12]
    X.loc[1, "town"], X.loc[2, "day"] = "unseen", pd.NaT
    return model.encode(X if name in CONVERTED else X[["size", "day"]])


def compute_results(model, rows):
    results = {"leaves": model.apply(rows), "predictions": model(rows)}
    if model.labels is not None:
        results["probabilities"] = model.predict_proba(rows)
    return results


def load_model(name, version):
    return pickle.loads((SAVED / f"v{version}" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    ("name", "version"),
    [
        pytest.param(*case, marks=() if case in DEFAULT_TIER_CASES else pytest.mark.slow)
        for case in product(CONVERTED + FUNCTIONAL, VERSIONS)
    ],
)
def test_pickled_model_predicts_saved_results(name, version):
    model = load_model(name, version)
    expected = json.loads((SAVED / f"v{version}" / f"{name}.json").read_text())
    rows = encode_new_rows(model, name)
    assert_array_equal(rows, np.array(expected["rows"], float))
    eager = compute_results(pickle.loads(pickle.dumps(model)), rows)
    for actual in eager, jax.jit(compute_results)(model, jnp.asarray(rows)):
        assert actual.keys() == expected.keys() - {"rows"}
        for key, values in actual.items():
            assert_allclose(values, expected[key], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", FUNCTIONAL)
def test_pickled_fit_trees_result_keeps_hyperparameters(name, version):
    params = load_model(name, version).signature.params
    assert params.criterion == ("squared_error" if name == "fit_trees-tree" else "gini")
    assert (params.max_depth, params.min_samples_leaf, params.max_features) == (4, 1, None)
    assert all(hasattr(params, field.name) for field in fields(params))


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_pickled_fit_trees_result_converts_to_estimator(version):
    estimator = load_model("fit_trees-tree", version).to_estimator()
    X, y, _ = get_fit_trees_inputs("fit_trees-tree")
    assert (estimator.max_depth, estimator.get_depth()) == (4, 4)
    audit(estimator, X, y)


def write_missing_fixtures():
    for name in CONVERTED + FUNCTIONAL:
        if (path := SAVED / f"v{FORMAT_VERSION}" / f"{name}.pickle").exists():
            continue
        rows = encode_new_rows(model := create_model(name), name)
        results = {"rows": np.where(np.isnan(rows), None, rows), **compute_results(model, rows)}
        path.write_bytes(pickle.dumps(model))
        text = json.dumps({key: values.tolist() for key, values in results.items()})
        path.with_suffix(".json").write_text(text + "\n")


if __name__ == "__main__":
    write_missing_fixtures()
