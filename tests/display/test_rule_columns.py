"""The `observed_` and `conditions` columns of `export_rules`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, export_rules
from tests.export.models import get_fitted_model, make_column, make_dataset, make_labels


@pytest.mark.parametrize("seed", [0, 1], ids=["training", "held out"])
def test_observed_counts_and_rates_are_unweighted(seed):
    model = get_fitted_model("DecisionTreeClassifier", class_weight="balanced")
    X, y = make_dataset(True, seed)
    y = make_labels(y, ("high", "low", "low", "mid", "new"))
    rules = pa.table(export_rules(model, X, y)).to_pandas().set_index("leaf")
    counts = pd.crosstab(model.apply(X), y).reindex(rules.index, fill_value=0)
    sizes = counts.sum(axis=1)
    assert_array_equal(rules["observed_rows"], sizes)
    assert_array_equal(rules["observed_share"], sizes / len(X))
    for name in "high", "low", "mid", "new":
        assert_array_equal(rules[f"observed_count_{name}"], counts[name])
        assert_array_equal(rules[f"observed_rate_{name}"], counts[name] / sizes)


def test_class_weight_changes_probability_but_not_observed_rate():
    X, y = make_column([0] * 8 + [1]), [1] + [0] * 8
    model = DecisionTreeClassifier(class_weight={1: 21}).fit(X, y)
    rules = export_rules(model, X, y, class_names=["good", "bad"])
    assert (rules["probability"][0], rules["observed_rate_bad"][0]) == (0.75, 0.125)


def test_observed_mean_matches_group_by():
    model = get_fitted_model("DecisionTreeRegressorCV")
    X, y = make_dataset(True, seed=1, n_rows=9)
    rules = export_rules(model, X, y)
    means = pd.Series(y).groupby(model.apply(X)).mean().reindex(rules["leaf"])
    assert means.isna().any()
    assert_allclose(rules["observed_mean"], means)
    assert list(export_rules(model, X))[-2:] == ["observed_rows", "observed_share"]


@pytest.mark.slow
def test_observed_columns_with_multiple_outputs_have_suffixes():
    X, y = make_column([0, 1]), [[1, 5], [2, 6]]
    assert export_rules(DecisionTreeRegressor().fit(X, y), X, y)["observed_mean_1"] == [5, 6]
    assert export_rules(DecisionTreeClassifier().fit(X, y), X, y)["observed_rate_1_5"] == [1, 0]


def satisfies_condition(value, condition, categories):
    if pd.isna(value) or (categories and value not in categories):
        return condition["missing"]
    low, high, levels = condition["low"], condition["high"], condition["levels"]
    return (
        (low is None or low < value)
        and (high is None or value <= high)
        and (levels is None or value in levels)
    )


def test_conditions_select_leaf_of_every_row():
    model, X = get_fitted_model("DecisionTreeClassifier"), make_dataset(True, seed=1)[0]
    X.loc[::7, "town"], X.loc[::5, "a"] = "unseen", np.nan
    rules, categories = export_rules(model, conditions=True), dict(zip(X, model.schema_.levels))
    for row, leaf in zip(X.to_dict("records"), model.apply(X)):
        matches = [
            all(
                satisfies_condition(row[c["feature"]], c, categories[c["feature"]])
                for c in conditions
            )
            for conditions in rules["conditions"]
        ]
        assert np.compress(matches, rules["leaf"]).tolist() == [leaf]


def test_condition_bound_on_datetime_is_datetime():
    X = pd.DataFrame({"day": pd.to_datetime(["2024-01-01", "2024-01-02"])})
    rules = export_rules(DecisionTreeRegressor().fit(X, [0, 1]), conditions=True)
    assert rules["conditions"][0][0]["high"] == np.datetime64("2024-01-01T12")


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (None, [0, 1], "X must be given"),
        ([[0]], [0, 1], "1 rows"),
        ([[0]], [[0, 1]], "2 outputs"),
        ([[0]], ["0"], "type seen in fit"),
    ],
)
def test_invalid_data_raises_with_cause(X, y, message):
    with pytest.raises(ValueError, match=message):
        export_rules(DecisionTreeClassifier().fit([[0], [1]], [0, 1]), X, y)


@pytest.mark.parametrize("estimator_class", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_sample_weight_equals_repeated_rows(estimator_class):
    model = estimator_class().fit([[0], [1], [2]], [0, 1, 0])
    X, y, weight = np.array([[0], [0], [1], [1], [2]]), np.array([0, 1, 1, 0, 1]), [3, 1, 2, 0, 0]
    table = export_rules(model, X, y, sample_weight=weight)
    expected = export_rules(model, X.repeat(weight, axis=0), y.repeat(weight))
    assert table.pop("observed_rows") == [2, 2, 1]
    assert table.pop("observed_weight") == expected.pop("observed_rows") == [4, 2, 0]
    np.testing.assert_equal(table, expected)
    with pytest.raises(ValueError, match="X must be given if sample_weight is"):
        export_rules(model, sample_weight=weight)
