"""The renewal model: R(t), the growth rate and a forecast, from counts and a generation time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.core.runtime.arguments import require_count
from probgraph.imports import importing
from probgraph.inference.sampling import sample
from probgraph.models.surveillance.delays import Delay, by_day, growth_rate
from probgraph.models.surveillance.infections import lagged_sums, log_infections
from probgraph.models.surveillance.nowcasts import nowcast
from probgraph.models.surveillance.reporting import NEGLIGIBLE
from probgraph.models.surveillance.result import CountForecast
from probgraph.models.surveillance.table import CountTable
from probgraph.ppl import Model

if TYPE_CHECKING:
    import xarray as xr

WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
MIN_VOLATILITY = 0.025  # a calm past does not rule out a change this week
DAMPING = 0.97  # what a day of the forecast keeps of log R, since no epidemic grows for ever


def renewal(
    table: CountTable, generation_time: Delay | None = None, *, delay: Delay | None = None
) -> Model:
    """The renewal model of each place's counts (Fraser 2007; Cori et al. 2013).

        I[t] = R[t] Σ_s g[s] I[t - s]
        count[t] ~ NegativeBinomial(weekday[t] Σ_s d[s] I[t - s], 1 / noise²)

    I is the daily infections that will be counted, and a longer period sums its days. The prior is
    placed on the growth of I, so that log R is about a random walk with some momentum, whose daily
    steps have the size `volatility`. The newest counts are completed by `nowcast`, and keep its
    uncertainty. A suppressed count is censored, and a negative one, a correction, is left out.

    Args:
        table: The counts: a `CountTable`, or a Series or DataFrame by date.
        generation_time: g, the days from one infection to the next. It is required, as
            `{"mean": 5, "sd": 2}` for a gamma, a distribution, or probabilities: a list from day
            1, or a mapping by day.
        delay: d, the days from infection to the date under which a case is counted, in the same
            forms but from day 0. Without it R is by that date, and lags transmission.

    Returns:
        A model whose posterior has `r_t` and `expected`, both by (date, place).
    """
    table, lags = CountTable.of(table), _lags(generation_time, delay)
    return _model(table, *lags, nowcast(table, seed=0))


def forecast_renewal(
    table: CountTable,
    steps: int,
    *,
    generation_time: Delay | None = None,
    delay: Delay | None = None,
    seed: int | None = None,
    fit: Callable[[Model], Any] | None = None,
) -> CountForecast:
    """Fit `renewal`, and run its equation on for `steps` periods.

    Ahead, log R goes on wandering and drifts back to 0, halving in 23 days. If the population is
    known, R also falls with the share of it that the forecast has infected.

    Args:
        table: The counts: a `CountTable`, or a Series or DataFrame by date.
        steps: The periods to forecast.
        generation_time: As for `renewal`.
        delay: As for `renewal`.
        seed: Fixes the draws.
        fit: A function from the model to its posterior. The default is NUTS.

    Returns:
        The forecast, with its `r_t`, `growth_rate` and `nowcast`. Its model starts with some
        missing dates, so that tables of about the same length share one compiled program.
    """
    import pandas as pd

    with importing:
        import xarray as xr
    require_count("steps", steps)
    table, (g, d) = CountTable.of(table), _lags(generation_time, delay)
    completed, rng = nowcast(table, seed=0), np.random.default_rng(seed)
    model = _model(_padded(table), g, d, completed)
    idata = _sample(model, seed) if fit is None else fit(model)
    posterior = {
        name: np.concatenate(draws.to_numpy())
        for name, draws in idata["posterior"].data_vars.items()
    }
    known, places = table.counts.index, list(table.counts.columns)
    dates = pd.date_range(known[-1], periods=steps + 1, freq=f"{table.every}D")[1:]
    mean = _project(posterior, table, g, d, steps, rng)
    if table.every == 1:
        mean *= np.exp(posterior["weekday"][..., dates.weekday])
    variance = posterior["noise"][..., None] ** 2
    rate = rng.gamma(1 / variance, mean * variance)
    counts = np.where(rate < 1e15, rng.poisson(np.minimum(rate, 1e15)), np.round(rate))

    r_t, dims = posterior["r_t"][:, -len(known) :], ("draw", "date", "place")
    return CountForecast(
        table,
        xr.DataArray(counts.swapaxes(1, 2), {"date": dates.to_numpy(), "place": places}, dims),
        nowcast=completed,
        growth_rate=xr.DataArray(growth_rate(r_t[:, -1], g), {"place": places}, dims[::2]),
        r_t=xr.DataArray(r_t, {"date": known.to_numpy(), "place": places}, dims),
        model=model,
        idata=idata,
    )


def _sample(model: Model, seed: int | None) -> Any:
    """NUTS, without the rewrite that would make the program's shapes depend on the data."""
    return sample(
        model,
        500,
        chains=2,
        seed=seed,
        target_accept=0.9,
        disable_rules="group_rows",
        progress=False,
    )


