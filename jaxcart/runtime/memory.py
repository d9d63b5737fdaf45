"""Measuring free memory, so that work which cannot fit is rejected before it starts."""

import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from jaxcart.runtime.devices import Device

MIN_CHECKED_BYTES = 2**26  # smaller requests do not justify the time to query the system
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# By controller name, which is empty in cgroup v2.
_CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def require_memory(n_bytes: float, purpose: str, device: Device | None = None) -> None:
    """Raise `MemoryError` unless `n_bytes` are free on `device`, or on the host if that is None.

    `purpose` is the subject of the error message, such as "a result of shape (3, 4)".
    """
    if n_bytes < MIN_CHECKED_BYTES:
        return
    free_bytes = get_free_memory(device)
    if free_bytes is not None and n_bytes > free_bytes:
        location = "" if device is None else f" on {device}"
        raise MemoryError(
            f"{purpose[0].upper()}{purpose[1:]} needs about {n_bytes / 2**30:.2f} GiB of memory, "
            f"and {max(free_bytes, 0) / 2**30:.2f} GiB is free{location}."
        )


def count_tasks_within_memory(
    max_tasks: int, task_bytes: float, shared_bytes: float, purpose: str
) -> int:
    """Return how many concurrent tasks, up to `max_tasks`, fit in the host's memory.

    Each task needs `task_bytes`, and all share another `shared_bytes`. Raises `MemoryError` about
    `purpose` if a single task does not fit.
    """
    if shared_bytes + max_tasks * task_bytes < MIN_CHECKED_BYTES:
        return max_tasks
    require_memory(shared_bytes + task_bytes, purpose)
    return max(1, min(max_tasks, int((_get_free_host_memory() - shared_bytes) // task_bytes)))


def release_freed_memory() -> None:
    """Return freed heap pages to the system. glibc retains those of the compiler's threads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_free_memory(device: Device | None = None) -> int | None:
    """Return the free bytes on `device`, or on the host. None if `device` reports no limit."""
    stats = (device is not None and device.memory_stats()) or {}
    if stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    is_host = device is None or (not stats and device.platform == "cpu")
    return _get_free_host_memory() if is_host else None


def _get_free_host_memory() -> int:
    """Return the bytes that this process can allocate, given its resource and cgroup limits."""
    process, free_bytes = psutil.Process(), [psutil.virtual_memory().available]
    usage = process.memory_info()
    if psutil.LINUX:
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used_bytes)
        free_bytes += [limit - usage.rss for limit in _read_cgroup_limits()]
    return min(free_bytes)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroups (v1 or v2) and of their ancestors."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if (file_name := _CGROUP_LIMIT_FILES.get(controller)) is None:
            continue
        process_group = Path(path.lstrip("/"))
        for group in process_group, *process_group.parents:
            file = CGROUP_DIRECTORY / controller / group / file_name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                yield int(text)
