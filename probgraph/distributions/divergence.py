"""Kullback-Leibler divergences in closed form.

Where it can be, each is a sum of terms that are never negative, so that close distributions
lose no digits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import ShapeError
from probgraph.core.numpy.manipulation import diagonal_matrix
from probgraph.core.primitives.identity import require
from probgraph.core.special.stirling import digamma_excess, log_peak, small_log1pmx
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    as_float,
    float_dtype,
    where_valid,
)
from probgraph.distributions.combinators.independent import Independent
from probgraph.distributions.constraints import last_axes
from probgraph.distributions.continuous.beta import Beta, BetaProportion
from probgraph.distributions.continuous.gamma import Chi2, Exponential, Gamma, InverseGamma
from probgraph.distributions.continuous.location_scale import Cauchy, Laplace
from probgraph.distributions.continuous.normal import HalfNormal, LogNormal, Normal
from probgraph.distributions.continuous.uniform import Uniform
from probgraph.distributions.discrete.binomial import (
    Bernoulli,
    Binomial,
    outcome_log_probs,
    outcome_probs,
)
from probgraph.distributions.discrete.categorical import (
    Categorical,
    OrderedLogistic,
    OrderedProbit,
    category_log_probs,
)
from probgraph.distributions.discrete.poisson import Geometric, Poisson
from probgraph.distributions.multivariate.dirichlet import Dirichlet, Multinomial
from probgraph.distributions.multivariate.normal import (
    LowRankMultivariateNormal,
    MultivariateNormal,
    capacitance_factor,
    covariance_of,
    covariance_root,
    low_rank_log_volume,
)
from probgraph.distributions.numerics.triangular import (
    cholesky,
    diagonal,
    gram,
    solve,
    solve_vector,
)

Rule = Callable[[Any, Any], Node]

# By exact type, since a subclass may well have another density.
_RULES: dict[tuple[type, type], Rule] = {}


def kl_divergence(p: Distribution, q: Distribution) -> Node:
    """E[log p(X) - log q(X)] for X drawn from p, for each member of their broadcast batch.

    It is infinite where q rules out something that p allows, and NaN where a parameter is invalid.
    """
    if not isinstance(p, Distribution) or not isinstance(q, Distribution):
        raise TypeError(f"kl_divergence takes two distributions, not {p!r} and {q!r}.")
    rule = _RULES.get((type(p), type(q)))
    if rule is None:
        raise _unknown(p, q)
    if p.event_dim != q.event_dim or any(
        isinstance(m, int) and isinstance(n, int) and m != n
        for m, n in zip(p.event_shape, q.event_shape)
    ):
        raise ShapeError(f"The event shapes {p.event_shape} and {q.event_shape} differ.")
    result = pg.broadcast_to(rule(p, q), pg.broadcast_shapes(p.batch_shape, q.batch_shape))
    return where_valid(p, where_valid(q, result, math.nan), math.nan)


def _unknown(p: Distribution, q: Distribution) -> NotImplementedError:
    return NotImplementedError(
        f"No closed form is known for the KL divergence of {type(p).__name__} from "
        f"{type(q).__name__}. Estimate it as the mean of p.log_prob(x) - q.log_prob(x) over "
        "draws x from p."
    )


def _rule_for(*families: type) -> Callable[[Rule], Rule]:
    """Use a rule for each pair of these families that has none yet."""

    def register(rule: Rule) -> Rule:
        for first in families:
            for second in families:
                _RULES.setdefault((first, second), rule)
        return rule

    return register


def _deviance(log_ratio: Node) -> Node:
    """r - 1 - log r."""
    excess = pg.expm1(log_ratio)
    return pg.where(pg.abs(excess) < 0.25, -small_log1pmx(excess), excess - log_ratio)


def _mass_divergence(log_p: Node, log_q: Node) -> Node:
    """p log(p / q) - p + q, whose last two terms cancel in a sum over all outcomes."""
    p, q, log_ratio = pg.exp(log_p), pg.exp(log_q), log_q - log_p
    result = pg.where(log_ratio < 1, p * _deviance(log_ratio), q - p * (1 + log_ratio))
    return pg.where(log_p == -math.inf, q, pg.where(log_q == -math.inf, math.inf, result))


def _shape_divergence(a: Node, b: Node) -> Node:
    """The divergence between gammas of these concentrations that have the same mean."""
    return log_peak(a) - log_peak(b) + (a - b) * digamma_excess(a)


def _require_equal(result: Node, first: Any, second: Any, what: str) -> Node:
    return require(result, pg.all(pg.equal(first, second)), f"a KL divergence needs equal {what}")


@_rule_for(Normal)
@_rule_for(LogNormal)
def _normal(p: Any, q: Any) -> Node:
    return 0.5 * pg.square((p.loc - q.loc) / q.scale) + _half_normal(p, q)


@_rule_for(HalfNormal)
def _half_normal(p: Any, q: Any) -> Node:
    return 0.5 * _deviance(2 * pg.log(p.scale / q.scale))


@_rule_for(Laplace)
def _laplace(p: Laplace, q: Laplace) -> Node:
    ratio = p.scale / q.scale
    return _deviance(pg.log(ratio)) + ratio * _deviance(-pg.abs(p.loc - q.loc) / p.scale)


@_rule_for(Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Node:
    """Chyzak and Nielsen (2019)."""
    distance = pg.square(p.scale - q.scale) + pg.square(p.loc - q.loc)
    return pg.log1p(distance / (4 * p.scale * q.scale))


@_rule_for(Uniform)
def _uniform(p: Uniform, q: Uniform) -> Node:
    covers = (q.low <= p.low) & (p.high <= q.high)
    return pg.where(covers, pg.log((q.high - q.low) / (p.high - p.low)), math.inf)


@_rule_for(Gamma, Chi2, Exponential)
@_rule_for(InverseGamma)
def _gamma(p: Any, q: Any) -> Node:
    a, b = (as_float(1) if isinstance(d, Exponential) else d.concentration for d in (p, q))
    return _shape_divergence(a, b) + b * _deviance(pg.log((a / p.rate) / (b / q.rate)))


@_rule_for(Beta, BetaProportion)
def _beta(p: Beta, q: Beta) -> Node:
    pairs = (pg.broadcast_arrays(d.concentration1, d.concentration0) for d in (p, q))
    return _dirichlet_divergence(*(pg.stack(pair, -1) for pair in pairs))


@_rule_for(Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Node:
    return _dirichlet_divergence(p.concentration, q.concentration)


def _dirichlet_divergence(a: Node, b: Node) -> Node:
    a_total, b_total = (pg.sum(x, -1, keepdims=True) for x in (a, b))
    terms = _shape_divergence(a, b) + b * _deviance(pg.log((a / a_total) / (b / b_total)))
    return pg.sum(terms, -1) - _shape_divergence(a_total, b_total)[..., 0]


@_rule_for(Poisson)
def _poisson(p: Poisson, q: Poisson) -> Node:
    return pg.where(p.rate == 0, q.rate, _mass_divergence(pg.log(p.rate), pg.log(q.rate)))


@_rule_for(Bernoulli)
def _bernoulli(p: Any, q: Any) -> Node:
    success, failure = map(_mass_divergence, outcome_log_probs(p), outcome_log_probs(q))
    return success + failure


@_rule_for(Geometric)
def _geometric(p: Geometric, q: Geometric) -> Node:
    return _bernoulli(p, q) / outcome_probs(p)[0]


@_rule_for(Binomial)
def _binomial(p: Binomial, q: Binomial) -> Node:
    return _times_total_count(p, q, _bernoulli(p, q))


@_rule_for(Categorical, OrderedLogistic, OrderedProbit)
def _categorical(p: Any, q: Any) -> Node:
    log_p, log_q = category_log_probs(p), category_log_probs(q)
    log_p = _require_equal(log_p, log_p.shape[-1], log_q.shape[-1], "numbers of categories")
    return pg.sum(_mass_divergence(log_p, log_q), -1)


@_rule_for(Multinomial)
def _multinomial(p: Multinomial, q: Multinomial) -> Node:
    return _times_total_count(p, q, _categorical(p, q))


def _times_total_count(p: Any, q: Any, each: Node) -> Node:
    n = p.total_count
    return _require_equal(pg.where(n == 0, 0, n * each), n, q.total_count, "total counts")


@_rule_for(Independent)
def _independent(p: Independent, q: Independent) -> Node:
    return pg.sum(kl_divergence(p.base_dist, q.base_dist), last_axes(p.reinterpreted_batch_ndims))


@_rule_for(LowRankMultivariateNormal)
def _low_rank(p: LowRankMultivariateNormal, q: LowRankMultivariateNormal) -> Node:
    """With Woodbury's identity, q's precision is diag(weights) - V' V."""
    weights = pg.ones(q.event_shape, float_dtype(q)) / q.cov_diag
    v = solve(capacitance_factor(q, weights), (q.cov_factor * weights[..., None]).mT)

    def squares(columns: Node) -> Node:
        whole = pg.sum(weights[..., None] * pg.square(columns), (-2, -1))
        return whole - pg.sum(pg.square(v @ columns), (-2, -1))

    offset = (p.loc - q.loc) * pg.ones_like(weights)
    trace = squares(p.cov_factor) + pg.sum(p.cov_diag * (weights - pg.sum(pg.square(v), -2)), -1)
    spread = trace + squares(offset[..., None]) - p.event_shape[0]
    return 0.5 * spread + low_rank_log_volume(q) - low_rank_log_volume(p)


@_rule_for(MultivariateNormal, LowRankMultivariateNormal, Independent)
def _gaussian(p: Any, q: Any) -> Node:
    first, second = _loc_and_factor(p), _loc_and_factor(q)
    if first is None or second is None:
        raise _unknown(p, q)
    ratio, z = solve(second[1], first[1]), solve_vector(second[1], first[0] - second[0])
    rows = pg.sum(pg.square(pg.tril(ratio, -1)), -1) + _deviance(2 * pg.log(diagonal(ratio)))
    return 0.5 * pg.sum(rows + pg.square(z), -1)


def _loc_and_factor(d: Any) -> Pair | None:
    """The mean of a normal vector, and the Cholesky factor of its covariance."""
    if isinstance(d, MultivariateNormal):
        return d.mean, covariance_root(d) if d.precision_matrix is None else cholesky(
            covariance_of(d)
        )
    ones = pg.ones(d.event_shape, float_dtype(d))
    if isinstance(d, LowRankMultivariateNormal):
        return d.mean, cholesky(gram(d.cov_factor) + diagonal_matrix(d.cov_diag * ones))
    if type(d.base_dist) is Normal:
        return d.mean, diagonal_matrix(d.base_dist.scale * ones)
    return None
