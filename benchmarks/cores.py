"""Time each estimator on one core and on several, and report the serial fraction that this implies.

Run `python -m benchmarks.cores`, on Linux or Windows. Each time is warm, and from a process that is
confined to its cores, since `n_jobs` does not limit XLA's own threads. With a speed-up S on n
cores, Amdahl's law gives the serial fraction (n / S - 1) / (n - 1).
"""

import argparse
import re
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import psutil
from sklearn.base import BaseEstimator

import jaxcart
from benchmarks.datasets import make_friedman
from benchmarks.measure import format_seconds, print_heading, print_row, time_fastest

SMALL, LARGE = (50_000, 32), (500_000, 32)


class Fit(NamedTuple):
    """An estimator, and the arguments of `make_friedman` for its data."""

    name: str
    model: BaseEstimator
    data_arguments: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name}, {self.data_arguments[0]:,} × {self.data_arguments[1]}"


FITS = [
    Fit("tree", jaxcart.DecisionTreeRegressor(), SMALL),
    Fit("tree, depth 6", jaxcart.DecisionTreeRegressor(max_depth=6), LARGE),
    Fit("random forest of 20", jaxcart.RandomForestClassifier(20), (*SMALL, 2)),
    Fit("extra trees, 20", jaxcart.ExtraTreesClassifier(20), (*SMALL, 2)),
    Fit("boosting 50, depth 3", jaxcart.GradientBoostingRegressor(n_estimators=50), SMALL),
    Fit("boosting 10, 8 classes", jaxcart.GradientBoostingClassifier(n_estimators=10), (*SMALL, 8)),
    Fit("boosting 20, depth 3", jaxcart.GradientBoostingRegressor(n_estimators=20), LARGE),
    Fit(
        "boosting 20, depth 6",
        jaxcart.GradientBoostingRegressor(n_estimators=20, max_depth=6),
        LARGE,
    ),
]


def _time_on_cores(fit_index: int, cores: list[int]) -> float:
    """Return the warm seconds of `FITS[fit_index]` in a new process that may use only `cores`."""
    process = psutil.Process()
    all_cores = process.cpu_affinity()
    process.cpu_affinity(cores)  # which the new process inherits
    try:
        command = [sys.executable, "-m", "benchmarks.cores", f"--fit={fit_index}"]
        return float(subprocess.check_output(command, text=True).splitlines()[-1])
    finally:
        process.cpu_affinity(all_cores)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for fit names")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--fit", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.fit is not None:
        _, model, data_arguments = FITS[arguments.fit]
        workload = partial(model.set_params(n_jobs=-1).fit, *make_friedman(*data_arguments))
        workload()
        print(time_fastest(workload, 2)[0])
        return

    cores, n_cores = psutil.Process().cpu_affinity(), arguments.cores
    if not 2 <= n_cores <= len(cores):
        parser.error(f"--cores must be in [2, {len(cores)}]; got {n_cores}.")
    print_heading(["Fit", "1 core", f"{n_cores} cores", "Speed-up", "Serial fraction"])
    for index, fit in enumerate(FITS):
        if re.search(arguments.pattern, str(fit)):
            times = [_time_on_cores(index, cores[:count]) for count in (1, n_cores)]
            speedup = times[0] / times[1]
            serial_fraction = (n_cores / speedup - 1) / (n_cores - 1)
            cells = [*map(format_seconds, times), f"{speedup:.2f}×", f"{serial_fraction:.0%}"]
            print_row([str(fit), *cells])


if __name__ == "__main__":
    main()
