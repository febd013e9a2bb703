"""The problems. Each library has a function for each kind, from these arrays to a scalar cost."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

CASES = ("recurrence", "filter", "gru-5", "gru-256", "convnet")


class Case(NamedTuple):
    """The gradient is taken in the parameters. The data follow them as arguments."""

    kind: str
    parameters: list[np.ndarray]
    data: list[np.ndarray]


def load(name: str) -> Case:
    rng = np.random.default_rng(0)
    kind, _, size = name.partition("-")

    def weights(*shape: int, fan_in: int = 1) -> np.ndarray:
        return rng.normal(size=shape) / np.sqrt(fan_in)

    if kind == "recurrence":  # y[t] = tanh(a y[t-1] + b x[t])
        return Case(kind, [np.array(0.9), np.array(0.3)], [weights(10_000)])
    if kind == "filter":  # y[t] = a . (y[t-1], y[t-2], y[t-3]) + b . (x[t], x[t-1], x[t-2])
        return Case(kind, [np.array([0.5, -0.3, 0.2]), weights(3)], [weights(10_000)])
    if kind == "gru":  # 80 steps, a batch of 50, and the weights of three gates
        n = int(size)
        matrices = [weights(n, n, fan_in=n) for _ in range(6)]
        return Case(kind, [*matrices, weights(3, n, fan_in=n)], [weights(80, 50, n)])
    # Two layers of 5 x 5 convolution, ReLU and 2 x 2 max pooling, and then a softmax
    filters = [weights(8, 1, 5, 5, fan_in=25), weights(16, 8, 5, 5, fan_in=200)]
    arrays = [*filters, weights(256, 10, fan_in=256), weights(32, 1, 28, 28)]
    *parameters, images = (x.astype("float32") for x in arrays)
    return Case(kind, parameters, [images, rng.integers(10, size=32)])
