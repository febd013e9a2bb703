"""Normal and t distributions over vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.random import Keys
from probgraph.core.special.stirling import LOG_SQRT_2PI, digamma_rise, log_rising_ratio
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    Shape,
    exactly_one,
    float_dtype,
)
from probgraph.distributions.base.missing import Marginalisable
from probgraph.distributions.base.parameters import Parameter, check_rows, checked_length
from probgraph.distributions.bijectors import ZeroSum
from probgraph.distributions.constraints import (
    Constraint,
    last_axes,
    lower_cholesky,
    nonsingular_positive_definite,
    positive,
    real,
)
from probgraph.distributions.continuous.normal import NORMAL_ENTROPY, standard_log_prob
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.triangular import (
    cholesky,
    cholesky_from_root,
    diagonal,
    gram,
    identity_like,
    log_diagonal_sum,
    solve,
    solve_vector,
    times,
)


def observed_covariance(covariance: Node, observed: Node) -> Node:
    """The covariance, with each missing entry made independent and of variance 1."""
    both = observed[..., None] & observed[..., None, :]
    return pg.where(both, covariance, identity_like(covariance))


class GaussianVector(Marginalisable):
    """The base of normal distributions over vectors, any of whose entries may be missing.

    A family defines `_log_prob_observed`, and `_regression` or else `_complete`.
    """

    support = constraints.real_vector

    def _regression(self, residual: Node, observed: Node) -> Node:
        """The mean of X - E[X], given that its observed entries equal `residual`."""
        raise self._lacks("conditional means")

    def _complete(self, rng: Keys, x: Node, observed: Node) -> Node:
        """Matheron's rule: an unconditional draw, plus the regression on its residuals."""
        free = self._sample(rng, pg.broadcast_shapes(self.batch_shape, x.shape[:-1]))
        return free + self._regression(pg.where(observed, x - free, 0), observed)


class Elliptical(Distribution):
    """The base of families with a `loc`, which may be one number for every entry, and a matrix."""

    loc = Parameter(real, 0.0)

    @property
    def _matrix(self) -> Node:
        """The parameter that has a row for each entry."""
        return next(x for name, x in self.parameters.items() if self._rank(name) == 2)

    def _rank(self, name: str) -> int:
        return 1 if name == "loc" else self._declared[name].constraint.event_dim

    def _batch_shapes(self) -> Iterator[Shape]:
        for name, x in self.parameters.items():
            yield x.shape[: max(x.ndim - self._rank(name), 0)]

    def _event_shape(self) -> Shape:
        vectors = {name: x for name, x in self.parameters.items() if self._rank(name) == 1}
        check_rows(self, self._matrix, **vectors)
        return (self._matrix.shape[-2],)

    def _mean(self) -> Node:
        return self.loc


