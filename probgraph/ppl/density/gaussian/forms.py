"""A node as a sparse linear function of a vector x, whose coefficients may be unknown.

Each coefficient is a number times a *monomial*: a product of entries of nodes that do not read x,
or of their reciprocals. So η = sd * z[group] + X @ b is Z u, where Z is a constant sparse matrix,
and each entry of u is a monomial times an entry of x. Z' Z can then be computed once, on the host.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import FLOAT
from probgraph.core.primitives.shapes import BroadcastTo

FEW = 16  # monomials
OFFSET = -1  # the entry of x that stands for the number 1


class Form(NamedTuple):
    """matrix @ u, for the flat entries of a node, where u[k] = x[columns[k]] monomials[k].

    Attributes:
        monomials: (k, factor): the numbers of some atoms, negated for reciprocals, or 0 for none.
    """

    matrix: sparse.csr_array
    columns: np.ndarray
    monomials: np.ndarray

    @classmethod
    def of(
        cls,
        rows: np.ndarray,
        size: int,
        weights: np.ndarray,
        columns: np.ndarray,
        monomials: np.ndarray,
    ) -> Form:
        """The form of `size` entries with a term for each of `rows`, in which like terms merge."""
        keys, codes = distinct_rows(np.column_stack([columns, np.sort(monomials)]))
        matrix = sparse.csr_array((weights, (rows, codes)), (size, len(keys)))
        return cls(matrix, keys[:, 0], _without_padding(keys[:, 1:]))._compact()

    def select(self, is_kept: np.ndarray) -> Form:
        """With only some entries of u."""
        return Form(self.matrix[:, is_kept], self.columns[is_kept], self.monomials[is_kept])

    def varying(self) -> Form:
        """Its terms that read x."""
        return self.select(self.columns != OFFSET)

    def offset(self) -> Form:
        return self.select(self.columns == OFFSET)

    def take(self, rows: np.ndarray) -> Form:
        return self._replace(matrix=self.matrix[np.ravel(rows)])._compact()

    def mix(self, matrix: sparse.csr_array) -> Form:
        """`matrix` times the form. A row that it does not read may hold NaN."""
        return self._replace(matrix=sparse.csr_array(matrix @ self.matrix))._compact()

    def times(self, weights: np.ndarray, monomials: np.ndarray | None = None) -> Form:
        """Each row times a weight and a monomial of its own."""
        terms = self.matrix.tocoo()
        values, size = terms.data * weights[terms.row], terms.shape[0]
        if monomials is None or (monomials == monomials[:1]).all():
            matrix = sparse.csr_array(
                (values, self.matrix.indices, self.matrix.indptr), terms.shape
            )
            shared = np.zeros((1, 0), int) if monomials is None or not size else monomials[:1]
            joined = np.hstack([self.monomials, shared.repeat(len(self.columns), 0)])
            return Form(matrix, self.columns, joined)._compact()
        joined = np.hstack([self.monomials[terms.col], monomials[terms.row]])
        return Form.of(terms.row, size, values, self.columns[terms.col], joined)

    def widths(self) -> np.ndarray:
        """The number of terms in each row."""
        return np.diff(self.matrix.indptr).astype(int)

    def _compact(self) -> Form:
        matrix = self.matrix
        if not matrix.data.all():
            (matrix := matrix.copy()).eliminate_zeros()
        form = self._replace(matrix=matrix)
        is_used = np.bincount(matrix.indices, minlength=len(self.columns)) > 0
        return form if is_used.all() else form.select(is_used)


def add_forms(forms: Sequence[Form]) -> Form:
    """The sum of forms with equally many rows."""
    return _merged(sparse.hstack([x.matrix for x in forms], "csr"), forms)


def stack_forms(forms: Sequence[Form]) -> Form:
    """The rows of each form in turn."""
    return _merged(sparse.block_diag([x.matrix for x in forms], "csr"), forms)


def _merged(matrix: sparse.csr_array, forms: Sequence[Form]) -> Form:
    columns = np.concatenate([x.columns for x in forms])
    each = np.arange(len(columns))
    merge = Form.of(
        each, len(each), np.ones(len(each)), columns, stack_monomials([x.monomials for x in forms])
    )
    return merge.mix(matrix)


def stack_monomials(parts: Sequence[np.ndarray]) -> np.ndarray:
    width = max(x.shape[1] for x in parts)
    return np.vstack([np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x in parts])


class Atoms:
    """Numbers, from 1 on, for the entries of the nodes that monomials are made of."""

    def __init__(self) -> None:
        self._starts: dict[Node, int] = {}
        self._count = 1

    def numbers(self, node: Node) -> np.ndarray:
        if node not in self._starts:
            self._starts[node], self._count = self._count, self._count + node.size
        return self._starts[node] + np.arange(node.size)

    def numbers_of_readers(self, readers: set[Node]) -> np.ndarray:
        """The numbers of all the atoms that are entries of these nodes."""
        return np.concatenate([[-1], *(self.numbers(x) for x in self._starts if x in readers)])

    @property
    def nodes(self) -> list[Node]:
        return list(self._starts)

    def graph(self, monomials: np.ndarray) -> Node:
        """A vector of their values. A false condition gives 0, even beside a NaN."""
        monomials, codes = distinct_rows(np.sort(monomials))
        nodes, starts = self.nodes, np.array([*self._starts.values()], int)
        owners = np.searchsorted(starts, np.abs(monomials), "right") * np.sign(monomials)
        is_uniform = len(monomials) > FEW and (owners == owners[0]).all()
        if is_uniform and all(nodes[abs(k) - 1].dtype == FLOAT for k in owners[0]):
            # Each factor is then read from one node, mostly as a whole, with no gather.
            product = pg.ones(len(monomials))
            for k, numbers in ((k, x) for k, x in zip(owners[0], monomials.T) if k):
                factor = take(pg.ravel(nodes[abs(k) - 1]), np.abs(numbers) - starts[abs(k) - 1])
                product = product * factor if k > 0 else product / factor
            return take(product, codes)
        used, places = np.unique(monomials, return_inverse=True)
        places, pieces, is_mask = places.reshape(monomials.shape), [], np.zeros(len(used), bool)
        for node, start in list(self._starts.items())[::-1]:
            entries = -used[(-used >= start) & (-used < start + node.size)] - start
            pieces += [1 / take(pg.ravel(node), entries)] * bool(len(entries))
        pieces += [pg.ones(1)] * (0 in used)
        for node, start in self._starts.items():
            if (is_own := (used >= start) & (used < start + node.size)).any():
                pieces.append(pg.astype(take(pg.ravel(node), used[is_own] - start), "float64"))
                is_mask[is_own] = node.dtype == bool
        if not pieces:
            return pg.ones(len(codes))
        factors = [take(pg.concatenate(pieces), column) for column in places.T]
        product = functools.reduce(pg.multiply, factors)
        for factor, column in zip(factors, places.T):
            if is_mask[column].any():
                product = pg.where(is_mask[column] & (factor == 0), 0, product)
        return take(product, codes)


def distinct_rows(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of a matrix of integers, sorted, and which of them each row is."""
    codes, count = np.zeros(len(keys), int), 1
    for column in keys.T if len(keys) else ():
        low, span = column.min(), int(np.ptp(column)) + 1
        if count * span >= 2**62:
            codes, count = np.unique(codes, return_inverse=True)[1], len(keys)
        codes, count = codes * span + (column - low), count * span
    _, first, codes = np.unique(codes, return_index=True, return_inverse=True)
    return keys[first], codes


