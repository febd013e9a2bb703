"""Quantile functions for a sampler, which calls them far too often to bisect where it need not."""

from __future__ import annotations

import functools

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.distributions import inversion
from probgraph.distributions.atoms import has_atoms
from probgraph.distributions.constraints import Bounds, last_axes
from probgraph.distributions.distribution import Distribution
from probgraph.distributions.holders import nodes_of

# The closed form of a truncated quantile is off by the rounding of 1, over the interval's mass.
_LEAST_MASS = 1e-3
_ROOT_EPS = 1e-8
_TABLE_ROWS, _NEGLIGIBLE = 1024, 1e-20


@functools.singledispatch
def quantile(distribution: Distribution, lower: Node, upper: Node) -> Node:
    """The value with these masses below and above it, both positive. The smaller is exact."""
    return distribution._quantile(lower, upper)


@quantile.register(dist.MixtureGeneral)
@quantile.register(dist.MixtureSameFamily)
def _by_newton(distribution: Distribution, lower: Node, upper: Node) -> Node:
    if _is_continuous(distribution):
        return inversion.quantile(distribution, lower, upper)
    return distribution._quantile(lower, upper)


@quantile.register
def _(distribution: dist.TruncatedNormal, lower: Node, upper: Node) -> Node:
    base = dist.Normal(distribution.loc, distribution.scale)
    closed = _between(base, distribution.support.bounds, lower, upper)
    return distribution._quantile(lower, upper) if closed is None else closed


@quantile.register
def _(distribution: dist.TruncatedDistribution, lower: Node, upper: Node) -> Node:
    base, (low, high) = distribution.base_dist, distribution.support.bounds
    if type(base) is dist.Normal:
        normal = dist.TruncatedNormal(base.loc, base.scale, low=low, high=high)
        return quantile(normal, lower, upper)
    closed = _between(base, (low, high), lower, upper) if _is_continuous(base) else None
    return _by_newton(distribution, lower, upper) if closed is None else closed


def tabulated(distribution: Distribution, u: Node) -> Node | None:
    """The quantile of a fixed discrete distribution, if a short table holds all of its mass."""
    low, _ = distribution.support.bounds
    is_fixed = all(x.is_constant for x in nodes_of(distribution))
    if not (distribution.support.is_discrete and is_fixed) or low is None:
        return None
    steps = pg.expand_dims(np.arange(_TABLE_ROWS), last_axes(len(distribution.batch_shape)))
    masses = np.moveaxis(np.exp(_known(distribution.log_prob(pg.ceil(low) + steps))), 0, -1)
    rows = np.flatnonzero((masses > _NEGLIGIBLE).reshape(-1, _TABLE_ROWS).any(0)).max(initial=0) + 1
    if rows == _TABLE_ROWS or not np.allclose(masses.sum(-1), 1, 0, 1e-12):
        return None
    return pg.ceil(low) + dist.Categorical(masses[..., :rows])._quantile(u, 1 - u)


def _between(base: Distribution, bounds: Bounds, lower: Node, upper: Node) -> Node | None:
    """F⁻¹(F(low) + lower mass), if the mass between the bounds is known and not small."""
    low, high = bounds
    if not all(x.is_constant for x in [*nodes_of(base), *(x for x in bounds if x is not None)]):
        return None
    below = 0.0 if low is None else np.exp(_known(base.log_cdf(low)))
    above = 0.0 if high is None else np.exp(_known(base.log_sf(high)))
    mass = 1 - below - above
    if not np.all(mass > _LEAST_MASS):
        return None
    x = quantile(base, lower * mass + below, upper * mass + above)
    # Just inside a bound the sum above has lost the small mass, and a straight line has not.
    for end, side, inside, outside in (low, 1, lower, below), (high, -1, upper, above):
        if end is not None:
            density = np.exp(_known(base.log_prob(end)))
            with np.errstate(all="ignore"):
                reach = np.where(
                    density > 0, _ROOT_EPS * np.minimum(outside, 1 - outside) / mass, 0
                )
                slope = np.where(reach > 0, side * mass / density, 0)
            x = pg.where(inside < reach, end + slope * inside, x)
    return x


def _known(node: Node) -> np.ndarray:
    return np.asarray(known_value(node), float)


def _is_continuous(distribution: Distribution) -> bool:
    return not distribution.support.is_discrete and not has_atoms(distribution.support)
