"""`check_tree_builder` accepts correct builders, and shrinks a counter-example to the others."""

import re
from functools import partial

import numpy as np
import pytest
from sklearn import tree as sklearn_tree

from examples.verify_cart import MISTAKES, build_tree, create_incorrect_builder
from jaxcart import DecisionTreeRegressor
from jaxcart.testing import audit_tree, check_tree_builder

check_regressor = partial(check_tree_builder, criterion="squared_error")


def find_counterexample(builder, **options):
    """Return the error that `builder` causes, and the `X` and `y` in its message."""
    with pytest.raises(AssertionError) as error_info:
        check_regressor(builder, **options)
    texts = re.search(r"called with:\n  X = (.*)\n  y = (.*)", str(error_info.value)).groups()
    return error_info.value, *(np.array(eval(t, {"nan": np.nan, "inf": np.inf})) for t in texts)


def create_builder(estimator_type, **parameters):
    """Return a builder that fits an estimator with these `parameters`."""
    return lambda *data: estimator_type(random_state=0, **parameters).fit(*data).tree_


@pytest.mark.parametrize("limits", [{}, {"min_samples_leaf": 3}], ids=str)
def test_check_tree_builder_textbook_cart_passes(limits):
    report = check_regressor(partial(build_tree, **limits), max_examples=20, **limits)
    for invariant in "best split", "value", "row order", "column order", "monotone transform":
        assert report.checked[invariant] > 5


@pytest.mark.parametrize("mistake", MISTAKES)
def test_check_tree_builder_classic_mistake_fails_on_few_rows(mistake):
    builder = create_incorrect_builder(mistake)
    error, X, y = find_counterexample(builder)
    assert len(X) <= 5 and X.shape[1] == 1
    with pytest.raises(type(error.__cause__ or error)):
        audit_tree(builder(X, y), X, y, criterion="squared_error")
    audit_tree(build_tree(X, y), X, y, criterion="squared_error")


@pytest.mark.parametrize("actual", [7, 9])
def test_check_tree_builder_large_limit_off_by_one_fails(actual):
    _, X, _ = find_counterexample(partial(build_tree, min_samples_leaf=actual), min_samples_leaf=8)
    assert len(X) <= 16


@pytest.mark.parametrize(
    ("criterion", "options", "limits"),
    [
        ("gini", {"missing_values": True}, {"max_depth": 2}),
        ("entropy", {"weighted": True, "n_classes": 5}, {"min_weight_fraction_leaf": 0.1}),
        ("poisson", {}, {"max_leaf_nodes": 3}),
        ("absolute_error", {"weighted": True}, {"min_samples_split": 5}),
    ],
)
def test_check_tree_builder_scikit_learn_passes(criterion, options, limits):
    kind = "Classifier" if criterion in ("gini", "entropy") else "Regressor"
    estimator_type = getattr(sklearn_tree, f"DecisionTree{kind}")
    builder = create_builder(estimator_type, criterion=criterion, **limits)
    report = check_tree_builder(builder, criterion=criterion, max_examples=15, **options, **limits)
    assert report.checked["best split"] > 15


def test_check_tree_builder_extreme_magnitudes_pass_only_jaxcart():
    options = {"extreme_magnitudes": True, "max_examples": 30}
    check_regressor(create_builder(DecisionTreeRegressor), jaxcart_rules=True, **options)
    _, X, _ = find_counterexample(create_builder(sklearn_tree.DecisionTreeRegressor), **options)
    assert len(X) <= 3


def test_check_tree_builder_ignored_weights_fail():
    error, X, _ = find_counterexample(lambda X, y, _: build_tree(X, y), weighted=True)
    assert len(X) == 2 and "sample_weight = [" in str(error)


def build_if_sorted(X, y):
    """Split only if the first row has the least target."""
    return build_tree(X, y, min_samples_leaf=1 if y[0] == y.min() else len(y))


@pytest.mark.parametrize(
    ("invariant", "builder"),
    [
        ("row order", build_if_sorted),
        ("column order", lambda X, y: build_tree(X[:, :1], y)),
        ("monotone transform", lambda X, y: build_tree(np.floor(X) + 0.99, y)),
    ],
)
def test_check_tree_builder_changed_loss_names_invariant(invariant, builder):
    error, X, _ = find_counterexample(builder)
    assert len(X) == 2 and f"\n{invariant}: the training loss is " in str(error)


def test_check_tree_builder_exception_is_chained():
    def build_small_tree(X, y):
        if len(y) > 3:
            raise KeyError("too large")
        return build_tree(X, y)

    error, X, _ = find_counterexample(build_small_tree)
    assert str(error).startswith("build_tree raised KeyError: 'too large'")
    assert isinstance(error.__cause__, KeyError) and X.shape == (4, 1)


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (lambda X, y: None, "build_tree returned an invalid tree: .* got a NoneType"),
        (lambda X, y: build_tree(X, y) | {"children_left": [0]}, "node 0: structure: .* cycle"),
    ],
)
def test_check_tree_builder_invalid_tree_fails(builder, message):
    error, X, _ = find_counterexample(builder)
    assert re.match(message, str(error)) and X.shape == (1, 1)


def test_check_tree_builder_overwritten_arguments_pass():
    def build_and_overwrite(X, y):
        tree = build_tree(X, y)
        X[:], y[:] = 0, 0
        return tree

    check_regressor(build_and_overwrite, max_examples=5)


def test_check_tree_builder_unreached_limit_is_unchecked():
    assert "max_depth=30: no tree" in str(check_regressor(build_tree, max_depth=30, max_examples=3))


@pytest.mark.parametrize(
    ("builder", "options", "error", "message"),
    [
        ({}, {}, TypeError, "build_tree must be a function"),
        (build_tree, {"max_features": 1}, TypeError, "must be among .*; got max_features"),
        (build_tree, {"criterion": "mse"}, ValueError, "'criterion' parameter of check_tree"),
        (build_tree, {"weighted": "any"}, ValueError, "'weighted'"),
        (build_tree, {"max_examples": 0}, ValueError, "'max_examples'"),
        (build_tree, {"min_samples_leaf": 101}, ValueError, "at most 100, .* got 101"),
    ],
)
def test_check_tree_builder_invalid_arguments_raise(builder, options, error, message):
    with pytest.raises(error, match=message):
        check_regressor(builder, **options)
