"""The cache directory: one file for each compiled program.

No failure here is fatal. It is logged, and the caller compiles the program instead.
"""

import hashlib
import logging
import os
import re
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

MAX_BYTES = 2**29  # several hundred growth kernels
MAX_FILES = 2000  # each write lists the whole directory

_ENTRY_FILE = re.compile(r"[0-9a-f]{64}\.v2\.(kernel|\w+\.partial)")
# Entries of jaxcart 0.2.0 and earlier, some of which hold column names and categories.
_LEGACY_FILE = re.compile(r"[0-9a-f]{64}\.(kernel|\w+\.partial)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger("jaxcart")


def get_cache_directory() -> Path | None:
    """Return the cache directory, creating it if necessary.

    Returns None if `JAXCART_CACHE_DIR` is empty, or the directory is unavailable or not private.
    """
    configured_path = os.environ.get("JAXCART_CACHE_DIR")
    if configured_path == "":
        return None
    try:
        if configured_path is None:
            directory = platformdirs.user_cache_path("jaxcart", appauthor=False)
        else:
            directory = Path(configured_path).expanduser().absolute()
        if not directory.is_absolute():  # "~/.cache", if the user has no home directory
            return None
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(directory, directory.stat()):
            _delete_legacy_entries(directory)
            return directory
        _log_unsafe_directory(directory)
    except (OSError, RuntimeError, KeyError) as error:
        logger.info("The kernel cache directory is unavailable: %s", error)
    return None


def _is_private(path: Path, status: os.stat_result) -> bool:
    """Return whether only this user can write to `path`, whose metadata is `status`.

    An entry holds machine code and a pickle, so loading another user's would run their code.
    """
    if os.name == "nt":  # Windows has no mode bits, and denies other users access to a profile
        return path.resolve().is_relative_to(Path.home().resolve())
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _log_unsafe_directory(directory: Path) -> None:
    """Log, once per process, that `directory` is not used because it is not private."""
    logger.warning(
        "jaxcart does not cache compiled kernels in %s, since other users can write to it. "
        "Set JAXCART_CACHE_DIR to a directory that only you can write to (chmod 700).",
        directory,
    )


@cache
def _delete_legacy_entries(directory: Path) -> None:
    """Delete the files in `directory` that match `_LEGACY_FILE`, once per process."""
    try:
        for name in filter(_LEGACY_FILE.fullmatch, os.listdir(directory)):
            (directory / name).unlink(missing_ok=True)
    except OSError as error:
        logger.warning(
            "%s has entries of an earlier jaxcart, which may hold column names and categories, and "
            "they could not be deleted: %s",
            directory,
            error,
        )


def _compute_checksum(key: str, payload: bytes) -> bytes:
    """Return a digest of `payload` that includes `key`, so that a renamed entry is invalid."""
    return hashlib.sha256(key.encode() + payload).digest()


def read_entry(directory: Path, key: str) -> bytes | None:
    """Return the payload for `key` in `directory`. None if it is absent, corrupt or not private."""
    path = directory / f"{key}.v2.kernel"
    try:
        with path.open("rb") as file:
            # Check the open file, since the directory may have been replaced after its own check.
            if not _is_private(path, os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(key, payload):
        logger.info("The kernel cache entry %s has a wrong checksum.", path)
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by modification time
    return payload


def write_entry(directory: Path, key: str, payload: bytes) -> None:
    """Store `payload` under `key` in `directory` atomically, and evict entries over the limits."""
    try:
        descriptor, temporary_path = tempfile.mkstemp(".partial", f"{key}.v2.", directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_compute_checksum(key, payload) + payload)
            os.replace(temporary_path, directory / f"{key}.v2.kernel")
        finally:
            Path(temporary_path).unlink(missing_ok=True)
        _evict_entries(directory)
    except OSError as error:
        logger.info("A compiled kernel could not be written to %s: %s", directory, error)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries in `directory` beyond `MAX_BYTES` or `MAX_FILES`."""
    files = []
    for path in directory.iterdir():
        if _ENTRY_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another process may have evicted it
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for index, (_, size, path) in enumerate(sorted(files, reverse=True)):
        total_bytes += size
        if total_bytes > MAX_BYTES or index >= MAX_FILES:
            path.unlink(missing_ok=True)
