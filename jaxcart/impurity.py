"""Gini impurity and entropy of class counts, by the formulas that the kernels use."""

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxcart.cache import cached_jit
from jaxcart.cache.arithmetic import KEEP_SUBNORMALS
from jaxcart.docstrings import inherit_docstring
from jaxcart.kernels.criteria.gini_entropy import ClassImpurity, Entropy, Gini
from jaxcart.runtime.arrays import AnyArray, get_array_namespace
from jaxcart.runtime.settings import use_kernel_settings


def gini(counts: ArrayLike) -> AnyArray:
    """Return the Gini impurity G = 1 − Σ p², where p are the class fractions of ``counts``.

    Parameters
    ----------
    counts : array of shape (..., classes)
        Class counts or weights. All zeros have impurity 0. A JAX array gives a JAX result, also
        under ``jit``, ``vmap`` and ``grad``; anything else gives NumPy float64.

    Examples
    --------
    >>> from jaxcart import gini
    >>> round(float(gini([49, 5])), 3)
    0.168
    """
    return _evaluate_impurity(Gini(), counts)


@inherit_docstring(gini)
def entropy(counts: ArrayLike) -> AnyArray:
    """Return the entropy H = −Σ p·log₂ p in bits, where p are the class fractions of ``counts``.

    Examples
    --------
    >>> from jaxcart import entropy
    >>> round(float(entropy([49, 5])), 3)
    0.445
    """
    return _evaluate_impurity(Entropy(), counts)


def _evaluate_impurity(impurity: ClassImpurity, counts: ArrayLike) -> AnyArray:
    """Validate `counts`, and return their `impurity`, computed with NumPy or in a kernel."""
    try:
        if np.iscomplexobj(counts):
            raise TypeError("got complex numbers")
        array = counts if isinstance(counts, jax.Array) else np.asarray(counts, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"counts must be an array of real numbers: {error}") from None
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"counts must have a last axis of classes; got shape {array.shape}.")
    if isinstance(array, jax.Array):
        result_type = jax.dtypes.canonicalize_dtype(np.float64)
        with use_kernel_settings():
            result, is_valid = _compute_on_device(impurity, result_type, array)
            is_valid = isinstance(is_valid, jax.core.Tracer) or bool(is_valid)
    else:
        with np.errstate(all="ignore"):
            result, is_valid = _compute_impurity(impurity, np.dtype(np.float64), array)
    if not is_valid:
        raise ValueError("counts must be finite and not negative.")
    return result


def _compute_impurity(
    impurity: ClassImpurity, dtype: np.dtype, counts: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the `impurity` as `dtype`, NaN for invalid `counts`, and whether all are valid."""
    xp = get_array_namespace(counts)
    float_counts = xp.astype(counts, np.float64)
    is_valid = xp.all((float_counts >= 0) & (float_counts < np.inf), axis=-1)
    sorted_counts = xp.sort(float_counts, axis=-1)
    # Counts are divided by that of the majority class, so that no term overflows.
    majority = sorted_counts[..., -1:]
    minorities = sorted_counts[..., :-1] / xp.where(majority > 0, majority, 1)
    minority_weight = minorities.sum(axis=-1)
    minority_terms = impurity.compute_term(minorities).sum(axis=-1)
    cost = impurity.compute_cost(xp.ones_like(minority_weight), minority_weight, minority_terms)
    max_entropy = np.log2(counts.shape[-1])  # rounding could otherwise exceed it
    result = xp.minimum(cost / (1 + minority_weight), max_entropy)
    return xp.where(is_valid, result, np.nan).astype(dtype)[()], is_valid.all()


_compute_on_device = cached_jit(
    _compute_impurity, static_argnums=(0, 1), compiler_options=KEEP_SUBNORMALS
)
