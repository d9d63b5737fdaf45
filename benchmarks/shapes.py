"""Whether a long-lived process grows: 1,000 tables, each of a new shape, fitted and scored.

Run ``python -m benchmarks.shapes``.
"""

import os
import time
from typing import Any

import jax
import numpy as np
import psutil

import jaxcart

N_TABLES, MAX_ROWS, MAX_FEATURES = 1000, 20_000, 100
COMPILATION = "/jax/core/compile/backend_compile_duration"


def fit_and_score(rng: np.random.Generator, classify: bool) -> None:
    n_rows, n_features = (int(limit ** rng.random()) + 1 for limit in (MAX_ROWS, MAX_FEATURES))
    X = rng.random((n_rows + 20, n_features))
    y = X.sum(axis=1) + rng.random(len(X))
    model: Any = jaxcart.DecisionTreeClassifier() if classify else jaxcart.DecisionTreeRegressor()
    if classify:
        y = y > np.median(y)
    jaxcart.r2_score(y, model.fit(X, y).predict(X))


def main() -> None:
    os.environ["JAXCART_CACHE_DIR"] = ""  # so that every program is counted
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event) if event == COMPILATION else None
    )
    rng, start = np.random.default_rng(0), time.perf_counter()
    print("| Tables | Compilations | MiB resident | Seconds |\n" + "| --- " * 4 + "|")
    for table_count in range(1, N_TABLES + 1):
        fit_and_score(rng, classify=table_count % 2 == 0)
        if table_count in (1, 100, 250, 500, 750, N_TABLES):
            resident = psutil.Process().memory_info().rss / 2**20
            elapsed = time.perf_counter() - start
            print(
                f"| {table_count:,} | {len(events)} | {resident:.0f} | {elapsed:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
