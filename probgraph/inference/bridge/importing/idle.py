"""Finding the latents whose masked entries no part of the density reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_value
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.elementwise import SELECT
from probgraph.core.primitives.indexing import Index
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.inference.bridge.importing.sites import Kind, Site
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Term


def idle_latents(model: Model, sites: Sequence[Site]) -> set[str]:
    """Such as the entries that `obs_mask` makes for the data that are not missing."""
    found = set()
    for site in sites:
        is_masked = site.kind is Kind.LATENT and site.mask is not None and site.restriction is None
        if not is_masked or (mask := known_value(site.mask)) is None or site.prior is None:
            continue
        leaf, *terms = bind(
            model, [model[site.name], *(x.log_prob for x in variables_of(model, Term))]
        )
        masked = ~mask.reshape(mask.shape + (1,) * site.prior.build().event_dim)
        if not _reads(terms, leaf, np.broadcast_to(masked, leaf.shape)):
            found.add(site.name)
    return found


def _reads(outputs: Sequence[Node], leaf: Node, entries: np.ndarray) -> bool:
    """Whether any output may depend on those entries of the leaf."""
    order = toposort(outputs)
    affected, marks = dependents(order, [leaf]), {leaf: entries}
    for node in order:
        if node in affected and node is not leaf:
            operands = [marks.get(x, np.zeros(x.shape, bool)) for x in node.inputs]
            marks[node] = np.broadcast_to(_marked(node, operands), node.shape)
    return any(marks[x].any() for x in outputs if x in marks)


def _marked(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    op = node.op
    if op is SELECT and (taken := known_value(node.inputs[0])) is not None:
        return np.where(taken, *operands[1:])
    if isinstance(op, Elementwise | Cast):
        return functools.reduce(np.logical_or, operands)
    if isinstance(op, Reduction):
        return np.asarray(operands[0].any(op.axes))
    if isinstance(op, Reshape | Transpose | BroadcastTo | Concatenate):
        return op.evaluate(node, *operands)
    if isinstance(op, Index) and all(x.is_constant for x in node.inputs[1:]):
        return op.evaluate(node, operands[0], *map(known_value, node.inputs[1:]))
    return np.array(any(x.any() for x in operands))
