"""SHAP values of held-out rows, beside the shap package's. Quality is their mean size."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import jaxcart
from benchmarks.datasets import Dataset, load_real_dataset, make_friedman, make_pixels
from benchmarks.measure import Case, Comparison

SHAP = "shap.TreeExplainer"


def _create_case(
    name: str, class_name: str, load_dataset: Callable[[], Dataset], n_rows: int, **options: Any
) -> Case:
    def create_comparison(device: str) -> Comparison:
        X, y = load_dataset()
        order = np.random.default_rng(0).permutation(len(X))
        rows, training = X[order[:n_rows]], order[n_rows:]
        model = getattr(jaxcart, class_name)(random_state=0, device=device, **options)
        model.fit(X[training], y[training])
        peers = {}
        if find_spec("shap"):
            from shap import TreeExplainer

            explainer = TreeExplainer(model.to_sklearn())
            peers[SHAP] = partial(explainer.shap_values, rows, check_additivity=False)
        return Comparison(
            lambda: jaxcart.shap_values(model, rows, progress=False).values,
            peers,
            lambda values: np.abs(values).mean(),
        )

    return Case(f"SHAP: {name}, {n_rows:,} row{'s' * (n_rows > 1)}", create_comparison, {SHAP: 2})


REGRESSION, BINARY = (partial(make_friedman, 20_000, 32, classes) for classes in (0, 2))
FOREST_REGRESSOR, FOREST_CLASSIFIER = "RandomForestRegressor", "RandomForestClassifier"

CASES = [
    _create_case("forest of 100, depth 8", FOREST_REGRESSOR, REGRESSION, 2000, max_depth=8),
    _create_case("forest of 100, full depth", FOREST_REGRESSOR, REGRESSION, 64),
    _create_case("forest of 100, full depth", FOREST_REGRESSOR, REGRESSION, 1),
    _create_case("forest of 100, full depth, binary", FOREST_CLASSIFIER, BINARY, 200),
    _create_case(
        "forest of 20 on diamonds",
        FOREST_REGRESSOR,
        partial(load_real_dataset, "diamonds"),
        200,
        n_estimators=20,
    ),
    _create_case(
        "forest of 20, 784 features, 10 classes",
        FOREST_CLASSIFIER,
        partial(make_pixels, 5000),
        500,
        n_estimators=20,
    ),
    _create_case("boosting 100, depth 3", "GradientBoostingRegressor", REGRESSION, 10_000),
    _create_case("boosting 100, depth 3", "GradientBoostingRegressor", REGRESSION, 1),
    _create_case("one tree, depth 6", "DecisionTreeRegressor", REGRESSION, 10_000, max_depth=6),
]
