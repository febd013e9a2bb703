"""The asymmetric Laplace distribution, which is the likelihood of quantile regression."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.special import log1mexp
from probgraph.distributions.base.distribution import Pair
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.constraints import open_unit_interval, positive, real
from probgraph.distributions.continuous.location_scale import LocationScale
from probgraph.distributions.numerics.tails import hazard


class AsymmetricLaplace(LocationScale):
    """p(z) ∝ exp(z / κ) below 0 and exp(-κ z) above, with z = (x - loc) / scale.

    Args:
        loc: The mode.
        scale: The scale, which is positive.
        asymmetry: κ > 0. The mass below the mode is κ² / (1 + κ²).
    """

    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)
    asymmetry = Parameter(positive, 1.0)

    @property
    def _rates(self) -> Pair:
        """The rates at which the standard density falls, to the left and to the right."""
        return 1 / self.asymmetry, self.asymmetry

    @property
    def _log_shares(self) -> Pair:
        """The log masses below the mode and above it."""
        left, right = self._rates
        return -pg.log1p(left / right), -pg.log1p(right / left)

    def _standard_log_prob(self, z: Node) -> Node:
        left, right = self._rates
        return pg.where(z < 0, left, -right) * z - pg.log(1 / left + 1 / right)

    def _standard_log_tails(self, z: Node) -> Pair:
        (left, right), (below, above) = self._rates, self._log_shares
        beyond = pg.where(z < 0, below + left * z, above - right * z)
        within = log1mexp(beyond)
        return pg.where(z < 0, beyond, within), pg.where(z < 0, within, beyond)

    def _standard_quantile(self, lower: Node, upper: Node) -> Node:
        (left, right), (below, above) = self._rates, self._log_shares
        on_left = -(hazard(upper, lower) + below) / left
        return pg.where(on_left < 0, on_left, (hazard(lower, upper) + above) / right)

    def _standard_moments(self) -> Pair:
        left, right = (1 / rate for rate in self._rates)
        return right - left, pg.square(left) + pg.square(right)

    def _standard_entropy(self) -> Node:
        left, right = self._rates
        return 1 + pg.log(1 / left + 1 / right)

    def _typical_range(self) -> Pair:
        left, right = self._rates
        return self.loc - self.scale / left, self.loc + self.scale / right


class AsymmetricLaplaceQuantile(AsymmetricLaplace):
    """p(z) = q (1 - q) exp(-z (q - [z < 0])), with z = (x - loc) / scale (Yu and Moyeed 2001).

    Args:
        loc: The mode, which is also the quantile q.
        scale: The scale, which is positive.
        quantile: q, the mass below the mode, strictly between 0 and 1.
    """

    loc = Parameter(real, 0.0)
    scale = Parameter(positive, 1.0)
    quantile = Parameter(open_unit_interval, 0.5)

    @property
    def _rates(self) -> Pair:
        return 1 - self.quantile, self.quantile
