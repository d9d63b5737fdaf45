"""Boosting's losses and options beside scikit-learn's histogram boosting, at equal settings.

Quality is the loss on held-out rows. `python -m benchmarks "boosting option"` gives the times, and
`python -m benchmarks.boosting_options [pattern]` only the losses, from one fit of each library.
"""

import re
import sys
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble, metrics
from sklearn.utils.class_weight import compute_sample_weight

import jaxcart
from benchmarks.datasets import load_real_dataset
from benchmarks.ensembles import HISTOGRAMS, TEST_ROW_COUNT
from benchmarks.measure import Case, Comparison, print_heading, print_row

SETTINGS = {"learning_rate": 0.1, "max_depth": 4, "max_leaf_nodes": None, "min_samples_leaf": 20}
N_ROUNDS, MAX_EARLY_STOPPING_ROUNDS = 100, 1000
EARLY_STOPPING = {"n_iter_no_change": 10, "tol": 1e-7}
VALIDATION_FRACTION = 0.2  # of the training rows, given as X_val
REGRESSION_METRICS = {
    "squared_error": metrics.mean_squared_error,
    "absolute_error": metrics.mean_absolute_error,
    "poisson": metrics.mean_poisson_deviance,
    "gamma": metrics.mean_gamma_deviance,
}
# The columns in which the target should increase.
INCREASING_FEATURES = {
    "diamonds": [0, 6, 7, 8],  # carat, x, y, z
    "CPSSW8": [3],  # education
    "census2000": [2],  # educ
    "hotel_rates": [3, 4, 25],  # adults, children, historical_adr
    "rwm5yr": [0, 3],  # hospvis, age
}


def _compute_held_out_loss(X: np.ndarray, y: np.ndarray, model: Any) -> float:
    """Return the loss that `model` minimizes, with its `class_weight`, on `X` and `y`."""
    if model.loss != "log_loss":
        return REGRESSION_METRICS[model.loss](y, model.predict(X))
    weight = compute_sample_weight(model.class_weight, y)
    return metrics.log_loss(y, model.predict_proba(X), sample_weight=weight)


def _create_comparison(
    table: str,
    device: str,
    *,
    class_quantiles: tuple[float, ...] = (),
    is_monotonic: bool = False,
    stops_early: bool = False,
    **parameters: Any,
) -> Comparison:
    """Return the fits on `table` with `parameters`. `class_quantiles` bin y into classes."""
    X, y = load_real_dataset(table)
    rows = np.random.default_rng(0).permutation(len(y))
    X, y = X[rows], y[rows]
    if class_quantiles:
        y = np.digitize(y, np.quantile(y, class_quantiles), right=True)
    n_test = min(TEST_ROW_COUNT, len(y) // 3)
    train, fit_arguments, n_rounds = slice(n_test, None), {}, N_ROUNDS
    parameters = SETTINGS | parameters | {"random_state": 0}
    if is_monotonic:
        is_increasing = np.isin(np.arange(X.shape[1]), INCREASING_FEATURES[table])
        parameters["monotonic_cst"] = is_increasing.astype(int)
    if stops_early:
        start = n_test + int(VALIDATION_FRACTION * (len(y) - n_test))
        fit_arguments = {"X_val": X[n_test:start], "y_val": y[n_test:start]}
        train, n_rounds = slice(start, None), MAX_EARLY_STOPPING_ROUNDS
        parameters |= EARLY_STOPPING

    task = "Classifier" if class_quantiles else "Regressor"
    model_type = getattr(jaxcart, f"GradientBoosting{task}")
    peer_type = getattr(ensemble, f"HistGradientBoosting{task}")
    model = model_type(n_estimators=n_rounds, device=device, **parameters)
    peer = peer_type(max_iter=n_rounds, early_stopping=stops_early, **parameters)
    return Comparison(
        partial(model.fit, X[train], y[train], **fit_arguments),
        {HISTOGRAMS: partial(peer.fit, X[train], y[train], **fit_arguments)},
        partial(_compute_held_out_loss, X[:n_test], y[:n_test]),
    )


def _create_cases(option: str, tables: list[str], **arguments: Any) -> list[Case]:
    """Return a case of `_create_comparison` with `arguments` for each of `tables`."""
    return [
        Case(f"boosting option: {option}, {table}", partial(_create_comparison, table, **arguments))
        for table in tables
    ]


CASES = [
    *_create_cases("poisson", ["rwm5yr", "NMES1988", "diamonds", "hotel_rates"], loss="poisson"),
    *_create_cases("gamma", ["CPSSW8", "diamonds", "hotel_rates", "ames"], loss="gamma"),
    *_create_cases("L2 of 100", ["CPSSW8", "diamonds", "hotel_rates"], l2_regularization=100),
    *_create_cases(
        "L2 of 100, binary",
        ["census2000", "hotel_rates"],
        class_quantiles=(0.5,),
        l2_regularization=100,
    ),
    *_create_cases("L2 of 100, poisson", ["rwm5yr"], loss="poisson", l2_regularization=100),
    *_create_cases("monotonic", ["CPSSW8", "diamonds", "hotel_rates"], is_monotonic=True),
    *_create_cases(
        "monotonic, binary",
        ["census2000", "hotel_rates"],
        class_quantiles=(0.5,),
        is_monotonic=True,
    ),
    *_create_cases("monotonic, poisson", ["rwm5yr", "diamonds"], loss="poisson", is_monotonic=True),
    *_create_cases(
        "balanced 9:1",
        ["CPSSW8", "census2000", "hotel_rates"],
        class_quantiles=(0.9,),
        class_weight="balanced",
    ),
    *_create_cases("X_val", ["CPSSW8", "diamonds", "hotel_rates"], stops_early=True),
    *_create_cases("X_val, binary", ["census2000"], class_quantiles=(0.5,), stops_early=True),
]


def main() -> None:
    print_heading(["Case", "jaxcart", HISTOGRAMS, "Difference"])
    for case in CASES:
        if re.search(sys.argv[1] if len(sys.argv) > 1 else "", case.name):
            comparison = case.create_comparison("cpu")
            workloads = comparison.workload, comparison.peer_workloads[HISTOGRAMS]
            loss, peer_loss = (comparison.compute_quality(workload()) for workload in workloads)
            print_row(
                [case.name, f"{loss:.5g}", f"{peer_loss:.5g}", f"{loss / peer_loss - 1:+.1%}"]
            )


if __name__ == "__main__":
    main()
