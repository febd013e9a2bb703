"""Whether some graphs are periodic in each entry of a leaf.

The leaf's entries are shifted by whole periods, and the shift is followed through the graph. The
*shift* of a node is an array of its shape, which says how each entry changes whatever the values of
the leaves: by that number, in its sign at most (`SIGN`), or in an unknown way (NaN). Linear ops
pass a shift on, and periodic ones absorb it if it is a whole number of their own periods.

The answer may choose coordinates, but must never decide a distribution: it samples the ways of
shifting an array, and the steps of a long loop.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.cond import Cond
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.body import Body, every_node
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import evaluate, free_variables
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.identity import Identity, Output, Require, StopGradient, results
from probgraph.core.primitives.indexing import Index
from probgraph.core.primitives.pointwise import Elementwise, Kind
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import BroadcastTo, Reshape

Arrays = Mapping[Node, Any]

SIGN = math.inf
TOLERANCE = 1e-7  # relative, so that float32's value of pi counts as pi, and 3.14159 does not
TRIALS, LOOP_STEPS = 12, 8
_ROUNDING = pg.floor, pg.ceil, pg.rint
_COMPARISONS = pg.less, pg.less_equal, pg.greater, pg.greater_equal


def has_periodic_op(outputs: Sequence[Node]) -> bool:
    """Whether the graphs could be periodic in anything, which is much quicker to tell."""
    ops = pg.sin, pg.cos, pg.tan, pg.remainder, pg.floor_divide, *_ROUNDING
    return any(x.op in ops or (x.op is pg.exp and x.dtype.kind == "c") for x in every_node(outputs))


def is_periodic(outputs: Sequence[Node], leaf: Node, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether the outputs read a leaf that lies within these bounds, with the period high - low."""
    rng = np.random.default_rng(0)
    tracer = _Tracer(leaf, low.min(), high.max(), rng)
    for trial in range(TRIALS if leaf.size > 1 else 1):
        turns = rng.integers(1, 8, leaf.shape) if trial else np.ones(leaf.shape)
        shifts = tracer.follow(outputs, {leaf: turns * (high - low)}, {})
        if any(map(np.any, shifts)) or not tracer.has_wrapped:
            return False
    return True


