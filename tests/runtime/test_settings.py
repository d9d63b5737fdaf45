"""No JAX setting and no XLA flag changes a result, and none is changed by a call."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.config import config_states
from numpy.testing import assert_array_equal

import jaxcart
from jaxcart import impurity
from jaxcart.metrics import dispatch
from jaxcart.runtime.settings import is_tracing

SETTINGS = {
    "jax_disable_jit": True,
    "jax_no_tracing": True,
    "jax_no_execution": True,
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_check_tracer_leaks": True,
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_threefry_partitionable": False,
    "jax_default_matmul_precision": "F16_F16_F32",
    "jax_error_checking_behavior_nan": "raise",
    "jax_error_checking_behavior_divide": "raise",
    "jax_allowed_constants_max_bytes": 0,
    "jax_cpu_flush_subnormals": False,
    "eager_constant_folding": True,
}
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3)).astype(np.float32)
Y = X[:, 0] + rng.normal(size=40)
X[::5, 0] = np.nan
GINI = jaxcart.Criterion(lambda y, _: (y,), lambda shares, _: shares[0] @ (1 - shares[0]))


@contextmanager
def change_settings():
    with ExitStack() as stack:
        for name in SETTINGS.keys() & config_states.keys():
            stack.enter_context(config_states[name](SETTINGS[name]))
        yield


@pytest.mark.parametrize("includes_fits", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_results_under_changed_settings_match_defaults(includes_fits):
    rows, weight, key = jnp.asarray(X), jnp.abs(jnp.asarray(Y)), jax.random.key(0)

    def compute_fit_results():
        tree = jaxcart.DecisionTreeClassifier(criterion=GINI).fit(rows, Y > 0)
        boosting = jaxcart.GradientBoostingRegressor(n_estimators=2).fit(X, Y)
        options = {"criterion": "absolute_error", "splitter": "random", "max_features": 2}
        stack = jaxcart.fit_trees(X, np.stack([Y] * 3), key=key, **options)
        return [
            tree.tree_.threshold,
            tree.predict_log_proba(rows),
            tree.to_jax()(rows),
            boosting.predict(X),
            stack(X),
        ]

    def compute_results():
        metrics = [jaxcart.r2_score(Y, weight, sample_weight=weight), jaxcart.entropy(weight)]
        return metrics + (compute_fit_results() if includes_fits else [])

    for kernel in dispatch._run_compiled, impurity._compute_on_device:
        kernel.clear_cache()
    with change_settings():
        settings = jax.config.values
        actual = compute_results()
        assert jax.config.values == settings
    for pair in zip(actual, compute_results(), strict=True):
        assert_array_equal(*pair)


def start_script(source, *arguments, **environment):
    prelude = "import copy, json, os, sys, jax, numpy as np, jaxcart\n"
    command = [sys.executable, "-c", prelude + source, *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_result(process):
    with process:
        try:
            output = process.communicate(timeout=200)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
def test_fast_math_flags_give_exact_result_or_raise(tmp_path):
    source = """
from jaxcart.cache import keys

X, y = np.load(sys.argv[1]).values()
predictions = jax.device_put(y)
key = keys.compute_program_key(1, jax.devices()[0])
del os.environ["XLA_FLAGS"]  # XLA has parsed it, and will not again
tree = jaxcart.DecisionTreeRegressor(device="cpu").fit(jax.device_put(X), y)
score = lambda values: jaxcart.r2_score(y + 1e6, values)
try:
    message = repr(jax.jit(score)(predictions))
except ValueError as error:
    message = str(error)
results = tree.tree_.threshold, tree.tree_.impurity, jax.grad(score)(predictions)
is_key_kept = keys.compute_program_key(1, jax.devices()[0]) == key
print(json.dumps([[result.tolist() for result in results], message, is_key_kept]))
"""
    flags = (
        "--xla_cpu_enable_fast_math=true --xla_cpu_fast_math_honor_nans=false "
        "--xla_cpu_fast_math_honor_infs=false --xla_cpu_ftz=false"
    )
    np.savez(tmp_path / "data.npz", X, Y)
    process = start_script(source, tmp_path / "data.npz", XLA_FLAGS=flags)
    with jax.default_device(jax.devices("cpu")[0]):
        tree = jaxcart.DecisionTreeRegressor().fit(X, Y).tree_
        gradient = jax.grad(lambda values: jaxcart.r2_score(Y + 1e6, values))(jnp.asarray(Y))
    results, message, is_key_kept = read_result(process)
    for pair in zip(results, (tree.threshold, tree.impurity, gradient), strict=True):
        assert_array_equal(*pair)
    assert "xla_cpu_enable_fast_math" in message
    assert is_key_kept


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="JAX's CPU collectives are tested on Linux")
def test_device_name_under_jax_distributed_means_local_device():
    source = """
address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
jax.devices()
result = None
if index == 1:
    model = jaxcart.DecisionTreeRegressor(device="cpu").fit([[0], [1]], [3, 5])
    model = copy.deepcopy(model.set_params(device=jax.local_devices()[0]))  # which stores a name
    result = [model.predict([[0], [1]]).tolist()]
    for device in "cpu:1", jax.devices()[0]:
        try:
            model.set_params(device=device).fit([[0], [1]], [3, 5])
        except ValueError as error:
            result.append(str(error))
print(json.dumps(result), flush=True)
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with start_script(source, address, 0) as coordinator:
        try:
            predictions, absent, remote = read_result(start_script(source, address, 1))
        finally:
            coordinator.kill()
    assert predictions == [3, 5]
    assert "not available" in absent
    assert "belongs to process 0" in remote


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev, jax.checkpoint])
def test_is_tracing_is_true_only_inside_transformation(transform):
    states = [is_tracing()]

    def record_state(x):
        states.append(is_tracing())
        return x

    transform(record_state)(np.ones(1, np.float32))
    assert [*states, is_tracing()] == [False, True, False]
