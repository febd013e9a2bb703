"""The slice proposal: the directions and the number of the moves that make a new point."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from probgraph.inference.nested import geometry
from probgraph.inference.nested.geometry import PROBIT, probit_gain, standard_scores
from probgraph.inference.nested.problem import Heuristics
from probgraph.inference.nested.proposals.kernel import direction_count
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood

BRACKET = 8.0  # in standard deviations: about twice the mean chord of an ellipsoid
JUMP_EVERY = 8
_MAX_SHAPE_POINTS = 512
MAX_CORRELATION = 0.45  # between the starts and the ends of walks, noise included
MIN_PROBIT_GAIN = 0.25  # nats for each dimension; an unconstrained coordinate alone gains 0.18


class SliceProposal(NamedTuple):
    """How a walk of slice moves turns a live point into a new one.

    Attributes:
        moves: The number of moves in a walk.
        in_probit: Whether they are straight in probit coordinates, and not in the cube.
        directions: The kernel's table, in those coordinates. None until it is needed.
    """

    moves: int
    in_probit: bool = False
    directions: np.ndarray | None = None

    def along(self, points: np.ndarray, heuristics: Heuristics, rng: Generator) -> SliceProposal:
        """The proposal with directions fitted to these points of the cube."""
        points = PROBIT.to_line(points) if self.in_probit else points
        return self._replace(directions=directions(points, heuristics.periodic, rng))

    def refit(self, points: np.ndarray, heuristics: Heuristics, rng: Generator) -> SliceProposal:
        """Like `along`, but if walks are long, first choose the coordinates that fit better."""
        in_probit = self.in_probit
        is_slow = in_probit or self.moves >= 2 * heuristics.moves
        if is_slow and not any(heuristics.periodic) and len(points) > 2 * heuristics.size:
            min_gain = 0.0 if in_probit else MIN_PROBIT_GAIN * heuristics.size
            in_probit = probit_gain(points) > min_gain
        return self._replace(in_probit=in_probit).along(points, heuristics, rng)

    def walk(
        self, rows: np.ndarray, contour: float, rng: Generator, likelihood: BudgetedLikelihood
    ) -> np.ndarray:
        """Where walkers end. A row is a position and its log likelihood; `rows` is overwritten."""
        assert self.directions is not None
        if self.in_probit:
            rows[:, :-1] = PROBIT.to_line(rows[:, :-1])
        seed = int(rng.integers(2**52))
        rows = likelihood.walk(rows, self.directions, self.moves, contour, seed, self.in_probit)
        if self.in_probit:
            rows[:, :-1] = PROBIT.to_cube(rows[:, :-1])
        return rows

    def adapt_moves(
        self, starts: np.ndarray, ends: np.ndarray, heuristics: Heuristics
    ) -> SliceProposal:
        """Take more moves if any coordinate stayed correlated with its start, and else fewer."""
        offset = geometry.periodic_offset_of(starts, heuristics.periodic)
        first, last = (standard_scores(geometry.rotate(x, -offset)) for x in (starts, ends))
        correlation = np.clip((first * last).mean(1).max(), 0.01, 0.99)
        moves = self.moves * np.clip(math.log(MAX_CORRELATION) / math.log(correlation), 0.8, 1.5)
        return self._replace(moves=int(np.clip(moves, heuristics.moves, heuristics.max_moves)))


def sweeps(shape: geometry.Ellipsoid, rng: Generator) -> np.ndarray:
    """The kernel's table of directions, with only the axes of one ellipsoid."""
    size, count = len(shape.centre), direction_count(len(shape.centre))
    axes = BRACKET * shape.axes[np.resize(rng.permutation(size), count)]
    return np.column_stack([axes, np.zeros(count)])


def directions(points: np.ndarray, periodic: tuple[bool, ...], rng: Generator) -> np.ndarray:
    """The kernel's table of directions, from points that show the shape of the contour.

    Sweeps of the whitened axes, which suit one round or boxlike mode, alternate with differences
    between two points of one mode, which suit curved modes and those of unlike shapes. With
    several modes, some rows are jumps by the difference of two centres.
    """
    size, count = points.shape[1], direction_count(points.shape[1])
    points = points[rng.permutation(len(points))[: max(_MAX_SHAPE_POINTS, 8 * size)]]
    points = geometry.rotate(points, -geometry.periodic_offset_of(points, periodic))
    groups = geometry.clusters(points, 12)
    centres = np.array([group.mean(0) for group in groups])
    offsets = np.concatenate([group - centre for group, centre in zip(groups, centres)])
    partners = np.concatenate([np.roll(group, 1, 0) - group for group in groups])

    table = np.zeros((count, size + 1))
    order = np.argsort(rng.random((count // size, size))).ravel()[: count // 2]
    table[::2, :-1] = BRACKET * geometry.fit_ellipsoid(offsets).axes[order]
    chosen = rng.integers(len(partners), size=count // 2)
    table[1::2, :-1] = BRACKET / math.sqrt(2 * size) * partners[chosen]
    if len(groups) > 1:
        jumps = table[1::JUMP_EVERY]
        starts = rng.integers(len(groups), size=len(jumps))
        ends = (starts + rng.integers(1, len(groups), size=len(jumps))) % len(groups)
        jumps[:, :-1], jumps[:, -1] = centres[ends] - centres[starts], 1.0
    return table
