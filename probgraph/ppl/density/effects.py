"""The arrays of continuous unknowns in a model whose entries can be varied one at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.cumulative import Cumsum
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_value, rebuild, users
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.indexing import Index
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import BroadcastTo, Reshape
from probgraph.distributions import Distribution, Normal, constraints
from probgraph.distributions.base.distribution import typical_range
from probgraph.distributions.bijectors import biject_to
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.constraints import is_box, overlap
from probgraph.distributions.continuous.normal import normal_at
from probgraph.distributions.leave_one_out import given_rest
from probgraph.ppl.spec.model_spec import ModelBase, bind, bind_tree, variables_of
from probgraph.ppl.spec.variables import Latent


class Effect(NamedTuple):
    """A latent, or an invertible linear map of one, as bound graphs.

    Attributes:
        leaf: What stands for the latent.
        value: The leaf, or its map.
        prior: The distribution of each entry, given the draws of the rest.
        is_correlated: Whether that differs from the latent's own, and so must stand in for it.
        bounds: The bounds of the entries.
    """

    latent: Latent
    leaf: Node
    value: Node
    prior: Distribution
    is_correlated: bool
    bounds: constraints.Bounds

    def vary(self, places: np.ndarray, free: Node) -> tuple[Node, Node, Node, Node]:
        """Put unbounded coordinates in some flat places.

        Returns:
            The value with those entries moved; the log Jacobian of each, plus its log prior if
            they are correlated; and the coordinates of the draw and of the prior's bulk.
        """

        def at_places(x: Node) -> Node:
            return take_entries(pg.broadcast_to(x, self.value.shape), places, free)

        bounds = (x if x is None or not x.ndim else at_places(x) for x in self.bounds)
        bijector = biject_to(constraints.interval(*bounds))
        moved, log_weight = bijector.forward_and_log_det(free)
        if len(places) < self.value.size:
            rank = np.full(self.value.size, -1)
            rank[places] = np.arange(len(places))
            moved = pg.where(rank < 0, pg.ravel(self.value), moved[rank])
        moved = moved.reshape(self.value.shape)
        if self.is_correlated:
            log_weight += at_places(self.prior.log_prob(moved))
        ends = typical_range(self.prior) or (self.value, self.value)
        start, *bulk = (bijector.inverse(at_places(x)) for x in (self.value, *ends))
        return moved, pg.broadcast_to(log_weight, free.shape), start, pg.stack(bulk)


def effects_of(model: ModelBase, graphs: Sequence[Node]) -> Iterator[Effect]:
    """The effects with independent entries, last declared first, and then the correlated ones."""
    correlated: list[Effect] = []
    for x in variables_of(model, Latent)[::-1]:
        d, restriction = bind_tree(model, (unwrap_independent(x.distribution), x.restriction))
        supports = [d.support, restriction or constraints.real]
        (leaf,) = bind(model, [x.node])
        if leaf.size < 2 or d.support.is_discrete or not all(map(is_box, supports)):
            continue
        bounds = overlap(supports[0].bounds, supports[1].bounds)
        if not d.event_dim:
            yield (effect := Effect(x, leaf, leaf, d, False, bounds))
            if isinstance(d, Normal) and not restriction and leaf.ndim == 1:
                correlated += _linear_maps(effect._replace(is_correlated=True), d, graphs)
        elif prior := given_rest(d, leaf, np.ones(x.shape, bool)):
            correlated.append(Effect(x, leaf, leaf, prior, True, bounds))
    yield from correlated


def _linear_maps(effect: Effect, d: Normal, graphs: Sequence[Node]) -> Iterator[Effect]:
    """Each `matrix @ z` or `cumsum(z)` of a normal vector z, which may be scaled first."""
    z, order = effect.leaf, toposort(graphs)
    readers, varying = users(order), dependents(order, [z])
    scales = {z: pg.broadcast_to(d.scale, z.shape)}
    for x in readers[z]:
        if x.op is pg.multiply and x.shape == z.shape and not varying.issuperset(x.inputs):
            scales[x] = scales[z] * x.inputs[x.inputs[0] is z]
    white = (z - d.loc) / d.scale
    for x, scale in scales.items():
        for f in [f for f in readers[x] if f.shape == z.shape]:
            if isinstance(f.op, Cumsum):
                score, precision = pg.pad(-white / scale, (0, 1)), pg.pad(scale**-2, (0, 1))
                prior = normal_at(f, -pg.diff(score), precision[:-1] + precision[1:])
                yield effect._replace(value=f, prior=prior)
            elif isinstance(f.op, Contract):
                matrix = f.inputs[side := f.inputs[0] is x]
                if matrix.shape == (z.size, z.size) and matrix not in varying:
                    is_upright = (f.op.right if side else f.op.left)[0] == f.op.out[0]
                    matrix = matrix if is_upright else matrix.T
                    inverse = pg.linalg.inv(matrix)  # once for all draws, if the matrix is data
                    score, precision = -(white / scale) @ inverse, scale**-2 @ pg.square(inverse)
                    yield effect._replace(value=f, prior=normal_at(f, score, precision))


def take_entries(node: Node, places: np.ndarray, leaf: Node) -> Node:
    """`ravel(node)[places]`, computed for those entries alone as far back as ops read the leaf."""
    varying = dependents(toposort([node]), [leaf])

    @functools.cache
    def pick(x: Node, key: bytes) -> Node:
        x, places = _source(x, np.frombuffer(key, int))
        if np.array_equal(places, np.arange(x.size)):
            return pg.ravel(x)
        if x in varying and isinstance(x.op, Contract) and x.ndim == 1:
            operands = zip(x.inputs, (x.op.left, x.op.right))
            rows = [
                pg.take(y, places, subscripts.index(x.op.out[0]))
                if x.op.out[0] in subscripts
                else y
                for y, subscripts in operands
            ]
            return x.op(*rows)
        new: dict[Node, Node] = {}
        for y in toposort([x], stop=lambda y: not is_entrywise(y)):
            if is_entrywise(y):
                new[y] = rebuild(y, [new[operand] for operand in y.inputs])
            elif y is x:
                new[y] = pg.ravel(x)[places]
            else:
                new[y] = pick(pg.broadcast_to(y, x.shape), places.tobytes()) if y.ndim else y
        return pg.broadcast_to(new[x], places.shape)

    def is_entrywise(x: Node) -> bool:
        return x in varying and isinstance(x.op, Elementwise | Cast) and bool(x.ndim)

    return pick(node, places.astype(int).tobytes())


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
