"""Validating the metrics' arguments.

Types and shapes are checked before the computation. Values are checked after it: an invalid value
makes the moments non-finite, so valid input needs no extra pass over the data. The computation
returns `Conditions`, and only a failed one starts the search for the argument at fault.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from numpy.typing import ArrayLike

from jaxcart.metrics.axes import NamedArrays, combine_masks, get_effective_weight, move_samples_last
from jaxcart.metrics.moments import Moments
from jaxcart.metrics.reductions import compute_max
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace
from jaxcart.runtime.settings import suspend_placement_rules

_SAMPLE_ARGUMENTS = "y_true", "y_pred", "sample_weight"  # those that have a sample axis
_REQUIRED_ARGUMENTS = "y_true", "y_pred"
_NON_NEGATIVE_ARGUMENTS = "sample_weight", "multioutput", "n_features"


class Condition(NamedTuple):
    """A requirement on the arguments' values, evaluated as part of the computation."""

    holds: AnyArray | np.bool_  # a scalar
    message_values: tuple[AnyArray, ...] = ()  # scalars for the error message's format fields


# By the error message to raise if the condition fails. An empty message only starts the search for
# invalid values, since finite predictions can also overflow SSR, which is not an error.
type Conditions = dict[str, Condition]


def convert_arguments(axis: int, **arguments: ArrayLike | None) -> NamedArrays:
    """Return `arguments` as arrays of real numbers, without copying those that already are.

    Optional arguments that are None are omitted. If any argument has masked samples, the result
    also holds their union along `axis`, as "mask".
    """
    masks: NamedArrays = {
        name: np.ma.getmaskarray(value)
        for name, value in arguments.items()
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)
    }
    for name in masks.keys() - set(_SAMPLE_ARGUMENTS):
        raise ValueError(f"{name} has masked entries, which only samples may have.")
    arrays = {
        name: _convert_argument(name, value)
        for name, value in arguments.items()
        if value is not None or name in _REQUIRED_ARGUMENTS
    }
    if masks:
        # Check the shapes first, so that an error names the arguments and not "mask".
        names = [name for name in _SAMPLE_ARGUMENTS if name in arrays]
        move_samples_last({n: np.broadcast_to(False, arrays[n].shape) for n in names}, axis)
        arrays["mask"] = combine_masks(masks, axis)
    return arrays


def _convert_argument(name: str, value: ArrayLike | None) -> AnyArray:
    """Return `value`, the argument `name`, as a non-empty array of real numbers."""
    if value is None:
        raise TypeError(f"{name} must be an array of real numbers; got None.")
    if isinstance(value, np.ma.MaskedArray) and value.dtype == object:
        value = value.filled(0)
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}.")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    return array


def create_finite_condition(moments: Moments) -> Conditions:
    """Return a condition that fails whenever the samples behind `moments` held an invalid value."""
    total = moments.weight + moments.sst + moments.ssr
    return {"": Condition(get_array_namespace(moments.weight).isfinite(total).all())}


def create_sample_conditions(moments: Moments) -> Conditions:
    """Return the conditions that `moments` are finite and that every model has some weight."""
    message = "sample_weight must not be all zero, nor all the samples of a model masked."
    return create_finite_condition(moments) | {message: Condition((moments.weight != 0).all())}


def create_n_features_condition(moments: Moments, n_features: AnyArray) -> Conditions:
    """Return the condition that `n_features` leaves adjusted R² at least one degree of freedom."""
    xp, n_weighted = get_array_namespace(moments.weight), moments.n_weighted
    is_valid = (n_features >= 0) & (n_features < n_weighted - 1)
    # The message describes the invalid model that has the fewest samples.
    count = xp.where(is_valid, 2**53, n_weighted).astype(np.int64).min()
    actual = xp.where(~is_valid & (n_weighted == count), n_features, -np.inf).max()
    message = "n_features must be in [0, {}] for {} samples with nonzero sample_weight; got {:g}."
    return {message: Condition(is_valid.all(), (count - 2, count, actual))}


def check_conditions(conditions: Conditions, arrays: NamedArrays, axis: int) -> None:
    """Raise `ValueError` if one of `conditions` fails. Under `jit`, none can be evaluated.

    `arrays` are the arguments, with their samples along `axis`.
    """
    for message, condition in _fetch_concrete_values(conditions).items():
        if not condition.holds:
            _raise_for_invalid_values(arrays, axis)
            if message:
                raise ValueError(message.format(*condition.message_values))


def _fetch_concrete_values[T](values: dict[str, T]) -> dict[str, T]:
    """Return the `values` that hold no tracer, copied to the host in one transfer."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        return values
    concrete = {
        name: value
        for name, value in values.items()
        if not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    }
    with suspend_placement_rules():
        return jax.device_get(concrete)


def _raise_for_invalid_values(arrays: NamedArrays, axis: int) -> None:
    """Raise `ValueError` about the first of `arrays` that holds an invalid value, if any does.

    NaN and infinity are invalid except in samples with zero weight, and so is a negative weight.
    """
    concrete, weight = _fetch_concrete_values(arrays), None
    if "sample_weight" in concrete or "sample_weight" not in arrays:
        names = [name for name in (*_SAMPLE_ARGUMENTS, "mask") if name in concrete]
        concrete = concrete | move_samples_last({name: concrete[name] for name in names}, axis)
        if (weight := get_effective_weight(concrete)) is not None:
            concrete["sample_weight"] = weight
    else:  # the weights are traced, so it is unknown which samples count
        concrete = {name: a for name, a in concrete.items() if name not in _SAMPLE_ARGUMENTS}

    def is_invalid(values: NumpyArray, weight: NumpyArray | None) -> NumpyArray:
        return ~np.isfinite(values) & (weight is None or weight != 0)

    for name, array in concrete.items():
        values = np.atleast_1d(array)
        if compute_max(is_invalid, values, weight if name in _SAMPLE_ARGUMENTS else None).any():
            raise ValueError(f"{name} contains NaN or infinity.")
        if name in _NON_NEGATIVE_ARGUMENTS and values.min() < 0:
            raise ValueError(f"{name} must not be negative; got {values.min()}.")
