"""Effective draws per second beside NumPyro, and the cost of a gradient as the days grow."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.epidemics import problem
from probgraph.inference.results.convergence import diagnose

PEERS = [
    f"numpyro/{form}/{metric}"
    for form in ("non-centred", "centred", "modes")
    for metric in ("diagonal", "dense")
]
COLUMNS = "Sampler|Compiling, s|Sampling, s|Steps per draw|Divergences|R-hat|Bulk ESS|ESS/s|Gap"


def measure(sampler: str, chains: int, draws: int, warmup: int, seed: int) -> dict[str, Any]:
    name, *set_up = sampler.split("/")
    options = [*set_up, warmup] if set_up else []
    library = importlib.import_module(f"benchmarks.epidemics.with_{name}")
    run = library.fit(problem.simulate(), chains, draws, seed, *options)
    scalars = np.concatenate([x.reshape(chains, draws, -1) for x in run.pop("draws").values()], 2)
    found = diagnose(np.moveaxis(scalars, 2, 0))
    error = scalars.std((0, 1)) / np.sqrt(found["ess_bulk"])
    return run | found | {"mean": scalars.mean((0, 1)), "error": error}


def gradient_costs(name: str, lengths: list[int]) -> list[tuple[float, int]]:
    library = importlib.import_module(f"benchmarks.epidemics.with_{name}")
    return [library.gradient_cost(days) for days in lengths]


def row(sampler: str, run: dict[str, Any], first: dict[str, Any]) -> str:
    """The gap is the largest between a mean and that of the first run, in Monte Carlo errors."""
    gap = np.max(np.abs(run["mean"] - first["mean"]) / np.hypot(run["error"], first["error"]))
    ess, seconds = run["ess_bulk"].min(), run["sampling_time"]
    return (
        f"| {sampler} | {run['compile_time']:.1f} | {seconds:.1f} | {run['steps']:.0f} "
        f"| {run['divergences']} | {run['r_hat'].max():.3f} | {ess:.0f} | {ess / seconds:.1f} "
        f"| {gap:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    samplers = ["probgraph", *PEERS]
    parser.add_argument("--samplers", nargs="*", choices=samplers, default=samplers)
    parser.add_argument("--chains", type=int, choices=range(2, 5), default=2)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--warmup", type=int, default=500, help="NumPyro's; ours sets its own")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--days", type=int, nargs="*", default=[200, 2000])
    options = parser.parse_args()
    os.environ["PROBGRAPH_CACHE"] = "off"

    print(f"| {COLUMNS.replace('|', ' | ')} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    first = None
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        for seed in options.seeds:
            for sampler in options.samplers:
                sizes = options.chains, options.draws, options.warmup
                run = fresh.submit(measure, sampler, *sizes, seed).result()
                print(row(sampler, run, first := first or run), flush=True)

        if options.days:
            print("\n| Library | Days | Gradient, µs | Its memory, kB |\n|---|---|---|---|")
            for name in "probgraph", "numpyro":
                costs = fresh.submit(gradient_costs, name, options.days).result()
                for days, (seconds, size) in zip(options.days, costs):
                    print(f"| {name} | {days:,} | {1e6 * seconds:.0f} | {size / 1e3:,.0f} |")
