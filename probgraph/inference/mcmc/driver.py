"""A whole run: compile, find starts, warm up, sample."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probgraph.core import backend, callbacks
from probgraph.inference.mcmc.chain import Plan
from probgraph.inference.mcmc.methods import Hamiltonian, Method, Slice
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.target import Target

START_ATTEMPTS = 100

Starts = Callable[[int, np.random.Generator, int], np.ndarray]


class Chains(NamedTuple):
    """The outcome of a run.

    Attributes:
        positions: (chain, draw, size).
        coordinates: The first array of the target's data, which says what the positions mean.
        stats: Arrays of shape (chain, draw), under the names of ArviZ's `sample_stats`.
        info: Plain values that describe the run.
    """

    positions: np.ndarray
    coordinates: np.ndarray
    stats: dict[str, np.ndarray]
    info: dict[str, Any]


def run_chains(
    target: Target,
    settings: Settings,
    *,
    starts: Starts,
    more: Callable[[np.ndarray, np.ndarray], int] | None = None,
    on_compile: Callable[[], object] | None = None,
    on_ready: Callable[[], object] | None = None,
) -> Chains:
    """Sample `target` with the sampler that `settings` names.

    Ctrl-C returns the draws that every chain has reached, with `info["interrupted"]` set. Before
    there are any, it is raised as usual.

    Args:
        target: The log density.
        settings: The options of the run.
        starts: `(chain, rng, attempt) -> position`. Later attempts should search more widely.
        more: `(positions, coordinates) -> count`: how many more draws each chain should take.
        on_compile: Called just before XLA compiles, if it has to. XLA does not hold the GIL, so
            this is the time to start slow imports on another thread.
        on_ready: Called just before sampling starts, which is the time to wait for that thread:
            while it runs, every call of the kernel has to queue for the GIL.
    """
    if target.size < 1:
        raise ValueError("there is nothing to sample: the target has no free parameters")
    method = (Hamiltonian if settings.uses_gradient else Slice)(target, settings, on_compile)
    if on_ready is not None:
        on_ready()

    with backend.double_precision(), callbacks.original_errors(), Runner(settings) as runner:
        began = time.perf_counter()
        seeds = np.random.SeedSequence(settings.seed).spawn(settings.chains)
        chains = [_start(method, target, starts, *numbered) for numbered in enumerate(seeds)]
        # Asked for first, so that a request too large for memory fails before the warm-up.
        positions = np.empty((settings.chains, settings.draws, target.size))
        runner.announce("Warming up", settings.warmup)
        plan = method.warm_up(chains, runner)
        coordinates = method.kernel.coordinates
        runner.announce("Sampling", settings.draws)
        runs = [_sample(method, runner, chains, positions, plan)]
        while more is not None and runs[-1].is_complete:
            extra = more(np.concatenate([run.positions for run in runs], 1), coordinates)
            if not extra:
                break
            runner.announce("Sampling further", extra)
            positions = np.empty((len(chains), extra, target.size))
            runs.append(_sample(method, runner, chains, positions, plan))
        sampling_seconds = time.perf_counter() - began

    if not runs[0].positions.shape[1]:
        raise KeyboardInterrupt
    metric = max((chain.metric for chain in chains), key=lambda metric: metric.rank)
    return Chains(
        np.concatenate([run.positions for run in runs], 1) if runs[1:] else runs[0].positions,
        coordinates,
        {name: np.concatenate([run.stats[name] for run in runs], 1) for name in runs[0].stats},
        {
            "sampler": settings.sampler,
            "seed": settings.seed,
            "sampling_time": sampling_seconds,
            **method.info(chains),
            "metric": metric.form,
            "metric_rank": metric.rank,
            "interrupted": not runs[-1].is_complete,
        },
    )


def _start(
    method: Method, target: Target, starts: Starts, index: int, seed: np.random.SeedSequence
) -> Any:
    """A chain at the first proposed position where all that it needs is finite."""
    chain, rng = method.chain(seed), np.random.default_rng(seed)
    for attempt in range(START_ATTEMPTS):
        position = np.array(starts(index, rng, attempt), dtype=float)
        if position.shape != (target.size,):
            raise ValueError(
                f"the start of chain {index} has shape {position.shape}, not {(target.size,)}"
            )
        if np.isfinite(position).all() and chain.place(position):
            return chain
        if attempt == 0:
            first = position  # later attempts stray further from what the user meant
    raise ValueError(
        f"chain {index} found no start with a finite {method.needs} in "
        f"{START_ATTEMPTS} attempts. At the first: {target.blame(first)}"
    )


class _Run(NamedTuple):
    positions: np.ndarray
    stats: dict[str, np.ndarray]
    is_complete: bool


def _sample(
    method: Method, runner: Runner, chains: list[Any], positions: np.ndarray, plan: Plan
) -> _Run:
    """Fill `positions`, or on Ctrl-C as much of it as every chain has reached."""
    draws = [method.draws(rows, plan) for rows in positions]
    with contextlib.suppress(KeyboardInterrupt), callbacks.original_errors():
        runner.fill(chains, draws, plan)
    count, stats = min(each.count for each in draws), [each.stats() for each in draws]
    joined = {name: np.stack([each[name][:count] for each in stats]) for name in stats[0]}
    method.restore(positions[:, :count], joined)
    return _Run(positions[:, :count], joined, count == positions.shape[1])
