"""The estimators implement the protocols that their type guards claim.

mypy cannot check this: scikit-learn is untyped, so it accepts an estimator as any type.
"""

import inspect

import pytest
import sklearn.tree
from sklearn.base import is_classifier

import jaxcart
from jaxcart import protocols
from jaxcart.estimators.placement import handle_placement

X, Y = [[0], [1]] * 4, [0, 1] * 4
PROTOCOL_BY_GUARD = {
    protocols.is_model: protocols.Model,
    protocols.is_classifier_model: protocols.ClassifierModel,
    protocols.is_tree_model: protocols.TreeModel,
    protocols.is_tree_cv_model: protocols.TreeCVModel,
    protocols.is_forest_model: protocols.ForestModel,
    protocols.is_boosting_model: protocols.BoostingModel,
    protocols.is_forest_member: protocols.ForestMember,
    protocols.is_boosting_member: protocols.BoostingMember,
}
GUARD_BY_ESTIMATOR = {
    getattr(jaxcart, template.format(task)): guard
    for template, guard in [
        ("DecisionTree{}", protocols.is_tree_model),
        ("DecisionTree{}CV", protocols.is_tree_cv_model),
        ("RandomForest{}", protocols.is_forest_model),
        ("ExtraTrees{}", protocols.is_forest_model),
        ("GradientBoosting{}", protocols.is_boosting_model),
    ]
    for task in ("Classifier", "Regressor")
}


def fit_model(estimator_type):
    model, options = estimator_type(), {"n_estimators": 2, "cv": 2, "random_state": 0}
    model.set_params(**{name: options[name] for name in options.keys() & model.get_params()})
    return model.fit(X, Y)


def assert_guards_match(model, *expected):
    """Check that exactly the `expected` guards accept `model`, and that it has their members."""
    actual = {guard for guard in PROTOCOL_BY_GUARD if guard(model)}
    assert actual - {protocols.is_classifier_model} == {protocols.is_model, *expected}
    assert protocols.is_classifier_model(model) == is_classifier(model)
    members = set().union(*(PROTOCOL_BY_GUARD[guard].__protocol_attrs__ for guard in actual))
    assert {name for name in members if not hasattr(model, name)} == set()


@pytest.mark.parametrize(
    "estimator_type",
    [
        pytest.param(cls, marks=[pytest.mark.slow] if "Extra" in cls.__name__ else [])
        for cls in GUARD_BY_ESTIMATOR
    ],
)
def test_fitted_estimator_implements_guarded_protocols(estimator_type):
    assert_guards_match(fit_model(estimator_type), GUARD_BY_ESTIMATOR[estimator_type])


def test_member_guards_hold_until_refit():
    forest = fit_model(jaxcart.RandomForestRegressor)
    boosting = fit_model(jaxcart.GradientBoostingRegressor)
    for member, guard in [
        (forest.estimators_[0], protocols.is_forest_member),
        (boosting.estimators_[0, 0], protocols.is_boosting_member),
    ]:
        assert_guards_match(member, protocols.is_tree_model, guard)
        assert_guards_match(member.fit(X, Y), protocols.is_tree_model)


@pytest.mark.parametrize(
    "value", [None, jaxcart.DecisionTreeClassifier, sklearn.tree.DecisionTreeClassifier()]
)
def test_guards_reject_other_objects(value):
    assert not any(guard(value) for guard in PROTOCOL_BY_GUARD)


@pytest.mark.parametrize("estimator_type", GUARD_BY_ESTIMATOR)
def test_public_methods_with_features_handle_placement(estimator_type):
    wrapper_code = handle_placement(fit_model).__code__
    methods = {
        name: method
        for name, method in inspect.getmembers_static(estimator_type, inspect.isfunction)
        if not name.startswith("_") and "X" in inspect.signature(method).parameters
    }
    assert {"fit", "predict", "score"} <= methods.keys()
    assert [name for name, method in methods.items() if method.__code__ is not wrapper_code] == []
