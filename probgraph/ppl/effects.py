"""The arrays of continuous unknowns in a model whose entries can be varied one at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import dependents, known_value, rebuild, users
from probgraph.core.node import Node, toposort
from probgraph.core.ops.casting import Cast
from probgraph.core.ops.contraction import Contract
from probgraph.core.ops.cumulative import Cumsum
from probgraph.core.ops.indexing import Index
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.shapes import BroadcastTo, Reshape
from probgraph.distributions import Distribution, Normal, constraints
from probgraph.distributions.bijectors import biject_to
from probgraph.distributions.bounds import is_box, overlap
from probgraph.distributions.combinators.independent import finest
from probgraph.distributions.distribution import typical_range
from probgraph.distributions.holders import nodes_of, rebuilt
from probgraph.distributions.leave_one_out import given_rest, normal_at
from probgraph.ppl.ledger import bind, variables_of
from probgraph.ppl.model import Model
from probgraph.ppl.variables import Latent

T = TypeVar("T")


class Effect(NamedTuple):
    """A latent, or an invertible linear map of one, as bound graphs.

    Attributes:
        leaf: What stands for the latent.
        value: The leaf, or its map.
        prior: The distribution of each entry, given the draws of the rest.
        is_correlated: Whether that differs from the latent's own, and so must stand in for it.
        bounds: Those of the entries.
    """

    latent: Latent
    leaf: Node
    value: Node
    prior: Distribution
    is_correlated: bool
    bounds: constraints.Bounds

    def along(self, places: np.ndarray, free: Node) -> tuple[Node, Node, Node, Node]:
        """Put unbounded coordinates in some flat places.

        Returns:
            The value with those entries moved; the log Jacobian of each, plus its log prior if
            they are correlated; and the coordinates of the draw and of the prior's bulk.
        """

        def picked(x: Node) -> Node:
            return entries(pg.broadcast_to(x, self.value.shape), places)

        bounds = (x if x is None or not x.ndim else picked(x) for x in self.bounds)
        bijector = biject_to(constraints.interval(*bounds))
        moved, log_weight = bijector.forward_and_log_det(free)
        if len(places) < self.value.size:
            moved = pg.ravel(self.value).at[places].set(moved)
        moved = moved.reshape(self.value.shape)
        if self.is_correlated:
            log_weight += picked(self.prior.log_prob(moved))
        ends = typical_range(self.prior) or (self.value, self.value)
        start, *bulk = (bijector.inverse(picked(x)) for x in (self.value, *ends))
        return moved, pg.broadcast_to(log_weight, free.shape), start, pg.stack(bulk)


def effects_of(model: Model, graphs: Sequence[Node]) -> Iterator[Effect]:
    """Those with independent entries, the last declared first, and then the correlated ones."""
    correlated: list[Effect] = []
    for x in variables_of(model, Latent)[::-1]:
        d, restriction = bound(model, (finest(x.distribution), x.restriction))
        supports = [d.support, restriction or constraints.real]
        (leaf,) = bind(model, [x.node])
        if leaf.size < 2 or d.support.is_discrete or not all(map(is_box, supports)):
            continue
        bounds = overlap(supports[0].bounds, supports[1].bounds)
        if not d.event_dim:
            yield Effect(x, leaf, leaf, d, False, bounds)
            if restriction or not isinstance(d, Normal):
                continue
            pairs = _linear_maps(leaf, d, graphs)
        else:
            pairs = iter([(leaf, given_rest(d, leaf, np.ones(x.shape, bool)))])
        correlated += [Effect(x, leaf, f, prior, True, bounds) for f, prior in pairs if prior]
    yield from correlated


def _linear_maps(z: Node, d: Normal, graphs: Sequence[Node]) -> Iterator[tuple[Node, Normal]]:
    """Each `matrix @ z` or `cumsum(z)`, where z may be scaled first, and its entries' priors."""
    order = toposort(graphs)
    readers, varying = users(order), dependents(order, [z])
    scaled = {z: pg.ones(z.shape)} if z.ndim == 1 else {}
    for x in readers[z] if scaled else ():
        if x.op is pg.multiply and x.shape == z.shape and not varying.issuperset(x.inputs):
            scaled[x] = scaled[z] * x.inputs[x.inputs[0] is z]
    for x, factor in scaled.items():
        score, precision = (d.loc - z) / pg.square(d.scale) / factor, (d.scale * factor) ** -2
        for f in [f for f in readers[x] if f.shape == z.shape]:
            if isinstance(f.op, Cumsum):
                later = functools.partial(pg.pad, pad_width=(0, 1))
                yield f, normal_at(f, score - later(score[1:]), precision + later(precision[1:]))
            elif isinstance(f.op, Contract):
                matrix = f.inputs[side := f.inputs[0] is x]
                if matrix.shape == (z.size, z.size) and matrix not in varying:
                    is_upright = (f.op.right if side else f.op.left)[0] == f.op.out[0]
                    inverse = pg.linalg.inv(matrix if is_upright else matrix.T)
                    yield f, normal_at(f, score @ inverse, precision @ pg.square(inverse))


def bound(model: Model, holder: T) -> T:
    """A distribution, or anything else that holds nodes, on the model's present data."""
    nodes = nodes_of(holder)
    return rebuilt(holder, dict(zip(nodes, bind(model, nodes))))


def entries(node: Node, places: np.ndarray) -> Node:
    """`ravel(node)[places]`, with the graph's last entrywise ops applied to those alone."""

    def is_entrywise(x: Node) -> bool:
        return isinstance(x.op, Elementwise | Cast) and bool(x.ndim)

    node, places = _source(node, places)
    if np.array_equal(places, np.arange(node.size)):
        return pg.ravel(node)
    new: dict[Node, Node] = {}
    for x in toposort([node], stop=lambda x: not is_entrywise(x)):
        if is_entrywise(x):
            new[x] = rebuild(x, [new[operand] for operand in x.inputs])
        elif x.ndim:
            source, positions = _source(pg.broadcast_to(x, node.shape), places)
            new[x] = pg.ravel(source)[positions]
        else:
            new[x] = x
    return pg.broadcast_to(new[node], places.shape)


def _source(node: Node, places: np.ndarray) -> tuple[Node, np.ndarray]:
    """Follow some flat places back through ops that only move entries."""
    while isinstance(node.op, Reshape | BroadcastTo | Index):
        source, *rest = node.inputs
        if not all(x.is_constant for x in rest):
            break
        positions = np.arange(source.size).reshape(source.shape)
        positions = node.op.evaluate(node, positions, *map(known_value, rest))
        node, places = source, np.ravel(positions)[places]
    return node, places
