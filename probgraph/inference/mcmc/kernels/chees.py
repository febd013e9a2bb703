"""The program of ChEES-HMC (Hoffman, Radul and Sountsov 2021).

In each draw every lane takes the same number of steps: a share of `Lane.length` that follows the
Halton sequence. Warm-up moves that length up the gradient of the change in the estimator of the
expected square, from a start z to a proposal z' in whitened coordinates:

    ChEES = E (|z' - E z|^2 - |z - E z|^2)^2 / 4.

The step sizes adapt lane by lane, as those of NUTS do, so that a lane which starts badly can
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

from probgraph.inference.mcmc.kernels import nuts as trees
from probgraph.inference.mcmc.kernels import trajectories, vectorized
from probgraph.inference.mcmc.kernels.chunk import Summary
from probgraph.inference.mcmc.kernels.nuts import Dynamics, End, Sample, choose
from probgraph.inference.mcmc.kernels.vectorized import Directions, Evaluate, Lane, Orders, Records

UNIT_TIME = 2.25  # the longest time that maximises ChEES for a unit normal
LEARNING_RATE, POWER_MEMORY, LENGTH_MEMORY = 0.1, 0.95, 0.9

Carry = tuple[Array, Lane, Array]  # the ticks so far, the lanes and their rows of records


class Ascent(NamedTuple):
    """Adam without momentum, on the log of the length. `Lane.length` averages its iterates."""

    length: Any
    power: Any  # the running mean of the squared gradient


class Move(NamedTuple):
    """One lane's draw, and what ChEES needs of it."""

    point: Sample
    summary: Summary
    end: End


@dataclass(frozen=True)
class Chees:
    """Advances lanes until they are done, the ticks are spent, or the records are full."""

    def blank(self, point: Sample) -> Ascent:
        """The `Lane.own` of a lane that has spent nothing."""
        return Ascent(point.lp, point.lp)

    def __call__(
        self,
        evaluate: Evaluate,
        capacity: int,
        axis: str | None,
        lanes: Lane,
        orders: Orders,
        directions: Directions,
        data: Any,
    ) -> tuple[Lane, Records]:
        stretched, unstretched = directions.map(1), directions.map(-1)
        earlier, most = lanes.count[0], (1 << orders.max_depth) - 1
        length = jnp.where(lanes.spent == 0, lanes.length, lanes.own.length)
        lanes = lanes._replace(own=lanes.own._replace(length=length))

        def goes_on(carry: Carry) -> Array:
            ticks, lanes, _ = carry
            has_room = lanes.count[0] < jnp.minimum(orders.quota, earlier + capacity)
            return (ticks < orders.ticks) & (has_room | (lanes.spent[0] == 0))

        def one_draw(carry: Carry) -> Carry:
            ticks, lanes, records = carry
            is_fresh, count = lanes.spent[0] == 0, lanes.count[0]
            wanted = jnp.ceil(_halton(orders.first + count + 1) * lanes.own.length[0])
            steps = jnp.where(is_fresh, 1, jnp.clip(wanted, 1, most).astype(jnp.int32))

            def one_lane(lane: Lane) -> Move:
                dynamics = vectorized.dynamics_of(lane, stretched, evaluate, data)
                return _move(lane, dynamics, orders, steps, wanted > most)

            def tuned(lanes: Lane) -> Lane:
                slope = _slope(lanes, moves, unstretched, axis)
                step = lanes.step.after(moves.summary.acceptance_rate, orders)
                return _ascended(lanes, slope, 2.0 * most)._replace(step=step)

            moves = jax.vmap(one_lane)(lanes)
            lanes = lax.cond(orders.warming & ~is_fresh, tuned, lambda lanes: lanes, lanes)
            rows = jax.vmap(vectorized.row_of)(moves.point, moves.summary)
            records = lax.dynamic_update_index_in_dim(records, rows, count - earlier, 1)
            counts = lanes.count + ~is_fresh
            lanes = lanes._replace(point=moves.point, count=counts, spent=lanes.spent + steps)
            return ticks + steps, lanes, records

        start = jnp.int32(0), lanes, vectorized.blank_rows(lanes, capacity)
        _, lanes, records = lax.while_loop(goes_on, one_draw, start)
        return lanes, Records.of(records)


