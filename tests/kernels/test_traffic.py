"""The number of compilations, and the bytes that are transferred to the host."""

import jax
import numpy as np
import pytest
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.cache import CachedKernel
from jaxcart.growth.drivers import LevelwiseDriver
from jaxcart.runtime.capacities import get_key_capacity, get_row_capacity


def test_grid_search_compiles_each_kernel_once(compiled):
    rng = np.random.default_rng(0)
    X, y = rng.random((1003, 7)), rng.random((1003, 5))  # no other test has five outputs
    grid = {"max_depth": [2, 5, None], "min_samples_leaf": [1, 9], "ccp_alpha": [0, 1e-4]}
    GridSearchCV(DecisionTreeRegressor(), grid, cv=5).fit(X, y)
    is_on_gpu = jax.default_backend() != "cpu"  # there, sorts and transfers compile per shape
    assert 1 <= len(compiled) <= (24 if is_on_gpu else 6), compiled


@pytest.mark.slow
def test_halving_search_on_diamonds_sized_data_compiles_at_most_eight_programs(
    compiled, monkeypatch
):
    if jax.default_backend() != "cpu":
        pytest.skip("on an accelerator, sorts and transfers compile per shape")
    rng = np.random.default_rng(0)
    X, y = rng.random((53_940, 9)), rng.random(53_940)
    grid = {"max_depth": [3, 5, 8, 10, 12], "min_samples_leaf": [1, 2, 5, 10, 20, 50]}
    # Earlier tests may have compiled these programs, so also count the distinct ones that run.
    programs, dispatch_call = set(), CachedKernel._dispatch_call

    def record_program(kernel, args, kwargs):
        signature = kernel._compute_signature(args, kwargs)[0]
        if isinstance(signature, tuple):  # otherwise the call is part of another kernel's trace
            programs.add((kernel, signature))
        return dispatch_call(kernel, args, kwargs)

    monkeypatch.setattr(CachedKernel, "_dispatch_call", record_program)
    HalvingGridSearchCV(DecisionTreeRegressor(n_jobs=1), grid, cv=3, random_state=0).fit(X, y)
    assert 1 <= len(programs) <= 8, [kernel.__name__ for kernel, _ in programs]
    assert len(compiled) <= 8, compiled


def test_new_weights_after_weighted_fit_compile_nothing(compiled):
    rng = np.random.default_rng(0)
    X, y = rng.random((100, 3)), np.arange(100) < 20
    for class_weight in None, "balanced":
        DecisionTreeClassifier(class_weight=class_weight).fit(X, y)
    DecisionTreeRegressor().fit(X, y, 1 + y)
    n_before = len(compiled)
    for factor in 2, 5, 100, 0.3, 1e-3:
        DecisionTreeClassifier(class_weight={0: 1, 1: factor}).fit(X, y)
        DecisionTreeRegressor().fit(X, y, np.where(y, factor, 1))
    DecisionTreeClassifier().fit(X, y, 0.1 + rng.random(100))
    assert compiled[n_before:] == []


@pytest.mark.slow
def test_similar_class_counts_share_compilation(compiled):
    X = np.random.default_rng(0).random((250, 3))
    compilation_counts = []
    for n_classes in 128, 113, 120:
        y = np.arange(250) % n_classes
        model = DecisionTreeClassifier().fit(X, y)
        np.testing.assert_array_equal(model.predict_proba(X), np.eye(n_classes)[y])
        compilation_counts.append(len(compiled))
    assert compilation_counts[-1] == compilation_counts[-2], compiled


def test_many_shapes_share_few_capacities():
    rng = np.random.default_rng(0)
    row_counts, feature_counts = rng.integers(10, 100_000, 1000), rng.integers(1, 100, 1000)
    capacities = set()
    for n_rows, n_features in zip(row_counts.tolist(), feature_counts.tolist()):
        n_keys = (n_rows + 1) * (n_features + 1)
        row_capacity, key_capacity = get_row_capacity(n_rows), get_key_capacity(n_keys)
        assert row_capacity > n_rows
        assert key_capacity >= n_keys
        capacities.add((row_capacity, key_capacity))
    assert len(capacities) <= 40


@pytest.mark.slow
def test_parallel_backend_transfers_only_node_sized_arrays(data_parallel, monkeypatch):
    data_parallel()
    rng = np.random.default_rng(0)
    X, y = jax.device_put(rng.random((16_000, 4), np.float32)), rng.random(16_000)
    byte_counts = [0]  # before the first level, and then from the start of each level

    def count_transfers(function):
        def wrapper(arrays, *args, **kwargs):
            byte_counts[-1] += sum(
                leaf.nbytes
                for leaf in jax.tree.leaves(arrays)
                if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
            )
            return function(arrays, *args, **kwargs)

        return wrapper

    def add_levels(self, *args, original=LevelwiseDriver.add_levels):
        byte_counts.append(0)
        original(self, *args)

    monkeypatch.setattr(LevelwiseDriver, "add_levels", add_levels)
    for module, name in (np, "asarray"), (np, "array"), (jax, "device_get"):
        monkeypatch.setattr(module, name, count_transfers(getattr(module, name)))
    tree = DecisionTreeRegressor(max_depth=4, max_leaf_nodes=16).fit(X, y).tree_

    assert len(byte_counts) == 1 + 5
    assert all(0 < n_bytes < 64 * 31 for n_bytes in byte_counts[1:-1]), byte_counts
    assert sum(byte_counts) < len(X) < 1000 * tree.node_count, byte_counts  # under a byte per row
