"""More of NumPy's everyday functions: selecting, counting, signals and statistics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import Axes, ShapeError
from probgraph.core.late import core
from probgraph.core.numpy.manipulation import atleast_2d, diagonal, segment_sum
from probgraph.core.numpy.sorting import quantile
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import ones_like, zeros_like
from probgraph.core.primitives.elementwise import conj, isnan, maximum, minimum, real, sqrt, where
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import concatenate, ravel
from probgraph.core.runtime.arguments import check_choice


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Node:
    """`values` joined to the end of an axis, or of the flattened array."""
    parts = [arr, values]
    return concatenate([ravel(x) for x in parts]) if axis is None else concatenate(parts, axis)


def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Node:
    """The choice of the first condition that holds, and the default where none does."""
    result = as_node(default)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Node:
    """0 where x1 is negative, 1 where it is positive, and x2 where it is zero."""
    x1, x2 = promote(x1, x2, inexact=True)
    return select([x1 == 0, isnan(x1)], [x2, x1], astype(x1 > 0, x1.dtype))


def isin(element: ArrayLike, test_elements: ArrayLike) -> Node:
    """Whether each entry is among the test elements. Every pair is compared."""
    return reductions.any(as_node(element)[..., None] == ravel(test_elements), -1)


def bincount(x: ArrayLike, weights: ArrayLike = None, minlength: ArrayLike = 0) -> Node:
    """The count, or the total weight, of each whole number.

    Unless `x` is constant the result has `minlength` entries, and a larger number is an error.
    """
    x = as_node(x)
    if x.is_constant and x.size:
        minlength = maximum(minlength, reductions.max(x) + 1)
    return segment_sum(ones_like(x, "int64") if weights is None else weights, x, minlength)


def nanmax(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The largest entry that is not NaN."""
    (a,) = promote(a, inexact=True)
    largest = reductions.max(where(isnan(a), -math.inf, a), axis, keepdims=keepdims)
    return where(reductions.all(isnan(a), axis, keepdims=keepdims), math.nan, largest)


def nanmin(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The smallest entry that is not NaN."""
    return -nanmax(-promote(a, inexact=True)[0], axis, keepdims=keepdims)


def percentile(a: ArrayLike, q: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """`quantile`, for q from 0 to 100."""
    return quantile(a, as_node(q) / 100, axis, keepdims=keepdims)


def vdot(a: ArrayLike, b: ArrayLike) -> Node:
    """The sum of conj(a) b over the flattened arrays."""
    return conj(ravel(a)) @ ravel(b)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Node:
    """The sum of conj(x1) x2 along an axis."""
    return reductions.sum(conj(x1) * x2, axis)


def polyval(p: Any, x: ArrayLike) -> Node:
    """The polynomial with the coefficients `p`, highest first, whose number must be known."""
    result = zeros_like(x, promote(x, p)[0].dtype)
    for coefficient in as_node(p):
        result = result * x + coefficient
    return result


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
    op = core.nn.convolution.Convolve(mode)
    if a.type.is_inexact:
        return op(a, v)
    # Accelerators convolve only floats. Through int64, a narrower type wraps round as in NumPy.
    x, w = astype(a, "float64"), astype(v, "float64")
    sizes = [reductions.max(abs(p)) * reductions.sum(abs(q)) for p, q in ((x, w), (w, x))]
    message = "These integers are too large to convolve exactly; cast them to float"
    return astype(astype(op(require(x, minimum(*sizes) < 2.0**53, message), w), "int64"), a.dtype)


def cov(m: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, ddof: int = 1) -> Node:
    """The covariances of the rows of `m` and `y`, or of their columns. A vector is one variable."""
    parts = promote(*([m] if y is None else [m, y]), inexact=True)
    if others := [x for x in parts if x.ndim not in (1, 2)]:
        raise ShapeError(f"cov takes vectors or matrices, not {others[0]}.")
    rows = concatenate([atleast_2d(x if rowvar else x.T) for x in parts])
    centred = rows - reductions.mean(rows, 1, keepdims=True)
    result = centred @ conj(centred).T / (rows.shape[1] - ddof)
    return result[0, 0] if y is None and parts[0].ndim == 1 else result


def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True) -> Node:
    """The matrix of correlations among the variables that `cov` takes."""
    covariance = atleast_2d(cov(x, y, rowvar))
    spread = sqrt(real(diagonal(covariance)))
    return covariance / spread / spread[:, None]
