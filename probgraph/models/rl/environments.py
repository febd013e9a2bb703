"""Environments on the graph, and the loop that plays a batch of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.runtime.arguments import require_count
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import (
    ArrayLike,
    check_sizes,
    match_flags,
    match_shape,
    match_shape_or_scalar,
    require_axes,
    require_features,
)
from probgraph.models.rl.actions import at_actions, sample_actions

Policy = Callable[[Node], Node]  # observations -> logits


class Environment(Protocol):
    """A batch of environments. A state is nodes, in any nesting, with a row for each member."""

    @property
    def time_limit(self) -> int:
        """The steps after which an episode is cut short."""

    def reset(self, rng: RandomStream, count: int) -> Any:
        """The states in which `count` episodes begin."""

    def observe(self, state: Any) -> Node:
        """What the agents see, (count, ...)."""

    def step(self, rng: RandomStream, state: Any, action: Node) -> tuple[Any, Node, Node]:
        """The next states, the rewards, and whether each episode has truly ended."""


class Episodes(NamedTuple):
    """Episodes in progress: the environments' state, and each one's steps and return so far."""

    state: Any
    steps: Node
    returns: Node


class Trajectory(NamedTuple):
    """Transitions, each field (time, count, ...).

    Attributes:
        observations: What was seen before the action.
        actions: What was done.
        log_probs: The log probability of that, under the policy that did it.
        rewards: What it earned.
        next_observations: What was seen after it, even if the environment was then reset.
        terminated: Whether the episode truly ended.
        truncated: Whether it was instead cut short by the time limit.
        returns: The episode's undiscounted rewards so far, this one included.
    """

    observations: Node
    actions: Node
    log_probs: Node
    rewards: Node
    next_observations: Node
    terminated: Node
    truncated: Node
    returns: Node


def begin_episodes(environment: Environment, rng: RandomStream, count: int) -> Episodes:
    """`count` new episodes."""
    require_count("count", count)
    require_count("The environment's time_limit", environment.time_limit)
    state = jax.tree.map(pg.asarray, environment.reset(rng, count))
    return Episodes(state, pg.zeros(count, "int32"), pg.zeros(count, "float64"))


def rollout(
    environment: Environment,
    policy: Policy,
    episodes: Episodes,
    rng: RandomStream,
    steps: ArrayLike,
) -> tuple[Episodes, Trajectory]:
    """Play `steps` steps in one loop. Where an episode ends, a new one takes its place.

    `policy` maps observations to logits, (count, actions), of which -inf rules an action out.
    """
    count = len(episodes.steps)

    def step(before: Episodes, _: None) -> tuple[Episodes, Trajectory]:
        after, row = _transition(environment, policy, before, rng)
        fresh = begin_episodes(environment, rng, count)
        return select(row.terminated | row.truncated, fresh, after), row

    return pg.loop(step, _shard_members(episodes), length=steps)


def episode_returns(
    environment: Environment, policy: Policy, rng: RandomStream, count: int
) -> Node:
    """The returns of `count` whole episodes. Nothing is stored, and it stops when all are over."""

    def step(carry: tuple[Episodes, Node]) -> tuple[Episodes, Node]:
        before, over = carry
        after, row = _transition(environment, policy, before, rng)
        ended = row.terminated | row.truncated
        # An episode that is over waits in its last state before the end, where a step is valid.
        after = after._replace(state=select(ended, before.state, after.state))
        return select(over, before, after), over | ended

    start = begin_episodes(environment, rng, count), pg.zeros(count, bool)
    return pg.while_loop(lambda carry: ~pg.all(carry[1]), step, _shard_members(start))[0].returns


def select(condition: Node, chosen: Any, others: Any) -> Any:
    """`where` on every leaf of two structures, with the condition along their first axes."""
    return jax.tree.map(
        lambda x, y: pg.where(pg.expand_dims(condition, range(condition.ndim, x.ndim)), x, y),
        chosen,
        others,
    )


def _shard_members(tree: Any) -> Any:
    """With `devices=`, each device plays its share of the environments."""
    return jax.tree.map(lambda x: pg.shard(x) if pg.asarray(x).ndim else x, tree)


def _transition(
    environment: Environment, policy: Policy, before: Episodes, rng: RandomStream
) -> tuple[Episodes, Trajectory]:
    like = before.steps, "the batch of environments"
    seen = environment.observe(before.state)
    action, log_prob = sample_actions(rng, policy(seen))
    action = match_shape(action, "the policy's actions", *like)
    state, reward, terminated = environment.step(rng, before.state, action)
    reward = pg.broadcast_to(match_shape_or_scalar(reward, "the rewards", *like), like[0].shape)
    terminated = match_flags(terminated, "terminated", *like)
    after = Episodes(state, before.steps + 1, before.returns + reward)
    truncated = (after.steps >= environment.time_limit) & ~terminated
    reached = environment.observe(state)
    row = Trajectory(seen, action, log_prob, reward, reached, terminated, truncated, after.returns)
    return after, row


# Stacks of the latest observations


@dataclass(frozen=True)
class FrameStack:
    """An `Environment` that shows the latest observations of another: (count, frames, ...).

    The oldest comes first. An episode's first observation fills the whole stack.
    """

    environment: Environment
    frames: int

    def __post_init__(self) -> None:
        check_sizes(self, "frames")

    @property
    def time_limit(self) -> int:
        """The time limit of the inner environment."""
        return self.environment.time_limit

    def reset(self, rng: RandomStream, count: int) -> tuple[Any, Node]:
        """The environment's first states, and stacks of their observations."""
        inner = self.environment.reset(rng, count)
        return inner, pg.stack([self.environment.observe(inner)] * self.frames, 1)

    def observe(self, state: tuple[Any, Node]) -> Node:
        """The stacks of observations."""
        return state[1]

    def step(self, rng: RandomStream, state: Any, action: Node) -> tuple[Any, Node, Node]:
        """The environment's step, whose observation pushes the oldest out of each stack."""
        inner, reward, terminated = self.environment.step(rng, state[0], action)
        stack = pg.concatenate([state[1][:, 1:], self.environment.observe(inner)[:, None]], 1)
        return (inner, stack), reward, terminated


