"""The hard posteriors in Stan, whose NUTS stanli runs on an interpreter."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import stanli

from benchmarks.nuts.files import Data
from benchmarks.nuts.worker import CHAINS, DRAWS, WARMUP, Cost, Fit, to_arviz

PROGRAMS = Path(__file__).parent / "hard/stan"


def build(posterior: str, data: Data) -> stanli.Model:
    indices = (name for name in data if f"n_{name}" in data or name in ("node1", "node2"))
    data = data | {"N": len(data["y"])} | {name: data[name] + 1 for name in indices}
    return stanli.Model(stan_file=str(PROGRAMS / f"{posterior}.stan"), data=data, fast_math=True)


def fit(
    posterior: str,
    data: Data,
    seed: int,
    metric: str,
    chains: int = CHAINS,
    on_compiled: Callable[[], None] = lambda: None,
) -> Fit:
    started = time.perf_counter()
    model = build(posterior, data)
    on_compiled()
    compiled = time.perf_counter()
    result = model.sample(
        chains=chains, seed=seed, warmup=WARMUP, samples=DRAWS, metric=metric, refresh=0
    )
    cost = Cost(compiled - started, time.perf_counter() - compiled)
    draws = {name: result.draws(name) for name in result.variables}
    diverging, steps = (result[key].reshape(chains, -1) for key in ("divergent__", "n_leapfrog__"))
    return Fit(to_arviz(draws, diverging > 0, steps), lambda: cost)
