"""`export_sql` agrees with the model's methods in each database."""

import copy
import datetime as dt
import sqlite3
import sys

import numpy as np
import pandas as pd
import pytest
import sqlglot
from sklearn.exceptions import NotFittedError

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, export_sql
from jaxcart.export.sql import predictions, trees
from tests.export.databases import evaluate_sql
from tests.export.models import (
    get_fitted_model,
    make_chain_model,
    make_dataset,
    make_labels,
    parametrize_estimators,
)

CLASSIFIER, REGRESSOR = "DecisionTreeClassifier", "DecisionTreeRegressor"


@pytest.fixture
def run_sql(dialect, connection):
    """Return a function that exports a model and evaluates the SQL on a frame."""

    def run_sql(model, X, **options):
        return np.array(evaluate_sql(dialect, connection, export_sql(model, dialect, **options), X))

    return run_sql


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-14, strict=True)


def assert_leaves_match(run_sql, training, others=None, **options):
    """Fit a tree with a leaf for each `training` value, and compare on those and `others`."""
    X = pd.DataFrame({"x": training})
    model = DecisionTreeRegressor(**options).fit(X, np.arange(len(X)) ** 2)
    assert model.get_n_leaves() == len(X)
    for rows in X, X if others is None else pd.DataFrame({"x": others}):
        np.testing.assert_array_equal(run_sql(model, rows), model.predict(rows))


@parametrize_estimators()
def test_sql_matches_estimator(estimator_name, run_sql):
    model = get_fitted_model(estimator_name)
    X = pd.concat([make_dataset(True)[0], make_dataset(True, seed=1)[0]], ignore_index=True)
    X.loc[120::5, "town"], X.loc[121::5, "town"], X.loc[120::7, "a"] = "Jena", " ULM", np.nan
    X["zone"] = X["zone"].astype(float).mask(X.index % 9 == 8, 3).mask(X.index % 11 == 10)
    if "Regressor" in estimator_name:
        assert_close(run_sql(model, X), model.predict(X))
        return
    np.testing.assert_array_equal(run_sql(model, X), model.predict(X))
    for method in "predict_proba", "decision_function":
        if hasattr(model, method):
            columns = [run_sql(model, X, method=method, label=label) for label in model.classes_]
            assert_close(np.transpose(columns), getattr(model, method)(X))


@pytest.mark.parametrize("loss", ["log_loss", "exponential"])
def test_binary_boosting_matches_estimator(loss, run_sql):
    X, y = make_dataset(True)
    model = copy.copy(get_fitted_model("GradientBoostingClassifier")).set_params(
        loss=loss, learning_rate=1
    )
    model.fit(X, y > 3)
    np.testing.assert_array_equal(run_sql(model, X), model.predict(X))
    assert_close(run_sql(model, X, method="decision_function"), model.decision_function(X))
    assert_close(run_sql(model, X, method="predict_proba"), model.predict_proba(X)[:, 1])
    assert_close(
        run_sql(model, X, method="predict_proba", label=False), model.predict_proba(X)[:, 0]
    )
    model.baseline_ = np.array([5000.0])
    assert_close(run_sql(model, X, method="predict_proba", label=False), np.zeros(len(X)))


def test_tied_votes_predict_first_class(run_sql):
    model = copy.copy(get_fitted_model("RandomForestClassifier", max_depth=None))
    X = make_dataset(True, seed=1)[0]
    model.estimators_ = model.estimators_[:2]
    assert (model.predict_proba(X).max(axis=1) == 0.5).any()
    np.testing.assert_array_equal(run_sql(model, X), model.predict(X))


@pytest.mark.slow
def test_output_argument_selects_output(run_sql):
    X, y = make_dataset(True)
    model = DecisionTreeRegressor(max_depth=5).fit(X, np.c_[y, -(y**2) / 9])
    assert_close(run_sql(model, X, output=1), model.predict(X)[:, 1])
    with pytest.raises(ValueError, match="output must be from 0 to 1"):
        run_sql(model, X)
    model = DecisionTreeClassifier(max_depth=5).fit(X, np.c_[make_labels(y, list("abcde")), y > 3])
    np.testing.assert_array_equal(run_sql(model, X, output=0), model.predict(X)[:, 0])
    assert_close(
        run_sql(model, X, output=1, method="predict_proba"), model.predict_proba(X)[1][:, 1]
    )