class MultivariateNormal(Elliptical, GaussianVector):
    """p(x) = exp(-(x - loc)' Σ⁻¹ (x - loc) / 2) / √det(2π Σ).

    Args:
        loc: The mean: a vector, or one number for every entry.
        covariance_matrix: Σ.
        precision_matrix: Σ⁻¹.
        scale_tril: The lower Cholesky factor of Σ. Give exactly one of the three matrices.
    """

    loc = Parameter(real, 0.0)
    covariance_matrix = Parameter(nonsingular_positive_definite, None)
    precision_matrix = Parameter(nonsingular_positive_definite, None)
    scale_tril = Parameter(lower_cholesky, None)

    def _recompute(self) -> None:
        exactly_one(self, "covariance_matrix", "precision_matrix", "scale_tril")
        super()._recompute()

    @property
    def _log_volume(self) -> Node:
        """log √det Σ."""
        if self.precision_matrix is None:
            return log_diagonal_sum(covariance_root(self))
        return -log_diagonal_sum(cholesky(self.precision_matrix))

    def _log_prob(self, x: Node) -> Node:
        if self.precision_matrix is None:
            z = solve_vector(covariance_root(self), x - self.loc)
        else:
            z = times(cholesky(self.precision_matrix).mT, x - self.loc)
        return pg.sum(standard_log_prob(z), -1) - self._log_volume

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        z = variates.normal(rng, shape + self.event_shape, self._dtype)
        return self.loc + times(covariance_root(self), z)

    def _variance(self) -> Node:
        return diagonal(covariance_of(self))

    def _entropy(self) -> Node:
        return self.event_shape[0] * NORMAL_ENTROPY + self._log_volume

    def _typical_range(self) -> Pair:
        return _around(self.loc, pg.sqrt(self._variance()))

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        factor = self._observed_factor(observed)
        z = solve_vector(factor, pg.where(observed, x - self.loc, 0))
        return pg.sum(pg.where(observed, standard_log_prob(z), 0), -1) - log_diagonal_sum(factor)

    def _regression(self, residual: Node, observed: Node) -> Node:
        factor = self._observed_factor(observed)
        return times(covariance_of(self), _inverse_times(factor, residual))

    def _score_and_precision(self, x: Node, observed: np.ndarray) -> Pair:
        is_at_hand = observed.all() and self.precision_matrix is None
        factor = (
            covariance_root(self) if is_at_hand else self._observed_factor(pg.constant(observed))
        )
        whitened = solve_vector(factor, pg.where(observed, self.loc - x, 0))
        inverse = solve(factor, identity_like(factor))
        return solve_vector(factor, whitened, transposed=True), pg.sum(pg.square(inverse), -2)

    def _complete(self, rng: Keys, x: Node, observed: Node) -> Node:
        """Gaps that are known, and the same for all, take one factorisation at most."""
        known = known_value(observed)
        if known is None or len(np.unique(known.reshape(-1, known.shape[-1]), axis=0)) != 1:
            return super()._complete(rng, x, observed)
        mask = known[(0,) * (known.ndim - 1)]
        if mask.all() or not mask.any():
            return super()._complete(rng, x, observed)
        seen, gaps = np.flatnonzero(mask), np.flatnonzero(~mask)
        order, count, residual = np.r_[seen, gaps], len(seen), (x - self.loc)[..., seen]
        shape = pg.broadcast_shapes(self.batch_shape, x.shape[:-1])
        noise = variates.normal(rng, (*shape, len(gaps)), self._dtype)
        if (precision := self.precision_matrix) is not None:
            factor = cholesky(precision[..., gaps[:, None], gaps])
            linear = solve_vector(factor, times(precision[..., gaps[:, None], seen], residual))
            new = solve_vector(factor, noise - linear, transposed=True)
        else:
            factor = self._reordered_factor(order)
            z = solve_vector(factor[..., :count, :count], residual)
            new = times(factor[..., count:, :count], z) + times(factor[..., count:, count:], noise)
        return self.loc + new[..., np.maximum(np.cumsum(~mask) - 1, 0)]

    def _reordered_factor(self, order: np.ndarray) -> Node:
        if (np.diff(order) > 0).all():
            return covariance_root(self)
        covariance = covariance_of(self)[..., order[:, None], order]
        if self.scale_tril is None:
            return cholesky(covariance)
        return cholesky_from_root(covariance, covariance_root(self)[..., order, :])

    def _observed_factor(self, observed: Node) -> Node:
        """The Cholesky factor once each missing entry is swapped for an independent unit normal."""

        def factor(mask: Node) -> Node:
            covariance = observed_covariance(covariance_of(self), mask)
            if self.covariance_matrix is not None:
                return cholesky(covariance)
            rows = mask[..., None]
            parts = (
                pg.where(rows, covariance_root(self), 0),
                pg.where(rows, 0, identity_like(covariance_root(self))),
            )
            return cholesky_from_root(covariance, pg.concatenate(pg.broadcast_arrays(*parts), -1))

        known = known_value(observed)
        if known is None or known.ndim == 1 or self._matrix.ndim > 2:
            return factor(observed)
        # Rows with the same gaps share one factorisation.
        patterns, kind = np.unique(known.reshape(-1, known.shape[-1]), axis=0, return_inverse=True)
        return factor(pg.constant(patterns))[
            0 if len(patterns) == 1 else kind.reshape(known.shape[:-1])
        ]


