"""Each mutation of a correct tree fails the audit, which names the node and the invariant."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.protocols import copy_with
from jaxcart.testing import Report, audit
from jaxcart.testing.checks.statistics import check_sums_of_squares
from jaxcart.testing.oracle.nodes import ExactNode
from jaxcart.testing.report import CheckLog
from tests.ensembles.tables import FRAME, PRICE, THREE, TWO, X, Y
from tests.oracle import Oracle
from tests.properties.problems import CUSTOM_VARIANCE
from tests.testing.mutations import assert_audit_fails, collapse_node, edit_node, list_splits

X_MISSING = np.where(np.arange(X.size).reshape(X.shape) % 7, X, np.nan)
FITS = {
    "squared_error": (DecisionTreeRegressor(), X, Y),
    "offset": (DecisionTreeRegressor(), X, Y + 1e12),
    "gini": (DecisionTreeClassifier(), X, TWO),
    "custom": (DecisionTreeRegressor(criterion=CUSTOM_VARIANCE), X_MISSING, Y),
}


@pytest.fixture(
    scope="module",
    params=["squared_error", "offset", "gini", pytest.param("custom", marks=pytest.mark.slow)],
)
def fit(request):
    model, *data = FITS[request.param]
    return model.set_params(max_depth=3).fit(*data), *data


def test_audit_correct_tree_counts_every_node(fit):
    report, tree = audit(*fit), fit[0].tree_
    assert {report.checked[name] for name in ("count", "weight", "value")} == {tree.node_count}
    assert report.checked["best split"] == tree.n_leaves - 1 == report.checked["leaf"] - 1
    assert report.checked["sums of squares"] == (fit[0].criterion == "squared_error")
    assert f"best split: {tree.n_leaves - 1}" in str(report)
    assert ("Not checked" in str(report)) == (fit[0].criterion is CUSTOM_VARIANCE)


@pytest.mark.parametrize(
    ("array", "transform", "invariant"),
    [
        ("n_node_samples", lambda n: n + 1, "count"),
        ("weighted_n_node_samples", lambda w: w * (1 + 1e-11), "weight"),
        ("value", lambda value: value * (1 + 1e-9), "value"),
        ("value", lambda value: np.nan, "value"),
        ("impurity", lambda impurity: impurity + 1e-7, "impurity"),
        ("impurity_decrease", lambda decrease: decrease + 1e-7, "impurity"),
    ],
)
def test_audit_wrong_statistic_fails(fit, array, transform, invariant):
    model, *data = fit
    for node in 0, 2, model.tree_.node_count - 1:
        assert_audit_fails(
            f"node {node}: {invariant}: {array}", edit_node(model, array, node, transform), *data
        )


def test_audit_wrong_split_fails(fit):
    model, features, y = fit
    rows = Oracle(*fit).node_rows
    for node in list_splits(model):
        x = features[rows[node], model.tree_.feature[node]]
        shifted = edit_node(model, "threshold", node, lambda t, x=x: x[x > t].min())
        assert_audit_fails(
            re.compile(f"node {node}: (best split|tie rule|structure)"), shifted, features, y
        )
        perturbed = edit_node(model, "threshold", node, lambda t: np.nextafter(t, np.inf))
        assert_audit_fails(f"node {node}: threshold", perturbed, features, y)
        other = edit_node(model, "feature", node, lambda feature: (feature + 1) % 5)
        assert_audit_fails(re.compile(f"node {node}: (best split|structure)"), other, features, y)
        flipped = edit_node(model, "missing_go_to_left", node, lambda left: 1 - left)
        assert_audit_fails(
            re.compile(f"node {node}: (missing values|best split)"), flipped, features, y
        )
        assert_audit_fails(
            f"node {node}: leaf: it should have been", collapse_node(model, node), features, y
        )


@pytest.mark.parametrize(
    ("array", "value", "prefix"),
    [
        ("children_right", 0, "structure"),
        ("children_right", 99, "structure"),
        ("children_left", -1, "structure"),
        ("feature", 5, "structure"),
        ("threshold", np.inf, "structure"),
        ("neighbours", 0.5, "threshold: neighbours is"),
    ],
)
def test_audit_invalid_arrays_fail(array, value, prefix):
    model = DecisionTreeRegressor(max_depth=3).fit(X, Y)
    assert_audit_fails(f"node 1: {prefix}", edit_node(model, array, 1, lambda _: value), X, Y)


def test_audit_later_tied_split_fails():
    duplicated, y = np.tile(np.arange(4.0)[:, None], 2), [0.1, 0.7, 0.7, 0.1]
    model = DecisionTreeRegressor(max_depth=1).fit(duplicated, y)
    assert_audit_fails(
        "node 0: tie rule", edit_node(model, "feature", 0, lambda _: 1), duplicated, y
    )
    assert_audit_fails(
        "node 0: tie rule", edit_node(model, "threshold", 0, lambda _: 2.5), duplicated, y
    )


def test_audit_split_worse_by_two_tolerances_fails():
    features, y = np.arange(4.0)[:, None], np.array([0, 1, 1, 0.0])
    model = DecisionTreeRegressor(max_depth=1).fit(features, y)
    audit(model, features, y - [0, 0, 0, 1e-13])
    with pytest.raises(AssertionError, match="node 0: best split"):
        audit(model, features, y - [0, 0, 0, 1.6e-12])  # 2.1 tolerances better


@pytest.mark.parametrize(
    "limit",
    [
        {"max_depth": 2},
        {"min_samples_split": 0.4},
        {"min_samples_leaf": 30},
        {"min_weight_fraction_leaf": 0.15},
        {"min_impurity_decrease": 0.2},
        {"max_leaf_nodes": 5},
    ],
    ids=str,
)
def test_audit_violated_or_undeclared_limit_fails(limit):
    unlimited = DecisionTreeRegressor(max_depth=4).fit(X, Y)
    limited = DecisionTreeRegressor(**{"max_depth": 4, **limit}).fit(X, Y)
    audit(limited, X, Y)
    assert_audit_fails(
        re.compile(f".*: limits: .*{next(iter(limit))}"), copy_with(unlimited, **limit), X, Y
    )
    assert_audit_fails(
        re.compile(r"node \d+: (leaf|best split)"), copy_with(unlimited, tree_=limited.tree_), X, Y
    )


def test_audit_violated_monotonic_constraint_fails():
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = DecisionTreeRegressor(max_depth=1).fit(frame, Y)
    audit(copy_with(model, monotonic_cst={"a": 1}), frame, Y)
    wrong = copy_with(model, monotonic_cst={"a": -1})
    assert_audit_fails("node 0: limits: its split violates monotonic_cst", wrong, frame, Y)


def test_audit_growth_not_best_first_fails():
    full = DecisionTreeRegressor(max_depth=2).fit(X, Y)
    weaker, stronger = sorted(list_splits(full)[1:], key=full.tree_.impurity_decrease.__getitem__)
    audit(copy_with(collapse_node(full, weaker), max_leaf_nodes=3), X, Y)
    assert_audit_fails(
        f"node {stronger}: leaf", copy_with(collapse_node(full, stronger), max_leaf_nodes=3), X, Y
    )


def test_audit_tied_right_leaf_split_first_fails():
    features, y = np.arange(4.0)[:, None], [0, 1, 10, 11]
    full = DecisionTreeRegressor().fit(features, y)
    audit(copy_with(collapse_node(full, 4), max_leaf_nodes=3), features, y)
    assert_audit_fails(
        "node 1: leaf", copy_with(collapse_node(full, 1), max_leaf_nodes=3), features, y
    )


@pytest.mark.slow
def test_audit_category_on_wrong_side_fails():
    model = DecisionTreeRegressor(max_depth=1).fit(FRAME[["colour"]], PRICE)
    audit(model, FRAME[["colour"]], PRICE)
    wrong = edit_node(model, "category_left", 0, np.logical_not)
    assert_audit_fails("node 0: best split", wrong, FRAME[["colour"]], PRICE)


@pytest.mark.slow
def test_audit_many_categories_searches_order_by_mean():
    features = np.column_stack([np.arange(240) % 40, np.zeros(240)])
    model = DecisionTreeRegressor(max_depth=2, categorical_features=[0]).fit(features, Y)
    assert not audit(model, features, Y).unchecked
    assert_audit_fails(
        "node 0: best split", edit_node(model, "category_left", 7, np.logical_not), features, Y
    )
    limited = model.set_params(min_samples_leaf=70).fit(features, Y)
    assert "subsets of many categories" in str(audit(limited, features, Y))


@pytest.mark.parametrize("draws", [{"max_features": 2}, {"splitter": "random"}], ids=str)
def test_audit_random_draws_checks_remaining_invariants(draws):
    model = copy_with(DecisionTreeRegressor(max_depth=3).fit(X, Y), **draws)
    assert "drawn" in str(audit(model, X, Y))
    assert_audit_fails("node 1: leaf", collapse_node(model, 1), X, Y)
    assert_audit_fails(
        "node 1: leaf", copy_with(collapse_node(model, 1), min_impurity_decrease=1e-15), X, Y
    )
    assert_audit_fails("node 3: value", edit_node(model, "value", 3, np.negative), X, Y)


def test_audit_worst_feature_with_two_sampled_fails():
    features = np.column_stack([X[:, 4], Y, Y**3])
    restricted = DecisionTreeRegressor(max_depth=1).fit(features * [1, 0, 0], Y)
    audit(copy_with(restricted, max_features=1), features, Y)
    assert_audit_fails("node 0: best split", copy_with(restricted, max_features=2), features, Y)


def test_sums_of_squares_scaled_values_fail():
    oracle = Oracle(model := DecisionTreeRegressor(max_depth=1).fit(X, Y), X, Y)
    dataset, log = oracle.dataset, CheckLog(Report())
    scaled = replace(dataset.case.nodes, value=model.tree_.value * (1 - 1e-9))
    dataset.case = replace(dataset.case, nodes=scaled)
    check_sums_of_squares(
        log, {n: ExactNode(dataset, oracle.node_rows[n]) for n in (1, 2)}, dataset.root
    )
    assert [violation.invariant for violation in log.violations] == ["sums of squares"]


@pytest.mark.slow
def test_audit_string_labels_and_class_weight_match_fit():
    labels = np.array(["low", "middle", "high"])[THREE]
    model = DecisionTreeClassifier(max_depth=3, class_weight={"low": 2}).fit(X, labels)
    audit(model, X, labels)
    assert_audit_fails("node 0: weight", copy_with(model, class_weight=None), X, labels)


def test_audit_invalid_arguments_raise():
    model = DecisionTreeClassifier(max_depth=1).fit(X, TWO)
    for error, message, *arguments in [
        (NotFittedError, "not fitted", DecisionTreeRegressor(), X, Y),
        (TypeError, "scikit-learn's Ridge", Ridge(), X, Y),
        (TypeError, "Audit the estimator", model.to_jax(), X, TWO),
        (ValueError, "4 features", model, X[:, :4], TWO),
        (ValueError, "240 rows", model, X, TWO[1:]),
        (ValueError, r"\[2\], which are not among", model, X, THREE),
        (ValueError, "2 outputs", model, X, np.c_[TWO, TWO]),
        (ValueError, "Negative", model, X, TWO, -np.ones(240)),
    ]:
        with pytest.raises(error, match=message):
            audit(*arguments)


@pytest.mark.slow
def test_audit_without_hypothesis_passes():
    script = """
import sys
sys.modules["hypothesis"] = None
import jaxcart
assert "jaxcart.testing" not in sys.modules
testing = jaxcart.testing
from sklearn.tree import DecisionTreeRegressor
X, y = [[0], [1]], [0, 1]
print(testing.audit(DecisionTreeRegressor().fit(X, y), X, y))
testing.strategies
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "best split: 1" in result.stdout
    assert "pip install hypothesis" in result.stderr
