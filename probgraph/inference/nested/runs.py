"""One run: its state, and the step that refills its live points and lets the lower half die."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import evidence
from probgraph.inference.nested.evidence import ABOVE_ZERO, Points, join, live_counts
from probgraph.inference.nested.problem import Tactics
from probgraph.inference.nested.proposals import ellipsoids, slicing
from probgraph.inference.nested.proposals.ellipsoids import Region, fewest_points
from probgraph.inference.nested.proposals.pool import Meter
from probgraph.inference.nested.proposals.slicing import Gait

REMAINDER = 0.01  # a run ends when the live points cannot hold more of the evidence than this
AS_GOOD_AS_ZERO = -1e25  # users write such log likelihoods for minus infinity
_MOST_TRIES = 2**21  # numbers in one batch of a region's draws


class Run(NamedTuple):
    """A run between steps.

    Attributes:
        number: Which of the independent runs it is, or adds to.
        refill: The number of live points that it refills to.
        rng: Its random numbers.
        live: Uniform draws of the prior above the contour.
        dead: The points that died, step by step.
        contour: The log likelihood of the last death, as a birth contour.
        log_volume: The prior mass above the contour.
        log_evidence: That of the dead points.
        guides: Positions that show the contour's shape. The latest dead do so without depending
            on the live points, which slice moves start from and so must not be steered by.
        region: It holds the contour, or an earlier one and so this one too.
        next_fit: The log volume below which to fit a region again.
        gait: How it walks.
        next_directions: The log volume below which to give the gait new directions.
        is_level: Whether nothing was found above the plateau that the live points stand on.
    """

    number: int
    refill: int
    rng: np.random.Generator
    live: Points
    guides: np.ndarray
    region: Region
    next_fit: float
    gait: Gait
    next_directions: float = 0.0
    dead: tuple[Points, ...] = ()
    contour: float = -math.inf
    log_volume: float = 0.0
    log_evidence: float = -math.inf
    is_level: bool = False

    @property
    def best(self) -> float:
        return float(self.live.log_likelihood.max(initial=-np.inf))

    def is_finished(self, peak: float) -> bool:
        """Whether it may stop, if no log likelihood is above `peak` or its own best."""
        left = max(peak, self.best) + self.log_volume
        return self.is_level or left < self.log_evidence + math.log(REMAINDER)


def begin(number: int, count: int, tactics: Tactics, rng: np.random.Generator) -> Run:
    """A run that has yet to draw from the prior."""
    nowhere = np.empty((0, tactics.size))
    live = Points(nowhere, np.empty(0), np.empty(0), np.empty(0, int))
    cube = ellipsoids.whole_cube(tactics.size)
    return Run(number, count, rng, live, nowhere, cube, -tactics.first_fit, Gait(tactics.moves))


def step(tactics: Tactics, run: Run, meter: Meter) -> Run:
    """Refill, and raise the contour to leave half of the live points above it.

    Tied points die together. If that would leave few, more are drawn first, to measure the top of
    the plateau or to find that nothing stands above it.
    """
    run = refitted(tactics, run)
    keep, wanted = run.refill // 2, run.refill
    while True:
        run, new = newborn(tactics, run, wanted - len(run.live.birth), meter)
        run = run._replace(live=join([run.live, new]))
        if meter.is_cut_short:
            return run
        values = run.live.log_likelihood
        contour = float(values[-keep - 1])
        survivors = int(np.sum(values > contour))
        is_barren = run.contour == -np.inf and contour < AS_GOOD_AS_ZERO
        most = max(tactics.most_on_plateau * run.refill, is_barren * tactics.most_prior_draws)
        if 2 * survivors >= keep or len(values) >= most:
            return _culled(run, contour, survivors) if survivors else run._replace(is_level=True)
        wanted = min(2 * len(values), most)


def refitted(tactics: Tactics, run: Run) -> Run:
    """The run with a tighter region and newer directions, where it is time for them."""
    run = _with_region(tactics, run)
    if _prefers_region(tactics, run):
        return run._replace(gait=run.gait._replace(directions=None), next_directions=0.0)
    if run.log_volume > run.next_directions:
        return run
    return run._replace(
        gait=slicing.steered(run.gait, run.guides, tactics, run.rng),
        next_directions=run.log_volume - min(tactics.size / 6, tactics.between_fits),
    )


def _with_region(tactics: Tactics, run: Run) -> Run:
    """A useless fit puts off the next."""
    if run.log_volume > run.next_fit or len(run.live.birth) < ellipsoids.fewest_points(
        tactics.size
    ):
        return run
    fresh = ellipsoids.fit(run.live.position, run.log_volume, tactics, run.rng)
    region = min(fresh, run.region, key=lambda each: _log_cost(tactics, each, run.log_volume))
    shortfall = _log_cost(tactics, fresh, run.log_volume) - math.log(_calls_per_walk(tactics, run))
    pause = tactics.between_fits + float(np.clip(shortfall, 0, 8))
    return run._replace(region=region, next_fit=run.log_volume - pause)


def newborn(tactics: Tactics, run: Run, count: int, meter: Meter) -> tuple[Run, Points]:
    """At least `count` draws above the contour, by the cheaper way, and the run that made them."""
    if run.contour == -np.inf:
        rows = _evaluated(run.rng.random((count, tactics.size)), meter)
    else:
        rows = _from_region(tactics, run, count, meter)
        if len(rows) < count and not meter.is_cut_short:
            run, walked = _by_walking(tactics, run, count - len(rows), meter)
            rows = np.concatenate([rows, walked])
    n = len(rows)
    return run, Points(rows[:, :-1], rows[:, -1], np.full(n, run.contour), np.full(n, run.number))


def _from_region(tactics: Tactics, run: Run, count: int, meter: Meter) -> np.ndarray:
    """Rejection sampling, which gives up when it looks dearer than walking."""
    rows, tries = np.empty((0, tactics.size + 1)), 0
    if not _prefers_region(tactics, run):
        return rows
    # The expected tries for each point count as a few points' experience.
    expected = 4 * math.exp(max(run.region.log_volume - run.log_volume, 0.0))
    cost_of_try = run.region.kept + tactics.cost_of_try
    while len(rows) < count and not meter.is_cut_short:
        tries_each = (expected + tries) / (4 + len(rows))
        if tries_each * cost_of_try > 2 * _calls_per_walk(tactics, run):
            break
        batch = math.ceil(min((count - len(rows) + 2) * tries_each, _MOST_TRIES / tactics.size))
        drawn = _evaluated(ellipsoids.draw(run.region, batch, run.rng), meter)
        rows, tries = np.concatenate([rows, drawn[drawn[:, -1] > run.contour]]), tries + batch
    return rows


def _by_walking(tactics: Tactics, run: Run, count: int, meter: Meter) -> tuple[Run, np.ndarray]:
    """Slice moves from copies of the live points. The next walks are as long as these needed."""
    gait, live = run.gait, len(run.live.birth)
    if gait.directions is None:
        gait = slicing.steered(gait, run.guides, tactics, run.rng)
    starts = run.live.take(np.resize(run.rng.permutation(live), count))
    # Many walkers from few starts need longer to forget them.
    longer = gait._replace(moves=gait.moves * (1 + int(math.log2(max(count / live, 1)))))
    rows = slicing.walk(longer, starts.position, starts.log_likelihood, run.contour, run.rng, meter)
    if len(rows) == count >= 10:
        gait = slicing.paced(gait, starts.position, rows[:, :-1], tactics)
    return run._replace(gait=gait), rows


def _evaluated(positions: np.ndarray, meter: Meter) -> np.ndarray:
    values = meter.evaluate(positions)
    return np.column_stack([positions[: len(values)], values])


def _calls_per_walk(tactics: Tactics, run: Run) -> float:
    return max(3 * run.gait.moves, tactics.calls_per_walk)


def _prefers_region(tactics: Tactics, run: Run) -> bool:
    return _log_cost(tactics, run.region, run.log_volume) <= math.log(_calls_per_walk(tactics, run))


def _log_cost(tactics: Tactics, region: Region, log_volume: float) -> float:
    """The log of the calls that a new point would take, with the sampler's own work as calls."""
    return region.log_volume + math.log(region.kept + tactics.cost_of_try) - log_volume


