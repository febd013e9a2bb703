"""Signs, read from the counts alone, that an epidemic model's settings do not suit them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from probgraph.experiments.problems import Observations

_FEWEST_COUNTS = 10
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
    if is_incidence and is_long and counts.is_monotonic_increasing and counts.nunique() > 1:
        yield (
            "The counts never fall. If they are running totals, take their differences: "
            "data.kind=incidence means the new cases alone."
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
