"""Reading the names, the columns or all the numbers of a pandas, polars or pyarrow frame."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from jaxcart.inputs.columns import RawColumn
from jaxcart.inputs.floats import exceeds_exact_integer_range

# The dtypes that one array can hold, with the names that NumPy and narwhals share.
_NUMBERS = {"float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}
_NUMBERS |= {"bool", "boolean"}


def as_frame(X: object) -> nw.DataFrame[Any] | None:
    """Return `X` as a narwhals frame, or None if it is not a data frame."""
    pyarrow = nw.dependencies.get_pyarrow()
    if pyarrow and isinstance(X, pyarrow.RecordBatch):
        X = pyarrow.Table.from_batches([X])
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def get_string_names(names: list[Any]) -> tuple[str, ...] | None:
    """Return `names` if all are strings, or None if none is. scikit-learn has the same rule."""
    are_strings = {isinstance(name, str) for name in names}
    if len(are_strings) > 1:
        raise TypeError(
            "Some column names of X are strings and some are not. Convert them, for example with "
            "X.columns = X.columns.astype(str)."
        )
    return tuple(map(str, names)) if True in are_strings else None


def format_column_label(label: object) -> str:
    """Return the column `label` as text, such that equal labels give the same text."""
    if isinstance(label, tuple):  # of a MultiIndex
        return f"({', '.join(map(format_column_label, label))})"
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


def read_numeric_frame(frame: nw.DataFrame[Any]) -> NDArray[Any] | None:
    """Return `frame` as one array, or None if it holds non-numbers or values that would round."""
    dtypes = _get_dtype_names(frame)
    if not dtypes <= _NUMBERS:
        return None
    if frame.implementation.is_pandas_like():  # by default, bools and nulls give an object array
        dtype = np.float32 if dtypes == {"float32"} else np.float64
        matrix = frame.to_native().to_numpy(dtype, na_value=np.nan)
    else:
        matrix = frame.to_numpy()
    if matrix.dtype == object or ("int64" in dtypes and exceeds_exact_integer_range(matrix)):
        return None
    return matrix


def _get_dtype_names(frame: nw.DataFrame[Any]) -> set[str]:
    """Return the lower-case names of the distinct dtypes of `frame`."""
    if not frame.implementation.is_pandas_like():
        return {type(dtype).__name__.lower() for dtype in frame.schema.dtypes()}
    # narwhals takes 15 µs for each pandas column, which is most of the time of a small call.
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in frame.to_native().dtypes.tolist()]
    distinct = {dtype if isinstance(dtype, np.dtype) else np.dtype(object) for dtype in dtypes}
    return {dtype.name for dtype in distinct}


def iterate_frame_columns(frame: nw.DataFrame[Any], labels: Iterable[str]) -> Iterator[RawColumn]:
    """Return an iterator over the unread columns of `frame`, named by `labels`.

    Each library has its own reader, since narwhals costs 0.1 to 0.7 ms per column, however short.
    The readers are imported on demand, because the libraries are optional.
    """
    native = frame.to_native()
    if frame.implementation.is_polars():
        from jaxcart.inputs.frames.from_polars import read_polars_column

        return map(RawColumn, labels, native.get_columns(), repeat(read_polars_column))
    if frame.implementation.is_pyarrow():
        from jaxcart.inputs.frames.from_arrow import read_arrow_column

        return map(RawColumn, labels, native.columns, repeat(read_arrow_column))
    from jaxcart.inputs.frames.from_pandas import read_pandas_column

    return map(
        RawColumn, labels, (series for _, series in native.items()), repeat(read_pandas_column)
    )
