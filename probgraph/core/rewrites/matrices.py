"""Rules that replace a formula of linear algebra by a cheaper and more accurate one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from probgraph.core.graph.node import Node, toposort
from probgraph.core.numpy.indexing import diagonal
from probgraph.core.primitives import reductions
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.creation import ones_like
from probgraph.core.primitives.elementwise import abs, log
from probgraph.core.primitives.identity import Bundle, results
from probgraph.core.primitives.linalg.matrices import Cholesky, Det, Inverse, Slogdet, Solve
from probgraph.core.primitives.shapes import reshape, transpose
from probgraph.core.rewrites.rule import bare, graph_rule, rule


@rule(Contract)
def inverse_to_solve(node: Node) -> Node | None:
    """inv(A) @ B -> solve(A, B), and likewise from the right."""
    sides, out = list(zip(map(bare, node.inputs), (node.op.left, node.op.right))), node.op.out
    for (inverse, labels), (b, others) in sides, sides[::-1]:
        if not isinstance(inverse.op, Inverse):
            continue
        (a,), (*batch, kept, summed) = inverse.inputs, labels
        if summed in out:
            a, kept, summed = a.mT, summed, kept
        if summed in out or kept in others or not set(batch) <= set(others) & set(out):
            continue
        rest = [label for label in others if label not in labels]
        b = transpose(b, [others.index(label) for label in (*batch, summed, *rest)])
        columns = reshape(b, (*b.shape[: len(batch) + 1], math.prod(b.shape[len(batch) + 1 :])))
        x = reshape(Solve()(a, columns), b.shape)
        return transpose(x, [[*batch, kept, *rest].index(label) for label in out])
    return None


@rule(log)
def log_determinant(node: Node) -> Node | None:
    """log(det(A)) -> slogdet(A), which does not overflow."""
    inner = bare(node.inputs[0])
    determinant = bare(inner.inputs[0]) if inner.op is abs else inner
    if not isinstance(determinant.op, Det):
        return None
    sign, size = results(Slogdet()(*determinant.inputs))
    return size if inner.op is abs else size + log(sign)


@graph_rule
def determinant_by_cholesky(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """slogdet(A) -> 2 sum(log(diag(L))), where the graph has L = cholesky(A) anyway."""
    order, cholesky = toposort(outputs), Cholesky(checked=True)
    factors = [x for x in order if x.op == cholesky and x.dtype.kind == "f"]
    powers = {x: (x, 1) for x in factors} | {bare(x.inputs[0]): (x, 2) for x in factors}
    replacements = {}
    for node in order:
        if isinstance(node.op, Slogdet) and (found := powers.get(bare(node.inputs[0]))):
            size = found[1] * reductions.sum(log(diagonal(found[0], 0, -2, -1)), -1)
            replacements[node] = Bundle()(ones_like(size), size)
    return replacements


RULES = (inverse_to_solve, log_determinant, determinant_by_cholesky)
