"""Carry the proposal into parts of the posterior that the dead points did not reach.

Live points drift out of the far end of a long curved ridge and are slow to return. A proposal
fitted to them stops short too, and its weights do not show it, since no draw lands there. Scouts
walk on from where the weights are largest, and leave a new component wherever they outrun it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import walks
from probgraph.inference.nested.crew import Crew, Meter
from probgraph.inference.nested.geometry import Shape
from probgraph.inference.nested.links import PROBIT
from probgraph.inference.nested.mixture import Mixture
from probgraph.inference.nested.tactics import Tactics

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
        gait = walks.Gait(tactics.moves, proposal.link is PROBIT).along(guides, tactics, rng)
        rows = walks.walk(gait, starts.position, starts.log_likelihood, contour, rng, meter)
        if len(rows) < party:
            break
        guides = rows[:, :-1]
        reached = weighed(proposal.joined(found), guides, rows[:, -1])
        front = reached.take(np.argsort(-reached.log_weight)[: int(FRONT * party)])
        if front.log_weight[-1] < heavy:
            break
        found.append(proposal.shape_of(guides))
    return found
