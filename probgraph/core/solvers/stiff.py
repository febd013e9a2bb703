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

import jax
import jax.numpy as jnp

from probgraph.core.compile.export import to_jax
from probgraph.core.control_flow.cond import cond
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Constant, placeholder
from probgraph.core.graph.node import Node, intern, toposort
from probgraph.core.graph.traversal import substitute
from probgraph.core.graph.types import Type
from probgraph.core.primitives.creation import full_like
from probgraph.core.primitives.elementwise import isfinite
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.primitives.identity import results
from probgraph.core.solvers import adaptive
from probgraph.core.solvers.common import Outcome, all_true, trace_body
from probgraph.core.solvers.problem import Problem
from probgraph.core.solvers.runge_kutta import Slope
from probgraph.imports import importing


@dataclass(frozen=True)
class Kvaerno(JaxOp):
    """(*atol, h, t, *y, *parameters) -> (*y after the step, *its errors).

    Attributes:
        slope: (t, *y, *parameters) -> dy/dt.
        rtol: With each entry's `atol`, the tolerance of the implicit equations. If they are not
            solved, the errors are not finite.
    """

    slope: Body
    rtol: float
    foldable = False

    def __call__(self, *inputs: Node) -> Node:
        operands = inputs[-len(self.slope.arguments) :]
        slope = self.slope.specialise([x.type for x in operands], dict(enumerate(operands)))
        return intern(dataclasses.replace(self, slope=slope), inputs)

    def infer(self, *inputs: Node) -> Type:
        count = len(self.slope.outputs)
        return Type.tuple_of(2 * [x.type for x in inputs[count + 2 : 2 * count + 2]])

    def size_operands(self, node: Node) -> Sequence[Node]:
        return [node.inputs[i - len(self.slope.arguments)] for i in self.slope.size_positions]

    def apply(self, *args: Any) -> Any:
        with importing:
            import diffrax
        count = len(self.slope.outputs)
        h, t, *rest = map(jnp.asarray, args[count:])
        # `to_jax` would compile in the numbers that are to be hoisted, so they become arguments.
        numbers = [x for x in toposort(self.slope.outputs) if isinstance(x.op, Constant)]
        values = {x: x.op.lower(x) for x in numbers if x.type.is_inexact}
        hoisted = {x: value for x, value in values.items() if isinstance(value, jax.Array)}
        arguments = {x: placeholder(x.type) for x in [*self.slope.arguments, *hoisted]}
        slope = to_jax([*arguments.values()], substitute(self.slope.outputs, arguments))
        rest += hoisted.values()
        term: Any = diffrax.ODETerm(lambda t, y, parameters: slope(t, *y, *parameters))
        # The unknowns are slopes, each of which moves its entry by h times itself.
        y, rates = rest[:count], slope(t, *rest)
        bounds = [
            (atol, jnp.where(x == 0, jnp.inf, self.rtol * (abs(x) + abs(h * rate))))
            for atol, x, rate in zip(args, y, rates)
        ]
        norm = jax.tree_util.Partial(_weighted_norm, *jax.lax.stop_gradient((h, bounds)))
        solver = diffrax.Kvaerno5(root_finder=diffrax.VeryChord(0.0, 1.0, norm))
        given = term, t, t + h, y, rest[count:]
        new, errors, *_ = solver.step(*given, solver.init(*given), made_jump=True)
        return [*new, *errors]

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """The derivative, or NaN if any value is not finite, where Diffrax's solver would raise."""
        parts = [*results(node), *(x for x in g if x is not None)]
        found = cond(
            all_true(isfinite(x) for x in parts),
            lambda: JaxOp.vjp(self, node, g, wanted),
            lambda: [full_like(x, jnp.nan) if w else None for x, w in zip(node.inputs, wanted)],
        )
        return list(found)


def _weighted_norm(h: Any, bounds: list[tuple[Any, Any]], changes: Any) -> Any:
    """The largest change, as a multiple of the sum of its absolute and relative bounds.

    A change far within them counts as zero, so that rounding noise is not taken for divergence.
    """
    sizes = []
    for (absolute, relative), change in zip(bounds, jax.tree.leaves(changes), strict=True):
        moved = abs(h * change)
        is_noise = moved < 0.1 * absolute + 1e-4 * relative
        sizes.append(jnp.max(jnp.where(is_noise, 0, moved / (absolute + relative)), initial=0))
    return jnp.max(jnp.array(sizes))


def solve(problem: Problem) -> Outcome:
    if importlib.util.find_spec("diffrax") is None:
        raise ImportError("method='kvaerno5' needs Diffrax: pip install 'probgraph[stiff]'")

    def step(
        slope: Slope, y: list[Node], t: Node, h: Node, atol: list[Node]
    ) -> tuple[list[Node], list[Node]]:
        body, parameters = trace_body(lambda x: slope(x[1:], x[0]), [t, *y])
        found = results(Kvaerno(body, problem.rtol)(*atol, h, t, *y, *parameters))
        return found[: len(y)], found[len(y) :]

    return adaptive.solve(problem, step, "Raise it, or loosen the tolerances")
