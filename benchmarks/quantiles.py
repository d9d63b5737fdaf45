"""Prediction intervals of forests, beside the quantile-forest package's.

Quality is coverage: the fraction of held-out targets between the 5% and 95% quantiles.
``python -m benchmarks quantiles`` times `CASES`, and ``python -m benchmarks.quantiles`` prints the
coverage and the pinball loss on more tables.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import jaxcart
from benchmarks.datasets import load_real_dataset
from benchmarks.measure import Case, Comparison, print_heading, print_row

# By default the peer keeps one random target of each leaf. With all, it computes what jaxcart does.
PEER_DEFAULT, PEER_ALL_TARGETS = "quantile-forest", "quantile-forest, all targets"
QUANTILES = [0.05, 0.5, 0.95]
RANDOM_FOREST, EXTRA_TREES = "RandomForest", "ExtraTrees"
COVERAGE_DATASETS = "diamonds", "CPSSW8", "census2000", "hotel_rates", "ames", "Wage"
COVERAGE_SETTINGS = (RANDOM_FOREST, 1), (RANDOM_FOREST, 10), (EXTRA_TREES, 5)

type Predict = Callable[[Any], Any]  # from rows to their QUANTILES
type Fit = Callable[[Any, Any], Predict]


def _split_dataset(name: str, max_training_rows: int, max_test_rows: int) -> tuple[Any, ...]:
    """Return the training `X` and `y` of the table `name`, and then the held-out ones."""
    X, y = load_real_dataset(name)
    order, n_test_rows = (
        np.random.default_rng(0).permutation(len(y)),
        min(max_test_rows, len(y) // 3),
    )
    test, training = order[:n_test_rows], order[n_test_rows:][:max_training_rows]
    return X[training], y[training], X[test], y[test]


def _create_fits(kind: str, min_samples_leaf: int, device: str) -> tuple[Fit, dict[str, Fit]]:
    """Return jaxcart's function that fits a forest of `kind`, and each installed peer's."""
    options = {"min_samples_leaf": min_samples_leaf, "random_state": 0}

    def fit_jaxcart(X: Any, y: Any) -> Predict:
        model = getattr(jaxcart, f"{kind}Regressor")(store_targets=True, device=device, **options)
        return partial(model.fit(X, y).predict_quantiles, quantiles=QUANTILES)

    def fit_peer(keeps_all_targets: bool, X: Any, y: Any) -> Predict:
        import quantile_forest

        model = getattr(quantile_forest, f"{kind}QuantileRegressor")(
            max_samples_leaf=None if keeps_all_targets else 1, n_jobs=-1, **options
        )
        predict = model.fit(X, y).predict
        return partial(predict, quantiles=QUANTILES, weighted_leaves=keeps_all_targets)

    peers = {PEER_DEFAULT: partial(fit_peer, False), PEER_ALL_TARGETS: partial(fit_peer, True)}
    return fit_jaxcart, dict(peers) if find_spec("quantile_forest") else {}


def _compute_coverage(y: Any, predictions: Any) -> float:
    """Return the fraction of `y` in the closed intervals of the (row, quantile) `predictions`."""
    return float(np.mean((predictions[:, 0] <= y) & (y <= predictions[:, -1])))


def _compute_pinball_loss(y: Any, predictions: Any) -> float:
    """Return the mean pinball loss of the (row, quantile) `predictions` for `y`."""
    errors = y[:, None] - predictions
    return float(np.mean(errors * (np.array(QUANTILES) - (errors < 0))))


def _create_predict_case(name: str, min_samples_leaf: int, n_rows: int = 10_000) -> Case:
    """Return a case in which a forest of 100 predicts `n_rows` held-out rows of table `name`."""

    def create_comparison(device: str) -> Comparison:
        X, y, X_test, y_test = _split_dataset(name, 20_000, n_rows)
        fit, peer_fits = _create_fits(RANDOM_FOREST, min_samples_leaf, device)
        peers = {peer: partial(peer_fit(X, y), X_test) for peer, peer_fit in peer_fits.items()}
        return Comparison(partial(fit(X, y), X_test), peers, partial(_compute_coverage, y_test))

    description = f"{name}, min_samples_leaf={min_samples_leaf}" + ", 1 row" * (n_rows == 1)
    targets = dict.fromkeys([PEER_DEFAULT, PEER_ALL_TARGETS], 2.0)
    return Case(f"predict quantiles: {description}", create_comparison, targets)


def _create_fit_case(name: str, min_samples_leaf: int) -> Case:
    """Return a case that fits a forest of 100, with its targets, on the table `name`."""

    def create_comparison(device: str) -> Comparison:
        X, y, X_test, y_test = _split_dataset(name, 20_000, 10_000)
        fit, peer_fits = _create_fits(RANDOM_FOREST, min_samples_leaf, device)
        return Comparison(
            partial(fit, X, y),
            {peer: partial(peer_fit, X, y) for peer, peer_fit in peer_fits.items()},
            lambda predict: _compute_coverage(y_test, predict(X_test)),
        )

    return Case(f"fit quantiles: {name}, min_samples_leaf={min_samples_leaf}", create_comparison)


CASES = [
    _create_predict_case("diamonds", 1),
    _create_predict_case("diamonds", 10),
    _create_predict_case("diamonds", 10, n_rows=1),
    _create_predict_case("CPSSW8", 10),
    _create_predict_case("census2000", 5),
    _create_predict_case("hotel_rates", 5),
    _create_fit_case("diamonds", 10),
]


def main() -> None:
    """Print the coverage of each library, and jaxcart's pinball loss over each peer's."""
    peers = list(_create_fits(RANDOM_FOREST, 1, "cpu")[1])
    loss_headings = [f"Loss / {peer}" for peer in peers]
    print_heading(["Table", "Forest", "min_samples_leaf", "jaxcart", *peers, *loss_headings])
    for name in COVERAGE_DATASETS:
        X, y, X_test, y_test = _split_dataset(name, 10_000, 5000)
        for kind, min_samples_leaf in COVERAGE_SETTINGS:
            fit, peer_fits = _create_fits(kind, min_samples_leaf, "cpu")
            results = [function(X, y)(X_test) for function in (fit, *peer_fits.values())]
            coverages = [f"{_compute_coverage(y_test, result):.1%}" for result in results]
            loss, *peer_losses = (_compute_pinball_loss(y_test, result) for result in results)
            ratios = [f"{loss / peer_loss:.3f}" for peer_loss in peer_losses]
            print_row([name, kind, str(min_samples_leaf), *coverages, *ratios])


if __name__ == "__main__":
    main()
