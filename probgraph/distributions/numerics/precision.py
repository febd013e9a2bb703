"""The limits of int64 and of floats: counts that overflow, and densities that lose digits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.body import Body, every_node
from probgraph.core.graph.node import ArrayLike, Failure, Node, toposort
from probgraph.core.graph.traversal import known_value, rebuild
from probgraph.core.graph.types import FLOAT, INT
from probgraph.core.primitives import random
from probgraph.core.primitives.casting import Cast, Threshold, promote
from probgraph.core.primitives.identity import Require, require

# Below 2⁶³ by more than a Poisson count ever exceeds its mean.
MAX_COUNT = 9.2e18


class CountOverflowError(ValueError):
    """A count that was drawn does not fit in int64."""


@dataclass(frozen=True)
class _Fits(Require):
    """(count, whether it fits, its value or its Poisson mean as a float) -> count."""

    def failure(self, node: Node) -> Failure:
        return Failure(~node.inputs[1], CountOverflowError, self.message)


def checked_count(count: Node, size: Node) -> Node:
    """`count`, or an error if `size`, which is its value or its Poisson mean, is too large."""
    message = (
        f"a count overflows int64, being beyond {MAX_COUNT:g}. Rescale the count, or narrow the "
        "prior on its mean"
    )
    size = pg.stop_gradient(size) if size.type.is_inexact and not size.is_constant else size
    return _Fits(message)(count, ~(pg.abs(size) >= MAX_COUNT), size)


def as_count(value: ArrayLike) -> Node:
    """A whole number as int64. One that was an integer before it was a float keeps every digit."""
    x = pg.asarray(value)
    if isinstance(x.op, Cast) and x.type.weak and x.inputs[0].dtype.kind in "iu":
        (x,) = x.inputs
    if np.can_cast(x.dtype, INT):
        return pg.astype(x, INT)
    size = pg.astype(x, FLOAT)
    return checked_count(pg.astype(pg.where(pg.abs(size) < MAX_COUNT, x, 0), INT), size)


def exact_count(x: Node, family: str) -> Node:
    """A draw as int64, or an error if it is a float that has lost its last digits."""
    if x.type.is_inexact:
        digits = np.finfo(x.dtype).nmant + 1
        message = f"a count of {family} overflows the {digits} bits that {x.dtype} holds exactly"
        return require(pg.astype(x, INT), ~pg.any(pg.abs(x) > 2.0**digits), message)
    return pg.astype(x, INT)


def refuse_rounding(value: ArrayLike, what: str) -> None:
    """Raise a ValueError for known integers that would change on becoming float64."""
    x = pg.asarray(value)
    if x.dtype.kind in "iu" and (known := known_value(x)) is not None:
        for n in known[np.abs(known.astype(float)) >= 2**53].tolist():
            if n != float(n):
                raise ValueError(
                    f"{what} is {n}, which is past 2**53 and would be rounded. Pass it as a float "
                    "if its last digits do not matter."
                )


def with_owner(x: Node, label: str, given: Collection[Node]) -> Node:
    """The same draw, whose overflows name `label`. The nodes in `given` belong to others."""
    prefix = label.replace("{", "{{").replace("}", "}}")

    def named(outputs: Sequence[Node]) -> list[Node]:
        new: dict[Node, Node] = {}
        for node in toposort(outputs, stop=given.__contains__):
            if node in given:
                continue
            op, inputs = node.op, [new.get(y, y) for y in node.inputs]
            if isinstance(op, _Fits):
                op = _Fits(f"{prefix}: {op.message}")
            elif any(isinstance(y.op, _Fits) for b in op.bodies for y in every_node(b.outputs)):
                op = op.with_bodies([Body(b.arguments, named(b.outputs)) for b in op.bodies])
            new[node] = rebuild(node, inputs) if op is node.op else op(*inputs)
        return [new.get(y, y) for y in outputs]

    return named([x])[0]


def as_float_draw(x: Node, given: Collection[Node]) -> Node:
    """The same draw in floats, which go on where int64 ends. The nodes in `given` stay as they are.

    There a Poisson count is normal: its skewness is below 1e-9.
    """
    new: dict[Node, Node] = {}
    for node in toposort([x], stop=given.__contains__):
        if node in given:
            continue
        inputs = [new.get(y, y) for y in node.inputs]
        if not isinstance(node.op, _Fits):
            new[node] = rebuild(node, inputs)
            continue
        count, fits, size = inputs
        if isinstance(count.op, random.PoissonNoise):
            key, rate = count.inputs
            size = rate * (1 + random.NormalNoise()(key, rate) / pg.sqrt(rate))
        new[node] = pg.where(fits, pg.astype(count, FLOAT), size)
    return new.get(x, x)


def is_moderate(size: Node, *operands: Node) -> Node:
    """Whether `size` is small enough for a textbook density, at the precision of the operands.

    The terms of a gamma or count density grow as n log n while their sum stays near log n. Up to a
    moderate n that costs no digit that matters, and the textbook form is the cheapest and the one
    that rewrites recognise. Beyond it the families use the saddle-point form.
    """
    dtype = promote(size, *operands)[0].dtype
    return size < Threshold(1e5 if dtype == np.float64 else 100, single=100)()


def known_moderate(size: Node, *operands: Node) -> bool:
    """Whether `size` is a constant, and moderate throughout."""
    known = known_value(is_moderate(size, *operands))
    return known is not None and bool(known.all())
