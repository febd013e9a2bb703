"""Generation times and other delays, as probabilities by whole day."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import distributions as dist
from probgraph.imports import importing

Delay = dist.Distribution | Mapping[Any, float] | Sequence[float] | np.ndarray

MAX_DAYS, TAIL = 120, 0.001  # a delay is cut where only this much of its probability is left


def by_day(delay: Delay | None, name: str, first_day: int) -> np.ndarray:
    """The probability of a delay of 0, 1, 2, … days, with none before `first_day`.

    A continuous delay is rounded to the nearest day, which keeps its mean.
    """
    forms = (
        f'Give it in days: a mean and sd, as in {name}={{"mean": 5, "sd": 2}}; a distribution, '
        f"such as dist.Gamma(6.25, 1.25); or the probabilities of day {first_day}, "
        f"{first_day + 1}, …, such as [0.2, 0.5, 0.3]."
    )
    if delay is None:
        raise ValueError(f"The renewal model needs {name}, which counts do not show. {forms}")
    edges = np.arange(-1, MAX_DAYS + 1) + 0.5
    if hasattr(delay, "items"):  # a pandas Series too
        delay = dict(delay.items())
    if isinstance(delay, Mapping) and all(isinstance(day, int | np.integer) for day in delay):
        given = np.array([delay.get(day, 0) for day in range(max(delay, default=0) + 1)])
        if given[:first_day].any():
            raise ValueError(f"{name} must be at least {first_day} day. {forms}")
        return _normalised(given, name, forms)
    if isinstance(delay, Mapping):
        with importing:
            from scipy.special import gammainc
        if set(delay) != {"mean", "sd"} or not all(_is_positive(x) for x in delay.values()):
            raise ValueError(f"{name} needs a positive mean and sd, not {dict(delay)}. {forms}")
        rate = delay["mean"] / delay["sd"] ** 2
        cdf = gammainc(delay["mean"] * rate, np.maximum(edges, 0) * rate)
    elif isinstance(delay, dist.Distribution):
        cdf = delay.cdf(np.floor(edges) if delay.support.is_discrete else edges).eval()
    else:
        given = _normalised(delay, name, forms)
        if first_day and given[0] == 0:
            raise ValueError(
                f"The probabilities of {name} start with 0, so they may start at day 0 or at day "
                f"{first_day}. Give them by day, as in {{2: 0.4, 3: 0.6}}."
            )
        return np.concatenate([np.zeros(first_day), given])
    if cdf[0] > 0.02 or not cdf[-1] > 1 - TAIL:
        raise ValueError(f"{name} must lie between 0 and {MAX_DAYS} days. {forms}")
    cdf = cdf[first_day + 1 : max(int(np.argmax(cdf > 1 - TAIL)), first_day + 1) + 1]
    return np.concatenate([np.zeros(first_day), np.diff(cdf, prepend=0) / cdf[-1]])


def growth_rate(r: np.ndarray, generation_time: np.ndarray) -> np.ndarray:
    """The growth rate per day that goes with each R, by Euler and Lotka's R Σ g[s] e^(-rate s) = 1.

    The logarithm of the left side is convex and falling, so Newton's method converges.
    """
    days, rate = np.arange(len(generation_time)), np.zeros_like(r)
    for _ in range(20):
        terms = generation_time * np.exp(-rate[..., None] * days)
        rate = rate + np.log(r * terms.sum(-1)) * terms.sum(-1) / (terms @ days)
    return rate


def _normalised(probabilities: Any, name: str, forms: str) -> np.ndarray:
    given = np.asarray(probabilities)
    if given.ndim != 1 or given.dtype.kind not in "fiu" or not (given >= 0).all():
        raise ValueError(f"{name} cannot be {probabilities!r}. {forms}")
    if not abs(given.sum() - 1) <= 0.02:
        raise ValueError(f"The probabilities of {name} sum to {given.sum():g}, not 1. {forms}")
    return given / given.sum()


def _is_positive(x: object) -> bool:
    return isinstance(x, int | float | np.number) and 0 < float(x) < np.inf
