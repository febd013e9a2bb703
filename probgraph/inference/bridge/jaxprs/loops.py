"""`scan` as a loop, less whatever needs no loop.

NumPyro scores a series by scanning over its known values, so most of its carries only count the
steps or hold the last value. Written as whole arrays, each output depends on just the latents
that it reads, and the rewrites of sums apply to it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.rewrites.rule import both_orders
from probgraph.inference.bridge.jaxprs.values import Equation, computed, folded

Body = Callable[[Sequence[Node]], list[Node]]  # (*consts, *carries, *rows) -> (*carries, *ys)


def operands(equation: Equation, args: Sequence[Node]) -> list[list[Node]]:
    """The consts, the first carries and the sequences."""
    p = equation.params
    if "ft_in" in p:  # from jax 0.11
        return [list(part) for part in p["ft_in"].update(args).unpack()]
    first, second = p["num_consts"], p["num_consts"] + p["num_carry"]
    return [list(args[:first]), list(args[first:second]), list(args[second:])]


def whole_loop(body: Body, equation: Equation, *args: Node) -> list[Node]:
    """The scan as it stands, which is the form for a body that draws."""
    consts, init, xs = operands(equation, args)

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        found = body([*consts, *carries, *rows])
        return found[: len(init)], found[len(init) :]

    finals, ys = pg.loop(step, init, xs, equation.params["length"], equation.params["reverse"])
    return [*finals, *ys]


def least_loop(body: Body, equation: Equation, *args: Node) -> list[Node]:
    """The scan, with a loop over only those carries that are truly recursive."""
    consts, init, xs = operands(equation, args)
    states = [placeholder(x.type) for x in init]
    rows = [placeholder(x.type.with_shape(x.shape[1:])) for x in xs]
    found = body([*consts, *states, *rows])
    scan = _Scan(equation, dict(zip(states, init)), dict(zip(states, found)), dict(zip(rows, xs)))
    while solved := scan.shifts() or scan.counters() or scan.known():
        for state, history in solved.items():
            scan.settle(state, history)
    ys = found[len(init) :]
    recursive = [y for y in ys if not scan.is_mappable(y)]
    finals, stacked = scan.looped(list(scan.init), recursive) if scan.init else ([], [])
    scan.finals.update(zip(scan.init, finals))
    looped = dict(zip(recursive, stacked))
    return [scan.finals[x] for x in states] + [
        looped[y] if y in looped else scan.mapped(y) for y in ys
    ]


class _Scan:
    """A scan whose carries are turned into sequences, one after another.

    A history is a carry's value after each step, in the order of the sequences.

    Attributes:
        init: The first value of each carry that is still one.
        updates: Each carry's next value.
        rows: The sequence behind each leaf that stands for a row.
        finals: The last values of the carries that are settled.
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

    def mapped(self, y: Node) -> Node:
        used = {x: self.rows[x] for x in free_variables([y]) if x in self.rows}
        return folded(
            pg.broadcast_to(pg.vectorize(y, used) if used else y, (self.length, *y.shape))
        )

    def shifts(self) -> dict[Node, Node]:
        """The histories of the carries whose next value reads no carry."""
        return {x: self.mapped(y) for x in self.init if self.is_mappable(y := self.updates[x])}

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
        _, histories = self.looped(states, [self.updates[x] for x in states])
        return dict(zip(states, map(pg.constant, computed(histories, {}))))

    def settle(self, state: Node, history: Node) -> None:
        first = self.init.pop(state)[None]
        parts = [history[1:], first] if self.reverse else [first, history[:-1]]
        self.rows[state] = folded(pg.concatenate(parts))
        self.finals[state] = history[0 if self.reverse else -1]

    def looped(self, states: list[Node], ys: list[Node]) -> tuple[list[Node], list[Node]]:
        outputs = [*(self.updates[x] for x in states), *ys]
        leaves = [x for x in free_variables(outputs) if x in self.rows]

        def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
            found = substitute(outputs, dict(zip([*states, *leaves], [*carries, *rows])))
            return found[: len(states)], found[len(states) :]

        init, xs = [self.init[x] for x in states], [self.rows[x] for x in leaves]
        return pg.loop(step, init, xs, self.length, self.reverse)
