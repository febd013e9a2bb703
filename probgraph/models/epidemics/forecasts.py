"""Forecasts and scenarios: the fitted model, run on for more days."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph.inference.postfit.prediction import predict
from probgraph.inference.results import inference_data
from probgraph.models.epidemics import placing
from probgraph.models.epidemics.calendar import MOST_DAYS, Calendar, Day
from probgraph.models.epidemics.counts import Counts
from probgraph.models.epidemics.fan_chart import fan_chart
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.scenarios import factors_of, setting_of
from probgraph.models.epidemics.scores import covers, crps
from probgraph.models.epidemics.series import Reported, Series, about, by_name
from probgraph.ppl.spec.variables import Data

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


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
    if not (isinstance(days, Integral) and 0 <= days <= MOST_DAYS):
        raise ValueError(f"days must be a whole number from 0 to {MOST_DAYS:,}, not {days!r}.")
    calendar = model.calendar.extended(int(days))
    setting = setting_of(model, calendar, factors_of(scenario, calendar, model))
    names = [x.name for x in setting.variables if not isinstance(x, Data)]
    return Forecast(model, int(days), predict(setting, idata, seed, names))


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
        return self.model.calendar.extended(self.days)

    def __getitem__(self, name: str) -> xr.DataArray:
        arrays = inference_data.group_arrays(self.idata, "posterior_predictive")
        if name not in arrays:
            raise KeyError(f"The forecast has no {name!r}. It has {', '.join(arrays)}.")
        for series in self.model.series:
            if name in (series.name, series.own("expected")):
                return series.when_due(arrays[name])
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
        table = draws.quantile(
            np.atleast_1d(q), inference_data.SAMPLE_DIMS, method=method, skipna=False
        )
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
        for key, counts in by_name(held_out, self.model.population).items():
            if key not in known and (key is not None or len(known) > 1):
                raise ValueError(f"held_out has the series {key!r}, but the model {list(known)}.")
            series = known.get(key, self.model.series[0])
            with about(key):
                observed = self._placed(series, counts)
            seen = ~np.isnan(observed)
            draws = np.concatenate(self.idata["posterior_predictive"][series.name].values)[:, seen]
            row = {"n": int(seen.sum()), "crps": crps(draws, observed[seen]).mean()}
            for level in levels:
                row[f"coverage_{100 * level:g}"] = covers(draws, observed[seen], level).mean()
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
                    points["Held out"] = self._placed(series, held_out)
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

    def _placed(self, series: Series, held_out: Any) -> np.ndarray:
        """Held-out counts with a row for each day, and NaN where there is none."""
        given = held_out if isinstance(held_out, Counts) else Counts(held_out)
        if given.every not in (None, every := series.every):
            raise ValueError(f"held_out has every={given.every}, but {series.name} has {every}.")
        fitted = series.counts  # whose form they have, unless they state their own
        cumulative = fitted.cumulative if given.cumulative is None else given.cumulative
        form: dict[str, Any] = {"cumulative": cumulative, "absent": given.absent or fitted.absent}
        counts = Counts(given.values, dates=given.dates, every=every, **form)
        counts = placing.settled(counts, series.of in self.model.compartments.flows)
        counts = placing.as_new_cases(counts)
        (sizes, groups, _), first = self.model.population, series.last + 1
        daily = placing.by_day(counts, self._calendar, sizes, groups, first).astype(float)
        if daily.ndim != series.daily.ndim:
            raise ValueError(f"held_out must have groups if, and only if, {series.name} has them.")
        return daily
