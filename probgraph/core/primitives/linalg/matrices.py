"""The ops of linear algebra. Each acts on the last two axes, and all operands share the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.node import Failure, Node
from probgraph.core.graph.types import Shape, ShapeError, Type, common_length
from probgraph.core.numpy.manipulation import tril, triu
from probgraph.core.primitives import reductions
from probgraph.core.primitives.creation import eye
from probgraph.core.primitives.elementwise import abs, conj, isfinite
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.primitives.linalg import small_matrices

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


def _side(a: Node) -> int | None:
    return common_length(a.type.shape[-2:], "the sides of a square matrix")


def _solve(a: Any, b: Any) -> Any:
    is_small = small_matrices.is_small(a) and b.shape[-1] <= small_matrices.LARGEST_SIDE
    return small_matrices.solve(a, b) if is_small else jnp.linalg.solve(a, b)


def _real(a: Node, shape: Shape) -> Type:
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


@dataclass(frozen=True)
class Solve(MatrixOp):
    """(A, B) -> X with A X = B."""

    problem = "the matrix is singular"

    def infer(self, *inputs: Node) -> Type:
        a, b = inputs
        rows = common_length([_side(a), b.type.shape[-2]], "the matrix and the right-hand side")
        return Type((*b.type.shape[:-2], rows, b.type.shape[-1]), b.dtype)

    def apply(self, *args: Any) -> Any:
        return _solve(*args)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return _by_matrix(np.linalg.solve, node.shape, *args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        pulled = self(node.inputs[0].mT, g)
        return [-pulled @ node.mT, pulled]


@dataclass(frozen=True)
class SolveTriangular(MatrixOp):
    """(A, B) -> X with A X = B, or A' X = B. Only one triangle of A is read."""

    lower_half: bool
    transposed: bool = False
    unit_diagonal: bool = False
    checked: bool = True
    problem = "the triangular matrix is singular"
    infer = Solve.infer

    def apply(self, *args: Any) -> Any:
        a, b = args
        if small_matrices.is_small(a) and b.shape[-1] <= small_matrices.LARGEST_SIDE:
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
        return Type.tuple_of([Type(batch, inputs[0].dtype), _real(inputs[0], batch)])

    def apply(self, *args: Any) -> Any:
        library = small_matrices if small_matrices.is_small(args[0]) else jnp.linalg
        return tuple(library.slogdet(args[0]))

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        (a,) = node.inputs
        if a.dtype.kind == "c":
            return super().vjp(node, g, wanted)
        return [] if g[1] is None else [g[1][..., None, None] * Inverse()(a).mT]


@dataclass(frozen=True)
class Eigh(MatrixOp):
    """The eigenvalues and eigenvectors of (A + A') / 2. Its derivative is in `decompositions`."""

    def infer(self, *inputs: Node) -> Type:
        vectors = super().infer(*inputs)._replace(weak=False)
        return Type.tuple_of([_real(inputs[0], vectors.shape[:-1]), vectors])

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
        values = _real(a, (*batch, rank))
        u, vh = Type((*batch, rows, left), a.dtype), Type((*batch, right, columns), a.dtype)
        return Type.tuple_of([u, values, vh]) if self.vectors else values

    def apply(self, *args: Any) -> Any:
        found: Any = jnp.linalg.svd(args[0], self.full, self.vectors)
        return tuple(found) if self.vectors else found


def adjoint(a: Node) -> Node:
    """The conjugate transpose."""
    return conj(a.mT)


def require_matrix(a: Node, function: str) -> Node:
    if a.ndim < 2:
        raise ShapeError(f"{function} needs a matrix, or a batch of them, not {a}.")
    return a
