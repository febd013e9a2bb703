"""What differs between the samplers: their kernels, their chains and their warm-ups."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probgraph.inference.mcmc.adaptation import covariance
from probgraph.inference.mcmc.adaptation.covariance import SliceWarmupState
from probgraph.inference.mcmc.adaptation.warmup import sampling_plan, warm_up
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
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import DrawPlan, WarmupState
from probgraph.inference.target import Target

OnCompile = Callable[[], object] | None


class Hamiltonian:
    """NUTS or static HMC. Making one compiles its kernel."""

    needs = "log density and gradient"

    def __init__(self, target: Target, settings: Settings, on_compile: OnCompile) -> None:
        self._settings, self._recentring = settings, target.recentring
        self._is_static = settings.sampler == "hmc"
        grow = StaticTrajectory(settings.leapfrog_steps) if self._is_static else nuts.grow
        self.kernel = HamiltonianKernel(
            target, settings.max_tree_depth, settings.metric, on_compile, grow
        )
        self._untransformed = copy.copy(self.kernel)

    def chain(self, seed: np.random.SeedSequence) -> HamiltonianChain:
        return HamiltonianChain(self.kernel, seed)

    def draws(self, positions: np.ndarray, plan: DrawPlan) -> HamiltonianBuffer:
        return (_StaticDraws if self._is_static else HamiltonianBuffer)(positions, plan)

    def warm_up(self, chains: Sequence[Any], runner: Runner, start: Any) -> DrawPlan:
        def draw(state: WarmupState, length: int, plan: DrawPlan) -> list[HamiltonianBuffer]:
            _, buffers = runner.rooms(lambda rows: self.draws(rows, plan), length, self.kernel.size)
            runner.fill(chains, buffers, plan, state)
            return buffers

        backend, centring = ThreadedChains(self.kernel, chains, draw), self.kernel.centring
        if start is None:
            start = WarmupState.at(backend.get_state(centring, None))
        else:  # the chains have resumed from their snapshots, and only the coordinates are stored
            stored = start.chains
            centring = centring if stored.centring is None else stored.centring
            start = start._replace(chains=backend.get_state(centring, stored.transform))
        self.tuning = warm_up(backend, start, self._settings, self._recentring)
        backend.set_state(self.tuning.chains)
        return sampling_plan(self.tuning, self._settings)

    def restored(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Draws in the target's own coordinates, and what to take from their log densities."""
        return untransform(self.kernel.transform, positions)

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row of the log density and its gradient for each point, or NaN if not all is finite."""
        self._untransformed.set_coordinates(centring, None)
        chain = HamiltonianChain(self._untransformed, np.random.SeedSequence(0))
        values = np.full((len(points), 1 + self.kernel.size), np.nan)
        for row, point in zip(values, points):
            if chain.place(point):
                row[0], row[1:] = chain.lp, chain.gradient
        return values

    def info(self, chains: Sequence[Any]) -> dict[str, Any]:
        return {
            "gradient_count": sum(chain.gradient_count for chain in chains),
            "warmup_draws": self.tuning.draws,
            "relocated_chains": int(self.tuning.relocated.sum()),
            "target_accept": self._settings.target_accept,
            "max_tree_depth": self._settings.max_tree_depth,
        }


class _StaticDraws(HamiltonianBuffer):
    def stats(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in super().stats().items() if name != "tree_depth"}


class Slice:
    """Slice sampling. Making one compiles its kernel."""

    needs = "log density"

    def __init__(self, target: Target, settings: Settings, on_compile: OnCompile) -> None:
        self._settings = settings
        self.kernel = SliceKernel(target, settings.metric, on_compile)

    def chain(self, seed: np.random.SeedSequence) -> SliceChain:
        return SliceChain(self.kernel, seed)

    def draws(self, positions: np.ndarray, plan: DrawPlan) -> HamiltonianBuffer:
        return SliceBuffer(positions, plan)

    def warm_up(self, chains: Sequence[Any], runner: Runner, start: Any) -> DrawPlan:
        plan = DrawPlan(max_depth=0)  # a slice move has nothing to plan

        def advance(state: SliceWarmupState, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
            for chain in chains:
                chain.metric = metric
            make = functools.partial(SliceBuffer, plan=plan)
            positions, buffers = runner.rooms(make, state.window_length, self.kernel.size)
            runner.fill(chains, buffers, plan, state)
            return positions, np.array([each.draw_stats.lp for each in buffers])

        start, metric = start or SliceWarmupState(), chains[0].metric
        self.tuning, metric = covariance.warm_up(advance, start, metric, self._settings)
        for chain in chains:
            chain.metric = metric
        return plan

    def restored(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Its draws are in the target's own coordinates already."""
        return positions, 0.0

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row with the log density for each point. The centring never changes."""
        chain = self.chain(np.random.SeedSequence(0))
        return np.array([[chain.lp if chain.place(point) else np.nan] for point in points])

    def info(self, chains: Sequence[Any]) -> dict[str, Any]:
        count = sum(chain.evaluations for chain in chains)
        return {"evaluation_count": count, "warmup_draws": self.tuning.draws}


Method = Hamiltonian | Slice
METHODS: dict[str, type[Method]] = {"nuts": Hamiltonian, "hmc": Hamiltonian, "slice": Slice}
