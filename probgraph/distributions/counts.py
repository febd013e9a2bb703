"""Families of counts with no upper limit."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.stirling import log_beta_density, log_gamma_density, log_rising_ratio
from probgraph.distributions.constraints import nonnegative, nonnegative_integer, positive
from probgraph.distributions.distribution import Distribution, Parameter
from probgraph.distributions.precision import is_moderate
from probgraph.distributions.trials import count_times


class Poisson(Distribution):
    """P(k) = rate^k exp(-rate) / k!."""

    rate = Parameter(nonnegative)
    support = nonnegative_integer

    def _log_prob(self, x: Node) -> Node:
        log_rate = pg.log(self.rate)
        textbook = count_times(x, log_rate) - self.rate - pg.special.gammaln(x + 1)
        saddle = log_gamma_density(x + 1, 0.0, log_rate, self.rate - x - 1)
        return pg.where(is_moderate(x, self.rate), textbook, saddle)


class NegativeBinomial2(Distribution):
    """Counts with the given mean, and variance mean + mean² / concentration."""

    mean = Parameter(nonnegative)
    concentration = Parameter(positive)
    support = nonnegative_integer

    def _log_prob(self, x: Node) -> Node:
        mean, phi = self.mean, self.concentration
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
