"""Functions of a square matrix: f(A) = V f(w) V' for a symmetric A, and the exponential.

The derivatives of the first hold at repeated eigenvalues.
In the basis of the eigenvectors, the k-th derivative along X1, ..., Xk is the sum, over the orders
of the X, of the terms (Daleckii and Krein 1965)

    T[i0, ik] = sum over i1, ..., i(k-1) of f[w[i0], ..., w[ik]] X1[i0, i1] ... Xk[i(k-1), ik]

where f[...] is a divided difference. So no gap is divided by unless the quotient is accurate.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.core.graph.types import Type
from probgraph.core.primitives import reductions
from probgraph.core.primitives.backward import Cotangent, backprop
from probgraph.core.primitives.casting import astype, threshold
from probgraph.core.primitives.creation import ones_like, zeros_like
from probgraph.core.primitives.elementwise import abs, add, minimum, multiply, where
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.linalg import small_matrices
from probgraph.core.primitives.linalg.matrices import MatrixOp
from probgraph.core.primitives.shapes import broadcast_to, expand_dims


@dataclasses.dataclass(frozen=True)
class MatrixFunction(MatrixOp):
    """(T, w, V, A, X1, ..., Xk, *parameters) -> T. It is there for its derivative; see `of`.

    Attributes:
        function: (eigenvalue, *parameters) -> f, by elementwise ops on scalars.
        partials: The positions of the arguments in which `function` is first differentiated.
        order: k.
    """

    function: Body
    partials: tuple[int, ...] = ()
    order: int = 0

    def of(self, w: Node, v: Node, a: Node, xs: Sequence[Node], parameters: Sequence[Node]) -> Node:
        """The term T. Each parameter has the batch's axes, and then one of length 1."""
        op, w, v = dataclasses.replace(self, order=len(xs)), stop_gradient(w), stop_gradient(v)
        derivatives = self.derivatives(w, parameters, len(xs) + 1)
        if not xs:
            return op((v * derivatives[0][..., None, :]) @ v.mT, w, v, a, *parameters)
        count = len(xs) + 1
        links = [_on_axes(v.mT @ x @ v, (i, i + 1), count) for i, x in enumerate(xs)]
        terms = functools.reduce(multiply, links, _divided_differences(w, derivatives))
        inner = reductions.sum(terms, tuple(range(1 - count, -1)))
        return op(v @ inner @ v.mT, w, v, a, *xs, *parameters)

    def derivatives(self, w: Node, parameters: Sequence[Node], count: int) -> list[Node]:
        """f(w), f'(w), and so on: `count` of them."""
        values = [broadcast_to(x, w.shape) for x in (w, *parameters)]
        arguments = [placeholder(x.type) for x in values]
        found = [astype(broadcast_to(self.function(*arguments)[0], arguments[0].shape), w.dtype)]
        for position in self.partials + (0,) * (count - 1):
            (g,) = backprop([(found[-1], Cotangent(ones_like(found[-1])))], [arguments[position]])
            found.append(zeros_like(found[0]) if g is None else astype(g.node, w.dtype))
        return substitute(found[-count:], dict(zip(arguments, values)))

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def apply(self, *args: Any) -> Any:
        return args[0]

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """trace(g' T) is a sum around a ring of matrices, which may be opened at any of them."""
        _, w, v, a, *rest = node.inputs
        xs, parameters = rest[: self.order], rest[self.order :]
        ring = [g.mT, *xs]
        turns = [ring[i:] + ring[:i] for i in range(len(ring))]
        found: list[Node | None] = [None] * len(node.inputs)
        if wanted[3]:
            whole = functools.reduce(add, (self.of(w, v, a, turn, parameters) for turn in turns))
            found[3] = (whole + whole.mT) / 2
        for i in itertools.compress(range(1, len(ring)), wanted[4:]):
            found[3 + i] = self.of(w, v, a, turns[i][1:], parameters).mT
        for i in itertools.compress(range(len(parameters)), wanted[4 + self.order :]):
            partial = dataclasses.replace(self, partials=(*self.partials, 1 + i))
            total = reductions.sum(g * partial.of(w, v, a, xs, parameters), (-2, -1))
            found[4 + self.order + i] = astype(total[..., None], parameters[i].dtype)
        return found


def _on_axes(x: Node, axes: Sequence[int], count: int) -> Node:
    """x, with its last axes at these places among `count` last axes."""
    return expand_dims(x, [i - count for i in range(count) if i not in axes])


def _divided_differences(w: Node, derivatives: Sequence[Node]) -> Node:
    """f[w[i0], ..., w[ik]] on k + 1 last axes, given f and its first k derivatives at w.

    Each is either a difference quotient across the widest gap, or the mean of f^(k) / k!. The mean
    is taken where the two agree to within the quotient's rounding error, which suits any scale.
    """
    eps = threshold(lambda limits: 4 * limits.eps, w.dtype)
    table, error = derivatives[0], eps * (abs(derivatives[0]) + abs(w * derivatives[1]))
    total_error = reductions.sum(error, -1, keepdims=True)
    for k, derivative in enumerate(derivatives[1:], 1):
        axes = range(k + 1)
        points, limits, worst = (
            [_on_axes(x, [i], k + 1) for i in axes]
            for x in (w, derivative / math.factorial(k), total_error)
        )
        tables, errors = ([expand_dims(x, i - k - 1) for i in axes] for x in (table, error))
        pairs = [
            (
                points[i] - points[j],
                tables[j] - tables[i],
                errors[i] + errors[j],
                limits[i] - limits[j],
            )
            for i, j in itertools.combinations(axes, 2)
        ]
        gap, rise, noise, spread = functools.reduce(_pair_with_wider_gap, pairs)
        mean, width = functools.reduce(add, limits) / (k + 1), abs(gap)
        # If f^(k) hardly changes, the mean is right unless f jumps, even if f itself cancels.
        is_level = abs(spread) <= eps ** (1 / 3) * abs(mean)
        allowed = noise + where(is_level, 2 * worst[0] / width ** (k - 1), 0)
        is_near = (gap == 0) | (abs(rise - mean * gap) <= allowed)
        table = where(is_near, mean, rise / gap)
        error = where(
            gap == 0, 0, where(is_near, minimum(noise / width, abs(spread)), noise / width)
        )
        error += eps * abs(table)
    return table


def _pair_with_wider_gap(first: Sequence[Node], second: Sequence[Node]) -> Any:
    return [where(abs(first[0]) >= abs(second[0]), x, y) for x, y in zip(first, second)]


# Row i has the coefficients of A^(4i + 1), ..., A^(4i + 4). At norm 1 the rest is below 1e-19.
_TAYLOR = np.reshape([1 / math.factorial(k) for k in range(1, 21)], (5, 4))


_MAX_BALANCING_STEPS = 10_000  # a chain of n states takes about n² of them


@dataclass(frozen=True)
class Expm(MatrixOp):
    """(A, X1, ..., Xk) -> the k-th derivative of exp at A, along the directions X.

    It is computed by balancing, scaling and squaring.
    """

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
    result = _square_repeatedly(_expm1_near_zero(_times_power_of_two(a, -squarings)), squarings)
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


def _square_repeatedly(excess: Any, squarings: Any) -> Any:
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
