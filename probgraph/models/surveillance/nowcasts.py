"""What the newest counts will be once all their reports are in."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probgraph.core.runtime.arguments import require_count
from probgraph.imports import importing
from probgraph.inference.optimize import laplace
from probgraph.models.surveillance import reporting
from probgraph.models.surveillance.table import CountTable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

FRESH_DAYS = 10  # without snapshots, only counts younger than this may be incomplete
PRIOR_INCOMPLETE = 0.3  # the probability that they are, before they are seen
PRIOR_STALLED = 0.005  # the probability that the newest count's reports were held up
PRIOR_TURNING = 0.25  # the probability that the trend now bends five times as fast as it did
BENDS = 0.03 * 2.2 ** np.arange(8)  # how far a week may change the weekly growth rate
NOISES = 0.02 * 2.2 ** np.arange(6)  # of log counts, beyond that of Poisson counts
CURVES = 4000  # the reporting curves that are tried for each place


class Growth(NamedTuple):
    """Draws of the Student t law of log(complete / reported), each of shape (draw, date)."""

    mean: np.ndarray
    scale: np.ndarray


def nowcast(table: CountTable, *, seed: int | None = None, draws: int = 1000) -> xr.DataArray:
    """Draws of the newest counts once they are complete, of shape (draw, date, place).

    Each count is weighed against its place's trend, z = log(N + ½) ~ local linear trend + weekday
    + noise, so one that is implausibly low is taken for reports that were held up.

    With snapshots, `reporting_delays` learns how much a count of each age has still to grow.
    Without them, the counts are either complete or the share that has been reported is

        logistic((age in days - midpoint) / width),

    and the trend decides which. So a sudden fall in the last few days is filled in, and a fall
    that has lasted is left alone.

    Args:
        table: The counts, with any snapshots.
        seed: Fixes the draws.
        draws: Their number.

    Returns:
        Whole numbers for the last 28 days of daily counts, and otherwise the last 8 periods. A
        count that is missing or suppressed stays NaN.
    """
    with importing:
        import xarray as xr
    require_count("draws", draws)
    table, rng = CountTable.of(table), np.random.default_rng(seed)
    recent = table.counts.iloc[-reporting.max_age(table.every) :]
    complete = np.tile(recent.to_numpy(float), (draws, 1, 1))
    learned = _learned_growth(table, len(recent), draws, rng)
    for place, counts in enumerate(table.counts.to_numpy(float).T):
        if learned:
            filled, _ = _complete(counts, table.every, learned[place], rng)
        else:
            growth = _prior_growth(table.every, len(counts), max(CURVES, draws), rng)
            filled, log_weights = _complete(counts, table.every, growth, rng)
            filled = filled[rng.choice(len(filled), draws, p=_normalise(log_weights))]
        complete[:, -filled.shape[1] :, place] = filled
    coords = {"date": recent.index.to_numpy(), "place": list(recent.columns)}
    return xr.DataArray(complete, coords, ("draw", "date", "place"), name="nowcast")


def incomplete_counts(table: CountTable) -> pd.DataFrame:
    """Which counts the `nowcast` expects to grow by over a tenth, by date and place.

    A model that takes its counts as final should be fitted without these.
    """
    table = CountTable.of(table)
    expected = nowcast(table, seed=0).quantile(0.5, "draw", skipna=False).to_numpy()
    counts = table.counts.iloc[-len(expected) :]
    return (1.1 * counts + 1 < expected).reindex(table.counts.index, fill_value=False)


def _learned_growth(
    table: CountTable, dates: int, draws: int, rng: np.random.Generator
) -> list[Growth]:
    """The growth of each place's counts, or nothing if no snapshot shows it."""
    if not (table.snapshots and reporting.revisions(table).usable.any()):
        return []
    names, seed = ["remaining", "remaining_scale"], int(rng.integers(2**31))
    model = reporting.reporting_delays(table)
    # Grouping equal rows would make the program's shapes depend on the data.
    fit = laplace(model, draws, seed=seed, starts=1, var_names=names, disable_rules="group_rows")
    mean, scale = (fit["posterior"][name].to_numpy()[0, :, dates - 1 :: -1] for name in names)
    return [Growth(mean[..., place], scale[..., place]) for place in range(mean.shape[-1])]


def _prior_growth(every: int, dates: int, draws: int, rng: np.random.Generator) -> Growth:
    """Growth along reporting curves from the prior."""
    age = np.arange(0, _fresh_days(dates, every), every)[::-1, None] + np.arange(every)
    size = (draws, 1, 1)
    width, newest = rng.uniform(0.3, 2.0, size), rng.uniform(0.05, 1, size)
    early = rng.integers(every, size=size) * (rng.random(size) < 0.5)  # a period may be unfinished
    share = 1 / (1 + (1 / newest - 1) * np.exp(np.minimum((early - age) / width, 50)))
    mean = (rng.random((draws, 1)) < PRIOR_INCOMPLETE) * -np.log(share.mean(-1))
    return Growth(mean, 0.15 * np.minimum(mean, 1))


