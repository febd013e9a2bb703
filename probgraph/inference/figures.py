"""The figure that a result's plot is drawn on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from probgraph.imports import importing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def sized(figure: Figure | None, width: float, height: float) -> Figure:
    """The user's figure, or a new one of pyplot's, at this size in inches."""
    if figure is None:
        with importing:
            from matplotlib import pyplot
        figure = pyplot.figure()
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure
