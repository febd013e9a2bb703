"""A forecaster's skill: refit at past dates, and score it beside a flat baseline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph.imports import importing
from probgraph.models.surveillance.nowcasts import incomplete_counts
from probgraph.models.surveillance.result import CountForecast
from probgraph.models.surveillance.table import CountTable

if TYPE_CHECKING:
    import pandas as pd

# The quantile levels that the forecast hubs ask for.
HUB_LEVELS = (0.01, 0.025, *(k / 20 for k in range(1, 20)), 0.975, 0.99)
MIN_HISTORY = 7  # the dates with a count that a past forecast must have had
_BASELINE_DRAWS = 4000

Forecaster = Callable[..., CountForecast]  # (table, steps, *, seed)


def weighted_interval_score(
    quantiles: ArrayLike, observed: ArrayLike, levels: Sequence[float] = HUB_LEVELS
) -> np.ndarray:
    """The weighted interval score (WIS) of quantile forecasts. Lower is better.

    It is the mean over the levels τ of 2 (1[y < q] - τ)(q - y), in the units of y, and for a
    forecast of a single value it is the absolute error (Bracher et al. 2021, arXiv 2005.12881).

    Args:
        quantiles: (level, ...).
        observed: (...).
        levels: The quantiles' levels. The default is the 23 of the forecast hubs.
    """
    q, tau = np.asarray(quantiles, float), np.asarray(levels, float)
    if q.shape[:1] != tau.shape:
        raise ValueError(f"quantiles must have a row for each of {tau.size} levels: {q.shape}.")
    error = np.moveaxis(q, 0, -1) - np.asarray(observed, float)[..., None]
    return np.asarray(2 * np.mean(((error > 0) - tau) * error, axis=-1))


def flat_baseline(table: CountTable, steps: int, *, seed: int = 0) -> CountForecast:
    """The forecast that repeats each place's last count, as FluSight's baseline does.

    Each step adds one of the place's past changes, with either sign, and the sum is cut off at 0.
    A place that has no count gets NaN. Daily counts with a weekly pattern are repeated for each
    weekday by itself, since a baseline that repeats a Sunday would flatter any model.
    """
    with importing:
        import pandas as pd
        import xarray as xr

    table = CountTable.of(table)
    counts, rng = table.counts, np.random.default_rng(seed)
    draws = np.full((_BASELINE_DRAWS, steps, counts.shape[1]), np.nan)
    for place, values in enumerate(counts.to_numpy(float).T):
        period = 7 if table.every == 1 and _has_weekly_pattern(values) else 1
        for first in range(min(period, steps)):
            earlier = values[(len(values) + first) % period :: period]
            draws[:, first::period, place] = _walk_on(
                earlier, len(range(first, steps, period)), rng
            )
    dates = counts.index[-1] + pd.to_timedelta(table.every * np.arange(1, steps + 1), "D")
    coords = {"date": dates.to_numpy(), "place": list(counts.columns)}
    return CountForecast(table, xr.DataArray(draws, coords, ("draw", "date", "place")))


def _has_weekly_pattern(daily: np.ndarray) -> bool:
    """Whether, over two weeks or more, counts changed clearly less in a week than in a day."""
    weekly, by_day = np.abs(daily[7:] - daily[:-7]), np.abs(np.diff(daily))[6:]
    is_known = ~np.isnan(weekly + by_day)
    return bool(is_known.sum() >= 7 and weekly[is_known].sum() < 0.75 * by_day[is_known].sum())


def _walk_on(values: np.ndarray, steps: int, rng: np.random.Generator) -> np.ndarray | float:
    """(draw, step): walks from the last of the values that is known, by their past changes."""
    if not (known := np.flatnonzero(~np.isnan(values))).size:
        return np.nan
    changes = np.diff(values[known]) / np.sqrt(np.diff(known)) if known.size > 1 else [0.0]
    shape = _BASELINE_DRAWS // 2, len(values) - 1 - known[-1] + steps
    walks = (rng.choice(changes, shape) * rng.choice([-1, 1], shape)).cumsum(axis=1)[:, -steps:]
    return np.maximum(values[known[-1]] + np.concatenate([walks, -walks]), 0)


@dataclass(frozen=True, eq=False)
class Backtest:
    """The scores of past forecasts.

    Attributes:
        scores: A row for each forecast count that was later observed. The columns are `origin`
            (the date of the last count that was fitted), `place`, `horizon` (in periods, from 1),
            `date`, `observed`, `median`, `q5`, `q95`, `wis`, `baseline_wis`, `covered_50` and
            `covered_90`.
        uses_snapshots: Whether each fit saw the counts as they had been published at its date.
            Otherwise it saw later revisions, which flatters the model and the baseline.
    """

    scores: pd.DataFrame
    uses_snapshots: bool = False

    @property
    def relative_wis(self) -> float:
        """The model's total WIS over the baseline's. Below 1, it did better."""
        return float(self.summary()["relative_wis"].iloc[0])

    @property
    def coverage_50(self) -> float:
        """The share of the counts that fell within their central 50% interval."""
        return float(self.scores["covered_50"].mean())

    @property
    def coverage_90(self) -> float:
        """The share of the counts that fell within their central 90% interval."""
        return float(self.scores["covered_90"].mean())

    def summary(self, by: str | None = None) -> pd.DataFrame:
        """The mean scores overall, or by "horizon", "place" or "origin"."""
        groups = self.scores.groupby(by or (lambda _: "all"))
        table = groups.agg(
            forecasts=("wis", "size"),
            wis=("wis", "mean"),
            baseline_wis=("baseline_wis", "mean"),
            coverage_50=("covered_50", "mean"),
            coverage_90=("covered_90", "mean"),
        )
        is_tied = table["wis"] == table["baseline_wis"]  # also where both are perfect
        table.insert(3, "relative_wis", (table["wis"] / table["baseline_wis"]).mask(is_tied, 1.0))
        return table


def backtest(
    forecaster: Forecaster,
    table: CountTable,
    steps: int,
    *,
    dates: int | Sequence[Any] = 8,
    truth: pd.DataFrame | None = None,
    seed: int = 0,
) -> Backtest:
    """Forecast from past dates with only what was known then, and score the forecasts.

    Args:
        forecaster: A function `(table, steps, *, seed)` that returns a `CountForecast`, such as
            `forecast_counts`.
        table: The counts, with their snapshots if there are any.
        steps: The periods that each forecast covers.
        dates: The last count's date in each fit. A number takes up to that many recent dates, half
            a forecast apart, and only those of snapshots if there are any.
        truth: (date, place): the counts to score against. The default is the table's, but for
            any that look incomplete.
        seed: Of each forecast.
    """
    with importing:
        import pandas as pd

    table = CountTable.of(table)
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")
    origins = choose_origins(table, steps, dates)
    if not origins:
        raise ValueError(
            f"The series is too short for a backtest, which needs {MIN_HISTORY} counts to fit and "
            "later ones to score."
        )
    truth = table.counts.mask(incomplete_counts(table)) if truth is None else truth
    parts = []
    for origin in origins:
        known = table.as_of(origin)
        forecast, flat = (each(known, steps, seed=seed) for each in (forecaster, flat_baseline))
        parts.append(_score(origin, forecast, flat, truth))
    scores = pd.concat(parts, ignore_index=True)
    if scores.empty:
        raise ValueError("dates leave nothing to score: no count was observed after any of them.")
    return Backtest(scores, all(origin in table.snapshots for origin in origins))


def choose_origins(table: CountTable, steps: int, dates: int | Sequence[Any]) -> list[pd.Timestamp]:
    """The dates that `backtest` forecasts from, in order. A series too short for it has none."""
    with importing:
        import pandas as pd

    counted = table.counts.dropna(how="all").index
    usable = counted[MIN_HISTORY - 1 :]
    if not isinstance(dates, int | np.integer):
        origins = sorted({pd.Timestamp(date) for date in dates})
        if wrong := [date for date in origins if date not in usable]:
            raise ValueError(
                f"dates must be those of counts, with at least {MIN_HISTORY} counts up to each, "
                f"and {wrong[0]:%Y-%m-%d} is not."
            )
        return origins
    if dates < 1:
        raise ValueError(f"dates must be at least 1, not {dates}.")
    past = list(usable[:-1])
    past = [date for date in past if date in table.snapshots] or past
    apart, origins = pd.Timedelta(days=table.every * max(steps // 2, 1)), list(counted[-1:])
    for date in reversed(past):
        if len(origins) <= dates and date <= origins[-1] - apart:
            origins.append(date)
    return origins[:0:-1] or past[:1]


def _score(
    origin: pd.Timestamp, forecast: CountForecast, baseline: CountForecast, truth: pd.DataFrame
) -> pd.DataFrame:
    """The rows of `Backtest.scores` for one origin."""
    with importing:
        import pandas as pd

    dates, places = (baseline.draws.indexes[name] for name in ("date", "place"))
    observed = truth.reindex(index=dates, columns=places).to_numpy(float)
    draws = forecast.draws.transpose("draw", "date", "place").reindex(date=dates, place=places)
    own, flat = (np.quantile(x.to_numpy(), HUB_LEVELS, axis=0) for x in (draws, baseline.draws))
    step, place = scored = np.nonzero(~np.isnan(observed + flat[0]))
    own, flat, observed = own[:, step, place], flat[:, step, place], observed[scored]
    if (wrong := np.flatnonzero(~np.isfinite(own).all(axis=0))).size:
        where = f"{places[place[wrong[0]]]} on {dates[step[wrong[0]]]:%Y-%m-%d}"
        raise ValueError(f"The forecast from {origin:%Y-%m-%d} has no finite value for {where}.")
    at = dict(zip(HUB_LEVELS, own, strict=True))
    columns = {
        "origin": origin,
        "place": places[place],
        "horizon": step + 1,
        "date": dates[step],
        "observed": observed,
        "median": at[0.5],
        "q5": at[0.05],
        "q95": at[0.95],
        "wis": weighted_interval_score(own, observed),
        "baseline_wis": weighted_interval_score(flat, observed),
        "covered_50": (at[0.25] <= observed) & (observed <= at[0.75]),
        "covered_90": (at[0.05] <= observed) & (observed <= at[0.95]),
    }
    return pd.DataFrame(columns)
