"""A = R R' for a sparse precision matrix, as a graph that can be differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.linalg.frontal import Eliminate, Substitute, split_factor
from probgraph.distributions.numerics import triangular
from probgraph.ppl.density.gaussian.forms import add_at, pairs_within, scatter, take
from probgraph.ppl.density.gaussian.ordering import Level, Ordering


class Entries(NamedTuple):
    """Each value is added to A[i, j], and for i ≠ j also to A[j, i]."""

    i: np.ndarray
    j: np.ndarray
    values: Node


class Storage:
    """A vector for the entries of A and of its factor: each level's in turn, then the front's.

    Attributes:
        order: The columns, in the order of elimination. `rank` is its inverse.
        i, j: The row and the column of each stored entry.
    """

    def __init__(self, ordering: Ordering) -> None:
        self.ordering, (levels, front) = ordering, ordering
        self.order = np.concatenate([x.pivots for x in (*levels, front)])
        self.rank = np.argsort(self.order)
        in_front = front.pivots.repeat(front.members.shape[1]), front.pivots[front.members.ravel()]
        pairs = [*(part for level in levels for part in level.entries()), in_front]
        self.i, self.j = map(np.concatenate, zip(*pairs))
        keys = self._keys(self.i, self.j)[: len(self.i) - front.members.size]
        self._sorter, self._sorted_keys = np.argsort(keys), np.sort(keys)
        self._diagonal = self.places(np.arange(len(self.order)), np.arange(len(self.order)))

    def places(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        front, size, keys = self.ordering.front, len(self.rank), self._keys(i, j)
        step, other = np.array(np.divmod(keys, size)) - (size - len(front.pivots))
        places, is_level = np.zeros(len(keys), int), step < 0
        places[is_level] = self._sorter[np.searchsorted(self._sorted_keys, keys[is_level])]
        in_front = step[~is_level] * front.members.shape[1] + front.slots[other[~is_level]]
        places[~is_level] = len(self._sorter) + in_front
        return places

    def add(self, entries: Sequence[Entries], stored: Node) -> Node:
        """Add to the storage, or to its end, which is what is left after some levels."""
        for i, j, values in entries:
            stored = add_at(stored, self.places(i, j) - (len(self.i) - stored.size), values)
        return stored

    def identity(self) -> np.ndarray:
        return np.bincount(self._diagonal, minlength=len(self.i)).astype(float)

    def diagonal(self, stored: Node) -> Node:
        return take(stored, self._diagonal)

    def times(self, stored: Node, x: Node) -> Node:
        """A x."""
        mirrored = scatter(stored * (self.i != self.j) * x[self.i], self.j, x.size)
        return add_at(mirrored, self.i, stored * x[self.j])

    def _keys(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        first, second = self.rank[i], self.rank[j]
        return np.minimum(first, second) * len(self.rank) + np.maximum(first, second)


class Factor(Protocol):
    """R. All vectors are in the order of A's columns.

    Attributes:
        log_diagonal: Its sum is log det R.
        cancellation: By what factor the rounding errors of A have grown in R.
    """

    log_diagonal: Node
    cancellation: Node

    def solve(self, b: Node) -> Node:
        """R⁻¹ b."""

    def solve_transposed(self, b: Node) -> Node:
        """R⁻ᵀ b."""


class _LevelFactor(NamedTuple):
    """A level's columns of L. Places count from the first column after the level."""

    pivots: Node
    border: Node
    border_places: np.ndarray
    links: Node
    link_pivots: np.ndarray
    link_places: np.ndarray

    def times(self, x: Node, size: int) -> Node:
        by_border = scatter(self.border @ x, self.border_places, size)
        return by_border + scatter(self.links * take(x, self.link_pivots), self.link_places, size)

    def transposed_times(self, later: Node) -> Node:
        by_links = self.links * take(later, self.link_places)
        by_border = take(later, self.border_places) @ self.border
        return by_border + scatter(by_links, self.link_pivots, self.pivots.size)