def test_multi_output_classifier_matches_estimator(run_sql):
    X = pd.DataFrame({"x": [0.0, 1.0, 2.0]})
    model = DecisionTreeClassifier().fit(X, [[1, 5], [2, 6], [2, 7]])
    assert run_sql(model, X, output=1).tolist() == [5, 6, 7]
    assert run_sql(model, X, output=0, method="predict_proba").tolist() == [0, 1, 1]


def test_thresholds_are_exact_in_float64(run_sql):
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(size=40) * 10.0 ** rng.integers(-200, 200, 40), rng.random(60)]
    values = np.r_[values[10:], np.arange(1, 10) / 10, rng.random(20) * 1e-300]
    adjacent = [values, np.nextafter(values, np.inf)]
    training = np.r_[*adjacent, -np.inf, np.inf, np.nan]
    assert_leaves_match(run_sql, training, np.r_[np.nextafter(values, -np.inf), 0.0, -0.0, 1e308])


def test_missing_versus_non_missing_split_matches_predict(run_sql):
    assert_leaves_match(run_sql, [1.0, np.nan], [np.inf, -np.inf, 5.0])


def test_non_float64_numeric_columns_match_predict(run_sql):
    assert_leaves_match(run_sql, [0.1, np.nextafter(0.1, 1), 0.3], np.array([0.1, 0.2], "f4"))
    assert_leaves_match(run_sql, [1, 2, 2**53 - 1, 2**53], pd.array([None, 2**52], "Int64"))
    assert_leaves_match(
        run_sql, pd.array([True, False, None], "boolean"), [0.25, 0.5, 0.75, np.nan]
    )
    categorical = {"categorical_features": ["x"]}
    assert_leaves_match(run_sql, [True, False], [0, 1, 2], **categorical)
    assert_leaves_match(run_sql, [0.1, 0.3, 7], [0.1 + 0.2, np.nan, 7.0], **categorical)
    assert_leaves_match(run_sql, [2**60, 2**60 + 1, -3], [2**60 + 2, 0], **categorical)


@pytest.mark.parametrize("categorical_features", [None, ["x"]])
def test_time_columns_match_predict(run_sql, categorical_features):
    steps = pd.to_timedelta([0, 2, 4, 999_600, 1_000_000, 1_200_000, 86_399_000_000], "us")
    between = pd.to_timedelta([1, 3, 5, 999_800, 999_801, 1_100_000, 1_100_001, None], "us")
    options = {"categorical_features": categorical_features}
    assert_leaves_match(run_sql, steps, between, **options)
    for start in "2024-03-31 00:59:59", "2024-03-31 00:59:59+05:30", "1931-01-01":
        assert_leaves_match(
            run_sql, pd.Timestamp(start) + steps, pd.Timestamp(start) + between, **options
        )
    days = [dt.date(2024, 1, 1), dt.date(2024, 1, 3), dt.date(9999, 12, 31)]
    assert_leaves_match(run_sql, days, [dt.date(2024, 1, 2), dt.date(2024, 1, 4), None], **options)
    clock = [dt.time(0, 0, 1), dt.time(0, 0, 1, 200_000), dt.time(23, 59)]
    assert_leaves_match(run_sql, clock, [dt.time(0, 0, 1, 100_000), dt.time(12), None], **options)


