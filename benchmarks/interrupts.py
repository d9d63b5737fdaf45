"""Measure how soon long fits respond to Ctrl-C: ``python -m benchmarks.interrupts``."""

import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxcart
from benchmarks.measure import format_seconds, print_heading, print_row

SIGNAL_DELAY = 10  # seconds into the fit
POLL_INTERVAL = 0.1


def measure_interrupt(fit: Callable[[Any, Any], object], X: Any, y: Any) -> list[float]:
    """Return the seconds from SIGINT until ``fit(X, y)`` raises, and until the process is idle."""
    main_thread = threading.main_thread().ident
    timer = threading.Timer(SIGNAL_DELAY, signal.pthread_kill, [main_thread, signal.SIGINT])
    signal_time = time.perf_counter() + SIGNAL_DELAY
    timer.start()
    try:
        fit(X, y)
    except KeyboardInterrupt:
        raise_delay = time.perf_counter() - signal_time
    else:
        timer.cancel()
        raise RuntimeError(f"{fit} finished in under SIGNAL_DELAY={SIGNAL_DELAY} seconds.")
    cpu_time = -np.inf
    while time.process_time() - cpu_time > POLL_INTERVAL / 10:
        cpu_time = time.process_time()
        time.sleep(POLL_INTERVAL)
    return [raise_delay, time.perf_counter() - signal_time - POLL_INTERVAL]


def main() -> None:
    generator = np.random.default_rng(0)
    X, y = generator.normal(size=(2_000_000, 20)), generator.normal(size=2_000_000)
    categorical = generator.integers(12, size=(100_000, 6)), y[:100_000]
    options: Any = {"criterion": "absolute_error", "categorical_features": list(range(6))}
    cases = {
        "a tree, absolute error, categories": (
            jaxcart.DecisionTreeRegressor(**options).fit,
            *categorical,
        ),
        "a forest of those": (jaxcart.RandomForestRegressor(**options).fit, *categorical),
        "a tree, 2,000,000 × 20": (jaxcart.DecisionTreeRegressor().fit, X, y),
        "boosting, 2,000,000 × 20": (jaxcart.GradientBoostingRegressor(max_depth=10).fit, X, y),
        "fit_trees, absolute error": (partial(jaxcart.fit_trees, criterion="absolute_error"), X, y),
    }
    print_heading(["Fit", "Raises after", "Idle after"])
    for name, case in cases.items():
        print_row([name, *map(format_seconds, measure_interrupt(*case))])


if __name__ == "__main__":
    main()
