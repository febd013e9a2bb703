"""The matrix exponential and its derivatives, by balancing, scaling and squaring."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.node import Node
from probgraph.core.primitives.linalg import small_matrices
from probgraph.core.primitives.linalg.matrices import MatrixOp

# Row i has the coefficients of A^(4i + 1), ..., A^(4i + 4). At norm 1 the rest is below 1e-19.
_TAYLOR = np.reshape([1 / math.factorial(k) for k in range(1, 21)], (5, 4))
_MAX_BALANCING_STEPS = 10_000  # a chain of n states takes about n² of them


@dataclass(frozen=True)
class Expm(MatrixOp):
    """(A, X1, ..., Xk) -> the k-th derivative of exp at A, along the directions X."""

    def apply(self, *args: Any) -> Any:
        def along(function: Any, direction: Any) -> Any:
            return lambda a: jax.jvp(function, (a,), (direction,))[1]

        return functools.reduce(along, args[1:], _expm)(args[0]) if args[0].size else args[0]

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """trace(g' result) is a derivative of trace(exp A), so it is symmetric in g' and the X."""
        a, *directions = (x.mT for x in node.inputs)
        others = [directions[:i] + directions[i + 1 :] for i in range(len(directions))]
        return [self(a, g, *rest) for rest in (directions, *others)]


@jax.jit
def _expm(a: Any) -> Any:
    shifts = _balancing_shifts(jnp.abs(lax.stop_gradient(a)))
    a = _times_power_of_two(a, shifts)
    n = a.shape[-1]
    mean = jnp.max(jnp.sum(jnp.abs(lax.stop_gradient(a)) / n, -1), -1)  # the norm could overflow
    # Scale by at least n / 2, or the polynomial would miss the longest paths through a chain.
    wanted = jnp.ceil(jnp.log2(jnp.maximum(mean, 0.5)) + math.log2(n)).clip(0)
    squarings = jnp.where(jnp.isfinite(mean), wanted, 0).astype("int32")[..., None, None]
    result = _squared(_expm1_near_zero(_times_power_of_two(a, -squarings)), squarings)
    return _times_power_of_two(result, -shifts)


def _balancing_shifts(size: Any) -> Any:
    """Whole numbers p[j] - p[i], such that A[i, j] 2^(p[j] - p[i]) has a small norm.

    This is Osborne's balancing, on all rows at once. A row and its column both count the diagonal
    entry and 1, since shrinking them below that would save no squaring.
    """
    on = np.eye(size.shape[-1], dtype=bool)
    floor, off = 1 + jnp.sum(jnp.where(on, size, 0), -1), jnp.where(on, 0, size)

    def differences(p: Any) -> Any:
        return p[..., None, :] - p[..., None]

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        p, count, _ = state
        scaled = jnp.exp2(jnp.log2(off) + differences(p))
        rows, columns = floor + jnp.sum(scaled, -1), floor + jnp.sum(scaled, -2)
        move = (jnp.log2(rows) - jnp.log2(columns)) / 4
        is_large = jnp.max(rows, -1, keepdims=True) > 8 * jnp.max(floor, -1, keepdims=True)
        is_moving = is_large & (jnp.max(jnp.abs(move), -1, keepdims=True) > 0.01)
        is_moving &= jnp.all(jnp.isfinite(move), -1, keepdims=True)
        return p + jnp.where(is_moving, move, 0), count + 1, jnp.any(is_moving)

    start = jnp.zeros_like(floor), 0, True
    p, *_ = lax.while_loop(lambda s: s[2] & (s[1] < _MAX_BALANCING_STEPS), step, start)
    return differences(jnp.round(p).astype("int32"))


def _times_power_of_two(a: Any, power: Any) -> Any:
    """Exact, and in three factors, since the power alone may be out of the range of floats."""
    limits = np.finfo(a.dtype)
    for parts in (3, 2, 1):
        share = jnp.clip(power // parts, limits.minexp, limits.maxexp - 1)
        bits = (share + limits.maxexp - 1).astype(f"int{limits.bits}") << limits.nmant
        a, power = a * lax.bitcast_convert_type(bits, limits.dtype), power - share
    return a


def _expm1_near_zero(a: Any) -> Any:
    """exp(A) - I by its Taylor series, in seven products (Paterson and Stockmeyer 1973)."""
    square = _product(a, a)
    powers = a, square, _product(square, a), _product(square, square)
    blocks = [sum(c * power for c, power in zip(row, powers)) for row in _TAYLOR.tolist()]
    return functools.reduce(lambda rest, block: block + _product(powers[3], rest), blocks[::-1])


def _squared(excess: Any, squarings: Any) -> Any:
    """I + excess, squared that many times.

    The diagonal is kept both as d and as d - 1. A slow rate beside a fast one changes d by less
    than its rounding, while a d that has decayed would be lost in d - 1.
    """
    on = np.eye(excess.shape[-1], dtype=bool)

    def split(x: Any) -> tuple[Any, Any]:
        return jnp.where(on, 0, x), jnp.sum(jnp.where(on, x, 0), -1, keepdims=True)

    def step(count: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        off, d, less_one = state
        paths, returns = split(_product(off, off))
        less_one = less_one * (2 + less_one) + returns
        squares = jnp.where(jnp.abs(less_one) < 0.5, 1 + less_one, d * d + returns)
        new = paths + off * (d + d.mT), squares, less_one
        return tuple(jnp.where(count < squarings, x, old) for x, old in zip(new, state))

    off, less_one = split(excess)
    off, d, _ = lax.fori_loop(0, jnp.max(squarings), step, (off, 1 + less_one, less_one))
    return jnp.where(on, d, off)


def _product(a: Any, b: Any) -> Any:
    if a.shape[-1] <= small_matrices.MAX_SIDE // 2:
        return jnp.sum(a[..., None] * b[..., None, :, :], -2)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
