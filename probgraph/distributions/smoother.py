"""The square-root Kalman smoother, which works on the filter's whitened states.

Each of them is an orthogonal mix of the next innovation, the next whitened state and fresh noise.
So its covariance given the whole series is a sum of squares, with nothing inverted or subtracted.
As in the filter, derivatives follow recursions in the covariances themselves.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph.core.gradients.custom import with_gradient
from probgraph.core.node import Node
from probgraph.core.ops.identity import RequireAccuracy
from probgraph.core.ops.roots import GramRoot
from probgraph.core.thresholds import threshold
from probgraph.distributions.kalman import Moments, OverTime, System, Update, observation, predict
from probgraph.distributions.triangles import (
    diagonal,
    gram,
    identity_like,
    sandwich,
    solve,
    solve_vector,
    times,
)

_VAGUE = 100  # a variance that smoothing shrinks by more than this cancels in P - P N P
_INACCURATE = (
    "the derivative of a smoothed covariance would be lost to rounding: make initial_covariance "
    "smaller, or compute in float64"
)


class _Later(NamedTuple):
    """What the steps after t pass back to it. Every moment is given the whole series.

    Attributes:
        mean: That of the whitened state u[t].
        root: A root of its covariance.
        score: The gradient r of the later observations' log density, in the prediction of z[t + 1].
        information: Minus its Hessian, N.
        covariance: That of z[t + 1].
        plain: The same, by the recursion that is differentiated.
    """

    mean: Node
    root: Node
    score: Node
    information: Node
    covariance: Node
    plain: Node


def backward(over_time: OverTime, updates: Update) -> tuple[Moments, Node]:
    """Each state given the whole series, and the mean of each observation, missing or not."""
    vector, matrix = (pg.zeros(x.shape[1:], x.dtype) for x in updates.state)
    start = _Later(vector, matrix + identity_like(matrix), vector, matrix, matrix, matrix)
    return over_time(_step, start, updates, reverse=True)[1]


def _step(later: _Later, system: System, told: Update) -> tuple[_Later, Any]:
    (mean, covariance), root, factor, whitened, gain, sensor, link, _ = told
    back, smoothed = system.transition_matrix.mT, gram(root @ later.root)
    score, information = times(back, later.score), sandwich(back, later.information)
    plain = _plain_covariance(later, system, told, smoothed)
    state = Moments(
        _valued(mean + times(covariance, score), mean + times(root, later.mean)),
        _valued(plain, smoothed, _is_accurate(plain, smoothed, covariance, system)),
    )
    # The mean of the observation's noise is R times these.
    weights = solve_vector(factor, whitened, transposed=True) - times(gain.mT, score)
    expected = observation(state, system).mean + times(system.observation_covariance, weights)

    m, n = sensor.shape[-2:]
    from_innovation, from_state, from_noise = (
        link[..., :m],
        link[..., m : m + n],
        link[..., m + n :],
    )
    kept = identity_like(covariance) - gain @ sensor
    earlier = _Later(
        times(from_innovation, whitened) + times(from_state, later.mean),
        GramRoot()(pg.concatenate([from_state @ later.root, from_noise], -1)),
        score + times(sensor.mT, weights),
        gram(solve(factor, sensor).mT) + sandwich(kept.mT, information),
        smoothed,
        plain,
    )
    return earlier, (state, expected)


def _plain_covariance(later: _Later, system: System, told: Update, smoothed: Node) -> Node:
    """The smoothed covariance of z, as that of w + G z', where z' is the next state.

    This holds for any G. Zero gives P - P N P, which cancels if the filtered P is vague. There G
    is the gain of Rauch, Tung and Striebel (1965), which leaves w independent of z'.
    """
    p, f, q = told.state.covariance, system.transition_matrix, system.transition_covariance
    is_vague = pg.any(diagonal(p) > _VAGUE * diagonal(smoothed), -1, keepdims=True)
    n, predicted = p.shape[-1], predict(told.state, system).covariance

    # Regress z on the entries of z' that the earlier ones leave free, or on none.
    parts = pg.broadcast_arrays(f @ told.root, system.transition_root)
    rows = pg.concatenate(parts, -1), pg.concatenate([told.root, pg.zeros_like(told.root)], -1)
    joint = GramRoot()(pg.stop_gradient(pg.concatenate(rows, -2)))
    root, cross = joint[..., :n, :n], joint[..., n:, :n]
    share = threshold(lambda limits: limits.eps**0.6, root.dtype)
    is_used = (is_vague & (diagonal(root) > share * pg.sum(pg.abs(root), -1)))[..., None, :]
    factor = pg.where(is_used, root, identity_like(root))
    gain = solve(factor, pg.where(is_used, cross, 0).mT, transposed=True).mT

    kept = identity_like(p) - gain @ f
    shared = pg.where(is_used, 0, cross - gain @ root) @ root.mT
    shared = _valued(kept @ p @ f.mT - gain @ q, shared)  # Cov(w, z'), before the later data
    # Those data multiply it by I - N P', which one step of iterative refinement makes accurate.
    shrink = identity_like(p) - later.information @ predicted
    residual = pg.where(is_used.mT, solve(factor, later.covariance - predicted @ shrink), 0)
    mixed = shared @ _valued(shrink, shrink + solve(factor, residual, transposed=True)) @ gain.mT
    own = sandwich(kept, p) + sandwich(gain, q) - sandwich(shared, later.information)
    return own + sandwich(gain, later.plain) + mixed + mixed.mT


def _is_accurate(plain: Node, smoothed: Node, filtered: Node, system: System) -> Node:
    """Whether the plain recursion, and the rounding of the filtered covariance, cost little."""
    eps = threshold(lambda limits: limits.eps, plain.dtype)
    share, variances = eps**0.3, diagonal(smoothed)
    total = pg.sum(variances + diagonal(system.transition_covariance), -1, keepdims=True)
    size = pg.sqrt(variances + share**2 * total)
    error = pg.abs(plain - smoothed) + eps * pg.abs(filtered)
    return pg.all(error <= share * size[..., None] * size[..., None, :])


def _valued(plain: Node, accurate: Node, is_accurate: Any = True) -> Node:
    """The accurate value, with the derivatives of a plain formula for it."""
    value, check = pg.stop_gradient(accurate), RequireAccuracy(_INACCURATE)
    return with_gradient(value, [plain], lambda g, *_: check(g, pg.asarray(is_accurate)))
