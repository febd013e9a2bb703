"""A whole run: compile, find starts, warm up, sample."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probgraph.core.runtime import callbacks, xla
from probgraph.imports import importing
from probgraph.inference.mcmc.backends.threads import (
    HamiltonianBuffer,
)
from probgraph.inference.mcmc.methods import METHODS, Method
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import DrawPlan
from probgraph.inference.target import Target, first_start

if TYPE_CHECKING:
    from probgraph.inference.checkpoint import Checkpoint

Starts = Callable[[int, np.random.Generator, int], np.ndarray]
More = Callable[[np.ndarray, np.ndarray], int]


class Chains(NamedTuple):
    """The outcome of a run.

    Attributes:
        positions: (chain, draw, size).
        coordinates: The centring, which says what the positions mean.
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
    more: More | None = None,
    checkpoint: Checkpoint | None = None,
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
        checkpoint: What to go on from, and to keep up to date.
        on_compile: Called just before XLA compiles, if it has to. XLA does not hold the GIL, so
            this is the time to start slow imports on another thread.
        on_ready: Called just before sampling starts, which is the time to wait for that thread:
            while it runs, every call of the kernel has to queue for the GIL.
    """
    if target.size < 1:
        raise ValueError("there is nothing to sample: the target has no free parameters")
    if settings.sampler not in METHODS:
        raise ValueError(
            f"sampler={settings.sampler!r} has no chains on threads: only `sample` runs it"
        )
    method = METHODS[settings.sampler](target, settings, on_compile)
    if on_ready is not None:
        on_ready()

    def witness(name: str, positions: np.ndarray) -> None:
        if checkpoint is not None:
            checkpoint.add_probe(name, method.restored(positions)[0], method.kernel.centring)

    runner = Runner(settings, checkpoint)
    with xla.double_precision(), callbacks.original_errors(), runner:
        if checkpoint is not None:
            checkpoint.verify(method.evaluate, target.size, centred=len(method.kernel.centring))
        seeds = np.random.SeedSequence(settings.seed).spawn(settings.chains)
        tuning, snapshots = runner.resume(lambda: _schema(settings))
        if snapshots:
            chains: list[Any] = [method.chain(seed) for seed in seeds]
            for chain, snapshot in zip(chains, snapshots):
                chain.resume(snapshot)
        else:
            chains = [_start(method, target, starts, *numbered) for numbered in enumerate(seeds)]
            witness("starts", np.array([chain.position for chain in chains]))
        runner.announce("Warming up", settings.warmup, tuning.draws if tuning else 0)
        plan = method.warm_up(chains, runner, tuning)
        witness("tuned", np.array([chain.position for chain in chains]))
        positions, draws, is_complete = _sample(method, runner, chains, plan, settings.draws, more)
        if is_complete:
            witness("draws", positions[0])
        sampling_seconds = runner.seconds

    if not (count := positions.shape[1]):
        raise KeyboardInterrupt
    by_chain = [each.stats() for each in draws]
    stats = {name: np.stack([each[name][:count] for each in by_chain]) for name in by_chain[0]}
    positions, excess = method.restored(positions)
    stats["lp"] -= excess
    metric = max((chain.metric for chain in chains), key=lambda metric: metric.rank)
    return Chains(
        positions,
        method.kernel.centring,
        stats,
        {
            "sampler": settings.sampler,
            "seed": settings.seed,
            "sampling_time": sampling_seconds,
            **method.info(chains),
            "metric": metric.form,
            "metric_rank": metric.rank,
            "interrupted": not is_complete,
        },
    )


def _schema(settings: Settings) -> Any:
    with importing:
        from probgraph.inference.mcmc import storage
    return storage.HAMILTONIAN if settings.uses_gradient else storage.SLICE


def _start(
    method: Method, target: Target, starts: Starts, index: int, seed: np.random.SeedSequence
) -> Any:
    """A chain at the first proposed position where all that it needs is finite."""
    chain, rng = method.chain(seed), np.random.default_rng(seed)

    def propose(attempt: int) -> np.ndarray:
        position = np.array(starts(index, rng, attempt), dtype=float)
        if position.shape != (target.size,):
            raise ValueError(
                f"the start of chain {index} has shape {position.shape}, not {(target.size,)}"
            )
        return position

    def place(position: np.ndarray) -> Any:
        return chain if np.isfinite(position).all() and chain.place(position) else None

    return first_start(propose, place, target.blame, f"chain {index}", method.needs)


def _sample(
    method: Method, runner: Runner, chains: list[Any], plan: DrawPlan, count: int, more: More | None
) -> tuple[np.ndarray, list[HamiltonianBuffer], bool]:
    """The positions that every chain has reached, their rooms, and whether those are all.

    Further draws are those of a run that asked for them all at once.
    """
    make = functools.partial(method.draws, plan=plan)
    positions, draws = runner.rooms(make, count, method.kernel.size)
    runner.announce("Sampling", count)
    with contextlib.suppress(KeyboardInterrupt), callbacks.original_errors():
        while True:
            runner.fill(chains, draws, plan, method.tuning)
            extra = more(method.restored(positions)[0], method.kernel.centring) if more else 0
            if not extra:
                return positions, draws, True
            count += extra
            runner.announce("Sampling further", count)
            positions, draws = runner.rooms(make, count, method.kernel.size, after=draws)
    return positions[:, : min(each.count for each in draws)], draws, False
