"""Translating a jaxpr into a graph, with the primitives that hold other jaxprs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.graph.types import Type
from probgraph.core.primitives.foreign import live_equations
from probgraph.core.primitives.identity import results
from probgraph.core.rewrites.rule import both_orders
from probgraph.core.runtime.xla import double_precision
from probgraph.inference.numpyro.jaxprs.primitives import RULES, Rule
from probgraph.inference.numpyro.jaxprs.values import (
    Equation,
    Opaque,
    as_operand,
    compute,
    fold_if_constant,
    inner_jaxpr,
    is_jax_builtin,
    is_key,
    type_of,
)

Jaxpr = Any  # with its constants
ScanBody = Callable[[Sequence[Node]], list[Node]]  # (*consts, *carries, *rows) -> (*carries, *ys)

_CALLS = ("jit", "pjit")
# Functions of JAX's own that have a custom derivative, and are each one op of ours, with the same
# derivative. Any other such call is opaque, since its derivative need not be that of its body.
_LIBRARY: dict[str, Callable[..., Node]] = {
    "logaddexp": pg.logaddexp,
    "relu": lambda x: pg.where(x <= 0, 0, x),
    "xlog1py": pg.special.xlog1py,
    "xlogy": pg.special.xlogy,
}


class Translator:
    """Builds the graph of a jaxpr.

    Args:
        draws: Rules for primitives that make random draws, by name.
    """

    def __init__(self, draws: Mapping[str, Rule] | None = None) -> None:
        self._loop = translate_scan if draws else simplify_scan
        self._rules: dict[str, Rule] = {
            **RULES,
            **dict.fromkeys(_CALLS, self._call),
            "cond": self._cond,
            "custom_jvp_call": _library_function,
            "scan": self._scan,
            **(draws or {}),
        }

    def __call__(
        self,
        closed: Jaxpr,
        args: Sequence[Node],
        consts: Sequence[Any] | None = None,
        wanted: Sequence[int] | None = None,
    ) -> list[Node]:
        """The outputs, or those at the `wanted` places. `consts` replace the jaxpr's own."""
        outputs = inner_jaxpr(closed).outvars
        chosen = outputs if wanted is None else [outputs[i] for i in wanted]
        return self.values(closed, args, chosen, consts)

    def values(
        self,
        closed: Jaxpr,
        args: Sequence[Node],
        outputs: Sequence[Any],
        consts: Sequence[Any] | None = None,
    ) -> list[Node]:
        """The graphs of any of the jaxpr's variables."""
        jaxpr = inner_jaxpr(closed)
        given = [*(getattr(closed, "consts", ()) if consts is None else consts), *args]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(var: Any) -> Node:
            if isinstance(var, Literal):
                return as_operand(var.val, var.aval)
            values[var] = as_operand(values[var], var.aval)
            return values[var]

        with double_precision():
            for equation in live_equations(jaxpr.eqns, outputs):
                found = self._apply(equation, [read(var) for var in equation.invars])
                values.update(zip(equation.outvars, found, strict=True))
            return [read(var) for var in outputs]

    def _apply(self, equation: Equation, operands: list[Node]) -> list[Node]:
        name, variables = equation.primitive.name, [*equation.invars, *equation.outvars]
        is_plain = name not in RULES or not any(
            is_key(var.aval) or var.aval.dtype.kind == "c" for var in variables
        )
        found = self._rules[name](equation, *operands) if name in self._rules and is_plain else None
        types = [type_of(var.aval) for var in equation.outvars]
        if found is None:
            found = results(Opaque(equation, Type.tuple_of(types))(*operands))
        nodes = [found] if isinstance(found, Node) else found
        return [
            fold_if_constant(pg.broadcast_to(pg.astype(x, t.dtype), t.shape))
            for x, t in zip(nodes, types)
        ]

    def _call(self, equation: Equation, *args: Node) -> list[Node] | None:
        """A call that holds a while loop is some solver, and stays whole."""
        is_real = any(x.dtype.kind == "f" for x in args)
        is_own = is_jax_builtin(inner_jaxpr(equation.params["jaxpr"]))
        if equation.params["name"] == "remainder" and is_real and is_own:
            return [pg.remainder(*args)]  # its parts would hide that it is periodic
        return None if "while" in _primitives(equation) else self(equation.params["jaxpr"], args)

    def _scan(self, equation: Equation, *args: Node) -> list[Node] | None:
        body = functools.partial(self, equation.params["jaxpr"])
        return self._loop(body, equation, *args) if equation.params["length"] else None

    def _cond(self, equation: Equation, index: Node, *args: Node) -> list[Node]:
        """Branches of plain arithmetic are both computed, which the rewrites can see through."""
        is_plain = {*RULES, *_CALLS, "cond"}.issuperset(_primitives(equation))
        branches = equation.params["branches"]

        def from_branch(i: int) -> list[Node]:
            here, later = functools.partial(self, branches[i], args), lambda: from_branch(i + 1)
            if i == len(branches) - 1:
                return here()
            if is_plain:
                return [pg.where(index <= i, a, b) for a, b in zip(here(), later())]
            return pg.cond(index <= i, here, later)

        return from_branch(0)


