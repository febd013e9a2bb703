"""Following labels through a formula, so that arrays meet by label as they would in pandas."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.leaves import Constant, LabelledConstant, Shared
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import rebuild
from probgraph.core.primitives import indexing
from probgraph.core.primitives.identity import Output
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.distributions import Distribution
from probgraph.distributions.base.distribution import declared_parameters
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.constraints import real
from probgraph.distributions.timeseries.base import Series, step_inputs
from probgraph.ppl.labels import axes, indexes
from probgraph.ppl.labels.axes import Axes, Axis
from probgraph.ppl.labels.signatures import index_items, mask_of, signature_of

_IN_FORMULA = "a pandas object in the formula"


class Alignment:
    """The axes of the nodes of some formulas, and the formulas with their operands aligned.

    Args:
        leaves: The axes of the model's variables.
        lookups: For each variable that holds positions, the dimension that they count along.
        stated: The dimensions whose order the user knows.
        may_move: Whether operands may be reordered. If not, those out of order are refused.
    """

    def __init__(
        self,
        leaves: Mapping[Node, Axes],
        lookups: Mapping[Node, Axis],
        stated: Container[str | None] = (),
        may_move: bool = True,
    ) -> None:
        self._axes: dict[Node, Any] = dict(leaves)  # a node with several results has a list
        self._aligned: dict[Node, Node] = {}
        self._lookups, self._stated, self._may_move = lookups, stated, may_move

    def axes_of(self, node: Node) -> Axes:
        for x in toposort([node], stop=self._aligned.__contains__):
            if x not in self._aligned:
                self._visit(x)
        return self._axes[node]

    def align(self, tree: Any, target: Axes) -> tuple[Any, Axes]:
        """A formula or a distribution in the order of a variable's axes, and what those become."""
        nodes, found = nodes_of(tree), list(target)
        pairs = list(self._pairs(tree, target))
        paired = [(self._axes[x][i], place) for x, i, place in pairs]
        axes.require_same_places([*zip(target, itertools.count()), *paired])
        for place, axis in enumerate(target):
            meeting = [(x, i) for x, i, other in pairs if other == place]
            operands = [self._axes[x][i] for x, i in meeting]
            found[place], orders = self._meet([axis, *operands])
            for (x, i), order in zip(meeting, orders[1:]):
                self._aligned[x] = _reorder(self._aligned[x], i, order, found[place])
        changes = {x: self._aligned[x] for x in nodes if self._aligned[x] is not x}
        return (replace_nodes(tree, changes) if changes else tree), tuple(found)

    def neighbours(self, distribution: Distribution) -> list[Axis]:
        """The axes of declared data whose order an observation can take without losing its own.

        The order within an event, such as a time series, may matter.
        """
        found = [axis for x in nodes_of(distribution) for axis in self.axes_of(x) if axis]
        events = {n if isinstance(n, int) else None for n in distribution.event_shape}
        return [x for x in found if x.length and not x.is_movable and not {None, x.length} & events]

    def _pairs(self, tree: Any, target: Axes) -> Iterator[tuple[Node, int, int]]:
        def lengths_of(x: Node) -> dict[int, int | None]:
            return {i: axis.length for i, axis in enumerate(self.axes_of(x)) if axis}

        return paired_axes(tree, [axis.length if axis else 1 for axis in target], lengths_of)

    def _visit(self, node: Node) -> None:
        inputs = [self._aligned[x] for x in node.inputs]
        if not node.inputs:
            found = self._axes[node] if node in self._axes else _leaf_axes(node)
        elif isinstance(node.op, Output):
            found = self._axes[node.inputs[0]][node.op.position]
        elif node.op.bodies:
            found = self._visit_bodies(node)
        else:
            found = self._visit_op(node, inputs)
        self._axes[node], self._aligned[node] = found, rebuild(node, inputs)

    def _visit_op(self, node: Node, inputs: list[Node]) -> Any:
        """The axes of the result. Those of `inputs` that must be reordered are replaced."""
        operands = [list(self._axes[x]) if not x.type.parts else [] for x in node.inputs]
        if isinstance(node.op, indexing.Index | indexing.Update):
            self._align_source(node, inputs, operands[0])
        if (signature := signature_of(node)) is None:
            for a, b in itertools.combinations(filter(None, itertools.chain(*operands)), 2):
                if a.length == b.length:
                    axes.order_like(a.part(), b.part())
            alike = [x for x, y in zip(operands, node.inputs) if y.type.shape == node.type.shape]
            blank = [(None,) * len(x.shape) for x in node.type.parts]
            return blank or tuple(alike[0] if alike and alike[0] else [None] * node.ndim)
        keys, result = signature
        if isinstance(node.op, Elementwise):
            axes.require_same_places((x, i) for each in operands for i, x in enumerate(each[::-1]))
        else:
            operands = [[x and x._replace(name=None) for x in each] for each in operands]
        found: dict[Hashable, Axis | None] = {None: None}
        for key in dict.fromkeys(itertools.chain(*keys)).keys() - {None}:
            meeting = [(k, i) for k, row in enumerate(keys) for i, x in enumerate(row) if x == key]
            met = [operands[k][i] for k, i in meeting]
            if isinstance(key, str):  # only some of the entries go on, and none meet
                found[key] = axes.concatenate([x for x in met if x])
                continue
            found[key], orders = self._meet(met)
            for (k, i), order in zip(meeting, orders):
                inputs[k] = _reorder(inputs[k], i, order, found[key])
        return tuple(found.get(key) for key in result)

    def _align_source(self, node: Node, inputs: list[Node], source: list[Axis | None]) -> None:
        """Put an array in the order of the mask or the dimension by which it is looked up."""
        for place, item in enumerate(index_items(node)):
            if (axis := source[place]) is None or not isinstance(item, Node):
                continue
            mask = mask_of(item)
            wanted = self._lookups.get(item.inputs[0]) if mask is None else self._axes[mask][0]
            if wanted is not None and (mask is not None or axes.have_same_entries(axis, wanted)):
                wanted = wanted._replace(is_movable=False, moved=None, plain=None)
                axis = axis._replace(is_movable=axis.is_movable and mask is None)
                source[place], (_, order) = self._meet([wanted, axis])
                inputs[0] = _reorder(inputs[0], place, order, source[place])
            elif axis.dim not in self._stated and any(x and x.has_index for x in self._axes[item]):
                axes.require_plain_lookup(axis)

    def _visit_bodies(self, node: Node) -> list[Axes]:
        """The axes of the results of a loop or a branch, in which nothing is reordered."""
        op = node.op
        steps = op.split_inputs(node.inputs)[-1] if isinstance(op, Loop) else ()
        outer = [self._axes[x] for x in node.inputs[: len(node.inputs) - len(steps)]]
        outer += [self._axes[x][1:] for x in steps]
        for body in op.bodies:
            given = dict(zip(reversed(body.arguments), reversed(outer)))
            inner = Alignment(given, {}, may_move=False)
            found = [inner.axes_of(x) for x in body.outputs]
        if not isinstance(op, Loop):
            return found
        along, _ = inner._meet([self._axes[x][0] for x in steps])
        carry, ys, _ = op.split_outputs(found)
        return [*carry, *((along, *y) for y in ys), ()]

    def _meet(self, operands: Sequence[Axis | None]) -> tuple[Axis | None, list[np.ndarray | None]]:
        """The axis on which some others meet, and the positions that put each in its order."""
        orders: list[np.ndarray | None] = [None] * len(operands)
        present = [(k, x) for k, x in enumerate(operands) if x is not None and x.length != 1]
        if len({x.length for _, x in present} - {None}) != 1 and any(x.length for _, x in present):
            return None, orders  # the shapes do not fit, which is reported elsewhere
        found = None
        for k, axis in sorted(present, key=lambda item: item[1].is_movable):
            if found is not None:
                orders[k] = axes.order_like(axis, found)
                if orders[k] is not None and not (axis.is_movable and self._may_move):
                    raise axes.mismatch_error(axis, found, "they are in another order")
            axis = axis.reorder(orders[k])
            found = axis if found is None else axes.join(found, axis)
        return found, orders


