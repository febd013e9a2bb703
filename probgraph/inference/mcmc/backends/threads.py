"""The back end for a CPU: each chain calls the compiled kernel by itself, on a host thread.

A chain makes its random numbers in NumPy, and fills a buffer with its draws chunk by chunk.
"""

from __future__ import annotations

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph.core.runtime.xla import aligned_zeros, double_precision
from probgraph.inference.mcmc.backends.buffer import DrawBuffer
from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels.chunk import (
    UNIFORMS_SHAPE,
    Controls,
    Cursor,
    HamiltonianKernel,
)
from probgraph.inference.mcmc.kernels.hamiltonian import DrawStats, sample_stats
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.mcmc.kernels.slice import UNIFORMS_PER_MOVE, SliceKernel
from probgraph.inference.mcmc.kernels.yeo_johnson import YeoJohnson
from probgraph.inference.mcmc.state import AdaptedState, DrawPlan, WarmupState, Window, limit_blas
from probgraph.inference.progress import CHUNK_SECONDS

MIN_THREADED_SECONDS = 0.002  # less work than this costs more to hand over than it saves
MAX_KERNEL_COPIES = 64
TICKS_PER_CALL = 64  # in a single draw


class ChainSnapshot(NamedTuple):
    """A NUTS or HMC chain between two draws of a run."""

    count: int  # type: ignore[assignment]
    position: np.ndarray
    whitened_gradient: np.ndarray
    lp: float
    metric: Metric
    step_size: float  # at the start of the run
    log_step: float  # the change since then
    reversals: float
    last_miss: float  # the last acceptance rate, less its target
    ticks: int  # the gradients so far, each of which took a row of uniforms
    normals: Any  # a state of the generator of momenta
    momenta: int  # the rows that were taken from it since that state


class HamiltonianBuffer(DrawBuffer):
    """One chain's positions, their `DrawStats`, and if the plan asks, their whitened gradients."""

    def __init__(self, positions: np.ndarray, plan: DrawPlan) -> None:
        self.whitened_gradients = np.empty(positions.shape if plan.keep_gradients else (0, 0))
        self.table = np.zeros((len(positions), len(DrawStats._fields)))
        self.draw_stats = DrawStats.of(self.table)
        super().__init__(positions, whitened_gradients=self.whitened_gradients, table=self.table)

    def stats(self) -> dict[str, np.ndarray]:
        """The filled draws' statistics, under ArviZ's names."""
        return sample_stats(self.table[: self.count])


