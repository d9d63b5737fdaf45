"""Ordered categories are split by their order, in every estimator, display and export."""

import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import (
    DecisionTreeRegressor,
    GradientBoostingRegressor,
    RandomForestRegressor,
    export_onnx,
    export_rules,
    export_sql,
    export_text,
    load,
    save,
    shap_values,
    stack_models,
)
from jaxcart.testing import audit
from tests.export.databases import evaluate_sql

BANDS = ["<25", "25-35", "35-45", "45-55", "55-65", ">65"]  # not in alphabetical order


def make_frame(values, categories=BANDS):
    return pd.DataFrame({"band": pd.Categorical(values, categories, ordered=True)})


X = make_frame(["<25", "25-35", "55-65", ">65"] * 2)
Y = np.array([8.0, 1.0, 2.0, 9.5] * 2)
ROWS = pd.DataFrame({"band": [*BANDS, "unseen", None]})


def test_ordered_category_splits_by_order():
    model = DecisionTreeRegressor(max_depth=1).fit(X, Y)
    assert export_text(model).splitlines()[::2] == ["|--- band <= 55-65", "|--- band > 55-65"]
    assert model.schema_.levels == (tuple(BANDS),) and model.is_categorical_ is None
    assert audit(model, X, Y).checked["best split"] == 1


def test_listed_ordered_category_splits_by_subsets():
    model = DecisionTreeRegressor(max_depth=1, categorical_features=["band"]).fit(X, Y)
    assert sorted(export_rules(model)["rule"]) == ["band in {25-35, 55-65}", "band in {<25, >65}"]


def test_unused_category_follows_order_and_unseen_category_is_missing():
    predictions = DecisionTreeRegressor().fit(X, Y).predict(ROWS)
    assert predictions[:6].tolist() == [8, 1, 1, 2, 2, 9.5]
    assert predictions[6] == predictions[7]


def test_rules_give_ranges_and_levels():
    table = export_rules(DecisionTreeRegressor().fit(X, Y), conditions=True)
    assert table["rule"][1] == "<25 < band <= 35-45"
    assert [path[0]["levels"] for path in table["conditions"]] == [
        BANDS[:1],
        BANDS[1:3],
        BANDS[3:5],
        BANDS[5:],
    ]


def test_monotonic_cst_follows_order():
    model = DecisionTreeRegressor(monotonic_cst={"band": 1}).fit(X, Y)
    steps = np.diff(model.predict(make_frame(BANDS)))
    assert (steps >= 0).all() and steps.any()


@pytest.mark.parametrize("categorical_features", ["from_dtype", None])
def test_arrow_dictionary_keeps_order(categorical_features):
    table = pa.concat_tables([pa.table(X), pa.table(make_frame([">65"], ["<25", ">65"]))])
    model = DecisionTreeRegressor(categorical_features=categorical_features).fit(table, [*Y, 9.5])
    assert (model.schema_.levels, model.schema_.ordered) == ((tuple(BANDS),), (0,))


def test_arrow_chunks_with_conflicting_orders_raise():
    table = pa.concat_tables([pa.table(X), pa.table(make_frame([">65"], [">65", "<25"]))])
    with pytest.raises(ValueError, match=r"'band'.*different orders"):
        DecisionTreeRegressor().fit(table, [*Y, 9.5])


def test_intervals_and_numbers_keep_declared_order():
    frame = pd.DataFrame({"size": pd.cut([1, 7, 20], [0, 5, 10, 50])})
    frame["grade"] = pd.Categorical([3, 1, 2], [3, 2, 1], ordered=True)
    schema = DecisionTreeRegressor().fit(frame, [0, 1, 2]).schema_
    assert schema.levels == (("(0, 5]", "(5, 10]", "(10, 50]"), (3, 2, 1))


def test_saved_model_keeps_order(tmp_path):
    model = DecisionTreeRegressor().fit(X, Y)
    save(model, tmp_path / "model")
    for restored in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert restored.schema_ == model.schema_
        assert_array_equal(restored.predict(ROWS), model.predict(ROWS))


@pytest.mark.slow
def test_warm_start_keeps_order_and_rejects_new_category():
    model = RandomForestRegressor(2, warm_start=True, random_state=0).fit(X, Y)
    model.set_params(n_estimators=3).fit(X.astype(str), Y)
    assert model.schema_.ordered == (0,)
    with pytest.raises(ValueError, match=r"'band' is ordered.*\['new'\]"):
        model.set_params(n_estimators=4).fit(ROWS.replace("unseen", "new"), Y)


@pytest.mark.slow
@pytest.mark.parametrize("is_numeric", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeRegressor(),
        RandomForestRegressor(3, random_state=0),
        GradientBoostingRegressor(n_estimators=3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_exports_match_predict(model, is_numeric):
    import onnxruntime

    train, rows = X, ROWS
    if is_numeric:
        train = X.assign(band=X["band"].cat.rename_categories([60, 50, 40, 30, 20, 10]))
        rows = pd.DataFrame({"band": [60, 50, 40, 30, 20, 10, 35, np.nan]})
    expected = model.fit(train, Y).predict(rows)
    audit(model, train, Y)
    function = model.to_jax()
    assert_allclose(function(rows), expected)
    assert_allclose(function(function.encode(rows)), expected)
    session = onnxruntime.InferenceSession(export_onnx(model).SerializeToString())
    assert_allclose(session.run(None, {"X": function.encode(rows)})[0], expected)
    with closing(sqlite3.connect(":memory:")) as database:
        query = export_sql(model, "sqlite")
        assert_allclose(evaluate_sql("sqlite", database, query, rows), expected)
    values, base_values = shap_values(model, rows)
    assert_allclose(values.sum(axis=1) + base_values, expected)
    if is_numeric or isinstance(model, GradientBoostingRegressor):
        with pytest.raises(ValueError, match="'band'"):
            model.to_sklearn()
    else:
        assert_allclose(model.to_sklearn(train).predict(rows), expected)


@pytest.mark.slow
def test_stack_of_different_orders_matches_each_model():
    tables = X, make_frame(X["band"], BANDS[1:] + BANDS[:1])
    models = [DecisionTreeRegressor(max_depth=1).fit(table, Y) for table in tables]
    assert_allclose(stack_models(models)(ROWS), [model.predict(ROWS) for model in models])
