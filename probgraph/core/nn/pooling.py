"""Pooling, made of slices and reductions, so that it has derivatives of any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from probgraph.core.nn.convolution import Sizes, per_axis
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops import arranging, reductions
from probgraph.core.ops.arranging import along, with_length
from probgraph.core.ops.casting import astype, promote
from probgraph.core.ops.creation import arange
from probgraph.core.ops.elementwise import maximum, minimum
from probgraph.core.ops.shapes import expand_dims, reshape, stack
from probgraph.core.types import ShapeError

_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def pool(
    input: ArrayLike,
    ws: Sequence[int],
    ignore_border: bool = True,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    mode: str = "max",
) -> Node:
    """Reduce windows that slide over the last `len(ws)` axes.

    Args:
        input: An array with at least that many axes.
        ws: The window's length along each.
        ignore_border: Whether to drop the windows that stick out at the end, or to cut them short.
        stride: The step between windows. The default is the window, so that none overlap.
        pad: Entries added at both ends. They never win a maximum, and are zero in a sum.
        mode: "max", "sum", or an average that counts the padding ("average_inc_pad") or does not
            ("average_exc_pad"). Entries that tie for a maximum share its gradient.
    """
    (x,), ndim = promote(input, inexact=True), len(ws)
    windows, pads = per_axis(ws, ndim, "ws"), per_axis(pad, ndim, "pad", least=0)
    steps = windows if stride is None else per_axis(stride, ndim, "stride")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}.")
    if any(p >= w for p, w in zip(pads, windows)) or (any(pads) and not ignore_border):
        raise ValueError(f"pad={pad} must be less than the window, and needs ignore_border=True.")
    if x.ndim < ndim:
        raise ShapeError(f"Pooling over {ndim} axes needs as many, but the input is {x}.")

    reduce, neutral = (reductions.max, -math.inf) if mode == "max" else (reductions.sum, 0.0)
    for axis, window, step, margin in zip(range(x.ndim - ndim, x.ndim), windows, steps, pads):
        length = x.shape[axis]
        count = _window_count(length + 2 * margin, window, step, ignore_border)
        span = maximum(count - 1, 0) * step + window
        widths = with_length([(0, 0)] * x.ndim, axis, (margin, maximum(span - length - margin, 0)))
        padded = along(arranging.pad(x, widths, constant_values=neutral), axis, slice(span))
        x = _reduce_windows(reduce, padded, axis, count, window, step)
        if mode.startswith("average"):
            extra, starts = margin * (mode == "average_inc_pad"), arange(count) * step - margin
            sizes = minimum(starts + window, length + extra) - maximum(starts, -extra)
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
