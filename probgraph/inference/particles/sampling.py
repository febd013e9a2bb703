"""`particle_mcmc`: from a model with a `MarkovProcess` to its posterior, paths included."""

from __future__ import annotations

import contextlib
import math
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from probgraph.core import backend, callbacks
from probgraph.core.node import Node
from probgraph.inference import diagnostics
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.particles import warmup as tuning
from probgraph.inference.particles.filtering import MOST_SPREAD
from probgraph.inference.particles.metropolis import Outcome, Record
from probgraph.inference.particles.target import NoisyTarget
from probgraph.inference.recording import Recorder
from probgraph.inference.sampling import Init, _init_by_chain
from probgraph.ppl import Model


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
    var_names: Sequence[str] | None = None,
    threads: int | None = None,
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

    Returns:
        The same kind of result as `sample` does. Its attributes record `particles`, `thin` and
        `log_likelihood_sd`.
    """
    settings = Settings(
        draws=draws,
        chains=chains,
        warmup=warmup,
        seed=secrets.randbits(63) if seed is None else seed,
        threads=threads,
        progress=progress,
    )
    if thin is not None and (isinstance(thin, bool) or not isinstance(thin, Integral) or thin < 1):
        raise ValueError(f"thin must be a positive whole number, not {thin!r}.")
    target = NoisyTarget(model)
    given = [model.checked_values(values) for values in _init_by_chain(init, settings.chains)]
    if any(target.sweep.path in values for values in given):
        raise ValueError(f"The {target.sweep.latent.label} is filtered, so it takes no init.")
    recorder = Recorder(target.with_path(), var_names, log_likelihood=False)
    run = run_chains(target, settings, given, particles, thin)
    idata = recorder.to_arviz(run.rows, np.zeros(0), run.stats, run.info)
    for text in _problems(run, settings):
        warnings.warn(text, diagnostics.SamplingWarning, stacklevel=2)
    diagnostics.warn_about(idata, stacklevel=3)
    return idata


def run_chains(
    target: NoisyTarget,
    settings: Settings,
    given: Sequence[Mapping[Node, np.ndarray]],
    particles: int | None = None,
    thin: int | None = None,
) -> Chains:
    """Start, warm up and sample. Ctrl-C is raised as usual until every chain has a draw."""
    most = min(tuning.MOST_PARTICLES, target.sweep.most_particles)
    first = min(tuning.FIRST_PARTICLES, max(most, 1))
    count, most = (first, most) if particles is None else (particles, particles)
    estimate = target.estimator(count)
    length = tuning.default_length(target.size) if settings.warmup is None else settings.warmup
    # Asked for first, so that a request too large for memory fails before the warm-up.
    rows = np.empty((settings.chains, settings.draws, target.size + target.sweep.path.size))
    records: list[Any] = [Record(each) for each in rows]
    with backend.double_precision(), callbacks.original_errors(), Runner(settings) as runner:
        began = time.perf_counter()
        seeds = np.random.SeedSequence(settings.seed).spawn(settings.chains)
        chains: list[Any] = [tuning.start(target, estimate, *each) for each in zip(given, seeds)]
        runner.announce("Warming up", length)
        plan: Any
        plan, count = tuning.warm_up(chains, runner, length, target.estimator, count, most)
        plan = plan if thin is None else plan._replace(thin=int(thin))
        spread = math.sqrt(tuning.variance(chains, plan.estimate))
        runner.announce("Sampling", settings.draws)
        with contextlib.suppress(KeyboardInterrupt):
            runner.fill(chains, records, plan)
    if not (done := min(record.count for record in records)):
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
        "sampling_time": time.perf_counter() - began,
        "warmup": length,
        "particles": int(count),
        "thin": plan.thin,
        "log_likelihood_sd": spread,
        "nan_proposals": round(outcomes.is_broken.sum() * plan.thin),
        "interrupted": done < settings.draws,
    }
    return Chains(rows[:, :done], stats, info)


def _problems(run: Chains, settings: Settings) -> Iterator[str]:
    info = run.info
    if info["interrupted"]:
        yield f"Interrupted: each chain has {run.rows.shape[1]} of {settings.draws} draws."
    if info["log_likelihood_sd"] > MOST_SPREAD:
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
