"""The ops of linear algebra. Each acts on the last two axes, and all operands share the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.node import (
    ArrayLike,
    BatchContext,
    Batched,
    Collective,
    Failure,
    Node,
    Op,
)
from probgraph.core.graph.types import Shape, ShapeError, Type, common_length
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.creation import eye, tril, triu
from probgraph.core.primitives.elementwise import abs, conj, isfinite
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.primitives.linalg import small_matrices
from probgraph.core.primitives.shapes import broadcast_shapes, broadcast_to, moveaxis

_ASYMMETRY = 1e-3  # of the largest entry: far above rounding and finite differences


class MatrixOp(JaxOp):
    """The base of these ops.

    Attributes:
        problem: What is wrong if finite operands give a result that is not finite.
    """

    problem: ClassVar[str | None] = None

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type.with_shape((*inputs[0].type.shape[:-2], *[_side(inputs[0])] * 2))

    def failure(self, node: Node) -> Failure | None:
        if self.problem is None:
            return None
        finite = [reductions.all(isfinite(x)) for x in (node, node.inputs[0], node.inputs[-1])]
        return Failure(~finite[0] & finite[1] & finite[2], np.linalg.LinAlgError, self.problem)

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(*(x.full(batch.length) for x in inputs))


def _side(a: Node) -> int | None:
    return common_length(a.type.shape[-2:], "the sides of a square matrix")


def _solve(a: Any, b: Any) -> Any:
    is_small = small_matrices.is_small(a) and b.shape[-1] <= small_matrices.MAX_SIDE
    return small_matrices.solve(a, b) if is_small else jnp.linalg.solve(a, b)


def real_type(a: Node, shape: Shape) -> Type:
    """The type of a real array of this shape, in the precision of `a`."""
    return Type(shape, np.finfo(a.dtype).dtype)


def _by_matrix(function: Any, shape: tuple[int, ...], *args: np.ndarray) -> np.ndarray:
    """NumPy's function, with NaN for just those matrices that it refuses."""
    try:
        return function(*args)
    except np.linalg.LinAlgError:
        if len(shape) == 2:
            return np.full(shape, np.nan)
        return np.array([_by_matrix(function, shape[1:], *each) for each in zip(*args)])


@dataclass(frozen=True)
class Cholesky(MatrixOp):
    """The lower factor of (A + A') / 2. Unless it is `checked`, a bad matrix gives NaN."""

    checked: bool = True
    problem = "the matrix of cholesky is not symmetric and positive definite"

    def apply(self, *args: Any) -> Any:
        if small_matrices.is_small(args[0]):
            return small_matrices.cholesky(args[0])
        return lax.linalg.cholesky(args[0], symmetrize_input=True)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return _by_matrix(np.linalg.cholesky, node.shape, (args[0] + args[0].mT.conj()) / 2)

    def failure(self, node: Node) -> Failure | None:
        failure, (a,) = super().failure(node), node.inputs
        if failure is None or not self.checked or not a.size:
            return None
        skew, size = (reductions.max(abs(x), (-2, -1)) for x in (a - adjoint(a), a))
        return failure._replace(
            happened=failure.happened | reductions.any(skew > _ASYMMETRY * size)
        )

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return super().vjp(node, g, wanted) if node.dtype.kind == "c" else [cholesky_vjp(node, g)]


def cholesky_vjp(factor: Node, g: Node) -> Node:
    """The symmetric part of L^-T Φ(L' g) L^-1, with Φ the lower half (Murray 2016)."""
    half = tril(factor.mT @ tril(g)) * (1 - eye(factor.shape[-1], dtype=factor.dtype) / 2)
    back = SolveTriangular(lower_half=True, transposed=True, checked=False)
    whole = back(factor, back(factor, half).mT)
    return (whole + whole.mT) / 2


class LinearSolve(MatrixOp):
    """The base of ops (A, B) -> X that solve a linear system for each column of B."""

    def infer(self, *inputs: Node) -> Type:
        a, b = inputs
        rows = common_length([_side(a), b.type.shape[-2]], "the matrix and the right-hand side")
        return Type((*b.type.shape[:-2], rows, b.type.shape[-1]), b.dtype)

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        a, b = inputs
        if node.ndim == 2 and not a.batched:
            return solve_with(self, a.node, b.node)
        return super().batch(node, inputs, batch)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        ndim = node.inputs[position].ndim
        is_batch = axis < ndim - 2 and small_matrices.is_small(node.inputs[0])
        return axis if is_batch or (position, axis) == (1, ndim - 1) else Collective.ALL_GATHER


