"""The families of `glm`: their distributions, links, and the scales of their default priors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node

Array = np.ndarray
_BINARY_LINKS: Mapping[str, Callable[[Node], Node]] = {
    "logit": pg.sigmoid,
    "probit": pg.special.ndtr,
    "cloglog": lambda eta: -pg.expm1(-pg.exp(eta)),
}


def _on_the_line(y: Array, offset: Array) -> tuple[float, float]:
    return np.mean(y - offset), np.std(y - offset)


def _in_logs(y: Array, offset: Array) -> tuple[float, float]:
    centre, spread = _on_the_line(np.log(y), offset)
    return centre, max(spread, 1)


def _as_rates(y: Array, offset: Array) -> tuple[float, float]:
    return np.log(y.sum() + 0.5) - np.logaddexp.reduce(offset), _in_logs(y + 0.5, offset)[1]


def _in_logits(y: Array, offset: Array) -> tuple[float, float]:
    share = (y.sum() + 0.5) / (len(y) + 1)
    return np.log(share / (1 - share)) - offset.mean(), 1


@dataclass(frozen=True)
class Family:
    """How an outcome depends on its linear predictor η.

    Attributes:
        distribution: The outcome's, given the inverse link of η and the other parameters by name.
        links: The inverse of each link, the default first.
        values: The values that the outcome may take, in words.
        allows: Which values are among those.
        locate: A typical η less the offset, and its spread, from the outcome and the offset.
        scale: The name of its positive parameter, if it has one.
        guess: A rough value of that parameter, from the outcome and the offset.
    """

    distribution: Callable[..., dist.Distribution]
    links: Mapping[str, Callable[[Node], Node]]
    values: str = "a finite number"
    allows: Callable[[Array], Array] = np.isfinite
    locate: Callable[[Array, Array], tuple[float, float]] = _on_the_line
    scale: str = ""
    guess: Callable[[Array, Array], float] = field(default=lambda y, offset: np.std(y - offset))


def _ordinal(eta: Node, cutpoints: Node, link: str) -> Any:
    return (dist.OrderedProbit if link == "probit" else dist.OrderedLogistic)(eta, cutpoints)


def _log_spread(y: Array, offset: Array) -> float:
    return np.std(np.log(y) - offset)


_IDENTITY, _LOG = {"identity": pg.asarray}, {"log": pg.exp}
_COUNT = "a whole number from 0", lambda y: (y >= 0) & (y % 1 == 0)
_POSITIVE = "a positive number", lambda y: y > 0, _in_logs

FAMILIES: Mapping[str, Family] = {
    "normal": Family(lambda mu, sigma: dist.Normal(mu, sigma), _IDENTITY, scale="sigma"),
    "student": Family(lambda mu, sigma, nu: dist.StudentT(nu, mu, sigma), _IDENTITY, scale="sigma"),
    "bernoulli": Family(
        dist.Bernoulli, _BINARY_LINKS, "0 or 1", lambda y: (y == 0) | (y == 1), _in_logits
    ),
    "binomial": Family(
        lambda p, trials: dist.Binomial(trials, p), _BINARY_LINKS, *_COUNT, _in_logits
    ),
    "poisson": Family(dist.Poisson, _LOG, *_COUNT, _as_rates),
    "negative_binomial": Family(
        lambda mu, shape: dist.NegativeBinomial2(mu, shape),
        _LOG,
        *_COUNT,
        _as_rates,
        "shape",
        lambda y, offset: 3.0,
    ),
    "gamma": Family(
        lambda mu, shape: dist.Gamma(shape, shape / mu),
        _LOG,
        *_POSITIVE,
        "shape",
        lambda y, offset: 1 / _log_spread(y, offset) + _log_spread(y, offset) ** -2,
    ),
    "beta": Family(
        lambda mu, phi: dist.Beta(mu * phi, (1 - mu) * phi),
        {"logit": pg.sigmoid},
        "a number strictly between 0 and 1",
        lambda y: (y > 0) & (y < 1),
        _in_logits,
        "phi",
        lambda y, offset: y.mean() * (1 - y.mean()) / y.var(),
    ),
    "ordinal": Family(
        _ordinal,
        {"logit": pg.asarray, "probit": pg.asarray},
        "a whole number or an ordered category",
        lambda y: y % 1 == 0,
        lambda y, offset: (-offset.mean(), 1),
    ),
    "weibull": Family(
        lambda scale, shape: dist.Weibull(scale, shape),
        _LOG,
        *_POSITIVE,
        "shape",
        lambda y, offset: np.pi / np.sqrt(6) / _log_spread(y, offset),
    ),
    "lognormal": Family(
        lambda mu, sigma: dist.LogNormal(mu, sigma),
        {"log": pg.asarray},
        *_POSITIVE,
        "sigma",
        _log_spread,
    ),
}
