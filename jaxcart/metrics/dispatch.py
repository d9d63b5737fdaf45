"""Running a metric in float64: compiled if any argument is a JAX array, and else in NumPy."""

from collections.abc import Callable, Hashable, Mapping

import jax
import numpy as np
from jax.core import Tracer

from jaxcart.cache import cached_jit
from jaxcart.cache.arithmetic import KEEP_SUBNORMALS
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import SUPPORTED_PLATFORMS, get_first_device
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.sharding import call_with_auto_sharding, gather_to_device


def run_metric[Result](
    function: Callable[..., Result], arrays: Mapping[str, object], **options: Hashable
) -> Result:
    """Return `function(**arrays, **options)`. `arrays` are pytrees, and `options` are static."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)):
        with use_kernel_settings():
            arrays = jax.tree.map(_move_to_supported_device, arrays)
            return _run_compiled(function, tuple(options.items()), arrays)
    with np.errstate(all="ignore"):
        return function(**arrays, **options)


def _move_to_supported_device(array: AnyArray) -> AnyArray:
    """Return `array`, moved to the CPU if it is on a device without float64."""
    if not isinstance(array, jax.Array) or isinstance(array, Tracer):
        return array
    is_supported = get_first_device(array).platform in SUPPORTED_PLATFORMS
    return array if is_supported else gather_to_device(array)


@cached_jit(static_argnums=(0, 1), compiler_options=KEEP_SUBNORMALS)
def _run_compiled[Result](
    function: Callable[..., Result],
    options: tuple[tuple[str, Hashable], ...],
    arrays: Mapping[str, object],
) -> Result:
    """Return `function(**arrays, **options)` from one compiled program."""
    return call_with_auto_sharding(lambda arrays: function(**arrays, **dict(options)), arrays)


def get_default_float() -> np.dtype:
    """Return the caller's JAX float type. Call this outside `run_metric`, which enables x64."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def cast_jax_results[T](results: T, dtype: np.dtype) -> T:
    """Return the pytree `results` with its JAX arrays cast to `dtype`. NumPy's stay float64."""
    return jax.tree.map(lambda a: a.astype(dtype) if isinstance(a, jax.Array) else a, results)
