"""The compiled kernel of one NUTS or HMC chain, which takes a chunk of draws in each call.

It holds no random number generator, and one call of the gradient. It can stop after any step and go
on from there, so where a run is cut into chunks has no effect on its draws. A tick is a gradient.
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
from probgraph.inference.mcmc.kernels import nuts
from probgraph.inference.mcmc.kernels.hamiltonian import (
    FOR_JITTER,
    GROWING,
    Candidate,
    DrawStats,
    Dynamics,
    PhasePoint,
    adapt_step_size,
    choose,
    jitter_step_size,
)
from probgraph.inference.mcmc.kernels.nuts import Tree, TreeScalars
from probgraph.inference.mcmc.kernels.yeo_johnson import (
    Transformed,
    TransformedData,
    YeoJohnson,
    may_transform,
)
from probgraph.inference.target import Target
from probgraph.inference.traced import read, write

UNIFORMS_SHAPE = (4096, 4)  # a row per tick: three for the tree, one for the step's jitter
USUAL_DEPTH = 12  # any limit up to this shares one executable
MAX_LOG_STEP = 50.0  # a flat density would otherwise drive the step to infinity


class Cursor(NamedTuple):
    """A chain's counters and step-size adaptation between two ticks."""

    draw: Any  # the next row of the momenta and of the records
    tick: Any  # the next row of the uniforms
    log_step: Any
    reversals: Any  # how often the step size has changed course
    last_miss: Any  # the previous acceptance rate, less its target

    @classmethod
    def initial(cls) -> Cursor:
        return cls(0, 0, 0.0, 0.0, 0.0)


class Controls(NamedTuple):
    """What the host asks of one chunk."""

    draw_limit: Any
    tick_limit: Any
    max_depth: Any
    step_factor: Any  # the step size is step_factor exp(log_step)
    jitter: Any
    adapting: Any  # 1 or 0
    target_accept: Any
    tolerance: Any = np.inf  # see `halving`
    probing: Any = 0.0  # if 1, each draw starts afresh, at the point in its row of the momenta


class ChunkState(NamedTuple):
    """All that one chunk hands to the next. Few arrays make for a cheap call."""

    # A Cursor, Controls, lp and energy of the proposal and of the candidate, then TreeScalars. They
    # are unpacked inside the loop: outside it, XLA would hand so many slices to a pool of threads.
    scalars: Any
    vectors: Any  # (10, size): those of the proposal, the candidate, the tip and the tail
    stack: Any
    records: Any  # (capacity, 2 size + len(DrawStats))

    @property
    def cursor(self) -> Cursor:
        """Read on the host."""
        return Cursor(*np.asarray(self.scalars)[: len(Cursor._fields)].tolist())

    def with_controls(self, cursor: Cursor, controls: Controls) -> ChunkState:
        """The state to pass to the next chunk."""
        scalars = np.array(self.scalars)
        scalars[: len(cursor) + len(controls)] = (*cursor, *controls)
        return self._replace(scalars=scalars)