@dataclass(frozen=True)
class Solve(LinearSolve):
    """(A, B) -> X with A X = B."""

    problem = "the matrix is singular"

    def apply(self, *args: Any) -> Any:
        return _solve(*args)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return _by_matrix(np.linalg.solve, node.shape, *args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        pulled = self(node.inputs[0].mT, g)
        return [-pulled @ node.mT, pulled]


@dataclass(frozen=True)
class SolveTriangular(LinearSolve):
    """(A, B) -> X with A X = B, or A' X = B. Only one triangle of A is read."""

    lower_half: bool
    transposed: bool = False
    unit_diagonal: bool = False
    checked: bool = True
    problem = "the triangular matrix is singular"

    def apply(self, *args: Any) -> Any:
        a, b = args
        if small_matrices.is_small(a) and b.shape[-1] <= small_matrices.MAX_SIDE:
            a, lower = (a.mT, not self.lower_half) if self.transposed else (a, self.lower_half)
            return small_matrices.solve_triangular(a, b, lower, self.unit_diagonal)
        options = {"transpose_a": self.transposed, "unit_diagonal": self.unit_diagonal}
        return lax.linalg.triangular_solve(*args, left_side=True, lower=self.lower_half, **options)

    def evaluate(self, node: Node, *args: Any) -> Any:
        a, x = (np.tril if self.lower_half else np.triu)(args[0]), args[1].copy()
        a, forward = a.mT if self.transposed else a, self.lower_half != self.transposed
        for i in range(a.shape[-1])[:: 1 if forward else -1]:
            done = slice(i) if forward else slice(i + 1, None)
            x[..., i, :] -= (a[..., i, None, done] @ x[..., done, :])[..., 0, :]
            x[..., i, :] /= 1 if self.unit_diagonal else a[..., i, i, None]
        return x

    def failure(self, node: Node) -> Failure | None:
        return super().failure(node) if self.checked else None

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        other = SolveTriangular(self.lower_half, not self.transposed, self.unit_diagonal, False)
        pulled = other(node.inputs[0], g)
        whole = -node @ pulled.mT if self.transposed else -pulled @ node.mT
        offset = int(self.unit_diagonal)
        return [tril(whole, -offset) if self.lower_half else triu(whole, offset), pulled]


@dataclass(frozen=True)
class Inverse(MatrixOp):
    problem = Solve.problem

    def apply(self, *args: Any) -> Any:
        (a,) = args
        return _solve(a, jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape))

    def evaluate(self, node: Node, *args: Any) -> Any:
        return _by_matrix(np.linalg.inv, node.shape, *args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [-node.mT @ g @ node.mT]


@dataclass(frozen=True)
class Det(MatrixOp):
    def infer(self, *inputs: Node) -> Type:
        return Type(super().infer(*inputs).shape[:-2], inputs[0].dtype)

    def apply(self, *args: Any) -> Any:
        return jnp.linalg.det(args[0])


@dataclass(frozen=True)
class Slogdet(MatrixOp):
    def infer(self, *inputs: Node) -> Type:
        batch = super().infer(*inputs).shape[:-2]
        return Type.tuple_of([Type(batch, inputs[0].dtype), real_type(inputs[0], batch)])

    def apply(self, *args: Any) -> Any:
        library = small_matrices if small_matrices.is_small(args[0]) else jnp.linalg
        return tuple(library.slogdet(args[0]))

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        (a,) = node.inputs
        if a.dtype.kind == "c":
            return super().vjp(node, g, wanted)
        return [] if g[1] is None else [g[1][..., None, None] * Inverse()(a).mT]


def adjoint(a: Node) -> Node:
    """The conjugate transpose."""
    return conj(a.mT)


def require_matrix(a: Node, function: str) -> Node:
    if a.ndim < 2:
        raise ShapeError(f"{function} needs a matrix, or a batch of them, not {a}.")
    return a


def solve_with(op: Op, a: ArrayLike, b: ArrayLike) -> Node:
    """Apply a solver with NumPy's broadcasting, in which only a `b` of one axis is a vector."""
    a, b = promote(require_matrix(promote(a, inexact=True)[0], op.label), b, inexact=True)
    if b.ndim == 1:
        return solve_with(op, a, b[:, None])[..., 0]
    require_matrix(b, op.label)
    if a.ndim == 2 and b.ndim > 2:  # one factorisation serves every right-hand side
        columns = moveaxis(b, -2, 0)
        flat = columns.reshape(columns.shape[0], math.prod(columns.shape[1:]))
        return moveaxis(op(a, flat).reshape(columns.shape), 0, -2)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return op(*(broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))