class LowRankMultivariateNormal(Elliptical, GaussianVector):
    """The normal with Σ = W W' + diag(cov_diag), for a `cov_factor` W of n rows and k columns.

    Every method costs n k², since no n by n matrix is formed.

    Args:
        loc: The mean: a vector, or one number for every entry.
        cov_factor: W, of shape (..., n, k).
        cov_diag: The positive variances of the independent noise, of shape (..., n).
    """

    loc = Parameter(real)
    cov_factor = Parameter(constraints.real_matrix)
    cov_diag = Parameter(constraints.independent(positive, 1))

    def _latent_factors(self, residual: Node, weights: Node) -> Node:
        linear = times(self.cov_factor.mT, weights * residual)
        return _inverse_times(capacitance_factor(self, weights), linear)

    def _log_prob(self, x: Node) -> Node:
        return self._log_prob_observed(x, pg.ones(self.event_shape, bool))

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        # Woodbury's identity as a sum of two squares: its usual difference cancels for small noise.
        weights, residual = pg.where(observed, 1 / self.cov_diag, 0), x - self.loc
        factors = self._latent_factors(residual, weights)
        z = (residual - times(self.cov_factor, factors)) / pg.sqrt(self.cov_diag)
        noise = pg.where(observed, standard_log_prob(z) - 0.5 * pg.log(self.cov_diag), 0)
        hidden = 0.5 * pg.sum(pg.square(factors), -1) + log_diagonal_sum(
            capacitance_factor(self, weights)
        )
        return pg.sum(noise, -1) - hidden

    def _regression(self, residual: Node, observed: Node) -> Node:
        weights = pg.where(observed, 1 / self.cov_diag, 0)
        return times(self.cov_factor, self._latent_factors(residual, weights))

    def _score_and_precision(self, x: Node, observed: np.ndarray) -> Pair:
        weights, residual = pg.where(observed, 1 / self.cov_diag, 0), x - self.loc
        explained = times(self.cov_factor, self._latent_factors(residual, weights))
        whitened = solve(capacitance_factor(self, weights), self.cov_factor.mT)
        leverage = weights * pg.sum(pg.square(whitened), -2)
        return weights * (explained - residual), (1 - leverage) / self.cov_diag

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        noise, factors = (
            variates.normal(rng, (*shape, n), self._dtype) for n in self.cov_factor.shape[-2:]
        )
        return self.loc + times(self.cov_factor, factors) + pg.sqrt(self.cov_diag) * noise

    def _variance(self) -> Node:
        return pg.sum(pg.square(self.cov_factor), -1) + self.cov_diag

    def _entropy(self) -> Node:
        return self.event_shape[0] * NORMAL_ENTROPY + low_rank_log_volume(self)

    def _typical_range(self) -> Pair:
        return _around(self.loc, pg.sqrt(self._variance()))


