"""NumPyro's benchmark models, imported and sampled here, beside NumPyro at its fastest."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.markdown import table
from benchmarks.nuts import posteriors, rule, runs
from benchmarks.nuts.worker import CHAINS, DRAWS
from benchmarks.processes import compile_bytecode

IMPORTED = "imported"
DENSE = ("kidiq", "diamonds", "garch", "lotka")  # few parameters, which are strongly correlated


def fit(posterior: str, seed: int, output: str) -> None:
    """One imported fit, measured as `benchmarks.nuts.worker` measures the others."""
    import probgraph as pg
    from benchmarks.nuts import with_numpyro

    data, from_numpyro = posteriors.load_data(posterior), pg.from_numpyro
    began = time.perf_counter()
    model = from_numpyro(getattr(with_numpyro, posterior), data)
    import_time = time.perf_counter() - began
    idata = pg.sample(model, DRAWS, chains=CHAINS, seed=seed, progress=False)
    draws = {name: x.values for name, x in idata["posterior"].data_vars.items()}
    ess = rule.diagnose(rule.scalars(draws))["ess_bulk"].min()
    rate = ess / idata["sample_stats"].attrs["sampling_time"]
    figures = {"finished_at": time.time(), "import_time": import_time, "bulk_per_second": rate}
    np.savez(output, **draws)
    print(json.dumps(figures))


def measure(key: runs.Key, time_limit: float) -> runs.Run:
    sampler, posterior, seed = key
    if sampler != IMPORTED:
        return runs.measure(key, time_limit)
    run = {"sampler": sampler, "posterior": posterior, "seed": seed}
    code = f"import sys; from benchmarks.bridge import fit; fit({posterior!r}, {seed}, sys.argv[1])"
    with tempfile.TemporaryDirectory() as folder:
        return run | runs.checked_fit(["-c", code], key, folder, time_limit)


def report(pairs: Sequence[tuple[runs.Run, runs.Run]]) -> str:
    """A row for each posterior. There is a ratio only where both fits are right."""

    def cell(run: runs.Run, key: str, form: str) -> str:
        return format(run[key], form) + "*" * bool(run["faults"]) if key in run else "-"

    rows, leads = [], []
    for ours, theirs in pairs:
        ratios = ["-", "-"]
        if not (ours["faults"] or theirs["faults"]):
            cold = theirs["total_time"] / ours["total_time"]
            leads.append((cold, ours["bulk_per_second"] / theirs["bulk_per_second"]))
            ratios = [f"{x:.2f}" for x in leads[-1]]
        times = [cell(run, "total_time", ".1f") for run in (ours, theirs)]
        rates = [cell(run, "bulk_per_second", ",.0f") for run in (ours, theirs)]
        name = f"{ours['posterior']} ({theirs['sampler'].removeprefix('numpyro-')})"
        rows.append([name, cell(ours, "import_time", ".2f"), *times, ratios[0], *rates, ratios[1]])
    if leads:
        cold, rate = (f"{geometric_mean(column):.2f}" for column in zip(*leads))
        rows.append([f"Geometric mean of {len(leads)}", "", "", "", cold, "", "", rate])
    header = ["Posterior (NumPyro's metric)", "Import, s", "Cold here, s", "Cold there, s", "Ratio"]
    notes = [
        f"* {run['sampler']} on {run['posterior']}: {run['faults'][0]}"
        for pair in pairs
        for run in pair
        if run["faults"]
    ]
    return "\n\n".join([table([*header, "ESS/s here", "ESS/s there", "Ratio"], rows), *notes])


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if any imported fit was wrong."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bridge", description=__doc__)
    add, names = parser.add_argument, list(posteriors.POSTERIORDB)
    add("--posteriors", nargs="+", choices=names, default=names)
    add("--seed", type=int, default=1)
    add("--time-limit", type=float, default=300, help="seconds for one process")
    add("--record", type=Path, help="skip the runs in this file, and add the rest to it")
    args = parser.parse_args(arguments)
    try:
        posteriors.load_data(args.posteriors[0])
    except FileNotFoundError as error:
        parser.error(str(error))
    compile_bytecode()
    done = runs.read_record(args.record) if args.record else {}

    def result(sampler: str, posterior: str) -> runs.Run:
        if (key := (sampler, posterior, args.seed)) not in done:
            print(f"{posterior} with {sampler}", file=sys.stderr)
            done[key] = measure(key, args.time_limit)
            if args.record:
                with args.record.open("a") as file:
                    print(json.dumps(done[key]), file=file)
        return done[key]

    pairs = [
        (result(IMPORTED, x), result("numpyro-dense" if x in DENSE else "numpyro-diagonal", x))
        for x in args.posteriors
    ]
    print(report(pairs))
    return int(any(ours["faults"] for ours, _ in pairs))


if __name__ == "__main__":
    sys.exit(main())
