"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein 2010).

A chain keeps the estimate of the likelihood with which it accepted its position, and for that
reason has the exact posterior whatever the number of particles.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from probgraph.inference.mcmc.backends.buffer import DrawBuffer
from probgraph.inference.progress import CHUNK_SECONDS
from probgraph.inference.smc.target import Estimate

DEGREES = 5  # of the t distribution, whose tails should be heavier than the posterior's
WALK_ACCEPTANCE = 0.15  # lower than the usual 0.234, since noise rejects proposals too
PATIENCE = 10  # rejections in a row after which the early warm-up estimates the likelihood again


class Estimates(Protocol):
    """A compiled filter, which draws the key of a run from `rng`."""

    def __call__(self, position: np.ndarray, rng: np.random.Generator) -> Estimate: ...

    def each(
        self, positions: Sequence[np.ndarray], rngs: Sequence[np.random.Generator]
    ) -> list[Estimate]:
        """A run for each of some chains, which devices can make at once."""


class Proposal(NamedTuple):
    """A mixture of a random walk, and of draws from a t distribution fitted to the posterior.

    Attributes:
        centre: The posterior mean, as far as it is known.
        factor: The Cholesky factor of its covariance.
        share: The probability of a draw from the t distribution.
    """

    centre: np.ndarray
    factor: np.ndarray
    share: float

    def whiten(self, offset: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.factor, offset)

    def log_density(self, position: np.ndarray) -> float:
        """The log density of the t distribution, up to a constant."""
        z = self.whiten(position - self.centre)
        return -(DEGREES + z.size) / 2 * math.log1p(z @ z / DEGREES)


class ParticlePlan(NamedTuple):
    """How to make draws.

    Attributes:
        estimate: The filter.
        proposal: Where to move.
        thin: The iterations in a draw.
        adapts: Whether the length of the walk's steps is tuned.
        refreshes: Whether a stuck chain's estimate is made again, which frees it but is not exact.
    """

    estimate: Estimates
    proposal: Proposal
    thin: int = 1
    adapts: bool = False
    refreshes: bool = False


class ParticleState(NamedTuple):
    """The whole state of a chain, as plain numbers and arrays.

    Attributes:
        key: With `iteration`, it fixes the next random numbers.
        iteration: The count so far.
        position: The parameters' free coordinates.
        estimate: The filter's run there.
        log_scale: The walk's steps, relative to those that suit a normal posterior.
        rejections: The proposals since the last one that was accepted.
    """

    key: np.ndarray
    iteration: int
    position: np.ndarray
    estimate: Estimate
    log_scale: float = 0.0
    rejections: int = 0

    def rng(self) -> np.random.Generator:
        counter = np.array([0, 0, 0, self.iteration], np.uint64)
        return np.random.Generator(np.random.Philox(counter=counter, key=self.key))


class MoveStats(NamedTuple):
    """One iteration's proposal.

    Attributes:
        acceptance: Its acceptance probability.
        is_independent: Whether it came from the t distribution.
        jump: Its squared length for each coordinate, in posterior sds, times that probability.
        is_nan: Whether the filter gave NaN.
    """

    acceptance: float
    is_independent: bool
    jump: float
    is_nan: bool


def walk_scale(size: int) -> float:
    return 2.38 / math.sqrt(max(size, 1))


def propose(
    state: ParticleState, proposal: Proposal, rng: np.random.Generator
) -> tuple[np.ndarray, float, bool]:
    """A new position, log q(back) - log q(forth), and whether it came from the t distribution."""
    here, is_independent = state.position, rng.random() < proposal.share
    offset, log_ratio = proposal.factor @ rng.standard_normal(here.size), 0.0
    if is_independent:
        there = proposal.centre + offset * math.sqrt(DEGREES / rng.chisquare(DEGREES))
        log_ratio = proposal.log_density(here) - proposal.log_density(there)
    else:
        there = here + offset * walk_scale(here.size) * math.exp(state.log_scale)
    return there, log_ratio, is_independent


