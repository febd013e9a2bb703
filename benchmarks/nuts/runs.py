"""One sampler on one posterior with one seed: a cold process, and then perhaps a warm one."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.nuts import posteriors
from benchmarks.nuts.worker import SAMPLERS

ROOT = Path(__file__).resolve().parents[2]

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


def _process(key: Key, folder: str, time_limit: float, cost: bool) -> Run:
    output = f"{folder}/draws.npz"
    command = [sys.executable, "-m", "benchmarks.nuts.worker", *map(str, key), output]
    started_at = time.time()
    try:
        process = subprocess.run(
            command + ["--cost"] * cost,
            cwd=ROOT,
            env=_environment(key[0], folder),
            capture_output=True,
            text=True,
            timeout=time_limit,
        )
    except subprocess.TimeoutExpired:
        return {"faults": [f"passed the limit of {time_limit:g} s"]}
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        return {"faults": [f"exited with status {process.returncode}"]}
    figures = json.loads(process.stdout.splitlines()[-1])
    figures["total_time"] = figures.pop("finished_at") - started_at
    with np.load(output) as draws:
        return figures | {"faults": posteriors.faults(draws, posteriors.reference(key[1]))}


def _environment(sampler: str, folder: str) -> dict[str, str]:
    """Every compilation cache is on, and within `folder`."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        "PROBGRAPH_CACHE": f"{folder}/probgraph",
        "NUMBA_CACHE_DIR": f"{folder}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={folder}/pytensor",
    }
    if sampler == "probgraph":  # which runs as it comes, with its own cache alone
        del environment["JAX_COMPILATION_CACHE_DIR"]
    return environment