@pytest.mark.parametrize(
    ("training", "readable", "unreadable"),
    [
        ([1.0, 3.0], ["0.5", " 4", 4], ["", "n/a", "3,5", "true"]),
        (
            pd.to_timedelta([1, 3], "h"),
            [60.0, "04:00:00", 1e6],
            [3600 * 10**9, "36:00:00", "1 day", "12:00:00-05:00"],
        ),
        (
            pd.to_datetime(["2024-01-01", "2024-01-03"]),
            ["2024-01-01", "2024-01-03T10:00", "2024-01-02 00:00:00.5"],
            [1704067200_000, 2460310.5, "01/03/2024", "2024-13-01", "", "12:00", "now"],
        ),
    ],
    ids=["numbers", "durations", "datetimes"],
)
@pytest.mark.parametrize("dialect", ["sqlite"])
def test_sqlite_unreadable_value_fails_query(run_sql, training, readable, unreadable):
    model = DecisionTreeRegressor().fit(pd.DataFrame({"$x": training}), [0, 1])
    stored = pd.DataFrame({"$x": [*readable, None]}, dtype=object)
    assert run_sql(model, stored).tolist() == [0, 1, 1, 1]
    for value in unreadable:
        with pytest.raises(sqlite3.OperationalError, match=rf"Column \$x holds {value}, which"):
            run_sql(model, pd.DataFrame({"$x": [value]}, dtype=object))


def test_nanosecond_labels_are_written_as_datetimes(run_sql):
    X, y = pd.DataFrame({"x": [0, 1]}), np.array(["2024-01-01", "2024-01-02"], "M8[ns]")
    assert run_sql(DecisionTreeClassifier().fit(X, y), X).tolist() == list(map(str, y))


def test_category_case_and_whitespace_variants_match_predict(run_sql):
    training = ["Bonn", " Köln", "Straße", "Ulm", "ULM", "İzmir", "", "fix", None]
    others = ["bonn", "\tBONN\u00a0\n", "B onn", "KÖLN", "\u212aöln", "koln", "STRASSE", "straẞe"]
    others += ["ulm", " Ulm", "ULM ", "i̇ZMIR", "izmir", "  ", "ﬁx", "Jena"]
    assert_leaves_match(run_sql, training, others)
    training += ["Санкт-Петербург", "Οδυσσεύς"]
    assert_leaves_match(
        run_sql, training, [*others, *(category.upper() for category in training if category)]
    )


def test_special_characters_in_names_categories_and_labels_are_escaped(run_sql):
    special_texts = [
        "O'Hare",
        'a "b"',
        "`c`",
        "\\",
        "\\'; DROP TABLE x; --",
        "/* d",
        "e\nf",
        ":x",
        "%s ?",
        "$$",
    ]
    X = pd.DataFrame(
        {name: np.roll(special_texts, k) for k, name in enumerate([*special_texts, "select", "s"])}
    )
    for name in X:
        model = DecisionTreeRegressor().fit(X[[name]], range(len(X)))
        assert run_sql(model, X).tolist() == list(range(len(X)))
    rows = pd.DataFrame({"x": [0.0, 1.0]})
    for label in special_texts:
        model = DecisionTreeClassifier().fit(rows, [label, "plain"])
        assert run_sql(model, rows).tolist() == [label, "plain"]
    assert_leaves_match(run_sql, special_texts)


def test_enum_column_without_some_categories_matches_predict(run_sql):
    model = DecisionTreeRegressor().fit(pd.DataFrame({"enum": ["a", "b", "c"]}), [1, 2, 4])
    X = pd.DataFrame({"enum": pd.Categorical(["b", "A", "z", None])})
    np.testing.assert_array_equal(run_sql(model, X), model.predict(X))


def test_very_deep_tree_matches_predict(run_sql):
    X = pd.DataFrame({"feature_0": np.arange(0.0, 3000, 111)})
    np.testing.assert_array_equal(
        run_sql(make_chain_model(2500), X), np.minimum(X["feature_0"], 2500)
    )


def test_balanced_tree_respects_nesting_limit(run_sql, monkeypatch):
    monkeypatch.setattr(trees, "MAX_NESTING", 2)
    X = pd.DataFrame({"x": np.arange(128.0)})
    model = DecisionTreeRegressor().fit(X, X["x"])
    np.testing.assert_array_equal(run_sql(model, X), X["x"])
    cases = sqlglot.parse_one(export_sql(model, "postgresql")).find_all(sqlglot.exp.Case)
    outer = (case.find_ancestor(sqlglot.exp.Case) for case in cases)
    assert not any(case and case.find_ancestor(sqlglot.exp.Case) for case in outer)


