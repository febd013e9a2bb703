"""Forecasts and scenarios: the fitted model, run on for more days."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph.imports import importing
from probgraph.inference.postfit.prediction import sample_predictive
from probgraph.models.epidemics import alignment
from probgraph.models.epidemics.calendar import MAX_DAYS, Calendar, Day
from probgraph.models.epidemics.counts import Counts
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.observation import Reported, Series, series_by_name
from probgraph.models.epidemics.priors import in_group_order
from probgraph.ppl.spec.model_spec import gap_latents, variables_of
from probgraph.ppl.spec.variables import Deterministic, Latent, Observed

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

SAMPLE_DIMS = ("chain", "draw")
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
COLOUR = "#0072b2"
BANDS = {0.95: 0.14, 0.8: 0.2, 0.5: 0.3}  # each central interval's opacity


def forecast(
    model: Epidemic,
    idata: Any,
    days: int,
    *,
    scenario: ArrayLike | Mapping[Day, ArrayLike] = 1.0,
    seed: int | None = None,
) -> Forecast:
    """Run each posterior draw from the start to `days` past the last fitted day, with new noise.

    A random walk goes on from its fitted end. The other forms of transmission follow their formula.
    A stochastic epidemic keeps its smoothed path up to the first day that is new or changed.

    Args:
        model: What `sir`, `seir`, `seird`, `epidemic` or their stochastic forms returned.
        idata: Its posterior.
        days: The horizon. With 0, the result is a predictive check of the fit.
        scenario: A factor on transmission: one for all the new days, or by date the factor from
            that day on, as in {"2020-03-23": 0.4}. A fitted day gives a counterfactual. A factor
            may have an entry for each group, in order or by label, which scales the risk to it.
        seed: Fixes every draw. Scenarios with the same seed share their random walks.
    """
    if not isinstance(model, Epidemic):
        raise TypeError("model must come from sir, seir, seird, epidemic or a stochastic form.")
    if not (isinstance(days, Integral) and 0 <= days <= MAX_DAYS):
        raise ValueError(f"days must be a whole number from 0 to {MAX_DAYS:,}, not {days!r}.")
    calendar = model.calendar.extend(int(days))
    factors = _scenario_factors(scenario, calendar, model)
    variables = variables_of(model, Latent, Observed, Deterministic)
    draws = sample_predictive(
        model,
        idata,
        data={"scenario": factors},
        coords={"day": calendar.labels},
        redraw=_changed_states(model, factors),
        seed=seed,
        var_names=[x.name for x in variables if x not in gap_latents(model)],
    )
    return Forecast(model, int(days), draws)


@dataclass(frozen=True, repr=False)
class Forecast:
    """Draws of the counts, compartments, flows and outcomes, over the fitted and the new days.

    `forecast["r_t"]` gives one variable's draws. Where a method takes a `name`, the default is the
    first series of counts. Totals over several days are given on the days on which they fall due.

    Attributes:
        model: The fitted model.
        days: How many days are new.
        idata: The draws as `sample_predictive` gives them, with attributes on what was reused.
    """

    model: Epidemic
    days: int
    idata: Any

    @property
    def _calendar(self) -> Calendar:
        return self.model.calendar.extend(self.days)

    def __getitem__(self, name: str) -> xr.DataArray:
        arrays = self.idata["posterior_predictive"].data_vars
        if name not in arrays:
            raise KeyError(f"The forecast has no {name!r}. It has {', '.join(arrays)}.")
        for series in self.model.series:
            if name in (series.name, series.variable_name("expected")):
                return series.on_report_days(arrays[name])
        return arrays[name]

    def __repr__(self) -> str:
        return f"<Forecast of {self.model.series[0].name}\n{self.quantiles()}>"

    def quantiles(
        self, name: str | None = None, q: Sequence[float] = QUANTILES, *, fitted: bool = False
    ) -> pd.DataFrame:
        """A column for each q, and a row for each new day and group.

        `fitted` adds the old days, which are also what a forecast of no days gives. A quantile of
        counts is a count: the least that at least q of the draws do not exceed.
        """
        draws = self._by_day(name)
        if not fitted and self.days:
            draws = draws.isel(day=draws["day"].values > self.model.calendar.labels[-1])
        if not draws.sizes["day"]:
            raise ValueError(f"No total of {draws.name} falls due on the new days. Forecast more.")
        is_counts = any(draws.name == x.name for x in self.model.series)
        method: Any = "inverted_cdf" if is_counts else "linear"
        table = draws.quantile(np.atleast_1d(q), SAMPLE_DIMS, method=method, skipna=False)
        return table.transpose(..., "quantile").to_series().unstack("quantile", sort=False)

    def score(self, held_out: Reported, levels: Sequence[float] = (0.5, 0.9)) -> pd.DataFrame:
        """How well the forecast met counts that the model never saw, with a row for each series.

        Args:
            held_out: Counts in the form in which the model took them. Those that have no dates
                follow straight on from the fitted ones.
            levels: The probabilities of the central intervals whose coverage is wanted.

        Returns:
            The number `n` of counts, their mean `crps`, and as `coverage_50` and so on the share
            within each interval. Its ends are included, so small counts are covered more often.
        """
        import pandas as pd

        known, rows = {x.key: x for x in self.model.series}, {}
        for key, counts in series_by_name(held_out, self.model.population).items():
            if key not in known and (key is not None or len(known) > 1):
                raise ValueError(f"held_out has the series {key!r}, but the model {list(known)}.")
            series = known.get(key, self.model.series[0])
            with alignment.naming_series(key):
                observed = self._align_held_out(series, counts)
            seen = ~np.isnan(observed)
            draws = np.concatenate(self.idata["posterior_predictive"][series.name].values)[:, seen]
            row = {"n": int(seen.sum()), "crps": crps(draws, observed[seen]).mean()}
            for level in levels:
                row[f"coverage_{100 * level:g}"] = is_covered(draws, observed[seen], level).mean()
            rows[series.name] = row
        return pd.DataFrame.from_dict(rows, orient="index")

    def plot(
        self,
        name: str | None = None,
        *,
        group: Any = None,
        held_out: ArrayLike | Counts | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """A fan chart of a variable by day, with its counts if it is a series.

        Args:
            name: Any variable by day.
            group: The label of one group. The default is their sum, or for `transmission` the mean.
            held_out: Later counts of that series, to show as well.
            ax: The axes to draw on. The default is a new figure.
        """
        draws, points = self._by_day(name), {}
        for series in self.model.series:
            if series.name == draws.name:
                points["Observed"] = series.daily
                if held_out is not None:
                    points["Held out"] = self._align_held_out(series, held_out)
        if held_out is not None and not points:
            raise ValueError(f"held_out needs a series of counts, which {name!r} is not.")
        if group is not None or "group" in draws.dims:
            labels = draws["group"].values.tolist() if "group" in draws.dims else []
            if group is not None and group not in labels:
                raise ValueError(f"{draws.name!r} has no group {group!r}. It has {labels}.")
            columns = [k for k, label in enumerate(labels) if group in (None, label)]
            chosen = draws.isel(group=columns)
            draws = (chosen.mean if name == "transmission" else chosen.sum)("group", skipna=False)
            points = {label: x[:, columns].sum(1) for label, x in points.items()}
        labels = self._calendar.labels
        marks = {label: (labels[: len(x)], x) for label, x in points.items()}
        return fan_chart(draws, marks, self.model.calendar.labels[-1], ax)

    def _by_day(self, name: str | None) -> xr.DataArray:
        draws = self[name or self.model.series[0].name]
        if "day" not in draws.dims:
            raise ValueError(f"{name!r} does not vary by day. Its draws are forecast[{name!r}].")
        return draws

    def _align_held_out(self, series: Series, held_out: Any) -> np.ndarray:
        """Held-out counts with a row for each day, and NaN where there is none."""
        given = held_out if isinstance(held_out, Counts) else Counts(held_out)
        if given.every not in (None, every := series.every):
            raise ValueError(f"held_out has every={given.every}, but {series.name} has {every}.")
        fitted = series.counts  # whose form they have, unless they state their own
        cumulative = fitted.cumulative if given.cumulative is None else given.cumulative
        form: dict[str, Any] = {"cumulative": cumulative, "absent": given.absent or fitted.absent}
        counts = Counts(given.values, dates=given.dates, every=every, **form)
        counts = alignment.resolve_period(counts, series.of in self.model.compartments.flows)
        counts = alignment.as_new_cases(counts)
        (sizes, groups, _), first = self.model.population, series.last + 1
        daily = alignment.align_with_calendar(counts, self._calendar, sizes, groups, first).astype(
            float
        )
        if daily.ndim != series.daily.ndim:
            raise ValueError(f"held_out must have groups if, and only if, {series.name} has them.")
        return daily


# Scenarios


def _changed_states(model: Epidemic, factors: np.ndarray) -> dict[str, np.ndarray]:
    """The entries of a stochastic path to draw again: all from the first changed day on."""
    fitted = factors[: model.calendar.days]
    is_changed = np.cumsum((fitted != 1).reshape(len(fitted), -1).any(1)) > 0
    if "state" not in model or not is_changed.any():
        return {}
    return {"state": np.expand_dims(is_changed, tuple(range(1, model["state"].ndim)))}


def _scenario_factors(scenario: Any, calendar: Calendar, model: Epidemic) -> np.ndarray:
    """The scenario's factor for each day and group."""
    shape, groups = model.population.sizes.shape, model.population.groups
    keys = set(scenario.keys()) if hasattr(scenario, "items") else None
    by_date = keys is not None and (groups is None or keys != set(groups.tolist()))
    changes = scenario.items() if by_date else [(model.calendar.days + 1, scenario)]
    factors = np.ones((calendar.days, *shape))
    for day, given in sorted(changes, key=lambda change: calendar.position(change[0])):
        position = calendar.position(day)
        factor = np.asarray(in_group_order(given, groups, "scenario"), float)
        if by_date and not 0 <= position < calendar.days:
            first, last = calendar.name(0), calendar.name(calendar.days - 1)
            raise ValueError(f"scenario has the day {day}, which is not from {first} to {last}.")
        if factor.shape not in ((), shape) or not (np.isfinite(factor) & (factor >= 0)).all():
            each = ", or one for each group" if shape else ""
            raise ValueError(f"scenario needs a factor of 0 or more{each}, not {factor}.")
        factors[position:] = factor
    return factors


