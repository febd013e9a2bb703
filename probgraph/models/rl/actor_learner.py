"""IMPALA in one compiled step: actors play with stale weights, and V-trace corrects for that."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import check_sizes
from probgraph.models.layers import Params
from probgraph.models.rl.environments import (
    Environment,
    Policy,
    Trajectory,
    begin_episodes,
    episode_returns,
    rollout,
    select,
)
from probgraph.models.rl.losses import ImpalaLoss, impala_loss
from probgraph.models.training import Context, Loss, Trainer


@dataclass(frozen=True)
class ActorLearner:
    """An agent that gathers its own experience, and learns from it by `impala_loss`.

    The episodes in progress and the actors' weights are the trainer's non-trainable state, so a
    checkpoint holds them too.

    Attributes:
        environment: What is played.
        network: Has `init(seed)`, and maps (params, observations) to (logits, value).
        actors: The environments that are played side by side.
        unroll: The steps that each takes for one update.
        lag: The actors take the learner's weights every `lag` updates, and are from 1 to `lag`
            updates behind.
        discount: Of a reward one step later.
        reward_scale: Multiplies the rewards that are learned from, and not the returns that are
            reported. Learning is steadiest with values of the order of 1.
        lambda_: The decay of the trace.
        value_cost: The weight of the value loss.
        entropy_cost: The weight of the entropy bonus.
        evaluation_episodes: The whole episodes in an evaluation round, whose "return" is their
            mean. The learner's policy plays them, and draws its actions as in training.
    """

    environment: Environment
    network: Any
    _: KW_ONLY
    actors: int = 32
    unroll: int = 32
    lag: int = 4
    discount: float = 0.99
    reward_scale: float = 1.0
    lambda_: float = 0.95
    value_cost: float = 0.5
    entropy_cost: float = 0.01
    evaluation_episodes: int = 100

    def __post_init__(self) -> None:
        check_sizes(self, "actors", "unroll", "lag", "evaluation_episodes")
        for name in "discount", "lambda_":
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise ValueError(f"In ActorLearner, {name} must be from 0 to 1, not {value!r}.")
        for name in "reward_scale", "value_cost", "entropy_cost":
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"In ActorLearner, {name} must be at least 0, not {value!r}.")

    def trainer(
        self,
        optimizer: Any,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        about: Mapping[str, Any] | None = None,
        seed: int | None = None,
        devices: int | str | Sequence[Any] | None = None,
    ) -> Trainer:
        """A `Trainer` with these arguments, each step of which plays and then learns."""
        # Only the form of the state matters, since the first step fills it in.
        form = {
            "weights": self.network.init(0),
            "episodes": begin_episodes(self.environment, RandomStream(0), self.actors),
        }
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), form)
        return Trainer(
            self._loss,
            self.network.init,
            optimizer,
            state=state,
            evaluation=[None],
            checkpoint=checkpoint,
            about=about,
            seed=seed,
            devices=devices,
        )

    def _loss(self, params: Params, batch: None, context: Context) -> Loss:
        rng, environment = context.rng, self.environment
        if not context.training:
            count = self.evaluation_episodes
            returns = episode_returns(environment, self._policy(params), rng, count)
            return Loss(None, count, {"return": pg.mean(returns)})

        first = {"weights": params, "episodes": begin_episodes(environment, rng, self.actors)}
        state = jax.tree.map(pg.stop_gradient, select(context.step == 0, first, context.state))
        policy = self._policy(state["weights"])
        episodes, played = rollout(environment, policy, state["episodes"], rng, self.unroll)
        weights = select((context.step + 1) % self.lag == 0, params, state["weights"])

        loss = self._impala_loss(params, jax.tree.map(pg.stop_gradient, played))
        metrics = {
            "return": _mean_finished_return(played),
            "entropy": loss.entropy,
            "value_loss": loss.value,
        }
        transitions = self.actors * self.unroll
        return Loss(loss.total, transitions, metrics, {"weights": weights, "episodes": episodes})

    def _policy(self, params: Params) -> Policy:
        return lambda observations: self.network(params, observations)[0]

    def _impala_loss(self, params: Params, played: Trajectory) -> ImpalaLoss:
        logits, values = self.network(params, played.observations)
        return impala_loss(
            logits,
            played.actions,
            played.log_probs,
            values,
            self.network(params, played.next_observations)[1],
            self.reward_scale * pg.astype(played.rewards, values.dtype),
            self.discount,
            terminated=played.terminated,
            truncated=played.truncated,
            lambda_=self.lambda_,
            value_cost=self.value_cost,
            entropy_cost=self.entropy_cost,
        )


def _mean_finished_return(played: Trajectory) -> tuple[Node, Node]:
    """The mean return of the episodes that ended, and how many did."""
    ended = played.terminated | played.truncated
    count = pg.sum(ended)
    return pg.sum(pg.where(ended, played.returns, 0)) / pg.maximum(count, 1), count
