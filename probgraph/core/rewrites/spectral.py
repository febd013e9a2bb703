"""Finding the functions of a matrix in a graph, before it is differentiated.

V f(w) V' is smooth at a repeated eigenvalue although V is not. To see it in any spelling, the axis
that runs over the eigenvalues is followed through the graph. Wherever it is summed away with two
factors of V on it, the sum is x' f(A) y, and is replaced by that.

A singular value decomposition is treated as `eigh` of A' A, with w = s² and U = A V / s.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Constant, constant, placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value, rebuild
from probgraph.core.graph.types import Type
from probgraph.core.numpy.indexing import with_length
from probgraph.core.primitives import elementwise as ops
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Cast, Threshold, astype, threshold
from probgraph.core.primitives.contraction import Contract, contract
from probgraph.core.primitives.creation import Iota, arange, eye
from probgraph.core.primitives.elementwise import equal
from probgraph.core.primitives.identity import Named, Output, results, stop_gradient
from probgraph.core.primitives.indexing import Index, InRange, Span
from probgraph.core.primitives.linalg.decompositions import Eigh, Svd, min_gap
from probgraph.core.primitives.linalg.matrices import Solve
from probgraph.core.primitives.linalg.matrix_functions import MatrixFunction
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import (
    BroadcastTo,
    Reshape,
    Transpose,
    broadcast_to,
    expand_dims,
    reshape,
)
from probgraph.core.rewrites.rule import graph_rule, number

_WHOLE = Span(None, None, None)
_AS_WRITTEN = Named("as written")  # a label that is not looked through
# The operands in which each of these ops is linear.
_LINEAR = {ops.multiply: (0, 1), ops.MASK: (1,), ops.divide: (0,), ops.negative: (0,)}


class _Decomposition:
    """One decomposition, and the scalars in which functions of its eigenvalues are written.

    Attributes:
        matrix: A, transposed if it is known to be wide.
        must_be_square: Whether the graph reads the vectors of an `svd` with `full_matrices`.
    """

    def __init__(self, a: Node, is_svd: bool) -> None:
        rows, columns = a.type.shape[-2:]
        self.is_svd, self.must_be_square = is_svd, False
        self.is_wide = rows is not None and columns is not None and rows < columns
        self.matrix, self.batch = a.mT if self.is_wide else a, a.shape[:-2]
        parts = results(Svd(False, True)(a) if is_svd else Eigh()(a))
        self.values = parts[is_svd]
        self.vectors = parts[1] if not is_svd else parts[0] if self.is_wide else parts[2].mT
        self.eigenvalue = placeholder(Type((), a.dtype))
        self.parameters: dict[Node, Node] = {}

    def parameter(self, x: Node) -> Node:
        """A scalar to stand for x, which has at most one entry for each matrix of the batch."""
        if isinstance(x.op, Constant) and not x.ndim:
            return x
        return self.parameters.setdefault(x, placeholder(x.type.with_shape(())))


class _Term(NamedTuple):
    """A node written as weight(w) along an axis, times V' x along it for each factor x.

    Attributes:
        axis: It comes after those of the batch, which are the node's first.
        picked: The positions of the eigenvalues that are left on it, if it was indexed.
        diagonal: Whether the node is diag(weight(w)), on its last two axes.
    """

    source: _Decomposition
    axis: int
    weight: Node
    factors: tuple[Node, ...] = ()
    picked: Node | None = None
    diagonal: bool = False

    def matches(self, other: _Term) -> bool:
        return self.source is other.source and self.picked is other.picked


Terms = dict[Node, _Term]


@graph_rule
def matrix_functions(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """V f(w) V' -> f(A), whose derivatives hold at repeated eigenvalues."""
    terms: Terms = {}
    source_of, replacements = functools.cache(_Decomposition), {}
    for node in toposort(outputs):
        whole = node.inputs[0] if isinstance(node.op, Output) else node
        if isinstance(whole.op, Eigh | Svd) and whole.inputs[0].dtype.kind == "f":
            if not node.type.parts:
                terms[node] = _result(source_of(whole.inputs[0], isinstance(whole.op, Svd)), node)
        elif any(x in terms for x in node.inputs) and node.op != _AS_WRITTEN:
            if isinstance(found := _follow(node.op, node, terms), _Term):
                if not _is_stretched(node, found, terms):
                    terms[node] = found
            elif found is not None:
                shape = [m if n is None else n for n, m in zip(node.type.shape, found.shape)]
                replacements[node] = broadcast_to(astype(found, node.dtype), shape)
    return replacements


