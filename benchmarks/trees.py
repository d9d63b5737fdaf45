"""Fitting and predicting with one tree. Quality is the score on the training rows."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn import datasets, tree
from sklearn.model_selection import GridSearchCV

import jaxcart
from benchmarks.datasets import (
    REAL_DATASETS,
    UNDER_40_000_ROWS,
    Dataset,
    load_real_dataset,
    make_categorical_friedman,
    make_friedman,
    make_pixels,
)
from benchmarks.measure import Case, Comparison

SKLEARN, XGBOOST = "scikit-learn", "XGBoost exact"


def _get_estimator_name(y: Any) -> str:
    return "DecisionTreeClassifier" if y.dtype.kind == "i" else "DecisionTreeRegressor"


def create_fit_case(
    name: str,
    load_dataset: Callable[[], Dataset],
    target: float | None = None,
    *,
    weighted: bool = False,
    peer: bool = True,
    xgboost: bool = False,
    convert: Callable[[Any], Any] = np.asarray,
    **parameters: Any,
) -> Case:
    """Return a case that fits a tree with `parameters`.

    `target` is the minimum speed ratio to scikit-learn. `peer` and `xgboost` select the peers, and
    `convert` gives `X` its type.
    """

    def create_comparison(device: str) -> Comparison:
        values, y = load_dataset()
        X = convert(values)
        weight = np.random.default_rng(0).uniform(0.1, 2, len(y)) if weighted else None
        estimator = getattr(jaxcart, _get_estimator_name(y))(
            device=device, random_state=0, **parameters
        )
        peer_model, peers = getattr(tree, _get_estimator_name(y))(random_state=0), {}
        if peer:
            peers[SKLEARN] = partial(peer_model.set_params(**parameters).fit, X, y, weight)
        if xgboost and find_spec("xgboost"):
            peers[XGBOOST] = partial(
                _create_xgboost_tree(parameters.get("max_depth", 99)).fit, X, y
            )

        def compute_quality(fitted: Any) -> float:
            if y.ndim > 1 and y.dtype.kind == "i":  # scikit-learn's `score` rejects this
                return np.mean(fitted.predict(X) == y)
            return fitted.score(X, y, weight)

        return Comparison(partial(estimator.fit, X, y, weight), peers, compute_quality)

    return Case(f"fit {name}", create_comparison, {SKLEARN: target, XGBOOST: 2} if target else {})


def _create_xgboost_tree(depth: int) -> Any:
    from xgboost import XGBRegressor

    unregularised = {"reg_lambda": 0, "learning_rate": 1, "min_child_weight": 0}
    return XGBRegressor(n_estimators=1, tree_method="exact", max_depth=depth, **unregularised)


def _create_predict_case(name: str, n_rows: int, target: float | None, **parameters: Any) -> Case:
    """Return a case that predicts `n_rows` rows. Quality is the mean absolute error."""

    def create_comparison(device: str) -> Comparison:
        training, (X, y) = make_friedman(100_000, 16), make_friedman(n_rows, 16)
        estimator = jaxcart.DecisionTreeRegressor(device=device, **parameters).fit(*training)
        peer_model = tree.DecisionTreeRegressor(random_state=0, **parameters).fit(*training)
        peers = {SKLEARN: partial(peer_model.predict, X)}
        return Comparison(
            partial(estimator.predict, X), peers, lambda predictions: np.abs(predictions - y).mean()
        )

    return Case(f"predict {name}", create_comparison, {SKLEARN: target} if target else {})


def _compare_grid_search(device: str) -> Comparison:
    X, y = make_friedman(20_000, 16)
    grid = {"max_depth": [4, 8, 12], "min_samples_leaf": [1, 20]}
    models = jaxcart.DecisionTreeRegressor(device=device), tree.DecisionTreeRegressor()
    workload, peer_workload = (partial(GridSearchCV(model, grid).fit, X, y) for model in models)
    return Comparison(workload, {SKLEARN: peer_workload}, lambda search: search.best_score_)


def _to_polars(X: Any) -> Any:
    import polars

    return polars.DataFrame(X)


def _bind_headline_dataset(
    n_classes: int = 0, missing_fraction: float = 0.0
) -> Callable[[], Dataset]:
    return partial(make_friedman, 200_000, 32, n_classes, missing_fraction)


def _bind_bundled_dataset(name: str) -> Callable[[], Dataset]:
    return partial(getattr(datasets, f"load_{name}"), return_X_y=True)


def _make_full_precision_dataset() -> Dataset:
    return datasets.make_friedman1(200_000, 32, noise=1.0, random_state=0)


def _make_alternating_labels() -> Dataset:
    return np.arange(2000.0)[:, None], np.arange(2000) % 2


make_medium_dataset = partial(make_friedman, 50_000, 32)
INPUT_CONVERTERS = {
    "Fortran order": np.asfortranarray,
    "float32": np.float32,
    "pandas": pd.DataFrame,
    "polars": _to_polars,
    "JAX array": jax.device_put,
}

CASES = [
    create_fit_case(
        "200,000 × 32 regression, depth 8", _bind_headline_dataset(), 10, xgboost=True, max_depth=8
    ),
    create_fit_case("200,000 × 32 regression, full", _bind_headline_dataset(), 10, xgboost=True),
    create_fit_case("200,000 × 32 binary, depth 8", _bind_headline_dataset(2), 10, max_depth=8),
    create_fit_case("200,000 × 32 binary, full", _bind_headline_dataset(2), 10),
    create_fit_case(
        "1,000,000 × 16, depth 12", partial(make_friedman, 1_000_000, 16), 10, max_depth=12
    ),
    create_fit_case(
        "200,000 × 32 all 53 bits, depth 8", _make_full_precision_dataset, 10, max_depth=8
    ),
    create_fit_case(
        "200,000 × 32 regression, depth 8, 5 surrogates",
        _bind_headline_dataset(),
        peer=False,
        max_depth=8,
        max_surrogates=5,
    ),
    create_fit_case(
        "200,000 × 32 binary, depth 8, loss matrix",
        _bind_headline_dataset(2),
        peer=False,
        max_depth=8,
        loss_matrix=[[0, 1], [4, 0]],
    ),
    create_fit_case("200,000 × 32 10 classes, depth 8", _bind_headline_dataset(10), 5, max_depth=8),
    create_fit_case(
        "200,000 × 32 entropy, depth 8",
        _bind_headline_dataset(2),
        5,
        criterion="entropy",
        max_depth=8,
    ),
    create_fit_case(
        "200,000 × 32 weights, depth 8", _bind_headline_dataset(), 5, weighted=True, max_depth=8
    ),
    create_fit_case(
        "200,000 × 32 10% NaN, depth 8",
        _bind_headline_dataset(missing_fraction=0.1),
        5,
        max_depth=8,
    ),
    create_fit_case("200,000 × 32 255 leaves", _bind_headline_dataset(), 5, max_leaf_nodes=255),
    create_fit_case(
        "50,000 × 32 10 classes, entropy, weights",
        partial(make_medium_dataset, 10),
        weighted=True,
        criterion="entropy",
    ),
    create_fit_case("50,000 × 32 100 classes", partial(make_medium_dataset, 100), 2),
    create_fit_case(
        "50,000 × 32 absolute error", make_medium_dataset, 2, criterion="absolute_error"
    ),
    create_fit_case("50,000 × 32 Poisson", make_medium_dataset, 2, criterion="poisson"),
    create_fit_case("50,000 × 32 random splitter", make_medium_dataset, splitter="random"),
    create_fit_case(
        "100,000 × 16 categorical",
        partial(make_categorical_friedman, 100_000),
        2,
        categorical_features=list(range(8)),
    ),
    create_fit_case("500 × 5,000", partial(make_friedman, 500, 5000), 2),
    create_fit_case(
        "20,000 × 784, sqrt features", partial(make_pixels, 20_000), max_features="sqrt"
    ),
    *(
        create_fit_case(
            f"real: {name}",
            partial(load_real_dataset, name),
            None if name in UNDER_40_000_ROWS else 5,
        )
        for name in REAL_DATASETS
    ),
    *(
        create_fit_case(f"real: {name}, depth 6", partial(load_real_dataset, name), 8, max_depth=6)
        for name in REAL_DATASETS
        if name not in UNDER_40_000_ROWS
    ),
    create_fit_case("small: iris", _bind_bundled_dataset("iris"), 0.5),
    create_fit_case("small: breast cancer", _bind_bundled_dataset("breast_cancer"), 1),
    create_fit_case("small: digits", _bind_bundled_dataset("digits"), 1),
    create_fit_case("small: 2,000 × 1, depth 1,999", _make_alternating_labels),
    *(
        create_fit_case(
            f"50,000 × 32 from {input_type}, depth 8",
            make_medium_dataset,
            convert=convert,
            max_depth=8,
        )
        for input_type, convert in INPUT_CONVERTERS.items()
    ),
    Case("grid search 20,000 × 16, 30 fits", _compare_grid_search),
    _create_predict_case("1,000,000 rows, depth 12", 1_000_000, 2, max_depth=12),
    _create_predict_case("1,000,000 rows, full", 1_000_000, 2),
    _create_predict_case("1,000 rows", 1000, None, max_depth=12),
    _create_predict_case("one row", 1, 1, max_depth=12),
]

LARGE_CASES = [
    create_fit_case(
        "large: 2,000,000 × 32, depth 8", partial(make_friedman, 2_000_000, 32), max_depth=8
    ),
    create_fit_case(
        "large: 200,000 × 320, depth 8", partial(make_friedman, 200_000, 320), max_depth=8
    ),
    create_fit_case(
        "large: 200,000 × 32 100 classes, depth 8", _bind_headline_dataset(100), max_depth=8
    ),
    create_fit_case(
        "large: 200,000 × 32 1,000 classes, depth 8", _bind_headline_dataset(1000), max_depth=8
    ),
    create_fit_case(
        "large: 5,000,000 × 16, depth 12", partial(make_friedman, 5_000_000, 16), max_depth=12
    ),
]