class MultivariateStudentT(Elliptical):
    """p(x) ∝ (1 + |z|² / df)^(-(df + n) / 2), where x = loc + scale_tril z has n entries.

    Args:
        df: The degrees of freedom, which are positive.
        loc: The centre: a vector, or one number for every entry.
        scale_tril: The lower Cholesky factor of the scale matrix. It is required.
    """

    df = Parameter(positive)
    loc = Parameter(real, 0.0)
    scale_tril = Parameter(lower_cholesky, None)
    support = constraints.real_vector

    def _recompute(self) -> None:
        if self.scale_tril is None:
            raise TypeError("MultivariateStudentT needs a scale_tril.")
        super()._recompute()

    @property
    def _log_height(self) -> Node:
        n = self.event_shape[0]
        standard = log_rising_ratio(self.df / 2, n / 2) - n * LOG_SQRT_2PI
        return standard - log_diagonal_sum(self.scale_tril)

    @property
    def _squared_scales(self) -> Node:
        return pg.sum(pg.square(pg.tril(self.scale_tril)), -1)

    def _log_prob(self, x: Node) -> Node:
        z = solve_vector(self.scale_tril, x - self.loc) / pg.sqrt(self.df)[..., None]
        # Beyond 1e15 the 1 in 1 + |z|² is lost anyway, so z can be shrunk lest it overflow.
        shrink = pg.stop_gradient(pg.maximum(pg.max(pg.abs(z), -1) / 1e15, 1))
        log_size = pg.log1p(pg.sum(pg.square(z / shrink[..., None]), -1)) + 2 * pg.log(shrink)
        return self._log_height - (self.df + self.event_shape[0]) / 2 * log_size

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        z = variates.normal(rng, shape + self.event_shape, self._dtype)
        log_weight = variates.log_gamma(rng, self.df / 2, shape, self._dtype) - pg.log(self.df / 2)
        return self.loc + times(pg.tril(self.scale_tril), z) * pg.exp(-log_weight / 2)[..., None]

    def sample_missing(self, rng: Keys, value: ArrayLike, observed: ArrayLike) -> Node:
        """`value`, with the entries that are not `observed` drawn given those that are.

        It is normal with a precision that is scaled by w, which given k whitened entries z is
        Gamma((df + k) / 2, (df + |z|²) / 2).
        """
        normal = MultivariateNormal(scale_tril=self.scale_tril)
        x, mask = normal._with_gaps(self._as_value(value), observed)
        residual = pg.where(mask, x - self.loc, 0)
        z = solve_vector(normal._observed_factor(mask), residual)
        shape = pg.broadcast_shapes(self.batch_shape, x.shape[:-1])
        log_gamma = variates.log_gamma(rng, (self.df + pg.sum(mask, -1)) / 2, shape, self._dtype)
        log_rate = pg.log((self.df + pg.sum(pg.square(z), -1)) / 2)
        scale = pg.exp((log_rate - log_gamma) / 2)[..., None]
        drawn = self.loc + scale * normal.sample_missing(rng, residual / scale, mask)
        return self._if_valid(pg.where(mask, x, drawn))

    def _mean(self) -> Node:
        return pg.where(self.df[..., None] > 1, self.loc, math.nan)

    def _variance(self) -> Node:
        df = self.df[..., None]
        diverged = pg.where(df > 1, math.inf, math.nan)
        return pg.where(df > 2, self._squared_scales * (df / (df - 2)), diverged)

    def _entropy(self) -> Node:
        a, k = self.df / 2, self.event_shape[0] / 2
        return (a + k) * digamma_rise(a, k) - self._log_height

    def _typical_range(self) -> Pair:
        return _around(self.loc, pg.sqrt(self._squared_scales))


class MatrixNormal(Distribution):
    """X = loc + A Z B', for a matrix Z of standard normals with n rows and p columns.

    The covariance of X[i, j] and X[k, l] is (A A')[i, k] (B B')[j, l]. No method forms that matrix
    of n p rows.

    Args:
        loc: The mean, which broadcasts to (..., n, p).
        scale_tril_row: A, the lower Cholesky factor of the covariance between the rows.
        scale_tril_column: B, that of the covariance between the columns.
    """

    loc = Parameter(real)
    scale_tril_row = Parameter(lower_cholesky)
    scale_tril_column = Parameter(lower_cholesky)
    support = constraints.real_matrix

    def _batch_shapes(self) -> Iterator[Shape]:
        return (x.shape[:-2] for x in self.parameters.values())

    def _event_shape(self) -> Shape:
        sides = self.scale_tril_row.shape[-1], self.scale_tril_column.shape[-1]
        for given, side in zip(reversed(self.loc.type.shape), reversed(sides)):
            if isinstance(side, int) and given not in (None, 1, side):
                raise ShapeError(
                    f"In MatrixNormal, loc has shape {self.loc.type.shape}, "
                    f"but the factors are for a matrix of shape {sides}."
                )
        return sides

    @property
    def _log_volume(self) -> Node:
        n, p = self.event_shape
        rows, columns = map(log_diagonal_sum, (self.scale_tril_row, self.scale_tril_column))
        return p * rows + n * columns

    def whiten(self, x: Node) -> Node:
        """The Z that gives x."""
        return solve(self.scale_tril_column, solve(self.scale_tril_row, x - self.loc).mT).mT

    def unwhiten(self, z: Node) -> Node:
        """The X that z gives."""
        return self.loc + pg.tril(self.scale_tril_row) @ z @ pg.tril(self.scale_tril_column).mT

    def _log_prob(self, x: Node) -> Node:
        return pg.sum(standard_log_prob(self.whiten(x)), (-2, -1)) - self._log_volume

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self.unwhiten(variates.normal(rng, shape + self.event_shape, self._dtype))

    def _mean(self) -> Node:
        return self.loc

    def _variance(self) -> Node:
        rows, columns = (
            pg.sum(pg.square(pg.tril(x)), -1) for x in (self.scale_tril_row, self.scale_tril_column)
        )
        return rows[..., None] * columns[..., None, :]

    def _entropy(self) -> Node:
        return math.prod(self.event_shape) * NORMAL_ENTROPY + self._log_volume

    def _typical_range(self) -> Pair:
        return _around(self.loc, pg.sqrt(self._variance()))


