"""NumPy's statistics: averages, counts, order statistics and covariances."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import INT, Axes, ShapeError, normalise_axes
from probgraph.core.numpy.indexing import diagonal, segment_sum
from probgraph.core.numpy.manipulation import atleast_2d
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import asarray, astype, promote
from probgraph.core.primitives.creation import ones_like
from probgraph.core.primitives.elementwise import (
    abs,
    ceil,
    conj,
    floor,
    isnan,
    maximum,
    real,
    sqrt,
    square,
    where,
)
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.reductions import as_sum_dtype
from probgraph.core.primitives.shapes import (
    as_length,
    broadcast_to,
    concatenate,
    expand_dims,
    moveaxis,
    reshape,
)
from probgraph.core.primitives.sorting import sort


def _count(a: Node, axis: Axes) -> Any:
    return math.prod(a.shape[i] for i in normalise_axes(axis, a.ndim))


def mean(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The average over the given axes, or over all."""
    (a,) = promote(as_sum_dtype(a, dtype), inexact=True)
    return reductions.sum(a, axis, keepdims=keepdims) / _count(a, axis)


def var(a: ArrayLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Node:
    """sum(|a - mean(a)|^2) / (n - ddof), which is not finite unless n is above `ddof`."""
    deviation = as_node(a) - mean(a, axis, keepdims=True)
    squares = square(abs(deviation) if deviation.dtype.kind == "c" else deviation)
    freedom = maximum(_count(squares, axis) - ddof, 0) if ddof else _count(squares, axis)
    return reductions.sum(squares, axis, keepdims=keepdims) / freedom


def std(a: ArrayLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Node:
    """The square root of `var`."""
    return sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


def bincount(x: ArrayLike, weights: ArrayLike = None, minlength: ArrayLike = 0) -> Node:
    """The count, or the total weight, of each whole number.

    Unless `x` is constant the result has `minlength` entries, and a larger number is an error.
    """
    x = as_node(x)
    if x.is_constant and x.size:
        minlength = maximum(minlength, reductions.max(x) + 1)
    return segment_sum(ones_like(x, "int64") if weights is None else weights, x, minlength)


def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, *, keepdims: bool = False
) -> Node:
    """The weighted mean. The weights have the shape of `a`, or lie along the axis."""
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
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


def nanmax(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The largest entry that is not NaN."""
    (a,) = promote(a, inexact=True)
    largest = reductions.max(where(isnan(a), -math.inf, a), axis, keepdims=keepdims)
    return where(reductions.all(isnan(a), axis, keepdims=keepdims), math.nan, largest)


def nanmin(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The smallest entry that is not NaN."""
    return -nanmax(-promote(a, inexact=True)[0], axis, keepdims=keepdims)


def quantile(a: ArrayLike, q: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """Quantiles, by linear interpolation between sorted entries. The axes of `q` come first."""
    (a,), q = promote(a, inexact=True), as_node(q)
    q = require(q, reductions.all((q >= 0) & (q <= 1)), "a quantile must be from 0 to 1")
    axes = normalise_axes(axis, a.ndim)
    moved = moveaxis(a, axes, range(len(axes)))
    count, rest = math.prod(moved.shape[: len(axes)]), moved.shape[len(axes) :]
    count = require(as_length(count), count > 0, "a quantile needs at least one entry")
    rows = sort(reshape(moved, (count, *rest)), 0)
    place = q * (rows.shape[0] - 1)
    below, above = (rows[astype(whole(place), INT)] for whole in (floor, ceil))
    share = astype(place - floor(place), a.dtype)[(..., *[None] * (rows.ndim - 1))]
    between = where(share == 0, below, (1 - share) * below + share * above)
    result = where(isnan(rows[-1]), np.nan, between)
    return expand_dims(result, [q.ndim + i for i in axes]) if keepdims else result


def median(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The middle entry over the given axes, or the mean of the middle two."""
    return quantile(a, 0.5, axis, keepdims=keepdims)


def percentile(a: ArrayLike, q: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """`quantile`, for q from 0 to 100."""
    return quantile(a, as_node(q) / 100, axis, keepdims=keepdims)


def cov(m: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, ddof: int = 1) -> Node:
    """The covariances of the rows of `m` and `y`, or of their columns. A vector is one variable."""
    parts = promote(*([m] if y is None else [m, y]), inexact=True)
    if others := [x for x in parts if x.ndim not in (1, 2)]:
        raise ShapeError(f"cov takes vectors or matrices, not {others[0]}.")
    rows = concatenate([atleast_2d(x if rowvar else x.T) for x in parts])
    centred = rows - mean(rows, 1, keepdims=True)
    result = centred @ conj(centred).T / (rows.shape[1] - ddof)
    return result[0, 0] if y is None and parts[0].ndim == 1 else result


def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True) -> Node:
    """The matrix of correlations among the variables that `cov` takes."""
    covariance = atleast_2d(cov(x, y, rowvar))
    spread = sqrt(real(diagonal(covariance)))
    return covariance / spread / spread[:, None]
