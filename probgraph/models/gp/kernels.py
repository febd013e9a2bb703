"""Covariance functions, with their sums and products (Rasmussen and Williams 2006, chapter 4).

The inputs have shape (n,), or (n, d) with a column for each dimension. Every kernel but `Linear`
and `Constant` has variance 1, so a process with standard deviation `sd` has `sd**2 * kernel`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.checks import ArrayLike, as_floats, as_scalar

Columns = int | Sequence[int] | None


class Kernel:
    """A covariance function. Kernels add and multiply, with each other and with variances.

    A subclass defines `_between`, the covariance between the rows of two matrices of inputs.

    Args:
        columns: The columns of the inputs that it reads. By default it reads them all.
    """

    __array_ufunc__ = None  # so that arrays and nodes leave their operators to this class
    columns: Columns = None

    def __init__(self, *, columns: Columns = None) -> None:
        self.columns = columns

    def __call__(self, x: ArrayLike, other: ArrayLike = None) -> Node:
        """The covariance matrix of the process at `x`, or that between `x` and `other`."""
        x = as_inputs(x)
        if other is None:
            return self._within(self.select(x))
        if int((other := as_inputs(other)).shape[1]) != int(x.shape[1]):
            raise pg.ShapeError(f"The inputs need the same columns, but they are {x} and {other}.")
        return self._between(self.select(x), self.select(other))

    def __add__(self, other: Kernel | ArrayLike) -> Kernel:
        return Sum(self, _as_kernel(other))

    def __mul__(self, other: Kernel | ArrayLike) -> Kernel:
        return Product(self, _as_kernel(other))

    __radd__, __rmul__ = __add__, __mul__

    def select(self, x: Any) -> Any:
        """The entries along the last axis that belong to its columns."""
        return x if self.columns is None else x[..., np.atleast_1d(self.columns)]

    def _within(self, x: Node) -> Node:
        return self._between(x, x)

    def _between(self, x: Node, other: Node) -> Node:
        raise NotImplementedError(f"{type(self).__name__} must define _between.")


@dataclass(eq=False)
class Sum(Kernel):
    """The kernel of the sum of two independent processes."""

    left: Kernel
    right: Kernel

    def __call__(self, x: ArrayLike, other: ArrayLike = None) -> Node:
        return self.left(x, other) + self.right(x, other)


@dataclass(eq=False)
class Product(Kernel):
    """The kernel under which two inputs are alike only if they are so under both factors."""

    left: Kernel
    right: Kernel

    def __call__(self, x: ArrayLike, other: ArrayLike = None) -> Node:
        return self.left(x, other) * self.right(x, other)


class Constant(Kernel):
    """k = variance: a level that is the same at every input."""

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        (x,) = as_floats(as_scalar(variance, "A kernel's variance"))
        self.variance = pg.require(x, x >= 0, "a kernel's variance cannot be negative, as {} is", x)

    def _between(self, x: Node, other: Node) -> Node:
        return pg.broadcast_to(self.variance, (x.shape[0], other.shape[0]))


class White(Kernel):
    """Independent noise of variance 1 in each row, even where rows have equal inputs."""

    def _within(self, x: Node) -> Node:
        return pg.eye(x.shape[0])

    def _between(self, x: Node, other: Node) -> Node:
        return pg.zeros((x.shape[0], other.shape[0]))


class Linear(Kernel):
    """k = (x - centre) · (x' - centre): a line through `centre`, with standard normal slopes."""

    def __init__(self, centre: ArrayLike = 0.0, *, columns: Columns = None) -> None:
        self.centre, self.columns = pg.asarray(centre), columns

    def _between(self, x: Node, other: Node) -> Node:
        centre = by_column(self.centre, x, "centre")
        return (x - centre) @ (other - centre).T


class Radial(Kernel):
    """A function of r = |(x - x') / length|, with one `length` or one for each column."""

    def __init__(self, length: ArrayLike, *, columns: Columns = None) -> None:
        self.length, self.columns = _positive(length, "length"), columns

    def _between(self, x: Node, other: Node) -> Node:
        steps = (x[:, None, :] - other[None, :, :]) / by_column(self.length, x, "length")
        return self._correlation(pg.sum(pg.square(steps), -1))

    def _correlation(self, squared: Node) -> Node:
        """k, from r²."""
        raise NotImplementedError


class Matern(Radial):
    """The Matérn family, whose functions have ceil(nu) - 1 derivatives.

    Attributes:
        reach: The r at which the correlation has fallen to 0.05.
        bandwidth: The angular frequency times `length` above which a column has 1% of the variance.
    """

    nu: ClassVar[float]
    reach: ClassVar[float]
    bandwidth: ClassVar[float]
    _polynomial: ClassVar[tuple[float, ...]]

    def log_spectrum(self, squared: Node, dimensions: int) -> Node:
        """The log spectral density at length 1, from the squared angular frequency."""
        nu, power = self.nu, self.nu + dimensions / 2
        height = dimensions / 2 * math.log(2 * math.pi / nu) + math.lgamma(power) - math.lgamma(nu)
        return height - power * pg.log1p(squared / (2 * nu))

    def _correlation(self, squared: Node) -> Node:
        s = pg.where(squared == 0, 0, pg.sqrt(2 * self.nu * squared))  # sqrt has no slope at 0
        return pg.polyval(self._polynomial, s) * pg.exp(-s)


class Matern12(Matern):
    """k = exp(-r), for r = |(x - x') / length|: functions as rough as a random walk."""

    nu, reach, bandwidth, _polynomial = 0.5, 3.00, 63.66, (1.0,)


class Matern32(Matern):
    """k = (1 + s) exp(-s), for s = √3 |(x - x') / length|: functions with one derivative."""

    nu, reach, bandwidth, _polynomial = 1.5, 2.74, 5.84, (1.0, 1.0)


class Matern52(Matern):
    """k = (1 + s + s² / 3) exp(-s), for s = √5 |(x - x') / length|: two derivatives."""

    nu, reach, bandwidth, _polynomial = 2.5, 2.65, 4.03, (1 / 3, 1.0, 1.0)


class ExpQuad(Matern):
    """The exponentiated quadratic k = exp(-r² / 2), for r = |(x - x') / length|."""

    nu, reach, bandwidth = math.inf, 2.45, 2.58

    def log_spectrum(self, squared: Node, dimensions: int) -> Node:
        return (dimensions * math.log(2 * math.pi) - squared) / 2

    def _correlation(self, squared: Node) -> Node:
        return pg.exp(-squared / 2)


class RationalQuadratic(Radial):
    """k = (1 + r² / (2 alpha))^-alpha, for r = |(x - x') / length|: a mix of length scales."""

    def __init__(self, length: ArrayLike, alpha: ArrayLike, *, columns: Columns = None) -> None:
        super().__init__(length, columns=columns)
        self.alpha = _positive(as_scalar(alpha, "A kernel's alpha"), "alpha")

    def _correlation(self, squared: Node) -> Node:
        return pg.exp(-self.alpha * pg.log1p(squared / (2 * self.alpha)))


class Periodic(Kernel):
    """k = exp(-2 Σ sin²(π (x - x') / period) / length²), where `length` has no units."""

    def __init__(self, length: ArrayLike, period: ArrayLike, *, columns: Columns = None) -> None:
        self.length, self.period = _positive(length, "length"), _positive(period, "period")
        self.columns = columns

    def _between(self, x: Node, other: Node) -> Node:
        cycles = (x[:, None, :] - other[None, :, :]) / by_column(self.period, x, "period")
        chords = pg.sin(np.pi * cycles) / by_column(self.length, x, "length")
        return pg.exp(-2 * pg.sum(pg.square(chords), -1))


def as_inputs(x: ArrayLike) -> Node:
    """The inputs as floats of shape (n, d)."""
    (x,) = as_floats(x)
    if x.ndim not in (1, 2):
        raise pg.ShapeError(f"A kernel's inputs must have shape (n,) or (n, d), but they are {x}.")
    if x.is_constant and not pg.known_value(pg.all(pg.isfinite(x))):
        raise ValueError("A kernel's inputs must be finite. Fill the gaps, or drop those rows.")
    return x[:, None] if x.ndim == 1 else x


def by_column(value: ArrayLike, x: Node, name: str) -> Node:
    """A vector with an entry for each column of `x`, from that or from one number."""
    value, count = pg.asarray(value), int(x.shape[1])
    if tuple(map(int, value.shape)) not in [(), (1,), (count,)]:
        raise pg.ShapeError(f"{name} must be one number or one for each of {count} columns.")
    return pg.broadcast_to(value, (count,))


def _positive(value: ArrayLike, name: str) -> Node:
    (x,) = as_floats(value)
    return pg.require(x, pg.all(x > 0), f"a kernel's {name} must be positive")


def _as_kernel(value: Kernel | ArrayLike) -> Kernel:
    return value if isinstance(value, Kernel) else Constant(value)
