"""The cache holds no training data."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxcart
from jaxcart.cache import CachedKernel


def run_kernels(seed):
    """Call each kind of kernel. The shapes are fixed, but every value and name follows `seed`."""
    rng = np.random.default_rng(seed)
    numbers = rng.random((40, 3), np.float32)
    numbers[::5, seed] = np.nan
    frame = pd.DataFrame(numbers, columns=[f"secret-{seed}-{index}" for index in range(3)])
    y, options = rng.random((3, 40)), {"criterion": "absolute_error", "splitter": "random"}
    stack = jaxcart.fit_trees(frame, y, max_features=2, key=jax.random.key(seed), **options)
    jaxcart.batched_r2(y, stack(jnp.asarray(numbers)))

    frame[f"secret-column-{seed}"] = [f"secret-category-{seed}-{row % 2}" for row in range(40)]
    tree = jaxcart.DecisionTreeClassifier().fit(frame, 2**40 + seed + np.arange(40) % 2)
    tree.predict(frame)
    model = tree.to_jax()
    model.predict_proba(jnp.asarray(model.encode(frame)))


@pytest.mark.slow
def test_programs_and_entries_do_not_depend_on_training_data(tmp_path, monkeypatch, compiled):
    monkeypatch.setenv("JAXCART_CACHE_DIR", str(tmp_path))
    for kernel in gc.get_objects():
        if type(kernel) is CachedKernel and kernel.__module__.startswith("jaxcart.export"):
            kernel.clear_cache()
    run_kernels(0)
    entries = [path.read_bytes() for path in tmp_path.iterdir()]
    assert entries
    assert not any(b"secret" in entry for entry in entries)
    compiled.clear()
    run_kernels(1)  # a value that is part of a key or a program would need another compilation
    assert compiled == []
