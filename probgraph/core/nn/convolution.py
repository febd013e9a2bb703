"""Windows that slide over signals, images and volumes: convolution, correlation and pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError
from probgraph.core.numpy import manipulation
from probgraph.core.numpy.indexing import along, with_length
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import maximum, minimum
from probgraph.core.primitives.indexing import flip
from probgraph.core.primitives.linalg.signal import Border, Correlate
from probgraph.core.primitives.shapes import expand_dims, reshape, stack
from probgraph.core.runtime.arguments import check_choice

Sizes = int | Sequence[int]

_BORDERS = ("valid", "full", "half", "same")
_POOLING_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def per_axis(sizes: Sizes, ndim: int, name: str, least: int = 1) -> tuple[int, ...]:
    """One size for each axis, checked."""
    result = tuple(map(operator.index, sizes if isinstance(sizes, Sequence) else [sizes] * ndim))
    if len(result) != ndim or min(result) < least:
        raise ValueError(f"{name} must be {ndim} whole numbers of at least {least}, not {sizes}.")
    return result


def correlate(
    x: ArrayLike,
    filters: ArrayLike,
    padding: Any = "valid",
    stride: Sizes = 1,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Node:
    """y[b, f, i] = sum over c and k of x[b, c, stride i + dilation k] filters[f, c, k].

    Args:
        x: (batch, channel, *space), with any number of space axes.
        filters: (filter, channel, *window).
        padding: The zeros put around x. "valid" is none; "full" is the window less
            one; "half" is half the window; "same" keeps the length even for an even window. Or
            give a width, or a width or a (before, after) for each axis. These zeros add nothing,
            even under a NaN or an infinity of a filter.
        stride: The step between outputs.
        dilation: The step between a filter's taps.
        groups: The channels and the filters are split into this many groups, which do not mix.
    """
    x, w = promote(x, filters, inexact=True)
    if x.ndim != w.ndim or x.ndim < 3:
        raise ShapeError(
            f"The input and the filters need a batch or filter axis, a channel axis, and equally "
            f"many more, but they are {x} and {w}."
        )
    ndim = x.ndim - 2
    steps = per_axis(stride, ndim, "stride"), per_axis(dilation, ndim, "dilation")
    return Correlate(_border(padding, ndim), *steps, *per_axis(groups, 1, "groups"))(x, w)


def convolve(
    x: ArrayLike,
    filters: ArrayLike,
    padding: Any = "valid",
    stride: Sizes = 1,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Node:
    """`correlate`, with the filters flipped."""
    (w,) = promote(filters)
    return correlate(x, flip(w, range(2, w.ndim)), padding, stride, dilation, groups)


def _border(mode: Any, ndim: int) -> Border:
    if isinstance(mode, str) and mode in _BORDERS:
        return mode
    widths = mode if isinstance(mode, Sequence) else [mode] * ndim
    if isinstance(mode, str) or len(widths) != ndim:
        raise ValueError(f"padding must be one of {_BORDERS} or {ndim} widths, not {mode!r}.")
    pairs = [per_axis(width, 2, "A width of padding", least=0) for width in widths]
    return tuple((before, after) for before, after in pairs)


def pool(
    x: ArrayLike,
    window: Sequence[int],
    ignore_border: bool = True,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    mode: str = "max",
) -> Node:
    """Reduce windows that slide over the last `len(window)` axes. Any derivative can be taken.

    Args:
        x: An array with at least that many axes.
        window: Its length along each.
        ignore_border: Whether to drop the windows that stick out at the end, or to cut them short.
        stride: The step between windows. The default is the window, so that none overlap.
        padding: Entries added at both ends. They never win a maximum, and are zero in a sum.
        mode: "max", "sum", or an average that counts the padding ("average_inc_pad") or does not
            ("average_exc_pad"). Entries that tie for a maximum share its gradient.
    """
    if not isinstance(window, Sequence):
        raise TypeError(f"window needs a length for each axis, such as (2, 2), not {window!r}.")
    (x,), ndim = promote(x, inexact=True), len(window)
    windows, pads = per_axis(window, ndim, "window"), per_axis(padding, ndim, "padding", least=0)
    steps = windows if stride is None else per_axis(stride, ndim, "stride")
    check_choice("mode", mode, _POOLING_MODES)
    if any(p >= w for p, w in zip(pads, windows)) or (any(pads) and not ignore_border):
        raise ValueError(f"padding={padding} must be below the window, and needs ignore_border.")
    if x.ndim < ndim:
        raise ShapeError(f"Pooling over {ndim} axes needs as many, but the input is {x}.")

    reduce, neutral = (reductions.max, -math.inf) if mode == "max" else (reductions.sum, 0.0)
    for axis, width, step, margin in zip(range(x.ndim - ndim, x.ndim), windows, steps, pads):
        length = x.shape[axis]
        count = _window_count(length + 2 * margin, width, step, ignore_border)
        span = maximum(count - 1, 0) * step + width
        widths = with_length([(0, 0)] * x.ndim, axis, (margin, maximum(span - length - margin, 0)))
        padded = along(manipulation.pad(x, widths, constant_values=neutral), axis, slice(span))
        x = _reduce_windows(reduce, padded, axis, count, width, step)
        if mode.startswith("average"):
            extra, starts = margin * (mode == "average_inc_pad"), arange(count) * step - margin
            sizes = minimum(starts + width, length + extra) - maximum(starts, -extra)
            x = x / expand_dims(astype(sizes, x.dtype), range(1, x.ndim - axis))
    return x


def _window_count(length: Any, window: int, step: int, ignore_border: bool) -> Node:
    if ignore_border:
        return maximum((length - window) // step + 1, 0)
    # Until one reaches the end, as long as each starts inside.
    return minimum(maximum(-((window - length) // step), 0), (length - 1) // step) + 1


def _reduce_windows(
    reduce: Callable[..., Node], x: Node, axis: int, count: Node, window: int, step: int
) -> Node:
    if step == window:
        whole = along(x, axis, slice(count * window))
        return reduce(reshape(whole, with_length(x.shape, axis, count, window)), axis + 1)
    return reduce(
        stack([along(x, axis, slice(k, k + count * step, step)) for k in range(window)]), 0
    )
