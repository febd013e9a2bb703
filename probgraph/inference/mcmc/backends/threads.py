"""One chain as the host sees it: where it stands, its random numbers, and its calls of the kernel.

Warm-up and the driver use only its public methods and attributes, so another transition kernel
needs only another class with those.
"""

from __future__ import annotations

import copy
import functools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.runtime.xla import aligned_zeros
from probgraph.inference.mcmc.backends.buffer import Room
from probgraph.inference.mcmc.kernels import nuts
from probgraph.inference.mcmc.kernels.chunk import UNIFORMS_SHAPE, Controls, Cursor, Kernel, Summary
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.progress import CHUNK_SECONDS


class Plan(NamedTuple):
    """How to take a run of draws."""

    max_depth: int
    target_accept: float | None = None  # None holds the step size still
    jitter: float = 0.0
    keep_gradients: bool = False


class Mark(NamedTuple):
    """A chain between two draws of a run. It holds nothing of the kernel's layout."""

    count: int  # type: ignore[assignment]
    position: np.ndarray
    force: np.ndarray
    lp: float
    metric: Metric
    step_size: float  # at the start of the run
    log_step: float  # the change since then
    reversals: float
    last_miss: float
    ticks: int  # the gradients so far, each of which took a row of uniforms
    normals: Any  # a state of that generator
    momenta: int  # the rows that were taken from it since that state


class Draws(Room):
    """Room for positions, their `Summary`, and if the plan asks, their forces."""

    def __init__(self, positions: np.ndarray, plan: Plan) -> None:
        self.forces = np.empty(positions.shape if plan.keep_gradients else (0, 0))
        self.table = np.zeros((len(positions), len(Summary._fields)))
        self.summary = Summary(*self.table.T)
        super().__init__(positions, forces=self.forces, table=self.table)

    @functools.cached_property
    def gradients(self) -> np.ndarray:
        return self.mark.metric.colour_gradient(self.forces)

    def stats(self) -> dict[str, np.ndarray]:
        """The filled draws' statistics, under ArviZ's names."""
        return statistics(self.table[: self.count])


