"""Time jaxcart beside each installed peer, and print one Markdown table.

"First ever" is a case's first call in a new process with an empty kernel cache, so it includes all
compilation. "Cached" is the first call in the next process, and "Warm" the best later call.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from typing import Any

import jax
import joblib
import sklearn

from benchmarks import (
    audits,
    boosting_options,
    criteria,
    ensembles,
    explanations,
    exports,
    on_device,
    quantiles,
    selection,
    sparse_input,
    trees,
)
from benchmarks.measure import (
    Case,
    Measurement,
    format_seconds,
    format_target,
    measure_case,
    print_heading,
    print_row,
    time_once,
)

CASES = trees.CASES + selection.CASES + ensembles.CASES + explanations.CASES
CASES += boosting_options.CASES + exports.CASES + sparse_input.CASES + quantiles.CASES
CASES += audits.CASES + criteria.CASES + trees.LARGE_CASES + on_device.CASES
HEADINGS = [
    "Case",
    "First ever",
    "Cached",
    "Warm",
    "MiB",
    "Peer",
    "Peer time",
    "Ratio",
    "Target",
    "Quality: jaxcart, peer",
]


def _format_rows(case: Case, result: Measurement, cached_time: float) -> list[list[str]]:
    """Return the table rows of `case`: one for each peer, or one if it has none."""
    times = map(format_seconds, (result["cold_time"], cached_time, result["warm_time"]))
    case_cells = [case.name, *times, f"{result['peak_bytes'] / 2**20:.0f}"]
    rows = []
    for peer, (peer_time, peer_quality) in result["peers"].items():
        ratio = peer_time / result["warm_time"]
        peer_cells = [
            peer,
            format_seconds(peer_time),
            f"{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 1 else 2}f}×",
            format_target(ratio, case.target_ratios.get(peer, 0)),
            f"{result['quality']:.4f}, {peer_quality:.4f}",
        ]
        rows.append(([""] * len(case_cells) if rows else case_cells) + peer_cells)
    return rows or [[*case_cells, "", "", "", "", f"{result['quality']:.4f}"]]


def _run_in_subprocess(case_index: int, cache_directory: str, *options: str) -> Any:
    """Run one case in a new process, and return the JSON value that it prints."""
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], f"--case={case_index}", *options]
    environment = os.environ | {"JAXCART_CACHE_DIR": cache_directory}
    output = subprocess.check_output(command, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "pattern",
        nargs="?",
        default="^(?!.*(large|device):)",
        help="a regular expression for case names; by default all but 'large:' and 'device:'",
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--no-peers", action="store_true", help="time jaxcart alone")
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--cached", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case is not None:
        jax.config.update("jax_default_device", arguments.device)
        case, device = CASES[arguments.case], arguments.device
        if arguments.cached:
            print(json.dumps(time_once(case.create_comparison(device).workload)[0]))
        else:
            print(json.dumps(measure_case(case, device, include_peers=not arguments.no_peers)))
        return

    print(f"Python {platform.python_version()}, JAX {jax.__version__},", end=" ")
    print(f"scikit-learn {sklearn.__version__}; {joblib.cpu_count()} cores; {arguments.device}\n")
    print_heading(HEADINGS)
    for case_index, case in enumerate(CASES):
        if re.search(arguments.pattern, case.name):
            with tempfile.TemporaryDirectory() as cache_directory:
                result = _run_in_subprocess(case_index, cache_directory)
                cached_time = _run_in_subprocess(case_index, cache_directory, "--cached")
            for row in _format_rows(case, result, cached_time):
                print_row(row)


if __name__ == "__main__":
    main()
