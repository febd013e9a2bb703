"""The sufficient statistics of a sum of squares.

For residuals r = X θ - y and [X y] = Q R, |r|² = |R (θ, -1)|², however many rows X has. Unlike
the normal equations, this loses nothing when the predictors are nearly collinear or far from zero.
"""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.ppl.rewrites.affine import Affine, Slot, affine_form
from probgraph.ppl.rewrites.grouping import bucket, group_rows

GATHER_COST = 8  # of reading a group effect and adding to its gradient, in multiply-adds
MOST_WORK = 2e10  # multiply-adds, for one factorisation
BLOCK_ROWS = 8192


def sum_of_squares(residual: Node, weights: np.ndarray) -> Node | None:
    """sum(weights * residual²), at a cost that does not grow with the rows, if that is cheaper."""
    if (form := affine_form(residual, residual.size // 2)) is None:
        return None
    live = np.flatnonzero(np.broadcast_to(weights, residual.shape))
    form = form.times(np.sqrt(weights)).moved(lambda array: array.ravel()[live])
    if not all(np.isfinite(x).all() for x in (form.offset, *(slot.weights for slot in form.slots))):
        return None
    parts = _within_groups(form) or [form]
    width = sum(len(columns) for columns in _columns(parts).values()) + 1
    rows = sum(len(part.offset) for part in parts)
    if width**2 < sum(map(_cost, parts)) and rows * width**2 < MOST_WORK:
        parts = [_triangular(parts)]
    if sum(map(_cost, parts)) > _cost(form) / 2:
        return None
    return pg.sum(pg.stack([pg.sum(pg.square(part.graph())) for part in parts]))


def _cost(form: Affine) -> int:
    return len(form.offset) * (1 + sum(1 if slot.is_dense else GATHER_COST for slot in form.slots))


def _columns(parts: list[Affine]) -> dict[Node, np.ndarray]:
    """The entries of each source that are read."""
    found: dict[Node, np.ndarray] = {}
    for source, columns, _ in (slot for part in parts for slot in part.slots):
        found[source] = np.union1d(found.get(source, columns[:1]), columns)
    return found


def _triangular(parts: list[Affine]) -> Affine:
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
            for source, read, weights in part.slots:
                places = starts[source] + np.searchsorted(columns[source], read[rows])
                block[np.arange(len(block)), places] += weights[rows]
            factor = np.linalg.qr(np.vstack([factor, block]), mode="r")
    entries = [(source, column) for source, read in columns.items() for column in read]
    slots = [Slot(x, np.full(width, i), factor[:, j]) for j, (x, i) in enumerate(entries)]
    return Affine(factor[:, -1], slots)


def _within_groups(form: Affine) -> list[Affine] | None:
    """A row for each group and group effect, and a triangle for what is left of the predictors.

    This is the QR factorisation by modified Gram-Schmidt, for all groups at once. It keeps the
    sparsity that one triangle over a thousand group effects would lose.
    """
    sparse = [slot for slot in form.slots if not slot.is_dense]
    dense = [slot for slot in form.slots if slot.is_dense]
    count = len(form.offset)
    groups = group_rows((slot.columns for slot in sparse), count, count / 2 / max(len(sparse), 1))
    if not sparse or groups is None:
        return None
    # With one group for each effect, as is usual, the effects are read with no gather at all.
    size = len(groups.members)
    size = size if size == sparse[0].source.size else bucket(size)
    members = np.resize(groups.members, size)  # the padding has weights of zero
    left = [slot.weights for slot in sparse + dense] + [form.offset]
    parts = []
    for first in range(len(sparse)):
        norms = np.sqrt(np.bincount(groups.of_row, left[0] ** 2))[groups.of_row]
        unit = np.divide(left[0], norms, out=np.zeros(count), where=norms > 0)
        *weights, offset = along = [np.bincount(groups.of_row, unit * x, size) for x in left]
        slots = [
            Slot(s.source, s.columns[members], w) for s, w in zip(sparse[first:] + dense, weights)
        ]
        parts.append(Affine(offset, slots))
        left = [x - unit * share[groups.of_row] for x, share in zip(left[1:], along[1:])]
    rest = Affine(left[-1], [slot._replace(weights=w) for slot, w in zip(dense, left)])
    return [*parts, _triangular([rest])]
