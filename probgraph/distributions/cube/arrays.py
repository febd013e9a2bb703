"""One-to-one maps for the families whose draws take more random numbers than they have freedom.

Each is a chain of conditional quantiles (Rosenblatt 1952).
"""

from __future__ import annotations

import math

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.core.ops.arranging import diagonal_matrix
from probgraph.core.ops.incomplete import log_gamma_quantile, logit_beta_quantile
from probgraph.core.ops.special_functions import log1mexp, log1p_square
from probgraph.distributions.bijectors import CorrCholesky, CorrelationFromCholesky, StickBreaking
from probgraph.distributions.categorical import sums_onwards
from probgraph.distributions.cube.maps import Cube, from_cube, mapping
from probgraph.distributions.distribution import Shape
from probgraph.distributions.triangles import fill_triangle, gram, times, triangle_size


@mapping.register
def _(distribution: dist.Dirichlet, cube: Cube, shape: Shape) -> Node:
    """Entry i takes a Beta(a[i], the sum of the later a) share of what is left."""
    a, count = distribution.concentration, distribution.event_shape[0] - 1
    logits = _logit_beta(a[..., :-1], sums_onwards(a[..., 1:]), cube.take((*shape, count)))
    return StickBreaking().forward(logits + np.log(count - np.arange(count)))


@mapping.register(dist.LKJ)
@mapping.register(dist.LKJCholesky)
def _(distribution: dist.LKJ | dist.LKJCholesky, cube: Cube, shape: Shape) -> Node:
    """The partial correlations are independent, each a symmetric beta variable on (-1, 1)."""
    row, column = np.tril_indices(distribution.dimension, -1)
    b = distribution._shapes[..., row] + (row - 1 - column) / 2
    factor = CorrCholesky().forward(_logit_beta(b, b, cube.take((*shape, len(row)))) / 2)
    is_matrix = isinstance(distribution, dist.LKJ)
    return CorrelationFromCholesky().forward(factor) if is_matrix else factor


@mapping.register(dist.Wishart)
@mapping.register(dist.WishartCholesky)
def _(distribution: dist.Wishart | dist.WishartCholesky, cube: Cube, shape: Shape) -> Node:
    """Bartlett's triangle: chi variables on the diagonal, and normal ones below it."""
    n = distribution.event_shape[0]
    u = cube.take((*shape, n))
    chi = pg.exp((log_gamma_quantile(distribution._shapes, u, 1 - u) + math.log(2)) / 2)
    below = from_cube(dist.Normal(), cube, (*shape, triangle_size(n - 1)))
    factor = distribution._scale_factor @ (fill_triangle(below, strict=True) + diagonal_matrix(chi))
    return gram(factor) if isinstance(distribution, dist.Wishart) else factor


@mapping.register
def _(distribution: dist.MultivariateStudentT, cube: Cube, shape: Shape) -> Node:
    """Given the k before it, z[k] is t with df + k, and a squared scale (df + Σ z²) / (df + k)."""
    n, df = distribution.event_shape[0], distribution.df[..., None]
    freedom = df + np.arange(n)
    w = from_cube(dist.StudentT(freedom), cube, (*shape, n)) / pg.sqrt(freedom)
    growth = log1p_square(w)  # of log(df + Σ z²), at each entry
    z = w * pg.sqrt(df) * pg.exp((pg.cumsum(growth, -1) - growth) / 2)
    return distribution.loc + times(pg.tril(distribution.scale_tril), z)


@mapping.register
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