def step(state: ParticleState, plan: ParticlePlan) -> tuple[ParticleState, MoveStats]:
    rng, proposal, here = state.rng(), plan.proposal, state.position
    there, log_ratio, is_independent = propose(state, proposal, rng)
    estimate = plan.estimate(there, rng)
    log_ratio += estimate.log_density - state.estimate.log_density
    probability, z = math.exp(min(log_ratio, 0)), proposal.whiten(there - here)

    log_scale = state.log_scale
    if plan.adapts and not is_independent:
        log_scale += (0.3 if plan.refreshes else 0.1) * (probability - WALK_ACCEPTANCE)
    state = state._replace(iteration=state.iteration + 1, log_scale=log_scale)
    if rng.random() < probability:
        state = state._replace(position=there, estimate=estimate, rejections=0)
    else:
        state = state._replace(rejections=state.rejections + 1)
    jump = probability * (z @ z / z.size if z.size else 2)
    return state, MoveStats(probability, is_independent, jump, math.isnan(estimate.log_likelihood))


def refresh(state: ParticleState, new: Estimate) -> ParticleState:
    """The state with a `new` estimate from its position and `rng`, unless every particle died."""
    kept = new if new.log_density > -np.inf else state.estimate
    return state._replace(iteration=state.iteration + 1, estimate=kept, rejections=0)


class ParticleSnapshot(NamedTuple):
    """A chain between two draws of a run."""

    count: int  # type: ignore[assignment]
    state: ParticleState


class ParticleBuffer(DrawBuffer):
    """A buffer for a chain's draws.

    Attributes:
        positions: A row for each: the position, and then the path if there is room for it.
        log_densities: The log prior and the log likelihood.
        statistics: The mean over a draw's iterations of each field of `MoveStats`.
    """

    def __init__(self, positions: np.ndarray) -> None:
        self.log_densities = np.empty((len(positions), 2))
        self.statistics = np.zeros((len(positions), len(MoveStats._fields)))
        super().__init__(positions, log_densities=self.log_densities, statistics=self.statistics)


class ParticleChain:
    """One chain, which `ThreadedSampler` takes through runs of draws."""

    seconds_per_draw = CHUNK_SECONDS  # a filter is always worth a thread

    def __init__(self, state: ParticleState) -> None:
        self.state, self._pause = state, 0.0

    def snapshot(self) -> ParticleSnapshot:
        return ParticleSnapshot(0, self.state)

    def run(self, buffer: ParticleBuffer, plan: ParticlePlan) -> Iterator[int]:
        """Fill the rest of the buffer, pausing often enough for progress and Ctrl-C."""
        self._pause = time.perf_counter() + CHUNK_SECONDS
        for i, row in enumerate(buffer.positions[buffer.count :], buffer.count):
            for _ in range(plan.thin):
                yield from self._iterate(buffer, plan, i)
            position, estimate = self.state.position, self.state.estimate
            row[: position.size] = position
            row[position.size :] = estimate.path.ravel()[: len(row) - position.size]
            buffer.log_densities[i], buffer.count = (
                (estimate.log_prior, estimate.log_likelihood),
                i + 1,
            )
            buffer.snapshot = ParticleSnapshot(buffer.count, self.state)

    def _iterate(self, buffer: ParticleBuffer, plan: ParticlePlan, draw: int) -> Iterator[int]:
        self._step(buffer, plan, draw)
        if self._is_stuck(plan):
            self._refresh(plan)
        if time.perf_counter() > self._pause:
            yield draw
            self._pause = time.perf_counter() + CHUNK_SECONDS

    def _step(self, buffer: ParticleBuffer, plan: ParticlePlan, draw: int) -> None:
        self.state, outcome = step(self.state, plan)
        buffer.statistics[draw] += np.divide(outcome, plan.thin)

    def _is_stuck(self, plan: ParticlePlan) -> bool:
        return plan.refreshes and self.state.rejections > PATIENCE

    def _refresh(self, plan: ParticlePlan) -> None:
        self.state = refresh(self.state, plan.estimate(self.state.position, self.state.rng()))