def _is_stretched(node: Node, term: _Term, terms: Terms) -> bool:
    """Whether the node repeats a single eigenvalue along its axis, by broadcasting."""
    lengths = [x.type.shape[terms[x].axis] for x in node.inputs if x in terms]
    return 1 in lengths and node.type.shape[term.axis] != 1


def _result(source: _Decomposition, node: Node) -> _Term:
    """The term of one result of the decomposition."""
    w, rank, side = source.eigenvalue, len(source.batch), source.matrix.shape[-1]
    if node.ndim == rank + 1:
        return _Term(source, rank, ops.sqrt(w) if source.is_svd else w)
    weight = constant(1, w.dtype)
    x = broadcast_to(eye(side, dtype=w.dtype), (*source.batch, side, side))
    if source.is_svd:
        source.must_be_square |= node.inputs[0].op.full
        if (node.op.position == 0) != source.is_wide:
            weight, x = 1 / ops.sqrt(w), source.matrix
        if node.op.position == 2:
            return _Term(source, rank, weight, (x.mT,))
    return _Term(source, rank + 1, weight, (x,))


@functools.singledispatch
def _follow(op: Any, node: Node, terms: Terms) -> _Term | Node | None:
    """The node's term; or its replacement, if it sums the axis away; or None."""
    return terms[node.inputs[0]] if isinstance(op, Named) else None


@_follow.register(Transpose | Index | Reshape | BroadcastTo)
def _(op: Any, node: Node, terms: Terms) -> _Term | None:
    x = node.inputs[0]
    term, places = terms[x], _new_places(node)
    rank = len(term.source.batch)
    if places is None:
        return _index_term(node, term) if isinstance(op, Index) and not term.diagonal else None
    if places[:rank] != list(range(rank)) or node.type.shape[:rank] != x.type.shape[:rank]:
        return None
    if term.diagonal:
        return term if node.ndim == x.ndim else None
    axis, to_shape = places[term.axis], reshape if isinstance(op, Reshape) else broadcast_to
    factors = (
        op(each)
        if isinstance(op, Transpose | Index)
        else to_shape(each, with_length(node.shape, axis, each.shape[term.axis]))
        for each in term.factors
    )
    return term._replace(axis=axis, factors=tuple(factors))


def _index_term(node: Node, term: _Term) -> _Term | None:
    """The term of an index that only sorts or selects the eigenvalues."""
    x, *operands = node.inputs
    items = [item for item in node.op.pattern if item is not Ellipsis]
    others = [item for i, item in enumerate(items) if i != term.axis]
    if node.ndim != x.ndim or any(item != _WHOLE for item in others):
        return None
    before = arange(term.source.values.shape[-1]) if term.picked is None else term.picked
    if operands and isinstance(operands[0].op, InRange):  # which also reads the axis's length
        return term._replace(picked=before[operands[0].inputs[0]])
    return term._replace(picked=Index((items[term.axis],))(before, *operands))


@_follow.register(Elementwise | Cast)
def _(op: Any, node: Node, terms: Terms) -> _Term | None:
    followed = [x for x in node.inputs if x in terms]
    own = [terms[x] for x in followed]
    term, rank = own[0], len(own[0].source.batch)
    axis, *other_axes = {terms[x].axis + node.ndim - x.ndim for x in followed}
    batch = term.source.matrix.type.shape[:rank]
    if other_axes or any(each.diagonal or not term.matches(each) for each in own):
        return None
    if rank and any(x.ndim < node.ndim for x in followed):
        return None
    if node.dtype.kind == "c" or any(m == 1 != n for m, n in zip(batch, node.type.shape)):
        return None
    if not term.factors and node.ndim == rank + 2 and _makes_diagonal(node, followed[0]):
        return term._replace(axis=rank + 1, diagonal=True)
    others = {x: _unbroadcast(x, node.ndim) for x in node.inputs if x not in terms}
    factors = [x for each in own for x in each.factors] * (2 if op is ops.square else 1)
    if not factors:
        if any(n != 1 for x in others.values() for n in x.type.shape[rank:]):
            return None
        parameter = term.source.parameter
        weights = (terms[x].weight if x in terms else parameter(others[x]) for x in node.inputs)
        return term._replace(axis=axis, weight=op(*weights))

    places = {i for i, x in enumerate(node.inputs) if x in terms and terms[x].factors}
    is_linear = op is ops.square or places <= {*_LINEAR.get(op, ())}
    is_level = all(x.type.shape[axis] == 1 for x in others.values() if x.ndim)
    if not is_linear or not is_level or len(factors) > 2:
        return None
    factors = [expand_dims(x, range(node.ndim - x.ndim)) for x in factors]
    if others:
        factors[0] = op(*(others.get(x, factors[0]) for x in node.inputs))
    weight = term.weight if others else op(*(each.weight for each in own))
    shape = with_length(node.shape, axis, factors[0].shape[axis])
    factors = [broadcast_to(x, shape) for x in factors]
    return term._replace(axis=axis, weight=weight, factors=tuple(factors))