def _complete(
    counts: np.ndarray, every: int, growth: Growth, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Complete one place's newest counts, oldest first, with the log likelihood of each draw."""
    with importing:
        from scipy.special import ndtr, ndtri
    (draws, dates), nu = growth.mean.shape, reporting.DEGREES_OF_FREEDOM
    counts = counts[-dates - (42 if every == 1 else 26) :]
    z = np.log(np.where(counts >= 0, counts, np.nan) + 0.5)
    guess = np.concatenate([z[:-dates], z[-dates:] + np.median(growth.mean, 0)])
    prediction, factor = _trend(guess, every, dates, draws, rng)
    filled, log_weights = np.tile(counts[-dates:], (draws, 1)), np.zeros(draws)
    shared = rng.standard_normal(draws)  # late reports come for several dates at once

    for t in np.flatnonzero(np.isfinite(z[-dates:])):
        reported, expected, sd = z[t - dates], prediction[:, t], factor[:, t, t]
        noise = growth.scale[:, t] ** 2 * nu / np.maximum(rng.chisquare(nu, draws), 0.3)
        surprise, total = reported + growth.mean[:, t] - expected, sd**2 + noise
        stretch = (2 + surprise**2 / total) / 3  # the trend's errors are Student t, with 2 degrees
        regular = (3 * stretch) ** -1.5 / np.sqrt(total)
        gain = stretch * sd**2 / (stretch * sd**2 + noise)
        shock = (shared + rng.standard_normal(draws)) / np.sqrt(2)
        value = expected + gain * surprise + np.sqrt(gain * noise) * shock

        # A stalled count is none of the complete one, or else a uniform share of it. The limits
        # keep an erratic trend from filling in counts far above any that were seen.
        centre, reach = np.minimum(expected, np.nanmax(guess) + 1), np.minimum(sd, 0.5)
        above = ndtr((centre - reported) / reach)
        share = 1 if counts[t - dates] == 0 else np.exp(np.minimum(reported - centre, 0))
        stalled = PRIOR_STALLED * 0.5 ** ((dates - 1 - t) * every / 7) * above * share
        chosen = rng.random(draws) * (regular + stalled) < stalled
        value[chosen] = (centre - reach * ndtri(above * rng.random(draws)))[chosen]

        log_weights += np.log(regular + stalled)
        prediction = prediction + factor[:, :, t] * ((value - expected) / sd)[:, None]
        filled[:, t] = np.maximum(np.round(np.exp(value) - 0.5), 0)
    return filled, log_weights


def _trend(
    z: np.ndarray, every: int, dates: int, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the Cholesky factor of the last `dates` log counts, given those before them.

    Each draw has its own smoothness and noise, from their posterior on a grid.
    """
    import pandas as pd

    day, seen = np.arange(len(z)) * every, np.isfinite(z)
    settled = seen & (day[-1] - day >= _fresh_days(len(z), every))
    level = pd.Series(np.exp(z)).rolling(7 if every == 1 else 2, min_periods=1).mean()
    poisson = 1 / level.ffill().fillna(1.0).to_numpy()
    early, late = np.minimum.outer(day, day) / 7, np.maximum.outer(day, day) / 7
    fixed = 100 + 0.5**2 * early * late + 0.3**2 * (every == 1) * ((day - day[:, None]) % 7 == 0)
    walk = early**2 * (late / 2 - early / 6) + early  # of the weekly growth rate, and the level
    kernels = np.array(
        [
            (fixed + bend**2 * walk) * np.outer(seen, seen) + np.diag(noise**2 + poisson)
            for bend, noise in itertools.product(BENDS, NOISES)
        ]
    )
    factors = np.linalg.cholesky(kernels)
    shocks = np.linalg.solve(factors, np.where(seen, z, 0)[None, :, None])[..., 0]
    log_densities = -(shocks**2) / 2 - np.log(np.diagonal(factors, axis1=1, axis2=2))
    posterior = _normalise(log_densities[:, settled].sum(1))
    bend, noise = np.divmod(rng.choice(len(kernels), draws, p=posterior), len(NOISES))
    bend = np.minimum(bend + 2 * (rng.random(draws) < PRIOR_TURNING), len(BENDS) - 1)
    chosen = bend * len(NOISES) + noise
    means = np.einsum("gij,gj->gi", factors[:, -dates:, :-dates], shocks[:, :-dates])
    return means[chosen], factors[chosen, -dates:, -dates:]


def _fresh_days(dates: int, every: int) -> float:
    """The age below which a count is in doubt. Most of a short series must serve as its trend."""
    return min(FRESH_DAYS, dates * every / 3)


def _normalise(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()
