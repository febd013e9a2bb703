"""A large array as an affine function of small ones, however the user spelled it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import known_value
from probgraph.core.node import Node, toposort
from probgraph.core.ops.contraction import Contract
from probgraph.core.ops.elementwise import add, divide, multiply, negative, subtract
from probgraph.core.ops.indexing import Index
from probgraph.core.ops.reductions import Sum
from probgraph.core.ops.shapes import BroadcastTo, Reshape, Transpose

MOST_SLOTS = 2048


class Slot(NamedTuple):
    """weights * ravel(source)[columns]. Both arrays have the shape of the whole form."""

    source: Node
    columns: np.ndarray
    weights: np.ndarray

    @property
    def is_dense(self) -> bool:
        """Whether every entry reads the same column, as for a predictor, unlike a group effect."""
        return bool((self.columns == self.columns.flat[0]).all())


class Affine(NamedTuple):
    """offset + the sum of the slots."""

    offset: np.ndarray
    slots: list[Slot]

    @classmethod
    def of(cls, source: Node) -> Affine:
        if (value := known_value(source)) is not None:
            return cls(value.astype(float), [])
        columns = np.arange(source.size).reshape(source.shape)
        return cls(np.zeros(source.shape), [Slot(source, columns, np.ones(source.shape))])

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Affine:
        """The form with its entries rearranged."""
        slots = [Slot(source, move(columns), move(w)) for source, columns, w in self.slots]
        return Affine(move(self.offset), slots)

    def broadcast(self, shape: Sequence[int]) -> Affine:
        return self.moved(lambda x: np.broadcast_to(x, shape))

    def times(self, factor: np.ndarray | float) -> Affine:
        slots = [slot._replace(weights=slot.weights * factor) for slot in self.slots]
        return Affine(self.offset * factor, slots)

    def graph(self) -> Node:
        """A form of one axis as a node, with its dense slots as one matrix product."""
        dense = [slot for slot in self.slots if slot.is_dense]
        terms = [pg.constant(self.offset)] * bool(self.offset.any() or not self.slots)
        terms += [slot.weights * _gathered(slot) for slot in self.slots if not slot.is_dense]
        if dense:
            terms.append(np.column_stack([slot.weights for slot in dense]) @ _picked(dense))
        return functools.reduce(add, terms)


def _gathered(slot: Slot) -> Node:
    is_whole = np.array_equal(slot.columns, np.arange(slot.source.size))
    return pg.ravel(slot.source) if is_whole else pg.ravel(slot.source)[slot.columns]


def _picked(slots: Sequence[Slot]) -> Node:
    """The one entry that each dense slot reads. Neighbours in one source are read as a slice."""
    runs: list[tuple[Node, range]] = []
    for source, columns, _ in slots:
        column = int(columns[0])
        if runs and runs[-1][0] is source and runs[-1][1].stop == column:
            runs[-1] = source, range(runs[-1][1].start, column + 1)
        else:
            runs.append((source, range(column, column + 1)))
    return pg.concatenate([pg.ravel(source)[run.start : run.stop] for source, run in runs])


def affine_form(node: Node, largest_source: int) -> Affine | None:
    """The node as an affine function of nodes with at most that many entries, if it is one."""

    def is_source(x: Node) -> bool:
        return x.is_constant or (x.size <= largest_source and x.dtype.kind == "f")

    order = toposort([node], stop=lambda x: is_source(x) or not _may_be_affine(x))
    if not all(is_source(x) or _may_be_affine(x) for x in order):
        return None
    forms: dict[Node, Affine] = {}
    for x in order:
        form = Affine.of(x) if is_source(x) else _combined(x, [forms[y] for y in x.inputs])
        if form is None or len(form.slots) > MOST_SLOTS:
            return None
        forms[x] = form
    return forms[node]


def _may_be_affine(x: Node) -> bool:
    is_linear = isinstance(x.op, Index | Reshape | Transpose | BroadcastTo | Contract | Sum)
    return x.dtype.kind == "f" and (
        is_linear or x.op in (add, subtract, negative, multiply, divide)
    )


def _combined(node: Node, forms: list[Affine]) -> Affine | None:
    op, first = node.op, forms[0]
    if isinstance(op, Index | Reshape | Transpose | BroadcastTo):
        operands = [known_value(x) for x in node.inputs[1:]]
        return first.moved(lambda x: op.evaluate(node, x, *operands))
    if isinstance(op, Sum):
        return _summed(first, op.axes)
    if isinstance(op, Contract):
        return _contracted(op, *forms)
    if op is negative:
        return first.times(-1)
    a, b = (form.broadcast(node.shape) for form in forms)
    if op in (add, subtract):
        return _total([a, b if op is add else b.times(-1)])
    for form, other, factor in [(a, b, node.inputs[1]), (b, a, node.inputs[0])][
        : 1 + (op is multiply)
    ]:
        if not other.slots:
            return form.times(other.offset if op is multiply else 1 / other.offset)
        if factor.size == 1 and (form.slots or op is divide):
            return _scaled(form, pg.reshape(factor if op is multiply else 1 / factor, ()))
    return None


def _total(forms: Sequence[Affine]) -> Affine:
    """The sum of forms of one shape, in which dense slots that read the same entry are one."""
    slots: dict[object, Slot] = {}
    for slot in (slot for form in forms for slot in form.slots):
        key = (id(slot.source), slot.columns.flat[0]) if slot.is_dense else len(slots)
        slots[key] = (
            slot._replace(weights=slot.weights + slots[key].weights) if key in slots else slot
        )
    return Affine(functools.reduce(np.add, (form.offset for form in forms)), list(slots.values()))


def _scaled(form: Affine, scalar: Node) -> Affine:
    slots = [slot._replace(source=slot.source * scalar) for slot in form.slots]
    own = [Slot(scalar, np.zeros(form.offset.shape, int), form.offset)] * bool(form.offset.any())
    return Affine(np.zeros(form.offset.shape), slots + own)


def _summed(form: Affine, axes: Sequence[int]) -> Affine | None:
    lengths = [form.offset.shape[axis] for axis in axes]
    if not 0 < math.prod(lengths) * len(form.slots) <= MOST_SLOTS:
        return None
    form = form.moved(lambda x: np.moveaxis(x, axes, range(len(axes))))
    return _total([form.moved(lambda x, i=i: x[i]) for i in np.ndindex(*lengths)])  # type: ignore[misc]


def _contracted(op: Contract, a: Affine, b: Affine) -> Affine | None:
    """A product with a constant, as a broadcast product and then a sum."""
    if a.slots and b.slots:
        return None
    labels = [*op.out, *(label for label in op.left if label not in op.out)]
    lengths = dict(zip(op.left + op.right, a.offset.shape + b.offset.shape))
    if math.prod(lengths[label] for label in labels[len(op.out) :]) > MOST_SLOTS:
        return None

    def spread(form: Affine, own: Sequence[int]) -> Affine:
        order = sorted(range(len(own)), key=lambda axis: labels.index(own[axis]))
        key = tuple(slice(None) if label in own else None for label in labels)
        return form.moved(lambda x: x.transpose(order)[key]).broadcast([lengths[i] for i in labels])

    a, b = spread(a, op.left), spread(b, op.right)
    product = a.times(b.offset) if a.slots else b.times(a.offset)
    return _summed(product, range(len(op.out), len(labels)))
