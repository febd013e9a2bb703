"""A whole run of vectorized chains: compile, find starts, warm up, sample.

Under `jax.distributed` every process runs this on the same gathered values.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probgraph.core.runtime import callbacks, devices, xla
from probgraph.inference.mcmc import storage
from probgraph.inference.mcmc.adaptation.warmup import sampling_plan, warm_up
from probgraph.inference.mcmc.backends.layout import Layout
from probgraph.inference.mcmc.backends.vectorized import (
    VectorizedBuffer,
    VectorizedChains,
    shared_metric,
)
from probgraph.inference.mcmc.driver import Chains, More, Starts
from probgraph.inference.mcmc.kernels.hamiltonian import (
    sample_stats,
)
from probgraph.inference.mcmc.kernels.yeo_johnson import untransform
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import AdaptedState, DrawPlan, WarmupState
from probgraph.inference.progress import Stages
from probgraph.inference.target import START_ATTEMPTS, Target, no_start

if TYPE_CHECKING:
    from probgraph.inference.checkpoint import Checkpoint


class Taken(NamedTuple):
    """The draws after warm-up. Each chain has filled its first `counts` rows."""

    counts: np.ndarray
    positions: np.ndarray
    table: np.ndarray

    @classmethod
    def of(cls, batch: VectorizedBuffer) -> Taken:
        counts = batch.counts
        return cls(counts, batch.positions[:, : counts.max()], batch.table[:, : counts.max()])


def run_lanes(
    target: Target,
    settings: Settings,
    layout: Layout,
    *,
    starts: Starts,
    more: More | None = None,
    checkpoint: Checkpoint | None = None,
    exact: Target | None = None,
    on_compile: Callable[[], object] | None = None,
    on_ready: Callable[[], object] | None = None,
) -> Chains:
    """`run_chains` for a `target` whose data are on the devices of `layout`.

    `starts` is asked about each superchain, if there are any. `exact` is the same target in
    float64, by which a checkpoint knows its model on any devices.
    """
    with xla.double_precision(), callbacks.original_errors(), contextlib.ExitStack() as stack:
        backend = VectorizedChains(
            target, settings, layout, lambda *window: run.warm(*window), on_compile
        )
        if on_ready is not None:
            on_ready()
        bar = stack.enter_context(Stages(settings.progress, " draws"))
        run: _Run = _Run(backend, settings, checkpoint, bar)
        centring, saved = np.ones(target.data.centring.shape), None
        if checkpoint is not None:
            evaluate = _evaluator(exact or target, layout)
            checkpoint.verify(evaluate, target.size, centred=len(centring))
            saved = checkpoint.load_state(storage.VECTORIZED)
        if saved is None:
            start = _starts(backend, target, starts, settings.seed, layout.superchains)
            saved = {"warmup": WarmupState.at(start), "draws": None, "seconds": 0.0}
            run.witness("starts", start.positions, saved["warmup"])
        else:
            backend.gradient_count = saved["gradient_count"]

        run.began -= saved["seconds"]
        run.announce("Warming up", settings.warmup)
        tuning = warm_up(backend, saved["warmup"], settings, target.recentring)
        warmup_gradients = backend.gradient_count
        run.witness("tuned", tuning.chains.positions, tuning)
        taken, count, is_complete = run.sample(
            tuning, saved["draws"] and Taken(**saved["draws"]), more
        )
        if is_complete:
            run.witness("draws", taken.positions[0, :count], tuning)
        seconds = time.perf_counter() - run.began

    if not count:
        raise KeyboardInterrupt
    positions, excess = untransform(tuning.chains.transform, taken.positions[:, :count])
    stats = sample_stats(taken.table[:, :count])
    stats["lp"] = stats["lp"] - excess + target.offset
    stats["energy"] = stats["energy"] - target.offset
    if settings.sampler != "nuts":
        del stats["tree_depth"]
    info = _info(settings, layout, tuning) | {
        "sampling_time": seconds,
        "gradient_count": warmup_gradients + int(stats["n_steps"].sum()),
        "interrupted": not is_complete,
    }
    return Chains(positions, tuning.chains.centring, stats, info)


class _Run:
    """Takes the chains through runs of draws, under a progress bar and with a checkpoint."""

    def __init__(
        self,
        backend: VectorizedChains,
        settings: Settings,
        checkpoint: Checkpoint | None,
        bar: Stages,
    ) -> None:
        self._backend, self._settings, self._checkpoint = backend, settings, checkpoint
        self._bar, self.began = bar, time.perf_counter()

    def announce(self, stage: str, draws_per_chain: int | None) -> None:
        self._bar.restart(stage, draws_per_chain and draws_per_chain * self._backend.count)

    def witness(self, name: str, positions: np.ndarray, tuning: WarmupState) -> None:
        if self._checkpoint is not None:
            self._checkpoint.add_probe(
                name, untransform(tuning.chains.transform, positions)[0], tuning.chains.centring
            )

    def warm(self, tuning: WarmupState, batch: VectorizedBuffer, plan: DrawPlan) -> None:
        """Take a window. A run that is stopped in it goes on from its start."""
        self._hold(tuning, None, self._backend.gradient_count)
        self._fill(tuning.chains, batch, plan, tuning.draws)

    def sample(
        self, tuning: WarmupState, taken: Taken | None, more: More | None
    ) -> tuple[Taken, int, bool]:
        """The draws, how many of them count for every chain, and whether those are all."""
        settings, count = self._settings, self._settings.draws
        plan = sampling_plan(tuning, settings)
        batch, warmup_gradients = self._batch(count, taken), self._backend.gradient_count
        self.announce("Sampling", count)
        with contextlib.suppress(KeyboardInterrupt), callbacks.original_errors():
            while True:
                if batch.counts.min() < count:
                    self._hold(tuning, batch, warmup_gradients)
                    last = batch.positions[np.arange(len(batch.counts)), batch.counts - 1]
                    where = np.where(batch.counts[:, None] > 0, last, tuning.chains.positions)
                    self._fill(tuning.chains._replace(positions=where), batch, plan)
                if more is None:
                    return Taken.of(batch), count, True
                positions, _ = untransform(tuning.chains.transform, batch.positions[:, :count])
                if not (extra := self._backend.broadcast(more(positions, tuning.chains.centring))):
                    return Taken.of(batch), count, True
                count += extra
                self.announce("Sampling further", count)
                batch = self._batch(count, Taken.of(batch))
        return Taken.of(batch), min(count, int(batch.counts.min())), False

    def _batch(self, count: int, taken: Taken | None) -> VectorizedBuffer:
        """A buffer for `count` draws, which begins with those `taken` and keeps any beyond."""
        known = 0 if taken is None else taken.table.shape[1]
        batch = VectorizedBuffer(self._backend.count, max(count, known), self._backend.size)
        batch.length = count
        if taken is not None:
            batch.counts, batch.positions[:, :known], batch.table[:, :known] = taken
        return batch

    def _hold(
        self, tuning: WarmupState, batch: VectorizedBuffer | None, gradient_count: int
    ) -> None:
        def state() -> dict[str, Any]:
            taken = None if batch is None else Taken.of(batch)._asdict()
            return {
                "warmup": tuning,
                "draws": taken,
                "gradient_count": gradient_count,
                "seconds": time.perf_counter() - self.began,
            }

        if self._checkpoint is not None:
            self._checkpoint.set_state(state)

    def _fill(
        self, state: AdaptedState, batch: VectorizedBuffer, plan: DrawPlan, done: int = 0
    ) -> None:
        for _ in self._backend.run(state, batch, plan):
            self._bar.show(int(np.sum(done + batch.counts.clip(max=batch.length))))
            if self._checkpoint is not None:
                self._checkpoint.maybe_save()


def _starts(
    backend: VectorizedChains,
    target: Target,
    starts: Starts,
    seed: int | None,
    superchains: int | None,
) -> AdaptedState:
    """For each chain, the first start proposed for its superchain at which all is finite."""
    count = superchains or backend.count
    rngs = [*map(np.random.default_rng, np.random.SeedSequence(seed).spawn(count))]
    points, lacking = np.zeros((count, target.size)), np.arange(count)
    for attempt in range(START_ATTEMPTS):
        points[lacking] = [starts(index, rngs[index], attempt) for index in lacking.tolist()]
        if attempt == 0:
            first = points.copy()  # later attempts stray further from what the user meant
        positions = np.repeat(points, backend.count // count, axis=0)
        state = AdaptedState.at(positions, np.ones(target.data.centring.shape))
        lp, gradients = backend.evaluate_all(state, positions)
        is_finite = np.isfinite(lp)
        if not len(lacking := np.flatnonzero(~is_finite.reshape(count, -1).all(axis=1))):
            return state._replace(lp=lp, gradients=gradients)
    needs = f"log density and gradient{' in float32' * (backend.dtype == np.float32)}"
    raise no_start(
        f"chain {lacking[0] * backend.count // count}", needs, target.blame(first[lacking[0]])
    )


def _evaluator(target: Target, layout: Layout) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`(points, centring) ->` a row of the log density and its gradient for each point."""
    origin = devices.placed(np.zeros(target.size), layout.mesh)
    run = xla.compile_function(target.evaluate, origin, target.data)

    def evaluate(points: np.ndarray, centring: np.ndarray) -> np.ndarray:
        data = target.data._replace(centring=devices.placed(centring, layout.mesh))
        found = (devices.to_host(run(devices.placed(x, layout.mesh), data)) for x in points)
        return np.array([np.append(lp, gradient) for lp, gradient in found])

    return evaluate


def _info(settings: Settings, layout: Layout, tuning: WarmupState) -> dict[str, Any]:
    state, superchains = tuning.chains, layout.superchains
    metric = shared_metric(state)
    is_chees = settings.sampler == "chees"
    longest = state.max_steps * float(np.median(state.step_sizes))
    return {
        "sampler": settings.sampler,
        "seed": settings.seed,
        "chain_method": "vectorized",
        "devices": layout.mesh.size,
        "split": layout.split,
        "dtype": layout.dtype,
        "superchains": superchains,
        "superchain_size": superchains and settings.chains // superchains,
        "warmup_draws": tuning.draws,
        "relocated_chains": int(tuning.relocated.sum()),
        "target_accept": settings.target_accept,
        "max_tree_depth": settings.max_tree_depth,
        "trajectory_length": longest if is_chees else None,
        "metric": metric.form,
        "metric_rank": metric.rank,
    }
