"""The forward sensitivity equation, for accurate derivatives where the solution is at rest.

A derivative is that of the steps taken. An entry that starts at rest, or a term whose coefficient
is zero, makes no error however long the step, though its derivative does. There the steps must also
suit a tangent: the derivative of the solution in one arbitrary direction of all that it depends on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probgraph.core.autodiff.derivatives import jvp
from probgraph.core.control_flow.loop import Steps
from probgraph.core.control_flow.tracing import run_loop
from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import Node
from probgraph.core.numpy.mathematics import diff
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.creation import arange, ones_like, zeros_like
from probgraph.core.primitives.elementwise import abs, where
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.shapes import as_length, reshape
from probgraph.core.solvers.common import any_true, largest
from probgraph.core.solvers.problem import Point, Problem

REST_FRACTION = 0.01  # an entry is at rest if its terms cancel to this fraction of their size
_GOLDEN = 0.6180339887


class Sensitivity:
    """The equation dv/dt = (df/dy) v + (df/dp) u, for a fixed direction u of the inputs p."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._field = problem, problem.field
        y, _, inputs, _ = self._field.arguments
        outer = [*problem.forcing, *self._field.parameters]
        self._free = [i for i, x in enumerate(outer) if x.type.is_inexact and not x.is_constant]
        self._tangents = [placeholder(x.type) for x in (*y, *(inputs[i] for i in self._free))]
        self._slopes: list[Node] = []
        if self._free or not all(x.is_constant for x in problem.start):
            wrt = [*y, *(inputs[i] for i in self._free)]
            # If func has no derivative, the solution has none to keep accurate.
            with contextlib.suppress(NotImplementedError, ValueError):
                self._slopes = jvp(self._field.slopes, wrt, self._tangents)

    @property
    def exists(self) -> bool:
        """Whether the solution could be differentiated."""
        return bool(self._slopes)

    def start(self) -> list[Node]:
        return _direction(self._problem.start, 0)

    def slope(
        self, point: Point, v: Sequence[Node], moves: Callable[[Node], Any] = lambda x: True
    ) -> list[Node]:
        """dv/dt at a point. `moves` picks the entries of an input in which u is not zero."""
        inputs = {i: point.inputs[i] for i in self._free}
        u = [where(moves(x), _direction([x], i + 1)[0], zeros_like(x)) for i, x in inputs.items()]
        return self._field.at(self._slopes, point, dict(zip(self._tangents, [*v, *u])))

    def is_at_rest(
        self, point: Point, new: Sequence[Node], h: Node, share: Any = REST_FRACTION
    ) -> Node:
        """Whether some entry hardly moves in the time `h` that takes the state to `new`."""
        rows = zip(point.y, new, self._field.magnitude(point))
        return any_true(abs(b - a) <= share * abs(h) * size for a, b, size in rows)

    def has_zero_parameter(self) -> Node:
        """Whether an entry of a parameter is zero, which switches off the term that it scales."""
        offset = len(self._problem.forcing)
        free = [self._field.parameters[i - offset] for i in self._free if i >= offset]
        return any_true(x == 0 for x in free)

    def resolves_rest(self, ends: Sequence[Node], bound: float) -> Node:
        """Whether |h df/dy|^4 is within `bound` for as long as an entry stays at rest.

        `ends` is the solution after the first time. Power iteration finds that size, in two rounds
        of four products. The first round finds the direction, and the second measures its growth.
        """
        problem, size = self._problem, len(ends)
        widths = diff(problem.times)

        def interval(_: Node, states: list[Node], row: list[Node]) -> tuple[Any, Any, Node]:
            t, width, *rest = row
            y, new, forcing = states[:size], rest[:size], rest[size:]
            point = Point(y, t, [*forcing, *self._field.parameters], [])

            def multiply(k: Node, states: list[Node], _: object) -> tuple[Any, Any, None]:
                *v, settled = states
                product = self.slope(point, v, lambda x: False)
                settled = where(k == 4, largest(map(abs, v)), settled)
                return [*(width / problem.substeps * x for x in product), settled], [], None

            at_rest = self.is_at_rest(point, new, width)
            steps = Steps(as_length(8), as_length(0), where(at_rest, 8, 0))
            *v, settled = run_loop(multiply, steps, [*start, astype(np.inf, width.dtype)])
            fails = largest(map(abs, v)) > bound * settled
            return [*new, fails], [], fails | ~at_rest

        start = _direction([ones_like(x) for x in problem.start], 0)  # so small entries count too
        rows = [stop_gradient(x) for x in (problem.times[:-1], widths, *ends, *problem.forcing)]
        first = [*map(stop_gradient, problem.start), constant(False)]
        return ~run_loop(interval, Steps.counting(widths.shape[0]), first, rows)[-1]


def _direction(arrays: Sequence[Node], seed: int) -> list[Node]:
    """A direction in the units of these arrays, with no simple ratio between its entries."""
    scale = largest(map(abs, arrays))
    found = []
    for i, x in enumerate(arrays):
        weights = 0.5 + (_GOLDEN * (arange(x.size) + 1 + 7 * i + 31 * seed)) ** 2 % 1
        size = where(x != 0, abs(x), where(scale > 0, scale, 1))
        found.append(astype(size * reshape(weights, x.shape), x.dtype))
    return found
