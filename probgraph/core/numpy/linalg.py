"""Linear algebra on the last two axes, under NumPy's and SciPy's names.

In `function`, a singular or indefinite matrix raises `numpy.linalg.LinAlgError`.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import Axes, ShapeError, normalise_axes
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Threshold, promote, threshold
from probgraph.core.primitives.creation import eye, tril, triu
from probgraph.core.primitives.custom_gradient import with_gradient
from probgraph.core.primitives.elementwise import abs, conj, sqrt, square, where
from probgraph.core.primitives.identity import require_lengths, results, stop_gradient
from probgraph.core.primitives.linalg import matrices
from probgraph.core.primitives.linalg.decompositions import Eigh, Qr, Svd
from probgraph.core.primitives.linalg.matrices import adjoint, solve_with
from probgraph.core.primitives.linalg.matrix_functions import Expm
from probgraph.core.primitives.shapes import broadcast_to, expand_dims, moveaxis
from probgraph.core.runtime.arguments import check_choice

__all__ = [
    "EighResult", "QRResult", "SVDResult", "SlogdetResult", "cho_solve", "cholesky", "det", "eigh",
    "eigvalsh", "expm", "inv", "matrix_power", "norm", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd",
]  # fmt: skip


class SlogdetResult(NamedTuple):
    """det(a) = sign exp(logabsdet)."""

    sign: Node
    logabsdet: Node


class EighResult(NamedTuple):
    """The increasing eigenvalues, and the eigenvector of each as a column."""

    eigenvalues: Node
    eigenvectors: Node


class QRResult(NamedTuple):
    """a = Q R, where Q has orthonormal columns and R is upper triangular."""

    Q: Node
    R: Node


class SVDResult(NamedTuple):
    """a = U diag(S) Vh, with S in decreasing order."""

    U: Node
    S: Node
    Vh: Node


def _matrix(a: ArrayLike, function: str) -> Node:
    return matrices.require_matrix(promote(a, inexact=True)[0], function)


def cholesky(a: ArrayLike, *, upper: bool = False, lower: bool | None = None) -> Node:
    """L with L L' = a, or with `upper` (or SciPy's `lower=False`) its transpose."""
    if upper and lower:
        raise ValueError("A Cholesky factor is either upper or lower.")
    factor = matrices.Cholesky()(_matrix(a, "cholesky"))
    return conj(factor.mT) if upper or lower is False else factor


def solve(a: ArrayLike, b: ArrayLike) -> Node:
    """x with a x = b."""
    return solve_with(matrices.Solve(), a, b)


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
) -> Node:
    """x with a x = b, reading one triangle of `a`. `trans` "T" or "C" transposes it first."""
    check_choice("trans", trans, ("N", "T", "C", 0, 1, 2))
    op = matrices.SolveTriangular(bool(lower), trans not in (0, "N"), bool(unit_diagonal))
    return solve_with(op, conj(a) if trans in (2, "C") else a, b)


def cho_solve(c_and_lower: tuple[ArrayLike, bool], b: ArrayLike) -> Node:
    """x with a x = b, given a Cholesky factor of `a` and whether it is the lower one."""
    factor, lower = c_and_lower
    (b,) = promote(b)
    if b.ndim == 1:
        return cho_solve(c_and_lower, b[:, None])[..., 0]
    first, second = ("N", "C") if lower else ("C", "N")
    return solve_triangular(factor, solve_triangular(factor, b, first, lower), second, lower)


def inv(a: ArrayLike) -> Node:
    """The inverse. A product with it is rewritten to a solve."""
    return matrices.Inverse()(_matrix(a, "inv"))


def pinv(a: ArrayLike, rcond: float | None = None, *, rtol: float | None = None) -> Node:
    """The pseudo-inverse, leaving out singular values below a share of the largest.

    NumPy calls that share both `rcond` and `rtol`. It is 1e-15 by default, and 1e-6 in float32.
    Derivatives are those at a constant rank, and hold at repeated singular values.
    """
    if rcond is not None and rtol is not None:
        raise ValueError("Give pinv rcond or rtol, but not both.")
    a = _matrix(a, "pinv")
    default = Threshold(1e-15 if np.finfo(a.dtype).bits == 64 else 1e-6, single=1e-6)()
    return pseudo_inverse(a, next(x for x in (rcond, rtol, default) if x is not None))


def det(a: ArrayLike) -> Node:
    """The determinant. Its logarithm is rewritten so that it does not overflow."""
    return matrices.Det()(_matrix(a, "det"))


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its absolute value."""
    return SlogdetResult(*results(matrices.Slogdet()(_matrix(a, "slogdet"))))


def expm(A: ArrayLike) -> Node:
    """The matrix exponential. Neither a change of units nor a wide range of rates costs digits."""
    return Expm()(_matrix(A, "expm"))


def eigh(a: ArrayLike, UPLO: str = "L") -> EighResult:
    """The increasing eigenvalues, and the eigenvectors as columns, of a symmetric matrix.

    Only the lower ("L") or upper ("U") triangle is read.
    """
    check_choice("UPLO", UPLO, ("L", "U"))
    a = _matrix(a, "eigh")
    doubled = tril(a) + tril(a, -1) if UPLO == "L" else triu(a) + triu(a, 1)
    return EighResult(*results(Eigh()(doubled)))


