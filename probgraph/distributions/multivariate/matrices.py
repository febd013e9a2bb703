"""Correlation and covariance matrices, and their Cholesky factors.

These families are written in terms of a triangle with independent entries, normal below the
diagonal and chi on it (Bartlett 1933). A Wishart factor is that triangle times the scale's
factor, an inverse Wishart's takes its inverse, and an LKJ factor is the triangle with each row
scaled to length 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.numpy.manipulation import diagonal_matrix
from probgraph.core.primitives.random import Keys
from probgraph.core.special.stirling import (
    digamma_excess,
    digamma_rise,
    log_gamma_density,
    log_peak,
    log_rising_ratio,
)
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Distribution, Pair, Shape, exactly_one
from probgraph.distributions.base.parameters import Parameter, Requirement, checked_length
from probgraph.distributions.bijectors import (
    CorrCholesky,
    CorrelationFromCholesky,
    CovarianceFromCholesky,
)
from probgraph.distributions.constraints import (
    lower_cholesky,
    nonsingular_positive_definite,
    positive,
    positive_definite,
)
from probgraph.distributions.continuous.normal import NORMAL_ENTROPY, standard_log_prob
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import is_moderate
from probgraph.distributions.numerics.triangular import (
    cholesky,
    diagonal,
    gram,
    identity_like,
    solve,
    triangle_size,
)

_LOG_2 = math.log(2)


class _Triangular(Distribution):
    """The base of these families, in which half of A[i, i]² is Gamma(_shapes[i])."""

    @property
    def _shapes(self) -> Node:
        raise NotImplementedError

    @property
    def _rows(self) -> Node:
        return pg.arange(self.event_shape[0])

    def _draw_triangle(self, rng: Keys, shape: Shape) -> Node:
        size = shape + self.event_shape
        log_gammas = variates.log_gamma(rng, self._shapes, size[:-1], self._dtype)
        below = pg.tril(variates.normal(rng, size, self._dtype), -1)
        return below + diagonal_matrix(pg.exp((log_gammas + _LOG_2) / 2))

    def _triangle(self, below: ArrayLike, on: Node) -> Node:
        rows = self._rows
        return pg.where(rows[:, None] > rows, below, diagonal_matrix(on))


class _Correlations(_Triangular):
    """What LKJ and LKJCholesky share: each density is a product of powers of L[i, i]."""

    concentration = Parameter(positive, 1.0)

    def __init__(self, dimension: Any, concentration: ArrayLike = 1.0) -> None:
        self.dimension = checked_length(self, "dimension", dimension)
        super().__init__(concentration)

    def _event_shape(self) -> Shape:
        return self.dimension, self.dimension

    @property
    def _shapes(self) -> Node:
        return self.concentration[..., None] + (self.dimension - 1 - self._rows) / 2

    @property
    def _powers(self) -> Node:
        raise NotImplementedError

    @property
    def _log_normaliser(self) -> Node:
        b, half = self._shapes, self._rows / 2
        return pg.sum(half * pg.log(math.pi / b) - log_rising_ratio(b, half), -1)

    @property
    def _correlation_variance(self) -> Node:
        return 1 / (2 * self.concentration[..., None, None] + (self.dimension - 1))

    def _log_prob_of_factor(self, factor: Node) -> Node:
        # A huge power would magnify the rounding of a diagonal entry near 1, but not of the rest.
        plain, rest = pg.log(diagonal(factor)), pg.sum(pg.square(pg.tril(factor, -1)), -1)
        careful = pg.where(rest < 0.5, 0.5 * pg.log1p(-rest), plain)
        logs = pg.where(is_moderate(self.concentration, factor)[..., None], plain, careful)
        return pg.sum(self._powers * logs, -1) - self._log_normaliser

    def _draw_factor(self, rng: Keys, shape: Shape) -> Node:
        triangle = self._draw_triangle(rng, shape)
        return triangle / pg.linalg.norm(triangle, axis=-1, keepdims=True)

    def _entropy(self) -> Node:
        mean_logs = -0.5 * digamma_rise(self._shapes, self._rows / 2)
        return self._log_normaliser - pg.sum(self._powers * mean_logs, -1)

    def _typical_factors(self) -> Pair:
        reach = pg.minimum(pg.sqrt(self._correlation_variance[..., 0]), 1)
        free = reach * pg.ones(triangle_size(self.dimension - 1), self._dtype)
        return CorrCholesky().forward(-free), CorrCholesky().forward(free)


class LKJ(_Correlations):
    """p(R) ∝ det(R)^(concentration - 1) over correlation matrices (Lewandowski et al. 2009).

    Args:
        dimension: The number of rows.
        concentration: Positive. At 1 every correlation matrix is equally likely, and larger values
            favour weak correlations.
    """

    support = constraints.corr_matrix

    @property
    def _powers(self) -> Node:
        return 2 * (self.concentration[..., None] - 1)

    def _log_prob(self, x: Node) -> Node:
        return self._log_prob_of_factor(cholesky(x))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return CorrelationFromCholesky().forward(self._draw_factor(rng, shape))

    def _mean(self) -> Node:
        return pg.eye(self.dimension, dtype=self._dtype)

    def _variance(self) -> Node:
        return (1 - self._mean()) * self._correlation_variance

    def _typical_range(self) -> Pair:
        low, high = self._typical_factors()
        return gram(low), gram(high)


class LKJCholesky(_Correlations):
    """The lower Cholesky factor of an `LKJ` matrix.

    Args:
        dimension: The number of rows.
        concentration: Positive. At 1 every correlation matrix is equally likely, and larger values
            favour weak correlations.
    """

    support = constraints.corr_cholesky

    @property
    def _powers(self) -> Node:
        return 2 * (self._shapes - 1)

    def _log_prob(self, x: Node) -> Node:
        return self._log_prob_of_factor(x)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._draw_factor(rng, shape)

    @property
    def _diagonal_moments(self) -> Pair:
        """E[L[i, i]²], and the log of the share of it that is the squared mean."""
        b, total = self._shapes, self._shapes[..., :1]
        return b / total, 2 * (log_rising_ratio(b, 0.5) - log_rising_ratio(total, 0.5))

    def _mean(self) -> Node:
        square, log_share = self._diagonal_moments
        return diagonal_matrix(pg.sqrt(square * pg.exp(log_share)))

    def _variance(self) -> Node:
        square, log_share = self._diagonal_moments
        return self._triangle(self._correlation_variance, -square * pg.expm1(log_share))

    def _typical_range(self) -> Pair:
        return self._typical_factors()


class _Covariances(_Triangular):
    """What the Wishart families and their inverses share, all of it about the factor."""

    concentration = Parameter(positive)
    scale_matrix = Parameter(nonsingular_positive_definite, None)
    rate_matrix = Parameter(nonsingular_positive_definite, None)
    scale_tril = Parameter(lower_cholesky, None)
    support = lower_cholesky

    def _event_shape(self) -> Shape:
        exactly_one(self, "scale_matrix", "rate_matrix", "scale_tril")
        return (scale_factor(self).shape[-1],) * 2

    def _relations(self) -> Iterator[Requirement]:
        rule = "concentration must be above the number of rows less 1"
        holds = self.concentration > self.event_shape[0] - 1
        yield Requirement(holds, rule, {"concentration": self.concentration})

    @property
    def _shapes(self) -> Node:
        return (self.concentration[..., None] - self._rows) / 2

    @property
    def _log_scales(self) -> Node:
        return pg.log(diagonal(scale_factor(self)))

    @property
    def _mean_log_chi(self) -> Node:
        return 0.5 * (pg.log(2 * self._shapes) + digamma_excess(self._shapes))

    @property
    def _mean_log_diagonal(self) -> Node:
        """E[log L[i, i]], for the factor L."""
        return self._log_scales + self._mean_log_chi

    def _factor(self, triangle: Node) -> Node:
        return scale_factor(self) @ triangle

    def _log_prob_of_factor(self, factor: Node) -> Node:
        triangle = solve(scale_factor(self), pg.tril(factor))
        return self._log_prob_of_triangle(triangle, pg.log(diagonal(factor)) - self._log_scales)

    def _log_prob_of_triangle(self, triangle: Node, log_chi: Node) -> Node:
        """Its log density, less the log Jacobian of multiplying by the scale's factor."""
        excess = pg.square(diagonal(triangle)) / 2 - self._shapes
        on = log_gamma_density(self._shapes, -_LOG_2, 2 * log_chi, excess) + _LOG_2 + log_chi
        below = pg.sum(pg.tril(standard_log_prob(triangle), -1), -1)
        return pg.sum(on + below - (self._rows + 1) * self._log_scales, -1)

    def _log_prob(self, x: Node) -> Node:
        return self._log_prob_of_factor(x)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._factor(self._draw_triangle(rng, shape))

    def _entropy(self) -> Node:
        a, rows = self._shapes, self._rows
        chi = 0.5 * pg.log(a / 2) - log_peak(a) + (0.5 - a) * digamma_excess(a)
        return pg.sum(chi + rows * NORMAL_ENTROPY + (rows + 1) * self._log_scales, -1)

    def _typical_range(self) -> Pair:
        a, below = self._shapes, self.event_shape[0] ** -0.5
        centre, ratio = pg.sqrt(2 * a), pg.exp(pg.minimum(0.5 / pg.sqrt(a), 1))
        low, high = self._triangle(-below, centre / ratio), self._triangle(below, centre * ratio)
        return self._factor(low), self._factor(high)


