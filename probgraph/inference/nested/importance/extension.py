"""Extending the importance proposal to parts of the posterior that the dead points missed.

Live points drift out of the far end of a long curved ridge and are slow to return. A proposal
fitted to them stops short too, and its weights do not show it, since no draw lands there. So
batches of walkers start where the weights are largest, and add a component where they stay large.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested.geometry import PROBIT, Ellipsoid
from probgraph.inference.nested.importance.mixture import StudentTMixture
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood, LikelihoodPool
from probgraph.inference.nested.proposals.slicing import SliceProposal

MAX_BATCHES, MAX_ROUNDS = 8, 8
EFFORT = 0.15  # the calls for the first round of all batches, as a share of the calls so far
TOP_SHARE = 0.1  # the walkers with the largest weights, from which the next round starts
# How far a log weight must exceed the top ones of the posterior, for the proposal to lack a part.
MIN_EXCESS = 1.0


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


def extend_proposal(
    proposal: StudentTMixture,
    posterior: WeightedSample,
    draws: WeightedSample,
    heuristics: Heuristics,
    pool: LikelihoodPool,
    rng: np.random.Generator,
) -> StudentTMixture:
    """Add components by walking from the points of either sample that have the largest weights."""
    walkers = heuristics.walkers
    count = int(EFFORT * pool.counts.calls / (walkers * heuristics.calls_per_walk))
    level = np.quantile(posterior.log_likelihood, 0.1, method="lower")
    contour = level - np.spacing(1 + abs(level))  # XLA takes the float just below 0 for 0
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
