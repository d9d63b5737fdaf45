"""Formatting numbers and times with as few digits as keep them within a range.

A printed threshold must split the rows exactly as the true one does. Any value with
`low <= value < high` does so, where `low` and `high` are the nearest feature values on either side.
The functions here therefore round as requested, but add digits until the text is in that range.
"""

import datetime as dt
import math
from fractions import Fraction

import numpy as np

from jaxcart.inputs.columns import FeatureKind
from jaxcart.inputs.floats import to_float64

_EPOCH = dt.datetime(1970, 1, 1)
_DECIMALS_BY_TIME_UNIT = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_MAX_DIGITS = 17  # enough to distinguish any two float64 values


def _choose_format_type(value: float) -> str:
    """Return the format type for `value`: "f" counts decimals, and "g" significant digits."""
    return "f" if value == 0 or 0.1 <= abs(value) < 1e15 else "g"


def format_rounded(value: float, decimals: int | None) -> str:
    """Return `value` rounded to `decimals` decimals, or exactly if `decimals` is None.

    Below 0.1 and from 1e15 on, `decimals` counts significant digits instead.
    """
    if decimals is None:
        return repr(value)
    return f"{value:.{decimals}{_choose_format_type(value)}}"


def format_number_in_range(value: float, low: float, high: float, decimals: int | None) -> str:
    """Return `value` as in `format_rounded`, with more digits if needed to stay in `[low, high)`.

    At each number of digits, `value` is rounded to the nearest, then down, then up.
    """
    if decimals is None or not math.isfinite(value):
        return repr(value)
    format_type = _choose_format_type(value)
    magnitude = 0 if format_type == "f" else math.floor(math.log10(abs(value))) + 1
    with np.errstate(over="ignore", under="ignore"):
        # If the data may be float32, a reader may also parse the text as float32.
        is_float32 = float(np.float32(high)) == high
        for n_digits in range(decimals, max(decimals, _MAX_DIGITS) + 1):
            half_step = float(f"5e{magnitude - n_digits - 1}")
            for candidate in value, value - half_step, value + half_step:
                text = f"{candidate + 0.0:.{n_digits}{format_type}}"
                parsed = float(text)
                if low <= parsed < high and not (is_float32 and np.float32(parsed) == high):
                    return text if parsed else text.removeprefix("-")
    return repr(value)


def find_time_in_range(
    seconds: float, low: float, high: float, kind: FeatureKind
) -> np.datetime64 | np.timedelta64 | None:
    """Return a NumPy time next to `seconds` and in `[low, high)`, or None if there is none.

    Its unit is the coarsest possible, from seconds to nanoseconds. `kind` is "datetime", for which
    `seconds` counts from the Unix epoch, or "duration".
    """
    if not math.isfinite(seconds):
        return None
    for unit, decimals in _DECIMALS_BY_TIME_UNIT.items():
        exact_ticks = Fraction(seconds) * 10**decimals
        for ticks in round(exact_ticks), math.floor(exact_ticks), math.ceil(exact_ticks):
            if abs(ticks) >= 2**63:
                return None
            times = np.array([ticks], f"{'M' if kind == 'datetime' else 'm'}8[{unit}]")
            if low <= to_float64(times)[0] < high:
                return times[0]
    return None


def format_time_in_range(seconds: float, low: float, high: float, kind: FeatureKind) -> str:
    """Return the text of a time next to `seconds` and in `[low, high)`.

    If `kind` is "datetime" it is a date, with a time of day unless that is midnight. A "duration"
    is hours:minutes:seconds. Durations under a minute, and times out of range, are in seconds.
    """
    if kind == "duration" and seconds < 60:
        text = f"{seconds:.9g}"
        return f"{text if low <= float(text) < high else repr(seconds)} s"
    if (time := find_time_in_range(seconds, low, high, kind)) is not None:
        decimals = _DECIMALS_BY_TIME_UNIT[np.datetime_data(time.dtype)[0]]
        integer_seconds, fraction = divmod(int(time.astype(np.int64)), 10**decimals)
        try:
            duration = dt.timedelta(seconds=integer_seconds)
            text = str(_EPOCH + duration if kind == "datetime" else duration)
            return f"{text}.{fraction:0{decimals}}" if fraction else text.removesuffix(" 00:00:00")
        except OverflowError:  # beyond the range of `datetime`
            pass
    return f"{seconds!r} s"


def get_exact_range(value: float) -> tuple[float, float]:
    """Return the range `[low, high)` that contains `value` and no other float."""
    return value, math.nextafter(value, math.inf)
