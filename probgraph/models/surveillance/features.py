"""What the pooled regression knows about each place on each date."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probgraph.imports import importing
from probgraph.models.surveillance.table import CountTable
from probgraph.models.surveillance.trends import (
    filter_trend,
    period_in_weeks,
    upper_limits,
    weekday_effects,
)

FAST_NOISE, SLOW_NOISE = 0.2, 0.04  # how far each trend's weekly growth rate moves in a week
BURDEN_WEEKS, VOLATILITY_WEEKS = 8, 12  # the memory of two moving averages
HISTORY_YEARS = 0.75, 1.5  # between these, the predictors that need an earlier season fade in

SHARED = ("growth", "turn", "gap", "height", "depletion", "drift", "cos", "sin")
OWN = ("growth", "turn", "gap", "height")
PREDICTORS = (*SHARED, *(f"own {name}" for name in OWN))


class Features(NamedTuple):
    """Arrays whose first axes are (date, place). They are NaN before a place's first count.

    Attributes:
        level: The expected count on an average weekday.
        predictors: With a last axis for `PREDICTORS`.
        volatility: The recent mean square of the errors in predicting the next log count.
        weeks_unseen: The time since the last count.
        weekday: Each date's effect. It goes on over the forecast's dates.
    """

    level: np.ndarray
    predictors: np.ndarray
    volatility: np.ndarray
    weeks_unseen: np.ndarray
    weekday: np.ndarray


def features_of(table: CountTable, steps: int) -> Features:
    """The features, from a fast and a slow trend in each place's log counts.

        growth      the fast trend's growth in a week
        turn, gap   the slow trend's growth and level, less the fast one's
        height      tanh(x / 2), where x is the level less its mean over all dates
        depletion   any positive growth, times the recent mean height: a long wave ends sooner
        drift       a constant
        cos, sin    of the time of year

    A shared predictor is the mean of one of these over the places, and an own one is the place's
    difference from that mean. No count is added to another, so a total may be among the places.
    """
    period, weekday = period_in_weeks(table), weekday_effects(table, steps)
    fast, slow = (filter_trend(table, weekday, noise) for noise in (FAST_NOISE, SLOW_NOISE))
    started, dates = ~np.isnan(fast.level), np.arange(len(fast.level))[:, None]
    last_seen = np.maximum.accumulate(np.where(np.isnan(upper_limits(table)), 0, dates))
    weeks_unseen = np.where(started, (dates - last_seen) * period, np.nan)

    # Within one wave, its height and the time of year would explain everything and predict nothing.
    history = np.interp(started.sum(0) * table.every / 365.25, HISTORY_YEARS, (0, 1))
    height = history * np.tanh((fast.level - _mean(fast.level, started, axis=0)) / 2)
    angle = 2 * np.pi * table.counts.index.dayofyear.to_numpy()[:, None] / 365.25
    burden = _moving_average(height, BURDEN_WEEKS / period)
    local = {
        "growth": fast.growth,
        "turn": slow.growth - fast.growth,
        "gap": slow.level - fast.level,
        "height": height,
        "depletion": burden * np.maximum(fast.growth, 0),
        "drift": history,
        "cos": history * np.cos(angle),
        "sin": history * np.sin(angle),
    }
    freshness = np.nan_to_num(1 / (1 + weeks_unseen) ** 2)
    shared = {name: _mean(local[name], freshness, axis=1) for name in SHARED}
    own = [local[name] - shared[name] for name in OWN]
    predictors = np.stack(np.broadcast_arrays(*shared.values(), *own), axis=-1)
    volatility = _moving_average(fast.surprise**2, VOLATILITY_WEEKS / period)
    volatility = np.where(started, np.nan_to_num(volatility, nan=FAST_NOISE**2), np.nan)
    return Features(np.exp(fast.level), predictors, volatility, weeks_unseen, weekday)


def _mean(x: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    """The weighted mean, in which NaN has no weight. The axis is kept."""
    total = weights.sum(axis, keepdims=True)
    return np.asarray(np.nansum(x * weights, axis, keepdims=True) / np.where(total > 0, total, 1))


def _moving_average(x: np.ndarray, memory: float) -> np.ndarray:
    """The exponentially weighted mean of the rows so far, without their NaNs."""
    with importing:
        import pandas as pd

    return np.asarray(pd.DataFrame(x).ewm(alpha=-np.expm1(-1 / memory)).mean())