class TracedFunction(NamedTuple):
    """A function that was traced within a model, with what it took from there as `consts`."""

    closed: Jaxpr
    consts: list[Any]

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> TracedFunction:
        closed = jax.make_jaxpr(function)(*examples)
        return cls(closed, list(closed.consts))

    def __call__(self, x: Node) -> list[Node]:
        """The graph of a function of one array, which may now have more axes in front."""
        own = type_of(self.closed.in_avals[0])
        extra = x.shape[: max(x.ndim - len(own.shape), 0)]
        x = pg.broadcast_to(pg.astype(x, own.dtype), extra + own.shape)
        leaf = placeholder(own) if extra else x
        found = Translator()(self.closed, [leaf], self.consts)
        return pg.vectorize(found, {leaf: x}) if extra else found


def _primitives(equation: Equation) -> Iterator[str]:
    """The names of all the primitives nested within an equation."""
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield inner.primitive.name
            yield from _primitives(inner)


def _library_function(equation: Equation, *args: Node) -> Node | None:
    body = inner_jaxpr(equation.params["call_jaxpr"])
    name = (body.debug_info.func_src_info or "").partition(" at ")[0]
    is_real = all(var.aval.dtype.kind == "f" for var in [*equation.invars, *equation.outvars])
    if not (is_jax_builtin(body) and is_real and len(equation.outvars) == 1):
        return None
    if name == "_logsumexp_impl" and len(args) == 1 and "mul" not in _primitives(equation):
        sums = [x.params["axes"] for x in body.eqns if x.primitive.name == "reduce_sum"]
        is_masked = any(x.primitive.name in _CALLS for x in body.eqns)
        if len(sums) == 1 and not is_masked:
            return pg.reshape(pg.logsumexp(args[0], sums[0]), equation.outvars[0].aval.shape)
    if name in _LIBRARY and len(args) == (1 if name == "relu" else 2):
        return _LIBRARY[name](*args)
    return None


def operands(equation: Equation, args: Sequence[Node]) -> list[list[Node]]:
    """The consts, the first carries and the sequences."""
    p = equation.params
    if "ft_in" in p:  # from jax 0.11
        return [list(part) for part in p["ft_in"].update(args).unpack()]
    first, second = p["num_consts"], p["num_consts"] + p["num_carry"]
    return [list(args[:first]), list(args[first:second]), list(args[second:])]


def translate_scan(body: ScanBody, equation: Equation, *args: Node) -> list[Node]:
    """The scan as one loop, unchanged. A body that makes random draws needs this form."""
    consts, init, xs = operands(equation, args)

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        found = body([*consts, *carries, *rows])
        return found[: len(init)], found[len(init) :]

    finals, ys = pg.loop(step, init, xs, equation.params["length"], equation.params["reverse"])
    return [*finals, *ys]