# Scores of draws against the values that they were to predict


def crps(draws: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score E|X - y| - E|X - X'| / 2, over the first axis.

    It is in the units of y, and lower is better. The second term is found by sorting.
    """
    count = len(draws)
    weights = (2 * np.arange(count) + 1 - count) / count**2
    return np.abs(draws - observed).mean(axis=0) - weights @ np.sort(draws, axis=0)


def is_covered(draws: np.ndarray, observed: np.ndarray, level: float) -> np.ndarray:
    """Whether each value lies in the central interval of its draws with this probability."""
    if not 0 < level < 1:
        raise ValueError(f"levels must be between 0 and 1, not {level!r}.")
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return (low <= observed) & (observed <= high)


# Plots


def fan_chart(
    draws: xr.DataArray, points: Mapping[str, tuple[Any, Any]], last_fitted: Any, ax: Axes | None
) -> Axes:
    """The median and central intervals of draws by day, with the days and values of `points`."""
    if ax is None:
        with importing:
            from matplotlib import pyplot
        _, ax = pyplot.subplots(figsize=(8, 4), layout="constrained")
    days = draws["day"].values
    for level, alpha in BANDS.items():
        low, high = draws.quantile([(1 - level) / 2, (1 + level) / 2], SAMPLE_DIMS).values
        ax.fill_between(days, low, high, color=COLOUR, alpha=alpha, lw=0, label=f"{level:.0%}")
    ax.plot(days, draws.median(SAMPLE_DIMS).values, color=COLOUR, label="Median")
    for (label, (x, y)), face in zip(points.items(), ["black", "white"]):
        ax.plot(x, y, "o", color="black", markerfacecolor=face, markersize=3.5, label=label)
    if days[-1] > last_fitted:
        ax.axvline(last_fitted, color="grey", linestyle="--", linewidth=1)

    mark_days(ax, days)
    if days.dtype.kind != "M":
        ax.set_xlabel("Day")
    ax.set_ylabel(str(draws.name), parse_math=False)
    ax.margins(x=0.01)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return ax


def mark_days(ax: Axes, days: np.ndarray) -> None:
    """Ticks at dates or whole numbers. A day names its month, or "15, Feb" would read as a date."""
    with importing:
        from matplotlib import dates, ticker
    if days.dtype.kind != "M":
        ax.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
        return
    # Round days would crowd at a month's end, but round months show where each year begins.
    is_long = bool(np.ptp(days) > np.timedelta64(100, "D"))
    locator = dates.AutoDateLocator(minticks=3, maxticks=7, interval_multiples=is_long)
    formatter = dates.ConciseDateFormatter(locator)
    formatter.formats[2] = formatter.zero_formats[2] = "%d %b"  # the level of days
    formatter.offset_formats[2] = "%Y"
    ax.xaxis.set(major_locator=locator, major_formatter=formatter)
