"""Reading columns from pandas."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxcart.inputs.arrays import read_array_column, read_period_column
from jaxcart.inputs.columns import Column, create_value_index, read_dictionary_column

_NULLABLE = pd.arrays.IntegerArray | pd.arrays.BooleanArray


def read_pandas_column(label: str, series: pd.Series | pd.Index) -> Column:
    """Return `series`, a Series or an Index, as the column named `label`."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return read_array_column(label, series.values)
    values = series.array
    if isinstance(dtype, pd.ArrowDtype) or isinstance(values, pd.arrays.ArrowStringArray):
        from jaxcart.inputs.frames.from_arrow import read_arrow_column

        return read_arrow_column(label, values.__arrow_array__())
    if isinstance(dtype, pd.CategoricalDtype):
        entries = dtype.categories
        column = read_dictionary_column(
            values.codes, len(entries), lambda used: read_pandas_column(label, entries.take(used))
        )
        if dtype.ordered:
            return replace(column, read_declared_order=lambda: read_pandas_column(label, entries))
        return column
    if isinstance(dtype, pd.DatetimeTZDtype):
        return replace(read_array_column(label, values.tz_convert(None).to_numpy()), is_zoned=True)
    if isinstance(dtype, pd.PeriodDtype):
        return read_period_column(label, values)
    if isinstance(values, _NULLABLE):
        non_missing = values.dropna().to_numpy(dtype.numpy_dtype)
        index = create_value_index(values.isna()) if len(non_missing) < len(values) else None
        return Column(label, "number", non_missing, index)
    if dtype.kind != "O":
        float_dtype = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", float))
        return read_array_column(label, values.to_numpy(float_dtype if dtype.kind == "f" else None))
    try:
        index, distinct = values.factorize()  # so that Python sees each value only once
    except TypeError:  # a value is not hashable
        return read_array_column(label, np.asarray(values, object))
    if isinstance(dtype, pd.StringDtype) or not len(distinct):
        return Column(label, "text", np.asarray(distinct), index)
    if getattr(distinct[0], "tzinfo", None):  # datetimes that compare equal may be an hour apart
        return read_array_column(label, np.asarray(values))
    return read_array_column(label, np.asarray(distinct, object)).select_rows(index)
