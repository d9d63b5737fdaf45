"""Reading columns from polars."""

from dataclasses import replace

import numpy as np
import polars as pl

from jaxcart.inputs.arrays import factorize, read_array_column
from jaxcart.inputs.columns import Column, create_nested_error, create_value_index
from jaxcart.inputs.floats import round_to_decimal_scale
from jaxcart.inputs.frames.extensions import read_extension_column

# Python hashes this many strings in the time of polars' fixed overhead per query.
MAX_ROWS_FOR_PYTHON_HASHING = 2000

_DTYPES_NOT_IN_NUMPY = {"Int128", "UInt128", "Object"}


def read_polars_column(label: str, series: pl.Series) -> Column:
    """Return `series` as the column named `label`."""
    dtype = series.dtype
    if isinstance(dtype, pl.String):
        return _read_text_column(label, series)
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return replace(_read_text_column(label, series), has_categorical_dtype=True)
    is_extension = hasattr(dtype, "ext_name")
    if is_extension or dtype.is_nested():
        if series.null_count() == len(series):
            return Column(label, "number", np.full(len(series), np.nan))
        if not is_extension:
            raise create_nested_error(label, dtype)
        name, metadata = dtype.ext_name(), dtype.ext_metadata()  # type: ignore[attr-defined]
        return read_extension_column(label, name, metadata, series.ext.storage().to_list)
    if type(dtype).__name__ in _DTYPES_NOT_IN_NUMPY:
        return read_array_column(label, np.fromiter(series.to_list(), object))
    if isinstance(dtype, pl.Time):
        series = series.to_physical().cast(pl.Duration("ns"))
    elif isinstance(dtype, pl.Decimal):
        floats = round_to_decimal_scale(series.cast(pl.Float64).to_numpy(), dtype.scale)
        if floats is not None:
            return Column(label, "number", floats)
    elif series.null_count() and (dtype.is_integer() or isinstance(dtype, pl.Boolean)):
        index = create_value_index(series.is_null().to_numpy())  # nulls would change the dtype
        return Column(label, "number", series.drop_nulls().to_numpy(), index)
    is_zoned = isinstance(dtype, pl.Datetime) and dtype.time_zone is not None
    column = read_array_column(label, series.to_numpy())
    return replace(column, is_zoned=True) if is_zoned else column


def _read_text_column(label: str, series: pl.Series) -> Column:
    """Return `series`, of strings or categories, as the dictionary-encoded column `label`."""
    if len(series) <= MAX_ROWS_FOR_PYTHON_HASHING:
        strings, index = factorize(series.to_list())
        return Column(label, "text", np.array(strings, object), index)
    distinct = series.unique().drop_nulls().cast(pl.String)
    codes = series.cast(pl.Enum(distinct)).to_physical().cast(pl.Int64).fill_null(-1)
    return Column(label, "text", np.array(distinct.to_list(), object), codes.to_numpy())
