"""Whole scripts beside scikit-learn's, imports included, and what a process's first fit adds.

Run ``python -m benchmarks.scripts [pattern]``. Each case starts with an empty kernel cache.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.datasets import load_real_dataset
from benchmarks.measure import format_seconds, format_target, print_heading, print_row

RUN_COUNT = 3
MAX_ADDED_SECONDS = (
    3.0,
    0.3,
)  # seconds that a first fit may add to a warm one: ever, and in a process


class Script(NamedTuple):
    name: str
    table: str
    estimator: str  # in scikit-learn; jaxcart has the same name
    body: str  # uses `Model`, `X` and `y`, and sets `quality`
    target: float = 0.0  # the minimum ratio on later runs


SCRIPTS = [
    Script(
        "a tree, 50,000 flights",
        "flights",
        "tree.DecisionTreeRegressor",
        "quality = Model().fit(X[:50_000], y[:50_000]).score(X[50_000:60_000], y[50_000:60_000])",
    ),
    Script(
        "cross-validate and fit a tree, diamonds",
        "diamonds",
        "tree.DecisionTreeRegressor",
        """from sklearn.model_selection import cross_val_score
quality = cross_val_score(Model(), X, y).mean()
Model().fit(X, y)""",
        target=1,
    ),
    Script(
        "a halving search, diamonds",
        "diamonds",
        "tree.DecisionTreeRegressor",
        """from sklearn.experimental import enable_halving_search_cv
from sklearn.model_selection import HalvingGridSearchCV
grid = {"max_depth": [4, 8, 12, None], "min_samples_leaf": [1, 5, 20]}
quality = HalvingGridSearchCV(Model(), grid, random_state=0).fit(X, y).best_score_""",
    ),
    Script(
        "a forest of 100, diamonds",
        "diamonds",
        "ensemble.RandomForestRegressor",
        "quality = Model(n_jobs=-1).fit(X[:40_000], y[:40_000]).score(X[40_000:], y[40_000:])",
    ),
    Script(
        "100 rounds of boosting, diamonds",
        "diamonds",
        "ensemble.GradientBoostingRegressor",
        "quality = Model().fit(X[:40_000], y[:40_000]).score(X[40_000:], y[40_000:])",
    ),
]

# On 2,000 × 8, with `X`, `X_missing` and `rng` defined.
FIRST_FITS = {
    "regression": "DecisionTreeRegressor().fit(X, X[:, 0])",
    "classes, weights, missing values and categories": (
        "DecisionTreeClassifier(criterion='entropy', categorical_features=[0])"
        ".fit(X_missing, X[:, 1] % 3, X[:, 2] / 7)"
    ),
    "absolute error, random splits and constraints": (
        "DecisionTreeRegressor(criterion='absolute_error', splitter='random', max_features=2,"
        " monotonic_cst=[1] + [0] * 7).fit(X, X[:, 0])"
    ),
    "1,000 outputs": "DecisionTreeRegressor(max_depth=4).fit(X, np.tile(X, 125))",
    "a forest of 10": "RandomForestRegressor(10).fit(X, X[:, 0])",
    "10 rounds of boosting": "GradientBoostingRegressor(n_estimators=10).fit(X, X[:, 0])",
}
FIRST_FIT = """
import time, numpy as np, jaxcart
rng = np.random.default_rng(0)
X = rng.integers(30, size=(2000, 8)).astype(float)
X_missing = np.where(rng.random(X.shape) < 0.1, np.nan, X)
for _ in range(3):
    start = time.perf_counter()
    jaxcart.{}
    print(time.perf_counter() - start)
"""


def run_script(source: str, directory: str) -> tuple[float, list[float]]:
    """Run `source` in a new process. Return its seconds, and the numbers that it prints."""
    environment = os.environ | {"JAXCART_CACHE_DIR": str(Path(directory, "kernels"))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command, start = [sys.executable, "-c", source], time.perf_counter()
    process = subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    )
    return time.perf_counter() - start, list(map(float, process.stdout.split()))


def time_script(script: Script, directory: str) -> list[str]:
    X, y = load_real_dataset(script.table)
    order = np.random.default_rng(0).permutation(len(X))[:60_000]
    np.savez(file := Path(directory, "table.npz"), X=X[order], y=y[order])
    module, name = script.estimator.split(".")
    source, peer_source = (
        f"import numpy as np\nfrom {library} import {name} as Model\n"
        f"X, y = np.load({str(file)!r}).values()\n{script.body}\nprint(quality)"
        for library in ("jaxcart", f"sklearn.{module}")
    )
    first, _ = run_script(source, directory)
    runs = [
        (run_script(source, directory), run_script(peer_source, directory))
        for _ in range(RUN_COUNT)
    ]
    (later, (quality,)), (peer, (peer_quality,)) = map(min, zip(*runs))
    ratio = peer / later
    verdict = format_target(ratio, script.target)
    times = map(format_seconds, (first, later, peer))
    return [script.name, *times, f"{ratio:.2f}×", verdict, f"{quality:.4f}, {peer_quality:.4f}"]


def time_first_fit(name: str, directory: str) -> list[str]:
    first_times, *later = (
        run_script(FIRST_FIT.format(FIRST_FITS[name]), directory)[1] for _ in range(1 + RUN_COUNT)
    )
    warm = min(min(times[1:]) for times in later)
    added = first_times[0] - warm, min(times[0] for times in later) - warm
    cells = (
        f"+{time:.2f} s{' missed' * (time > limit)}"
        for time, limit in zip(added, MAX_ADDED_SECONDS)
    )
    return [name, format_seconds(warm), *cells]


def main() -> None:
    pattern = re.compile(sys.argv[1] if len(sys.argv) > 1 else "")
    print_heading(
        ["Script", "First ever", "Later", "scikit-learn", "Ratio", "Target", "R²: jaxcart, peer"]
    )
    for script in SCRIPTS:
        if pattern.search(script.name):
            with tempfile.TemporaryDirectory() as directory:
                print_row(time_script(script, directory))
    print()
    limits = [f"at most +{limit:g} s" for limit in MAX_ADDED_SECONDS]
    print_heading(["Fit, 2,000 × 8", "Warm", f"First ever, {limits[0]}", f"Cached, {limits[1]}"])
    for name in filter(pattern.search, FIRST_FITS):
        with tempfile.TemporaryDirectory() as directory:
            print_row(time_first_fit(name, directory))


if __name__ == "__main__":
    main()