def _leaf_axes(node: Node) -> Axes:
    op = node.op
    if isinstance(op, LabelledConstant):
        found = indexes.axes_from(_IN_FORMULA, node.shape, op.indexes, op.names)
        return tuple(x._replace(is_movable=True) for x in found)
    if isinstance(op, Shared) and op.indexes:  # its value may change, so it cannot be reordered
        return tuple(x.part() for x in indexes.axes_from(str(node), op.value.shape, op.indexes, ()))
    if not isinstance(op, Constant):
        return (None,) * node.ndim
    source = f"a plain array of shape {node.shape}"
    return tuple(
        None if indexes.is_uniform(op.value, i) else Axis(source, n, is_movable=True, plain=source)
        for i, n in enumerate(node.shape)
    )


def _reorder(x: Node, axis: int, order: np.ndarray | None, result: Axis | None) -> Node:
    """`x` in another order. The positions carry its new labels, for later formulas to read."""
    if order is None or result is None:
        return x
    import pandas as pd

    index = result.rows if result.labels is None else pd.Index(result.labels, name="label")
    return x[(slice(None),) * axis + (LabelledConstant(order, [index])(),)]


def paired_axes(
    tree: Any,
    lengths: Sequence[int | None],
    lengths_of: Callable[[Node], Mapping[int, int | None]],
) -> Iterator[tuple[Node, int, int]]:
    """Each parameter and axis of it that runs along an axis of the value, with that axis.

    Combinators add and remove axes, so where position fails they are paired by length.

    Args:
        tree: A distribution, a constraint or a node.
        lengths: The shape of the value.
        lengths_of: For a parameter, the length of each axis that is to be paired.
    """
    event_dim, layouts = getattr(tree, "event_dim", 0), dict(_own_axes(tree))
    batch, every = range(len(lengths) - event_dim), range(len(lengths))
    for x in nodes_of(tree):
        own = layouts.get(x, [every] * event_dim)
        for i, length in lengths_of(x).items():
            position = i - x.ndim + len(own)  # among its own axes, or negative in the batch
            allowed = every if position < 0 else own[position]
            if i == 0 and any(x is y for y in step_inputs(tree)):
                allowed = [-event_dim]
            places = [j % len(lengths) for j in allowed if -len(lengths) <= j < len(lengths)]
            usual = min(len(batch) + position, len(lengths) - 1)
            fitting = [j for j in places if lengths[j] is not None and lengths[j] == length]
            if usual in fitting or (usual in places and None in (length, lengths[usual])):
                yield x, i, usual
            elif fitting:
                yield x, i, fitting[-1]


def _own_axes(tree: Any, mixed: int = 0) -> Iterator[tuple[Node, list[Sequence[int]]]]:
    """For each parameter's axes after the batch's, the axes of the value that each may run along.

    One of cutpoints, of a mixture's components or of a hidden state runs along none, whatever its
    length.

    Args:
        tree: A distribution, or several.
        mixed: How many of its last batch axes hold components or hidden states.
    """
    for part in tree if isinstance(tree, tuple) else [tree]:
        for name, x in getattr(part, "parameters", {}).items():
            if isinstance(x, Distribution):
                is_mixed = name in ("component_distribution", "observation_distribution")
                yield from _own_axes(x, mixed + is_mixed)
            elif isinstance(x, Node) and name in declared_parameters(part):
                constraint = declared_parameters(part)[name].constraint
                is_mean = constraint is real and part.event_dim > 0  # a vector, or a scalar for one
                places = range(isinstance(part, Series) - part.event_dim, 0)  # never its time
                own: list[Sequence[int]] = [places] * (constraint.event_dim + is_mean)
                own[1:] = [()] if name == "cov_factor" else own[1:]
                yield x, [()] * mixed + own
