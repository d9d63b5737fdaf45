"""Trees that grow in one batch equal the trees that grow alone."""

import jax
import numpy as np
import pytest

from jaxcart.growth.grower import TreeGrower, TreeSpec
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.strategy import override_strategy
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.settings import use_kernel_settings
from tests.oracle import assert_same_tree

N_ROWS, N_TREES = 25, 9  # the batch has the same size class as one tree


def make_features(missing_fraction=0.0):
    rng = np.random.default_rng(0)
    X = rng.integers(6, size=(N_ROWS, 8)).astype(float)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    return X, rng


def make_regression():
    """Give each tree targets of another scale, and its own subset of the rows."""
    X, rng = make_features()
    params = Hyperparameters("squared_error", max_leaf_nodes=6, min_weight_fraction_leaf=0.1)
    y = rng.normal(size=(N_TREES, N_ROWS, 1)) * np.logspace(-90, 90, N_TREES)[:, None, None]
    return X, None, None, params, y, 1.0 * (rng.random((N_TREES, N_ROWS)) < 0.7)


def make_classification():
    X, rng = make_features(missing_fraction=0.15)
    params = Hyperparameters("gini", max_features=1, shuffle_ties=True, min_impurity_decrease=0.001)
    weights = rng.integers(3, size=(N_TREES, N_ROWS)).astype(float)
    return X, np.arange(8) < 2, [3], params, rng.integers(3, size=(N_TREES, N_ROWS, 1)), weights


def make_median_regression():
    X, rng = make_features()
    params = Hyperparameters("absolute_error", min_samples_leaf=2)
    return X, None, None, params, rng.normal(size=(N_TREES, N_ROWS, 2)), [None] * N_TREES


@pytest.mark.parametrize(
    ("make_case", "variant"),
    [
        (make_regression, "sequential"),
        *(
            pytest.param(make_case, variant, marks=pytest.mark.slow)
            for make_case, variants in [
                (make_regression, ["parallel", "histogram"]),
                (make_classification, ["sequential", "parallel", "histogram"]),
                (make_median_regression, ["sequential", "parallel"]),
            ]
            for variant in variants
        ),
    ],
)
def test_batch_matches_single_trees(make_case, variant, data_parallel):
    X, categorical, n_classes, params, y, weights = make_case()
    specs = [TreeSpec(*arrays, params, seed) for seed, arrays in enumerate(zip(y, weights))]
    grower = TreeGrower(X, categorical, devices=resolve_devices("cpu"))
    expected_trees = [grower.grow_trees([spec], n_classes=n_classes)[0] for spec in specs]
    if variant == "parallel":
        data_parallel()
        with use_kernel_settings():
            specs = [TreeSpec(*jax.device_put(spec[:2]), *spec[2:]) for spec in specs]
        grower = TreeGrower(X, categorical, devices=resolve_devices(None))
    overrides = {"splitter": "histogram"} if variant == "histogram" else {}
    with override_strategy(**overrides) as strategies:
        actual_trees = grower.grow_trees(specs, n_classes=n_classes)

    (strategy,) = strategies
    assert strategy.batch_size == N_TREES
    assert variant in (strategy.backend, strategy.splitter)
    assert len({tree.feature.tobytes() for tree in expected_trees}) == N_TREES
    for actual, expected in zip(actual_trees, expected_trees):
        assert_same_tree(actual, expected, ignored_fields=["impurity_decrease"])
        np.testing.assert_allclose(actual.impurity_decrease, expected.impurity_decrease, rtol=1e-14)


def test_batch_with_two_evaluators_keeps_tree_order():
    X, _, _, params, y, weights = make_regression()
    weights[::2] *= np.linspace(1, 2, N_ROWS)
    specs = [TreeSpec(*arrays, params) for arrays in zip(y, weights)]
    grower = TreeGrower(X, devices=resolve_devices("cpu"))
    with override_strategy() as strategies:
        trees = grower.grow_trees(specs)
    assert [strategy.batch_size for strategy in strategies] == [5, 4]
    for tree, spec in zip(trees, specs):
        assert_same_tree(tree, grower.grow_tree(spec.y, spec.weight, params))
