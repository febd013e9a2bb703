"""An initial value problem, in the flat form that every method takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from probgraph.core.node import Node
from probgraph.core.solvers.states import Check


class Problem(NamedTuple):
    """dy/dt = slope(y, t, forcing[i]) from times[i] to times[i + 1], with y = start at times[0].

    A method returns y at times[1:]. The state and the forcing are lists of nodes.
    """

    slope: Callable[[list[Node], Node, list[Node]], list[Node]]
    start: list[Node]
    times: Node
    forcing: list[Node]
    rtol: float
    atol: float
    substeps: int
    max_steps: int

    def adaptive_checks(self, reached: Node, is_stuck: Node, advice: str) -> list[Check]:
        """The ways in which an adaptive method fails, once it has got to times[reached]."""
        stuck = (
            "the solver could not get past t[{}]: its step shrank to nothing, since the solution "
            "blows up or func is not finite"
        )
        tired = "the solver had reached only t[{}] after max_steps, which is {}. " + advice
        return [
            Check(~is_stuck, stuck, (reached,)),
            Check(reached == self.times.shape[0] - 1, tired, (reached, self.max_steps)),
        ]
