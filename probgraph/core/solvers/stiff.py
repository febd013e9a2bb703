"""Stiff problems, by Diffrax's implicit Kvaerno 5(4) step (Kvaerno 2004).

The steps are chosen by our own loop. Diffrax's would raise from inside compiled code when a
gradient meets a step that was NaN, where a sampler must carry on.
"""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from probgraph.core.body import Body
from probgraph.core.branching import cond
from probgraph.core.compiling.export import to_jax
from probgraph.core.leaves import placeholder
from probgraph.core.node import Node, intern
from probgraph.core.ops import reductions
from probgraph.core.ops.creation import full_like
from probgraph.core.ops.elementwise import isfinite
from probgraph.core.ops.foreign import JaxOp
from probgraph.core.ops.identity import results
from probgraph.core.solvers import adaptive
from probgraph.core.solvers.problem import Problem
from probgraph.core.solvers.states import Outcome, closed, every
from probgraph.core.types import Type


@dataclass(frozen=True)
class Kvaerno(JaxOp):
    """(h, t, *y, *parameters) -> (*y after the step, *its errors).

    Attributes:
        slope: (t, *y, *parameters) -> dy/dt.
        rtol: With `atol`, the tolerance of the implicit equations. If they are not solved, the
            errors are not finite.
    """

    slope: Body
    rtol: float
    atol: float
    foldable = False

    def __call__(self, *inputs: Node) -> Node:
        slope = self.slope.specialise([x.type for x in inputs[1:]], dict(enumerate(inputs[1:])))
        return intern(dataclasses.replace(self, slope=slope), inputs)

    def infer(self, *inputs: Node) -> Type:
        return Type.tuple_of(2 * [x.type for x in inputs[2 : 2 + len(self.slope.outputs)]])

    def size_operands(self, node: Node) -> Sequence[Node]:
        return [node.inputs[1 + i] for i in self.slope.size_positions]

    def apply(self, *args: Any) -> Any:
        import diffrax

        (h, t, *rest), count = map(jnp.asarray, args), len(self.slope.outputs)
        arguments = [placeholder(x.type) for x in self.slope.arguments]
        slope = to_jax(arguments, self.slope(*arguments))
        term: Any = diffrax.ODETerm(lambda t, y, parameters: slope(t, *y, *parameters))
        solver = diffrax.Kvaerno5(root_finder=diffrax.VeryChord(self.rtol, self.atol))
        given = term, t, t + h, rest[:count], rest[count:]
        new, errors, *_ = solver.step(*given, solver.init(*given), made_jump=True)
        return [*new, *errors]

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """NaN unless all is finite, without running the linear solver that would raise."""
        parts = [*results(node), *(x for x in g if x is not None)]
        found = cond(
            every([reductions.all(isfinite(x)) for x in parts]),
            lambda: JaxOp.vjp(self, node, g, wanted),
            lambda: [full_like(x, jnp.nan) if w else None for x, w in zip(node.inputs, wanted)],
        )
        return list(found)


def solve(problem: Problem) -> Outcome:
    if importlib.util.find_spec("diffrax") is None:
        raise ImportError("method='kvaerno5' needs Diffrax: pip install 'probgraph[stiff]'")

    def step(
        slope: adaptive.Slope, y: list[Node], t: Node, h: Node
    ) -> tuple[list[Node], list[Node]]:
        body, parameters = closed(lambda x: slope(x[1:], x[0]), [t, *y])
        found = results(Kvaerno(body, problem.rtol, problem.atol)(h, t, *y, *parameters))
        return found[: len(y)], found[len(y) :]

    return adaptive.solve(problem, step, "Raise it, or loosen the tolerances")
