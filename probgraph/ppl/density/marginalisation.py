"""Summing discrete latents out of a density, and drawing them again afterwards."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_value
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.identity import Identity
from probgraph.core.primitives.indexing import Index, InRange, Update, array_axes, fill
from probgraph.core.primitives.linalg.matrices import MatrixOp, Solve, SolveTriangular
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction, Sum
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.core.primitives.special import if_possible, log_both
from probgraph.core.rewrites.rule import addends
from probgraph.distributions.base.distribution import fitting_advice
from probgraph.distributions.constraints import Constraint
from probgraph.ppl import checks
from probgraph.ppl.labels.signatures import (
    Subscripts,
    index_items,
    index_key,
    signature_of,
)
from probgraph.ppl.spec.model_spec import ModelBase, bind
from probgraph.ppl.spec.variables import Latent, Term

MAX_ENTRIES = 2**26  # of a term, over all the values of a latent


class NotSummableError(ValueError):
    """A discrete latent has too many values, or entries that are tied, to be summed out."""


class SummedLatent(NamedTuple):
    """A latent that was summed out.

    Attributes:
        value: The leaf that stood for it.
        choices: The values that an entry can take.
        logits: (choice, *shape): their log probabilities given all else, up to a constant.
    """

    latent: Latent
    value: Node
    choices: np.ndarray
    logits: Node

    def draw(self, uniform: Node) -> Node:
        """The latent's value, given a uniform number for each entry."""
        masses = pg.cumsum(pg.exp(self.logits - pg.max(self.logits, 0)), 0)
        return int(self.choices[0]) + pg.sum(masses[:-1] <= uniform * masses[-1], 0)


def sum_out_all(
    model: ModelBase, terms: Mapping[Term, Node], max_choices: int = MAX_ENTRIES
) -> tuple[dict[Term, Node], list[SummedLatent]]:
    """Sum out each discrete latent that has a bound term. The records are in that order."""
    latents = [x for x in terms if isinstance(x, Latent) and x.distribution.support.is_discrete]
    terms, summed = dict(terms), []
    for latent in latents:
        with checks.about(latent.label):
            terms[latent] = pg.where(_is_allowed(latent, model), terms[latent], -np.inf)
    # Summing out a scalar ties together the entries of every array that it shares a term with.
    for latent in sorted(latents, key=lambda x: math.prod(x.shape))[::-1]:
        with checks.about(latent.label):
            terms, record = _sum_out(latent, model, terms, max_choices)
        summed.append(record)
    return terms, summed


def _supports(latent: Latent) -> list[Constraint]:
    if advice := fitting_advice(latent.distribution):
        raise ValueError(f"It is discrete, and cannot be summed out. {advice}")
    supports = [x for x in (latent.distribution.support, latent.restriction) if x is not None]
    if any(support.event_dim for support in supports):
        raise _refusal("its support ties its entries together")
    return supports


def _is_allowed(latent: Latent, model: ModelBase) -> Node:
    """Whether each entry is in its own support, since all are tried on the same values."""
    inside = bind(model, [support.contains(latent.node) for support in _supports(latent)])
    return functools.reduce(pg.logical_and, inside)


def _sum_out(
    latent: Latent, model: ModelBase, terms: Mapping[Term, Node], max_choices: int
) -> tuple[dict[Term, Node], SummedLatent]:
    """The bound terms, with all that depend on the latent merged into its own."""
    (value,), choices = bind(model, [latent.node]), choices_of(latent, model, max_choices)
    affected = dependents(toposort(terms.values()), [value])
    reading = {term: node for term, node in terms.items() if node in affected}

    def is_summed_already(x: Node) -> bool:
        return x in affected and (isinstance(x.op, Sum) or (x.op is pg.add and not x.ndim))

    logits, rest = [], []
    for term, node in reading.items():
        for part in addends(node, is_summed_already):
            if part.size * len(choices) > MAX_ENTRIES:
                raise _refusal(f"{term.label} is too large to compute for {len(choices)} values")
            first, last = dependency_range(part, value)
            if (first < last).any():
                raise _refusal(f"an entry of {term.label} depends on several of its entries")
            column = pg.expand_dims(choices, range(1, value.ndim + 1))
            every = pg.broadcast_to(column, (len(choices), *value.shape))
            rows = pg.reshape(pg.vectorize(part, {value: every}), (len(choices), part.size))
            owner = np.where(first == last, first, -1).astype(int).ravel()
            if (owner < 0).any():  # by `where`, which keeps ruled-out values out of the gradient
                rest.append(pg.sum(pg.where(owner < 0, rows[0], 0)))
            logits.append(sum_by_owner(rows, owner, value.size))
    # At a value that one term rules out, the others need not be numbers.
    joint = if_possible(functools.reduce(log_both, logits))
    joint = pg.reshape(joint, (len(choices), *value.shape))
    merged = functools.reduce(pg.add, rest, pg.sum(pg.logsumexp(joint, 0)))
    others = {term: node for term, node in terms.items() if term not in reading}
    return others | {latent: merged}, SummedLatent(latent, value, choices, joint)


def _refusal(
    reason: str, advice: str = "Sum it out yourself with pg.logsumexp and factor"
) -> NotSummableError:
    return NotSummableError(
        f"It is discrete, so it must be summed out, but {reason}. {advice}, or give it a "
        "continuous prior."
    )


