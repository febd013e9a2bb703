"""Zero-inflated and hurdle distributions."""

from __future__ import annotations

import math
from collections.abc import Iterator

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import log_both
from probgraph.distributions import constraints
from probgraph.distributions.base.atoms import WithAtoms, atoms_of, has_atoms
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    Shape,
    draw_from,
    exactly_one,
    is_valid,
)
from probgraph.distributions.base.parameters import Parameter, Requirement
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.combinators.censored import CensoredLikelihood
from probgraph.distributions.combinators.truncated import TruncatedDistribution
from probgraph.distributions.constraints import Constraint, extended_real, hull, unit_interval
from probgraph.distributions.discrete.poisson import NegativeBinomial2, Poisson
from probgraph.distributions.numerics import variates


class ZeroInflatedDistribution(Combinator):
    """Zero with probability `gate`, and otherwise a draw from the base, which may be zero too.

    Args:
        base_dist: A univariate distribution.
        gate: The probability of an extra zero.
        gate_logits: Its log odds. Give exactly one of the two.
    """

    gate = Parameter(unit_interval, None, keyword_only=True)
    gate_logits = Parameter(extended_real, None, keyword_only=True)

    def __init__(
        self, base_dist: Distribution, *, gate: ArrayLike = None, gate_logits: ArrayLike = None
    ) -> None:
        self.base_dist = self._checked(base_dist, "base_dist", univariate=True)
        if isinstance(base_dist, CensoredLikelihood):
            raise ValueError("The zeros would escape the censoring. Add them first, then censor.")
        super().__init__(gate=gate, gate_logits=gate_logits)
        exactly_one(self, "gate", "gate_logits")

    def _runtime_checks(self) -> list[Node]:
        """An invalid base makes the whole distribution invalid, even at zero."""
        valid = is_valid(self.base_dist)
        return super()._runtime_checks() + [valid] * (not valid.is_constant)

    @property
    def _rest(self) -> Distribution:
        """What is drawn when the gate does not make it zero."""
        return self.base_dist

    @property
    def _log_gate_probs(self) -> Pair:
        """log(gate) and log(1 - gate)."""
        if "gate" in self.parameters:
            return pg.log(self.gate), pg.log1p(-self.gate)
        return -pg.softplus(-self.gate_logits), -pg.softplus(self.gate_logits)

    @property
    def support(self) -> Constraint:
        base, zero = self.base_dist.support, pg.constant(0.0)
        bounds = hull([base.bounds, (zero, zero)])
        if base.is_discrete:
            return constraints.integer_interval(*bounds)
        return WithAtoms(constraints.interval(*bounds), lambda x: (x == 0) | atoms_of(base, x))

    def _log_prob(self, x: Node) -> Node:
        rest, (gated, other) = self._rest, self._log_gate_probs
        drawn = rest.log_prob(x)
        own_zero = pg.where(atoms_of(rest.support, x), log_both(other, drawn), -math.inf)
        return pg.where(x == 0, pg.logaddexp(gated, own_zero), other + drawn)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        is_zero = pg.log(variates.uniform(rng, shape)) < self._log_gate_probs[0]
        return pg.where(is_zero, 0, draw_from(self._rest, rng, shape))

    def _log_tails(self, x: Node) -> Pair:
        rest, (gated, other) = self._rest, self._log_gate_probs
        return (
            pg.logaddexp(pg.where(x >= 0, gated, -math.inf), log_both(other, rest.log_cdf(x))),
            pg.logaddexp(pg.where(x < 0, gated, -math.inf), log_both(other, rest.log_sf(x))),
        )

    def _moment_factor(self) -> Node:
        """The factor by which each moment about zero differs from the base's."""
        return pg.exp(self._log_gate_probs[1])

    def _mean(self) -> Node:
        return self._moment_factor() * self.base_dist.mean

    def _variance(self) -> Node:
        share, base = self._moment_factor(), self.base_dist
        return share * (base.variance + (1 - share) * pg.square(base.mean))


class HurdleDistribution(ZeroInflatedDistribution):
    """Zero with probability `gate`, and otherwise a draw from the base given that it is not zero.

    Args:
        base_dist: A univariate distribution. A discrete one must have no negative values.
        gate: The probability of a zero.
        gate_logits: Its log odds. Give exactly one of the two.
    """

    def __init__(
        self, base_dist: Distribution, *, gate: ArrayLike = None, gate_logits: ArrayLike = None
    ) -> None:
        super().__init__(base_dist, gate=gate, gate_logits=gate_logits)
        support = base_dist.support
        if has_atoms(support):
            raise ValueError(f"A hurdle's base must be discrete or continuous, not {support}.")
        if support.is_discrete and support.bounds[0] is None:
            raise ValueError(f"A hurdle's discrete base must have a least value, but is {support}.")

    def _relations(self) -> Iterator[Requirement]:
        low = self.base_dist.support.bounds[0]
        if self.base_dist.support.is_discrete and low is not None:
            rule = "a discrete base must have no negative values"
            yield Requirement(low >= 0, rule, {"its least": low})

    @property
    def _rest(self) -> Distribution:
        base = self.base_dist
        return TruncatedDistribution(base, low=1) if base.support.is_discrete else base

    def _moment_factor(self) -> Node:
        nonzero = self.base_dist.log_sf(0) if self.base_dist.support.is_discrete else 0
        return pg.exp(self._log_gate_probs[1] - nonzero)


class ZeroInflatedPoisson(ZeroInflatedDistribution):
    """Poisson(rate), with extra zeros with probability `gate`.

    Args:
        gate: The probability of an extra zero.
        rate: The mean of the Poisson part.
    """

    def __init__(self, gate: ArrayLike, rate: ArrayLike = 1.0) -> None:
        super().__init__(Poisson(rate), gate=gate)


class ZeroInflatedNegativeBinomial2(ZeroInflatedDistribution):
    """NegativeBinomial2(mean, concentration), with extra zeros with probability `gate`.

    Args:
        mean, concentration: The parameters of the negative binomial part.
        gate: The probability of an extra zero.
        gate_logits: Its log odds. Give exactly one of the two.
    """

    def __init__(
        self,
        mean: ArrayLike,
        concentration: ArrayLike,
        *,
        gate: ArrayLike = None,
        gate_logits: ArrayLike = None,
    ) -> None:
        super().__init__(NegativeBinomial2(mean, concentration), gate=gate, gate_logits=gate_logits)
