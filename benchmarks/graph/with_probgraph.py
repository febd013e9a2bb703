"""The problems in probgraph, written as a PyTensor user would, with no lengths declared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import probgraph as pg
from benchmarks.graph.cases import Case


def recurrence(a: Any, b: Any, xs: Any) -> Any:
    ys, _ = pg.scan(lambda x, y: pg.tanh(a * y + b * x), xs, 0.0)
    return pg.sum(ys**2)


def filter(a: Any, b: Any, xs: Any) -> Any:
    def step(x0: Any, x1: Any, x2: Any, y1: Any, y2: Any, y3: Any) -> Any:
        return b[0] * x0 + b[1] * x1 + b[2] * x2 + a[2] * y3 + a[1] * y2 + a[0] * y1

    past = {"initial": pg.zeros(3), "taps": [-1, -2, -3]}
    ys, _ = pg.scan(step, {"input": xs, "taps": [0, -1, -2]}, past)
    return pg.sum(ys**2)


def gru(wz: Any, wr: Any, wh: Any, uz: Any, ur: Any, uh: Any, b: Any, xs: Any) -> Any:
    def step(x: Any, h: Any) -> Any:
        z = pg.sigmoid(x @ wz + b[0] + h @ uz)
        r = pg.sigmoid(x @ wr + b[1] + h @ ur)
        return (1 - z) * h + z * pg.tanh(x @ wh + b[2] + (r * h) @ uh)

    hs, _ = pg.scan(step, xs, pg.zeros_like(xs[0]))
    return pg.sum(hs**2)


def convnet(first: Any, second: Any, dense: Any, x: Any, labels: Any) -> Any:
    for filters in first, second:
        x = pg.nn.pool(pg.nn.relu(pg.nn.correlate(x, filters)), (2, 2))
    return pg.mean(pg.nn.cross_entropy(x.reshape(x.shape[0], -1) @ dense, labels))


def build(case: Case) -> Callable[..., Any]:
    inputs = [pg.tensor(None, [None] * x.ndim, x.dtype) for x in case.parameters + case.data]
    cost = globals()[case.kind](*inputs)
    return pg.function(inputs, [cost, *pg.grad(cost, inputs[: len(case.parameters)])])
