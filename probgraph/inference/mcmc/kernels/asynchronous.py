"""The program of NUTS and HMC: one leapfrog step for every lane in each tick.

A lane whose trajectory ends records its draw and starts the next in the same tick, so none waits
for another. Lanes exchange nothing, so each device runs its own loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels import nuts as trees
from probgraph.inference.mcmc.kernels import vectorized
from probgraph.inference.mcmc.kernels.chunk import Summary
from probgraph.inference.mcmc.kernels.nuts import Dynamics, End, Sample, choose
from probgraph.inference.mcmc.kernels.trajectories import Flight, NoUTurn, Static
from probgraph.inference.mcmc.kernels.vectorized import Directions, Evaluate, Lane, Orders, Records

BURST = 8  # ticks between tests of whether to go on, for each of which a GPU waits for the host

Carry = tuple[Array, Lane, Array]  # the ticks so far, the lanes and their rows of records


@dataclass(frozen=True)
class Ticking:
    """Advances lanes until they are done, the ticks are spent, or one has filled its records."""

    rule: NoUTurn | Static

    def blank(self, point: Sample) -> Flight:
        """The `Lane.own` of a lane that has spent nothing."""
        vector, zero = point.position, point.lp
        tip, uniforms = End(vector, vector, vector), np.zeros(4, vector.dtype)
        return Flight(tip, zero, np.int32(0), zero, zero, zero, uniforms, self.rule.blank(point))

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
        stretched, earlier = directions.map(1), lanes.count
        where = jnp.where(lanes.spent[:, None] == 0, lanes.point.position, lanes.own.tip.position)
        lanes = lanes._replace(own=lanes.own._replace(tip=lanes.own.tip._replace(position=where)))

        def wants(lanes: Lane) -> Array:
            return (lanes.spent == 0) | (lanes.count < orders.quota) & (lanes.spent < orders.budget)

        def goes_on(carry: Carry) -> Array:
            ticks, lanes, _ = carry
            is_blocked = wants(lanes) & (lanes.count - earlier == capacity)
            return (ticks < orders.ticks) & jnp.any(wants(lanes)) & ~jnp.any(is_blocked)

        def one_lane(lane: Lane, is_active: Array) -> tuple[Lane, Array]:
            dynamics = vectorized.dynamics_of(lane, stretched, evaluate, data)
            later, record = self._tick(lane, dynamics, orders)
            return choose(is_active, later, lane), record

        def one_tick(_: Array, carry: Carry) -> Carry:
            ticks, lanes, records = carry
            rows = lanes.count - earlier
            lanes, record = jax.vmap(one_lane)(lanes, wants(lanes) & (rows < capacity))
            # The row of an unfinished draw is written too, and overwritten when the draw ends.
            index = jnp.arange(len(rows), dtype=rows.dtype), rows
            records = records.at[index].set(
                record, mode="drop", indices_are_sorted=True, unique_indices=True
            )
            return ticks + 1, lanes, records

        start = jnp.int32(0), lanes, vectorized.blank_rows(lanes, capacity)
        end = lax.while_loop(goes_on, lambda carry: lax.fori_loop(0, BURST, one_tick, carry), start)
        return end[1], Records.of(end[2])

    def _tick(self, lane: Lane, dynamics: Dynamics, orders: Orders) -> tuple[Lane, Array]:
        """Finish one step and begin the next, so that a gradient is of a stored position."""
        flight, is_fresh = lane.own, lane.spent == 0
        lp, force = dynamics.lp_and_force(flight.tip.position)
        tip = End(flight.tip.position, force, flight.tip.momentum + 0.5 * flight.step * force)
        point = Sample(tip.position, force, lp, trees.total_energy(lp, tip.momentum))
        error = vectorized.energy_error(point.energy, flight.first_energy)
        worst = jnp.maximum(flight.worst_error, error)
        flight = flight._replace(tip=tip, steps=flight.steps + 1, worst_error=worst)
        flight, drawn, outcome = self.rule.judged(
            flight, point, error, lane.point, orders.max_depth
        )

        tally = flight.acceptance, jnp.abs(flight.step), flight.steps, worst, outcome
        record = vectorized.row_of(drawn, Summary(drawn.lp, drawn.energy, *tally))
        has_ended = (outcome != trees.GROWING) & ~is_fresh
        lane = lane._replace(
            step=choose(has_ended, lane.step.after(flight.acceptance, orders), lane.step),
            count=lane.count + has_ended,
            spent=lane.spent + 1,
            point=choose(is_fresh, point, drawn),
            own=flight,
        )
        return self._launched(lane, has_ended | is_fresh, dynamics, orders), record

    def _launched(self, lane: Lane, is_new: Array, dynamics: Dynamics, orders: Orders) -> Lane:
        """Take the first half of a step, which is that of a new trajectory if `is_new`."""
        momentum, uniforms = vectorized.noise(lane, orders, jnp.where(is_new, 0, lane.own.steps))
        root = lane.point._replace(energy=trees.total_energy(lane.point.lp, momentum))
        old, zero = lane.own._replace(uniforms=uniforms), jnp.zeros_like(root.lp)
        new = old._replace(
            tip=End(root.position, root.force, momentum),
            step=lane.step.jittered(uniforms[trees.FOR_JITTER], orders),
            steps=jnp.zeros_like(old.steps),
            first_energy=root.energy,
            acceptance=zero,
            worst_error=zero,
        )
        new = new._replace(own=self.rule.planted(new))
        point, flight = choose(is_new, (root, new), (lane.point, old))

        flight = self.rule.steered(flight)
        momentum = flight.tip.momentum + 0.5 * flight.step * flight.tip.force
        position = flight.tip.position + flight.step * dynamics.velocity(momentum)
        tip = End(position, flight.tip.force, momentum)
        return lane._replace(point=point, own=flight._replace(tip=tip))
