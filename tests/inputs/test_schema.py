"""Which columns are categorical, and how a later `X` is checked against the training columns."""

import json
import pickle
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxcart import DecisionTreeRegressor
from jaxcart.inputs.features import MAX_INFERRED_CATEGORIES, read_features

NUMBERS = pd.DataFrame({"a": [1.5, 2.5], "b": [30, 10], "c": [True, False]})
MIXED = NUMBERS.assign(town=["Ulm", "Bonn"], day=pd.to_datetime(["2020-01-01", "2021-01-01"]))


@pytest.mark.parametrize(
    "listed",
    [["b"], [1], (np.int8(1),), [False, True, False], NUMBERS.columns[1:2], NUMBERS.columns == "b"],
)
def test_categorical_features_accepts_names_indices_and_masks(listed):
    schema, matrix = read_features(NUMBERS, listed)
    assert_array_equal(schema.categorical_mask, [False, True, False])
    assert_array_equal(matrix, [[1.5, 1, 1], [2.5, 0, 0]])


@pytest.mark.parametrize("listed", ["from_dtype", None, [], [False] * 3])
def test_no_listed_feature_gives_no_mask(listed):
    assert read_features(NUMBERS, listed)[0].categorical_mask is None


@pytest.mark.parametrize("listed", [["z"], [3], [-1], [True], [0.0], "b", 1, [[0]], ["a", 1]])
def test_invalid_categorical_features_raises(listed):
    with pytest.raises(ValueError, match="categorical_features"):
        read_features(NUMBERS, listed)


def test_listed_name_without_column_names_raises():
    with pytest.raises(ValueError, match="no column names"):
        read_features(np.ones((2, 2)), ["a"])


@pytest.mark.parametrize("listed", [None, ["b"]])
def test_unlisted_string_column_raises(listed):
    with pytest.raises(ValueError, match=r"Column 'town' .* not in categorical_features"):
        read_features(MIXED, listed)


def test_high_cardinality_strings_raise_unless_declared():
    X = pd.DataFrame({"id": [f"row {i}" for i in range(MAX_INFERRED_CATEGORIES + 1)]})
    with pytest.raises(ValueError, match=r"'id' .* 1,001 .* Drop .* convert .* categorical_feat"):
        read_features(X)
    assert len(read_features(X[1:])[0].levels[0]) == MAX_INFERRED_CATEGORIES
    assert read_features(X, ["id"])[0] == read_features(X.astype("category"))[0]


def test_schema_round_trips_through_json():
    schema, _ = read_features(MIXED, list(MIXED))
    names, kinds, levels, *_ = json.loads(json.dumps(astuple(schema)))
    restored = type(schema)(tuple(names), tuple(kinds), tuple(map(tuple, levels)))
    assert restored == schema
    assert_array_equal(restored.encode(MIXED), [[0, 1, 1, 1, 0], [1, 0, 0, 0, 1]])


VALUE_LISTS = st.lists(st.none() | st.integers(2**60, 2**60 + 3) | st.text("a1\0", max_size=2))


@given(VALUE_LISTS, VALUE_LISTS)
def test_code_decodes_to_original_value(training, X_test):
    training, X_test = [0, "a", *training], [None, *X_test]
    schema, _ = read_features([[value] for value in training], [0])
    codes = schema.encode([[value] for value in X_test])[:, 0]
    decoded = [None if np.isnan(code) else schema.levels[0][int(code)] for code in codes]
    assert decoded == [value if value in training else None for value in X_test]


def test_float_categories_match_by_value():
    schema, _ = read_features(np.array([[0.5], [np.nan], [-0.0], [np.inf], [0.0]]), [0])
    assert schema.levels == ((0, 0.5, np.inf),)
    X_test = np.array([[np.inf], [0], [7], [np.nan]], dtype=np.float32)
    assert_array_equal(schema.encode(X_test)[:, 0], [2, 0, np.nan, np.nan])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (MIXED.drop(columns="town"), "now missing:\n- town\n"),
        (MIXED.assign(extra=1), "unseen at fit time:\n- extra\n"),
        (MIXED[["b", "a", "c", "town", "day"]], "same order.*\n- b is in the position of a\n"),
        (MIXED.assign(a=["1", "2"]), "'a' of X holds text values, but held number"),
        (MIXED.assign(town=[0, 1]), "'town' of X holds number values, but held text"),
        (MIXED.assign(day=[0, 1]), "'day' of X holds number values, but held datetime"),
        (MIXED.assign(day=["2020-01-01"] * 2), "'day' of X holds text values"),
    ],
)
def test_mismatched_columns_raise(X, message):
    with pytest.raises(ValueError, match=message):
        read_features(MIXED)[0].encode(X)


def test_names_on_one_side_warn():
    array = NUMBERS.to_numpy(float)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        read_features(NUMBERS)[0].encode(array)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        read_features(array)[0].encode(NUMBERS)


def test_name_warning_points_to_caller():
    model = DecisionTreeRegressor().fit(NUMBERS, [0, 1])
    with pytest.warns(UserWarning, match="valid feature names") as warnings:
        model.predict(NUMBERS.to_numpy(float))
    assert warnings[0].filename == __file__


def test_schema_pickled_without_all_missing_uses_lenient_reader():
    schema, _ = read_features(MIXED)
    assert not pickle.loads(pickle.dumps(schema)).uses_lenient_reader
    restored = object.__new__(type(schema))
    restored.__setstate__({"names": schema.names, "kinds": schema.kinds, "levels": schema.levels})
    for migrated in restored, pickle.loads(pickle.dumps(restored)):
        assert migrated.uses_lenient_reader
        assert (migrated.all_missing, migrated.has_time_zone(4)) == ((), None)
