"""The problems in plain JAX, compiled with the XLA settings that probgraph uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.graph.cases import Case
from probgraph.core.runtime import xla


def recurrence(a: Any, b: Any, xs: Any) -> Any:
    _, ys = lax.scan(lambda y, x: (jnp.tanh(a * y + b * x),) * 2, 0.0, xs)
    return jnp.sum(ys**2)


def filter(a: Any, b: Any, xs: Any) -> Any:
    def step(past: Any, x: Any) -> Any:
        y1, y2, y3 = past
        y = b[0] * x[0] + b[1] * x[1] + b[2] * x[2] + a[2] * y3 + a[1] * y2 + a[0] * y1
        return (y, y1, y2), y

    _, ys = lax.scan(step, (0.0, 0.0, 0.0), (xs[2:], xs[1:-1], xs[:-2]))
    return jnp.sum(ys**2)


def gru(wz: Any, wr: Any, wh: Any, uz: Any, ur: Any, uh: Any, b: Any, xs: Any) -> Any:
    def step(h: Any, x: Any) -> Any:
        z = jax.nn.sigmoid(x @ wz + b[0] + h @ uz)
        r = jax.nn.sigmoid(x @ wr + b[1] + h @ ur)
        h = (1 - z) * h + z * jnp.tanh(x @ wh + b[2] + (r * h) @ uh)
        return h, h

    _, hs = lax.scan(step, jnp.zeros_like(xs[0]), xs)
    return jnp.sum(hs**2)


def convnet(first: Any, second: Any, dense: Any, x: Any, labels: Any) -> Any:
    for filters in first, second:
        x = jax.nn.relu(lax.conv(x, filters, (1, 1), "VALID"))
        batch, channels, height, width = x.shape
        x = x.reshape(batch, channels, height // 2, 2, width // 2, 2).max((3, 5))
    log_p = jax.nn.log_softmax(x.reshape(len(x), -1) @ dense)
    return -jnp.mean(jnp.take_along_axis(log_p, labels[:, None], 1))


def build(case: Case) -> Callable[..., Any]:
    xla.prepare()
    jax.config.update("jax_enable_x64", True)
    both = jax.jit(jax.value_and_grad(globals()[case.kind], range(len(case.parameters))))
    return lambda *arrays: [np.asarray(x) for x in jax.tree.leaves(both(*arrays))]
