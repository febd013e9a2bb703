"""The vectorized kernel of ChEES-HMC (Hoffman, Radul and Sountsov 2021).

In each draw every chain takes the same number of steps: a share of `max_steps` that follows the
Halton sequence. Warm-up tunes that length by gradient ascent on the change in the estimator of the
expected square, from a start z to a proposal z' in whitened coordinates:

    ChEES = E (|z' - E z|^2 - |z - E z|^2)^2 / 4.

The step sizes adapt chain by chain, as those of NUTS do, so that a chain which starts badly can
recover without shortening the steps of all the others.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels.hamiltonian import (
    FOR_JITTER,
    FOR_PROPOSAL,
    MAX_ENERGY_ERROR,
    Candidate,
    DrawStats,
    Dynamics,
    PhasePoint,
    acceptance_probability,
    begin_leapfrog,
    candidate_at,
    choose,
    energy_error,
    finish_leapfrog,
    jitter_step_size,
    outcome_of,
    total_energy,
)
from probgraph.inference.mcmc.kernels.vectorized import (
    Carry,
    ChainState,
    ChunkParameters,
    ChunkRecords,
    Directions,
    Evaluate,
    dynamics_of,
    empty_records,
    random_numbers,
    record_of,
)

UNIT_TIME = 2.25  # the longest time that maximises ChEES for a unit normal
LEARNING_RATE, MEAN_SQUARE_MEMORY, LENGTH_MEMORY = 0.1, 0.95, 0.9


class LengthOptimizer(NamedTuple):
    """Adam without momentum, on the log of the length. `max_steps` averages its iterates."""

    length: Any
    mean_square: Any  # a running mean of the squared gradient


class Transition(NamedTuple):
    """One chain's draw, and what ChEES needs of it."""

    point: Candidate
    stats: DrawStats
    end: PhasePoint


@dataclass(frozen=True)
class CheesKernel:
    """Advances chains until they are done, the ticks run out, or the records are full."""

    def initial_state(self, point: Candidate) -> LengthOptimizer:
        """The initial state of the optimizer."""
        return LengthOptimizer(point.lp, point.lp)

    def __call__(
        self,
        evaluate: Evaluate,
        capacity: int,
        axis: str | None,
        chains: ChainState,
        parameters: ChunkParameters,
        directions: Directions,
        data: Any,
    ) -> tuple[ChainState, ChunkRecords]:
        stretch, unstretch = directions.map(1), directions.map(-1)
        earlier, step_limit = chains.draws[0], (1 << parameters.max_depth) - 1
        length = jnp.where(chains.gradients == 0, chains.max_steps, chains.trajectory.length)
        chains = chains._replace(trajectory=chains.trajectory._replace(length=length))

        def has_work(carry: Carry) -> Array:
            ticks, chains, _ = carry
            has_space = chains.draws[0] < jnp.minimum(parameters.max_draws, earlier + capacity)
            return (ticks < parameters.max_ticks) & (has_space | (chains.gradients[0] == 0))

        def one_draw(carry: Carry) -> Carry:
            ticks, chains, records = carry
            is_first, count = chains.gradients[0] == 0, chains.draws[0]
            wanted = jnp.ceil(
                _halton(parameters.first_draw + count + 1) * chains.trajectory.length[0]
            )
            steps = jnp.where(is_first, 1, jnp.clip(wanted, 1, step_limit).astype(jnp.int32))

            def one_chain(chain: ChainState) -> Transition:
                dynamics = dynamics_of(chain, stretch, evaluate, data)
                return _transition(chain, dynamics, parameters, steps, wanted > step_limit)

            def adapt(chains: ChainState) -> ChainState:
                gradient = _chees_gradient(chains, transitions, unstretch, axis)
                step = chains.step.adapt(transitions.stats.acceptance_rate, parameters)
                return _adapt_length(chains, gradient, 2.0 * step_limit)._replace(step=step)

            transitions = jax.vmap(one_chain)(chains)
            chains = lax.cond(
                parameters.is_warmup & ~is_first, adapt, lambda chains: chains, chains
            )
            rows = jax.vmap(record_of)(transitions.point, transitions.stats)
            records = lax.dynamic_update_index_in_dim(records, rows, count - earlier, 1)
            counts = chains.draws + ~is_first
            chains = chains._replace(
                point=transitions.point, draws=counts, gradients=chains.gradients + steps
            )
            return ticks + steps, chains, records

        start = jnp.int32(0), chains, empty_records(chains, capacity)
        _, chains, records = lax.while_loop(has_work, one_draw, start)
        return chains, ChunkRecords.of(records)


