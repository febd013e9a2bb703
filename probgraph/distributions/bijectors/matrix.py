"""Bijectors onto triangular, covariance and correlation matrices."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair, Shape
from probgraph.distributions.bijectors.base import Bijector
from probgraph.distributions.bijectors.scalar import Tanh
from probgraph.distributions.numerics.triangular import (
    cholesky,
    diagonal,
    fill_triangle,
    gram,
    read_triangle,
    triangle_side,
    triangle_size,
)


class LowerCholesky(Bijector):
    """n (n + 1) / 2 numbers fill a lower triangle row by row, with exp taken on the diagonal."""

    domain, codomain = constraints.real_vector, constraints.lower_cholesky

    def _forward(self, x: Node) -> Pair:
        free = fill_triangle(x)
        return pg.where(_on_diagonal(free), pg.exp(free), free), pg.sum(diagonal(free), -1)

    def _inverse(self, y: Node) -> Node:
        return read_triangle(pg.where(_on_diagonal(y), pg.log(y), y))

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], *[triangle_side(shape[-1])] * 2)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], triangle_size(shape[-1]))


class CorrCholesky(Bijector):
    """From n (n - 1) / 2 numbers onto the Cholesky factors of correlation matrices.

    The numbers fill the strict lower triangle row by row, and their tanh are the partial
    correlations z of Lewandowski, Kurowicka and Joe (2009). With z[i, i] = 1,
    L[i, j] = z[i, j] √(1 - z[i, 0]²) ... √(1 - z[i, j - 1]²). The product is taken in logs, so
    the diagonal stays positive where tanh rounds to 1.
    """

    domain, codomain = constraints.real_vector, constraints.corr_cholesky

    def _forward(self, x: Node) -> Pair:
        partial, log_slope = Tanh()._forward(x)
        shrink = fill_triangle(log_slope / 2, strict=True)
        log_left = pg.cumsum(shrink, -1) - shrink
        z = pg.where(_on_diagonal(shrink), 1, fill_triangle(partial, strict=True))
        log_det = pg.sum(log_slope, -1) + pg.sum(pg.tril(log_left, -1), (-2, -1))
        return z * pg.exp(log_left), log_det

    def _inverse(self, y: Node) -> Node:
        # sinh x is an entry over the length of the rest of its row, in which nothing cancels.
        onwards = pg.flip(pg.cumsum(pg.flip(pg.square(y), -1), -1), -1)
        rest = read_triangle(pg.roll(onwards, -1, -1), strict=True)
        return pg.arcsinh(read_triangle(y, strict=True) / pg.sqrt(rest))

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], *[triangle_side(shape[-1]) + 1] * 2)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], triangle_size(shape[-1] - 1))


class CovarianceFromCholesky(Bijector):
    """Y = L L', for which |det J| = 2^n ∏ L[i, i]^(n - i), counting from zero."""

    domain, codomain = constraints.lower_cholesky, constraints.positive_definite

    def _forward(self, x: Node) -> Pair:
        n = x.shape[-1]
        return gram(x), n * math.log(2) + pg.sum((n - pg.arange(n)) * pg.log(diagonal(x)), -1)

    def _inverse(self, y: Node) -> Node:
        return cholesky(y)


class CorrelationFromCholesky(Bijector):
    """Y = L L' for rows of length 1, for which |det J| = ∏ L[i, i]^(n - 1 - i)."""

    domain, codomain = constraints.corr_cholesky, constraints.corr_matrix

    def _forward(self, x: Node) -> Pair:
        n = x.shape[-1]
        log_det = pg.sum((n - 1 - pg.arange(n)) * pg.log(diagonal(x)), -1)
        return pg.where(_on_diagonal(x), 1, gram(x)), log_det

    def _inverse(self, y: Node) -> Node:
        return cholesky(y)


def _on_diagonal(matrix: Node) -> Node:
    return pg.eye(matrix.shape[-1], dtype=bool)
