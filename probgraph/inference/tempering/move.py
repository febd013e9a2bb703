"""One NUTS move on one rung, with a step that shrinks in a mode narrower than the rung's metric.

Swaps bring a rung points from every mode, and one step size cannot suit them all. So the log step
is drawn uniformly from an interval of width `STEP_RANGE`, whose upper end falls with the curvature
at the start. NUTS is reversible for each step size, so the move is exact if it is kept only when
that step could also have been drawn at its end. Within a normal mode it always is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels import nuts
from probgraph.inference.mcmc.kernels.hamiltonian import (
    GROWING,
    NOT_STARTED,
    Candidate,
    DrawStats,
    Dynamics,
    PhasePoint,
    choose,
)
from probgraph.inference.traced import STRIDE, mix

STEP_RANGE = math.log(2.5)
USUAL_CURVATURE = 1.5  # in whitened coordinates. Only a greater one shortens the step.
PROBE_LENGTH = 1e-3  # of the difference that measures it
PROBE_GRADIENTS = 4  # two at each end of a move
TICKS = 8  # the leapfrog steps for which uniforms are made at a time


class Point(NamedTuple):
    """A position on a rung."""

    position: Array
    gradient: Array  # in whitened coordinates
    lp: Array
    log_likelihood: Array  # minus infinity unless the density and its gradient are finite
    log_step_limit: Array  # the upper end of the log step, less the rung's own


def subkey(key: Array, index: Any) -> Array:
    """The key of one of the uses of `key`, or of each in an array."""
    return mix(key + (jnp.asarray(index).astype(np.uint64) + np.uint64(1)) * STRIDE)


def uniforms(key: Array, count: int) -> Array:
    """Numbers strictly between 0 and 1."""
    bits = subkey(key, lax.iota(np.uint64, count)) >> np.uint64(12)
    return (bits.astype(np.int64).astype(float) + 0.5) * 2.0**-52


def move(
    evaluate: Callable[[Array], list[Array]],
    metric: Array,
    position: Array,
    log_step: Array,
    max_depth: Array,
    stack: Array,
    key: Array,
) -> tuple[Point, Point, DrawStats, Array]:
    """The start, the point that follows it, the trajectory's statistics, and the stack.

    Args:
        evaluate: `position -> log density, gradient, log likelihood`.
        metric: As `metrics.pack` lays it out.
        position: Where to start.
        log_step: The log of the rung's longest step.
        max_depth: The limit on the tree. With 0 the start is only evaluated.
        stack: Working space for the tree.
        key: Fixes the random numbers.
    """
    size = len(position)

    def whitened(position: Array) -> tuple[Array, Array, Array]:
        lp, gradient, log_likelihood = evaluate(position)
        return lp, metrics.multiply(metric, gradient, transpose=True), log_likelihood

    dynamics = Dynamics(partial(metrics.multiply, metric), lambda x: whitened(x)[:2])
    direction = jnp.where(uniforms(subkey(key, 0), size) < 0.5, -1.0, 1.0) / math.sqrt(size)
    offset = dynamics.velocity(PROBE_LENGTH * direction)

    def point_at(position: Array) -> Point:
        lp, gradient, log_likelihood = lax.map(whitened, jnp.stack([position, position + offset]))
        curvature = jnp.linalg.norm(gradient[1] - gradient[0]) / PROBE_LENGTH
        excess = jnp.where(jnp.isfinite(curvature), curvature / USUAL_CURVATURE, 1.0)
        is_finite = jnp.isfinite(lp[0] + log_likelihood[0] + gradient[0].sum())
        log_likelihood = jnp.where(is_finite, log_likelihood[0], -np.inf)
        limit = -0.5 * jnp.log(jnp.maximum(excess, 1.0))
        return Point(position, gradient[0], lp[0], log_likelihood, limit)

    def is_growing(state: tuple[Array, nuts.Tree]) -> Array:
        return (state[1].scalars.outcome == GROWING) & (max_depth > 0)

    def grow(state: tuple[Array, nuts.Tree]) -> tuple[Array, nuts.Tree]:
        turn, tree = state
        rows = uniforms(subkey(key, turn), 3 * TICKS).reshape(TICKS, 3)
        first, limit = jnp.asarray(0), jnp.asarray(TICKS)
        return turn + 1, nuts.grow(tree, dynamics, max_depth, rows, first, limit)[1]

    start = point_at(position)
    shift = start.log_step_limit - STEP_RANGE * uniforms(subkey(key, 1), 1)[0]
    momentum = math.sqrt(2) * lax.erf_inv(2 * uniforms(subkey(key, 2), size) - 1)
    tree = nuts.start_tree(_tree_at(start, stack), momentum, jnp.exp(log_step + shift))
    _, (proposal, *_, totals, stack) = lax.while_loop(is_growing, grow, (jnp.asarray(3), tree))

    end = point_at(proposal.position)
    is_kept = (shift <= end.log_step_limit) & (shift >= end.log_step_limit - STEP_RANGE)
    is_kept &= jnp.isfinite(end.log_likelihood)
    end = choose(is_kept, end, start)
    stats = DrawStats(
        lp=end.lp,
        energy=jnp.where(is_kept, proposal.energy, totals.first_energy),
        acceptance_rate=totals.acceptance / jnp.maximum(totals.steps, 1),
        step_size=jnp.abs(totals.step),
        n_steps=totals.steps,
        max_energy_error=totals.max_energy_error,
        outcome=totals.outcome,
    )
    return start, end, stats, stack


def _tree_at(point: Point, stack: Array) -> nuts.Tree:
    """A tree that has not started, with this point as its proposal."""
    proposal = Candidate(point.position, point.gradient, point.lp, point.lp)
    end = PhasePoint(point.position, point.gradient, point.gradient)
    counts = np.array([NOT_STARTED, 0, 0, 0, 0], np.int64)
    scalars = nuts.TreeScalars(*counts, *np.zeros(len(nuts.TreeScalars._fields) - len(counts)))
    return nuts.Tree(proposal, proposal, end, end, scalars, stack)
