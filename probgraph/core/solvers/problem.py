"""An initial value problem, in the flat form that every method takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from probgraph.core.node import Node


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
