"""The precision A and the vector c of a log density that is c' x - x' A x / 2, plus a constant."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.ppl.density.gaussian import costs
from probgraph.ppl.density.gaussian.costs import Allowance, TooCostlyError
from probgraph.ppl.density.gaussian.degrees import Degrees, products_in
from probgraph.ppl.density.gaussian.factors import Entries
from probgraph.ppl.density.gaussian.forms import (
    OFFSET,
    Atoms,
    Form,
    distinct_rows,
    scatter,
    stack_monomials,
)
from probgraph.ppl.density.gaussian.linearise import WIDE_ROW, Lineariser, factors_of

MAX_PAIRS = 2e9  # of terms in a row, over all rows, that are multiplied once on the host
TOO_DENSE = "its precision matrix has too many entries"


class Coefficients(NamedTuple):
    """The polynomial sum of values[k] monomials[k] x[i[k]] x[j[k]], in which j may be `OFFSET`."""

    i: np.ndarray
    j: np.ndarray
    monomials: np.ndarray
    values: np.ndarray

    @classmethod
    def of_pairs(cls, a: Form, b: Form, pairs: sparse.coo_array) -> Coefficients:
        """Those of u' `pairs` v, where u and v are the terms of two forms."""
        ends = a.columns[pairs.row], b.columns[pairs.col]
        monomials = np.hstack([a.monomials[pairs.row], b.monomials[pairs.col]])
        return cls(np.maximum(*ends), np.minimum(*ends), monomials, pairs.data)

    @classmethod
    def join(cls, parts: Sequence[Coefficients]) -> Coefficients:
        i, j, monomials, values = zip(*parts)
        return cls(
            np.concatenate(i), np.concatenate(j), stack_monomials(monomials), np.concatenate(values)
        )


