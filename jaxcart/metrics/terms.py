"""The per-sample terms that the metrics sum.

Each `scale` is a power of two by which values are multiplied, or None for 1. The mean of the
targets is `anchor + offset / scale`: see `jaxcart.metrics.moments`.
"""

from collections.abc import Sequence

import numpy as np

from jaxcart.runtime.arrays import AnyArray, get_array_namespace

type Terms = Sequence[tuple[AnyArray, int]]  # values, and the power (1 or 2) to raise them to


def compute_weight_terms(weight: AnyArray, scale: AnyArray | None) -> Terms:
    """Return the terms of the count of positive weights, and of their sum (NaN if negative)."""
    validated = get_array_namespace(weight).where(weight < 0, np.nan, weight.astype(np.float64))
    return [((weight > 0).astype(np.float64), 1), (_apply_scale(validated, scale), 1)]


def compute_offset_terms(y: AnyArray, anchor: AnyArray, scale: AnyArray | None) -> Terms:
    """Return the term y - anchor, whose weighted mean is the offset."""
    return [(subtract_scaled(y, anchor, scale), 1)]


def compute_target_terms(
    y: AnyArray, anchor: AnyArray, offset: AnyArray, scale: AnyArray | None
) -> Terms:
    """Return the term of SST, (y - ȳ)²."""
    return [(subtract_scaled(y, anchor, scale) - offset, 2)]


def compute_prediction_terms(
    y_pred: AnyArray,
    y_true: AnyArray,
    anchor: AnyArray,
    offset: AnyArray,
    scale: AnyArray | None,
    *,
    with_sse_direct: bool,
) -> Terms:
    """Return the term of SSR, (ŷ - y)², and if `with_sse_direct` also (ŷ - ȳ)² and ŷ - ȳ."""
    residual = subtract_scaled(y_pred, y_true, scale)
    if not with_sse_direct:
        return [(residual, 2)]
    explained = subtract_scaled(y_pred, anchor, scale) - offset
    return [(residual, 2), (explained, 2), (explained, 1)]


def subtract_scaled(a: AnyArray, b: AnyArray, scale: AnyArray | None) -> AnyArray:
    """Return (`a` - `b`) × `scale` in float64, also for unsigned integers and those beyond 2⁵³."""
    (a, a_remainder), (b, b_remainder) = _convert_to_float64(a), _convert_to_float64(b)
    # Scaling comes first, since the unscaled difference could overflow.
    difference = _apply_scale(a, scale) - _apply_scale(b, scale)
    if a_remainder is not None:
        remainder = a_remainder if b_remainder is None else a_remainder - b_remainder
    elif b_remainder is not None:
        remainder = 0 - b_remainder
    else:
        return difference
    return difference + _apply_scale(remainder, scale)


def _apply_scale(values: AnyArray, scale: AnyArray | None) -> AnyArray:
    """Return `values` times `scale`."""
    return values if scale is None else values * scale


def _convert_to_float64(values: AnyArray) -> tuple[AnyArray, AnyArray | None]:
    """Return the nearest float64 to `values`, and the rounding error of 64-bit integers."""
    nearest = values.astype(np.float64, copy=False)
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8:
        return nearest, None
    low_bits = values & 2047  # without these 11 bits, the value converts exactly
    return nearest, (values - low_bits).astype(np.float64) - nearest + low_bits.astype(np.float64)
