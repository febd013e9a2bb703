"""NUTS, HMC and ChEES with every chain in one compiled program.

Under `jax.distributed` every process runs this on the same gathered values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.runtime import callbacks, devices, xla
from probgraph.imports import importing
from probgraph.inference.mcmc.backends.layout import Layout
from probgraph.inference.mcmc.backends.vectorized import (
    VectorizedBuffer,
    VectorizedChains,
    shared_metric,
)
from probgraph.inference.mcmc.kernels.hamiltonian import sample_stats
from probgraph.inference.mcmc.kernels.yeo_johnson import untransform
from probgraph.inference.mcmc.modes.mixing import ModeMixing
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import AdaptedState, DrawPlan, WarmupState
from probgraph.inference.mcmc.warmup import sampling_plan, warm_up
from probgraph.inference.run import Chains, Run, Sampler
from probgraph.inference.target import START_ATTEMPTS, ProposeStart, Target, no_start_error

if TYPE_CHECKING:
    from probgraph.inference.checkpoint.schema import Schema


class VectorizedSampler(Sampler):
    """Vectorized chains. Making one compiles them.

    Args:
        target: The log density, with its data on the devices of `layout`.
        settings: The options of the run.
        layout: The devices, and what they divide.
        propose_start: It is asked about each superchain, if there are any.
        exact: The same target in float64, by which a checkpoint recognises its model.
        on_compile: Called just before XLA compiles, if it has to.
    """

    def __init__(
        self,
        target: Target,
        settings: Settings,
        layout: Layout,
        propose_start: ProposeStart,
        exact: Target | None = None,
        on_compile: Callable[[], object] | None = None,
    ) -> None:
        self._target, self._exact, self._propose_start = target, exact or target, propose_start
        self._settings, self._layout = settings, layout
        self.chain_count, self.warmup_length = settings.chains, settings.warmup
        self.size = target.size
        with xla.double_precision(), callbacks.original_errors():
            self._backend = VectorizedChains(
                target, settings, layout, self._fill_window, on_compile
            )
        origin = np.zeros((self.chain_count, self.size))
        self._warmup = WarmupState(AdaptedState.at(origin, np.ones(target.data.centring.shape)))
        self._buffer = VectorizedBuffer(self.chain_count, 0, self.size)

    def schema(self) -> Schema:
        with importing:
            from probgraph.inference.mcmc.storage import VECTORIZED
        return VECTORIZED

    def evaluate(self, points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """A row of the log density and its gradient for each point."""
        mesh = self._layout.mesh
        data = self._exact.data._replace(centring=devices.to_devices(centring, mesh))
        rows = (self._evaluate_exactly(devices.to_devices(x, mesh), data) for x in points)
        return np.array([np.append(*devices.to_host(row)) for row in rows])

    @property
    def centring(self) -> np.ndarray:
        return self._warmup.chains.centring

    def start(self) -> None:
        """Give each chain the first start proposed for its superchain at which all is finite."""
        count = self._layout.superchains or self.chain_count
        group_size = self.chain_count // count
        rngs = list(
            map(np.random.default_rng, np.random.SeedSequence(self._settings.seed).spawn(count))
        )
        points, lacking = np.zeros((count, self.size)), np.arange(count)
        for attempt in range(START_ATTEMPTS):
            points[lacking] = [self._propose_start(i, rngs[i], attempt) for i in lacking.tolist()]
            if attempt == 0:
                first = points.copy()  # later attempts stray further from what the user meant
            state = AdaptedState.at(np.repeat(points, group_size, axis=0), self.centring)
            lp, gradients = self._backend.evaluate_many(state, state.positions)
            self._backend.gradient_count += self.chain_count
            lacking = np.flatnonzero(~np.isfinite(lp).reshape(count, -1).all(axis=1))
            if not len(lacking):
                self._warmup = WarmupState(state._replace(lp=lp, gradients=gradients))
                return
        needs = f"log density and gradient{' in float32' * (self._backend.dtype == np.float32)}"
        reason = self._target.explain_nonfinite(first[lacking[0]])
        raise no_start_error(f"chain {lacking[0] * group_size}", needs, reason)

    def resume(self, state: dict[str, Any]) -> None:
        self._warmup, self._backend.gradient_count = state["warmup"], state["gradient_count"]
        if state["draws"] is not None:
            self._allocate(0, **state["draws"])

    def warm_up(self, run: Run) -> None:
        self._run = run
        self._warmup = warm_up(self._backend, self._warmup, self._settings, self._target)
        self._modes = ModeMixing(self._backend, self._target, self._warmup, self._settings)
        self._warmup_gradients = self._backend.gradient_count

    def sample(self, run: Run, count: int) -> None:
        self._allocate(count, **_filled(self._buffer))
        warmup, buffer, gradients = self._warmup, self._buffer, self._warmup_gradients
        if buffer.counts.min() >= count:
            return
        run.set_state(
            lambda: {"warmup": warmup, "gradient_count": gradients, "draws": _filled(buffer)}
        )
        plan = sampling_plan(warmup, self._settings)
        if self._modes.are_several:
            for number, (positions, table) in self._modes.draws(self.draws(), count, plan):
                buffer.positions[:, number], buffer.table[:, number] = positions, table
                buffer.counts = buffer.counts + 1
                run.report(int(buffer.counts.sum()))
            return
        last = buffer.positions[np.arange(self.chain_count), buffer.counts - 1]
        positions = np.where(buffer.counts[:, None] > 0, last, warmup.chains.positions)
        chains = warmup.chains._replace(positions=positions)
        self._fill(run, chains, buffer, plan)

    def positions(self) -> np.ndarray:
        return self._warmup.chains.positions

    def draws(self) -> np.ndarray:
        return self._buffer.positions[:, : self._buffer.counts.min()]

    def untransform(self, positions: np.ndarray) -> np.ndarray:
        return untransform(self._warmup.chains.transform, positions)[0]

    def broadcast(self, count: int) -> int:
        return int(self._backend.broadcast(count))

    def result(self, count: int) -> Chains:
        settings, layout, state = self._settings, self._layout, self._warmup.chains
        positions, log_det = untransform(state.transform, self.draws()[:, :count])
        stats = sample_stats(self._buffer.table[:, :count])
        stats["lp"] = stats["lp"] - log_det + self._target.offset
        stats["energy"] = stats["energy"] - self._target.offset
        if settings.sampler != "nuts":
            del stats["tree_depth"]
        metric, longest = shared_metric(state), state.max_steps * float(np.median(state.step_sizes))
        info = {
            "sampler": settings.sampler,
            "seed": settings.seed,
            "chain_method": "vectorized",
            "devices": layout.mesh.size,
            "split": layout.split,
            "dtype": layout.dtype,
            "superchains": layout.superchains,
            "superchain_size": layout.superchains and settings.chains // layout.superchains,
            "warmup_draws": self._warmup.draws,
            "target_accept": settings.target_accept,
            "max_tree_depth": settings.max_tree_depth,
            "trajectory_length": longest if settings.sampler == "chees" else None,
            "metric": metric.form,
            "metric_rank": metric.rank,
            "gradient_count": self._warmup_gradients + int(stats["n_steps"].sum()),
        }
        return self._modes.describe(Chains(positions, self.centring, stats, info))

    @functools.cached_property
    def _evaluate_exactly(self) -> xla.Executable:
        origin = devices.to_devices(np.zeros(self.size), self._layout.mesh)
        return xla.compile_function(self._exact.evaluate, origin, self._exact.data)

    def _allocate(
        self, length: int, counts: np.ndarray, positions: np.ndarray, table: np.ndarray
    ) -> None:
        """Make a buffer for `length` draws. It begins with these, and keeps any beyond `length`."""
        known = table.shape[1]
        buffer = VectorizedBuffer(self.chain_count, max(length, known), self.size)
        buffer.length, buffer.counts = length, counts
        buffer.positions[:, :known], buffer.table[:, :known] = positions, table
        self._buffer = buffer

    def _fill_window(self, warmup: WarmupState, buffer: VectorizedBuffer, plan: DrawPlan) -> None:
        """Take a window of warm-up. A run that is stopped in it goes on from its start."""
        state = {"warmup": warmup, "gradient_count": self._backend.gradient_count, "draws": None}
        self._run.set_state(lambda: state)
        self._fill(self._run, warmup.chains, buffer, plan, warmup.draws)

    def _fill(
        self,
        run: Run,
        chains: AdaptedState,
        buffer: VectorizedBuffer,
        plan: DrawPlan,
        done: int = 0,
    ) -> None:
        for _ in self._backend.run(chains, buffer, plan):
            run.report(int(np.sum(done + buffer.counts.clip(max=buffer.length))))


def _filled(buffer: VectorizedBuffer) -> dict[str, np.ndarray]:
    """Each chain's count of draws, and the buffer's rows up to the largest count."""
    counts = buffer.counts
    rows = np.s_[:, : counts.max()]
    return {"counts": counts, "positions": buffer.positions[rows], "table": buffer.table[rows]}
