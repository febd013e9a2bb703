"""The compiled program of the lanes on its devices, and the host's calls of it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from probgraph.core.runtime import devices, processes, xla
from probgraph.inference.mcmc.backends.batch import Batch, Stance
from probgraph.inference.mcmc.backends.layout import Layout
from probgraph.inference.mcmc.kernels import metric as metrics
from probgraph.inference.mcmc.kernels import yeo_johnson as warps
from probgraph.inference.mcmc.kernels.asynchronous import BURST, Ticking
from probgraph.inference.mcmc.kernels.chees import Chees
from probgraph.inference.mcmc.kernels.nuts import Sample
from probgraph.inference.mcmc.kernels.trajectories import NoUTurn, Static
from probgraph.inference.mcmc.kernels.vectorized import (
    Directions,
    Evaluate,
    Lane,
    Orders,
    Records,
    Step,
)
from probgraph.inference.mcmc.kernels.yeo_johnson import Warp
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.target import Target

CHUNK_SECONDS = 0.25  # how long progress and Ctrl-C may have to wait
CHUNK_ENTRIES = 2**21  # of the positions in one chunk's records
UNLIMITED = 2**31 - 1
STRAGGLERS = 0.1  # the share of lanes for which a window of warm-up does not wait


class Plan(NamedTuple):
    """How to take a run of draws."""

    first: int  # the number of its first draw, which sets the random numbers
    max_depth: int
    jitter: float = 0.0
    target_accept: float | None = None  # None holds the step sizes still
    is_warmup: bool = False
    is_patient: bool = True  # whether to wait for the stragglers


class Fleet:
    """Every lane of a run. Making one compiles it. Use it in double precision.

    Attributes:
        gradient_count: The gradients that the lanes have taken.
        stance: Where the last run that finished left them.
    """

    stance: Stance

    def __init__(
        self,
        target: Target,
        settings: Settings,
        layout: Layout,
        on_compile: Callable[[], object] | None = None,
    ) -> None:
        self.count, self.size, self.dtype = settings.chains, target.size, np.dtype(layout.dtype)
        self.data_size = sum(x.size for x in jax.eval_shape(devices.unpadded, target.data))
        self.may_warp = settings.metric == "auto" and self.size <= warps.LARGEST_SIZE
        self.gradient_count, self._ticks = 0, BURST
        self._mesh, self._room = layout.mesh, metrics.most_directions(self.size, settings.metric)
        self._axis = 0 if layout.split == "chains" and layout.mesh.size > 1 else None
        self._width = (
            self.count if self._axis is None else devices.padded_count(self.count, self._mesh)
        )
        self._is_shared = any(x.process_index != jax.process_index() for x in self._mesh.devices)

        evaluate = target.evaluate
        self._data: tuple[Any, ...] = target.data
        if self.may_warp:
            evaluate, self._data = warps.Warped(evaluate), (*self._data, None)
        self.adopt(np.ones(target.data[0].shape), None)
        program = _program(settings)
        self._blank = self._blank_lanes(program, settings.seed)
        capacity = int(np.clip(CHUNK_ENTRIES // (self.count * self.size), 8, 256))
        mesh = self._mesh if self._mesh.size > 1 else None
        chunk = functools.partial(_chunk, program, evaluate, capacity, mesh, self._axis)
        self._run = xla.compile_function(
            chunk, *self._examples(), one_kernel=True, on_compile=on_compile
        )

    def adopt(self, centring: np.ndarray, warp: Warp | None) -> None:
        """From now on, positions are in these coordinates."""
        data = [self._copies(centring.astype(self.dtype)), *self._data[1:]]
        if self.may_warp:
            data[-1] = self._copies(np.array(warp or Warp.identity(self.size), self.dtype))
        self._data = tuple(data)

    def agreed(self, value: Any) -> Any:
        """The leader's `value`, if other processes share these lanes."""
        return processes.leaders(value) if self._is_shared else value

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's gradient, and its log density, or -inf unless both are finite."""
        lanes, directions = self._lanes(Stance.at(positions))
        lanes, _ = self._run(lanes, self._orders(Plan(0, 1), 0), directions, self._data)
        lp, gradients = self._fetch((lanes.point.lp, lanes.point.force))
        self.gradient_count += self.count
        is_finite = np.isfinite(np.column_stack([lp, gradients, positions])).all(axis=1)
        return gradients.astype(float), np.where(is_finite, lp.astype(float), -np.inf)

    def run(self, stance: Stance, batch: Batch, plan: Plan) -> Iterator[None]:
        """Fill the rest of `batch` from `stance` on, yielding after each chunk."""
        lanes, directions = self._lanes(stance, batch.counts)
        positions, spent = stance.positions.copy(), np.zeros(self.count, int)
        budget = UNLIMITED if plan.is_patient else 2 * batch.length
        while (wanting := batch.counts < batch.length).any():
            if not (spent[wanting] < budget).any() and not (budget := _more_time(batch, budget)):
                break
            began, orders = time.perf_counter(), self._orders(plan, batch.length, budget)
            lanes, records = self._run(lanes, orders, directions, self._data)
            earlier, (counts, spent) = spent, self._fetch((lanes.count, lanes.spent))
            self._pace(int((spent - earlier).max()), time.perf_counter() - began)

            records = self._fetch(
                records._replace(forces=None) if batch.forces is None else records
            )
            moved = np.flatnonzero(new := counts - batch.counts)
            positions[moved] = records.positions[moved, new[moved] - 1]
            batch.add(records, counts.astype(int))
            yield
        step, lengths = self._fetch((lanes.step, lanes.length))
        self.gradient_count += int(spent.sum())
        self.stance = stance._replace(
            positions=positions,
            step_sizes=step.size.astype(float),
            reversals=step.reversals.astype(float),
            length=float(lengths[0]),
        )

    def _pace(self, ticks: int, seconds: float) -> None:
        """Size the next chunk, which changes no draw. One that ended early says little."""
        if ticks >= self._ticks or self._is_shared or seconds > CHUNK_SECONDS:
            fitting = min(ticks * CHUNK_SECONDS / seconds, 16 * self._ticks, 2**20)
            self._ticks = self.agreed(max(int(fitting), BURST))

    def _blank_lanes(self, program: Ticking | Chees, seed: int | None) -> Lane:
        zero, vector = np.zeros((), self.dtype), np.zeros(self.size, self.dtype)
        point, count = Sample._make((vector, vector, zero, zero)), np.int32(0)
        step, own = Step(zero, zero, zero), program.blank(point)
        lane = Lane(None, vector, np.False_, zero, step, zero, count, count, point, own)
        lanes = jax.tree.map(lambda x: np.broadcast_to(x, (self.count, *x.shape)), lane)
        keys = np.random.SeedSequence(seed).generate_state(2 * self.count).reshape(-1, 2)
        return self._spread(lanes._replace(key=keys))

    def _lanes(self, stance: Stance, counts: np.ndarray | int = 0) -> tuple[Lane, Directions]:
        def floats(x: Any) -> np.ndarray:
            with np.errstate(over="ignore"):  # the lane then has no finite density
                return np.asarray(x, self.dtype)

        blank, each = self._blank, np.ones(self.count)
        weights = np.pad(floats(stance.pooled), (0, self._width - self.count))
        step = Step(floats(stance.step_sizes), floats(stance.reversals), floats(0 * each))
        lanes = blank._replace(
            scale=self._spread(floats(stance.scales)),
            pooled=self._spread(stance.pooled),
            weight=self._spread(weights),
            step=self._spread(step),
            length=self._spread(floats(stance.length * each)),
            count=self._spread((counts * each).astype(np.int32)),
            point=blank.point._replace(position=self._spread(floats(stance.positions))),
        )
        metric, spare = stance.metric, (0, self._room - stance.metric.rank)
        rows = floats(np.pad(metric.directions, (spare, (0, 0))))
        stretch = floats(np.pad(metric.stretch, spare, constant_values=1))
        return lanes, self._copies(Directions(rows, stretch))

    def _orders(self, plan: Plan, quota: int, budget: int = UNLIMITED) -> Orders:
        counts = map(np.int32, (plan.first, quota, budget, self._ticks, plan.max_depth))
        rates = plan.jitter, plan.target_accept is not None, plan.target_accept or 0.0
        jitter, *adaptation = map(self.dtype.type, rates)
        orders = Orders._make((*counts, jitter, np.bool_(plan.is_warmup), *adaptation))
        return self._copies(orders)

    def _examples(self) -> tuple[Any, ...]:
        lanes, directions = self._lanes(Stance.at(np.zeros((self.count, self.size))))
        return lanes, self._orders(Plan(0, 1), 0), directions, self._data

    def _copies(self, tree: Any) -> Any:
        return devices.placed(tree, self._mesh)

    def _spread(self, tree: Any) -> Any:
        """Arrays with a row for each lane. Padding repeats the last, so it takes no longer."""
        source = np.arange(self._width)
        padded = jax.tree.map(lambda rows: rows[np.minimum(source, len(rows) - 1)], tree)
        return devices.placed(padded, self._mesh, self._axis)

    def _fetch(self, tree: Any) -> Any:
        return jax.tree.map(lambda rows: rows[: self.count], devices.to_host(tree))


