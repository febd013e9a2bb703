"""Rough costs of a value with its gradient, in nanoseconds on one core.

They are counted from shapes alone, so a choice that rests on them is the same on every machine.
"""

from __future__ import annotations

import math

from probgraph.core.graph.node import Node, toposort
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.linalg.matrices import MatrixOp
from probgraph.core.primitives.pointwise import Elementwise

ARITHMETIC, FUNCTION, LOOKUP = 0.4, 8.0, 3.0  # for each entry
MULTIPLY_ADD = 0.3  # within a dense product or factorisation
LOOP_STEP = 80.0  # through the four loops of a sparse factorisation and its solves
LEAPFROG, PER_COORDINATE = 1000.0, 8.0  # the sampler's own share of a step

TOO_DENSE = "its precision matrix has too many entries"
FILLS_IN = "its precision matrix fills in as it is factorised"


class TooCostlyError(Exception):
    """A rewrite would cost more than it could gain. The message says what would."""


class Allowance:
    """What is left of the cost that a rewrite may add to a gradient.

    Attributes:
        max_steps: The longest loop that it may add.
    """

    def __init__(self, cost: float, max_steps: float = math.inf) -> None:
        self.left, self.max_steps = cost, max_steps

    def spend(self, cost: float, what: str) -> None:
        if cost > self.left:
            raise TooCostlyError(what)
        self.left -= cost


def leapfrog_cost(log_density: Node, size: int) -> float:
    """The cost of one step of a sampler, in so many coordinates."""
    nodes = [x for x in toposort([log_density]) if x.inputs and not x.is_constant]
    return LEAPFROG + PER_COORDINATE * size + sum(map(_node_cost, nodes))


def _node_cost(node: Node) -> float:
    op, operands = node.op, node.inputs
    if isinstance(op, Contract):
        lengths = dict(zip(op.left + op.right, operands[0].shape + operands[1].shape))
        return MULTIPLY_ADD * math.prod(lengths.values())
    if isinstance(op, MatrixOp):
        return MULTIPLY_ADD * operands[0].shape[-1] * operands[-1].size
    if node.type.parts:
        return FUNCTION * sum(math.prod(n or 1 for n in part.shape) for part in node.type.parts)
    if isinstance(op, Index | Update) and any(x.ndim and x.dtype.kind == "i" for x in operands):
        return LOOKUP * node.size
    return (FUNCTION if isinstance(op, Elementwise) and op.costly else ARITHMETIC) * node.size
