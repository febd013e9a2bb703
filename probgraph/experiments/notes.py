"""Signs, read from the counts alone, that an epidemic model's settings do not suit them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from probgraph.experiments.problems import Observations, day_of, name_of

_FEWEST_COUNTS, _LONG_GAP = 10, 28
_CORRECTIONS = 0.02  # the most that running totals fall in all, as a share of their rise
# With full reporting and constant transmission, smaller outbreaks than these need an R0 below 1.1.
_SMALL = {"incidence": 0.1, "prevalence": 0.003}


def about_priors(defaults: Mapping[str, str]) -> Iterator[str]:
    """`defaults` has the text of each prior that was left as it is for influenza."""
    if defaults:
        listed = "; ".join(f"{name} ~ {text}" for name, text in defaults.items())
        yield (
            f"These default priors suit influenza: {listed}. Counts say little about how long "
            "people are infected, and R0 follows from that, so for another disease set "
            'model.priors.<name>, as in "model.priors.infectious_period=LogNormal(log(7), 0.3)".'
        )


def about_counts(data: Observations, is_rigid: bool) -> Iterator[str]:
    """`is_rigid` says that every case is taken to be counted, and transmission to be constant."""
    counts, is_incidence = data.counts.dropna(), data.kind == "incidence"
    assert data.population is not None
    share = (counts.sum() if is_incidence else counts.max()) / data.population
    is_long = len(counts) >= _FEWEST_COUNTS
    if data.inherited:
        listed = ", ".join(f"data.{key}={value}" for key, value in data.inherited.items())
        yield f"These values are the default data's, so check that they suit your counts: {listed}."
    yield from _about_dates(data)
    steps = np.diff(counts)
    if is_long and -steps[steps < 0].sum() < _CORRECTIONS * steps[steps > 0].sum():
        meaning = "the new cases alone" if is_incidence else "those infectious at the time"
        yield (
            "The counts hardly ever fall. If they are running totals, take their differences and "
            f"fit those as incidence: data.kind={data.kind} means {meaning}."
        )
    if is_incidence and share > 1:
        yield (
            f"The new cases add up to {counts.sum():,.0f}, which is more than the population of "
            f"{data.population:,}, and nobody is infected twice in this model. If they are the "
            "number ill at each time, set data.kind=prevalence."
        )
    has_turned = is_long and counts.iloc[-3:].mean() < counts.rolling(3).mean().max() / 2
    if is_rigid and has_turned and share < _SMALL[data.kind]:
        yield (
            f"The outbreak declines although its {'total' if is_incidence else 'peak'} is only "
            f"{100 * share:.2g}% of the population. In this model only immunity can end it, so R0 "
            "will come out near 1. If most cases go uncounted, set "
            '"model.reporting=Beta(1, 9)" or the like. If transmission fell, set '
            "model.transmission=walk."
        )


def _about_dates(data: Observations) -> Iterator[str]:
    dates = data.counts.dropna().index
    gaps = np.asarray(np.diff(dates) // day_of(data.counts), int)
    if len(gaps) > 1 and gaps.max() > max(gaps.sum() / 2, _LONG_GAP * data.every):
        before, after = map(name_of, dates[gaps.argmax() :][:2])
        yield (
            f"There is no count between {before} and {after}, which is most of the time that is "
            "modelled. Check that neither date is mistyped."
        )
    is_week = gaps == 7
    weekly = np.flatnonzero(is_week[:-2] & is_week[1:-1] & is_week[2:])
    if data.kind == "incidence" and (gaps == 1).any() and weekly.size:
        yield (
            f"From {name_of(dates[weekly[0]])} the counts are a week apart, and each is taken for "
            "one day's. If they are weekly totals, add up the daily ones too and set data.every=7."
        )
