"""Fits that are large enough to fill a GPU, compared with the same fits on the CPU."""

import numpy as np
import pytest
from sklearn.base import clone, is_classifier

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from tests.oracle import assert_same_tree

pytestmark = pytest.mark.skipif("config.getoption('--platform') != 'gpu'", reason="needs a GPU")

CASES = {
    "full": DecisionTreeRegressor(),
    "weights": DecisionTreeRegressor(max_depth=9),
    "missing": DecisionTreeClassifier(max_depth=9),
    "categories": DecisionTreeRegressor(max_depth=9, categorical_features=[1]),
    "entropy": DecisionTreeClassifier(criterion="entropy", max_depth=9),
    "absolute_error": DecisionTreeRegressor(criterion="absolute_error", max_depth=4),
    "best_first": DecisionTreeRegressor(max_leaf_nodes=100),
    "forest": RandomForestRegressor(30, max_depth=10),
    "node_sort": RandomForestClassifier(5, max_depth=8, max_features=1),
    "extra_trees": ExtraTreesClassifier(5, max_depth=8),
    "subsample": GradientBoostingRegressor(n_estimators=5, subsample=0.2),
}


def list_trees(model):
    return [member.tree_ for member in np.ravel(getattr(model, "estimators_", [model]))]


@pytest.mark.parametrize("name", CASES)
def test_large_fit_on_gpu_matches_cpu(name):
    rng, model, n_rows = np.random.default_rng(0), CASES[name], 100_000
    X = rng.normal(size=(n_rows, 8))
    X[:, 1], X[:, 2] = rng.integers(12, size=n_rows), X[:, 2].round(1)
    y = X[:, 0] * X[:, 2] + np.sin(X[:, 1]) + rng.normal(size=n_rows)
    if is_classifier(model):
        y = np.digitize(y, [-1, 0, 1])
    if name == "missing":
        X[rng.random(X.shape) < 0.1] = np.nan
    weight = rng.random(n_rows) if name == "weights" else None
    actual, expected = (
        clone(model).set_params(device=device, random_state=0).fit(X, y, weight)
        for device in ("gpu", "cpu")
    )
    for trees in zip(list_trees(actual), list_trees(expected), strict=True):
        assert_same_tree(*trees, rtol=1e-12)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), rtol=1e-12, atol=1e-12)
