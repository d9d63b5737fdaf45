"""Converting numbers, datetimes and durations to float64, and detecting loss of precision."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxcart.runtime.matrices import HostMatrix, count_stored_nans

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude

_UNITS = ("s", "ms", "us", "ns", "ps", "fs", "as")  # each a thousandth of the one before


def to_float64(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return `values` as float64: durations in seconds, and datetimes in seconds since 1970."""
    if values.dtype.kind not in "mM":
        with np.errstate(over="ignore"):
            return values.astype(np.float64, copy=False)
    unit, _ = np.datetime_data(values.dtype)
    if unit not in _UNITS:
        unit = "s"
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    per_second = count_ticks_per_second(unit)
    # Integer seconds and their fraction are converted separately, so that a time rounds to the
    # same float64 from every unit.
    fraction = np.fmod(ticks, per_second)
    seconds = (ticks - fraction) // per_second + fraction / per_second
    seconds[np.isnat(values)] = np.nan
    return seconds


def count_ticks_per_second(unit: str) -> int:
    """Return how many of the NumPy time `unit`, "s" or finer, make one second."""
    return 1000 ** _UNITS.index(unit)


@cache
def is_narrow_float(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is a float type with fewer bits than float64, bfloat16 included."""
    return dtype.itemsize < 8 and jax.dtypes.issubdtype(dtype, np.floating)


def round_floats(values: Sequence[Any], dtype: str) -> list[float]:
    """Return `values` rounded to the float type named `dtype`, with inf where they overflow."""
    largest = 2**1023  # float() raises for a Python integer beyond float64
    clipped = [max(-largest, min(v, largest)) if isinstance(v, int) else v for v in values]
    with np.errstate(all="ignore"):
        return np.array(clipped, np.float64).astype(dtype).astype(np.float64).tolist()


def find_rounding_ranges(values: Sequence[float], dtype: str) -> list[tuple[float, float]]:
    """Return, for each of `values`, the minimum and maximum float64 that round to it in `dtype`.

    The range of a value that `dtype` cannot represent is that value alone.
    """
    magnitudes = np.abs(np.array(values, np.float64))
    bounds = []
    for limit in 0.0, np.inf:  # bisect the bit patterns, which are ordered like the magnitudes
        inside, outside = magnitudes.view(np.int64), np.full(len(values), limit).view(np.int64)
        for _ in range(64):
            middle = inside + (outside - inside) // 2
            is_inside = round_floats(middle.view(np.float64).tolist(), dtype) == magnitudes
            inside, outside = np.where(is_inside, [middle, outside], [inside, middle])
        bounds.append(inside.view(np.float64).tolist())
    return [
        (low, high) if value > 0 else (-high, -low if value else high)
        for value, low, high in zip(values, *bounds)
    ]


def is_integer_or_infinite(value: float) -> bool:
    """Return whether `value` is infinite, or an integer in the exact range of float64."""
    return math.isinf(value) or (value.is_integer() and abs(value) <= MAX_EXACT_INTEGER)


def find_missing_columns(matrix: HostMatrix) -> tuple[int, ...]:
    """Return the indices of the all-NaN columns of `matrix`.

    Rows are scanned in growing blocks, so a column with a value in the first row costs one element.
    """
    if isinstance(matrix, sparse.csr_array):
        return tuple(np.flatnonzero(count_stored_nans(matrix) == matrix.shape[0]).tolist())
    columns, start = np.flatnonzero(np.isnan(matrix[0])), 1
    while len(columns) and start < len(matrix):
        stop = start + min(8 * start, 4096)
        columns, start = columns[np.isnan(matrix[start:stop, columns]).all(axis=0)], stop
    return tuple(columns.tolist())


def exceeds_exact_integer_range(values: NDArray[Any]) -> bool:
    """Return whether any of `values` is so large that consecutive integers may be one float64."""
    highest = np.fmax.reduce(values, axis=None, initial=0)
    lowest = np.fmin.reduce(values, axis=None, initial=0)
    return max(float(highest), -float(lowest)) >= MAX_EXACT_INTEGER


def find_float64_collision(values: NDArray[Any]) -> tuple[Any, Any] | None:
    """Return two distinct elements of `values` that are equal in float64, or None if none are."""
    kind = values.dtype.kind
    if (kind in "bfV" and values.itemsize <= 8) or (
        kind in "iu" and not exceeds_exact_integer_range(values)
    ):
        return None
    if kind == "O":  # comparing objects is slow, and sorting by float keeps collisions adjacent
        ordered = values[to_float64(values).argsort()]
    elif kind in "mM":  # NumPy sorts integers ten times as fast
        ordered = np.sort(values.astype(np.int64)).astype(values.dtype)
    else:
        ordered = np.sort(values)
    floats = to_float64(ordered)
    collisions = np.flatnonzero((floats[1:] == floats[:-1]) & (ordered[1:] != ordered[:-1]))
    return tuple(sorted(ordered[collisions[0] : collisions[0] + 2])) if len(collisions) else None


def round_to_decimal_scale(
    approximations: NDArray[np.float64], scale: int
) -> NDArray[np.float64] | None:
    """Return the nearest floats to decimals with `scale` digits after the point.

    `approximations` are those decimals as cast by Arrow or polars, which can be a few units in the
    last place off. Returns None if a decimal has over 14 digits, since it then cannot be recovered
    from its approximation.
    """
    if not 0 <= scale <= 22:  # no other power of ten is exact in float64
        return None
    digits = np.rint(approximations * 10.0**scale)
    return None if (np.abs(digits) >= 1e14).any() else digits / 10.0**scale
