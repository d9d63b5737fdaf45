"""Fit and predict on missing values, categories, times and sparse matrices."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor

TOWNS = ["Aalen", "Bonn", "Celle", "Dessau"]


@pytest.fixture(scope="module")
def trips():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "town": rng.choice(TOWNS, 120),
            "bags": pd.array(rng.choice([0, 1, 2, None], 120), dtype="Int64"),
            "return": rng.random(120) < 0.5,
            "start": pd.date_range("2024-03-30", periods=120, freq="h", tz="Europe/Berlin"),
        }
    )
    is_late = np.arange(120) >= 70
    return X, 8.0 * X.town.isin(["Aalen", "Celle"]) + 4 * X.bags.isna() + 2 * X["return"] + is_late


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_mixed_frame_from_any_library_fits_exactly(trips, convert):
    X, y = trips
    model = pickle.loads(pickle.dumps(DecisionTreeRegressor().fit(convert(X), y)))
    assert model.feature_names_in_.tolist() == list(X)
    assert model.is_categorical_.tolist() == [True, False, False, False]
    assert model.tree_.feature[0] == 0
    assert_allclose(model.predict(X), y)


def test_predict_ignores_time_zone_unit_and_category_order(trips):
    X, y = trips
    X_test = X.assign(
        town=pd.Categorical(X.town, TOWNS[::-1]),
        start=X.start.dt.tz_convert("Asia/Seoul").dt.as_unit("s"),
    )
    model = DecisionTreeRegressor().fit(X, y)
    assert_allclose(model.predict(X_test), y)
    assert_allclose(model.predict(X[X.town == "Dessau"]), y[X.town == "Dessau"])


def test_unseen_category_follows_missing_values():
    X = pd.DataFrame({"town": ["Aalen", "Aalen", "Aalen", "Bonn", None]})
    model = DecisionTreeRegressor().fit(X, [1, 1, 1, 5, 5])
    assert_array_equal(model.predict(pd.DataFrame({"town": ["Ulm", None, "Aalen"]})), [5, 5, 1])


def test_listed_numbers_are_split_by_subset():
    X, y = np.array([[10], [20], [30], [40]]), [0, 1, 0, 1]
    model = DecisionTreeRegressor(max_depth=1, categorical_features=[0]).fit(X, y)
    assert_array_equal(model.predict(X[::-1].astype(float)), y[::-1])


def test_sparse_input_matches_dense():
    rng = np.random.default_rng(0)
    X = rng.choice([0, 0, 0, -1.5, 2, np.nan], (100, 4))
    y = rng.integers(2, size=100)
    dense = DecisionTreeClassifier().fit(X, y)
    model = DecisionTreeClassifier().fit(sparse.csc_array(X), y)
    assert_array_equal(model.tree_.threshold, dense.tree_.threshold)
    assert_array_equal(model.predict_proba(sparse.csr_matrix(X)), dense.predict_proba(X))


def test_refit_replaces_schema(trips):
    model = DecisionTreeRegressor().fit(*trips).fit(np.eye(2), [0, 1])
    assert not hasattr(model, "feature_names_in_")
    assert (model.n_features_in_, model.is_categorical_) == (2, None)
