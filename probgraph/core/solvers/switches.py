"""Finding the places where the right-hand side of an ODE jumps, has a kink, or peaks.

A switch is a discontinuous node, such as a comparison or a floor. It is replaced by a mode: a value
that is held over a step, so that what is integrated is smooth. A breakpoint is a value that changes
where a function of time turns, so that no step misses a peak, or two crossings of one level.

No mode can be put inside a wrapped JAX function or a while loop. Jumps there are only detected.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import make_jaxpr

from probgraph.core.autodiff.derivatives import jvp
from probgraph.core.control_flow.cond import Cond, choose
from probgraph.core.control_flow.loop import Loop, LoopSpec
from probgraph.core.graph.body import every_node
from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import (
    dependents,
    known_length,
    known_value,
    rebuild,
    substitute,
)
from probgraph.core.numpy.indexing import take_along_axis
from probgraph.core.primitives import elementwise as ew
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Cast, astype
from probgraph.core.primitives.elementwise import clip
from probgraph.core.primitives.foreign import Wrapped, live_equations
from probgraph.core.primitives.identity import Bundle, Require
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import expand_dims, stack
from probgraph.core.primitives.sorting import Argsort, Interp, Searchsorted, searchsorted
from probgraph.imports import importing

_COMPARISONS = ew.less, ew.less_equal, ew.greater, ew.greater_equal, ew.equal, ew.not_equal
_STEPS = ew.sign, ew.floor, ew.ceil, ew.trunc, ew.rint
_KINKS = ew.abs, ew.maximum, ew.minimum
_WAVES = ew.sin, ew.cos, ew.tan
_MILD, _MILD_POWER = (*_WAVES, ew.sqrt, ew.log, ew.log1p), 4
# Steps that are smooth, and centred where their argument is zero.
_SIGMOIDS = {"sigmoid", "tanh", "arctan", "erf", "erfc", "ndtr"}
_MONOTONE = _SIGMOIDS | {"add", "subtract", "multiply", "negative", "exp", "log", "sqrt"}
_MAX_UNROLLED = 256


class Switch(NamedTuple):
    """A discontinuous node. Its `value` and its `gap` read the modes of earlier switches.

    Attributes:
        mode: The placeholder that stands for it.
        value: What the mode should be.
        gap: The smooth event function that marks the jump: a - b for a < b, or x for floor(x).
        on_state: Whether it depends on the state, and not on the time alone.
        knots: How many jumps to allow steps for, such as the length of a table.
    """

    mode: Node
    value: Node
    gap: Node
    on_state: bool
    knots: Node | int


class SwitchFinder:
    """Finds the switches and the breakpoints of graphs in the placeholders `y` and `t`."""

    def __init__(self, y: Sequence[Node], t: Node) -> None:
        self.switches: list[Switch] = []
        self.breakpoints: list[Node] = []
        self.hidden_jump: str | None = None  # why there is no derivative, if there is none
        self._t = t
        self._varying, self._on_state = {*y, t}, set(y)
        self._monotone, self._visited = {t}, set[Node]()
        self._smooth: dict[Node, Node] = {}

    def smooth(self, outputs: Sequence[Node]) -> list[Node]:
        """The outputs, with a mode for each discontinuous node."""
        order = toposort(outputs, stop=self._smooth.__contains__)
        used, deciding = set(outputs), set[Node]()
        for node in reversed(order):  # the condition of a check is no part of the result
            if node in used:
                used.update(node.inputs[:1] if isinstance(node.op, Require) else node.inputs)
                if node in deciding or _jumps(node):
                    deciding.update(node.inputs)
        for node in order:
            if node not in self._smooth:
                new = rebuild(node, [self._smooth[x] for x in node.inputs])
                if self._classify(new) and node in used and new not in self._smooth:
                    self._smooth[new] = self._replace(new, node in deciding)
                new = self._smooth[node] = self._smooth.get(new, new)
                self._classify(new)
                self._smooth[new] = new
        return [self._smooth[x] for x in outputs]

    def _classify(self, node: Node) -> bool:
        """Note what a node depends on, and say whether it varies within a step."""
        moving = [x for x in node.inputs if x in self._varying]
        if not moving or isinstance(node.op, Dim):
            return False
        self._varying.add(node)
        if not self._on_state.isdisjoint(moving):
            self._on_state.add(node)
        elif len(moving) == 1 and moving[0] in self._monotone:
            is_scaled = node.op is ew.divide and moving[0] is node.inputs[0]
            if is_scaled or node.op.moves_entries or node.op.label in _MONOTONE:
                self._monotone.add(node)
        return True

    def _replace(self, node: Node, decides: bool) -> Node:
        op, on_state = node.op, node in self._on_state
        if isinstance(op, Cond):
            return self._smooth_branches(node)
        if isinstance(op, Loop) and LoopSpec.of(node).until is None:
            return self._unroll(node)
        if isinstance(op, Loop | Wrapped):
            self._check_opaque(node)
        if _jumps(node):
            return self._switch(node)
        # Error control deals with a kink in the state, unless it hides a jump, as in |y| < w.
        if _has_kink(node) and (decides or not on_state):
            return self.smooth([_piecewise(node)])[0]
        if op in _WAVES and on_state and decides:  # a phase may go round many times in a step
            self.smooth([_quarter_turns(node)])
        if op.label in _SIGMOIDS and not on_state:
            self.breakpoints.append(node.inputs[0] > 0)
        if _can_peak(node):
            self._add_breakpoints(node.inputs[1:] if op is ew.divide else node.inputs)
        return node

    def _switch(self, node: Node) -> Node:
        op, (a, *rest), mode = node.op, node.inputs, placeholder(node.type)
        if op is ew.remainder:
            return self.smooth([a - rest[0] * (a // rest[0])])[0]
        knots = node.size
        if op in _COMPARISONS:
            gap = a - rest[0]
        elif op is ew.floor_divide:
            gap = a / rest[0]
        elif isinstance(op, Searchsorted):
            crossed = clip(ew.minimum(mode, node), 0, a.shape[0] - 1)
            gap, knots = rest[0] - a[crossed], knots * a.shape[0]
        elif isinstance(op, reductions.Argmax):
            (axis,) = op.axes
            old, new = (take_along_axis(a, expand_dims(i, axis), axis) for i in (mode, node))
            gap, knots = reductions.sum(old - new, axis), a.size
        elif isinstance(op, Argsort):
            old, new = (take_along_axis(a, i, op.axis) for i in (mode, node))
            gap = old - new
        else:
            gap = a
        self.switches.append(Switch(mode, node, gap, node in self._on_state, knots))
        self._add_breakpoints([gap] if op in _COMPARISONS else node.inputs)
        return mode

    def _add_breakpoints(self, arguments: Sequence[Node]) -> None:
        """Add breakpoints between which every function of time in these graphs is monotone."""
        for node in toposort(arguments, stop=self._visited.__contains__):
            if node in self._visited:
                continue
            self._visited.add(node)
            self._classify(node)
            is_of_time = node in self._varying and node not in self._on_state
            if not is_of_time or node in self._monotone or not _is_real(node):
                continue
            if node.op in _WAVES:
                self.breakpoints.append(_quarter_turns(node))
            elif _may_turn(node, self._varying):
                try:
                    self.breakpoints.append(jvp(node, self._t, 1.0) > 0)
                except NotImplementedError:  # code from outside the graph, with no derivative
                    continue

    def _check_opaque(self, node: Node) -> None:
        """In a wrapped function or a while loop, refuse a jump in time and note any other."""
        depends = [(x in self._varying) + (x in self._on_state) for x in node.inputs]
        if isinstance(node.op, Wrapped):
            place, found = f"wrap_jax ({node.op.label})", _jumps_in_wrapped(node, depends)
        else:
            place, found = "a while loop", _jumps_in_while_loop(node, depends)
        advice = "Compute that part outside with probgraph, as in y > 8 or pg.interp(t, ...)"
        if TIME in found:
            raise ValueError(
                f"odeint cannot step to a jump inside {place}, which compares or rounds the time. "
                f"{advice}.\n  Built at {node.origin}"
            )
        if STATE in found:
            self.hidden_jump = (
                f"a derivative cannot follow a jump inside {place}, which compares or rounds the "
                f"state of odeint. {advice}"
            )

    def _smooth_branches(self, node: Node) -> Node:
        """A `cond` whose branches read modes. It still computes only one of them."""
        condition, *operands = node.inputs
        branches = [self.smooth(body(*operands)) for body in node.op.bodies]
        inner = {x: placeholder(x.type) for x in (*operands, *(s.mode for s in self.switches))}
        closed = [substitute(outputs, inner) for outputs in branches]
        chosen = choose(condition, {new: old for old, new in inner.items()}, closed)
        return chosen[0].inputs[0]

    def _unroll(self, node: Node) -> Node:
        """A loop that holds jumps, written out so that each step has modes of its own."""
        spec = LoopSpec.of(node)
        if not any(map(_jumps, every_node(spec.outputs))):
            return node
        length = known_length(spec.steps.bound)
        if not length or length > _MAX_UNROLLED or not spec.steps.is_full:
            raise ValueError(
                "odeint cannot find the jumps inside a loop in func unless it has a known length "
                f"of at most {_MAX_UNROLLED}. Compare whole arrays instead, as in "
                f"pg.sum(doses * (t > times)).\n  Built at {node.origin}"
            )
        direction = -1 if spec.steps.reverse else 1
        states, rows = [carry.init for carry in spec.carries.values()], []
        for i in range(length)[::direction]:
            xs = (x[i] for x in spec.xs.values())
            outputs = self.smooth(node.op.body(constant(i), *spec.consts.values(), *states, *xs))
            states, row, _ = node.op.split_outputs(outputs)
            rows.append(row)
        ys = self.smooth([stack(column) for column in zip(*rows[::direction])])
        return Bundle()(*states, *ys, constant(0 if spec.steps.reverse else length))


def _is_real(node: Node) -> bool:
    return not node.type.parts and node.dtype.kind == "f"


def _jumps(node: Node) -> bool:
    op = node.op
    if isinstance(op, Cast):
        is_step = node.dtype.kind in "biu"
    else:
        is_step = op in (*_COMPARISONS, *_STEPS, ew.floor_divide, ew.remainder)
    is_search = isinstance(op, Searchsorted | Argsort | reductions.Argmax)
    return (is_step or is_search) and _is_real(node.inputs[0])


def _has_kink(node: Node) -> bool:
    is_kink = node.op in _KINKS or isinstance(node.op, Interp | reductions.Max | reductions.Min)
    return is_kink and _is_real(node.inputs[0])


def _can_peak(node: Node) -> bool:
    """Whether a node can make a narrow peak of a broad one in its argument."""
    if node.op is ew.power:
        exponent = known_value(node.inputs[1])
        return exponent is None or bool(((exponent < 0) | (exponent > _MILD_POWER)).any())
    is_steep = isinstance(node.op, Elementwise) and node.op.costly and node.op not in _MILD
    return is_steep or node.op is ew.divide


def _quarter_turns(wave: Node) -> Node:
    return ew.floor(wave.inputs[0] * (2 / math.pi))


def _may_turn(node: Node, varying: set[Node]) -> bool:
    """Whether a node can turn where its operands do not."""
    if node.op.label in _MONOTONE:
        return all(x in varying for x in node.inputs[:2]) and len(node.inputs) == 2
    return not node.op.moves_entries


def _piecewise(node: Node) -> Node:
    """A function with kinks, as a choice among smooth pieces."""
    x, *rest = node.inputs
    if node.op is ew.abs:
        return ew.where(x < 0, -x, x)
    if node.op in _KINKS:
        first_wins = x > rest[0] if node.op is ew.maximum else x < rest[0]
        return ew.where(first_wins | ew.isnan(x), x, rest[0])
    if isinstance(node.op, reductions.Reduction):
        find = reductions.Argmax if isinstance(node.op, reductions.Max) else reductions.Argmin
        for axis in reversed(node.op.axes):
            winner = expand_dims(find((axis,))(x), axis)
            x = reductions.sum(take_along_axis(x, winner, axis), axis)
        return x
    knots, values = rest
    after = searchsorted(knots, x, "right")
    left, right = ew.maximum(after - 1, 0), ew.minimum(after, knots.shape[0] - 1)
    width = ew.where(left == right, 1, knots[right] - knots[left])
    rise = (values[right] - values[left]) / width
    return astype(values[left] + rise * (x - knots[left]), node.dtype)


# What a value depends on. One that is computed from several takes the greatest of their levels.
NOTHING, TIME, STATE = range(3)

_JAX_JUMPS = {"lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round", "rem"}
_JAX_JUMPS |= {"argmax", "argmin"}
# JAX's functions that compare only to choose between formulas that meet.
_JAX_CONTINUOUS = {
    "_interp",
    "_ndtr",
    "expm",
    "_solve",
    "solve",
    "inv",
    "det",
    "hypot",
    "elu",
    "selu",
}
_JAX_CONTINUOUS |= {"leaky_relu", "sinc"}


def _jumps_in_wrapped(node: Node, depends: Sequence[int]) -> set[int]:
    """What the jumps in a wrapped function depend on, given what its operands do."""
    traced = node.op.trace_shapes(node.inputs, lambda f, *xs: make_jaxpr(f)(*xs))
    return set(_jumps_in_jaxpr(traced, depends))


def _jumps_in_jaxpr(jaxpr: Any, arguments: Sequence[int]) -> Iterator[int]:
    with importing:
        from jax.extend.core import Literal, jaxprs_in_params  # which is slow to import

    # The operands that a branch or a loop does not take come first.
    depends = dict(zip(reversed(jaxpr.invars), reversed(arguments)))
    for equation in live_equations(jaxpr.eqns, jaxpr.outvars):
        own = [NOTHING if isinstance(x, Literal) else depends.get(x, 0) for x in equation.invars]
        name, level = equation.primitive.name, max(own, default=NOTHING)
        depends |= dict.fromkeys(equation.outvars, level)
        if _is_jax_jump(equation):
            yield level
        if name in ("scan", "while"):  # a carry comes to depend on whatever the loop reads
            own = [level] * len(own)
        # Error control deals with a kink in the state, and a custom rule vouches for a derivative.
        is_continuous = name.startswith("custom_") or equation.params.get("name") in _JAX_CONTINUOUS
        for inner in jaxprs_in_params(equation.params):
            yield from (x for x in _jumps_in_jaxpr(inner, own) if x == TIME or not is_continuous)


def _is_jax_jump(equation: Any) -> bool:
    if not equation.invars or not jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
        return False
    if equation.primitive.name == "convert_element_type":
        return not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)
    return equation.primitive.name in _JAX_JUMPS


def _jumps_in_while_loop(node: Node, depends: Sequence[int]) -> set[int]:
    """What the jumps in a loop with a stop flag depend on, given what its operands do."""
    spec, levels = LoopSpec.of(node), dict(zip(node.inputs, depends))
    anywhere, on_state = (
        _moving_jumps(spec, {x for x in levels if levels[x] >= least}) for least in (TIME, STATE)
    )
    return {STATE if x in on_state else TIME for x in anywhere}


def _moving_jumps(spec: LoopSpec, sources: set[Node]) -> set[Node]:
    """The discontinuous nodes in a loop's body that depend on the operands in `sources`.

    The stop flag counts too, unless it tests the convergence of an iteration that reads them.
    """
    assert spec.until is not None
    reads = [x for x, outer in (spec.consts | spec.xs).items() if outer in sources]
    starts = [x for x, carry in spec.carries.items() if carry.init in sources]
    moving, driven = _loop_dependents(spec, [*reads, *starts]), _loop_dependents(spec, reads)
    numbers = [carry.update for x, carry in spec.carries.items() if x.dtype != bool] + spec.ys
    flags = [spec.carries[x].update for x in toposort(numbers) if x in spec.carries]
    found = {
        x
        for x in moving.intersection(toposort([*numbers, *flags]))
        if _jumps(x) or any(any(map(_jumps, every_node(body.outputs))) for body in x.op.bodies)
    }
    watched = set(toposort([spec.until])) & driven
    converges = any(x.type.is_inexact and x in watched for x in spec.carries)
    return found | {spec.until} if spec.until in moving and not converges else found


def _loop_dependents(spec: LoopSpec, arguments: Sequence[Node]) -> set[Node]:
    """The nodes of a loop's body that depend on these arguments, at this step or an earlier one."""
    found = dependents(toposort(spec.outputs), arguments)
    more = [x for x, carry in spec.carries.items() if carry.update in found and x not in found]
    return _loop_dependents(spec, [*arguments, *more]) if more else found