class SparseFactor:
    """R = L √D, where L is unit triangular in the order of elimination."""

    def __init__(self, stored: Node, storage: Storage) -> None:
        self._storage, self._order, self._rank = storage, storage.order, storage.rank
        self._front, diagonal = storage.ordering.front, storage.diagonal(stored)
        self._levels: list[_LevelFactor] = []
        for level in storage.ordering.levels:
            stored = self._eliminate(level, stored)
        pivots = [*(x.pivots for x in self._levels), self._factorise_front(stored)]
        in_order = take(pg.concatenate(pivots), self._rank)
        self._roots, self.log_diagonal = pg.sqrt(in_order), pg.log(in_order) / 2
        self.cancellation = pg.max(diagonal / in_order)

    def solve(self, b: Node) -> Node:
        b, done = take(b, self._order), []
        for level in self._levels:
            done.append(x := b[: level.pivots.size])
            b = b[x.size :] - level.times(x, b.size - x.size)
        return take(pg.concatenate([*done, self._solve_front(b, False)]), self._rank) / self._roots

    def solve_transposed(self, b: Node) -> Node:
        b = take(b / self._roots, self._order)
        x = self._solve_front(b[b.size - len(self._front.pivots) :], True)
        for level in self._levels[::-1]:
            own = b[b.size - x.size - level.pivots.size : b.size - x.size]
            x = pg.concatenate([own - level.transposed_times(x), x])
        return take(x, self._rank)

    def _eliminate(self, level: Level, stored: Node) -> Node:
        """Subtract B D⁻¹ B' from the later columns, where B has the level's border and links."""
        count, width, columns = len(level.pivots), len(level.border), level.links.indices
        pivots, border, links, stored = pg.split(
            stored, np.cumsum([count, count * width, len(columns)]).tolist()
        )
        border, owners = (
            border.reshape(width, count),
            np.arange(count).repeat(np.diff(level.links.indptr)),
        )
        done = count + sum(x.pivots.size for x in self._levels)
        inverse = 1 / pivots
        factor = _LevelFactor(
            pivots,
            border * inverse,
            self._rank[level.border] - done,
            links * take(inverse, owners),
            owners,
            self._rank[columns] - done,
        )
        self._levels.append(factor)
        (a, b), (e, f) = np.triu_indices(width), pairs_within(owners)
        updates = [
            (level.border[a], level.border[b], (factor.border @ border.T)[a, b]),
            (
                level.border.repeat(len(columns)),
                np.tile(columns, width),
                take(border, owners) * factor.links,
            ),
            (columns[e], columns[f], take(factor.links, e) * take(links, f)),
        ]
        return self._storage.add([Entries(i, j, -pg.ravel(x)) for i, j, x in updates], stored)

    def _factorise_front(self, stored: Node) -> Node:
        front = self._front
        if not stored.size:
            return stored
        rows = stored.reshape(front.members.shape)
        if front.is_for_lapack:
            root = triangular.cholesky(rows + pg.triu(rows, 1).T)
            self._lower = root / triangular.diagonal(root)
            return pg.square(triangular.diagonal(root))
        self._layout = [pg.constant(x.astype("i4")) for x in (front.slots, front.members)]
        self._lower, pivots = split_factor(Eliminate()(rows, self._layout[0]), self._layout[0])
        return pivots

    def _solve_front(self, b: Node, transposed: bool) -> Node:
        if not b.size:
            return b
        if self._front.is_for_lapack:
            return triangular.solve_vector(self._lower, b, transposed=transposed)
        return Substitute(transposed)(b, self._lower, *self._layout)


class UpdatedFactor:
    """A factor of R R' ± U' U, where U has few rows, which would fill R in.

    With Y = U R⁻ᵀ and I ± Y Y' = C C', its inverse is (I ∓ Y' (C + I)⁻ᵀ C⁻¹ Y) R⁻¹ (Andrews 1968).
    """

    def __init__(self, base: Factor, rows: Node, sign: int = 1) -> None:
        row, identity = pg.tensor("row", rows.shape[1]), pg.eye(len(rows))
        self._base, self._rows, self._sign = base, pg.vectorize(base.solve(row), {row: rows}), sign
        self._root = triangular.cholesky(identity + sign * (self._rows @ self._rows.T))
        self._shifted = self._root + identity
        self.log_diagonal = base.log_diagonal + triangular.log_diagonal_sum(self._root) / row.size
        lost = pg.max(pg.square(self._root if sign > 0 else 1 / triangular.diagonal(self._root)))
        self.cancellation = pg.maximum(base.cancellation, lost)

    def solve(self, b: Node) -> Node:
        return self._shrink(self._base.solve(b), self._root, self._shifted)

    def solve_transposed(self, b: Node) -> Node:
        return self._base.solve_transposed(self._shrink(b, self._shifted, self._root))

    def _shrink(self, b: Node, first: Node, second: Node) -> Node:
        half = triangular.solve_vector(first, self._rows @ b)
        return b - self._sign * triangular.solve_vector(second, half, transposed=True) @ self._rows


def factorise(stored: Node, storage: Storage, wide_rows: Sequence[Node], anchors: np.ndarray) -> Factor:
    """The factor of a sparse matrix plus U' U, where U has the wide rows.

    A wide row may be all that makes the sum definite, as is a sum-to-zero constraint on a map. So
    the diagonal is doubled at some `anchors` that it reads, and that is undone last.
    """
    if not wide_rows:
        return SparseFactor(stored, storage)
    extra = take(storage.diagonal(stored), anchors)
    anchored = SparseFactor(storage.add([Entries(anchors, anchors, extra)], stored), storage)
    factor = UpdatedFactor(anchored, pg.concatenate(wide_rows))
    rows = pg.sqrt(extra)[:, None] * (anchors[:, None] == np.arange(len(storage.order)))
    return UpdatedFactor(factor, rows, -1) if len(anchors) else factor