def _culled(run: Run, contour: float, survivors: int) -> Run:
    n = len(run.live.birth)
    dead, live = run.live.take(slice(n - survivors)), run.live.take(slice(n - survivors, n))
    log_volumes = -np.cumsum(1 / np.arange(n, 0, -1))
    widths = evidence.log_widths(run.live.log_likelihood, log_volumes)[: n - survivors]
    gained = run.log_volume + evidence.log_sum_exp(dead.log_likelihood + widths)
    # The dead of a plateau lie anywhere on it, and say nothing of what stands above.
    is_plateau = survivors < run.refill // 4 or contour < AS_GOOD_AS_ZERO
    few = max(survivors, ellipsoids.fewest_points(live.position.shape[1]))
    return run._replace(
        live=live,
        dead=(*run.dead, dead),
        contour=max(contour, ABOVE_ZERO),
        log_volume=run.log_volume + log_volumes[n - survivors - 1],
        log_evidence=float(np.logaddexp(run.log_evidence, gained)),
        guides=run.live.position[-few:] if is_plateau else dead.position[-run.refill :],
    )


# Live points added to finished runs, between the contours where they help (Higson et al. 2019).


NEGLECTED = 0.02  # of the variance, at either end of the stretch
NEAR_THE_PRIOR = -2.0  # a stretch that begins above this log volume starts afresh


