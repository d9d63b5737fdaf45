"""`export_text`, and the rules of `export_rules`."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingRegressor,
    RandomForestRegressor,
    export_rules,
    export_text,
    load,
    save,
)
from jaxcart.display.number_format import format_number_in_range
from jaxcart.growth.assemble import compute_threshold
from tests.export.models import get_fitted_model, make_chain_model, make_column, make_dataset

MICROSECOND_TEXT = "2023-11-14 22:13:20.000001"


def export_lines(X, y, **options):
    return export_text(DecisionTreeRegressor().fit(X, y), **options).splitlines()


def test_text_of_small_tree_matches_expected():
    model = DecisionTreeRegressor().fit(make_column([1, 2, 3, np.nan]), [0, 10, 11, 0])
    assert export_text(model, feature_names=["age"]) == (
        "|--- age <= 1.50 or missing\n"
        "|   |--- value: 0.00\n"
        "|--- age > 1.50\n"
        "|   |--- age <= 2.50\n"
        "|   |   |--- value: 10.00\n"
        "|   |--- age > 2.50 or missing\n"
        "|   |   |--- value: 11.00\n"
    )
    assert export_text(model, max_depth=0, spacing=1, decimals=1, show_missing=False) == (
        "|- feature_0 <= 1.5\n"
        "| |- value: 0.0\n"
        "|- feature_0 > 1.5\n"
        "| |- truncated branch of 2 leaves\n"
    )


def test_single_node_tree_has_one_rule():
    model = DecisionTreeRegressor().fit(make_column([1, 2]), [3, 3])
    assert export_text(model) == "|--- value: 3.00\n"
    assert export_rules(model)["rule"] == ["always"]


def test_split_on_missingness_reads_is_missing():
    assert export_lines(make_column([1, 2, np.nan]), [0, 0, 1])[::2] == [
        "|--- feature_0 is not missing",
        "|--- feature_0 is missing",
    ]


def test_threshold_when_tiny_or_exact_keeps_digits():
    assert export_lines(make_column([1e-7, 2e-7]), [0, 1])[0] == "|--- feature_0 <= 1.5e-07"
    assert export_lines(make_column([1, 1 + 2**-20]), [0, 1], decimals=None)[0].endswith(
        repr(1 + 2**-21)
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.to_datetime(["2024-01-01", "2024-01-03"]), "2024-01-02"),
        (pd.to_datetime(["2024-01-01", "2024-01-02"]), "2024-01-01 12:00:00"),
        (pd.to_timedelta([1, 2], "h"), "1:30:00"),
        (pd.to_timedelta([1, 2], "ms"), "0.0015 s"),
        (
            pd.to_datetime([1_700_000_000_000_001, 1_700_000_000_000_002], unit="us"),
            MICROSECOND_TEXT,
        ),
        (pd.to_timedelta([90_100, 90_300], "ms"), "0:01:30.200"),
    ],
)
def test_time_threshold_is_formatted_as_time(values, expected):
    assert export_lines(pd.DataFrame({"t": values}), [0, 1])[0] == f"|--- t <= {expected}"


SEOUL_TIMES = pd.DataFrame(
    {"t": pd.to_datetime(["2024-01-01", "2024-01-03"]).tz_localize("Asia/Seoul")}
)


@pytest.mark.parametrize(
    "X",
    [SEOUL_TIMES, SEOUL_TIMES.astype(object), pl.from_pandas(SEOUL_TIMES), pa.table(SEOUL_TIMES)],
)
def test_time_with_zone_is_marked_utc(X, tmp_path):
    save(DecisionTreeRegressor().fit(X, [0, 1]), tmp_path / "tree")
    assert export_rules(load(tmp_path / "tree"))["rule"][0] == "t <= 2024-01-01 15:00:00 UTC"
    categorical_model = DecisionTreeRegressor(categorical_features=[0]).fit(X, [0, 1])
    assert "t = 2023-12-31 15:00:00 UTC" in export_rules(categorical_model)["rule"]


def test_time_with_unknown_zone_is_marked_utc():
    model = DecisionTreeRegressor().fit(SEOUL_TIMES, [0, 1])
    model.schema_ = replace(model.schema_, zoned=None)  # as after the migration of an old pickle
    assert export_rules(model)["rule"][0] == "t <= 2024-01-01 15:00:00 UTC"


def test_nanosecond_labels_keep_dtype():
    X, y = make_column([0, 1]), np.array(["2024-01-01", "2024-01-02"], "M8[ns]")
    rules = export_rules(DecisionTreeClassifier().fit(X, y))
    np.testing.assert_array_equal(np.array(rules["prediction"]), y, strict=True)


def test_line_break_in_feature_name_is_escaped():
    assert (
        export_lines(make_column([0, 1]), [0, 1], feature_names=["a\nb"])[0] == r"|--- a\nb <= 0.50"
    )


def test_leaf_shows_class_weights_and_class_names():
    model = get_fitted_model("DecisionTreeClassifier").prune(ccp_alpha=1)
    assert export_text(model, show_weights=True) == "|--- weights: [40, 40, 40] class: high\n"
    assert export_text(model, class_names=np.array(["H", "L", "M"])) == "|--- class: H\n"
    assert export_rules(model, class_names=["H", "L", "M"])["prediction"] == ["H"]


def test_prediction_with_multiple_outputs_is_list():
    model = DecisionTreeClassifier().fit(make_column([0, 1]), [["a", "x"], ["b", "y"]])
    assert "class: [b, y]" in export_text(model)
    rules = export_rules(model, class_names=[["A", "B"], ["X", "Y"]])
    assert rules["prediction"] == [["A", "X"], ["B", "Y"]]
    assert rules["probability"] == [[1, 1], [1, 1]]
    with pytest.raises(ValueError, match=r"class_names .* 2 outputs"):
        export_text(model, class_names=[["A", "B"]])


def satisfies_clause(row, clause):
    """Return whether `row` satisfies `clause`, judging by its text alone."""
    if clause.startswith("("):
        clause = clause.removeprefix("(").removesuffix(" or missing)")
        name = re.search(r"\b(a|b|c|town|zone)\b", clause)[0]
        return pd.isna(row[name]) or satisfies_clause(row, clause)
    if match := re.fullmatch(r"(\w+) is (not )?missing", clause):
        return pd.isna(row[match[1]]) != bool(match[2])
    if match := re.fullmatch(r"(\w+) = (.*)", clause):
        return str(row[match[1]]) == match[2]
    if match := re.fullmatch(r"(\w+) (not )?in \{(.*)\}", clause):
        return (str(row[match[1]]) in match[3].split(", ")) != bool(match[2])
    return eval(clause, {}, row)


@pytest.mark.parametrize("kind", ["DecisionTreeClassifier", "DecisionTreeRegressorCV"])
def test_exact_rules_select_leaf_of_every_row(kind):
    model, X = get_fitted_model(kind), make_dataset(True, seed=1)[0]
    X.loc[::7, "town"], X.loc[::5, "a"] = "unseen", np.nan
    rules = pl.DataFrame(export_rules(model, decimals=None, show_missing=True)).to_dicts()
    for row, leaf, prediction in zip(X.to_dict("records"), model.apply(X), model.predict(X)):
        (match,) = (
            r for r in rules if all(satisfies_clause(row, c) for c in r["rule"].split(" and "))
        )
        assert (match["leaf"], match["prediction"]) == (leaf, prediction)
    assert sum(rule["samples"] for rule in rules) == 120


@pytest.mark.parametrize(
    "kind",
    ["DecisionTreeClassifier", pytest.param("RandomForestRegressor", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("is_held_out", [False, True])
def test_rounded_rules_hold_for_training_and_passed_rows(kind, is_held_out):
    model, X = get_fitted_model(kind), make_dataset(True, seed=int(is_held_out))[0]
    model = model[0] if "Forest" in kind else model
    if is_held_out:
        X.loc[::5, "a"] = np.nan
    rules = pl.DataFrame(export_rules(model, X if is_held_out else None)).to_dicts()
    for row, leaf in zip(X.to_dict("records"), model.apply(X)):
        (match,) = (
            r for r in rules if all(satisfies_clause(row, c) for c in r["rule"].split(" and "))
        )
        assert match["leaf"] == leaf


@pytest.mark.parametrize(
    "ensemble",
    [
        RandomForestRegressor(6, max_depth=4, random_state=0),
        GradientBoostingRegressor(n_estimators=6, subsample=0.5, random_state=0),
    ],
)
def test_member_rules_hold_for_unsampled_missing_values(ensemble):
    X, y = make_dataset(True)
    X.loc[0, "a"] = X.loc[1, "zone"] = np.nan
    for member in np.array(ensemble.fit(X, y).estimators_, object).flat:
        rules = export_rules(member)
        rule_by_leaf = dict(zip(rules["leaf"], rules["rule"]))
        for row, leaf in zip(X.astype({"zone": object}).to_dict("records"), member.apply(X)):
            assert all(
                satisfies_clause(row, clause) for clause in rule_by_leaf[leaf].split(" and ")
            )
        assert not member.tree_.saw_missing[member.tree_.feature == 2].any()


def test_member_rules_hold_for_unsampled_decimals():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(20, 90, (200, 3)) / 1000 + 1, columns=list("abc")).round(3)
    member = RandomForestRegressor(1, random_state=0).fit(X, rng.normal(size=200))[0]
    rules, leaves = export_rules(member), member.apply(X)
    for leaf, rule in zip(rules["leaf"], rules["rule"]):
        assert (X.eval(rule, engine="python") == (leaves == leaf)).all()
        assert not re.search(r"\.\d{5}", rule)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.23456, 7.89012], "4.56"),
        ([50.111, 50.112], "50.111"),
        ([50.1101, 50.1199], "50.115"),
        ([-93.619754, -93.619751], "-93.619753"),
        ([0.012301, 0.012399], "0.01235"),
        ([-1e-9, 0], "-5e-10"),
        ([1e20, 1.0002e20], "1e+20"),
        ([1, np.nextafter(1, 2)], "1"),
        ([0, 5e-324], "0"),
        ([1.2345, np.inf], "1.24"),
        ([-np.inf, 3], "-inf"),
        ([100, 300], "200"),
        (np.float32([0.395, 0.4]), "0.398"),
    ],
)
def test_threshold_has_fewest_digits_that_separate_rows(values, expected):
    model = DecisionTreeRegressor().fit(np.array(values)[:, None], [0, 1])
    assert export_rules(model, feature_names=["x"])["rule"] == [
        f"x <= {expected}",
        f"x > {expected}",
    ]


@given(
    st.lists(st.floats(allow_nan=False), min_size=2, max_size=2, unique=True), st.integers(0, 20)
)
def test_formatted_threshold_separates_neighbours(values, decimals):
    low, high = sorted(values)
    threshold = compute_threshold(np.float64(low), np.float64(high)).item()
    assert low <= float(format_number_in_range(threshold, low, high, decimals)) < high


def test_category_rules_show_missing_only_if_seen():
    X = pd.DataFrame({"Records": ["no", "no", "yes"]})
    model = DecisionTreeRegressor().fit(X, [0, 0, 1])
    assert export_rules(model)["rule"] == ["Records = no", "Records = yes"]
    assert export_rules(model, show_missing=True)["rule"][0] == "(Records not in {yes} or missing)"
    X = pd.DataFrame({"x": ["a", "a", "b, c", None]})
    assert export_lines(X, [0, 0, 1, 0])[::2] == ["|--- x = a or missing", "|--- x = 'b, c'"]
    assert export_lines(X, [0, 0, 0, 1])[2] == "|--- x is missing"
    assert "missing" not in "".join(export_lines(make_column([0, 1, 2]), [0, 1, 2]))


def test_branch_lists_only_reachable_categories():
    lines = export_lines(pd.DataFrame({"x": list("abbcc")}), [0, 1, 1, 9, 9])
    assert [line.split("- ")[1] for line in lines if "value" not in line] == [
        *("x in {a, b}", "x = a", "x = b", "x = c")
    ]


def test_tree_deeper_than_recursion_limit_exports():
    assert export_text(make_chain_model(1099), max_depth=None).count("value") == 1100
    assert export_rules(make_chain_model(1099))["rule"][-2] == "1097.5 < feature_0 <= 1098.5"


@pytest.mark.parametrize(
    "options",
    [
        {"feature_names": ["a"]},
        {"feature_names": "abcde"},
        {"class_names": ["a", "b"]},
        {"max_depth": -1},
        {"decimals": 1.5},
        {"spacing": 0},
    ],
)
def test_invalid_argument_raises_with_parameter_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        export_text(get_fitted_model("DecisionTreeClassifier"), **options)


def test_unfitted_tree_or_ensemble_raises():
    with pytest.raises(NotFittedError):
        export_text(DecisionTreeRegressor())
    forest = get_fitted_model("RandomForestRegressor")
    with pytest.raises(TypeError, match="estimators_"):
        export_text(forest)
    assert "town" in export_text(forest.estimators_[0])
