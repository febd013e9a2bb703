"""f(A) = V f(w) V' for a symmetric A, with derivatives that hold at repeated eigenvalues.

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
from typing import Any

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
            (flow,) = backprop(
                [(found[-1], Cotangent(ones_like(found[-1])))], [arguments[position]]
            )
            found.append(zeros_like(found[0]) if flow is None else astype(flow.node, w.dtype))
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
        gap, rise, noise, spread = functools.reduce(_wider, pairs)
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


def _wider(first: Sequence[Node], second: Sequence[Node]) -> Any:
    return [where(abs(first[0]) >= abs(second[0]), x, y) for x, y in zip(first, second)]
