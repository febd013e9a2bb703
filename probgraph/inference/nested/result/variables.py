"""What a result keeps of its model: names, labels and data, and the variables at each point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from probgraph.inference.options import Names
from probgraph.inference.results import display, inference_data

Arrays = dict[str, np.ndarray]
_STRAIGHT = 1e-6  # the share of its period by which a variable may stray from a line in the cube


class ModelLayout(NamedTuple):
    """What is known of a model without computing anything.

    Attributes:
        observed: The observations, by name.
        data: The other known arrays, by name.
        dims: For each variable, the name or None of each axis.
        coords: The labels along each named dimension.
        periodic: For each coordinate of the cube, whether its ends meet.
    """

    observed: Arrays
    data: Arrays
    dims: dict[str, Sequence[str | None]]
    coords: dict[str, Any]
    periodic: Sequence[bool]


class Values(Protocol):
    """What has to be computed from the model, and so may be put off until it is asked for."""

    @property
    def samples(self) -> Arrays:
        """Each kept variable, with a row for each point."""

    @property
    def signature(self) -> np.ndarray:
        """The log likelihood and some variables at fixed points, which tell models apart."""


class StoredValues(NamedTuple):
    samples: Arrays
    signature: np.ndarray


def scalar_columns(samples: Arrays, layout: ModelLayout, var_names: Names | None) -> Arrays:
    """A vector of floats for each scalar, under a name such as `theta[Choate]`."""
    labels, tables = {}, {}
    for name, values in samples.items():
        dims = zip(layout.dims[name], values.shape[1:])
        axes = [range(length) if dim is None else layout.coords[dim] for dim, length in dims]
        labels[name], tables[name] = (
            inference_data.entry_labels(name, axes),
            values.reshape(len(values), -1).T,
        )
    picked = display.select_entries(var_names, labels)
    return {labels[name][i]: tables[name][i].astype(float) for name, i in picked}


def unwrap_phases(columns: Arrays, turns: np.ndarray, weights: np.ndarray) -> Arrays:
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
    """The slope of x against the periodic coordinate, or 0 if they do not lie on a line."""
    first, last = turn.argmin(), turn.argmax()
    with np.errstate(all="ignore"):
        slope = (x[last] - x[first]) / (turn[last] - turn[first])
        stray = np.abs(x - x[first] - slope * (turn - turn[first])).max()
    return float(slope) if stray < _STRAIGHT * abs(slope) else 0.0