def _move(lane: Lane, dynamics: Dynamics, orders: Orders, steps: Array, is_full: Array) -> Move:
    """A trajectory and its Metropolis test. That of a fresh lane stays still, and is accepted."""
    is_fresh, (momentum, uniforms) = lane.spent == 0, vectorized.noise(lane, orders, 0)
    root = lane.point._replace(energy=trees.total_energy(lane.point.lp, momentum))
    step = jnp.where(is_fresh, 0, lane.step.jittered(uniforms[trees.FOR_JITTER], orders))

    def drifted(end: End, is_still: Array) -> End:
        momentum = end.momentum + 0.5 * step * end.force
        moved = End(end.position + step * dynamics.velocity(momentum), end.force, momentum)
        return choose(is_still, end, moved)

    def one_step(index: Array, carry: tuple[End, Array, Array]) -> tuple[End, Array, Array]:
        end, _, worst = carry
        lp, force = dynamics.lp_and_force(end.position)
        end = End(end.position, force, end.momentum + 0.5 * step * force)
        error = vectorized.energy_error(trees.total_energy(lp, end.momentum), root.energy)
        worst = jnp.maximum(worst, error)
        # A lane that has diverged stands still, so that the model is not asked about NaN.
        return drifted(end, (index + 1 == steps) | (worst > trees.MAX_ENERGY_ERROR)), lp, worst

    start = drifted(End(root.position, root.force, momentum), is_fresh)
    end, lp, worst = lax.fori_loop(0, steps, one_step, (start, root.lp, jnp.zeros_like(root.lp)))
    last = Sample(end.position, end.force, lp, trees.total_energy(lp, end.momentum))
    diverged = worst > trees.MAX_ENERGY_ERROR
    rate = jnp.where(diverged, 0, trajectories.acceptance(last.energy - root.energy))
    point = choose(is_fresh | (uniforms[trees.FOR_PROPOSAL] < rate), last, root)
    outcome = trajectories.outcome_of(diverged, ~is_full, is_full)
    return Move(point, Summary(point.lp, point.energy, rate, step, steps, worst, outcome), end)


def _slope(
    lanes: Lane, moves: Move, unstretched: Callable[[Array], Array], axis: str | None
) -> Array:
    """The derivative of ChEES in the log of the length, with proposals weighted by acceptance."""

    def mean(values: Array, weights: Array) -> Array:
        weights = weights.reshape(-1, *[1] * (values.ndim - 1))
        sums = jnp.where(weights > 0, weights * values, 0).sum(axis=0), weights.sum()
        total, weight = sums if axis is None else lax.psum(sums, axis)
        return total / jnp.where(weight > 0, weight, 1)

    def whitened(positions: Array, weights: Array) -> Array:
        return jax.vmap(unstretched)((positions - mean(positions, weights)) / lanes.scale)

    summary, weights = moves.summary, lanes.weight * moves.summary.acceptance_rate
    start, end = whitened(lanes.point.position, lanes.weight), whitened(moves.end.position, weights)
    change = jnp.sum(end**2 - start**2, axis=1)
    slopes = (
        summary.step_size * summary.n_steps * change * jnp.sum(end * moves.end.momentum, axis=1)
    )
    return mean(slopes, weights)


def _ascended(lanes: Lane, slope: Array, longest: Array) -> Lane:
    slope = jnp.where(jnp.isfinite(slope**2), slope, 0)
    power = POWER_MEMORY * lanes.own.power + (1 - POWER_MEMORY) * slope**2
    unbiased = power / (1 - POWER_MEMORY ** (lanes.count + 1).astype(power.dtype))
    change = LEARNING_RATE * slope * lax.rsqrt(jnp.where(power > 0, unbiased, 1))
    length = jnp.clip(lanes.own.length * jnp.exp(change), 1, longest).astype(power.dtype)
    average = lanes.length * (length / lanes.length) ** (1 - LENGTH_MEMORY)
    return lanes._replace(length=average, own=Ascent(length, power))


def _halton(number: Array) -> Array:
    """The bits of `number`, mirrored about the binary point."""
    places = np.arange(24, dtype=np.int32)
    return jnp.sum(((number >> places) & 1) * np.float32(0.5) ** (places + 1).astype(np.float32))
