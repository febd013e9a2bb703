"""Maps from the unit cube, under which uniform points become draws from a distribution.

A univariate family uses its quantile function, in closed form or from a table where it can,
since a sampler calls it too often for bisection. A family whose draws take more random numbers
than it has degrees of freedom uses a chain of conditional quantiles (Rosenblatt 1952). Any other
uses the graph that draws from it, with each source of noise replaced by the quantile of a fresh
coordinate. So whatever can be simulated from other distributions has an exact map, loops included.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.control_flow.loop import UNBOUNDED, Carry, Loop, LoopSpec
from probgraph.core.graph.body import every_node
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, Op
from probgraph.core.graph.traversal import free_variables, known_length, known_value, transform
from probgraph.core.graph.types import FLOAT, Type
from probgraph.core.numpy.manipulation import diagonal_matrix
from probgraph.core.primitives import random
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.special import log1mexp, log1p_square
from probgraph.core.special.incomplete import log_gamma_quantile, logit_beta_quantile
from probgraph.distributions.base.atoms import is_continuous
from probgraph.distributions.base.distribution import (
    Distribution,
    Draw,
    Shape,
    not_defined,
    requirements_of,
    search_quantile,
)
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.bijectors import CorrCholesky, CorrelationFromCholesky, StickBreaking
from probgraph.distributions.constraints import Bounds, last_axes
from probgraph.distributions.derived.derivation import is_noise
from probgraph.distributions.multivariate.matrices import bartlett_shapes, from_bartlett
from probgraph.distributions.numerics.tails import reverse_cumsum
from probgraph.distributions.numerics.triangular import fill_triangle, gram, times, triangle_size
from probgraph.distributions.streams import RandomStream

# The closed form of a truncated quantile is off by the rounding of 1, over the interval's mass.
_MIN_MASS = 1e-3
_ROOT_EPS = 1e-8
_TABLE_ROWS, _NEGLIGIBLE = 1024, 1e-20


@functools.singledispatch
def quantile(distribution: Distribution, lower: Node, upper: Node) -> Node:
    """The value with these masses below and above it, both positive. The smaller is exact."""
    return distribution._quantile(lower, upper)


@quantile.register(dist.MixtureGeneral)
@quantile.register(dist.MixtureSameFamily)
def _by_newton(distribution: Distribution, lower: Node, upper: Node) -> Node:
    if is_continuous(distribution.support):
        return search_quantile(distribution, lower, upper)
    return distribution._quantile(lower, upper)


@quantile.register
def _(distribution: dist.TruncatedNormal, lower: Node, upper: Node) -> Node:
    base = dist.Normal(distribution.loc, distribution.scale)
    closed = _truncated_quantile(base, distribution.support.bounds, lower, upper)
    return distribution._quantile(lower, upper) if closed is None else closed


@quantile.register
def _(distribution: dist.TruncatedDistribution, lower: Node, upper: Node) -> Node:
    base, (low, high) = distribution.base_dist, distribution.support.bounds
    if type(base) is dist.Normal:
        normal = dist.TruncatedNormal(base.loc, base.scale, low=low, high=high)
        return quantile(normal, lower, upper)
    closed = (
        _truncated_quantile(base, (low, high), lower, upper)
        if is_continuous(base.support)
        else None
    )
    return _by_newton(distribution, lower, upper) if closed is None else closed


def table_quantile(distribution: Distribution, u: Node) -> Node | None:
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


def _truncated_quantile(
    base: Distribution, bounds: Bounds, lower: Node, upper: Node
) -> Node | None:
    """F⁻¹(F(low) + lower mass), if the mass between the bounds is known and not small."""
    low, high = bounds
    if not all(x.is_constant for x in [*nodes_of(base), *(x for x in bounds if x is not None)]):
        return None
    below = 0.0 if low is None else np.exp(_known(base.log_cdf(low)))
    above = 0.0 if high is None else np.exp(_known(base.log_sf(high)))
    mass = 1 - below - above
    if not np.all(mass > _MIN_MASS):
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


# The distribution of each kind of noise, given the operands after its key.
_NOISES: dict[type[Op], Callable[..., Distribution]] = {
    random.UniformNoise: lambda _: dist.Uniform(),
    random.NormalNoise: lambda _: dist.Normal(),
    random.IntegerNoise: dist.DiscreteUniform,
    random.BinomialNoise: dist.Binomial,
    random.PoissonNoise: dist.Poisson,
}


class Cube:
    """Hands out leaves that stand for independent uniform numbers, strictly between 0 and 1."""

    def __init__(self) -> None:
        self._is_periodic: dict[Node, bool] = {}

    def take(self, shape: Shape, periodic: bool = False) -> Node:
        """New coordinates. They are `periodic` if 0 and 1 will lead to the same value."""
        lengths = tuple(known_length(n) if isinstance(n, Node) else n for n in shape)
        leaf = placeholder(Type(lengths, FLOAT), "cube")
        self._is_periodic[leaf] = periodic
        return leaf

    def used_by(self, outputs: Sequence[Node]) -> dict[Node, bool]:
        """The leaves that the outputs depend on, in order, and whether each is periodic."""
        used = set(free_variables(outputs))
        return {
            leaf: is_periodic for leaf, is_periodic in self._is_periodic.items() if leaf in used
        }


def from_cube(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    """A draw of shape `shape + event_shape`, as a function of new coordinates of the cube.

    Raises:
        NotImplementedError: If the distribution can be neither inverted nor simulated.
    """
    return pg.broadcast_to(cube_map(distribution, cube, shape), shape + distribution.event_shape)


def ordered_from_cube(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    """Independent draws from one univariate distribution, sorted along the last axis.

    The least of the m uniforms that are left keeps the share (1 - u)^(1/m) of the mass above the
    one before it. Unlike sorting, this is one to one, so it makes no copies of a mode.
    """
    left = shape[-1] - pg.arange(shape[-1])
    log_upper = pg.cumsum(pg.log1p(-cube.take(shape)) / left, -1)
    return quantile(distribution, -pg.expm1(log_upper), pg.exp(log_upper))


@functools.singledispatch
def cube_map(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    """The map of a family, which may leave its result to be broadcast."""
    if distribution.event_dim:
        return _simulate(distribution, cube, shape)
    u = cube.take(shape, periodic=isinstance(distribution, dist.VonMises))
    if (from_table := table_quantile(distribution, u)) is not None:
        return from_table
    try:
        return quantile(distribution, u, 1 - u)
    except NotImplementedError:
        return _simulate(distribution, cube, shape)


@cube_map.register(dist.Derived)
@cube_map.register(dist.Independent)
@cube_map.register(dist.TransformedDistribution)
def _simulate(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    (value,) = _replace_noise([distribution._sample(RandomStream(0), shape)], cube)
    if any(is_noise(node.op) for node in every_node([value])):
        raise not_defined(distribution, "a draw that takes a fixed count of random numbers")
    return value


def _replace_noise(outputs: Sequence[Node], cube: Cube) -> list[Node]:
    """The graph with each draw replaced by a function of new coordinates of the cube."""

    def change(_: Node, node: Node) -> Node:
        if isinstance(node.op, Loop):
            return _replace_loop_noise(node, cube)
        if isinstance(node.op, Draw):
            value = _map_draw(node.op.distribution(node), cube, node.shape)
        elif isinstance(node.op, random.LogGammaNoise):
            value = log_gamma_quantile(node.inputs[1], u := cube.take(node.shape), 1 - u)
        elif type(node.op) in _NOISES:
            value = from_cube(_NOISES[type(node.op)](*node.inputs[1:]), cube, node.shape)
        else:
            return node
        return pg.astype(value, node.dtype)

    return transform(outputs, change)


def _map_draw(distribution: Distribution, cube: Cube, shape: Shape) -> Node:
    value = from_cube(distribution, cube, shape[: len(shape) - distribution.event_dim])
    for holds, rule, _ in requirements_of(distribution):
        value = require(value, pg.all(holds), f"in {type(distribution).__name__}, {rule}")
    return value


def _replace_loop_noise(node: Node, cube: Cube) -> Node:
    """The loop with a sequence of coordinates for each draw in its body."""
    spec = LoopSpec.of(node)
    steps = known_length(spec.steps.bound)
    if steps in (None, UNBOUNDED):
        return node
    outputs = _replace_noise(spec.outputs, cube)
    rows = {
        x: cube.take((steps, *x.shape), periodic) for x, periodic in cube.used_by(outputs).items()
    }
    if not rows:
        return node
    # A key that is worked out in the body is now idle, and must not keep its stream in the graph.
    used, new = set(free_variables(outputs)), iter(outputs)
    spec = spec.replace(
        consts={x: outer for x, outer in spec.consts.items() if x in used},
        carries={x: Carry(carry.init, next(new)) for x, carry in spec.carries.items()},
        xs=spec.xs | rows,
        ys=[next(new) for _ in spec.ys],
        until=next(new, None),
    )
    return spec.build().as_node()


@cube_map.register
def _(distribution: dist.Dirichlet, cube: Cube, shape: Shape) -> Node:
    """Entry i takes a Beta(a[i], the sum of the later a) share of what is left."""
    a, count = distribution.concentration, distribution.event_shape[0] - 1
    logits = _logit_beta(a[..., :-1], reverse_cumsum(a[..., 1:]), cube.take((*shape, count)))
    return StickBreaking().forward(logits + np.log(count - np.arange(count)))


@cube_map.register(dist.LKJ)
@cube_map.register(dist.LKJCholesky)
def _(distribution: dist.LKJ | dist.LKJCholesky, cube: Cube, shape: Shape) -> Node:
    """The partial correlations are independent, each a symmetric beta variable on (-1, 1)."""
    row, column = np.tril_indices(distribution.dimension, -1)
    b = bartlett_shapes(distribution)[..., row] + (row - 1 - column) / 2
    factor = CorrCholesky().forward(_logit_beta(b, b, cube.take((*shape, len(row)))) / 2)
    is_matrix = isinstance(distribution, dist.LKJ)
    return CorrelationFromCholesky().forward(factor) if is_matrix else factor


@cube_map.register(dist.InverseWishart)
@cube_map.register(dist.InverseWishartCholesky)
@cube_map.register(dist.Wishart)
@cube_map.register(dist.WishartCholesky)
def _(distribution: dist.Wishart | dist.WishartCholesky, cube: Cube, shape: Shape) -> Node:
    """Bartlett's triangle: chi variables on the diagonal, and normal ones below it."""
    n = distribution.event_shape[0]
    u = cube.take((*shape, n))
    chi = pg.exp((log_gamma_quantile(bartlett_shapes(distribution), u, 1 - u) + math.log(2)) / 2)
    below = from_cube(dist.Normal(), cube, (*shape, triangle_size(n - 1)))
    return from_bartlett(distribution, fill_triangle(below, strict=True) + diagonal_matrix(chi))


