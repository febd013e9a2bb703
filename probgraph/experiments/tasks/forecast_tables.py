"""The tables that a forecast of counts by date and place is written as."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from probgraph.models.epidemics.forecasts import crps, is_covered
from probgraph.models.surveillance.backtest import HUB_LEVELS

if TYPE_CHECKING:
    import xarray as xr

    from probgraph.models import CountForecast, CountTable

QUANTILES = {0.05: "q5", 0.25: "q25", 0.5: "median", 0.75: "q75", 0.95: "q95"}


def quantiles(draws: xr.DataArray) -> pd.DataFrame:
    """A row for each place and day that has draws, and a column for each of `QUANTILES`."""
    return _quantiles(draws, list(QUANTILES)).rename(columns=QUANTILES)


def hub(forecast: CountForecast, target: str) -> pd.DataFrame:
    """The hubs' format. The reference date ends the period after the last count: horizon 0."""
    rows = _quantiles(forecast.draws, HUB_LEVELS).stack()
    place, day, level = map(rows.index.get_level_values, range(3))
    period = pd.Timedelta(days=forecast.table.every)
    reference = forecast.table.counts.index[-1] + period
    columns = {
        "reference_date": reference,
        "location": place,
        "horizon": (day - reference) // period,
        "target": target,
        "target_end_date": day,
        "output_type": "quantile",
        "output_type_id": level,
        "value": rows.to_numpy(),
    }
    return pd.DataFrame(columns)


def trend(forecast: CountForecast) -> pd.DataFrame:
    """For each place the present growth rate per day, its doubling time, and R if there is one."""
    assert forecast.growth_rate is not None
    found = {"growth_rate": (forecast.growth_rate, 0)}
    if forecast.r_t is not None:
        found["r"] = forecast.r_t.isel(date=-1), 1
    columns = {}
    for name, (draws, steady) in found.items():
        for suffix, level in ("", 0.5), ("_q5", 0.05), ("_q95", 0.95):
            columns[name + suffix] = draws.quantile(level, "draw", skipna=False).to_series()
        chance = (draws > steady).mean("draw").to_series().where(columns[name].notna())
        columns[f"chance_{name}_above_{steady}"] = chance
    table = pd.DataFrame(columns)
    table.insert(4, "doubling_days", np.log(2) / table["growth_rate"])  # negative for halving
    return table


def scores(forecast: CountForecast, held_out: CountTable) -> pd.DataFrame:
    """The scores of `Forecast.score`, over all places."""
    draws = forecast.draws.transpose("draw", "date", "place")
    later = held_out.counts.reindex(index=draws.indexes["date"], columns=draws.indexes["place"])
    is_scored = later.notna().to_numpy() & draws.notnull().all("draw").to_numpy()
    values, observed = draws.to_numpy()[:, is_scored], later.to_numpy()[is_scored]
    row = {"n": observed.size, "crps": crps(values, observed).mean()}
    row |= {f"coverage_{k}": is_covered(values, observed, k / 100).mean() for k in (50, 90)}
    return pd.DataFrame([row], ["counts"])


def _quantiles(draws: xr.DataArray, levels: Sequence[float]) -> pd.DataFrame:
    """A quantile of counts is a count: the least that at least so many draws do not exceed."""
    values = draws.transpose("draw", "place", "date").to_numpy().reshape(draws.sizes["draw"], -1)
    is_drawn = ~np.isnan(values).any(axis=0)
    labels: list[Any] = [draws.indexes["place"], draws.indexes["date"]]
    index = pd.MultiIndex.from_product(labels, names=["place", "day"])[is_drawn]
    cuts = np.quantile(values[:, is_drawn], levels, axis=0, method="inverted_cdf").T
    is_whole = (np.abs(cuts) < 2**53).all() and not (cuts % 1).any()
    return pd.DataFrame(cuts.astype(int) if is_whole else cuts, index, list(levels))
