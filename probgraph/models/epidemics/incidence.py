"""Detecting and converting counts that are running totals, or that lack some dates.

The table reader and `Counts` share these rules. `days` are whole numbers in increasing order, and
`values` has a count, or a row of counts, for each.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from probgraph.imports import importing

ABSENT = ("zero", "missing")

_SMALL = 10  # beside a larger count, a zero is too unlikely to be what an absent date means
_MIN_MONTH_DAYS = 28
_CORRECTIONS = 0.05  # the share of a running total's changes, by number and by size, that may fall
_OVERDISPERSION = 0.05  # the least coefficient of variation of real counts, beyond Poisson noise
_SLOWED = 0.6  # of the fastest rise so far
_LEVEL = 1e-3
_LONG_RISE = 14  # steps; under 1 in 100 of FluSight's series begins a season with so long a rise
_CUMULATIVE = re.compile(
    r"[ck]umul|\bcum(\b|case|conf|death|adm|hosp)|running (total|sum)|\bytd\b|累[计計積]|누적"
)
_TOTAL = re.compile(r"\btot\b|total|confirm|gesamt|totaal|to date|\bsum\b")
_NEW = re.compile(r"\b(new|daily|weekly|today|neue?|nuov|nuev|nouv|nov[oa]s)|inciden")


class Fall(NamedTuple):
    """The rows between which a running total falls."""

    before: int
    after: int


def check_options(cumulative: object, absent: object) -> None:
    if cumulative not in (None, True, False):
        raise TypeError(f"cumulative must be True or False, not {cumulative!r}.")
    if absent not in (None, *ABSENT):
        raise ValueError(f"absent must be 'zero' or 'missing', not {absent!r}.")


def normalize_name(name: str) -> str:
    """A column's name, such as `cumCases_2020`, as words in lower case."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).casefold().strip()


def cumulative_caption_or_name(name: str, captions: Iterable[str]) -> str:
    """A column's name, or else the title or label that says of it that it is cumulative."""
    for caption in captions:
        if _CUMULATIVE.search(normalize_name(caption)) and not _NEW.search(
            normalize_name(f"{caption} {name}")
        ):
            return caption
    return name


def sign_of_running_totals(name: object, values: np.ndarray, is_flow: bool = False) -> str | None:
    """Why these counts look like running totals, as the end of a sentence, or else None.

    Rising is not enough, since a growing outbreak does that too. The name must suggest a total, or
    the counts must be smoother than noise allows. If they are to be the new cases of a flow, a long
    and uneven rise is a sign as well. The number who are ill often rises in that way.
    """
    counts = values.reshape(len(values), -1).sum(1)
    counts = counts[np.isfinite(counts)]
    steps = np.diff(counts)
    falls, changes = np.sum(steps < 0), np.sum(steps != 0)
    words = normalize_name(str(name))
    # The differences of such a column keep its name in pandas, but they fall about half the time.
    if _CUMULATIVE.search(words) and falls <= 1 + changes / 5:
        return "are named as such"
    if len(counts) < 3 or not changes:
        return None
    are_falls_small = -steps[steps < 0].sum() <= _CORRECTIONS * steps[steps > 0].sum()
    max_falls = changes / 10 + (1 if are_falls_small else 0)  # a total may be corrected, or reset
    if _TOTAL.search(words) and not _NEW.search(words) and falls <= max_falls:
        return "are named as totals often are, and hardly ever fall"
    if not are_falls_small or falls > _CORRECTIONS * changes + 0.5:
        return None
    rising = _rise_probabilities(counts)
    # Where the rise has slowed, new cases would neither keep from falling nor move so little.
    rises = np.convolve(np.pad(steps, 1, "edge"), np.ones(3), "valid")  # over three steps
    if np.prod(((2 * rising - 1) * rising)[_is_below_peak(rises, _SLOWED)]) < _LEVEL:
        return "level off, and hardly ever fall"
    has_slowed = _is_below_peak(steps, 1)
    if not falls and np.prod(rising[has_slowed]) < _LEVEL / 10:
        return "never fall, for longer than noise would allow"
    # A curve without noise may slow down, but does not then speed up again.
    is_uneven = (has_slowed & _is_below_peak(steps[::-1], 1)[::-1]).any()
    if is_flow and not falls and changes >= _LONG_RISE and is_uneven:
        return f"rise {changes} times and never fall, which new cases seldom do"
    return None


