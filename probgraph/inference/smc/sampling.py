"""`particle_mcmc`: from a model with a `MarkovProcess` to its posterior, paths included."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from probgraph.core.graph.node import Node
from probgraph.core.runtime import callbacks, processes, xla
from probgraph.core.runtime.devices import Devices
from probgraph.inference import options
from probgraph.inference.hardware import mesh_for
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.options import Init, Names
from probgraph.inference.results import diagnostics
from probgraph.inference.results.recording import Recorder
from probgraph.inference.run import open_run
from probgraph.inference.smc import warmup as warming
from probgraph.inference.smc.filtering import MAX_LOG_LIKELIHOOD_SD
from probgraph.inference.smc.metropolis import Chain, Estimates, Outcome, Plan, Record
from probgraph.inference.smc.sharded import ShardedChain, ShardedEstimator
from probgraph.inference.smc.storage import PARTICLE_MCMC
from probgraph.inference.smc.target import NoisyTarget
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import checked_values

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import PathLike
    from probgraph.inference.checkpoint import Checkpoint

_REPEATS = 4  # runs of the filter at each point by which a checkpoint knows its model


class Chains(NamedTuple):
    """The outcome of a run.

    Attributes:
        rows: (chain, draw, size): each position, followed by the entries of its path.
        stats: Arrays of shape (chain, draw), for `sample_stats`.
        info: Plain values that describe the run.
    """

    rows: np.ndarray
    stats: dict[str, np.ndarray]
    info: dict[str, Any]


@options.entry_point()
def particle_mcmc(
    model: Model,
    draws: int = 1000,
    *,
    chains: int = 4,
    seed: int | None = None,
    progress: bool = True,
    warmup: int | None = None,
    init: Init | None = None,
    particles: int | None = None,
    thin: int | None = None,
    var_names: Names | None = None,
    threads: int | None = None,
    devices: Devices | None = None,
    checkpoint: PathLike | None = None,
) -> Any:
    """Draw the parameters and the path of a model that has a `MarkovProcess`.

    Each iteration proposes parameters, runs a particle filter, and accepts or rejects both them
    and one of its paths. The number of particles affects the speed but not the posterior. Draws
    that should not be trusted raise a `SamplingWarning`. Ctrl-C returns the draws so far.

    Args:
        model: A model with one latent that is a `MarkovProcess`.
        draws: Draws kept from each chain.
        chains: The number of chains.
        seed: Fixes every draw, however many threads run. The result records the one used.
        progress: Whether to show a progress bar.
        warmup: Warm-up iterations per chain. The default is 100 for each parameter, or 500.
        init: Starting values for some parameters, by name, or a list of these with one per chain.
        particles: By default, enough for the log likelihood to have a variance of about 1.
        thin: The iterations in a draw. By default, enough for draws to be only mildly correlated.
        var_names: The latents and deterministics to keep. The default is all of them.
        threads: The most chains to run at once. The default is one for each core.
        devices: A count, "all" or a list of devices, among which the chains are divided in place
            of threads. The default is one accelerator, or else the CPU's threads.
        checkpoint: A file that keeps the run as it goes. If it exists, the run goes on from it to
            the draws of an unbroken one, and more `draws` extend a run that has finished.

    Returns:
        The same kind of result as `sample` does. Its attributes record `particles`, `thin` and
        `log_likelihood_sd`.

    Raises:
        CheckpointError: The checkpoint is damaged, in use, or from another model, data or settings.
        MemoryError: The result would not fit. This is raised before sampling.
    """
    settings = Settings(
        draws=draws, chains=chains, warmup=warmup, seed=seed, threads=threads, progress=progress
    )
    check_effort(particles, thin)
    target = NoisyTarget(model)
    mesh = mesh_for(devices, target.calls_host)
    processes.require_same(draws=settings.draws)
    given = [checked_values(model, x) for x in options.init_by_chain(init, settings.chains)]
    if any(target.graph.path in values for values in given):
        raise ValueError(f"The {target.graph.latent.label} is filtered, so it takes no init.")
    recorder = Recorder(target.with_path(), var_names, log_likelihood=False)
    recorder.require_memory(settings.chains, settings.draws)
    with open_run(
        checkpoint,
        model,
        settings.seed,
        sampler="particle_mcmc",
        chains=settings.chains,
        warmup=settings.warmup,
        init=options.by_name(given),
        particles=particles,
        thin=thin,
    ) as (seed, kept):
        settings = dataclasses.replace(settings, seed=seed)
        if kept is not None:
            if set(kept.unused_rules) - target.density.disabled:
                target = NoisyTarget(model, disable_rules=kept.unused_rules)
                recorder = Recorder(target.with_path(), var_names, log_likelihood=False)
            kept.set_density(target.density)
        run = run_chains(target, settings, given, particles, thin, kept, mesh)
    idata = recorder.to_arviz(run.rows, np.zeros(0), run.stats, run.info)
    diagnostics.warn(*_problems(run.info))
    sizes = {block.latent.name: block.free.size for block in target.density.blocks}
    sizes[target.graph.latent.name] = target.graph.path.size
    diagnostics.warn_about(idata, settings.draws, run.rows, sizes)
    return idata


def check_effort(particles: int | None, thin: int | None) -> None:
    for name, count in {"particles": particles, "thin": thin}.items():
        if count is not None:
            options.integer(name, count)


def run_chains(
    target: NoisyTarget,
    settings: Settings,
    given: Sequence[Mapping[Node, np.ndarray]],
    particles: int | None = None,
    thin: int | None = None,
    checkpoint: Checkpoint | None = None,
    mesh: Mesh | None = None,
) -> Chains:
    """Start, warm up and sample. Ctrl-C is raised as usual until every chain has a draw."""
    most = min(warming.MAX_PARTICLES, target.graph.max_particles)
    first = min(warming.FIRST_PARTICLES, max(most, 1))
    count, most = (first, most) if particles is None else (particles, particles)
    estimator: Callable[[int], Estimates] = target.estimator
    kind = Chain
    if mesh is not None:
        estimator = functools.cache(
            functools.partial(ShardedEstimator, target, mesh, settings.chains)
        )
        kind, settings = ShardedChain, dataclasses.replace(settings, threads=1)
    estimate = estimator(count)
    length = warming.default_length(target.size) if settings.warmup is None else settings.warmup

    def witness(name: str) -> None:
        if checkpoint is not None:
            checkpoint.add_probe(name, np.array([chain.state.position for chain in chains]))

    runner = Runner(settings, checkpoint)
    with xla.double_precision(), callbacks.original_errors(), runner:
        if checkpoint is not None:
            evaluate = functools.partial(_evaluated, estimate)
            checkpoint.verify(evaluate, target.size, repeats=_REPEATS)
        tuning, marks = runner.resume(lambda: PARTICLE_MCMC)
        chains = [kind(mark.state) for mark in marks]
        if tuning is None:
            sequences = np.random.SeedSequence(settings.seed).spawn(settings.chains)
            chains = [kind(state) for state in warming.start(target, estimate, given, sequences)]
            tuning = warming.initial_warmup(chains, count)
            witness("starts")
        runner.announce("Warming up", length, tuning.history.shape[1])
        tuning = warming.warm_up(chains, runner, length, estimator, most, tuning)
        witness("tuned")
        plan = Plan(estimator(tuning.particles), tuning.proposal, int(thin or tuning.thin))
        rows, records = runner.rooms(Record, settings.draws, target.size + target.graph.path.size)
        runner.announce("Sampling", settings.draws)
        with contextlib.suppress(KeyboardInterrupt), callbacks.original_errors():
            runner.fill(chains, records, plan, tuning)
    if not (done := min(settings.draws, *(record.count for record in records))):
        raise KeyboardInterrupt

    logs = np.stack([record.logs[:done] for record in records])
    outcomes: Any = Outcome(*np.stack([record.outcomes[:done].T for record in records], 1))
    stats = {
        "lp": logs.sum(2),
        "log_likelihood_estimate": logs[..., 1],
        "acceptance_rate": outcomes.acceptance,
    }
    info = {
        "sampler": "particle_mcmc",
        "seed": settings.seed,
        "sampling_time": runner.seconds,
        "warmup_draws": length,
        "particles": int(tuning.particles),
        "thin": plan.thin,
        "log_likelihood_sd": tuning.spread,
        "nan_proposals": round(outcomes.is_broken.sum() * plan.thin),
        "interrupted": done < settings.draws,
    }
    return Chains(rows[:, :done], stats, info)


def _evaluated(estimate: Estimates, points: np.ndarray, _: np.ndarray) -> np.ndarray:
    """A row for each point: the log prior, and a few runs' log likelihoods, with fixed keys."""
    rng = np.random.Generator(np.random.PCG64(0))
    runs = [[estimate(point, rng) for _ in range(_REPEATS)] for point in points]
    return np.array([[own[0].log_prior, *(run.log_likelihood for run in own)] for own in runs])


def _problems(info: Mapping[str, Any]) -> Iterator[str]:
    if info["log_likelihood_sd"] > MAX_LOG_LIKELIHOOD_SD:
        yield (
            f"With {info['particles']} particles the log likelihood has an sd of "
            f"{info['log_likelihood_sd']:.1f}, so chains stick. Use more particles or a guide, or "
            "look for observations that the model can hardly explain."
        )
    if info["nan_proposals"]:
        yield (
            f"{info['nan_proposals']} proposals were rejected because a particle's weight was NaN. "
            "Look for an invalid parameter or an overflow in the step."
        )
