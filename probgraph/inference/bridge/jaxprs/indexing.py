"""XLA's gathers and scatters as NumPy's indexing, with JAX's way of treating a bad index.

Each of them reads or writes a batch of windows. Axes are known by labels: an operand's by its
number, and the batch's by ("batch", number).
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import INT
from probgraph.inference.bridge.jaxprs.values import Equation, folded


class _Windows:
    """Windows of `sizes` in an array like `x`, moved to lie within it.

    Args:
        starts: For some axes, where each window begins, in the batch's shape. The rest begin at 0.

    Attributes:
        inside: Whether each window was within the array as it was given.
        labels: The axes of what `read` gives and `write` takes.
    """

    def __init__(self, x: Node, starts: Mapping[int, Node], sizes: Sequence[int]) -> None:
        self.inside, spans, arrays = pg.constant(True), {}, {}
        for axis, (length, size) in enumerate(zip(x.shape, sizes)):
            start = pg.astype(starts.get(axis, 0), INT)
            self.inside = folded(self.inside & (start >= 0) & (start <= length - size))
            start = folded(pg.clip(start, 0, length - size))
            if start.ndim == 0 and (known := known_value(start)) is not None:
                spans[axis] = slice(int(known), int(known) + size)
            else:
                arrays[axis] = start
        wide = [axis for axis in arrays if sizes[axis] != 1]
        rank = max((start.ndim for start in starts.values()), default=0)
        for axis, start in arrays.items():
            arrays[axis] = pg.reshape(start, (*start.shape, *[1] * len(wide)))
            if axis in wide:
                later = len(wide) - wide.index(axis) - 1
                arrays[axis] += np.arange(sizes[axis]).reshape(-1, *[1] * later)
        self._order, self._key = [*arrays, *spans], (*map(folded, arrays.values()), *spans.values())
        self.labels: list[Hashable] = [*_batch_labels(rank), *wide, *spans]
        self._x = pg.transpose(x, self._order)

    @property
    def is_inside(self) -> bool | None:
        """Whether they all are, if that is known."""
        return None if (known := known_value(self.inside)) is None else bool(known.all())

    def read(self) -> Node:
        return self._x[self._key]

    def write(self, values: Node, labels: Sequence[Hashable], adds: bool) -> Node:
        values = _arranged(values, labels, self.labels, self.read().shape)
        target = self._x.at[self._key]
        written = target.add(values) if adds else target.set(values)
        return pg.transpose(written, np.argsort(self._order).tolist())

    def where_inside(self, x: Node, labels: Sequence[Hashable], otherwise: Any) -> Node:
        shape = [n if isinstance(label, tuple) else 1 for n, label in zip(x.shape, labels)]
        inside = pg.reshape(self.inside, shape) if self.inside.ndim else self.inside
        return pg.where(inside, x, pg.constant(otherwise, x.dtype))


def _batch_labels(rank: int) -> list[Hashable]:
    return [("batch", axis) for axis in range(rank)]


def _arranged(x: Node, old: Sequence[Hashable], new: Sequence[Hashable], shape: Any) -> Node:
    """The array with other axes. Those that only one side has are of length 1."""
    order = sorted(range(x.ndim), key=lambda axis: new.index(old[axis]) if old[axis] in new else -1)
    long = [axis for axis in order if x.shape[axis] != 1]
    return pg.reshape(x if long == sorted(long) else pg.transpose(x, order), shape)


def _starts(
    indices: Node, axes: Sequence[int], paired: Sequence[int], partners: Sequence[int]
) -> dict[int, Node]:
    """`indices` has a start for each of `axes` last. The `paired` axes follow the batch's."""
    batch = indices.shape[:-1]
    columns = [indices[..., i] for i in range(len(axes))] if len(axes) > 1 else [indices]
    starts = {axis: pg.reshape(column, batch) for axis, column in zip(axes, columns)}
    for axis, partner in zip(paired, partners):
        counts = np.arange(batch[partner]).reshape(-1, *[1] * (len(batch) - partner - 1))
        starts[axis] = pg.broadcast_to(counts, batch)
    return starts


def _layout(rank: int, places: Sequence[int], axes: Sequence[int]) -> list[Hashable]:
    """The labels of an array that has the windows' `axes` at `places`, and the batch elsewhere."""
    own, batch = dict(zip(places, axes)), iter(_batch_labels(rank))
    return [own[place] if place in own else next(batch) for place in range(rank)]


def gather(equation: Equation, x: Node, indices: Node) -> Node | None:
    p, shape = equation.params, equation.outvars[0].aval.shape
    d = p["dimension_numbers"]
    if not (d.start_index_map and x.size and indices.size):
        return None
    starts = _starts(
        indices, d.start_index_map, d.operand_batching_dims, d.start_indices_batching_dims
    )
    windows = _Windows(x, starts, p["slice_sizes"])
    dropped = {*d.collapsed_slice_dims, *d.operand_batching_dims}
    labels = _layout(len(shape), d.offset_dims, [i for i in range(x.ndim) if i not in dropped])
    found = _arranged(windows.read(), windows.labels, labels, shape)
    if p["mode"] == GatherScatterMode.FILL_OR_DROP and not windows.is_inside:
        return windows.where_inside(found, labels, p["fill_value"])
    return found


def scatter(equation: Equation, x: Node, indices: Node, values: Node, adds: bool) -> Node | None:
    d = equation.params["dimension_numbers"]
    if not (d.scatter_dims_to_operand_dims and x.size and indices.size):
        return None
    dropped = {*d.inserted_window_dims, *d.operand_batching_dims}
    labels = _layout(
        values.ndim, d.update_window_dims, [i for i in range(x.ndim) if i not in dropped]
    )
    lengths = dict(zip(labels, values.shape))
    starts = _starts(
        indices,
        d.scatter_dims_to_operand_dims,
        d.operand_batching_dims,
        d.scatter_indices_batching_dims,
    )
    windows = _Windows(x, starts, [lengths.get(axis, 1) for axis in range(x.ndim)])
    if equation.params["mode"] != GatherScatterMode.CLIP and not windows.is_inside:
        if not adds:
            return None
        values = windows.where_inside(values, labels, 0)
    return windows.write(values, labels, adds)


def dynamic_slice(equation: Equation, x: Node, *starts: Node) -> Node | None:
    if not x.size:
        return None
    sizes = equation.params["slice_sizes"]
    windows = _Windows(x, dict(enumerate(starts)), sizes)
    return _arranged(windows.read(), windows.labels, range(x.ndim), sizes)


def dynamic_update_slice(_: Equation, x: Node, values: Node, *starts: Node) -> Node | None:
    if not x.size:
        return None
    return _Windows(x, dict(enumerate(starts)), values.shape).write(values, range(x.ndim), False)
