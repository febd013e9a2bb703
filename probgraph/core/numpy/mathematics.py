"""NumPy's functions that are a line or two of the others."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import Axes, ShapeError, as_dtype, normalise_axes, normalise_axis
from probgraph.core.numpy.manipulation import along, diff
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import asarray, promote
from probgraph.core.primitives.contraction import tensordot
from probgraph.core.primitives.creation import arange, eye
from probgraph.core.primitives.elementwise import (
    abs,
    arctan2,
    floor,
    imag,
    isfinite,
    isnan,
    maximum,
    power,
    real,
    rint,
    sign,
    where,
)
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.indexing import Nonzero
from probgraph.core.primitives.shapes import as_length, broadcast_to, expand_dims, stack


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


def identity(n: ArrayLike, dtype: DTypeLike = "float64") -> Node:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: ArrayLike = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
) -> Node:
    """`num` evenly spaced values, along a new first axis."""
    start, stop = promote(start, stop, inexact=True)
    num = require(as_length(num), num >= 0, "linspace cannot make {} values", num)
    steps = expand_dims(arange(num), range(1, (stop - start).ndim + 1))
    gaps = maximum(num - endpoint, 1)
    if dtype is not None and as_dtype(dtype).kind in "iu":
        # Dividing last keeps whole values exact, where 49 * (1 / 49) would be rounded down to 0.
        start, stop = asarray(start, "float64"), asarray(stop, "float64")
        inner = floor(start) + ((start - floor(start)) * gaps + steps * (stop - start)) // gaps
        return asarray(where(steps == gaps, floor(stop), inner), dtype)
    share = steps / gaps
    return asarray(where(share == 1, stop, start + share * (stop - start)), dtype)


def nonzero(a: ArrayLike) -> tuple[Node, ...]:
    """The positions of the entries that are not zero. They set a size, so `a` must be known."""
    if not (mask := asarray(a, bool)).ndim:
        raise ShapeError(f"nonzero needs an array with at least one axis, not {mask}.")
    return tuple(Nonzero()(mask, *map(as_length, mask.shape)))


def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """How many entries are not zero."""
    return reductions.sum(asarray(a, bool), axis, keepdims=keepdims)


def ptp(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The largest entry less the smallest."""
    return reductions.max(a, axis, keepdims=keepdims) - reductions.min(a, axis, keepdims=keepdims)


def nansum(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The sum of the entries that are not NaN."""
    return reductions.sum(where(isnan(a), 0, a), axis, keepdims=keepdims)


def nanmean(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The mean of the entries that are not NaN."""
    return nansum(a, axis, keepdims=keepdims) / count_nonzero(~isnan(a), axis, keepdims=keepdims)


def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, *, keepdims: bool = False
) -> Node:
    """The weighted mean. The weights have the shape of `a`, or lie along the axis."""
    if weights is None:
        return reductions.mean(a, axis, keepdims=keepdims)
    a, weights = promote(a, weights)
    if weights.ndim != a.ndim:
        axes = normalise_axes(axis, a.ndim)
        if weights.ndim != 1 or len(axes) != 1:
            raise ShapeError(
                f"The weights {weights} need the shape of {a}, or one axis to lie along."
            )
        weights = expand_dims(weights, range(1, a.ndim - axes[0]))
    weights = broadcast_to(weights, a.shape)
    total, weight = (reductions.sum(x, axis, keepdims=keepdims) for x in (a * weights, weights))
    return total / weight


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


def inner(a: ArrayLike, b: ArrayLike) -> Node:
    """Sum products over the last axis of each."""
    a, b = promote(a, b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


def cross(a: ArrayLike, b: ArrayLike) -> Node:
    """The cross product of vectors of length 3, along the last axis."""
    a, b = (require(x, x.shape[-1] == 3, "cross needs vectors of length 3") for x in promote(a, b))
    return stack(
        [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], -1
    )
