"""Floating-point comparison: the tolerance for ties, and order-preserving integer keys."""

import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.arrays import NumpyArray

# The relative difference within which two quantities are tied. For splits it is relative to the
# node's impurity. For pruning links, cross-validation scores and weight limits it is relative to
# the larger value. Rounding errors in float64 are about 1,000 times smaller.
TOLERANCE = 1e-12


def to_sortable_bits_in_place(values: NumpyArray, is_missing: NDArray[np.bool_]) -> NumpyArray:
    """Overwrite the floats `values` with unsigned integers of the same order, and return those.

    -0.0 and 0.0 give the same integer, and elements where `is_missing` is True give the largest.
    This is the NumPy equivalent of the kernels' `to_sortable_bits`.
    """
    sign_bit = 8 * values.itemsize - 1
    bits = values.view(f"i{values.itemsize}")
    sign = bits >> sign_bit  # -1 for negative values, else 0
    bits ^= sign | -(2**sign_bit)  # invert a negative value; set the top bit of the others
    bits -= sign  # add 1 to negative values, so that -0.0 equals 0.0
    if is_missing.any():
        bits[is_missing] = -1
    return bits.view(f"u{values.itemsize}")
