"""Reading the columns of a model whose schema has `uses_lenient_reader` set.

Where the regular readers raise or convert by type, this one reads an Arrow extension type as its
storage, and any other object as the category that `str` gives it. No fit uses it; `migration`
selects it for stored models whose categories were read in this way.
"""

import datetime as dt
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import narwhals as nw
import numpy as np

from jaxcart.inputs.arrays import read_array_column, read_objects
from jaxcart.inputs.columns import Column, FeatureKind, RawColumn
from jaxcart.inputs.scalars import PRIMITIVE_TYPES, is_instance, is_missing


def read_column_leniently(raw: RawColumn, kind: FeatureKind) -> Column:
    """Return `raw` as a `Column`, for a feature that had values of `kind` in fit."""
    with suppress(TypeError, ValueError):
        column = raw.read()
        if column.kind == kind and not column.is_converted:
            return column
    values = _convert_to_numpy(raw.values)
    if values.dtype.kind not in "OSV" or values.ndim > 1:
        return read_array_column(raw.label, values)
    objects = values.tolist()
    is_zoned = any(isinstance(value, dt.datetime) and value.tzinfo for value in objects)
    return read_objects(raw.label, [_convert_object(value, is_zoned) for value in objects])


def _convert_to_numpy(values: Any) -> Any:
    """Return `values`, a pandas, polars, pyarrow or NumPy column, as a NumPy array."""
    if is_instance(getattr(values, "dtype", None), "pandas", "CategoricalDtype"):
        categories = np.fromiter([*values.dtype.categories, None], object)
        return categories[values.array.codes]  # to_numpy would change the dtype of intervals
    if is_instance(getattr(values, "dtype", None), "pandas", "ArrowDtype"):
        values = values.array.__arrow_array__()
    if nw.dependencies.is_pyarrow_chunked_array(values) and hasattr(values.type, "value_type"):
        with suppress(NotImplementedError):  # to_numpy ignores the nulls of a dictionary
            values = values.cast(values.type.value_type)
    return values if isinstance(values, np.ndarray) else values.to_numpy()


def _convert_object(value: Any, is_zoned: bool) -> Any:
    """Return `value` as a primitive. `is_zoned` is whether its column has a zoned datetime."""
    if not isinstance(value, Hashable) or is_missing(value):
        return value
    if isinstance(value, dt.time):
        return value.replace(tzinfo=None)
    if type(value) is dt.timedelta:  # np.timedelta64 overflows beyond 292,000 years
        return np.timedelta64(value)
    if is_zoned and isinstance(value, dt.date) and not getattr(value, "tzinfo", None):
        time = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
        return time.replace(tzinfo=dt.UTC)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, PRIMITIVE_TYPES) else str(value)
