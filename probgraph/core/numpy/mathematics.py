"""NumPy's mathematical and logic functions that are composed of others."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError, normalise_axis
from probgraph.core.numpy.indexing import along, select, with_length
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import asarray, astype, promote
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.elementwise import (
    abs,
    arctan2,
    divide,
    imag,
    isfinite,
    isnan,
    minimum,
    power,
    real,
    rint,
    sign,
    where,
)
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.linalg.signal import Convolve
from probgraph.core.primitives.shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    ravel,
)
from probgraph.core.primitives.sorting import Interp
from probgraph.core.runtime.arguments import check_choice


def reciprocal(x: ArrayLike, /) -> Node:
    """1 / x."""
    return divide(1, x)


def exp2(x: ArrayLike, /) -> Node:
    """2 ** x."""
    return power(2.0, x)


def cbrt(x: ArrayLike, /) -> Node:
    """The real cube root."""
    return sign(x) * abs(x) ** (1 / 3)


def deg2rad(x: ArrayLike, /) -> Node:
    """Degrees as radians."""
    return as_node(x) * (math.pi / 180)


def rad2deg(x: ArrayLike, /) -> Node:
    """Radians as degrees."""
    return as_node(x) * (180 / math.pi)


def angle(z: ArrayLike) -> Node:
    """The argument of a complex number."""
    return arctan2(imag(z), real(z))


def round(a: ArrayLike, decimals: int = 0) -> Node:
    """The nearest number with that many decimals. Halves go to the even side."""
    a, scale = as_node(a), 10.0 ** np.abs(decimals).item()
    if decimals < 0:
        return asarray(rint(a / scale) * scale, a.dtype)
    return rint(a * scale) / scale if a.type.is_inexact else a


def nan_to_num(
    x: ArrayLike, *, nan: ArrayLike = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> Node:
    """`x` with numbers in place of NaN and the infinities; for these, the largest by default."""
    if not (x := as_node(x)).type.is_inexact:
        return x
    largest = float(np.finfo(x.dtype).max)
    x = where(x == np.inf, largest if posinf is None else posinf, x)
    x = where(x == -np.inf, -largest if neginf is None else neginf, x)
    return where(isnan(x), nan, x)


def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Node:
    """0 where x1 is negative, 1 where it is positive, and x2 where it is zero."""
    x1, x2 = promote(x1, x2, inexact=True)
    return select([x1 == 0, isnan(x1)], [x2, x1], astype(x1 > 0, x1.dtype))


def isin(element: ArrayLike, test_elements: ArrayLike) -> Node:
    """Whether each entry is among the test elements. Every pair is compared."""
    return reductions.any(as_node(element)[..., None] == ravel(test_elements), -1)


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Node:
    """Whether |a - b| <= atol + rtol |b|, or with `equal_nan`, both are NaN."""
    a, b = promote(a, b, inexact=True)
    close = (a == b) | (isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Node:
    """Whether every entry `isclose`."""
    return reductions.all(isclose(a, b, rtol, atol, equal_nan))


def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Node:
    """The differences of neighbours along an axis, taken `n` times.

    `prepend` and `append` are joined to its ends first. A scalar there fills one slice.
    """
    if n < 0:
        raise ValueError(f"The order of diff cannot be negative, but is {n}.")
    a = as_node(a)
    if n and (prepend is not None or append is not None):
        parts, one = (
            [x for x in (prepend, a, append) if x is not None],
            with_length(a.shape, axis, 1),
        )
        a = concatenate([x if x.ndim else broadcast_to(x, one) for x in map(as_node, parts)], axis)
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Node:
    """The integral along an axis, by the trapezoid rule."""
    y = as_node(y)
    if x is not None and (x := as_node(x)).ndim == 1:
        dx = expand_dims(diff(x), range(1, y.ndim - normalise_axis(axis, y.ndim)))
    elif x is not None:
        dx = diff(x, axis=axis)
    return (
        reductions.sum(dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))), axis) / 2
    )


def polyval(p: Any, x: ArrayLike) -> Node:
    """The polynomial with the coefficients `p`, highest first, whose number must be known."""
    result = zeros_like(x, promote(x, p)[0].dtype)
    for coefficient in as_node(p):
        result = result * x + coefficient
    return result


def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: ArrayLike = None, right: ArrayLike = None
) -> Node:
    """The broken line through the points (xp, fp), at `x`. Beyond its ends it is flat."""
    x, xp, fp = promote(x, xp, fp, inexact=True)
    y = Interp()(x, xp, fp)
    y = require(y, ~reductions.any(xp[1:] < xp[:-1]), "the xp of interp must be increasing")
    y = y if left is None else where(x < xp[0], left, y)
    return y if right is None else where(x > xp[-1], right, y)


def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Node:
    """y[n] = sum of a[n - k] v[k], for two vectors, two images, or two arrays of any equal rank.

    The mode is "full", "same" or "valid". "same" keeps the longer of two vectors' lengths, as in
    NumPy, and otherwise the shape of `a`, as in SciPy. For batches and strides, see `nn.convolve`.
    Integers are exact, and are refused if a sum could reach 2^53.
    """
    check_choice("mode", mode, ("full", "same", "valid"))
    a, v = promote(a, v)
    if a.ndim != v.ndim or not a.ndim:
        raise ShapeError(f"convolve takes arrays with equally many axes, not {a} and {v}.")
    gaps = [n - m for n, m in zip(a.shape, v.shape)]
    a = require(a, minimum(a.size, v.size) > 0, "convolve needs arrays that are not empty")
    if mode == "valid":
        for gap, other in itertools.combinations(gaps, 2):
            a = require(a, gap * other >= 0, 'For "valid", one array must fit inside the other')
    op = Convolve(mode)
    if a.type.is_inexact:
        return op(a, v)
    # Accelerators convolve only floats. Through int64, a narrower type wraps round as in NumPy.
    x, w = astype(a, "float64"), astype(v, "float64")
    sizes = [reductions.max(abs(p)) * reductions.sum(abs(q)) for p, q in ((x, w), (w, x))]
    message = "These integers are too large to convolve exactly; cast them to float"
    return astype(astype(op(require(x, minimum(*sizes) < 2.0**53, message), w), "int64"), a.dtype)