class Stretch(NamedTuple):
    """Where to add live points, and how many.

    Attributes:
        contour: They are born above this log likelihood,
        log_volume: which encloses this much of the prior.
        last_contour: They are refilled until they are past this one,
        last_log_volume: which encloses this much.
        live_points: How many there are already, on average over what matters.
    """

    contour: float
    log_volume: float
    last_contour: float
    last_log_volume: float
    live_points: float

    def is_covered_by(self, branch: Run) -> bool:
        is_astray = branch.log_volume < self.last_log_volume - 5  # in a lower mode
        return branch.is_level or is_astray or branch.contour >= self.last_contour


def stretch_of(points: Points, variances: np.ndarray) -> Stretch:
    """The contours between which nearly all of a variance arises, given each point's part in it."""
    values, log_volume = points.log_likelihood, evidence.integrate(points).log_volume
    shares = variances / variances.sum()
    first, last = np.searchsorted(np.cumsum(shares), [NEGLECTED, 1 - NEGLECTED])
    below = np.searchsorted(values, values[first]) - 1  # below a whole plateau
    end = max(values[last], ABOVE_ZERO), log_volume[last], shares @ live_counts(points)
    if below < 0 or log_volume[below] > NEAR_THE_PRIOR:
        return Stretch(-np.inf, 0.0, *end)
    return Stretch(max(values[below], ABOVE_ZERO), log_volume[below], *end)


def sprout(tactics: Tactics, points: Points, stretch: Stretch, fresh: Run, meter: Meter) -> Run:
    """`fresh`, moved to the start of the stretch by way of the points that its run had there."""
    own = points.take(points.run == fresh.number)
    contour = stretch.contour
    parents = own.take((own.birth <= contour) & (own.log_likelihood > contour))
    if contour == -math.inf or len(parents.birth) < fewest_points(tactics.size):
        return fresh
    host = fresh._replace(
        live=parents, contour=contour, log_volume=stretch.log_volume, guides=parents.position
    )
    host = refitted(tactics, host)
    host, new = newborn(tactics, host, fresh.refill, meter)
    return host._replace(live=join([new]))