@cube_map.register
def _(distribution: dist.MultivariateStudentT, cube: Cube, shape: Shape) -> Node:
    """Given the k before it, z[k] is t with df + k, and a squared scale (df + Σ z²) / (df + k)."""
    n, df = distribution.event_shape[0], distribution.df[..., None]
    freedom = df + np.arange(n)
    w = from_cube(dist.StudentT(freedom), cube, (*shape, n)) / pg.sqrt(freedom)
    growth = log1p_square(w)  # of log(df + Σ z²), at each entry
    z = w * pg.sqrt(df) * pg.exp((pg.cumsum(growth, -1) - growth) / 2)
    return distribution.loc + times(pg.tril(distribution.scale_tril), z)


@cube_map.register
def _(distribution: dist.LowRankMultivariateNormal, cube: Cube, shape: Shape) -> Node:
    covariance = gram(distribution.cov_factor) + diagonal_matrix(
        pg.broadcast_to(distribution.cov_diag, distribution.batch_shape + distribution.event_shape)
    )
    return from_cube(dist.MultivariateNormal(distribution.loc, covariance), cube, shape)


def _logit_beta(a: Node, b: Node, u: Node) -> Node:
    """The logit of a beta quantile, in closed form for the common a = 1."""
    if (known := known_value(a)) is None or (known != 1).any():
        return logit_beta_quantile(a, b, u, 1 - u)
    log_rest = pg.log1p(-u) / b
    return log1mexp(log_rest) - log_rest
