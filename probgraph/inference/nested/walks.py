"""New points by slice moves from live ones, with walks as long as they need to be."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import geometry
from probgraph.inference.nested.crew import Meter
from probgraph.inference.nested.directions import directions
from probgraph.inference.nested.links import PROBIT, probit_gain
from probgraph.inference.nested.tactics import Tactics

MEMORY = 0.45  # the correlation with their starts that walks may keep, noise included
WORTH_PROBIT = 0.25  # nats for each dimension; an idle coordinate alone gains 0.18


class Gait(NamedTuple):
    """How to walk.

    Attributes:
        moves: How many moves make a new point.
        in_probit: Whether they are straight in probit coordinates, and not in the cube.
        directions: The kernel's table, in those coordinates. None until it is needed.
    """

    moves: int
    in_probit: bool = False
    directions: np.ndarray | None = None

    def along(self, guides: np.ndarray, tactics: Tactics, rng: np.random.Generator) -> Gait:
        """The gait with directions that suit these points of the cube."""
        guides = PROBIT.to_line(guides) if self.in_probit else guides
        return self._replace(directions=directions(guides, tactics.periodic, rng))


def steered(gait: Gait, guides: np.ndarray, tactics: Tactics, rng: np.random.Generator) -> Gait:
    """The gait along the guides. If walks are slow, it may change coordinates."""
    is_slow = gait.in_probit or gait.moves >= 2 * tactics.moves
    if is_slow and not any(tactics.periodic) and len(guides) > 2 * tactics.size:
        least = 0.0 if gait.in_probit else WORTH_PROBIT * tactics.size
        gait = gait._replace(in_probit=probit_gain(guides) > least)
    return gait.along(guides, tactics, rng)


def walk(
    gait: Gait,
    positions: np.ndarray,
    log_likelihood: np.ndarray,
    contour: float,
    rng: np.random.Generator,
    meter: Meter,
) -> np.ndarray:
    """Where walkers from these points end, with their log likelihoods as a last column."""
    assert gait.directions is not None
    starts = PROBIT.to_line(positions) if gait.in_probit else positions
    rows, seed = np.column_stack([starts, log_likelihood]), int(rng.integers(2**52))
    rows = meter.walk(rows, gait.directions, gait.moves, contour, seed, gait.in_probit)
    if gait.in_probit:
        rows[:, :-1] = PROBIT.to_cube(rows[:, :-1])
    return rows


def paced(gait: Gait, starts: np.ndarray, ends: np.ndarray, tactics: Tactics) -> Gait:
    """The gait with more moves if any coordinate remembered its start, and otherwise fewer."""
    seam = geometry.seam_of(starts, tactics.periodic)
    first, last = (geometry.standard_scores(geometry.turned(x, -seam)) for x in (starts, ends))
    memory = np.clip((first * last).mean(1).max(), 0.01, 0.99)
    moves = gait.moves * np.clip(math.log(MEMORY) / math.log(memory), 0.8, 1.5)
    return gait._replace(moves=int(np.clip(moves, tactics.moves, tactics.most_moves)))
