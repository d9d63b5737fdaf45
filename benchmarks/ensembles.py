"""Forests and boosting. Quality is the score on held-out rows."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import clone
from sklearn.metrics import r2_score

import jaxcart
from benchmarks.datasets import Dataset, load_real_dataset, make_friedman, make_pixels
from benchmarks.measure import Case, Comparison
from benchmarks.trees import SKLEARN, XGBOOST

TEST_ROW_COUNT = 10_000
MAX_TRAINING_ROWS = 10_000  # where only prediction is timed
HISTOGRAMS = "scikit-learn histogram"


def _create_histogram_boosters(task: str, depth: int) -> dict[str, Any]:
    """Return the installed histogram boosters, set to 100 rounds of `depth` at rate 0.1."""
    shape = {"max_depth": depth, "learning_rate": 0.1}
    histograms = getattr(ensemble, f"HistGradientBoosting{task}")
    boosters = {HISTOGRAMS: histograms(early_stopping=False, max_leaf_nodes=None, **shape)}
    if find_spec("xgboost"):
        import xgboost

        boosters["XGBoost histogram"] = getattr(xgboost, f"XGB{task}")(**shape)
    if find_spec("lightgbm"):
        import lightgbm

        lightgbm_class = getattr(lightgbm, f"LGBM{task}")
        boosters["LightGBM"] = lightgbm_class(verbose=-1, num_leaves=2**depth, **shape)
    return boosters


def _create_peers(
    class_name: str, parameters: dict[str, Any], exact_boosters: bool
) -> dict[str, Any]:
    """Return the peers of `class_name`. scikit-learn's forests get every core, like jaxcart's."""
    peer_model = getattr(ensemble, class_name)(random_state=0, **parameters)
    if not class_name.startswith("GradientBoosting"):
        peers = {SKLEARN: peer_model.set_params(n_jobs=-1)}
        if find_spec("sklearnex"):
            from sklearnex import ensemble as intel

            peers["scikit-learn-intelex"] = getattr(intel, class_name)(random_state=0, max_bins=256)
        return peers
    task = class_name.removeprefix("GradientBoosting")
    peers = {SKLEARN: peer_model} if exact_boosters else {}
    if exact_boosters and find_spec("xgboost"):
        import xgboost

        shape = {"max_depth": peer_model.max_depth, "learning_rate": 0.1}
        peers[XGBOOST] = getattr(xgboost, f"XGB{task}")(tree_method="exact", **shape)
    return peers | _create_histogram_boosters(task, peer_model.max_depth)


def _create_fit_case(
    name: str,
    class_name: str,
    load_dataset: Callable[[], Dataset],
    targets: dict[str, float],
    **parameters: Any,
) -> Case:
    """Return a case that fits `class_name`. Exact peers take minutes, so they need a target."""

    def create_comparison(device: str) -> Comparison:
        X, y = load_dataset()
        test_count = min(TEST_ROW_COUNT, len(y) // 3)

        def bind_fit(model: Any) -> Callable[[], Any]:
            return partial(model.fit, X[test_count:], y[test_count:])

        estimator = getattr(jaxcart, class_name)(random_state=0, device=device, **parameters)
        peer_workloads = {
            k: bind_fit(peer)
            for k, peer in _create_peers(class_name, parameters, SKLEARN in targets).items()
        }
        return Comparison(
            bind_fit(estimator),
            peer_workloads,
            lambda model: model.score(X[:test_count], y[:test_count]),
        )

    return Case(name, create_comparison, targets)


def _create_predict_case(
    name: str, class_name: str, load_dataset: Callable[[], Dataset], **parameters: Any
) -> Case:
    """Return a case in which each library's model predicts the held-out half of the rows."""

    def create_comparison(device: str) -> Comparison:
        X, y = load_dataset()
        X_new, y_new, train = X[::2].copy(), y[::2], slice(1, 2 * MAX_TRAINING_ROWS, 2)

        def bind_predict(model: Any) -> Callable[[], Any]:
            return partial(model.fit(X[train], y[train]).predict, X_new)

        estimator = getattr(jaxcart, class_name)(random_state=0, device=device, **parameters)
        peers = _create_peers(class_name, parameters, True)
        if "n_jobs" in peers[SKLEARN].get_params():  # on few rows, its threads only add delay
            peers[f"{SKLEARN}, every core"] = peers[SKLEARN]
            peers[SKLEARN] = clone(peers[SKLEARN]).set_params(n_jobs=None)
        peer_workloads = {k: bind_predict(peer) for k, peer in peers.items()}
        return Comparison(bind_predict(estimator), peer_workloads, partial(r2_score, y_new))

    return Case(f"predict {name}", create_comparison, {SKLEARN: 2})


