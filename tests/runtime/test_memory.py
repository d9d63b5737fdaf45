import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from jaxcart import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from jaxcart.growth.grower import TreeGrower
from jaxcart.runtime import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

LIMITED_FIT_SCRIPT = """
import resource, numpy as np, psutil, jaxcart, jax
jax.devices()
X = np.broadcast_to(np.arange(4_000_000.0)[:, None], (4_000_000, 64))
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
try:
    jaxcart.DecisionTreeRegressor(device="cpu").fit(X, X[:, 0])
except MemoryError as error:
    print(error)
"""


@pytest.mark.slow
def test_fit_beyond_resource_limit_raises():
    process = subprocess.run(
        [sys.executable, "-c", LIMITED_FIT_SCRIPT], capture_output=True, text=True
    )
    assert "4,000,000 rows and 64 features needs about" in process.stdout, process.stderr


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slice/job", "slice/job/memory.max"),
        ("0::/slice/job", "slice/memory.max"),
        ("1:cpu:/\n4:memory:/job", "memory/job/memory.limit_in_bytes"),
        ("4:memory:/hidden/by/docker", "memory/memory.limit_in_bytes"),
    ],
)
def test_cgroup_limit_is_applied(membership, file, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    memory.CGROUP_MEMBERSHIP_FILE.write_text(membership + "\n")
    (limit := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    limit.write_text("max\n")
    memory.require_memory(2**27, "this")
    limit.write_text(f"{2**26}\n")
    with pytest.raises(MemoryError, match=r"This needs about 0\.12 GiB"):
        memory.require_memory(2**27, "this")


def make_gpu(stats):
    return SimpleNamespace(platform="gpu", memory_stats=lambda: stats)


@pytest.mark.parametrize("stats", [None, {}, {"bytes_in_use": 5}, {"bytes_limit": 0}])
def test_device_without_limit_is_not_checked(stats):
    assert memory.get_free_memory(make_gpu(stats)) is None
    memory.require_memory(2**50, "this", make_gpu(stats))


def test_device_limit_is_applied():
    device = make_gpu({"bytes_limit": 2**31, "bytes_in_use": 2**30})
    memory.require_memory(2**30, "this", device)
    with pytest.raises(MemoryError, match=r"1\.00 GiB is free on"):
        memory.require_memory(2**30 + 1, "this", device)


def make_classes(class_count):
    return np.random.default_rng(0).random((240, 5)), np.arange(240) % class_count


@pytest.fixture
def limit_memory(monkeypatch):
    """Return a function that sets the host's free bytes."""
    monkeypatch.setattr(memory, "MIN_CHECKED_BYTES", 0)
    return lambda n_bytes: monkeypatch.setattr(memory, "_get_free_host_memory", lambda: n_bytes)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GradientBoostingClassifier(n_estimators=1), "Boosting 100 scores on 240 rows"),
        (RandomForestClassifier(10**9), "n_estimators=1000000000"),
        (RandomForestClassifier(2, oob_score=True), "oob_score=True"),
    ],
)
def test_ensemble_beyond_free_memory_raises_before_growth(
    model, message, limit_memory, monkeypatch
):
    monkeypatch.setattr(TreeGrower, "grow_trees", None)
    limit_memory(500_000)
    with pytest.raises(MemoryError, match=message):
        model.set_params(device="cpu").fit(*make_classes(100))


@pytest.mark.parametrize(
    "kind", [GradientBoostingRegressor, pytest.param(RandomForestRegressor, marks=pytest.mark.slow)]
)
def test_large_members_beyond_free_memory_raise(kind, limit_memory):
    limit_memory(10**8)
    model = kind(n_estimators=5000, max_depth=None, device="cpu")
    with pytest.raises(MemoryError, match=r"Keeping [\d,]+ more trees"):
        model.fit(*make_classes(240))
    assert not hasattr(model, "estimators_")


def test_early_stopping_with_huge_n_estimators_fits(limit_memory):
    limit_memory(10**7)
    model = GradientBoostingRegressor(n_estimators=10**9, n_iter_no_change=2, tol=1e9)
    assert model.fit(*make_classes(240)).n_estimators_ == 3


def test_forest_threads_limited_to_free_memory(limit_memory, monkeypatch):
    threads, grow_trees = set(), TreeGrower.grow_trees

    def record_thread(*arguments, **options):
        threads.add(threading.get_ident())
        return grow_trees(*arguments, **options)

    monkeypatch.setattr(TreeGrower, "grow_trees", record_thread)
    monkeypatch.setattr(TreeGrower, "estimate_memory", lambda *_: (10**8, 10**8))
    limit_memory(25 * 10**7)
    RandomForestRegressor(4, n_jobs=4, device="cpu").fit(*make_classes(240))
    assert threads == {threading.get_ident()}
