"""The losses of an actor-critic and of Q-learning, as means over every transition."""

from __future__ import annotations

import math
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
from probgraph.models.rl.actions import allowed_actions, at_actions, log_policy, policy_entropy
from probgraph.models.rl.returns import vtrace_targets

_ROUNDING = 1e-3  # of a log probability near 0, even in float16


class ImpalaLoss(NamedTuple):
    """Scalars: total = policy + value_cost value - entropy_cost entropy."""

    total: Node
    policy: Node
    value: Node
    entropy: Node


def impala_loss(
    logits_tm1: ArrayLike,
    a_tm1: ArrayLike,
    behaviour_log_prob_tm1: ArrayLike,
    v_tm1: ArrayLike,
    v_t: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    *,
    terminated: ArrayLike = None,
    truncated: ArrayLike = None,
    action_mask: ArrayLike = None,
    alpha_: ArrayLike = 1.0,
    lambda_: ArrayLike = 1.0,
    clip_rho_threshold: ArrayLike = 1.0,
    clip_pg_rho_threshold: ArrayLike = 1.0,
    value_cost: ArrayLike = 0.5,
    entropy_cost: ArrayLike = 0.01,
) -> ImpalaLoss:
    """The loss of IMPALA's learner (Espeholt et al. 2018), with `vtrace_targets`.

        policy = -mean(advantage log p(action));  value = mean((target - v_tm1)²) / 2

    Args:
        logits_tm1: The learner's logits, (time, *batch, actions).
        a_tm1: The actions taken, (time, *batch).
        behaviour_log_prob_tm1: Their log probabilities under the policy that took them.
        v_tm1: The learner's values of the states left, (time, *batch).
        v_t: Its values of the states reached.
        r_t: The rewards.
        discount_t: The discounts, or one for all.
        action_mask: Shaped like the logits, and false for actions that were ruled out. A step
            with no action left trains the value alone, as one with a single action does.
        value_cost: The weight of the value loss.
        entropy_cost: The weight of the mean entropy.

    The other arguments are those of `vtrace_targets`.
    """
    logits = require_axes(logits_tm1, "logits_tm1", "time", "actions")
    log_p, allowed = log_policy(logits, action_mask)
    like = pg.zeros(logits.shape[:-1]), "logits_tm1 without its last axis"
    v_tm1 = match_shape(v_tm1, "v_tm1", *like)
    behaviour = match_shape(behaviour_log_prob_tm1, "behaviour_log_prob_tm1", *like)
    chose = pg.any(allowed, -1)
    actions = pg.where(chose, match_shape(a_tm1, "a_tm1", *like), 0)
    taken = pg.where(chose, at_actions(log_p, actions), 0)
    taken = pg.require(taken, pg.all(taken != -math.inf), "an action was taken that is ruled out")

    message = "behaviour_log_prob_tm1 is positive: give log probabilities, not probabilities"
    behaviour = pg.require(behaviour, ~pg.any(chose & (behaviour > _ROUNDING)), message)
    rho = pg.where(chose, pg.exp(taken - behaviour), 1)
    targets, advantages = vtrace_targets(
        v_tm1,
        v_t,
        r_t,
        discount_t,
        rho,
        terminated=terminated,
        truncated=truncated,
        alpha_=alpha_,
        lambda_=lambda_,
        clip_rho_threshold=clip_rho_threshold,
        clip_pg_rho_threshold=clip_pg_rho_threshold,
    )
    policy, value = -pg.mean(advantages * taken), pg.mean(pg.square(targets - v_tm1)) / 2
    entropy = pg.mean(policy_entropy(logits, action_mask=action_mask))
    total = (
        policy
        + as_scalar(value_cost, "value_cost") * value
        - as_scalar(entropy_cost, "entropy_cost") * entropy
    )
    return ImpalaLoss(total, policy, value, entropy)


def q_learning_loss(
    q_tm1: ArrayLike,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    *,
    terminated: ArrayLike = None,
    action_mask: ArrayLike = None,
    q_t_selector: ArrayLike = None,
    huber_delta: ArrayLike = None,
) -> Node:
    """mean((r + discount max q_t - q_tm1[action])²) / 2, with the target held constant.

    Args:
        q_tm1: The action values of the states left, (*batch, actions).
        a_tm1: The actions taken, (*batch).
        r_t: The rewards, (*batch).
        discount_t: The discounts, or one for all.
        q_t: The action values of the states reached, usually by a lagging network.
        terminated: True where an episode truly ended. `q_t` is not read there. A time limit is
            not such an end.
        action_mask: Shaped like `q_t`, and false for actions that are ruled out in the state
            reached. A state with none left is worth zero.
        q_t_selector: Values that pick the best action, for double Q-learning (van Hasselt et al.
            2016). By default `q_t` does.
        huber_delta: An error beyond this size costs linearly.
    """
    q_tm1, q_t = as_floats(require_axes(q_tm1, "q_tm1", "actions"), q_t)
    q_t = match_shape(q_t, "q_t", q_tm1, "q_tm1")
    selector = q_t
    if q_t_selector is not None:
        selector = match_shape(q_t_selector, "q_t_selector", q_tm1, "q_tm1")
    like = pg.zeros(q_tm1.shape[:-1]), "q_tm1 without its last axis"
    allowed = allowed_actions(selector, "q_t", action_mask)
    goes_on = pg.any(allowed, -1) & ~match_flags(terminated, "terminated", *like)
    best = at_actions(q_t, pg.argmax(pg.where(allowed, selector, -math.inf), -1))
    discount = match_shape_or_scalar(as_discounts(discount_t), "discount_t", *like)
    target = match_shape(r_t, "r_t", *like) + discount * pg.where(goes_on, best, 0)
    error = pg.stop_gradient(target) - at_actions(q_tm1, match_shape(a_tm1, "a_tm1", *like))
    error = require_flags(error, terminated=terminated, action_mask=action_mask)
    if huber_delta is None:
        return pg.mean(pg.square(error)) / 2
    delta = as_scalar(huber_delta, "huber_delta")
    error = pg.require(error, delta > 0, "a huber_delta must be positive, not {}", delta)
    linear = delta * (pg.abs(error) - delta / 2)
    return pg.mean(pg.where(pg.abs(error) <= delta, pg.square(error) / 2, linear))
