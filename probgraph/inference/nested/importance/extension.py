"""Extending the importance proposal to parts of the posterior that the dead points missed.

Live points drift out of the far end of a long curved ridge and are slow to return. A proposal
fitted to them stops short too, and its weights do not show it, since no draw lands there. So
batches of walkers start where the weights are largest, and add a component where they stay large.

A narrow mode holds too little of a contour to keep any live point, so all runs may agree on an
evidence without it. Its basin is far larger, though, and some early dead points lie there. The
hill-valley test (Ursem 1999) finds them, and maximizing from them finds the mode.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import evidence
from probgraph.inference.nested.evidence import Points
from probgraph.inference.nested.geometry import PROBIT, Ellipsoid
from probgraph.inference.nested.importance.mixture import StudentTMixture
from probgraph.inference.nested.maximize import Peak, maximize
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood, LikelihoodPool
from probgraph.inference.nested.proposals.slicing import SliceProposal

MAX_BATCHES, MAX_ROUNDS = 8, 8
EFFORT = 0.15  # the calls for the first round of all batches, as a share of the calls so far
TOP_SHARE = 0.1  # the walkers with the largest weights, from which the next round starts
# How far a log weight must exceed the top ones of the posterior, for the proposal to lack a part.
MIN_EXCESS, MIN_MODE_EXCESS = 1.0, 3.0
MIN_VALLEY_DEPTH = 0.5  # in log likelihood
SHARES = 1e-3, 10.0  # the bounds on a new component's weight, beside 1 for all the others
_WAYPOINTS = np.array([0.04, 0.3])  # fractions of the path to the posterior
_TARGETS, _SHAPE_ROUNDS, _DRAWS = 256, 3, 512


class WeightedSample(NamedTuple):
    """Points with their log likelihoods, and log(L / q)."""

    position: np.ndarray
    log_likelihood: np.ndarray
    log_weight: np.ndarray

    def take(self, which: np.ndarray) -> WeightedSample:
        return WeightedSample(*(column[which] for column in self))


def weigh(
    proposal: StudentTMixture, position: np.ndarray, log_likelihood: np.ndarray
) -> WeightedSample:
    return WeightedSample(position, log_likelihood, log_likelihood - proposal.log_density(position))


def batch_size(heuristics: Heuristics) -> int:
    """The number of walkers that it takes to estimate a component's shape."""
    return 6 * heuristics.size + 20


def extend_proposal(
    proposal: StudentTMixture,
    posterior: WeightedSample,
    draws: WeightedSample,
    heuristics: Heuristics,
    pool: LikelihoodPool,
    rng: np.random.Generator,
) -> StudentTMixture:
    """Add components by walking from the points of either sample that have the largest weights."""
    walkers = batch_size(heuristics)
    count = int(EFFORT * pool.counts.calls / (walkers * heuristics.calls_per_walk))
    contour = np.nextafter(np.quantile(posterior.log_likelihood, 0.1, method="lower"), -np.inf)
    heavy = np.quantile(posterior.log_weight, 1 - TOP_SHARE) + MIN_EXCESS
    known = WeightedSample(*map(np.concatenate, zip(posterior, draws)))
    known = known.take(np.flatnonzero(known.log_likelihood > contour))
    heaviest = known.take(np.argsort(-known.log_weight)[:256])
    components = proposal.nearest_components(heaviest.position)
    leaders = np.sort(np.unique(components, return_index=True)[1])[: min(count, MAX_BATCHES)]
    tasks = [
        (heaviest.take(np.array([i])), proposal.component(components[i]), own)
        for i, own in zip(leaders, rng.spawn(len(leaders)))
    ]
    extend = functools.partial(_extend_from, proposal, walkers, contour, heavy, heuristics)
    return proposal.with_components([shape for found in pool.map(extend, tasks) for shape in found])


def _extend_from(
    proposal: StudentTMixture,
    walkers: int,
    contour: float,
    heavy: float,
    heuristics: Heuristics,
    task: tuple[WeightedSample, StudentTMixture, np.random.Generator],
    likelihood: BudgetedLikelihood,
) -> list[Ellipsoid]:
    """Run rounds of slice moves above the contour while the top log weights exceed `heavy`."""
    top, local, rng = task
    shape_points = local.draw(walkers, rng)
    found: list[Ellipsoid] = []
    for _ in range(MAX_ROUNDS):
        starts = top.take(np.arange(walkers) % len(top.position))
        moves = SliceProposal(heuristics.moves, proposal.link is PROBIT)
        rows = np.column_stack([starts.position, starts.log_likelihood])
        rows = moves.along(shape_points, heuristics, rng).walk(rows, contour, rng, likelihood)
        if len(rows) < walkers:
            break
        shape_points = rows[:, :-1]
        reached = weigh(proposal.with_components(found), shape_points, rows[:, -1])
        top = reached.take(np.argsort(-reached.log_weight)[: int(TOP_SHARE * walkers)])
        if top.log_weight[-1] < heavy:
            break
        found.append(proposal.fit_ellipsoid(shape_points))
    return found


