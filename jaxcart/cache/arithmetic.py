"""Enforcing IEEE arithmetic in XLA, regardless of `XLA_FLAGS`.

jaxcart's own programs are compiled with `PINNED_OPTIONS`. A kernel inside the caller's `jit` gets
the caller's options instead. There, fast math raises an error if `XLA_FLAGS` enabled it, and is
otherwise detected at run time and invalidates the results.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import xla_metadata_call
from jaxlib import xla_client

# XLA's defaults for the flags that can change a result or keep a kernel from compiling.
PINNED_OPTIONS: dict[str, object] = {
    "xla_cpu_enable_fast_math": False,
    "xla_enable_fast_math": False,
    "xla_cpu_ftz": True,
    "xla_gpu_ftz": False,
    "xla_disable_hlo_passes": "",
    "xla_disable_all_hlo_passes": False,
    "xla_enable_hlo_passes_only": "",
}
# For kernels that read the caller's values as NumPy would, and seldom compute a subnormal.
KEEP_SUBNORMALS: dict[str, object] = {"xla_cpu_ftz": False}


def serialize_xla_options() -> bytes:
    """Return XLA's effective options. It parses `XLA_FLAGS` once, so the variable may differ."""
    return xla_client.CompileOptions().SerializeAsString()


def check_fast_math_flag() -> None:
    """Raise `ValueError` if `XLA_FLAGS` enabled fast math on the CPU when XLA started."""
    if xla_client.CompileOptions().executable_build_options.debug_options.xla_cpu_enable_fast_math:
        raise ValueError(
            "XLA_FLAGS enabled xla_cpu_enable_fast_math in this process, which would make "
            "jaxcart's results wrong inside your jit or scan. Call jaxcart outside them, where it "
            "sets its own compiler options, or restart without that flag."
        )


def invalidate_if_fast_math(results: list[Array]) -> list[Array]:
    """Set every bit of `results` if this program is compiled with fast math.

    That gives NaN, -1 or True. It is done on integers, since fast math may optimize a NaN away.
    """
    # A separate call, so that the compiler cannot evaluate the probe on constants.
    probe = xla_metadata_call(_detect_fast_math, inlineable="false")
    is_fast_math = probe(lax.optimization_barrier(np.float32([1, 2**30, np.nan])))

    def invalidate_result(result: Array) -> Array:
        if result.dtype == bool:
            return result | is_fast_math
        bits = lax.bitcast_convert_type(result, np.dtype(f"i{result.dtype.itemsize}"))
        return lax.bitcast_convert_type(bits | -is_fast_math.astype(bits.dtype), result.dtype)

    return list(map(invalidate_result, results))


def _detect_fast_math(operands: Array) -> Array:
    """Return whether sums are reassociated or `maximum` drops NaN. `operands` is 1, 2³⁰, NaN."""
    one, large, nan = operands[0], operands[1], operands[2]
    maxima = jnp.maximum(nan, one), jnp.maximum(one, nan)
    total, first, second = (
        lax.bitcast_convert_type(value, np.int32) for value in ((one + large) - large, *maxima)
    )
    one_bits = np.float32(1).view(np.int32)
    return (total != 0) | (first == one_bits) | (second == one_bits)
