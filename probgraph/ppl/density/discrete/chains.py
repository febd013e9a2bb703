"""Summing out discrete latents whose entries are tied only to their neighbours in some order.

With the entries in a row, let f[t] be the addends of the log density whose first entry is z[t].
If none reads beyond z[t + w], the entries are eliminated in turn by the forward algorithm,

    m[t + 1](z[t + 1], ..., z[t + w]) = logsumexp over z[t] of m[t] + f[t](z[t], ..., z[t + w]),

and drawn again from the last to the first. A Markov chain of order w has that form, and so do w
chains of first order that are observed together. Chains that nothing ties run side by side.

A table has a row for each value of a window of entries, numbered with z[t] as the leading digit.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.core.primitives.special import if_possible, log_both
from probgraph.core.rewrites.algebra import fold_constants
from probgraph.core.rewrites.phases import optimise
from probgraph.imports import importing
from probgraph.ppl.density.discrete.addends import sum_by_owner
from probgraph.ppl.density.discrete.dependence import rank_ranges
from probgraph.ppl.density.discrete.repeats import without_repeats

MAX_ROUNDS = 4  # of the search for an order, each of which finds more of the ties
MAX_PADDING = 4  # slots for each entry, up to which chains can be kept apart


class Chain:
    """The entries of some latents, laid out in slots of shape (steps, lanes).

    Args:
        choices: For each latent's leaf, the consecutive whole numbers that its entries can take.
        parts: The arrays of addends that read them.
        later: The latents that will be summed out afterwards. Short chains share a lane unless one
            of those is an array, whose entries that would tie together.

    Attributes:
        count: The most values that an entry has.
        spans: For each part, how many steps past its first entry an addend may read.
        width: The greatest span, w.
        owners: For each addend of each part, the slot of its first entry, or -1 if it reads none.
    """

    def __init__(
        self, choices: Mapping[Node, np.ndarray], parts: Sequence[Node], later: Iterable[Node]
    ) -> None:
        self.choices, self.parts = choices, parts
        self.count = max(map(len, choices.values()))
        ranks, ranges = min(_orders(list(choices), parts), key=lambda x: max(map(_span, x[1])))
        self.spans = [_span(x) for x in ranges]
        self.width = max(self.spans)
        step, lane = _lay_out(len(ranks), ranges, any(x.size > 1 for x in later))
        self.steps, self.lanes = int(step.max()) + 1, int(lane.max()) + 1
        slots = np.append(step * self.lanes + lane, -1)
        self.owners = [slots[first] for first, _ in ranges]
        self._slots = _by_leaf(slots[ranks], list(choices))

    def rows(self, span: int) -> int:
        """How many values a window has. Past any size that fits, it is a lower bound."""
        return self.count ** min(span + 1, 64)

    @property
    def size(self) -> int:
        """The entries of the largest table."""
        of_parts = (self.rows(span) * x.size for span, x in zip(self.spans, self.parts))
        return max(self.rows(self.width) * self.steps * self.lanes, *of_parts)

    def trials(self, span: int) -> dict[Node, Node]:
        """A batch of values of the latents, in which every window takes each of its values once.

        Entries that are span + 1 steps apart are equal, so one evaluation serves all the windows.
        """
        values, windows = self._periodic(span)
        return dict(zip(values, pg.vectorize(list(values.values()), windows)))

    def eliminate(self) -> tuple[Node, Node]:
        """The log of the sum over all values, and the table m[t] + f[t] of every step."""
        tables, rest = [], []
        for part, span, owner in zip(self.parts, self.spans, self.owners):
            values, windows = self._periodic(span)
            # Lookups would hide a formula from the rules that stabilise it. Constants are left
            # unfolded, since float32 has other thresholds.
            stable = optimise([part], [fold_constants.name], final=False)
            (table,) = without_repeats(substitute(stable, values))
            table = pg.vectorize(table, windows)
            while owner.ndim and owner.size and (owner == owner[..., :1]).all():
                table, owner = pg.sum(table, -1), owner[..., 0]
            table, owner = pg.reshape(table, (self.rows(span), owner.size)), owner.ravel()
            if (owner < 0).any():  # by `where`, which keeps ruled-out values out of the gradient
                rest.append(pg.sum(pg.where(owner < 0, table[0], 0)))
            if (owner >= 0).any():
                tables.append(self._by_step(table, owner, span))
        factors, *rest = without_repeats([self._factors(tables), *rest])
        totals, _, joint = self._forward(factors)
        return functools.reduce(pg.add, rest, pg.sum(totals)), joint

    def draw(self, joint: Node, uniforms: Mapping[Node, Node]) -> dict[Node, Node]:
        """The latents, from the tables of `eliminate` and a uniform number for each entry."""
        noise = pg.zeros(self.steps * self.lanes)
        for leaf, slots in self._slots.items():
            noise = noise.at[slots].set(uniforms[leaf])
        states, lanes = self.count**self.width, np.arange(self.lanes)

        def step(later: Node, row: tuple[Node, Node]) -> tuple[Node, Node]:
            table, uniform = row
            digit = pick(table.reshape(self.count, states, self.lanes)[:, later, lanes], uniform)
            return (digit * states + later) // self.count, digit

        rows = joint, noise.reshape(self.steps, self.lanes)
        digits = pg.ravel(pg.loop(step, np.zeros(self.lanes, int), rows, reverse=True)[1])
        return {x: int(self.choices[x][0]) + digits[slots] for x, slots in self._slots.items()}

    def context(self, logs: Node, owner: np.ndarray) -> Node:
        """For each trial and slot, the log of the sum over its lane of the other slots' factors.

        Args:
            logs: The addends, for each of the `trials` of the whole width.
            owner: The slot of each.
        """
        factors = self._factors([self._by_step(logs, owner, self.width)])
        _, before, _ = self._forward(factors)
        padding, states = self._padding(), self.count**self.width

        def step(after: Node, row: tuple[Node, Node, Node]) -> tuple[Node, Node]:
            table, unused, message = row
            ahead = (unused[:, None] + after).reshape(states, self.count, self.lanes)
            earlier = pg.logsumexp(ahead + table.reshape(ahead.shape), 1)
            return earlier, (message[:, None] + ahead).reshape(table.shape)

        last = np.where(np.arange(states)[:, None] == np.zeros(self.lanes), 0, -math.inf)
        _, found = pg.loop(step, last, (factors, padding, before), reverse=True)
        step_of = np.arange(self.steps)
        found = found[step_of, self._rotation(self.width, -step_of).T]
        return found.reshape(self.rows(self.width), self.steps * self.lanes)

    def _periodic(self, span: int) -> tuple[dict[Node, Node], dict[Node, np.ndarray]]:
        """The latents as repeats of one window of digits, and every value of that window."""
        window, values = pg.tensor("window", span + 1, int), {}
        for leaf, slots in self._slots.items():
            low, high = map(int, self.choices[leaf][[0, -1]])
            value = pg.astype(pg.minimum(low + window, high), leaf.dtype)
            values[leaf] = value[slots // self.lanes % (span + 1)]
        powers = self.count ** np.arange(span, -1, -1)
        return values, {window: np.arange(self.rows(span))[:, None] // powers % self.count}

    def _forward(self, factors: Node) -> tuple[Node, Node, Node]:
        """Each lane's total, each m[t] and each m[t] + f[t]."""
        states = self.count**self.width

        def step(before: Node, factor: Node) -> tuple[Node, tuple[Node, Node]]:
            joint = if_possible(log_both(pg.repeat(before, self.count, 0), factor))
            return pg.logsumexp(joint.reshape(self.count, states, self.lanes), 0), (before, joint)

        last, (before, joint) = pg.loop(step, pg.zeros((states, self.lanes)), factors)
        return last[0], before, joint

    def _factors(self, tables: Sequence[Node]) -> Node:
        """Every f[t], as the sum of tables whose windows may be narrower."""
        if (padding := self._padding()).any() or not tables:
            tables = [*tables, pg.constant(padding)]
        spread = [pg.repeat(x, self.rows(self.width) // x.shape[1], 1) for x in tables]
        # At a value that one term rules out, the others need not be numbers.
        return if_possible(functools.reduce(log_both, spread))

    def _padding(self) -> np.ndarray:
        """(step, digit, lane): -inf for a value that a slot lacks. An empty one has only 0."""
        counts = np.ones(self.steps * self.lanes, int)
        for leaf, slots in self._slots.items():
            counts[slots] = len(self.choices[leaf])
        is_value = np.arange(self.count)[:, None] < counts.reshape(self.steps, 1, self.lanes)
        return np.where(is_value, 0, -math.inf)

    def _by_step(self, table: Node, owner: np.ndarray, span: int) -> Node:
        """Add up (trial, addend) to (step, value of its window, lane)."""
        size, step = self.steps * self.lanes, np.arange(self.steps)
        if np.bincount(owner[owner >= 0]).max(initial=0) not in (1, 2):
            total = sum_by_owner(table, owner, size)
        else:  # by lookups, which `without_repeats` can follow
            layers, left = [], np.flatnonzero(owner >= 0)
            while len(left):
                slots, first = np.unique(owner[left], return_index=True)
                source, is_read = np.full(size, left[0]), np.isin(np.arange(size), slots)
                source[slots], left = left[first], np.delete(left, first)
                layers.append(pg.where(is_read, table[:, source], 0))
            total = functools.reduce(pg.add, layers)
        total = total.reshape(self.rows(span), self.steps, self.lanes)
        return (
            total[self._rotation(span, step), step[:, None]] if span else pg.swapaxes(total, 0, 1)
        )

    def _rotation(self, span: int, places: np.ndarray) -> np.ndarray:
        """For each number of places, each window's value with its digits rotated to the right."""
        value, low = np.arange(self.rows(span)), self.count ** (places[:, None] % (span + 1))
        return value % low * (self.rows(span) // low) + value // low


def pick(logits: Node, uniform: Node) -> Node:
    """The position along the first axis at which the distribution function passes `uniform`."""
    masses = pg.cumsum(pg.exp(logits - pg.max(logits, 0)), 0)
    return pg.sum(masses[:-1] <= uniform * masses[-1], 0)


_Ranges = Sequence[np.ndarray]  # the first and the last rank that each addend reads, or -1 twice


def _span(ranges: _Ranges) -> int:
    return int((ranges[1] - ranges[0]).max(initial=0))


def _by_leaf(flat: np.ndarray, leaves: Sequence[Node]) -> dict[Node, np.ndarray]:
    pieces = np.split(flat, np.cumsum([x.size for x in leaves])[:-1])
    return {leaf: x.reshape(leaf.shape) for leaf, x in zip(leaves, pieces)}


def _orders(
    leaves: Sequence[Node], parts: Sequence[Node]
) -> Iterator[tuple[np.ndarray, list[_Ranges]]]:
    """Orders to try: the rank of each entry, and the ranks that each part then reads.

    The entries are taken as they are written, then with those that are tied brought together, and
    last by the reverse Cuthill-McKee algorithm. The sum is the same in any order.
    """
    with importing:
        from scipy.sparse import csgraph, csr_array

    def measure(order: np.ndarray) -> tuple[np.ndarray, list[_Ranges]]:
        ranks = np.argsort(order)
        found = rank_ranges(parts, _by_leaf(ranks.astype(float), leaves))
        return ranks, [[np.where(np.isfinite(x), x, -1).astype(int) for x in y] for y in found]

    times = np.concatenate([(np.arange(x.size) + 0.5) / x.size for x in leaves])
    order, ties = np.argsort(times, kind="stable"), csr_array((len(times), len(times)), dtype=bool)
    for _ in range(MAX_ROUNDS):
        yield (found := measure(order))
        if max(map(_span, found[1])) <= 1:
            return
        for first, last in found[1]:
            ends = order[first[first < last]], order[last[first < last]]
            ties += csr_array((np.ones(len(ends[0]), bool), ends), ties.shape)
        _, component = csgraph.connected_components(ties, directed=False)
        order, previous = np.lexsort([times, component]), order
        if np.array_equal(order, previous):
            break
    yield measure(csgraph.reverse_cuthill_mckee(ties))


def _lay_out(
    size: int, ranges: Sequence[_Ranges], keep_apart: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The step and the lane of each rank. A chain ends wherever no addend reads across."""
    crossing = np.zeros(size, int)
    for first, last in ranges:
        crossing += np.bincount(first[first >= 0], minlength=size)
        crossing -= np.bincount(last[first >= 0], minlength=size)
    lengths = np.diff(np.flatnonzero(np.cumsum(crossing) == 0), prepend=-1)
    longest = int(lengths.max())
    starts = np.arange(len(lengths)) * longest
    if len(lengths) * longest > (MAX_PADDING if keep_apart else 1) * size:
        end = 0
        for i, length in enumerate(lengths.tolist()):
            room = -end % longest
            starts[i] = end if length <= room else end + room
            end = starts[i] + length
    places = np.arange(size) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return places % longest, places // longest
