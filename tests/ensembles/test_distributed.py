"""Several devices, processes and a Dask cluster give the same model as one thread."""

import jax
import joblib
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from joblib.externals.loky import get_reusable_executor
from numpy.testing import assert_array_equal
from sklearn.base import clone

from jaxcart import (
    DecisionTreeRegressor,
    DecisionTreeRegressorCV,
    GradientBoostingRegressor,
    RandomForestRegressor,
)
from jaxcart.growth.feature_cache import FeatureCache
from tests.ensembles.tables import FRAME, PRICE, X, Y, assert_same_members, mark_slow
from tests.oracle import assert_same_tree

CPU_DEVICES = ["cpu:0", "cpu:1", "cpu:2"]
CASES = {
    "numeric features": (DecisionTreeRegressor(), X, Y),
    "fewer features than devices": (DecisionTreeRegressor(max_depth=4), X[:, :2], Y),
    "tied features": (DecisionTreeRegressor(max_leaf_nodes=9), np.tile(X[:, :2], 3), Y),
    "sampled mixed features": (DecisionTreeRegressor(max_features=3, random_state=0), FRAME, PRICE),
}


@pytest.fixture
def used_devices(monkeypatch):
    """Return a set that collects the devices that hold a block of sorted features."""
    devices, get_blocks = set(), FeatureCache.get_blocks

    def record_devices(*args, **kwargs):
        blocks = get_blocks(*args, **kwargs)
        devices.update(block.columns.keys.device for block in blocks)
        return blocks

    monkeypatch.setattr(FeatureCache, "get_blocks", record_devices)
    return devices


@pytest.mark.slow
@pytest.mark.parametrize("case", ["numeric features", *map(mark_slow, list(CASES)[1:])])
def test_tree_on_several_devices_matches_single_device(case, used_devices):
    model, features, y = CASES[case]
    distributed = clone(model).set_params(device=CPU_DEVICES).fit(features, y)
    assert len(used_devices) == min(3, features.shape[1])
    assert_same_tree(distributed.tree_, clone(model).fit(features, y).tree_)


@pytest.mark.slow
def test_parallel_backend_on_several_devices_matches_single_device(data_parallel, used_devices):
    model = DecisionTreeRegressor(max_features=3, random_state=0)
    expected = clone(model).fit(FRAME, PRICE)
    data_parallel()
    model.set_params(device=jax.devices("cpu")[:2]).fit(FRAME, PRICE)
    assert used_devices >= set(jax.devices("cpu")[:2])
    assert_same_tree(model.tree_, expected.tree_)
    assert_array_equal(model.predict(FRAME), expected.predict(FRAME))


@pytest.mark.parametrize(
    "model_type", [mark_slow(RandomForestRegressor), GradientBoostingRegressor]
)
def test_ensemble_on_several_devices_matches_single_device(model_type, used_devices):
    model = model_type(n_estimators=4, random_state=0)
    distributed = clone(model).set_params(device=CPU_DEVICES).fit(X, Y)
    assert len(used_devices) == 3
    assert_same_members(distributed, model.fit(X, Y))


@pytest.mark.slow
def test_process_backend_with_memory_maps_matches_threads(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir or "")
    forest = RandomForestRegressor(4, random_state=0, n_jobs=2)
    search = DecisionTreeRegressorCV(cv=3, n_jobs=2)
    with joblib.parallel_config("loky", max_nbytes=1000):  # workers get read-only memory maps
        remote_forest, remote_search = clone(forest).fit(X, Y), clone(search).fit(X, Y)
    workers = psutil.Process().children()
    assert sum("LokyProcess" in " ".join(worker.cmdline()) for worker in workers) == 2
    get_reusable_executor(reuse=True).shutdown()
    assert_same_members(remote_forest, forest.fit(X, Y))
    assert_array_equal(remote_search.cv_scores_, search.fit(X, Y).cv_scores_)


@pytest.fixture(scope="module")
def client():
    """Yield the client of a local Dask cluster with two worker processes."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    cache = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir or ""}
    with LocalCluster(n_workers=2, env=cache, **options) as cluster, Client(cluster) as client:
        yield client


def fit_on_dask(client, model, features):
    """Return a clone of `model` fitted on `features`, and assert that the cluster ran tasks."""

    def count_tasks():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = count_tasks()
    with joblib.parallel_config("dask"):
        fitted = clone(model).fit(features, Y)
    assert count_tasks() > before
    return fitted


@pytest.mark.slow
def test_dask_forest_matches_local(client):
    forest = RandomForestRegressor(8, random_state=0, device=jax.devices("cpu")[0])
    with jax.enable_x64(True):
        features = jax.device_put(1 + X * 1e-9)  # float32 would merge these values
    assert_same_members(fit_on_dask(client, forest, features), forest.fit(np.asarray(features), Y))


@pytest.mark.slow
def test_dask_cv_scores_match_local(client):
    search = DecisionTreeRegressorCV(cv=3)
    remote = fit_on_dask(client, search, X)
    assert_array_equal(remote.cv_scores_, search.fit(X, Y).cv_scores_)
    assert_same_tree(remote.tree_, search.tree_)
