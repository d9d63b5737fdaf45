"""Loading a compiled program from the cache directory, or compiling and storing it."""

import copyreg
import math
import os
import pickle
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.stages import Compiled, Traced
from jax.tree_util import PyTreeDef

from jaxcart.cache import keys, store
from jaxcart.cache.native_check import warn_unless_native
from jaxcart.runtime.devices import Device
from jaxcart.runtime.settings import find_settings, override_settings

# Stops JAX from writing to its own persistent cache, which `_bypass_jax_cache` never reads.
_DISABLE_JAX_CACHE_WRITES = find_settings(jax_persistent_cache_min_compile_time_secs=math.inf)

# JAX compares this singleton by identity, but pickles it by value. The results of a loaded program
# would then have types that match no others, and tracing a loop that carries them would fail.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


class Program(NamedTuple):
    """A kernel compiled for one signature."""

    executable: Compiled
    result_types: list[tuple[tuple[int, ...], np.dtype, bool]]  # shape, dtype and weak type

    def get_result_shapes(self) -> object:
        """Return the pytree of results, with a `jax.ShapeDtypeStruct` for each array."""
        return cast(PyTreeDef, self.executable.out_tree).unflatten(
            jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type)
            for shape, dtype, weak_type in self.result_types
        )


class CacheEntry(NamedTuple):
    """The location of a program in the cache, and the device to load it on."""

    directory: Path
    key: str
    device: Device


def load_program(entry: CacheEntry | None) -> Program | None:
    """Return the program stored at `entry`, or None if there is none or it cannot be loaded."""
    if entry is None or (payload := store.read_entry(entry.directory, entry.key)) is None:
        return None
    try:
        (code, in_tree, out_tree), result_types = pickle.loads(payload)
        executable = serialize_executable.deserialize_and_load(
            code, in_tree, out_tree, entry.device.client, [entry.device]
        )
    except Exception as error:  # whatever the cause, the caller can compile instead
        store.logger.info("The compiled kernel %s could not be loaded: %r", entry.key, error)
        return None
    warn_unless_native(payload)
    return Program(executable, result_types)


def compile_program(
    trace: Callable[[], Traced], options: Mapping[str, object], entry: CacheEntry | None
) -> Program:
    """Compile the result of `trace`, store it at `entry` unless that is None, and return it.

    `options` are the compiler options that `trace` passes to `jax.jit`.
    """
    if entry and not os.access(entry.directory, os.W_OK):
        entry = None  # so that JAX's own persistent cache can be used instead
    traced = trace()
    if entry and not keys.is_storable(traced.out_tree):
        entry = None
    with override_settings(_DISABLE_JAX_CACHE_WRITES if entry else []):
        executable = traced.lower().compile(_bypass_jax_cache(options) if entry else None)
    result_types = [(aval.shape, aval.dtype, aval.weak_type) for aval in traced.jaxpr.out_avals]
    program = Program(executable, result_types)
    try:
        payload = pickle.dumps((serialize_executable.serialize(executable), result_types))
    except Exception as error:  # not every backend can serialize every program
        store.logger.info("A compiled kernel could not be serialized: %r", error)
        return program
    warn_unless_native(payload)
    # If jaxcart was upgraded after import, a lazily imported module may not match the key.
    if entry and keys.compute_source_digest() == keys.IMPORTED_SOURCE_DIGEST:
        store.write_entry(entry.directory, entry.key, payload)
    return program


def _bypass_jax_cache(options: Mapping[str, object]) -> dict[str, str | bool]:
    """Return an override of `options` that has no effect but makes JAX's persistent cache miss.

    An executable from that cache can be serialized, but lacks its machine code when it is loaded
    again. The override adds a random name to the disabled passes, which are part of JAX's key.
    """
    name = "xla_disable_hlo_passes"
    passes = [str(options.get(name, "")), f"no-such-pass-{secrets.token_hex(8)}"]
    return {name: ",".join(filter(None, passes))}
