"""What the lanes' programs share: their state, their orders, the metric and the random numbers.

A draw's random numbers depend on its lane's key, its number and its step alone. So neither the
chunks, nor the other lanes, nor the devices have any effect on them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probgraph.inference.mcmc.kernels.chunk import STEP_GAIN, Summary
from probgraph.inference.mcmc.kernels.metric import MATRIX_SIZE
from probgraph.inference.mcmc.kernels.nuts import Dynamics, Sample

Evaluate = Callable[[Array, Any], tuple[Array, ...]]

STEP_RANGE = 1e-30, 1e20  # float32 can hold either


class Step(NamedTuple):
    """A step size that adapts by the rule of `kernel._next_draw`."""

    size: Any
    reversals: Any
    last_miss: Any

    def after(self, acceptance_rate: Array, orders: Orders) -> Step:
        miss = orders.adapting * (acceptance_rate - orders.target_accept)
        reversals = self.reversals + (miss * self.last_miss < 0)
        size = self.size * jnp.exp(STEP_GAIN * miss / (1 + reversals))
        return Step(jnp.clip(size, *STEP_RANGE), reversals, miss)

    def jittered(self, uniform: Array, orders: Orders) -> Array:
        return self.size * (1 + orders.jitter * (2 * uniform - 1))


class Lane(NamedTuple):
    """One chain. The programs take these stacked, with the lanes along the first axis.

    A lane that has spent nothing knows only `point.position`, and its first gradient is taken
    there. So each program holds one call of the density, and the host keeps no gradient.
    """

    key: Any  # the two words of a Threefry key
    scale: Any  # the diagonal of its metric
    pooled: Any  # whether its metric has the shared directions too
    weight: Any  # in averages over lanes: 1 if it is pooled and is no padding, or else 0
    step: Step
    length: Any  # the most steps in a draw of ChEES
    count: Any  # type: ignore[assignment]  # the draws that it has finished in this run
    spent: Any  # the gradients that it has taken in this run
    point: Sample  # its last draw, or the proposal of the trajectory in progress
    own: Any  # whatever else its program needs


class Orders(NamedTuple):
    """What the host asks of every lane in one chunk."""

    first: Any  # the number of the run's first draw
    quota: Any  # of draws in the run
    budget: Any  # of gradients in the run
    ticks: Any  # after so many, the chunk ends
    max_depth: Any
    jitter: Any
    warming: Any  # whether this is warm-up
    adapting: Any  # 1 if the step sizes adapt, or else 0
    target_accept: Any


class Directions(NamedTuple):
    """The part of a `Metric` that lanes share. Unused rows are zero, and their stretch is 1."""

    rows: Any
    stretch: Any

    def map(self, power: int) -> Callable[[Array], Array]:
        """v -> (I + U' diag(stretch^power - 1) U) v. Over the lanes, that is a matrix product."""
        rows, extra = self.rows, self.stretch**power - 1
        room, size = rows.shape
        if room == 0:
            return lambda v: v
        factors = (rows.T * extra, rows) if 2 * room <= size else ((rows.T * extra) @ rows,)
        is_used = jnp.any(extra != 0)

        def stretched(v: Array) -> Array:
            change = v
            for factor in factors:
                change = change @ factor
            return v + change

        def if_used(v: Array) -> Array:
            return lax.cond(is_used, stretched, lambda v: v, v)

        if size <= MATRIX_SIZE:
            return stretched
        # A branch costs an accelerator more than the product does.
        return lambda v: lax.platform_dependent(v, cpu=if_used, default=stretched)


class Records(NamedTuple):
    """The draws of one chunk. Each lane fills its own rows from the first on."""

    positions: Any  # (lanes, capacity, size)
    forces: Any  # likewise
    table: Any  # (lanes, capacity, len(Summary))

    @classmethod
    def of(cls, rows: Array) -> Records:
        """A loop keeps all three in one array, so that recording a draw is a single write."""
        size = (rows.shape[2] - len(Summary._fields)) // 2
        return cls(*jnp.split(rows, (size, 2 * size), axis=2))


def blank_rows(lanes: Lane, capacity: int) -> Array:
    count, size = lanes.scale.shape
    return jnp.zeros((count, capacity, 2 * size + len(Summary._fields)), lanes.scale.dtype)


def row_of(point: Sample, summary: Summary) -> Array:
    table = jnp.stack([jnp.asarray(x, point.lp.dtype) for x in summary])
    return jnp.concatenate([point.position, point.force, table])


def dynamics_of(
    lane: Lane, stretched: Callable[[Array], Array], evaluate: Evaluate, data: Any
) -> Dynamics:
    def turned(v: Array) -> Array:
        return jnp.where(lane.pooled, stretched(v), v)

    def lp_and_force(position: Array) -> tuple[Array, Array]:
        lp, gradient = (x.astype(position.dtype) for x in evaluate(position, data))
        # Or XLA would repeat their last operations for each use, with other rounding, and a lane
        # that goes on from a checkpoint would not find the very force that it had.
        return lax.optimization_barrier((lp, turned(lane.scale * gradient)))

    return Dynamics(lambda momentum: lane.scale * turned(momentum), lp_and_force)


def noise(lane: Lane, orders: Orders, steps: Array | int) -> tuple[Array, Array]:
    """A momentum and a row of uniforms, for when so many steps of the lane's next draw are done."""
    key = jax.random.wrap_key_data(lane.key, impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, orders.first + lane.count), steps)
    normals = jax.random.normal(key, (len(lane.scale) + 4,), lane.scale.dtype)
    uniforms = 0.5 * lax.erfc(normals[:4] * 0.5**0.5)
    return lax.optimization_barrier((normals[4:], uniforms))  # made once, for their many uses


def energy_error(energy: Array, first_energy: Array) -> Array:
    return jnp.where(jnp.isfinite(energy), energy - first_energy, jnp.inf)
