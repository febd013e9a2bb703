"""The back end for accelerators: all chains advance side by side in one compiled program.

See docs/inference/many-chains.md.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from probgraph.core.runtime import devices, processes, xla
from probgraph.inference.mcmc.backends.layout import Layout
from probgraph.inference.mcmc.kernels.asynchronous import (
    TICKS_PER_TEST,
    AsynchronousKernel,
    MaskedHmc,
    MaskedNuts,
)
from probgraph.inference.mcmc.kernels.chees import CheesKernel
from probgraph.inference.mcmc.kernels.hamiltonian import Candidate, DrawStats
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric, max_rank
from probgraph.inference.mcmc.kernels.vectorized import (
    ChainState,
    ChunkParameters,
    ChunkRecords,
    Directions,
    Evaluate,
    StepSize,
)
from probgraph.inference.mcmc.kernels.yeo_johnson import (
    Transformed,
    TransformedData,
    YeoJohnson,
    may_transform,
)
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import AdaptedState, DrawPlan, WarmupState, Window, limit_blas
from probgraph.inference.mcmc.warmup import MAX_POOLED_DRAWS, STRAGGLERS
from probgraph.inference.target import Target

CHUNK_SECONDS = 0.25  # how long progress and Ctrl-C may have to wait
CHUNK_ENTRIES = 2**21  # of the positions in one chunk's records
UNLIMITED = 2**31 - 1
MIN_KEPT_DRAWS = 16  # of each chain's positions in a window
PROBE_DRAW = 2**30  # the number of a draw that no run reaches


class VectorizedBuffer:
    """Space for `length` draws of every chain, of which each has filled its first `counts`.

    Attributes:
        positions: (chain, draw, size), for every `stride`-th draw.
        whitened_gradients: Likewise, with respect to z, if they were asked for.
        table: (chain, draw, column of `DrawStats`), for every draw.
    """

    def __init__(
        self, chains: int, length: int, size: int, stride: int = 1, keep_gradients: bool = False
    ) -> None:
        self.length, self.stride, self.counts = length, stride, np.zeros(chains, int)
        self.positions = np.zeros((chains, -(-length // stride), size))
        self.whitened_gradients = np.zeros(self.positions.shape) if keep_gradients else None
        self.table = np.zeros((chains, length, len(DrawStats._fields)))

    @property
    def stats(self) -> DrawStats:
        return DrawStats.of(self.table)

    def add(self, records: ChunkRecords, counts: np.ndarray) -> None:
        """Take a chunk's draws. The counts change last, so an interruption leaves them true."""
        chain, row = np.nonzero(np.arange(records.table.shape[1]) < (counts - self.counts)[:, None])
        draw = self.counts[chain] + row
        self.table[chain, draw] = records.table[chain, row]
        chain, row, draw = (x[draw % self.stride == 0] for x in (chain, row, draw))
        self.positions[chain, draw // self.stride] = records.positions[chain, row]
        if self.whitened_gradients is not None:
            self.whitened_gradients[chain, draw // self.stride] = records.gradients[chain, row]
        self.counts = counts

    def pad(self) -> None:
        """Repeat the last draw of each chain that was cut short, as if it had stood still."""
        short = np.flatnonzero(self.counts < self.length)[:, None]
        last = self.counts[short] - 1
        for rows, stride in (
            (self.table, 1),
            (self.positions, self.stride),
            (self.whitened_gradients, self.stride),
        ):
            if rows is not None:
                draws = np.arange(rows.shape[1])
                rows[short, draws] = rows[short, np.minimum(draws, last // stride)]


class VectorizedChains:
    """Every chain of a run, as a `Backend`. Making one compiles it. Use it in double precision.

    `fill(state, buffer, plan)` takes a window of warm-up, by exhausting `run`.

    Attributes:
        gradient_count: The gradients that the chains have taken.
    """

    is_vectorized = True

    def __init__(
        self,
        target: Target,
        settings: Settings,
        layout: Layout,
        fill: Callable[[WarmupState, VectorizedBuffer, DrawPlan], None],
        on_compile: Callable[[], object] | None = None,
    ) -> None:
        self.count, self.size, self.dtype = settings.chains, target.size, np.dtype(layout.dtype)
        unpadded = jax.eval_shape(devices.unpad, target.data)
        self.data_size = sum(x.size for x in jax.tree.leaves(unpadded))
        self._fill, self._is_chees = fill, settings.sampler == "chees"
        self.gradient_count, self._ticks = 0, TICKS_PER_TEST
        self._mesh, self._max_rank = layout.mesh, max_rank(self.size, settings.metric)
        self._axis = 0 if layout.split == "chains" and layout.mesh.size > 1 else None
        self._width = (
            self.count if self._axis is None else devices.padded_count(self.count, self._mesh)
        )
        self._is_shared = any(x.process_index != jax.process_index() for x in self._mesh.devices)

        self._model_data = target.data
        self._may_transform = may_transform(self.size, settings.metric)
        evaluate = Transformed(target.evaluate) if self._may_transform else target.evaluate
        kernel = _kernel_of(settings)
        self._initial = self._initial_chains(kernel, settings.seed)
        capacity = int(np.clip(CHUNK_ENTRIES // (self.count * self.size), 8, 256))
        mesh = self._mesh if self._mesh.size > 1 else None
        chunk = functools.partial(_chunk, kernel, evaluate, capacity, mesh, self._axis)
        origin = self._origin = AdaptedState.at(
            np.zeros((self.count, self.size)), np.ones(target.data.centring.shape)
        )
        directions, data = self._shared(origin)
        self._unit, self._no_draws = (
            self._to_devices(origin),
            (self._parameters(DrawPlan(1), 0), directions),
        )
        examples = self._unit, *self._no_draws, data
        self._run = xla.compile_function(chunk, *examples, one_kernel=True, on_compile=on_compile)

    def broadcast(self, value: Any) -> Any:
        """The leader's `value`, if other processes share these chains."""
        return processes.broadcast(value) if self._is_shared else value

    def advance(
        self, state: WarmupState, length: int, plan: DrawPlan
    ) -> tuple[AdaptedState, Window]:
        kept = max(MAX_POOLED_DRAWS // self.count, MIN_KEPT_DRAWS) if plan.keep_gradients else 1
        buffer = VectorizedBuffer(
            self.count, length, self.size, math.ceil(length / kept), plan.keep_gradients
        )
        self._fill(state, buffer, plan)
        buffer.pad()
        draws, shared = buffer.positions[:, :0], shared_metric(state.chains)
        is_complete = buffer.counts == length
        window = Window(DrawsAndGradients(draws, draws), buffer.stats, is_complete, buffer.stride)
        pooled, scales = state.chains.pooled, state.chains.scales
        if (whitened := buffer.whitened_gradients) is not None:
            if shared.rank:
                with limit_blas(self, self.size):
                    whitened[pooled] = shared.colour_gradient(whitened[pooled]) * shared.scale
            window = window._replace(
                draws=DrawsAndGradients(buffer.positions, whitened / scales[:, None])
            )
        return self._end._replace(metrics=metrics_of(shared, scales, pooled)), window

    def evaluate(
        self, chains: AdaptedState, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        lp, gradients = self.evaluate_many(chains, positions)
        self.gradient_count += len(positions)
        return (lp, gradients) if np.isfinite(lp).all() else None

    def evaluate_many(
        self, chains: AdaptedState, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        unit = self._origin._replace(centring=chains.centring, transform=chains.transform)
        start, (parameters, directions), data = self._unit, self._no_draws, self._data(unit)
        lp, gradients = np.empty(len(positions)), np.empty(positions.shape)
        for first in range(0, len(positions), self.count):
            rows = positions[(block := slice(first, first + self.count))]
            padded = self._shard(self._cast(np.resize(rows, (self.count, self.size))))
            start = start._replace(point=start.point._replace(position=padded))
            end = self._run(start, parameters, directions, data)[0].point
            lp[block], gradients[block] = (
                x[: len(rows)] for x in self._fetch((end.lp, end.gradient))
            )
        is_finite = np.isfinite(np.column_stack([lp, gradients, positions])).all(axis=1)
        return np.where(is_finite, lp, -np.inf), gradients

    def transition(
        self,
        tunings: Sequence[AdaptedState],
        labels: np.ndarray,
        start: tuple[np.ndarray, np.ndarray, np.ndarray],
        plan: DrawPlan,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        positions, table = start[0].copy(), np.zeros((self.count, len(DrawStats._fields)))
        spent = self.gradient_count
        for k in np.unique(labels).tolist():  # the kernel holds one tuning, so the rest idle along
            members, buffer = labels == k, VectorizedBuffer(self.count, 1, self.size)
            chains = tunings[k]._replace(
                positions=np.where(members[:, None], positions, tunings[k].positions)
            )
            for _ in self.run(chains, buffer, plan):
                pass
            positions[members], table[members] = (
                buffer.positions[members, 0],
                buffer.table[members, 0],
            )
        self.gradient_count = spent
        return positions, table

    def probe(self, chains: AdaptedState, members: np.ndarray) -> np.ndarray:
        buffer = VectorizedBuffer(self.count, 1, self.size)
        for _ in self.run(chains, buffer, DrawPlan(max_depth=1, first_draw=PROBE_DRAW)):
            pass
        return buffer.stats.acceptance_rate[members, 0]

    def run(self, start: AdaptedState, buffer: VectorizedBuffer, plan: DrawPlan) -> Iterator[None]:
        """Fill the rest of `buffer` from `start` on, yielding after each chunk.

        A window that is only for fitting a metric does not wait for the slowest chains.
        """
        chains, shared = self._to_devices(start, buffer.counts), self._shared(start)
        positions, spent = start.positions.copy(), np.zeros(self.count, int)
        budget = 2 * buffer.length if plan.may_cut_short and not self._is_chees else UNLIMITED
        while (unfinished := buffer.counts < buffer.length).any():
            if (spent[unfinished] >= budget).all() and not (
                budget := extend_budget(buffer, budget)
            ):
                break
            began, parameters = time.perf_counter(), self._parameters(plan, buffer.length, budget)
            chains, records = self._run(chains, parameters, *shared)
            earlier, (counts, spent) = spent, self._fetch((chains.draws, chains.gradients))
            self._pace(int((spent - earlier).max()), time.perf_counter() - began)

            records = self._fetch(
                records if plan.keep_gradients else records._replace(gradients=None)
            )
            moved = np.flatnonzero(new := counts - buffer.counts)
            positions[moved] = records.positions[moved, new[moved] - 1]
            buffer.add(records, counts.astype(int))
            yield
        step, max_steps = self._fetch((chains.step, chains.max_steps))
        self.gradient_count += int(spent.sum())
        self._end = start._replace(
            positions=positions,
            step_sizes=step.size.astype(float),
            reversals=step.reversals.astype(float),
            max_steps=float(max_steps[0]),
            lp=None,
            gradients=None,
        )

    def _pace(self, ticks: int, seconds: float) -> None:
        """Size the next chunk, which changes no draw. One that ended early says little."""
        if ticks >= self._ticks or self._is_shared or seconds > CHUNK_SECONDS:
            fitting = min(ticks * CHUNK_SECONDS / seconds, 16 * self._ticks, 2**20)
            self._ticks = self.broadcast(max(int(fitting), TICKS_PER_TEST))

    def _initial_chains(
        self, kernel: AsynchronousKernel | CheesKernel, seed: int | None
    ) -> ChainState:
        """Chains that have their random keys and nothing else."""
        zero, vector = np.zeros((), self.dtype), np.zeros(self.size, self.dtype)
        point = Candidate._make((vector, vector, zero, zero))
        chain = ChainState(
            key=None,
            scale=vector,
            pooled=np.False_,
            weight=zero,
            step=StepSize(zero, zero, zero),
            max_steps=zero,
            draws=np.int32(0),
            gradients=np.int32(0),
            point=point,
            trajectory=kernel.initial_state(point),
        )
        chains = jax.tree.map(lambda x: np.broadcast_to(x, (self.count, *x.shape)), chain)
        keys = np.random.SeedSequence(seed).generate_state(2 * self.count).reshape(-1, 2)
        return self._shard(chains._replace(key=keys))

    def _to_devices(self, state: AdaptedState, counts: np.ndarray | int = 0) -> ChainState:
        """The chains at `state`, once they have taken `counts` draws of a run."""
        cast, initial, ones = self._cast, self._initial, np.ones(self.count)
        weights = np.pad(cast(state.pooled), (0, self._width - self.count))
        step = StepSize(cast(state.step_sizes), cast(state.reversals), last_miss=cast(0 * ones))
        return initial._replace(
            scale=self._shard(cast(state.scales)),
            pooled=self._shard(state.pooled),
            weight=self._shard(weights),
            step=self._shard(step),
            max_steps=self._shard(cast(state.max_steps * ones)),
            draws=self._shard((counts * ones).astype(np.int32)),
            point=initial.point._replace(position=self._shard(cast(state.positions))),
        )

    def _shared(self, state: AdaptedState) -> tuple[Directions, Any]:
        """What all chains share at `state`: the metric's directions, and the density's data."""
        metric = shared_metric(state)
        spare = 0, self._max_rank - metric.rank
        rows = self._cast(np.pad(metric.directions, (spare, (0, 0))))
        stretch = self._cast(np.pad(metric.stretch, spare, constant_values=1))
        return self._replicate(Directions(rows, stretch)), self._data(state)

    def _data(self, state: AdaptedState) -> Any:
        data: Any = self._model_data._replace(centring=self._replicate(self._cast(state.centring)))
        if self._may_transform:
            transform = self._cast(state.transform or YeoJohnson.identity(self.size))
            data = TransformedData(data, self._replicate(transform))
        return data

    def _parameters(
        self, plan: DrawPlan, max_draws: int, budget: int = UNLIMITED
    ) -> ChunkParameters:
        parameters = ChunkParameters(
            first_draw=np.int32(plan.first_draw),
            max_draws=np.int32(max_draws),
            max_gradients=np.int32(budget),
            max_ticks=np.int32(self._ticks),
            max_depth=np.int32(plan.max_depth),
            jitter=self._cast(plan.jitter),
            is_warmup=np.bool_(plan.is_warmup),
            adapting=self._cast(plan.target_accept is not None),
            target_accept=self._cast(plan.target_accept or 0.0),
            tolerance=self._cast(plan.tolerance),
        )
        return self._replicate(parameters)

    def _cast(self, values: Any) -> np.ndarray:
        with np.errstate(over="ignore"):  # the chain then has no finite density
            return np.asarray(values, self.dtype)

    def _replicate(self, tree: Any) -> Any:
        return devices.to_devices(tree, self._mesh)

    def _shard(self, tree: Any) -> Any:
        """Arrays with a row for each chain. Padding repeats the last, so it adds no time."""
        source = np.arange(self._width)
        padded = jax.tree.map(lambda rows: rows[np.minimum(source, len(rows) - 1)], tree)
        return devices.to_devices(padded, self._mesh, self._axis)

    def _fetch(self, tree: Any) -> Any:
        return jax.tree.map(lambda rows: rows[: self.count], devices.to_host(tree))


def shared_metric(state: AdaptedState) -> Metric:
    """The metric of the pooled chains. Without any, it is the diagonal of the first chain's."""
    metric = state.metrics[int(np.argmax(state.pooled))]
    return metric if state.pooled.any() else Metric.diagonal(metric.scale)


def metrics_of(shared: Metric, scales: np.ndarray, pooled: np.ndarray) -> tuple[Metric, ...]:
    """The metric of each chain: the shared one if it is pooled, or else its own diagonal."""
    return tuple(
        shared if is_pooled else Metric.diagonal(own) for own, is_pooled in zip(scales, pooled)
    )


def _kernel_of(settings: Settings) -> AsynchronousKernel | CheesKernel:
    if settings.sampler == "chees":
        return CheesKernel()
    is_static = settings.sampler == "hmc"
    return AsynchronousKernel(
        MaskedHmc(settings.leapfrog_steps) if is_static else MaskedNuts(settings.max_tree_depth)
    )


def extend_budget(buffer: VectorizedBuffer, budget: int) -> int:
    """The gradients that each chain should get in all, or 0 if the window can end.

    It can once all but the stragglers are done, and those have a quarter of their draws. The
    answer depends on the draws alone, and never on a clock.
    """
    counts = np.sort(buffer.counts)
    typical, fewest = counts[int(STRAGGLERS * len(counts))], max(buffer.length // 4, 3)
    shortfall = max(buffer.length / max(typical, 1), min(fewest, buffer.length) / max(counts[0], 1))
    if shortfall <= 1 and counts[0]:
        return 0
    return min(math.ceil(budget * np.clip(shortfall, 1.1, 4)), UNLIMITED)


def _chunk(
    kernel: AsynchronousKernel | CheesKernel,
    evaluate: Evaluate,
    capacity: int,
    mesh: Mesh | None,
    axis: int | None,
    *arguments: Any,
) -> tuple[ChainState, ChunkRecords]:
    """`kernel` on the devices, which divide the chains, or with no `axis`, the data."""

    def advance(*arguments: Any) -> tuple[ChainState, ChunkRecords]:
        with jax.default_matmul_precision("highest"):  # a GPU would round float32 to 10 bits
            return kernel(evaluate, capacity, None if axis is None else devices.AXIS, *arguments)

    if mesh is None or axis is None:
        return devices.constrain(advance(*arguments), mesh)
    own, whole = PartitionSpec(devices.AXIS), PartitionSpec()
    specs = own, whole, whole, whole
    return jax.shard_map(advance, mesh=mesh, in_specs=specs, out_specs=own, check_vma=False)(
        *arguments
    )
