"""Counts with no upper limit: Poisson, negative binomial and geometric."""

from __future__ import annotations

import math
from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.core.rewrites.phases import stabilise
from probgraph.core.special.incomplete import log_beta_tails, log_gamma_tails
from probgraph.core.special.stirling import log_beta_density, log_gamma_density, log_rising_ratio
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, exactly_one
from probgraph.distributions.base.parameters import MeanParameter, Parameter, Requirement
from probgraph.distributions.constraints import (
    nonnegative,
    nonnegative_integer,
    positive,
    real,
    unit_interval,
)
from probgraph.distributions.discrete.binomial import (
    BernoulliTrials,
    count_times,
    outcome_log_probs,
    outcome_probs,
)
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import is_moderate
from probgraph.distributions.numerics.tails import from_hazard, log_hazard


class Poisson(Distribution):
    """P(k) = rate^k exp(-rate) / k!.

    Args:
        rate: The mean, which may be 0.
    """

    rate = Parameter(nonnegative)
    support = nonnegative_integer

    def _log_prob(self, x: Node) -> Node:
        log_rate = pg.log(self.rate)
        textbook = count_times(x, log_rate) - self.rate - pg.special.gammaln(x + 1)
        saddle = log_gamma_density(x + 1, 0.0, log_rate, self.rate - x - 1)
        return pg.where(is_moderate(x, self.rate), textbook, saddle)

    def _log_tails(self, x: Node) -> Pair:
        upper, lower = log_gamma_tails(x + 1, self.rate)
        return pg.where(x == 0, -self.rate, lower), upper  # which keeps the gradient at a rate of 0

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return variates.poisson(rng, self.rate, shape)

    def _mean(self) -> Node:
        return self.rate

    _variance = _mean


class NegativeBinomial2(Distribution):
    """Counts with the given mean, and variance mean + mean² / concentration.

    Args:
        mean: The mean, which may be 0.
        concentration: Positive. The larger it is, the closer the counts are to Poisson.
    """

    mean = MeanParameter(nonnegative)
    concentration = Parameter(positive)
    support = nonnegative_integer

    def _log_prob(self, x: Node) -> Node:
        mean, phi = self._mean(), self.concentration
        log_p = -pg.log1p(mean / phi)
        # A Poisson mass, times factors that tend to 1 as the concentration grows.
        textbook = (
            log_rising_ratio(phi, x)
            + count_times(x, pg.log(mean))
            + (x + phi) * log_p
            - pg.special.gammaln(x + 1)
        )
        excess = (x + 1 - mean) * (phi / (phi + mean))
        beta = log_beta_density(phi, x + 1, log_p, -pg.log1p(phi / mean), excess)
        return pg.where(is_moderate(x, mean, phi), textbook, beta + log_p - pg.log(phi + x))

    def _log_tails(self, x: Node) -> Pair:
        mean, phi = self._mean(), self.concentration
        logs = -pg.log1p(mean / phi), -pg.log1p(phi / mean)
        lower, upper = log_beta_tails(phi, x + 1, phi / (phi + mean), mean / (phi + mean), logs)
        return pg.where(
            x == 0, phi * logs[0], lower
        ), upper  # which keeps the gradient at a mean of 0

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        phi = pg.stop_gradient(self.concentration)
        factor = pg.exp(variates.log_gamma(rng, phi, shape)) / phi
        return variates.poisson(rng, self._mean() * factor, shape)

    def _mean(self) -> Node:
        return self.parameters["mean"]

    def _variance(self) -> Node:
        return self._mean() * (1 + self._mean() / self.concentration)


class GammaPoisson(NegativeBinomial2):
    """Poisson(λ), for λ ~ Gamma(concentration, rate): a negative binomial.

    Args:
        concentration: The shape of the gamma, which is positive.
        rate: Its rate. The mean is concentration / rate.
    """

    concentration = Parameter(positive)
    rate = Parameter(positive, 1.0)
    mean = Distribution.mean  # type: ignore[assignment]

    def _mean(self) -> Node:
        return self.concentration / self.rate


class NegativeBinomial(NegativeBinomial2):
    """The successes before the n-th failure: P(k) = C(k + n - 1, k) p^k (1 - p)^n.

    This is NumPyro's convention. SciPy and NumPy count the failures, so their p is 1 - probs.

    Args:
        total_count: n, which is positive and need not be whole.
        probs: The probability of success, which is below 1.
        logits: Its log odds. Give exactly one of the two.
    """

    total_count = Parameter(positive)
    probs = Parameter(unit_interval, None)
    logits = Parameter(real, None)
    mean = Distribution.mean  # type: ignore[assignment]

    @property
    def concentration(self) -> Node:  # type: ignore[override]
        return self.total_count

    def _relations(self) -> Iterator[Requirement]:
        exactly_one(self, "probs", "logits")
        if self.logits is None:
            (log_failure,) = stabilise([pg.log1p(-self.probs)])
            rule = "probs must be below 1"
            yield Requirement(log_failure > -math.inf, rule, {"probs": self.probs})

    def _mean(self) -> Node:
        if self.logits is None:  # in logs, 1 - probs keeps its digits if a link gave probs
            return self.total_count * self.probs * pg.exp(-pg.log1p(-self.probs))
        return self.total_count * pg.exp(self.logits)


class Geometric(BernoulliTrials):
    """The failures before the first success: P(k) = (1 - p)^k p.

    Args:
        probs: The probability of success.
        logits: Its log odds. Give exactly one of the two.
    """

    support = nonnegative_integer

    def _relations(self) -> Iterator[Requirement]:
        super()._relations()
        ((name, x),) = self.parameters.items()
        never = 0 if name == "probs" else -math.inf
        # In logs, a link such as ndtr(-40) is above 0 although it rounds to that.
        (in_logs,) = stabilise([pg.log(x) if name == "probs" else x])
        yield Requirement(in_logs > -math.inf, f"{name} must be above {never}", {name: x})

    def _log_prob(self, x: Node) -> Node:
        log_p, log_q = outcome_log_probs(self)
        return log_p + count_times(x, log_q)

    def _log_tails(self, x: Node) -> Pair:
        log_p, log_q = outcome_log_probs(self)
        rare, _ = from_hazard(pg.log1p(x) + log_hazard(log_p))
        lower = pg.where(log_p < log_q, rare, pg.special.log1mexp((x + 1) * log_q))
        # A certain success has no log q to differentiate.
        return pg.where(x == 0, log_p, pg.where(log_q == -math.inf, 0, lower)), (x + 1) * log_q

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return variates.geometric(rng, outcome_log_probs(self)[1], shape)

    def _mean(self) -> Node:
        p, q = outcome_probs(self)
        return q / p

    def _variance(self) -> Node:
        return self._mean() / outcome_probs(self)[0]

    def _entropy(self) -> Node:
        return self._trial_entropy / outcome_probs(self)[0]
