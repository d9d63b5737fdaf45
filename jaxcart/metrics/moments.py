"""The sufficient statistics of R² for a batch of samples, and how two batches are merged.

Samples lie along the last axis, and the other axes (the models) broadcast. The same code runs on
NumPy arrays and, traced, on JAX arrays. All arithmetic is float64, with two safeguards:

- The mean ȳ is stored as `anchor + offset`, where the anchor is one of the targets. Deviations are
  computed as (y - anchor) - offset, so a huge mean loses no digits, and constant targets have
  deviations of exactly 0.
- Targets are divided by `target_unit` and weights by `weight_unit`, so that no square or product
  overflows or underflows. Both are powers of two, and 1 for all but extreme data.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxcart.metrics.reductions import (
    compute_magnitude,
    compute_max,
    compute_weighted_sums,
    find_weighted_maxima,
)
from jaxcart.metrics.terms import (
    Terms,
    compute_offset_terms,
    compute_prediction_terms,
    compute_target_terms,
    compute_weight_terms,
    subtract_scaled,
)
from jaxcart.runtime.arrays import AnyArray, get_array_namespace

# The possible values of `weight_unit`. Each serves maximum weights of 2⁻¹²⁵ to 2¹²⁵ times itself.
_WEIGHT_UNITS = 2.0 ** np.arange(-1000, 1001, 250)
_MIN_WEIGHT_BY_UNIT = np.append(0, _WEIGHT_UNITS[1:] * 2.0**-125)


class Moments(NamedTuple):
    """The sufficient statistics of R², for each model.

    A pickled `R2Accumulator` names this class and its module, and holds the fields in this order.
    """

    n_samples: AnyArray
    n_weighted: AnyArray  # the number of samples with nonzero weight
    weight: AnyArray  # Σ w; NaN if any weight is negative
    anchor: AnyArray  # ȳ = anchor + offset, in the targets' original scale
    offset: AnyArray
    magnitude: AnyArray  # max |y|
    sst: AnyArray  # Σ w (y - ȳ)²
    ssr: AnyArray  # Σ w (y - ŷ)²
    sse_direct: AnyArray | float = 0.0  # Σ w (ŷ - ȳ)²
    explained_sum: AnyArray | float = 0.0  # Σ w (ŷ - ȳ), needed to move `sse_direct` to a new ȳ
    weight_unit: AnyArray | float = 1.0

    @property
    def target_unit(self) -> AnyArray:
        """The power of two by which the targets are divided in the sums."""
        return _choose_target_unit(self.magnitude)

    @property
    def sqrt_unit(self) -> AnyArray:
        """The square root of the unit of the sums of squares, which itself may overflow."""
        xp = get_array_namespace(self.weight)
        return xp.minimum(self.target_unit * xp.sqrt(self.weight_unit), 2.0**1023)


def compute_moments(
    y_true: AnyArray, y_pred: AnyArray, weight: AnyArray | None, *, with_sse_direct: bool
) -> Moments:
    """Return the moments of one batch of shape (*models, samples). `weight` is 1 if None.

    `sse_direct` and `explained_sum` are 0 unless `with_sse_direct` is True.
    """
    xp = get_array_namespace(y_true)
    n_samples, weight_unit = xp.asarray(y_true.shape[-1], np.float64), xp.ones((), np.float64)
    if weight is None:
        n_weighted, total_weight, weight_scale = n_samples, n_samples, None
        anchor, magnitude = y_true[..., :1], compute_max(compute_magnitude, y_true)
    else:
        max_weight, anchor, magnitude = find_weighted_maxima(y_true, weight)
        anchor = xp.where(max_weight > 0, anchor, xp.zeros_like(anchor))[..., None]
        reaches_unit = compute_magnitude(max_weight)[..., None] >= _MIN_WEIGHT_BY_UNIT
        weight_unit = xp.where(reaches_unit, _WEIGHT_UNITS, 0).max(-1)
        weight_scale = _compute_scale(weight_unit)
        n_weighted, total_weight = compute_weighted_sums(
            compute_weight_terms, None, None, weight, weight_scale
        )
    unit = _choose_target_unit(magnitude)
    scale = _compute_scale(unit)

    def sum_terms(terms: Callable[..., Terms], y: AnyArray, *arrays: AnyArray) -> list[AnyArray]:
        return compute_weighted_sums(terms, weight, weight_scale, y, *arrays, scale)

    (deviation_sum,) = sum_terms(compute_offset_terms, y_true, anchor)
    offset = deviation_sum / xp.where(total_weight == 0, 1, total_weight)
    mean = anchor, offset[..., None]
    (sst,) = sum_terms(compute_target_terms, y_true, *mean)
    prediction_terms = partial(compute_prediction_terms, with_sse_direct=with_sse_direct)
    ssr, *explained = sum_terms(prediction_terms, y_pred, y_true, *mean)
    float_anchor = anchor[..., 0].astype(np.float64)  # rounds an integer beyond 2⁵³
    offset = offset + subtract_scaled(anchor[..., 0], float_anchor, None)
    mean = _unscale_mean(float_anchor, offset, unit)
    moments = Moments(n_samples, n_weighted, total_weight, *mean, magnitude, sst, ssr, *explained)
    return moments._replace(weight_unit=weight_unit)


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Return the moments of the union of two batches, whose moments are `a` and `b`."""
    xp = get_array_namespace(a.weight)
    magnitude = xp.maximum(a.magnitude, b.magnitude)
    unit, weight_unit = _choose_target_unit(magnitude), xp.maximum(a.weight_unit, b.weight_unit)
    a, b = (_rescale_weights(batch, weight_unit) for batch in (a, b))
    weight = a.weight + b.weight
    anchor = xp.where(a.weight >= b.weight, a.anchor, b.anchor)
    offset_from_a, offset_from_b = (
        batch.weight / xp.where(weight == 0, 1, weight) * _compute_shift(batch, anchor, 0.0, unit)
        for batch in (a, b)
    )
    anchor, offset = _unscale_mean(anchor, offset_from_a + offset_from_b, unit)
    a, b = (_recentre_moments(batch, anchor, offset, magnitude) for batch in (a, b))
    total = Moments._make(x + y for x, y in zip(a, b))
    return total._replace(
        anchor=anchor, offset=offset, magnitude=magnitude, weight_unit=weight_unit
    )


