"""With the stack's axis sharded over a mesh, each device fits only its own trees.

``python -m tests.functional.test_sharded_stacks ADDRESS INDEX`` runs one of two joined processes.
"""

import json
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import DecisionTreeRegressor, fit_trees
from jaxcart.growth.strategy import override_strategy

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
X = rng.integers(0, 50, (40, 3)).astype(np.float32)
Y = rng.normal(size=(6, 40)).astype(np.float32)
DEPTHS = np.array([1, 2, 3, 3, 2, 1], np.int32)
COLLECTIVES = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute)")


def fit_stack(y, depths):
    return fit_trees(X, y, max_depth=depths)


def predict_with_estimators():
    return np.array(
        [DecisionTreeRegressor(max_depth=d).fit(X, y).predict(X) for y, d in zip(Y, DEPTHS)]
    )


def create_sharding(axis_type):
    if jax.device_count() != 3:
        pytest.skip("needs the three CPU devices")
    return NamedSharding(jax.make_mesh((3,), ("trees",), (axis_type,)), P("trees"))


def get_batch_sizes(function, *arguments):
    """Lower `function`, and return that with the numbers of trees that one device grows."""
    with override_strategy() as strategies:
        lowered = jax.jit(function).lower(*arguments)
    return lowered, {strategy.batch_size for strategy in strategies}


@pytest.mark.parametrize(
    ("axis_type", "transform"),
    [
        (AxisType.Explicit, "jit"),
        (AxisType.Auto, "jit"),
        (AxisType.Explicit, "vmap"),
        (AxisType.Explicit, "shard_map"),
    ],
)
def test_sharded_stack_fits_without_communication(axis_type, transform):
    sharding = create_sharding(axis_type)
    function = {
        "jit": lambda *arguments: fit_stack(*arguments),
        "vmap": jax.vmap(fit_stack),
        "shard_map": jax.shard_map(fit_stack, mesh=sharding.mesh, out_specs=P("trees")),
    }[transform]
    arguments = jax.device_put((Y, DEPTHS), sharding)
    lowered, batch_sizes = get_batch_sizes(function, *arguments)
    assert batch_sizes == {2}
    program = lowered.compile()
    assert not COLLECTIVES.search(program.as_text())
    stack, expected = program(*arguments), predict_with_estimators()
    assert stack.links.sharding.is_equivalent_to(sharding, 3)

    predictions = jax.jit(lambda stack: stack(X))(stack)
    assert predictions.sharding.is_equivalent_to(sharding, 2)
    assert_allclose(predictions, expected, rtol=1e-6)
    assert_allclose(stack(X), expected, rtol=1e-12)
    assert_allclose(stack[3].to_estimator().predict(X), expected[3], rtol=1e-12)
    assert_array_equal(stack.n_leaves, [len(np.unique(row)) for row in expected])
    assert_array_equal(stack.threshold, jax.device_get(stack).threshold)


def test_mapped_depths_share_growth():
    assert get_batch_sizes(jax.vmap(lambda depth: fit_stack(Y[:5], depth)), DEPTHS)[1] == {5}


def run_process(address, index):
    jax.config.update("jax_platforms", "cpu")
    # The collectives would otherwise listen on the address of the host name.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = NamedSharding(jax.make_mesh((2,), ("trees",)), P("trees"))
    own = slice(3 * index, 3 * index + 3)
    arguments = jax.make_array_from_process_local_data(sharding, (Y[own], DEPTHS[own]))
    lowered, batch_sizes = get_batch_sizes(fit_stack, *arguments)
    assert batch_sizes == {3}
    stack = lowered.compile()(*arguments)
    other = 5 - 3 * index  # a tree of the other process
    print(stack[other].to_estimator().predict(X).tolist())
    jax.distributed.shutdown()


def test_two_processes_fit_one_stack():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.functional.test_sharded_stacks", address]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    options["env"] = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    processes = [subprocess.Popen([*command, str(index)], **options) for index in range(2)]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    for output, expected in zip(outputs, predict_with_estimators()[[5, 2]]):
        assert_allclose(json.loads(output.splitlines()[-1]), expected, rtol=1e-12)


if __name__ == "__main__":
    run_process(sys.argv[1], int(sys.argv[2]))
