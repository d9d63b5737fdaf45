"""`audit` compares an ensemble's members with the ensemble's parameters."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression

from jaxcart import GradientBoostingRegressor, RandomForestRegressor, load
from jaxcart.protocols import copy_with
from jaxcart.testing import audit
from tests.ensembles.tables import COUNTS, X, Y
from tests.export.models import make_dataset, make_labels
from tests.testing.mutations import assert_audit_fails, collapse_node

FOREST = RandomForestRegressor(n_estimators=3, max_depth=3, random_state=0)
BOOSTING = GradientBoostingRegressor(n_estimators=3, max_depth=3, random_state=0)


def fit_model(template, **parameters):
    """Return a copy of `template` with these `parameters`, fitted on `X` and `Y`."""
    return clone(template).set_params(**parameters).fit(X, Y)


@pytest.mark.parametrize(
    ("template", "name", "value"),
    [
        (FOREST, "max_depth", 1),
        (FOREST, "max_depth", None),
        (FOREST, "n_estimators", 2),
        (FOREST, "n_estimators", 4),
        (FOREST, "bootstrap", False),
        (FOREST, "max_samples", 0.5),
        (FOREST, "max_samples", 239),
        (FOREST, "max_features", "sqrt"),
        (FOREST, "criterion", "absolute_error"),
        (FOREST, "ccp_alpha", 0.5),
        (BOOSTING, "max_depth", 2),
        (BOOSTING, "learning_rate", 0.2),
        (BOOSTING, "n_estimators", 2),
        (BOOSTING, "min_samples_leaf", 0.1),
        (BOOSTING, "loss", "huber"),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else None,
)
def test_audit_ensemble_with_wrong_parameter_fails(template, name, value):
    model = fit_model(template).set_params(**{name: value})
    assert_audit_fails(re.compile(f"model: parameters: .*{name}={value!r}"), model, X, Y)


def test_audit_ensemble_with_wrong_sampling_or_init_fails():
    forest = fit_model(FOREST, bootstrap=False).set_params(bootstrap=True)
    assert_audit_fails("model: parameters: tree 0 has bootstrap=False", forest, X, Y)
    assert_audit_fails("model: sample: tree 0 did not draw", fit_model(FOREST), X, Y, COUNTS + 1)
    boosting = fit_model(BOOSTING)
    assert_audit_fails("round 0, node 0: count", copy_with(boosting, subsample=0.5, seed_=1), X, Y)
    assert_audit_fails("model: start", copy_with(boosting, init="zero"), X, Y)
    boosting = fit_model(BOOSTING, init="zero").set_params(init=LinearRegression())
    assert_audit_fails("model: parameters: the first fit has init=None", boosting, X, Y)


def test_audit_ensemble_with_equivalent_parameters_passes():
    audit(
        fit_model(FOREST).set_params(max_features=5, max_samples=1.0, min_samples_leaf=1e-3), X, Y
    )
    audit(fit_model(BOOSTING).set_params(criterion="friedman_mse"), X, Y)


@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize("duplicate", [lambda member: member, copy_with], ids=["same", "copy"])
def test_audit_forest_of_duplicates_fails(duplicate, warm_start):
    model = fit_model(FOREST, n_estimators=5, warm_start=warm_start)
    model.estimators_ = [duplicate(model[0]) for _ in range(5)]
    assert_audit_fails("model: independence: 5 trees have the same random_state", model, X, Y)


def test_audit_large_forest_with_one_repeated_seed_passes():
    model = fit_model(FOREST, bootstrap=False, max_depth=1)
    model.estimators_ = [copy_with(model[0], random_state=seed % 99) for seed in range(100)]
    assert audit(model.set_params(n_estimators=100), X, Y).n_trees == 100


def test_audit_edited_estimators_pass():
    forest = fit_model(FOREST)
    forest.estimators_ = forest[:0:-1] + fit_model(FOREST, random_state=1).estimators_
    assert audit(forest.set_params(n_estimators=5), X, Y).n_trees == 5
    boosting = fit_model(BOOSTING)
    boosting.estimators_ = boosting.estimators_[:2]
    assert "n_estimators: n_iter_no_change or a monitor" in str(audit(boosting, X, Y))


@pytest.mark.parametrize(
    ("template", "changes", "note", "tree_count"),
    [
        (FOREST, {"max_depth": 2}, "max_depth: an earlier fit", 5),
        (FOREST, {"max_samples": 0.5}, "max_samples: an earlier fit", 5),
        (FOREST, {"bootstrap": False}, "bootstrap: an earlier fit", 5),
        (FOREST, {"sample_weight": COUNTS}, "the weights of the bootstrap: an earlier fit", 5),
        (FOREST, {"X": X[:200], "y": Y[:200]}, "other rows or targets", 2),
        (FOREST, {"y": -Y[::-1]}, "other rows or targets", 2),
        (BOOSTING, {"learning_rate": 0.3}, "learning_rate: an earlier fit", 5),
        (BOOSTING, {"init": "zero"}, "baseline_: an earlier fit", 5),
        (BOOSTING, {"loss": "absolute_error"}, "other rows or targets", 2),
        (BOOSTING, {"subsample": 0.5}, "other rows or targets", 2),
        (BOOSTING, {"X": X[:200], "y": Y[:200]}, "other rows or targets", 2),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_audit_warm_start_with_changes_reports_unchecked(template, changes, note, tree_count):
    data = {"X": X, "y": Y, "sample_weight": None}
    parameters = {name: value for name, value in changes.items() if name not in data}
    data = {name: changes.get(name, default) for name, default in data.items()}
    model = fit_model(template, warm_start=True).set_params(n_estimators=5, **parameters)
    report = audit(model.fit(**data), **data)
    assert note in str(report) and report.n_trees == tree_count
    with pytest.raises((AssertionError, ValueError)):
        audit(model.set_params(warm_start=False), **data)


@pytest.mark.parametrize("template", [FOREST, BOOSTING], ids=["forest", "boosting"])
def test_audit_warm_start_without_changes_checks_every_member(template):
    model = fit_model(template, warm_start=True).set_params(n_estimators=5).fit(X, Y)
    assert "warm_start" not in str(audit(model, X, Y))
    assert_audit_fails(re.compile("(tree|round) 4, node 0: "), model, X, 2 * Y)
    first = np.s_[0] if template is FOREST else np.s_[0, 0]
    model.estimators_[first] = collapse_node(model.estimators_[first], 1)
    assert_audit_fails(re.compile("(tree|round) 0, node 1: leaf"), model, X, Y)


@pytest.mark.parametrize("template", [FOREST, BOOSTING], ids=["forest", "boosting"])
def test_audit_ensemble_without_members_fails(template):
    model = fit_model(template)
    with pytest.raises((AssertionError, ValueError), match=r"estimators_ (has 0|is empty)"):
        audit(copy_with(model, estimators_=model.estimators_[:0]), X, Y)


@pytest.mark.parametrize(
    "name",
    [
        "v1/RandomForestClassifier",
        "v1/GradientBoostingClassifier",
        "v2/RandomForestClassifier",
        "v2/ExtraTreesClassifier",
        "v2/GradientBoostingClassifier",
        "v2/GradientBoostingRegressor",
    ],
)
def test_audit_ensemble_saved_by_release_passes(name):
    model = load(Path(__file__).parents[1] / "export" / "saved" / f"{name}.jaxcart")
    features, y = make_dataset(True)
    report = audit(model, features, make_labels(y) if "Classifier" in name else y)
    assert report.checked["parameters"] > report.n_trees >= 3


def test_audit_format_1_sample_size_with_small_weights_is_unchecked():
    weight = np.full(len(Y), 0.5)  # 0.1.0 took a float max_samples as a fraction of their total
    model = clone(FOREST).set_params(max_samples=60).fit(X, Y, weight).set_params(max_samples=0.5)
    assert_audit_fails("model: parameters: tree 0 has a sample of 60 rows", model, X, Y, weight)
    model.estimators_ = [
        copy_with(member, tree_=replace(member.tree_, neighbours=None, saw_missing=None))
        for member in model
    ]
    assert "max_samples: an earlier release" in str(audit(model, X, Y, weight))
