import gc
import os
from contextlib import ExitStack

import jax
import pytest
from hypothesis import HealthCheck, settings

from jaxcart.runtime import devices

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=1000, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--platform", default="cpu", choices=["cpu", "gpu"], help="where to fit trees")
    parser.addoption(
        "--kernel-cache", default="", help="a directory for jaxcart's kernels; by default none"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow_items = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow_items)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_configure(config):
    gc.set_threshold(200_000)  # tracing makes millions of objects, and few cycles
    # Test workers keep every core busy, so splitting a program among threads only adds work.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_parallel_codegen_split_count=1".strip()
    jax.config.update("jax_num_cpu_devices", 3)  # for trees that span devices
    if config.getoption("--platform") == "cpu":
        jax.config.update("jax_platforms", "cpu")
    else:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests start processes
        try:
            jax.devices("gpu")
        except RuntimeError as error:
            raise pytest.UsageError(f"--platform gpu needs a GPU: {error}") from error
    # Never the user's directory. JAX's cache suits development better, since it outlasts an edit.
    cache_directory = config.getoption("--kernel-cache")
    os.environ["JAXCART_CACHE_DIR"] = cache_directory and os.path.abspath(cache_directory)
    if cache := getattr(config, "cache", None):
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture
def data_parallel(monkeypatch, pytestconfig):
    """Call this to switch to the accelerator's form of the kernels, whatever the device.

    With `--platform gpu`, the CPU is the default device until then, so that tests compare the two.
    """

    def switch_backend():
        cpu_context.close()
        monkeypatch.setattr(devices, "SEQUENTIAL_PLATFORMS", ())

    with ExitStack() as cpu_context:
        if pytestconfig.getoption("--platform") == "gpu":
            cpu_context.enter_context(jax.default_device(jax.devices("cpu")[0]))
        yield switch_backend


@pytest.fixture
def compiled():
    """Yield a list of the names of the programs that JAX lowers, on any thread."""
    names = []

    def record_compilation(event, seconds, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_compilation)
