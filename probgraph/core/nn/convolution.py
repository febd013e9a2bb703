"""Convolution and correlation of batches of signals, images and volumes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError, Type
from probgraph.core.numpy import manipulation
from probgraph.core.numpy.manipulation import along, with_length
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import maximum, minimum
from probgraph.core.primitives.foreign import JaxOp
from probgraph.core.primitives.indexing import flip
from probgraph.core.primitives.shapes import expand_dims, reshape, stack
from probgraph.core.runtime.arguments import check_choice

Sizes = int | Sequence[int]
Border = str | tuple[tuple[int, int], ...]

_BORDERS = ("valid", "full", "half", "same")


class _SlidingProducts(JaxOp):
    """The base of ops that sum products of an entry of each operand.

    Where XLA `adds_zeros`, as padding or between groups, it multiplies by them too, and so makes
    NaN of entries that a NaN or an infinity does not reach. Such a result is worked out again.
    """

    def sums(self, x: Any, w: Any) -> Any:
        raise NotImplementedError

    @property
    def adds_zeros(self) -> bool:
        raise NotImplementedError

    def apply(self, *args: Any) -> Any:
        y = self.sums(*args)
        if not self.adds_zeros:
            return y
        return lax.cond(jnp.any(jnp.isnan(y)), lambda: self._sums_with_nonfinite(*args), lambda: y)

    def evaluate(self, node: Node, *args: Any) -> Any:
        is_finite = all(np.isfinite(x).all() for x in args)
        return JaxOp.evaluate(_Plain(self) if is_finite else self, node, *args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return _Plain(self).vjp(node, g, wanted)

    def _sums_with_nonfinite(self, x: Any, w: Any) -> Any:
        """Count the products that are not finite. Unless all have one sign, their sum is NaN."""
        if x.dtype.kind == "c":
            (rr, ri), (ir, ii) = (
                [self._sums_with_nonfinite(a, b) for b in (w.real, w.imag)]
                for a in (x.real, x.imag)
            )
            return lax.complex(rr - ii, ri + ir)

        def layer(a: Any, k: Any) -> Any:
            a = a.astype(jnp.promote_types(a.dtype, "float32"))
            sign = (a > 0).astype(a.dtype) - (a < 0)
            if_finite = jnp.where(k == 0, a, jnp.where(k < 3, 1, sign))
            return jnp.where(jnp.isfinite(a), if_finite, (k == 1) + (k == 3) * sign)

        # The finite terms; how many terms there are, and how many finite; and their signs likewise.
        rest, *counts = lax.map(lambda k: self.sums(layer(x, k), layer(w, k)), np.arange(5))
        count, balance = jnp.round(counts[0] - counts[1]), jnp.round(counts[2] - counts[3])
        nonfinite = jnp.where(jnp.abs(balance) == count, balance * jnp.inf, jnp.nan)
        return jnp.where(count == 0, rest, nonfinite).astype(x.dtype)


@dataclass(frozen=True)
class _Plain(JaxOp):
    """The sums alone, which are what JAX differentiates."""

    op: _SlidingProducts

    @property
    def label(self) -> str:
        return self.op.label

    def apply(self, *args: Any) -> Any:
        return self.op.sums(*args)


@dataclass(frozen=True)
class Convolve(_SlidingProducts):
    """Two arrays of equal rank -> the part of their convolution that the mode keeps."""

    mode: str

    @property
    def adds_zeros(self) -> bool:
        return self.mode != "valid"

    def infer(self, *inputs: Node) -> Type:
        a, v = (x.type.shape for x in inputs)
        spans = [None if None in pair else self._span(*pair, len(a)) for pair in zip(a, v)]
        return Type(tuple(None if span is None else len(span) for span in spans), inputs[0].dtype)

    def sums(self, x: Any, w: Any) -> Any:
        spans = [self._span(n, m, x.ndim) for n, m in zip(x.shape, w.shape)]
        if x.size < w.size:
            x, w = w, x  # the smaller kernel is the cheaper
        border = tuple((m - 1 - s.start, s.stop - n) for s, n, m in zip(spans, x.shape, w.shape))
        ones = (1,) * x.ndim
        return Correlate(border, ones, ones, 1).sums(x[None, None], jnp.flip(w)[None, None])[0, 0]

    def _span(self, n: Any, m: Any, ndim: int) -> range:
        """The positions that are kept of a full convolution of these two lengths."""
        if ndim == 1:
            n, m = max(n, m), min(n, m)
        return {
            "full": range(n + m - 1),
            "same": range((m - 1) // 2, (m - 1) // 2 + n),
            "valid": range(min(n, m) - 1, max(n, m)),
        }[self.mode]


@dataclass(frozen=True)
class Correlate(_SlidingProducts):
    """(batch, channel, *space), (filter, channel, *window) -> (batch, filter, *space)."""

    border: Border
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def adds_zeros(self) -> bool:
        return self.border != "valid" or self.groups > 1 or max(self.dilation) > 1

    def infer(self, *inputs: Node) -> Type:
        (batch, channels, *space), (count, depth, *window) = (x.type.shape for x in inputs)
        if channels is not None and depth is not None and channels != depth * self.groups:
            raise ShapeError(f"the filters span {depth * self.groups} channels, not {channels}")
        if count is not None and count % self.groups:
            raise ShapeError(f"{count} filters do not make {self.groups} equal groups")
        lengths = [
            None if n is None or k is None else self._length(axis, n, k)
            for axis, (n, k) in enumerate(zip(space, window))
        ]
        return Type((batch, count, *lengths), inputs[0].dtype)

    def sums(self, x: Any, w: Any) -> Any:
        padding = [self._padding(axis, k) for axis, k in enumerate(w.shape[2:])]
        return lax.conv_general_dilated(
            x,
            w,
            self.stride,
            padding,
            rhs_dilation=self.dilation,
            feature_group_count=self.groups,
            precision=lax.Precision.HIGHEST,
        )

    def _length(self, axis: int, length: int, window: int) -> int:
        room = length + sum(self._padding(axis, window)) - 1 - (window - 1) * self.dilation[axis]
        if room < 0 or window < 1:
            raise ShapeError(f"a filter of length {window} does not fit in {length} entries")
        return room // self.stride[axis] + 1

    def _padding(self, axis: int, window: int) -> tuple[int, int]:
        if not isinstance(self.border, str):
            return self.border[axis]
        reach = (window - 1) * self.dilation[axis]
        before = {"valid": 0, "full": reach}.get(self.border, (reach + 1) // 2)
        return before, reach - before if self.border == "same" else before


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
