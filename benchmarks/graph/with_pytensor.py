"""The problems in PyTensor. Every length is declared, as its JAX back end requires."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from benchmarks.graph.cases import Case


def recurrence(a: Any, b: Any, xs: Any) -> Any:
    ys = pytensor.scan(lambda x, y: pt.tanh(a * y + b * x), xs, pt.zeros(()), return_updates=False)
    return pt.sum(ys**2)


def filter(a: Any, b: Any, xs: Any) -> Any:
    def step(x0: Any, x1: Any, x2: Any, y1: Any, y2: Any, y3: Any) -> Any:
        return b[0] * x0 + b[1] * x1 + b[2] * x2 + a[2] * y3 + a[1] * y2 + a[0] * y1

    past = {"initial": pt.zeros(3), "taps": [-1, -2, -3]}
    ys = pytensor.scan(step, {"input": xs, "taps": [0, -1, -2]}, past, return_updates=False)
    return pt.sum(ys**2)


def gru(wz: Any, wr: Any, wh: Any, uz: Any, ur: Any, uh: Any, b: Any, xs: Any) -> Any:
    def step(x: Any, h: Any) -> Any:
        z = pt.sigmoid(x @ wz + b[0] + h @ uz)
        r = pt.sigmoid(x @ wr + b[1] + h @ ur)
        return (1 - z) * h + z * pt.tanh(x @ wh + b[2] + (r * h) @ uh)

    return pt.sum(pytensor.scan(step, xs, pt.zeros_like(xs[0]), return_updates=False) ** 2)


def convnet(first: Any, second: Any, dense: Any, x: Any, labels: Any) -> Any:
    for filters in first, second:
        x = pt.maximum(_correlate(x, filters), 0)
        batch, channels, height, width = x.type.shape
        x = x.reshape((batch, channels, height // 2, 2, width // 2, 2)).max((3, 5))
    log_p = pt.special.log_softmax(x.reshape((batch, -1)) @ dense, axis=-1)
    return -pt.mean(log_p[np.arange(batch), labels])


def _correlate(x: Any, filters: Any) -> Any:
    """PyTensor has no convolution layer, so this sums its 2-D convolution over the channels."""
    y = pt.signal.convolve2d(x[:, None], filters[:, :, ::-1, ::-1], mode="valid").sum(2)
    (batch, _, height, width), (count, _, rows, columns) = x.type.shape, filters.type.shape
    return pt.specify_shape(y, (batch, count, height - rows + 1, width - columns + 1))


def build(case: Case, mode: str | None = None) -> Callable[..., Any]:
    inputs = [pt.tensor(shape=x.shape, dtype=x.dtype.name) for x in case.parameters + case.data]
    cost = globals()[case.kind](*inputs)
    outputs = [cost, *pytensor.grad(cost, inputs[: len(case.parameters)])]
    function = pytensor.function(inputs, outputs, mode=mode, trust_input=True)
    return lambda *arrays: [np.asarray(x) for x in function(*arrays)]
