"""The terms of a log density that are Gaussian in x, as a polynomial and some dense matrices."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.ppl.density.gaussian import costs
from probgraph.ppl.density.gaussian.costs import TOO_DENSE, Allowance, TooCostlyError
from probgraph.ppl.density.gaussian.degrees import Degrees, products_in
from probgraph.ppl.density.gaussian.factors import Entries, weighted_gram
from probgraph.ppl.density.gaussian.forms import (
    OFFSET,
    Atoms,
    Form,
    add_forms,
    distinct_rows,
    scatter,
    take,
)
from probgraph.ppl.density.gaussian.linearise import MAX_TERMS, WIDE_ROW, Lineariser, factors_of
from probgraph.ppl.density.gaussian.polynomials import Polynomial

MAX_CONSTRAINTS = 16
MAX_PAIRS = 1e10  # of terms in a row, over all rows, that are multiplied once on the host


class Quadratic:
    """The part of some terms that reads x.

    Rows whose cross-products cannot be computed beforehand, or would fill the matrix in, are left
    out of the polynomial.

    Attributes:
        polynomial: With `constants`, it also has what each product of affine nodes is at x = 0.
        entries: What the other rows add to A, but for the `wide_rows`.
        wide_rows: Matrices U with few rows, and a column for each entry of x. A has U' U too.
        anchors: Entries of x that they read, if they are so few that they may be constraints.
        linear: What the other rows add to c.
    """

    def __init__(
        self,
        terms: Sequence[Node],
        starts: Mapping[Node, int],
        degrees: Degrees,
        atoms: Atoms,
        allowance: Allowance,
        constants: bool = False,
    ) -> None:
        self.entries: list[Entries] = []
        self.wide_rows: list[Node] = []
        self.linear: list[Node] = []
        self.anchors = np.zeros(0, int)
        self._atoms, self._allowance, self._constants = atoms, allowance, constants
        self._size = size = sum(x.size for x in starts)
        # The terms are linear in x and in the products of affine nodes, which follow x as sources.
        products = products_in(terms, degrees)
        ends = [*itertools.accumulate((x.size for x in products), initial=size)]
        total = functools.reduce(pg.add, map(pg.sum, terms), pg.zeros(()))
        weights = Lineariser({**starts, **dict(zip(products, ends))}, atoms, offsets=False)(total)
        own = weights.select((weights.columns >= 0) & (weights.columns < size))
        parts = [Polynomial.linear(own, own.matrix.toarray()[0])]
        linearise = Lineariser(starts, atoms)
        for product, start, stop in zip(products, ends, ends[1:]):
            own = weights.select((start <= weights.columns) & (weights.columns < stop))
            places = own.columns - start, np.arange(len(own.columns))
            shape = product.size, len(own.columns)
            a, b, (in_a, in_b, targets) = factors_of(product)
            rows = sparse.csr_array((own.matrix.toarray()[0], places), shape)[targets].tocoo()
            left = linearise(a).take(in_a[rows.row])
            is_square = b is a and np.array_equal(in_a, in_b)
            right = left if is_square else linearise(b).take(in_b[rows.row])
            parts += self._add_rows(left, right, rows.data, own.monomials[rows.col])
        self.polynomial = Polynomial.total(parts)

    def _add_rows(
        self, a: Form, b: Form, weights: np.ndarray, monomials: np.ndarray
    ) -> list[Polynomial]:
        """Take in the sum over rows of weights * monomials * a * b, or return its polynomial."""
        widths = a.varying().widths()
        is_wide = (widths > WIDE_ROW) & (weights < 0)
        if a is b and 0 < is_wide.sum() < widths.max() / 2:
            rows = np.flatnonzero(is_wide)
            self._add_wide_rows(a.take(rows), weights[rows] * self._atoms.graph(monomials[rows]))
            a = b = a.take(np.flatnonzero(~is_wide))
            weights, monomials = weights[~is_wide], monomials[~is_wide]
        if a is b and len(distinct_rows(monomials)[0]) > len(weights) / 2:
            a = b = self._with_one_offset(a)
        weighted, read = a.times(weights, monomials), np.unique(a.varying().columns)
        dense_cost = len(read) * (
            costs.MULTIPLY_ADD * len(weights) * (len(read) + 8) + costs.LOOKUP * len(read)
        )
        if a is b and dense_cost < costs.LOOKUP * _fewest_pairs(weighted, b) / 2:
            self._allowance.spend(dense_cost, TOO_DENSE)
            self._add_dense_rows(a, weights * self._atoms.graph(monomials), read)
            return []
        sides = (
            [(weighted, b)]
            if self._constants
            else [(weighted.varying(), b), (weighted.offset(), b.varying())]
        )
        for left, right in sides:
            require_affordable(left, right, self._allowance)
        return [
            Polynomial.bilinear(u, v, cross_products(u.matrix, v.matrix).tocoo()) for u, v in sides
        ]

    def _with_one_offset(self, form: Form) -> Form:
        """With each row's offset as one atom, for rows that can share no cross-products."""
        if form.offset().matrix.nnz <= 2 * (count := form.matrix.shape[0]):
            return form
        numbers = self._atoms.numbers(self._offsets(form))[:, None]
        offset = Form(sparse.eye_array(count, format="csr"), np.full(count, OFFSET), numbers)
        return add_forms([form.varying(), offset])

    def _add_wide_rows(self, form: Form, weights: Node) -> None:
        per_entry = costs.MULTIPLY_ADD * len(weights) + 4 * costs.LOOKUP
        self._allowance.spend(per_entry * self._size * len(weights), TOO_DENSE)
        matrix = self._dense(form.varying(), np.arange(self._size))
        if len(weights) <= MAX_CONSTRAINTS:
            own = form.varying()
            self.anchors = np.union1d(
                self.anchors, own.columns[own.matrix.indices[own.matrix.indptr[:-1]]]
            )
        self.wide_rows.append(pg.sqrt(-2 * weights)[:, None] * matrix)
        self.linear.append((2 * weights * self._offsets(form)) @ matrix)

    def _add_dense_rows(self, form: Form, weights: Node, read: np.ndarray) -> None:
        matrix, (i, j) = self._dense(form.varying(), read), np.triu_indices(len(read))
        self.entries.append(Entries(read[i], read[j], weighted_gram(matrix.T, -2 * weights)[i, j]))
        linear = (2 * weights * self._offsets(form)) @ matrix
        self.linear.append(scatter(linear, read, self._size))

    def _offsets(self, form: Form) -> Node:
        return self._dense(form.offset(), np.array([OFFSET]))[:, 0]

    def _dense(self, form: Form, columns: np.ndarray) -> Node:
        """The matrix of a form that reads only these entries of x."""
        scales, terms = self._atoms.graph(form.monomials), form.matrix.tocoo()
        if np.array_equal(form.columns, columns):
            return terms.toarray() * scales
        shape = terms.shape[0], len(columns)
        places = np.ravel_multi_index(
            (terms.row, np.searchsorted(columns, form.columns[terms.col])), shape
        )
        return scatter(terms.data * take(scales, terms.col), places, math.prod(shape)).reshape(
            shape
        )


