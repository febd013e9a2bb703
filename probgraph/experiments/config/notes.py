"""Signs that a model's settings do not suit its counts, or that a figure may mislead."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from probgraph.experiments.config.problems import Observations, day_label, one_day

_MIN_COUNTS, _LONG_GAP, _LISTED = 10, 28, 5
_WEEKDAY_LEVEL, _WEEKDAY_RATIO = 0.001, 1.2  # a pattern must be beyond chance, and matter
_CORRECTIONS = 0.02  # the most that running totals fall in all, as a share of their rise
# With full reporting and constant transmission, smaller outbreaks than these need an R0 below 1.1.
_SMALL = {"incidence": 0.1, "prevalence": 0.003}


def about_priors(defaults: Mapping[str, str]) -> Iterator[str]:
    """A note on the priors that were left at their defaults for influenza, given as text."""
    if defaults.keys() - {"r0", "beta", "fatality"}:  # only the periods are not learned from counts
        listed = "; ".join(f"{name} ~ {text}" for name, text in defaults.items())
        yield (
            f"These default priors suit influenza: {listed}. Counts say little about how long "
            "people are infected, and R0 follows from that, so for another disease set "
            'model.priors.<name>, as in "model.priors.infectious_period=LogNormal(log(7), 0.3)".'
        )


def about_counts(data: Observations, is_rigid: bool) -> Iterator[str]:
    """Notes on counts that the model may not explain.

    `is_rigid` says that every case is taken to be counted, and transmission to be constant.
    """
    counts, is_incidence = data.counts.dropna(), data.kind == "incidence"
    assert data.population is not None
    share = (counts.sum() if is_incidence else counts.max()) / data.population
    is_long = len(counts) >= _MIN_COUNTS
    if data.inherited:
        listed = ", ".join(f"data.{key}={value}" for key, value in data.inherited.items())
        yield f"These values are the default data's, so check that they suit your counts: {listed}."
    yield from _about_dates(data)
    yield from about_incomplete(data)
    steps = np.diff(counts)
    if is_long and -steps[steps < 0].sum() < _CORRECTIONS * steps[steps > 0].sum():
        meaning = "the new cases alone" if is_incidence else "those infectious at the time"
        yield (
            "The counts hardly ever fall, as in a growing outbreak. If they are running totals, "
            f"fit them as incidence with data.cumulative=true: they now stand for {meaning}."
        )
    if is_incidence and share > 1:
        yield (
            f"The new cases add up to {counts.sum():,.0f}, which is more than the population of "
            f"{data.population:,}, and nobody is infected twice in this model. If they are the "
            "number ill at each time, set data.kind=prevalence."
        )
    has_turned = is_long and counts.iloc[-3:].mean() < counts.rolling(3).mean().max() / 2
    if is_rigid and has_turned and share < _SMALL[data.kind]:
        size = "total" if is_incidence else "peak"
        yield (
            f"The counts have more than halved, although their {size} is only "
            f"{100 * share:.2g}% of the population. In this model only immunity can end an "
            "outbreak, so it cannot follow that fall. If most cases go uncounted, set "
            '"model.reporting=Beta(1, 9)" or the like. If transmission fell, set '
            "model.transmission=walk."
        )


def about_table(data: Observations) -> Iterator[str]:
    """Notes for a forecaster of a whole table: on its dates, and on places that have gone quiet."""
    assert data.table is not None
    table = data.table
    yield from _about_dates(data)
    is_given = (table.counts if table.below is None else table.counts.fillna(table.below)).notna()
    quiet = [table.names.get(x, x) for x in is_given if not is_given[x].iloc[-1]]
    if quiet:
        rest = f" and {len(quiet) - _LISTED} more" * (len(quiet) > _LISTED)
        yield (
            f"There is no count of {day_label(is_given.index[-1])} for "
            f"{', '.join(quiet[:_LISTED])}{rest}. A forecast there rests on older counts."
        )


def about_incomplete(data: Observations) -> Iterator[str]:
    """A note on the counts that are in the table, but were left out of those to fit."""
    if data.table is None:
        return
    reported = data.table.counts.reindex(data.counts.index).notna().to_numpy()
    left_out = (reported & data.counts.isna().to_numpy().reshape(reported.shape)).any(axis=1)
    if left_out.any():
        yield (
            f"The counts of {', '.join(map(day_label, data.counts.index[left_out]))} look "
            "incomplete, as when reports are late, and are not fitted. If they are final, set "
            "drop_incomplete=false."
        )


def about_weekdays(data: Observations) -> Iterator[str]:
    """A note on a weekly pattern, found by an analysis of variance of the detrended log counts."""
    from scipy import special

    if data.kind != "incidence" or data.every != 1 or data.counts.index.dtype.kind != "M":
        return
    logs = np.log1p(data.counts)
    rest = (logs - logs.rolling(7, center=True).mean()).dropna()
    days = rest.groupby(rest.index.day_name())
    if len(days) < 7 or days.size().min() < 2:
        return
    means, free = days.mean(), len(rest) - 7
    between, within = days.transform("mean").var(), (rest - days.transform("mean")).var()
    is_clear = between / 6 > special.fdtri(6, free, 1 - _WEEKDAY_LEVEL) * within / free
    if is_clear and (ratio := np.exp(means.max() - means.min())) > _WEEKDAY_RATIO:
        yield (
            f"About {ratio:.1f} times as many are counted on {means.idxmax()}s as on "
            f"{means.idxmin()}s, which this model takes for noise. Set model.weekday=true."
        )


def about_peak(posterior: Mapping[str, Any]) -> Iterator[str]:
    """A note if the outbreak has not peaked by the last fitted day, going by the kept draws."""
    is_kept = {"peak_day", "r_t"} <= posterior.keys()
    if is_kept and posterior["peak_day"].median() == posterior["r_t"].sizes["day"]:
        yield (
            "The model's own curve is highest on the last fitted day, and peak, peak_day and "
            "final_size go no further than that. A long forecast gives those of its whole curve."
        )


def _about_dates(data: Observations) -> Iterator[str]:
    dates = data.counts.dropna(how="all").index
    gaps = np.asarray(np.diff(dates) // one_day(data.counts), int)
    if len(gaps) > 1 and gaps.max() > max(gaps.sum() / 2, _LONG_GAP * data.every):
        before, after = map(day_label, dates[gaps.argmax() :][:2])
        yield (
            f"There is no count between {before} and {after}, which is most of the time that is "
            "modelled. Check that neither date is mistyped."
        )
