"""The one compiled function: grow trees and record draws until a limit is reached.

It holds no random number generator and one call of the gradient. It can stop at any tick and go
on from there, so where a run is cut into chunks has no effect on its draws.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from probgraph.core.runtime import xla
from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels import nuts as trees
from probgraph.inference.mcmc.kernels import yeo_johnson as warps
from probgraph.inference.mcmc.kernels.nuts import End, Sample, Tally, Tree, choose
from probgraph.inference.mcmc.kernels.yeo_johnson import Warp
from probgraph.inference.target import Target
from probgraph.inference.traced import read, write

UNIFORMS_SHAPE = (4096, 4)  # a row per tick: three for the tree, one for the step's jitter
USUAL_DEPTH = 12  # any limit up to this shares one executable
STEP_GAIN = 2.0
MAX_LOG_STEP = 50.0  # a flat density would otherwise drive the step to infinity


class Cursor(NamedTuple):
    """Where a chain stands between ticks, apart from its tree."""

    draw: Any  # the next row of the momenta and of the records
    tick: Any  # the next row of the uniforms
    log_step: Any
    reversals: Any  # how often the step size has changed course
    last_miss: Any  # the previous acceptance rate, less its target


class Controls(NamedTuple):
    """What the host asks of one chunk."""

    draw_limit: Any
    tick_limit: Any
    max_depth: Any
    step_factor: Any  # the step size is step_factor exp(log_step)
    jitter: Any
    adapting: Any  # 1 or 0
    target_accept: Any


class Summary(NamedTuple):
    """The columns that follow position and force in the record of a draw."""

    lp: Any
    energy: Any
    acceptance_rate: Any
    step_size: Any
    n_steps: Any
    max_energy_error: Any
    outcome: Any


class State(NamedTuple):
    """All that one chunk hands to the next. Few arrays make for a cheap call."""

    # A Cursor, Controls, lp and energy of the proposal and of the candidate, then a Tally. Unpacked
    # outside the loop, the controls would be so many steps that XLA gave them to a pool of threads.
    scalars: Any
    vectors: Any  # (10, size): those of the proposal, the candidate, the tip and the tail
    stack: Any
    records: Any  # (capacity, 2 size + len(Summary))


class Kernel:
    """The compiled chunk for one target, and the arrays that its chains share."""

    def __init__(
        self,
        target: Target,
        max_depth: int,
        metric_form: str,
        on_compile: Callable[[], object] | None = None,
        grow: Callable[..., tuple[Array, Tree]] = trees.grow,
    ) -> None:
        xla.prepare()  # before the data start the backend
        self.size = size = target.size
        self.room = metrics.most_directions(size, metric_form)
        self.capacity = int(np.clip(2**15 // size, 4, 512))  # draws per chunk
        stack = np.zeros((max(max_depth, USUAL_DEPTH) + 2, 3 * size))
        records = np.zeros((self.capacity, 2 * size + len(Summary._fields)))
        self._packed: tuple[metrics.Metric, Array] | None = None
        evaluate, data = target.evaluate, target.data
        self.warp: Warp | None = None
        self.may_warp = metric_form == "auto" and size <= warps.LARGEST_SIZE
        if self.may_warp:
            evaluate, data = warps.Warped(evaluate), (*data, np.array(Warp.identity(size)))
        with xla.double_precision():
            self.data, self._stack, self._records = jax.device_put((data, stack, records))
            arguments = (
                self.state_at(np.zeros(size), np.zeros(size), 0.0, Cursor(0, 0, 0, 0, 0)),
                self.pack(metrics.Metric.diagonal(np.ones(size))),
                np.zeros((self.capacity, size)),
                np.zeros(UNIFORMS_SHAPE),
                self.data,
            )
        self.run = xla.compile_function(
            partial(_chunk, evaluate, grow), *arguments, one_kernel=True, on_compile=on_compile
        )

    @property
    def coordinates(self) -> np.ndarray:
        """The first array of the data. Set it in double precision."""
        return np.asarray(self.data[0])

    @coordinates.setter
    def coordinates(self, values: np.ndarray) -> None:
        self.data = (jax.device_put(values), *self.data[1:])

    def adopt(self, warp: Warp) -> None:
        """From now on, positions are the y of `warp`. Call it in double precision."""
        self.warp, self.data = warp, (*self.data[:-1], jax.device_put(np.array(warp)))

    def pack(self, metric: metrics.Metric) -> Array:
        """`metric` as the chunk takes it. Chains mostly share one, so the last is remembered."""
        known = self._packed
        if known is None or known[0] is not metric:
            known = self._packed = (metric, _resident(metrics.pack(metric, self.room)))
        return known[1]

    def state_at(self, position: np.ndarray, force: np.ndarray, lp: float, cursor: Cursor) -> State:
        """The state of a chain that stands between two draws."""
        tree = np.zeros(4 + len(Tally._fields))  # unplanted
        tree[0] = lp
        scalars = np.concatenate([cursor, np.zeros(len(Controls._fields)), tree])
        vectors = np.zeros((10, self.size))
        vectors[:2] = position, force
        return State(scalars, vectors, self._stack, self._records)


def _resident(array: np.ndarray) -> Any:
    """A large array is moved to the device once; a small one is cheaper to pass each time."""
    return jax.device_put(array) if array.size > 2**12 else array


def _chunk(
    value_and_grad: Callable[..., tuple[Array, ...]],
    grow: Callable[..., tuple[Array, Tree]],
    state: State,
    metric: Array,
    momenta: Array,
    uniforms: Array,
    data: tuple[Array, ...],
) -> State:
    """Advance until `draw_limit` draws are recorded or `tick_limit` uniforms are spent."""

    def lp_and_force(position: Array) -> tuple[Array, Array]:
        lp, gradient = value_and_grad(position, data)
        return lp.astype(float), metrics.multiply(metric, gradient.astype(float), transpose=True)

    dynamics = trees.Dynamics(partial(metrics.multiply, metric), lp_and_force)

    def has_room(state: State) -> Array:
        cursor, asked = _orders(iter(_split(state.scalars)))
        return (cursor.draw < asked.draw_limit) & (cursor.tick < asked.tick_limit)

    def one_draw(state: State) -> State:
        cursor, asked, tree = _unpack(state)
        draw, tick = cursor.draw.astype(int), cursor.tick.astype(int)
        wobble = 2.0 * _split(read(uniforms, tick))[trees.FOR_JITTER] - 1.0
        step_size = asked.step_factor * lax.exp(cursor.log_step) * (1.0 + asked.jitter * wobble)
        tree = trees.plant(tree, read(momenta, draw), step_size)
        max_depth, tick_limit = asked.max_depth.astype(int), asked.tick_limit.astype(int)
        tick, tree = grow(tree, dynamics, max_depth, uniforms, tick, tick_limit)

        # The record of an unfinished tree is written too, and overwritten when the tree ends.
        tally, point = tree.tally, tree.proposal
        acceptance_rate = tally.acceptance / tally.steps.astype(float)
        summary = Summary(
            lp=point.lp,
            energy=point.energy,
            acceptance_rate=acceptance_rate,
            step_size=lax.abs(tally.step),
            n_steps=tally.steps,
            max_energy_error=tally.worst_error,
            outcome=tally.outcome,
        )
        records = write(state.records, draw, point.position, point.force, _join(summary))
        following = _next_draw(cursor, acceptance_rate, asked)
        cursor = choose(tally.outcome == trees.GROWING, cursor, following)
        return _pack(cursor._replace(tick=tick), asked, tree, records)

    return lax.while_loop(has_room, one_draw, state)


def _next_draw(cursor: Cursor, acceptance_rate: Array, asked: Controls) -> Cursor:
    """Count a draw, and in warm-up move the step size towards the target acceptance rate.

    This is Robbins-Monro with Kesten's (1958) rule: the gain falls only when the step changes
    course, so a step that is wrong by orders of magnitude is mended at full speed.
    """
    miss = asked.adapting * (acceptance_rate - asked.target_accept)
    reversals = cursor.reversals + (miss * cursor.last_miss < 0.0).astype(float)
    log_step = lax.min(cursor.log_step + STEP_GAIN * miss / (1.0 + reversals), MAX_LOG_STEP)
    return Cursor(cursor.draw + 1.0, cursor.tick, log_step, reversals, miss)


def _pack(cursor: Cursor, asked: Controls, tree: Tree, records: Array) -> State:
    scalars = _join((*cursor, *asked, *tree.proposal[2:], *tree.candidate[2:], *tree.tally))
    vectors = (*tree.proposal[:2], *tree.candidate[:2], *tree.tip, *tree.tail)
    rows = lax.concatenate([lax.reshape(v, (1, len(v))) for v in vectors], 0)
    return State(scalars, rows, tree.stack, records)


def _orders(scalars: Iterator[Array]) -> tuple[Cursor, Controls]:
    cursor = Cursor(*islice(scalars, len(Cursor._fields)))
    return cursor, Controls(*islice(scalars, len(Controls._fields)))


def _unpack(state: State) -> tuple[Cursor, Controls, Tree]:
    scalars, vectors = iter(_split(state.scalars)), iter(_split(state.vectors))
    cursor, asked = _orders(scalars)
    proposal, candidate = (Sample(*islice(vectors, 2), *islice(scalars, 2)) for _ in range(2))
    tip, tail = (End(*islice(vectors, 3)) for _ in range(2))
    counts = [x.astype(int) for x in islice(scalars, 4)]
    tally = Tally(*counts, *scalars)
    return cursor, asked, Tree(proposal, candidate, tip, tail, tally, state.stack)


def _split(array: Array) -> list[Array]:
    return [lax.index_in_dim(array, i, keepdims=False) for i in range(len(array))]


def _join(scalars: tuple[Array, ...]) -> Array:
    return lax.concatenate([lax.reshape(x.astype(float), (1,)) for x in scalars], 0)
