"""Slice sampling by stepping out and shrinking (Neal 2003), which needs no gradient.

A move samples along one axis of the whitened coordinates z, and a draw is a move along each. Every
move has a row of uniforms to itself, so where a run is cut into chunks has no effect on its draws.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probgraph.core.runtime import xla
from probgraph.inference.mcmc.backends.threads import Draws, Plan
from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.progress import CHUNK_SECONDS
from probgraph.inference.target import Target
from probgraph.inference.traced import read, write

WIDTH = 4.0  # of the first interval, in standard deviations
MOST_STEPS_OUT = 16
# A move that runs out of uniforms stays put. Its reverse would too, so the chain remains exact.
UNIFORMS = 64
FOR_LEVEL, FOR_PLACE, FOR_STEPS, FOR_SHRINKING = range(4)  # the last is the first of many


class SliceMark(NamedTuple):
    """A chain between two draws of a run."""

    count: int  # type: ignore[assignment]
    position: np.ndarray
    lp: float
    metric: Metric
    evaluations: int
    moves: int  # so far, each of which took a row of uniforms


class Sweeps(Draws):
    """Draws whose `n_steps` counts evaluations of the density."""

    def stats(self) -> dict[str, np.ndarray]:
        lp, evaluations = self.summary.lp[: self.count], self.summary.n_steps[: self.count]
        return {"lp": lp, "n_steps": evaluations.astype(np.int64)}


class SliceKernel:
    """The compiled chunk of moves for one target, and the arrays that its chains share."""

    def __init__(
        self, target: Target, metric_form: str, on_compile: Callable[[], object] | None
    ) -> None:
        xla.prepare()  # before the data start the backend
        self.size, self.coordinates = target.size, target.data[0]
        self.room = metrics.most_directions(self.size, metric_form)
        self.capacity = int(np.clip(2**15 // self.size, 4, 512))  # moves per chunk
        with xla.double_precision():
            self.data = jax.device_put(target.data)
        packed = metrics.pack(Metric.diagonal(np.ones(self.size)), self.room)
        uniforms = np.zeros((self.capacity, UNIFORMS))
        arguments = (np.zeros(self.size + 1), np.zeros(2, np.int64), packed, uniforms, self.data)
        chunk = functools.partial(_chunk, target.evaluate)
        self.run = xla.compile_function(chunk, *arguments, one_kernel=True, on_compile=on_compile)


class SliceChain:
    """A chain of slice moves, with the attributes of `Chain` that the runner and driver use."""

    def __init__(self, kernel: SliceKernel, seed: np.random.SeedSequence) -> None:
        self.position, self.lp = np.zeros(kernel.size), -math.inf
        self.metric = Metric.diagonal(np.ones(kernel.size))
        self.evaluations = self._moves_made = 0
        self.seconds_per_draw = math.inf
        self._kernel, self._rng = kernel, np.random.default_rng(seed.spawn(1)[0])
        self._uniforms = xla.aligned_zeros((kernel.capacity, UNIFORMS))

    def place(self, position: np.ndarray) -> bool:
        """Move to `position` if the log density is finite there.

        From a point of log density -inf, a move of length zero finds the true one.
        """
        still = metrics.pack(Metric.diagonal(np.zeros_like(position)), self._kernel.room)
        self._uniforms[0] = 0.5
        (record,) = self._moves(np.append(position, -math.inf), 0, 1, still)
        self.position, self.lp = position, float(record[-2])
        return math.isfinite(self.lp)

    def mark(self) -> SliceMark:
        """The chain as it would start a run."""
        return SliceMark(0, self.position, self.lp, self.metric, self.evaluations, self._moves_made)

    def resume(self, mark: SliceMark) -> None:
        """Make a new chain, with the seed of the one that left `mark`, ready to go on from it."""
        _, self.position, self.lp, self.metric, self.evaluations, self._moves_made = mark
        self._rng.bit_generator.advance(mark.moves * UNIFORMS)  # type: ignore[attr-defined]

    def run(self, draws: Draws, plan: Plan) -> Iterator[int]:
        """Fill the rest of `draws`, yielding their count after each chunk.

        Call it in double precision.
        """
        kernel, size = self._kernel, self._kernel.size
        packed = jax.device_put(metrics.pack(self.metric, kernel.room))
        mark = draws.mark = draws.mark or self.mark()
        point, done = np.append(mark.position, mark.lp), size * draws.count
        while left := size * len(draws.positions) - done:
            affordable = max(1, int(size * CHUNK_SECONDS / self.seconds_per_draw))
            count = min(left, affordable, kernel.capacity)
            self._rng.random(out=self._uniforms[:count])
            began = time.perf_counter()
            records = self._moves(point, done % size, count, packed)
            self.seconds_per_draw = size * max(time.perf_counter() - began, 1e-9) / count

            draw, axis = np.divmod(np.arange(done, done + count), size)
            np.add.at(draws.summary.n_steps, draw, records[:, -1])
            ends = axis == size - 1
            draws.positions[draw[ends]] = records[ends, :size]
            draws.summary.lp[draw[ends]] = records[ends, size]
            point, done = records[-1, :-1], done + count
            if (last := done // size - 1) >= draws.count:
                evaluations = int(draws.summary.n_steps[draws.count : last + 1].sum())
                mark = draws.mark = mark._replace(
                    count=last + 1,
                    position=draws.positions[last],
                    lp=float(draws.summary.lp[last]),
                    evaluations=mark.evaluations + evaluations,
                    moves=mark.moves + size * (last + 1 - draws.count),
                )
                draws.count = mark.count
            yield draws.count
        self.position, self.lp, self._moves_made = mark.position.copy(), mark.lp, mark.moves

    def _moves(self, point: np.ndarray, axis: int, count: int, packed: Any) -> np.ndarray:
        span = np.array([axis, count], np.int64)
        records = self._kernel.run(point, span, packed, self._uniforms, self._kernel.data)
        records = np.asarray(records)[:count]
        self.evaluations += int(records[:, -1].sum())
        return records


def _chunk(
    evaluate: Callable[..., tuple[Array, ...]],
    point: Array,
    span: Array,
    metric: Array,
    uniforms: Array,
    data: tuple[Array, ...],
) -> Array:
    """From (position, lp), move along `span` = (first axis, count) axes in turn.

    Each move gives a row of (position, lp, evaluations).
    """
    size = len(point) - 1

    def one_move(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, lp, records = state
        axis = (jnp.arange(size) == lax.rem(span[0] + i, size)).astype(float)
        direction = WIDTH * metrics.multiply(metric, axis)
        density = functools.partial(_along, evaluate, data, position, direction)
        offset, lp, evaluations = _slice(density, lp, read(uniforms, i))
        position = position + offset * direction
        return position, lp, write(records, i, position, lp, evaluations.astype(float))

    start = point[:-1], point[-1], jnp.zeros((len(uniforms), size + 2))
    return lax.fori_loop(0, span[1], one_move, start)[-1]


def _along(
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


def _slice(density: Callable[[Array], Array], lp: Array, uniforms: Array) -> tuple[Array, ...]:
    """One move on a line, from 0. All three stages share a loop, to compile the density once."""
    level = lp + jnp.log1p(-uniforms[FOR_LEVEL])

    def one_trial(now: _Search) -> _Search:
        lowers = now.low_steps > 0
        raises = ~lowers & (now.high_steps > 0)
        shrinks = ~lowers & ~raises
        within = now.low + (now.high - now.low) * read(uniforms, now.column)
        offset = jnp.where(lowers, now.low, jnp.where(raises, now.high, within))
        found = density(offset)
        inside = jnp.isfinite(found) & (found >= level)
        accepted = shrinks & inside
        return _Search(
            jnp.where(shrinks & (offset < 0), offset, now.low - (lowers & inside)),
            jnp.where(shrinks & (offset >= 0), offset, now.high + (raises & inside)),
            jnp.where(lowers, inside * (now.low_steps - 1), now.low_steps),
            jnp.where(raises, inside * (now.high_steps - 1), now.high_steps),
            jnp.where(accepted, UNIFORMS, now.column + shrinks),
            now.evaluations + 1,
            jnp.where(accepted, offset, 0.0),
            jnp.where(accepted, found, lp),
        )

    # The steps are split between the ends at random, or the limit would break reversibility.
    budget = jnp.where(jnp.isfinite(lp), MOST_STEPS_OUT, 0)
    low, low_steps = -uniforms[FOR_PLACE], ((budget + 1) * uniforms[FOR_STEPS]).astype(int)
    column = jnp.where(jnp.isfinite(lp), FOR_SHRINKING, UNIFORMS - 1)  # one trial places a chain
    start = _Search(low, low + 1, low_steps, budget - low_steps, column, 0, 0.0, lp)
    end = lax.while_loop(lambda now: now.column < UNIFORMS, one_trial, start)
    return end.offset, end.lp, end.evaluations
