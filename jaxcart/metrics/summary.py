"""Computing the sums of squares and R² from moments."""

from typing import NamedTuple

import numpy as np

from jaxcart.metrics.axes import check_model_shapes
from jaxcart.metrics.dispatch import cast_jax_results
from jaxcart.metrics.moments import Moments, centre_on_baseline
from jaxcart.metrics.validation import (
    Condition,
    Conditions,
    create_n_features_condition,
    create_sample_conditions,
)
from jaxcart.runtime.arrays import AnyArray, get_array_namespace


class SumsOfSquares(NamedTuple):
    """The sums of squares of each model, with ȳ the weighted mean of y or the baseline.

    Attributes
    ----------
    sst : array
        The total sum of squares, Σ w (y - ȳ)².
    sse : array
        The *explained* sum of squares, ``sst - ssr``.
    ssr : array
        The *residual* sum of squares, Σ w (y - ŷ)².
    r2 : array
        ``1 - ssr / sst``.
    sse_direct : array
        Σ w (ŷ - ȳ)², which equals ``sse`` for a least-squares fit and not in general.

    Examples
    --------
    >>> from jaxcart import sums_of_squares
    >>> sums = sums_of_squares([1, 2, 3, 4], [1, 2, 3, 5])
    >>> float(sums.sst), float(sums.sse), float(sums.ssr)
    (5.0, 4.0, 1.0)
    """

    sst: AnyArray
    sse: AnyArray
    ssr: AnyArray
    r2: AnyArray
    sse_direct: AnyArray


def compute_r2(moments: Moments, force_finite: bool = True) -> AnyArray:
    """Return 1 - SSR / SST for `moments`, or NaN for a model without weight.

    If `force_finite`, constant targets score 1 if they are predicted exactly and 0 otherwise.
    """
    xp = get_array_namespace(moments.weight)
    is_constant = (moments.sst == 0) & ~xp.isnan(moments.ssr) & force_finite
    r2 = 1 - moments.ssr / xp.where(is_constant, 1, moments.sst)
    return xp.where(moments.weight > 0, xp.where(is_constant, moments.ssr == 0, r2), np.nan)


def finalize_result(
    moments: Moments,
    dtype: np.dtype,
    baseline: AnyArray | None = None,
    n_features: AnyArray | None = None,
) -> tuple[SumsOfSquares, Conditions]:
    """Return the sums of squares for `moments`, and the conditions for them to be valid.

    JAX results are cast to `dtype`. `baseline` and `n_features` are as in `sums_of_squares`.
    """
    xp = get_array_namespace(moments.weight)
    conditions = create_sample_conditions(moments)
    model_arguments = {"baseline": baseline, "n_features": n_features}
    if shapes := {name: a.shape for name, a in model_arguments.items() if a is not None}:
        check_model_shapes(models=moments.ssr.shape, **shapes)
    if baseline is not None:
        conditions["baseline must be finite."] = Condition(xp.isfinite(baseline).all())
    if n_features is not None:
        conditions |= create_n_features_condition(moments, n_features)
    return cast_jax_results(_summarize_moments(moments, baseline, n_features), dtype), conditions


def _summarize_moments(
    moments: Moments, baseline: AnyArray | None, n_features: AnyArray | None
) -> SumsOfSquares:
    """Return the sums in the targets' original scale, each broadcast to the models' shape."""
    xp = get_array_namespace(moments.weight)
    if baseline is None:
        r2 = xp.where(moments.n_samples > 1, compute_r2(moments), np.nan)
    else:
        moments = centre_on_baseline(moments, baseline)
        r2 = compute_r2(moments)
    if n_features is not None:
        n = moments.n_weighted
        is_valid = (n_features >= 0) & (n_features < n - 1)
        degrees_of_freedom = xp.where(is_valid, n - 1 - n_features, np.nan)
        r2 = 1 - (1 - r2) * (n - 1) / degrees_of_freedom
    sqrt_unit = xp.broadcast_to(xp.where(moments.weight > 0, moments.sqrt_unit, np.nan), r2.shape)
    scaled_sums = moments.sst, moments.sst - moments.ssr, moments.ssr, moments.sse_direct
    sst, sse, ssr, sse_direct = (value * sqrt_unit * sqrt_unit for value in scaled_sums)
    return SumsOfSquares(sst, sse, ssr, r2[()], sse_direct)