class HamiltonianChain:
    """A NUTS or HMC chain. Between runs, its state is plain arrays, numbers and two generators."""

    def __init__(self, kernel: HamiltonianKernel, seed: np.random.SeedSequence) -> None:
        self.position = np.zeros(kernel.size)
        self.gradient = np.zeros(kernel.size)
        self.lp = -math.inf
        self.metric = Metric.diagonal(np.ones(kernel.size))
        self.step_size = 1.0
        self.reversals = 0.0  # see `adapt_step_size`
        self.gradient_count = 0
        self.seconds_per_draw = math.inf

        self._seconds_per_tick = math.inf
        self._kernel = kernel
        # Each stream is read in order and in full, whatever the lengths of the chunks.
        self._normal_rng, self._uniform_rng = map(np.random.default_rng, seed.spawn(2))
        self._uniforms = aligned_zeros(UNIFORMS_SHAPE)
        self._momenta = aligned_zeros((kernel.capacity, kernel.size))
        self._tick = len(self._uniforms)

    def place(self, position: np.ndarray) -> bool:
        """Move to `position` if the log density and its gradient are finite there."""
        lp, gradient = self.evaluate(position)
        if not math.isfinite(lp):
            return False
        self.position, self.gradient, self.lp = position, gradient, lp
        return True

    def evaluate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density, which is -inf unless all is finite, and its gradient.

        From a point of log density -inf, a step of length zero is accepted unless it diverges,
        so the kernel that samples also evaluates.
        """
        probe = self._one_step(position, np.zeros_like(position), -math.inf, step_size=0.0)[0]
        return probe.lp, probe.gradient

    def snapshot(self) -> ChainSnapshot:
        """The chain's state before a run of draws."""
        return ChainSnapshot(
            count=0,
            position=self.position,
            whitened_gradient=self.metric.whiten_gradient(self.gradient),
            lp=self.lp,
            metric=self.metric,
            step_size=self.step_size,
            log_step=0.0,
            reversals=self.reversals,
            last_miss=0.0,
            ticks=self.gradient_count,
            normals=self._normal_rng.bit_generator.state,
            momenta=0,
        )

    def resume(self, snapshot: ChainSnapshot) -> None:
        """Make a new chain, with the seed of the one in `snapshot`, ready to go on from it."""
        self.position, self.lp, self.metric = snapshot.position, snapshot.lp, snapshot.metric
        self.gradient = snapshot.metric.colour_gradient(snapshot.whitened_gradient)
        self.step_size, self.reversals = snapshot.step_size, snapshot.reversals
        self.gradient_count = snapshot.ticks
        self._uniform_rng.bit_generator.advance(snapshot.ticks * UNIFORMS_SHAPE[1])  # type: ignore[attr-defined]
        self._normal_rng.bit_generator.state = snapshot.normals
        self._normal_rng.standard_normal((snapshot.momenta, self._kernel.size))

    def probe(self) -> float:
        """The acceptance rate of a single leapfrog step. The chain does not move."""
        return self._one_step(self.position, self.gradient, self.lp, self.step_size)[1]

    def _one_step(
        self, position: np.ndarray, gradient: np.ndarray, lp: float, step_size: float
    ) -> tuple[HamiltonianChain, float]:
        """A copy of this chain after a draw of one leapfrog step, and its acceptance rate."""
        probe, plan = copy.copy(self), DrawPlan(max_depth=1)
        probe.position, probe.gradient, probe.lp = position, gradient, lp
        probe.step_size = step_size
        draws = HamiltonianBuffer(np.empty((1, len(position))), plan)
        for _ in probe.run(draws, plan):
            pass
        self._tick, self.gradient_count = probe._tick, probe.gradient_count
        self._seconds_per_tick = probe._seconds_per_tick
        self.seconds_per_draw = min(self.seconds_per_draw, probe.seconds_per_draw)
        return probe, float(draws.draw_stats.acceptance_rate[0])

    def run(self, draws: HamiltonianBuffer, plan: DrawPlan) -> Iterator[int]:
        """Fill the rest of `draws`, yielding their count after each chunk.

        Call it in double precision.
        """
        kernel = self._kernel
        snapshot = draws.snapshot = draws.snapshot or self.snapshot()
        self.step_size, packed_metric = snapshot.step_size, kernel.pack(self.metric)
        cursor = Cursor(
            draw=0,
            tick=self._tick,
            log_step=snapshot.log_step,
            reversals=snapshot.reversals,
            last_miss=snapshot.last_miss,
        )
        state = kernel.state_at(snapshot.position, snapshot.whitened_gradient, snapshot.lp)
        momenta, block = self._momenta, 0

        while draws.count < len(draws.positions):
            if cursor.draw == block:
                block = min(kernel.capacity, len(draws.positions) - draws.count)
                normals = self._normal_rng.bit_generator.state
                self._normal_rng.standard_normal(out=momenta[:block])
                cursor = cursor._replace(draw=0)
            if cursor.tick >= len(self._uniforms):
                self._uniform_rng.random(out=self._uniforms)
                cursor = cursor._replace(tick=cursor.tick - len(self._uniforms))
            state = state.with_controls(cursor, self._controls(plan, block, cursor.tick))

            began = time.perf_counter()
            state = kernel.run(state, packed_metric, momenta, self._uniforms, kernel.data)
            previous, cursor = cursor, state.cursor
            ticks = int(cursor.tick - previous.tick)
            self._seconds_per_tick = (time.perf_counter() - began) / ticks
            self.gradient_count += ticks

            if cursor.draw > previous.draw:
                records = np.asarray(state.records)[int(previous.draw) : int(cursor.draw)]
                snapshot = draws.snapshot = _record(draws, records, cursor, normals)
            yield draws.count

        self.position, self.lp = snapshot.position.copy(), snapshot.lp
        self.gradient = self.metric.colour_gradient(snapshot.whitened_gradient)
        self.step_size *= math.exp(snapshot.log_step)
        self.seconds_per_draw = self._seconds_per_tick * draws.draw_stats.n_steps.mean()
        self.reversals, self._tick = snapshot.reversals, int(cursor.tick)

    def _controls(self, plan: DrawPlan, draw_limit: int, tick: float) -> Controls:
        ticks = max(1, int(CHUNK_SECONDS / max(self._seconds_per_tick, 1e-9)))
        return Controls(
            draw_limit=draw_limit,
            tick_limit=min(tick + ticks, len(self._uniforms)),
            max_depth=plan.max_depth,
            step_factor=self.step_size,
            jitter=plan.jitter,
            adapting=plan.target_accept is not None,
            target_accept=plan.target_accept or 0.0,
            tolerance=plan.tolerance,
        )


