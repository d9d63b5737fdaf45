"""Checks of one field of a model. Each raises ValueError: "<field> must be <x>; got <y>"."""

import reprlib
from collections.abc import Callable
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxcart.runtime.arrays import NumpyArray


def describe_value(value: object) -> str:
    """Return a description of `value` for a message, of bounded length."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    return reprlib.repr(value.item() if isinstance(value, np.number | np.bool_) else value)


def raise_field_error(name: str, actual: object, expected: str) -> NoReturn:
    """Raise the ValueError for the field `name`, which is `actual` and must be `expected`."""
    raise ValueError(f"{name} must be {expected}; got {describe_value(actual)}")


def check_field(name: str, actual: object, is_valid: bool | np.bool_, expected: str) -> None:
    """Raise unless `is_valid`. The field `name` is `actual`, and must be `expected`."""
    if not is_valid:
        raise_field_error(name, actual, expected)


def check_array(name: str, actual: object, dtype: DTypeLike, shape: tuple[int | None, ...]) -> None:
    """Raise unless the field `name` is an array of `dtype` and `shape`. None matches any length."""
    if not (
        isinstance(actual, np.ndarray)
        and actual.dtype == dtype
        and actual.ndim == len(shape)
        and all(expected in (length, None) for length, expected in zip(actual.shape, shape))
    ):
        shape_text = str(shape).replace("None", "any")
        raise_field_error(name, actual, f"an array of {np.dtype(dtype)} with shape {shape_text}")


def check_elements(
    name: str, array: NumpyArray, is_valid: NDArray[np.bool_], expected: str | Callable[[int], str]
) -> None:
    """Raise for the first element of `array`, the field `name`, where the mask `is_valid` is False.

    `expected` describes a valid element. It may be a function of the index along the first axis.
    """
    if not is_valid.all():
        index = np.argwhere(~is_valid)[0].tolist()
        description = expected if isinstance(expected, str) else expected(index[0])
        raise_field_error(f"{name}{index}", array[tuple(index)], description)
