"""One run of nested sampling: its state, and the step that replaces its lowest live points.

Dynamic nested sampling adds a batch of live points to finished runs, between the contours where
they reduce the error most (Higson et al. 2019). A batch is stepped like any other run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import evidence
from probgraph.inference.nested.evidence import ABOVE_ZERO, Points, join, live_counts
from probgraph.inference.nested.jumps import Mode, jump
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals import ellipsoids
from probgraph.inference.nested.proposals.ellipsoids import Region, min_points
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood
from probgraph.inference.nested.proposals.slicing import SliceProposal

REMAINDER = 0.01  # a run ends when the live points cannot hold more of the evidence than this
LOG_ZERO = -1e25  # users write log likelihoods below this for minus infinity
NEGLECTED_VARIANCE = 0.02  # the share that a batch leaves out at either end of its range
MAX_BATCH_LOG_VOLUME = -2.0  # a batch that would begin above this draws from the whole prior
_MAX_DRAWN_NUMBERS = 2**21  # in one call for a region's draws


class NestedRun(NamedTuple):
    """A run between steps.

    Attributes:
        number: Which of the independent runs it is, or adds a batch to.
        live_points: The number of live points that each step refills to.
        rng: Its random numbers.
        live: Uniform draws of the prior above the contour.
        shape_points: Positions from which to fit the slice directions. They are the latest dead
            points, since the directions must not depend on the live points that walks start from.
        region: Ellipsoids that enclose the contour.
        next_fit: The log volume below which to fit the region again.
        slice_proposal: The number and the directions of slice moves.
        next_directions: The log volume below which to fit those directions again.
        dead: The points that died, step by step.
        contour: The likelihood threshold, which is the log likelihood of the last death.
        log_volume: The log of the prior mass above the contour.
        log_evidence: The log evidence in the dead points.
        is_plateau: Whether the live points are tied, and nothing was found above them.
    """

    number: int
    live_points: int
    rng: np.random.Generator
    live: Points
    shape_points: np.ndarray
    region: Region
    next_fit: float
    slice_proposal: SliceProposal
    next_directions: float = 0.0
    dead: tuple[Points, ...] = ()
    contour: float = -math.inf
    log_volume: float = 0.0
    log_evidence: float = -math.inf
    is_plateau: bool = False

    @property
    def best(self) -> float:
        return float(self.live.log_likelihood.max(initial=-np.inf))

    def is_finished(self, peak: float) -> bool:
        """Whether it may stop, if no log likelihood is above `peak` or its own best."""
        left = max(peak, self.best) + self.log_volume
        return self.is_plateau or left < self.log_evidence + math.log(REMAINDER)


def initial_run(
    number: int, count: int, heuristics: Heuristics, rng: np.random.Generator
) -> NestedRun:
    """A run that has yet to draw from the prior."""
    nowhere = np.empty((0, heuristics.size))
    live = Points(nowhere, np.empty(0), np.empty(0), np.empty(0, int))
    cube = ellipsoids.whole_cube(heuristics.size)
    proposal = SliceProposal(heuristics.moves)
    return NestedRun(number, count, rng, live, nowhere, cube, -heuristics.first_fit, proposal)


def step(
    heuristics: Heuristics, modes: Sequence[Mode], run: NestedRun, likelihood: BudgetedLikelihood
) -> NestedRun:
    """Refill the live points, and raise the contour to leave half of them above it.

    Tied points die together. If that would leave few, more are drawn first, to measure the top of
    the plateau or to find that nothing stands above it.
    """
    prior = _ConstrainedPrior(heuristics, modes, likelihood)
    run = prior.refit(run)
    keep, wanted = run.live_points // 2, run.live_points
    while True:
        run, new = prior.draw(run, wanted - len(run.live.birth))
        run = run._replace(live=join([run.live, new]))
        if likelihood.is_cut_short:
            return run
        values = run.live.log_likelihood
        contour = float(values[-keep - 1])
        survivors = int(np.sum(values > contour))
        limit = heuristics.max_plateau_draws * run.live_points
        if run.contour == -np.inf and contour < LOG_ZERO:
            limit = max(limit, heuristics.max_prior_draws)
        if 2 * survivors >= keep or len(values) >= limit:
            break
        wanted = min(2 * len(values), limit)
    return _remove_dead(run, contour, survivors) if survivors else run._replace(is_plateau=True)


def _remove_dead(run: NestedRun, contour: float, survivors: int) -> NestedRun:
    n = len(run.live.birth)
    dead, live = run.live.take(slice(n - survivors)), run.live.take(slice(n - survivors, n))
    log_volumes = -np.cumsum(1 / np.arange(n, 0, -1))
    widths = evidence.log_widths(run.live.log_likelihood, log_volumes)[: n - survivors]
    gained = run.log_volume + evidence.log_sum_exp(dead.log_likelihood + widths)
    # Dead points on a plateau lie anywhere on it, so they do not show the next contour.
    is_plateau = survivors < run.live_points // 4 or contour < LOG_ZERO
    few = max(survivors, min_points(live.position.shape[1]))
    return run._replace(
        live=live,
        dead=(*run.dead, dead),
        contour=max(contour, ABOVE_ZERO),
        log_volume=run.log_volume + log_volumes[n - survivors - 1],
        log_evidence=float(np.logaddexp(run.log_evidence, gained)),
        shape_points=run.live.position[-few:] if is_plateau else dead.position[-run.live_points :],
    )


class BatchBounds(NamedTuple):
    """The range of contours over which a batch adds live points.

    Attributes:
        contour: The log likelihood above which its first points are drawn.
        log_volume: The log of the prior mass above that.
        last_contour: The log likelihood at which it stops.
        last_log_volume: The log of the prior mass above that.
        live_points: The mean number of live points that the range already has.
    """

    contour: float
    log_volume: float
    last_contour: float
    last_log_volume: float
    live_points: float

    def is_covered_by(self, run: NestedRun) -> bool:
        is_in_lower_mode = run.log_volume < self.last_log_volume - 5
        return run.is_plateau or is_in_lower_mode or run.contour >= self.last_contour


def choose_batch(points: Points, variances: np.ndarray) -> BatchBounds:
    """The range in which nearly all of a variance arises, given each point's share of it."""
    values, log_volume = points.log_likelihood, evidence.integrate(points).log_volume
    shares = variances / variances.sum()
    first, last = np.searchsorted(np.cumsum(shares), [NEGLECTED_VARIANCE, 1 - NEGLECTED_VARIANCE])
    below = np.searchsorted(values, values[first]) - 1  # below a whole plateau
    end = max(values[last], ABOVE_ZERO), log_volume[last], shares @ live_counts(points)
    if below < 0 or log_volume[below] > MAX_BATCH_LOG_VOLUME:
        return BatchBounds(-np.inf, 0.0, *end)
    return BatchBounds(max(values[below], ABOVE_ZERO), log_volume[below], *end)