def _transition(
    chain: ChainState, dynamics: Dynamics, parameters: ChunkParameters, steps: Array, is_full: Array
) -> Transition:
    """A trajectory and its Metropolis test. A chain's first only evaluates its position."""
    is_first, (momentum, uniforms) = chain.gradients == 0, random_numbers(chain, parameters, 0)
    root = chain.point._replace(energy=total_energy(chain.point.lp, momentum))
    step = jnp.where(
        is_first, 0, jitter_step_size(chain.step.size, parameters.jitter, uniforms[FOR_JITTER])
    )

    def begin_step(end: PhasePoint, is_still: Array) -> PhasePoint:
        return choose(is_still, end, begin_leapfrog(end, step, dynamics))

    def one_step(
        index: Array, carry: tuple[PhasePoint, Array, Array]
    ) -> tuple[PhasePoint, Array, Array]:
        end, _, worst = carry
        end, lp = finish_leapfrog(end, step, dynamics)
        error = energy_error(total_energy(lp, end.momentum), root.energy)
        worst = jnp.maximum(worst, error)
        # A chain that has diverged stands still, so that the model is not asked about NaN.
        return begin_step(end, (index + 1 == steps) | (worst > MAX_ENERGY_ERROR)), lp, worst

    start = begin_step(PhasePoint(root.position, root.gradient, momentum), is_first)
    end, lp, worst = lax.fori_loop(0, steps, one_step, (start, root.lp, jnp.zeros_like(root.lp)))
    last = candidate_at(end, lp)
    diverged = worst > MAX_ENERGY_ERROR
    rate = jnp.where(diverged, 0, acceptance_probability(last.energy - root.energy))
    point = choose(is_first | (uniforms[FOR_PROPOSAL] < rate), last, root)
    outcome = outcome_of(diverged, ~is_full, is_full)
    stats = DrawStats(
        lp=point.lp,
        energy=point.energy,
        acceptance_rate=rate,
        step_size=step,
        n_steps=steps,
        max_energy_error=worst,
        outcome=outcome,
    )
    return Transition(point, stats, end)


def _chees_gradient(
    chains: ChainState,
    transitions: Transition,
    unstretch: Callable[[Array], Array],
    axis: str | None,
) -> Array:
    """The derivative of ChEES in the log of the length, with proposals weighted by acceptance."""

    def mean(values: Array, weights: Array) -> Array:
        weights = weights.reshape(-1, *[1] * (values.ndim - 1))
        sums = jnp.where(weights > 0, weights * values, 0).sum(axis=0), weights.sum()
        total, weight = sums if axis is None else lax.psum(sums, axis)
        return total / jnp.where(weight > 0, weight, 1)

    def whiten(positions: Array, weights: Array) -> Array:
        return jax.vmap(unstretch)((positions - mean(positions, weights)) / chains.scale)

    stats, weights = transitions.stats, chains.weight * transitions.stats.acceptance_rate
    start, end = (
        whiten(chains.point.position, chains.weight),
        whiten(transitions.end.position, weights),
    )
    change = jnp.sum(end**2 - start**2, axis=1)
    gradients = (
        stats.step_size * stats.n_steps * change * jnp.sum(end * transitions.end.momentum, axis=1)
    )
    return mean(gradients, weights)


def _adapt_length(chains: ChainState, gradient: Array, longest: Array) -> ChainState:
    gradient = jnp.where(jnp.isfinite(gradient**2), gradient, 0)
    mean_square = (
        MEAN_SQUARE_MEMORY * chains.trajectory.mean_square + (1 - MEAN_SQUARE_MEMORY) * gradient**2
    )
    unbiased = mean_square / (
        1 - MEAN_SQUARE_MEMORY ** (chains.draws + 1).astype(mean_square.dtype)
    )
    change = LEARNING_RATE * gradient * lax.rsqrt(jnp.where(mean_square > 0, unbiased, 1))
    length = jnp.clip(chains.trajectory.length * jnp.exp(change), 1, longest).astype(
        mean_square.dtype
    )
    average = chains.max_steps * (length / chains.max_steps) ** (1 - LENGTH_MEMORY)
    return chains._replace(max_steps=average, trajectory=LengthOptimizer(length, mean_square))


def _halton(number: Array) -> Array:
    """The bits of `number`, mirrored about the binary point."""
    places = np.arange(24, dtype=np.int32)
    return jnp.sum(((number >> places) & 1) * np.float32(0.5) ** (places + 1).astype(np.float32))
