"""Split thresholds computed on the device, for rows of either float type.

The results are *sortable bits*: unsigned integers that compare as the floats do. XLA's arithmetic
and casts flush subnormal numbers to zero, so subnormals are converted through integers here, and a
split between tiny float64 values is computed on copies that are scaled up by a power of two.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcart.growth.assemble import compute_threshold
from jaxcart.kernels.primitives.sort_keys import to_sortable_bits

# Float64 values below the limit are multiplied by the factor.
RESCALE_LIMIT, RESCALE_FACTOR = 2.0**-900, 2.0**200


def compute_threshold_bits(
    low: Array, high: Array, random_threshold: Array | None
) -> tuple[Array, Array]:
    """Return the float32 and the float64 thresholds between the training values `low` and `high`.

    The float64 one is that of `compute_threshold`. The float32 one is rounded down from it. Each is
    clipped to separate `low` from `high`, if its type can.
    """
    magnitude = jnp.maximum(abs(low), jnp.where(jnp.isinf(high), 0, abs(high))).astype(float)
    scale = jnp.where((magnitude < RESCALE_LIMIT) & (low.dtype == np.float64), RESCALE_FACTOR, 1.0)
    scaled_ends = _scale_to_float64(low, scale), _scale_to_float64(high, scale)
    threshold = compute_threshold(
        *scaled_ends, None if random_threshold is None else random_threshold * scale
    )

    def clip_between_ends(bits: Array, dtype: DTypeLike) -> Array:
        low_bits, high_bits = (
            to_sortable_bits(end) if end.dtype == dtype else _round_to_bits(scaled, scale, dtype)[0]
            for end, scaled in zip((low, high), scaled_ends)
        )
        return jnp.clip(bits, low_bits, high_bits - 1)

    float32_bits, is_rounded_up = _round_to_bits(threshold, scale, np.float32)
    float64_bits, _ = _round_to_bits(threshold, scale, np.float64)
    return (
        clip_between_ends(float32_bits - is_rounded_up, np.float32),
        clip_between_ends(float64_bits, np.float64),
    )


def _get_scaled_limits(dtype: DTypeLike, scale: Array) -> tuple[Array, Array]:
    """Return the smallest normal and the smallest subnormal number of `dtype`, times `scale`.

    The second is 0 for unscaled float64, where XLA cannot represent it.
    """
    limits = jnp.finfo(dtype)
    min_normal, step = float(limits.tiny), float(limits.smallest_subnormal)
    unscaled_step = step * (dtype == np.float32)
    return scale * min_normal, jnp.where(scale == 1, unscaled_step, step * RESCALE_FACTOR)


def _scale_to_float64(value: Array, scale: Array) -> Array:
    """Return `value * scale` in float64, also where `value` is subnormal."""
    min_normal, step = _get_scaled_limits(value.dtype, scale)
    distance_from_zero = to_sortable_bits(value) - to_sortable_bits(jnp.zeros_like(value))
    n_steps = distance_from_zero.view(f"i{value.dtype.itemsize}")
    product = value.astype(float) * scale
    return jnp.where(jnp.abs(product) < min_normal, n_steps * step, product)


def _round_to_bits(value: Array, scale: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Round `value / scale` to the nearest `dtype`. Return its bits, and whether it is greater."""
    min_normal, step = _get_scaled_limits(dtype, scale)
    rounded = (value / scale).astype(dtype)
    is_subnormal = (jnp.abs(value) < min_normal) & (step > 0)
    n_steps, zero_bits = jnp.rint(value / step), to_sortable_bits(jnp.zeros_like(rounded))
    subnormal_bits = zero_bits + n_steps.astype(np.int64).astype(zero_bits.dtype)
    nearest = jnp.where(is_subnormal, n_steps * step, rounded.astype(float) * scale)
    return jnp.where(is_subnormal, subnormal_bits, to_sortable_bits(rounded)), nearest > value