class ZeroSumNormal(Distribution):
    """Independent Normal(0, scale) entries, given that they sum to zero along each event axis.

    As in NumPyro and PyMC, the density is per unit of volume within that subspace.

    Args:
        scale: The standard deviation before conditioning on the sums.
        event_shape: The lengths of the axes along which the entries sum to zero.
    """

    scale = Parameter(positive)

    def __init__(self, scale: ArrayLike, event_shape: Any) -> None:
        lengths = event_shape if isinstance(event_shape, Sequence) else [event_shape]
        if not lengths:
            raise ValueError("In ZeroSumNormal, event_shape must have at least one axis.")
        self._lengths = tuple(checked_length(self, "each of event_shape", n) for n in lengths)
        super().__init__(scale)

    @property
    def support(self) -> Constraint:
        return constraints.zero_sum(self.event_dim)

    def _event_shape(self) -> Shape:
        return self._lengths

    @property
    def _freedom(self) -> Any:
        return math.prod(n - 1 for n in self._lengths)

    @property
    def _entry_scale(self) -> Node:
        return pg.expand_dims(self.scale, last_axes(self.event_dim))

    def _log_prob(self, x: Node) -> Node:
        squares = pg.sum(pg.square(x / self._entry_scale), last_axes(self.event_dim))
        return -0.5 * squares - self._freedom * (pg.log(self.scale) + LOG_SQRT_2PI)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        size = (*shape, *(n - 1 for n in self._lengths))
        return self._from_free(variates.normal(rng, size, self._dtype))

    def _from_free(self, z: Node) -> Node:
        return self._entry_scale * ZeroSum(self.event_dim).forward(z)

    def _mean(self) -> Node:
        return self._zero

    def _variance(self) -> Node:
        return pg.square(self._entry_scale) * (self._freedom / math.prod(self._lengths))

    def _entropy(self) -> Node:
        return self._freedom * (NORMAL_ENTROPY + pg.log(self.scale))

    def _typical_range(self) -> Pair:
        end = self._from_free(pg.ones([n - 1 for n in self._lengths], self._dtype))
        return -end, end


def _around(centre: Node, reach: Node) -> Pair:
    return centre - reach, centre + reach


def _inverse_times(factor: Node, vector: Node) -> Node:
    """(L L')⁻¹ v."""
    return solve_vector(factor, solve_vector(factor, vector), transposed=True)


def covariance_root(d: MultivariateNormal) -> Node:
    """A matrix A with A A' = Σ. It is lower triangular unless the precision was given."""
    if d.precision_matrix is not None:
        return solve(cholesky(d._matrix), identity_like(d._matrix), transposed=True)
    return cholesky(d._matrix) if d.scale_tril is None else pg.tril(d.scale_tril)


def covariance_of(d: MultivariateNormal) -> Node:
    """Σ, in whichever form it was given."""
    return gram(covariance_root(d)) if d.covariance_matrix is None else d.covariance_matrix


def capacitance_factor(d: LowRankMultivariateNormal, weights: Node) -> Node:
    """The Cholesky factor of I + W' diag(weights) W, the precision of the k latent factors."""
    inner = (d.cov_factor * weights[..., None]).mT @ d.cov_factor
    return cholesky(inner + identity_like(inner))


def low_rank_log_volume(d: LowRankMultivariateNormal) -> Node:
    """log √det Σ."""
    weights = pg.ones(d.event_shape, float_dtype(d)) / d.cov_diag
    return log_diagonal_sum(capacitance_factor(d, weights)) - 0.5 * pg.sum(pg.log(weights), -1)