def simplify_scan(body: ScanBody, equation: Equation, *args: Node) -> list[Node]:
    """The scan as whole arrays, with a loop over only those carries that are recursive.

    NumPyro scores a series by scanning over its known values, so most of its carries only count the
    steps or hold the last value. Written as whole arrays, each output depends on just the latents
    that it reads, and the rewrites of sums apply to it.
    """
    consts, init, xs = operands(equation, args)
    states = [placeholder(x.type) for x in init]
    rows = [placeholder(x.type.with_shape(x.shape[1:])) for x in xs]
    found = body([*consts, *states, *rows])
    scan = _Scan(equation, dict(zip(states, init)), dict(zip(states, found)), dict(zip(rows, xs)))
    while solved := scan.shifts() or scan.counters() or scan.known():
        for state, history in solved.items():
            scan.replace_by_sequence(state, history)
    ys = found[len(init) :]
    recursive = [y for y in ys if not scan.is_mappable(y)]
    finals, stacked = scan.loop_over(list(scan.init), recursive) if scan.init else ([], [])
    scan.finals.update(zip(scan.init, finals))
    looped = dict(zip(recursive, stacked))
    return [scan.finals[x] for x in states] + [
        looped[y] if y in looped else scan.vectorize(y) for y in ys
    ]


class _Scan:
    """A scan whose carries are turned into sequences, one after another.

    A history is a carry's value after each step, in the order of the sequences.

    Attributes:
        init: The first value of each carry that is still one.
        updates: Each carry's next value.
        rows: The sequence behind each leaf that stands for a row.
        finals: The last values of the carries that were replaced by sequences.
    """

    def __init__(
        self,
        equation: Equation,
        init: dict[Node, Node],
        updates: dict[Node, Node],
        rows: dict[Node, Node],
    ) -> None:
        self.length, self.reverse = equation.params["length"], equation.params["reverse"]
        self.init, self.updates, self.rows = init, updates, rows
        self.finals: dict[Node, Node] = {}

    def is_mappable(self, y: Node) -> bool:
        return self.init.keys().isdisjoint(free_variables([y]))

    def vectorize(self, y: Node) -> Node:
        used = {x: self.rows[x] for x in free_variables([y]) if x in self.rows}
        return fold_if_constant(
            pg.broadcast_to(pg.vectorize(y, used) if used else y, (self.length, *y.shape))
        )

    def shifts(self) -> dict[Node, Node]:
        """The histories of the carries whose next value reads no carry."""
        return {x: self.vectorize(y) for x in self.init if self.is_mappable(y := self.updates[x])}

    def counters(self) -> dict[Node, Node]:
        """The histories of whole numbers that go up by a constant."""
        counts = np.arange(1, self.length + 1)[:: -1 if self.reverse else 1]
        return {
            x: pg.astype(first + counts * step, x.dtype)
            for x, first in self.init.items()
            for own, step in both_orders(self.updates[x], pg.add)
            if own is x and step.is_constant and x.dtype.kind == "i" and not x.ndim
        }

    def known(self) -> dict[Node, Node]:
        """The histories of the carries that follow from data alone."""
        data = {x for x, sequence in self.rows.items() if sequence.is_constant}
        states = [x for x, first in self.init.items() if first.is_constant]
        needs = {x: set(free_variables([self.updates[x]])) - data for x in states}
        while len(closed := [x for x in states if needs[x].issubset(states)]) < len(states):
            states = closed
        if not states:
            return {}
        _, histories = self.loop_over(states, [self.updates[x] for x in states])
        return dict(zip(states, map(pg.constant, compute(histories, {}))))

    def replace_by_sequence(self, state: Node, history: Node) -> None:
        first = self.init.pop(state)[None]
        parts = [history[1:], first] if self.reverse else [first, history[:-1]]
        self.rows[state] = fold_if_constant(pg.concatenate(parts))
        self.finals[state] = history[0 if self.reverse else -1]

    def loop_over(self, states: list[Node], ys: list[Node]) -> tuple[list[Node], list[Node]]:
        outputs = [*(self.updates[x] for x in states), *ys]
        leaves = [x for x in free_variables(outputs) if x in self.rows]

        def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
            found = substitute(outputs, dict(zip([*states, *leaves], [*carries, *rows])))
            return found[: len(states)], found[len(states) :]

        init, xs = [self.init[x] for x in states], [self.rows[x] for x in leaves]
        return pg.loop(step, init, xs, self.length, self.reverse)
