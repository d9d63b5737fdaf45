"""Compare a level with the memory-bandwidth limit: `python -m benchmarks.bandwidth`."""

from functools import partial

import numpy as np

import jaxcart
from benchmarks.datasets import make_friedman
from benchmarks.measure import time_fastest
from jaxcart.growth.strategy import SplitterName, override_strategy

# By splitter: two depths at which it is used, and the bytes that a level moves for each key.
SPLITTERS: dict[SplitterName, tuple[tuple[int, int], float]] = {
    "presorted": ((2, 10), 24),  # a partition reads and writes 8, and a scan reads them
    "histogram": ((1, 6), 3.5),  # its code, and an eighth of its row's sums and index
}


def main() -> None:
    source = np.ones(2**26)
    bandwidth = 2 * source.nbytes / time_fastest(partial(np.copyto, source.copy(), source), 4)[0]
    X, y = make_friedman(200_000, 32)
    print(f"One core copies at {bandwidth / 1e9:.1f} GB/s, reads and writes together.")
    for splitter, (depths, n_bytes) in SPLITTERS.items():
        models = (jaxcart.DecisionTreeRegressor(max_depth=depth, n_jobs=1) for depth in depths)
        with override_strategy(splitter=splitter):
            shallow, deep = (time_fastest(partial(model.fit, X, y), 4)[0] for model in models)
        key_time = (deep - shallow) / (depths[1] - depths[0]) / X.size
        print(f"{splitter}: a level takes {key_time * 1e9:.2f} ns a key.", end=" ")
        print(f"The lower bound is {n_bytes / bandwidth * 1e9:.2f} ns.")


if __name__ == "__main__":
    main()