def centre_on_baseline(moments: Moments, baseline: AnyArray) -> Moments:
    """Return `moments` with deviations measured from `baseline` instead of ȳ."""
    baseline = baseline.astype(np.float64)
    magnitude = get_array_namespace(baseline).maximum(moments.magnitude, abs(baseline))
    return _recentre_moments(moments, baseline, np.zeros(()), magnitude)


def _unscale_mean(anchor: AnyArray, offset: AnyArray, unit: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the anchor and offset in the original scale, given `offset` in multiples of `unit`.

    If `unit` is above 1 the offset could overflow, so as much of it as possible joins the anchor.
    """
    if _compute_scale(unit) is None:
        return anchor, offset
    old_anchor = anchor / unit
    new_anchor = get_array_namespace(old_anchor).where(unit > 1, old_anchor + offset, old_anchor)
    return new_anchor * unit, (offset - (new_anchor - old_anchor)) * unit


def _compute_shift(
    moments: Moments, anchor: AnyArray, offset: AnyArray | float, unit: AnyArray
) -> AnyArray:
    """Return the mean of `moments` minus (`anchor` + `offset`), in multiples of `unit`."""
    return moments.anchor / unit - anchor / unit + (moments.offset - offset) / unit


def _rescale_weights(moments: Moments, weight_unit: AnyArray) -> Moments:
    """Return `moments` with its weighted sums converted to `weight_unit`."""
    ratio = moments.weight_unit / weight_unit
    return moments._replace(
        weight=moments.weight * ratio,
        sst=moments.sst * ratio,
        ssr=moments.ssr * ratio,
        sse_direct=moments.sse_direct * ratio,
        explained_sum=moments.explained_sum * ratio,
    )


def _recentre_moments(
    moments: Moments, anchor: AnyArray, offset: AnyArray, magnitude: AnyArray
) -> Moments:
    """Return `moments` about the point `anchor` + `offset`, in the unit that `magnitude` needs.

    `moments` must be about its own mean. With d = ȳ - point, this uses
    Σ w (v - point)² = Σ w (v - ȳ)² + 2 d Σ w (v - ȳ) + d² Σ w, for v = y and for v = ŷ.
    """
    unit = _choose_target_unit(magnitude)
    ratio, shift = moments.target_unit / unit, _compute_shift(moments, anchor, offset, unit)
    explained_sum, weighted_shift = moments.explained_sum * ratio, moments.weight * shift
    # `explained_sum` overflows only if `sse_direct` has, and must not turn that inf into NaN.
    is_infinite = moments.sse_direct == np.inf
    slope = get_array_namespace(shift).where(is_infinite, 0, 2 * explained_sum + weighted_shift)
    return moments._replace(
        anchor=anchor,
        offset=offset,
        magnitude=magnitude,
        sst=moments.sst * ratio * ratio + weighted_shift * shift,
        ssr=moments.ssr * ratio * ratio,
        sse_direct=abs(moments.sse_direct * ratio * ratio + slope * shift),
        explained_sum=explained_sum + weighted_shift,
    )


def _choose_target_unit(magnitude: AnyArray) -> AnyArray:
    """Return a unit in which the square of `magnitude` neither overflows nor underflows."""
    xp = get_array_namespace(magnitude)
    is_tiny = (magnitude > 0) & (magnitude < 2.0**-300)
    return xp.where(is_tiny, 2.0**-600, xp.where(magnitude > 2.0**300, 2.0**600, 1.0))


def _compute_scale(unit: AnyArray) -> AnyArray | None:
    """Return 1 / `unit` with an axis for the samples, or None if NumPy can skip multiplying."""
    return None if get_array_namespace(unit) is np and (unit == 1).all() else 1 / unit[..., None]
