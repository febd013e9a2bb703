"""V-trace: returns of one policy, estimated from the actions of another.

Row t of each array describes one transition. As in RLax, `_tm1` marks what belongs to the state
that it leaves, and `_t` what comes with the state that it reaches.

All three functions run one recursion, `_errors`. `vtrace` and `leaky_vtrace` give its result with
RLax's arguments, and `vtrace_targets` what an actor-critic makes of it.
"""

from __future__ import annotations

from typing import NamedTuple

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.checks import (
    ArrayLike,
    as_discounts,
    as_floats,
    as_scalar,
    match_flags,
    match_shape,
    match_shape_or_scalar,
    require_axes,
    require_flags,
)

_NEGATIVE = "an entry of rho_tm1 is negative: give ratios, not logs"


class VTraceTargets(NamedTuple):
    """What the critic and the actor learn from. Both are constants to every derivative."""

    targets: Node
    advantages: Node


def vtrace(
    v_tm1: ArrayLike,
    v_t: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    rho_tm1: ArrayLike,
    lambda_: ArrayLike = 1.0,
    clip_rho_threshold: ArrayLike = 1.0,
    stop_target_gradients: bool = True,
) -> Node:
    """The V-trace errors, target - `v_tm1` (Espeholt et al. 2018).

        e[t] = min(clip, rho[t]) (r[t] + discount[t] v_t[t] - v_tm1[t])
               + discount[t] lambda[t] min(1, rho[t]) e[t + 1]

    Args:
        v_tm1: The values of the states left, (time, *batch).
        v_t: The values of the states reached, likewise.
        r_t: The rewards, likewise.
        discount_t: The discounts, likewise or a scalar. Zero marks the end of an episode.
        rho_tm1: Each action's probability under the target policy over that under the behaviour
            policy, (time, *batch). A negative one, such as a log ratio, is an error.
        lambda_: The decay of the trace: a scalar, (time,) or (time, *batch).
        clip_rho_threshold: The largest weight of a step's own error.
        stop_target_gradients: Whether the targets are constants to every derivative.

    Returns:
        A node of shape (time, *batch). `pg.to_jax(vtrace)` takes and returns JAX arrays instead.
    """
    arrays = v_tm1, v_t, r_t, discount_t, rho_tm1
    return leaky_vtrace(*arrays, 1.0, lambda_, clip_rho_threshold, stop_target_gradients)


def leaky_vtrace(
    v_tm1: ArrayLike,
    v_t: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    rho_tm1: ArrayLike,
    alpha_: ArrayLike = 1.0,
    lambda_: ArrayLike = 1.0,
    clip_rho_threshold: ArrayLike = 1.0,
    stop_target_gradients: bool = True,
) -> Node:
    """`vtrace`, with alpha min(clip, rho) + (1 - alpha) rho for each clipped ratio.

    The scalar `alpha_` goes from importance sampling at 0 to V-trace at 1 (Zahavy et al. 2020).
    """
    steps = _Steps.of(v_tm1, v_t, r_t, discount_t, rho_tm1, lambda_)
    errors = _errors(steps, alpha_, clip_rho_threshold)
    # stop_gradient(errors + v) - v has this derivative too, but loses the digits of a small error.
    stopped = pg.custom_gradient(lambda _: pg.stop_gradient(errors), lambda g, *_: -g)(steps.v_tm1)
    if isinstance(stop_target_gradients, Node):  # jit traces an argument that is not static
        return pg.where(stop_target_gradients, stopped, errors)
    return stopped if stop_target_gradients else errors


