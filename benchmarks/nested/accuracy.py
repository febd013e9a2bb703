"""Are the error bars honest? Compare probgraph's evidence with the exact one, over many seeds."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.markdown import table
from benchmarks.nested import samplers
from benchmarks.nested.problems import CASES, TIMED
from benchmarks.nested.runs import Record, Run

HONEST = 0.7, 1.4  # the scatter over the quoted error,
JUDGED_FROM = 50  # which is judged from this many seeds
FARTHEST = 4.0  # in errors, for one run and for the mean of many


class Honesty(NamedTuple):
    """Estimates against the exact value."""

    seeds: int
    quoted: float  # the root mean square of the errors
    bias: float
    scatter: float  # the standard deviation over the quoted error; NaN for one seed
    worst: float  # the largest miss, in that run's own error

    @property
    def bias_error(self) -> float:
        return self.quoted / math.sqrt(self.seeds)

    @property
    def holds(self) -> bool:
        is_near = self.worst <= FARTHEST and abs(self.bias) <= FARTHEST * self.bias_error
        return is_near and (self.seeds < JUDGED_FROM or HONEST[0] <= self.scatter <= HONEST[1])

    def cells(self) -> list[str]:
        scatter = f"{self.scatter:.2f}" if self.seeds > 1 else "-"
        bias = f"{self.bias:+.4f} ± {self.bias_error:.4f}"
        return [f"{self.quoted:.4f}", bias, scatter, f"{self.worst:.1f}"]


def honesty(estimates: Sequence[float], errors: Sequence[float], exact: float) -> Honesty:
    misses, quoted = np.subtract(estimates, exact), math.sqrt(np.mean(np.square(errors)))
    scatter = misses.std(ddof=1) / quoted if len(misses) > 1 else math.nan
    return Honesty(len(misses), quoted, misses.mean(), scatter, np.abs(misses / errors).max())


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if the reported estimate of any problem fails."""
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=[*CASES, "all"], default=TIMED)
    parser.add_argument("--seeds", type=int, default=50, help="how many, from 1")
    parser.add_argument("--record", type=Path, help="skip the runs in this file, and add the rest")
    args = parser.parse_args(arguments)
    record, reported, plain, status = Record(args.record), [], [], 0
    for problem in CASES if "all" in args.problems else args.problems:
        runs = [_run(record, problem, seed) for seed in range(1, args.seeds + 1)]
        column = {name: [run[name] for run in runs] for name in runs[-1] if name != "seconds"}
        exact = CASES[problem].log_evidence
        found = honesty(column["log_evidence"], column["error"], exact)
        counts = sum(column["is_sharpened"]), sum(map(bool, column["warnings"]))
        calls = f"{np.mean(column['calls']):,.0f}"
        reported.append([problem, f"{exact:.6f}", *found.cells(), *map(str, counts), calls])
        plain.append([problem, *honesty(column["plain"], column["plain_error"], exact).cells()])
        status |= not found.holds
    titles = ["Quoted error", "Mean miss", "Scatter / quoted", "Worst miss / quoted"]
    print(table(["Problem", "Exact log Z", *titles, "Sharpened", "Warned", "Calls"], reported))
    print("\n" + table(["The plain estimate", *titles], plain))
    return status


def _run(record: Record, problem: str, seed: int) -> Run:
    if "plain" not in record.runs.get(key := (samplers.OURS, problem, seed), {}):
        record.add(key, samplers.probgraph(CASES[problem], seed, with_plain=True))
    return record.runs[key]


if __name__ == "__main__":
    sys.exit(main())