class Layout:
    """The distinct terms of some `Coefficients`, in runs that share a monomial.

    A run is then a product with one number, and its derivative a sum, with no gather or scatter.

    Attributes:
        size: The length of a vector of their values, padding included.
    """

    def __init__(self, terms: Coefficients) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray, int]] = []
        self._places, self.size = np.zeros(len(terms.i), int), 0
        for chosen in terms.j != OFFSET, terms.j == OFFSET:
            monomials, codes = distinct_rows(np.sort(terms.monomials[chosen]))
            keys, of_term = distinct_rows(
                np.column_stack([codes, terms.j[chosen], terms.i[chosen]])
            )
            counts = np.bincount(keys[:, 0])
            width = min(
                (1, 4, 16, 64), key=lambda w: (-(-counts // w)).sum() * (w + 2 * (w > 1) + 2)
            )
            runs = -(-counts // width)
            gaps = np.cumsum(runs * width - counts) - (runs * width - counts)
            places = np.arange(len(keys)) + gaps.repeat(counts)
            # The padding repeats the last term before it, with a value of zero.
            padded = keys[np.searchsorted(places, np.arange(runs.sum() * width), "right") - 1]
            self._parts.append((padded[:, 2], padded[:, 1], monomials.repeat(runs, 0), width))
            self._places[chosen] = self.size + places[of_term]
            self.size += len(padded)

    def pack(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._places, values, self.size)

    def precision_values(self, values: np.ndarray) -> np.ndarray:
        """The values of the polynomial's terms, packed as the entries of A and c."""
        i, j = (np.concatenate(side) for side in zip(*(part[:2] for part in self._parts)))
        return self.pack(values) * np.where(j == OFFSET, 1, np.where(i == j, -2, -1))

    def graphs(
        self, packed: Node, atoms: Atoms, size: int, factor: Node | float = 1.0
    ) -> tuple[Entries, Node]:
        """A and c, given their `precision_values`."""
        found = []
        for values, (_, _, monomials, width) in zip(
            pg.split(packed, [len(self._parts[0][0])]), self._parts
        ):
            scales = factor * atoms.graph(monomials)
            found.append(pg.ravel(values.reshape(len(monomials), width) * scales[:, None]))
        return Entries(*self._parts[0][:2], found[0]), scatter(found[1], self._parts[1][0], size)


class Quadratic:
    """The Gaussian terms of a density, as functions of the atoms.

    Attributes:
        entries: Those of A, but for the `wide_rows`.
        wide_rows: Matrices U with few rows and a column for each entry of x. A has U' U too.
        linear: Vectors that add up to c.
        links_entries: Whether some square reads two entries of x, as a smoothing prior does.
    """

    def __init__(
        self,
        terms: Sequence[Node],
        starts: Mapping[Node, int],
        degrees: Degrees,
        atoms: Atoms,
        allowance: Allowance,
    ) -> None:
        self.entries: list[Entries] = []
        self.wide_rows: list[Node] = []
        self.linear: list[Node] = []
        self._atoms, self._allowance = atoms, allowance
        self._size = size = sum(x.size for x in starts)
        # The terms are linear in x and in the products of affine nodes, which follow x as sources.
        products = products_in(terms, degrees)
        ends = [*itertools.accumulate((x.size for x in products), initial=size)]
        total = functools.reduce(pg.add, map(pg.sum, terms))
        weights = Lineariser({**starts, **dict(zip(products, ends))}, atoms, offsets=False)(total)
        own = weights.select(weights.columns < size)
        found = [
            Coefficients(
                own.columns,
                np.full_like(own.columns, OFFSET),
                own.monomials,
                own.matrix.toarray()[0],
            )
        ]
        linearise = Lineariser(starts, atoms)
        for product, start, stop in zip(products, ends, ends[1:]):
            own = weights.select((start <= weights.columns) & (weights.columns < stop))
            a, b, (in_a, in_b, targets) = factors_of(product)
            each = np.arange(len(own.columns))
            by_entry = sparse.csr_array(
                (own.matrix.toarray()[0], (own.columns - start, each)), (product.size, len(each))
            )
            used = by_entry[targets].tocoo()
            left = linearise(a).take(in_a[used.row])
            right = (
                left
                if b is a and in_a.shape == in_b.shape and (in_a == in_b).all()
                else linearise(b).take(in_b[used.row])
            )
            found += self._add_products(left, right, used.data, own.monomials[used.col])
        coefficients = Coefficients.join(found)
        layout = Layout(coefficients)
        allowance.spend(costs.LOOKUP * layout.size, TOO_DENSE)
        entries, linear = layout.graphs(
            pg.constant(layout.precision_values(coefficients.values)), atoms, size
        )
        self.entries.append(entries)
        self.linear.append(linear)

    def _add_products(
        self, a: Form, b: Form, weights: np.ndarray, monomials: np.ndarray
    ) -> list[Coefficients]:
        """Take in the sum over rows of weights * monomials * a * b, or return its coefficients."""
        widths = entries_read(a)
        is_wide = (widths > WIDE_ROW) & (weights < 0)
        if a is b and 0 < is_wide.sum() < widths.max() / 2:
            rows = np.flatnonzero(is_wide)
            self._add_wide_rows(a.take(rows), weights[rows] * self._atoms.graph(monomials[rows]))
            rows = np.flatnonzero(~is_wide)
            a = b = a.take(rows)
            weights, monomials = weights[rows], monomials[rows]
        weighted, read = a.times(weights, monomials), np.unique(a.columns[a.columns != OFFSET])
        pairs = min(float(weighted.widths() @ b.widths()), len(weighted.columns) * len(b.columns))
        if len(weighted.columns) > a.matrix.nnz / 2:  # no two rows share their cross-products
            pairs = float(weighted.widths() @ b.widths())
        dense_cost = (
            costs.MULTIPLY_ADD * len(weights) * len(read) ** 2 + 2 * costs.LOOKUP * a.matrix.nnz
        )
        if a is b and dense_cost + costs.LOOKUP * len(read) ** 2 < costs.LOOKUP * pairs / 2:
            self._allowance.spend(dense_cost, TOO_DENSE)
            self._add_dense_rows(a, weights * self._atoms.graph(monomials), read)
            return []
        return products_of(weighted, b, self._allowance)

    def _add_wide_rows(self, form: Form, weights: Node) -> None:
        count = len(weights)
        self._allowance.spend(
            self._size * count * (costs.MULTIPLY_ADD * count + 4 * costs.LOOKUP), TOO_DENSE
        )
        matrix, offsets = self._dense(form, np.arange(self._size))
        self.wide_rows.append(pg.sqrt(-2 * weights)[:, None] * matrix)
        self.linear.append((2 * weights * offsets) @ matrix)

    def _add_dense_rows(self, form: Form, weights: Node, read: np.ndarray) -> None:
        matrix, offsets = self._dense(form, read)
        i, j = np.triu_indices(len(read))
        self.entries.append(Entries(read[i], read[j], ((-2 * weights * matrix.T) @ matrix)[i, j]))
        self.linear.append(scatter((2 * weights * offsets) @ matrix, read, self._size))

    def _dense(self, form: Form, read: np.ndarray) -> tuple[Node, Node]:
        """The form's matrix for some entries of x, and its offset."""
        count, found = form.matrix.shape[0], []
        for own, columns in (
            (form.select(form.columns != OFFSET), read),
            (form.select(form.columns == OFFSET), np.array([OFFSET])),
        ):
            scales, terms = self._atoms.graph(own.monomials), own.matrix.tocoo()
            if np.array_equal(own.columns, columns):
                found.append(own.matrix.toarray() * scales)
            else:
                places = terms.row.astype(int) * len(columns) + np.searchsorted(
                    columns, own.columns[terms.col]
                )
                found.append(
                    scatter(terms.data * scales[terms.col], places, count * len(columns)).reshape(
                        count, -1
                    )
                )
        return found[0], found[1][:, 0]


def entries_read(form: Form) -> np.ndarray:
    """How many terms of each row read x."""
    return form.select(form.columns != OFFSET).widths()


def products_of(a: Form, b: Form, allowance: Allowance) -> list[Coefficients]:
    """The terms of the sum over rows of a * b that read x."""
    found = []
    for left, right in (
        (a.select(a.columns != OFFSET), b),
        (a.select(a.columns == OFFSET), b.select(b.columns != OFFSET)),
    ):
        require_affordable(left, right, allowance)
        found.append(
            Coefficients.of_pairs(left, right, cross_products(left.matrix, right.matrix).tocoo())
        )
    return found


def require_affordable(a: Form, b: Form, allowance: Allowance) -> None:
    """Refuse before the cross-products of two forms are computed, if they are sure to be many."""
    pairs = a.widths().astype(float) * b.widths()
    most = min(pairs.sum(), len(a.columns) * len(b.columns))
    least = pairs.sum() / max(np.bincount(a.matrix.indices).max(initial=0), 1)
    if pairs.sum() > MAX_PAIRS or costs.LOOKUP * max(least / 2, most / 100) > allowance.left:
        raise TooCostlyError(TOO_DENSE)


def cross_products(a: sparse.csr_array, b: sparse.csr_array) -> sparse.csr_array:
    """a' b."""
    if a.nnz > 0.5 * a.shape[0] * a.shape[1] and b.nnz > 0.5 * b.shape[0] * b.shape[1]:
        return sparse.csr_array(a.toarray().T @ b.toarray())
    return sparse.csr_array(a.T @ b)
