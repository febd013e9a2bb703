"""The invertible entrywise ops as bijectors, and checks that they stay one to one on counts."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.special import log1p_square
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair
from probgraph.distributions.bijectors import (
    Affine,
    Bijector,
    Exp,
    Invert,
    Power,
    Sigmoid,
    Softplus,
    Tanh,
    supports,
)
from probgraph.distributions.constraints import Bounds, Constraint, ends
from probgraph.distributions.derived.derivation import Derivation, Score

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


_MAX_COUNT = 2.0**52  # stands in for an infinite count, and has whole neighbours
_TYPICAL_COUNT = 2.0**31  # int64 arithmetic that holds a count this large is taken to be safe
_LOG_NEGLIGIBLE = math.log(1e-100)


class Check(NamedTuple):
    """The arguments of `require_derivable`."""

    holds: Node
    node: Node
    reason: str


def check_counts_distinct(
    node: Node, image: Callable[[Node], Node], x: Node, value: Node, bounds: Bounds
) -> Check:
    """Whether at most one count rounds to the value, whose exact preimage is x."""
    low, high = ends(bounds)
    k = pg.clip(pg.rint(x), pg.maximum(low, -_MAX_COUNT), pg.minimum(high, _MAX_COUNT))
    value, slack = pg.reshape(value, k.shape), 2 * float(np.finfo(node.dtype).eps)

    def gives_value(k: Node) -> Node:
        is_near = (image(k) == value) | (pg.abs(image(k) - value) < slack * pg.abs(value))
        return is_near & (k >= low) & (k <= high)

    is_shared = gives_value(k) & (gives_value(k - 1) | gives_value(k + 1))
    reason = "several counts round to this value. Score the count itself"
    return Check(~pg.any(is_shared), node, reason)


def check_no_wraparound(
    node: Node, maps: Sequence[Bijector], base: Node, score: Score, state: Derivation
) -> Check:
    """Whether an integer node, which the maps make from `base`, stays within its dtype.

    The bounds in the base's `score` may show that, or its tails may put next to no mass outside.
    """
    limits, (low, high) = np.iinfo(node.dtype), ends(score.bounds)
    is_wide = node.dtype == np.int64
    if is_wide:
        low, high = (pg.where(pg.isinf(x), pg.sign(x) * _TYPICAL_COUNT, x) for x in (low, high))
    reach = [functools.reduce(lambda x, f: f.forward(x), maps, x) for x in (low, high)]
    fits = pg.logical_and(*((x >= float(limits.min)) & (x <= float(limits.max)) for x in reach))
    reason = f"its {node.dtype} arithmetic may wrap around. Use a wider dtype, or floats"
    known = known_value(pg.all(fits))
    if known or (known is None and is_wide):
        return Check(pg.constant(True), node, reason)
    if score.tails is not None:
        with contextlib.suppress(NotImplementedError):  # with no tails, the bounds decide
            fits |= _log_mass_outside(maps, base, score, state, limits) < _LOG_NEGLIGIBLE
    return Check(pg.all(fits), node, reason)


def _log_mass_outside(
    maps: Sequence[Bijector], base: Node, score: Score, state: Derivation, limits: np.iinfo
) -> Node:
    masses = []
    for side, limit in enumerate((limits.min - 0.5, limits.max + 0.5)):
        values = [pg.full(score.terms.shape, limit)]
        for f in reversed(maps):
            values.append(f.inverse(values[-1]))
        find_tails = state.fork().score(base, pg.reshape(values.pop(), score.terms.shape)).tails
        assert find_tails is not None
        tails = find_tails()
        for f in maps:
            tails = supports.carry_tails(f, values.pop(), tails)
        masses.append(tails[side])
    return pg.logaddexp(*masses)
