"""Periodic variables whose posterior lies across their bounds, put into one piece."""

from __future__ import annotations

import numpy as np

from probgraph.inference.nested.named import Arrays

_STRAIGHT = 1e-6  # the share of its period by which a variable may stray from a line in the cube


def unwrapped(columns: Arrays, turns: np.ndarray, weights: np.ndarray) -> Arrays:
    """The columns, with each phase moved by whole periods to within half of one of its mean.

    A phase is a column that is linear in one of `turns`, the cube's periodic coordinates, of shape
    (point, coordinate). So the points tell its period, and a stored result needs no model.
    """
    columns = dict(columns)
    for turn in turns.T:
        if (shifts := _shifts(turn, weights)).any():
            for name, x in columns.items():
                columns[name] = x + _period(x, turn) * shifts
    return columns


def _shifts(turn: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """-1, 0 or 1 for each point. They are all 0 unless that would halve the variance."""
    centre = np.angle(weights @ np.exp(2j * np.pi * turn)) / (2 * np.pi) % 1
    shifts = np.round(centre - turn)
    before, after = (weights @ (x - weights @ x) ** 2 for x in (turn, turn + shifts))
    return shifts * (after < before / 2)


def _period(x: np.ndarray, turn: np.ndarray) -> float:
    """The slope of x against the coordinate, or 0 if they do not lie on a line."""
    first, last = turn.argmin(), turn.argmax()
    with np.errstate(all="ignore"):
        slope = (x[last] - x[first]) / (turn[last] - turn[first])
        stray = np.abs(x - x[first] - slope * (turn - turn[first])).max()
    return float(slope) if stray < _STRAIGHT * abs(slope) else 0.0
