"""The distribution of each entry of a vector or a series, given all the other observed entries.

If x is normal, with the score g = ∇ log p(x) and the precision matrix Q, then entry i is
N(x[i] + g[i] / Q[i, i], 1 / Q[i, i]) given the rest (Sundararajan and Keerthi 2001). For a series,
g and that diagonal take time linear in its length.
"""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.nn import log_softmax
from probgraph.core.primitives.random import Keys
from probgraph.distributions.base.distribution import Distribution, Pair
from probgraph.distributions.combinators.transformed import TransformedDistribution
from probgraph.distributions.continuous.location_scale import Normal, StudentT
from probgraph.distributions.multivariate.normal import (
    LowRankMultivariateNormal,
    MultivariateNormal,
    MultivariateStudentT,
)
from probgraph.distributions.numerics.quadrature import log_integral
from probgraph.distributions.numerics.triangular import (
    diagonal,
    gram,
    identity_like,
    sandwich,
    solve,
    solve_vector,
    times,
)
from probgraph.distributions.timeseries.autoregressive import AR, GaussianRandomWalk
from probgraph.distributions.timeseries.hidden_markov import HiddenMarkovModel
from probgraph.distributions.timeseries.kalman import System, Update
from probgraph.distributions.timeseries.linear_gaussian import LinearGaussianStateSpace


def log_prob_given_rest(d: Distribution, x: Node, observed: np.ndarray) -> Node | None:
    """log p(x[i] | the other observed entries), or None if the family has no such form.

    The steps of a hidden Markov model count as its entries. Gaps get arbitrary values.
    """
    if isinstance(d, HiddenMarkovModel):
        evidence = d._evidence(*d._with_gaps(x, observed))
        return pg.moveaxis(pg.logsumexp(_log_states(d, evidence) + evidence, -1), 0, -1)
    if isinstance(d, AR) and not d._is_gaussian:
        return None if d.init_dist.event_dim else _with_any_start(d, x)
    if isinstance(d, TransformedDistribution) and d._is_entrywise:
        path = d._path(x)
        if (terms := log_prob_given_rest(d.base_dist, path[0], observed)) is None:
            return None
        stretch = sum(f.forward_and_log_det(z)[1] for f, z in zip(d.transforms, path))
        return terms - pg.sum(pg.broadcast_to(stretch, x.shape), tuple(range(terms.ndim, x.ndim)))
    x = pg.where(observed, x, 0)
    return None if (each := given_rest(d, x, observed)) is None else each.log_prob(x)


def draw_given_rest(d: Distribution, rng: Keys, x: Node, observed: np.ndarray) -> Node:
    """For each entry by itself, a draw from the density that `log_prob_given_rest` gives."""
    if isinstance(d, TransformedDistribution):
        return d._forward(draw_given_rest(d.base_dist, rng, d._path(x)[0], observed))
    if isinstance(d, HiddenMarkovModel):
        rank, logs = x.ndim - d.event_dim, _log_states(d, d._evidence(*d._with_gaps(x, observed)))
        steps = d._mixture(pg.moveaxis(pg.exp(logs), 0, d._time_axis(rank)))
        return pg.moveaxis(steps.sample(rng), d._time_axis(rank), rank)
    if (each := given_rest(d, pg.where(observed, x, 0), observed)) is None:
        raise NotImplementedError(
            "An entry of an AR can be drawn given the rest only if its init_dist is normal."
        )
    return each.sample(rng)


def given_rest(d: Distribution, x: Node, observed: np.ndarray) -> Normal | StudentT | None:
    """The entries' own distributions, in a normal or a t family. `x` has zeros in its gaps."""
    if isinstance(d, MultivariateStudentT):
        normal = MultivariateNormal(d.loc, scale_tril=d.scale_tril)
        score, precision = _dense(normal, x, observed)
        rest = pg.sum(score * (d.loc - x), -1, keepdims=True) - pg.square(score) / precision
        df, others = d.df[..., None], x.shape[-1] - 1
        scale = pg.sqrt((df + rest) / (df + others) / precision)
        return StudentT(df + others, x + score / precision, scale)
    return None if (found := _gaussian(d, x, observed)) is None else normal_at(x, *found)


def normal_at(x: Node, score: Node, precision: Node) -> Normal:
    """The normal distribution that has this score at x."""
    return Normal(x + score / precision, 1 / pg.sqrt(precision))


def _gaussian(d: Distribution, x: Node, observed: np.ndarray) -> Pair | None:
    """The score and the diagonal of the precision, with the gaps integrated out."""
    if isinstance(d, MultivariateNormal):
        return _dense(d, x, observed)
    if isinstance(d, LowRankMultivariateNormal):
        weights, residual = pg.where(observed, 1 / d.cov_diag, 0), x - d.loc
        explained = times(d.cov_factor, d._causes(residual, weights))
        leverage = weights * pg.sum(pg.square(solve(d._capacitance(weights), d.cov_factor.mT)), -2)
        return weights * (explained - residual), (1 - leverage) / d.cov_diag
    if isinstance(d, GaussianRandomWalk):
        before, after = d._neighbours(mask := pg.constant(observed))
        links = 1 / (d._times - before) + pg.where(after > d.num_steps, 0, 1 / (after - d._times))
        precision = links / pg.square(d.scale[..., None])
        return precision * (d._regression(x, mask) - x), precision
    if isinstance(d, LinearGaussianStateSpace):
        return _state_space(d, *d._with_gaps(x, observed))
    if isinstance(d, AR) and d._is_gaussian:
        if not observed.all():
            series = _as_state_space(d)
            score, precision = _state_space(
                series, *series._with_gaps(x[..., None], observed[..., None])
            )
            return score[..., 0], precision[..., 0]
        p, init = d._order, MultivariateNormal(d.init_dist.mean, d._init_covariance)
        first, (score, precision) = _dense(init, x[..., :p], observed[..., :p]), _innovations(d, x)
        return score.at[..., :p].add(first[0]), precision.at[..., :p].add(first[1])
    return None