class _Inverted(_Covariances):
    """The factor is the scale's times A⁻¹, where A' A is a standard Wishart matrix.

    Inverting a triangle of n rows has the Jacobian ∏ A[i, i]^-(n + 1).
    """

    @property
    def _shapes(self) -> Node:
        return pg.flip(super()._shapes, -1)

    @property
    def _mean_log_diagonal(self) -> Node:
        return self._log_scales - self._mean_log_chi

    def _factor(self, triangle: Node) -> Node:
        return solve(triangle, scale_factor(self).mT, transposed=True).mT

    def _log_prob_of_factor(self, factor: Node) -> Node:
        log_chi = self._log_scales - pg.log(diagonal(factor))
        scored = self._log_prob_of_triangle(solve(factor, scale_factor(self)), log_chi)
        return scored + (self.event_shape[0] + 1) * pg.sum(log_chi, -1)

    def _entropy(self) -> Node:
        return super()._entropy() - (self.event_shape[0] + 1) * pg.sum(self._mean_log_chi, -1)

    def _typical_range(self) -> Pair:
        return super()._typical_range()[::-1]

    def _diverged(self, has_mean: ArrayLike = False) -> Node:
        """A moment that is not finite. Without a mean, it is undefined for an entry of any sign."""
        is_infinite = pg.eye(self.event_shape[0], dtype=bool) | has_mean
        return pg.astype(pg.where(is_infinite, math.inf, math.nan), self._dtype)


