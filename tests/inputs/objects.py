"""Columns of objects and extension types."""

import datetime as dt
from enum import Enum
from uuid import UUID

import pandas as pd
import pyarrow as pa


class Size(Enum):
    SMALL, LARGE = 1, 2


class Colour(Enum):
    RED, BLUE = "red", "blue"


UUIDS = [UUID(int=1), UUID(int=2**127)]


def make_format_2_frame():
    """Return the frame that jaxcart 0.2.0 fitted saved/objects.jaxcart on. Never refit it."""
    zone = dt.timezone(dt.timedelta(hours=9))
    arrow_columns = {
        "arrow_interval": pa.array([pa.MonthDayNano([0, days, 0]) for days in (1, 2)] + [None]),
        "arrow_uuid": pa.array([*(value.bytes for value in UUIDS), None], pa.uuid()),
        "json": pa.array(["[]", "{}", None], pa.json_()),
    }
    return pd.DataFrame(
        {
            "tuple": [(1, 2), (3,), None],
            "enum": [Size.LARGE, Size.SMALL, None],
            "bytes": [b"\xff", b"a", None],
            "interval": pd.cut([1, 7, 20], [0, 5, 9]),
            "offset": [pd.DateOffset(days=1), pd.DateOffset(days=2), None],
            "clock": [dt.time(0, tzinfo=zone), dt.time(0, 0, 1, tzinfo=zone), None],
            "mixed": [dt.datetime(1970, 1, 1), dt.datetime(1970, 1, 1, 9, 0, 1, tzinfo=zone), None],
            **{name: pd.arrays.ArrowExtensionArray(x) for name, x in arrow_columns.items()},
        }
    )
