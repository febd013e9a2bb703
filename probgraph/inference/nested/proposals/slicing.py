"""The lines along which slice moves go, and the jumps between modes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested import geometry
from probgraph.inference.nested.geometry import PROBIT, probit_gain
from probgraph.inference.nested.problem import Tactics
from probgraph.inference.nested.proposals.kernel import direction_count
from probgraph.inference.nested.proposals.pool import Meter

BRACKET = 8.0  # in standard deviations: about twice the mean chord of an ellipsoid
JUMP_EVERY = 8
_MOST_GUIDES = 512


def directions(
    guides: np.ndarray, periodic: tuple[bool, ...], rng: np.random.Generator
) -> np.ndarray:
    """The kernel's table of directions, from points that show the shape of the contour.

    Sweeps of the whitened axes, which suit one round or boxlike mode, alternate with differences
    between two points of one mode, which suit curved modes and those of unlike shapes. With
    several modes, some rows are jumps by the difference of two centres.
    """
    size, count = guides.shape[1], direction_count(guides.shape[1])
    guides = guides[rng.permutation(len(guides))[: max(_MOST_GUIDES, 8 * size)]]
    groups = geometry.islands(geometry.turned(guides, -geometry.seam_of(guides, periodic)), 12)
    centres = np.array([group.mean(0) for group in groups])
    offsets = np.concatenate([group - centre for group, centre in zip(groups, centres)])
    partners = np.concatenate([np.roll(group, 1, 0) - group for group in groups])

    table = np.zeros((count, size + 1))
    sweeps = np.argsort(rng.random((count // size, size))).ravel()[: count // 2]
    table[::2, :-1] = BRACKET * geometry.shape_of(offsets).axes[sweeps]
    chosen = rng.integers(len(partners), size=count // 2)
    table[1::2, :-1] = BRACKET / math.sqrt(2 * size) * partners[chosen]
    if len(groups) > 1:
        jumps = table[1::JUMP_EVERY]
        starts = rng.integers(len(groups), size=len(jumps))
        ends = (starts + rng.integers(1, len(groups), size=len(jumps))) % len(groups)
        jumps[:, :-1], jumps[:, -1] = centres[ends] - centres[starts], 1.0
    return table


# New points by slice moves from live ones, with walks as long as they need to be.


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