def _lags(generation_time: Delay | None, delay: Delay | None) -> tuple[np.ndarray, np.ndarray]:
    g = by_day(generation_time, "generation_time", first_day=1)
    return g, np.ones(1) if delay is None else by_day(delay, "delay", first_day=0)


def _padded(table: CountTable) -> CountTable:
    """The table with missing dates before its first, up to a round length.

    There is always one, since counts without a gap would be simplified to another program.
    """
    import pandas as pd

    block, dates = 128 if table.every == 1 else 32, table.counts.index
    length = block * (max(len(dates), table.full_length) // block + 1)
    dates = pd.date_range(end=dates[-1], periods=length, freq=f"{table.every}D")
    below = None if table.below is None else table.below.reindex(dates)
    return replace(table, counts=table.counts.reindex(dates), below=below)


def _model(table: CountTable, g: np.ndarray, d: np.ndarray, completed: xr.DataArray) -> Model:
    dates, every, cells = table.counts.index, table.every, ("date", "place")
    counts, loading, spread = _completed_counts(table, completed.to_numpy())
    below = np.full(counts.shape, np.nan) if table.below is None else table.below.to_numpy(float)
    rough = np.where(np.isnan(counts), (below - 1) / 2, counts)
    if (empty := np.isnan(rough).all(0)).any():
        place = table.counts.columns[empty][0]
        raise ValueError(f"The place {place!r} has no counts to fit. Select the others.")

    coords = {"date": dates, "place": list(table.counts.columns), "day_of_week": WEEKDAYS}
    m = Model(coords=coords)
    excess = m.latent("excess_volatility", dist.LogNormal(np.log(0.015), 1.2), dims="place")
    volatility = m.deterministic("volatility", MIN_VOLATILITY + excess, dims="place")
    noise = m.latent("noise", dist.LogNormal(np.log(0.1), 0.8), dims="place")
    reporting = np.convolve(d, np.ones(every))
    infections = pg.exp(log_infections(m, rough.T, every, reporting, g, volatility, noise))
    m.deterministic("recent_infections", infections[:, -len(g) - len(d) :], dims=("place", None))

    def on_dates(weights: np.ndarray) -> Node:
        return lagged_sums(infections, weights, len(dates), every).T

    m.deterministic("r_t", on_dates(np.ones(1)) / on_dates(g), dims=cells)
    expected = on_dates(reporting)
    if every == 1:
        weekday = m.latent("weekday", dist.ZeroSumNormal(0.5, 7), dims=("place", "day_of_week"))
        expected *= pg.exp(weekday).T[m.data("weekday_of", dates.weekday.to_numpy(), dims="date")]
    m.deterministic("expected", expected, dims=cells)

    error = m.latent("nowcast_error", dist.Uniform(-np.sqrt(3), np.sqrt(3)), dims="place")
    mean = expected * pg.exp(error * m.data("nowcast_loading", loading, dims=cells))
    concentration = 1 / (noise**2 + m.data("nowcast_variance", spread, dims=cells))
    m.observe("count", dist.NegativeBinomial2(mean, concentration), counts, dims=cells)
    if (suppressed := np.isnan(counts) & (below > 0)).any():
        masses = _log_mass_below(np.where(suppressed, below, 1), mean, concentration)
        m.factor("suppressed", pg.sum((suppressed + NEGLIGIBLE) * masses))
    return m


def _log_mass_below(limits: np.ndarray, mean: Node, concentration: Node) -> Node:
    """log P(count < limit) for each cell, from the ratios of the negative binomial's masses."""
    values = np.arange(np.ceil(limits.max()))[:, None, None]
    odds = mean / concentration
    rises = pg.log((concentration + values) / (values + 1) * odds / (1 + odds))
    masses = pg.cumsum(rises, 0) - rises - concentration * pg.log1p(odds)
    return pg.special.logsumexp(pg.where(values < limits, masses, -np.inf), 0)


def _completed_counts(
    table: CountTable, draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The counts with the newest completed, and the error in their logs, each by (date, place).

    The error is split into a loading on one bounded factor for each place, since its dates err
    together, and the variance that is left. The draws are first cut to their central 80%, since a
    variance would turn a small chance of a large error into a likely one.
    """
    counts = table.counts.where(table.counts >= 0).to_numpy(float, copy=True)
    if (fractions := counts[counts % 1 > 0]).size:
        raise ValueError(f"The renewal model needs whole counts, and not rates: {fractions[0]:g}.")
    loading, spread, recent = np.zeros_like(counts), np.zeros_like(counts), draws.shape[1]
    logs = np.log(np.where(draws >= 0, draws, 0) + 0.5)
    logs = np.clip(logs, *np.quantile(logs, [0.1, 0.9], 0))
    centre = np.round(np.exp(logs.mean(0)) - 0.5)
    counts[-recent:] = np.where(np.isnan(counts[-recent:]), np.nan, np.maximum(centre, 0))
    errors = (logs - logs.mean(0)).transpose(2, 0, 1) / 0.82  # the sd of a normal that is so cut
    variances, axes = np.linalg.eigh(errors.swapaxes(1, 2) @ errors / len(logs))
    # Neither is exactly zero, which would be simplified to another program.
    loading[-recent:] = (axes[..., -1] * np.sqrt(abs(variances[:, -1:]) + 1e-12)).T
    spread[-recent:] = np.maximum(errors.var(1).T - loading[-recent:] ** 2, 1e-12)
    return counts, loading, spread


def _project(
    posterior: dict[str, np.ndarray],
    table: CountTable,
    g: np.ndarray,
    d: np.ndarray,
    steps: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The expected counts of the next periods before weekday effects, by (draw, place, date)."""
    log_r, past = np.log(posterior["r_t"][:, -1]), posterior["recent_infections"]
    start, days = past.shape[-1], steps * table.every
    infections = np.pad(past, ((0, 0), (0, 0), (0, days)))
    expected = np.zeros((*log_r.shape, days))
    population = np.inf if table.population is None else table.population.to_numpy(float)
    susceptible = np.ones_like(log_r)
    for t in range(start, start + days):
        log_r = DAMPING * log_r + 1.2 * posterior["volatility"] * rng.standard_normal(log_r.shape)
        new = susceptible * np.exp(log_r) * (infections[..., t - len(g) + 1 : t + 1] @ g[::-1])
        infections[..., t] = np.minimum(new, np.maximum(susceptible, 1e-300) * population)
        susceptible = np.maximum(susceptible - infections[..., t] / population, 0)
        expected[..., t - start] = infections[..., t - len(d) + 1 : t + 1] @ d[::-1]
    return expected.reshape(*log_r.shape, steps, table.every).sum(-1)