def add_missed_modes(
    proposal: StudentTMixture,
    points: Points,
    posterior: WeightedSample,
    log_evidence: float,
    heuristics: Heuristics,
    rng: np.random.Generator,
    likelihood: BudgetedLikelihood,
) -> tuple[StudentTMixture, float]:
    """The proposal with a component for each missed mode, and the log evidence in those.

    Args:
        proposal: The mixture that was fitted to the dead points.
        points: All of the dead points.
        posterior: An equally weighted sample of them, by rising likelihood.
        log_evidence: Their own estimate.
    """
    heavy = np.quantile(posterior.log_weight, 1 - TOP_SHARE) + MIN_MODE_EXCESS
    typical, lost = np.median(posterior.log_likelihood), -math.inf
    for start, peak in _maximize_behind_valleys(points, posterior, heuristics, likelihood):
        log_weight = peak.log_likelihood - proposal.log_density(peak.position[None])[0]
        if peak.log_likelihood < typical or log_weight < heavy:
            continue
        if (local := _fit_around_peak(peak, start, proposal, heuristics, rng, likelihood)) is None:
            break
        draws = local.draw(_DRAWS, rng)
        if len(values := likelihood.evaluate(draws)) < _DRAWS:
            break
        log_weights = (values - local.log_density(draws))[_outweighs(local, proposal, draws)]
        log_mass = evidence.log_sum_exp(log_weights) - math.log(_DRAWS)
        share = math.exp(np.clip(log_mass - log_evidence, *np.log(SHARES)))
        if _outweighs(local, proposal, posterior.position).mean() < share / 10:
            lost = float(np.logaddexp(lost, log_mass))
        proposal = proposal.with_components(local.shapes, share)
    return proposal, lost


def _maximize_behind_valleys(
    points: Points,
    posterior: WeightedSample,
    heuristics: Heuristics,
    likelihood: BudgetedLikelihood,
) -> Iterator[tuple[np.ndarray, Peak]]:
    """Maximize from the points behind the deepest valleys, and give each start and peak."""
    count = len(posterior.position)
    targets = posterior.take(np.linspace(count // 10, count - 1, _TARGETS, dtype=int))
    is_low = (points.log_likelihood > -np.inf) & (points.log_likelihood < targets.log_likelihood[0])
    low = points.take(np.flatnonzero(is_low)[: heuristics.searched])
    closeness = low.position @ targets.position.T - np.sum(targets.position**2, 1) / 2
    paths = targets.position[closeness.argmax(1)] - low.position
    depths = _valley_depths(low, paths, targets.log_likelihood[0], likelihood)
    lengths = np.linalg.norm(paths, axis=1)
    for _ in range(3 * heuristics.maximizations):
        if not depths.any():
            return
        start = low.position[i := depths.argmax()]
        near = start + 0.01 * (low.position - start)  # a long first step would leave the basin
        peak = maximize(Peak(low.log_likelihood[i], start), near, likelihood, min_gain=0.01)
        yield start, peak
        depths[i] = 0
        # Points nearer to this peak than to the posterior would lead to it too.
        depths[np.linalg.norm(low.position - peak.position, axis=1) < lengths] = 0


def _valley_depths(
    low: Points, paths: np.ndarray, top: float, likelihood: BudgetedLikelihood
) -> np.ndarray:
    """The deepest fall along each point's path, as a share of the rise from there to `top`."""
    stops = low.position + _WAYPOINTS[:, None, None] * paths
    values = likelihood.evaluate(stops.reshape(-1, paths.shape[1]))
    if likelihood.is_cut_short:
        return np.zeros(len(paths))
    log_likelihoods = np.vstack([low.log_likelihood, values.reshape(stops.shape[:2])]).clip(-1e300)
    falls = (np.maximum.accumulate(log_likelihoods) - log_likelihoods).max(0)
    shares = falls / (falls + top - log_likelihoods[0].clip(max=top - MIN_VALLEY_DEPTH))
    return np.where(falls > MIN_VALLEY_DEPTH, shares, 0.0)


def _fit_around_peak(
    peak: Peak,
    start: np.ndarray,
    proposal: StudentTMixture,
    heuristics: Heuristics,
    rng: np.random.Generator,
    likelihood: BudgetedLikelihood,
) -> StudentTMixture | None:
    """One component with the peak's shape, unless the budget runs out.

    Points that are uniform within 1 + d / 2 of a Gaussian's top have that Gaussian's covariance.
    """
    walkers, contour = batch_size(heuristics), peak.log_likelihood - 1 - heuristics.size / 2
    rows = np.tile([*peak.position, peak.log_likelihood], (walkers, 1))
    reach = np.abs(start - peak.position).mean() / 4 + 1e-9
    shape_points = peak.position + reach * rng.standard_normal((walkers, heuristics.size))
    for _ in range(_SHAPE_ROUNDS):
        moves = SliceProposal(heuristics.moves, proposal.link is PROBIT)
        rows = moves.along(shape_points, heuristics, rng).walk(rows, contour, rng, likelihood)
        if len(shape_points := rows[:, :-1]) < walkers:
            return None
    return proposal.with_components([proposal.fit_ellipsoid(shape_points)]).component(-1)


def _outweighs(
    local: StudentTMixture, proposal: StudentTMixture, positions: np.ndarray
) -> np.ndarray:
    return local.log_density(positions) > proposal.log_density(positions) + MIN_MODE_EXCESS
