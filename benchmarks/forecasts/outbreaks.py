"""Outbreaks with a known R(t), and how often the renewal model's intervals cover it.

    python -m benchmarks.forecasts.outbreaks

The simulation is plain NumPy, and its paths of R are not draws from the model's prior.
"""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.markdown import table as markdown_table
from probgraph.models import CountTable, forecast_renewal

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


def coverage(outbreaks, *, every, snapshots, seed=1):
    """For each outbreak, the share of dates on which the 90% interval holds the true R."""
    rng, rows = np.random.default_rng(seed), []
    for shape in np.resize(SHAPES, outbreaks):
        days = 98 if every == 1 else 140
        table, r = outbreak(shape, rng, days=days, every=every, snapshots=snapshots)
        result = forecast_renewal(table, 1, generation_time=GENERATION, delay=DELAY, seed=0)
        low, high = result.r_t.quantile([0.05, 0.95], "draw").to_numpy()[..., 0]
        inside = (low < r) & (r < high)
        divergences = result.idata["sample_stats"]["diverging"].sum().item()
        rows.append([shape, inside.mean(), inside[-7 // every :].mean(), divergences])
    return pd.DataFrame(rows, columns=["shape", "overall", "last_week", "divergences"])


def rows(outbreaks=40):
    for every, snapshots in [(1, True), (1, False), (7, True)]:
        found = coverage(outbreaks, every=every, snapshots=snapshots)
        shares = [found.overall.mean(), found.last_week.mean()]
        shares += list(found.groupby("shape").overall.mean()[list(SHAPES)])
        counts = "Daily" if every == 1 else "Weekly"
        name = f"{counts}, {'a triangle' if snapshots else 'one snapshot'}"
        yield [name, *(f"{x:.2f}" for x in shares), str(found.divergences.sum())]


if __name__ == "__main__":
    header = ["Counts", "All dates", "Last week", *map(str.title, SHAPES), "Divergences"]
    print(markdown_table(header, rows()))
