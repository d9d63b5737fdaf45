"""The byte layout of a model file: a header, a JSON document, raw arrays and a checksum."""

import json
import os
import shutil
import struct
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jaxcart.files.field_checks import check_field
from jaxcart.files.value_codec import Json
from jaxcart.migration import FORMAT_VERSION

MAGIC = b"\x89JAXCART"

_HEADER = struct.Struct("<8sIQQ")  # magic, format version, size of the JSON, size of the arrays
_CHECKSUM = struct.Struct("<I")  # CRC-32 of all that precedes it


class FormatError(ValueError):
    """A file is not a complete container. The message continues a sentence after its path."""


def write_container(path: Path, document: Json, buffers: Sequence[NDArray[np.uint8]]) -> None:
    """Write `document` and the arrays' `buffers` to `path`, atomically.

    They go to a temporary file in the same directory, which replaces `path` once it is on disk. An
    existing file's permissions are kept.
    """
    path = path.resolve()  # replace the target of a symbolic link, and not the link
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot save to {path}: it is not a regular file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no directory {path.parent}.")
    text = json.dumps(document, allow_nan=False, separators=(",", ":")).encode("ascii")
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, len(text), sum(map(len, buffers)))
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            checksum = 0
            for part in memoryview(header), memoryview(text), *(buffer.data for buffer in buffers):
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(_CHECKSUM.pack(checksum))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_container(path: Path) -> tuple[int, Json, memoryview]:
    """Return the format version, the document and the bytes of the arrays in the file `path`.

    Raises `FormatError` if the file is of another type, too new, truncated or damaged.
    """
    with path.open("rb", buffering=0) as file:
        header = file.read(_HEADER.size)
        if not header or not header.startswith(MAGIC[: len(header)]):
            raise FormatError("is not a jaxcart model file" if header else "is empty")
        if len(header) < _HEADER.size:
            raise FormatError(
                f"is truncated: it has {len(header)} bytes, and the header alone has {_HEADER.size}"
            )
        _, version, text_size, arrays_size = _HEADER.unpack(header)
        if version > FORMAT_VERSION:
            raise FormatError(
                f"has format version {version}, which is newer than this jaxcart reads (up to "
                f"{FORMAT_VERSION}). Upgrade jaxcart"
            )
        body = memoryview(file.readall())
    content_size = text_size + arrays_size
    size, expected_size = _HEADER.size + len(body), _HEADER.size + content_size + _CHECKSUM.size
    if size != expected_size:
        problem = "truncated" if size < expected_size else "damaged"
        raise FormatError(f"is {problem}: it has {size:,} bytes and should have {expected_size:,}")
    (expected_checksum,) = _CHECKSUM.unpack(body[content_size:])
    checksum = zlib.crc32(body[:content_size], zlib.crc32(header))
    if checksum != expected_checksum:
        raise FormatError(
            f"is damaged: its checksum is {checksum:08x} and should be {expected_checksum:08x}"
        )
    check_field("the format version", version, version > 0, "positive")
    return version, json.loads(bytes(body[:text_size])), body[text_size:content_size]
