"""Run each sampler on a family of mixtures, and count the modes that it misses or misweighs."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.modes.family import mixture
from benchmarks.modes.report import report
from benchmarks.modes.samplers import PEERS, SAMPLERS
from benchmarks.nested.runs import Record


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__)
    add = parser.add_argument
    add("--samplers", nargs="*", choices=list(SAMPLERS), default=list(SAMPLERS))
    add("--seeds", nargs="+", type=int, default=range(24), help="of the problems and of their runs")
    add("--record", type=Path, help="skip the runs in this file, add the rest, and report them all")
    args = parser.parse_args(arguments)

    record = Record(args.record)
    absent = [x for x in args.samplers if x in PEERS and not importlib.util.find_spec(x)]
    for sampler, seed in itertools.product(args.samplers, args.seeds):
        problem = mixture(seed)
        name = f"{problem.shape}-{problem.size}"
        if sampler not in absent and (sampler, name, seed) not in record.runs:
            print(f"seed {seed}: {name} with {sampler}", file=sys.stderr)
            record.add((sampler, name, seed), SAMPLERS[sampler](problem, seed))

    print(report(list(record.runs.values())))
    if absent:
        print(f"\nNot installed: {', '.join(absent)}.")


if __name__ == "__main__":
    main()