def _load_shuffled(name: str, *, binary: bool = False, keep_missing: bool = True) -> Dataset:
    """Return the real data set `name` in random order, with a `binary` target if requested.

    scikit-learn's exact boosting rejects missing values, so it needs `keep_missing=False`.
    """
    X, y = load_real_dataset(name)
    rows = np.random.default_rng(0).permutation(len(y))
    X = X[rows] if keep_missing else np.nan_to_num(X[rows], nan=-1)
    return X, (y[rows] > np.median(y)).astype(int) if binary else y[rows]


def _compare_many_classes(device: str) -> Comparison:
    """Return a fit whose scores take 153 MiB, for the memory column. Quality is the log loss."""
    X, y = make_friedman(100_000, 10, 200)
    model = jaxcart.GradientBoostingClassifier(n_estimators=3, device=device)
    return Comparison(partial(model.fit, X, y), {}, lambda fitted: fitted.train_score_[-1])


REGRESSION, BINARY = (
    partial(make_friedman, 50_000 + TEST_ROW_COUNT, 32, classes) for classes in (0, 2)
)
WIDE = partial(make_pixels, 20_000 + TEST_ROW_COUNT)
FOREST_REGRESSOR, FOREST_CLASSIFIER = "RandomForestRegressor", "RandomForestClassifier"
BOOSTING_REGRESSOR, BOOSTING_CLASSIFIER = "GradientBoostingRegressor", "GradientBoostingClassifier"
HISTOGRAM_TARGET = {HISTOGRAMS: 0.5}

CASES = [
    _create_fit_case("forest of 100, 50,000 × 32 binary", FOREST_CLASSIFIER, BINARY, {SKLEARN: 3}),
    _create_fit_case(
        "forest of 100, 50,000 × 32 regression", FOREST_REGRESSOR, REGRESSION, {SKLEARN: 3}
    ),
    _create_fit_case("forest of 100, 20,000 × 784", FOREST_CLASSIFIER, WIDE, {SKLEARN: 1}),
    *(
        _create_fit_case(
            f"forest of 100, real: {name}",
            FOREST_REGRESSOR,
            partial(_load_shuffled, name),
            {SKLEARN: 2},
        )
        for name in ("diamonds", "CPSSW8", "hotel_rates", "ames", "Wage")
    ),
    *(
        _create_fit_case(
            f"forest of 100, real: {name}, binary", FOREST_CLASSIFIER, load_dataset, {SKLEARN: 2}
        )
        for name in ("movies", "census2000")
        for load_dataset in [partial(_load_shuffled, name, binary=True)]
    ),
    _create_fit_case(
        "boosting 100, 50,000 × 32 regression",
        BOOSTING_REGRESSOR,
        REGRESSION,
        {SKLEARN: 10, **HISTOGRAM_TARGET},
    ),
    _create_fit_case(
        "boosting 100, 50,000 × 32 binary",
        BOOSTING_CLASSIFIER,
        BINARY,
        {SKLEARN: 10, **HISTOGRAM_TARGET},
    ),
    _create_fit_case(
        "boosting 100, 50,000 × 32, depth 6",
        BOOSTING_REGRESSOR,
        REGRESSION,
        HISTOGRAM_TARGET,
        max_depth=6,
    ),
    *(
        _create_fit_case(
            f"boosting 100, real: {name}, depth {depth}",
            BOOSTING_REGRESSOR,
            load_dataset,
            HISTOGRAM_TARGET,
            max_depth=depth,
        )
        for name in ("diamonds", "flights", "CPSSW8", "movies", "gss_wages", "mortgages")
        for load_dataset in [partial(_load_shuffled, name)]
        for depth in (3, 6)
    ),
    _create_fit_case(
        "boosting 100, real: TV16, binary",
        BOOSTING_CLASSIFIER,
        partial(_load_shuffled, "TV16", binary=True),
        HISTOGRAM_TARGET,
    ),
    *(
        _create_fit_case(
            f"boosting 100, small: {name}",
            BOOSTING_REGRESSOR,
            partial(_load_shuffled, name),
            {SKLEARN: 2},
        )
        for name in ("Wage", "ames")
    ),
    Case("boosting 3, 100,000 × 10, 200 classes", _compare_many_classes),
    *(
        _create_predict_case(
            f"boosting 100, real: {name}, depth {depth}",
            BOOSTING_REGRESSOR,
            load_dataset,
            max_depth=depth,
        )
        for name in ("CPSSW8", "movies", "hotel_rates", "ames")
        for load_dataset in [partial(_load_shuffled, name, keep_missing=False)]
        for depth in (3, 6)
    ),
    *(
        _create_predict_case(
            f"forest of 100, real: {name}", FOREST_REGRESSOR, partial(_load_shuffled, name)
        )
        for name in ("census2000", "hotel_rates", "ames", "Wage")
    ),
]
