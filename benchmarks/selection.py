"""Stacks of trees, pruning, cross-validation and R²."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from sklearn import metrics, tree
from sklearn.datasets import load_diabetes
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import jaxcart
from benchmarks.datasets import make_friedman
from benchmarks.measure import Case, Comparison
from benchmarks.trees import SKLEARN

SAMPLED_ALPHAS = 20  # the loop over all 4,000 or so would take half an hour


def _compare_pruning_path(device: str) -> Comparison:
    X, y = make_friedman(50_000, 32)
    return Comparison(
        lambda: jaxcart.DecisionTreeRegressor(device=device).cost_complexity_pruning_path(X, y),
        {SKLEARN: lambda: tree.DecisionTreeRegressor().cost_complexity_pruning_path(X, y)},
        lambda path: path.ccp_alphas[-10:].sum(),
    )


def _compare_cross_validation(device: str) -> Comparison:
    """Compare the choice of alpha. Quality is the mean score at the sampled alphas."""
    X, y = make_friedman(5000, 16)
    alphas = tree.DecisionTreeRegressor().cost_complexity_pruning_path(X, y).ccp_alphas
    steps = np.linspace(0, len(alphas) - 2, SAMPLED_ALPHAS).astype(int)
    sampled = np.sqrt(alphas[steps] * alphas[steps + 1])

    def run_jaxcart() -> Any:
        model = jaxcart.DecisionTreeRegressorCV(cv=5, device=device).fit(X, y)
        return model.cv_scores_[model.cv_alphas_.searchsorted(sampled * (1 - 1e-9))]

    def run_peer_loop() -> Any:
        return [cross_val_score(tree.DecisionTreeRegressor(ccp_alpha=a), X, y) for a in sampled]

    return Comparison(
        run_jaxcart, {"cross_val_score loop": run_peer_loop}, np.mean, len(alphas) / len(sampled)
    )


def _compare_r2(device: str) -> Comparison:
    rng = np.random.default_rng(0)
    y = rng.normal(size=10_000)
    predictions = y + rng.normal(size=(2000, 10_000)) / 2
    peers = {
        "r2_score loop": lambda: [metrics.r2_score(y, row) for row in predictions],
        "NumPy": lambda: 1 - ((predictions - y) ** 2).sum(axis=1) / ((y - y.mean()) ** 2).sum(),
    }
    return Comparison(lambda: jaxcart.batched_r2(y, predictions), peers, np.mean)


def _compare_weighted_trees(device: str) -> Comparison:
    """Compare full trees on bootstrap counts. Quality is their mean R² on all the rows."""
    X, y = load_diabetes(return_X_y=True)
    counts = np.random.default_rng(0).multinomial(len(y), np.full(len(y), 1 / len(y)), 1000)

    def run_peer_loop() -> Any:
        return [tree.DecisionTreeRegressor().fit(X, y, weight) for weight in counts]

    def compute_quality(trees: Any) -> float:
        predictions = [model.predict(X) for model in trees] if isinstance(trees, list) else trees(X)
        return jaxcart.batched_r2(y, predictions).mean()

    def run_jaxcart() -> Any:
        return jax.block_until_ready(jaxcart.fit_trees(X, y, sample_weight=counts))

    return Comparison(run_jaxcart, {"scikit-learn loop": run_peer_loop}, compute_quality)


def _shard_trees(array: Any, devices: list[Any]) -> Any:
    """Return `array` with its first axis divided among `devices`."""
    mesh = jax.make_mesh((len(devices),), ("trees",), devices=devices)
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec("trees")))


def _compare_jitted_trees(device: str) -> Comparison:
    """Compare full trees on up to two devices with one device. Quality is their mean R².

    On a CPU, set JAX_NUM_CPU_DEVICES=2.
    """
    X, y = load_diabetes(return_X_y=True)
    counts = np.random.default_rng(0).multinomial(len(y), np.full(len(y), 1 / len(y)), 600)
    one, two = (_shard_trees(counts, jax.devices(device)[:count]) for count in (1, 2))
    fit = jax.jit(lambda X, y, counts: jaxcart.fit_trees(X, y, sample_weight=counts))
    fit(X, y, one)  # a slow peer is timed once, and that call must not compile

    def compute_quality(trees: Any) -> float:
        predictions = [model.predict(X) for model in trees] if isinstance(trees, list) else trees(X)
        return jaxcart.batched_r2(y, predictions).mean()

    peers = {
        "scikit-learn loop": lambda: [tree.DecisionTreeRegressor().fit(X, y, w) for w in counts],
        "one device": lambda: jax.block_until_ready(fit(X, y, one)),
    }
    return Comparison(lambda: jax.block_until_ready(fit(X, y, two)), peers, compute_quality)


def _compare_grid_search(device: str) -> Comparison:
    """Compare the scores of 60 settings on 5 folds. Quality is the best mean score."""
    X, y = make_friedman(2000, 10)
    is_train = np.array([np.isin(range(len(y)), rows) for rows, _ in KFold(5).split(X)])
    grid = {
        "ccp_alpha": np.array([0, 0.01, 0.03, 0.1]),
        "max_depth": np.array([2, 4, 6, 8, 10]),
        "min_samples_leaf": np.array([1, 5, 20]),
    }

    @jax.jit
    def compute_scores(X: Any, y: Any, is_train: Any, grid: Any) -> Any:
        limits = {name: axis[..., None] for name, axis in zip(grid, jnp.ix_(*grid.values()))}
        stack = jaxcart.fit_trees(X, y, sample_weight=is_train, **limits)
        return jaxcart.batched_r2(y, stack(X), sample_weight=~is_train).mean(-1)

    def run_peer() -> Any:
        search = GridSearchCV(tree.DecisionTreeRegressor(), grid, cv=5, n_jobs=-1, refit=False)
        return search.fit(X, y).cv_results_["mean_test_score"]

    arguments = jax.device_put((X, y, is_train, grid), jax.devices(device)[0])
    return Comparison(
        lambda: np.asarray(compute_scores(*arguments)), {"GridSearchCV": run_peer}, np.max
    )


CASES = [
    Case(
        "fit_trees under jit, 600 weighted trees on 442 × 10, two devices",
        _compare_jitted_trees,
        {"scikit-learn loop": 10, "one device": 1.5},
    ),
    Case(
        "fit_trees under jit, 60 settings × 5 folds on 2,000 × 10",
        _compare_grid_search,
        {"GridSearchCV": 10},
    ),
    Case(
        "fit_trees, 1,000 weighted trees on 442 × 10",
        _compare_weighted_trees,
        {"scikit-learn loop": 5},
    ),
    Case("pruning path 50,000 × 32, with the fit", _compare_pruning_path, {SKLEARN: 30}),
    Case(
        "alpha by 5-fold CV, 5,000 × 16", _compare_cross_validation, {"cross_val_score loop": 100}
    ),
    Case("R² of 2,000 models × 10,000", _compare_r2, {"r2_score loop": 30, "NumPy": 3}),
]
