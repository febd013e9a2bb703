"""One sampler on one problem, in a fresh process, checked against the right posterior."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.nuts import posteriors
from benchmarks.nuts.runs import ROOT, Run
from probgraph.inference.convergence import bulk_ess


class Key(NamedTuple):
    sampler: str
    problem: str
    dtype: str
    scale: str
    seed: int


def device() -> dict[str, str]:
    """Asked in another process, since this one would keep most of a GPU's memory."""
    return _worker()


def measure(key: Key, right: Mapping[str, posteriors.Moments], time_limit: float) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/draws.npz"
        try:
            run = key._asdict() | _worker(*map(str, key), output, timeout=time_limit)
        except subprocess.TimeoutExpired:
            return key._asdict() | {"faults": [f"passed the limit of {time_limit:g} s"]}
        except subprocess.CalledProcessError as error:
            return key._asdict() | {"faults": [f"exited with status {error.returncode}"]}
        with np.load(output) as stored:
            draws = {name: x.astype(float) for name, x in stored.items()}
    ess = float(np.min([bulk_ess(x[None]) for x in posteriors.scalars(draws).values()]))
    faults = posteriors.faults(draws, right)
    return run | {"ess": ess, "ess_per_second": ess / run["sampling_time"], "faults": faults}


def _worker(*arguments: str, timeout: float | None = None) -> Any:
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu.worker", *arguments],
        cwd=ROOT,
        env=os.environ | {"PROBGRAPH_CACHE": "off", "JAX_ENABLE_COMPILATION_CACHE": "false"},
        stdout=subprocess.PIPE,
        text=True,
        timeout=timeout,
        check=True,
    )
    return json.loads(process.stdout.splitlines()[-1])
