"""Counts of successes: Bernoulli, binomial, beta-binomial and hypergeometric."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.random import Keys
from probgraph.core.special.expansions import MAX_TERMS, iterative_op, series
from probgraph.core.special.incomplete import log_beta_tails
from probgraph.core.special.stirling import log_beta_density, log_choose, log_rising_ratio
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, exactly_one
from probgraph.distributions.base.parameters import Parameter, Requirement, at_most
from probgraph.distributions.constraints import (
    Constraint,
    extended_real,
    integer_interval,
    nonnegative_integer,
    positive,
    unit_interval,
)
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import is_moderate, known_moderate
from probgraph.distributions.numerics.tails import from_smaller


def count_times(count: Node, log_x: Node) -> Node:
    """count * log_x, where a count of zero gives zero and no gradient, even at log 0."""
    return pg.where(count == 0, 0, count * log_x)


class BernoulliTrials(Distribution):
    """The base of families whose probability of success is given as `probs` or as `logits`."""

    probs = Parameter(unit_interval, None)
    logits = Parameter(extended_real, None)

    def _relations(self) -> Iterator[Requirement]:
        exactly_one(self, "probs", "logits")
        return iter(())

    @property
    def _trial_entropy(self) -> Node:
        (p, q), (log_p, log_q) = outcome_probs(self), outcome_log_probs(self)
        return -count_times(p, log_p) - count_times(q, log_q)

    def _log_sequence(self, successes: Node, failures: Node) -> Node:
        """The log probability of one sequence of outcomes."""
        if self.logits is None:
            log_p, log_q = outcome_log_probs(self)
            return count_times(successes, log_p) + count_times(failures, log_q)
        # In terms of the rarer outcome, so that one softplus serves and nothing cancels.
        likely = self.logits > 0
        odds, rare = (
            pg.where(likely, -self.logits, self.logits),
            pg.where(likely, failures, successes),
        )
        return count_times(rare, odds) - (successes + failures) * pg.special.softplus(odds)


class Bernoulli(BernoulliTrials):
    """1 with probability `probs`, and otherwise 0.

    Args:
        probs: The probability of success.
        logits: Its log odds. Give exactly one of the two.
    """

    support = constraints.boolean

    def _log_prob(self, x: Node) -> Node:
        if self.logits is None:
            return pg.where(x == 1, *outcome_log_probs(self))
        return -pg.special.softplus((1 - 2 * x) * self.logits)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return variates.uniform(rng, shape) < outcome_probs(self)[0]

    def _mean(self) -> Node:
        return outcome_probs(self)[0]

    def _variance(self) -> Node:
        return pg.multiply(*outcome_probs(self))

    def _log_tails(self, x: Node) -> Pair:
        return outcome_log_probs(self)[::-1]

    def _entropy(self) -> Node:
        return self._trial_entropy


class Binomial(BernoulliTrials):
    """P(k) = C(n, k) p^k (1 - p)^(n - k), with n the total count.

    Args:
        total_count: The number of trials.
        probs: The probability of success.
        logits: Its log odds. Give exactly one of the two.
    """

    total_count = Parameter(constraints.nonnegative_integer, 1)
    probs = Parameter(unit_interval, None)
    logits = Parameter(extended_real, None)

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self.total_count)

    def _log_prob(self, x: Node) -> Node:
        n, (p, q) = self.total_count, outcome_probs(self)
        textbook = log_choose(n, x) + self._log_sequence(x, n - x)
        a, b = x + 1, n - x + 1
        saddle = log_beta_density(a, b, *outcome_log_probs(self), b * p - a * q) - pg.log1p(n)
        return pg.where(is_moderate(pg.minimum(x, n - x), p), textbook, saddle)

    def _log_tails(self, x: Node) -> Pair:
        n, (log_p, log_q) = self.total_count, outcome_log_probs(self)
        upper, lower = log_beta_tails(x + 1, n - x, *outcome_probs(self), (log_p, log_q))
        # A tail of one term keeps its gradient where the probability is 0 or 1.
        return pg.where(x == 0, n * log_q, lower), pg.where(x == n - 1, n * log_p, upper)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return variates.successes(rng, self.total_count, *outcome_probs(self), shape)

    def _mean(self) -> Node:
        return self.total_count * outcome_probs(self)[0]

    def _variance(self) -> Node:
        return self._mean() * outcome_probs(self)[1]


class BetaBinomial(Distribution):
    """Binomial(total_count, p), for p ~ Beta(concentration1, concentration0).

    Args:
        concentration1, concentration0: The beta's positive weights of success and of failure.
        total_count: The number of trials.
    """

    concentration1 = Parameter(positive)
    concentration0 = Parameter(positive)
    total_count = Parameter(nonnegative_integer, 1)

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.total_count)

    def _log_prob(self, x: Node) -> Node:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        if known_moderate(n, a, b, x):
            # A binomial mass, times factors that tend to 1 as the concentrations grow.
            spread = (
                log_rising_ratio(a, x) + log_rising_ratio(b, n - x) - log_rising_ratio(a + b, n)
            )
            return log_choose(n, x) - x * pg.log1p(b / a) - (n - x) * pg.log1p(a / b) + spread
        # Likelihood times prior over posterior, at any p. At the posterior mean nothing cancels.
        wins, losses = a + x, b + (n - x)
        logs = -pg.log1p(losses / wins), -pg.log1p(wins / losses)
        excess = (b * x - a * (n - x)) / (wins + losses)
        tilt = (wins - losses) / (wins + losses)
        likelihood = log_beta_density(x + 1, n - x + 1, *logs, tilt - excess) - pg.log1p(n)
        posterior = log_beta_density(wins, losses, *logs, pg.zeros_like(excess))
        return likelihood + log_beta_density(a, b, *logs, excess) - posterior

    def _log_tails(self, x: Node) -> Pair:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        total = iterative_op(_beta_binomial_sum, 4)
        return _tails_from_sums(self, x, n, total(x, n, a, b), total(n - x - 1, n, b, a))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        a, b = map(pg.stop_gradient, (self.concentration1, self.concentration0))
        logit = variates.logit_beta(rng, a, b, shape)
        return variates.successes(
            rng, self.total_count, pg.sigmoid(logit), pg.sigmoid(-logit), shape
        )

    def _mean(self) -> Node:
        return self.total_count * self.concentration1 / (self.concentration1 + self.concentration0)

    def _variance(self) -> Node:
        total = self.concentration1 + self.concentration0
        return (
            self._mean() * (self.concentration0 / total) * (total + self.total_count) / (total + 1)
        )


class HyperGeometric(Distribution):
    """The successes among `n` items taken without replacement from `N`, of which `k` succeed.

    Args:
        N: The size of the population.
        k: The number of successes in it.
        n: The size of the sample.
    """

    N = Parameter(nonnegative_integer)
    k = Parameter(nonnegative_integer)
    n = Parameter(nonnegative_integer)

    @property
    def support(self) -> Constraint:
        return integer_interval(pg.maximum(self.n + self.k - self.N, 0), pg.minimum(self.k, self.n))

    def _relations(self) -> Iterator[Requirement]:
        yield at_most(k=self.k, N=self.N)
        yield at_most(n=self.n, N=self.N)

    def _log_prob(self, x: Node) -> Node:
        # Two binomials given their sum, at any probability. At about n / N nothing cancels.
        logits = pg.log((self.n + 0.5) / (self.N - self.n + 0.5))
        good, bad, both = (Binomial(m, logits=logits) for m in (self.k, self.N - self.k, self.N))
        return good._log_prob(x) + bad._log_prob(self.n - x) - both._log_prob(self.n)

    def _log_tails(self, x: Node) -> Pair:
        good, bad, n, total = self.k, self.N - self.k, self.n, iterative_op(_hypergeometric_sum, 4)
        return _tails_from_sums(self, x, n, total(x, n, good, bad), total(n - x - 1, n, bad, good))

    def _mean(self) -> Node:
        return self.n * self.k / pg.maximum(self.N, 1)

    def _variance(self) -> Node:
        share = (self.N - self.k) / pg.maximum(self.N, 1)
        return self._mean() * share * (self.N - self.n) / pg.maximum(self.N - 1, 1)


def _tails_from_sums(family: Distribution, x: Node, n: Node, below: Node, above: Node) -> Pair:
    """The log tails, given each as a multiple of its first mass."""
    tails = from_smaller(
        family._log_prob(x) + pg.log(below), family._log_prob(x + 1) + pg.log(above)
    )
    unfinished = (
        pg.isnan(tails[0])
        & (n > MAX_TERMS)
        & family.support.contains(x)
        & family.support.contains(x + 1)
    )
    message = f"a tail of {type(family).__name__} would need more than {MAX_TERMS} terms"
    return require(tails[0], ~pg.any(unfinished), message), require(
        tails[1], ~pg.any(unfinished), message
    )


def _beta_binomial_sum(x: Any, n: Any, a: Any, b: Any) -> Any:
    """P(X <= x) / P(X = x)."""

    def ratio(i: Any) -> Any:
        wins, losses = x - i, n - x + i
        step = (wins + 1) / (wins + a) * ((losses - 1 + b) / losses)
        return jnp.where((wins >= 0) & (x <= n), step, 0)

    return series(ratio, x)


def _hypergeometric_sum(x: Any, n: Any, good: Any, bad: Any) -> Any:
    """P(X <= x) / P(X = x)."""

    def ratio(i: Any) -> Any:
        wins, losses = x - i, n - x + i
        step = (wins + 1) / (good - wins) * ((bad - losses + 1) / losses)
        return jnp.where((wins >= 0) & (losses <= bad) & (x <= jnp.minimum(n, good)), step, 0)

    return series(ratio, x)


def outcome_probs(d: BernoulliTrials) -> Pair:
    """The probabilities of success and of failure."""
    if d.logits is None:
        return d.probs, 1 - d.probs
    return pg.sigmoid(d.logits), pg.sigmoid(-d.logits)


def outcome_log_probs(d: BernoulliTrials) -> Pair:
    """The log probabilities of success and of failure."""
    if d.logits is None:
        return pg.log(d.probs), pg.log1p(-d.probs)
    return pg.special.log_expit(d.logits), pg.special.log_expit(-d.logits)
