"""A large array as an affine function of small ones, however the user spelled it."""

from __future__ import annotations

import functools
import itertools
import math
import operator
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

MAX_TERMS = 2048
SMALL_SOURCE = 128
# The coefficients that a form may hold: this many, or else this many times the size of its data.
MAX_ENTRIES, MAX_GROWTH = 2**25, 8
UNREAD = -1  # the column of an entry that takes nothing from the source, not even a NaN


class LinearTerm(NamedTuple):
    """weights * ravel(source)[columns]. Both arrays have the shape of the whole form."""

    source: Node
    columns: np.ndarray
    weights: np.ndarray

    @property
    def is_dense(self) -> bool:
        """Whether every entry reads the same column, as for a predictor, unlike a group effect."""
        return bool((self.columns == self.columns.flat[0]).all())


class AffineForm(NamedTuple):
    """offset + the sum of the terms."""

    offset: np.ndarray
    terms: list[LinearTerm]

    @classmethod
    def of(cls, source: Node) -> AffineForm:
        if (value := known_value(source)) is not None:
            return cls(value.astype(float), [])
        columns = np.arange(source.size).reshape(source.shape)
        return cls(np.zeros(source.shape), [LinearTerm(source, columns, np.ones(source.shape))])

    def rearrange(self, move: Callable[[np.ndarray], np.ndarray]) -> AffineForm:
        """The form with its entries rearranged."""
        terms = [LinearTerm(source, move(columns), move(w)) for source, columns, w in self.terms]
        return AffineForm(move(self.offset), terms)

    def broadcast(self, shape: Sequence[int]) -> AffineForm:
        return self.rearrange(lambda x: np.broadcast_to(x, shape))

    def times(self, factor: np.ndarray | float) -> AffineForm:
        terms = [term._replace(weights=term.weights * factor) for term in self.terms]
        return AffineForm(self.offset * factor, terms)

    def rows(self, places: np.ndarray) -> AffineForm | None:
        """The entries at some flat places, with no column left `UNREAD`.

        None if infinite data have spoilt a coefficient, as in b log(dose) with a dose of zero.
        """
        offset, terms = self.rearrange(lambda array: array.ravel()[places])
        terms = [_fill_unread(term) for term in terms if term.columns.max(initial=UNREAD) != UNREAD]
        if terms and (np.isnan(offset).any() or not all(np.isfinite(w).all() for *_, w in terms)):
            return None
        return AffineForm(offset, _without_unread_entries(terms))

    def graph(self) -> Node:
        """A form from `rows` as a node: a matrix product, and a gather from each sparse source."""
        dense: list[LinearTerm] = []
        sparse: dict[Node, list[LinearTerm]] = {}
        for term in self.terms:
            (dense if term.is_dense else sparse.setdefault(term.source, [])).append(term)
        pieces = [pg.constant(self.offset)] * bool(self.offset.any() or not self.terms)
        pieces += map(_sparse_graph, sparse.values())
        if dense:
            pieces.append(np.column_stack([term.weights for term in dense]) @ _dense_entries(dense))
        return functools.reduce(add, pieces)


def _fill_unread(term: LinearTerm) -> LinearTerm:
    source, columns, weights = term
    if (unread := columns == UNREAD).any():
        return LinearTerm(
            source, np.where(unread, columns.max(), columns), np.where(unread, 0, weights)
        )
    return term


def _without_unread_entries(terms: list[LinearTerm]) -> list[LinearTerm]:
    """Mask what no row reads of a computed source, whose gradient might be zero times NaN."""
    read: dict[Node, np.ndarray] = {}
    for source, columns, _ in terms:
        if source.inputs:
            read.setdefault(source, np.zeros(source.size, bool))[columns] = True
    safe = {x: pg.where(mask.reshape(x.shape), x, 0) for x, mask in read.items() if not mask.all()}
    return [term._replace(source=safe.get(term.source, term.source)) for term in terms]


def _sparse_graph(terms: Sequence[LinearTerm]) -> Node:
    """The sum of terms that have one source."""
    (source, *others), columns, weights = zip(*terms)
    entries = pg.ravel(source)
    if others:
        return pg.sum(np.stack(weights) * entries[np.stack(columns)], 0)
    is_whole = np.array_equal(columns[0], np.arange(source.size))
    return weights[0] * (entries if is_whole else entries[columns[0]])


def _dense_entries(terms: Sequence[LinearTerm]) -> Node:
    """The one entry that each dense term reads. Neighbours in one source are read as a slice."""
    runs: list[tuple[Node, range]] = []
    for source, columns, _ in terms:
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
        if _extent(x) * sum(len(form.terms) for form in operands) > budget:
            return None
        if (form := _combine(x, operands)) is None or len(form.terms) > MAX_TERMS:
            return None
        forms[x] = form
    return forms[node]


