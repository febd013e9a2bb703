"""Values that are known only to lie beyond a limit, or between two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.random import Keys
from probgraph.distributions import constraints
from probgraph.distributions.base.atoms import WithAtoms, atoms_of, log_between, log_from
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    Shape,
    checked_quantile,
    draw_from,
)
from probgraph.distributions.base.parameters import Parameter, Requirement, at_most
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.constraints import Constraint, boolean, ends, extended_real


class Censored(Combinator):
    """The distribution of clip(X, lower, upper): each limit has the mass of the tail beyond it.

    Args:
        base_dist: A univariate distribution.
        lower, upper: The limits. Either may be None or infinite. For a discrete base they are whole
            numbers.
    """

    lower = Parameter(extended_real, None)
    upper = Parameter(extended_real, None)

    def __init__(
        self, base_dist: Distribution, lower: ArrayLike = None, upper: ArrayLike = None
    ) -> None:
        self.base_dist = self._checked(base_dist, "base_dist", univariate=True)
        super().__init__(lower, upper)

    @property
    def _limits(self) -> Pair:
        return ends((self.parameters.get("lower"), self.parameters.get("upper")))

    def _clip(self, x: Node) -> Node:
        return pg.clip(x, self.parameters.get("lower"), self.parameters.get("upper"))

    @property
    def support(self) -> Constraint:
        whole, (lower, upper) = self.base_dist.support, self._limits
        bounds = [
            self.parameters.get(name) if end is None else self._clip(end)
            for name, end in zip(("lower", "upper"), whole.bounds)
        ]
        if whole.is_discrete:
            return constraints.integer_interval(*bounds)
        return WithAtoms(
            constraints.interval(*bounds),
            lambda x: (x == lower) | (x == upper) | atoms_of(whole, x),
        )

    def _relations(self) -> Iterator[Requirement]:
        lower, upper = self._limits
        operands = {"lower": lower, "upper": upper}
        yield Requirement(lower < upper, "lower must be below upper", operands)
        if self.base_dist.support.is_discrete:
            holds = (lower == pg.floor(lower)) & (upper == pg.floor(upper))
            yield Requirement(holds, "the limits of a discrete base must be whole", operands)

    def _log_prob(self, x: Node) -> Node:
        base, result = self.base_dist, self.base_dist.log_prob(x)
        if "lower" in self.parameters:
            result = pg.where(x == self.lower, base.log_cdf(self.lower), result)
        if "upper" in self.parameters:
            result = pg.where(x == self.upper, log_from(base, self.upper), result)
        return result

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._clip(draw_from(self.base_dist, rng, shape))

    def _log_tails(self, x: Node) -> Pair:
        lower, upper = self._limits
        return (
            pg.where(x < lower, -math.inf, pg.where(x >= upper, 0, self.base_dist.log_cdf(x))),
            pg.where(x < lower, 0, pg.where(x >= upper, -math.inf, self.base_dist.log_sf(x))),
        )

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return self._clip(checked_quantile(self.base_dist, lower, upper))


class CensoredLikelihood(Combinator):
    """The base of likelihoods in which each value comes with its own censoring.

    How a new value would be censored is unknown, so a draw is of the base, without censoring.
    """

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return draw_from(self.base_dist, rng, shape)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        raise self._lacks("a quantile function")

    def _interval(self, x: Node) -> Pair | None:
        return None


def censoring_interval(distribution: CensoredLikelihood, x: Node) -> Pair | None:
    """The limits that a value x puts on X: lower < X <= upper, or both x if it is not censored.

    It is None for a family whose value is not one number.
    """
    return distribution._interval(x)


class FlaggedCensoring(CensoredLikelihood):
    """The likelihood of values of which those flagged as `censored` are only limits."""

    censored = Parameter(boolean, False)
    _open_end: ClassVar[tuple[str, float]]  # the bound that a limit may pass, having all the mass

    def __init__(self, base_dist: Distribution, censored: ArrayLike = False) -> None:
        self.base_dist = self._checked(base_dist, "base_dist", univariate=True)
        super().__init__(censored)

    @property
    def support(self) -> Constraint:
        whole, is_limit, (side, beyond) = self.base_dist.support, self.censored == 1, self._open_end
        inside: Any = whole.hull if isinstance(whole, WithAtoms) else whole
        if (bound := getattr(inside, side, None)) is not None:
            inside = replace(inside, **{side: pg.where(is_limit, beyond, bound)})
        if whole.is_discrete:
            return inside
        return WithAtoms(inside, lambda x: is_limit | atoms_of(whole, x))


class LeftCensoredDistribution(FlaggedCensoring):
    """Scores x by P(X <= x) where `censored` is 1, and by the base elsewhere.

    Args:
        base_dist: A univariate distribution.
        censored: For each value, whether it is only an upper limit.
    """

    _open_end = "upper", math.inf

    def _log_prob(self, x: Node) -> Node:
        return pg.where(self.censored, self.base_dist.log_cdf(x), self.base_dist.log_prob(x))

    def _interval(self, x: Node) -> Pair:
        return pg.where(self.censored, -math.inf, x), x


class RightCensoredDistribution(FlaggedCensoring):
    """Scores x by P(X > x) where `censored` is 1, and by the base elsewhere.

    Args:
        base_dist: A univariate distribution.
        censored: For each value, whether it is only a lower limit.
    """

    _open_end = "lower", -math.inf

    def _log_prob(self, x: Node) -> Node:
        return pg.where(self.censored, self.base_dist.log_sf(x), self.base_dist.log_prob(x))

    def _interval(self, x: Node) -> Pair:
        return x, pg.where(self.censored, math.inf, x)


class IntervalCensored(CensoredLikelihood):
    """Scores x by P(lower < X <= upper), or by the base where the two limits are equal.

    The value x is any point from `lower` to `upper` that stands for the interval, such as its
    middle or a rounded measurement.

    Args:
        base_dist: A univariate distribution.
        lower, upper: The limits of each value. With -inf it is censored on the left, and with inf
            on the right.
    """

    lower = Parameter(extended_real)
    upper = Parameter(extended_real)

    def __init__(self, base_dist: Distribution, lower: ArrayLike, upper: ArrayLike) -> None:
        self.base_dist = self._checked(base_dist, "base_dist", univariate=True)
        super().__init__(lower, upper)

    @property
    def support(self) -> Constraint:
        return WithAtoms(
            constraints.interval(self.lower, self.upper),
            lambda x: (self.lower < self.upper) | atoms_of(self.base_dist.support, x),
        )

    def _relations(self) -> Iterator[Requirement]:
        yield at_most(lower=self.lower, upper=self.upper)

    def _log_prob(self, x: Node) -> Node:
        return _log_interval(self.base_dist, self.lower, self.upper)

    def _interval(self, x: Node) -> Pair:
        return self.lower, self.upper


class IntervalCensoredDistribution(CensoredLikelihood):
    """NumPyro's form of `IntervalCensored`, whose value is (lower, upper) along a last axis.

    A draw x of the base is given as the pair (x, x).

    Args:
        base_dist: A univariate distribution.
        left_censored: For each pair, whether X is only known to be at most `upper`.
        right_censored: Whether it is only known to be above `lower`. With both, it is known to lie
            outside the interval.
    """

    left_censored = Parameter(boolean, False)
    right_censored = Parameter(boolean, False)

    def __init__(
        self,
        base_dist: Distribution,
        left_censored: ArrayLike = False,
        right_censored: ArrayLike = False,
    ) -> None:
        self.base_dist = self._checked(base_dist, "base_dist", univariate=True)
        super().__init__(left_censored, right_censored)

    def _event_shape(self) -> Shape:
        return (2,)

    @property
    def support(self) -> Constraint:
        return _Limits(self.left_censored != self.right_censored)

    def _log_prob(self, x: Node) -> Node:
        base, lower, upper = self.base_dist, x[..., 0], x[..., 1]
        left, right = self.left_censored == 1, self.right_censored == 1
        outside = pg.logaddexp(base.log_cdf(lower), base.log_sf(upper))
        lower, upper = pg.where(left, -math.inf, lower), pg.where(right, math.inf, upper)
        return pg.where(left & right, outside, _log_interval(base, lower, upper))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return pg.stack([super()._sample(rng, shape)] * 2, -1)


@dataclass(frozen=True, eq=False, repr=False)
class _Limits(Constraint):
    """Pairs of limits, which are in order unless only one of them is read."""

    is_one_sided: Node
    event_dim = 1

    def contains(self, value: ArrayLike) -> Node:
        x = pg.asarray(value)
        return self.is_one_sided | (x[..., 0] <= x[..., 1])

    def __str__(self) -> str:
        return "a lower and an upper limit, in that order"


def _log_interval(base: Distribution, lower: Node, upper: Node) -> Node:
    """log P(lower < X <= upper), or the log density where the limits are equal."""
    mass = log_between(base, lower, upper, closed=False)
    return pg.where(lower == upper, base.log_prob(lower), mass)
