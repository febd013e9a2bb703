"""The Kalman filter for one observation a step, at n² a step if the transition is sparse.

The state's covariance is held as P + A A'. A is a root of what is left of the initial covariance,
so a vague start costs as few digits as in `kalman.py` (de Jong 1991; Potter's update). P starts at
zero and takes the noise, so it needs no root. Where the sums in P do cancel, as for an exact
observation, the results come from `kalman.py` instead. Time is the first axis.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.casting import threshold
from probgraph.core.primitives.custom_gradient import with_gradient
from probgraph.distributions.base.distribution import Pair
from probgraph.distributions.continuous.normal import standard_log_prob
from probgraph.distributions.numerics.triangular import diagonal, times
from probgraph.distributions.timeseries import kalman
from probgraph.distributions.timeseries.kalman import Moments, Parameters, System
from probgraph.distributions.timeseries.transitions import Transition

T = TypeVar("T")

# The largest ratios of variances that are allowed, as powers of the machine's precision.
_CANCELLATION = -0.25  # in P
_VAGUE_FILTER = -0.75  # of A A' to P, whose root the filter loses
_VAGUE_SMOOTHER = -0.5  # the same ratio, all of which the smoother loses


class Innovation(NamedTuple):
    """One step of the filter. At a gap the error and the gain are 0, and the variance is 1.

    Attributes:
        error: The observation less its prediction, v.
        variance: That of the error, S, or 0 if the observation was certain.
        gain: The vector k by which v moves the state.
        state: The state, given this observation and the earlier ones.
    """

    error: Node
    variance: Node
    gain: Node
    state: Moments


class Adjoint(NamedTuple):
    """The backward pass (Durbin and Koopman 2012, sections 4.4 and 4.5).

    Attributes:
        error: Each step's smoothing error u, which is minus the log density's gradient in y[t].
        precision: Its variance, D.
        mean: That of each state, given all the observations.
        gradients: Those of the log density in the parameters, by name, for each member of a batch.
    """

    error: Node
    precision: Node
    mean: Node
    gradients: dict[str, Node]


def log_prob(parameters: Parameters, y: Node, observed: Node) -> Node:
    """The log density of the observed steps. Its gradient takes one backward pass."""
    steps = _innovations(parameters, y, observed)
    terms = standard_log_prob(steps.error / pg.sqrt(steps.variance)) - pg.log(steps.variance) / 2
    terms = pg.where(steps.variance == 0, -math.inf, pg.where(observed[..., 0], terms, 0))
    names = list(parameters.arrays)

    def vjp(g: Node, _: Node, y: Node, *arrays: Node) -> list[Node]:
        given = parameters._replace(arrays=dict(zip(names, arrays)))
        adjoint = _backward(given, _with_derivatives(steps, given, y, observed), observed)
        found = [adjoint.gradients[name] for name in names]
        scaled = [g[(..., *[None] * (x.ndim - g.ndim))] * x for x in found]
        return [-(g * adjoint.error)[..., None], *scaled]

    value = pg.stop_gradient(pg.sum(terms, 0))
    return with_gradient(value, [y, *parameters.arrays.values()], vjp)


def score_and_precision(parameters: Parameters, y: Node, observed: Node) -> Pair:
    """The gradient of the log density in each observation, and minus its second derivative."""
    steps = _with_derivatives(_innovations(parameters, y, observed), parameters, y, observed)
    adjoint = _backward(parameters, steps, observed)
    error = kalman.require_uncertain(adjoint.error, steps.variance == 0)
    return -error[..., None], adjoint.precision[..., None]


def smoothed_means(parameters: Parameters, y: Node, observed: Node) -> Pair:
    """The means of the states and of the observations, given the observed steps."""
    steps, is_accurate = _forward(parameters, y, observed, _VAGUE_SMOOTHER)
    states = _backward(parameters, steps, observed).mean
    design, offset = (parameters.by_step(f"observation_{x}", y) for x in ("matrix", "offset"))
    means = states, pg.where(observed, y, times(design, states) + offset)
    return _or_else(is_accurate, means, kalman.smoothed_means, parameters, y, observed)


def _innovations(parameters: Parameters, y: Node, observed: Node) -> Innovation:
    steps, is_accurate = _forward(parameters, y, observed, _VAGUE_FILTER)
    return _or_else(is_accurate, steps, _by_roots, parameters, y, observed)


def _by_roots(parameters: Parameters, y: Node, observed: Node) -> Innovation:
    updates, _ = kalman.forward(parameters, y, observed, linked=False)
    sd = updates.factor[..., 0, 0]
    variance = pg.where(updates.is_degenerate, 0, pg.square(sd))
    return Innovation(sd * updates.whitened[..., 0], variance, updates.gain[..., 0], updates.state)


def _or_else(
    is_accurate: Node, fast: T, slow: Callable[..., T], parameters: Parameters, *series: Node
) -> T:
    """`fast`, or else `slow(parameters, *series)`, which is computed only if it is needed."""

    def compute(arrays: dict[str, Node], *series: Node) -> T:
        return slow(parameters._replace(arrays=arrays), *series)

    # `fast` stays outside the branches, so that its parts which nothing reads are left out.
    def skip(*_: Any) -> T:
        return jax.tree.map(pg.zeros_like, fast)

    found = pg.cond(is_accurate, skip, compute, parameters.arrays, *series)
    return jax.tree.map(functools.partial(pg.where, is_accurate), fast, found)


def _with_derivatives(
    steps: Innovation, parameters: Parameters, y: Node, observed: Node
) -> Innovation:
    """These steps, with derivatives that hold at singular covariances too."""
    return jax.tree.map(kalman.with_derivatives_of, _by_roots(parameters, y, observed), steps)


def _forward(
    parameters: Parameters, y: Node, observed: Node, vagueness: float
) -> tuple[Innovation, Node]:
    """The steps of the filter, and whether all are accurate. For u = h A and s = h P h' + R,

    S = s + u u',    P <- P - P h' h P / s,    A <- A - (P h' / √s + A u' / (√S + √s)) u / √S
    """

    def step(carry: tuple[Node, ...], system: System, row: Pair) -> Any:
        (mean, own, root), (y, is_seen) = carry, (x[..., 0] for x in row)
        h = pg.where(is_seen[..., None], system.observation_matrix[..., 0, :], 0)
        error = pg.where(is_seen, y - system.observation_offset[..., 0], 0) - _dot(h, mean)
        # With h P in place of (P h')', an asymmetry from rounding dies out as other errors do.
        left, right, u = times(own, h), _combine(h, own), _combine(h, root)
        s = _dot(h, left) + pg.where(is_seen, system.observation_covariance[..., 0, 0], 1)
        variance, cross = s + _dot(u, u), times(root, u)
        gain = (left + cross) * (1 / variance)[..., None]
        low, high = pg.sqrt(s)[..., None], pg.sqrt(variance)[..., None]
        own_gain = left * (1 / s)[..., None]
        root_gain = left * (1 / low / high) + cross * (1 / (high + low) / high)
        mean += gain * error[..., None]
        predicted = own + kalman.product_in_step(root, root.mT)
        state = Moments(mean, predicted - _outer(gain, left + cross))
        # The updates follow the products, since XLA would repeat them for each entry that it reads.
        f = Transition(system.transition_matrix, parameters.entries)
        carry = (
            f.times(mean) + system.transition_offset,
            f.sandwich(own)
            - _outer(f.times(right), f.times(own_gain))
            + system.transition_covariance,
            f @ root - _outer(f.times(root_gain), u),
        )
        return carry, (Innovation(error, variance, gain, state), s, diagonal(own))

    (mean, _), root = parameters.first(y.shape[1:-1], y.dtype)
    _, found = parameters.over_time(step, (mean, pg.zeros_like(root), root), (y, observed))
    steps, s, sizes = found

    def limit(power: float) -> Node:
        return threshold(lambda limits: limits.eps**power, y.dtype)

    # What is rounded in one step's P must be small beside s, and beside the next step's P.
    h, f = (parameters.by_step(f"{x}_matrix", y) for x in ("observation", "transition"))
    in_s = pg.where(observed, times(pg.square(h), sizes), 0)[..., 0]
    in_next = pg.sum(pg.square(f) * sizes[..., None, :], -1)[:-1]
    is_accurate = pg.all(
        (in_s < limit(_CANCELLATION) * s) & (steps.variance < limit(vagueness) * s)
    )
    is_accurate &= pg.all(in_next <= limit(_CANCELLATION) * sizes[1:])
    return steps, is_accurate


def _backward(parameters: Parameters, steps: Innovation, observed: Node) -> Adjoint:
    """It carries the later observations' score r and information N in the next state's prediction.

        u = v / S - k' F' r,    D = 1 / S + k' M k,    for M = F' N F
        r <- F' r + h' u,       N <- M - h' k' M - M k h + h' D h

    The gradients in the covariances are Koopman and Shephard's (1992).
    """

    def step(carry: Any, system: System, row: tuple[Innovation, Node]) -> Any:
        (r, later, totals), ((error, variance, k, state), is_seen) = carry, row
        h = pg.where(is_seen, system.observation_matrix[..., 0, :], 0)
        f = Transition(system.transition_matrix, parameters.entries)
        score, information = f.mT.times(r), f.mT.sandwich(later)
        left, right = times(information, k), _combine(k, information)
        u, precision = error / variance - _dot(k, score), 1 / variance + _dot(k, left)
        information -= _outer(h, right) + _outer(left - precision[..., None] * h, h)

        in_q, in_d = (_outer(r, r) - later) / 2, u[..., None]
        beside = in_q * system.transition_covariance
        in_f = kalman.accurate_product((f.mT @ in_q).mT, state.covariance, beside)
        weights = (in_d * score + left)[..., None, :]
        in_h = kalman.accurate_product(weights, state.covariance, k[..., None, :])
        in_r = pg.where(is_seen, pg.square(in_d) - precision[..., None], 0) / 2
        gradients = {
            "transition_matrix": 2 * in_f + _outer(r, state.mean),
            "transition_covariance": in_q,
            "transition_offset": r,
            "observation_matrix": in_h + (in_d * state.mean - k)[..., None, :],
            "observation_covariance": in_r[..., None],
            "observation_offset": in_d,
        }
        totals = {name: x + gradients.pop(name) for name, x in totals.items()}
        mean = state.mean + _combine(score, state.covariance)
        return (score + in_d * h, information, totals), Adjoint(u, precision, mean, gradients)

    *batch, size = steps.gain.shape[1:]

    def zeros(axes: str) -> Node:
        return pg.zeros((*batch, *(size if x == "z" else 1 for x in axes)), steps.gain.dtype)

    shared = [x for x in kalman.AXES if x in System._fields and x not in parameters.varying]
    last = zeros("z"), zeros("zz"), {name: zeros(kalman.AXES[name]) for name in shared}
    (r, first, totals), adjoint = parameters.over_time(step, last, (steps, observed), reverse=True)
    totals |= {name: pg.moveaxis(x, 0, len(batch)) for name, x in adjoint.gradients.items()}
    totals |= {"initial_mean": r, "initial_covariance": (_outer(r, r) - first) / 2}
    return adjoint._replace(gradients=totals)


def _dot(a: Node, b: Node) -> Node:
    return pg.sum(a * b, -1)


def _outer(a: Node, b: Node) -> Node:
    return a[..., :, None] * b[..., None, :]


def _combine(weights: Node, rows: Node) -> Node:
    return pg.sum(weights[..., None] * rows, -2)
