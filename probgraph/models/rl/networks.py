"""Networks from stacked frames to (logits, value). For Q-learning, the logits are action values."""

from __future__ import annotations

import itertools
import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.checks import ArrayLike, check_sizes, require_last_axes
from probgraph.models.layers import Dense, Params, Seed, init_parts, normal, parameter

_RELU_GAIN = math.sqrt(2)
_POLICY_GAIN = 0.01  # so that the first policy is all but uniform


@dataclass(frozen=True)
class FrameStackMLP:
    """Two tanh perceptrons, so that the value's large errors do not disturb the policy.

    Each has `layers` hidden layers of this `width`. Observations are (..., frames, features).
    """

    features: int
    actions: int
    _: KW_ONLY
    frames: int = 1
    width: int = 64
    layers: int = 2

    def __post_init__(self) -> None:
        check_sizes(self, "features", "actions", "frames", "width", "layers")

    def init(self, seed: Seed = None) -> Params:
        """New parameters, as float32 arrays. With no seed they differ at each call."""
        return init_parts(self._towers, seed)

    def __call__(self, params: Params, observations: ArrayLike) -> tuple[Node, Node]:
        """The logits, (..., actions), and the value, (...)."""
        x = _frames(observations, (self.frames, self.features), self)
        x = pg.reshape(x, (*x.shape[:-2], self.frames * self.features))
        logits, value = (tower(params[name], x) for name, tower in self._towers.items())
        return logits, value[..., 0]

    @property
    def _towers(self) -> dict[str, _Perceptron]:
        sizes = self.frames * self.features, *[self.width] * self.layers
        hidden = [Dense(*pair) for pair in itertools.pairwise(sizes)]
        return {
            "policy": _Perceptron((*hidden, Dense(self.width, self.actions, gain=_POLICY_GAIN))),
            "value": _Perceptron((*hidden, Dense(self.width, 1))),
        }


@dataclass(frozen=True)
class AtariNet:
    """The small network of Mnih et al. (2013), with a policy head and a value head.

    It has 16 filters of 8 by 8 at stride 4, 32 of 4 by 4 at stride 2, and a dense layer, each
    with a ReLU. Observations are (..., frames, height, width), and uint8 pixels are divided by 255.
    """

    actions: int
    _: KW_ONLY
    frames: int = 4
    height: int = 84
    width: int = 84
    hidden: int = 256

    def __post_init__(self) -> None:
        check_sizes(self, "actions", "frames", "height", "width", "hidden")
        if self._features < 1:
            raise ValueError(f"A frame must be at least 20 by 20 for the filters of {self}.")

    def init(self, seed: Seed = None) -> Params:
        """New parameters, as float32 arrays. With no seed they differ at each call."""
        return init_parts(self._convolutions | self._dense, seed)

    def __call__(self, params: Params, observations: ArrayLike) -> tuple[Node, Node]:
        """The logits, (..., actions), and the value, (...)."""
        shape = self.frames, self.height, self.width
        x = _frames(observations, shape, self)
        if x.dtype == np.uint8:
            x = pg.astype(x, "float32") / 255
        batch = x.shape[:-3]
        x = pg.reshape(x, (math.prod(batch), *shape))
        for name, convolution in self._convolutions.items():
            x = pg.nn.relu(convolution(params[name], x))
        dense = self._dense
        x = pg.nn.relu(dense["hidden"](params["hidden"], pg.reshape(x, (*batch, self._features))))
        return dense["policy"](params["policy"], x), dense["value"](params["value"], x)[..., 0]

    @property
    def _convolutions(self) -> dict[str, _Convolution]:
        return {"first": _Convolution(self.frames, 16, 8, 4), "second": _Convolution(16, 32, 4, 2)}

    @property
    def _features(self) -> int:
        first, second = self._convolutions.values()
        rows, columns = (second.length(first.length(n)) for n in (self.height, self.width))
        return second.filters * rows * columns

    @property
    def _dense(self) -> dict[str, Dense]:
        return {
            "hidden": Dense(self._features, self.hidden, gain=_RELU_GAIN),
            "policy": Dense(self.hidden, self.actions, gain=_POLICY_GAIN),
            "value": Dense(self.hidden, 1),
        }


@dataclass(frozen=True)
class _Perceptron:
    layers: tuple[Dense, ...]

    def init(self, seed: Seed) -> Params:
        return init_parts({str(i): layer for i, layer in enumerate(self.layers)}, seed)

    def __call__(self, params: Params, x: Node) -> Node:
        for i, layer in enumerate(self.layers):
            x = layer(params[str(i)], pg.tanh(x) if i else x)
        return x


@dataclass(frozen=True)
class _Convolution:
    channels: int
    filters: int
    window: int
    stride: int

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.filters, self.channels, self.window, self.window

    def length(self, before: int) -> int:
        return max((before - self.window) // self.stride + 1, 0)

    def init(self, seed: Seed) -> Params:
        weight = normal(seed, self._shape, _RELU_GAIN / math.sqrt(math.prod(self._shape[1:])))
        return {"weight": weight, "bias": np.zeros(self.filters, np.float32)}

    def __call__(self, params: Params, x: Node) -> Node:
        y = pg.nn.correlate(x, parameter(params, "weight", self._shape), stride=self.stride)
        return y + parameter(params, "bias", (self.filters,))[:, None, None]


def _frames(observations: ArrayLike, shape: tuple[int, ...], network: object) -> Node:
    rule = (
        f"{network} needs observations whose last axes are {shape}, with the frames first as "
        "FrameStack and stack_frames put them"
    )
    return require_last_axes(observations, shape, rule)
