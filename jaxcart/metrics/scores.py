"""`sums_of_squares`, `batched_r2` and `r2_score`."""

import warnings
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import UndefinedMetricWarning

from jaxcart.docstrings import inherit_docstring
from jaxcart.metrics.axes import NamedArrays, compute_moments_along_axis
from jaxcart.metrics.dispatch import cast_jax_results, get_default_float, run_metric
from jaxcart.metrics.summary import SumsOfSquares, compute_r2, finalize_result
from jaxcart.metrics.validation import (
    Condition,
    Conditions,
    check_conditions,
    convert_arguments,
    create_sample_conditions,
)
from jaxcart.runtime.arrays import AnyArray, get_array_namespace

Averaging = Literal["raw_values", "uniform_average", "variance_weighted"]


def sums_of_squares(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    axis: int = -1,
    baseline: ArrayLike | None = None,
    n_features: ArrayLike | None = None,
) -> SumsOfSquares:
    """Return each model's total (SST), explained (SSE) and residual (SSR) sum of squares, and R².

    Parameters
    ----------
    y_true, y_pred : array-like
        ``axis`` holds the samples and must match in length; a one-dimensional array is all
        samples. The other axes broadcast, and are the shape of each result.
    sample_weight : array-like, optional
        It broadcasts likewise, so each model can have its own samples. A sample that has zero
        weight, or is masked in any argument, is excluded even if it is NaN.
    axis : int
        The axis that holds the samples.
    baseline : float or array-like, optional
        Replaces the mean of ``y_true``. The training mean gives out-of-sample R².
    n_features : int or array-like, optional
        The p of adjusted R², 1 - (1 - R²)(n - 1)/(n - p - 1), where n counts the samples with
        nonzero weight. Like ``baseline``, it may differ by model.

    Returns
    -------
    SumsOfSquares
        ``sst, sse, ssr, r2, sse_direct``: NumPy float64, or JAX arrays if any argument was one.
        R² of constant targets is 1 if they are predicted exactly and else 0. For a single sample
        and no baseline it is NaN.

    Examples
    --------
    >>> from jaxcart import sums_of_squares
    >>> sums_of_squares([1, 2, 3, 4], [[1, 2, 3, 5], [4, 3, 2, 1]]).ssr
    array([ 1., 20.])
    """
    return _compute_sums(
        y_true, y_pred, sample_weight, axis, baseline, n_features, with_sse_direct=True
    )


@inherit_docstring(sums_of_squares)
def batched_r2(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    axis: int = -1,
    baseline: ArrayLike | None = None,
    n_features: ArrayLike | None = None,
) -> AnyArray:
    """Return R² = 1 - SSR / SST (residual over total sum of squares) of each model.

    This is ``sums_of_squares(...).r2``, but faster.

    Examples
    --------
    >>> from jaxcart import batched_r2
    >>> batched_r2([1, 2, 3, 4], [[1, 2, 3, 5], [4, 3, 2, 1]])
    array([ 0.8, -3. ])
    """
    sums = _compute_sums(
        y_true, y_pred, sample_weight, axis, baseline, n_features, with_sse_direct=False
    )
    return sums.r2


def r2_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    multioutput: Averaging | ArrayLike | None = "uniform_average",
    force_finite: bool = True,
) -> AnyArray | float:
    """Return R² = 1 - SSR / SST (residual over total sum of squares), as scikit-learn defines it.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples,) or (n_samples, n_outputs)
        The targets, and one model's predictions.
    sample_weight : array-like of shape (n_samples,), optional
        A sample that has zero weight, or is masked in any argument, is excluded even if it is NaN.
    multioutput : {"raw_values", "uniform_average", "variance_weighted"} or one weight per output
        How the outputs' scores are averaged. "raw_values" returns one score per output.
    force_finite : bool
        Whether constant targets score 1 if predicted exactly and else 0, or NaN and -inf.

    Returns
    -------
    A float, or one per output for ``"raw_values"``; a JAX array if any argument was one.

    Examples
    --------
    >>> from jaxcart import r2_score
    >>> r2_score([1, 2, 3, 4], [1, 2, 3, 5])
    0.8
    """
    if not isinstance(force_finite, bool | np.bool_):
        raise TypeError(f"force_finite must be True or False; got {force_finite!r}.")
    is_named = isinstance(multioutput, str)
    arrays = convert_arguments(
        0,
        y_true=y_true,
        y_pred=y_pred,
        sample_weight=sample_weight,
        multioutput=None if is_named else multioutput,
    )
    averaging = multioutput if isinstance(multioutput, str) else "uniform_average"
    if averaging not in get_args(Averaging):
        raise ValueError(
            "multioutput must be 'raw_values', 'uniform_average', 'variance_weighted' or one "
            f"weight per output; got {multioutput!r}."
        )
    dtype = get_default_float()
    r2, conditions = run_metric(
        _score_outputs, arrays, averaging=averaging, force_finite=force_finite, dtype=dtype
    )
    check_conditions(conditions, arrays, 0)
    if len(arrays["y_true"]) < 2:
        message = "R^2 score is not well-defined with less than two samples."
        warnings.warn(message, UndefinedMetricWarning, stacklevel=2)
    return float(r2) if isinstance(r2, np.floating) else r2


