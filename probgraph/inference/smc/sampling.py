"""`particle_mcmc`: from a model with a `MarkovProcess` to its posterior, paths included."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.sharding import Mesh

from probgraph.core.graph.node import Node
from probgraph.core.runtime import processes
from probgraph.core.runtime.devices import Devices
from probgraph.inference import options
from probgraph.inference.checkpoint.schema import Record
from probgraph.inference.hardware import mesh_for
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.storage import threaded_chains
from probgraph.inference.mcmc.threaded import ThreadedSampler
from probgraph.inference.options import Init, Names
from probgraph.inference.results import diagnostics
from probgraph.inference.results.recording import Recorder
from probgraph.inference.run import Chains, Run, open_run, run_chains
from probgraph.inference.smc import tuning
from probgraph.inference.smc.filtering import MAX_LOG_LIKELIHOOD_SD
from probgraph.inference.smc.metropolis import (
    Estimates,
    MoveStats,
    ParticleBuffer,
    ParticleChain,
    ParticlePlan,
    ParticleSnapshot,
    ParticleState,
    Proposal,
)
from probgraph.inference.smc.sharded import ShardedChain, ShardedEstimator
from probgraph.inference.smc.target import Estimate, NoisyTarget
from probgraph.inference.smc.tuning import ParticleWarmup
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import checked_values

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import PathLike
    from probgraph.inference.checkpoint.schema import Schema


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
        init=options.init_by_name(given),
        particles=particles,
        thin=thin,
    ) as (seed, stored):
        settings = dataclasses.replace(settings, seed=seed)
        if stored is not None:
            if set(stored.unused_rules) - target.density.disabled:
                target = NoisyTarget(model, disable_rules=stored.unused_rules)
                recorder = Recorder(target.with_path(), var_names, log_likelihood=False)
            stored.set_density(target.density)
        sampler = ParticleSampler(target, settings, given, particles, thin, mesh)
        run = run_chains(sampler, settings.draws, progress=settings.progress, checkpoint=stored)
    idata = recorder.to_arviz(run.positions, run.centring, run.stats, run.info)
    diagnostics.warn(*_problems(run.info))
    sizes = {block.latent.name: block.free.size for block in target.density.blocks}
    sizes[target.graph.latent.name] = target.graph.path.size
    diagnostics.warn_about(idata, settings.draws, run.positions, sizes)
    return idata


def check_effort(particles: int | None, thin: int | None) -> None:
    for name, count in {"particles": particles, "thin": thin}.items():
        if count is not None:
            options.integer(name, count)


class ParticleSampler(ThreadedSampler):
    """Particle marginal Metropolis-Hastings, on threads or on the devices of a `mesh`."""

    estimate_count = 4  # the runs of the filter at each of a checkpoint's probe points

    def __init__(
        self,
        target: NoisyTarget,
        settings: Settings,
        given: Sequence[Mapping[Node, np.ndarray]],
        particles: int | None = None,
        thin: int | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self._target, self._given, self._thin = target, given, thin
        self._estimator: Callable[[int], Estimates] = target.estimator
        self._make_chain = ParticleChain
        if mesh is not None:
            sharded = functools.partial(ShardedEstimator, target, mesh, settings.chains)
            self._estimator, self._make_chain = functools.cache(sharded), ShardedChain
            settings = dataclasses.replace(settings, threads=1)
        super().__init__(settings, target.size, target.size + target.graph.path.size)
        if settings.warmup is None:
            self.warmup_length = tuning.default_length(target.size)
        self._max_particles = particles or min(tuning.MAX_PARTICLES, target.graph.max_particles)
        self._first_particles = particles or min(tuning.FIRST_PARTICLES, self._max_particles or 1)
        self._first_estimate = self._estimator(self._first_particles)

    def schema(self) -> Schema:
        return PARTICLE_MCMC

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row for each point: the log prior, and a few runs' log likelihoods, with fixed keys."""
        rng = np.random.Generator(np.random.PCG64(0))
        runs = [[self._first_estimate(x, rng) for _ in range(self.estimate_count)] for x in points]
        return np.array([[own[0].log_prior, *(run.log_likelihood for run in own)] for own in runs])

    def start(self) -> None:
        states = tuning.start(self._target, self._first_estimate, self._given, self.seeds)
        self.chains = [self._make_chain(state) for state in states]

    def restore_chains(self, snapshots: Sequence[ParticleSnapshot]) -> list[ParticleChain]:
        return [self._make_chain(snapshot.state) for snapshot in snapshots]

    def make_buffer(self, positions: np.ndarray, plan: ParticlePlan) -> ParticleBuffer:
        return ParticleBuffer(positions)

    def warm_up(self, run: Run) -> None:
        self.warmup = tuning.warm_up(
            self.chains,
            functools.partial(self.take_window, run),
            self.warmup_length or 0,
            self._estimator,
            self._max_particles,
            self.warmup or tuning.initial_warmup(self.chains, self._first_particles),
        )
        thin = int(self._thin or self.warmup.thin)
        self.plan = ParticlePlan(self._estimator(self.warmup.particles), self.warmup.proposal, thin)

    def positions(self) -> np.ndarray:
        return np.array([chain.state.position for chain in self.chains])

    def result(self, count: int) -> Chains:
        logs = np.stack([buffer.log_densities[:count] for buffer in self.buffers])
        outcomes: Any = MoveStats(*np.stack([x.statistics[:count].T for x in self.buffers], 1))
        stats = {
            "lp": logs.sum(2),
            "log_likelihood_estimate": logs[..., 1],
            "acceptance_rate": outcomes.acceptance,
        }
        info = {
            "sampler": "particle_mcmc",
            "seed": self.settings.seed,
            "warmup_draws": self.warmup_length,
            "particles": int(self.warmup.particles),
            "thin": self.plan.thin,
            "log_likelihood_sd": self.warmup.log_likelihood_sd,
            "nan_proposals": round(outcomes.is_nan.sum() * self.plan.thin),
        }
        return Chains(self.draws()[:, :count], self.centring, stats, info)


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


# Each row is `key="field"`. The keys are the file format: see docs/inference/checkpoints.md.
_PROPOSAL = Record(Proposal, centre="centre", factor="factor", independent_share="share")
_WARMUP = Record(
    ParticleWarmup,
    history="history",
    proposal=("proposal", _PROPOSAL),
    particles="particles",
    window="window",
    thin="thin",
    log_likelihood_sd="log_likelihood_sd",
)
_ESTIMATE = Record(
    Estimate, log_prior="log_prior", log_likelihood="log_likelihood", path="path", steps="steps"
)
_CHAIN = Record(
    ParticleState,
    key="key",
    iteration="iteration",
    position="position",
    estimate=("estimate", _ESTIMATE),
    log_scale="log_scale",
    rejections="rejections",
)
PARTICLE_MCMC = threaded_chains(
    _WARMUP,
    Record(ParticleSnapshot, draw_count="count", chain=("state", _CHAIN)),
    Record(dict, positions="positions", log_densities="log_densities", statistics="statistics"),
)
