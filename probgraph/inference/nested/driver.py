"""Nested sampling from start to finish. See docs/nested-method.md for the method."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

import numpy as np

from probgraph.inference.mcmc.warmup import serial_blas
from probgraph.inference.nested import branches, checks, concerns, shrinkage
from probgraph.inference.nested.climb import Peak, climb
from probgraph.inference.nested.crew import Crew
from probgraph.inference.nested.importance import sharpen
from probgraph.inference.nested.kernel import Kernel
from probgraph.inference.nested.links import LOGIT, PROBIT
from probgraph.inference.nested.outcome import Importance, Outcome
from probgraph.inference.nested.points import Points, join
from probgraph.inference.nested.problem import Problem
from probgraph.inference.nested.run import Run, begin, step
from probgraph.inference.nested.settings import Settings
from probgraph.inference.nested.tactics import tactics_for

MOST_NUMBERS = 2**26  # a target is given up if its points would take more floats than this
DOUBTFUL = 0.05  # below this p-value, the runs' scatter widens the plain error


def run_nested(
    problem: Problem, settings: Settings, *, on_compile: Callable[[], object] | None = None
) -> Outcome:
    """Integrate the likelihood of `problem` over the unit cube.

    A budget or Ctrl-C returns what there is, with `stopped` saying so. Nothing is warned of here.

    Args:
        problem: The likelihood.
        settings: The options.
        on_compile: Called just before XLA first compiles, if it has to.

    Raises:
        ValueError: If no draw of the prior has a likelihood above zero, or one is infinite.
    """
    if problem.size < 1:
        raise ValueError("there is nothing to integrate over: the model has no free parameters")
    if len(problem.periodic) not in (0, problem.size):
        raise ValueError(f"periodic has {len(problem.periodic)} entries, not {problem.size}")
    began = time.perf_counter()
    with Crew(Kernel(problem, on_compile), settings, began) as crew, serial_blas():
        campaign = _Campaign(problem, settings, crew)
        try:
            campaign.carry_out()
        except KeyboardInterrupt:
            crew.stopped = "interrupted"
        return campaign.outcome(time.perf_counter() - began)


class _Campaign:
    """All the runs. Between rounds, what it holds makes a valid result."""

    def __init__(self, problem: Problem, settings: Settings, crew: Crew) -> None:
        self.settings, self.crew, self.tactics = settings, crew, tactics_for(problem)
        self.rng = np.random.default_rng(settings.seed)
        usual = max(self.tactics.live_points, settings.runs * self.tactics.live_points // 8)
        self.live_points = settings.live_points or usual
        self.runs = self._begun(self.live_points)  # and later the branches that were added to them
        self.peak = Peak(-math.inf, np.zeros(problem.size))
        self.importance: Importance | None = None
        self.concerns: list[str] = []

    def carry_out(self) -> None:
        self._explore()
        if self.crew.stopped or max(run.best for run in self.runs) == -math.inf:
            return
        self.concerns += concerns.about_peak(self.peak, self.runs, self.tactics)
        if self.settings.target_ess is not None:
            self._extend("target_ess", self._ess_shortfall)
        points, target = self._points(), self.settings.target_error
        error = _plain_error(points, checks.disagreement(points))
        if self.settings.importance and error > 0 and not self.crew.stopped:
            self.crew.announce("Sharpening")
            link = PROBIT if any(run.gait.in_probit for run in self.runs) else LOGIT
            self.importance = sharpen(
                points, error, target, link, self.tactics, self.crew, self.rng
            )
            self.concerns += concerns.about_importance(self.importance, points, error)
        found = self.importance
        if target is not None and not (found and found.passed and found.error <= target):
            self._extend("target_error", self._error_shortfall)

    def outcome(self, seconds: float) -> Outcome:
        points, tally, stopped = self._points(), self.crew.tally, self.crew.stopped
        if not (points.log_likelihood > -np.inf).any():
            if stopped == "interrupted":
                raise KeyboardInterrupt
            nans = f", of which {tally.nans:,} gave NaN" if tally.nans else ""
            advice = f"Raise {stopped}" if stopped else "Narrow the priors to where it is positive"
            raise ValueError(
                f"the likelihood is above zero at none of {tally.calls:,} draws of the prior"
                f"{nans}. {advice}."
            )
        disagreement, found = checks.disagreement(points), self.importance
        estimate = shrinkage.integrate(points).log_evidence, _plain_error(points, disagreement)
        if found is not None and found.passed:
            estimate = found.log_evidence, found.error
        self.crew.announce("Finished", "log Z = {:.3f} ± {:.3f}".format(*estimate))
        return Outcome(
            points,
            *estimate,
            found,
            *tally,
            stopped or "converged",
            disagreement,
            tuple(self.concerns),
            self.live_points,
            seconds,
        )

    def _explore(self) -> None:
        """Advance the runs until no peak that a climb can find leaves them unfinished."""
        while True:
            self._advance("Sampling", 0, lambda run: run.is_finished(self.peak.log_likelihood))
            # A climb ends near the top, and the live points may pass it by a little.
            if self.crew.stopped or max(r.best for r in self.runs) <= self.peak.log_likelihood + 1:
                return
            self.crew.announce("Climbing")
            starts = [
                (Peak(run.live.log_likelihood[i], run.live.position[i]), run.live.position)
                for run in self.runs
                for i in (-1, len(run.live.birth) // 2)[: self.tactics.climbs]
                if run.live.log_likelihood[i] > -np.inf
            ]
            peaks = self.crew.map(lambda start, meter: climb(*start, meter), starts)
            self.peak = max(peaks, key=lambda peak: peak.log_likelihood)

    def _advance(self, stage: str, first: int, is_done: Callable[[Run], bool]) -> None:
        """Step the runs from number `first` on, in rounds, so that a stop finds them level."""
        while not self.crew.stopped:
            active = [i for i in range(first, len(self.runs)) if not is_done(self.runs[i])]
            if not active:
                return
            run = self.runs[active[0]]
            so_far = "" if first else f", log Z > {run.log_evidence:.5g}"
            self.crew.announce(stage, f"log X = {run.log_volume:.1f}{so_far}")
            task = functools.partial(step, self.tactics)
            for i, run in zip(active, self.crew.map(task, [self.runs[i] for i in active])):
                self.runs[i] = run

    def _extend(self, target: str, shortfall: Callable[[Points], tuple[float, np.ndarray]]) -> None:
        """Add live points until a variance is small enough, at most tripling them each time."""
        while not self.crew.stopped:
            points = self._points()
            factor, variances = shortfall(points)
            if factor <= 1:
                return
            if factor * len(points.birth) * (self.tactics.size + 3) > MOST_NUMBERS:
                self.concerns.append(
                    f"{target} was not reached, since that would take about "
                    f"{factor * len(points.birth):.2g} points, which is too many to keep."
                )
                return
            stretch, first = branches.stretch_of(points, variances), len(self.runs)
            added = max(stretch.live_points * min(1.1 * factor - 1, 2), self.live_points / 2)
            sprout = functools.partial(branches.sprout, self.tactics, points, stretch)
            self.runs += self.crew.map(sprout, self._begun(math.ceil(added)))
            self._advance("Adding live points", first, stretch.is_covered_by)

    def _ess_shortfall(self, points: Points) -> tuple[float, np.ndarray]:
        assert self.settings.target_ess is not None
        found = shrinkage.integrate(points)
        return self.settings.target_ess / found.ess, np.exp(2 * found.log_weight)

    def _error_shortfall(self, points: Points) -> tuple[float, np.ndarray]:
        assert self.settings.target_error is not None
        disagreement = checks.disagreement(points)
        # More points do not bring together runs that found different modes, and a warning says so.
        is_hopeless = disagreement.is_significant
        error = _plain_error(points, None if is_hopeless else disagreement)
        return (error / self.settings.target_error) ** 2, shrinkage.variance_shares(points)

    def _begun(self, live_points: int) -> list[Run]:
        count = self.settings.runs
        return [
            begin(number, (live_points + number) // count, self.tactics, rng)
            for number, rng in enumerate(self.rng.spawn(count))
        ]

    def _points(self) -> Points:
        return join([part for run in self.runs for part in (*run.dead, run.live)])


def _plain_error(points: Points, disagreement: checks.Disagreement | None) -> float:
    is_doubtful = disagreement is not None and disagreement.p_value < DOUBTFUL
    return shrinkage.evidence_error(points) * (disagreement.ratio if is_doubtful else 1.0)
