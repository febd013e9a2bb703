"""Evaluating a graph at many draws, with NumPy, so that nothing is compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probgraph.core.control_flow.batching import vectorize
from probgraph.core.graph.leaves import tensor
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import evaluate

Values = Mapping[Node, np.ndarray]


class Batch(NamedTuple):
    """The values of some leaves: a row for each draw, or else one that all draws share."""

    rows: Values
    shared: Values

    def with_rows(self, more: Values) -> Batch:
        return Batch({**self.rows, **more}, self.shared)


class BatchedGraph:
    """Some outputs, each with a row for each draw of a batch."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._outputs = list(outputs)
        self._by_count: dict[int, tuple[dict[Node, Node], list[Node]]] = {}

    def __call__(self, batch: Batch) -> list[np.ndarray]:
        if (count := len(next(iter(batch.rows.values())))) not in self._by_count:
            rows = {x: tensor(None, (count, *x.shape)) for x in batch.rows}
            self._by_count[count] = rows, vectorize(self._outputs, rows)
        rows, outputs = self._by_count[count]
        return evaluate(outputs, {**batch.shared, **{rows[x]: batch.rows[x] for x in rows}})
