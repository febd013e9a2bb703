"""Supports with atoms: single points that have a mass, in an otherwise continuous set."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.casting import threshold
from probgraph.core.primitives.special import log1mexp
from probgraph.distributions.base.distribution import Distribution, as_float
from probgraph.distributions.constraints import Bounds, Constraint, Independent


@dataclass(frozen=True, eq=False, repr=False)
class WithAtoms(Constraint):
    """The set `hull`, in which `log_prob` is a mass where `is_atom` holds, and else a density.

    No bijector leads onto it, so a sampler that would never land on an atom refuses it.
    """

    hull: Constraint
    is_atom: Callable[[Node], Node]

    def __post_init__(self) -> None:
        object.__setattr__(self, "event_dim", self.hull.event_dim)

    def contains(self, value: ArrayLike) -> Node:
        return self.hull.contains(value)

    @property
    def bounds(self) -> Bounds:
        return self.hull.bounds

    def __str__(self) -> str:
        return f"{self.hull}, with mass on single points"


def has_atoms(support: Constraint) -> bool:
    """Whether it has atoms although it is not a set of whole numbers."""
    if isinstance(support, Independent):
        return has_atoms(support.base)
    return isinstance(support, WithAtoms)


def is_continuous(support: Constraint) -> bool:
    """Whether no single point has a mass."""
    return not support.is_discrete and not has_atoms(support)


def atoms_of(support: Constraint, x: Node) -> Node:
    """Which entries of `x` are scored by a mass rather than a density."""
    if isinstance(support, Independent):
        return atoms_of(support.base, x)
    return (
        support.is_atom(x) if isinstance(support, WithAtoms) else pg.constant(support.is_discrete)
    )


def log_below(distribution: Distribution, x: Node) -> Node:
    """log P(X < x)."""
    if distribution.support.is_discrete:
        return distribution.log_cdf(pg.ceil(x) - 1)
    through = distribution.log_cdf(x)
    return (
        log_difference(through, _log_mass(distribution, x))
        if has_atoms(distribution.support)
        else through
    )


def log_from(distribution: Distribution, x: Node) -> Node:
    """log P(X >= x)."""
    if distribution.support.is_discrete:
        return distribution.log_sf(pg.ceil(x) - 1)
    above = distribution.log_sf(x)
    return (
        pg.logaddexp(above, _log_mass(distribution, x))
        if has_atoms(distribution.support)
        else above
    )


def log_between(base: Distribution, low: Node, high: Node, closed: bool) -> Node:
    """log P(low <= X <= high), without `low` itself unless it is `closed`.

    It comes from the smaller log tail, so the interval may lie arbitrarily far out.
    """
    onward = log_from(base, low) if closed else base.log_sf(low)
    before, through = log_below(base, low) if closed else base.log_cdf(low), base.log_cdf(high)
    on_right = onward < through
    larger = pg.where(on_right, onward, through)
    smaller = pg.where(on_right, base.log_sf(high), before)
    mass = log_difference(larger, smaller)
    if not is_continuous(base.support):
        return mass
    # Where the tails all but cancel and the density is all but flat, Simpson's rule is better.
    eps = threshold(lambda limits: limits.eps, mass.dtype)
    reach = threshold(lambda limits: 3 * float(limits.eps) ** 0.2, mass.dtype)
    middle = base.log_prob((low + high) / 2)
    left, right = base.log_prob(low) - middle, base.log_prob(high) - middle
    is_narrow = (larger - smaller < reach) & (pg.abs(left) + pg.abs(right) < reach) & (low < high)
    simpson = middle + pg.log((high - low) * (pg.exp(left) + 4 + pg.exp(right)) / 6)
    # It is not across a kink, which shows as a gap that the tails' rounding cannot explain.
    is_off = pg.abs(simpson - mass) * (larger - smaller) > 1000 * eps * (1 - larger)
    return pg.where(is_narrow & ~(is_off & (larger > smaller)), simpson, mass)


def log_difference(larger: Node, smaller: Node) -> Node:
    """log(exp(larger) - exp(smaller)), or -inf if that is not positive."""
    return pg.where(smaller >= larger, -math.inf, larger + log1mexp(smaller - larger))


def dominant_components(terms: Node, atoms: Node) -> Node:
    """Which components of a mixture count at a value. A point mass outweighs any density.

    Args:
        terms: The weighted log probabilities, with the components along the last axis.
        atoms: For each of those, how many of the value's entries are atoms.
    """
    return atoms == pg.max(pg.where(terms > -math.inf, atoms, 0), -1, keepdims=True)


def _log_mass(distribution: Distribution, x: Node) -> Node:
    x = as_float(x)
    return pg.where(atoms_of(distribution.support, x), distribution.log_prob(x), -math.inf)
