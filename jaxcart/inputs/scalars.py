"""Reading one Python object as a feature value. Objects are read by type, and never parsed."""

import datetime as dt
import ipaddress
import sys
from decimal import Decimal
from enum import Enum
from numbers import Real
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from jaxcart.inputs.columns import FeatureKind

DAYS_PER_MONTH = 30  # as DuckDB and PostgreSQL compare intervals

_DAY = 86_400 * 10**9
_NANOSECONDS = {
    "years": 12 * DAYS_PER_MONTH * _DAY,
    "months": DAYS_PER_MONTH * _DAY,
    "weeks": 7 * _DAY,
    "days": _DAY,
    "hours": 3600 * 10**9,
    "minutes": 60 * 10**9,
    "seconds": 10**9,
    "milliseconds": 10**6,
    "microseconds": 10**3,
    "nanoseconds": 1,
}
# Types for which `str` is the standard notation, and is equal exactly when the values are equal.
_IDENTIFIER_TYPES = (
    *(UUID, PurePath),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
)
# Types that are a string, a number or a time by themselves.
PRIMITIVE_TYPES = (
    *(str, Real, Decimal, np.bool_),
    *(dt.date, dt.time, dt.timedelta, np.datetime64, np.timedelta64),
)


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT or `pd.NA`, which cannot be compared."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return whether `value` is a `module_name.class_name`, without importing that module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_wrapper_type(cls: type) -> bool:
    """Return whether `unwrap_scalar` may change an instance of `cls`."""
    is_container = hasattr(cls, "shape") or hasattr(cls, "as_py") or cls is bytearray
    return is_container and not issubclass(cls, PRIMITIVE_TYPES)


def unwrap_scalar(value: Any) -> Any:
    """Return the content of a 0-d array, an Arrow scalar or a buffer; any other `value` as is."""
    if value is np.ma.masked:
        return None
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if is_instance(value, "pyarrow", "Scalar"):
        return value.as_py()
    if getattr(value, "shape", None) == () and not isinstance(value, PRIMITIVE_TYPES):
        array = np.asarray(value)
        return array[()] if array.dtype.kind in "mM" else array.item()
    return value


def read_scalar(value: Any) -> tuple[FeatureKind, Any]:
    """Return the kind of `value`, and `value` as a Python string or number, or a NumPy time.

    Raises TypeError for an unsupported type.
    """
    if isinstance(value, str):
        return "text", str.__str__(value)  # the characters, whatever a subclass prints
    if isinstance(value, Decimal):  # databases store integer identifiers as decimals
        return "number", int(value) if value.same_quantum(1) else value
    if isinstance(value, dt.date | np.datetime64):
        return "datetime", _convert_datetime(value)
    if isinstance(value, dt.timedelta | np.timedelta64 | dt.time):
        return "duration", _convert_duration(value)
    if isinstance(value, Real | np.bool_):
        return "number", value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytes):
        return "text", value.decode(errors="surrogateescape")  # keeps distinct values distinct
    if isinstance(value, _IDENTIFIER_TYPES):
        return "text", str(value)
    if isinstance(value, Enum):  # a combination of flags may have no name
        name = value.name or str(value.value)
        return "text", value.value if isinstance(value.value, str) else name
    if is_instance(value, "pandas", "Interval"):
        return "text", _list_interval_spellings(value)[0]
    if (nanoseconds := _count_nanoseconds(value)) is not None:
        return "duration", _create_timedelta(nanoseconds)
    raise TypeError(f"{value!r:.60} has the type {type(value).__name__}")


def list_synonyms(value: Any) -> list[str]:
    """Return the names that the category `value` has after a conversion between libraries."""
    if isinstance(value, UUID):  # polars holds a UUID as its 16 bytes
        return [read_scalar(value.bytes)[1]]
    if isinstance(value, bytes) and len(value) == 16:
        return [str(UUID(bytes=value))]
    return _list_interval_spellings(value)[1:] if is_instance(value, "pandas", "Interval") else []


def _list_interval_spellings(interval: Any) -> list[str]:
    """Return the text of a pandas `interval`, then that of equal ones with other endpoint types.

    pandas converts integer endpoints to floats where a column has a missing value.
    """
    endpoints = interval.left, interval.right
    variants: list[Any] = [endpoints]
    if getattr(interval.left, "tzinfo", None):
        variants = [[endpoint.tz_convert("UTC") for endpoint in endpoints]]
    elif isinstance(interval.left, Real):
        integers = [int(x) if float(x).is_integer() else x for x in endpoints]
        variants += [integers, map(float, endpoints)]
    return [str(type(interval)(*variant, interval.closed)) for variant in variants]


def _convert_datetime(value: Any) -> np.datetime64:
    """Return the date or datetime `value` as a `np.datetime64`, in UTC if it has a time zone."""
    if hasattr(value, "to_numpy"):  # a pandas Timestamp, which has nanoseconds
        return value.to_numpy()
    if getattr(value, "tzinfo", None):
        return np.datetime64(value.replace(tzinfo=None)) - np.timedelta64(value.utcoffset())
    return np.datetime64(value)


def _convert_duration(value: Any) -> np.timedelta64:
    """Return the duration `value` as a `np.timedelta64`. A time of day counts from midnight."""
    if hasattr(value, "to_numpy"):
        return value.to_numpy()
    if isinstance(value, dt.time):
        if value.tzinfo is not None:
            raise TypeError(f"{value} is a time of day with a time zone, and has no date")
        value = dt.datetime.combine(dt.date.min, value) - dt.datetime.min
    if isinstance(value, dt.timedelta):  # np.timedelta64(value) would overflow silently
        return _create_timedelta(value // dt.timedelta.resolution * 1000)
    return value


def _count_nanoseconds(value: Any) -> int | None:
    """Return the nanoseconds in the calendar interval `value`, or None if it is not one.

    An offset to a fixed point, such as the end of the month, has no length, and gives None.
    """
    if is_instance(value, "pyarrow", "MonthDayNano"):
        counts = dict(zip(("months", "days", "nanoseconds"), value))
    elif is_instance(value, "dateutil.relativedelta", "relativedelta"):
        counts = {
            unit: count
            for unit, count in vars(value).items()
            if not unit.startswith("_") and (count if unit.endswith("s") else count is not None)
        }
    elif not is_instance(value, "pandas.tseries.offsets", "BaseOffset") or value.normalize:
        return None
    elif type(value).__name__ == "DateOffset":
        counts = {unit: count * value.n for unit, count in (value.kwds or {"days": 1}).items()}
    elif type(value).__name__ == "Week" and value.weekday is None:
        counts = {"weeks": value.n}
    else:
        try:
            counts = {"nanoseconds": value.nanos}
        except ValueError:
            return None
    if not counts.keys() <= _NANOSECONDS.keys():
        return None
    return round(sum(count * _NANOSECONDS[unit] for unit, count in counts.items()))


def _create_timedelta(nanoseconds: int) -> np.timedelta64:
    """Return `nanoseconds` as a timedelta in microseconds, for their wider range, if exact."""
    count, unit = (nanoseconds, "ns") if nanoseconds % 1000 else (nanoseconds // 1000, "us")
    if abs(count) >= 2**63:
        raise TypeError(f"{nanoseconds / 1e9:g} s is beyond the range of timedelta64[{unit}]")
    return np.timedelta64(count, unit)  # type: ignore[call-overload]