def choices_of(latent: Latent, model: ModelBase, max_choices: int = MAX_ENTRIES) -> np.ndarray:
    """The whole numbers that some entry may take."""
    low, high = -math.inf, math.inf
    for support in _supports(latent):
        lower, upper = (x if x is None else known_value(*bind(model, [x])) for x in support.bounds)
        is_strict = getattr(support, "strict", False)
        if lower is not None:
            low = max(low, np.floor(lower.min()) + 1 if is_strict else np.ceil(lower.min()))
        if upper is not None:
            high = min(high, np.ceil(upper.max()) - 1 if is_strict else np.floor(upper.max()))
    if not 0 <= high - low < max_choices:
        raise _refusal(
            "its entries do not each have a known, finite set of values",
            "Bound it, as with support=constraints.integer_interval(0, 100)",
        )
    return np.arange(int(low), int(high) + 1)


def sum_by_owner(rows: Node, owner: np.ndarray, count: int) -> Node:
    """Sum (choice, entry of a term) to (choice, entry of a latent), by the entry each reads."""
    if np.array_equal(owner, np.arange(count)):
        return rows
    owned = np.flatnonzero(owner >= 0)
    if count == 1:
        return pg.sum(rows[:, owned], 1, keepdims=True)
    return pg.zeros((rows.shape[0], count)).at[:, owner[owned]].add(rows[:, owned])


def dependency_range(output: Node, leaf: Node) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, the first and the last entry of the leaf that it may depend on."""
    order = toposort([output])
    affected = dependents(order, [leaf])
    ends = []
    for sign in 1, -1:
        least = {leaf: sign * np.arange(leaf.size, dtype=float).reshape(leaf.shape)}
        for node in order:
            if node in affected and node is not leaf:
                operands = [least.get(x, np.full(x.shape, np.inf)) for x in node.inputs]
                least[node] = np.broadcast_to(_first_dependency(node, operands), node.shape)
        ends.append(sign * least.get(output, np.full(output.shape, np.inf)))
    return ends[0], ends[1]


def _first_dependency(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """For each entry of a node, the least of the `operands` at the entries that it reads."""
    op = node.op
    is_copy = isinstance(op, Identity) and len(operands) == 1
    if is_copy or isinstance(op, Elementwise | Cast | InRange):
        return functools.reduce(np.minimum, operands)
    if isinstance(op, Reshape | BroadcastTo | Concatenate):
        return op.evaluate(node, *operands)
    if isinstance(op, Contract):
        sides = zip(node.inputs, operands[::-1], (op.left, op.right), (op.right, op.left))
        for matrix, vector, rows, columns in sides:
            if matrix.is_constant and len(columns) == 1 and columns[0] in rows:
                # A zero in a design matrix reads nothing.
                read = np.where(known_value(matrix) == 0, np.inf, _min_to(vector, columns, rows))
                return _min_to(read, rows, op.out)
    if isinstance(op, Contract | Reduction | Transpose) and (signature := signature_of(node)):
        parts = [_min_to(x, names, signature[1]) for x, names in zip(operands, signature[0])]
        return functools.reduce(np.minimum, parts)
    if isinstance(op, MatrixOp) and not node.type.parts:
        # The matrices of a batch are apart, and so are the columns of a right-hand side.
        batch = operands[0].min((-2, -1), initial=np.inf)
        whole = np.expand_dims(batch, tuple(range(batch.ndim, node.ndim)))
        if isinstance(op, Solve | SolveTriangular):
            return np.minimum(whole, operands[1].min(-2, keepdims=True, initial=np.inf))
        for x in operands[1:]:
            whole = np.minimum(whole, x.min((-2, -1), keepdims=True, initial=np.inf))
        return whole
    if isinstance(op, Update) and all(x.is_constant for x in node.inputs[2:]):
        result, key = operands[0].copy(), fill(op.pattern, [*map(known_value, node.inputs[2:])])
        np.minimum.at(result, key, operands[1])
        return result
    if isinstance(op, Index):
        return _first_looked_up(node, operands)
    return np.array(min(x.min(initial=np.inf) for x in operands))


def _first_looked_up(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The same for a lookup. Where a position is not known, any entry on its axis may be read."""
    items, source = enumerate(index_items(node)), operands[0]
    unknown = tuple(i for i, x in items if isinstance(x, Node) and not x.is_constant)
    source = np.broadcast_to(source.min(unknown, keepdims=True), source.shape)
    keys = [known_value(x) if x.is_constant else np.zeros(x.shape, int) for x in node.inputs[1:]]
    by_key = functools.reduce(np.minimum, operands[1:], np.array(np.inf))
    if by_key.ndim:
        by_key = by_key.reshape(
            by_key.shape + (1,) * (node.ndim - array_axes(index_key(node)).stop)
        )
    return np.minimum(node.op.evaluate(node, source, *keys), by_key)


def _min_to(x: np.ndarray, names: Subscripts, result: Subscripts) -> np.ndarray:
    """The minimum over the axes that `result` lacks, with the others laid out as it has them."""
    kept = [name for name in names if name in result]
    x = x.min(tuple(i for i, name in enumerate(names) if name not in result), initial=np.inf)
    x = x.transpose([kept.index(name) for name in result if name in kept])
    return x[tuple(slice(None) if name in kept else None for name in result)]