def _makes_diagonal(node: Node, x: Node) -> bool:
    """Whether the node is where(I, x, 0) or I * x, for an identity matrix I."""
    if node.op is ops.SELECT:
        return _is_identity(node.inputs[0]) and node.inputs[1] is x and number(node.inputs[2]) == 0
    return node.op is ops.multiply and any(map(_is_identity, node.inputs))


@_follow.register
def _(op: reductions.Sum, node: Node, terms: Terms) -> Node | None:
    term = terms[node.inputs[0]]
    if len(term.factors) != 2 or term.axis not in op.axes:
        return None
    return _apply_matrix_function(node, term, lambda x: op(x * term.factors[1]))


@_follow.register
def _(op: Contract, node: Node, terms: Terms) -> _Term | Node | None:
    sides = zip(node.inputs, (op.left, op.right))
    (a, left), (b, right) = sorted(
        sides, key=lambda s: -len(terms[s[0]].factors) if s[0] in terms else 1
    )
    term, other, out = terms[a], terms.get(b), op.out
    label, batch = left[term.axis], left[: len(term.source.batch)]
    keeps_batch = out[: len(batch)] == batch
    if not term.factors:
        return None
    if label not in right:
        if not keeps_batch or len(term.factors) != 1:
            return None
        moved = contract(term.factors[0], left, b, right, out)
        return term._replace(axis=out.index(label), factors=(moved,))
    if other is None or not term.matches(other) or right[: len(batch)] != batch:
        return None
    term = term._replace(weight=term.weight * other.weight)
    if other.diagonal:  # a product with the weights, after which the axis has the other label
        new = right[-1] if right[-2] == label else right[-2]
        if label in out or new in left:
            return None
        left, right, label = tuple(new if x == label else x for x in left), (*batch, new), new
    elif right[other.axis] != label:
        return None
    if len(term.factors) == len(other.factors) == 1 and label not in out:
        return _apply_matrix_function(
            node, term, lambda x: contract(x, left, other.factors[0], right, out)
        )
    if other.factors or len(right) != len(batch) + 1:
        return None
    if label in out and keeps_batch:
        order = Transpose(tuple(map(left.index, out)))
        return term._replace(axis=out.index(label), factors=tuple(map(order, term.factors)))
    if label not in out and len(term.factors) == 2:
        return _apply_matrix_function(
            node, term, lambda x: contract(x, left, term.factors[1], left, out)
        )
    return None


@_follow.register
def _(op: Solve, node: Node, terms: Terms) -> _Term | Node | None:
    """The inverse of diag(d) is diag(1 / d), and that of V is V'."""
    (a, b), term = node.inputs, terms.get(node.inputs[0])
    inner = a.inputs[0] if isinstance(a.op, Transpose) else a
    if term is not None and term.diagonal:
        inverse = placeholder(a.type)
        terms[inverse] = term._replace(weight=1 / term.weight)
    elif term is not None and inner is term.source.vectors and not term.source.is_svd:
        inverse = a.mT
        terms[inverse] = term._replace(axis=2 * a.ndim - 3 - term.axis)
    else:
        return None
    product = inverse @ b
    return _follow(product.op, product, terms)


def _apply_matrix_function(node: Node, term: _Term, finish: Callable[[Node], Node]) -> Node:
    """The node's replacement: `finish` of f(A) times the term's first factor, along its axis.

    If it depends on the values whether that equals the node, the choice is made at run time.
    """
    source, weight, conditions = term.source, term.weight, []
    a, w, rank = source.matrix, source.values, len(source.batch)
    if source.is_svd:
        eps = threshold(lambda limits: limits.eps, w.dtype)
        a, w = a.mT @ a, ops.square(ops.maximum(w, eps * w[..., :1]))
    if term.picked is not None:
        low, high, is_band = _band(source.values, w, term.picked)
        is_inside = (source.eigenvalue >= source.parameter(low)) & (
            source.eigenvalue <= source.parameter(high)
        )
        weight, conditions = ops.where(is_inside, weight, 0), [is_band]
    used = set(toposort([weight]))
    given = {x: scalar for x, scalar in source.parameters.items() if scalar in used}
    function = MatrixFunction(Body([source.eigenvalue, *given.values()], [weight]))
    parameters = [broadcast_to(reshape(x, (*x.shape[:rank], 1)), (*source.batch, 1)) for x in given]
    if source.is_svd:
        conditions.append(_suits_squaring(source, function.derivatives(w, parameters, 1)[0]))

    matrix, axes = function.of(w, source.vectors, a, (), parameters), range(term.factors[0].ndim)
    out = ["new" if i == term.axis else i for i in axes]
    smooth = finish(contract(matrix, [*axes[:rank], "new", term.axis], term.factors[0], axes, out))
    if not conditions:
        return smooth
    written = rebuild(node, [_AS_WRITTEN(x) for x in node.inputs])
    return ops.where(functools.reduce(ops.logical_and, conditions), smooth, written)