def vtrace_targets(
    v_tm1: ArrayLike,
    v_t: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    rho_tm1: ArrayLike,
    *,
    terminated: ArrayLike = None,
    truncated: ArrayLike = None,
    alpha_: ArrayLike = 1.0,
    lambda_: ArrayLike = 1.0,
    clip_rho_threshold: ArrayLike = 1.0,
    clip_pg_rho_threshold: ArrayLike = 1.0,
) -> VTraceTargets:
    """Value targets and policy-gradient advantages, for rows that may span several episodes.

        target[t] = v_tm1[t] + e[t], with the errors e of `leaky_vtrace`
        advantage[t] = min(clip_pg, rho[t])
                       (r[t] + discount[t] (v_t[t] + lambda[t] e[t + 1]) - v_tm1[t])

    At the end of an episode e[t + 1] is left out, so nothing of the next one leaks in.

    Args:
        terminated: (time, *batch), true where an episode truly ended. `v_t` is not read there.
        truncated: Likewise, where it was only cut short, as by a time limit. There `v_t` must be
            the value of its last observation, and not that of the next episode's first.
        clip_pg_rho_threshold: The largest weight of an advantage.

    The other arguments are those of `leaky_vtrace`.
    """
    steps = _Steps.of(v_tm1, v_t, r_t, discount_t, rho_tm1, lambda_)
    reward = require_flags(steps.reward, terminated=terminated, truncated=truncated)
    terminated = match_flags(terminated, "terminated", steps.v_tm1, "v_tm1")
    ended = terminated | match_flags(truncated, "truncated", steps.v_tm1, "v_tm1")
    steps = steps._replace(v_t=pg.where(terminated, 0, steps.v_t), reward=reward)
    errors = _errors(steps, alpha_, clip_rho_threshold, ended)
    later = pg.where(ended, 0, pg.concatenate([errors[1:], pg.zeros_like(errors[:1])]))
    weight = _clip_ratio(
        steps.rho, as_scalar(clip_pg_rho_threshold, "clip_pg_rho_threshold"), alpha_
    )
    advantages = weight * (steps.one_step_errors + steps.discount * steps.lambda_ * later)
    return VTraceTargets(pg.stop_gradient(steps.v_tm1 + errors), pg.stop_gradient(advantages))


class _Steps(NamedTuple):
    """Arrays of one float dtype. The discount and lambda broadcast to the others."""

    v_tm1: Node
    v_t: Node
    reward: Node
    discount: Node
    rho: Node
    lambda_: Node

    @classmethod
    def of(cls, *values: ArrayLike) -> _Steps:
        v_tm1, v_t, reward, discount, rho, lambda_ = values
        v_tm1, v_t, reward, discount, rho, lambda_ = as_floats(
            v_tm1, v_t, reward, as_discounts(discount), rho, lambda_
        )
        if rho.is_constant:  # others are checked as they are read
            rho = pg.require(rho, ~pg.any(rho < 0), _NEGATIVE)
        like = require_axes(v_tm1, "v_tm1", "time"), "v_tm1"
        if lambda_.ndim == 1:
            times = pg.zeros(v_tm1.shape[:1]), "the time axis"
            lambda_ = match_shape(lambda_, "lambda_", *times)
            lambda_ = pg.expand_dims(lambda_, range(1, v_tm1.ndim))
        else:
            lambda_ = match_shape_or_scalar(lambda_, "lambda_", *like)
        return cls(
            v_tm1,
            match_shape(v_t, "v_t", *like),
            match_shape(reward, "r_t", *like),
            match_shape_or_scalar(discount, "discount_t", *like),
            match_shape(rho, "rho_tm1", *like),
            lambda_,
        )

    @property
    def one_step_errors(self) -> Node:
        return self.reward + self.discount * self.v_t - self.v_tm1


def _clip_ratio(rho: Node, threshold: ArrayLike, alpha: ArrayLike) -> Node:
    rho = pg.require(rho, ~(rho < 0), _NEGATIVE)  # entry by entry, which takes no pass of its own
    clipped = pg.minimum(threshold, rho)
    if isinstance(alpha, int | float) and alpha == 1:  # an infinite ratio is then clipped too
        return clipped
    return clipped + (1 - as_scalar(alpha, "alpha_")) * (rho - clipped)


def _errors(
    steps: _Steps, alpha: ArrayLike, threshold: ArrayLike, ended: Node | None = None
) -> Node:
    threshold = as_scalar(threshold, "clip_rho_threshold")
    dtype = (_clip_ratio(steps.rho, threshold, alpha) * steps.one_step_errors).dtype

    # All the arithmetic is in the loop, which then reads each array once and stores nothing else.
    def step(later: Node, rows: tuple[dict[str, Node], Node | None]) -> tuple[Node, Node]:
        now, is_last = steps._replace(**rows[0]), rows[1]
        later = later if is_last is None else pg.where(is_last, 0, later)
        decay = now.discount * now.lambda_ * _clip_ratio(now.rho, 1, alpha)
        error = _clip_ratio(now.rho, threshold, alpha) * now.one_step_errors + decay * later
        return error, error

    sequences = {name: x for name, x in steps._asdict().items() if x.ndim}
    return pg.loop(step, pg.zeros(steps.rho.shape[1:], dtype), (sequences, ended), reverse=True)[1]
