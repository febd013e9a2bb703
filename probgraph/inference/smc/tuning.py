"""Starting the chains, and tuning the proposal, the number of particles and the thinning."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.graph.node import Node
from probgraph.inference.smc import metropolis
from probgraph.inference.smc.metropolis import (
    Estimates,
    MoveStats,
    ParticleBuffer,
    ParticleChain,
    ParticlePlan,
    ParticleState,
    Proposal,
)
from probgraph.inference.smc.target import Estimate, NoisyTarget
from probgraph.inference.target import START_ATTEMPTS
from probgraph.ppl.density import starts

FIRST_PARTICLES, MAX_PARTICLES = 64, 16384
START_CANDIDATES = 8
MAX_THINNING = 16

_WINDOW_ENDS = (0.1, 0.2, 0.35, 0.5, 0.75, 1.0)  # as shares of the warm-up
_WALKING, _REFRESHING = 2, 4  # how many windows only walk, and how many refresh stuck chains
_COUNTING = (1, 2, 3)  # the windows after which the number of particles is chosen
_REPEATS = 48  # runs of the filter, in all, that measure its variance
# Doucet et al. (2015) and Sherlock et al. (2015) find variances of 1 to 3 the most efficient.
_MAX_VARIANCE = 1.3
_STUCK = 100.0  # the variance at which a chain would never move


class ParticleWarmup(NamedTuple):
    """The state of the warm-up between two windows, apart from the chains' own.

    Attributes:
        history: (chain, iteration, size): the positions so far. Only its length outlasts warm-up.
        proposal: Where to move.
        particles: The number in the filter.
        window: The next window's number.
        thin: The iterations in a draw.
        log_likelihood_sd: Measured once the windows are over.
    """

    history: np.ndarray
    proposal: Proposal
    particles: int
    window: int = 0
    thin: int = 1
    log_likelihood_sd: float | None = None


def default_length(size: int) -> int:
    return max(500, 100 * size)


def start(
    target: NoisyTarget,
    estimate: Estimates,
    given: Sequence[Mapping[Node, np.ndarray]],
    seeds: Sequence[np.random.SeedSequence],
) -> list[ParticleState]:
    """Each chain at the best of a few random positions at which the filter survives."""
    rngs = [np.random.default_rng(seed) for seed in seeds]
    tried: list[list[_Candidate]] = [[] for _ in seeds]

    def propose(chain: int, attempt: int) -> np.ndarray:
        if not target.size:
            return np.zeros(0)
        return np.asarray(starts.propose(target.density, given[chain], rngs[chain], attempt), float)

    for attempt in range(START_ATTEMPTS):
        seeking = [i for i, own in enumerate(tried) if len(_survivors(own)) < START_CANDIDATES]
        if not seeking:
            break
        positions = [propose(chain, attempt) for chain in seeking]
        found = estimate.each(positions, [rngs[chain] for chain in seeking])
        for chain, each in zip(seeking, map(_Candidate, positions, found)):
            tried[chain].append(each)
    return [
        ParticleState(
            seed.generate_state(2, np.uint64), iteration=0, **_best(target, own)._asdict()
        )
        for seed, own in zip(seeds, tried)
    ]


class _Candidate(NamedTuple):
    position: np.ndarray
    estimate: Estimate


def _survivors(tried: list[_Candidate]) -> list[_Candidate]:
    return [each for each in tried if each.estimate.log_density > -np.inf]


def _best(target: NoisyTarget, tried: list[_Candidate]) -> _Candidate:
    if found := _survivors(tried):
        return max(found, key=lambda each: each.estimate.log_density)
    if not any(np.isfinite(each.log_prior) for _, each in tried):
        reason = starts.explain_failure(target.density, tried[0].position, gradient=False)
    else:
        reason = (
            f"the filter never got past step {max(each.steps for _, each in tried)}, where every "
            "particle died or a weight was NaN. Check that the data are possible there, or pass "
            "init=, more particles= or a guide."
        )
    raise ValueError(f"A chain found no start in {START_ATTEMPTS} attempts: {reason}")


def initial_warmup(chains: list[ParticleChain], particles: int) -> ParticleWarmup:
    positions = np.array([chain.state.position for chain in chains])
    size = positions.shape[1]
    proposal = Proposal(positions.mean(0), 0.1 * np.eye(size), 0.0)
    return ParticleWarmup(np.empty((len(chains), 0, size)), proposal, particles)


def warm_up(
    chains: list[ParticleChain],
    take_window: Callable[
        [ParticleWarmup, int, ParticlePlan, int], tuple[np.ndarray, list[ParticleBuffer]]
    ],
    length: int,
    estimator: Callable[[int], Estimates],
    max_particles: int,
    state: ParticleWarmup,
) -> ParticleWarmup:
    """Go on from `state` to the end. All chains share what they learn.

    `take_window(state, length, plan, done)` runs them, and gives their positions and buffers.
    """
    if state.log_likelihood_sd is not None:
        return state
    for window in range(state.window, len(_WINDOW_ENDS)):
        begin, end = state.history.shape[1], round(_WINDOW_ENDS[window] * length)
        if begin >= end:
            continue
        refreshes = window < _REFRESHING
        plan = ParticlePlan(
            estimator(state.particles), state.proposal, adapts=True, refreshes=refreshes
        )
        positions, buffers = take_window(state._replace(window=window), end - begin, plan, begin)

        history = np.concatenate([state.history, positions], 1)
        outcomes = MoveStats(*np.concatenate([buffer.statistics for buffer in buffers]).T)
        log_scale = float(np.median([chain.state.log_scale for chain in chains]))
        proposal = _fit_proposal(history[:, end // 2 :], plan.proposal, log_scale)
        share, jump = _mixture(outcomes) if window >= _WALKING else (0.5 * window, 0.0)
        # The autocorrelation time is about 4 / jump iterations. This makes it 2 draws.
        thin = math.ceil(2 / max(jump, 2 / MAX_THINNING))
        for chain in chains:
            chain.state = chain.state._replace(log_scale=min(log_scale, 0) * (end == length))
        particles = state.particles
        if window in _COUNTING and particles < max_particles:
            particles = _enough_particles(chains, estimator, particles, max_particles)
        proposal = proposal._replace(share=share)
        state = ParticleWarmup(history, proposal, particles, window=window + 1, thin=thin)
    spread = math.sqrt(variance(chains, estimator(state.particles)))
    return state._replace(history=state.history[..., :0].copy(), log_likelihood_sd=spread)


def _enough_particles(
    chains: list[ParticleChain],
    estimator: Callable[[int], Estimates],
    particles: int,
    max_particles: int,
) -> int:
    """The number to go on with. If it rises, the chains get estimates that were made with it."""
    excess = variance(chains, estimator(particles)) / _MAX_VARIANCE
    if excess > 1:
        particles = min(particles * 2 ** math.ceil(math.log2(min(excess, 8))), max_particles)
        for chain, new in zip(chains, estimator(particles).each(*_positions_and_rngs(chains))):
            chain.state = metropolis.refresh(chain.state, new)
    return particles


def variance(chains: list[ParticleChain], estimate: Estimates) -> float:
    """The `effective_variance` at the chains' positions: the median over the chains."""
    positions, rngs = _positions_and_rngs(chains)
    for chain in chains:
        chain.state = chain.state._replace(iteration=chain.state.iteration + 1)
    repeats = range(max(_REPEATS // len(chains), 8))
    logs = np.array([[run.log_density for run in estimate.each(positions, rngs)] for _ in repeats])
    return float(np.median([effective_variance(own) for own in logs.T]))


def _positions_and_rngs(
    chains: list[ParticleChain],
) -> tuple[list[np.ndarray], list[np.random.Generator]]:
    return [chain.state.position for chain in chains], [chain.state.rng() for chain in chains]


def effective_variance(logs: np.ndarray) -> float:
    """The variance of the normal noise that would hold a chain back as much as these estimates'.

    A chain that proposed its own position would accept with probability E min(w, w') / E w, which
    is 2 Φ(-sd / √2) for normal noise in log w (Pitt et al. 2012). The plain variance is dominated
    by rare runs that nearly die, which cost a chain only one rejection each.
    """
    if not (alive := logs > -np.inf).any():
        return _STUCK
    weights = np.sort(np.where(alive, np.exp(logs - logs[alive].max()), 0))
    larger = np.arange(len(weights))[::-1]
    probability = 2 * (weights @ larger) / (len(weights) - 1) / weights.sum()
    return min(2 * NormalDist().inv_cdf(max(probability, 1e-300) / 2) ** 2, _STUCK)


def _fit_proposal(draws: np.ndarray, before: Proposal, log_scale: float) -> Proposal:
    """The moments of (chain, draw, size), drawn toward the last proposal while moves are few."""
    chains, length, size = draws.shape
    rows, moves = draws.reshape(chains * length, size), np.diff(draws, axis=1).any(2).sum()
    centre, weight = rows.mean(0), moves / (moves + size + 1)
    old, offsets = before.factor * math.exp(min(log_scale, 1)), rows - centre
    covariance = weight * offsets.T @ offsets / len(rows) + (1 - weight) * old @ old.T
    covariance += 1e-10 * np.diag(np.diag(covariance))
    return Proposal(centre, np.linalg.cholesky(covariance), before.share)


def _mixture(outcomes: Any) -> tuple[float, float]:
    """The share of independent proposals, which favours the better kind, and the mean jump."""
    is_independent = outcomes.is_independent > 0
    far, near = (
        outcomes.jump[kind].sum() / max(kind.sum(), 1) for kind in (is_independent, ~is_independent)
    )
    share = 0.8 if far > near else 0.3
    return share, share * far + (1 - share) * near
