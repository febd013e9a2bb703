"""Run each sampler on each problem in a fresh process, and compare time, calls and error."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.nested.problems import CASES, TIMED
from benchmarks.nested.report import report
from benchmarks.nested.runs import Record, measure
from benchmarks.nested.samplers import SAMPLERS
from benchmarks.processes import compile_bytecode


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nested", description=__doc__)
    add = parser.add_argument
    add("--problems", nargs="+", choices=list(CASES), default=TIMED)
    add("--samplers", nargs="+", choices=list(SAMPLERS), default=list(SAMPLERS))
    add("--seeds", nargs="+", type=int, default=[1, 2, 3])
    add("--time-limit", type=float, default=60, help="seconds for one process")
    add("--untimed", action="store_true", help="keep errors and calls alone, as on a busy machine")
    add("--record", type=Path, help="skip the runs in this file, add the rest, and report them all")
    add("--report-only", action="store_true", help="report the record, and run nothing")
    args = parser.parse_args(arguments)
    if args.report_only and not (args.record and args.record.exists()):
        parser.error("--report-only needs --record, with a file of runs.")

    record = Record(args.record)
    samplers = [] if args.report_only else args.samplers
    absent = [name for name in samplers if not importlib.util.find_spec(name)]
    if samplers:
        compile_bytecode()
    # Samplers take turns, so that a slow spell on the machine falls on all of them.
    for seed, problem, sampler in itertools.product(args.seeds, args.problems, samplers):
        known = record.runs.get(key := (sampler, problem, seed), {})
        is_known = ("log_evidence" if args.untimed else "seconds") in known
        if sampler in absent or is_known or known.get("limit", 0) >= args.time_limit:
            continue
        print(f"seed {seed}: {problem} with {sampler}", file=sys.stderr)
        figures = measure(key, args.time_limit)
        timings = ("seconds", "limit") if args.untimed else ()
        record.add(key, {name: x for name, x in figures.items() if name not in timings})

    print(report(list(record.runs.values()), args.problems))
    if absent:
        print(f"\nNot installed: {', '.join(absent)}.")


if __name__ == "__main__":
    main()
