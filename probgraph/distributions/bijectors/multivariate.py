"""Bijectors onto vectors, and onto triangular, covariance and correlation matrices."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.numpy.indexing import along
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.special import softplus
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair, Shape
from probgraph.distributions.base.parameters import Requirement
from probgraph.distributions.bijectors.base import Bijector
from probgraph.distributions.bijectors.elementwise import Tanh
from probgraph.distributions.numerics.tails import reverse_cumsum
from probgraph.distributions.numerics.triangular import (
    cholesky,
    diagonal,
    fill_triangle,
    gram,
    log_diagonal_sum,
    read_triangle,
    solve_vector,
    times,
    triangle_side,
    triangle_size,
)


class Ordered(Bijector):
    """y[0] = x[0], and y[i] = y[i - 1] + exp(x[i])."""

    domain, codomain = constraints.real_vector, constraints.ordered_vector

    def _forward(self, x: Node) -> Pair:
        steps = pg.concatenate([x[..., :1], pg.exp(x[..., 1:])], -1)
        return pg.cumsum(steps, -1), pg.sum(x[..., 1:], -1)

    def _inverse(self, y: Node) -> Node:
        return pg.concatenate([y[..., :1], pg.log(y[..., 1:] - y[..., :-1])], -1)


class PositiveOrdered(Bijector):
    """y = cumsum(exp(x))."""

    domain, codomain = constraints.real_vector, constraints.positive_ordered_vector

    def _forward(self, x: Node) -> Pair:
        return pg.cumsum(pg.exp(x), -1), pg.sum(x, -1)

    def _inverse(self, y: Node) -> Node:
        return pg.log(pg.concatenate([y[..., :1], y[..., 1:] - y[..., :-1]], -1))


class StickBreaking(Bijector):
    """From n numbers onto the simplex of n + 1, with the origin going to its centre.

    Entry i takes the share sigmoid(x[i] - log(n - i)) of what the earlier ones left. The result
    is built as exp(log y), so that a density's log y cannot underflow.
    """

    domain, codomain = constraints.real_vector, constraints.simplex

    def _forward(self, x: Node) -> Pair:
        odds = x - _log_remaining(x)
        zero = pg.zeros((*x.shape[:-1], 1), x.dtype)
        log_left = pg.concatenate([zero, pg.cumsum(-softplus(odds), -1)], -1)
        log_y = log_left - pg.concatenate([softplus(-odds), zero], -1)
        return pg.exp(log_y), pg.sum(log_y, -1)

    def _inverse(self, y: Node) -> Node:
        later = reverse_cumsum(y[..., 1:])
        return pg.log(y[..., :-1]) - pg.log(later) + _log_remaining(later)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)


class ZeroSum(Bijector):
    """Onto the arrays that sum to zero along each of the last `event_dim` axes, each one longer.

    Along each axis a zero is appended, and the result reflected so that the last unit vector goes
    to the direction of (1, ..., 1). Lengths are kept, and so are volumes measured within the
    subspace, as the density of `ZeroSumNormal` measures them: the log determinant is zero.
    """

    def __init__(self, event_dim: int = 1) -> None:
        self.codomain = constraints.zero_sum(event_dim)
        self.domain = constraints.independent(constraints.real, event_dim)

    def _forward(self, x: Node) -> Pair:
        for axis in range(x.ndim - self.event_dim, x.ndim):
            total, root = pg.sum(x, axis, keepdims=True), (x.shape[axis] + 1) ** 0.5
            x = pg.concatenate([x - total / (root * (root + 1)), -total / root], axis)
        return x, pg.zeros((), x.dtype)

    def _inverse(self, y: Node) -> Node:
        for axis in range(y.ndim - self.event_dim, y.ndim):
            last, root = along(y, axis, slice(-1, None)), y.shape[axis] ** 0.5
            y = along(y, axis, slice(-1)) - last / (root + 1)
        return y

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self.event_dim], *(n + 1 for n in shape[-self.event_dim :]))

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self.event_dim], *(n - 1 for n in shape[-self.event_dim :]))


class Permute(Bijector):
    """y[i] = x[permutation[i]]."""

    domain = codomain = constraints.real_vector

    def __init__(self, permutation: ArrayLike) -> None:
        self.permutation = order = pg.asarray(permutation)
        if order.ndim != 1 or order.dtype.kind not in "iu":
            raise TypeError(f"A permutation must be a vector of integers, not {permutation!r}.")
        is_complete = pg.all(pg.sort(order) == pg.arange(order.shape[0]))
        rule = "permutation must hold each of 0, 1, ..., n - 1 once"
        Requirement(is_complete, rule, {"permutation": order}).enforce("Permute")

    def _forward(self, x: Node) -> Pair:
        return _reorder(x, self.permutation), pg.zeros((), x.dtype)

    def _inverse(self, y: Node) -> Node:
        return _reorder(y, pg.argsort(self.permutation))


class LowerCholeskyAffine(Bijector):
    """y = loc + scale_tril x, for a lower triangular matrix with a positive diagonal."""

    domain = codomain = constraints.real_vector

    def __init__(self, loc: ArrayLike, scale_tril: ArrayLike) -> None:
        self.loc = self._parameter("loc", loc, constraints.real)
        self.scale_tril = self._parameter("scale_tril", scale_tril, constraints.lower_cholesky)
        self.parameter_shape = pg.broadcast_shapes(self.loc.shape, self.scale_tril.shape[:-1])

    def _forward(self, x: Node) -> Pair:
        return self.loc + times(pg.tril(self.scale_tril), x), log_diagonal_sum(self.scale_tril)

    def _inverse(self, y: Node) -> Node:
        return solve_vector(self.scale_tril, y - self.loc)


def _reorder(x: Node, order: Node) -> Node:
    lengths = order.shape[0], x.shape[-1]
    message = "a permutation of {} entries cannot reorder {}"
    return require(x, lengths[0] == lengths[1], message, *lengths)[..., order]


def _log_remaining(x: Node) -> Node:
    return pg.log(x.shape[-1] - pg.arange(x.shape[-1]))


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
        onwards = reverse_cumsum(pg.square(y))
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
