"""What a result keeps of its model: names, labels and data, and the variables at each point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from probgraph.inference.options import Names
from probgraph.inference.results import display

Arrays = dict[str, np.ndarray]


class Layout(NamedTuple):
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


def scalar_columns(samples: Arrays, layout: Layout, var_names: Names | None) -> Arrays:
    """A vector of floats for each scalar, under a name such as `theta[Choate]`."""
    labels, tables = {}, {}
    for name, values in samples.items():
        dims = zip(layout.dims[name], values.shape[1:])
        axes = [range(length) if dim is None else layout.coords[dim] for dim, length in dims]
        labels[name], tables[name] = display.labels(name, axes), values.reshape(len(values), -1).T
    picked = display.picked(var_names, labels)
    return {labels[name][i]: tables[name][i].astype(float) for name, i in picked}
