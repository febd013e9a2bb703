"""Stiff problems, by Diffrax's implicit Kvaerno 5(4) method (Kvaerno 2004)."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from probgraph.core.body import Body
from probgraph.core.compiling.export import to_jax
from probgraph.core.leaves import constant, placeholder
from probgraph.core.loops.tracing import loop
from probgraph.core.node import Node, intern
from probgraph.core.ops.elementwise import where
from probgraph.core.ops.foreign import JaxOp
from probgraph.core.ops.identity import results
from probgraph.core.solvers.problem import Problem
from probgraph.core.solvers.states import Outcome, closed
from probgraph.core.types import BOOL, INT, Type


@dataclass(frozen=True)
class Kvaerno(JaxOp):
    """(end, t, *y, *parameters) -> (*y at the end, steps, whether it got there, whether stuck).

    Attributes:
        slope: (t, *y, *parameters) -> dy/dt.
    """

    slope: Body
    rtol: float
    atol: float
    substeps: int
    max_steps: int
    foldable = False

    def __call__(self, *inputs: Node) -> Node:
        slope = self.slope.specialise([x.type for x in inputs[1:]], dict(enumerate(inputs[1:])))
        return intern(dataclasses.replace(self, slope=slope), inputs)

    def infer(self, *inputs: Node) -> Type:
        state = [x.type for x in inputs[2 : 2 + len(self.slope.outputs)]]
        return Type.tuple_of([*state, Type((), INT), Type((), BOOL), Type((), BOOL)])

    def size_operands(self, node: Node) -> Sequence[Node]:
        return [node.inputs[1 + i] for i in self.slope.size_positions]

    def apply(self, *args: Any) -> Any:
        import diffrax

        (end, start, *rest), count = map(jnp.asarray, args), len(self.slope.outputs)
        arguments = [placeholder(x.type) for x in self.slope.arguments]
        slope = to_jax(arguments, self.slope(*arguments))
        limits = jnp.finfo(start.dtype)
        controller = diffrax.PIDController(
            self.rtol,
            self.atol,
            dtmin=4 * limits.eps * abs(start) + limits.tiny**0.5,
            dtmax=None if self.substeps == 1 else abs(end - start) / self.substeps,
            force_dtmin=False,
        )
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, parameters: slope(t, *y, *parameters)),
            diffrax.Kvaerno5(),
            start,
            end,
            None,
            rest[:count],
            rest[count:],
            stepsize_controller=controller,
            max_steps=self.max_steps + self.substeps,
            throw=False,
        )
        arrived = solution.result == diffrax.RESULTS.successful
        is_stuck = ~arrived & (solution.result != diffrax.RESULTS.max_steps_reached)
        steps = solution.stats["num_steps"].astype(int)
        return [*(y[0] for y in solution.ys), steps, arrived, is_stuck]


def solve(problem: Problem) -> Outcome:
    """Hand Diffrax one interval at a time, so that the forcing may jump between them."""
    if importlib.util.find_spec("diffrax") is None:
        raise ImportError("method='kvaerno5' needs Diffrax: pip install 'probgraph[stiff]'")
    times = problem.times
    budget = problem.max_steps + (times.shape[0] - 1) * problem.substeps

    def advance(carry: Any, row: Any) -> tuple[Any, list[Node]]:
        (y, steps, reached, going, was_stuck), (start, end, forcing) = carry, row
        slope, parameters = closed(lambda x: problem.slope(x[1:], x[0], forcing), [start, *y])
        op = Kvaerno(slope, problem.rtol, problem.atol, problem.substeps, problem.max_steps)
        *new, taken, arrived, is_stuck = results(
            op(where(going, end, start), start, *y, *parameters)
        )
        is_stuck = was_stuck | (going & is_stuck)
        going &= arrived & (steps + taken <= budget)
        y = [where(going, a, b) for a, b in zip(new, y)]
        return (y, steps + taken, reached + going, going, is_stuck), y

    first = problem.start, constant(0, INT), constant(0, INT), True, False
    (_, steps, reached, _, is_stuck), path = loop(
        advance, first, (times[:-1], times[1:], problem.forcing)
    )
    return Outcome(path, steps, problem.adaptive_checks(reached, is_stuck, "Raise it"))
