"""The numeric limits of `fit_trees`, each of which is a scalar, an array or a tracer.

The kernels read every limit as float64, in which the value alone tells a count from a fraction.
None becomes infinity, and an invalid value of a tracer becomes NaN.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcart.inputs.constraints import TREE_CONSTRAINTS, ParameterError
from jaxcart.runtime.arrays import AnyArray

GROWTH_LIMITS = (
    "min_samples_split",
    "min_samples_leaf",
    "min_weight_fraction_leaf",
    "min_impurity_decrease",
)
_INTEGER_LIMITS = "max_depth", "max_leaf_nodes"
_FRACTION_LIMITS = "min_samples_split", "min_samples_leaf", "min_weight_fraction_leaf"
_MAX_COUNT = 2**53  # exact in float64, and beyond any row count


class Limits(NamedTuple):
    """An array for each limit. Those in `GROWTH_LIMITS` apply in growth, and the others after."""

    min_samples_split: AnyArray
    min_samples_leaf: AnyArray
    min_weight_fraction_leaf: AnyArray
    min_impurity_decrease: AnyArray
    max_depth: AnyArray
    max_leaf_nodes: AnyArray
    ccp_alpha: AnyArray


def read_limit(name: str, value: ArrayLike | None) -> AnyArray:
    """Validate the limit `name`, and return `value` in float64 NumPy unless it is a tracer."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        array: AnyArray = value if isinstance(value, jax.Array) else jnp.asarray(value)
        is_count = name in _INTEGER_LIMITS
        if not jnp.isdtype(array.dtype, "integral" if is_count else ("integral", "real floating")):
            raise ParameterError(
                f"{name} must have {'an integer' if is_count else 'an integer or float'} dtype; "
                f"got {array.dtype}."
            )
    elif np.ma.is_masked(value):
        raise ParameterError(f"{name} must have no masked entries; got {value!r}.")
    else:
        elements = np.asarray(value, None if hasattr(value, "dtype") else object)
        numbers = [_read_element(name, element) for element in elements.flat]
        array = np.reshape(numbers, elements.shape)
    if not array.size:
        raise ParameterError(f"{name} must have at least one value; got shape {array.shape}.")
    return array


def _read_element(name: str, element: object) -> float:
    """Validate one concrete `element` of the limit `name`, and return it as a float."""
    if isinstance(element, jax.Array | np.ndarray) and not element.ndim:
        element = np.asarray(element)[()]
    TREE_CONSTRAINTS[name].check(name, element, "fit_trees")
    if element is None:
        return math.inf
    assert hasattr(element, "__float__")
    if isinstance(element, int) and name in (*_INTEGER_LIMITS, *_FRACTION_LIMITS):
        return float(min(element, _MAX_COUNT))
    return float(element) * _get_rounding_factor(name, getattr(element, "dtype", np.dtype(float)))


def _get_rounding_factor(name: str, dtype: np.dtype[np.generic]) -> float:
    """Return the factor that lowers a float limit `name` by the rounding error of its `dtype`.

    The float32 nearest to 0.1 is above it, and would otherwise require 5 of 40 rows.
    """
    is_narrow = dtype.kind == "f" and dtype.itemsize < 8
    return 1 - float(jnp.finfo(dtype).eps) if is_narrow and name in _FRACTION_LIMITS else 1.0


def convert_traced_limit(name: str, array: Array) -> Array:
    """Return the traced limit `name` in float64, with NaN where `array` has an invalid value."""
    values = array.astype(float)
    if jnp.issubdtype(array.dtype, np.integer):
        is_valid = {
            "min_samples_split": values >= 2,
            "min_samples_leaf": values >= 1,
            "min_weight_fraction_leaf": values == 0,
            "max_depth": values >= 1,
            "max_leaf_nodes": values >= 2,
        }.get(name, values >= 0)
        return jnp.where(is_valid, values, np.nan)
    is_valid = {
        "min_samples_split": (values > 0) & (values <= 1),
        "min_samples_leaf": (values > 0) & (values < 1),
        "min_weight_fraction_leaf": (values >= 0) & (values <= 0.5),
    }.get(name, values >= 0)
    return jnp.where(is_valid, values * _get_rounding_factor(name, array.dtype), np.nan)


def replace_invalid_limits(limits: Limits) -> Limits:
    """Return `limits` with each NaN replaced by 2, with which growth ends under any limit."""
    return Limits._make(jnp.where(jnp.isnan(array), 2.0, array) for array in limits)


def to_parameter(name: str, value: float) -> float | None:
    """Return the estimators' parameter for the float64 `value` of the limit `name`."""
    if name in _INTEGER_LIMITS:
        return None if math.isinf(value) else int(value)
    min_count = {"min_samples_split": 2, "min_samples_leaf": 1}.get(name)
    return int(value) if min_count is not None and value >= min_count else value
