"""Audits of forest members on their samples, and of boosting rounds on their gradients."""

import re

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from jaxcart import (
    ExtraTreesRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from jaxcart.ensembles.boosting import booster
from jaxcart.ensembles.boosting.losses import SquaredErrorLoss
from jaxcart.protocols import copy_with
from jaxcart.testing import audit
from tests.ensembles.tables import COUNTS, RARE, THREE, TWO, X, Y
from tests.testing.mutations import assert_audit_fails, collapse_node, edit_node

SMALL = {"n_estimators": 3, "max_depth": 3, "random_state": 0}


@pytest.mark.parametrize(
    ("model", "y", "weight"),
    [
        (RandomForestRegressor(min_samples_leaf=0.05, **SMALL), Y, COUNTS),
        (RandomForestRegressor(max_samples=0.5, ccp_alpha=0.1, **SMALL), Y, None),
        pytest.param(
            RandomForestClassifier(class_weight="balanced_subsample", **SMALL),
            THREE,
            None,
            marks=pytest.mark.slow,
        ),
        pytest.param(ExtraTreesRegressor(**SMALL), Y, None, marks=pytest.mark.slow),
    ],
    ids=["weights", "pruned", "balanced", "extra"],
)
def test_audit_forest_passes_until_member_is_mutated(model, y, weight):
    report = audit(model.fit(X, y, weight), X, y, weight)
    assert report.n_trees == 3
    assert report.checked["value"] == sum(member.tree_.node_count for member in model)
    member = model.estimators_[2]
    with pytest.raises(TypeError, match="Audit the ensemble"):
        audit(member, X, y, weight)
    model.estimators_[2] = collapse_node(member, 1)
    assert_audit_fails("tree 2, node 1: ", model, X, y, weight)
    if model.bootstrap:
        model.estimators_[2] = copy_with(member, random_state=1)
        assert_audit_fails(
            re.compile("tree 2, node 0: (count|weight|impurity)"), model, X, y, weight
        )


@pytest.mark.parametrize(
    ("model", "y", "weight"),
    [
        (GradientBoostingRegressor(**SMALL), Y + 1e9, None),
        (GradientBoostingRegressor(init=LinearRegression(), **SMALL), Y, None),
        (GradientBoostingRegressor(loss="absolute_error", **SMALL), Y, COUNTS),
        (GradientBoostingRegressor(loss="quantile", alpha=0.8, **SMALL), Y, None),
        (GradientBoostingRegressor(loss="huber", subsample=0.6, **SMALL), Y, COUNTS),
        (GradientBoostingClassifier(n_iter_no_change=2, **SMALL), TWO, None),
        (GradientBoostingClassifier(loss="exponential", **SMALL), TWO, COUNTS),
        (GradientBoostingClassifier(**SMALL), THREE, None),
    ],
    ids=["offset", "init", "absolute", "quantile", "huber", "validation", "exponential", "classes"],
)
def test_audit_boosting_passes_until_member_is_mutated(model, y, weight):
    assert audit(model.fit(X, y, weight), X, y, weight).n_trees == model.estimators_.size
    member = model.estimators_[1, -1]
    name, leaf = "round 1" + ", class 2" * (y is THREE), member.tree_.node_count - 1
    model.estimators_[1, -1] = edit_node(member, "value", leaf, lambda value: value + 1e-7)
    assert_audit_fails(f"{name}, node {leaf}: value", model, X, y, weight)
    model.estimators_[1, -1] = edit_node(member, "feature", 0, lambda _: 4)
    assert_audit_fails(f"{name}, node 0: best split", model, X, y, weight)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (GradientBoostingClassifier(learning_rate=1.0, min_samples_leaf=10, **SMALL), RARE == 2),
        (GradientBoostingClassifier(learning_rate=1.0, min_samples_leaf=10, **SMALL), RARE),
        (GradientBoostingRegressor(learning_rate=3.0, **SMALL), Y),
    ],
    ids=["binary", "multiclass", "squared"],
)
def test_audit_boosting_without_safeguard_fails(model, y, monkeypatch):
    audit(model.fit(X, y), X, y)
    monkeypatch.setattr(booster, "safeguard_leaves", lambda loss, leaves, *_: leaves.step)
    monkeypatch.setattr(booster, "safeguard_iteration", lambda loss, leaves, values, *_: values)
    assert_audit_fails(re.compile(r"round 0.* node \d+: value"), model.fit(X, y), X, y)


def test_audit_wrong_baseline_or_gradient_fails(monkeypatch):
    model = GradientBoostingRegressor(**SMALL).fit(X, Y)
    model.baseline_ = model.baseline_ + 1e-6
    assert_audit_fails("model: start", model, X, Y)
    monkeypatch.setattr(
        SquaredErrorLoss, "compute_negative_gradient", lambda self, y, raw: np.tanh(y - raw)
    )
    assert_audit_fails("round 0: gradient", model.set_params(device="cpu").fit(X, Y), X, Y)