class HamiltonianKernel:
    """The compiled chunk for one target, and the arrays that its chains share."""

    def __init__(
        self,
        target: Target,
        max_depth: int,
        metric_form: str,
        on_compile: Callable[[], object] | None = None,
        grow: Callable[..., tuple[Array, Tree]] = nuts.grow,
    ) -> None:
        xla.prepare()  # before the data start the backend
        self.size = size = target.size
        self._max_rank = metrics.max_rank(size, metric_form)
        self.capacity = int(np.clip(2**15 // size, 4, 512))  # draws per chunk
        stack = np.zeros((max(max_depth, USUAL_DEPTH) + 2, 3 * size))
        records = np.zeros((self.capacity, 2 * size + len(DrawStats._fields)))
        self._packed: tuple[metrics.Metric, Array] | None = None
        self._may_transform = may_transform(size, metric_form)
        evaluate = Transformed(target.evaluate) if self._may_transform else target.evaluate
        with xla.double_precision():
            self._model_data, self._stack, self._records = jax.device_put(
                (target.data, stack, records)
            )
            self.set_coordinates(target.data.centring, None)
            self._origin = self.state_at(np.zeros(size), np.zeros(size), 0.0)
            self._unit_metric = self.pack(metrics.Metric.diagonal(np.ones(size)))
        self._no_uniforms, momenta = (
            xla.aligned_zeros(UNIFORMS_SHAPE),
            np.zeros((self.capacity, size)),
        )
        arguments = self._origin, self._unit_metric, momenta, self._no_uniforms, self.data
        self.run = xla.compile_function(
            partial(_chunk, evaluate, grow),
            *arguments,
            one_kernel=True,
            serial=True,
            on_compile=on_compile,
        )

    def set_coordinates(self, centring: np.ndarray, transform: YeoJohnson | None) -> None:
        """Say what positions mean from now on. Call it in double precision."""
        self.centring, self.transform = centring, transform
        self.data: Any = self._model_data._replace(centring=jax.device_put(centring))
        if self._may_transform:
            parameters = np.array(transform or YeoJohnson.identity(self.size))
            self.data = TransformedData(self.data, jax.device_put(parameters))

    def pack(self, metric: metrics.Metric) -> Array:
        """`metric` as the chunk takes it. Chains mostly share one, so the last is remembered."""
        known = self._packed
        if known is None or known[0] is not metric:
            known = self._packed = (
                metric,
                _to_device_if_large(metrics.pack(metric, self._max_rank)),
            )
        return known[1]

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, or -inf unless all is finite, and its gradient, at each row.

        From a point of log density -inf, a step of length zero is accepted unless it diverges,
        so the kernel that samples also evaluates, and no second program need be compiled.
        """
        size, rows = self.size, xla.aligned_zeros((self.capacity, self.size))
        records = np.empty((len(positions), 2 * size + len(DrawStats._fields)))
        for start in range(0, len(positions), self.capacity):
            block = positions[start : start + self.capacity]
            rows[: len(block)] = block
            controls = Controls(len(block), len(block), 1, 0.0, 0.0, 0.0, 0.0, probing=1.0)
            state = self._origin.with_controls(Cursor.initial(), controls)
            state = self.run(state, self._unit_metric, rows, self._no_uniforms, self.data)
            records[start : start + len(block)] = np.asarray(state.records)[: len(block)]
        lp = DrawStats.of(records[:, 2 * size :]).lp
        return np.where(np.isfinite(positions).all(axis=1), lp, -np.inf), records[
            :, size : 2 * size
        ]

    def draw(
        self,
        start: tuple[np.ndarray, float, np.ndarray],
        metric: metrics.Metric,
        controls: Controls,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """The record of one draw from a position, its log density and its gradient."""
        position, lp, gradient = start
        state = self.state_at(position, metric.whiten_gradient(gradient), lp)
        momenta, uniforms = (
            xla.aligned_zeros((self.capacity, self.size)),
            xla.aligned_zeros(UNIFORMS_SHAPE),
        )
        rng.standard_normal(out=momenta[0])
        while not state.cursor.draw:
            rng.random(out=uniforms[: controls.tick_limit])
            state = state.with_controls(Cursor.initial(), controls)
            state = self.run(state, self.pack(metric), momenta, uniforms, self.data)
        return np.array(np.asarray(state.records)[0])

    def state_at(self, position: np.ndarray, gradient: np.ndarray, lp: float) -> ChunkState:
        """The state of a chain between two draws. `gradient` is in whitened coordinates."""
        tree = np.zeros(4 + len(TreeScalars._fields))  # its outcome is NOT_STARTED
        tree[0] = lp
        scalars = np.concatenate([np.zeros(len(Cursor._fields) + len(Controls._fields)), tree])
        vectors = np.zeros((10, self.size))
        vectors[:2] = position, gradient
        return ChunkState(scalars, vectors, self._stack, self._records)


def _to_device_if_large(array: np.ndarray) -> Any:
    """A large array is moved to the device once; a small one is cheaper to pass each time."""
    return jax.device_put(array) if array.size > 2**12 else array


def _chunk(
    value_and_grad: Callable[..., tuple[Array, ...]],
    grow: Callable[..., tuple[Array, Tree]],
    state: ChunkState,
    metric: Array,
    momenta: Array,
    uniforms: Array,
    data: Any,
) -> ChunkState:
    """Advance until `draw_limit` draws are recorded or `tick_limit` uniforms are spent."""

    def lp_and_gradient(position: Array) -> tuple[Array, Array]:
        lp, gradient = value_and_grad(position, data)
        return lp.astype(float), metrics.multiply(metric, gradient.astype(float), transpose=True)

    def has_work(state: ChunkState) -> Array:
        cursor, controls = _unpack_controls(iter(_split(state.scalars)))
        return (cursor.draw < controls.draw_limit) & (cursor.tick < controls.tick_limit)

    def one_draw(state: ChunkState) -> ChunkState:
        cursor, controls, tree = _unpack(state)
        draw, tick = cursor.draw.astype(int), cursor.tick.astype(int)
        step_size = controls.step_factor * lax.exp(cursor.log_step)
        step_size = jitter_step_size(
            step_size, controls.jitter, _split(read(uniforms, tick))[FOR_JITTER]
        )
        momentum, zero = read(momenta, draw), lax.full_like(tree.proposal.gradient, 0)
        unknown = tree.proposal._replace(position=momentum, gradient=zero, lp=lax.full((), -np.inf))
        proposal, momentum = choose(
            controls.probing > 0, (unknown, zero), (tree.proposal, momentum)
        )
        tree = nuts.start_tree(tree._replace(proposal=proposal), momentum, step_size)
        max_depth, tick_limit = controls.max_depth.astype(int), controls.tick_limit.astype(int)
        dynamics = Dynamics(partial(metrics.multiply, metric), lp_and_gradient, controls.tolerance)
        tick, tree = grow(tree, dynamics, max_depth, uniforms, tick, tick_limit)

        # The record of an unfinished tree is written too, and overwritten when the tree ends.
        totals, point = tree.scalars, tree.proposal
        acceptance_rate = totals.acceptance / totals.steps.astype(float)
        stats = DrawStats(
            lp=point.lp,
            energy=point.energy,
            acceptance_rate=acceptance_rate,
            step_size=lax.abs(totals.step),
            n_steps=totals.steps + totals.extra_steps,
            max_energy_error=totals.max_energy_error,
            outcome=totals.outcome,
            extra_steps=totals.extra_steps,
        )
        records = write(state.records, draw, point.position, point.gradient, _join(stats))
        following = _next_draw(cursor, acceptance_rate, controls)
        cursor = choose(totals.outcome == GROWING, cursor, following)
        return _pack(cursor._replace(tick=tick), controls, tree, records)

    return lax.while_loop(has_work, one_draw, state)


def _next_draw(cursor: Cursor, acceptance_rate: Array, controls: Controls) -> Cursor:
    """Count a draw, and in warm-up move the step size towards the target acceptance rate."""
    miss = controls.adapting * (acceptance_rate - controls.target_accept)
    change, reversals = adapt_step_size(miss, cursor.last_miss, cursor.reversals)
    log_step = lax.min(cursor.log_step + change, MAX_LOG_STEP)
    return cursor._replace(
        draw=cursor.draw + 1.0, log_step=log_step, reversals=reversals, last_miss=miss
    )


def _pack(cursor: Cursor, controls: Controls, tree: Tree, records: Array) -> ChunkState:
    scalars = _join((*cursor, *controls, *tree.proposal[2:], *tree.candidate[2:], *tree.scalars))
    vectors = (*tree.proposal[:2], *tree.candidate[:2], *tree.tip, *tree.tail)
    rows = lax.concatenate([lax.reshape(v, (1, len(v))) for v in vectors], 0)
    return ChunkState(scalars, rows, tree.stack, records)


def _unpack_controls(scalars: Iterator[Array]) -> tuple[Cursor, Controls]:
    cursor = Cursor(*islice(scalars, len(Cursor._fields)))
    return cursor, Controls(*islice(scalars, len(Controls._fields)))


def _unpack(state: ChunkState) -> tuple[Cursor, Controls, Tree]:
    scalars, vectors = iter(_split(state.scalars)), iter(_split(state.vectors))
    cursor, controls = _unpack_controls(scalars)
    proposal, candidate = (Candidate(*islice(vectors, 2), *islice(scalars, 2)) for _ in range(2))
    tip, tail = (PhasePoint(*islice(vectors, 3)) for _ in range(2))
    counts = [x.astype(int) for x in islice(scalars, 5)]
    tree_scalars = TreeScalars(*counts, *scalars)
    return cursor, controls, Tree(proposal, candidate, tip, tail, tree_scalars, state.stack)


def _split(array: Array) -> list[Array]:
    return [lax.index_in_dim(array, i, keepdims=False) for i in range(len(array))]


def _join(scalars: tuple[Array, ...]) -> Array:
    return lax.concatenate([lax.reshape(x.astype(float), (1,)) for x in scalars], 0)