def _record(
    draws: HamiltonianBuffer, records: np.ndarray, cursor: Cursor, normals: Any
) -> ChainSnapshot:
    """Copy in a chunk's draws, and return the chain's state after the last that is complete."""
    size, before = draws.positions.shape[1], draws.snapshot
    positions, gradients, table = np.split(records, (size, 2 * size), axis=1)
    rows = slice(draws.count, draws.count + len(records))
    draws.positions[rows], draws.table[rows] = positions, table
    if len(draws.whitened_gradients):
        draws.whitened_gradients[rows] = gradients
    draws.count = rows.stop
    return before._replace(
        count=draws.count,
        position=positions[-1],
        whitened_gradient=gradients[-1],
        lp=float(draws.draw_stats.lp[draws.count - 1]),
        log_step=cursor.log_step,
        reversals=cursor.reversals,
        last_miss=cursor.last_miss,
        ticks=before.ticks + int(draws.draw_stats.n_steps[rows].sum()),
        normals=normals,
        momenta=int(cursor.draw),
    )


class ThreadedChains:
    """NUTS or HMC chains on threads, as a `Backend`.

    `draw(state, length, plan)` runs the chains for a window, and returns their buffers.
    """

    is_vectorized, dtype = False, np.dtype(np.float64)

    def __init__(
        self,
        kernel: HamiltonianKernel,
        chains: Sequence[HamiltonianChain],
        draw: Callable[[WarmupState, int, DrawPlan], Sequence[HamiltonianBuffer]],
        threads: int,
    ) -> None:
        self._kernel, self._chains, self._draw = kernel, chains, draw
        self._threads, self._seconds_per_row, self._last_steps = threads, math.inf, 0.0
        self._copies: dict[tuple[int, ...], HamiltonianKernel] = {}
        self.data_size = sum(x.size for x in jax.tree.leaves(kernel.data))

    def get_state(self, centring: np.ndarray, transform: YeoJohnson | None) -> AdaptedState:
        """The chains' positions, which are in these coordinates, and their tuning."""
        chains = self._chains
        return AdaptedState(
            positions=np.array([chain.position for chain in chains]),
            metrics=tuple(chain.metric for chain in chains),
            pooled=np.zeros(len(chains), bool),  # each chain holds a whole metric anyway
            step_sizes=np.array([chain.step_size for chain in chains]),
            reversals=np.array([chain.reversals for chain in chains]),
            centring=centring,
            transform=transform,
            lp=np.array([chain.lp for chain in chains]),
            gradients=np.array([chain.gradient for chain in chains]),
        )

    def set_state(self, state: AdaptedState) -> None:
        """Put each chain where `state` says, with its tuning. Its random numbers are its own."""
        kernel = self._kernel
        if state.centring is not kernel.centring or state.transform is not kernel.transform:
            kernel.set_coordinates(state.centring, state.transform)
        assert state.lp is not None
        assert state.gradients is not None
        for i, chain in enumerate(self._chains):
            chain.position, chain.gradient = state.positions[i], state.gradients[i]
            chain.lp, chain.metric = float(state.lp[i]), state.metrics[i]
            chain.step_size, chain.reversals = float(state.step_sizes[i]), float(state.reversals[i])

    def advance(
        self, state: WarmupState, length: int, plan: DrawPlan
    ) -> tuple[AdaptedState, Window]:
        self.set_state(state.chains)
        buffers, size = self._draw(state, length, plan), self._kernel.size
        positions = gradients = np.empty((len(buffers), 0, size))
        if plan.keep_gradients:
            positions = np.array([each.positions for each in buffers])
            with limit_blas(self, size):
                gradients = np.array(
                    [
                        each.snapshot.metric.colour_gradient(each.whitened_gradients)
                        for each in buffers
                    ]
                )
        stats = DrawStats.of(np.array([each.table for each in buffers]))
        window = Window(DrawsAndGradients(positions, gradients), stats, np.ones(len(buffers), bool))
        return self.get_state(state.chains.centring, state.chains.transform), window

    def evaluate(
        self, chains: AdaptedState, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        self.set_state(chains)
        lp, gradients = np.empty(len(positions)), np.empty(positions.shape)
        for i, position in enumerate(positions):
            lp[i], gradients[i] = self._chains[i].evaluate(position)
            if not math.isfinite(lp[i]):
                return None
        return lp, gradients

    def evaluate_many(
        self, chains: AdaptedState, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        began, threads = time.perf_counter(), self._threads_for(len(positions))
        parts = np.array_split(positions, threads) if threads > 1 else [positions]
        found = _map(self._kernel_for(chains).evaluate, parts, threads)
        if len(positions):  # the least is the best guide, since a busy machine only adds time
            seconds = threads * (time.perf_counter() - began) / len(positions)
            self._seconds_per_row = min(self._seconds_per_row, seconds)
        lp, gradients = map(np.concatenate, zip(*found))
        return lp, gradients

    def transition(
        self,
        tunings: Sequence[AdaptedState],
        labels: np.ndarray,
        start: tuple[np.ndarray, np.ndarray, np.ndarray],
        plan: DrawPlan,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        kernels, rngs = [*map(self._kernel_for, tunings)], rng.spawn(len(labels))

        def draw(i: int) -> np.ndarray:
            tuning, (positions, lp, gradients) = tunings[labels[i]], start
            step_size = tuning.step_sizes[i]
            controls = Controls(
                1, TICKS_PER_CALL, plan.max_depth, step_size, plan.jitter, 0, 0, plan.tolerance
            )
            point = positions[i], lp[i], gradients[i]
            return kernels[labels[i]].draw(point, tuning.metrics[i], controls, rngs[i])

        records = np.array(_map(draw, range(len(labels)), self._threads_for(self._last_steps)))
        positions, _, table = np.split(records, (self._kernel.size, 2 * self._kernel.size), axis=1)
        self._last_steps = DrawStats.of(table).n_steps.sum()
        return positions, table

    def probe(self, chains: AdaptedState, members: np.ndarray) -> np.ndarray:
        self.set_state(chains)
        return np.array([chain.probe() for chain in itertools.compress(self._chains, members)])

    def _kernel_for(self, chains: AdaptedState) -> HamiltonianKernel:
        """A copy of the kernel in these chains' coordinates, which remembers their metric."""
        key = id(chains.centring), id(chains.transform), id(chains.metrics[0])
        if key not in self._copies:
            if len(self._copies) >= MAX_KERNEL_COPIES:
                self._copies.clear()
            self._copies[key] = kernel = copy.copy(self._kernel)
            kernel.set_coordinates(chains.centring, chains.transform)
        return self._copies[key]

    def _threads_for(self, gradients: float) -> int:
        is_slow = MIN_THREADED_SECONDS < self._seconds_per_row * gradients < math.inf
        return self._threads if is_slow else 1


def _map(function: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list[Any]:
    def call(item: Any) -> Any:
        with double_precision():
            return function(item)

    if threads == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads, "probgraph-chain") as pool:
        return list(pool.map(call, items))


class SliceSnapshot(NamedTuple):
    """A slice chain between two draws of a run."""

    count: int  # type: ignore[assignment]
    position: np.ndarray
    lp: float
    metric: Metric
    evaluations: int
    moves: int  # so far, each of which took a row of uniforms


class SliceBuffer(HamiltonianBuffer):
    """Draws whose `n_steps` counts evaluations of the density."""

    def stats(self) -> dict[str, np.ndarray]:
        lp, evaluations = self.draw_stats.lp[: self.count], self.draw_stats.n_steps[: self.count]
        return {"lp": lp, "n_steps": evaluations.astype(np.int64)}


class SliceChain:
    """A chain of slice moves, run in the same way as a `HamiltonianChain`."""

    def __init__(self, kernel: SliceKernel, seed: np.random.SeedSequence) -> None:
        self.position, self.lp = np.zeros(kernel.size), -math.inf
        self.metric = Metric.diagonal(np.ones(kernel.size))
        self.evaluations = self._moves_made = 0
        self.seconds_per_draw = math.inf
        self._kernel, self._rng = kernel, np.random.default_rng(seed.spawn(1)[0])
        self._uniforms = aligned_zeros((kernel.capacity, UNIFORMS_PER_MOVE))

    def place(self, position: np.ndarray) -> bool:
        """Move to `position` if the log density is finite there.

        From a point of log density -inf, a move of length zero finds the true one.
        """
        zero = metrics.pack(Metric.diagonal(np.zeros_like(position)), self._kernel.max_rank)
        self._uniforms[0] = 0.5
        (record,) = self._moves(np.append(position, -math.inf), 0, 1, zero)
        self.position, self.lp = position, float(record[-2])
        return math.isfinite(self.lp)

    def snapshot(self) -> SliceSnapshot:
        """The chain's state before a run of draws."""
        return SliceSnapshot(
            count=0,
            position=self.position,
            lp=self.lp,
            metric=self.metric,
            evaluations=self.evaluations,
            moves=self._moves_made,
        )

    def resume(self, snapshot: SliceSnapshot) -> None:
        """Make a new chain, with the seed of the one in `snapshot`, ready to go on from it."""
        self.position, self.lp, self.metric = snapshot.position, snapshot.lp, snapshot.metric
        self.evaluations, self._moves_made = snapshot.evaluations, snapshot.moves
        self._rng.bit_generator.advance(snapshot.moves * UNIFORMS_PER_MOVE)  # type: ignore[attr-defined]

    def run(self, draws: HamiltonianBuffer, plan: DrawPlan) -> Iterator[int]:
        """Fill the rest of `draws`, yielding their count after each chunk.

        Call it in double precision.
        """
        kernel, size = self._kernel, self._kernel.size
        packed = jax.device_put(metrics.pack(self.metric, kernel.max_rank))
        snapshot = draws.snapshot = draws.snapshot or self.snapshot()
        point, done = np.append(snapshot.position, snapshot.lp), size * draws.count
        while left := size * len(draws.positions) - done:
            count = min(left, self._affordable_moves(), kernel.capacity)
            self._rng.random(out=self._uniforms[:count])
            began = time.perf_counter()
            records = self._moves(point, done % size, count, packed)
            self.seconds_per_draw = size * max(time.perf_counter() - began, 1e-9) / count

            draw, axis = np.divmod(np.arange(done, done + count), size)
            np.add.at(draws.draw_stats.n_steps, draw, records[:, -1])
            ends = axis == size - 1
            draws.positions[draw[ends]] = records[ends, :size]
            draws.draw_stats.lp[draw[ends]] = records[ends, size]
            point, done = records[-1, :-1], done + count
            if (last := done // size - 1) >= draws.count:
                evaluations = int(draws.draw_stats.n_steps[draws.count : last + 1].sum())
                snapshot = draws.snapshot = snapshot._replace(
                    count=last + 1,
                    position=draws.positions[last],
                    lp=float(draws.draw_stats.lp[last]),
                    evaluations=snapshot.evaluations + evaluations,
                    moves=snapshot.moves + size * (last + 1 - draws.count),
                )
                draws.count = snapshot.count
            yield draws.count
        self.position, self.lp, self._moves_made = (
            snapshot.position.copy(),
            snapshot.lp,
            snapshot.moves,
        )

    def _affordable_moves(self) -> int:
        return max(1, int(self._kernel.size * CHUNK_SECONDS / self.seconds_per_draw))

    def _moves(self, point: np.ndarray, axis: int, count: int, packed: Any) -> np.ndarray:
        span = np.array([axis, count], np.int64)
        records = self._kernel.run(point, span, packed, self._uniforms, self._kernel.data)
        records = np.asarray(records)[:count]
        self.evaluations += int(records[:, -1].sum())
        return records
