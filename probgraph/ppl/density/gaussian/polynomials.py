"""A quadratic polynomial in x with monomials for coefficients, and its evaluation as A and c."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.ppl.density.gaussian import costs
from probgraph.ppl.density.gaussian.factors import Storage
from probgraph.ppl.density.gaussian.forms import (
    FEW,
    OFFSET,
    Atoms,
    Form,
    add_at,
    distinct_rows,
    stack_monomials,
    take,
)

TILE_WIDTHS, MAX_FULL_LAYERS = (1, 8, 32), 4


class Polynomial(NamedTuple):
    """The sum of values[k] monomials[k] x[i[k]] x[j[k]], where i ≥ j, and x[OFFSET] is 1."""

    i: np.ndarray
    j: np.ndarray
    monomials: np.ndarray
    values: np.ndarray

    @classmethod
    def linear(cls, form: Form, values: np.ndarray) -> Polynomial:
        """values @ u, where u has the terms of a form."""
        return cls(form.columns, np.full_like(form.columns, OFFSET), form.monomials, values)

    @classmethod
    def bilinear(cls, a: Form, b: Form, matrix: sparse.coo_array) -> Polynomial:
        """u @ matrix @ v, where u and v have the terms of two forms."""
        ends = a.columns[matrix.row], b.columns[matrix.col]
        monomials = np.hstack([a.monomials[matrix.row], b.monomials[matrix.col]])
        return cls(np.maximum(*ends), np.minimum(*ends), monomials, matrix.data)

    @classmethod
    def total(cls, parts: Sequence[Polynomial]) -> Polynomial:
        i, j, monomials, values = zip(*parts)
        return cls(np.hstack(i), np.hstack(j), stack_monomials(monomials), np.hstack(values))

    def pattern(self) -> tuple[np.ndarray, np.ndarray]:
        """Where its precision matrix has entries."""
        return self.i[self.j != OFFSET], self.j[self.j != OFFSET]


class Assembly:
    """Writes a polynomial as constant + c' x - x' A x / 2, whatever its values are.

    Attributes:
        size: The length of its values once they are packed.
        cost: That of its graphs.
    """

    def __init__(self, terms: Polynomial, storage: Storage) -> None:
        i, j, size = terms.i, terms.j, len(storage.order)
        self._signs = np.where(j == OFFSET, 1, np.where(i == j, -2, -1))
        self._monomials, codes = distinct_rows(np.sort(terms.monomials))
        linear, constant = (
            np.flatnonzero((i != OFFSET) & (j == OFFSET)),
            np.flatnonzero(i == OFFSET),
        )
        segments = zip(storage.by_segment(storage.places(*terms.pattern())), np.diff(storage.ends))
        vectors = [(np.flatnonzero(j != OFFSET)[own], places, n) for (own, places), n in segments]
        vectors += [(linear, i[linear], size), (constant, 0 * constant, 1)]
        self._tiles = [(own, _Tiles(places, codes[own], int(n))) for own, places, n in vectors]
        self.size = sum(x.size for _, x in self._tiles)
        self.cost = sum(x.cost for _, x in self._tiles)

    def pack(self, values: np.ndarray) -> np.ndarray:
        return np.hstack([x.pack(values[own] * self._signs[own]) for own, x in self._tiles])

    def graphs(
        self, packed: Node, atoms: Atoms, factor: Node | float = 1.0
    ) -> tuple[list[Node], Node, Node]:
        """The stored A, c and the constant, each times a factor."""
        parts = pg.split(packed, np.cumsum([x.size for _, x in self._tiles[:-1]]).tolist())
        # Layers with few monomials read them from one vector, which is less to compile.
        few = [x for _, tiles in self._tiles for _, x in tiles.layers if len(np.unique(x)) <= FEW]
        shared = np.unique(np.concatenate([np.zeros(0, int), *few]))
        vector = factor * atoms.graph(self._monomials[shared])

        def monomials(codes: np.ndarray) -> Node:
            if np.isin(codes, shared).all():
                return take(vector, np.searchsorted(shared, codes))
            return factor * atoms.graph(self._monomials[codes])

        *stored, linear, constant = (
            x.graph(part, monomials) for (_, x), part in zip(self._tiles, parts)
        )
        return stored, linear, constant[0]


class _Tiles:
    """A vector that is a sum of terms, each a value times a monomial at some place.

    Neighbours mostly have the same monomial. So the vector is cut into chunks, and a *tile* has a
    chunk's values for one monomial. That is multiplied and added whole, with no lookups.

    Attributes:
        layers: The chunks of some tiles, and the codes of their monomials. The first layers have
            one tile for each chunk, and the last has any that are left.
    """

    def __init__(self, places: np.ndarray, codes: np.ndarray, length: int) -> None:
        def cost(width: int) -> float:
            keys = np.sort(places // width * (codes.max(initial=0) + 1) + codes)
            count = int(np.count_nonzero(np.diff(keys, prepend=-1)))
            return count * (costs.LOOKUP + costs.ARITHMETIC * width)

        self.cost, self._width = min(
            (cost(width), width) for width in (*TILE_WIDTHS, max(length, 1))
        )
        self._length, self._count = length, -(-length // self._width)
        tiles, of_term = distinct_rows(np.column_stack([places // self._width, codes]))
        depths = np.arange(len(tiles)) - np.searchsorted(tiles[:, 0], tiles[:, 0])
        full = min(int(np.sum(np.bincount(depths) > self._count / 2)), MAX_FULL_LAYERS)
        self.layers: list[tuple[np.ndarray, np.ndarray]] = []
        numbers = depths * self._count + tiles[:, 0]
        for depth in range(full):
            chunks, own = tiles[depths == depth].T
            nearest = np.searchsorted(chunks, np.arange(self._count)).clip(max=len(own) - 1)
            self.layers.append((np.arange(self._count), own[nearest]))
        # The rest go depth by depth too, so that no addition waits for the one before it.
        rest = np.argsort(numbers)[np.sum(depths < full) :]
        numbers[rest] = full * self._count + np.arange(len(rest))
        self.layers += [(tiles[rest, 0], tiles[rest, 1])] * bool(len(rest))
        self._places = numbers[of_term] * self._width + places % self._width
        self.size = (full * self._count + len(rest)) * self._width

    def pack(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._places, values, self.size)

    def graph(self, packed: Node, monomials: Callable[[np.ndarray], Node]) -> Node:
        tail = (self._width,) * (self._width > 1)
        total = pg.zeros((self._count, *tail))
        for chunks, codes in self.layers:
            values, packed = pg.split(packed, [len(codes) * self._width])
            scales = monomials(codes).reshape((-1, *[1] * len(tail)))
            total = add_at(total, chunks, values.reshape((len(codes), *tail)) * scales)
        return pg.ravel(total)[: self._length]
