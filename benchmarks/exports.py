"""Prediction by a `JaxModel` and by ONNX Runtime, beside the estimator's own.

The MiB column shows that memory does not grow with trees × rows × classes. Quality is the mean
squared prediction or probability.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

import jaxcart
from benchmarks.datasets import make_friedman
from benchmarks.measure import Case, Comparison, Workload

TRAINING_ROWS = 5000


def _get_method(model: Any, is_classifier: bool) -> Callable[[Any], Any]:
    return model.predict_proba if is_classifier else model.predict


def _prepare_numpy(model: Any, X: Any) -> Workload:
    predict = _get_method(model.to_jax(), hasattr(model, "classes_"))
    return lambda: predict(X)


def _prepare_jit(model: Any, X: Any) -> Workload:
    function, rows = model.to_jax(), jax.device_put(X)
    predict = jax.jit(lambda f, rows: _get_method(f, hasattr(model, "classes_"))(rows))
    return lambda: np.asarray(predict(function, rows))


def _prepare_onnx(model: Any, X: Any) -> Workload:
    from onnxruntime import InferenceSession

    session = InferenceSession(jaxcart.export_onnx(model).SerializeToString())
    return lambda: session.run(None, {"X": X})[-1]


RUNTIMES = {"JaxModel on NumPy": _prepare_numpy, "JaxModel under jit": _prepare_jit}
if find_spec("onnxruntime"):
    RUNTIMES["ONNX"] = _prepare_onnx

# Name, estimator, its parameters, classes and rows to predict.
WORKLOADS = [
    ("forest of 500, 40 classes", "RandomForestClassifier", {"n_estimators": 500}, 40, 20_000),
    ("forest of 100, 2 classes", "RandomForestClassifier", {}, 2, 1),
    ("boosting 100, 10 classes", "GradientBoostingClassifier", {"max_depth": 3}, 10, 20_000),
    ("boosting 100, regression", "GradientBoostingRegressor", {"max_depth": 3}, 0, 100_000),
]


def _create_case(
    runtime: str, name: str, class_name: str, options: dict[str, int], n_classes: int, n_rows: int
) -> Case:
    def create_comparison(device: str) -> Comparison:
        X, y = make_friedman(TRAINING_ROWS + n_rows, 16, n_classes)
        model = getattr(jaxcart, class_name)(
            **{"max_depth": 8} | options, random_state=0, device=device
        )
        model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
        rows, predict = X[TRAINING_ROWS:], _get_method(model, bool(n_classes))
        return Comparison(
            RUNTIMES[runtime](model, rows),
            {"the estimator": lambda: predict(rows)},
            lambda result: np.square(result).mean(),
        )

    return Case(f"export: {runtime}, {name}, {n_rows:,} row{'s' * (n_rows > 1)}", create_comparison)


CASES = [_create_case(runtime, *workload) for workload in WORKLOADS for runtime in RUNTIMES]
