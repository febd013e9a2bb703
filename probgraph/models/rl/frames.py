"""Stacks of the latest observations, oldest first. An episode's first fills the whole stack."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.solvers.common import require_count
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import check_sizes, flags_like, with_axes
from probgraph.models.rl.environments import Environment, select


@dataclass(frozen=True)
class FrameStack:
    """An `Environment` that shows the latest observations of another: (count, frames, ...)."""

    environment: Environment
    frames: int

    def __post_init__(self) -> None:
        check_sizes(self, "frames")

    @property
    def time_limit(self) -> int:
        """That of the environment."""
        return self.environment.time_limit

    def reset(self, rng: RandomStream, count: int) -> tuple[Any, Node]:
        """The environment's first states, and stacks of their observations."""
        inner = self.environment.reset(rng, count)
        return inner, pg.stack([self.environment.observe(inner)] * self.frames, 1)

    def observe(self, state: tuple[Any, Node]) -> Node:
        """The stacks."""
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
    x, ended = pg.asarray(observations), with_axes(ended, "ended", "time")
    leading = pg.zeros(x.shape[: ended.ndim])
    ended = flags_like(ended, "ended", leading, "the first axes of observations")
    begins, stack = _delayed(ended), [x]
    while len(stack) < frames:
        stack.insert(0, select(begins, x, _delayed(stack[0])))
    return pg.stack(stack, ended.ndim)


def _delayed(x: Node) -> Node:
    """Each row a step later. The first stays too."""
    return pg.concatenate([x[:1], x[:-1]])
