"""Work whose float32 data is already on the device. Run these with ``--device gpu``."""

from functools import partial
from typing import Any

import jax
import numpy as np

import jaxcart
from benchmarks.datasets import make_float32_friedman
from benchmarks.measure import Case, Comparison

SCORED_ROWS = 10_000


def _create_fit_case(name: str, class_name: str, shape: tuple[int, ...], **parameters: Any) -> Case:
    def create_comparison(device: str) -> Comparison:
        X, y = make_float32_friedman(*shape)
        model = getattr(jaxcart, class_name)(random_state=0, device=device, **parameters)
        scored = X[:SCORED_ROWS], y[:SCORED_ROWS]
        fit = partial(model.fit, jax.device_put(X), y)
        return Comparison(fit, {}, lambda model: model.score(*scored))

    return Case(f"device: {name}", create_comparison)


def _compare_prediction(device: str) -> Comparison:
    X, y = make_float32_friedman(1_000_000, 32)
    forest = jaxcart.RandomForestRegressor(max_depth=16, random_state=0, device="cpu")
    forest.fit(X[:SCORED_ROWS], y[:SCORED_ROWS]).set_params(device=device)
    rows = jax.device_put(X)
    return Comparison(
        lambda: forest.predict(rows).block_until_ready(), {}, partial(jaxcart.batched_r2, y)
    )


def _compare_r2(device: str) -> Comparison:
    y = jax.random.normal(jax.random.key(0), (100_000,))
    predictions = y + jax.random.normal(jax.random.key(1), (2000, len(y))) / 2
    return Comparison(lambda: jaxcart.batched_r2(y, predictions).block_until_ready(), {}, np.mean)


TREE, LARGE = "DecisionTreeRegressor", (1_000_000, 64)

CASES = [
    _create_fit_case("a tree, 1,000,000 × 64, depth 12", TREE, LARGE, max_depth=12),
    _create_fit_case("a tree, 1,000,000 × 64, full", TREE, LARGE),
    _create_fit_case(
        "a tree, 10 classes, depth 12", "DecisionTreeClassifier", (*LARGE, 10), max_depth=12
    ),
    _create_fit_case(
        "forest of 100, 50,000 × 32 binary", "RandomForestClassifier", (50_000, 32, 2)
    ),
    _create_fit_case(
        "forest of 100, 50,000 × 32 regression", "RandomForestRegressor", (50_000, 32)
    ),
    _create_fit_case(
        "boosting 100, 1,000,000 × 64, depth 6", "GradientBoostingRegressor", LARGE, max_depth=6
    ),
    Case("device: predict 1,000,000 × 32, 100 trees of depth 16", _compare_prediction),
    Case("device: R² of 2,000 models × 100,000", _compare_r2),
]
