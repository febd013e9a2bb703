"""The model in probgraph, which gets no options."""

from __future__ import annotations

import time
from typing import Any

import jax
import numpy as np

import probgraph as pg
from benchmarks.epidemics import problem
from probgraph import distributions as dist
from probgraph import models
from probgraph.core import backend
from probgraph.inference.target import target_of
from probgraph.ppl.density import Density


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


def gradient_cost(days: int, repeats: int = 200) -> tuple[float, int]:
    """The seconds of one gradient within a compiled loop, as in the sampler, and its bytes."""
    target = target_of(Density(build(problem.simulate(days))))

    def repeated(position: jax.Array, data: Any) -> jax.Array:
        def again(_: Any, x: jax.Array) -> jax.Array:
            return x + 1e-30 * target.evaluate(x, data)[1]

        return jax.lax.fori_loop(0, repeats, again, position)

    with backend.double_precision():
        arguments = jax.device_put((_start(target), target.data))
        program = backend.compile_function(repeated, *arguments, one_kernel=True)
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            result = np.asarray(program(*arguments))
            seconds.append((time.perf_counter() - began) / repeats)
    assert np.isfinite(result).all()
    return min(seconds), program.memory_analysis().temp_size_in_bytes


def _start(target: Any) -> np.ndarray:
    """The mean of many proposed starts, at which the walk is nearly flat."""
    rng = np.random.default_rng(0)
    return np.mean([target.propose_start(rng, 0) for _ in range(20)], axis=0)
