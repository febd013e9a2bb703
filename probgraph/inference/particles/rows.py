"""Reading one step's weight off terms that were written for the whole path at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import dependents
from probgraph.core.node import Node, toposort
from probgraph.core.ops.casting import Cast
from probgraph.core.ops.contraction import Contract
from probgraph.core.ops.cumulative import Cumulative
from probgraph.core.ops.identity import Identity, Mark
from probgraph.core.ops.indexing import Index, InRange, Span, array_axes, fill
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.reductions import Reduction
from probgraph.core.ops.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.distributions import Distribution
from probgraph.distributions.combinators.independent import finest
from probgraph.distributions.constraints import last_axes
from probgraph.distributions.holders import nodes_of, rebuilt
from probgraph.inference.particles.process import row_of


class Rows:
    """Turns bound graphs of the whole `path` into graphs of one step's `state`.

    Time is the first axis, and is kept with a length of 1, so that every op applies as it is.

    Attributes:
        series: For each leaf that stands for a row, the array that the filter reads it from.
    """

    def __init__(self, path: Node, state: Node) -> None:
        self._path, self._steps = path, path.shape[0]
        self._rows = {path: state[None]}
        self.series: dict[Node, Node] = {}

    def read(self, series: Node) -> Node:
        """This step's row of an array that does not depend on the path, without the time axis."""
        if series.shape[:1] != (self._steps,):
            raise pg.ShapeError(f"{series} must have a row for each of the {self._steps} steps.")
        row = row_of(series)
        self.series[row] = series
        return row

    def of(self, node: Node) -> Node:
        """This step's row of any array whose first axis is time."""
        order = toposort([node])
        moving = dependents(order, [self._path])
        if node not in moving:
            return self.read(node)[None]
        for x in order:
            if x in moving and x not in self._rows:
                self._rows[x] = self._rebuilt(x, moving)
        return self._rows[node]

    def log_prob(self, distribution: Distribution, value: Node, gaps: np.ndarray) -> Node:
        """The log density of this step's row of `value`, without the entries that are NaN."""
        distribution = finest(distribution)
        rank, events = value.ndim - distribution.event_dim, last_axes(distribution.event_dim)
        if not rank or value.shape[0] != self._steps:
            raise _refusal(f"it has no separate term for each of the {self._steps} steps")
        moving = dependents(toposort(nodes_of(distribution)), [self._path])
        timed = dict.fromkeys(
            x for x in nodes_of(distribution) if self._is_timed(distribution, x, rank)
        )
        if any(x in moving and x not in timed for x in nodes_of(distribution)):
            raise _refusal("a parameter reads the path, but does not follow it step by step")
        today, y = rebuilt(distribution, {x: self.of(x) for x in timed}), self.of(value)
        if not gaps.any():
            return pg.sum(today.log_prob(y))
        present = ~pg.isnan(y)
        if (gaps.any(events) != gaps.all(events)).any():
            terms = today.log_prob_observed(y, present)  # type: ignore[attr-defined]
        else:
            terms = today.log_prob(y)
        return pg.sum(pg.where(pg.any(present, events), terms, 0))

    def _is_timed(self, distribution: Distribution, parameter: Node, rank: int) -> bool:
        """Whether its first axis is the first of `rank` batch axes: one more would add another."""
        if parameter.shape[:1] != (self._steps,):
            return False
        return len(rebuilt(distribution, {parameter: parameter[None]}).batch_shape) > rank

    def _rebuilt(self, node: Node, moving: set[Node]) -> Node:
        if isinstance(node.op, Mark):
            return self._rows[node.inputs[0]]
        timed = set(_timed_inputs(node, moving) if node.type.shape[:1] == (self._steps,) else ())
        if timed >= moving.intersection(node.inputs):
            inputs = [
                self.of(x) if x in timed and x.shape[0] == self._steps else x for x in node.inputs
            ]
            if isinstance(node.op, Reshape | BroadcastTo):
                inputs[1:] = map(pg.constant, (1, *node.shape[1:]))
            if (row := node.op(*inputs)).shape == (1, *node.shape[1:]):
                return row
        raise _refusal(f"{node.op.label} at {node.origin} may mix the steps of the path")


def _timed_inputs(node: Node, moving: set[Node]) -> Sequence[Node]:
    """The inputs whose row t is all that row t of the node takes from them."""
    op, inputs = node.op, node.inputs
    if isinstance(op, Elementwise | Cast | Identity | InRange | BroadcastTo):
        return [x for x in inputs if x.ndim == node.ndim]
    if isinstance(op, Reshape):
        return inputs[:1]
    if isinstance(op, Contract):
        sides = [side for side in zip(inputs, (op.left, op.right)) if op.out[0] in side[1]]
        return [x for x, _ in sides] if all(labels[0] == op.out[0] for _, labels in sides) else []
    if isinstance(op, Index):
        axes = array_axes(fill(op.pattern, inputs[1:]))
        if 0 in axes:  # a table that is looked up with the state
            return [] if inputs[0] in moving else [x for x in inputs[1:] if x.ndim == len(axes)]
        return inputs[:1] if op.pattern[0] == Span(None, None, None) else []
    keeps_time = (
        (isinstance(op, Reduction) and 0 not in op.axes)
        or (isinstance(op, Concatenate | Cumulative) and op.axis != 0)
        or (isinstance(op, Transpose) and op.axes[0] == 0)
    )
    return inputs if keeps_time else []


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"A filter weighs each step by that step's state alone, but {reason}. Carry what is "
        "needed of earlier steps in the state, and mark steps that were not observed with NaN."
    )
