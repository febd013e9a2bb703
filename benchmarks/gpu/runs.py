"""One sampler on one problem, in a fresh process, checked against the right posterior."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.nuts import posteriors
from benchmarks.nuts.runs import Run
from benchmarks.processes import UnfinishedError, figures_of
from probgraph.inference.results.convergence import bulk_ess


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
            run = key._asdict() | _worker(*key, output, time_limit=time_limit)
        except UnfinishedError as error:
            return key._asdict() | {"faults": [str(error)]}
        with np.load(output) as stored:
            draws = {name: x.astype(float) for name, x in stored.items()}
    ess = float(np.min([bulk_ess(x[None]) for x in posteriors.scalars(draws).values()]))
    faults = posteriors.faults(draws, right)
    return run | {"ess": ess, "ess_per_second": ess / run["sampling_time"], "faults": faults}


def _worker(*arguments: object, time_limit: float | None = None) -> dict[str, Any]:
    cold = {"PROBGRAPH_CACHE": "off", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return figures_of(["-m", "benchmarks.gpu.worker", *arguments], cold, time_limit)
