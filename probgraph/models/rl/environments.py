"""Environments on the graph, and the loop that plays a batch of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.solvers.common import require_count
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import flags_like, scalar_or_shaped_like, shaped_like
from probgraph.models.rl.actions import sample_actions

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
        after, row = _play(environment, policy, before, rng)
        fresh = begin_episodes(environment, rng, count)
        return select(row.terminated | row.truncated, fresh, after), row

    return pg.loop(step, _by_member(episodes), length=steps)


def episode_returns(
    environment: Environment, policy: Policy, rng: RandomStream, count: int
) -> Node:
    """The returns of `count` whole episodes. Nothing is stored, and it stops when all are over."""

    def step(carry: tuple[Episodes, Node]) -> tuple[Episodes, Node]:
        before, over = carry
        after, row = _play(environment, policy, before, rng)
        ended = row.terminated | row.truncated
        # An episode that is over waits in its last state before the end, where a step is valid.
        after = after._replace(state=select(ended, before.state, after.state))
        return select(over, before, after), over | ended

    start = begin_episodes(environment, rng, count), pg.zeros(count, bool)
    return pg.while_loop(lambda carry: ~pg.all(carry[1]), step, _by_member(start))[0].returns


def select(condition: Node, chosen: Any, others: Any) -> Any:
    """`where` on every leaf of two structures, with the condition along their first axes."""
    return jax.tree.map(
        lambda x, y: pg.where(pg.expand_dims(condition, range(condition.ndim, x.ndim)), x, y),
        chosen,
        others,
    )


def _by_member(tree: Any) -> Any:
    """With `devices=`, each device plays its share of the environments."""
    return jax.tree.map(lambda x: pg.shard(x) if pg.asarray(x).ndim else x, tree)


def _play(
    environment: Environment, policy: Policy, before: Episodes, rng: RandomStream
) -> tuple[Episodes, Trajectory]:
    like = before.steps, "the batch of environments"
    seen = environment.observe(before.state)
    action, log_prob = sample_actions(rng, policy(seen))
    action = shaped_like(action, "the policy's actions", *like)
    state, reward, terminated = environment.step(rng, before.state, action)
    reward = pg.broadcast_to(scalar_or_shaped_like(reward, "the rewards", *like), like[0].shape)
    terminated = flags_like(terminated, "terminated", *like)
    after = Episodes(state, before.steps + 1, before.returns + reward)
    truncated = (after.steps >= environment.time_limit) & ~terminated
    reached = environment.observe(state)
    row = Trajectory(seen, action, log_prob, reward, reached, terminated, truncated, after.returns)
    return after, row
