"""The order in which to eliminate the columns of a sparse matrix, found once from its pattern.

Columns that share no entry go together, as a *level*: the groups of a factor, for instance. Nested
factors are used up by one level each. What is left goes one at a time through a *front*, which is
narrow for a band, as wide as its square root for a map, and dense for crossed factors.

Whitened coordinates depend on this order, so a stored run needs it to stay as it is.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from probgraph.ppl.density.gaussian import costs
from probgraph.ppl.density.gaussian.costs import FILLS_IN, Allowance, TooCostlyError

MIN_LEVEL, MIN_LEVEL_SHARE = 32, 0.2  # of the columns that are left
BORDER_SHARE = 0.15  # of a level: a later column that is linked to more is stored densely
HUB = 2  # times the median degree: a column with more goes last
SIMD_WIDTH = 4
MAX_FRONT_LOOP = 48  # a larger dense matrix is quicker by LAPACK


class Level(NamedTuple):
    """Columns that share no entry, and the later columns that they do share entries with.

    Attributes:
        border: Those that many of them share an entry with, which are stored densely.
        links: (pivot, column): the pattern of the others.
    """

    pivots: np.ndarray
    border: np.ndarray
    links: sparse.csr_array

    def entries(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The rows and columns of its diagonal, its border and its links."""
        border = np.tile(self.pivots, len(self.border)), self.border.repeat(len(self.pivots))
        links = self.pivots.repeat(np.diff(self.links.indptr)), self.links.indices
        return [(self.pivots, self.pivots), border, links]


class Front(NamedTuple):
    """Columns that go one at a time. Step t has `pivots[t]`, which is in the slot `slots[t]`.

    Attributes:
        members: (step, slot): the step of the column in each slot, or an earlier one if it is free.
    """

    pivots: np.ndarray
    slots: np.ndarray
    members: np.ndarray

    @property
    def is_for_lapack(self) -> bool:
        return MAX_FRONT_LOOP < len(self.pivots) == self.members.shape[1] and np.array_equal(
            self.slots, np.arange(len(self.slots))
        )


class Ordering(NamedTuple):
    levels: list[Level]
    front: Front


def order_columns(
    i: np.ndarray, j: np.ndarray, sizes: Sequence[int], allowance: Allowance
) -> Ordering:
    """An order for a symmetric matrix with entries at (i, j), whose cost is then spent.

    The columns are those of arrays of these `sizes`. Series are best taken side by side.
    """
    size, progress = sum(sizes), np.concatenate([np.arange(n) / n for n in sizes])
    graph = _without_diagonal(sparse.csr_array((np.ones(len(i), bool), (i, j)), (size, size)))
    left, levels = np.arange(size), []
    while len(pivots := _independent_columns(graph)):
        rows = graph[pivots]
        is_border = np.bincount(rows.indices, minlength=len(left)) > BORDER_SHARE * len(pivots)
        links = rows[:, ~is_border]
        counts, width = np.diff(links.indptr).astype(float), int(is_border.sum())
        allowance.spend(
            2 * costs.LOOKUP * float(counts @ (counts / 2 + width + 2))
            + costs.MULTIPLY_ADD * len(pivots) * (width + 6) ** 2,
            FILLS_IN,
        )
        named = links.data, left[~is_border][links.indices], links.indptr
        levels.append(
            Level(left[pivots], left[is_border], sparse.csr_array(named, (len(pivots), size)))
        )
        kept = np.setdiff1d(np.arange(len(left)), pivots)
        filled = _without_diagonal(graph + rows.T @ rows + _clique(is_border, rows))
        graph, left = filled[kept][:, kept], left[kept]
    front = _front(graph, progress[left], allowance)
    return Ordering(levels, front._replace(pivots=left[front.pivots]))


def _without_diagonal(pattern: sparse.csr_array) -> sparse.csr_array:
    upper = sparse.triu(pattern + pattern.T, 1)
    return sparse.csr_array(upper + upper.T)


def _clique(is_border: np.ndarray, rows: sparse.csr_array) -> sparse.csr_array:
    """A border is stored densely, so it fills in with every column that the level reads."""
    is_read = np.bincount(rows.indices, minlength=len(is_border)) > 0
    return sparse.csr_array(is_border[None]).T @ sparse.csr_array(is_read[None])


