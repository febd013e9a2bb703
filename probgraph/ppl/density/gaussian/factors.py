"""A = R R' for a sparse precision matrix, as a graph that can be differentiated."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.custom_gradient import with_gradient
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
    """Where the entries of A and of its factor are kept.

    A stored matrix is a list of *segments*: the diagonal, the border and the links of each level,
    and then the rows of the front. A *place* counts through all of them.

    Attributes:
        order: The columns, in the order of elimination. `rank` is its inverse.
        ends: The first place of each segment, and the end of the last.
    """

    def __init__(self, ordering: Ordering) -> None:
        self.ordering, (levels, front) = ordering, ordering
        self.order = np.concatenate([*(x.pivots for x in levels), front.pivots])
        self.rank = np.argsort(self.order)
        in_front = front.pivots.repeat(front.members.shape[1]), front.pivots[front.members.ravel()]
        pairs = [*(part for level in levels for part in level.entries()), in_front]
        self._i, self._j = map(np.concatenate, zip(*pairs))
        self.ends = np.cumsum([0, *(len(i) for i, _ in pairs)])
        keys = self._keys(self._i, self._j)[: self.ends[-2]]
        self._sorter, self._sorted_keys = np.argsort(keys), np.sort(keys)

    def places(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        front, size, keys = self.ordering.front, len(self.rank), self._keys(i, j)
        step, other = np.array(np.divmod(keys, size)) - (size - len(front.pivots))
        places, is_level = np.zeros(len(keys), int), step < 0
        places[is_level] = self._sorter[np.searchsorted(self._sorted_keys, keys[is_level])]
        in_front = step[~is_level] * front.members.shape[1] + front.slots[other[~is_level]]
        places[~is_level] = len(self._sorter) + in_front
        return places

    def by_segment(self, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each segment, which of the places are in it, and where in it those are."""
        for start, stop in itertools.pairwise(self.ends):
            yield (own := np.flatnonzero((start <= places) & (places < stop))), places[own] - start

    def add(self, entries: Sequence[Entries], stored: Sequence[Node]) -> list[Node]:
        stored = list(stored)
        for i, j, values in entries:
            for k, (own, places) in enumerate(self.by_segment(self.places(i, j))):
                stored[k] = add_at(stored[k], places, take(values, own))
        return stored

    def diagonal(self, stored: Sequence[Node]) -> Node:
        slots, members = self.ordering.front[1:]
        in_front = take(stored[-1], np.arange(len(slots)) * members.shape[1] + slots)
        return take(pg.concatenate([*stored[:-1:3], in_front]), self.rank)

    def times(self, stored: Sequence[Node], x: Node) -> Node:
        """A x."""
        values, i, j = pg.concatenate(stored), self._i, self._j
        return add_at(scatter(values * (i != j) * x[i], j, x.size), i, values * x[j])

    def _keys(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        first, second = self.rank[i], self.rank[j]
        return np.minimum(first, second) * len(self.rank) + np.maximum(first, second)


class Factor(Protocol):
    """R. All vectors are in the order of A's columns.

    Attributes:
        log_det: log det R.
        log_diagonal: Each column's share of that.
        cancellation: By what factor the rounding errors of A have grown in R.
    """

    log_det: Node
    log_diagonal: Node
    cancellation: Node

    def solve(self, b: Node) -> Node:
        """R⁻¹ b."""

    def solve_transposed(self, b: Node) -> Node:
        """R⁻ᵀ b."""


class _LevelFactor(NamedTuple):
    """A level's columns of L, which are `border * inverse`, and `links`.

    Places count from the first column after the level.
    """

    pivots: Node
    inverse: Node
    border: Node
    border_places: np.ndarray
    links: Node
    link_pivots: np.ndarray
    link_places: np.ndarray

    def subtract_from(self, later: Node, own: Node) -> Node:
        later = add_at(later, self.border_places, -(self.border @ (self.inverse * own)))
        return add_at(later, self.link_places, -self.links * take(own, self.link_pivots))

    def back_substitute(self, own: Node, later: Node) -> Node:
        if len(self.border_places):
            own -= self.inverse * (take(later, self.border_places) @ self.border)
        return add_at(own, self.link_pivots, -self.links * take(later, self.link_places))


def weighted_gram(rows: Node, weights: Node) -> Node:
    """B diag(w) B'. Its symmetry saves one of the two products of its derivative."""

    def vjp(g: Node, _: Node, rows: Node, weights: Node) -> tuple[Node, Node]:
        pulled = (g + g.T) @ rows
        return pulled * weights, pg.sum(pulled * rows, 0) / 2

    fixed, scales = pg.stop_gradient(rows), pg.stop_gradient(weights)
    return with_gradient(pg.einsum("ik,jk->ij", fixed * scales, fixed), [rows, weights], vjp)


class SparseFactor:
    """R = L √D, where L is unit triangular in the order of elimination."""

    def __init__(self, stored: Sequence[Node], storage: Storage) -> None:
        self._storage, self._front = storage, storage.ordering.front
        self._levels: list[_LevelFactor] = []
        diagonal = storage.diagonal(stored)
        for level in storage.ordering.levels:
            stored = self._eliminate(level, stored)
        pivots = [*(x.pivots for x in self._levels), self._factorise_front(stored[-1])]
        self._scales = [1 / pg.sqrt(x) for x in pivots]
        self.log_det = functools.reduce(pg.add, (pg.sum(pg.log(x)) for x in pivots)) / 2
        in_order = take(pg.concatenate(pivots), storage.rank)
        self.log_diagonal, self.cancellation = pg.log(in_order) / 2, pg.max(diagonal / in_order)

    def solve(self, b: Node) -> Node:
        b, parts = take(b, self._storage.order), []
        for level in self._levels:
            parts.append(x := b[: level.pivots.size])
            b = level.subtract_from(b[x.size :], x)
        parts.append(self._solve_front(b, transposed=False))
        return take(pg.concatenate([*map(pg.multiply, parts, self._scales)]), self._storage.rank)

    def solve_transposed(self, b: Node) -> Node:
        ends = np.cumsum([x.size for x in self._scales[:-1]]).tolist()
        *parts, last = map(pg.multiply, pg.split(take(b, self._storage.order), ends), self._scales)
        x = self._solve_front(last, transposed=True)
        for level, own in zip(self._levels[::-1], parts[::-1]):
            x = pg.concatenate([level.back_substitute(own, x), x])
        return take(x, self._storage.rank)

    def _eliminate(self, level: Level, stored: Sequence[Node]) -> list[Node]:
        """Subtract B D⁻¹ B' from the later columns, where B has the level's border and links."""
        count, width, columns = len(level.pivots), len(level.border), level.links.indices
        pivots, border, links = stored[3 * len(self._levels) :][:3]
        border, inverse = border.reshape(width, count), 1 / pivots
        owners = np.arange(count).repeat(np.diff(level.links.indptr))
        later = self._storage.rank - count - sum(x.pivots.size for x in self._levels)
        scaled = links * take(inverse, owners)
        self._levels.append(
            _LevelFactor(
                pivots, inverse, border, later[level.border], scaled, owners, later[columns]
            )
        )
        (a, b), (e, f) = np.triu_indices(width), pairs_within(owners)
        crossed = level.border.repeat(len(columns)), np.tile(columns, width)
        updates = [
            (
                level.border[a],
                level.border[b],
                take(weighted_gram(border, inverse).ravel(), a * width + b),
            ),
            (*crossed, take(border, owners) * scaled),
            (columns[e], columns[f], take(scaled, e) * take(links, f)),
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
        more = triangular.log_diagonal_sum(self._root)
        self.log_det, self.log_diagonal = base.log_det + more, base.log_diagonal + more / row.size
        lost = pg.max(pg.square(self._root if sign > 0 else 1 / triangular.diagonal(self._root)))
        self.cancellation = pg.maximum(base.cancellation, lost)

    def solve(self, b: Node) -> Node:
        return self._shrink(self._base.solve(b), self._root, self._shifted)

    def solve_transposed(self, b: Node) -> Node:
        return self._base.solve_transposed(self._shrink(b, self._shifted, self._root))

    def _shrink(self, b: Node, first: Node, second: Node) -> Node:
        half = triangular.solve_vector(first, self._rows @ b)
        return b - self._sign * triangular.solve_vector(second, half, transposed=True) @ self._rows


def factorise(
    stored: Sequence[Node], storage: Storage, wide_rows: Sequence[Node], anchors: np.ndarray
) -> Factor:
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