def _band(values: Node, w: Node, picked: Node) -> tuple[Node, Node, Node]:
    """The least and greatest picked w, and whether only the picked lie in or near that range."""

    def ends(x: Node) -> list[Node]:
        return [end(x[..., picked], -1, keepdims=True) for end in (reductions.min, reductions.max)]

    (low, high), margin = ends(values), min_gap(values)
    counts = reductions.sum(arange(w.shape[-1])[:, None] == picked, -1)
    is_near = (values >= low - margin) & (values <= high + margin)
    low, high = ends(stop_gradient(w))
    return low, high, reductions.all(counts == is_near)


def _suits_squaring(source: _Decomposition, weights: Node) -> Node:
    """Whether to use A' A, which costs digits: only at a near tie, and if f drops each small s."""
    s, (rows, columns) = source.values, source.matrix.shape[-2:]
    share = Threshold(1e-3 if s.dtype == "float64" else 0.03, single=0.03)()
    is_small = s <= share * s[..., :1]
    is_tied = reductions.any(s[..., :-1] - s[..., 1:] <= 1e-3 * s[..., :1])
    is_complete = rows == columns if source.must_be_square else rows >= columns
    is_needed = is_tied | reductions.any(is_small)
    return is_needed & reductions.all(~is_small | (weights == 0)) & is_complete


def _new_places(node: Node) -> list[int] | None:
    """Where a transpose, broadcast, index or reshape puts each axis, if it keeps them all whole."""
    op, (x, *lengths) = node.op, node.inputs
    if isinstance(op, Transpose):
        return [op.axes.index(i) for i in range(x.ndim)]
    if isinstance(op, BroadcastTo):
        return list(range(node.ndim - x.ndim, node.ndim))
    if isinstance(op, Index):
        items = [item for item in op.pattern if item is not Ellipsis]
        places = [i for i, item in enumerate(items) if item is not None]
        return places if all(items[i] == _WHOLE for i in places) else None
    if x.ndim == 1 and node.type.shape.count(1) == node.ndim - 1:
        return [next(i for i, n in enumerate(node.type.shape) if n != 1)]
    places = []
    for i, (n, length) in enumerate(zip(node.type.shape, lengths)):
        old = x.shape[len(places)] if len(places) < x.ndim else None
        if old is length or (isinstance(old, int) and old == n):
            places.append(i)
        elif n != 1:
            return None
    return places if len(places) == x.ndim else None


def _unbroadcast(x: Node, ndim: int) -> Node:
    """x without the broadcasts that it was computed from. It is a scalar, or has `ndim` axes."""

    def is_followed(node: Node) -> bool:
        adds_axes = isinstance(node.op, Index) and _new_places(node) is not None
        return adds_axes or isinstance(node.op, Elementwise | Cast | BroadcastTo)

    def pad(node: Node, ndim: int) -> Node:
        return expand_dims(node, range(ndim - node.ndim)) if node.ndim else node

    new: dict[Node, Node] = {}
    for node in toposort([x], stop=lambda node: not is_followed(node)):
        value = node.op.value if node.ndim and isinstance(node.op, Constant) else None
        if value is not None and value.size and (value == value.flat[0]).all():
            new[node] = constant(value.flat[0])
        elif not is_followed(node):
            new[node] = node
        elif isinstance(node.op, Elementwise | Cast):
            new[node] = rebuild(node, [new[each] for each in node.inputs])
        else:
            inner = pad(new[node.inputs[0]], node.inputs[0].ndim)
            new[node] = node.op(inner) if isinstance(node.op, Index) and inner.ndim else inner
    return pad(new[x], ndim)


def _is_identity(x: Node) -> bool:
    """Whether x is an identity matrix, of numbers or of booleans. Its size may be unknown."""
    if x.ndim != 2:
        return False
    if (value := known_value(x)) is not None:
        return np.array_equal(value, np.eye(len(value)))
    x = x.inputs[0] if isinstance(x.op, Cast) else x
    if x.op is not equal or not isinstance((index := x.inputs[1]).op, Iota):
        return False
    return any(x.inputs[0] is rows for rows in (index[:, None], index[:, None] + 0))