def statistics(table: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of a `Summary`, which lie along the last axis, under ArviZ's names."""
    stats = Summary(*np.moveaxis(table, -1, 0))._asdict()
    outcome = stats.pop("outcome")
    return stats | {
        "n_steps": stats["n_steps"].astype(np.int64),
        "tree_depth": np.frexp(stats["n_steps"])[1].astype(np.int64),
        "diverging": outcome == nuts.DIVERGED,
        "reached_max_treedepth": outcome == nuts.FULL,
    }


class Chain:
    """A NUTS chain. Between runs, its state is plain arrays, numbers and two generators."""

    def __init__(self, kernel: Kernel, seed: np.random.SeedSequence) -> None:
        self.position = np.zeros(kernel.size)
        self.gradient = np.zeros(kernel.size)
        self.lp = -math.inf
        self.metric = Metric.diagonal(np.ones(kernel.size))
        self.step_size = 1.0
        self.reversals = 0.0  # the more there are, the more gently the step size adapts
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
        probe = self._probe(position, np.zeros_like(position), -math.inf, step_size=0.0)[0]
        return probe.lp, probe.gradient

    def mark(self) -> Mark:
        """The chain as it would start a run."""
        return Mark(
            count=0,
            position=self.position,
            force=self.metric.whiten_gradient(self.gradient),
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

    def resume(self, mark: Mark) -> None:
        """Make a new chain, with the seed of the one that left `mark`, ready to go on from it."""
        self.metric, self.gradient_count = mark.metric, mark.ticks
        self._uniform_rng.bit_generator.advance(mark.ticks * UNIFORMS_SHAPE[1])  # type: ignore[attr-defined]
        self._normal_rng.bit_generator.state = mark.normals
        self._normal_rng.standard_normal((mark.momenta, self._kernel.size))

    def join(self, other: Chain) -> None:
        """Take up the position and tuning of `other`, but not its random numbers."""
        self.position, self.gradient, self.lp = other.position, other.gradient, other.lp
        self.metric, self.step_size, self.reversals = other.metric, other.step_size, 0.0

    def guess_step_size(self) -> None:
        """Without moving, halve the step size until a single step would mostly be accepted."""
        for _ in range(100):
            _, acceptance = self._probe(self.position, self.gradient, self.lp, self.step_size)
            if acceptance > 0.8:
                return
            self.step_size /= 2

    def _probe(
        self, position: np.ndarray, gradient: np.ndarray, lp: float, step_size: float
    ) -> tuple[Chain, float]:
        """A copy of this chain after a draw of one leapfrog step, and its acceptance rate."""
        probe, plan = copy.copy(self), Plan(max_depth=1)
        probe.position, probe.gradient, probe.lp = position, gradient, lp
        probe.step_size = step_size
        draws = Draws(np.empty((1, len(position))), plan)
        for _ in probe.run(draws, plan):
            pass
        self._tick, self.gradient_count = probe._tick, probe.gradient_count
        self._seconds_per_tick = probe._seconds_per_tick
        self.seconds_per_draw = min(self.seconds_per_draw, probe.seconds_per_draw)
        return probe, float(draws.summary.acceptance_rate[0])

    def run(self, draws: Draws, plan: Plan) -> Iterator[int]:
        """Fill the rest of `draws`, yielding their count after each chunk.

        Call it in double precision.
        """
        kernel = self._kernel
        mark = draws.mark = draws.mark or self.mark()
        self.step_size, packed_metric = mark.step_size, kernel.pack(self.metric)
        cursor = Cursor(0, self._tick, mark.log_step, mark.reversals, mark.last_miss)
        state = kernel.state_at(mark.position, mark.force, mark.lp, cursor)
        momenta, block = self._momenta, 0

        while draws.count < len(draws.positions):
            if cursor.draw == block:
                block = min(kernel.capacity, len(draws.positions) - draws.count)
                normals = self._normal_rng.bit_generator.state
                self._normal_rng.standard_normal(out=momenta[:block])
                cursor = cursor._replace(draw=0)
            if cursor.tick == len(self._uniforms):
                self._uniform_rng.random(out=self._uniforms)
                cursor = cursor._replace(tick=0)
            orders = (*cursor, *self._controls(plan, block, cursor.tick))
            state.scalars[: len(orders)] = orders

            began = time.perf_counter()
            state = kernel.run(state, packed_metric, momenta, self._uniforms, kernel.data)
            state = state._replace(scalars=np.array(state.scalars))
            previous, cursor = cursor, Cursor(*state.scalars[: len(cursor)].tolist())
            ticks = int(cursor.tick - previous.tick)
            self._seconds_per_tick = (time.perf_counter() - began) / ticks
            self.gradient_count += ticks

            if cursor.draw > previous.draw:
                records = np.asarray(state.records)[int(previous.draw) : int(cursor.draw)]
                mark = draws.mark = _recorded(draws, records, cursor, normals)
            yield draws.count

        self.position, self.lp = mark.position.copy(), mark.lp
        self.gradient = self.metric.colour_gradient(mark.force)
        self.step_size *= math.exp(mark.log_step)
        self.seconds_per_draw = self._seconds_per_tick * draws.summary.n_steps.mean()
        self.reversals, self._tick = mark.reversals, int(cursor.tick)

    def _controls(self, plan: Plan, draw_limit: int, tick: float) -> Controls:
        ticks = max(1, int(CHUNK_SECONDS / max(self._seconds_per_tick, 1e-9)))
        return Controls(
            draw_limit=draw_limit,
            tick_limit=min(tick + ticks, len(self._uniforms)),
            max_depth=plan.max_depth,
            step_factor=self.step_size,
            jitter=plan.jitter,
            adapting=plan.target_accept is not None,
            target_accept=plan.target_accept or 0.0,
        )


def _recorded(draws: Draws, records: np.ndarray, cursor: Cursor, normals: Any) -> Mark:
    """Copy in a chunk's draws, and mark the last. A tree that is half built changes no mark."""
    size, before = draws.positions.shape[1], draws.mark
    filled = slice(draws.count, draws.count + len(records))
    draws.positions[filled] = records[:, :size]
    draws.table[filled] = records[:, 2 * size :]
    if len(draws.forces):
        draws.forces[filled] = records[:, size : 2 * size]
    draws.count, last = filled.stop, records[-1]
    point = last[:size], last[size : 2 * size], float(last[2 * size])
    tuning = before.metric, before.step_size, cursor.log_step, cursor.reversals, cursor.last_miss
    ticks = before.ticks + int(draws.summary.n_steps[filled].sum())
    return Mark(draws.count, *point, *tuning, ticks, normals, int(cursor.draw))
