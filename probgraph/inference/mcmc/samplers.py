"""NUTS, static HMC and slice sampling on threads: each one's kernel, chains and warm-up."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.imports import importing
from probgraph.inference.mcmc.adaptation import covariance
from probgraph.inference.mcmc.adaptation.covariance import SliceWarmupState
from probgraph.inference.mcmc.backends.threads import (
    HamiltonianBuffer,
    HamiltonianChain,
    SliceBuffer,
    SliceChain,
    ThreadedChains,
)
from probgraph.inference.mcmc.kernels import nuts
from probgraph.inference.mcmc.kernels.chunk import HamiltonianKernel
from probgraph.inference.mcmc.kernels.hmc import StaticTrajectory
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.kernels.slice import SliceKernel
from probgraph.inference.mcmc.kernels.yeo_johnson import untransform
from probgraph.inference.mcmc.modes.mixing import ModeMixing
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import DrawPlan, WarmupState
from probgraph.inference.mcmc.threaded import ThreadedSampler
from probgraph.inference.mcmc.warmup import sampling_plan, warm_up
from probgraph.inference.run import Chains, Run
from probgraph.inference.target import ProposeStart, Target, find_start

if TYPE_CHECKING:
    from probgraph.inference.checkpoint.schema import Schema

OnCompile = Callable[[], object] | None


class _KernelSampler(ThreadedSampler):
    """Chains that share one compiled kernel of a `Target`."""

    kernel: Any
    _needs: str  # what must be finite at a start

    def __init__(self, target: Target, settings: Settings, propose_start: ProposeStart) -> None:
        super().__init__(settings, target.size)
        self._target, self._propose_start = target, propose_start

    @abstractmethod
    def _make_chain(self, seed: np.random.SeedSequence) -> Any: ...

    @property
    def centring(self) -> np.ndarray:
        return self.kernel.centring

    def start(self) -> None:
        self.chains = [self._start_chain(index, seed) for index, seed in enumerate(self.seeds)]

    def restore_chains(self, snapshots: Sequence[Any]) -> list[Any]:
        chains = [self._make_chain(seed) for seed in self.seeds]
        for chain, snapshot in zip(chains, snapshots):
            chain.resume(snapshot)
        return chains

    def positions(self) -> np.ndarray:
        return np.array([chain.position for chain in self.chains])

    def result(self, count: int) -> Chains:
        by_chain = [buffer.stats() for buffer in self.buffers]
        stats = {name: np.stack([each[name][:count] for each in by_chain]) for name in by_chain[0]}
        metric = max((chain.metric for chain in self.chains), key=lambda metric: metric.rank)
        info = {
            "sampler": self.settings.sampler,
            "seed": self.settings.seed,
            "warmup_draws": self.warmup.draws,
            "metric": metric.form,
            "metric_rank": metric.rank,
        }
        return Chains(self.draws()[:, :count], self.centring, stats, info)

    def _start_chain(self, index: int, seed: np.random.SeedSequence) -> Any:
        """A chain at the first proposed position where all that it needs is finite."""
        chain, rng = self._make_chain(seed), np.random.default_rng(seed)
        return find_start(
            lambda attempt: np.array(self._propose_start(index, rng, attempt), dtype=float),
            lambda start: chain if np.isfinite(start).all() and chain.place(start) else None,
            self._target.explain_nonfinite,
            f"chain {index}",
            self._needs,
        )


class HamiltonianSampler(_KernelSampler):
    """NUTS or static HMC."""

    _needs = "log density and gradient"

    def __init__(
        self, target: Target, settings: Settings, propose_start: ProposeStart, on_compile: OnCompile
    ) -> None:
        super().__init__(target, settings, propose_start)
        self._is_static = settings.sampler == "hmc"
        grow = StaticTrajectory(settings.leapfrog_steps) if self._is_static else nuts.grow
        self.kernel = HamiltonianKernel(
            target, settings.max_tree_depth, settings.metric, on_compile, grow
        )
        self._untransformed = copy.copy(self.kernel)

    def schema(self) -> Schema:
        with importing:
            from probgraph.inference.mcmc.storage import HAMILTONIAN
        return HAMILTONIAN

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row of the log density and its gradient for each point, or NaN if not all is finite."""
        self._untransformed.set_coordinates(centring, None)
        chain = HamiltonianChain(self._untransformed, np.random.SeedSequence(0))
        values = np.full((len(points), 1 + self.size), np.nan)
        for row, point in zip(values, points):
            if chain.place(point):
                row[0], row[1:] = chain.lp, chain.gradient
        return values

    def make_buffer(self, positions: np.ndarray, plan: DrawPlan) -> HamiltonianBuffer:
        return HamiltonianBuffer(positions, plan)

    def warm_up(self, run: Run) -> None:
        def take_window(state: WarmupState, length: int, plan: DrawPlan) -> list[Any]:
            return self.take_window(run, state, length, plan, state.draws)[1]

        backend = ThreadedChains(self.kernel, self.chains, take_window, self._threads)
        if self.warmup is None:
            state = WarmupState(backend.get_state(self.centring, None))
        else:  # the chains have resumed from their snapshots, and only the coordinates are stored
            stored = self.warmup.chains
            centring = self.centring if stored.centring is None else stored.centring
            state = self.warmup._replace(chains=backend.get_state(centring, stored.transform))
        self.warmup = warm_up(backend, state, self.settings, self._target)
        backend.set_state(self.warmup.chains)
        self.plan = sampling_plan(self.warmup, self.settings)
        self._modes = ModeMixing(backend, self._target, self.warmup, self.settings)

    def sample(self, run: Run, count: int) -> None:
        if not self._modes.are_several:
            return super().sample(run, count)
        self._positions, self.buffers = self._allocate(count, self.size, self.plan)
        self._track(run, self.warmup, self.buffers)
        for number, (positions, table) in self._modes.draws(self.draws(), count, self.plan):
            for buffer, position, stats in zip(self.buffers, positions, table):
                buffer.positions[number], buffer.table[number] = position, stats
                buffer.count, buffer.snapshot = (
                    number + 1,
                    buffer.snapshot._replace(count=number + 1),
                )
            run.report((number + 1) * self.chain_count)
        return None

    def untransform(self, positions: np.ndarray) -> np.ndarray:
        return untransform(self.kernel.transform, positions)[0]

    def result(self, count: int) -> Chains:
        chains = super().result(count)
        positions, log_det = untransform(self.kernel.transform, chains.positions)
        chains.stats["lp"] -= log_det
        if self._is_static:
            del chains.stats["tree_depth"]
        gradients = sum(chain.gradient_count for chain in self.chains)
        if self._modes.are_several:  # the chains took no part in those draws
            gradients += int(chains.stats["n_steps"].sum())
        chains.info.update(
            gradient_count=gradients,
            target_accept=self.settings.target_accept,
            max_tree_depth=self.settings.max_tree_depth,
        )
        return self._modes.describe(chains._replace(positions=positions))

    def _make_chain(self, seed: np.random.SeedSequence) -> HamiltonianChain:
        return HamiltonianChain(self.kernel, seed)


