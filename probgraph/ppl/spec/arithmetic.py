"""A model's formulas, rewritten so that no number wraps round or is rounded to a narrow dtype.

A graph by itself follows NumPy, in which int8 20 squared is -112. A model computes in 64 bits,
counts the booleans that it adds, and turns to floats where int64 would overflow.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.cumulative import Cumprod, Cumsum, Cumulative, Prod
from probgraph.core.control_flow.loop import Loop, LoopSpec
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Constant, SharedVariable, placeholder
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.origin import attributed_to
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import evaluate, rebuild, substitute
from probgraph.core.graph.types import BOOL, FLOAT, INT, Type, wide_dtype
from probgraph.core.primitives.casting import Cast, promote
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.identity import Output
from probgraph.core.primitives.indexing import Update
from probgraph.core.primitives.pointwise import Elementwise, Kind
from probgraph.core.primitives.reductions import Max, Min, Sum
from probgraph.core.primitives.shapes import Concatenate
from probgraph.ppl import checks

_LIMIT = 2.0**63
_ASSUMED_SIZE = 2.0**16  # of a whole number or a length that is not known until the model runs
_NEED_EVERY_DIGIT = ("floor_divide", "remainder")


def is_at_risk(nodes: Iterable[Node], safe: Container[Node] = ()) -> bool:
    """Whether any of the nodes, less those known to be safe, is narrow or could overflow."""
    return any(
        wide_dtype(x.dtype) != x.dtype
        or _can_grow(x)
        or _adds_booleans(x)
        or any(is_at_risk(toposort(body.outputs)) for body in x.op.bodies)
        for x in nodes
        if x not in safe
    )


def is_final(node: Node) -> bool:
    """Whether a node that has been made safe stays right in any formula that uses it."""
    return node.dtype == FLOAT or bool(node.type.parts)


def widen(outputs: Sequence[Node], arguments: Mapping[Node, Node] | None = None) -> list[Node]:
    """The graphs in int64 and float64, with sums of booleans as counts."""
    new = dict(arguments or {})
    for node in toposort(outputs):
        if node not in new:
            with attributed_to(node.origin):
                found = _widen_node(node, [new[x] for x in node.inputs])
                new[node] = _cast(found, wide_dtype(found.dtype))
    return [new[x] for x in outputs]


def without_overflow(outputs: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    """The graphs, with floats in place of the whole numbers that outgrow int64.

    Args:
        outputs: Widened graphs.
        values: A constant for each leaf of data.

    Raises:
        ValueError: Such a number is needed to its last digit, as for a remainder or an index.
    """
    order = toposort(outputs)
    known = dict(values)
    known.update((x, pg.constant(x.get_value())) for x in order if isinstance(x, SharedVariable))
    found = _Overflow(order, dict(zip(order, substitute(order, known))), {})
    return [found.real[x] if x in found.overflowed else found.new[x] for x in outputs]


def _widen_node(node: Node, inputs: list[Node]) -> Node:
    op = node.op
    if isinstance(op, Constant) and node.dtype == np.uint64 and (op.value >= 2**63).any():
        return pg.astype(node, checks.as_numbers(op.value).dtype)
    if isinstance(op, Cast):
        return Cast(wide_dtype(op.dtype), op.weak)(*inputs)
    if _adds_booleans(node):
        return _apply(node, [_cast(x, INT) for x in inputs])
    if not op.bodies and all(new is old for new, old in zip(inputs, node.inputs)):
        return node
    if _is_dtype_generic(node) or isinstance(op, Dim | Output):
        return _apply(node, inputs)
    if _fixes_dtypes(op):
        return op(*(_cast(new, old.dtype) for new, old in zip(inputs, node.inputs)))
    inputs = [_cast(new, wide_dtype(old.dtype)) for new, old in zip(inputs, node.inputs)]
    bodies = [_widen_body(body) for body in op.bodies]
    is_same = bodies == list(op.bodies)
    return rebuild(node, inputs) if is_same else op.with_bodies(bodies)(*inputs)


def _widen_body(body: Body) -> Body:
    arguments = {
        x: placeholder(x.type._replace(dtype=wide_dtype(x.dtype)))
        for x in body.arguments
        if wide_dtype(x.dtype) != x.dtype
    }
    outputs = widen(body.outputs, arguments)
    outputs = [_cast(new, wide_dtype(old.dtype)) for new, old in zip(outputs, body.outputs)]
    return Body([arguments.get(x, x) for x in body.arguments], outputs)


def _fixes_dtypes(op: Op) -> bool:
    """Whether the op holds a function or a type, and so expects the operands it was made for."""
    if op.bodies or not dataclasses.is_dataclass(op):
        return isinstance(op, Elementwise)
    fields = [getattr(op, field.name) for field in dataclasses.fields(op)]
    return any(callable(x) or isinstance(x, np.dtype | Type) for x in fields)


class _Overflow:
    """Bounds the size of each whole number in a sorted graph, and finds those beyond int64.

    Args:
        order: The graph.
        bound: Each node with the data put in. A node that is absent stands for itself.
        sizes: A bound on the magnitude of each argument, if the graph is a body.

    Attributes:
        new: Each node, rewritten wherever it makes a float or a comparison of such a number.
        real: The numbers that may be beyond int64, computed in floats.
        overflowed: Those of them that are known to be.
    """

    def __init__(
        self, order: Sequence[Node], bound: Mapping[Node, Node], sizes: Mapping[Node, float]
    ) -> None:
        self.new: dict[Node, Node] = {}
        self.real: dict[Node, Node] = {}
        self.overflowed: set[Node] = set()
        self._bound, self._sizes = bound, dict(sizes)
        self._values: dict[Node, np.ndarray] = {}
        self._estimates: dict[Node, np.ndarray] = {}  # of the overflowed
        for node in order:
            with attributed_to(node.origin), np.errstate(all="ignore"):
                self.new[node] = self._rewrite(node)
                if node.dtype == INT and node not in self._sizes:
                    self._track(node)

    def _rewrite(self, node: Node) -> Node:
        op, inputs = node.op, [self.new[x] for x in node.inputs]
        is_test = isinstance(op, Elementwise) and op.kind is Kind.TEST
        if node.dtype != INT and (is_test or isinstance(op, Cast)):
            return rebuild(node, [self.real.get(x, self.new[x]) for x in node.inputs])
        exact = [] if isinstance(op, Dim) else node.inputs[len(_value_inputs(node)) :]
        self._refuse(self.overflowed.intersection(exact), op)
        if isinstance(op, Loop):
            self._check_loop_states(self._bound.get(node, node))
        bodies = [self._rewrite_body(body, node) for body in op.bodies]
        is_same = bodies == list(op.bodies)
        return rebuild(node, inputs) if is_same else op.with_bodies(bodies)(*inputs)

    def _rewrite_body(self, body: Body, node: Node) -> Body:
        pairs = zip(reversed(body.arguments), reversed(node.inputs))
        sizes = {x: self._sizes[outer] for x, outer in pairs if outer in self._sizes}
        inner = _Overflow(toposort(body.outputs), {}, sizes)
        inner._refuse(inner.real.keys() & set(body.outputs), node.op)
        return Body(body.arguments, [inner.new[x] for x in body.outputs])

    def _check_loop_states(self, loop: Node) -> None:
        """Run the part of a loop that only counts data, to see whether a whole state overflows."""
        spec = LoopSpec.of(loop)
        whole = {x: carry for x, carry in spec.carries.items() if x.dtype == INT}
        order = toposort(carry.update for carry in whole.values())
        read = set(order)
        consts, xs = ({x: y for x, y in d.items() if x in read} for d in (spec.consts, spec.xs))
        sources = [*consts.values(), *xs.values(), *(carry.init for carry in whole.values())]
        is_closed = spec.until is None and not (spec.carries.keys() - whole.keys()) & read
        if not (xs and is_closed and all(x.is_constant for x in [*sources, *loop.inputs[:3]])):
            return
        real = _Overflow(order, {}, dict.fromkeys(whole, math.inf)).real
        ys = [real[carry.update] for carry in whole.values() if carry.update in real]
        counting = spec.replace(consts=consts, carries=whole, xs=xs, ys=ys)
        for history in evaluate(counting.build().ys, {}):
            if (size := np.abs(history).max(initial=0)) >= _LIMIT:
                self._sizes[loop] = size
                self._refuse([loop], loop.op)

    def _refuse(self, culprits: Iterable[Node], reader: Op) -> None:
        for x in culprits:
            raise ValueError(
                f"A whole number can reach {self._sizes[x]:.3g}, which is beyond int64, and "
                f"{reader.label} needs it exactly. Convert the data with .astype(float), or "
                f"rescale them.\n  Built at {x.origin}"
            )

    def _track(self, node: Node) -> None:
        """Find the size of a whole number, and its form in floats if it needs one."""
        entries, bound = _value_inputs(node), self._bound.get(node, node)
        is_known = bound.is_constant and bound.type.is_static
        has_overflowed = not self.overflowed.isdisjoint(entries)
        if not is_known:
            sizes = [self._sizes.get(x, 0.0) for x in entries]
            size = _magnitude_bound(bound, sizes) if entries else _ASSUMED_SIZE
        elif _can_grow(node) or has_overflowed:
            estimate = self._estimate(node, bound)
            size = np.abs(estimate).max(initial=0)
            has_overflowed = size >= _LIMIT or (
                has_overflowed and not self._has_cancelled(node, estimate)
            )
            if has_overflowed:
                self._estimates[node] = estimate
        else:
            size = np.abs(self._value(node), dtype=FLOAT).max(initial=0)
        self._sizes[node] = float(size)
        is_at_risk = (_can_grow(node) and size >= _LIMIT) or any(x in self.real for x in entries)
        if has_overflowed or (is_at_risk and not is_known):
            reals = [
                self.real.get(x, self.new[x] if x.dtype == BOOL else _cast(self.new[x], FLOAT))
                for x in entries
            ]
            rest = [self.new[x] for x in node.inputs[len(entries) :]]
            is_cast = isinstance(node.op, Cast)
            self.real[node] = reals[0] if is_cast else node.op(*reals, *rest)
        if has_overflowed:
            self.overflowed.add(node)

    def _value(self, node: Node) -> np.ndarray:
        bound = self._bound.get(node, node)
        (self._values[bound],) = evaluate([bound], self._values)
        return self._values[bound]

    def _estimate(self, node: Node, bound: Node) -> np.ndarray:
        """The value of a constant, computed in floats."""
        args = [self._estimates.get(x, self._value(x)) for x in node.inputs]
        count = len(_value_inputs(node))
        args[:count] = [x if x.dtype == BOOL else x.astype(FLOAT) for x in args[:count]]
        is_cast = isinstance(node.op, Cast)
        return np.asarray(args[0] if is_cast else node.op.evaluate(bound, *args))

    def _has_cancelled(self, node: Node, estimate: np.ndarray) -> bool:
        """Whether it is a small difference of large numbers, which wrapping leaves exact."""
        rounding = 2.0**-50 * max(self._sizes.get(x, 0.0) for x in node.inputs)
        is_near = np.abs(self._value(node) - estimate) <= rounding
        return node.op in (pg.add, pg.subtract) and rounding < _LIMIT / 4 and bool(is_near.all())


def _magnitude_bound(node: Node, sizes: list[float]) -> float:
    """A bound on the magnitude of a node, given one on that of each of its `_value_inputs`."""
    op, a, b = node.op, np.float64(sizes[0]), sizes[-1]
    count = math.prod(_ASSUMED_SIZE if n is None else n for n in node.inputs[0].type.shape)
    if op in (pg.add, pg.subtract):
        return a + b
    if op in (pg.multiply, pg.square):
        return a * b
    if op is pg.power:
        return a**b
    if isinstance(op, Prod | Cumprod):
        return a**count
    if isinstance(op, Contract):
        return a * b * count
    return max(sizes) * (count if _can_grow(node) else 1)


def _can_grow(node: Node) -> bool:
    """Whether it is a whole number that can exceed its operands. Lengths are left out."""
    op = node.op
    is_total = isinstance(op, Sum | Prod | Cumsum | Cumprod | Contract)
    is_arithmetic = is_total or op in (pg.add, pg.subtract, pg.multiply, pg.square, pg.power)
    is_length = node.type.weak and not node.ndim
    return node.dtype == INT and not is_length and (is_arithmetic or _accumulates(op))


def _adds_booleans(node: Node) -> bool:
    """Whether it adds booleans, which NumPy does by "or"."""
    op = node.op
    return node.dtype == BOOL and (op is pg.add or isinstance(op, Contract) or _accumulates(op))


def _accumulates(op: Op) -> bool:
    return isinstance(op, Update) and op.adds


def _is_dtype_generic(node: Node) -> bool:
    """Whether the op does the same to its operands' entries, whatever their dtype."""
    op = node.op
    if isinstance(op, Elementwise):
        return not op.label.startswith("bitwise") and op.label != "invert"
    return op.moves_entries or isinstance(op, Sum | Prod | Max | Min | Cumulative | Contract)


def _value_inputs(node: Node) -> tuple[Node, ...]:
    """The leading inputs for which floats could stand. The rest are positions or lengths."""
    op = node.op
    if not _is_dtype_generic(node) or (node.dtype == INT and op.label in _NEED_EVERY_DIGIT):
        return ()
    if isinstance(op, Cast) and node.inputs[0].dtype != INT:
        return ()
    if isinstance(op, Elementwise | Concatenate | Contract):
        return node.inputs
    return node.inputs[: 2 if isinstance(op, Update) else 1]


def _apply(node: Node, inputs: list[Node]) -> Node:
    """The node's op on inputs whose entries may have other dtypes than they had."""
    if isinstance(node.op, Elementwise | Dim | Output):
        return node.op(*inputs)
    count = len(_value_inputs(node))
    rest = [_cast(x, wide_dtype(old.dtype)) for x, old in zip(inputs, node.inputs)][count:]
    return node.op(*promote(*inputs[:count]), *rest)


def _cast(x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else pg.astype(x, dtype)
