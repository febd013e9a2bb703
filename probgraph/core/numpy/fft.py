"""Discrete Fourier transforms, with NumPy's names and arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import Axes, normalise_axes
from probgraph.core.numpy.manipulation import roll
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import arange, zeros
from probgraph.core.primitives.linalg.signal import Fourier, resize_last_axis
from probgraph.core.primitives.shapes import moveaxis
from probgraph.core.runtime.arguments import check_choice

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}  # of 1 / n, going forward


def _transform(kind: str, a: ArrayLike, n: Any, axis: int, norm: str | None) -> Node:
    check_choice("norm", norm, _POWERS)
    (x,) = promote(moveaxis(a, axis, -1), inexact=True)
    if kind != "rfft":
        x = astype(x, np.result_type(x.dtype, np.complex64))
    elif x.dtype.kind == "c":
        raise TypeError(f"rfft takes real numbers, not {x}.")
    if n is not None:
        x = resize_last_axis(x, n // 2 + 1 if kind == "irfft" else n)
    else:
        n = 2 * (x.shape[-1] - 1) if kind == "irfft" else x.shape[-1]
    y = Fourier(kind)(x, zeros(n, bool))
    power = 1 - _POWERS[norm] if kind.startswith("i") else _POWERS[norm]
    return moveaxis(y * astype(as_node(n) ** -power, y.dtype) if power else y, -1, axis)


def _transform_axes(kind: str, a: ArrayLike, s: Any, axes: Axes, norm: str | None) -> Node:
    x = as_node(a)
    chosen = normalise_axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    lengths = [None] * len(chosen) if s is None else list(s)
    if len(lengths) != len(chosen):
        raise ValueError(f"s={s} needs a length for each of the axes {chosen}.")
    # Only the last axis is halved. It goes first on the way in, and last on the way out.
    kinds = [kind.replace("r", "")] * (len(chosen) - 1) + [kind]
    for each, n, axis in list(zip(kinds, lengths, chosen))[:: -1 if kind == "rfft" else 1]:
        x = _transform(each, x, n, axis, norm)
    return x


def _family(kind: str, what: str) -> tuple[Callable[..., Node], ...]:
    def one(a: ArrayLike, n: Any = None, axis: int = -1, norm: str | None = None) -> Node:
        return _transform(kind, a, n, axis, norm)

    def two(a: ArrayLike, s: Any = None, axes: Axes = (-2, -1), norm: str | None = None) -> Node:
        return _transform_axes(kind, a, s, axes, norm)

    def many(a: ArrayLike, s: Any = None, axes: Axes = None, norm: str | None = None) -> Node:
        return _transform_axes(kind, a, s, axes, norm)

    for function, suffix, where_ in (
        (one, "", "one axis"),
        (two, "2", "two axes"),
        (many, "n", "several axes"),
    ):
        function.__name__ = function.__qualname__ = kind + suffix
        function.__doc__ = f"{what}, along {where_}."
    return one, two, many


fft, fft2, fftn = _family("fft", "The transform")
ifft, ifft2, ifftn = _family("ifft", "The inverse transform")
rfft, rfft2, rfftn = _family("rfft", "The transform of real numbers, without its mirror half")
irfft, irfft2, irfftn = _family("irfft", "The inverse of the real transform")


def fftfreq(n: ArrayLike, d: ArrayLike = 1.0) -> Node:
    """The frequency of each entry of `fft`, for samples `d` apart."""
    return ((arange(n) + n // 2) % n - n // 2) / (n * d)


def rfftfreq(n: ArrayLike, d: ArrayLike = 1.0) -> Node:
    """The frequency of each entry of `rfft`, for samples `d` apart."""
    return arange(n // 2 + 1) / (n * d)


def _shift(x: Node, axes: Axes, sign: int) -> Node:
    chosen = normalise_axes(axes, x.ndim)
    return roll(x, [sign * (x.shape[axis] // 2) for axis in chosen], chosen)


def fftshift(x: ArrayLike, axes: Axes = None) -> Node:
    """Move the zero frequency to the middle."""
    return _shift(as_node(x), axes, 1)


def ifftshift(x: ArrayLike, axes: Axes = None) -> Node:
    """The inverse of `fftshift`."""
    return _shift(as_node(x), axes, -1)


def __dir__() -> list[str]:
    return __all__
