"""Outbreaks with a known R(t), simulated case by case in NumPy and not from any model's prior."""

import numpy as np
import pandas as pd
from scipy import stats

from probgraph.models import CountTable

GENERATION = np.diff(stats.gamma(4, scale=1.1).cdf([0, *np.arange(1.5, 14), np.inf]))  # from day 1
DELAY = np.diff(stats.gamma(4, scale=1.25).cdf([0, *np.arange(0.5, 14), np.inf]))  # from day 0
WEEKDAYS = np.array([1.25, 1.2, 1.1, 1.05, 1.0, 0.75, 0.65])
SHAPES = ("steps", "wave", "ramp", "constant")


def r_path(shape, days, rng):
    t = np.arange(days)
    if shape == "steps":  # every four weeks on average, so some fall in the last week
        changes = np.cumsum(rng.random(days) < 1 / 28)
        signs = rng.choice([-1, 1]) * (-1) ** changes
        return np.exp(signs * rng.uniform(0.05, 0.25, days + 1)[changes])
    if shape == "wave":
        angle = 2 * np.pi * (t / rng.uniform(50, 120) + rng.random())
        return np.exp(rng.uniform(0.15, 0.35) * np.sin(angle))
    if shape == "ramp":
        return np.linspace(*rng.permutation([rng.uniform(1.2, 1.5), rng.uniform(0.65, 0.85)]), days)
    return np.full(days, rng.uniform(0.9, 1.15))


def daily_cases(r, size, rng, *, delay=DELAY, noise=0.1):
    """Cases by date, for infections that are scaled to a geometric mean of `size` a day."""
    infections = np.ones(40 + len(r))
    for t, r_t in enumerate(np.pad(r, (20, 0), "edge"), 20):
        infections[t] = r_t * infections[t - 1 : t - 15 : -1] @ GENERATION
    mean = np.convolve(infections * size / stats.gmean(infections[40:]), delay)[40 : 40 + len(r)]
    dates = pd.date_range(end="2024-03-03", periods=len(r))
    rates = mean * WEEKDAYS[dates.weekday] * rng.gamma(noise**-2, noise**2, len(r))
    return pd.Series(rng.poisson(rates), dates)


def triangle(cases, shares, rng):
    """A row for each date, of the cases that were reported after each delay."""
    return pd.DataFrame(rng.multinomial(cases, shares), cases.index)


def outbreak(shape, rng, *, days=98, every=1, delay=DELAY, snapshots=True):
    """A table whose newest counts are incomplete, and the true R on its dates."""
    r = r_path(shape, days, rng)
    cases = daily_cases(r, 10 ** rng.uniform(1.3, 3.3), rng, delay=delay)
    cases = cases.rolling(every).sum().iloc[every - 1 :: every].astype(int)
    mean_lag = rng.uniform(0.5, 3) if every == 1 else rng.uniform(0.05, 0.4)
    shares = stats.nbinom(2, 2 / (2 + mean_lag)).pmf(np.arange(15))
    table = CountTable.from_triangle(triangle(cases, shares / shares.sum(), rng))
    return table if snapshots else CountTable.of(table.counts), r[every - 1 :: every]
