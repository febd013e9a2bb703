"""What differs between the samplers: their kernels, their chains and their warm-ups."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probgraph.inference.mcmc.adaptation import covariance
from probgraph.inference.mcmc.adaptation.covariance import SliceTuning
from probgraph.inference.mcmc.adaptation.schedule import jitter_of
from probgraph.inference.mcmc.adaptation.tuning import Tuning
from probgraph.inference.mcmc.adaptation.warmup import Warmup
from probgraph.inference.mcmc.backends.threads import Chain, Draws, Plan
from probgraph.inference.mcmc.kernels import nuts
from probgraph.inference.mcmc.kernels.chunk import Kernel
from probgraph.inference.mcmc.kernels.hmc import StaticTrajectory
from probgraph.inference.mcmc.kernels.slice import SliceChain, SliceKernel, Sweeps
from probgraph.inference.mcmc.kernels.yeo_johnson import unwarped
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.target import Target

OnCompile = Callable[[], object] | None


class Hamiltonian:
    """NUTS or static HMC. Making one compiles its kernel."""

    needs = "log density and gradient"

    def __init__(self, target: Target, settings: Settings, on_compile: OnCompile) -> None:
        self._settings, self._recentring = settings, target.recentring
        self._is_static = settings.sampler == "hmc"
        grow = StaticTrajectory(settings.leapfrog_steps) if self._is_static else nuts.grow
        self.kernel = Kernel(target, settings.max_tree_depth, settings.metric, on_compile, grow)
        self._unwarped = copy.copy(self.kernel)

    def chain(self, seed: np.random.SeedSequence) -> Chain:
        return Chain(self.kernel, seed)

    def draws(self, positions: np.ndarray, plan: Plan) -> Draws:
        return (_StaticDraws if self._is_static else Draws)(positions, plan)

    def warm_up(self, chains: Sequence[Any], runner: Runner, start: Any) -> Plan:
        parts = chains, self._settings, runner, self.kernel, self._recentring
        warmup = Warmup(*parts, start or Tuning())
        warmup.run()
        self.tuning = warmup.tuning
        return Plan(self._settings.max_tree_depth, jitter=jitter_of(self._settings))

    def restored(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Draws in the target's own coordinates, and what to take from their log densities."""
        return unwarped(self.kernel.warp, positions)

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row of the log density and its gradient for each point, or NaN if not all is finite."""
        self._unwarped.coordinates = centring
        chain = Chain(self._unwarped, np.random.SeedSequence(0))
        values = np.full((len(points), 1 + self.kernel.size), np.nan)
        for row, point in zip(values, points):
            if chain.place(point):
                row[0], row[1:] = chain.lp, chain.gradient
        return values

    def info(self, chains: Sequence[Any]) -> dict[str, Any]:
        return {
            "gradient_count": sum(chain.gradient_count for chain in chains),
            "warmup_draws": self.tuning.draws,
            "relocated_chains": len(self.tuning.relocated),
            "target_accept": self._settings.target_accept,
            "max_tree_depth": self._settings.max_tree_depth,
        }


class _StaticDraws(Draws):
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

    def draws(self, positions: np.ndarray, plan: Plan) -> Draws:
        return Sweeps(positions, plan)

    def warm_up(self, chains: Sequence[Any], runner: Runner, start: Any) -> Plan:
        self.tuning = covariance.warm_up(chains, self._settings, runner, start or SliceTuning())
        return covariance.PLAN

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
