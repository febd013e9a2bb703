"""Time value and gradient in each library, from cold in a fresh process, and check they agree."""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.graph import scaling
from benchmarks.graph.cases import CASES
from benchmarks.graph.worker import LIBRARIES
from benchmarks.processes import UnfinishedError, figures_of

PARTS = ("speed", "memory", "chains")

Run = dict[str, Any]


def measure(library: str, case: str, time_limit: float) -> Run:
    """One run's times and results, or under `fault` why there are none."""
    with tempfile.TemporaryDirectory() as folder:
        cold = {
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "JAX_PLATFORMS": "cpu",
            "NUMBA_CACHE_DIR": folder,
            "PROBGRAPH_CACHE": "off",
            "PYTENSOR_FLAGS": f"base_compiledir={folder}",
        }
        output = f"{folder}/results.npz"
        command = ["-m", "benchmarks.graph.worker", library, case, output]
        try:
            figures = figures_of(command, cold, time_limit)
        except UnfinishedError as error:
            return {"fault": str(error)}
        with np.load(output) as results:
            return figures | {"results": [*results.values()]}


def agree(found: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    """Whether the arrays match to half of their digits."""
    return len(found) == len(expected) and all(
        a.shape == b.shape and abs(a - b).max() <= np.finfo(b.dtype).eps ** 0.5 * abs(b).max()
        for a, b in zip(found, expected)
    )


def table(runs: dict[str, dict[str, list[Run]]], key: str, title: str, scale: int) -> Iterator[str]:
    """The best of each library's rounds."""
    libraries = list(next(iter(runs.values())))
    yield f"| {title} | {' | '.join(libraries)} |\n|---|{'--:|' * len(libraries)}"
    for case, by_library in runs.items():
        cells = [
            next((run["fault"] for run in own if "fault" in run), None)
            or f"{scale * min(run[key] for run in own):.3g}"
            for own in by_library.values()
        ]
        yield f"| {case} | {' | '.join(cells)} |"


def speed(args: argparse.Namespace) -> bool:
    """Print the tables of times, and return whether all of our runs count."""
    runs: dict[str, dict[str, list[Run]]] = {
        case: {library: [] for library in ["jax", *args.libraries]} for case in args.cases
    }
    # Libraries take turns, so that a slow spell on the machine falls on all of them.
    for _, (case, by_library) in itertools.product(range(args.rounds), runs.items()):
        for library, own in by_library.items():
            own.append(run := measure(library, case, args.time_limit))
            reference = by_library["jax"][0].get("results", [])
            if "results" in run and not agree(run["results"], reference):
                run["fault"] = "disagrees"
            print(case, library, run.get("fault") or (run["first"], run["call"]), file=sys.stderr)
    print(*table(runs, "first", "First result, s", 1), "", sep="\n")
    print(*table(runs, "call", "Each later call, ms", 1000), "", sep="\n")
    return not any("fault" in run for case in runs.values() for run in case.get("probgraph", []))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graph", description=__doc__)
    for option, names in ("--parts", PARTS), ("--cases", CASES), ("--libraries", list(LIBRARIES)):
        parser.add_argument(option, nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for one run")
    args = parser.parse_args()
    counts = "speed" not in args.parts or speed(args)
    for name, lines in ("memory", scaling.memory), ("chains", scaling.chains):
        if name in args.parts:
            print(*lines(), "", sep="\n")
    sys.exit(not counts)


if __name__ == "__main__":
    main()
