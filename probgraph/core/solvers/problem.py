"""An initial value problem, in the flat form that every method takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import substitute
from probgraph.core.primitives import elementwise as ew
from probgraph.core.primitives.identity import Require, RequireForGradient, stop_gradient
from probgraph.core.solvers.common import Approximate, magnitudes, trace_body
from probgraph.core.solvers.switches import SwitchFinder

# Functions that give NaN for some numbers, and so are often guarded by a `where`.
_PARTIAL = ew.sqrt, ew.power, ew.log, ew.log1p, ew.log2, ew.log10, ew.arcsin, ew.arccos


class Point(NamedTuple):
    """The arguments of a right-hand side. `inputs` are the rows of forcing, then the parameters."""

    y: list[Node]
    t: Node
    inputs: list[Node]
    modes: list[Node]

    @property
    def nodes(self) -> list[Node]:
        return [*self.y, self.t, *self.inputs, *self.modes]


class VectorField:
    """The right-hand side dy/dt = func(y, t, rows), traced once, with a mode for each of its jumps.

    `switches.py` says what modes, switches and breakpoints are.

    Attributes:
        arguments: The placeholders of its graphs.
        slopes: dy/dt, which is smooth while the modes are held.
        parameters: The nodes that it takes from outside.
    """

    def __init__(
        self,
        func: Callable[[list[Node], Node, list[Node]], list[Node]],
        y: Sequence[Node],
        t: Node,
        rows: Sequence[Node],
    ) -> None:
        size = len(y)
        body, self.parameters = trace_body(
            lambda x: func(x[:size], x[size], x[size + 1 :]), [*y, t, *rows]
        )
        fresh = [placeholder(x.type) for x in body.arguments]
        y, t, inputs = fresh[:size], fresh[size], fresh[size + 1 :]
        finder = SwitchFinder(y, t)
        self.slopes = finder.smooth(body(*fresh))
        self.switches, self.breakpoints = finder.switches, finder.breakpoints
        self._hidden_jump = finder.hidden_jump
        self.arguments = Point(y, t, inputs, [switch.mode for switch in self.switches])
        self.reads_time = t in set(toposort(self.slopes))

    @property
    def has_events(self) -> bool:
        return bool(self.switches or self.breakpoints)

    def solution(self, path: Node) -> Node:
        """Mark a path as a solution, which has no derivative if the solver may miss a jump."""
        if self._hidden_jump:
            path = RequireForGradient(Require(self._hidden_jump))(path, constant(False))
        return Approximate()(path)

    def at(
        self, nodes: Sequence[Node], point: Point, more: Mapping[Node, Node] | None = None
    ) -> list[Node]:
        """The nodes with the point's values for the field's arguments, and `more` for others."""
        return substitute(nodes, {**dict(zip(self.arguments.nodes, point.nodes)), **(more or {})})

    def slope(self, point: Point) -> list[Node]:
        return self.at(self._finite_slopes, point)

    def magnitude(self, point: Point) -> list[Node]:
        """The size of the terms that add up to each entry of the slope."""
        return [stop_gradient(x) for x in self.at(self._magnitudes, point)]

    @functools.cached_property
    def _magnitudes(self) -> list[Node]:
        return magnitudes(self.slopes, [*self.arguments.y, self.arguments.t])

    @functools.cached_property
    def _finite_slopes(self) -> list[Node]:
        """The slopes, with the true branch wherever the held one is not finite.

        A step may carry y below zero in where(y > 0, sqrt(y), 0) before the mode changes.
        """
        released: dict[Node, Node] = {}
        for switch in self.switches:
            if switch.mode.dtype == bool:
                (released[switch.mode],) = substitute([switch.value], released)
        if not released or not any(x.op in _PARTIAL for x in toposort(self.slopes)):
            return self.slopes
        pairs = zip(self.slopes, substitute(self.slopes, released))
        return [ew.where(ew.isfinite(held), held, true) for held, true in pairs]


class Problem(NamedTuple):
    """dy/dt = field, under forcing[i] from times[i] to times[i + 1], with y = start at times[0].

    A method returns y at times[1:]. The state and the forcing are lists of nodes. An `atol` of None
    follows the scale of each entry.
    """

    field: VectorField
    start: list[Node]
    times: Node
    forcing: list[Node]
    rtol: float
    atol: float | None
    substeps: int
    max_steps: int

    def inputs(self, interval: Node | int) -> list[Node]:
        """The field's inputs from times[interval] to the next time."""
        return [*(x[interval] for x in self.forcing), *self.field.parameters]
