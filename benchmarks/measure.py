"""Timing one case in the process that was started for it, and printing tables of times."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

import psutil

Workload = Callable[[], Any]

MIN_TOTAL_SECONDS = 1.5  # short workloads repeat until they have run this long
MAX_REPETITIONS = 2000


@dataclass(frozen=True)
class Comparison:
    """The same work, prepared for jaxcart and for each peer."""

    workload: Workload
    peer_workloads: dict[str, Workload]
    # Of any workload's result. Workloads that do the same work have the same quality.
    compute_quality: Callable[[Any], float]
    # Multiplies the time of a peer that runs an evenly spaced sample of its loop.
    peer_time_scale: float = 1.0


@dataclass(frozen=True)
class Case:
    """A named benchmark, whose data is created only in the process that runs it."""

    name: str
    create_comparison: Callable[[str], Comparison]  # takes the device name
    target_ratios: dict[str, float] = field(default_factory=dict)  # the minimum, by peer


class Measurement(TypedDict):
    """The results of one case. Times are in seconds."""

    cold_time: float
    warm_time: float
    peak_bytes: int
    quality: float
    peers: dict[str, tuple[float, float]]  # the time and quality of each


def time_once(workload: Workload) -> tuple[float, Any]:
    """Return the seconds that one call of `workload` takes, and its result.

    `workload` must not return while asynchronous JAX work is pending.
    """
    start = time.perf_counter()
    result = workload()
    return time.perf_counter() - start, result


def time_fastest(workload: Workload, min_repetitions: int) -> tuple[float, Any]:
    """Return the minimum time of at least `min_repetitions` calls, and the last result."""
    times: list[float] = []
    while len(times) < min_repetitions or (
        sum(times) < MIN_TOTAL_SECONDS and len(times) < MAX_REPETITIONS
    ):
        elapsed, result = time_once(workload)
        times.append(elapsed)
    return min(times), result


def _measure_first_call(workload: Workload) -> tuple[float, int]:
    """Return the time of one call, and the peak bytes that it and the compiler allocate."""
    process, finished = psutil.Process(), threading.Event()

    def get_allocated_bytes() -> int:
        usage = process.memory_info()
        return usage.rss - getattr(usage, "shared", 0)  # without the libraries' code pages

    samples = [get_allocated_bytes()]

    def sample_memory() -> None:
        while not finished.wait(0.01):
            samples.append(get_allocated_bytes())

    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    elapsed, _ = time_once(workload)
    finished.set()
    sampler.join()
    return elapsed, max(samples) - samples[0]


def measure_case(case: Case, device: str, include_peers: bool) -> Measurement:
    """Time the first and later calls of `case` on `device`, and its peers if `include_peers`."""
    comparison = case.create_comparison(device)
    cold_time, peak_bytes = _measure_first_call(comparison.workload)
    warm_time, result = time_fastest(comparison.workload, 1 if cold_time > 20 else 3)
    peers = {}
    for name, workload in comparison.peer_workloads.items() if include_peers else ():
        elapsed, peer_result = time_fastest(workload, 1)
        peer_quality = float(comparison.compute_quality(peer_result))
        peers[name] = elapsed * comparison.peer_time_scale, peer_quality
    return Measurement(
        cold_time=cold_time,
        warm_time=warm_time,
        peak_bytes=peak_bytes,
        quality=float(comparison.compute_quality(result)),
        peers=peers,
    )


def format_seconds(seconds: float) -> str:
    """Return `seconds` to three significant digits, in s or ms."""
    if seconds >= 1000:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_target(ratio: float, target_ratio: float) -> str:
    """Return `target_ratio`, marked if `ratio` misses it, or "" if it is 0."""
    return f"{target_ratio:g}×{' missed' * (ratio < target_ratio)}" if target_ratio else ""


def print_row(cells: list[str]) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(cells: list[str]) -> None:
    """Print the heading of a Markdown table."""
    print_row(cells)
    print_row(["---"] * len(cells))
