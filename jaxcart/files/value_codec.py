"""Conversion of Python and NumPy values to and from JSON.

A value of a type that JSON lacks is written as ``{tag: content}``. The bytes of an array are stored
outside the JSON, which holds their offset.
"""

import datetime as dt
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.files.field_checks import check_elements, check_field, raise_field_error
from jaxcart.runtime.arrays import NumpyArray

# What `json` reads and writes. A file may hold any structure, so nothing more is known statically.
type Json = Any


class _ScalarCodec(NamedTuple):
    """The conversion of one Python type to and from the content of its tag."""

    value_type: type
    encode: Callable[[Any], Json]
    decode: Callable[[Json], object]


_COLLECTION_TYPES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_SCALAR_CODECS = {
    "float": _ScalarCodec(float, repr, float),  # only infinities and NaN need the tag
    "bytes": _ScalarCodec(bytes, bytes.hex, bytes.fromhex),
    "date": _ScalarCodec(dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "decimal": _ScalarCodec(Decimal, str, Decimal),
    "fraction": _ScalarCodec(Fraction, Fraction.as_integer_ratio, lambda x: Fraction(x[0], x[1])),
    "range": _ScalarCodec(range, lambda x: (x.start, x.stop, x.step), lambda x: range(*x)),
}
# The dtypes whose bytes are plain data: little-endian booleans, numbers, strings and times.
_RAW_DTYPE = re.compile(r"\|[biu]1|\|S[1-9]\d*|<([iuf][248]|U[1-9]\d*|[mM]8(\[\d*[a-zA-Z]+\])?)")


class SerializationError(TypeError):
    """A value cannot be restored without running code. The message is a noun phrase for it."""


class ValueEncoder:
    """Converts values to JSON, and collects the bytes of their arrays in `buffers`."""

    def __init__(self) -> None:
        self.buffers: list[NDArray[np.uint8]] = []
        self._next_offset = 0

    def encode(self, value: Any) -> Json:
        """Return `value` as JSON. Raises `SerializationError` for an unsupported type.

        Python's own types must match exactly, since a subclass would not be restored.
        """
        value_type = type(value)
        if value is None or value_type in (bool, int, str):
            return value
        if value_type is float and math.isfinite(value):
            return value
        if value_type is list:
            return list(map(self.encode, value))
        if value_type is np.ndarray:
            return {"array": self._encode_array(value)}
        if isinstance(value, np.generic):
            return {"scalar": self._encode_array(np.asarray(value))}
        if value_type in _COLLECTION_TYPES.values():
            return {value_type.__name__: list(map(self.encode, value))}
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        for tag, codec in _SCALAR_CODECS.items():
            if value_type is codec.value_type:
                return {tag: codec.encode(value)}
        if hasattr(value, "__array__") and not isinstance(value, type):  # such as a pandas Index
            return {"array": self._encode_array(np.asarray(value))}
        raise SerializationError(f"a {value_type.__name__}")

    def _encode_array(self, array: NumpyArray) -> dict[str, Json]:
        """Return the content of the tag for `array`, and append its bytes to `buffers`."""
        if array.dtype == object:
            return {"shape": array.shape, "items": list(map(self.encode, array.flat))}
        dtype = array.dtype.newbyteorder("<")
        if not _RAW_DTYPE.fullmatch(dtype.str):
            raise SerializationError(f"an array of {array.dtype}")
        offset = self._next_offset
        self.buffers.append(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8))
        self._next_offset += array.nbytes
        return {"shape": array.shape, "dtype": dtype.str, "offset": offset}


class ValueDecoder:
    """Converts JSON to values, reading arrays from the bytes `buffer`.

    The arrays together may not be larger than `buffer`, so that a small file cannot allocate much
    memory by referring to the same bytes many times.
    """

    def __init__(self, buffer: memoryview) -> None:
        self._buffer, self._unread_size = buffer, len(buffer)
        self._path: list[str | int] = []  # field names and list indices

    @property
    def location(self) -> str:
        """The path of the value that is being decoded, such as "model.estimators_[2]".

        After an exception, it is the path of the value that caused it.
        """
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self._path)
        return "".join(steps).removeprefix(".")

    def decode(self, item: Json) -> Any:
        """Return the value that `item` encodes."""
        if isinstance(item, list):
            return self._decode_items(item)
        if not isinstance(item, dict):
            return item
        check_field("an object's keys", list(item), len(item) == 1, "a single tag")
        return self._decode_tagged(*next(iter(item.items())))

    def _decode_child(self, step: str | int, item: Json) -> Any:
        """Decode `item`, with the field name or list index `step` appended to `location`."""
        self._path.append(step)
        value = self.decode(item)
        self._path.pop()  # skipped by an exception, so that `location` stays at its source
        return value

    def _decode_items(self, items: Iterable[Json]) -> list[Any]:
        """Return the decoded `items`."""
        return [self._decode_child(index, item) for index, item in enumerate(items)]

    def _decode_tagged(self, tag: str, content: Json) -> Any:
        """Return the value that ``{tag: content}`` encodes."""
        if tag == "array":
            return self._decode_array(**content)
        if tag == "scalar":
            return self._decode_array(**content)[()]
        if tag == "dict":
            return dict(self.decode(content))
        if tag in _COLLECTION_TYPES:
            return _COLLECTION_TYPES[tag](self.decode(content))
        if tag in _SCALAR_CODECS:
            return _SCALAR_CODECS[tag].decode(content)
        raise_field_error("the tag", tag, "one that the format defines")

    def _decode_array(
        self, shape: list[int], dtype: str = "", offset: int = 0, items: list[Json] | None = None
    ) -> NumpyArray:
        """Return a new array of `shape`: of the objects `items`, or of `dtype` from `offset`."""
        is_shape = all(type(length) is int and length >= 0 for length in shape)
        check_field("shape", shape, is_shape, "a list of non-negative integers")
        if items is not None:
            self._path.append("flat")
            objects = self._decode_items(items)
            self._path.pop()
            return np.fromiter(objects, object).reshape(shape)
        if not _RAW_DTYPE.fullmatch(dtype):
            raise_field_error("dtype", dtype, "a little-endian bool, number, string or time")
        stored_dtype = np.dtype(dtype)
        size = math.prod(shape) * stored_dtype.itemsize
        if size > self._unread_size:
            expected = f"at most {self._unread_size}, the file's unread bytes"
            raise_field_error(f"the size in bytes for shape {shape}", size, expected)
        self._unread_size -= size
        max_offset = len(self._buffer) - size
        if not 0 <= offset <= max_offset:
            raise_field_error("offset", offset, f"in [0, {max_offset}]")
        raw = np.frombuffer(self._buffer, np.uint8, size, offset)
        if stored_dtype.kind == "b":
            check_elements("bytes", raw, raw <= 1, "0 or 1 in a bool array")
        if stored_dtype.kind == "U":
            code_points = raw.view("<u4")
            is_unicode = code_points <= sys.maxunicode
            check_elements("code points", code_points, is_unicode, f"at most {sys.maxunicode}")
        return raw.view(stored_dtype).astype(stored_dtype.newbyteorder("=")).reshape(shape)