def _without_padding(monomials: np.ndarray) -> np.ndarray:
    packed = np.take_along_axis(monomials, np.argsort(monomials == 0, 1, stable=True), 1)
    return packed[:, packed.any(axis=0)]


def pairs_within(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All places e ≤ f at which a sorted vector has equal values."""
    places = np.arange(len(groups))
    counts = np.searchsorted(groups, groups, "right") - places
    first = places.repeat(counts)
    return first, first + np.arange(len(first)) - (np.cumsum(counts) - counts).repeat(counts)


def take(x: Node, places: np.ndarray) -> Node:
    """x[..., places], with no gather if they are a run, or all the same."""
    if isinstance(x.op, BroadcastTo) and x.inputs[0].size == 1:
        return pg.broadcast_to(x.inputs[0], (*x.shape[:-1], len(places)))
    first, count = int(places[0]) if len(places) else 0, len(places)
    if np.array_equal(places, first + np.arange(count)):
        return x if count == x.shape[-1] else x[..., first : first + count]
    if (places == first).all():
        return pg.broadcast_to(x[..., first : first + 1], (*x.shape[:-1], count))
    return x[..., places]


def scatter(values: Node, places: np.ndarray, size: int) -> Node:
    """A vector of `size` entries, to which each value is added at its place."""
    return add_at(pg.zeros(size), places, values)


def add_at(total: Node, places: np.ndarray, values: Node) -> Node:
    """total[places] += values, with no scatter if the places are a run, or all the same."""
    if not len(places):
        return total
    if (places == (first := int(places[0]))).all():
        places, values = places[:1], values.sum(0, keepdims=True)
    if np.array_equal(places, first + np.arange(len(places))):
        return total + pg.pad(
            values, [(first, len(total) - first - len(places)), *[(0, 0)] * (total.ndim - 1)]
        )
    return total.at[places].add(values)
