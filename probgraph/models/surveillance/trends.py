"""The level and the growth rate of counts on each date, from the counts up to that date."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probgraph.imports import importing
from probgraph.models.surveillance.table import CountTable

# Times are in weeks, and noise is in the logarithm of the rate.
DAMPING = 0.85  # the share of the growth rate that is left after a week
LEVEL_NOISE = 0.05
REPORTING_NOISE = 0.06  # the least, for a week's count, beyond the Poisson's
FLOOR = 0.25  # cases a week that are added to every count, so that a run of zeros has a level
OUTLIER = 3.0  # standard deviations, beyond which a count has less weight
WEEKDAY_WEEKS = 12  # the recent weeks that give the weekday effects


class Trend(NamedTuple):
    """Filtered states, each (date, place). They are NaN before a place's first count.

    Attributes:
        level: The logarithm of the expected count on an average weekday.
        growth: Its change in a week.
        surprise: The logarithm of the count over its prediction, or NaN if there is no count.
    """

    level: np.ndarray
    growth: np.ndarray
    surprise: np.ndarray


def period_in_weeks(table: CountTable) -> float:
    """The length of a period. One of over a week is treated as a week, since it hides as much."""
    return min(table.every / 7, 1.0)


def upper_limits(table: CountTable) -> np.ndarray:
    """(date, place): the count, or the most that a suppressed one can be, or else NaN."""
    counts = table.counts.to_numpy(float)
    if table.below is None:
        return counts
    return np.where(np.isnan(counts), np.ceil(table.below.to_numpy(float)) - 1, counts)


def weekday_effects(table: CountTable, steps: int) -> np.ndarray:
    """(date + step, place): the ratio of each weekday's counts to those of the week around it.

    A place's own ratios are shrunk towards those of all places, and those towards 1, as far as
    chance could explain them. A weekday on which nothing is ever reported gets nearly 0.
    """
    dates, places = table.counts.shape
    if table.every != 1:
        return np.ones((dates + steps, places))
    counts = table.counts.where(table.counts.notna(), upper_limits(table) / 2)
    counts = counts.iloc[-7 * WEEKDAY_WEEKS :]
    around = counts.rolling(7, min_periods=4, center=True).mean().where(counts.notna())
    around.iloc[:3] = around.iloc[-3:] = np.nan  # weeks may have gaps, but are not cut short
    seen, expected = (x.fillna(0).to_numpy() for x in (counts[around.notna()], around))
    weekday = np.arange(dates + steps) % 7
    days = weekday[dates - len(seen) : dates]
    shared = _shrunk_ratios(seen.sum(1, keepdims=True), expected.sum(1, keepdims=True), days, 1.0)
    effects = _shrunk_ratios(seen, expected, days, shared)
    return np.asarray(effects / effects.mean(0))[weekday]


def _shrunk_ratios(
    seen: np.ndarray, expected: np.ndarray, weekday: np.ndarray, prior: np.ndarray | float
) -> np.ndarray:
    """(weekday, place): seen over expected, shrunk to `prior` by the rule of James and Stein."""
    by_weekday = weekday == np.arange(7)[:, None]
    total = by_weekday @ expected
    ratios = np.where(total > 0, by_weekday @ seen / np.where(total > 0, total, 1), prior)
    # The variance of a count over its mean. One made-up residual of 30% serves the shortest series.
    squares = np.sum((seen - ratios[weekday] * expected) ** 2 / (expected + 1e-9), axis=0)
    freedom = (expected > 0).sum(0) - (total > 0).sum(0)
    dispersion = np.maximum((squares + 0.3**2 * expected.max(0)) / (freedom + 1), 1)
    chi_square = np.sum(total * (ratios - prior) ** 2, axis=0) / dispersion
    return np.asarray(ratios + (prior - ratios) * 6 / np.maximum(chi_square, 6))


def filter_trend(table: CountTable, weekday: np.ndarray, growth_noise: float) -> Trend:
    """A damped local linear trend in the logarithm of the rate of Poisson counts.

        growth[t] = DAMPING growth[t - 1] + Normal(0, growth_noise)
        level[t] = level[t - 1] + growth[t] + Normal(0, LEVEL_NOISE)
        count[t] ~ Poisson(weekday[t] exp(level[t] + Normal(0, the place's reporting noise)))

    Each count updates a gamma distribution of the rate, and the states follow linearly, as in the
    dynamic generalized linear model of West, Harrison and Migon (1985). A suppressed count is
    replaced by its expectation under the prediction, given its limit.
    """
    counts, upper = table.counts.to_numpy(float), upper_limits(table)
    dt = period_in_weeks(table)
    reporting = np.fmax(_excess_variance(counts, weekday), REPORTING_NOISE**2 / dt)
    kept = DAMPING**dt
    transition = np.array([[1, kept * dt], [0, kept]])
    noise = dt * (growth_noise**2 * np.outer([dt, 1], [dt, 1]) + np.diag([LEVEL_NOISE**2, 0]))

    start = np.diag([100.0, growth_noise**2 / (1 - DAMPING**2) / 2 + 0.1**2])
    mean = np.full((counts.shape[1], 2), np.nan)
    covariance = np.tile(start, (counts.shape[1], 1, 1))
    states = np.full((3, *counts.shape), np.nan)
    for t, (count, limit, exposure) in enumerate(zip(counts, upper, weekday)):
        mean = mean @ transition.T
        covariance = transition @ covariance @ transition.T + noise
        if (is_first := np.isnan(mean[:, 0]) & ~np.isnan(limit)).any():
            first = np.where(np.isnan(count), limit / 2, count) / np.maximum(exposure, 0.1)
            mean[is_first] = np.log(first[is_first, None] + FLOOR * dt) * [1, 0]
            covariance[is_first] = start
        rate = np.exp(mean[:, 0])
        if (is_suppressed := np.isnan(count) & ~np.isnan(limit)).any():
            count = np.where(is_suppressed, _truncated_mean(rate * exposure, limit), count)
        count = count + FLOOR * dt * exposure

        expected = rate * exposure
        surprise = np.log((count + 1) / (expected + 1))
        spread = covariance[:, 0, 0] + reporting
        spread *= np.fmax(abs(surprise) / np.sqrt(spread + 1 / (expected + 1)) / OUTLIER, 1)
        shift = np.log((1 + spread * count) / (1 + spread * expected))
        learned = spread * count / (1 + spread * count)  # the share of the variance removed
        gain = covariance[:, 0] / spread[:, None]
        mean = mean + gain * np.nan_to_num(shift)[:, None]
        removed = np.nan_to_num(learned * spread)[:, None, None]
        covariance = covariance - removed * gain[:, None] * gain[..., None]
        states[:, t] = *mean.T, np.where(is_first, np.nan, surprise)
    return Trend(*states)


def _excess_variance(counts: np.ndarray, weekday: np.ndarray) -> np.ndarray:
    """Each place's variance of a log count beyond the Poisson's, from its third differences."""
    with importing:
        import pandas as pd

    weekday = np.where(weekday > 0.2, weekday, np.nan)[: len(counts)]
    bends = pd.DataFrame(np.log(counts / weekday + 0.5)).diff().diff().diff()
    variance = (bends**2).median() / 20 / 0.455  # the median of a squared standard normal
    return np.asarray(variance - pd.DataFrame(1 / (counts + 0.5)).median())


def _truncated_mean(rate: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The mean of a Poisson count that is at most `limit`."""
    with importing:
        from scipy.special import gammaincc

    rate = np.minimum(rate, limit + 100)  # beyond which the mean is the limit, and both tails are 0
    return np.asarray(rate * gammaincc(limit, rate) / gammaincc(limit + 1, rate))
