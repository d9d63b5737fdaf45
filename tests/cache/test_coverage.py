"""No estimator passes a static argument that would exclude a kernel from the disk cache."""

import gc

import numpy as np
import pytest

import jaxcart
from jaxcart.cache import CachedKernel


@pytest.mark.slow
@pytest.mark.parametrize("is_parallel", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_estimator_kernel_has_cache_entry(is_parallel, data_parallel, monkeypatch, tmp_path):
    if is_parallel:
        data_parallel()
    kernels, calls = [o for o in gc.get_objects() if type(o) is CachedKernel], []
    for kernel in kernels:

        def record_signature(args, kwargs, kernel=kernel, original=kernel._compute_signature):
            result = original(args, kwargs)
            calls.append((kernel, result[0]))
            return result

        monkeypatch.setattr(kernel, "_compute_signature", record_signature)

    X = np.random.default_rng(0).integers(0, 50, (60, 3)).astype(np.float32)
    for model in (
        jaxcart.DecisionTreeClassifier(max_depth=2),
        jaxcart.RandomForestRegressor(16, max_depth=2, random_state=0),
        jaxcart.GradientBoostingClassifier(n_estimators=2, n_iter_no_change=2, random_state=0),
    ):
        model.fit(X, X[:, 0] > 25).predict(X)
    jaxcart.shap_values(model, X)
    model.to_jax()(X)

    monkeypatch.setenv("JAXCART_CACHE_DIR", str(tmp_path))
    eager = {call for call in calls if isinstance(call[1], tuple)}
    assert len(eager) > 4
    assert [kernel.__name__ for kernel, call in eager if kernel._get_entry(call) is None] == []
