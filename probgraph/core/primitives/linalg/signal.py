"""The linear ops of signal processing: Fourier transforms, convolution and correlation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.node import Node
from probgraph.core.graph.types import ShapeError, Type
from probgraph.core.primitives.creation import arange, zeros
from probgraph.core.primitives.elementwise import conj, maximum, real, where
from probgraph.core.primitives.foreign import JaxOp, NumpyOp
from probgraph.core.primitives.shapes import concatenate


@dataclass(frozen=True)
class Fourier(NumpyOp):
    """(x, a vector as long as the signal) -> a transform along the last axis, with no scaling."""

    kind: str

    @property
    def label(self) -> str:
        return self.kind

    def infer(self, *inputs: Node) -> Type:
        x, (n,) = inputs[0], inputs[1].type.shape
        if n == 0:
            raise ShapeError("a transform needs at least one point")
        length = n and n // 2 + 1 if self.kind == "rfft" else n
        spectrum = np.result_type(x.dtype, np.complex64)
        dtype = np.finfo(spectrum).dtype if self.kind == "irfft" else spectrum
        return Type((*x.type.shape[:-1], length), dtype)

    def compute(self, xp: Any, *args: Any) -> Any:
        norm = "forward" if self.kind.startswith("i") else "backward"
        return getattr(xp.fft, self.kind)(args[0], len(args[1]), norm=norm)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """The complex transforms are symmetric matrices, and the real ones are halves of them."""
        signal = node.inputs[1]
        n = signal.shape[0]
        if self.kind == "rfft":
            return [real(Fourier("fft")(resize_last_axis(g, n), signal))]
        if self.kind == "irfft":
            k = arange(n // 2 + 1)
            return [conj(Fourier("rfft")(g, signal)) * where((k == 0) | (2 * k == n), 1.0, 2.0)]
        return [self(g, signal)]


def resize_last_axis(x: Node, length: Any) -> Node:
    """`x` cut to a length, or extended to it with zeros."""
    if length is x.shape[-1]:
        return x
    extension = zeros((*x.shape[:-1], maximum(length - x.shape[-1], 0)), x.dtype)
    return concatenate([x, extension], -1)[..., :length]


Border = str | tuple[tuple[int, int], ...]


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
