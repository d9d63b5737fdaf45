"""Reading columns from pyarrow, and from the pandas dtypes that it backs."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, types

from jaxcart.inputs.arrays import read_array_column, read_objects
from jaxcart.inputs.columns import (
    Column,
    create_nested_error,
    create_value_index,
    read_dictionary_column,
)
from jaxcart.inputs.floats import round_to_decimal_scale
from jaxcart.inputs.frames.extensions import read_extension_column

_STRINGS = {pa.string().id, pa.large_string().id, pa.string_view().id}


def read_arrow_column(label: str, values: pa.ChunkedArray) -> Column:
    """Return the Arrow array `values` as the column named `label`."""
    dtype = values.type
    if dtype.id in _STRINGS:
        encoded = values.dictionary_encode().combine_chunks()
        return Column(
            label, "text", encoded.dictionary.to_numpy(False), _get_dictionary_codes(encoded)
        )
    if types.is_dictionary(dtype):
        return _read_dictionary_chunks(label, values)
    if types.is_run_end_encoded(dtype):
        return replace(read_arrow_column(label, compute.run_end_decode(values)), is_converted=True)
    is_extension = isinstance(dtype, pa.BaseExtensionType)
    if is_extension or types.is_nested(dtype):
        if values.null_count == len(values):
            return Column(label, "number", np.full(len(values), np.nan))
        if not is_extension:
            raise create_nested_error(label, dtype)
        storage = pa.chunked_array([chunk.storage for chunk in values.chunks])
        metadata = dtype.__arrow_ext_serialize__() if isinstance(dtype, pa.ExtensionType) else None
        return read_extension_column(label, dtype.extension_name, metadata, storage.to_pylist)
    if types.is_interval(dtype):
        return read_objects(label, values.to_pylist())
    if types.is_time(dtype):
        values = values.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    elif types.is_decimal(dtype):
        floats = round_to_decimal_scale(values.cast(pa.float64()).to_numpy(), dtype.scale)
        if floats is not None:
            return Column(label, "number", floats)
    elif values.null_count and (types.is_integer(dtype) or types.is_boolean(dtype)):
        index = create_value_index(values.is_null().to_numpy())  # nulls would change the dtype
        return Column(label, "number", values.drop_null().to_numpy(), index)
    is_zoned = types.is_timestamp(dtype) and dtype.tz is not None
    column = read_array_column(label, values.to_numpy())
    return replace(column, is_zoned=True) if is_zoned else column


def _read_dictionary_chunks(label: str, values: pa.ChunkedArray) -> Column:
    """Return the dictionary-encoded `values` as the column named `label`.

    Each chunk may have its own dictionary, so the dictionaries are concatenated.
    """
    entries = pa.chunked_array([chunk.dictionary for chunk in values.chunks])
    if types.is_string_view(entries.type):  # view types do not support `take`
        entries = entries.cast(pa.large_string())
    elif types.is_binary_view(entries.type):
        entries = entries.cast(pa.large_binary())
    starts = np.cumsum([0, *map(len, entries.chunks)])
    codes = np.concatenate(list(map(_get_dictionary_codes, values.chunks, starts)))
    column = read_dictionary_column(
        codes, len(entries), lambda used: read_arrow_column(label, entries.take(used))
    )
    if values.type.ordered:
        return replace(column, read_declared_order=lambda: _read_declared_order(label, entries))
    return column


def _read_declared_order(label: str, dictionaries: pa.ChunkedArray) -> Column:
    """Return the longest of the ordered `dictionaries`, as the column named `label`.

    Raises ValueError unless each of the others is a subsequence of it.
    """
    longest = max(dictionaries.chunks, key=len)
    for dictionary in dictionaries.chunks:
        if dictionary.equals(longest):
            continue
        remaining = iter(longest.to_pylist())
        if not all(category in remaining for category in dictionary.to_pylist()):
            raise ValueError(
                f"{label} is ordered, but its chunks declare different orders. Give them one "
                "dictionary, or list the column in categorical_features."
            )
    return read_arrow_column(label, pa.chunked_array([longest]))


def _get_dictionary_codes(encoded: pa.DictionaryArray, start: int = 0) -> NDArray[np.intp]:
    """Return each row's index in the dictionary of `encoded` plus `start`, or -1 for null."""
    indices = encoded.indices
    if indices.null_count:
        indices = indices.cast(pa.int64()).fill_null(-1 - start)
    return indices.to_numpy().astype(np.intp) + start
