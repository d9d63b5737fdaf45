"""Reading `y` as shape (n_rows, n_outputs): numbers for a regressor, labels for a classifier."""

from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from jaxcart.inputs.arrays import factorize, read_array_column
from jaxcart.inputs.floats import exceeds_exact_integer_range
from jaxcart.inputs.scalars import is_missing


def read_targets(y: ArrayLike, n_rows: int) -> NDArray[np.float64]:
    """Return `y` as finite float64 targets of shape (`n_rows`, n_outputs)."""
    return to_finite_floats(_read_2d_targets(y, n_rows), "y")


def read_labels(y: ArrayLike, n_rows: int) -> tuple[tuple[NDArray[Any], ...], NDArray[np.intp]]:
    """Return each output's sorted classes in `y`, and the (`n_rows`, n_outputs) class indices."""
    labels = _restore_label_values(y, _read_2d_targets(y, n_rows))
    codes = np.empty(labels.shape, np.intp)
    classes = []
    for output, column in enumerate(labels.T):
        encode = _encode_objects if column.dtype.kind in "OT" else _encode_values
        distinct, codes[:, output] = encode(column)
        _check_classes(distinct)
        classes.append(distinct)
    return tuple(classes), codes


def to_finite_floats(values: NDArray[Any], name: str) -> NDArray[np.float64]:
    """Return `values` as float64. Raises ValueError, naming `name`, unless all are finite."""
    if values.dtype != np.float64:
        column = read_array_column(name, values.ravel())
        if column.kind != "number":
            raise ValueError(f"{name} must hold numbers, but holds {column.kind} values.")
        values = column.to_numbers().reshape(values.shape)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        first = tuple(np.argwhere(~is_finite)[0])
        problem = "NaN or a missing value" if np.isnan(values[first]) else "infinity"
        raise ValueError(f"Input {name} contains {problem}, first in row {first[0]}.")
    return values


def as_array(values: object, name: str) -> NDArray[Any]:
    """Return `values`, the argument `name`, as a NumPy array.

    Raises ValueError for missing values that the conversion would hide: masked entries, and NaN
    among strings.
    """
    if type(values) is np.ndarray:
        return values
    if sparse.issparse(values):
        raise TypeError(f"{name} is sparse; pass {name}.toarray().")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise ValueError(f"Input {name} contains a masked value.")
    if array.dtype.kind == "U" and any(map(is_missing, set(np.array(values, object).flat))):
        raise ValueError(f"Input {name} contains NaN among its strings.")
    return array


def _read_2d_targets(y: ArrayLike | None, n_rows: int) -> NDArray[Any]:
    """Return `y` as a NumPy array of shape (`n_rows`, n_outputs)."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    y = as_array(y, "y")
    if y.ndim not in (1, 2) or y.shape[1:] == (0,):
        raise ValueError(f"y must have shape (n_rows,) or (n_rows, n_outputs); got {y.shape}.")
    if len(y) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but y has {len(y)}.")
    return y.reshape(n_rows, -1)


def _restore_label_values(y: Any, labels: NDArray[Any]) -> NDArray[Any]:
    """Return `labels`, the NumPy conversion of `y`, or an object array if that changed a value.

    One dtype for all of `y` can round large integers, turn numbers into strings, or drop time
    zones.
    """
    if isinstance(y, np.ndarray):
        return labels
    may_be_rounded = labels.dtype.kind == "f" and exceeds_exact_integer_range(labels)
    if isinstance(y, list | tuple):
        if not (may_be_rounded or labels.dtype.kind in "SU"):
            return labels
        objects = np.array(y, object).reshape(labels.shape)
        return labels if labels.tolist() == objects.tolist() else objects
    frame = nw.from_native(y, eager_only=True, allow_series=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.Series):
        return labels
    columns = [frame] if isinstance(frame, nw.Series) else list(frame.iter_columns())
    is_zoned = labels.dtype.kind == "M" and any(getattr(c.dtype, "time_zone", 0) for c in columns)
    are_numbers = all(c.dtype.is_numeric() or c.dtype == nw.Boolean for c in columns)
    is_mixed = not are_numbers and len({column.dtype for column in columns}) > 1
    if not (may_be_rounded or is_zoned or (is_mixed and labels.dtype != object)):
        return labels
    return np.stack([np.fromiter(column.to_list(), object) for column in columns], axis=1)


def _encode_values(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the sorted distinct `labels`, and each row's index among them."""
    if labels.dtype.kind == "i" and labels.min() >= 0 and labels.max() < len(labels):
        is_class = np.bincount(labels) > 0  # a fifth of the time of hashing and searching
        return np.flatnonzero(is_class).astype(labels.dtype), (is_class.cumsum() - 1)[labels]
    classes = np.unique(labels)
    return classes, np.searchsorted(classes, labels)


def _encode_objects(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the sorted distinct `labels` of an object array, and each row's index among them.

    Comparing objects is slow, so the rows are hashed, and only the distinct labels are sorted.
    """
    try:
        distinct, index = factorize(labels.tolist())
        classes, codes = np.unique(np.fromiter(distinct, object), return_inverse=True)
    except TypeError as error:
        raise ValueError(
            f"Unknown label type: y must hold strings or integers ({error})."
        ) from None
    if index.min() < 0:
        raise ValueError(f"Input y contains a missing value, first in row {index.argmin()}.")
    # Use a numeric dtype if it represents every label exactly.
    if isinstance(classes[0], int | float | np.number | np.bool_):
        original = [x.item() if isinstance(x, np.generic) else x for x in classes]
        if (numbers := np.array(classes.tolist())).tolist() == original:
            classes = numbers
        elif any(isinstance(label, float) and not label.is_integer() for label in original):
            _check_classes(numbers)
    return classes, codes[index]


def _check_classes(classes: NDArray[Any]) -> None:
    """Raise ValueError if `classes` holds a missing value, an infinity or a non-integer number."""
    if classes.dtype.kind == "V" and np.can_cast(classes.dtype, np.float64):  # such as bfloat16
        classes = classes.astype(np.float64)
    kind = classes.dtype.kind
    if kind in "fc":
        floats = np.asarray(classes.real)
        if not np.isfinite(floats).all():
            raise ValueError("Input y contains NaN, a missing value or infinity.")
        if kind == "c" or (floats % 1).any():
            raise ValueError(
                f"Unknown label type: continuous. y holds {classes[np.argmax(floats % 1)]}, and a "
                "classifier needs discrete classes: use a regressor, or convert y to labels."
            )
    if kind in "mM" and np.isnat(classes).any():
        raise ValueError("Input y contains a missing value (NaT).")
