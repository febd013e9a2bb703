"""Autoregressions and random walks with normal innovations. Time runs along the last axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import ShapeError
from probgraph.core.numpy.manipulation import diagonal_matrix
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.random import Keys
from probgraph.core.special.stirling import LOG_SQRT_2PI
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    Shape,
    draw_from,
    log_prob_inside,
    typical_range,
)
from probgraph.distributions.base.missing import score_and_precision
from probgraph.distributions.base.parameters import Parameter, checked_length
from probgraph.distributions.continuous.normal import (
    NORMAL_ENTROPY,
    Normal,
    normal_at,
    standard_log_prob,
)
from probgraph.distributions.multivariate.normal import (
    GaussianVector,
    MultivariateNormal,
    covariance_of,
)
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.quadrature import log_integral
from probgraph.distributions.numerics.triangular import cholesky, identity_like, solve, times
from probgraph.distributions.timeseries.base import Series
from probgraph.distributions.timeseries.linear_gaussian import LinearGaussianStateSpace


class Innovations(NamedTuple):
    """The series for which each weights[t] · x[t - p : t + 1] - targets[t] is standard normal.

    Attributes:
        weights: Of shape (..., n, p + 1), with zeros for the times before the start.
        targets: Of shape (..., n).
    """

    weights: Node
    targets: Node


def shift_in(window: Node, newest: Node) -> Node:
    """The window without its oldest entry, and with a new last one."""
    return pg.concatenate([window[..., 1:], newest[..., None]], -1)


def fill_gaps(series: Innovations, x: Node, observed: Node, noise: Node) -> Pair:
    """x with its gaps filled, and each gap's precision given the data and the earlier gaps.

    Standard normal `noise` gives a conditional draw, and zero gives the conditional mean.

    A backward information filter summarises the later data as a quadratic form in the last p
    entries, and a forward pass then draws each gap in turn. The time is linear in the length and,
    unlike with Matheron's rule, no digits are lost when the series is explosive.
    """
    weights, targets, x, noise = promote(*series, x, noise)
    shape, p = pg.broadcast_shapes(targets.shape, x.shape), weights.shape[-1] - 1
    weights = pg.moveaxis(pg.broadcast_to(weights, (*shape, p + 1)), -2, 0)
    targets, x, observed, noise = (
        pg.moveaxis(pg.broadcast_to(a, shape), -1, 0) for a in (targets, x, observed, noise)
    )
    window = pg.zeros((*shape[:-1], p), x.dtype)
    message = pg.zeros((*shape[:-1], p, p), x.dtype), window
    _, conditionals = pg.loop(
        _backward_step, message, (weights, targets, x, observed), reverse=True
    )
    _, filled = pg.loop(_forward_step, window, (*conditionals, x, observed, noise))
    return pg.moveaxis(filled, 0, -1), pg.moveaxis(conditionals[0], 0, -1)


def _backward_step(message: Pair, row: tuple[Node, ...]) -> tuple[Pair, tuple[Node, ...]]:
    """Multiply exp(h · s - s' J s / 2) by one innovation's density, and remove its last entry."""
    weights, target, x, observed = row
    batch = [(0, 0)] * x.ndim
    known, shift = (
        pg.pad(message[0], [*batch, (1, 0), (1, 0)]),
        pg.pad(message[1], [*batch, (1, 0)]),
    )
    quadratic, linear = known + _outer(weights, weights), shift + weights * target[..., None]
    precision, link = quadratic[..., -1, -1], quadratic[..., -1, :-1]
    centre, slopes = linear[..., -1] / precision, link / precision[..., None]
    if_seen = quadratic[..., :-1, :-1], linear[..., :-1] - link * x[..., None]

    # A gap is replaced by its regression in the message and in the innovation apart. Where nothing
    # later is known that gives exactly zero, not a rounding that an explosive series would grow.
    own, cross = known[..., -1, -1:], known[..., -1, :-1]
    rest = (weights[..., :-1] * own - weights[..., -1:] * cross) / precision[..., None]
    moved = known[..., :-1, :-1] - _outer(cross, slopes) - _outer(slopes, cross - own * slopes)
    if_missing = (
        moved + _outer(rest, rest),
        shift[..., :-1] - slopes * shift[..., -1:] + rest * target[..., None],
    )
    earlier = (
        pg.where(observed[..., None, None], if_seen[0], if_missing[0]),
        pg.where(observed[..., None], if_seen[1], if_missing[1]),
    )
    return earlier, (precision, centre, slopes)


def _forward_step(window: Node, row: tuple[Node, ...]) -> Pair:
    precision, centre, slopes, x, observed, noise = row
    x = pg.where(observed, x, centre - pg.sum(slopes * window, -1) + noise / pg.sqrt(precision))
    return shift_in(window, x), x


def _outer(a: Node, b: Node) -> Node:
    return a[..., None] * b[..., None, :]


_MAX_SLICED_LAGS = (
    16  # up to here a slice for each lag, which is cheaper to differentiate than a gather
)


class GaussianRandomWalk(Series, GaussianVector):
    """x[t] = x[t - 1] + scale ε[t] for `num_steps` standard normal ε, starting from x[-1] = 0.

    Args:
        scale: The standard deviation of a step.
        num_steps: The length of the series.
    """

    scale = Parameter(constraints.positive, 1.0)

    def __init__(self, scale: ArrayLike = 1.0, num_steps: Any = 1) -> None:
        self.num_steps = checked_length(self, "num_steps", num_steps)
        super().__init__(scale)

    def _event_shape(self) -> Shape:
        return (self.num_steps,)

    @property
    def _times(self) -> Node:
        return pg.arange(self.num_steps) + 1

    def _log_prob(self, x: Node) -> Node:
        z = pg.diff(_pad_ends(0, x)[..., :-1]) / self.scale[..., None]
        return pg.sum(standard_log_prob(z), -1) - self.num_steps * pg.log(self.scale)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        steps = variates.normal(rng, shape + self.event_shape, self._dtype)
        return self.scale[..., None] * pg.cumsum(steps, -1)

    def _mean(self) -> Node:
        return self._zero

    def _variance(self) -> Node:
        return pg.square(self.scale[..., None]) * self._times

    def _entropy(self) -> Node:
        return self.num_steps * (NORMAL_ENTROPY + pg.log(self.scale))

    def _typical_range(self) -> Pair:
        # Entries start independently of each other, so a wider range would give wild steps.
        return -self.scale[..., None], self.scale[..., None]

    def _neighbours(self, observed: Node) -> Pair:
        """For each time, the last observed one before it (or 0), and the next (or the end + 1)."""
        end, seen = self.num_steps + 1, pg.cumsum(observed, -1)
        times = _pad_ends(0, pg.sort(pg.where(observed, self._times, end), -1), end)
        return _take(times, seen - observed), _take(times, seen + 1)

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        before, _ = self._neighbours(observed)
        scale = self.scale[..., None] * pg.sqrt(self._times - before)
        z = (x - _take(_pad_ends(0, x), before)) / scale
        return pg.sum(pg.where(observed, standard_log_prob(z) - pg.log(scale), 0), -1)

    def _regression(self, residual: Node, observed: Node) -> Node:
        before, after = self._neighbours(pg.broadcast_to(observed, residual.shape))
        left, right = (_take(_pad_ends(0, residual), t) for t in (before, after))
        rise = (right - left) * (self._times - before) / (after - before)
        return left + pg.where(after > self.num_steps, 0, rise)

    def _score_and_precision(self, x: Node, observed: np.ndarray) -> Pair:
        (before, after), t = self._neighbours(mask := pg.constant(observed)), self._times
        links = 1 / (t - before) + pg.where(after > self.num_steps, 0, 1 / (after - t))
        precision = links / pg.square(self.scale[..., None])
        return precision * (self._regression(x, mask) - x), precision


class AR(Series, GaussianVector):
    """x[t] = c + rho[0] x[t - 1] + ... + rho[p - 1] x[t - p] + sigma ε[t], under PyMC's names.

    A value has p + steps entries.

    Args:
        rho: The coefficients, along the last axis.
        sigma: The standard deviation of the innovations.
        steps: How many entries follow the first p.
        constant: Whether `rho` starts with c, which is otherwise zero.
        init_dist: The distribution of each of the first p entries, or of the vector of them.
            The default is Normal(0, 100). Only with a normal one are gaps summed out.
    """

    rho = Parameter(constraints.real_vector)
    sigma = Parameter(constraints.positive, 1.0)
    _length_attribute = "steps"

    def __init__(
        self,
        rho: ArrayLike,
        sigma: ArrayLike = 1.0,
        *,
        steps: Any,
        constant: bool = False,
        init_dist: Distribution | None = None,
    ) -> None:
        self.init_dist = Normal(0.0, 100.0) if init_dist is None else init_dist
        if not isinstance(self.init_dist, Distribution) or self.init_dist.support.is_discrete:
            raise TypeError(f"In AR, init_dist must be a continuous distribution, not {init_dist}.")
        self.steps, self.constant = checked_length(self, "steps", steps, 0), bool(constant)
        super().__init__(rho, sigma)

    def _parts(self) -> dict[str, Any]:
        return {"init_dist": self.init_dist}

    def _batch_shapes(self) -> Iterator[Shape]:
        init = self.init_dist.batch_shape + self.init_dist.event_shape
        yield from (self.rho.shape[:-1], self.sigma.shape, init[:-1])

    def _event_shape(self) -> Shape:
        init, p = self.init_dist, self._order
        length = (1, *init.batch_shape, *init.event_shape)[-1]
        is_known = isinstance(length, int) and isinstance(p, int)
        is_shared = is_known and length == 1 and not init.event_dim
        if init.event_dim > 1 or (is_known and length != p and not is_shared):
            raise ShapeError(f"In AR, init_dist must give {p} first entries, but it is {init}.")
        return (p + self.steps,)

    @property
    def _order(self) -> Any:
        return checked_length(self, "the number of lags", self.rho.shape[-1] - int(self.constant))

    @property
    def _weights(self) -> Node:
        """The coefficients of the last p entries, oldest first."""
        return pg.flip(self.rho[..., int(self.constant) :], -1)

    @property
    def _intercept(self) -> Node:
        return self.rho[..., :1] if self.constant else self._zero

    def _forecasts(self, x: Node) -> Node:
        p = self._order
        if isinstance(p, int) and p <= _MAX_SLICED_LAGS:
            lags = (self._weights[..., i, None] * x[..., i : i - p] for i in range(p))
            return sum(lags, self._intercept)
        windows = x[..., pg.arange(self.steps)[:, None] + pg.arange(p)]
        return self._intercept + times(windows, self._weights)

    def _over_init(self, each: Node, shape: Shape) -> Node:
        """A quantity of init_dist, summed over the first entries if it is one for each of them."""
        if self.init_dist.event_dim:
            return each
        return pg.sum(pg.broadcast_to(each, (*shape, self._order)), -1)

    def _log_prob(self, x: Node) -> Node:
        return self._log_prob_of_errors(x, x[..., self._order :] - self._forecasts(x))

    def _log_prob_of_errors(self, x: Node, errors: Node) -> Node:
        p, init, z = self._order, self.init_dist, errors / self.sigma[..., None]
        is_free = init.support in (constraints.real, constraints.real_vector)
        first = log_prob_inside(init, x[..., :p]) if is_free else init.log_prob(x[..., :p])
        later = pg.sum(standard_log_prob(z), -1) - self.steps * pg.log(self.sigma)
        return self._over_init(first, first.shape[:-1]) + later

    def _simulate(self, first: Node, shocks: Node, shape: Shape) -> Node:
        def step(window: Node, shock: Node) -> Pair:
            x = pg.sum(self._weights * window, -1) + shock
            return shift_in(window, x), x

        first = pg.full((*shape, self._order), first, self._dtype)
        shocks = pg.full((*shape, self.steps), self._intercept + shocks, self._dtype)
        _, later = pg.loop(step, first, pg.moveaxis(shocks, -1, 0))
        return pg.concatenate([first, pg.moveaxis(later, 0, -1)], -1)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        first = draw_from(
            self.init_dist, rng, shape if self.init_dist.event_dim else (*shape, self._order)
        )
        noise = variates.normal(rng, (*shape, self.steps), self._dtype)
        return self._simulate(first, self.sigma[..., None] * noise, shape)

    def _mean(self) -> Node:
        return self._simulate(self.init_dist.mean, self._zero, self.batch_shape)

    def _variance(self) -> Node:
        def step(covariance: Node, _: None) -> Pair:
            cross = times(covariance, self._weights)
            variance = pg.sum(cross * self._weights, -1) + pg.square(self.sigma)
            rows = shift_in(covariance, cross).mT
            return shift_in(rows, shift_in(cross, variance)), variance

        p = self._order
        start = pg.full((*self.batch_shape, p, p), self._init_covariance, self._dtype)
        _, later = pg.loop(step, start, length=self.steps)
        return pg.concatenate([pg.diagonal(start, 0, -2, -1), pg.moveaxis(later, 0, -1)], -1)

    @property
    def _init_covariance(self) -> Node:
        init = self.init_dist
        if isinstance(init, MultivariateNormal):
            return covariance_of(init)
        if init.event_dim:
            raise self._lacks(f"variances when init_dist is a {type(init).__name__}")
        return diagonal_matrix(init.variance * pg.ones(self._order, self._dtype))

    def _entropy(self) -> Node:
        first = self._over_init(self.init_dist.entropy(), self.batch_shape)
        return first + self.steps * (NORMAL_ENTROPY + pg.log(self.sigma))

    @property
    def _has_marginals(self) -> bool:
        return isinstance(self.init_dist, Normal | MultivariateNormal)

    @property
    def _innovations(self) -> Innovations:
        if not self._has_marginals:
            raise self._lacks("gaps unless init_dist is Normal or MultivariateNormal")
        p, batch, sigma = self._order, self.batch_shape, self.sigma[..., None]
        factor = cholesky(self._init_covariance)
        whitening, row = solve(factor, identity_like(factor)), pg.arange(p)[:, None]
        column = row - p + pg.arange(p + 1)
        first = pg.where(column >= 0, whitening[..., row, pg.maximum(column, 0)], 0)
        later = _pad_ends(0, -self._weights, 1)[..., 1:] / sigma
        weights = [
            pg.broadcast_to(first, (*batch, p, p + 1)),
            pg.broadcast_to(later[..., None, :], (*batch, self.steps, p + 1)),
        ]
        centre = pg.full((*batch, p), self.init_dist.mean, self._dtype)
        targets = [
            times(whitening, centre),
            pg.broadcast_to(self._intercept / sigma, (*batch, self.steps)),
        ]
        return Innovations(pg.concatenate(weights, -2), pg.concatenate(targets, -1))

    def _log_prob_observed(self, x: Node, observed: Node) -> Node:
        # p(observed) = p(all) / p(missing | observed), taken at the conditional mean.
        filled, precision = fill_gaps(self._innovations, x, observed, self._zero)
        log_peaks = pg.where(observed, 0, 0.5 * pg.log(precision) - LOG_SQRT_2PI)
        # Past the last datum the errors are zero, which rounding would hide in an explosive series.
        is_past = pg.cumsum(observed, -1) - observed == pg.sum(observed, -1, keepdims=True)
        p = self._order
        errors = pg.where(is_past[..., p:], 0, filled[..., p:] - self._forecasts(filled))
        return self._log_prob_of_errors(filled, errors) - pg.sum(log_peaks, -1)

    def _complete(self, rng: Keys, x: Node, observed: Node) -> Node:
        shape = pg.broadcast_shapes(self.batch_shape + self.event_shape, x.shape)
        if not self._has_marginals and known_value(pg.all(observed[..., : self._order])):
            # The first entries are given, so it does not matter how they were drawn.
            normal = AR(self.rho, self.sigma, steps=self.steps, constant=self.constant)
            return normal._complete(rng, pg.broadcast_to(x, shape), observed)
        return fill_gaps(self._innovations, x, observed, variates.normal(rng, shape, x.dtype))[0]

    def _score_and_precision(self, x: Node, observed: np.ndarray) -> Pair:
        if not observed.all():
            found = score_and_precision(self._as_state_space(), x[..., None], observed[..., None])
            assert found is not None
            return found[0][..., 0], found[1][..., 0]
        p, init = self._order, MultivariateNormal(self.init_dist.mean, self._init_covariance)
        first = score_and_precision(init, x[..., :p], observed[..., :p])
        assert first is not None
        score, precision = self._later_score_and_precision(x)
        return score.at[..., :p].add(first[0]), precision.at[..., :p].add(first[1])

    def _later_score_and_precision(self, x: Node) -> Pair:
        """What the steps after the first p add to the score and to the precision."""
        p, variance = self._order, pg.square(self.sigma[..., None])
        errors, score, precision = (
            x[..., p:] - self._forecasts(x),
            pg.zeros(x.shape),
            pg.zeros(x.shape),
        )
        for i in range(p + 1):
            weight, span = (
                self._weights[..., i, None] if i < p else -1.0,
                slice(i, i + errors.shape[-1]),
            )
            score = score.at[..., span].add(weight * errors / variance)
            precision = precision.at[..., span].add(weight**2 / variance)
        return score, precision

    def _as_state_space(self) -> LinearGaussianStateSpace:
        """The state at t holds the entries from t to t + p - 1, and the first is seen exactly."""
        eye = np.eye(self._order)
        return LinearGaussianStateSpace(
            np.eye(len(eye), k=1) + eye[:, -1:] * self._weights[..., None, :],
            np.diag(eye[-1]) * pg.square(self.sigma[..., None, None]),
            eye[:1],
            np.zeros((1, 1)),
            self.init_dist.mean + np.zeros(len(eye)),
            self._init_covariance,
            self.event_shape[0],
            transition_offset=eye[-1] * self._intercept,
        )


def _pad_ends(first: Any, x: Node, last: Any = 0) -> Node:
    """x with one more entry at each end of its last axis."""
    start, end = (pg.full((*x.shape[:-1], 1), value, x.dtype) for value in (first, last))
    return pg.concatenate([start, x, end], -1)


def _take(x: Node, times: Node) -> Node:
    return pg.take_along_axis(x, times, -1)


def log_prob_given_rest_by_quadrature(d: AR, x: Node) -> Node:
    """log p(x[i] | the other entries) when `init_dist` is not normal, which needs quadrature."""
    p, (score, precision) = d._order, d._later_score_and_precision(x)
    first = x[..., :p]
    flat = placeholder(pg.ravel(first).type)
    shift = (moved := flat.reshape(first.shape)) - first
    log_f = d.init_dist.log_prob(moved) + shift * (score[..., :p] - precision[..., :p] * shift / 2)
    ends = typical_range(d.init_dist) or (first, first)
    bulk = pg.stack([pg.ravel(pg.broadcast_to(end, first.shape)) for end in ends])
    total = log_integral(pg.ravel(log_f), flat, pg.ravel(first), bulk)
    later = normal_at(x[..., p:], score[..., p:], precision[..., p:]).log_prob(x[..., p:])
    return pg.concatenate([d.init_dist.log_prob(first) - total.reshape(first.shape), later], -1)


def transport_series(old: AR, new: AR, x: Node, transport: Callable[..., Node]) -> Node:
    """The series that `new` makes from the noise with which `old` made x.

    `transport(value, old, new)` does the same for the first p entries.
    """
    p = old._order
    shocks = (x[..., p:] - old._forecasts(x)) * (new.sigma / old.sigma)[..., None]
    return new._simulate(transport(x[..., :p], old.init_dist, new.init_dist), shocks, x.shape[:-1])
