"""Nested sampling from start to finish. See docs/inference/nested-method.md for the method."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from probgraph.inference.hardware import mesh_for, serial_blas
from probgraph.inference.nested import diagnostics, evidence, geometry
from probgraph.inference.nested import runs as branches
from probgraph.inference.nested.checkpointing import Keeper, Progress
from probgraph.inference.nested.diagnostics import ImportanceEstimate, Outcome
from probgraph.inference.nested.evidence import Points, join
from probgraph.inference.nested.geometry import LOGIT, PROBIT
from probgraph.inference.nested.importance.estimate import (
    FEWEST_DRAWS,
    MOST_APART,
    MOST_MISSED,
    sharpen,
)
from probgraph.inference.nested.maximize import Peak, climb
from probgraph.inference.nested.problem import Problem, Settings, Tactics, tactics_for
from probgraph.inference.nested.proposals.kernel import Kernel
from probgraph.inference.nested.proposals.pool import Crew
from probgraph.inference.nested.proposals.vectorized import WaveKernel
from probgraph.inference.nested.runs import Run, begin, step

if TYPE_CHECKING:
    from probgraph.inference.checkpoint import Checkpoint

MOST_NUMBERS = 2**26  # a target is given up if its points would take more floats than this


def run_nested(
    problem: Problem, settings: Settings, *, checkpoint: Checkpoint | None = None
) -> Outcome:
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
    with Crew(_kernel_for(problem, settings), settings, began) as crew, serial_blas():
        keeper = Keeper(checkpoint, settings, crew, began)
        campaign = _Campaign(problem, settings, crew, keeper)
        try:
            campaign.carry_out()
        except KeyboardInterrupt:
            crew.stopped = "interrupted"
        return campaign.outcome(keeper.seconds)


def live_points_for(problem: Problem, settings: Settings) -> int:
    usual = tactics_for(problem).live_points
    return settings.live_points or max(usual, settings.runs * usual // 8)


def _kernel_for(problem: Problem, settings: Settings) -> Kernel:
    if (mesh := mesh_for(settings.devices, problem.is_costly)) is None:
        return Kernel(problem)
    replaced = math.ceil(live_points_for(problem, settings) / settings.runs / 2)
    return WaveKernel(problem, mesh, replaced)


class _Campaign:
    """All the runs. Between rounds, what it holds makes a valid result.

    Each stage may be entered again with any state that it gave the keeper, and goes on from there.
    """

    def __init__(self, problem: Problem, settings: Settings, crew: Crew, keeper: Keeper) -> None:
        self.settings, self.crew, self.tactics = settings, crew, tactics_for(problem)
        self.keeper = keeper
        self.now = keeper.resumed() or self._unstarted(live_points_for(problem, settings))

    def carry_out(self) -> None:
        now = self.now
        stages = {
            "explore": (self._explore, "ess"),
            "ess": (self._reach_ess, "sharpen"),
            "sharpen": (self._sharpen, "error"),
            "error": (self._reach_error, "done"),
        }
        while now.stage != "done" and not self.crew.stopped:
            self.keeper.keep(now)
            work, following = stages[now.stage]
            work()
            if self.crew.stopped or max(run.best for run in now.runs) == -math.inf:
                break
            now.stage = following
        self.keeper.finish(now)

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
        disagreement, found = diagnostics.disagreement(points), self.now.importance
        estimate = evidence.integrate(points).log_evidence, _plain_error(points, disagreement)
        if found is not None and found.passed and found.error > estimate[1] and not found.lost:
            found = found._replace(failure="the added live points gave a smaller error")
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
            tuple(text for texts in self.now.concerns.values() for text in texts),
            self.now.live_points,
            seconds,
        )

    def _explore(self) -> None:
        """Advance the runs until no peak that a climb can find leaves them unfinished."""
        now = self.now
        while True:
            self._advance("Sampling", lambda run: run.is_finished(now.peak.log_likelihood))
            if self.crew.stopped or (best := max(run.best for run in now.runs)) == -math.inf:
                return
            # A climb ends near the top, and the live points may pass it by a little.
            if best <= now.peak.log_likelihood + 1:
                now.concerns["peak"] = [*about_peak(now.peak, now.runs, self.tactics)]
                return
            self.crew.announce("Climbing")
            starts = [
                (Peak(run.live.log_likelihood[i], run.live.position[i]), run.live.position)
                for run in now.runs
                for i in (-1, len(run.live.birth) // 2)[: self.tactics.climbs]
                if run.live.log_likelihood[i] > -np.inf
            ]
            peaks = self.crew.map(lambda start, meter: climb(*start, meter), starts)
            now.peak = max(peaks, key=lambda peak: peak.log_likelihood)

    def _reach_ess(self) -> None:
        if self.settings.target_ess is not None:
            self._extend("target_ess", self._ess_shortfall)

    def _sharpen(self) -> None:
        now, crew, target = self.now, self.crew, self.settings.target_error
        if not self.settings.importance or (now.importance and (not target or self._is_sharp())):
            return
        points = self._points()
        if not (error := _plain_error(points, diagnostics.disagreement(points))) > 0:
            return
        crew.announce("Sharpening")
        link = PROBIT if any(run.gait.in_probit for run in now.runs) else LOGIT
        found = sharpen(points, error, target, link, self.tactics, crew, now.rng)
        is_cut_short = bool(crew.stopped) or crew.calls_left < FEWEST_DRAWS
        if is_cut_short:
            self.keeper.fall_behind()
        # A finished estimate, from before the target was tightened, may beat one that is not.
        if not (is_cut_short and _error_of(now.importance) < _error_of(found)):
            now.importance = found
            now.concerns["importance"] = [*about_importance(found, points, error)]

    def _reach_error(self) -> None:
        self.now.concerns.pop("target_error", None)
        if self.settings.target_error is not None and not self._is_sharp():
            self._extend("target_error", self._error_shortfall)

    def _is_sharp(self) -> bool:
        assert self.settings.target_error is not None
        return _error_of(self.now.importance) <= self.settings.target_error

    def _advance(self, stage: str, is_done: Callable[[Run], bool]) -> None:
        """Step the newest runs, in rounds, so that a stop finds them level."""
        runs = self.now.runs
        first = len(runs) - self.settings.runs
        while not self.crew.stopped:
            self.keeper.keep(self.now)
            active = [i for i in range(first, len(runs)) if not is_done(runs[i])]
            if not active:
                return
            run = runs[active[0]]
            so_far = "" if first else f", log Z > {run.log_evidence:.5g}"
            self.crew.announce(stage, f"log X = {run.log_volume:.1f}{so_far}")
            task = functools.partial(step, self.tactics)
            for i, run in zip(active, self.crew.map(task, [runs[i] for i in active])):
                runs[i] = run

    def _extend(self, target: str, shortfall: Callable[[Points], tuple[float, np.ndarray]]) -> None:
        """Add live points until a variance is small enough, at most tripling them each time."""
        now = self.now
        now.concerns.pop(target, None)
        while True:
            if now.stretch is not None:
                self._advance("Adding live points", now.stretch.is_covered_by)
            if self.crew.stopped:
                return
            now.stretch, points = None, self._points()
            factor, variances = shortfall(points)
            if factor <= 1:
                return
            if factor * len(points.birth) * (self.tactics.size + 3) > MOST_NUMBERS:
                now.concerns[target] = [
                    f"{target} was not reached, since that would take about "
                    f"{factor * len(points.birth):.2g} points, which is too many to keep."
                ]
                return
            now.stretch = stretch = branches.stretch_of(points, variances)
            added = max(stretch.live_points * min(1.1 * factor - 1, 2), now.live_points / 2)
            sprout = functools.partial(branches.sprout, self.tactics, points, stretch)
            now.runs += self.crew.map(sprout, self._begun(math.ceil(added), now.rng))

    def _ess_shortfall(self, points: Points) -> tuple[float, np.ndarray]:
        assert self.settings.target_ess is not None
        found = evidence.integrate(points)
        return self.settings.target_ess / found.ess, np.exp(2 * found.log_weight)

    def _error_shortfall(self, points: Points) -> tuple[float, np.ndarray]:
        assert self.settings.target_error is not None
        disagreement = diagnostics.disagreement(points)
        # More points do not bring together runs that found different modes, and a warning says so.
        is_hopeless = disagreement.is_significant
        error = _plain_error(points, None if is_hopeless else disagreement)
        return (error / self.settings.target_error) ** 2, evidence.variance_shares(points)

    def _unstarted(self, live_points: int) -> Progress:
        rng, nowhere = np.random.default_rng(self.settings.seed), np.zeros(self.tactics.size)
        return Progress(live_points, self._begun(live_points, rng), rng, Peak(-math.inf, nowhere))

    def _begun(self, live_points: int, rng: np.random.Generator) -> list[Run]:
        count = self.settings.runs
        return [
            begin(number, (live_points + number) // count, self.tactics, own)
            for number, own in enumerate(rng.spawn(count))
        ]

    def _points(self) -> Points:
        return join([part for run in self.now.runs for part in (*run.dead, run.live)])


def _error_of(found: ImportanceEstimate | None) -> float:
    return found.error if found is not None and found.passed else math.inf


def _plain_error(points: Points, disagreement: diagnostics.Disagreement | None) -> float:
    return evidence.evidence_error(points) * (
        diagnostics.widening(disagreement) if disagreement else 1.0
    )


# Signs that the runs went wrong together, which comparing them cannot show.


def about_peak(peak: Peak, runs: Sequence[Run], tactics: Tactics) -> Iterator[str]:
    """A peak among the last live points is too small to matter, by the rule for stopping."""
    gap = peak.log_likelihood - max(run.best for run in runs)
    if gap > 5 + tactics.size / 2 and not any(_surrounds(run, peak, tactics) for run in runs):
        yield (
            f"A climb found a log likelihood {gap:.3g} above that of any live point, and away "
            "from them all, so a mode may have been lost. Use more live points."
        )


def about_importance(
    found: ImportanceEstimate | None, points: Points, error: float
) -> Iterator[str]:
    """A proposal that misses something errs low, so an estimate that is too high means more."""
    if found is None:
        return
    plain = evidence.integrate(points).log_evidence
    if found.lost > MOST_MISSED:
        lacking = "though the evidence includes it" if found.passed else "and so does the evidence"
        yield (
            f"Every run lost a narrow mode that holds about {found.lost:.0%} of the posterior. "
            f"The samples lack it, {lacking}. Use many more live points, or narrower priors."
        )
    elif not found.passed and found.log_evidence - plain > MOST_APART * math.hypot(
        found.error, error
    ):
        yield (
            f"The importance stage found a log evidence of {found.log_evidence:.3f} ± "
            f"{found.error:.3f}, well above the plain {plain:.3f} ± {error:.3f} that is reported. "
            "The runs may have lost a mode. Use more live points."
        )


def _surrounds(run: Run, peak: Peak, tactics: Tactics) -> bool:
    if run.best == -np.inf:
        return False
    seam = geometry.seam_of(run.live.position, tactics.periodic)
    live, top = (geometry.turned(x, -seam) for x in (run.live.position, peak.position[None]))
    shape = geometry.shape_of(live)
    return bool(shape.distances(top)[0] <= 2 * shape.distances(live).max())
