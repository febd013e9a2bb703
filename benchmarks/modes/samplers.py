"""Each sampler at its defaults, as a function from a problem and a seed to the run's figures."""

from __future__ import annotations

import contextlib
import functools
import signal
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import probgraph as pg
from benchmarks.modes.family import HIGH, LOW, Components, Problem
from probgraph.inference.results.convergence import bulk_ess

# Each mode's `masses` and their `errors`, whether the run `warned`, and any `log_evidence` with its
# `error`. A run that was cut off has only `capped`, its number of calls.
Figures = dict[str, Any]

# For dynesty, whose ellipsoids can grow until it spends minutes between calls.
MAX_CALLS, MAX_SECONDS = 1_000_000, 40
MAX_R_HAT, BOOTSTRAPS = 1.01, 20


def from_draws(problem: Problem, draws: Any) -> Figures:
    """The modes' shares of some draws of shape (chain, draw, size), with Monte Carlo errors."""
    members = problem.assign(draws) == np.arange(len(problem.weights))[:, None, None]
    masses = members.mean(axis=(1, 2))
    errors = np.sqrt(masses * (1 - masses) / bulk_ess(members.astype(float)))
    return {"masses": masses.tolist(), "errors": errors.tolist()}


def _members(problem: Problem, points: Any) -> np.ndarray:
    return problem.assign(points)[:, None] == np.arange(len(problem.weights))


def _sample(problem: Problem, seed: int, sampler: str) -> Figures:
    with warnings.catch_warnings(record=True, action="always") as caught:
        idata = pg.sample(problem.model(), sampler=sampler, seed=seed, progress=False)
    figures = from_draws(problem, idata["posterior"]["x"].to_numpy())
    figures["warned"] = any(x.category is pg.SamplingWarning for x in caught)
    if "log_evidence" in idata.attrs:
        figures["log_evidence"] = float(idata.attrs["log_evidence"])
        figures["error"] = float(idata.attrs["log_evidence_error"])
    return figures


def nuts(problem: Problem, seed: int) -> Figures:
    return _sample(problem, seed, "nuts")


def tempering(problem: Problem, seed: int) -> Figures:
    return _sample(problem, seed, "tempering")


def nested(problem: Problem, seed: int) -> Figures:
    with warnings.catch_warnings(action="ignore"):  # the result keeps them
        result = pg.nested_sample(problem.model(), seed=seed, progress=False)
    masses, errors = result.expectation(lambda samples: _members(problem, samples["x"]))
    return {
        "masses": masses.tolist(),
        "errors": errors.tolist(),
        "warned": bool(result.warnings),
        "log_evidence": result.log_evidence,
        "error": result.log_evidence_error,
    }


def numpyro(problem: Problem, seed: int) -> Figures:
    """It raises no warnings, so it is credited with one for a high R-hat or a divergence."""
    from numpyro.diagnostics import split_gelman_rubin

    with jax.enable_x64(True):
        draws, diverging = jax.device_get(
            _numpyro_chains(jax.random.key(seed), problem.components())
        )
    warned = split_gelman_rubin(draws).max() > MAX_R_HAT or diverging.any()
    return from_draws(problem, draws) | {"warned": bool(warned)}


@jax.jit
def _numpyro_chains(key: jax.Array, components: Components) -> tuple[jax.Array, jax.Array]:
    """Four chains, each of which starts at its own draw from the prior."""
    from numpyro import distributions, factor, infer, sample

    def model() -> None:
        x = sample("x", distributions.Uniform(LOW, HIGH).expand(components.centre.shape[1:]))
        factor("likelihood", components.log_likelihood(jnp, x))

    def chain(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        kernel = infer.NUTS(model, init_strategy=infer.init_to_sample)
        mcmc = infer.MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()["x"], mcmc.get_extra_fields()["diverging"]

    return jax.lax.map(chain, jax.random.split(key, 4))


def dynesty(problem: Problem, seed: int) -> Figures:
    """The errors of the masses are from its bootstrap of the run."""
    from dynesty import NestedSampler, utils

    rng = np.random.default_rng(seed)
    likelihood = functools.partial(problem.components(len(problem.weights)).log_likelihood, np)
    sampler = NestedSampler(likelihood, problem.from_cube, problem.size, rstate=rng)
    try:
        with (
            _cpu_limit(MAX_SECONDS),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            sampler.run_nested(maxcall=MAX_CALLS, print_progress=False)
    except TimeoutError:
        return {"capped": sampler.ncall}
    if sampler.ncall > MAX_CALLS:
        return {"capped": sampler.ncall}
    found = sampler.results
    members = _members(problem, found.samples)
    again = (utils.resample_run(found, rng, return_idx=True) for _ in range(BOOTSTRAPS))
    masses = [run.importance_weights() @ members[rows] for run, rows in again]
    return {
        "masses": (found.importance_weights() @ members).tolist(),
        "errors": np.std(masses, axis=0, ddof=1).tolist(),
        "warned": bool(caught),
        "log_evidence": float(found.logz[-1]),
        "error": float(found.logzerr[-1]),
    }


@contextlib.contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in the block once it has taken so much CPU time."""

    def stop(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


SAMPLERS = {run.__name__: run for run in (nuts, tempering, nested, numpyro, dynesty)}
PEERS = ("numpyro", "dynesty")  # each is named after its package
