"""What the vectorized kernels share: the chains' state, the metric and the random numbers.

A draw's random numbers depend only on its chain's key, its number and its step. So neither the
chunks, nor the other chains, nor the devices have any effect on them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probgraph.inference.mcmc.kernels.hamiltonian import (
    Candidate,
    DrawStats,
    Dynamics,
    adapt_step_size,
)
from probgraph.inference.mcmc.kernels.metric import MATRIX_SIZE

Evaluate = Callable[[Array, Any], tuple[Array, ...]]

STEP_RANGE = 1e-30, 1e20  # float32 can hold either


class ChunkParameters(NamedTuple):
    """What the host asks of every chain in one chunk. A run of draws takes several chunks."""

    first_draw: Any  # the number of the run's first draw
    max_draws: Any  # in the run
    max_gradients: Any  # in the run
    max_ticks: Any  # in the chunk
    max_depth: Any
    jitter: Any
    is_warmup: Any
    adapting: Any  # 1 if the step sizes adapt, or else 0
    target_accept: Any
    tolerance: Any  # see `halving`


class StepSize(NamedTuple):
    """A step size and the state of its adaptation: see `adapt_step_size`."""

    size: Any
    reversals: Any
    last_miss: Any

    def adapt(self, acceptance_rate: Array, parameters: ChunkParameters) -> StepSize:
        miss = parameters.adapting * (acceptance_rate - parameters.target_accept)
        change, reversals = adapt_step_size(miss, self.last_miss, self.reversals)
        return StepSize(jnp.clip(self.size * jnp.exp(change), *STEP_RANGE), reversals, miss)


class ChainState(NamedTuple):
    """One chain on the device. The kernels take these stacked along a leading chain axis.

    Until it has taken a gradient, a chain knows only `point.position`, and its first tick evaluates
    that. So each kernel holds one call of the density, and the host keeps no gradient.
    """

    key: Any  # the two words of a Threefry key
    scale: Any  # the diagonal of its metric
    pooled: Any  # whether its metric has the shared directions too
    weight: Any  # in averages over chains: 1 if it is pooled and is not padding, or else 0
    step: StepSize
    max_steps: Any  # in a draw of ChEES
    draws: Any  # finished in this run
    gradients: Any  # taken in this run
    point: Candidate  # its last draw, or the proposal of the trajectory in progress
    trajectory: Any  # the state that is particular to the kernel


Carry = tuple[Array, ChainState, Array]  # of a chunk's loop: ticks so far, chains and records


class Directions(NamedTuple):
    """The part of a `Metric` that chains share. Unused rows are zero, and their stretch is 1."""

    rows: Any
    stretch: Any

    def map(self, power: int) -> Callable[[Array], Array]:
        """v -> (I + U' diag(stretch^power - 1) U) v. Over the chains, that is a matrix product."""
        rows, extra = self.rows, self.stretch**power - 1
        rank, size = rows.shape
        if rank == 0:
            return lambda v: v
        factors = (rows.T * extra, rows) if 2 * rank <= size else ((rows.T * extra) @ rows,)
        is_used = jnp.any(extra != 0)

        def stretch(v: Array) -> Array:
            change = v
            for factor in factors:
                change = change @ factor
            return v + change

        def stretch_if_used(v: Array) -> Array:
            return lax.cond(is_used, stretch, lambda v: v, v)

        if size <= MATRIX_SIZE:
            return stretch
        # A branch costs an accelerator more than the product does.
        return lambda v: lax.platform_dependent(v, cpu=stretch_if_used, default=stretch)


class ChunkRecords(NamedTuple):
    """The draws of one chunk. Each chain fills its own rows from the first on."""

    positions: Any  # (chain, capacity, size)
    gradients: Any  # likewise, with respect to z
    table: Any  # (chain, capacity, len(DrawStats))

    @classmethod
    def of(cls, rows: Array) -> ChunkRecords:
        """Split the one array in which a loop keeps all three, so that a draw is a single write."""
        size = (rows.shape[2] - len(DrawStats._fields)) // 2
        return cls(*jnp.split(rows, (size, 2 * size), axis=2))


def empty_records(chains: ChainState, capacity: int) -> Array:
    count, size = chains.scale.shape
    return jnp.zeros((count, capacity, 2 * size + len(DrawStats._fields)), chains.scale.dtype)


def record_of(point: Candidate, stats: DrawStats) -> Array:
    table = jnp.stack([jnp.asarray(x, point.lp.dtype) for x in stats])
    return jnp.concatenate([point.position, point.gradient, table])


def dynamics_of(
    chain: ChainState, stretch: Callable[[Array], Array], evaluate: Evaluate, data: Any
) -> Dynamics:
    def stretch_if_pooled(v: Array) -> Array:
        return jnp.where(chain.pooled, stretch(v), v)

    def lp_and_gradient(position: Array) -> tuple[Array, Array]:
        lp, gradient = (x.astype(position.dtype) for x in evaluate(position, data))
        # Without the barrier XLA repeats their last operations for each use, with other rounding,
        # and a chain that goes on from a checkpoint would not find the very gradient that it had.
        return lax.optimization_barrier((lp, stretch_if_pooled(chain.scale * gradient)))

    return Dynamics(lambda momentum: chain.scale * stretch_if_pooled(momentum), lp_and_gradient)


def random_numbers(
    chain: ChainState, parameters: ChunkParameters, steps: Array | int
) -> tuple[Array, Array]:
    """A momentum and four uniforms, for when so many steps of the chain's next draw are done."""
    key = jax.random.wrap_key_data(chain.key, impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, parameters.first_draw + chain.draws), steps)
    normals = jax.random.normal(key, (len(chain.scale) + 4,), chain.scale.dtype)
    uniforms = 0.5 * lax.erfc(normals[:4] * 0.5**0.5)
    return lax.optimization_barrier((normals[4:], uniforms))  # made once, for their many uses