def _may_be_affine(x: Node) -> bool:
    moves = isinstance(x.op, Index | Reshape | Transpose | BroadcastTo | Concatenate)
    sums = isinstance(x.op, Contract | Sum) or x.op in (add, subtract, negative)
    return x.dtype.kind == "f" and (moves or sums or x.op in (multiply, divide, SELECT))


def _extent(x: Node) -> int:
    """The entries of a node, or for a product those of its products before they are summed."""
    if not isinstance(x.op, Contract):
        return x.size
    a, b = x.inputs
    return math.prod(dict(zip(x.op.left + x.op.right, a.shape + b.shape)).values())


def _combine(node: Node, forms: list[AffineForm]) -> AffineForm | None:
    op, first = node.op, forms[0]
    if isinstance(op, Index | Reshape | Transpose | BroadcastTo):
        operands = [known_value(x) for x in node.inputs[1:]]
        return first.rearrange(lambda x: op.evaluate(node, x, *operands))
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
    orders = [(a, b, node.inputs[1]), (b, a, node.inputs[0])]
    for form, other, factor in orders if op is multiply else orders[:1]:
        if not other.terms:
            return form.times(other.offset if op is multiply else 1 / other.offset)
        if factor.size == 1 and (form.terms or op is divide):
            return _scale(form, pg.reshape(factor if op is multiply else 1 / factor, ()))
    return None


def _total(forms: Sequence[AffineForm]) -> AffineForm:
    """The sum of forms of one shape, in which dense terms that read the same entry are one."""
    terms: dict[object, LinearTerm] = {}
    for term in (term for form in forms for term in form.terms):
        key = (id(term.source), term.columns.flat[0]) if term.is_dense else len(terms)
        if key == (id(term.source), UNREAD):
            continue
        if key in terms:
            term = term._replace(weights=term.weights + terms[key].weights)
        terms[key] = term
    return AffineForm(
        functools.reduce(np.add, (form.offset for form in forms)), list(terms.values())
    )


def _mask(form: AffineForm, live: np.ndarray) -> AffineForm:
    terms = [term._replace(columns=np.where(live, term.columns, UNREAD)) for term in form.terms]
    return AffineForm(np.where(live, form.offset, 0), terms)


def _concatenate(forms: Sequence[AffineForm], axis: int) -> AffineForm:
    offset = np.concatenate([form.offset for form in forms], axis)
    ends = [0, *itertools.accumulate(form.offset.shape[axis] for form in forms)]
    terms = []
    for form, start, stop in zip(forms, ends, ends[1:]):
        padding = [(start, ends[-1] - stop) if i == axis else (0, 0) for i in range(offset.ndim)]
        terms += [
            LinearTerm(
                source, np.pad(columns, padding, constant_values=UNREAD), np.pad(weights, padding)
            )
            for source, columns, weights in form.terms
        ]
    return AffineForm(offset, terms)


def _scale(form: AffineForm, scalar: Node) -> AffineForm:
    terms = [term._replace(source=term.source * scalar) for term in form.terms]
    if form.offset.any():
        terms.append(LinearTerm(scalar, np.zeros(form.offset.shape, int), form.offset))
    return AffineForm(np.zeros(form.offset.shape), terms)


def _sum_over(form: AffineForm, axes: Sequence[int]) -> AffineForm | None:
    lengths = [form.offset.shape[axis] for axis in axes]
    if not 0 < math.prod(lengths) * len(form.terms) <= MAX_TERMS:
        return None
    form = form.rearrange(lambda x: np.moveaxis(x, axes, range(len(axes))))
    return _total([form.rearrange(operator.itemgetter(i)) for i in np.ndindex(*lengths)])


def _contract(op: Contract, a: AffineForm, b: AffineForm) -> AffineForm | None:
    """A product with a constant, as a broadcast product and then a sum."""
    if a.terms and b.terms:
        return None
    labels = [*op.out, *(label for label in op.left if label not in op.out)]
    lengths = dict(zip(op.left + op.right, a.offset.shape + b.offset.shape))
    if math.prod(lengths[label] for label in labels[len(op.out) :]) > MAX_TERMS:
        return None

    def spread(form: AffineForm, subscripts: Sequence[int]) -> AffineForm:
        order = sorted(range(len(subscripts)), key=lambda axis: labels.index(subscripts[axis]))
        key = tuple(slice(None) if label in subscripts else None for label in labels)
        return form.rearrange(lambda x: x.transpose(order)[key]).broadcast(
            [lengths[i] for i in labels]
        )

    a, b = spread(a, op.left), spread(b, op.right)
    product = a.times(b.offset) if a.terms else b.times(a.offset)
    return _sum_over(product, range(len(op.out), len(labels)))
