"""Fit each posterior with each sampler in a fresh process, check the fits, and compare them."""

from __future__ import annotations

import argparse
import compileall
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.nuts import posteriors
from benchmarks.nuts.report import OURS, Run, report
from benchmarks.nuts.worker import SAMPLERS

ROOT = Path(__file__).resolve().parents[2]


def measure(sampler: str, posterior: str, seed: int, time_limit: float) -> Run:
    """One run's figures, and under `faults` any reasons why it does not count."""
    run = {"sampler": sampler, "posterior": posterior, "seed": seed}
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/draws.npz"
        command = [sys.executable, "-m", "benchmarks.nuts.worker", *map(str, run.values()), output]
        started_at = time.time()
        try:
            process = subprocess.run(
                command,
                cwd=ROOT,
                env=environment,
                capture_output=True,
                text=True,
                timeout=time_limit,
            )
        except subprocess.TimeoutExpired:
            return run | {"faults": [f"passed the limit of {time_limit:g} s"]}
        if process.returncode:
            print(process.stderr, file=sys.stderr)
            return run | {"faults": [f"exited with status {process.returncode}"]}
        with np.load(output) as draws:
            faults = posteriors.faults(draws, posteriors.reference(posterior))
    figures = json.loads(process.stdout.splitlines()[-1])
    figures["total_time"] = figures.pop("finished_at") - started_at
    figures["ess_per_second"] = figures["ess_bulk"] / figures["sampling_time"]
    return run | figures | {"faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nuts", description=__doc__)
    for option, names in ("--posteriors", posteriors.POSTERIORS), ("--samplers", list(SAMPLERS)):
        parser.add_argument(option, nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for one run")
    parser.add_argument("--record", type=Path, help="add the runs to this file, and report it all")
    args = parser.parse_args()
    try:
        for posterior in args.posteriors:
            posteriors.load_data(posterior)
    except FileNotFoundError as error:
        parser.error(str(error))

    # Installed packages come with their bytecode, and a checkout may not.
    for package in "probgraph", "benchmarks":
        compileall.compile_dir(ROOT / package, quiet=1)

    runs = []
    if args.record and args.record.exists():
        runs = [json.loads(line) for line in args.record.read_text().splitlines()]
    # Samplers take turns, so that a slow spell on the machine falls on all of them.
    for seed, posterior, sampler in itertools.product(args.seeds, args.posteriors, args.samplers):
        print(f"seed {seed}: {posterior} with {sampler}", file=sys.stderr)
        runs.append(measure(sampler, posterior, seed, args.time_limit))
        if args.record:
            with args.record.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    print(report(runs))
    sys.exit(any(run["faults"] for run in runs if run["sampler"] == OURS))


if __name__ == "__main__":
    main()
