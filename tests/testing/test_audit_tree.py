"""`audit_tree` on the arrays of other implementations."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn import tree as sklearn_tree

from jaxcart import DecisionTreeRegressor
from jaxcart.testing import audit_tree
from tests.ensembles.tables import COUNTS, FRAME, PRICE, THREE, TWO, X, Y
from tests.properties.problems import CUSTOM_GINI

SPLIT_ARRAYS = "children_left", "children_right", "feature", "threshold"
STATISTIC_ARRAYS = "value", "impurity", "n_node_samples", "weighted_n_node_samples"
X_MISSING = np.where(np.arange(X.size).reshape(X.shape) % 7, X.round(1), np.nan)
STEPS, LABELS = [[0], [1], [2], [3]], ["a", "a", "b", "c"]


def to_arrays(tree, names=SPLIT_ARRAYS + STATISTIC_ARRAYS):
    """Return copies of the arrays `names` of `tree`, in a dict."""
    return {name: np.array(getattr(tree, name)) for name in names}


def create_stump(**arrays):
    """Return a tree that splits `STEPS` after the second row, with some `arrays` replaced."""
    children = {"children_left": [1, None, None], "children_right": [2, None, None]}
    return children | {"feature": [0, None, None], "threshold": [1.5, None, None]} | arrays


def audit_stump(tree, y=LABELS, **options):
    """Audit `tree` as a tree of depth 1 on `STEPS`."""
    return audit_tree(tree, STEPS, y, **{"criterion": "gini", "max_depth": 1} | options)


@pytest.mark.parametrize(
    ("parameters", "data"),
    [
        ({"criterion": "squared_error"}, (X / 3, Y)),
        ({"criterion": "squared_error", "min_samples_leaf": 9}, (X_MISSING, np.c_[Y, TWO], COUNTS)),
        ({"criterion": "absolute_error", "max_depth": 4}, (X, Y)),
        ({"criterion": "poisson", "max_leaf_nodes": 9}, (X, THREE)),
        ({"criterion": "squared_error", "monotonic_cst": [1, -1, 0, 0, 0], "max_depth": 5}, (X, Y)),
        ({"criterion": "squared_error", "ccp_alpha": 0.05}, (X, Y)),
        ({"criterion": "gini", "class_weight": "balanced"}, (X_MISSING, THREE.astype(str))),
        ({"criterion": "log_loss", "max_features": 2}, (X, np.c_[TWO, THREE])),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_audit_tree_scikit_learn_arrays_pass(parameters, data):
    kind = "Classifier" if parameters["criterion"] in ("gini", "log_loss") else "Regressor"
    model = getattr(sklearn_tree, f"DecisionTree{kind}")(random_state=0, **parameters).fit(*data)
    report = audit_tree(model.tree_, *data, **parameters)
    assert {report.checked[name] for name in ("count", "value")} == {model.tree_.node_count}


def test_audit_tree_jaxcart_tree_passes_with_and_without_rules():
    model = DecisionTreeRegressor(max_depth=3).fit(X, Y)
    assert not audit_tree(model.tree_, X, Y, jaxcart_rules=True, **model.get_params()).unchecked
    assert not audit_tree(model.tree_, X, Y, **model.get_params()).checked["tie rule"]
    with pytest.raises(AssertionError, match="leaf: it should have been split"):
        audit_tree(model.tree_, X, Y, criterion="squared_error")
    with pytest.raises(ValueError, match="X has 4 features, but tree has 5"):
        audit_tree(model.tree_, X[:, :4], Y, criterion="squared_error")
    with pytest.raises(ValueError, match=r"n_classes=\[1\], but y and criterion give \[2\]"):
        audit_tree(model.tree_, X, TWO, criterion="gini")


@pytest.mark.slow
def test_audit_tree_categorical_splits_need_jaxcart_tree():
    frame, options = FRAME[["colour"]], {"criterion": "squared_error", "max_depth": 1}
    model = DecisionTreeRegressor(**options).fit(frame, PRICE)
    assert audit_tree(model.tree_, frame, PRICE, **options).checked["best split"] == 1
    with pytest.raises(ValueError, match="categorical_features must list it"):
        audit_tree(model.tree_, model.schema_.encode(frame), PRICE, **options)
    with pytest.raises(ValueError, match="feature 0 is categorical"):
        audit_tree(to_arrays(model.tree_), frame, PRICE, **options)


@pytest.mark.parametrize("container", [dict, lambda arrays: SimpleNamespace(**arrays)])
@pytest.mark.parametrize("limits", [{"max_leaf_nodes": 9}, {"ccp_alpha": 0.05}], ids=str)
def test_audit_tree_any_node_order_passes_and_keeps_indices(container, limits):
    arrays = to_arrays(sklearn_tree.DecisionTreeRegressor(**limits).fit(X, Y).tree_)
    new_indices = np.random.default_rng(0).permutation(len(arrays["feature"]))
    for name in "children_left", "children_right":
        arrays[name] = np.where(arrays[name] < 0, -1, new_indices[arrays[name]])
    shuffled = {name: array[new_indices.argsort()].tolist() for name, array in arrays.items()}
    report = audit_tree(container(shuffled), X, Y, criterion="squared_error", **limits)
    assert report.checked["impurity"] == len(new_indices)
    shuffled["threshold"][new_indices[0]] += 0.2
    with pytest.raises(AssertionError, match=f"^node {new_indices[0]}: best split"):
        audit_tree(container(shuffled), X, Y, criterion="squared_error", **limits)


def test_audit_tree_data_frame_of_nodes_passes():
    assert audit_stump(pd.DataFrame(create_stump(value=[None, "a", "b"]))).checked["value"] == 2


def test_audit_tree_absent_statistics_are_unchecked():
    report = audit_stump(create_stump())
    assert {f"{name}: the tree has none" for name in STATISTIC_ARRAYS} < report.unchecked
    assert not report.checked["value"]


@pytest.mark.parametrize("threshold", [1, 1.25, np.nextafter(2, 0)])
def test_audit_tree_any_separating_threshold_passes_without_rules(threshold):
    audit_stump(stump := create_stump(threshold=[threshold, 0, 0]))
    with pytest.raises(AssertionError, match=r"threshold: .* but the midpoint is 1\.5"):
        audit_stump(stump, jaxcart_rules=True)


def test_audit_tree_later_tied_split_passes_without_rules():
    audit_stump(create_stump(threshold=[0.5, 0, 0]), [0, 1, 1, 0], jaxcart_rules=True)
    audit_stump(later := create_stump(threshold=[2.5, 0, 0]), [0, 1, 1, 0])
    with pytest.raises(AssertionError, match="node 0: tie rule"):
        audit_stump(later, [0, 1, 1, 0], jaxcart_rules=True)


def test_audit_tree_zero_gain_split_is_optional_without_rules():
    leaf, xor = {name: [-1] for name in SPLIT_ARRAYS}, [[0, 0], [0, 1], [1, 0], [1, 1]]
    audit_tree(leaf, xor, [0, 1, 1, 0], criterion="entropy")
    with pytest.raises(AssertionError, match="node 0: leaf"):
        audit_tree(leaf, xor, [0, 1, 1, 0], criterion="entropy", jaxcart_rules=True)


@pytest.mark.parametrize(("threshold", "correct", "wrong"), [(2, "<", "<="), (1, "<=", "<")])
def test_audit_tree_wrong_comparison_suggests_other(threshold, correct, wrong):
    audit_stump(stump := create_stump(threshold=[threshold, 0, 0]), comparison=correct)
    with pytest.raises(AssertionError, match=f"(?s)best split.*with comparison='{correct}'"):
        audit_stump(stump, comparison=wrong)


@pytest.mark.parametrize(
    ("y", "correct", "wrong"),
    [
        (LABELS, ["a", "a", "b"], ["a", "a", "a"]),
        (LABELS, [None, "a", "c"], [None, None, "c"]),
        (LABELS, [["a"], ["a"], ["c"]], [["b"], ["a"], ["c"]]),
        (LABELS, [[2, 1, 1], [2, 0, 0], [0, 1, 1]], [[2, 1, 1], [2, 0, 0], [0, 2, 2]]),
        (LABELS, [None, [1, 0, 0], [0, 0.5, 0.5]], [None, [1, 0, 0], [0, 0.4, 0.6]]),
        ([0, 0, 1, 1], [None, [1, 0, 0], [0, 1, 0]], [None, [1, 0, 1], [0, 1, 0]]),
        ([0.0, 1.0, 5.0, 7.0], [np.nan, 0.5, 6], [np.nan, 0.5, np.nan]),
        ([0.0, 1.0, 5.0, 7.0], [[3.25], [0.5], [6]], [[0], [0.5], [6]]),
    ],
)
def test_audit_tree_checks_each_form_of_value(y, correct, wrong):
    criterion = "squared_error" if isinstance(y[0], float) else "gini"
    assert audit_stump(create_stump(value=correct), y, criterion=criterion).checked["value"] >= 2
    with pytest.raises(AssertionError, match=r"^node \d: value"):
        audit_stump(create_stump(value=wrong), y, criterion=criterion)


def test_audit_tree_n_classes_maps_codes_to_columns():
    stump, y = create_stump(value=[None, [1, 0, 0], [0, 0, 1]]), [0, 0, 2, 2]
    audit_stump(stump, y, n_classes=3)
    audit_stump(stump, y, n_classes=3, criterion=CUSTOM_GINI)
    with pytest.raises(ValueError, match="pass n_classes=3"):
        audit_stump(stump, y)


def test_audit_tree_tolerance_accepts_float32_rounding():
    y, options = [0.1, 0.2, 5, 7], {"criterion": "squared_error"}
    values = np.float32([3.075, 0.15, 6])
    audit_stump(create_stump(value=values), y, **options)
    audit_stump(create_stump(value=values.tolist()), y, tolerance=1e-6, **options)
    with pytest.raises(AssertionError, match="node 0: value"):
        audit_stump(create_stump(value=values.tolist()), y, **options)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"children_left": [0, -1, -1]}, "node 0: structure: children_left is 0, .* cycle"),
        ({"children_left": [1, 0, -1], "children_right": [2, 2, -1]}, "node 1: .* cycle"),
        ({"children_left": [2, -1, -1]}, "node 0: structure: .* must differ"),
        ({"children_right": [3, -1, -1]}, r"children_right must be in \[0, 2\].* got 3"),
        ({"children_right": [None] * 3}, r"children_right must be in \[0, 2\].* got -1"),
        ({"children_left": [-1] * 3, "children_right": [-1] * 3}, "node 1: structure: no path"),
        ({"feature": [1, None, None]}, r"feature must be in \[0, 0\]; got 1"),
        ({"threshold": [None] * 3}, "threshold nan, sends every row right"),
        ({"threshold": [3, 0, 0]}, "sends every row left"),
        ({"n_node_samples": [4, 2, 3]}, "node 2: count: n_node_samples is 3"),
        ({"weighted_n_node_samples": [4, 1, 2]}, "node 1: weight"),
        ({"impurity": [0.625, 0, 0.25]}, "node 2: impurity: impurity is 0.25"),
    ],
)
def test_audit_tree_incorrect_arrays_fail(arrays, message):
    with pytest.raises(AssertionError, match=message):
        audit_stump(create_stump(**arrays))


@pytest.mark.parametrize(
    ("tree", "error", "message"),
    [
        (None, TypeError, "got a NoneType without children_left"),
        (create_stump(threshold=None), TypeError, "got a dict without threshold"),
        (SimpleNamespace(tree_=None), TypeError, "Pass its tree_"),
        ({name: [] for name in SPLIT_ARRAYS}, ValueError, "at least one node"),
        (create_stump(feature=[0]), ValueError, r"feature must have .* \(3,\); got shape \(1,\)"),
        (create_stump(feature=["age", None, None]), TypeError, "feature must .* got 'age'"),
        (create_stump(feature={0: 0}), TypeError, "feature must be a sequence of numbers"),
        (create_stump(feature=[[0], 0, 0]), ValueError, "entries of feature"),
        (create_stump(children_left=[1.5, -1, -1]), ValueError, r"children_left\[0\] .* got 1.5"),
        (create_stump(children_left=[np.inf, -1, -1]), ValueError, "must be an integer"),
        (create_stump(value=["a"]), ValueError, "value must be a sequence of 3 entries; got 1"),
        (create_stump(value={1: "a"}), ValueError, "3 entries; got a dict"),
        (create_stump(value=[[2, 1, 1], [2], [0, 1, 1]]), ValueError, "entries of value"),
        (create_stump(value=np.ones((3, 2))), ValueError, r"3 classes; got shape \(3, 2\)"),
    ],
)
def test_audit_tree_malformed_arrays_raise(tree, error, message):
    with pytest.raises(error, match=message):
        audit_stump(tree)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"criterion": "mse"}, ValueError, "'criterion' parameter of audit_tree"),
        ({"criterion": "squared_error"}, ValueError, "y must hold numbers"),
        ({"criterion": "poisson", "n_classes": 3}, ValueError, "audit_tree with n_classes"),
        ({"n_classes": 3}, ValueError, "class codes from 0 to 2; got 'a'"),
        ({"depth": 1}, TypeError, "parameters of DecisionTreeClassifier; got depth"),
        ({"max_depth": -1}, ValueError, "'max_depth' parameter of audit_tree"),
        ({"monotonic_cst": [1, 1]}, ValueError, "monotonic_cst"),
        ({"comparison": ">"}, ValueError, "'comparison'"),
        ({"comparison": "<", "jaxcart_rules": True}, ValueError, "requires comparison='<='"),
        ({"tolerance": 0}, ValueError, "'tolerance'"),
    ],
)
def test_audit_tree_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        audit_stump(create_stump(), **options)


def test_audit_tree_missing_values_need_direction():
    features, options = [[0], [1], [np.nan], [3]], {"criterion": "gini", "max_depth": 1}
    audit_tree(create_stump(missing_go_to_left=[False, None, None]), features, LABELS, **options)
    with pytest.raises(AssertionError, match="node 0: best split"):
        audit_tree(create_stump(missing_go_to_left=[True] * 3), features, LABELS, **options)
    with pytest.raises(ValueError, match="must have missing_go_to_left"):
        audit_tree(create_stump(), features, LABELS, **options)