def test_forest_beyond_expression_depth_limit_matches_predict(run_sql):
    model, X = copy.copy(get_fitted_model("RandomForestRegressor")), make_dataset(True)[0][:9]
    model.estimators_ = [member.prune(max_leaf_nodes=2) for member in model.estimators_] * 370
    assert_close(run_sql(model, X), model.predict(X))


def test_classes_beyond_argument_limit_match_predict(run_sql, monkeypatch):
    model, X = copy.copy(get_fitted_model("GradientBoostingClassifier")), make_dataset(True)[0][:30]
    stumps = [member.prune(max_leaf_nodes=2) for member in model.estimators_[0]]
    model.estimators_ = np.array([stumps * 67], object)
    model.classes_, model.baseline_ = np.arange(201), np.arange(201) / 1e4
    np.testing.assert_array_equal(run_sql(model, X), model.predict(X))
    monkeypatch.setattr(predictions, "MAX_CLASSES", 200)
    with pytest.raises(ValueError, match="up to 200 classes"):
        run_sql(model, X)


def test_tree_without_splits_predicts_mean(run_sql):
    X, y = make_dataset(True)
    assert_close(
        run_sql(get_fitted_model(REGRESSOR).prune(ccp_alpha=1e9), X), np.full(len(X), y.mean())
    )


def test_unused_column_may_be_absent(run_sql):
    model = DecisionTreeRegressor().fit([[0, 1], [0, 2]], [-1, -2])
    assert run_sql(model, pd.DataFrame({"B": [2]}), feature_names=["a", "B"]).tolist() == [-2]


@pytest.mark.parametrize("dialect", ["sqlite"])
def test_sqlite_absent_column_fails_query(run_sql):
    with pytest.raises(sqlite3.OperationalError, match="no such column: feature_0"):
        run_sql(make_chain_model(2), pd.DataFrame({"other": [1]}))


@pytest.mark.parametrize(
    ("estimator_name", "options", "message"),
    [
        (CLASSIFIER, {"dialect": "oracle"}, "'duckdb' or 'postgres'"),
        (CLASSIFIER, {"method": "decision_function"}, "'predict' or 'predict_proba'\\."),
        (CLASSIFIER, {"method": "predict_proba"}, "one of the classes .*'mid'"),
        (CLASSIFIER, {"method": "predict_proba", "label": "top"}, "got 'top'"),
        (CLASSIFIER, {"label": "low"}, "needs method="),
        (REGRESSOR, {"output": 1}, "from 0 to 0"),
        (REGRESSOR, {"feature_names": ["a"]}, "5 names"),
        (REGRESSOR, {"feature_names": ["a", "b", "c", "A", "e"]}, "SQLite cannot distinguish"),
        (REGRESSOR, {"feature_names": ["", "b", "c", "d", "e"]}, "empty name"),
        (REGRESSOR, {"feature_names": ["a", "b", "c", "a", "e"]}, "'a' twice"),
        (REGRESSOR, {"feature_names": ["a\0", "b", "c", "d", "e"]}, "NUL"),
    ],
)
def test_invalid_argument_raises(estimator_name, options, message):
    with pytest.raises(ValueError, match=message):
        export_sql(get_fitted_model(estimator_name), **{"dialect": "sqlite"} | options)


def test_unfitted_or_mixed_type_model_raises():
    with pytest.raises(NotFittedError):
        export_sql(DecisionTreeRegressor(), "sqlite")
    model = DecisionTreeRegressor().fit(pd.DataFrame({"x": [1, "a"]}), [0, 1])
    with pytest.raises(ValueError, match="'x' mixes numbers with strings"):
        export_sql(model, "sqlite")


def test_missing_sqlglot_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlglot", None)
    with pytest.raises(ImportError, match=r"pip install .sqlglot"):
        export_sql(make_chain_model(2), "sqlite")