class SliceSampler(_KernelSampler):
    """Slice sampling, which needs no gradient."""

    _needs = "log density"

    def __init__(
        self, target: Target, settings: Settings, propose_start: ProposeStart, on_compile: OnCompile
    ) -> None:
        super().__init__(target, settings, propose_start)
        self.kernel = SliceKernel(target, settings.metric, on_compile)
        self.plan = DrawPlan(max_depth=0)  # a slice move has nothing to plan

    def schema(self) -> Schema:
        with importing:
            from probgraph.inference.mcmc.storage import SLICE
        return SLICE

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row with the log density for each point. The centring never changes."""
        chain = self._make_chain(np.random.SeedSequence(0))
        return np.array([[chain.lp if chain.place(point) else np.nan] for point in points])

    def make_buffer(self, positions: np.ndarray, plan: DrawPlan) -> SliceBuffer:
        return SliceBuffer(positions, plan)

    def warm_up(self, run: Run) -> None:
        def advance(state: SliceWarmupState, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
            self._set_metric(metric)
            length = state.window_length
            positions, buffers = self.take_window(run, state, length, self.plan, state.draws)
            return positions, np.array([each.draw_stats.lp for each in buffers])

        state, metric = self.warmup or SliceWarmupState(), self.chains[0].metric
        self.warmup, metric = covariance.warm_up(advance, state, metric, self.settings)
        self._set_metric(metric)

    def result(self, count: int) -> Chains:
        chains = super().result(count)
        chains.info["evaluation_count"] = sum(chain.evaluations for chain in self.chains)
        return chains

    def _make_chain(self, seed: np.random.SeedSequence) -> SliceChain:
        return SliceChain(self.kernel, seed)

    def _set_metric(self, metric: Metric) -> None:
        for chain in self.chains:
            chain.metric = metric


THREADED_SAMPLERS: dict[str, Callable[..., ThreadedSampler]] = {
    "nuts": HamiltonianSampler,
    "hmc": HamiltonianSampler,
    "slice": SliceSampler,
}


def compile_sampler(
    target: Target, settings: Settings, propose_start: ProposeStart, on_compile: OnCompile = None
) -> ThreadedSampler:
    """The sampler that `settings` names. `on_compile` is called before any compilation."""
    if settings.sampler not in THREADED_SAMPLERS:
        raise ValueError(
            f"sampler={settings.sampler!r} has no chains on threads: only `sample` runs it"
        )
    return THREADED_SAMPLERS[settings.sampler](target, settings, propose_start, on_compile)