def _fewest_pairs(a: Form, b: Form) -> float:
    """A lower bound on the entries of a' b. A term meets as many as its rows have on average."""

    def one_way(a: Form, b: Form) -> float:
        rows = np.bincount(a.matrix.indices)
        met = np.bincount(a.matrix.indices, b.widths().repeat(a.widths()))
        return float(np.sum(met / rows.clip(1)))

    return one_way(a, b) if a is b else max(one_way(a, b), one_way(b, a))


def require_affordable(a: Form, b: Form, allowance: Allowance) -> None:
    """Refuse the cross-products of two forms before they are computed, if they must be many."""
    products = float(a.widths().astype(float) @ b.widths())
    most = min(products, len(a.columns) * len(b.columns))
    room = min(allowance.left, MAX_TERMS / 8)  # the host holds them all at once
    if products > MAX_PAIRS or _fewest_pairs(a, b) > room or most / 30 > allowance.left:
        raise TooCostlyError(TOO_DENSE)


def cross_products(a: sparse.csr_array, b: sparse.csr_array) -> sparse.csr_array:
    """a' b."""
    if all(x.nnz > math.prod(x.shape) / 4 for x in (a, b)):
        return sparse.csr_array(a.toarray().T @ b.toarray())
    return sparse.csr_array(a.T @ b)