def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Node:
    """The eigenvalues of `eigh`."""
    return eigh(a, UPLO).eigenvalues


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """Q and R, "reduced" or "complete"; or R alone, for the mode "r"."""
    check_choice("mode", mode, ("reduced", "complete", "r"))
    found = QRResult(*results(Qr(mode == "complete")(_matrix(a, "qr"))))
    return found.R if mode == "r" else found


def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """U, S and Vh, or S alone. Vectors beyond the last singular value have no derivative."""
    found = Svd(full_matrices and compute_uv, compute_uv)(_matrix(a, "svd"))
    return SVDResult(*results(found)) if compute_uv else found


def matrix_power(a: ArrayLike, n: int) -> Node:
    """`a` multiplied by itself `n` times, by repeated squaring."""
    a = matrices.require_matrix(promote(a)[0], "matrix_power")
    rows, columns = a.shape[-2:]
    message = "matrix_power needs a square matrix, not one of {} by {}"
    a = require_lengths(a, rows == columns, message, rows, columns)
    if operator.index(n) <= 0:
        return (
            matrix_power(inv(a), -n)
            if n
            else broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape)
        )
    if n == 1:
        return a
    even = matrix_power(a @ a, n // 2)
    return a @ even if n % 2 else even


def norm(x: ArrayLike, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Node:
    """A vector norm along one axis, or a matrix norm along two."""
    (x,) = promote(x, inexact=True)
    axes = normalise_axes(axis, x.ndim)
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        result = sqrt(reductions.sum(square(abs(x)), axes))
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _vector_norm(abs(x), ord, axes)
    elif len(axes) == 2 and ord in ("nuc", 2, -2, 1, -1, math.inf, -math.inf):
        result = _matrix_norm(moveaxis(x, axes, (-2, -1)), ord)
    else:
        raise ShapeError(f"There is no norm of order {ord!r} over {len(axes)} axes.")
    return expand_dims(result, axes) if keepdims else result


def _vector_norm(size: Node, order: float, axes: Axes) -> Node:
    if math.isinf(order):
        return (reductions.max if order > 0 else reductions.min)(size, axes)
    if order == 0:
        return reductions.sum(size != 0, axes, size.dtype)
    return reductions.sum(size**order, axes) ** (1 / order)


def _matrix_norm(a: Node, order: Any) -> Node:
    if order in ("nuc", 2, -2):
        sizes = svd(a, compute_uv=False)
        rounding = threshold(lambda limits: 4 * limits.eps, sizes.dtype) * sizes[..., :1]
        sizes = where(sizes > rounding, sizes, stop_gradient(sizes))  # at zero, as for abs
    else:
        sizes = reductions.sum(abs(a), -1 if math.isinf(order) else -2)
    return _vector_norm(sizes, 1 if order == "nuc" else order * math.inf, -1)


def pseudo_inverse(a: Node, share: ArrayLike) -> Node:
    """V diag(p) U', where p is 1 / s, or zero for an s below `share` of the largest."""
    share = as_node(share)
    known = known_value(share)
    cuts_only_rounding = known is not None and bool((known <= 1e-5).all())

    def vjp(g: Node, y: Node, a: Node, share: Node) -> list[Node | None]:
        _, s, _, p = _factors(a, share)
        left_out = where(p == 0, s, 0) * reductions.sum(p, -1, keepdims=True)
        is_exact = reductions.all(left_out <= threshold(lambda limits: limits.eps**0.5, s.dtype))
        exact, truncated = _constant_rank_vjp(conj(g), y, a), _truncated_vjp(conj(g), a, share)
        return [conj(where(is_exact & cuts_only_rounding, exact, truncated)), None]

    u, _, v, p = _factors(a, share)
    return with_gradient(stop_gradient((v * p[..., None, :]) @ adjoint(u)), [a, share], vjp)


def _factors(a: Node, share: Node) -> tuple[Node, Node, Node, Node]:
    u, s, vh = results(Svd(False, True)(a))
    return u, s, adjoint(vh), where(s > share * s[..., :1], 1 / s, 0)


def _constant_rank_vjp(g: Node, y: Node, a: Node) -> Node:
    """The formula of Golub and Pereyra (1973), which can be differentiated again at any point."""
    tall, wide = adjoint(g) @ y @ adjoint(y), adjoint(y) @ y @ adjoint(g)
    return (tall - a @ (y @ tall)) + (wide - wide @ y @ a) - adjoint(y) @ g @ adjoint(y)


def _truncated_vjp(g: Node, a: Node, share: Node) -> Node:
    """The derivative if what is left out is not zero, by the divided differences of p."""
    u, s, v, p = _factors(a, share)
    inner = adjoint(u) @ adjoint(g) @ v
    (s_i, s_j), (p_i, p_j) = ((x[..., None], x[..., None, :]) for x in (s, p))
    straddles = (p_i == 0) != (p_j == 0)
    even = where(straddles, (p_i - p_j) / (s_i - s_j), -p_i * p_j)
    odd = where(straddles, (p_i + p_j) / (s_i + s_j), p_i * p_j)
    middle = (even * (inner + adjoint(inner)) + odd * (inner - adjoint(inner))) / 2
    tall = (adjoint(g) @ v - u @ inner) * p_j**2
    wide = p_i**2 * (adjoint(u) @ adjoint(g) - inner @ adjoint(v))
    return (u @ middle + tall) @ adjoint(v) + u @ wide


def __dir__() -> list[str]:
    return __all__
