"""The value that a draw would have had under other parameters, with the same noise.

This is abduction and prediction (Pearl 2009, section 7.1) for one variable: the noise is recovered
from the value under the old parameters, and turned into a value under the new ones.
"""

from __future__ import annotations

import functools
import math

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node
from probgraph.distributions.base import quantiles
from probgraph.distributions.base.atoms import has_atoms
from probgraph.distributions.base.distribution import Distribution, support_ends
from probgraph.distributions.base.tree import tree_map
from probgraph.distributions.combinators.transformed import pull_back, push_forward
from probgraph.distributions.continuous.location_scale import LocationScale
from probgraph.distributions.continuous.von_mises import wrap_angle
from probgraph.distributions.derived.interface import count_draws
from probgraph.distributions.multivariate.normal import Elliptical, covariance_root
from probgraph.distributions.numerics.triangular import cholesky, solve_vector, times
from probgraph.distributions.timeseries.autoregressive import transport_series


def transport(value: Node, old: Distribution, new: Distribution) -> Node:
    """What `value`, a draw from `old`, would have been as a draw from `new`, of the same family.

    Raises:
        NotImplementedError: If the value does not determine the noise that made it.
    """
    return value if _nodes(old) == _nodes(new) else _transport(old, new, value)


def _same_rank(old: Distribution, new: Distribution, x: Node) -> Node:
    """A continuous number keeps its rank, which is the mass of its smaller tail."""
    if old.event_dim or old.support.is_discrete or has_atoms(old.support):
        return _refuse(old, new, x)
    below, above = old.log_cdf(x), old.log_sf(x)
    is_lower, tail = below < above, pg.minimum(below, above)
    moved = quantiles.solve_tail(new, is_lower, tail, pg.stop_gradient(x))
    return pg.where(tail == -math.inf, pg.where(is_lower, *support_ends(new)), moved)


_transport = functools.singledispatch(_same_rank)


@_transport.register(dist.MixtureGeneral)
@_transport.register(dist.MixtureSameFamily)
def _refuse(old: Distribution, new: Distribution, x: Node) -> Node:
    raise NotImplementedError(
        f"A value of {type(old).__name__} does not determine the noise that made it, "
        "so what it would have been under other parameters is not known."
    )


@_transport.register
def _(old: dist.Independent, new: dist.Independent, x: Node) -> Node:
    return transport(x, old.base_dist, new.base_dist)


@_transport.register
def _(old: dist.TransformedDistribution, new: dist.TransformedDistribution, x: Node) -> Node:
    return push_forward(new, transport(pull_back(old, x)[0], old.base_dist, new.base_dist))


@_transport.register
def _(old: dist.Derived, new: dist.Derived, x: Node) -> Node:
    return (_same_rank if count_draws(old) == 1 else _refuse)(old, new, x)


@_transport.register
def _(old: LocationScale, new: LocationScale, x: Node) -> Node:
    if _changed(old, new) - {"loc", "scale"}:
        return _same_rank(old, new, x)
    return new.loc + (x - old.loc) * (new.scale / old.scale)


@_transport.register
def _(old: dist.LogNormal, new: dist.LogNormal, x: Node) -> Node:
    return pg.exp(new.loc + (pg.log(x) - old.loc) * (new.scale / old.scale))


@_transport.register
def _(old: dist.VonMises, new: dist.VonMises, x: Node) -> Node:
    """An angle keeps the rank of its turn from the centre."""
    before, after = (dist.VonMises(0.0, each.concentration) for each in (old, new))
    return wrap_angle(new.loc + _same_rank(before, after, wrap_angle(x - old.loc)))


@_transport.register(dist.GaussianRandomWalk)
@_transport.register(dist.ZeroSumNormal)
def _(old: dist.ZeroSumNormal, new: dist.ZeroSumNormal, x: Node) -> Node:
    return x * (new.scale / old.scale)[(..., *[None] * old.event_dim)]


@_transport.register
def _(old: Elliptical, new: Elliptical, x: Node) -> Node:
    """x = loc + A z, where A is the Cholesky factor, or the inverse transpose of a precision's."""
    changed = _changed(old, new) - {"loc"}
    if not changed:
        return new.loc + (x - old.loc)
    if changed & {"df", "cov_factor", "cov_diag"}:
        return _refuse(old, new, x)
    before, after = (
        dist.MultivariateNormal(**{k: v for k, v in each.parameters.items() if k != "df"})
        for each in (old, new)
    )
    if before.precision_matrix is None:
        return new.loc + times(
            covariance_root(after), solve_vector(covariance_root(before), x - old.loc)
        )
    return new.loc + times(
        covariance_root(after), times(cholesky(before.precision_matrix).mT, x - old.loc)
    )


@_transport.register
def _(old: dist.MatrixNormal, new: dist.MatrixNormal, x: Node) -> Node:
    return new.unwhiten(old.whiten(x))


@_transport.register
def _(old: dist.AR, new: dist.AR, x: Node) -> Node:
    return transport_series(old, new, x, transport)


@_transport.register
def _(old: dist.LinearGaussianStateSpace, new: dist.LinearGaussianStateSpace, x: Node) -> Node:
    """The noises of the states and of the observations are known only in their sum."""
    if _changed(old, new) - {"initial_mean", "transition_offset", "observation_offset"}:
        return _refuse(old, new, x)
    return x + (new.mean - old.mean)


def _changed(old: Distribution, new: Distribution) -> set[str]:
    return {name for name, x in old.parameters.items() if x is not new.parameters[name]}


def _nodes(distribution: Distribution) -> list[int]:
    """The identity of each node that it holds, in order and with repeats."""
    found: list[int] = []
    tree_map(distribution, Node, lambda x: found.append(id(x)), recompute=False)
    return found
