"""The pictures in a run folder."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

from probgraph.core.runtime.archive import write_atomically
from probgraph.inference.results import inference_data
from probgraph.models.epidemics.forecasts import fan_chart

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

    from probgraph.experiments.config.problems import Problem
    from probgraph.models import Forecast

_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "text.parse_math": False,  # a title with dollar signs stays text
}
_COLOURS = {
    "susceptible": "#0072b2",
    "exposed": "#e69f00",
    "infectious": "#d55e00",
    "recovered": "#009e73",
    "dead": "#555555",
}
_MAX_PANELS, _MAX_PATHS = 12, 5


def save(figure: Figure, path: Path) -> None:
    with write_atomically(path) as file:
        figure.savefig(file, format="png", dpi=150)
    pyplot.close(figure)


@matplotlib.rc_context(_STYLE)
def outbreak(problem: Problem, ahead: Forecast, interval: float) -> Figure:
    """Each series of counts against its predictions, and beside them the compartments."""
    series, held_out = ahead.model.series, problem.held_out()
    figure = _figure(problem.title, 4.5 + 6.5 * len(series), 4.4)
    *panels, right = figure.subplots(1, len(series) + 1, width_ratios=[3] * len(series) + [2])
    for axes, each in zip(panels, series):
        ahead.plot(each.name, held_out=held_out.get(each.key), ax=axes)
        axes.set(title="Counts, with predictive intervals", ylim=(0, None))
    if problem.data:
        panels[0].set_ylabel(problem.data.label)

    drawn = inference_data.group_arrays(ahead.idata, "posterior_predictive")
    sizes = {
        name: drawn[name].sum("group") if "group" in drawn[name].dims else drawn[name]
        for name in _COLOURS
        if name in drawn
    }
    # A small outbreak in a large population would lie flat along the axis.
    if (
        "susceptible" in sizes
        and sizes["susceptible"].isel(day=-1).median() > 0.9 * ahead.model.population.sizes.sum()
    ):
        del sizes["susceptible"]
    for name, draws in sizes.items():
        levels = [(1 - interval) / 2, 0.5, (1 + interval) / 2]
        low, median, high = np.quantile(draws.values, levels, axis=(0, 1))
        days, colour = draws["day"].values, _COLOURS[name]
        right.plot(days, median, color=colour, linewidth=2, label=name.capitalize())
        right.fill_between(days, low, high, color=colour, alpha=0.2, linewidth=0)
    right.set(title=f"Compartments, with {100 * interval:g}% bands", ylabel="People")
    right.sharex(panels[0])
    right.set_ylim(bottom=0)
    if sizes:
        right.legend()
    else:
        right.remove()
    return figure


@matplotlib.rc_context(_STYLE)
def simulations(title: str, counts: Mapping[str, xr.DataArray]) -> Figure:
    """The spread of each simulated series, with the first few simulations drawn over it."""
    figure = _figure(title, 8 * len(counts), 4.4)
    for axes, (name, draws) in zip(
        figure.subplots(1, len(counts), squeeze=False)[0], counts.items()
    ):
        days = draws["day"].values
        fan_chart(draws, {}, days[-1], axes)
        axes.plot(days, draws.values[0, :_MAX_PATHS].T, color="black", linewidth=0.6, alpha=0.6)
        axes.set(title="Simulated counts", ylabel=name, ylim=(0, None))
    return figure


@matplotlib.rc_context(_STYLE)
def marginals(title: str, variables: Mapping[str, xr.DataArray]) -> Figure:
    """A histogram for each of the first scalars, the smallest variables first."""
    ordered = sorted(variables.values(), key=lambda x: x.size)
    scalars = (
        pair for x in ordered for pair in zip(inference_data.labels(x), inference_data.scalars(x))
    )
    shown = list(itertools.islice(scalars, _MAX_PANELS))
    columns = min(len(shown), 4) or 1
    rows = math.ceil(len(shown) / columns) or 1
    figure = _figure(title, max(3 * columns, 5), 2.4 * rows + 0.5)
    for number, (label, draws) in enumerate(shown, 1):
        _histogram(figure.add_subplot(rows, columns, number), label, draws)
    return figure


def _histogram(axes: Axes, label: str, draws: np.ndarray) -> None:
    finite = draws[np.isfinite(draws)]
    if finite.size:
        # A heavy tail would put all the rest in one bar.
        low, high = np.quantile(finite, [0.002, 0.998])
        pad = max(abs(low), 1) / 2 if math.isclose(low, high, rel_tol=1e-9) else 0
        axes.hist(finite, bins=40, range=(low - pad, high + pad), color=_COLOURS["susceptible"])
    axes.set(title=label, yticks=[])


def _figure(title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    return figure
