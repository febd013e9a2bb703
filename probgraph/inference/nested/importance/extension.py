"""Carry the proposal into parts of the posterior that the dead points did not reach.

Live points drift out of the far end of a long curved ridge and are slow to return. A proposal
fitted to them stops short too, and its weights do not show it, since no draw lands there. Scouts
walk on from where the weights are largest, and leave a new component wherever they outrun it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import evidence
from probgraph.inference.nested.evidence import Points
from probgraph.inference.nested.geometry import PROBIT, Shape
from probgraph.inference.nested.importance.mixture import Mixture
from probgraph.inference.nested.maximize import Peak, climb
from probgraph.inference.nested.problem import Tactics
from probgraph.inference.nested.proposals import slicing
from probgraph.inference.nested.proposals.pool import Crew, Meter

MOST_PARTIES, MOST_LEGS = 8, 8
EFFORT = 0.15  # the calls for the parties' first legs, as a share of all calls so far
FRONT = 0.1  # the share of a party that leads its next leg
OUTRUN = 1.0  # how far the front's log weight must exceed that of the posterior's own front


class Sample(NamedTuple):
    """Points with their log likelihoods, and log(L / q)."""

    position: np.ndarray
    log_likelihood: np.ndarray
    log_weight: np.ndarray

    def take(self, which: np.ndarray) -> Sample:
        return Sample(*(column[which] for column in self))


def weighed(proposal: Mixture, position: np.ndarray, log_likelihood: np.ndarray) -> Sample:
    return Sample(position, log_likelihood, log_likelihood - proposal.log_density(position))


def party_size(tactics: Tactics) -> int:
    """Enough walkers to show a shape."""
    return 6 * tactics.size + 20


def extended(
    proposal: Mixture,
    posterior: Sample,
    draws: Sample,
    tactics: Tactics,
    crew: Crew,
    rng: np.random.Generator,
) -> Mixture:
    """The proposal with what its scouts found. They start from the heaviest of both samples."""
    party = party_size(tactics)
    count = min(int(EFFORT * crew.tally.calls / (party * tactics.calls_per_walk)), MOST_PARTIES)
    contour = np.nextafter(np.quantile(posterior.log_likelihood, 0.1, method="lower"), -np.inf)
    usual = np.quantile(posterior.log_weight, 1 - FRONT)
    known = Sample(*map(np.concatenate, zip(posterior, draws)))
    known = known.take(np.flatnonzero(known.log_likelihood > contour))
    heaviest = known.take(np.argsort(-known.log_weight)[:256])
    owners = proposal.owners(heaviest.position)
    leaders = np.sort(np.unique(owners, return_index=True)[1])[:count]
    tasks = [
        (heaviest.take(np.array([i])), proposal.part(owners[i]), own)
        for i, own in zip(leaders, rng.spawn(len(leaders)))
    ]
    scout = functools.partial(_scout, proposal, party, contour, usual + OUTRUN, tactics)
    return proposal.joined([shape for found in crew.map(scout, tasks) for shape in found])


def _scout(
    proposal: Mixture,
    party: int,
    contour: float,
    heavy: float,
    tactics: Tactics,
    task: tuple[Sample, Mixture, np.random.Generator],
    meter: Meter,
) -> list[Shape]:
    """Walk a party above the contour, leg after leg, while its front has `heavy` log weights."""
    front, local, rng = task
    guides = local.draw(party, rng)
    found: list[Shape] = []
    for _ in range(MOST_LEGS):
        starts = front.take(np.arange(party) % len(front.position))
        gait = slicing.Gait(tactics.moves, proposal.link is PROBIT).along(guides, tactics, rng)
        rows = slicing.walk(gait, starts.position, starts.log_likelihood, contour, rng, meter)
        if len(rows) < party:
            break
        guides = rows[:, :-1]
        reached = weighed(proposal.joined(found), guides, rows[:, -1])
        front = reached.take(np.argsort(-reached.log_weight)[: int(FRONT * party)])
        if front.log_weight[-1] < heavy:
            break
        found.append(proposal.shape_of(guides))
    return found


# Find modes that every run lost, so that they are counted and warned of.
#
# A narrow mode holds too little of a contour to keep any live point, so the runs agree on an eviden
# without it. Its basin is far larger, though, and some early dead points lie there. They give
# themselves away by a valley on the way to the posterior (Ursem 1999), and a climb does the rest.
#


VALLEY = 0.5  # the least fall in log L that counts as one
UNCOVERED = 3.0  # how far a peak's log weight must exceed that of the posterior's front
SHARES = 1e-3, 10.0  # the least and the most draws for a new component, beside 1 for the others
_WAYPOINTS = np.array([0.04, 0.3])  # shares of the way to the posterior
_TARGETS, _LEGS, _DRAWS = 256, 3, 512


def recovered(
    proposal: Mixture,
    points: Points,
    posterior: Sample,
    log_evidence: float,
    tactics: Tactics,
    rng: np.random.Generator,
    meter: Meter,
) -> tuple[Mixture, float]:
    """The proposal with the peaks that it lacked, and the log evidence in those that were lost.

    Args:
        proposal: Fitted to the dead points.
        points: All of them.
        posterior: An equally weighted sample of them, by rising likelihood.
        log_evidence: Their own estimate.
        tactics: How far to search.
        rng: Random numbers.
        meter: The likelihood.
    """
    heavy = np.quantile(posterior.log_weight, 1 - FRONT) + UNCOVERED
    typical, lost = np.median(posterior.log_likelihood), -math.inf
    for start, peak in _climbs(points, posterior, tactics, meter):
        log_weight = peak.log_likelihood - proposal.log_density(peak.position[None])[0]
        if peak.log_likelihood < typical or log_weight < heavy:
            continue
        if (local := _around(peak, start, proposal, tactics, rng, meter)) is None:
            break
        draws = local.draw(_DRAWS, rng)
        if len(values := meter.evaluate(draws)) < _DRAWS:
            break
        log_weights = (values - local.log_density(draws))[_outweighs(local, proposal, draws)]
        log_mass = evidence.log_sum_exp(log_weights) - math.log(_DRAWS)
        share = math.exp(np.clip(log_mass - log_evidence, *np.log(SHARES)))
        if _outweighs(local, proposal, posterior.position).mean() < share / 10:
            lost = float(np.logaddexp(lost, log_mass))
        proposal = proposal.joined(local.shapes, share)
    return proposal, lost


def _climbs(
    points: Points, posterior: Sample, tactics: Tactics, meter: Meter
) -> Iterator[tuple[np.ndarray, Peak]]:
    """Where each climb began and ended, from the points behind the deepest valleys."""
    count = len(posterior.position)
    targets = posterior.take(np.linspace(count // 10, count - 1, _TARGETS, dtype=int))
    is_low = (points.log_likelihood > -np.inf) & (points.log_likelihood < targets.log_likelihood[0])
    low = points.take(np.flatnonzero(is_low)[: tactics.searched])
    closeness = low.position @ targets.position.T - np.sum(targets.position**2, 1) / 2
    ways = targets.position[closeness.argmax(1)] - low.position
    depths, lengths = _depths(low, ways, targets.log_likelihood[0], meter), _lengths(ways)
    for _ in range(3 * tactics.climbs):
        if not depths.any():
            return
        start = low.position[i := depths.argmax()]
        near = start + 0.01 * (low.position - start)  # a long first step would leave the basin
        peak = climb(Peak(low.log_likelihood[i], start), near, meter, enough=0.01)
        yield start, peak
        depths[i] = 0
        depths[_lengths(low.position - peak.position) < lengths] = 0  # they would lead there too


def _depths(low: Points, ways: np.ndarray, top: float, meter: Meter) -> np.ndarray:
    """The deepest fall along each point's way, as a share of the rise from there to `top`."""
    stops = low.position + _WAYPOINTS[:, None, None] * ways
    values = meter.evaluate(stops.reshape(-1, ways.shape[1]))
    if meter.is_cut_short:
        return np.zeros(len(ways))
    heights = np.vstack([low.log_likelihood, values.reshape(stops.shape[:2])]).clip(-1e300)
    falls = (np.maximum.accumulate(heights) - heights).max(0)
    return np.where(falls > VALLEY, falls / (falls + top - heights[0].clip(max=top - VALLEY)), 0.0)


def _around(
    peak: Peak,
    start: np.ndarray,
    proposal: Mixture,
    tactics: Tactics,
    rng: np.random.Generator,
    meter: Meter,
) -> Mixture | None:
    """One component with the peak's shape, unless the budget runs out.

    Points that are uniform within 1 + d / 2 of a Gaussian's top have that Gaussian's covariance.
    """
    party, contour = party_size(tactics), peak.log_likelihood - 1 - tactics.size / 2
    rows = np.tile([*peak.position, peak.log_likelihood], (party, 1))
    reach = np.abs(start - peak.position).mean() / 4 + 1e-9
    guides = peak.position + reach * rng.standard_normal((party, tactics.size))
    for _ in range(_LEGS):
        gait = slicing.Gait(tactics.moves, proposal.link is PROBIT).along(guides, tactics, rng)
        rows = slicing.walk(gait, rows[:, :-1], rows[:, -1], contour, rng, meter)
        if len(guides := rows[:, :-1]) < party:
            return None
    return proposal.joined([proposal.shape_of(guides)]).part(-1)


def _outweighs(local: Mixture, proposal: Mixture, positions: np.ndarray) -> np.ndarray:
    return local.log_density(positions) > proposal.log_density(positions) + UNCOVERED


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=1)
