"""Reading a column from a NumPy array of any dtype, or from a list of Python objects."""

import datetime as dt
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcart.inputs.columns import Column, FeatureKind, create_nested_error, create_value_index
from jaxcart.inputs.scalars import (
    PRIMITIVE_TYPES,
    is_instance,
    is_missing,
    is_wrapper_type,
    list_synonyms,
    read_scalar,
    unwrap_scalar,
)

_KIND_OF_DTYPE: dict[str, FeatureKind] = {
    **dict.fromkeys("biuf", "number"),
    "M": "datetime",
    "m": "duration",
}


def read_array_column(label: str, values: NDArray[Any]) -> Column:
    """Return the 1D array `values`, which may be masked, as the column named `label`."""
    if values.ndim > 1 or values.dtype.names:  # a field of a structured array
        raise create_nested_error(label, np.dtype((values.dtype, values.shape[1:])))
    if isinstance(values, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(values)
        return read_array_column(label, values.data[~mask]).select_rows(create_value_index(mask))
    if kind := _KIND_OF_DTYPE.get(values.dtype.kind):
        return Column(label, kind, values)
    if values.dtype.kind == "c":
        raise ValueError(f"{label} is complex. Complex data not supported.")
    if np.can_cast(values.dtype, np.float64):  # bfloat16 and other extension dtypes
        return Column(label, "number", values)
    return read_objects(label, values.tolist())


_FLOAT_TYPES = {float, np.float64, np.float32, np.float16}


def factorize(values: list[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    """Return the distinct non-missing `values`, and each row's index in them or -1 if missing."""
    index_by_value = dict.fromkeys(values, -1)
    distinct = [value for value in index_by_value if not is_missing(value)]
    index_by_value.update(zip(distinct, range(len(distinct))))
    return distinct, np.fromiter(map(index_by_value.__getitem__, values), np.intp, len(values))


def read_objects(label: str, values: list[Any]) -> Column:
    """Return the Python objects `values` as the column named `label`, read by their types.

    Text and numbers may be mixed, which gives a text column. Any other mixture raises TypeError.
    """
    types = {cls for cls in set(map(type, values)) if cls.__name__ not in ("NoneType", "NAType")}
    if types <= _FLOAT_TYPES and (column := _read_floats(label, values, types)):
        return column
    is_converted = not all(issubclass(cls, PRIMITIVE_TYPES) for cls in types)
    if has_wrappers := any(map(is_wrapper_type, types)):
        values = list(map(unwrap_scalar, values))
    if has_wrappers or any(issubclass(cls, dt.datetime) for cls in types):
        values = list(map(_fix_utc_offset, values))
    try:
        distinct, index = factorize(values)
        if types == {str}:
            return Column(label, "text", np.array(distinct, dtype=object), index)
        are_periods = is_converted and all(is_instance(v, "pandas", "Period") for v in distinct)
        scalars = [] if are_periods else list(map(read_scalar, distinct))
    except TypeError as error:
        raise TypeError(
            f"{label} cannot be read ({error}): each value of the argument must be a string, "
            "a real number, a time or missing. Convert it or drop it."
        ) from None
    if distinct and are_periods:
        return _read_period_objects(label, distinct).select_rows(index)
    kinds = {kind for kind, _ in scalars} or {"number"}
    converted = [value for _, value in scalars]
    if kinds <= {"text", "number"}:
        kind: FeatureKind = "text" if "text" in kinds else "number"
        column = Column(label, kind, np.array(converted, dtype=object), index)
        return _check_category_names(column, distinct) if is_converted else column
    if len(kinds) > 1:
        raise TypeError(f"{label} mixes {' and '.join(sorted(kinds))} values. Convert it to one.")
    return _create_time_column(label, kinds.pop(), distinct, converted).select_rows(index)


def _create_time_column(
    label: str, kind: FeatureKind, objects: list[Any], converted: list[Any]
) -> Column:
    """Return the column of the time `objects`, given each as a NumPy scalar in `converted`."""
    is_zoned = {getattr(value, "tzinfo", None) is not None for value in objects}
    if len(is_zoned) > 1:
        raise TypeError(
            f"{label} mixes datetimes with and without a time zone. Give each a time zone."
        )
    times = np.array(converted)  # converts to the finest unit, where distant times overflow
    if any(t.dtype != times.dtype and u.astype(t.dtype) != t for t, u in zip(converted, times)):
        raise ValueError(f"{label} holds times beyond the range of {times.dtype}, its finest unit.")
    return Column(label, kind, times, is_zoned=is_zoned.pop())


def read_period_column(label: str, periods: Any) -> Column:
    """Return the pandas array `periods` as a column of the times at which they start."""
    index, distinct = periods.factorize()
    return Column(label, "datetime", distinct.to_timestamp(how="start").to_numpy(), index)


def _read_floats(label: str, values: list[Any], types: set[type]) -> Column | None:
    """Return `values`, floats of `types` or None, in their common dtype; None if one is `pd.NA`."""
    try:
        return Column(label, "number", np.array(values, np.result_type(*types or {float})))
    except TypeError:
        return None


def _read_period_objects(label: str, periods: list[Any]) -> Column:
    """Return the list of pandas `periods` as a column of the times at which they start."""
    import pandas as pd

    series = pd.Series(periods)
    if series.dtype == object:
        raise TypeError(f"{label} mixes periods of several lengths. Convert it to one.")
    return read_period_column(label, series.array)


def _check_category_names(column: Column, objects: list[Any]) -> Column:
    """Return `column`, whose values are the category names of `objects`, with their synonyms.

    Raises ValueError if two objects have one name. An object and its own name are one category.
    """
    object_by_name: dict[Any, Any] = {}
    synonyms = {}
    for name, value in zip(column.values.tolist(), objects):
        if not isinstance(value, str) and object_by_name.setdefault(name, value) is not value:
            raise ValueError(
                f"{column.label} holds {object_by_name[name]!r} and {value!r}, which would both "
                f"be the category {name!r}. Convert it to distinct strings."
            )
        synonyms[name] = list_synonyms(value)
    return replace(column, synonyms=synonyms, is_converted=True)


def _fix_utc_offset(value: Any) -> Any:
    """Return a zoned datetime in a zone of constant offset, and any other `value` unchanged.

    Python compares datetimes of one zone by their local time, so the two occurrences of the hour
    that repeats when daylight saving time ends would be equal.
    """
    if not isinstance(value, dt.datetime) or isinstance(value.tzinfo, dt.timezone | None):
        return value
    return value.replace(tzinfo=dt.timezone(value.utcoffset() or dt.timedelta()))
