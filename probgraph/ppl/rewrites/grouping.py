"""Computing once the entries of an array that are the same function of the latents."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import known_value, substitute
from probgraph.core.node import Node, toposort
from probgraph.core.ops.casting import Cast
from probgraph.core.ops.pointwise import Elementwise
from probgraph.ppl.rewrites.affine import Affine, affine_form


class Groups(NamedTuple):
    """Rows sorted into groups.

    Attributes:
        of_row: Each row's group, numbered in the order of the keys.
        members: A row of each group.
    """

    of_row: np.ndarray
    members: np.ndarray


def group_rows(keys: Iterable[np.ndarray], count: int, most: float) -> Groups | None:
    """The rows that agree in every key, or None as soon as there are more than `most` groups."""
    groups = Groups(np.zeros(count, int), np.zeros(1, int))
    for key in keys:
        if np.array_equal(key, key[groups.members][groups.of_row]):
            continue
        distinct, codes = np.unique(key, return_inverse=True)
        if len(distinct) > most:
            return None
        _, members, of_row = np.unique(groups.of_row * len(distinct) + codes, True, True)
        if len(members) > most:
            return None
        groups = Groups(of_row, members)
    return groups


def bucket(count: int) -> int:
    """The least of 1, 2, ..., 8, 10, 12, 14, 16, 20, 24, ... that holds `count`.

    Padded to this, new data with about as many groups find their kernel compiled.
    """
    step = 2 ** max(count.bit_length() - 3, 0)
    return -(-count // step) * step


def distinct_entries(node: Node, weights: np.ndarray) -> tuple[Node, np.ndarray] | None:
    """A shorter vector and its weights, with the same weighted sum. Weights of zero are dropped."""

    def is_entrywise(x: Node) -> bool:
        return isinstance(x.op, Elementwise | Cast) and x.shape == node.shape and not x.is_constant

    weights = np.broadcast_to(weights, node.shape).ravel()
    live = np.flatnonzero(weights)
    operands = [
        x for x in toposort([node], stop=lambda x: not is_entrywise(x)) if not is_entrywise(x)
    ]
    forms: dict[Node, Affine] = {}
    for x in operands:
        if x.ndim:
            if (form := affine_form(x, node.size // 2)) is None:
                return None
            forms[x] = form.broadcast(node.shape).moved(lambda array: array.ravel()[live])
    keys = (key for f in forms.values() for key in (f.offset, *(k for s in f.slots for k in s[1:])))
    if not len(live) or (groups := group_rows(keys, len(live), node.size / 2)) is None:
        return None

    # The padding repeats groups, and shares their weight.
    kept = np.arange(bucket(len(groups.members))) % len(groups.members)
    totals = np.bincount(groups.of_row, weights[live]) / np.bincount(kept)
    rows = groups.members[kept]
    shorter = {x: _entries(x, form, node, live, rows) for x, form in forms.items()}
    # A scalar stays as it is, even if it is a sum over one of the arrays.
    return substitute([node], {x: x for x in operands} | shorter)[0], totals[kept]


def _entries(x: Node, form: Affine, whole: Node, live: np.ndarray, rows: np.ndarray) -> Node:
    if (value := known_value(x)) is not None:  # its own values, which need not be floats
        return pg.constant(np.broadcast_to(value, whole.shape).ravel()[live[rows]])
    return pg.astype(form.moved(lambda array: array[rows]).graph(), x.dtype)
