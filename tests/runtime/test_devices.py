from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxcart import DecisionTreeRegressor
from jaxcart.runtime import devices
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.sharding import gather_to_device


def test_device_names_resolve_to_devices():
    assert resolve_devices(["cpu", "cpu:2"]) == tuple(jax.devices("cpu")[::2])


@pytest.mark.parametrize("name", ["tpu", "cpu:99", "cpu:first", []])
def test_unavailable_device_raises(name):
    with pytest.raises(ValueError, match="device"):
        resolve_devices(name)


TPU = SimpleNamespace(platform="tpu", id=0)


@pytest.mark.parametrize("device", ["tpu", "tpu:1", TPU, ["cpu", TPU]])
def test_backend_without_float64_raises(device):
    with pytest.raises(ValueError, match=r"tpu.*float64"):
        DecisionTreeRegressor(device=device).fit([[0], [1]], [0, 1])


def test_default_device_without_float64_falls_back_to_cpu(monkeypatch):
    monkeypatch.setattr(devices, "get_default_device", lambda: TPU)
    assert resolve_devices(None) == (jax.devices("cpu")[0],)
    assert DecisionTreeRegressor().fit([[0], [1]], [0, 1]).predict([[1]]) == 1


def test_jax_input_selects_device():
    device = jax.devices("cpu")[1]
    assert resolve_devices(None, jax.device_put(np.ones(2), device)) == (device,)


def test_gathered_array_has_no_mesh():
    mesh = jax.make_mesh((3,), ("rows",), devices=jax.devices("cpu"))
    sharded = jax.device_put(np.arange(6), jax.NamedSharding(mesh, jax.P("rows")))
    for array in sharded, jax.device_put(sharded, jax.devices("cpu")[0]):
        gathered = gather_to_device(array)
        assert jax.typeof(gathered).sharding.mesh.empty and len(gathered.devices()) == 1
        assert gathered.tolist() == list(range(6))