def _compute_sums(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None,
    axis: int,
    baseline: ArrayLike | None,
    n_features: ArrayLike | None,
    with_sse_direct: bool,
) -> SumsOfSquares:
    """Return `sums_of_squares` of the arguments. `sse_direct` needs `with_sse_direct`."""
    arrays = convert_arguments(
        axis,
        y_true=y_true,
        y_pred=y_pred,
        sample_weight=sample_weight,
        baseline=baseline,
        n_features=n_features,
    )
    sums, conditions = run_metric(
        _score_models, arrays, axis=axis, with_sse_direct=with_sse_direct, dtype=get_default_float()
    )
    check_conditions(conditions, arrays, axis)
    return sums


def _score_models(
    axis: int,
    with_sse_direct: bool,
    dtype: np.dtype,
    baseline: AnyArray | None = None,
    n_features: AnyArray | None = None,
    **samples: AnyArray,
) -> tuple[SumsOfSquares, Conditions]:
    """Return the sums of squares of `samples` along `axis`, and their conditions."""
    moments = compute_moments_along_axis(samples, axis, with_sse_direct)
    return finalize_result(moments, dtype, baseline, n_features)


def _score_outputs(
    averaging: Averaging,
    force_finite: bool,
    dtype: np.dtype,
    multioutput: AnyArray | None = None,
    **samples: AnyArray,
) -> tuple[AnyArray, Conditions]:
    """Return R² of `samples`, averaged by the weights `multioutput` or else by `averaging`."""
    xp = get_array_namespace(samples["y_true"])
    moments = compute_moments_along_axis(_reshape_to_outputs(samples), 0, with_sse_direct=False)
    conditions = create_sample_conditions(moments)
    r2 = xp.where(moments.n_samples > 1, compute_r2(moments, force_finite), np.nan)
    if multioutput is not None:
        if multioutput.shape != r2.shape:
            raise ValueError(
                f"multioutput must have shape {r2.shape}, one weight per output; "
                f"got {multioutput.shape}."
            )
        weights = multioutput.astype(np.float64)
        is_valid = xp.isfinite(weights).all() & (weights >= 0).all() & weights.any()
        conditions["multioutput must not be all zero."] = Condition(is_valid)
        r2 = _compute_weighted_mean(r2, weights)
    elif averaging == "variance_weighted":
        # Convert each SST to the largest unit, ignoring the units of constant outputs.
        sqrt_unit = xp.where(moments.sst > 0, moments.sqrt_unit, 0)
        weights = moments.sst * (sqrt_unit / xp.where(sqrt_unit.any(), sqrt_unit.max(), 1)) ** 2
        r2 = _compute_weighted_mean(r2, xp.where(weights.any(), weights, 1))
    elif averaging == "uniform_average":
        r2 = r2.mean()
    return cast_jax_results(r2, dtype), conditions


def _compute_weighted_mean(values: AnyArray, weights: AnyArray) -> AnyArray:
    """Return the mean of `values` by `weights`, which are scaled down if they could overflow."""
    weights = weights * get_array_namespace(weights).where(weights.max() > 2.0**500, 2.0**-500, 1)
    return (weights * values).sum() / weights.sum()


def _reshape_to_outputs(samples: NamedArrays) -> NamedArrays:
    """Return `samples` with "y_true" and "y_pred" validated and shaped (n_samples, n_outputs)."""
    y_true, y_pred, weight = samples["y_true"], samples["y_pred"], samples.get("sample_weight")
    shapes = f"y_true has shape {y_true.shape} and y_pred {y_pred.shape}"
    if not {y_true.ndim, y_pred.ndim} <= {1, 2}:
        raise ValueError(f"r2_score takes one or two axes, but {shapes}. See batched_r2.")
    if weight is not None and weight.ndim != 1:
        raise ValueError(f"sample_weight must have one axis; got shape {weight.shape}.")
    y_true, y_pred = (y.reshape(len(y), -1) for y in (y_true, y_pred))
    if y_true.shape[1] != y_pred.shape[1]:
        raise ValueError(f"The numbers of outputs differ: {shapes}.")
    return samples | {"y_true": y_true, "y_pred": y_pred}
