"""Fixed-point sums, whose result does not depend on the order of the terms.

Floating-point addition rounds, so `(a + b) + c` may differ from `a + (b + c)`. Threads, devices and
split searches add a node's rows in different orders, and with floats they could choose different
splits. The kernels therefore sum integers, which is exact in any order:

1. Choose a *unit*, a power of two, from a bound on the sum of the terms' magnitudes, so that the
   bound is just under 2**62 units (`FixedPointScale.from_bound`). Each node has its own units.
2. Round each term to an integer number of units (`FixedPointScale.encode`). Apart from the final
   conversion this is the only rounding, and it depends on no other term.
3. Add and subtract the integers. "The node minus the left side" is exactly the right side.
4. Convert the result to a float (`FixedPointScale.decode`).

One int64 resolves about 2**-62 of the bound. Where that is too coarse, as for weights that span
many orders of magnitude, a term is split into several *limbs*. The first counts units, and each
further one holds the next `LIMB_BITS` binary places of the fraction:

    value = unit * (limbs[0] + limbs[1] / 2**31 + limbs[2] / 2**62 + ...)

Each limb is summed separately, with no carries: the unused high bits of its int64 hold the excess.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.runtime.capacities import MAX_ROWS

Limbs = tuple[Array, ...]  # int64 digits, the most significant first

FIRST_LIMB_BITS = 62  # the magnitude of a whole sum's first limb is under 2**62
LIMB_BITS = 31  # the magnitude of each further limb of one term is at most 2**31
assert MAX_ROWS << LIMB_BITS <= 2**FIRST_LIMB_BITS, "a sum of MAX_ROWS terms could overflow a limb"

# A scale for a sum of at least this many terms keeps each under 2**50 units, for `encode_small`.
MIN_TERMS_FOR_SMALL_ENCODING = 2**12
MAX_LIMBS = 8
WEIGHT_BITS = 40  # each weight is resolved to 2**-40 of itself, which is within `TOLERANCE`
# The smallest weight that `MAX_LIMBS` limbs resolve, relative to the largest weight in its node.
MIN_RELATIVE_WEIGHT = 2.0**-240


def choose_limb_count(total_to_min_ratio: float) -> int:
    """Return how many limbs resolve the smallest weight in a sum to `WEIGHT_BITS` bits.

    `total_to_min_ratio` is the sum over its smallest positive weight. The count is rounded up to
    1, 2, 4 or `MAX_LIMBS`, so that more fits share a compiled kernel.
    """
    n_bits = np.log2(total_to_min_ratio) + WEIGHT_BITS
    sufficient_counts = (n for n in (1, 2, 4) if FIRST_LIMB_BITS + LIMB_BITS * (n - 1) >= n_bits)
    return next(sufficient_counts, MAX_LIMBS)


def _reinterpret_bits(value: Array, dtype: type[np.generic]) -> Array:
    """Return the bits of `value` as `dtype`. A NumPy value stays in NumPy."""
    if isinstance(value, Array):
        return lax.bitcast_convert_type(value, dtype)
    return np.asarray(value).view(dtype)


def _get_exponent_bits(value: Array) -> Array:
    """Return the bits of the float64 `value` as an int64, with its sign and mantissa cleared."""
    return _reinterpret_bits(value, np.int64) & np.int64(0x7FF << 52)


def round_down_to_power_of_two(value: Array) -> Array:
    """Return the largest power of two that is at most `value`, a positive normal float64."""
    return lax.bitcast_convert_type(_get_exponent_bits(value), np.float64)


def _round_to_even(value: Array) -> Array:
    """Return the integer nearest to `value`, as a float. Ties go to the even one."""
    return lax.round(value, lax.RoundingMethod.TO_NEAREST_EVEN)


def round_small_to_int64(value: Array) -> Array:
    """Return the int64 nearest to the float64 `value`, whose magnitude must be under 2**51.

    Floats near 1.5 × 2**52 are spaced 1 apart. Adding that offset therefore rounds `value`, and
    leaves it in the low bits of the mantissa.
    """
    offset = np.float64(1.5 * 2**52)
    return lax.bitcast_convert_type(value + offset, np.int64) - offset.view(np.int64)


def _round_to_int64(value: Array) -> Array:
    """Return the int64 nearest to the float64 `value`, which may have any magnitude that fits.

    The high and low 32 bits are rounded separately, since AVX2 cannot convert a vector to int64.
    """
    high = value * 2.0**-32
    high_bits = round_small_to_int64(high) << 32
    return high_bits + round_small_to_int64(value - _round_to_even(high) * 2.0**32)


def encode_limbs(units: Array, n_limbs: int) -> Limbs:
    """Split `units`, a float64 number of units, into `n_limbs` limbs of the same shape."""
    limbs = []
    for _ in range(n_limbs - 1):
        integer_part = jnp.trunc(units)
        limbs.append(_round_to_int64(integer_part))
        units = (units - integer_part) * 2.0**LIMB_BITS
    return (*limbs, _round_to_int64(units))


def decode_limbs(limbs: Limbs, limb_bits: int = LIMB_BITS) -> Array:
    """Return the float64 number of units in `limbs`, in NumPy or JAX.

    This inverts `encode_limbs`, also for sums and differences of its results. Each limb counts
    `2**-limb_bits` times as much as the one before it.
    """
    units = limbs[-1].astype(np.float64)
    for limb in limbs[-2::-1]:
        units = limb.astype(np.float64) + units * 2.0**-limb_bits
    return units


class FixedPointScale(NamedTuple):
    """The unit of a fixed-point sum, and its inverse. Both are powers of two, so scaling is exact.

    The two arrays have the shape of one term: a scalar, or an element for each output.
    """

    unit: Array
    inverse_unit: Array

    @classmethod
    def from_bound(
        cls, bound: Array, n_bits: Array | int = FIRST_LIMB_BITS, min_exponent: int = 123
    ) -> "FixedPointScale":
        """Return the finest scale on which `bound` is under `2**n_bits` units, in NumPy or JAX.

        Terms whose magnitudes add up to at most `bound` then cannot overflow. A `bound` whose
        biased exponent is below `min_exponent` gets that exponent's scale, so that the unit is a
        normal float.
        """
        maximum = lax.max if isinstance(bound, Array) else np.maximum
        unit_bits = maximum(_get_exponent_bits(bound), np.int64(min_exponent << 52))
        unit_bits -= n_bits - 1 << 52
        inverse_bits = np.int64(2046 << 52) - unit_bits  # negates an exponent with a bias of 1023
        return cls(
            _reinterpret_bits(unit_bits, np.float64), _reinterpret_bits(inverse_bits, np.float64)
        )

    @classmethod
    def create_zeros(cls, shape: tuple[int, ...] = ()) -> "FixedPointScale":
        """Return a placeholder of the given `shape`, from which to allocate buffers of scales."""
        return cls(jnp.zeros(shape), jnp.zeros(shape))

    def encode(self, value: Array, n_limbs: int) -> Limbs:
        """Return the float64 `value` in fixed point, as `n_limbs` limbs."""
        return encode_limbs(value * self.inverse_unit, n_limbs)

    def encode_small(self, value: Array, n_limbs: int) -> Limbs:
        """Encode a `value` of under 2**50 units, in half the instructions of `encode`."""
        units, limbs = value * self.inverse_unit, []
        for _ in range(n_limbs):
            limbs.append(round_small_to_int64(units))
            units = (units - _round_to_even(units)) * 2.0**LIMB_BITS
        return tuple(limbs)

    def decode(self, limbs: Limbs) -> Array:
        """Return the float64 value of `limbs`: an encoded value, or a sum of encoded values."""
        return decode_limbs(limbs) * self.unit
