"""The entrywise ops that can be undone, each as bijectors of its random operand."""

from __future__ import annotations

import math
from collections.abc import Callable

from probgraph import core as pg
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.core.ops.special_functions import log1p_square
from probgraph.distributions import constraints
from probgraph.distributions.bijectors import (
    Affine,
    Bijector,
    Exp,
    Invert,
    Power,
    Sigmoid,
    Softplus,
    Tanh,
)
from probgraph.distributions.constraints import Constraint
from probgraph.distributions.distribution import Pair

Function = Callable[[Node], Node]


class _Map(Bijector):
    """A bijector of the real line, from its formulas."""

    def __init__(
        self,
        function: Function,
        undo: Function,
        log_slope: Function,
        codomain: Constraint = constraints.real,
    ) -> None:
        self.function, self.undo, self.log_slope = function, undo, log_slope
        self.codomain = codomain

    def _forward(self, x: Node) -> Pair:
        return self.function(x), self.log_slope(x)

    def _inverse(self, y: Node) -> Node:
        return self.undo(y)


# The one map here that is not monotone.
RECIPROCAL = _Map(pg.reciprocal, pg.reciprocal, lambda x: -2 * pg.log(pg.abs(x)))

_EXPM1 = _Map(pg.expm1, pg.log1p, lambda x: x, constraints.greater_than(-1.0))
_SINH = _Map(pg.sinh, pg.arcsinh, lambda x: pg.logaddexp(x, -x) - math.log(2))
_ARCTAN = _Map(
    pg.arctan, pg.tan, lambda x: -log1p_square(x), constraints.interval(-math.pi / 2, math.pi / 2)
)


def _power(exponent: Node) -> list[Bijector]:
    n = None if exponent.ndim else known_value(exponent)
    if n is None or n % 2 != 1:
        return [Power(exponent)]
    k = abs(int(n))
    odd = _Map(
        lambda x: x**k,
        lambda y: pg.sign(y) * pg.abs(y) ** (1 / k),
        lambda x: math.log(k) + pg.special.xlogy(k - 1, pg.abs(x)),
    )
    return [odd] if n > 0 else [odd, RECIPROCAL]


# By the op's label and the place of the random operand: the maps, given the other operand.
INVERTIBLE: dict[tuple[str, int], Callable[..., list[Bijector]]] = {
    ("add", 0): lambda c: [Affine(c)],
    ("add", 1): lambda c: [Affine(c)],
    ("subtract", 0): lambda c: [Affine(-c)],
    ("subtract", 1): lambda c: [Affine(c, -1.0)],
    ("multiply", 0): lambda c: [Affine(0.0, c)],
    ("multiply", 1): lambda c: [Affine(0.0, c)],
    ("divide", 0): lambda c: [Affine(0.0, 1 / c)],
    ("divide", 1): lambda c: [RECIPROCAL, Affine(0.0, c)],
    ("power", 0): _power,
    ("power", 1): lambda c: [Affine(0.0, pg.log(c)), Exp()],
    ("negative", 0): lambda: [Affine(0.0, -1.0)],
    ("logical_not", 0): lambda: [Affine(1.0, -1.0)],
    ("square", 0): lambda: [Power(2.0)],
    ("sqrt", 0): lambda: [Power(0.5)],
    ("abs", 0): lambda: [Power(1.0)],
    ("exp", 0): lambda: [Exp()],
    ("expm1", 0): lambda: [_EXPM1],
    ("log", 0): lambda: [Invert(Exp())],
    ("log1p", 0): lambda: [Invert(_EXPM1)],
    ("log2", 0): lambda: [Invert(Exp()), Affine(0.0, 1 / math.log(2))],
    ("log10", 0): lambda: [Invert(Exp()), Affine(0.0, 1 / math.log(10))],
    ("softplus", 0): lambda: [Softplus()],
    ("sigmoid", 0): lambda: [Sigmoid()],
    ("logit", 0): lambda: [Invert(Sigmoid())],
    ("tanh", 0): lambda: [Tanh()],
    ("arctanh", 0): lambda: [Invert(Tanh())],
    ("sinh", 0): lambda: [_SINH],
    ("arcsinh", 0): lambda: [Invert(_SINH)],
    ("arctan", 0): lambda: [_ARCTAN],
    ("tan", 0): lambda: [Invert(_ARCTAN)],
}
