"""The degree of each node of a graph as a polynomial in some of its leaves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from probgraph.core.control_flow.cumulative import Cumsum
from probgraph.core.graph.node import Node, toposort
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.elementwise import (
    GUARD,
    SELECT,
    add,
    divide,
    multiply,
    negative,
    square,
    subtract,
)
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.primitives.identity import Annotation, Require
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.linalg.matrices import LinearSolve
from probgraph.core.primitives.linalg.signal import Convolve
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.core.primitives.sorting import Interp

AFFINE, QUADRATIC, NONLINEAR = 1, 2, 3
Degrees = Mapping[Node, int]  # of the nodes that read the leaves


def degrees_in(leaves: Iterable[Node], order: Sequence[Node]) -> dict[Node, int]:
    """The degree of each node of a sorted graph that reads the leaves, with all else fixed."""
    found = dict.fromkeys(leaves, AFFINE)
    for node in order:
        if not found.keys().isdisjoint(node.inputs):
            found[node] = min(degree_of(node, [found.get(x, 0) for x in node.inputs]), NONLINEAR)
    return found


def degree_of(node: Node, operands: Sequence[int]) -> int:
    """The degree of a node whose inputs have these degrees."""
    op = node.op
    if node.type.parts or node.dtype != np.float64:
        return NONLINEAR
    if op is multiply or isinstance(op, Contract):
        return sum(operands)
    if isinstance(op, Convolve):
        return AFFINE if sum(operands) == AFFINE and node.ndim == 1 else NONLINEAR
    if isinstance(op, Interp):
        return operands[2] if all(x.is_constant for x in node.inputs[:2]) else NONLINEAR
    if op is square:
        return 2 * operands[0]
    if op in (add, subtract, negative) or isinstance(op, Concatenate):
        return max(operands)
    if op in (SELECT, GUARD) or isinstance(op, LinearSolve):
        return NONLINEAR if operands[0] else max(operands)
    if op is divide or isinstance(op, Annotation | Require):
        return NONLINEAR if any(operands[1:]) else operands[0]
    if isinstance(op, Index | Update | Reshape | Transpose | BroadcastTo | Sum | Cumsum):
        keys = node.inputs[2 if isinstance(op, Update) else 1 :]
        return max(operands) if all(x.is_constant for x in keys) else NONLINEAR
    return NONLINEAR


def products_in(terms: Iterable[Node], degrees: Degrees) -> list[Node]:
    """The nodes that multiply two affine ones."""
    return [
        node
        for node in toposort(terms, stop=lambda x: degrees.get(x) != QUADRATIC)
        if degrees.get(node) == QUADRATIC and all(degrees.get(x) == AFFINE for x in node.inputs)
    ]


def links_entries(term: Node, degrees: Degrees) -> bool:
    """Whether a quadratic may multiply two different entries, as a smoothing prior does."""
    below = toposort(products_in([term], degrees), stop=lambda x: x not in degrees)
    return any(x.inputs and not isinstance(x.op, Elementwise) for x in below if x in degrees)


def mixes_nonlinearly(terms: Iterable[Node], degrees: Degrees) -> bool:
    """Whether an array's entries each read many nonlinear functions of the leaves, as in a network.

    No row then has a curvature of its own, so a sparse Gaussian would approximate the terms badly.
    """

    def mixes(node: Node) -> bool:
        if node.type.parts or node.op.calls_host:
            return True
        return isinstance(node.op, Contract | Cumsum | JaxOp) and bool(node.ndim)

    read = toposort(terms, stop=lambda x: x not in degrees)
    return any(mixes(x) for x in read if degrees.get(x) == NONLINEAR)


def scales_in(graphs: Iterable[Node], degrees: Degrees) -> list[Node]:
    """The nodes by which these graphs multiply or divide a polynomial in the leaves."""
    return [
        x
        for node in toposort(graphs, stop=lambda x: x not in degrees)
        if degrees.get(node, NONLINEAR) < NONLINEAR
        and (
            node.op in (multiply, divide) or isinstance(node.op, Contract | Convolve | LinearSolve)
        )
        for x in node.inputs
        if x not in degrees
    ]


def count_unknowns(scales: Sequence[Node]) -> int:
    """About how many unknown numbers some scales are copies or multiples of."""

    def is_source(x: Node) -> bool:
        if x.op in (multiply, divide):
            return not any(y.is_constant for y in x.inputs)
        return not (x.inputs and x.op.moves_entries)

    return sum(
        x.size for x in toposort(scales, stop=is_source) if is_source(x) and not x.is_constant
    )


def predictors_in(terms: Iterable[Node], degrees: Degrees) -> list[Node]:
    """The affine nodes through which some terms read the leaves.

    A density may use η in several forms, such as η + log(exposure) and y η. Those count as one.
    """
    chains: dict[Node, list[Node]] = {}
    for node in toposort(terms, stop=lambda x: degrees.get(x, AFFINE) == AFFINE):
        if degrees.get(node) == AFFINE:
            chain = [node]
            while isinstance(chain[-1].op, Elementwise):
                below = [x for x in chain[-1].inputs if x in degrees]
                if len(below) > 1 or below[0].shape != node.shape:
                    break
                chain += below
            shared = set(chains.get(chain[-1], chain))
            chains[chain[-1]] = [x for x in chain if x in shared]
    # A scale for each row is left to the learnt weights, or no cross-product could be kept.
    return [
        next((x for x in chain if x.op is not divide or not x.inputs[1].ndim), chain[-1])
        for chain in chains.values()
    ]