def add_batch(
    heuristics: Heuristics,
    modes: Sequence[Mode],
    points: Points,
    batch: BatchBounds,
    fresh: NestedRun,
    likelihood: BudgetedLikelihood,
) -> NestedRun:
    """Give a `fresh` run its first live points, drawn with the help of the earlier ones."""
    own = points.take(points.run == fresh.number)
    contour = batch.contour
    parents = own.take((own.birth <= contour) & (own.log_likelihood > contour))
    if contour == -math.inf or len(parents.birth) < min_points(heuristics.size):
        return fresh
    run = fresh._replace(
        live=parents, contour=contour, log_volume=batch.log_volume, shape_points=parents.position
    )
    prior = _ConstrainedPrior(heuristics, modes, likelihood)
    run, new = prior.draw(prior.refit(run), fresh.live_points)
    return run._replace(live=join([new]))


class _ConstrainedPrior:
    """Draws from the prior above a run's contour, by rejection or slice moves, and then jumps."""

    def __init__(
        self, heuristics: Heuristics, modes: Sequence[Mode], likelihood: BudgetedLikelihood
    ) -> None:
        self.modes = modes
        self.heuristics, self.likelihood, self.size = heuristics, likelihood, heuristics.size

    def refit(self, run: NestedRun) -> NestedRun:
        """The run with a tighter region and newer slice directions, where they are due."""
        if run.log_volume <= run.next_fit and len(run.live.birth) >= min_points(self.size):
            run = self._refit_region(run)
        if self._prefers_region(run):
            unused = run.slice_proposal._replace(directions=None)
            return run._replace(slice_proposal=unused, next_directions=0.0)
        if run.log_volume > run.next_directions:
            return run
        proposal = run.slice_proposal.refit(run.shape_points, self.heuristics, run.rng)
        pause = min(self.size / 6, self.heuristics.between_fits)
        return run._replace(slice_proposal=proposal, next_directions=run.log_volume - pause)

    def draw(self, run: NestedRun, count: int) -> tuple[NestedRun, Points]:
        """The updated run, and at least `count` new points unless the budget runs out."""
        if run.contour == -np.inf:
            rows = self._evaluate(run.rng.random((count, self.size)))
        else:
            rows = self._draw_from_region(run, count)
            if len(rows) < count and not self.likelihood.is_cut_short:
                run, walked = self._draw_by_walking(run, count - len(rows))
                rows = np.concatenate([rows, walked])
            jump(self.modes, rows, run.contour, self.heuristics, run.rng, self.likelihood)
        birth, number = np.full(len(rows), run.contour), np.full(len(rows), run.number)
        return run, Points(rows[:, :-1], rows[:, -1], birth, number)

    def _refit_region(self, run: NestedRun) -> NestedRun:
        """Keep the cheaper of a new region and the old. A useless fit delays the next one."""
        fresh = ellipsoids.fit(run.live.position, run.log_volume, self.heuristics, run.rng)
        region = min(fresh, run.region, key=lambda each: self._log_cost(each, run))
        excess = self._log_cost(fresh, run) - math.log(self._calls_per_walk(run))
        pause = self.heuristics.between_fits + float(np.clip(excess, 0, 8))
        return run._replace(region=region, next_fit=run.log_volume - pause)

    def _draw_from_region(self, run: NestedRun, count: int) -> np.ndarray:
        """Rejection sampling, which gives up when it costs more than walking would."""
        rows, tries = np.empty((0, self.size + 1)), 0
        if not self._prefers_region(run):
            return rows
        # The tries for each point are estimated with the ratio of volumes as a prior of 4 points.
        expected = 4 * math.exp(max(run.region.log_volume - run.log_volume, 0.0))
        cost_of_try = run.region.volume_fraction + self.heuristics.cost_of_try
        while len(rows) < count and not self.likelihood.is_cut_short:
            tries_each = (expected + tries) / (4 + len(rows))
            if tries_each * cost_of_try > 2 * self._calls_per_walk(run):
                break
            n = math.ceil(min((count - len(rows) + 2) * tries_each, _MAX_DRAWN_NUMBERS / self.size))
            drawn = self._evaluate(ellipsoids.draw(run.region, n, run.rng))
            rows, tries = np.concatenate([rows, drawn[drawn[:, -1] > run.contour]]), tries + n
        return rows

    def _draw_by_walking(self, run: NestedRun, count: int) -> tuple[NestedRun, np.ndarray]:
        """Make slice moves from copies of the live points, and adapt the number of moves."""
        proposal, live = run.slice_proposal, len(run.live.birth)
        if proposal.directions is None:
            proposal = proposal.refit(run.shape_points, self.heuristics, run.rng)
        starts = run.live.take(np.resize(run.rng.permutation(live), count))
        # Many walkers from few starts need more moves to become independent.
        factor = 1 + int(math.log2(max(count / live, 1)))
        longer = proposal._replace(moves=factor * proposal.moves)
        rows = np.column_stack([starts.position, starts.log_likelihood])
        rows = longer.walk(rows, run.contour, run.rng, self.likelihood)
        if len(rows) == count >= 10:
            proposal = proposal.adapt_moves(starts.position, rows[:, :-1], self.heuristics)
        return run._replace(slice_proposal=proposal), rows

    def _evaluate(self, positions: np.ndarray) -> np.ndarray:
        values = self.likelihood.evaluate(positions)
        return np.column_stack([positions[: len(values)], values])

    def _calls_per_walk(self, run: NestedRun) -> float:
        return max(3 * run.slice_proposal.moves, self.heuristics.calls_per_walk)

    def _prefers_region(self, run: NestedRun) -> bool:
        return self._log_cost(run.region, run) <= math.log(self._calls_per_walk(run))

    def _log_cost(self, region: Region, run: NestedRun) -> float:
        """The log of the calls that a new point would take, counting the sampler's own work."""
        cost_of_try = region.volume_fraction + self.heuristics.cost_of_try
        return region.log_volume + math.log(cost_of_try) - run.log_volume