def _program(settings: Settings) -> Ticking | Chees:
    if settings.sampler == "chees":
        return Chees()
    is_static = settings.sampler == "hmc"
    return Ticking(
        Static(settings.leapfrog_steps) if is_static else NoUTurn(settings.max_tree_depth)
    )


def _more_time(batch: Batch, budget: int) -> int:
    """The gradients that each lane should get in all, or 0 if the window can end.

    It can once all but the stragglers are done, and those have a quarter of their draws. The
    answer depends on the draws alone, and never on a clock.
    """
    counts = np.sort(batch.counts)
    typical, fewest = counts[int(STRAGGLERS * len(counts))], max(batch.length // 4, 3)
    shortfall = max(batch.length / max(typical, 1), min(fewest, batch.length) / max(counts[0], 1))
    if shortfall <= 1 and counts[0]:
        return 0
    return min(math.ceil(budget * np.clip(shortfall, 1.1, 4)), UNLIMITED)


def _chunk(
    program: Ticking | Chees,
    evaluate: Evaluate,
    capacity: int,
    mesh: Mesh | None,
    axis: int | None,
    *arguments: Any,
) -> tuple[Lane, Records]:
    """`program` on the devices, which have some lanes each, or with no `axis`, some data each."""

    def advance(*arguments: Any) -> tuple[Lane, Records]:
        with jax.default_matmul_precision("highest"):  # a GPU would round float32 to 10 bits
            return program(evaluate, capacity, None if axis is None else devices.AXIS, *arguments)

    if mesh is None or axis is None:
        return devices.held(advance(*arguments), mesh)
    own, whole = PartitionSpec(devices.AXIS), PartitionSpec()
    specs = own, whole, whole, whole
    return jax.shard_map(advance, mesh=mesh, in_specs=specs, out_specs=own, check_vma=False)(
        *arguments
    )
