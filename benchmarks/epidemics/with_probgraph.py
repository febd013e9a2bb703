"""The model in probgraph, which gets no options."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

import probgraph as pg
from benchmarks.epidemics import problem
from probgraph import distributions as dist
from probgraph import models
from probgraph.core.runtime import xla
from probgraph.inference.target import target_of
from probgraph.ppl.density import starts
from probgraph.ppl.density.joint import Density


def build(counts: np.ndarray) -> pg.Model:
    return models.seir(
        counts,
        population=problem.POPULATION,
        kind="incidence",
        transmission=models.RandomWalk(),
        priors={k: dist.LogNormal(np.log(m), s) for k, (m, s) in problem.LOG_NORMALS.items()},
        steps_per_day=problem.STEPS_PER_DAY,
    )


def fit(counts: np.ndarray, chains: int, draws: int, seed: int) -> dict[str, Any]:
    idata = pg.sample(
        build(counts), draws, chains=chains, seed=seed, progress=False, var_names=problem.KEPT
    )
    stats = idata["sample_stats"]
    return {
        "draws": {name: idata["posterior"][name].values for name in problem.KEPT},
        "compile_time": float(stats.attrs["compile_time"]),
        "sampling_time": float(stats.attrs["sampling_time"]),
        "steps": float(stats["n_steps"].mean()),
        "divergences": int(stats["diverging"].sum()),
    }


def gradient_cost(days: int) -> tuple[float, int]:
    target = target_of(density := Density(build(problem.simulate(days))))
    with xla.double_precision():
        return problem.gradient_cost(
            lambda x, data: target.evaluate(x, data)[1],
            functools.partial(xla.compile_function, one_kernel=True),
            *jax.device_put((_start(density), target.data)),
        )


def _start(density: Density) -> np.ndarray:
    """The mean of many proposed starts, at which the walk is nearly flat."""
    rng = np.random.default_rng(0)
    return np.mean([starts.propose(density, {}, rng, 0) for _ in range(20)], axis=0)
