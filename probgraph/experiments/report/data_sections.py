"""The model beside its data: an epidemic's fit and forecast, and any model's predictions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from probgraph.distributions.combinators.censored import CensoredLikelihood
from probgraph.experiments.report import figures, words
from probgraph.experiments.report.checks import (
    MAX_RANKED,
    Check,
    distribution_functions,
    predictors,
)
from probgraph.experiments.report.page import Picture, Section
from probgraph.experiments.report.simulations import about_scenario
from probgraph.experiments.report.subject import evenly_spaced
from probgraph.models import Epidemic, Forecast
from probgraph.models.epidemics.forecasts import mark_days
from probgraph.ppl import Model
from probgraph.ppl.spec.variables import Observed

MAX_VARIABLES, MAX_POINTS, MAX_ROWS = 4, 300, 42


def forecast_section(ahead: Forecast | None, omissions: Sequence[str]) -> Section:
    section = Section("Fit and forecast")
    section.omit(*omissions)
    if ahead is not None:
        with section.attempt("The forecast's plots and table"):
            _forecast(section, ahead)
    return section


def _forecast(section: Section, ahead: Forecast) -> None:
    model, calendar = ahead.model, ahead.model.calendar.extend(ahead.days)
    fitted, days = model.calendar.days, calendar.days
    text = "The bands are central intervals. Those of counts include the noise of reporting."
    if days > fitted:
        text += f" The dashed line is {model.calendar.name(fitted - 1)}, the last day fitted."
    if model.population.sizes.ndim:
        text += " The plots add up the groups."
    section.say(f"{text} {about_scenario(ahead)}".strip())

    pictures = []
    captions = {x.name: f"Counts of {x.of}" for x in model.series}
    for name, caption in (captions | {"r_t": "Effective reproduction number"}).items():
        axes = ahead.plot(name, ax=figures.panel(figures.WIDE))
        axes.set_ylim(bottom=0)
        for line in axes.lines:
            line.set_clip_on(False)  # so that a count of zero is a whole dot
        figures.label(axes, axes.get_xlabel())
        if name == "r_t":
            axes.axhline(1, color="black", linewidth=0.6)
        period = f"from {calendar.name(0)} to {calendar.name(days - 1)}"
        pictures.append(figures.picture(axes, caption, f"Fan chart: {caption.lower()}, {period}."))
    section.gallery(pictures, wide=True)

    for name, caption in captions.items():
        if ahead[name]["day"].to_numpy()[-1] > model.calendar.labels[-1]:
            _quantile_table(section, caption, ahead.quantiles(name))
        else:
            section.omit(f"The forecast's table of {name}: none falls due after the fitted days.")


def _quantile_table(section: Section, caption: str, table: Any) -> None:
    labels = table.index.to_frame().astype(str).agg(", ".join, axis=1)
    rows = [
        [label, *map(words.number, row.round())] for label, row in zip(labels, table.to_numpy())
    ]
    section.table([caption, *(f"{q:.0%}" for q in table.columns)], rows[:MAX_ROWS])
    if rest := len(rows[MAX_ROWS:]):
        section.omit(f"{words.pluralize(rest, 'later row')}. Forecast.quantiles has them all.")


def predictive_section(model: Model, checks: Sequence[Check], omissions: Sequence[str]) -> Section:
    section = Section("Predictive checks")
    if checks:
        section.say(
            f"The fitted model made {len(checks[0].replicates):,} replicates of the data. If it is "
            "adequate, the real data look like one of them. A residual is a value's rank among its "
            "replicates, on a normal scale. The tail is the share of replicates as extreme as the "
            "data."
        )
    checks = sorted(checks, key=lambda check: not check.missed)
    for check in checks[:MAX_VARIABLES]:
        section.heading(check.variable.name)
        with section.attempt(f"The predictive plots of {check.variable.name}"):
            _check(section, model, check)
    if rest := [check.variable.name for check in checks[MAX_VARIABLES:]]:
        section.omit(f"Plots of {words.join(rest)}, for space. The verdict covers them.")
    section.omit(*omissions)
    return section


def _check(section: Section, model: Model, check: Check) -> None:
    x = check.variable
    present = np.flatnonzero(~np.isnan(x.value.ravel()))
    sets = np.concatenate([x.value[None], check.replicates]).reshape(-1, x.value.size)
    shown = present[evenly_spaced(len(present), min(len(present), MAX_POINTS))]
    pooled = present[evenly_spaced(len(present), min(len(present), MAX_RANKED))]
    pictures = [_intervals(model, x, sets[:, shown], shown), _distributions(x, sets[:, pooled])]
    section.gallery(pictures, wide=True)
    if isinstance(x.distribution, CensoredLikelihood):
        section.say("Each censored value is shown and checked as a draw from within its limits.")
    missed = [any(f is other for other in check.missed) for f in check.features]
    rows = (
        [f.name + " (missed)" * bad, words.number(f.values[0]), f.usual, f"{f.tail:.1%}"]
        for f, bad in zip(check.features, missed)
    )
    section.table(["Feature", "Data", "90% of replicates", "Tail"], rows, missed)
    start = present[0] if x.dims[:1] == ("date",) else 0  # dates before a series are no gaps in it
    if gaps := x.value.size - start - len(present):
        section.omit(f"{words.pluralize(gaps, 'gap')} in the data, with nothing to compare.")
    if len(shown) < len(present):
        section.omit(
            f"Some of the {len(present):,} values, for space and speed: the first plot has "
            f"{len(shown)}, and the second plot and the features from ranks up to "
            f"{MAX_RANKED:,}, evenly spaced."
        )


def _intervals(model: Model, x: Observed, sets: np.ndarray, shown: np.ndarray) -> Picture:
    """Each value against its own replicates, by date, by a lone predictor, or else by position."""
    name, places = _abscissa(model, x)
    low, middle, high = np.quantile(sets[1:], [0.05, 0.5, 0.95], axis=0)
    axes, width = figures.panel(figures.WIDE), min(max(150 / len(shown), 0.8), 5)
    axes.vlines(places[shown], low, high, figures.BLUE, lw=width, alpha=0.35, label="90% interval")
    axes.plot(places[shown], middle, "_", color=figures.BLUE, markersize=width + 2, label="Median")
    axes.plot(places[shown], sets[0], ".", color="black", markersize=width + 2, label="Data")
    if places.dtype.kind != "f":
        mark_days(axes, places)
    figures.label(axes, name, x.name)
    _legend_above(axes)
    inside = np.mean((low <= sets[0]) & (sets[0] <= high))
    caption = f"{x.name} by {name}: {inside:.0%} within their intervals"
    return figures.picture(axes, caption, f"Each value of {x.name} and 90% of its replicates.")


def _abscissa(model: Model, x: Observed) -> tuple[str, np.ndarray]:
    along = predictors(model, x)
    if len(x.shape) == 1 and (dim := x.dims[0]) is not None:
        labels = np.asarray(model.coords[dim])
        if labels.dtype.kind == "M" or isinstance(model, Epidemic):
            return dim, labels
    if len(x.shape) == 1 and len(along) == 1:
        return next(iter(along.items()))
    return "position", np.arange(x.value.size)


def _distributions(x: Observed, sets: np.ndarray) -> Picture:
    ends = np.quantile(sets[1:], [0.005, 0.995])
    grid = np.linspace(min(ends[0], sets[0].min()), max(ends[1], sets[0].max()), 400)
    shares = distribution_functions(sets, grid)
    axes, band = figures.panel(figures.WIDE), np.quantile(shares[1:], [0.05, 0.95], axis=0)
    style: dict[str, Any] = {"color": figures.BLUE, "alpha": 0.35, "lw": 0, "step": "post"}
    axes.fill_between(grid, *band, label="90% of replicates", **style)
    axes.step(grid, shares[0], where="post", color="black", linewidth=1.2, label="Data")
    figures.label(axes, x.name, "Share at or below")
    _legend_above(axes)
    text = f"The distribution function of {x.name}, and the band of its replicates."
    return figures.picture(axes, f"The distribution of {x.name}", text)


def _legend_above(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0, borderpad=0.1)