class _MultipliedOut(_Covariances):
    """The matrix L L', for the factor L of the next base class."""

    support = positive_definite

    def _log_prob(self, x: Node) -> Node:
        factor, log_det = CovarianceFromCholesky().inverse_and_log_det(x)
        return self._log_prob_of_factor(factor) + log_det

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return gram(super()._sample(rng, shape))

    def _entropy(self) -> Node:
        powers = self.event_shape[0] - self._rows
        return super()._entropy() + pg.sum(_LOG_2 + powers * self._mean_log_diagonal, -1)

    def _typical_range(self) -> Pair:
        low, high = super()._typical_range()
        return gram(low), gram(high)

    @property
    def _scale_products(self) -> Pair:
        """S[i, j]² and S[i, i] S[j, j]."""
        scale = gram(scale_factor(self))
        return pg.square(scale), diagonal(scale)[..., None] * diagonal(scale)[..., None, :]


class Wishart(_MultipliedOut):
    """p(W) ∝ det(W)^((concentration - n - 1) / 2) exp(-trace(S⁻¹ W) / 2), for n rows.

    Args:
        concentration: The degrees of freedom, above the number of rows less 1.
        scale_matrix: The scale S. The mean of a Wishart matrix is concentration S.
        rate_matrix: S⁻¹.
        scale_tril: The lower Cholesky factor of S. Give exactly one of the three matrices.
    """

    def _mean(self) -> Node:
        return self.concentration[..., None, None] * gram(scale_factor(self))

    def _variance(self) -> Node:
        return self.concentration[..., None, None] * pg.add(*self._scale_products)


