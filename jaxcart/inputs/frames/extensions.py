"""Reading columns of Arrow extension types, from pyarrow or from polars."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from uuid import UUID

import numpy as np

from jaxcart.inputs.arrays import read_objects, read_period_column
from jaxcart.inputs.columns import Column


def read_extension_column(
    label: str, name: str, metadata: str | bytes | None, list_storage: Callable[[], list[Any]]
) -> Column:
    """Read a column of the extension type `name`, whose parameters are in `metadata`.

    `list_storage` returns the values of the storage type. Raises TypeError for an unknown `name`,
    since the meaning of those values is then unknown.
    """
    if name == "arrow.bool8":
        flags = [value if value is None else value != 0 for value in list_storage()]
        return replace(read_objects(label, flags), is_converted=True)
    if name == "arrow.uuid":
        return read_objects(label, [value and UUID(bytes=value) for value in list_storage()])
    if name not in ("pandas.period", "pandas.interval"):
        raise TypeError(
            f"{label} has the extension type {name!r}. Convert it to numbers, times or strings, "
            "or drop it."
        )
    import pandas as pd

    parameters = json.loads(metadata or "{}")
    if name == "pandas.period":
        ordinals = [pd.NaT.value if value is None else value for value in list_storage()]
        periods = pd.PeriodIndex.from_ordinals(np.array(ordinals), freq=parameters["freq"])
        return read_period_column(label, periods.array)
    intervals = pd.arrays.IntervalArray.from_tuples(
        [value and (value["left"], value["right"]) for value in list_storage()],
        parameters["closed"],
    )
    return read_objects(label, list(intervals))
