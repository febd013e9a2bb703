"""What differs between the samplers: their kernels, their chains and their warm-ups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probgraph.inference.mcmc import tree, whitening
from probgraph.inference.mcmc.chain import Chain, Draws, Plan
from probgraph.inference.mcmc.kernel import Kernel
from probgraph.inference.mcmc.runner import Runner
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.slicing import SliceChain, SliceKernel, Sweeps
from probgraph.inference.mcmc.static import StaticTrajectory
from probgraph.inference.mcmc.warmup import Warmup
from probgraph.inference.mcmc.warp import Warp
from probgraph.inference.target import Target

OnCompile = Callable[[], object] | None


class Hamiltonian:
    """NUTS or static HMC. Making one compiles its kernel."""

    needs = "log density and gradient"

    def __init__(self, target: Target, settings: Settings, on_compile: OnCompile) -> None:
        self._settings, self._recentring = settings, target.recentring
        self._is_static = settings.sampler == "hmc"
        grow = StaticTrajectory(settings.leapfrog_steps) if self._is_static else tree.grow
        self.kernel = Kernel(target, settings.max_tree_depth, settings.metric, on_compile, grow)

    def chain(self, seed: np.random.SeedSequence) -> Chain:
        return Chain(self.kernel, seed)

    def draws(self, positions: np.ndarray, plan: Plan) -> Draws:
        return (_StaticDraws if self._is_static else Draws)(positions, plan)

    def warm_up(self, chains: Sequence[Any], runner: Runner) -> Plan:
        self._warmup = Warmup(chains, self._settings, runner, self.kernel, self._recentring)
        return self._warmup.run()

    def restore(self, positions: np.ndarray, stats: dict[str, np.ndarray]) -> None:
        """Put draws into the target's own coordinates, in place."""
        if self.kernel.warp is not None:
            moved = np.flatnonzero(self.kernel.warp.skew)
            warp = Warp(*np.array(self.kernel.warp)[:, moved])
            positions[..., moved], _, log_slope, _ = warp.forward(positions[..., moved])
            stats["lp"] -= log_slope.sum(axis=-1)

    def info(self, chains: Sequence[Any]) -> dict[str, Any]:
        return {
            "gradient_count": sum(chain.gradient_count for chain in chains),
            "warmup_draws": self._warmup.count,
            "relocated_chains": len(self._warmup.relocated),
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

    def warm_up(self, chains: Sequence[Any], runner: Runner) -> Plan:
        self._warmup_draws = whitening.warm_up(chains, self._settings, runner)
        return whitening.PLAN

    def restore(self, positions: np.ndarray, stats: dict[str, np.ndarray]) -> None:
        """Its draws are in the target's own coordinates already."""

    def info(self, chains: Sequence[Any]) -> dict[str, Any]:
        count = sum(chain.evaluations for chain in chains)
        return {"evaluation_count": count, "warmup_draws": self._warmup_draws}


Method = Hamiltonian | Slice