def _independent_columns(graph: sparse.csr_array) -> np.ndarray:
    """Those of lower degree than all their neighbours, if they are enough to make a level."""
    degrees, size = np.diff(graph.indptr), graph.shape[0]
    keys = degrees.astype(int) * size + np.arange(size)
    owners = np.arange(size).repeat(degrees)
    is_beaten = np.bincount(owners[keys[graph.indices] < keys[owners]], minlength=size) > 0
    found = np.flatnonzero(~is_beaten)
    is_enough = len(found) >= max(MIN_LEVEL, MIN_LEVEL_SHARE * size) or len(found) >= size - 1
    return found if is_enough else found[:0]


def _front(graph: sparse.csr_array, progress: np.ndarray, allowance: Allowance) -> Front:
    """The narrowest of a few fronts, or a dense one if that costs less."""
    size, degrees = graph.shape[0], np.diff(graph.indptr)
    steps = np.arange(size)
    best = Front(steps, steps, np.broadcast_to(steps, (size, size)))

    def cost(width: int) -> float:
        if MAX_FRONT_LOOP < size == width:
            return costs.MULTIPLY_ADD * size**2 * (size + 100) / 2
        is_too_long = size > allowance.max_steps
        return math.inf if is_too_long else size * (costs.LOOP_STEP + 0.5 * width * (width + 8))

    if size > 8 and graph.nnz < size**2 / 2:
        rows = np.split(graph.indices, graph.indptr[1:-1])
        neighbours = [[v, *x.tolist()] for v, x in enumerate(rows)]
        as_written = np.lexsort([progress, degrees > HUB * np.median(degrees)]).tolist()
        for order in as_written, *(_greedy_order(neighbours, x) for x in (False, True)):
            limit = min(allowance.left, cost(best.members.shape[1]))
            widest = next((w for w in range(size - 1) if cost(w + 1) >= limit), size - 1)
            best = _assign_slots(order, neighbours, widest) or best
    if cost(best.members.shape[1]) == math.inf:
        raise TooCostlyError("its factorisation is a long loop, which suits only threads")
    allowance.spend(cost(best.members.shape[1]), FILLS_IN)
    spare = -best.members.shape[1] % SIMD_WIDTH * (size > SIMD_WIDTH and not best.is_for_lapack)
    return best._replace(members=np.pad(best.members, [(0, 0), (0, spare)]))


def _greedy_order(neighbours: list[list[int]], prefers_latest: bool) -> Iterator[int]:
    """Always take the column that brings the fewest new ones into the front (Levy 1971).

    A tie goes to the first column, which suits a band. With `prefers_latest` it goes to the one
    that changed last, which suits a tree.
    """
    growth, clock = [*map(len, neighbours)], itertools.count(1)
    queue = sorted((count, v, v) for v, count in enumerate(growth))
    entered, done = set[int](), set[int]()
    while queue:
        count, _, pivot = heapq.heappop(queue)
        if pivot in done or count != growth[pivot]:
            continue
        done.add(pivot)
        yield pivot
        for v in (v for v in neighbours[pivot] if v not in entered):
            entered.add(v)
            for u in neighbours[v]:
                growth[u] -= 1
                heapq.heappush(queue, (growth[u], -next(clock) if prefers_latest else u, u))


def _assign_slots(order: Iterable[int], neighbours: list[list[int]], widest: int) -> Front | None:
    """The front of an order, unless it needs more slots than `widest`."""
    slots, entries = [-1] * len(neighbours), [0] * len(neighbours)
    free, pivots, width = list[int](), list[int](), 0
    for pivot in order:
        for v in (v for v in neighbours[pivot] if slots[v] < 0):
            slots[v], entries[v] = free.pop() if free else width, len(pivots)
            width = max(width, slots[v] + 1)
        if width > widest:
            return None
        pivots.append(pivot)
        free.append(slots[pivot])
    members = np.zeros((len(pivots), width), int)
    members[entries, slots] = np.argsort(pivots)
    return Front(np.array(pivots), np.array(slots)[pivots], np.maximum.accumulate(members))