def _dense(d: MultivariateNormal, x: Node, observed: np.ndarray) -> Pair:
    is_at_hand = observed.all() and d.precision_matrix is None
    factor = d._root if is_at_hand else d._observed_factor(pg.constant(observed))
    whitened = solve_vector(factor, pg.where(observed, d.loc - x, 0))
    inverse = solve(factor, identity_like(factor))
    return solve_vector(factor, whitened, transposed=True), pg.sum(pg.square(inverse), -2)


def _innovations(d: AR, x: Node) -> Pair:
    """The part of the score and of the precision that comes from the steps after the first p."""
    p, variance = d._order, pg.square(d.sigma[..., None])
    errors, score, precision = x[..., p:] - d._forecasts(x), pg.zeros(x.shape), pg.zeros(x.shape)
    for i in range(p + 1):
        weight, span = d._weights[..., i, None] if i < p else -1.0, slice(i, i + errors.shape[-1])
        score = score.at[..., span].add(weight * errors / variance)
        precision = precision.at[..., span].add(weight**2 / variance)
    return score, precision


def _with_any_start(d: AR, x: Node) -> Node:
    """The first p entries, whose own distribution is not normal, are normalised by quadrature."""
    p, (score, precision) = d._order, _innovations(d, x)
    first = x[..., :p]
    flat = placeholder(pg.ravel(first).type)
    shift = (moved := flat.reshape(first.shape)) - first
    log_f = d.init_dist.log_prob(moved) + shift * (score[..., :p] - precision[..., :p] * shift / 2)
    ends = d.init_dist._typical_range() or (first, first)
    bulk = pg.stack([pg.ravel(pg.broadcast_to(end, first.shape)) for end in ends])
    total = log_integral(pg.ravel(log_f), flat, pg.ravel(first), bulk)
    later = normal_at(x[..., p:], score[..., p:], precision[..., p:]).log_prob(x[..., p:])
    return pg.concatenate([d.init_dist.log_prob(first) - total.reshape(first.shape), later], -1)


def _as_state_space(d: AR) -> LinearGaussianStateSpace:
    """The state at t holds the entries from t to t + p - 1, and the first is seen exactly."""
    eye = np.eye(d._order)
    return LinearGaussianStateSpace(
        np.eye(len(eye), k=1) + eye[:, -1:] * d._weights[..., None, :],
        np.diag(eye[-1]) * pg.square(d.sigma[..., None, None]),
        eye[:1],
        np.zeros((1, 1)),
        d.init_dist.mean + np.zeros(len(eye)),
        d._init_covariance,
        d.event_shape[0],
        transition_offset=eye[-1] * d._intercept,
    )


def _state_space(d: LinearGaussianStateSpace, x: Node, observed: Node) -> Pair:
    """By the smoothing errors and their variances (de Jong 1989)."""

    def step(later: Pair, system: System, told: Update) -> tuple[Pair, Pair]:
        back, whitening = (
            system.transition_matrix.mT,
            solve(told.factor, identity_like(told.factor)),
        )
        score, information = times(back, later[0]), sandwich(back, later[1])
        errors = times(whitening.mT, told.whitened) - times(told.gain.mT, score)
        precision = diagonal(gram(whitening.mT) + sandwich(told.gain.mT, information))
        kept = identity_like(information) - told.gain @ told.sensor
        information = gram((whitening @ told.sensor).mT) + sandwich(kept.mT, information)
        return (score + times(told.sensor.mT, errors), information), (-errors, precision)

    updates = d._updates(x, observed)
    last = tuple(pg.zeros(a.shape[1:]) for a in updates.state)
    _, (score, precision) = d._over_time(step, last, updates, reverse=True)
    return pg.moveaxis(score, 0, -2), pg.moveaxis(precision, 0, -2)


def _log_states(d: HiddenMarkovModel, evidence: Node) -> Node:
    """The log probabilities of each step's states, given the earlier and the later steps."""

    def forward(past: Node, moves: Node, seen: Node) -> Pair:
        return log_softmax(pg.logsumexp((past + seen)[..., None] + moves, -2)), past

    def back(ahead: Node, moves: Node, seen: Node) -> Pair:
        future = log_softmax(pg.logsumexp(moves + ahead[..., None, :], -1))
        return future + seen, future

    zeros = pg.zeros_like(evidence[0])
    _, pasts = d._loop(forward, d._log_chain()[0] + zeros, evidence)
    _, futures = d._loop(back, zeros, evidence, reverse=True)
    return log_softmax(pasts + futures)
