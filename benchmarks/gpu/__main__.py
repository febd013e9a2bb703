"""Fit a tall regression and a hierarchical model with many chains on a GPU, beside NumPyro."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Sequence

from benchmarks.gpu import problems, runs
from benchmarks.gpu.report import report
from benchmarks.gpu.worker import OURS, PEERS, SAMPLERS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    lists = {
        "--problems": list(problems.SIZES["full"]),
        "--samplers": list(SAMPLERS),
        "--dtypes": ["float32", "float64"],
    }
    for option, names in lists.items():
        add(option, nargs="+", choices=names, default=names)
    add("--seeds", nargs="+", type=int, default=[1])
    add("--small", action="store_true", help="use sizes that suit a CPU")
    add("--time-limit", type=float, default=1800, help="seconds for one process")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if any of our own runs was wrong."""
    parser = _parser()
    args = parser.parse_args(arguments)
    if PEERS.keys() & args.samplers and not importlib.util.find_spec("numpyro"):
        parser.error("The peer is not installed: pip install numpyro.")
    device, scale = runs.device(), "small" if args.small else "full"
    if device["platform"] == "cpu" and not args.small:
        parser.error("JAX finds no GPU. Install the cuda extra, or pass --small for a CPU's sizes.")
    results = []
    for problem in args.problems:
        data = problems.simulate(problem, problems.SIZES[scale][problem])
        right = problems.reference(problem, data)
        for seed, dtype, sampler in itertools.product(args.seeds, args.dtypes, args.samplers):
            print(f"seed {seed}: {problem} in {dtype} with {sampler}", file=sys.stderr)
            key = runs.Key(sampler, problem, dtype, scale, seed)
            results.append(runs.measure(key, right, args.time_limit))
    print(report(results, device, scale))
    return int(any(run["faults"] for run in results if run["sampler"] in OURS))


if __name__ == "__main__":
    sys.exit(main())
