"""The families of `glm`: their distributions, links, and the scales of their default priors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node

Array = np.ndarray


def success_probability(eta: Node, link: str) -> Node:
    if link == "cloglog":
        return -pg.expm1(-pg.exp(eta))
    return pg.special.ndtr(eta) if link == "probit" else pg.sigmoid(eta)


def _binary(eta: Node, link: str, trials: Node | None = None) -> dist.Distribution:
    given = {"logits": eta} if link == "logit" else {"probs": success_probability(eta, link)}
    return dist.Bernoulli(**given) if trials is None else dist.Binomial(trials, **given)


def _ordinal(eta: Node, link: str, cutpoints: Node) -> dist.Distribution:
    return (dist.OrderedProbit if link == "probit" else dist.OrderedLogistic)(eta, cutpoints)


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
        distribution: The outcome's, given η and by name the rest, with any choice of link.
        links: The names of its links, the default first.
        values: The values that the outcome may take, in words.
        allows: Which values are among those.
        locate: A typical η less the offset, and its spread, from the outcome and the offset.
        scale: The name of its positive parameter, if it has one.
        guess: A rough value of that parameter, from the outcome and the offset.
    """

    distribution: Callable[..., dist.Distribution]
    links: tuple[str, ...] = ("identity",)
    values: str = "a finite number"
    allows: Callable[[Array], Array] = np.isfinite
    locate: Callable[[Array, Array], tuple[float, float]] = _on_the_line
    scale: str = ""
    guess: Callable[[Array, Array], float] = lambda y, offset: np.std(y - offset)


def _log_spread(y: Array, offset: Array) -> float:
    return np.std(np.log(y) - offset)


_BINARY_LINKS = "logit", "probit", "cloglog"
_WHOLE = "a whole number from 0", lambda y: (y >= 0) & (y % 1 == 0)
_COUNT = ("log",), *_WHOLE, _as_rates
_POSITIVE = ("log",), "a positive number", lambda y: y > 0, _in_logs

FAMILIES: Mapping[str, Family] = {
    "normal": Family(lambda eta, sigma: dist.Normal(eta, sigma), scale="sigma"),
    "student": Family(lambda eta, sigma, nu: dist.StudentT(nu, eta, sigma), scale="sigma"),
    "bernoulli": Family(_binary, _BINARY_LINKS, "0 or 1", lambda y: y == (y > 0), _in_logits),
    "binomial": Family(_binary, _BINARY_LINKS, *_WHOLE, _in_logits),
    "poisson": Family(lambda eta: dist.Poisson(pg.exp(eta)), *_COUNT),
    "negative_binomial": Family(
        lambda eta, shape: dist.NegativeBinomial2(pg.exp(eta), shape),
        *_COUNT,
        scale="shape",
        guess=lambda y, offset: 3.0,
    ),
    "gamma": Family(
        lambda eta, shape: dist.Gamma(shape, shape * pg.exp(-eta)),
        *_POSITIVE,
        scale="shape",
        guess=lambda y, offset: 1 / _log_spread(y, offset) + _log_spread(y, offset) ** -2,
    ),
    "beta": Family(
        lambda eta, phi: dist.Beta(pg.sigmoid(eta) * phi, pg.sigmoid(-eta) * phi),
        links=("logit",),
        values="a number strictly between 0 and 1",
        allows=lambda y: (y > 0) & (y < 1),
        locate=_in_logits,
        scale="phi",
        guess=lambda y, offset: y.mean() * (1 - y.mean()) / y.var(),
    ),
    "ordinal": Family(
        _ordinal,
        links=("logit", "probit"),
        values="a whole number or an ordered category",
        allows=lambda y: y % 1 == 0,
        locate=lambda y, offset: (-offset.mean(), 1),
    ),
    "weibull": Family(
        lambda eta, shape: dist.Weibull(pg.exp(eta), shape),
        *_POSITIVE,
        scale="shape",
        guess=lambda y, offset: np.pi / np.sqrt(6) / _log_spread(y, offset),
    ),
    "lognormal": Family(
        lambda eta, sigma: dist.LogNormal(eta, sigma), *_POSITIVE, "sigma", _log_spread
    ),
}


class Rating(dist.Distribution):
    """An ordinal distribution on the categories' own numbers, such as 1 to 5, and not on codes."""

    def __init__(self, codes: Any, categories: list[int]) -> None:
        self.base_dist, self._categories = codes, tuple(categories)
        super().__init__()

    def _parts(self) -> dict[str, Any]:
        return {"base_dist": self.base_dist}

    @property
    def support(self) -> Any:
        return dist.constraints.integer_interval(self._categories[0], self._categories[-1])

    def _log_prob(self, x: Node) -> Node:
        values = pg.asarray(self._categories)
        code = pg.sum(x[..., None] > values[:-1], -1)
        return pg.where(pg.equal(values[code], x), self.base_dist.log_prob(code), -np.inf)

    def _sample(self, rng: Any, shape: Any) -> Node:
        return pg.asarray(self._categories)[rng.draw(self.base_dist, shape)]

    def _mean(self) -> Node:
        return self.base_dist.probs @ np.array(self._categories, float)
