"""What later counts say of an epidemic's present state, in a linear and normal approximation.

An extended Kalman filter runs forward to find where to linearise. An information filter then runs
backward, and gives for each day

    log p(later counts | sizes = centre + d) = slope . d - d . curvature d / 2 + constant

These are the twisting functions of Guarniero, Johansen and Lee (2017). Their errors cost a particle
filter some variance, and never bias it. All arrays are flat over stages or moves, and groups.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node

# Small counts are far from normal, and too firm a view of the future starves the filter.
TRUST, LEAST_VARIANCE = 0.85, 0.3


class Day(NamedTuple):
    """A day's data. Where nothing was recorded, the shares and the counts are 0.

    Attributes:
        x: Whatever the rates need.
        share: (moves,): the chance that a move is tallied.
        tally: (moves,): how many were.
        reads: (others, stages + moves): each other count's mean, from the new sizes and the moves.
        counts: (others,): those counts.
        dispersion: (others,): their variance is mean + dispersion mean^2.
    """

    x: Any
    share: Node
    tally: Node
    reads: Node
    counts: Node
    dispersion: Node


class Foresight(NamedTuple):
    """The outcome, with a row for each day.

    Attributes:
        centre, slope, curvature: The quadratic in the sizes at the end of the day.
        before: The centre at its start.
        pull, pull_slope: At before + d, an untallied move is worth pull + pull_slope d in log odds.
    """

    centre: Node
    slope: Node
    curvature: Node
    before: Node
    pull: Node
    pull_slope: Node


class _Linear(NamedTuple):
    """A day for sizes of before + d.

    The tallies miss their means by `miss - sees d`, with the `precision`. The new sizes and the
    moves are `base + gain d`, plus untallied moves that have the variance `noise`.
    """

    before: Node
    miss: Node
    sees: Node
    precision: Node
    base: Node
    gain: Node
    noise: Node
    other_precision: Node


def foresight(
    moments: Callable[[Node, Any], tuple[Node, Node]], effect: np.ndarray, start: Node, days: Day
) -> Foresight:
    """Run both filters.

    Args:
        moments: `(sizes, x) -> (mean, variance)` of each move's count.
        effect: (stages, moves): what one of each move adds to each size.
        start: (stages,): the sizes before the first day.
        days: The data, with a row for each day.
    """
    stages, moves = effect.shape
    keeps, adds = np.eye(stages + moves, stages), np.vstack([effect, np.eye(moves)])

    def linearised(sizes: Node, day: Day) -> _Linear:
        mean, variance = moments(sizes, day.x)
        slopes, hidden = pg.jacobian(mean, sizes), 1 - day.share
        base = keeps @ sizes + adds @ (day.tally + hidden * mean)
        level = (pg.maximum(day.reads @ base, 0) + day.counts) / 2
        return _Linear(
            sizes,
            day.tally - day.share * mean,
            day.share[:, None] * slopes,
            1 / (day.share * variance + LEAST_VARIANCE),
            base,
            keeps + adds @ (hidden[:, None] * slopes),
            hidden * (variance + LEAST_VARIANCE),
            1 / (level * (1 + day.dispersion * level) + LEAST_VARIANCE),
        )

    def forward(belief: tuple[Node, Node], day: Day) -> tuple[Any, Any]:
        line = linearised(belief[0], day)
        d, spread = _absorb(pg.zeros(stages), belief[1], line.sees, line.miss, line.precision)
        mean = line.base + line.gain @ d
        spread = line.gain @ spread @ line.gain.T + (adds * line.noise) @ adds.T
        mean, spread = _absorb(mean, spread, day.reads, day.counts, line.other_precision)
        centre = pg.maximum(mean[:stages], 0)
        return (centre, spread[:stages, :stages]), (line, centre)

    def backward(later: tuple[Node, Node], row: tuple[Day, _Linear, Node]) -> tuple[Any, Any]:
        day, line, centre = row
        origin, weighted = keeps @ centre, day.reads.T * line.other_precision
        slope: Any = keeps @ later[0] + weighted @ (day.counts - day.reads @ origin)
        curvature: Any = keeps @ later[1] @ keeps.T + weighted @ day.reads
        slope, curvature = _absorb(slope, curvature, adds.T, pg.zeros(moves), line.noise)
        slope, bend = slope - curvature @ (line.base - origin), curvature @ line.gain
        weighted = line.sees.T * line.precision
        now = line.gain.T @ slope + weighted @ line.miss, line.gain.T @ bend + weighted @ line.sees
        ahead, pull = (TRUST * x for x in later), (TRUST * adds.T @ x for x in (slope, -bend))
        return now, Foresight(centre, *ahead, line.before, *pull)  # type: ignore[call-arg]

    nothing = pg.zeros(stages), pg.zeros((stages, stages))
    _, (lines, centres) = pg.loop(forward, (start, nothing[1]), days)
    return pg.loop(backward, nothing, (days, lines, centres), reverse=True)[1]


def _absorb(
    vector: Any, matrix: Any, rows: Any, targets: Node, precisions: Node
) -> tuple[Node, Node]:
    """Kalman's update of a mean and a covariance, for one noisy value of row . x at a time.

    With targets of 0, the same algebra adds noise of those variances to a slope and a curvature.
    """

    def update(pair: tuple[Node, Node], each: tuple[Node, Node, Node]) -> tuple[Any, None]:
        (vector, matrix), (row, target, precision) = pair, each
        along = matrix @ row
        gain = along * (precision / (1 + precision * (row @ along)))
        return (vector + gain * (target - row @ vector), matrix - pg.outer(gain, along)), None

    # No update damps an asymmetry, so one from rounding would grow as the epidemic does.
    return pg.loop(update, (vector, (matrix + matrix.T) / 2), (rows, targets, precisions))[0]
