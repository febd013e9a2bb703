"""A large array as an affine function of small ones, however the user spelled it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.elementwise import SELECT, add, divide, multiply, negative, subtract
from probgraph.core.primitives.indexing import Index
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose

MAX_SUMMANDS = 2048
SMALL_SOURCE = 128
# The coefficients that a form may hold: this many, or else this many times the size of its data.
MAX_ENTRIES, MAX_GROWTH = 2**25, 8
UNREAD = -1  # the column of an entry that takes nothing from the source, not even a NaN


class Summand(NamedTuple):
    """weights * ravel(source)[columns]. Both arrays have the shape of the whole form."""

    source: Node
    columns: np.ndarray
    weights: np.ndarray

    @property
    def is_dense(self) -> bool:
        """Whether every entry reads the same column, as for a predictor, unlike a group effect."""
        return bool((self.columns == self.columns.flat[0]).all())


class AffineForm(NamedTuple):
    """offset + the sum of the slots."""

    offset: np.ndarray
    slots: list[Summand]

    @classmethod
    def of(cls, source: Node) -> AffineForm:
        if (value := known_value(source)) is not None:
            return cls(value.astype(float), [])
        columns = np.arange(source.size).reshape(source.shape)
        return cls(np.zeros(source.shape), [Summand(source, columns, np.ones(source.shape))])

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> AffineForm:
        """The form with its entries rearranged."""
        slots = [Summand(source, move(columns), move(w)) for source, columns, w in self.slots]
        return AffineForm(move(self.offset), slots)

    def broadcast(self, shape: Sequence[int]) -> AffineForm:
        return self.moved(lambda x: np.broadcast_to(x, shape))

    def times(self, factor: np.ndarray | float) -> AffineForm:
        slots = [slot._replace(weights=slot.weights * factor) for slot in self.slots]
        return AffineForm(self.offset * factor, slots)

    def rows(self, places: np.ndarray) -> AffineForm | None:
        """The entries at some flat places, with no column left `UNREAD`.

        None if infinite data have spoilt a coefficient, as in b log(dose) with a dose of zero.
        """
        offset, slots = self.moved(lambda array: array.ravel()[places])
        slots = [_fill_unread(slot) for slot in slots if slot.columns.max(initial=UNREAD) != UNREAD]
        if slots and (np.isnan(offset).any() or not all(np.isfinite(w).all() for *_, w in slots)):
            return None
        return AffineForm(offset, _without_unread_entries(slots))

    def graph(self) -> Node:
        """A form from `rows` as a node: a matrix product, and a gather from each sparse source."""
        dense: list[Summand] = []
        sparse: dict[Node, list[Summand]] = {}
        for slot in self.slots:
            (dense if slot.is_dense else sparse.setdefault(slot.source, [])).append(slot)
        terms = [pg.constant(self.offset)] * bool(self.offset.any() or not self.slots)
        terms += map(_sparse_graph, sparse.values())
        if dense:
            terms.append(np.column_stack([slot.weights for slot in dense]) @ _dense_entries(dense))
        return functools.reduce(add, terms)


def _fill_unread(slot: Summand) -> Summand:
    source, columns, weights = slot
    if (unread := columns == UNREAD).any():
        return Summand(
            source, np.where(unread, columns.max(), columns), np.where(unread, 0, weights)
        )
    return slot


def _without_unread_entries(slots: list[Summand]) -> list[Summand]:
    """Mask what no row reads of a computed source, whose gradient might be zero times NaN."""
    read: dict[Node, np.ndarray] = {}
    for source, columns, _ in slots:
        if source.inputs:
            read.setdefault(source, np.zeros(source.size, bool))[columns] = True
    safe = {x: pg.where(mask.reshape(x.shape), x, 0) for x, mask in read.items() if not mask.all()}
    return [slot._replace(source=safe.get(slot.source, slot.source)) for slot in slots]


def _sparse_graph(slots: Sequence[Summand]) -> Node:
    """The sum of slots that have one source."""
    (source, *others), columns, weights = zip(*slots)
    entries = pg.ravel(source)
    if others:
        return pg.sum(np.stack(weights) * entries[np.stack(columns)], 0)
    is_whole = np.array_equal(columns[0], np.arange(source.size))
    return weights[0] * (entries if is_whole else entries[columns[0]])


def _dense_entries(slots: Sequence[Summand]) -> Node:
    """The one entry that each dense slot reads. Neighbours in one source are read as a slice."""
    runs: list[tuple[Node, range]] = []
    for source, columns, _ in slots:
        column = int(columns[0])
        if runs and runs[-1][0] is source and runs[-1][1].stop == column:
            runs[-1] = source, range(runs[-1][1].start, column + 1)
        else:
            runs.append((source, range(column, column + 1)))
    return pg.concatenate([pg.ravel(source)[run.start : run.stop] for source, run in runs])


def affine_form(node: Node, largest_source: int, deep: bool = False) -> AffineForm | None:
    """The node as an affine function of nodes with at most that many entries, if it is one.

    With `deep`, a source gives way to others of half its size, if it is affine in those.
    """

    def is_source(x: Node) -> bool:
        return x.is_constant or (x.size <= largest_source and x.dtype.kind == "f")

    order = toposort([node], stop=lambda x: is_source(x) or not _may_be_affine(x))
    if not all(is_source(x) or _may_be_affine(x) for x in order):
        return None
    budget = max(MAX_ENTRIES, MAX_GROWTH * sum(x.size for x in order if x.is_constant))
    forms: dict[Node, AffineForm] = {}
    for x in order:
        if is_source(x):
            is_opened = deep and x.size > SMALL_SOURCE and not x.is_constant
            forms[x] = (is_opened and affine_form(x, x.size // 2, deep)) or AffineForm.of(x)
            continue
        operands = [forms[y] for y in x.inputs]
        if _extent(x) * sum(len(form.slots) for form in operands) > budget:
            return None
        if (form := _combine(x, operands)) is None or len(form.slots) > MAX_SUMMANDS:
            return None
        forms[x] = form
    return forms[node]


def _may_be_affine(x: Node) -> bool:
    moves = isinstance(x.op, Index | Reshape | Transpose | BroadcastTo | Concatenate)
    sums = isinstance(x.op, Contract | Sum) or x.op in (add, subtract, negative)
    return x.dtype.kind == "f" and (moves or sums or x.op in (multiply, divide, SELECT))


def _extent(x: Node) -> int:
    """The entries of a node, or for a product those of its terms before they are summed."""
    if not isinstance(x.op, Contract):
        return x.size
    a, b = x.inputs
    return math.prod(dict(zip(x.op.left + x.op.right, a.shape + b.shape)).values())


def _combine(node: Node, forms: list[AffineForm]) -> AffineForm | None:
    op, first = node.op, forms[0]
    if isinstance(op, Index | Reshape | Transpose | BroadcastTo):
        operands = [known_value(x) for x in node.inputs[1:]]
        return first.moved(lambda x: op.evaluate(node, x, *operands))
    if isinstance(op, Sum):
        return _sum_over(first, op.axes)
    if isinstance(op, Contract):
        return _contract(op, *forms)
    if isinstance(op, Concatenate):
        return _concatenate(forms, op.axis)
    if op is SELECT:  # its condition is data, or it would have no form
        condition, a, b = (form.broadcast(node.shape) for form in forms)
        return _total([_mask(a, condition.offset != 0), _mask(b, condition.offset == 0)])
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
            return _scale(form, pg.reshape(factor if op is multiply else 1 / factor, ()))
    return None


def _total(forms: Sequence[AffineForm]) -> AffineForm:
    """The sum of forms of one shape, in which dense slots that read the same entry are one."""
    slots: dict[object, Summand] = {}
    for slot in (slot for form in forms for slot in form.slots):
        key = (id(slot.source), slot.columns.flat[0]) if slot.is_dense else len(slots)
        if key == (id(slot.source), UNREAD):
            continue
        slots[key] = (
            slot._replace(weights=slot.weights + slots[key].weights) if key in slots else slot
        )
    return AffineForm(
        functools.reduce(np.add, (form.offset for form in forms)), list(slots.values())
    )


def _mask(form: AffineForm, live: np.ndarray) -> AffineForm:
    slots = [slot._replace(columns=np.where(live, slot.columns, UNREAD)) for slot in form.slots]
    return AffineForm(np.where(live, form.offset, 0), slots)


def _concatenate(forms: Sequence[AffineForm], axis: int) -> AffineForm:
    offset = np.concatenate([form.offset for form in forms], axis)
    ends = [0, *itertools.accumulate(form.offset.shape[axis] for form in forms)]
    slots = []
    for form, start, stop in zip(forms, ends, ends[1:]):
        padding = [(start, ends[-1] - stop) if i == axis else (0, 0) for i in range(offset.ndim)]
        slots += [
            Summand(
                source, np.pad(columns, padding, constant_values=UNREAD), np.pad(weights, padding)
            )
            for source, columns, weights in form.slots
        ]
    return AffineForm(offset, slots)


def _scale(form: AffineForm, scalar: Node) -> AffineForm:
    slots = [slot._replace(source=slot.source * scalar) for slot in form.slots]
    own = [Summand(scalar, np.zeros(form.offset.shape, int), form.offset)] * bool(form.offset.any())
    return AffineForm(np.zeros(form.offset.shape), slots + own)


def _sum_over(form: AffineForm, axes: Sequence[int]) -> AffineForm | None:
    lengths = [form.offset.shape[axis] for axis in axes]
    if not 0 < math.prod(lengths) * len(form.slots) <= MAX_SUMMANDS:
        return None
    form = form.moved(lambda x: np.moveaxis(x, axes, range(len(axes))))
    return _total([form.moved(lambda x, i=i: x[i]) for i in np.ndindex(*lengths)])  # type: ignore[misc]


def _contract(op: Contract, a: AffineForm, b: AffineForm) -> AffineForm | None:
    """A product with a constant, as a broadcast product and then a sum."""
    if a.slots and b.slots:
        return None
    labels = [*op.out, *(label for label in op.left if label not in op.out)]
    lengths = dict(zip(op.left + op.right, a.offset.shape + b.offset.shape))
    if math.prod(lengths[label] for label in labels[len(op.out) :]) > MAX_SUMMANDS:
        return None

    def spread(form: AffineForm, own: Sequence[int]) -> AffineForm:
        order = sorted(range(len(own)), key=lambda axis: labels.index(own[axis]))
        key = tuple(slice(None) if label in own else None for label in labels)
        return form.moved(lambda x: x.transpose(order)[key]).broadcast([lengths[i] for i in labels])

    a, b = spread(a, op.left), spread(b, op.right)
    product = a.times(b.offset) if a.slots else b.times(a.offset)
    return _sum_over(product, range(len(op.out), len(labels)))
