"""The picture of a fit."""

from __future__ import annotations

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probgraph.experiments.schema import Experiment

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
}


def plot_fit(idata: Any, experiment: Experiment) -> Figure:
    """The counts against the fitted curve, and beside them every compartment."""
    data, interval = experiment.data, experiment.task.interval
    posterior = idata["posterior"]
    days = data.dates() or posterior["day"].values
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, 4.4), dpi=150, layout="constrained")
        figure.suptitle(f"{experiment.model.name} model: {data.title}", fontweight="bold")
        left, right = figure.subplots(1, 2, sharex=True, width_ratios=(3, 2))

        infectious = posterior["infectious"].values
        replicas = replicate_counts(infectious, posterior["phi_inv"].values, experiment.seed)
        colour, share = _COLOURS["infectious"], f"{100 * interval:g}%"
        left.plot(days, data.counts, "o", color="black", markersize=4, zorder=3, label="Observed")
        _median(left, days, infectious, color=colour, label="Infectious, median")
        _band(left, days, infectious, interval, color=colour, alpha=0.35, label=f"{share} credible")
        _band(left, days, replicas, interval, color=colour, alpha=0.12, label=f"{share} predictive")
        left.set(title="Fit", ylabel=data.label)

        for name, colour in _COLOURS.items():
            if name in posterior:
                _median(right, days, posterior[name].values, color=colour, label=name.capitalize())
                _band(right, days, posterior[name].values, interval, color=colour, alpha=0.2)
        right.set(title=f"Compartments, with {share} credible bands", ylabel="People")

        for axes in left, right:
            _finish(axes, dated=data.start_date is not None)
    return figure


def replicate_counts(mean: np.ndarray, phi_inv: np.ndarray, seed: int) -> np.ndarray:
    """Counts with variance mean + phi_inv mean^2, as a gamma mixture of Poissons.

    Shapes: `mean` and the result are (chain, draw, day), and `phi_inv` is (chain, draw).
    """
    rng = np.random.default_rng(seed)
    return rng.poisson(rng.gamma(1 / phi_inv[..., None], mean * phi_inv[..., None]))


def _median(axes: Axes, days: Any, draws: np.ndarray, **style: Any) -> None:
    axes.plot(days, np.median(draws, axis=(0, 1)), linewidth=2, **style)


def _band(axes: Axes, days: Any, draws: np.ndarray, interval: float, **style: Any) -> None:
    low, high = np.quantile(draws, [(1 - interval) / 2, (1 + interval) / 2], axis=(0, 1))
    axes.fill_between(days, low, high, linewidth=0, **style)


def _finish(axes: Axes, dated: bool) -> None:
    if dated:
        locator = AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
    else:
        axes.xaxis.set(major_locator=MaxNLocator(integer=True), label_text="Day")
    axes.set_ylim(bottom=0)
    axes.margins(x=0.02)
    axes.grid(axis="y", alpha=0.25)
    axes.legend()
