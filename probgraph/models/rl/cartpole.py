"""Balancing a pole on a cart (Barto, Sutton and Anderson 1983)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.distributions.numerics import variates
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import check_sizes, features, shaped_like
from probgraph.models.rl.actions import at_actions

_GRAVITY, _FORCE, _SECONDS = 9.8, 10.0, 0.02
_POLE_MASS, _TOTAL_MASS, _HALF_LENGTH = 0.1, 1.1, 0.5
_TRACK, _TILT = 2.4, math.radians(12)


@dataclass(frozen=True)
class CartPole:
    """An `Environment` with the constants and Euler steps of Gymnasium's CartPole-v1.

    The state and the observation are (count, 4) in float32: position, velocity, angle and angular
    velocity. Action 0 pushes left and 1 right. Each step earns 1, until the cart is 2.4 from the
    centre or the pole 12 degrees from upright.
    """

    time_limit: int = 500

    def __post_init__(self) -> None:
        check_sizes(self, "time_limit")

    def reset(self, rng: RandomStream, count: int) -> Node:
        """`count` states, each entry uniform between -0.05 and 0.05."""
        return 0.1 * variates.uniform(rng, (count, 4), "float32") - 0.05

    def observe(self, state: Node) -> Node:
        """The state itself."""
        return state

    def step(self, rng: RandomStream, state: Node, action: Node) -> tuple[Node, Node, Node]:
        """The states 0.02 seconds later, the rewards, and which episodes have ended."""
        state = features(state, 4, self)
        velocity, angle, spin = (state[..., i] for i in (1, 2, 3))
        action = shaped_like(action, "action", angle, "the batch of environments")
        force = _FORCE * at_actions(pg.astype([-1, 1], state.dtype), action)
        sin, cos, moment = pg.sin(angle), pg.cos(angle), _POLE_MASS * _HALF_LENGTH
        push = (force + moment * spin**2 * sin) / _TOTAL_MASS
        inertia = _HALF_LENGTH * 4 / 3 - moment * cos**2 / _TOTAL_MASS
        swing = (_GRAVITY * sin - cos * push) / inertia
        acceleration = push - moment * swing * cos / _TOTAL_MASS
        state = state + _SECONDS * pg.stack([velocity, acceleration, spin, swing], -1)
        fell = (pg.abs(state[..., 0]) > _TRACK) | (pg.abs(state[..., 2]) > _TILT)
        return state, pg.ones_like(angle), fell
