"""Nested sampling from start to finish. See docs/inference/nested-method.md for the method."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from probgraph.inference.hardware import mesh_for, serial_blas
from probgraph.inference.nested import diagnostics, evidence
from probgraph.inference.nested.checkpointing import Checkpointer, NestedState
from probgraph.inference.nested.contours import fit_modes
from probgraph.inference.nested.diagnostics import NestedOutcome
from probgraph.inference.nested.evidence import Points, join
from probgraph.inference.nested.geometry import LOGIT, PROBIT
from probgraph.inference.nested.importance.estimate import (
    MIN_DRAWS,
    ImportanceEstimate,
    importance_sample,
)
from probgraph.inference.nested.maximize import Peak, maximize
from probgraph.inference.nested.problem import CubeProblem, NestedSettings, choose_heuristics
from probgraph.inference.nested.proposals.kernel import WalkKernel
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood, LikelihoodPool
from probgraph.inference.nested.proposals.vectorized import VectorizedWalkKernel
from probgraph.inference.nested.runs import NestedRun, add_batch, choose_batch, initial_run, step
from probgraph.inference.nested.search import find_peaks

if TYPE_CHECKING:
    from probgraph.inference.checkpoint import Checkpoint

MAX_STORED_NUMBERS = 2**26  # a target is given up if its points would take more floats than this


def run_nested(
    problem: CubeProblem, settings: NestedSettings, *, checkpoint: Checkpoint | None = None
) -> NestedOutcome:
    """Integrate the likelihood of `problem` over the unit cube.

    A budget or Ctrl-C returns what there is, with `stopped` saying so. Nothing is warned of here.

    Args:
        problem: The likelihood.
        settings: The options.
        checkpoint: What to go on from, and to keep up to date.

    Raises:
        ValueError: If no draw of the prior has a likelihood above zero, or one is infinite.
    """
    if problem.size < 1:
        raise ValueError("there is nothing to integrate over: the model has no free parameters")
    if len(problem.periodic) not in (0, problem.size):
        raise ValueError(f"periodic has {len(problem.periodic)} entries, not {problem.size}")
    began = time.perf_counter()
    with LikelihoodPool(_kernel_for(problem, settings), settings, began) as pool, serial_blas():
        checkpointer = Checkpointer(checkpoint, settings, pool, began)
        sampler = NestedSampler(problem, settings, pool, checkpointer)
        try:
            sampler.run()
        except KeyboardInterrupt:
            pool.stopped = "interrupted"
        return sampler.outcome(checkpointer.seconds)


def live_points_for(problem: CubeProblem, settings: NestedSettings) -> int:
    usual = choose_heuristics(problem).live_points
    return settings.live_points or max(usual, settings.runs * usual // 8)


def _kernel_for(problem: CubeProblem, settings: NestedSettings) -> WalkKernel:
    if (mesh := mesh_for(settings.devices, problem.is_costly)) is None:
        return WalkKernel(problem)
    replaced = math.ceil(live_points_for(problem, settings) / settings.runs / 2)
    return VectorizedWalkKernel(problem, mesh, replaced)


class NestedSampler:
    """Takes the runs through the stages: search, explore, reach the ESS, importance, the error.

    Between rounds its state makes a valid result, and any stage can be resumed from that state.
    """

    def __init__(
        self,
        problem: CubeProblem,
        settings: NestedSettings,
        pool: LikelihoodPool,
        checkpointer: Checkpointer,
    ) -> None:
        self.settings, self.pool, self.heuristics = settings, pool, choose_heuristics(problem)
        self.checkpointer = checkpointer
        self.state = checkpointer.resume() or self._initial_state(problem)

    def run(self) -> None:
        state = self.state
        stages = {
            "search": (self._search, "explore"),
            "explore": (self._explore, "ess"),
            "ess": (self._reach_ess, "importance"),
            "importance": (self._importance_sample, "error"),
            "error": (self._reach_error, "done"),
        }
        while state.stage != "done" and not self.pool.stopped:
            self.checkpointer.record(state)
            work, following = stages[state.stage]
            work()
            if self.pool.stopped or max(run.best for run in state.runs) == -math.inf:
                break
            state.stage = following
        self.checkpointer.finish(state)

    def outcome(self, seconds: float) -> NestedOutcome:
        points, counts, stopped = self._points(), self.pool.counts, self.pool.stopped
        if not (points.log_likelihood > -np.inf).any():
            if stopped == "interrupted":
                raise KeyboardInterrupt
            nans = f", of which {counts.nans:,} gave NaN" if counts.nans else ""
            advice = f"Raise {stopped}" if stopped else "Narrow the priors to where it is positive"
            raise ValueError(
                f"the likelihood is above zero at none of {counts.calls:,} draws of the prior"
                f"{nans}. {advice}."
            )
        disagreement, found = diagnostics.disagreement(points), self.state.importance
        error = diagnostics.plain_error(points, disagreement)
        estimate = evidence.integrate(points).log_evidence, error
        if found is not None and found.passed and found.error > error and not found.lost:
            found = found._replace(failure="the added live points gave a smaller error")
        if found is not None and found.passed:
            estimate = found.log_evidence, found.error
        self.pool.set_stage("Finished", "log Z = {:.3f} ± {:.3f}".format(*estimate))
        return NestedOutcome(
            points,
            *estimate,
            found,
            *counts,
            stopped or "converged",
            disagreement,
            tuple(text for texts in self.state.diagnostics.values() for text in texts),
            self.state.live_points,
            seconds,
        )

    def _explore(self) -> None:
        """Advance the runs until they are finished, given the highest likelihood that is known."""
        state = self.state
        while True:
            self._advance("Sampling", lambda run: run.is_finished(state.highest.log_likelihood))
            if self.pool.stopped or (best := max(run.best for run in state.runs)) == -math.inf:
                return
            # The search stops just short of the maximum, so live points may slightly exceed it.
            if best <= state.peak.log_likelihood + 1:
                state.diagnostics["peak"] = [
                    *diagnostics.peak_warnings(state.peak, state.runs, self.heuristics),
                    *diagnostics.mode_warnings(state.modes, state.runs, self.heuristics),
                ]
                return
            self.pool.set_stage("Maximizing")
            peaks = self.pool.map(self._maximize, [x for x in state.runs if x.best > -math.inf])
            state.peak = max(peaks, key=lambda peak: peak.log_likelihood)

    def _search(self) -> None:
        """Find the modes. The runs first take a step, so that any budget leaves a result."""
        state, heuristics, pool = self.state, self.heuristics, self.pool
        self._advance("Sampling", lambda run: run.is_plateau or bool(run.dead))
        if pool.stopped:
            return
        pool.set_stage("Searching for modes")
        draws, is_flat = self._points(), all(run.is_plateau for run in state.runs)
        probes = 0 if is_flat else heuristics.probes * state.live_points
        peaks = find_peaks(draws, probes, heuristics, pool, state.rng)
        # The live points climb to a single peak unaided, unless it stands on a plateau.
        if len(peaks) > 1 or (
            is_flat and peaks and peaks[0].log_likelihood > draws.log_likelihood[-1]
        ):
            floor = np.quantile(draws.log_likelihood, 0.99, method="lower")
            state.modes = fit_modes(peaks, floor, heuristics, pool, state.rng)

    def _maximize(self, run: NestedRun, likelihood: BudgetedLikelihood) -> Peak:
        """The maximum near a run's live points, which would miss a narrow spike on a broad hill."""
        live = run.live
        rows = (-1, len(live.birth) // 2)[: self.heuristics.maximizations]
        starts = [Peak(live.log_likelihood[i], live.position[i]) for i in rows]
        starts = [start for start in starts if start.log_likelihood > -math.inf]
        spread = np.maximum(LOGIT.to_line(live.position).std(0), 1e-12)
        return max(maximize(starts, spread, likelihood), key=lambda peak: peak.log_likelihood)

    def _reach_ess(self) -> None:
        if self.settings.target_ess is not None:
            self._add_batches("target_ess", self._ess_shortfall)

    def _importance_sample(self) -> None:
        state, pool, target = self.state, self.pool, self.settings.target_error
        if not self.settings.importance or (state.importance and self._meets_target_error()):
            return
        points = self._points()
        if not (error := diagnostics.plain_error(points, diagnostics.disagreement(points))) > 0:
            return
        pool.set_stage("Importance sampling")
        link = PROBIT if any(run.slice_proposal.in_probit for run in state.runs) else LOGIT
        found = importance_sample(points, error, target, link, self.heuristics, pool, state.rng)
        is_cut_short = bool(pool.stopped) or pool.calls_left < MIN_DRAWS
        if is_cut_short:
            self.checkpointer.stop_saving()
        # A finished estimate, from before the target was tightened, may beat one that is not.
        if not (is_cut_short and _error_of(state.importance) < _error_of(found)):
            state.importance = found
            texts = diagnostics.importance_warnings(found, points, error)
            state.diagnostics["importance"] = list(texts)

    def _reach_error(self) -> None:
        self.state.diagnostics.pop("target_error", None)
        if not self._meets_target_error():
            self._add_batches("target_error", self._error_shortfall)

    def _meets_target_error(self) -> bool:
        return _error_of(self.state.importance) <= (self.settings.target_error or math.inf)

    def _advance(self, stage: str, is_done: Callable[[NestedRun], bool]) -> None:
        """Step the newest runs in rounds, so that an early stop leaves them equally far on."""
        runs = self.state.runs
        first = len(runs) - self.settings.runs
        while not self.pool.stopped:
            self.checkpointer.record(self.state)
            active = [i for i in range(first, len(runs)) if not is_done(runs[i])]
            if not active:
                return
            run = runs[active[0]]
            so_far = "" if first else f", log Z > {run.log_evidence:.5g}"
            self.pool.set_stage(stage, f"log X = {run.log_volume:.1f}{so_far}")
            task = functools.partial(step, self.heuristics, self.state.modes)
            for i, run in zip(active, self.pool.map(task, [runs[i] for i in active])):
                runs[i] = run

    def _add_batches(
        self, target: str, shortfall: Callable[[Points], tuple[float, np.ndarray]]
    ) -> None:
        """Add live points until a variance is small enough, at most tripling them each time."""
        state = self.state
        state.diagnostics.pop(target, None)
        while True:
            if state.batch is not None:
                self._advance("Adding live points", state.batch.is_covered_by)
            if self.pool.stopped:
                return
            state.batch, points = None, self._points()
            factor, variances = shortfall(points)
            if factor <= 1:
                return
            if factor * len(points.birth) * (self.heuristics.size + 3) > MAX_STORED_NUMBERS:
                state.diagnostics[target] = [
                    f"{target} was not reached, since that would take about "
                    f"{factor * len(points.birth):.2g} points, which is too many to keep."
                ]
                return
            state.batch = batch = choose_batch(points, variances)
            added = max(batch.live_points * min(1.1 * factor - 1, 2), state.live_points / 2)
            task = functools.partial(add_batch, self.heuristics, state.modes, points, batch)
            state.runs += self.pool.map(task, self._initial_runs(math.ceil(added), state.rng))

    def _ess_shortfall(self, points: Points) -> tuple[float, np.ndarray]:
        assert self.settings.target_ess is not None
        found = evidence.integrate(points)
        return self.settings.target_ess / found.ess, np.exp(2 * found.log_weight)

    def _error_shortfall(self, points: Points) -> tuple[float, np.ndarray]:
        assert self.settings.target_error is not None
        disagreement = diagnostics.disagreement(points)
        # More points do not bring together runs that found different modes, and a warning says so.
        error = evidence.evidence_error(points)
        if not disagreement.is_significant:
            error = diagnostics.plain_error(points, disagreement)
        return (error / self.settings.target_error) ** 2, evidence.variance_shares(points)

    def _initial_state(self, problem: CubeProblem) -> NestedState:
        count = live_points_for(problem, self.settings)
        rng = np.random.default_rng(self.settings.seed)
        peak = Peak(-math.inf, np.zeros(problem.size))
        return NestedState(count, self._initial_runs(count, rng), rng, peak)

    def _initial_runs(self, live_points: int, rng: np.random.Generator) -> list[NestedRun]:
        count = self.settings.runs
        return [
            initial_run(number, (live_points + number) // count, self.heuristics, own)
            for number, own in enumerate(rng.spawn(count))
        ]

    def _points(self) -> Points:
        return join([part for run in self.state.runs for part in (*run.dead, run.live)])


def _error_of(found: ImportanceEstimate | None) -> float:
    return found.error if found is not None and found.passed else math.inf