def stack_frames(observations: ArrayLike, ended: ArrayLike, frames: int) -> Node:
    """What `FrameStack` shows, from recorded observations.

    Args:
        observations: (time, *batch, *shape). The first row is taken to begin an episode.
        ended: (time, *batch), true where the step from that observation ended its episode.
        frames: The size of a stack.

    Returns:
        (time, *batch, frames, *shape).
    """
    require_count("frames", frames)
    x, ended = pg.asarray(observations), require_axes(ended, "ended", "time")
    leading = pg.zeros(x.shape[: ended.ndim])
    ended = match_flags(ended, "ended", leading, "the first axes of observations")
    begins, stack = _shift_later(ended), [x]
    while len(stack) < frames:
        stack.insert(0, select(begins, x, _shift_later(stack[0])))
    return pg.stack(stack, ended.ndim)


def _shift_later(x: Node) -> Node:
    """Each row moved one step later, with the first row repeated."""
    return pg.concatenate([x[:1], x[:-1]])


# The cart-pole


_GRAVITY, _FORCE, _SECONDS = 9.8, 10.0, 0.02
_POLE_MASS, _TOTAL_MASS, _HALF_LENGTH = 0.1, 1.1, 0.5
_TRACK, _TILT = 2.4, math.radians(12)


@dataclass(frozen=True)
class CartPole:
    """An `Environment` with the constants and Euler steps of Gymnasium's CartPole-v1.

    It balances a pole on a cart (Barto, Sutton and Anderson 1983).
    The state and the observation are (count, 4) in float32: position, velocity, angle and angular
    velocity. Action 0 pushes left and 1 right. Each step earns 1, until the cart is 2.4 from the
    centre or the pole 12 degrees from upright.
    """

    time_limit: int = 500

    def __post_init__(self) -> None:
        check_sizes(self, "time_limit")

    def reset(self, rng: RandomStream, count: int) -> Node:
        """`count` states, each entry uniform between -0.05 and 0.05."""
        return 0.1 * rng.random((count, 4), "float32") - 0.05

    def observe(self, state: Node) -> Node:
        """The state itself."""
        return state

    def step(self, rng: RandomStream, state: Node, action: Node) -> tuple[Node, Node, Node]:
        """The states 0.02 seconds later, the rewards, and which episodes have ended."""
        state = require_features(state, 4, self)
        velocity, angle, spin = (state[..., i] for i in (1, 2, 3))
        action = match_shape(action, "action", angle, "the batch of environments")
        force = _FORCE * at_actions(pg.astype([-1, 1], state.dtype), action)
        sin, cos, moment = pg.sin(angle), pg.cos(angle), _POLE_MASS * _HALF_LENGTH
        push = (force + moment * spin**2 * sin) / _TOTAL_MASS
        inertia = _HALF_LENGTH * 4 / 3 - moment * cos**2 / _TOTAL_MASS
        swing = (_GRAVITY * sin - cos * push) / inertia
        acceleration = push - moment * swing * cos / _TOTAL_MASS
        state = state + _SECONDS * pg.stack([velocity, acceleration, spin, swing], -1)
        fell = (pg.abs(state[..., 0]) > _TRACK) | (pg.abs(state[..., 2]) > _TILT)
        return state, pg.ones_like(angle), fell
