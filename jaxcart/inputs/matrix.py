"""One interface to any `X`: an array, a sparse matrix, a data frame or nested lists."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import jax
import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.inputs.arrays import read_array_column
from jaxcart.inputs.columns import RawColumn
from jaxcart.inputs.floats import exceeds_exact_integer_range
from jaxcart.inputs.frames.frame import (
    as_frame,
    format_column_label,
    get_string_names,
    iterate_frame_columns,
    read_numeric_frame,
)
from jaxcart.inputs.sparse_matrices import (
    convert_entries,
    encode_sparse_columns,
    find_colliding_column,
)
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.matrices import HostMatrix, to_canonical_csr
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.runtime.sharding import gather_to_device

# An encoded `X` of shape (n_rows, n_features), in float32 or float64. Missing values are NaN, and
# categorical columns hold category codes. `jaxcart.runtime.matrices` describes the sparse form.
type Matrix = NDArray[np.floating] | sparse.csr_array | jax.Array
# The `X` of a public call: an array, a sparse matrix, a data frame or nested lists.
type MatrixLike = object


class InputMatrix:
    """The `X` of a call, with its shape and column names. Its values are converted on demand."""

    def __init__(self, X: MatrixLike) -> None:
        self._source = source = X if type(X) is np.ndarray else _open_source(X)
        self.names: tuple[str, ...] | None = None  # the column names, if they are strings
        self.labels: tuple[str, ...] | None = None  # other column labels, as text
        self.shape: tuple[int, ...] = source.shape
        if isinstance(source, nw.DataFrame):
            self.names = get_string_names(columns := source.columns)
            self.labels = None if self.names else tuple(map(format_column_label, columns))
        elif source.dtype.names:
            self.names = source.dtype.names
            self.shape += (len(source.dtype.names),)
        if len(self.shape) != 2 or 0 in self.shape:
            raise ValueError(_describe_invalid_shape(self.shape, type(X).__name__))
        if isinstance(source, sparse.csr_array) and source.dtype.kind == "c":
            raise ValueError(f"X has dtype {source.dtype}. Complex data not supported.")

    def to_float_matrix(self) -> Matrix | None:
        """Return all of `X` as one float array, or None if it must be read column by column.

        An array of float32 or float64 is returned without a copy. A sparse `X` stays sparse.
        """
        source = self._source
        if isinstance(source, sparse.csr_array):
            return convert_entries(source)
        if isinstance(source, nw.DataFrame):
            source = read_numeric_frame(source)
        if source is None or isinstance(source, np.ma.MaskedArray):
            return None
        dtype = source.dtype
        if dtype == np.float64 or dtype == np.float32:
            return source
        if not np.can_cast(dtype, np.float64):
            return None
        if (
            dtype.kind in "iu"
            and dtype.itemsize == 8
            and exceeds_exact_integer_range(np.asarray(source))
        ):
            return None
        with use_kernel_settings():
            return source.astype(np.float32 if dtype.itemsize <= 2 else np.float64)

    def check_sparse_float64_lossless(self, ignored: Sequence[int]) -> None:
        """Raise ValueError if `X` is sparse, and float64 merges distinct values of a column.

        The columns in `ignored` are not checked.
        """
        source = self._source
        if not isinstance(source, sparse.csr_array):
            return
        if (feature := find_colliding_column(source, ignored)) is not None:
            column = read_array_column(f"Column {feature} of X", source[:, feature].toarray())
            column.check_float64_lossless(as_categories=False)

    def encode_columns(
        self,
        encode_column: Callable[[RawColumn, int], NDArray[np.float64] | float],
        non_numeric_features: Sequence[int],
    ) -> HostMatrix:
        """Return the float64 matrix of `encode_column(column, feature)`, for each unread column.

        A sparse `X` stays sparse. Only its `non_numeric_features` are passed to `encode_column`,
        without their repeated zeros, and the others keep their values.
        """
        source = self._source
        if isinstance(source, sparse.csr_array):

            def encode_values(feature: int, values: NumpyArray) -> NDArray[np.float64] | float:
                raw = RawColumn(f"Column {feature} of X", values, read_array_column)
                return encode_column(raw, feature)

            return encode_sparse_columns(source, non_numeric_features, encode_values)
        matrix = np.empty(self.shape, order="F")
        for feature, raw in enumerate(self._iterate_columns()):
            matrix[:, feature] = encode_column(raw, feature)
        return matrix

    def _iterate_columns(self) -> Iterator[RawColumn]:
        """Return an iterator over the unread columns of a dense `X`."""
        source = self._source
        names = map(repr, self.names) if self.names else self.labels or range(self.shape[1])
        labels = (f"Column {name} of X" for name in names)
        if isinstance(source, nw.DataFrame):
            return iterate_frame_columns(source, labels)
        fields = source.dtype.names
        arrays = (source[name] for name in fields) if fields else np.asanyarray(source).T
        return map(RawColumn, labels, arrays, repeat(read_array_column))

    def put_on_source_device(self, matrix: HostMatrix) -> Matrix:
        """Return the encoded `matrix` on the device of a JAX `X`, or unchanged for any other."""
        if not isinstance(self._source, jax.Array):
            return matrix
        with use_kernel_settings():
            return jax.device_put(matrix, self._source.sharding)


def take_rows(X: Any, rows: NDArray[np.intp]) -> Any:
    """Return the `rows` of `X`, in the same type of container."""
    if (frame := as_frame(X)) is not None:
        return frame[rows].to_native()
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    if isinstance(X, jax.Array):
        with use_kernel_settings():
            return gather_to_device(X)[rows]
    return (X.tocsr() if sparse.issparse(X) else np.asanyarray(X))[rows]


def _open_source(X: MatrixLike) -> Any:
    """Return `X` as a NumPy array, a JAX array on one device, a CSR array or a narwhals frame."""
    if isinstance(X, jax.core.Tracer):
        raise TypeError("X is being traced by JAX. Under jit or vmap, call model.to_jax() instead.")
    if isinstance(X, jax.Array):
        return gather_to_device(X)
    if isinstance(X, np.ndarray):
        return X if np.ma.isMaskedArray(X) and (X.dtype.names or X.mask.any()) else np.asarray(X)
    if isinstance(X, sparse.sparray | sparse.spmatrix):
        return to_canonical_csr(X) if X.ndim == 2 else X  # the caller rejects other shapes
    frame = as_frame(X)
    return _read_rows(X) if frame is None else frame


def _read_rows(X: Any) -> NDArray[Any]:
    """Return nested lists `X` as an array; of objects if a common dtype may change a value."""
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError(f"The rows of X must have equal lengths: {error}") from None
    if not isinstance(X, list | tuple) or array.ndim != 2 or not array.size:
        return array
    kind = array.dtype.kind
    may_have_changed = exceeds_exact_integer_range(array) if kind == "f" else kind in "SUm"
    return np.array([list(row) for row in X], dtype=object) if may_have_changed else array


def _describe_invalid_shape(shape: tuple[int, ...], type_name: str) -> str:
    """Return the error message for an `X` of type `type_name` whose `shape` is invalid."""
    if len(shape) == 2:
        axis = "sample" if shape[0] == 0 else "feature"
        return f"X has 0 {axis}(s) (shape={shape}) while a minimum of 1 is required."
    if not shape:
        return f"X must be an array or a data frame; got {type_name}. Convert it, or collect it."
    message = f"X must be 2D, of shape (n_rows, n_features); got {type_name} of shape {shape}."
    if len(shape) == 1:
        message += (
            " Reshape your data: X.reshape(-1, 1) if it is one feature, or X.reshape(1, -1) if it"
            " is one row."
        )
    return message
