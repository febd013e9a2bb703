"""Vectors with a fixed sum: Dirichlet, multinomial and Dirichlet-multinomial.

At large sizes each density is a product of independent gamma or Poisson densities in their
saddle-point form, divided by the density of their sum.
"""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import gammaln, times_log
from probgraph.core.special.stirling import (
    digamma_excess,
    log_gamma_density,
    log_peak,
    log_rising_ratio,
)
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Distribution, Pair, Shape
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.bijectors import StickBreaking
from probgraph.distributions.constraints import Constraint
from probgraph.distributions.discrete.binomial import count_times
from probgraph.distributions.discrete.categorical import CategoryProbs, exact_log_softmax
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import as_count, is_moderate
from probgraph.distributions.numerics.tails import reverse_cumsum

_POSITIVE_VECTOR = constraints.independent(constraints.positive, 1)


class Dirichlet(Distribution):
    """p(x) = Γ(Σ a) ∏ x[i]^(a[i] - 1) / Γ(a[i]), with a the concentration.

    Args:
        concentration: A positive weight for each entry, along the last axis.
    """

    concentration = Parameter(_POSITIVE_VECTOR)
    support = constraints.simplex

    def _event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    def _log_prob(self, x: Node) -> Node:
        a, total = self.concentration, pg.sum(self.concentration, -1)
        textbook = pg.sum(times_log(a - 1, pg.log(x)), -1) + gammaln(total) - pg.sum(gammaln(a), -1)
        return pg.where(is_moderate(total, x), textbook, _dirichlet_saddle(a, x))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return _draw_probs(rng, self.concentration, shape)

    def _mean(self) -> Node:
        return _normalise(self.concentration)

    def _variance(self) -> Node:
        return _bernoulli_variance(self._mean()) / (_total(self.concentration) + 1)

    def _entropy(self) -> Node:
        a, total = self.concentration, _total(self.concentration)
        excess = digamma_excess(a) - digamma_excess(total)
        terms = pg.log(a / total) - log_peak(a) - (a - 1) * excess
        return pg.sum(terms, -1) + log_peak(total[..., 0])

    def _typical_range(self) -> Pair:
        a, sticks = self.concentration, StickBreaking()
        centre = sticks.inverse(self._mean())
        reach = pg.minimum(pg.sqrt(1 / a[..., :-1] + 1 / reverse_cumsum(a[..., 1:])), 1)
        return sticks.forward(centre - reach), sticks.forward(centre + reach)


class Multinomial(CategoryProbs):
    """P(x) = n! ∏ p[i]^x[i] / x[i]!, with n the total count and p = probs or softmax(logits).

    Args:
        total_count: The number of trials.
        probs: The probability of each category, along the last axis.
        logits: Their logs, up to a constant. Give exactly one of the two.
    """

    total_count = Parameter(constraints.nonnegative_integer, 1)
    probs = Parameter(constraints.simplex, None)
    logits = Parameter(constraints.logit_vector, None)

    @property
    def support(self) -> Constraint:
        return constraints.multinomial(self.total_count)

    def _event_shape(self) -> Shape:
        return (self._count,)

    def _log_prob(self, x: Node) -> Node:
        n, p, log_p = self.total_count, self._category_probs, self._category_log_probs
        textbook = _log_orderings(n, x) + pg.sum(count_times(x, log_p), -1)
        return pg.where(is_moderate(n, p), textbook, _multinomial_saddle(n, p, log_p, x))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return _draw_counts(rng, self.total_count, self._category_probs, shape)

    def _mean(self) -> Node:
        return self.total_count[..., None] * self._category_probs

    def _variance(self) -> Node:
        return self.total_count[..., None] * _bernoulli_variance(self._category_probs)


class DirichletMultinomial(Distribution):
    """Multinomial counts whose probabilities are drawn from Dirichlet(concentration).

    Args:
        concentration: A positive weight for each category, along the last axis.
        total_count: The number of trials.
    """

    concentration = Parameter(_POSITIVE_VECTOR)
    total_count = Parameter(constraints.nonnegative_integer, 1)

    @property
    def support(self) -> Constraint:
        return constraints.multinomial(self.total_count)

    def _event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    def _log_prob(self, x: Node) -> Node:
        a, n = self.concentration, self.total_count
        # A multinomial mass, times factors that tend to 1 as the concentration grows.
        terms = x * pg.log(_normalise(a)) + log_rising_ratio(a, x)
        textbook = _log_orderings(n, x) + pg.sum(terms, -1) - log_rising_ratio(pg.sum(a, -1), n)
        # Bayes' rule holds at any p. At the posterior mean, no large terms cancel.
        p = _normalise(a + x)
        prior_odds = _dirichlet_saddle(a, p) - _dirichlet_saddle(a + x, p)
        saddle = _multinomial_saddle(n, p, pg.log(p), x) + prior_odds
        return pg.where(is_moderate(n, a), textbook, saddle)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        probs = _draw_probs(rng, self.concentration, shape)
        return _draw_counts(rng, self.total_count, probs, shape)

    def _mean(self) -> Node:
        return self.total_count[..., None] * _normalise(self.concentration)

    def _variance(self) -> Node:
        n, total = self.total_count[..., None], _total(self.concentration)
        return n * _bernoulli_variance(_normalise(self.concentration)) * ((n + total) / (1 + total))


def _total(x: Node) -> Node:
    return pg.sum(x, -1, keepdims=True)


def _normalise(x: Node) -> Node:
    return x / _total(x)


def _bernoulli_variance(p: Node) -> Node:
    """p (1 - p), where for a p near 1 the second factor is the sum of the other entries."""
    return p * pg.where(p > 0.75, _total(pg.where(p > 0.75, 0, p)), 1 - p)


def _log_orderings(n: Node, x: Node) -> Node:
    return _log_factorial(n) - pg.sum(_log_factorial(x), -1)


def _log_factorial(k: Node) -> Node:
    """Exact at 0 and 1, where XLA's error would add up over the many empty categories."""
    return pg.where(k < 2, 0, gammaln(k + 1))


def _dirichlet_saddle(a: Node, x: Node) -> Node:
    total = _total(a)
    gammas = log_gamma_density(a, pg.log(total), pg.log(x), total * x - a)
    return pg.sum(gammas, -1) - log_peak(total[..., 0])


def _multinomial_saddle(n: Node, p: Node, log_p: Node, x: Node) -> Node:
    size = n[..., None]
    poissons = log_gamma_density(x + 1, 0.0, pg.log(size) + log_p, size * p - x - 1)
    return pg.sum(poissons, -1) - (log_peak(n) - pg.log(n))


def _draw_probs(rng: Keys, concentration: Node, shape: Shape) -> Node:
    size = (*shape, concentration.shape[-1])
    return pg.exp(
        exact_log_softmax(variates.log_gamma(rng, concentration, size, concentration.dtype))
    )


def _draw_counts(rng: Keys, total: Node, probs: Node, shape: Shape) -> Node:
    """A multinomial draw as a chain of binomials, whose cost hardly depends on the total."""

    def take(left: Node, probability: Node) -> Pair:
        count = variates.binomial(rng, left, probability, shape)
        return left - count, count

    probabilities = pg.where(probs > 0, pg.minimum(probs / reverse_cumsum(probs), 1), 0)
    _, counts = pg.loop(take, pg.full(shape, as_count(total)), pg.moveaxis(probabilities, -1, 0))
    return pg.moveaxis(counts, 0, -1)
