"""What tables and plots of results share: entries such as `theta[Choate]`, and figures."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from probgraph.imports import importing
from probgraph.inference.options import Names, select_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def entry_labels(name: str, axes: Sequence[Iterable[object]]) -> list[str]:
    """A label for each entry of a variable that has these labels along its axes."""
    if not axes:
        return [name]
    texts = [[str(label) for label in axis] for axis in axes]
    return [f"{name}[{', '.join(index)}]" for index in itertools.product(*texts)]


def as_scalars(draws: np.ndarray) -> np.ndarray:
    """(chain, draw, ...) -> (scalar, chain, draw)."""
    return np.moveaxis(draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:])), -1, 0)


def select_entries(
    var_names: Names | None, variables: Mapping[str, Sequence[str]]
) -> list[tuple[str, int]]:
    """The variable and the flat index of each entry that is named, or is of a variable that is.

    `variables` has the labels of each one's entries.
    """
    whole = {name: [(name, i) for i in range(len(own))] for name, own in variables.items()}
    single = {variables[name][i]: [(name, i)] for own in whole.values() for name, i in own}
    groups = single | whole
    return [entry for name in select_names(var_names, whole, single) for entry in groups[name]]


def make_figure(figure: Figure | None, width: float, height: float) -> Figure:
    """The user's figure, or a new one of pyplot's, at this size in inches."""
    if figure is None:
        with importing:
            from matplotlib import pyplot
        figure = pyplot.figure()
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure
