"""A forecaster that learns, from all places and past dates, how counts go on from their trend."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.runtime.arguments import require_count
from probgraph.imports import importing
from probgraph.inference.optimize import laplace
from probgraph.models.surveillance.features import PREDICTORS, Features, features_of
from probgraph.models.surveillance.nowcasts import nowcast
from probgraph.models.surveillance.reporting import NEGLIGIBLE
from probgraph.models.surveillance.result import CountForecast
from probgraph.models.surveillance.table import CountTable
from probgraph.models.surveillance.trends import period_in_weeks, upper_limits
from probgraph.ppl import Model

POWER = 0.15  # of the Box-Cox transform. Its upper tail is lighter than a logarithm's.
CORRELATION = 0.3  # between the errors of two places on one date
MAX_ROWS = 2048  # more add little, since the places on one date say much the same
ROWS_PER_PLACE = 256  # of weekly counts, so five years
LOGISTIC_SCALE = np.sqrt(3) / np.pi  # for a variance of 1
NOISES = ("counting", "change", "volatility")

# The prior's standard deviation of each coefficient, for a lead of one week.
PRIOR_SD = {"growth": 0.15, "turn": 0.15, "gap": 0.15, "height": 0.12, "depletion": 1.2}
PRIOR_SD |= {"drift": 0.12, "cos": 0.12, "sin": 0.12}
PRIOR_SD |= {"own growth": 0.2, "own turn": 0.2, "own gap": 0.2, "own height": 0.08}
PRIOR_GROWTH = 0.55  # the share of the present growth that is expected to go on at first
PRIOR_CHANGE = 0.15  # the unforeseen change of the log rate in a week
GROWTH_WEEKS, CHANGE_WEEKS = 3.5, 12  # how long growth, and all other change, keeps adding up
STEADY_WEEKS = 7  # the least that can show that counts are steady
FEW = 5  # cases a week


def pooled_regression(table: CountTable, steps: int) -> Model:
    """A regression of each later count on the trends at an earlier date, in all places at once.

    For an origin t, a place p and a lead h, let m be the level at t times the weekday's effect at
    t + h. The count is y, rounded to a whole number and to 0 from below, where

        change(y) = (((y + 1) / (m + 1))^λ - 1) (m + 1) / (λ m),     about log(y / m)
        change(y) ~ Logistic(mean x[t, p] · coefficient[h], variance v)
        v = counting[h]² / m + change[h]² + volatility[h]² s[t, p]²

    with the predictors x and the recent errors s of `features_of`. So every count is scored by the
    probability of an interval, and a suppressed one has a wider interval. The prior is a damped
    trend. Rows overlap in time and places move together, so each row's log likelihood is divided by
    the number of rows that say the same. The predictors follow Flusion (arXiv 2407.19054) in
    sharing one regression between places, with their mean trend among the inputs.

    Args:
        table: The counts, which are taken to be complete, or whatever `CountTable.of` takes.
        steps: The periods to forecast. The model has leads that reach at least so far.

    Returns:
        A model with the latents `coefficient` (lead, predictor) and `noise` (lead, source). Its
        shapes do not depend on the number of dates, so refits need no new compilation.
    """
    table = _checked(table, steps)
    return _regression(table, features_of(table, _leads(table, steps)[-1]), steps)


def forecast_counts(
    table: CountTable,
    steps: int,
    *,
    seed: int | None = None,
    draws: int = 2000,
    fit: Callable[[Model], Any] | None = None,
) -> CountForecast:
    """Complete the newest counts by `nowcast`, fit `pooled_regression`, and draw the next counts.

    Args:
        table: The counts, or whatever `CountTable.of` takes. No draw exceeds a known population.
        steps: The periods to forecast.
        seed: Fixes the nowcast, the default fit and the draws.
        draws: The number of paths.
        fit: A function from the model to its posterior, such as `probgraph.sample`. The default is
            the Laplace approximation.

    Returns:
        Paths of whole numbers, correlated across dates and places, and the growth rate over the
        coming week. A place that has no count at all gets NaN, with a warning.
    """
    with importing:
        import pandas as pd
        import xarray as xr

    table, rng = _checked(table, steps), np.random.default_rng(seed)
    require_count("draws", draws)
    completed = nowcast(table, seed=int(rng.integers(2**31)), draws=draws)
    central, shortfall = _central_table(table, completed.to_numpy())
    leads = _leads(table, steps)
    features = features_of(central, leads[-1])
    if unseen := list(table.counts.columns[np.isnan(features.level[-1])]):
        warnings.warn(f"These places have no counts, and so no forecast: {unseen}.", stacklevel=2)

    model = _regression(central, features, steps)
    approximate = partial(
        laplace,
        draws=draws,
        seed=int(rng.integers(2**31)),
        init=_prior_centres(central, leads),
        disable_rules="group_rows",  # which would make the program's shapes depend on the data
    )
    idata = (fit or approximate)(model)
    posterior = [np.concatenate(idata["posterior"][x].to_numpy()) for x in ("coefficient", "noise")]
    chosen = np.resize(rng.permutation(len(posterior[0])), draws)
    coefficient, noise = (x[chosen] for x in posterior)
    counts, growth = _draw(table, features, steps, coefficient, noise, shortfall, rng)
    if table.population is not None:
        counts = np.minimum(counts, np.floor(table.population.fillna(np.inf).to_numpy(float)))

    dates = table.counts.index[-1] + pd.to_timedelta(table.every * np.arange(1, steps + 1), "D")
    places = {"place": list(table.counts.columns)}
    return CountForecast(
        table,
        xr.DataArray(counts, {"date": dates.to_numpy()} | places, ("draw", "date", "place")),
        nowcast=completed,
        growth_rate=xr.DataArray(growth, places, ("draw", "place")),
        model=model,
        idata=idata,
    )


def _checked(table: CountTable, steps: int) -> CountTable:
    require_count("steps", steps)
    table = CountTable.of(table)
    if np.isnan(upper_limits(table)).all():
        raise ValueError("The table has no counts to forecast from.")
    return table


def _leads(table: CountTable, steps: int) -> np.ndarray:
    """The leads to fit, in periods: 1, and 1, 2, 3, 4, 6, 8, 12, … weeks until `steps`."""
    week = round(1 / period_in_weeks(table))
    weeks = [1, 2, 3]
    while weeks[-1] * week < steps:
        weeks.append(2 * weeks[-2])
    leads = np.unique([1, *(week * np.array(weeks))])
    return leads[: np.searchsorted(leads, max(steps, week)) + 1]


def _accumulated(weeks: np.ndarray, memory: float) -> np.ndarray:
    """The total over `weeks` of a rate that starts at 1 and decays with this time constant."""
    return np.asarray(-memory * np.expm1(-weeks / memory))


def _prior_centres(table: CountTable, leads: np.ndarray) -> dict[str, np.ndarray]:
    """The prior's median of each latent, by lead."""
    weeks = leads[:, None] * period_in_weeks(table)
    is_growth = np.isin(PREDICTORS, ("growth", "own growth"))
    pace = _pace(table)
    change = pace * PRIOR_CHANGE * _accumulated(weeks, CHANGE_WEEKS)
    return {
        "coefficient": pace * is_growth * PRIOR_GROWTH * _accumulated(weeks, GROWTH_WEEKS),
        "noise": np.hstack(np.broadcast_arrays(1.0, change, 0.7)),
    }


def _pace(table: CountTable) -> float:
    """The factor, up to 1, on the change that the prior expects.

    A short series has too few rows to teach the regression that it is steady. So if no place has
    moved half as far as `PRIOR_CHANGE` expects, over all its weeks or its last few, this is twice
    the greatest share. Noise counts as movement, so small counts never show that they are steady.
    """
    week = round(1 / period_in_weeks(table))
    totals = table.counts.rolling(week).sum().iloc[::-week] + 0.5
    if (totals.count() < STEADY_WEEKS).any():
        return 1.0
    shares = []
    for _, place in totals.reset_index(drop=True).items():
        for seen in place.dropna(), place.dropna().iloc[:STEADY_WEEKS]:
            apart = abs(seen.index.to_numpy() - seen.index.to_numpy()[:, None])
            expected = np.mean((PRIOR_CHANGE * _accumulated(apart, CHANGE_WEEKS)) ** 2) / 2
            shares.append(max(np.var(np.log(seen.to_numpy())), 1 / seen.mean()) / expected)
        if max(shares) > 0.5**2:
            return 1.0
    return float(2 * np.sqrt(max(shares)))


def _regression(table: CountTable, features: Features, steps: int) -> Model:
    leads = _leads(table, steps)
    m = Model(coords={"lead": leads, "predictor": PREDICTORS, "source": NOISES})
    centres = _prior_centres(table, leads)
    reach = _accumulated(leads[:, None] * period_in_weeks(table), CHANGE_WEEKS)
    prior = dist.Normal(centres["coefficient"], reach * [PRIOR_SD[name] for name in PREDICTORS])
    coefficient = m.latent("coefficient", prior, dims=("lead", "predictor"))
    prior_noise = dist.LogNormal(np.log(centres["noise"]), np.array([0.25, 0.5, 0.5]))
    noise = m.latent("noise", prior_noise, dims=("lead", "source"))

    predictors, volatility, *by_lead = _training_rows(table, features, leads)
    x = m.data("predictors", predictors.T, dims=("predictor", "row"))
    s2 = m.data("volatility", volatility, dims="row")
    expected, lower, upper, weight = (
        m.data(name, value, dims=("lead", "row"))
        for name, value in zip(("expected", "lower", "upper", "weight"), by_lead)
    )
    mean = coefficient @ x
    variance = noise[:, :1] ** 2 / expected + noise[:, 1:2] ** 2 + noise[:, 2:] ** 2 * s2
    scale = LOGISTIC_SCALE * pg.sqrt(variance)
    width = pg.minimum((upper - lower) / scale, 40)  # beyond which exp(-width) is lost beside 1
    log_mass = (  # of sigmoid(b) - sigmoid(a) = (1 - exp(a - b)) sigmoid(b) sigmoid(-a)
        pg.log(-pg.expm1(-width))
        - pg.softplus((mean - upper) / scale)
        - pg.softplus((lower - mean) / scale)
    )
    m.factor("counts", pg.sum(weight * log_mass))
    return m


def _training_rows(table: CountTable, features: Features, leads: np.ndarray) -> list[np.ndarray]:
    """The predictors and volatility by row, and the expected count, limits and weight by lead too.

    A row is an origin in one place. There are a fixed number of them: a sample if the table has
    more, and otherwise padded with rows of no weight.
    """
    dates, places = table.counts.shape
    size = min(MAX_ROWS, round(ROWS_PER_PLACE * places / period_in_weeks(table)))
    cells = np.flatnonzero(features.weeks_unseen == 0)
    sample = np.resize(np.random.default_rng(0).permutation(cells), size)
    origin, place = np.divmod(sample, places)
    target = origin + leads[:, None]
    inside = np.minimum(target, dates - 1), place
    most, least = upper_limits(table)[inside], np.nan_to_num(table.counts.to_numpy(float)[inside])
    weekday = features.weekday[inside]
    used = (target < dates) & ~np.isnan(most) & (weekday > 0) & (np.arange(size) < len(cells))

    expected = np.where(used, features.level[origin, place] * weekday, 1)
    upper = _change(np.where(used, most, 0) + 0.5, expected)
    lower = np.where(used & (least > 0), _change(least - 0.5, expected), -1e3 * (1 + 1 / expected))
    reporting = (features.weeks_unseen == 0).sum(1)[origin]
    repeats = leads[:, None] * (1 + CORRELATION * (reporting - 1))
    weight = used * max(len(cells) / size, 1) / repeats + NEGLIGIBLE
    known = features.predictors[origin, place], features.volatility[origin, place]
    return [*known, expected, lower, upper, weight]


