import threading

import jax
import joblib
import numpy as np
import pytest

from jaxcart.runtime.threads import map_threads, resolve_thread_count


def test_default_thread_count_follows_worker_limits(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert resolve_thread_count(None) == resolve_thread_count(-1) == joblib.cpu_count()
    nested = joblib.Parallel(2, backend="threading")([joblib.delayed(resolve_thread_count)(None)])
    assert nested == [1]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (resolve_thread_count(None), resolve_thread_count(3)) == (1, 3)


def test_default_thread_count_follows_parallel_config(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with joblib.parallel_config(n_jobs=5):
        assert (resolve_thread_count(None), resolve_thread_count(2)) == (5, 2)
        nested = joblib.Parallel(backend="threading")([joblib.delayed(resolve_thread_count)(None)])
    assert nested == [1]
    with joblib.parallel_config(prefer="threads"):
        assert resolve_thread_count(None) == joblib.cpu_count()


def test_every_thread_has_x64_enabled():
    barrier = threading.Barrier(3, timeout=60)

    def get_float_type(_):
        barrier.wait()
        return jax.dtypes.canonicalize_dtype(float)

    assert map_threads(get_float_type, range(3), 3) == [np.float64] * 3
    assert jax.dtypes.canonicalize_dtype(float) == np.float32


def test_exception_stops_remaining_tasks():
    started = []

    def raise_error(item):
        started.append(item)
        raise KeyError(item)

    with pytest.raises(KeyError):
        map_threads(raise_error, range(100), 2)
    assert len(started) <= 2


def test_worker_exception_reaches_caller():
    barrier, caller = threading.Barrier(2, timeout=60), threading.get_ident()

    def raise_on_worker(_):
        barrier.wait()
        if threading.get_ident() != caller:
            raise KeyError

    with pytest.raises(KeyError):
        map_threads(raise_on_worker, range(2), 2)


def test_nested_maps_reuse_threads():
    def sum_range(n):
        return sum(map_threads(abs, range(n), 3))

    before = threading.active_count()
    for _ in range(200):
        assert map_threads(sum_range, range(5), 3) == [0, 0, 1, 3, 6]
    assert threading.active_count() - before <= joblib.cpu_count() + 8
