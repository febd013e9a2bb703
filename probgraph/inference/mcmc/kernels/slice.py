"""Slice sampling by stepping out and shrinking (Neal 2003), which needs no gradient.

A move samples along one axis of the whitened coordinates z, and a draw is a move along each. Every
move has a row of uniforms to itself, so where a run is cut into chunks has no effect on its draws.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.core.runtime import xla
from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.target import Target
from probgraph.inference.traced import read, write

WIDTH = 4.0  # of the first interval, in standard deviations
MAX_STEPS_OUT = 16
# A move that runs out of uniforms stays put. Its reverse would too, so the chain remains exact.
UNIFORMS_PER_MOVE = 64
FOR_LEVEL, FOR_PLACE, FOR_STEPS, FOR_SHRINKING = range(4)  # the last is the first of many


class SliceKernel:
    """The compiled chunk of moves for one target, and the arrays that its chains share."""

    def __init__(
        self, target: Target, metric_form: str, on_compile: Callable[[], object] | None
    ) -> None:
        xla.prepare()  # before the data start the backend
        self.size, self.centring = target.size, target.data.centring
        self.max_rank = metrics.max_rank(self.size, metric_form)
        self.capacity = int(np.clip(2**15 // self.size, 4, 512))  # moves per chunk
        with xla.double_precision():
            self.data = jax.device_put(target.data)
        packed = metrics.pack(Metric.diagonal(np.ones(self.size)), self.max_rank)
        uniforms = np.zeros((self.capacity, UNIFORMS_PER_MOVE))
        arguments = (np.zeros(self.size + 1), np.zeros(2, np.int64), packed, uniforms, self.data)
        chunk = functools.partial(_chunk, target.evaluate)
        self.run = xla.compile_function(
            chunk, *arguments, one_kernel=True, serial=True, on_compile=on_compile
        )


def _chunk(
    evaluate: Callable[..., tuple[Array, ...]],
    point: Array,
    span: Array,
    metric: Array,
    uniforms: Array,
    data: Any,
) -> Array:
    """From (position, lp), move along `span` = (first axis, count) axes in turn.

    Each move gives a row of (position, lp, evaluations).
    """
    size = len(point) - 1

    def one_move(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, lp, records = state
        axis = (jnp.arange(size) == lax.rem(span[0] + i, size)).astype(float)
        direction = WIDTH * metrics.multiply(metric, axis)
        density = functools.partial(_density_on_line, evaluate, data, position, direction)
        offset, lp, evaluations = _move_on_line(density, lp, read(uniforms, i))
        position = position + offset * direction
        return position, lp, write(records, i, position, lp, evaluations.astype(float))

    start = point[:-1], point[-1], jnp.zeros((len(uniforms), size + 2))
    return lax.fori_loop(0, span[1], one_move, start)[-1]


def _density_on_line(
    evaluate: Callable[..., tuple[Array, ...]], data: Any, start: Array, line: Array, offset: Array
) -> Array:
    return evaluate(start + offset * line, data)[0].astype(float)


class _Search(NamedTuple):
    """An interval around 0, and how far each of its ends may still step out."""

    low: Any
    high: Any
    low_steps: Any
    high_steps: Any
    column: Any  # of the next uniform to shrink by
    evaluations: Any
    offset: Any  # 0 until a point is accepted
    lp: Any


def _move_on_line(
    density: Callable[[Array], Array], lp: Array, uniforms: Array
) -> tuple[Array, ...]:
    """One move on a line, from 0. All three stages share a loop, to compile the density once."""
    level = lp + jnp.log1p(-uniforms[FOR_LEVEL])

    def one_trial(search: _Search) -> _Search:
        lowers = search.low_steps > 0
        raises = ~lowers & (search.high_steps > 0)
        shrinks = ~lowers & ~raises
        within = search.low + (search.high - search.low) * read(uniforms, search.column)
        offset = jnp.where(lowers, search.low, jnp.where(raises, search.high, within))
        found = density(offset)
        inside = jnp.isfinite(found) & (found >= level)
        accepted = shrinks & inside
        return _Search(
            jnp.where(shrinks & (offset < 0), offset, search.low - (lowers & inside)),
            jnp.where(shrinks & (offset >= 0), offset, search.high + (raises & inside)),
            jnp.where(lowers, inside * (search.low_steps - 1), search.low_steps),
            jnp.where(raises, inside * (search.high_steps - 1), search.high_steps),
            jnp.where(accepted, UNIFORMS_PER_MOVE, search.column + shrinks),
            search.evaluations + 1,
            jnp.where(accepted, offset, 0.0),
            jnp.where(accepted, found, lp),
        )

    # The steps are split between the ends at random, or the limit would break reversibility.
    budget = jnp.where(jnp.isfinite(lp), MAX_STEPS_OUT, 0)
    low, low_steps = -uniforms[FOR_PLACE], ((budget + 1) * uniforms[FOR_STEPS]).astype(int)
    column = jnp.where(
        jnp.isfinite(lp), FOR_SHRINKING, UNIFORMS_PER_MOVE - 1
    )  # one trial places a chain
    start = _Search(low, low + 1, low_steps, budget - low_steps, column, 0, 0.0, lp)
    end = lax.while_loop(lambda search: search.column < UNIFORMS_PER_MOVE, one_trial, start)
    return end.offset, end.lp, end.evaluations