class _Tracer:
    """Follows shifts through graphs. `known` has the values of some of a body's arguments."""

    def __init__(self, leaf: Node, low: float, high: float, rng: np.random.Generator) -> None:
        self._leaf, self._low, self._high, self._rng = leaf, low, high, rng
        self.has_wrapped = False  # whether some shift has come to whole periods of an op

    def follow(self, outputs: Sequence[Node], given: Arrays, known: Arrays) -> list[Any]:
        """The shift of each output, given those of the leaves."""
        shifts = {x: shift for x, shift in given.items() if np.any(shift)}
        for node in toposort(outputs):
            if any(x in shifts for x in node.inputs):
                operands = [shifts[x] if x in shifts else _no_shift(x) for x in node.inputs]
                with np.errstate(all="ignore"):
                    shift = self._shift(node, operands, known)
                if node.type.parts:
                    shifts[node] = shift
                elif np.any(shift):
                    shifts[node] = np.broadcast_to(shift, node.shape)
        return [shifts.get(x, _no_shift(x)) for x in outputs]

    def _shift(self, node: Node, shifts: list[Any], known: Arrays) -> Any:
        op, inputs = node.op, node.inputs
        if isinstance(op, Output):
            return shifts[0][op.position]
        if isinstance(op, Loop):
            return self._loop(node, op, shifts, known)
        if isinstance(op, Cond) and not shifts[0]:
            values = [_value(x, known) for x in inputs[1:]]
            a, b = (self._call(body, shifts[1:], values) for body in op.bodies)
            return [*map(self._either, a, b)]
        if node.type.parts:
            return [math.nan] * len(node.type.parts)
        if isinstance(op, Elementwise):
            return self._elementwise(node, shifts, known)
        if isinstance(op, StopGradient):  # it steers a solver, and hardly changes the solution
            return 0
        if isinstance(op, Identity):
            return math.nan if isinstance(op, Require) and np.any(shifts[1]) else shifts[0]
        if isinstance(op, Cast):
            return shifts[0] if node.type.is_inexact else _unknown(*shifts)
        return _linear(node, shifts, known)

    def _elementwise(self, node: Node, shifts: list[Any], known: Arrays) -> Any:
        op, a, b = node.op, shifts[0], shifts[-1]
        if op in (pg.add, pg.subtract):
            total = op.numpy(_finite(a), _finite(b))
            return np.where(np.abs(total) <= TOLERANCE * np.abs(a), 0, total)
        if op in (pg.multiply, pg.divide):
            first, second = (_value(x, known) for x in node.inputs)
            if second is not None:
                return np.where(a == SIGN, SIGN, np.where(a == 0, 0, op.numpy(a, second)))
            if first is not None and op is pg.multiply:
                return np.where(b == SIGN, SIGN, np.where(b == 0, 0, first * b))
            return _even(a) if node.inputs[0] is node.inputs[1] else _unknown(a, b)
        if op is pg.negative:
            return np.where(a == SIGN, SIGN, -a)
        if op in (pg.square, pg.abs):
            return _even(a)
        if op in (pg.sin, pg.cos):
            half_turns = self._periods(a, math.pi)
            return np.where(half_turns % 2 == 1, SIGN, 0 * half_turns)
        if op is pg.tan or op is pg.exp:
            return 0 * self._periods(a, math.pi if op is pg.tan else 2j * math.pi)
        if op in _ROUNDING:
            return self._periods(a, 1.0)
        if op in (pg.remainder, pg.floor_divide, pg.power):
            if (second := _value(node.inputs[1], known)) is None:
                return _unknown(a, b)
            if op is pg.power:
                return np.where(second % 2 == 0, _even(a), _unknown(a))
            return self._periods(a, second) * (op is pg.floor_divide)
        if op in (pg.isfinite, pg.isnan, pg.isinf):
            return np.where(np.isnan(a), math.nan, 0)
        if op is pg.equal and not b.any():  # almost nowhere
            return np.where(np.isnan(a), math.nan, 0)
        if op in _COMPARISONS and self._is_bounds_check(node, known):
            return 0
        if isinstance(op, Elementwise) and op.kind is Kind.SELECT:
            branches, condition = [*shifts[1:], 0][:2], _value(node.inputs[0], known)
            chosen = (
                self._either(*branches) if condition is None else np.where(condition, *branches)
            )
            return chosen + _unknown(a)
        return _unknown(*shifts)

    def _periods(self, shift: np.ndarray, period: Any) -> np.ndarray:
        """The whole number of periods in a shift, or NaN."""
        count = shift / period
        whole = np.rint(count.real)
        is_whole = np.abs(count - whole) <= np.clip(TOLERANCE * np.abs(whole), 1e-12, 1e-3)
        self.has_wrapped |= bool(np.any(is_whole & (whole != 0)))
        return np.where(is_whole, whole, math.nan)

    def _is_bounds_check(self, comparison: Node, known: Arrays) -> bool:
        """Whether it compares the leaf itself with numbers that the leaf cannot cross."""
        x, limit = comparison.inputs[0], _value(comparison.inputs[1], known)
        while isinstance(x.op, Reshape | BroadcastTo | Index | Identity | Cast):
            x = x.inputs[0]
        if x is not self._leaf or limit is None:
            return False
        return bool(np.all((limit <= self._low) | (limit >= self._high)))

    def _either(self, a: Any, b: Any) -> np.ndarray:
        """The shift of one of two values, where it is not known which."""
        a, b = (a, b) if self._rng.random() < 0.5 else (b, a)
        return np.where((a == 0) | np.isnan(b), b, a)

    def _call(self, body: Body, shifts: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        known = {x: value for x, value in zip(body.arguments, values) if value is not None}
        return self.follow(body.outputs, dict(zip(body.arguments, shifts)), known)

    def _loop(self, node: Node, loop: Loop, shifts: list[Any], known: Arrays) -> list[Any]:
        """Take a few evenly spread steps. Each stands for those up to the next."""
        limits, consts, carry, xs = loop.split_inputs(shifts)
        (bound, *_), fixed, _, rows = loop.split_inputs([_value(x, known) for x in node.inputs])
        ys = [np.zeros(y.shape) for y in results(node)[loop.n_carry : -1]]
        steps: list[Any] = [None] * LOOP_STEPS if bound is None else _spread(int(bound))
        for t in steps[:: -1 if loop.reverse else 1]:
            values = [t, *fixed, *[None] * loop.n_carry, *(x if x is None else x[t] for x in rows)]
            outputs = self._call(loop.body, [0, *consts, *carry, *(x[t] for x in xs)], values)
            carry, found, flags = loop.split_outputs(outputs)
            if any(map(np.any, [*limits, *flags])):
                return [math.nan] * len(node.type.parts)
            for y, row in zip(ys, found):
                later = y[: t + 1] if loop.reverse else y[t:]
                later[:] = np.real(row) + _unknown(np.imag(row))
        return [*carry, *ys, 0]


def _linear(node: Node, shifts: list[Any], known: Arrays) -> Any:
    """The shift of an op that copies or adds entries, or multiplies them by known ones."""
    op, operands = node.op, []
    if not (op.moves_entries or isinstance(op, Sum | Contract)):
        return math.nan
    if isinstance(op, Contract) and all(map(np.any, shifts)):
        return math.nan
    for x, shift in zip(node.inputs, shifts):
        is_factor = isinstance(op, Contract) and not np.any(shift)
        if x.type.is_inexact and not is_factor:
            operands.append(_finite(shift))
            continue
        if np.any(shift) or ((value := _value(x, known)) is None and is_factor):
            return math.nan
        operands.append(np.zeros(x.shape, x.dtype) if value is None else value)  # any position
    return op.evaluate(node, *operands)


def _spread(count: int) -> list[Any]:
    """Some steps of a loop, with the first two."""
    steps = {1, *np.linspace(0, count - 1, LOOP_STEPS).astype(int)}
    return [np.array(t) for t in sorted(steps) if 0 <= t < count]


def _value(node: Node, known: Arrays) -> Any:
    """The node's value, or None if it depends on a leaf that is not known."""
    return evaluate([node], known)[0] if all(x in known for x in free_variables([node])) else None


def _no_shift(node: Node) -> Any:
    return [0] * len(node.type.parts) if node.type.parts else np.broadcast_to(0.0, node.shape)


def _finite(shift: np.ndarray) -> np.ndarray:
    return np.where(shift == SIGN, math.nan, shift)


def _even(shift: np.ndarray) -> np.ndarray:
    """The shift of a function that does not depend on its operand's sign."""
    return np.where((shift == 0) | (shift == SIGN), 0, math.nan)


def _unknown(*shifts: Any) -> np.ndarray:
    """NaN wherever one of the operands changes."""
    return np.where(functools.reduce(np.logical_or, [x != 0 for x in shifts]), math.nan, 0)
