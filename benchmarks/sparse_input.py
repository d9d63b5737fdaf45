"""Fitting and predicting on sparse word counts. Quality is the score on the rows given."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble, tree

import jaxcart
from benchmarks.datasets import Dataset, make_word_counts
from benchmarks.measure import Case, Comparison
from benchmarks.trees import SKLEARN

TREE, FOREST = "DecisionTreeClassifier", "RandomForestClassifier"
BOOSTING = "GradientBoostingClassifier"


def _create_models(class_name: str, device: str, parameters: dict[str, Any]) -> tuple[Any, Any]:
    """Return jaxcart's and scikit-learn's `class_name`. Both forests get every core."""
    peer_model = getattr(tree if class_name == TREE else ensemble, class_name)(**parameters)
    if class_name == FOREST:
        peer_model.set_params(n_jobs=-1)
    model = getattr(jaxcart, class_name)(random_state=0, device=device, **parameters)
    return model, peer_model.set_params(random_state=0)


def _create_fit_case(
    name: str, class_name: str, load_dataset: Callable[[], Dataset], **parameters: Any
) -> Case:
    """Return a case that fits `class_name` with `parameters`."""

    def create_comparison(device: str) -> Comparison:
        X, y = load_dataset()
        model, peer_model = _create_models(class_name, device, parameters)
        peers = {SKLEARN: partial(peer_model.fit, X, y)}
        return Comparison(partial(model.fit, X, y), peers, lambda fitted: fitted.score(X, y))

    return Case(f"fit {name}", create_comparison, {SKLEARN: 1})


def _create_predict_case(name: str, class_name: str) -> Case:
    """Return a case in which each library's `class_name` predicts 12,000 held-out rows."""

    def create_comparison(device: str) -> Comparison:
        X, y = make_word_counts(24_000, 9000)
        workload, peer_workload = (
            partial(model.fit(X[::2], y[::2]).predict, X[1::2])
            for model in _create_models(class_name, device, {})
        )
        return Comparison(
            workload, {SKLEARN: peer_workload}, lambda labels: (labels == y[1::2]).mean()
        )

    return Case(f"predict {name}", create_comparison, {SKLEARN: 1})


def _compare_absolute_error(device: str) -> Comparison:
    """Return a fit of medians on 3,000 × 3,000, which takes scikit-learn many seconds already."""
    X, labels = make_word_counts(3000, 3000)
    y = labels + np.random.default_rng(0).normal(0, 0.3, len(labels))
    parameters: dict[str, Any] = {"criterion": "absolute_error", "max_depth": 6}
    model = jaxcart.DecisionTreeRegressor(device=device, **parameters)
    peers = {SKLEARN: partial(tree.DecisionTreeRegressor(**parameters).fit, X, y)}
    return Comparison(partial(model.fit, X, y), peers, lambda fitted: fitted.score(X, y))


def _compare_large_matrix(max_depth: int | None, device: str) -> Comparison:
    """Return a fit and a prediction on ten million entries, for the memory column."""
    X, y = make_word_counts(100_000, 100_000, 121)
    model = jaxcart.DecisionTreeClassifier(max_depth=max_depth, device=device)
    return Comparison(lambda: model.fit(X, y).predict(X), {}, lambda labels: (labels == y).mean())


_make_corpus = partial(make_word_counts, 12_000, 9000)

CASES = [
    _create_fit_case("sparse: 12,000 × 9,000, tree", TREE, _make_corpus),
    _create_fit_case("sparse: 12,000 × 9,000, forest of 100", FOREST, _make_corpus),
    _create_fit_case("sparse: 12,000 × 9,000, boosting 100", BOOSTING, _make_corpus),
    Case("fit sparse: 3,000 × 3,000, absolute error", _compare_absolute_error, {SKLEARN: 1}),
    _create_predict_case("sparse: 12,000 × 9,000, tree", TREE),
    _create_predict_case("sparse: 12,000 × 9,000, forest of 100", FOREST),
    _create_predict_case("sparse: 12,000 × 9,000, boosting 100", BOOSTING),
    *(
        Case(
            f"fit and predict large: sparse 100,000 × 100,000, {name}",
            partial(_compare_large_matrix, max_depth),
        )
        for name, max_depth in [("depth 8", 8), ("full depth", None)]
    ),
]