def _change(count: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """About log(count / expected), and nearer to count / expected - 1 for the smallest counts."""
    return np.asarray((((count + 1) / (expected + 1)) ** POWER - 1) / POWER * (1 + 1 / expected))


def _count(change: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The inverse of `_change`, cut off at zero."""
    ratio = np.maximum(1 + POWER * change * expected / (expected + 1), 0) ** (1 / POWER)
    return np.asarray(np.maximum(ratio * (expected + 1) - 1, 0))


def _central_table(table: CountTable, completed: np.ndarray) -> tuple[CountTable, np.ndarray]:
    """The table with the nowcast's medians, and (draw, place) each draw's last week over theirs."""
    counts, median = table.counts.astype(float), np.round(np.median(completed, axis=0))
    counts.iloc[-len(median) :] = median
    week = round(1 / period_in_weeks(table))
    drawn, central = (np.nansum(x[..., -week:, :], axis=-2) + 1 for x in (completed, median))
    return replace(table, counts=counts), drawn / central


def _draw(
    table: CountTable,
    features: Features,
    steps: int,
    coefficient: np.ndarray,
    noise: np.ndarray,
    shortfall: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Counts (draw, step, place), and growth rates per day (draw, place), from posterior draws.

    Between two leads the latents are interpolated. The regression gives each count's distribution,
    and a Gaussian copula joins them: a part of the error is counting noise, and the rest adds up
    over time, as a random walk in the growth rate does, and is partly shared by the places.
    """
    with importing:
        from scipy.special import log_ndtr

    leads, period = _leads(table, steps), period_in_weeks(table)
    level, week = features.level[-1] * shortfall, round(1 / period)
    x, s2 = features.predictors[-1], features.volatility[-1]
    unseen_variance = (PRIOR_CHANGE * _accumulated(features.weeks_unseen[-1], CHANGE_WEEKS)) ** 2
    counts, slope, path = [], np.zeros(level.shape), np.zeros(level.shape)
    for step in range(1, max(steps, week) + 1):
        blend = np.array([np.interp(step, leads, unit) for unit in np.eye(len(leads))])
        mean, (counting, change, volatility) = (
            blend @ coefficient @ x.T,
            (blend @ noise).T[..., None],
        )
        weekday = features.weekday[len(table.counts) - 1 + step]
        expected = level * np.where(weekday > 0, weekday, 1)
        passing = counting**2 / expected + volatility**2 * s2 * (1 - period)
        lasting = change**2 + volatility**2 * s2 * period + unseen_variance

        slope += np.sqrt(CORRELATION) * rng.standard_normal((len(level), 1))
        slope += np.sqrt(1 - CORRELATION) * rng.standard_normal(level.shape)
        path += slope
        trend = path * np.sqrt(lasting / np.sum(np.arange(1, step + 1) ** 2))
        sd = np.sqrt(passing + lasting)
        normal = (trend + np.sqrt(passing) * rng.standard_normal(level.shape)) / sd
        error = LOGISTIC_SCALE * sd * (log_ndtr(normal) - log_ndtr(-normal))
        counts.append(np.round(_count(mean + error, expected)) * (weekday > 0))
        if step == week:
            # With few cases, the drift makes up for their skew and the trend's floor.
            drift = PREDICTORS.index("drift")
            offset = (blend @ coefficient)[:, [drift]] * x[:, drift] * FEW / (FEW + week * level)
            growth = (mean - offset + trend) / (week * table.every)
    return np.stack(counts[:steps], axis=1), growth
