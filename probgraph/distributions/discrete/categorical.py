"""Choices of one category: categorical, ordinal and discrete uniform."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import log1mexp, log_expit, log_ndtr
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, exactly_one
from probgraph.distributions.base.parameters import Parameter, Requirement, at_most
from probgraph.distributions.constraints import Constraint, integer, integer_interval
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.tails import from_smaller, log_normal_mass, reverse_cumsum


def exact_log_softmax(logits: Node) -> Node:
    """log softmax(logits), which keeps its digits for a category that is all but certain."""
    shifted = logits - pg.stop_gradient(pg.max(logits, -1, keepdims=True))
    is_top = pg.astype(shifted == 0, logits.dtype)
    others = pg.sum(pg.exp(shifted) - is_top, -1) + (pg.sum(is_top, -1) - 1)
    return shifted - pg.log1p(others)[..., None]


class CategoryProbs(Distribution):
    """The base of families with a probability for each category, given as `probs` or `logits`."""

    probs = Parameter(constraints.simplex, None)
    logits = Parameter(constraints.logit_vector, None)

    def _recompute(self) -> None:
        exactly_one(self, "probs", "logits")
        super()._recompute()

    @property
    def _category_probs(self) -> Node:
        return self.probs if self.logits is None else pg.exp(self._category_log_probs)

    @property
    def _category_log_probs(self) -> Node:
        return pg.log(self.probs) if self.logits is None else exact_log_softmax(self.logits)

    @property
    def _count(self) -> Any:
        return (self.probs if self.logits is None else self.logits).shape[-1]


class CategoricalBase(Distribution):
    """The base of families that draw one category, from the probabilities of all of them."""

    @property
    def _category_probs(self) -> Node:
        return pg.exp(self._category_log_probs)

    @property
    def _category_log_probs(self) -> Node:
        raise NotImplementedError

    @property
    def _count(self) -> Any:
        raise NotImplementedError

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self._count - 1)

    def _mean(self) -> Node:
        return pg.sum(self._category_probs * pg.arange(self._count), -1)

    def _variance(self) -> Node:
        offsets = pg.arange(self._count) - self._mean()[..., None]
        return pg.sum(self._category_probs * pg.square(offsets), -1)

    def _entropy(self) -> Node:
        return -pg.sum(
            pg.where(self._category_probs == 0, 0, self._category_probs * self._category_log_probs),
            -1,
        )

    def _quantile(self, lower: Node, upper: Node) -> Node:
        from_below = pg.sum(pg.cumsum(self._category_probs[..., :-1], -1) < lower[..., None], -1)
        from_above = pg.sum(reverse_cumsum(self._category_probs[..., 1:]) > upper[..., None], -1)
        return pg.astype(pg.where(lower <= upper, from_below, from_above), lower.dtype)


class Categorical(CategoryProbs, CategoricalBase):
    """P(k) = probs[k], or softmax(logits)[k]. A logit of -inf rules its category out.

    Args:
        probs: The probability of each category, along the last axis.
        logits: Their logs, up to a constant. Give exactly one of the two.
    """

    def _log_prob(self, x: Node) -> Node:
        if self.logits is None:  # picked first, so that a zero elsewhere spoils no gradient
            return pg.log(_pick(self.probs, x))
        return _pick(self._category_log_probs, x)

    def _log_tails(self, x: Node) -> Pair:
        reached = pg.arange(self._count) <= x[..., None]
        below, above = self._log_mass(reached), self._log_mass(~reached)
        is_low = below < above
        # From the mass itself, the other tail keeps its gradient where that mass is zero.
        rest = pg.log1p(-self._mass(reached == is_low[..., None]))
        return pg.where(is_low, below, rest), pg.where(is_low, rest, above)

    def _mass(self, among: Node) -> Node:
        return pg.sum(pg.where(among, self._category_probs, 0), -1)

    def _log_mass(self, among: Node) -> Node:
        if self.logits is None:
            return pg.log(self._mass(among))
        return pg.logsumexp(pg.where(among, self._category_log_probs, -math.inf), -1)


class Ordinal(CategoricalBase):
    """The base of families that report between which cutpoints `predictor` plus noise falls."""

    predictor = Parameter(constraints.real)
    cutpoints = Parameter(constraints.ordered_vector)

    @property
    def probs(self) -> Node:
        """The probability of each category, along a last axis after those of the batch."""
        return self._summary(self._category_probs, (self._count,))

    @property
    def _count(self) -> Any:
        return self.cutpoints.shape[-1] + 1

    @property
    def _edges(self) -> Pair:
        """The cutpoints below and above each category."""
        end = pg.full((*self.cutpoints.shape[:-1], 1), math.inf, self.cutpoints.dtype)
        return pg.concatenate([-end, self.cutpoints], -1), pg.concatenate([self.cutpoints, end], -1)


class OrderedLogistic(Ordinal):
    """P(X <= k) = sigmoid(cutpoints[k] - predictor), so that K - 1 cutpoints give K categories.

    Args:
        predictor: The position on the latent scale. A larger one favours later categories.
        cutpoints: The increasing boundaries between the categories, along the last axis.
    """

    @property
    def _category_log_probs(self) -> Node:
        low, high = self._edges
        return _log_between(self.predictor[..., None], low, high) + log1mexp(low - high)

    def _log_prob(self, x: Node) -> Node:
        low, high = self._edges
        log_width = _pick(log1mexp(low - high), x)
        return _log_between(self.predictor, _pick(low, x), _pick(high, x)) + log_width

    def _log_tails(self, x: Node) -> Pair:
        margin = _pick(self._edges[1], x) - self.predictor
        return log_expit(margin), log_expit(-margin)


class OrderedProbit(Ordinal):
    """P(X <= k) = Φ(cutpoints[k] - predictor), so that K - 1 cutpoints give K categories.

    Args:
        predictor: The mean of a latent normal of scale 1. A larger one favours later categories.
        cutpoints: The increasing boundaries between the categories, along the last axis.
    """

    @property
    def _category_log_probs(self) -> Node:
        return log_normal_mass(self.predictor[..., None], *self._edges)

    def _log_prob(self, x: Node) -> Node:
        low, high = self._edges
        return log_normal_mass(self.predictor, _pick(low, x), _pick(high, x))

    def _log_tails(self, x: Node) -> Pair:
        margin = _pick(self._edges[1], x) - self.predictor
        return log_ndtr(margin), log_ndtr(-margin)


def category_log_probs(distribution: CategoricalBase | CategoryProbs) -> Node:
    """The log probability of each category, along the last axis."""
    return distribution._category_log_probs


class DiscreteUniform(Distribution):
    """Each whole number from `low` to `high`, both included, is equally likely.

    Args:
        low, high: The least and the greatest value.
    """

    low = Parameter(integer, 0)
    high = Parameter(integer, 1)

    @property
    def support(self) -> Constraint:
        return integer_interval(self.low, self.high)

    def _relations(self) -> Iterator[Requirement]:
        yield at_most(low=self.low, high=self.high)

    @property
    def _count(self) -> Node:
        return self.high - self.low + 1

    def _log_prob(self, x: Node) -> Node:
        return -pg.log(self._count)

    def _log_tails(self, x: Node) -> Pair:
        lower, upper = (x - self.low + 1) / self._count, (self.high - x) / self._count
        return from_smaller(pg.log(lower), pg.log(upper))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return variates.between(rng, self.low, self.high, shape)

    def _mean(self) -> Node:
        return (self.low + self.high) / 2

    def _variance(self) -> Node:
        return (pg.square(self._count) - 1) / 12

    def _entropy(self) -> Node:
        return pg.log(self._count)


def _log_between(predictor: Node, low: Node, high: Node) -> Node:
    """sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)): the first two, in logs."""
    return log_expit(high - predictor) + log_expit(predictor - low)


def _pick(table: Node, x: Node) -> Node:
    """table[..., x], with broadcasting. The caller masks an x that is out of range."""
    index = pg.astype(pg.where((x >= 0) & (x < table.shape[-1]), x, 0), "int64")
    if table.ndim == 1:
        return table[index]
    rank = max(table.ndim, index.ndim + 1)
    table, index = (pg.expand_dims(a, range(rank - a.ndim)) for a in (table, index[..., None]))
    return pg.take_along_axis(table, index, -1)[..., 0]
