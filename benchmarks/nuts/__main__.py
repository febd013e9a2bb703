"""Fit each posterior with each sampler in a fresh process, check the fits, and compare them."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.nuts import posteriors, report
from benchmarks.nuts.hard import report as hard_report
from benchmarks.nuts.runs import is_complete, measure, missing_packages, read_record
from benchmarks.nuts.worker import CHAINS, EARLIER, OURS, SAMPLERS
from benchmarks.processes import compile_bytecode

# Each suite's report, and the label of its chart.
REPORTS = {
    "small": (report, "Times better than the best peer"),
    "hard": (hard_report, "Times the smallest bulk ESS per second"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nuts", description=__doc__)
    add = parser.add_argument
    add("--suite", choices=list(REPORTS), default="small")
    add("--posteriors", nargs="+", help="the default is all of the suite")
    add("--samplers", nargs="+", choices=list(SAMPLERS), help="the default is all of the suite")
    add("--earlier", type=Path, help="a checkout of probgraph, for the sampler of that name")
    add("--peer-chains", type=int, choices=range(2, CHAINS + 1), default=CHAINS)
    add("--seeds", nargs="+", type=int, default=[1, 2, 3])
    add(
        "--cold-only",
        action="store_true",
        help="leave out the runs with a warm cache, as hard does",
    )
    add("--second-run", action="store_true", help="run numpyro-mcmc twice, for its sampling time")
    add("--contenders", action="store_true", help="after the first seed, run only the best peers")
    add("--time-limit", type=float, default=300, help="seconds for one process")
    add("--record", type=Path, help="skip the runs in this file, add the rest, and report them all")
    add("--report-only", action="store_true", help="report the record, and run nothing")
    add("--chart", type=Path, help="draw our lead in this file, such as lead.svg")
    return parser


def _select(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Fill in the suite's posteriors and samplers, and refuse any that are not its own."""
    samplers = [name for name, sampler in SAMPLERS.items() if args.suite in sampler.suites]
    if args.earlier or EARLIER in (args.samplers or ()):
        if not (args.earlier and (args.earlier / "probgraph/__init__.py").exists()):
            parser.error("--earlier must name a checkout of probgraph.")
    else:
        samplers.remove(EARLIER)
    for option, names in ("posteriors", posteriors.SUITES[args.suite]), ("samplers", samplers):
        setattr(args, option, getattr(args, option) or names)
        if unknown := [name for name in getattr(args, option) if name not in names]:
            parser.error(f"The suite {args.suite} has no {unknown[0]}, but {', '.join(names)}.")


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if any of our own runs was wrong."""
    parser = _parser()
    args = parser.parse_args(arguments)
    _select(parser, args)
    if args.report_only and not (args.record and args.record.exists()):
        parser.error("--report-only needs --record, with a file of runs.")
    absent = {name: missing for name in args.samplers if (missing := missing_packages(name))}
    samplers = [name for name in args.samplers if name not in absent]
    runs = read_record(args.record) if args.record else {}
    options = {"warm": args.suite == "small" and not args.cold_only, "second_run": args.second_run}

    if not args.report_only:
        try:
            for posterior in args.posteriors:
                posteriors.load_data(posterior)
        except FileNotFoundError as error:
            parser.error(str(error))
        compile_bytecode()
        if args.earlier:
            compile_bytecode(args.earlier)
        # Samplers take turns, so that a slow spell on the machine falls on all of them.
        for seed, posterior, sampler in itertools.product(args.seeds, args.posteriors, samplers):
            key = sampler, posterior, seed
            if key in runs and is_complete(runs[key], args.time_limit, **options):
                continue
            if len(posteriors.reference(posterior)) > SAMPLERS[sampler].most_scalars:
                continue
            first = [run for run in runs.values() if run["seed"] == args.seeds[0]]
            is_later = args.contenders and seed != args.seeds[0]
            if is_later and sampler not in report.contenders(first, posterior):
                continue
            print(f"seed {seed}: {posterior} with {sampler}", file=sys.stderr)
            runs[key] = measure(
                key, args.time_limit, **options, peer_chains=args.peer_chains, earlier=args.earlier
            )
            if args.record:
                with args.record.open("a") as file:
                    print(json.dumps(runs[key]), file=file)

    results = [run for run in runs.values() if run["posterior"] in posteriors.SUITES[args.suite]]
    tables, label = REPORTS[args.suite]
    print(tables.report(results))
    for sampler, missing in absent.items():
        if all(run["sampler"] != sampler for run in results):
            print(f"\nNot installed: {sampler}, which needs {' and '.join(missing)}.")
    if args.chart:
        from benchmarks.nuts.chart import draw

        if not (ratios := tables.ratios(results)):
            parser.error("There is nothing to chart: no posterior has right runs on both sides.")
        draw(ratios, label, args.chart)
    return int(any(run["faults"] for run in results if run["sampler"] == OURS))


if __name__ == "__main__":
    sys.exit(main())
