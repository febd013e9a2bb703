"""One sampler on one posterior with one seed: a cold process, and then perhaps a warm one."""

from __future__ import annotations

import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.nuts import posteriors
from benchmarks.nuts.worker import SAMPLERS
from benchmarks.processes import UnfinishedError, figures_of

Key = tuple[str, str, int]  # sampler, posterior, seed
Run = dict[str, Any]  # those, the figures, and under "faults" any reasons why it does not count


def missing_packages(sampler: str) -> list[str]:
    return [name for name in SAMPLERS[sampler].packages if not importlib.util.find_spec(name)]


def measure(key: Key, time_limit: float, warm: bool = False, second_run: bool = False) -> Run:
    """The cold process's figures and, if that was right, the time of a warm one."""
    sampler, posterior, seed = key
    run = {"sampler": sampler, "posterior": posterior, "seed": seed}
    cost = second_run or not SAMPLERS[sampler].cost_takes_a_run
    with tempfile.TemporaryDirectory() as folder:
        run |= _process(key, folder, time_limit, cost)
        if warm and not run["faults"]:
            again = _process(key, folder, time_limit, cost=False)
            run["faults"] = [f"with a warm cache, {fault}" for fault in again["faults"]]
            run["warm_time"] = again.get("total_time")
    return run


def is_complete(run: Run, warm: bool, second_run: bool) -> bool:
    """Whether measuring again with these options would add nothing."""
    wanted = {"warm_time": warm, "sampling_time": second_run}
    return bool(run["faults"]) or all(name in run for name in wanted if wanted[name])


def read_record(path: Path) -> dict[Key, Run]:
    """The runs in a file of JSON lines, where a later line replaces an earlier one."""
    runs = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(run["sampler"], run["posterior"], run["seed"]): run for run in runs}


def checked_fit(command: list[str], key: Key, folder: str, time_limit: float) -> Run:
    """The figures and faults of a process that is told where to put its draws, after `command`."""
    sampler, posterior, _ = key
    output = f"{folder}/draws.npz"
    try:
        figures = figures_of([*command, output], _environment(sampler, folder), time_limit)
    except UnfinishedError as error:
        return {"faults": [str(error)]}
    with np.load(output) as draws:
        return figures | {"faults": posteriors.faults(draws, posteriors.reference(posterior))}


def _process(key: Key, folder: str, time_limit: float, cost: bool) -> Run:
    command = ["-m", "benchmarks.nuts.worker", *map(str, key), "cost" if cost else "time"]
    return checked_fit(command, key, folder, time_limit)


def _environment(sampler: str, folder: str) -> dict[str, str | None]:
    """Every compilation cache is on, and within `folder`. probgraph has its own alone."""
    is_peer = sampler in SAMPLERS and sampler != "probgraph"
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax" if is_peer else None,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        "PROBGRAPH_CACHE": f"{folder}/probgraph",
        "NUMBA_CACHE_DIR": f"{folder}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={folder}/pytensor",
    }
