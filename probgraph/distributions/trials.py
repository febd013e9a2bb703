"""Families that count successes in independent trials."""

from __future__ import annotations

from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.incomplete import log_beta_tails
from probgraph.core.ops.noise import Keys
from probgraph.core.ops.stirling import log_beta_density, log_choose
from probgraph.distributions import constraints, variates
from probgraph.distributions.constraints import Constraint, extended_real, unit_interval
from probgraph.distributions.distribution import Distribution, Pair, Parameter, Shape, exactly_one
from probgraph.distributions.precision import is_moderate
from probgraph.distributions.validity import Requirement


def count_times(count: Node, log_x: Node) -> Node:
    """count * log_x, where a count of zero gives zero and no gradient, even at log 0."""
    return pg.where(count == 0, 0, count * log_x)


class Trials(Distribution):
    """The base of families whose chance of success is given as `probs` or as `logits`."""

    probs = Parameter(unit_interval, None)
    logits = Parameter(extended_real, None)

    def _relations(self) -> Iterator[Requirement]:
        exactly_one(self, "probs", "logits")
        return iter(())

    @property
    def _chances(self) -> Pair:
        """The probabilities of success and of failure."""
        if self.logits is None:
            return self.probs, 1 - self.probs
        return pg.sigmoid(self.logits), pg.sigmoid(-self.logits)

    @property
    def _log_chances(self) -> Pair:
        if self.logits is None:
            return pg.log(self.probs), pg.log1p(-self.probs)
        return pg.special.log_expit(self.logits), pg.special.log_expit(-self.logits)

    @property
    def _trial_entropy(self) -> Node:
        (p, q), (log_p, log_q) = self._chances, self._log_chances
        return -count_times(p, log_p) - count_times(q, log_q)

    def _log_sequence(self, successes: Node, failures: Node) -> Node:
        """The log probability of one sequence of outcomes."""
        if self.logits is None:
            log_p, log_q = self._log_chances
            return count_times(successes, log_p) + count_times(failures, log_q)
        # In terms of the rarer outcome, so that one softplus serves and nothing cancels.
        likely = self.logits > 0
        odds, rare = (
            pg.where(likely, -self.logits, self.logits),
            pg.where(likely, failures, successes),
        )
        return count_times(rare, odds) - (successes + failures) * pg.special.softplus(odds)


class Bernoulli(Trials):
    """1 with probability `probs`, and otherwise 0."""

    support = constraints.boolean

    def _log_prob(self, x: Node) -> Node:
        if self.logits is None:
            return pg.where(x == 1, *self._log_chances)
        return -pg.special.softplus((1 - 2 * x) * self.logits)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return variates.uniform(rng, shape) < self._chances[0]

    def _mean(self) -> Node:
        return self._chances[0]

    def _variance(self) -> Node:
        return pg.multiply(*self._chances)

    def _log_tails(self, x: Node) -> Pair:
        return self._log_chances[::-1]

    def _entropy(self) -> Node:
        return self._trial_entropy


class Binomial(Trials):
    """P(k) = C(n, k) p^k (1 - p)^(n - k), with n the total count."""

    total_count = Parameter(constraints.nonnegative_integer, 1)
    probs = Parameter(unit_interval, None)
    logits = Parameter(extended_real, None)

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self.total_count)

    def _log_prob(self, x: Node) -> Node:
        n, (p, q) = self.total_count, self._chances
        textbook = log_choose(n, x) + self._log_sequence(x, n - x)
        a, b = x + 1, n - x + 1
        saddle = log_beta_density(a, b, *self._log_chances, b * p - a * q) - pg.log1p(n)
        return pg.where(is_moderate(pg.minimum(x, n - x), p), textbook, saddle)

    def _log_tails(self, x: Node) -> Pair:
        n, (log_p, log_q) = self.total_count, self._log_chances
        upper, lower = log_beta_tails(x + 1, n - x, *self._chances, (log_p, log_q))
        # A tail of one term keeps its slope where the chance is 0 or 1.
        return pg.where(x == 0, n * log_q, lower), pg.where(x == n - 1, n * log_p, upper)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return variates.successes(rng, self.total_count, *self._chances, shape)

    def _mean(self) -> Node:
        return self.total_count * self._chances[0]

    def _variance(self) -> Node:
        return self._mean() * self._chances[1]
