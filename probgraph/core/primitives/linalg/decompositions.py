"""`eigh`, `qr` and `svd`. A derivative that repeated values leave undefined fails a check.

Vectors of a repeated value are any basis of a subspace, and a formula that divides by the gap
gives a wrong number for them. So each pair of values is checked, if the result reads either one.
`rewrites.spectral` first takes out the formulas that are smooth whatever the gaps. A sampler
skips the checks, so a pair whose gap is only rounding adds nothing, and the result stays finite.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import Shape, Type
from probgraph.core.primitives import elementwise as ops
from probgraph.core.primitives import reductions
from probgraph.core.primitives.backward import Cotangent, Cotangents, any_live, pull_back
from probgraph.core.primitives.casting import Threshold, astype, threshold
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.creation import arange, ones, zeros
from probgraph.core.primitives.elementwise import abs, conj, masked, real, where
from probgraph.core.primitives.foreign import NumpyOp
from probgraph.core.primitives.identity import RequireAccuracy, results
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.linalg.matrices import MatrixOp, adjoint, real_type
from probgraph.core.primitives.shapes import (
    BroadcastTo,
    Reshape,
    SumTo,
    Transpose,
    broadcast_to,
    concatenate,
)

_OF_VECTORS = (
    "the derivative of {0} reads a vector whose {1} is repeated, or nearly so: use the vectors "
    "only as in {2}, or only those of simple values, or use cholesky, solve, pinv or expm instead"
)
_OF_VALUES = (
    "the derivative singles out one {0} among repeated ones, or nearly repeated: treat them "
    "alike, as a sum or a function of the matrix does, or use cholesky or solve instead"
)
_OF_ZERO = "a singular value has no derivative at zero: leave it out, or use its square"
_OF_EIGENVECTORS = _OF_VECTORS.format("eigh", "eigenvalue", "(V * f(w)) @ V.T")
_OF_SINGULAR_VECTORS = _OF_VECTORS.format("svd", "singular value is zero or", "(U * f(s)) @ Vh")


@dataclass(frozen=True)
class Eigh(MatrixOp):
    """The eigenvalues and eigenvectors of (A + A') / 2."""

    def infer(self, *inputs: Node) -> Type:
        vectors = super().infer(*inputs)._replace(weak=False)
        return Type.tuple_of([real_type(inputs[0], vectors.shape[:-1]), vectors])

    def apply(self, *args: Any) -> Any:
        return tuple(jnp.linalg.eigh(args[0]))


def _sides(a: Node, full: bool) -> tuple[Shape, Any, Any, Any, Any, Any]:
    """The batch, rows, columns, their minimum, and the inner sides of the two factors."""
    *batch, rows, columns = a.type.shape
    rank = None if rows is None or columns is None else min(rows, columns)
    return tuple(batch), rows, columns, rank, *((rows, columns) if full else (rank, rank))


@dataclass(frozen=True)
class Qr(MatrixOp):
    full: bool

    def infer(self, *inputs: Node) -> Type:
        batch, rows, columns, _, inner, _ = _sides(inputs[0], self.full)
        shapes = (*batch, rows, inner), (*batch, inner, columns)
        return Type.tuple_of(Type(shape, inputs[0].dtype) for shape in shapes)

    def apply(self, *args: Any) -> Any:
        return tuple(jnp.linalg.qr(args[0], "complete" if self.full else "reduced"))


@dataclass(frozen=True)
class Svd(MatrixOp):
    full: bool
    vectors: bool

    def infer(self, *inputs: Node) -> Type:
        (a,) = inputs
        batch, rows, columns, rank, left, right = _sides(a, self.full)
        values = real_type(a, (*batch, rank))
        u, vh = Type((*batch, rows, left), a.dtype), Type((*batch, right, columns), a.dtype)
        return Type.tuple_of([u, values, vh]) if self.vectors else values

    def apply(self, *args: Any) -> Any:
        found: Any = jnp.linalg.svd(args[0], self.full, self.vectors)
        return tuple(found) if self.vectors else found


@dataclass(frozen=True)
class ReducedResolvent(NumpyOp, MatrixOp):
    """(A, w, V, G, which columns) -> for each such column k, z = (w[k] - A)⁺ g; and else zero.

    Its derivative follows from (w[k] - A) z = g - v v' g and v' z = 0, where v is column k of V.
    So it reads no other eigenvector, and the other eigenvalues may repeat.
    """

    def compute(self, xp: Any, *args: Any) -> Any:
        _, w, v, g, read = args
        gaps, size = w[..., None, :] - w[..., None], xp.max(xp.abs(w), -1, initial=0)
        counts = read & (xp.abs(gaps) > _rounding(np.finfo(w.dtype)) * size[..., None, None])
        product = np.matmul if xp is np else functools.partial(xp.matmul, precision="highest")
        return product(v, xp.where(counts, product(v.mT.conj(), g) / gaps, 0))

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        a, w, v, given, read = node.inputs
        pulled, own = self(a, w, v, conj(g), read), masked(read, v)

        def dots(x: Node, y: Node) -> Node:
            return reductions.sum(conj(x) * y, -2, keepdims=True)

        whole = pulled @ adjoint(node)
        return [
            conj(whole + adjoint(whole)) / 2,
            masked(read[..., 0, :], -real(dots(pulled, node))[..., 0, :]),
            masked(read, -conj(pulled * dots(given, own) + node * dots(conj(g), own))),
            masked(read, conj(pulled)),
        ]


@pull_back.register
def _(op: Eigh, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    """The symmetric part of the sum over k of (w̄[k] v[k] + (w[k] - A)⁺ v̄[k]) v[k]'."""
    (w, v), parts = results(node), []
    if cotangents[0] is not None:
        parts.append(_through_values(w, v, v, cotangents[0], "eigenvalue"))
    if cotangents[1] is not None:
        is_read = reductions.any(_read_entries(cotangents[1]), -2)
        is_near = abs(w[..., None] - w[..., None, :]) <= min_gap(w)[..., None]
        is_apart = ~reductions.any(_read_pairs(is_read) & is_near)
        read = is_read[..., None, :]
        solved = ReducedResolvent()(*node.inputs, w, v, conj(cotangents[1].node), read)
        parts.append(RequireAccuracy(_OF_EIGENVECTORS)(solved @ adjoint(masked(read, v)), is_apart))
    whole = sum(parts[1:], parts[0])
    return [Cotangent(conj(whole + adjoint(whole)) / 2).within(any_live(cotangents))]


@pull_back.register
def _(op: Svd, node: Node, cotangent: Cotangents | Cotangent, wanted: Sequence[bool]) -> Cotangents:
    """The vectors turn by terms in 1 / (s[j] - s[i]), 1 / (s[j] + s[i]) and 1 / s[j]."""
    cotangents = cotangent if isinstance(cotangent, list) else [None, cotangent, None]
    (a,), parts = node.inputs, []
    reads_vectors = cotangents[0] is not None or cotangents[2] is not None
    u, s, vh = results(node if reads_vectors else Svd(False, True)(a))
    v = adjoint(vh)
    if op.full and reads_vectors:
        u, v = u[..., : s.shape[-1]], v[..., : s.shape[-1]]
    if cotangents[1] is not None:
        g, eps = cotangents[1].node, threshold(lambda limits: limits.eps, s.dtype)
        is_kink = reductions.any((s <= 4 * eps * _max_abs(s)) & (abs(g) > eps**0.25 * _max_abs(g)))
        part = _through_values(s, u, v, cotangents[1], "singular value")
        parts.append(RequireAccuracy(_OF_ZERO)(part, ~is_kink))
    if reads_vectors:
        parts.append(_through_singular_vectors(u, s, v, cotangents[0], cotangents[2]))
    return [Cotangent(conj(sum(parts[1:], parts[0]))).within(any_live(cotangents))]


def _through_values(values: Node, left: Node, right: Node, cotangent: Cotangent, noun: str) -> Node:
    """U diag(g) V', which depends on the choice of vectors unless g is equal where values are."""
    g, is_read = cotangent.node, possibly_nonzero(cotangent)
    eps = threshold(lambda limits: limits.eps, values.dtype)
    tiny = threshold(lambda limits: limits.tiny**0.5, values.dtype)
    rounding = eps * _max_abs(values)[..., None] + tiny
    gaps, differences = (abs(x[..., None] - x[..., None, :]) for x in (values, g))
    # Rounding rotations two vectors into each other by about rounding / gap.
    is_lost = rounding * differences > eps**0.25 * _max_abs(g)[..., None] * (gaps + rounding)
    if is_read is not None:  # so that a second derivative does not read the other vectors
        left, right = (masked(is_read[..., None, :], x) for x in (left, right))
    result = (left * g[..., None, :]) @ adjoint(right)
    return RequireAccuracy(_OF_VALUES.format(noun))(result, ~reductions.any(is_lost))


def _through_singular_vectors(
    u: Node, s: Node, v: Node, of_u: Cotangent | None, of_vh: Cotangent | None
) -> Node:
    count, least, noise = s.shape[-1], min_gap(s), threshold(_rounding, s.dtype) * _max_abs(s)
    is_read, fails, outside, rotations = zeros(s.shape, bool), zeros((), bool), [], []
    for basis, other, cotangent in (u, v, of_u), (v, u, of_vh):
        if cotangent is None:
            rotations.append(zeros((*s.shape, count), s.dtype))
            continue
        is_left = not rotations
        g = conj(cotangent.node) if is_left else cotangent.node.mT
        read = reductions.any(_read_entries(cotangent), -2 if is_left else -1)
        fails |= reductions.any(read[..., count:])  # a basis of the null space
        g, read = g[..., :count], read[..., :count]
        is_read, inside = is_read | read, adjoint(basis) @ g
        rotations.append(_skew(inside))
        leaves = read & (basis.shape[-2] > count)
        fails |= reductions.any(leaves & (s <= least))
        leaves &= s > noise
        part = _divide_where(g - basis @ inside, s[..., None, :], leaves[..., None, :]) @ adjoint(
            other
        )
        outside.append(part if is_left else adjoint(part))
    pairs, gaps, sums = (
        _read_pairs(is_read),
        s[..., None, :] - s[..., None],
        s[..., None, :] + s[..., None],
    )
    fails |= reductions.any(pairs & (abs(gaps) <= least[..., None]))
    with_phase = (pairs | is_read[..., None]) & (sums > noise[..., None])
    pairs &= abs(gaps) > noise[..., None]
    middle = _divide_where(rotations[0] + rotations[1], gaps, pairs) + _divide_where(
        rotations[0] - rotations[1], sums, with_phase
    )
    return RequireAccuracy(_OF_SINGULAR_VECTORS)(sum(outside, u @ middle @ adjoint(v)), ~fails)


def _read_entries(cotangent: Cotangent) -> Node:
    is_read = possibly_nonzero(cotangent)
    return ones(cotangent.value.shape, bool) if is_read is None else is_read


def _read_pairs(is_read: Node) -> Node:
    """The pairs of different columns of which at least one is read."""
    index = arange(is_read.shape[-1])
    return (is_read[..., None] | is_read[..., None, :]) & (index[:, None] != index)


def _max_abs(x: Node) -> Node:
    """The largest absolute value along the last axis, which may be empty."""
    sizes = abs(x)
    padded = concatenate([sizes, zeros((*x.shape[:-1], 1), sizes.dtype)], -1)
    return reductions.max(padded, -1, keepdims=True)


def min_gap(values: Node) -> Node:
    """A derivative's relative error is eps over the relative gap, so this keeps 6 digits, or 3."""
    return Threshold(1e-9 if values.dtype == "float64" else 1e-4, single=1e-4)() * _max_abs(values)


def _rounding(limits: np.finfo) -> float:
    """The relative gap below which a quotient has fewer than 3 digits, or 1 in float32."""
    return limits.eps**0.8


def _skew(x: Node) -> Node:
    return (x - adjoint(x)) / 2


def _divide_where(x: Node, divisor: Node, counts: Node) -> Node:
    return where(counts, x / where(counts, divisor, 1), 0)


def possibly_nonzero(cotangent: Cotangent) -> Node | None:
    """False where an index, mask or constant makes a cotangent zero; or None if none does.

    An entry that is merely zero at the point says nothing of its neighbourhood. In V log(w) V' at
    the identity the cotangent of V is zero, yet the whole derivative comes from its ratio to a gap.
    """
    g = cotangent.value if cotangent.live is None else ops.masked(cotangent.live, cotangent.value)
    found: dict[Node, Node] = {}
    for node in toposort([g], stop=lambda x: not _linear_operands(x)):
        if (entries := _nonzero_entries(node, found)) is not None:
            found[node] = broadcast_to(entries, node.shape)
    return found.get(g)


def _linear_operands(node: Node) -> int:
    """How many of its first operands the node's zeros can be worked out from."""
    op = node.op
    if node.is_constant or not node.type.is_inexact:
        return 0
    if isinstance(op, Update | Contract) or op in (ops.add, ops.subtract, ops.multiply, ops.MASK):
        return 2
    moves = isinstance(op, Index | BroadcastTo | Reshape | SumTo | Transpose)
    return int(moves or op in (ops.divide, ops.negative, ops.CONJ))


def _nonzero_entries(node: Node, found: Mapping[Node, Node]) -> Node | None:
    op, count = node.op, _linear_operands(node)
    operands, rest = node.inputs[:count], node.inputs[count:]
    if node.is_constant and node.type.is_inexact and not node.type.parts:
        return None if known_value(node).all() else node != 0  # type: ignore[union-attr]
    if op is ops.MASK and count:
        return operands[0] & found.get(operands[1], True)
    if not any(x in found for x in operands):
        return None
    if op in (ops.add, ops.subtract):
        return found[operands[0]] | found[operands[1]] if {*operands} <= found.keys() else None
    if op in (ops.divide, ops.negative, ops.CONJ):
        return found[operands[0]]
    counts = [
        astype(found[x], "float32") if x in found else ones(x.shape, "float32") for x in operands
    ]
    return op(*counts, *rest) > 0
