"""Boosting's `l2_regularization` and `class_weight`, and its options under each splitter."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.utils.class_weight import compute_sample_weight

from jaxcart import GradientBoostingClassifier, GradientBoostingRegressor
from jaxcart.growth.strategy import override_strategy
from jaxcart.protocols import copy_with
from jaxcart.testing import audit
from tests.ensembles.tables import (
    COSTS,
    COUNTS,
    FRAME,
    PRICE,
    RARE,
    THREE,
    TWO,
    VISITS,
    X,
    Y,
    fit_histogram_boosting,
    get_trees,
)
from tests.testing.mutations import assert_audit_fails

PENALIZED = {"n_estimators": 3, "l2_regularization": 12.0, "random_state": 0}


@pytest.mark.slow
def test_squared_error_penalty_matches_histogram_boosting():
    model = GradientBoostingRegressor(**PENALIZED).set_params(n_estimators=10, max_depth=4)
    expected = fit_histogram_boosting(model, X, Y).predict(X)
    assert_allclose(model.fit(X, Y).predict(X), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y", "step"),
    [
        (GradientBoostingRegressor(), [-3, -3, 3, 3], 6 / (2 + 4)),
        (GradientBoostingRegressor(loss="absolute_error"), [-3, -3, 3, 3], 3 * 2 / (2 + 4)),
        (GradientBoostingRegressor(loss="poisson"), [1, 1, 5, 5], 4 / (6 + 4)),
        (GradientBoostingRegressor(loss="gamma"), [1, 1, 3, 3], 1 / (3 + 4)),
        (GradientBoostingClassifier(), [0, 0, 1, 1], 1 / (0.5 + 4)),
    ],
)
def test_leaf_value_adds_penalty_to_hessian(model, y, step):
    model.set_params(n_estimators=1, l2_regularization=4).fit([[0], [0], [1], [1]], y)
    assert_allclose(model.estimators_[0, 0].predict([[1]]), step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "features", "y", "weight"),
    [
        (GradientBoostingRegressor(ccp_alpha=0.05), X, Y, None),
        (GradientBoostingRegressor(loss="huber", subsample=0.7), X, Y, None),
        (GradientBoostingRegressor(loss="quantile", max_leaf_nodes=5), X, Y, None),
        (GradientBoostingClassifier(loss="exponential", init="zero"), X, TWO, None),
        (GradientBoostingClassifier(class_weight="balanced"), X, RARE, COUNTS),
        (GradientBoostingRegressor(loss="poisson"), X, VISITS, COUNTS),
        (GradientBoostingRegressor(loss="gamma", init="zero"), X, COSTS, None),
        (GradientBoostingRegressor(), FRAME, PRICE, None),
    ],
    ids=["pruned", "huber", "quantile", "exponential", "classes", "poisson", "gamma", "frame"],
)
def test_audit_passes_until_penalty_is_changed(model, features, y, weight):
    audit(model.set_params(**PENALIZED).fit(features, y, weight), features, y, weight)
    model.set_params(l2_regularization=12.1)
    assert_audit_fails(
        re.compile("model: .* has l2_regularization=12.0"), model, features, y, weight
    )
    for index, member in np.ndenumerate(model.estimators_):
        model.estimators_[index] = copy_with(member, l2_regularization_=12.1)
    assert_audit_fails(re.compile("round 0.*: (impurity|value)"), model, features, y, weight)


@pytest.mark.slow
def test_warm_start_with_new_penalty_passes_audit():
    model = GradientBoostingRegressor(warm_start=True, **PENALIZED).fit(X, Y)
    model.set_params(n_estimators=5, l2_regularization=1).fit(X, Y)
    assert audit(model, X, Y).n_trees == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [{"splitter": "histogram", "max_bins": 8, "max_wide_bins": 0}, {"splitter": "rank_histogram"}],
    ids=["histogram", "rank_histogram"],
)
def test_penalized_monotonic_trees_match_across_splitters(overrides):
    model = GradientBoostingRegressor(monotonic_cst=[1, -1, 0, 0, 1], **PENALIZED)
    expected = clone(model).set_params(n_estimators=15, learning_rate=0.3).fit(X, Y)
    with override_strategy(**overrides) as strategies:
        actual = clone(expected).fit(X, Y)
    assert {strategy.splitter for strategy in strategies} == {overrides["splitter"]}
    for tree, expected_tree in zip(get_trees(actual), get_trees(expected), strict=True):
        assert_array_equal(tree.threshold, expected_tree.threshold)
        assert_allclose(tree.impurity_decrease, expected_tree.impurity_decrease)
    assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.parametrize("y", [TWO, THREE])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 2.5, 1: 0.5}])
def test_class_weight_matches_sample_weight(y, class_weight):
    model = GradientBoostingClassifier(n_estimators=4, n_iter_no_change=9, random_state=0)
    expected = clone(model).fit(X, y, compute_sample_weight(class_weight, y))
    model.set_params(class_weight=class_weight).fit(X, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    assert_allclose(model.validation_score_, expected.validation_score_)
    audit(model, X, y)
    assert_audit_fails("model: start", model.set_params(class_weight=None), X, y)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"l2_regularization": -1}, "l2_regularization.*Got -1"),
        ({"l2_regularization": np.inf}, "l2_regularization.*Got inf"),
        ({"class_weight": "balanced_subsample"}, "class_weight"),
        ({"class_weight": {0: -2}}, "class 0 has -2"),
        ({"class_weight": {0: 0}}, "only 1 class"),
    ],
)
def test_invalid_option_raises(parameters, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingClassifier(**parameters).fit(X, TWO)
