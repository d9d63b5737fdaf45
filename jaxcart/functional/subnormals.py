"""Conversions that preserve subnormal targets and weights, which XLA on a CPU treats as zero.

They read the values' bit patterns, and take NumPy or JAX arrays of shape (tree, row).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.runtime.arrays import AnyArray, get_array_namespace

MIN_NORMAL = float(np.finfo(np.float64).tiny)
# If all of a tree's weights are below the limit, they are multiplied by 2**_RESCALE_EXPONENT.
_RESCALE_LIMIT, _RESCALE_EXPONENT = 2.0**-700, 200


def to_float64(values: Array) -> Array:
    """Convert `values` to float64, keeping the subnormals of a narrower float type."""
    is_narrow = jnp.issubdtype(values.dtype, np.floating) and values.dtype.itemsize in (2, 4)
    if isinstance(values, np.ndarray) or not is_narrow:
        return values.astype(float)
    multiples = _get_subnormal_multiples(values)
    step = float(jnp.finfo(values.dtype).smallest_subnormal)
    return jnp.where(multiples != 0, multiples * step, values.astype(float))


@np.errstate(all="ignore")
def normalize_weights[T: AnyArray](weight: T) -> T:
    """Return the float64 `weight` with no subnormal value, such that each tree stays the same.

    A tree's weights are scaled up exactly if all are tiny. Otherwise a subnormal one is far below
    the smallest relative weight that the kernels resolve, and only has to stay nonzero.
    """
    xp, multiples = get_array_namespace(weight), _get_subnormal_multiples(weight)
    is_subnormal, is_scaled = multiples != 0, weight.max(1, keepdims=True) < _RESCALE_LIMIT
    scaled_step = 2.0 ** (_RESCALE_EXPONENT - 1074)
    scaled = xp.where(is_subnormal, multiples * scaled_step, weight * 2.0**_RESCALE_EXPONENT)
    unscaled = xp.where(is_subnormal, xp.sign(multiples) * MIN_NORMAL, weight)
    return xp.where(is_scaled, scaled, unscaled)


def _get_subnormal_multiples(values: AnyArray) -> AnyArray:
    """Return each of the float `values` in multiples of the smallest subnormal, or 0 if normal."""
    xp, bits = get_array_namespace(values), values.view(f"i{values.dtype.itemsize}")
    magnitude = bits & np.iinfo(bits.dtype).max
    is_subnormal = magnitude < 1 << jnp.finfo(values.dtype).nmant
    return xp.where(is_subnormal, xp.where(bits < 0, -magnitude, magnitude), 0).astype(float)
