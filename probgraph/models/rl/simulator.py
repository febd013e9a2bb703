"""An environment whose next observation is sampled, token by token, from a sequence model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import (
    ArrayLike,
    as_indices,
    check_sizes,
    match_flags,
    match_shape,
    require_axes,
    require_features,
    shapes_agree,
)
from probgraph.models.rl.actions import sample_actions, take_unchecked
from probgraph.models.rl.environments import Trajectory, select

_MAX_CELLS = 2**22  # with more, float32 could not tell their centres apart


@dataclass(frozen=True)
class Serializer:
    """Writes experience as tokens: observation, action, observation, ..., observation.

    Each entry of an observation is the number of its cell between `low` and `high`, as `digits`
    tokens in base `bins`, the coarsest first. Action a is the token `bins + a`.

    Attributes:
        low: The least value of each entry.
        high: The greatest.
        actions: The number of actions.
        bins: The values of a digit.
        digits: The tokens of an entry.
        memory: The transitions in a sequence, and so the most steps that the model looks back.
    """

    low: Sequence[float]
    high: Sequence[float]
    actions: int
    _: KW_ONLY
    bins: int = 16
    digits: int = 1
    memory: int = 1

    def __post_init__(self) -> None:
        check_sizes(self, "actions", "bins", "digits", "memory")
        low, high = np.asarray(self.low, float), np.asarray(self.high, float)
        is_vector = low.ndim == 1 and low.size and low.shape == high.shape
        if not (is_vector and np.isfinite([low, high]).all() and (low < high).all()):
            raise ValueError(f"low and high must be finite vectors with low < high: {low}, {high}.")
        if self._cells > _MAX_CELLS:
            raise ValueError(f"bins ** digits must be at most {_MAX_CELLS}, not {self._cells}.")
        object.__setattr__(self, "low", tuple(low.tolist()))
        object.__setattr__(self, "high", tuple(high.tolist()))

    @property
    def vocab_size(self) -> int:
        """The number of distinct tokens."""
        return self.bins + self.actions

    @property
    def width(self) -> int:
        """The tokens of an observation."""
        return len(self.low) * self.digits

    @property
    def length(self) -> int:
        """The tokens of a sequence."""
        return self.width + self.memory * (1 + self.width)

    def encode(self, observations: ArrayLike) -> Node:
        """(..., entries) -> (..., width). A value out of bounds is an error."""
        x = require_features(observations, len(self.low), self)
        x = x if x.type.is_inexact else pg.astype(x, "float64")
        low, high = np.array([self.low, self.high], x.dtype)
        inside = pg.all((x >= low) & (x <= high))
        x = pg.require(x, inside, "an observation is not between the serializer's low and high")
        cell = pg.astype((x - low) / (high - low) * self._cells, "int32")
        digits = pg.minimum(cell, self._cells - 1)[..., None] // self._places % self.bins
        # Where no error can be raised, no model and no `decode` takes -1 for a token.
        return pg.reshape(pg.where(inside, digits, -1), (*x.shape[:-1], self.width))

    def decode(self, tokens: ArrayLike) -> Node:
        """(..., width) -> (..., entries): the centres of the cells, in float32."""
        tokens = as_indices(require_features(tokens, self.width, self), self.bins, "digit")
        digits = pg.reshape(tokens, (*tokens.shape[:-1], len(self.low), self.digits))
        cell = pg.astype(pg.sum(digits * self._places, -1), "float32")
        cell = pg.where(pg.all(digits < self.bins, -1), cell, np.nan)
        size = np.subtract(self.high, self.low) / self._cells
        return (cell + 0.5) * size.astype(np.float32) + np.array(self.low, np.float32)

    def action_tokens(self, actions: ArrayLike) -> Node:
        """The token of each action."""
        return self.bins + pg.astype(as_indices(actions, self.actions, "chosen action"), "int32")

    def sequences(self, trajectory: Trajectory) -> tuple[Node, Node]:
        """Training data: a sequence from each step on, and the weight of each token as a target.

        Both are (sequences, length). The weight is 1 for an observation that follows from those
        before it, and 0 for the first, for actions, and past the end of the episode or the data.
        """
        actions = require_axes(trajectory.actions, "actions", "time")
        steps = pg.concatenate(
            [self.action_tokens(actions)[..., None], self.encode(trajectory.next_observations)], -1
        )
        goes_on = ~pg.logical_or(trajectory.terminated, trajectory.truncated)
        tokens = [self.encode(trajectory.observations)]
        weights, counts = [pg.zeros(tokens[0].shape, bool)], pg.ones(actions.shape, bool)
        for _ in range(self.memory):
            tokens.append(steps)
            weights.append(counts[..., None] & (np.arange(1 + self.width) > 0))
            steps, counts = _shift_earlier(steps), goes_on & _shift_earlier(counts)
        flat = [pg.reshape(pg.concatenate(x, -1), (-1, self.length)) for x in (tokens, weights)]
        return flat[0], pg.astype(flat[1], "float32")

    @property
    def _cells(self) -> int:
        return int(self.bins) ** int(self.digits)

    @property
    def _places(self) -> np.ndarray:
        return (self.bins ** np.arange(self.digits)[::-1]).astype(np.int32)


def _shift_earlier(x: Node) -> Node:
    """Each row a step earlier, and zeros for the last."""
    return pg.concatenate([x[1:], pg.zeros_like(x[:1])])


class _Past(NamedTuple):
    """What each episode shows, its latest tokens from the left, and the transitions among them."""

    observation: Node
    tokens: Node
    transitions: Node


@dataclass(frozen=True)
class LearnedSimulator:
    """An `Environment` that continues each episode's tokens with a causal sequence model.

    A step costs one pass of the model for each token of an observation.

    Attributes:
        model: Tokens (count, length - 1) -> logits of the next, (count, length - 1, vocab_size).
        serializer: The one that wrote the model's training data.
        start: `(rng, count) -> observations` with which episodes begin.
        reward: `(observations, actions, next_observations) -> rewards`.
        terminated: `next_observations -> booleans`. Without it, only the time limit ends episodes.
        time_limit: The steps after which an episode is cut short.
    """

    model: Callable[[Node], Node]
    serializer: Serializer
    _: KW_ONLY
    start: Callable[[RandomStream, int], ArrayLike]
    reward: Callable[[Node, Node, Node], ArrayLike]
    terminated: Callable[[Node], ArrayLike] | None = None
    time_limit: int = 500

    def __post_init__(self) -> None:
        check_sizes(self, "time_limit")

    def reset(self, rng: RandomStream, count: int) -> Any:
        """Episodes that begin with the observations from `start`, moved to their cells' centres."""
        first = self.serializer.encode(self.start(rng, count))
        if not shapes_agree(first.type.shape, (count, self.serializer.width)):
            raise pg.ShapeError(f"start must give a row for each of {count} episodes.")
        rest = pg.zeros((count, self.serializer.length - self.serializer.width), first.dtype)
        tokens = pg.concatenate([first, rest], 1)
        return _Past(self.serializer.decode(first), tokens, pg.zeros(count, "int32"))

    def observe(self, state: Any) -> Node:
        """The latest observations, (count, entries)."""
        return state.observation

    def step(self, rng: RandomStream, state: Any, action: Node) -> tuple[Any, Node, Node]:
        """The state with a sampled observation, the rewards, and which episodes have ended."""
        serializer, (seen, tokens, transitions) = self.serializer, map(pg.asarray, state)
        action = match_shape(action, "action", transitions, "the batch of environments")
        stride, is_full = serializer.width + 1, transitions == serializer.memory
        tokens = select(is_full, pg.pad(tokens[:, stride:], ((0, 0), (0, stride))), tokens)
        transitions = pg.minimum(transitions + 1, serializer.memory)
        first = transitions * stride  # the place of the new observation

        def extend(tokens: Node, offset: Node) -> tuple[Node, Node]:
            logits = pg.swapaxes(self._logits(tokens)[..., : serializer.bins], 1, 2)
            digit, _ = sample_actions(rng, take_unchecked(logits, first[:, None] + offset - 1))
            return _put(tokens, first + offset, digit), digit

        tokens = _put(tokens, first - 1, serializer.action_tokens(action))
        tokens, digits = pg.loop(extend, tokens, np.arange(serializer.width))
        reached = serializer.decode(digits.T)
        reward = pg.asarray(self.reward(seen, action, reached))
        ended = None if self.terminated is None else self.terminated(reached)
        ended = match_flags(ended, "terminated", action, "the batch of environments")
        return _Past(reached, tokens, transitions), reward, ended

    def _logits(self, tokens: Node) -> Node:
        logits = pg.asarray(self.model(tokens[:, :-1]))
        wanted = *tokens[:, :-1].type.shape, self.serializer.vocab_size
        if not shapes_agree(logits.type.shape, wanted):
            raise pg.ShapeError(f"The model must give logits of shape {wanted}, not {logits.type}.")
        return logits


def _put(tokens: Node, places: Node, values: Node) -> Node:
    """In each row, a value at a place."""
    here = places[:, None] == pg.arange(tokens.shape[1])
    return pg.where(here, pg.astype(values, tokens.dtype)[:, None], tokens)
