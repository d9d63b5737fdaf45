"""Time the methods of fitted models beside scikit-learn's, on a real table's held-out rows.

Run `python -m benchmarks.methods`. Each cell is the warm ratio. Both libraries' forests use every
core, and boosting's peer is the exact `GradientBoostingClassifier`.
"""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble, tree

import jaxcart
from benchmarks.measure import print_heading, print_row, time_once
from benchmarks.sweep import TABLES, Draw, create_arguments

REPEAT_COUNT = 7
MODELS = {
    "DecisionTree": {},
    "RandomForest": {"n_estimators": 40, "n_jobs": -1},
    "GradientBoosting": {},
}
# By name: the attribute that a model needs, the input type, and the call.
CALLS: dict[str, tuple[str, str, Callable[[Any, Any], object]]] = {
    "predict": ("predict", "array", lambda model, X: model.predict(X)),
    "predict, 100 rows": ("predict", "array", lambda model, X: model.predict(X[:100])),
    "predict, one-hot sparse": ("predict", "sparse", lambda model, X: model.predict(X)),
    "staged_predict": ("staged_predict", "array", lambda model, X: list(model.staged_predict(X))),
    "apply": ("apply", "array", lambda model, X: model.apply(X)),
    "decision_path": ("decision_path", "array", lambda model, X: model.decision_path(X)),
    "feature_importances_": ("fit", "array", lambda model, _: model.feature_importances_),
    "pickle and load": ("fit", "array", lambda model, _: pickle.loads(pickle.dumps(model))),
}


def fit_models(family: str, input_type: str) -> tuple[list[Any], Any]:
    """Return the two libraries' classifiers, fitted on half of a table, and the other half."""
    X, y, _ = create_arguments(Draw(family, TABLES[-1], 2, {}, input_type, False))
    modules = jaxcart, tree if family == "DecisionTree" else ensemble
    model_types = (getattr(module, f"{family}Classifier") for module in modules)
    models = [model_type(random_state=0, **MODELS[family]) for model_type in model_types]
    return [model.fit(X[::2], y[::2]) for model in models], X[1::2].copy()


def main() -> None:
    fitted = {
        (family, input_type): fit_models(family, input_type)
        for family in MODELS
        for input_type in ("array", "sparse")
    }

    def format_ratio(family: str, attribute: str, input_type: str, call: Callable) -> str:
        models, X = fitted[family, input_type]
        if not hasattr(models[1], attribute):
            return ""
        calls = [partial(call, model, X) for model in models]
        times = np.min([[time_once(call)[0] for call in calls] for _ in range(REPEAT_COUNT)], 0)
        return f"{times[1] / times[0]:.2f}×"

    print_heading(["Call", *MODELS])
    for name, arguments in CALLS.items():
        print_row([name, *(format_ratio(family, *arguments) for family in MODELS)])


if __name__ == "__main__":
    main()