class WishartCholesky(_Covariances):
    """The lower Cholesky factor of a `Wishart` matrix.

    Args:
        concentration: The degrees of freedom, above the number of rows less 1.
        scale_matrix: The scale S. The mean of a Wishart matrix is concentration S.
        rate_matrix: S⁻¹.
        scale_tril: The lower Cholesky factor of S. Give exactly one of the three matrices.
    """

    def _mean(self) -> Node:
        chi = pg.sqrt(2 * self._shapes) * pg.exp(log_rising_ratio(self._shapes, 0.5))
        return scale_factor(self) * chi[..., None, :]

    def _variance(self) -> Node:
        chi = -2 * self._shapes * pg.expm1(2 * log_rising_ratio(self._shapes, 0.5))
        return pg.square(scale_factor(self)) @ self._triangle(1, chi)


class InverseWishart(_MultipliedOut, _Inverted):
    """p(W) ∝ det(W)^(-(concentration + n + 1) / 2) exp(-trace(S W⁻¹) / 2), for n rows.

    Args:
        concentration: The degrees of freedom, above the number of rows n less 1.
        scale_matrix: The scale S. The mean of an inverse Wishart is S / (concentration - n - 1).
        rate_matrix: S⁻¹.
        scale_tril: The lower Cholesky factor of S. Give exactly one of the three matrices.
    """

    @property
    def _excess(self) -> Node:
        return self.concentration[..., None, None] - (self.event_shape[0] + 1)

    def _mean(self) -> Node:
        return pg.where(self._excess > 0, gram(scale_factor(self)) / self._excess, self._diverged())

    def _variance(self) -> Node:
        k, (squares, products) = self._excess, self._scale_products
        finite = ((k + 2) * squares + k * products) / ((k + 1) * pg.square(k) * (k - 2))
        return pg.where(k > 2, finite, self._diverged(k > 0))


class InverseWishartCholesky(_Inverted):
    """The lower Cholesky factor of an `InverseWishart` matrix.

    Args:
        concentration: The degrees of freedom, above the number of rows n less 1.
        scale_matrix: The scale S. The mean of an inverse Wishart is S / (concentration - n - 1).
        rate_matrix: S⁻¹.
        scale_tril: The lower Cholesky factor of S. Give exactly one of the three matrices.
    """

    def _mean(self) -> Node:
        b = self._shapes[..., None, :] - 0.5
        finite = scale_factor(self) * pg.exp(-log_rising_ratio(b, 0.5)) / pg.sqrt(2 * b)
        return pg.tril(pg.where(b > 0, finite, self._diverged()))

    def _variance(self) -> Node:
        """The entries of a column of A⁻¹ are uncorrelated, and those below its diagonal alike."""
        a = self._shapes[..., None, :]
        b = pg.where(a > 1, a, 2) - 0.5
        square, log_ratio = 1 / (2 * b - 1), log_rising_ratio(b, 0.5)
        on = -square * pg.expm1(pg.log1p(-0.5 / b) - 2 * log_ratio)
        finite = pg.square(scale_factor(self)) @ self._triangle(square / (2 * b), on[..., 0, :])
        return pg.tril(pg.where(a > 1, finite, self._diverged(a > 0.5)))


def scale_factor(d: _Covariances) -> Node:
    """The lower Cholesky factor of a Wishart's scale matrix, in whichever form it was given."""
    if d.rate_matrix is None:
        return pg.tril(d.scale_tril) if d.scale_matrix is None else cholesky(d.scale_matrix)
    # Factorised from the last row up, the rate is M' M with M the inverse of the factor.
    inverse = pg.flip(cholesky(pg.flip(d.rate_matrix, (-2, -1))), (-2, -1)).mT
    return solve(inverse, identity_like(inverse))


def bartlett_shapes(d: _Triangular) -> Node:
    """For each row i of Bartlett's triangle A, the shape of the gamma variable A[i, i]² / 2."""
    return d._shapes


def from_bartlett(d: _Covariances, triangle: Node) -> Node:
    """The value of a Wishart family, or of an inverse one, that Bartlett's triangle gives."""
    factor = d._factor(triangle)
    return gram(factor) if isinstance(d, _MultipliedOut) else factor
