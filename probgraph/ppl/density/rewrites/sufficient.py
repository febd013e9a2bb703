"""Sufficient statistics: sums over many rows, at the cost of a few.

Rows that are the same function of the latents are computed once, and weighted by their count.

For residuals r = X θ - y and [X y] = Q R, |r|² = |R (θ, -1)|², however many rows X has. Unlike
the normal equations, this loses nothing when the predictors are nearly collinear or far from zero.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value, substitute
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.elementwise import divide
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.ppl.density.rewrites.affine import AffineForm, LinearTerm, affine_form

GATHER_COST = 8  # of reading a group effect and adding to its gradient, in multiply-adds
# One factorisation may take this many multiply-adds, or else as many as this many gradients.
MAX_WORK, MAX_GRADIENTS = 2e10, 4000
MAX_SWEEPS = 100  # over all the rows, by Gram-Schmidt
BLOCK_ROWS = 8192


class RowGroups(NamedTuple):
    """Rows sorted into groups.

    Attributes:
        of_row: Each row's group, numbered in the order of the keys.
        members: A row of each group.
    """

    of_row: np.ndarray
    members: np.ndarray


def group_rows(keys: Iterable[np.ndarray], count: int, max_groups: float) -> RowGroups | None:
    """The rows that agree in every key, or None once there are more than `max_groups`."""
    groups = RowGroups(np.zeros(count, int), np.zeros(1, int))
    for key in keys:
        if np.array_equal(key, key[groups.members][groups.of_row]):
            continue
        distinct, codes = np.unique(key, return_inverse=True)
        if len(distinct) > max_groups:
            return None
        _, members, of_row = np.unique(groups.of_row * len(distinct) + codes, True, True)
        if len(members) > max_groups:
            return None
        groups = RowGroups(of_row, members)
    return groups


def padded_size(count: int) -> int:
    """The least of 1, 2, ..., 8, 10, 12, 14, 16, 20, 24, ... that holds `count`.

    With groups padded to this number, new data with about as many reuse the compiled kernel.
    """
    step = 2 ** max(count.bit_length() - 3, 0)
    return -(-count // step) * step


class EntrywiseArray(NamedTuple):
    """Some entries of an array, as an entrywise function of affine forms.

    Attributes:
        places: Their positions in the flat array.
        forms: The operands that have axes, each with a row for each place.
        scalars: The other operands.
    """

    node: Node
    places: np.ndarray
    forms: dict[Node, AffineForm]
    scalars: list[Node]

    @classmethod
    def of(cls, node: Node, places: np.ndarray) -> EntrywiseArray | None:
        def is_operand(x: Node) -> bool:
            is_entrywise = isinstance(x.op, Elementwise | Cast) and x.shape == node.shape
            return x.is_constant or not is_entrywise

        operands = [*filter(is_operand, toposort([node], stop=is_operand))]
        forms = {}
        for x in filter(lambda x: x.ndim, operands):
            form = affine_form(x, node.size // 2)
            if form is None or (rows := form.broadcast(node.shape).rows(places)) is None:
                return None
            forms[x] = rows
        return cls(node, places, forms, [x for x in operands if not x.ndim])

    def keys(self) -> Iterator[np.ndarray]:
        """Rows that agree in all of these are the same function of the latents."""
        for offset, terms in self.forms.values():
            yield offset
            yield from (key for term in terms for key in term[1:])

    def graph(self, rows: np.ndarray) -> Node:
        """A vector of those rows alone."""
        shorter = {x: self._operand(x, rows) for x in self.forms}
        # A scalar stays as it is, even if it is a sum over one of the arrays.
        return substitute([self.node], {x: x for x in self.scalars} | shorter)[0]

    def _operand(self, x: Node, rows: np.ndarray) -> Node:
        if (value := known_value(x)) is not None:  # its own values, which need not be floats
            return pg.constant(np.broadcast_to(value, self.node.shape).ravel()[self.places[rows]])
        return pg.astype(self.forms[x].rearrange(lambda array: array[rows]).graph(), x.dtype)


def distinct_entries(node: Node, weights: np.ndarray) -> tuple[Node, np.ndarray] | None:
    """A shorter vector and its weights, with the same weighted sum. Weights of zero are dropped."""
    weights = np.broadcast_to(weights, node.shape).ravel()
    live = np.flatnonzero(weights)
    if not len(live) or (entries := EntrywiseArray.of(node, live)) is None:
        return None
    if (groups := group_rows(entries.keys(), len(live), node.size / 2)) is None:
        return None
    # The padding repeats groups, and shares their weight.
    kept = np.arange(padded_size(len(groups.members))) % len(groups.members)
    totals = np.bincount(groups.of_row, weights[live]) / np.bincount(kept)
    return entries.graph(groups.members[kept]), totals[kept]


def sum_of_squares(residual: Node, weights: np.ndarray) -> Node | None:
    """sum(weights * residual²), at a cost that does not grow with the rows, if that is cheaper."""
    weights = np.broadcast_to(weights, residual.shape)
    if (form := _weighted_rows(residual, weights)) is None:
        return _with_unknown_scales(residual, weights) if residual.op is divide else None
    parts = _within_groups(form) or [form]
    width = sum(len(columns) for columns in _columns(parts).values()) + 1
    rows = sum(len(part.offset) for part in parts)
    cost = _cost(parts)
    if width**2 < cost and rows * width**2 < max(MAX_WORK, MAX_GRADIENTS * cost):
        parts = [_triangular(parts)]
    if _cost(parts) > _cost([form]) / 2:
        return None
    return pg.sum(pg.stack([pg.sum(pg.square(part.graph())) for part in parts]))


def _weighted_rows(node: Node, weights: np.ndarray) -> AffineForm | None:
    """sqrt(weights) * node, where that has any weight, if it is affine and finite."""
    largest = weights.size // 2
    if (form := affine_form(node, largest, deep=True) or affine_form(node, largest)) is not None:
        form = form.broadcast(weights.shape).times(np.sqrt(weights)).rows(np.flatnonzero(weights))
    return form if form is not None and np.isfinite(form.offset).all() else None


def _with_unknown_scales(ratio: Node, weights: np.ndarray) -> Node | None:
    """sum(weights * (error / scale)²), by a triangle for each set of rows that share a scale."""
    error, scale = ratio.inputs
    scales = EntrywiseArray.of(pg.broadcast_to(scale, weights.shape), np.flatnonzero(weights))
    if scales is None or (form := _weighted_rows(error, weights)) is None:
        return None
    count, sweeps = len(form.offset), len(form.terms)
    keys = itertools.chain(scales.keys(), (term.columns for term in form.terms))
    if sweeps > MAX_SWEEPS or (groups := group_rows(keys, count, count / 2 / (sweeps + 1))) is None:
        return None
    members = np.resize(groups.members, padded_size(len(groups.members)))
    parts, rest = _gram_schmidt(form, sweeps, groups, members)
    parts.append(AffineForm(np.sqrt(np.bincount(groups.of_row, rest.offset**2, len(members))), []))
    if _cost(parts) > _cost([form]) / 2:
        return None
    return pg.sum(pg.square(pg.stack([part.graph() for part in parts]) / scales.graph(members)))


def _cost(parts: list[AffineForm]) -> int:
    return sum(
        len(offset) * (1 + sum(1 if term.is_dense else GATHER_COST for term in terms))
        for offset, terms in parts
    )


def _columns(parts: list[AffineForm]) -> dict[Node, np.ndarray]:
    """The entries of each source that are read."""
    found: dict[Node, np.ndarray] = {}
    for source, columns, _ in (term for part in parts for term in part.terms):
        found[source] = np.union1d(found.get(source, columns[:1]), columns)
    return found


def _triangular(parts: list[AffineForm]) -> AffineForm:
    """One dense form with a row for each column, built up a block of rows at a time."""
    columns = _columns(parts)
    starts = dict(zip(columns, np.cumsum([0, *map(len, columns.values())])))
    width = sum(map(len, columns.values())) + 1
    factor = np.zeros((width, width))
    for part in parts:
        for first in range(0, len(part.offset), BLOCK_ROWS):
            rows = slice(first, first + BLOCK_ROWS)
            block = np.zeros((len(part.offset[rows]), width))
            block[:, -1] = part.offset[rows]
            for source, read, weights in part.terms:
                places = starts[source] + np.searchsorted(columns[source], read[rows])
                block[np.arange(len(block)), places] += weights[rows]
            factor = np.asarray(np.linalg.qr(np.vstack([factor, block]), mode="r"))
    entries = [(source, column) for source, read in columns.items() for column in read]
    terms = [LinearTerm(x, np.full(width, i), factor[:, j]) for j, (x, i) in enumerate(entries)]
    return AffineForm(factor[:, -1], terms)


def _within_groups(form: AffineForm) -> list[AffineForm] | None:
    """A row for each group and group effect, and a triangle for what is left of the predictors.

    This keeps the sparsity that one triangle over a thousand group effects would lose.
    """
    sparse = [term for term in form.terms if not term.is_dense]
    dense = [term for term in form.terms if term.is_dense]
    count = len(form.offset)
    if not 0 < len(sparse) <= MAX_SWEEPS:
        return None
    groups = group_rows((term.columns for term in sparse), count, count / 2 / len(sparse))
    if groups is None:
        return None
    # With one group for each effect, as is usual, the effects are read with no gather at all.
    size = len(groups.members)
    members = np.resize(
        groups.members, size if size == sparse[0].source.size else padded_size(size)
    )
    parts, rest = _gram_schmidt(
        AffineForm(form.offset, sparse + dense), len(sparse), groups, members
    )
    return [*parts, _triangular([rest])]


def _gram_schmidt(
    form: AffineForm, sweeps: int, groups: RowGroups, members: np.ndarray
) -> tuple[list[AffineForm], AffineForm]:
    """Modified Gram-Schmidt on the first `sweeps` terms, within all the groups at once.

    Returns each term's row of the groups' triangles, and what is left of the other terms.
    `members` may be padded, and the padding gets weights of zero.
    """
    left = [term.weights for term in form.terms] + [form.offset]
    parts = []
    for first in range(sweeps):
        norms = np.sqrt(np.bincount(groups.of_row, left[0] ** 2))[groups.of_row]
        unit = np.divide(left[0], norms, out=np.zeros(len(norms)), where=norms > 0)
        along = [np.bincount(groups.of_row, unit * x, len(members)) for x in left]
        terms = [
            LinearTerm(s.source, s.columns[members], w) for s, w in zip(form.terms[first:], along)
        ]
        parts.append(AffineForm(along[-1], terms))
        left = [x - unit * share[groups.of_row] for x, share in zip(left[1:], along[1:])]
    terms = [term._replace(weights=w) for term, w in zip(form.terms[sweeps:], left)]
    return parts, AffineForm(left[-1], terms)
