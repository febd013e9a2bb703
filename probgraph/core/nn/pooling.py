"""Pooling, made of slices and reductions, so that it has derivatives of any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from probgraph.core.choices import check_choice
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError
from probgraph.core.nn.convolution import Sizes, per_axis
from probgraph.core.numpy import manipulation
from probgraph.core.numpy.manipulation import along, with_length
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import maximum, minimum
from probgraph.core.primitives.shapes import expand_dims, reshape, stack

_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def pool(
    x: ArrayLike,
    window: Sequence[int],
    ignore_border: bool = True,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    mode: str = "max",
) -> Node:
    """Reduce windows that slide over the last `len(window)` axes.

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
    check_choice("mode", mode, _MODES)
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
