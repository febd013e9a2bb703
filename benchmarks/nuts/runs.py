"""One sampler on one posterior with one seed: a cold process, and then perhaps a warm one."""

from __future__ import annotations

import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.nuts import posteriors
from benchmarks.nuts.worker import (
    CHAINS,
    DRAWS,
    EARLIER,
    PEERS,
    SAMPLERS,
    balanced_sampling_time,
    mark_of,
)
from benchmarks.processes import OverLimitError, UnfinishedError, figures_of

Key = tuple[str, str, int]  # sampler, posterior, seed
Run = dict[str, Any]  # those, the figures, and under "faults" any reasons why it does not count

MAX_FAULTS = 20  # kept for one run


def missing_packages(sampler: str) -> list[str]:
    return [name for name in SAMPLERS[sampler].packages if not importlib.util.find_spec(name)]


def measure(
    key: Key,
    time_limit: float,
    warm: bool = False,
    second_run: bool = False,
    peer_chains: int = CHAINS,
    earlier: Path | None = None,
) -> Run:
    """The cold process's figures and, if that was right, the time of a warm one."""
    sampler, posterior, seed = key
    chains = peer_chains if sampler in PEERS else CHAINS
    run = {"sampler": sampler, "posterior": posterior, "seed": seed, "chains": chains}
    cost = second_run or not SAMPLERS[sampler].cost_takes_a_run
    with tempfile.TemporaryDirectory() as folder:
        if sampler == EARLIER:  # a process starts in `folder`, so it imports from there first
            Path(folder, "probgraph").symlink_to(earlier.resolve() / "probgraph")
        run |= _process(key, folder, time_limit, cost, chains)
        if warm and not run["faults"]:
            again = _process(key, folder, time_limit, False, chains)
            run["faults"] = [f"with a warm cache, {fault}" for fault in again["faults"]]
            run["warm_time"] = again.get("total_time")
    return run


def is_complete(run: Run, time_limit: float, warm: bool, second_run: bool) -> bool:
    """Whether measuring again with these options would add nothing."""
    if "stopped_after" in run:
        return run["stopped_after"] >= time_limit
    wanted = {"warm_time": warm, "sampling_time": second_run}
    return bool(run["faults"]) or all(name in run for name in wanted if wanted[name])


def read_record(path: Path) -> dict[Key, Run]:
    """The runs in a file of JSON lines, where a later line replaces an earlier one."""
    runs = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(run["sampler"], run["posterior"], run["seed"]): run for run in runs}


def checked_fit(
    command: list[str], key: Key, folder: str, time_limit: float, chains: int = CHAINS
) -> Run:
    """The figures and faults of a process that is told where to put its draws, after `command`.

    A peer that is stopped as it samples gets a bound on its rate: all the draws that it was asked
    for, as if they were independent and had been ready just then.
    """
    sampler, posterior, _ = key
    output, before = f"{folder}/draws.npz", _time_of_children()
    try:
        figures = figures_of([*command, output], _environment(sampler, folder), time_limit, folder)
    except OverLimitError as error:
        run: Run = {"faults": [str(error)], "stopped_after": time_limit}
        if mark_of(output).exists():
            seconds = balanced_sampling_time(output, _time_of_children() - before)
            run["max_bulk_per_second"] = chains * DRAWS / max(seconds, 0.01)
        return run
    except UnfinishedError as error:
        return {"faults": [str(error)]}
    with np.load(output) as draws:
        return figures | {"faults": posteriors.faults_of(posterior, draws)[:MAX_FAULTS]}


def _process(key: Key, folder: str, time_limit: float, cost: bool, chains: int) -> Run:
    arguments = *key, "cost" if cost else "time", chains
    command = ["-m", "benchmarks.nuts.worker", *map(str, arguments)]
    return checked_fit(command, key, folder, time_limit, chains)


def _time_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _environment(sampler: str, folder: str) -> dict[str, str | None]:
    """Every compilation cache is on, and within `folder`. probgraph has its own alone."""
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax" if sampler in PEERS else None,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        "PROBGRAPH_CACHE": f"{folder}/probgraph",
        "NUMBA_CACHE_DIR": f"{folder}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={folder}/pytensor",
    }