def _rise_probabilities(counts: np.ndarray) -> np.ndarray:
    """For each step d, Φ(z) with z = (|d| + 1/2) / sqrt(v), where v is the step's variance.

    That is the probability that a step with the mean d does not fall, and 2 Φ(z) - 1 bounds the
    probability that any step is as small as d. A count x of new cases has a variance of
    x + (0.05 x)² or more.
    """
    with importing:
        from scipy import special
    variances = np.abs(counts) + (_OVERDISPERSION * counts) ** 2
    with np.errstate(divide="ignore"):  # between two zeros the probability is 1
        z = (np.abs(np.diff(counts)) + 0.5) / np.sqrt(variances[1:] + variances[:-1])
    return special.ndtr(z)


def _is_below_peak(rises: np.ndarray, share: float) -> np.ndarray:
    """Where a rise is under this share of the largest so far, by more than rounding explains."""
    return rises < share * np.maximum.accumulate(rises) - 1


def first_fall(totals: np.ndarray) -> Fall | None:
    """Where a running total first falls, looking past missing values."""
    for column in totals.reshape(len(totals), -1).T:
        (rows,) = np.nonzero(~np.isnan(column))
        if (falls := np.flatnonzero(np.diff(column[rows]) < 0)).size:
            return Fall(*rows[falls[0] : falls[0] + 2].tolist())
    return None


def spacing(days: np.ndarray) -> int:
    """The longest step that lands on each of the days."""
    return int(np.gcd.reduce(np.diff(days))) or 1


def first_likely_zero(days: np.ndarray, values: np.ndarray, cumulative: bool) -> int | None:
    """The first absent day that may well have had no cases, if no day is recorded as having none.

    Grouping a list of cases by date gives such counts: it has no row for a day without a case.
    """
    counts, gaps, step = values.reshape(len(values), -1).sum(1), np.diff(days), spacing(days)
    counts = np.diff(counts, prepend=0) if cumulative else counts
    is_monthly = gaps.size and gaps.min() >= _MIN_MONTH_DAYS > 7 > step
    if is_monthly or (counts == 0).any():
        return None
    found = np.flatnonzero((gaps > step) & (np.fmin(counts[:-1], counts[1:]) <= _SMALL))
    return int(days[found[0]]) + step if found.size else None


def first_weekly_day(days: np.ndarray, values: np.ndarray) -> int | None:
    """The day of the first of four counts that are a week apart, among others that are daily."""
    days = days[~np.isnan(values.reshape(len(values), -1)).all(1)]
    gaps = np.diff(days)
    is_week = gaps == 7
    found = np.flatnonzero(is_week[:-2] & is_week[1:-1] & is_week[2:])
    return int(days[found[0]]) if found.size and (gaps == 1).any() else None


def new_cases(
    days: np.ndarray, values: np.ndarray, step: int, cumulative: bool, absent: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Every `step`-th day from the first to the last, and its own count or NaN.

    A running total gives no count on its first day unless it is 0, nor after a missing total,
    since what it gained then cannot be dated.
    """
    every = np.arange(days[0], days[-1] + 1, step)
    latest = np.searchsorted(days, every, "right") - 1
    counts, is_absent = values[latest].astype(float), days[latest] != every
    if absent != "zero":
        counts[is_absent] = np.nan
    elif not cumulative:
        counts[is_absent] = 0
    if cumulative:
        counts = np.diff(counts, axis=0, prepend=np.where(counts[:1] == 0, 0, np.nan))
    return every, counts
