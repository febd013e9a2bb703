"""Computing once the entries of an array that are the same function of the latents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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


class Entries(NamedTuple):
    """Some entries of an array, as an entrywise function of affine forms.

    Attributes:
        places: Their positions in the flat array.
        forms: The operands that have axes, each with a row for each place.
        scalars: The other operands.
    """

    node: Node
    places: np.ndarray
    forms: dict[Node, Affine]
    scalars: list[Node]

    @classmethod
    def of(cls, node: Node, places: np.ndarray) -> Entries | None:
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
        for offset, slots in self.forms.values():
            yield offset
            yield from (key for slot in slots for key in slot[1:])

    def graph(self, rows: np.ndarray) -> Node:
        """A vector of those rows alone."""
        shorter = {x: self._operand(x, rows) for x in self.forms}
        # A scalar stays as it is, even if it is a sum over one of the arrays.
        return substitute([self.node], {x: x for x in self.scalars} | shorter)[0]

    def _operand(self, x: Node, rows: np.ndarray) -> Node:
        if (value := known_value(x)) is not None:  # its own values, which need not be floats
            return pg.constant(np.broadcast_to(value, self.node.shape).ravel()[self.places[rows]])
        return pg.astype(self.forms[x].moved(lambda array: array[rows]).graph(), x.dtype)


def distinct_entries(node: Node, weights: np.ndarray) -> tuple[Node, np.ndarray] | None:
    """A shorter vector and its weights, with the same weighted sum. Weights of zero are dropped."""
    weights = np.broadcast_to(weights, node.shape).ravel()
    live = np.flatnonzero(weights)
    if not len(live) or (entries := Entries.of(node, live)) is None:
        return None
    if (groups := group_rows(entries.keys(), len(live), node.size / 2)) is None:
        return None
    # The padding repeats groups, and shares their weight.
    kept = np.arange(bucket(len(groups.members))) % len(groups.members)
    totals = np.bincount(groups.of_row, weights[live]) / np.bincount(kept)
    return entries.graph(groups.members[kept]), totals[kept]
