"""Sets of values (supports, and the ranges of parameters), and arithmetic on their bounds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.casting import Threshold, promote
from probgraph.distributions.numerics.triangular import cholesky, diagonal, solve_vector

__all__ = [
    "Constraint", "boolean", "corr_cholesky", "corr_matrix", "extended_real", "greater_than",
    "independent", "integer", "integer_interval", "interval", "less_than", "logit_vector",
    "lower_cholesky", "multinomial", "nonnegative", "nonnegative_integer",
    "nonsingular_positive_definite", "nonzero", "ordered_vector", "positive", "positive_definite",
    "positive_integer", "positive_ordered_vector", "real", "real_matrix", "real_vector", "simplex",
    "unit_interval", "zero_sum",
]  # fmt: skip

Bounds = tuple[Node | None, Node | None]


class Constraint:
    """A set of values. Its `str` describes one of them, as in "a positive number".

    Attributes:
        event_dim: How many trailing axes make up one value.
        is_discrete: Whether the values are whole numbers.
    """

    event_dim: int = 0
    is_discrete: bool = False

    def contains(self, value: ArrayLike) -> Node:
        """Whether each value is in the set. The event axes are reduced, and NaN is in no set."""
        raise NotImplementedError

    @property
    def bounds(self) -> Bounds:
        """The lower and upper limits of an entry. None is no limit."""
        return None, None

    def __repr__(self) -> str:
        return f"<constraint: {self}>"


@dataclass(frozen=True, eq=False, repr=False)
class Interval(Constraint):
    """The finite numbers between two bounds, which belong to the set unless it is `strict`."""

    lower: Node | None = None
    upper: Node | None = None
    strict: bool = False
    is_discrete: bool = False

    def contains(self, value: ArrayLike) -> Node:
        (x,) = promote(value, inexact=True)
        lower, upper = self.bounds
        inside = pg.isfinite(x)
        if lower is not None:
            inside &= x > lower if self.strict else x >= lower
        if upper is not None:
            inside &= x < upper if self.strict else x <= upper
        return inside & (x == pg.floor(x)) if self.is_discrete else inside

    @property
    def bounds(self) -> Bounds:
        return self.lower, self.upper

    def __str__(self) -> str:
        noun = "whole number" if self.is_discrete else "number"
        lower, upper = _spell(self.lower, "lower"), _spell(self.upper, "upper")
        if lower and upper:
            return f"a {noun} {'strictly ' * self.strict}between {lower} and {upper}"
        if lower == "0":
            return f"a {'positive' if self.strict else 'non-negative'} {noun}"
        if lower:
            return f"a {noun} {'above' if self.strict else 'of at least'} {lower}"
        if upper:
            return f"a {noun} {'below' if self.strict else 'of at most'} {upper}"
        return f"a {noun}" if self.is_discrete else "a finite number"


@dataclass(frozen=True, eq=False, repr=False)
class Independent(Constraint):
    """Arrays in which every entry along the last `ndim` batch axes is in `base`."""

    base: Constraint
    ndim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "event_dim", self.base.event_dim + self.ndim)
        object.__setattr__(self, "is_discrete", self.base.is_discrete)

    def contains(self, value: ArrayLike) -> Node:
        return pg.all(self.base.contains(value), last_axes(self.ndim))

    @property
    def bounds(self) -> Bounds:
        return self.base.bounds

    def __str__(self) -> str:
        return f"{'a vector' if self.ndim == 1 else 'an array'} in which each entry is {self.base}"


@dataclass(frozen=True, repr=False)
class Described(Constraint):
    """The values that pass a test."""

    description: str
    test: Callable[[Node], Node]
    event_dim: int = 0

    def contains(self, value: ArrayLike) -> Node:
        return self.test(*promote(value, inexact=True))

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True, repr=False)
class ZeroSum(Constraint):
    """Arrays that sum to zero along each of their last `event_dim` axes."""

    event_dim: int = 1

    def contains(self, value: ArrayLike) -> Node:
        (x,) = promote(value, inexact=True)
        axes = last_axes(self.event_dim)
        inside = pg.all(pg.isfinite(x), axes)
        slack = tolerance(x) * pg.sum(pg.abs(x), axes, keepdims=True)
        for axis in axes:
            inside &= pg.all(pg.abs(pg.sum(x, axis, keepdims=True)) <= slack, axes)
        return inside

    def __str__(self) -> str:
        if self.event_dim == 1:
            return "a vector that sums to 0"
        return f"an array that sums to 0 along each of its last {self.event_dim} axes"


@dataclass(frozen=True, eq=False, repr=False)
class Multinomial(Constraint):
    """Vectors of counts with a given total."""

    total: Node
    event_dim = 1
    is_discrete = True

    def contains(self, value: ArrayLike) -> Node:
        (x,) = promote(value, inexact=True)
        return pg.all(nonnegative_integer.contains(x), -1) & (pg.sum(x, -1) == self.total)

    def __str__(self) -> str:
        known = known_value(self.total)
        total = "its total" if known is None or known.size != 1 else f"{known.item():.15g}"
        return f"a vector of counts that sum to {total}"


def interval(lower_bound: ArrayLike, upper_bound: ArrayLike) -> Constraint:
    """The numbers from one bound to the other. A bound may be a node, infinite or None."""
    lower, upper = _bound(lower_bound, -math.inf), _bound(upper_bound, math.inf)
    if lower is not None and upper is not None:
        is_empty = known_value(lower > upper)
        if is_empty is not None and is_empty.any():
            raise ValueError(f"The lower bound {lower_bound} is above the upper, {upper_bound}.")
    return Interval(lower, upper)


def greater_than(lower_bound: ArrayLike) -> Constraint:
    """The numbers above a bound."""
    return Interval(lower=_bound(lower_bound, -math.inf), strict=True)


def less_than(upper_bound: ArrayLike) -> Constraint:
    """The numbers below a bound."""
    return Interval(upper=_bound(upper_bound, math.inf), strict=True)


def integer_interval(lower_bound: ArrayLike, upper_bound: ArrayLike) -> Constraint:
    """The whole numbers from one bound to the other, both included."""
    return Interval(_bound(lower_bound, -math.inf), _bound(upper_bound, math.inf), is_discrete=True)


def independent(base_constraint: Constraint, reinterpreted_batch_ndims: int) -> Constraint:
    """`base_constraint` with that many more trailing axes counted as part of one value."""
    if not reinterpreted_batch_ndims:
        return base_constraint
    return Independent(base_constraint, reinterpreted_batch_ndims)


def zero_sum(event_dim: int = 1) -> Constraint:
    """The arrays that sum to zero along each of their last `event_dim` axes."""
    if event_dim < 1:
        raise ValueError(f"zero_sum needs at least one axis to sum along, not {event_dim}.")
    return ZeroSum(event_dim)


def multinomial(upper_bound: ArrayLike) -> Constraint:
    """The vectors of counts that sum to `upper_bound`."""
    return Multinomial(*promote(upper_bound, inexact=True))


def last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def tolerance(x: Node) -> Node:
    """How far rounding may take a value from an equality that it is meant to satisfy."""
    return Threshold(1e-6 if x.dtype == np.float64 else 1e-4, single=1e-4)()


def _bound(value: ArrayLike, unlimited: float) -> Node | None:
    if value is None:
        return None
    (node,) = promote(value, inexact=True)
    known = known_value(node)
    return None if known is not None and np.all(known == unlimited) else node


def _spell(bound: Node | None, side: str) -> str:
    if bound is None:
        return ""
    known = known_value(bound)
    return f"its {side} bound" if known is None or known.size != 1 else f"{known.item():.15g}"


def _is_ordered(x: Node) -> Node:
    return pg.all(x[..., 1:] > x[..., :-1], -1) & pg.all(pg.isfinite(x), -1)


def _is_positive_ordered(x: Node) -> Node:
    return _is_ordered(x) & (x[..., 0] > 0)


def _is_simplex(x: Node) -> Node:
    return pg.all(x >= 0, -1) & (pg.abs(pg.sum(x, -1) - 1) < tolerance(x))


def _is_logits(x: Node) -> Node:
    return pg.all(x < math.inf, -1) & pg.any(x > -math.inf, -1)


def _is_lower_cholesky(x: Node) -> Node:
    is_triangle = pg.all(pg.isfinite(x) & (pg.triu(x, 1) == 0), (-2, -1))
    return is_triangle & pg.all(diagonal(_square(x)) > 0, -1)


def _is_corr_cholesky(x: Node) -> Node:
    return _is_lower_cholesky(x) & _all_one(pg.sum(pg.square(x), -1))


def _is_positive_definite(x: Node) -> Node:
    size = pg.sqrt(diagonal(_square(x)))
    is_symmetric = pg.abs(x - x.mT) <= tolerance(x) * size[..., None] * size[..., None, :]
    return pg.all(is_symmetric, (-2, -1)) & pg.all(diagonal(cholesky(x)) > 0, -1)


def _is_nonsingular(x: Node) -> Node:
    """Whether x is positive definite by more than the rounding of its entries.

    What counts is the least eigenvalue once x is scaled to a unit diagonal, so units do not. One
    step of inverse iteration, started at the small pivots, bounds it closely from above.
    """
    size, factor = pg.sqrt(diagonal(_square(x))), cholesky(x)
    grown = size * solve_vector(factor, pg.square(size / diagonal(factor)), transposed=True)
    again = solve_vector(factor, size * grown)
    least = pg.sum(pg.square(grown), -1) / pg.sum(pg.square(again), -1)
    # float32 has no margin to spare: a jitter of 1e-6 is only eight of its roundings.
    rounding = Threshold(4e-15 if x.dtype == np.float64 else 2.5e-7, single=2.5e-7)()
    return _is_positive_definite(x) & (least > rounding)


def _is_corr_matrix(x: Node) -> Node:
    return _is_positive_definite(x) & _all_one(diagonal(x))


def _square(x: Node) -> Node:
    rows, columns = x.type.shape[-2:]
    if None not in (rows, columns) and rows != columns:
        raise ShapeError(f"Expected a square matrix, but its shape is {x.type.shape}.")
    return x


def _all_one(x: Node) -> Node:
    return pg.all(pg.abs(x - 1) < tolerance(x), -1)


def _is_nonzero(x: Node) -> Node:
    return pg.isfinite(x) & (x != 0)


def _is_number(x: Node) -> Node:
    return ~pg.isnan(x)


real = Interval()
extended_real = Described("a number, which may be infinite", _is_number)
nonzero = Described("a finite number other than 0", _is_nonzero)
positive = greater_than(0.0)
nonnegative = Interval(pg.constant(0.0))
unit_interval = Interval(pg.constant(0.0), pg.constant(1.0))
open_unit_interval = Interval(pg.constant(0.0), pg.constant(1.0), strict=True)

integer = integer_interval(None, None)
boolean = integer_interval(0, 1)
nonnegative_integer = integer_interval(0, None)
positive_integer = integer_interval(1, None)

real_vector = independent(real, 1)
ordered_vector = Described("a vector in strictly increasing order", _is_ordered, 1)
positive_ordered_vector = Described(
    "a positive vector in strictly increasing order", _is_positive_ordered, 1
)
simplex = Described("a vector of non-negative numbers that sum to 1", _is_simplex, 1)
logit_vector = Described("a vector of finite numbers or -inf, not all -inf", _is_logits, 1)

real_matrix = independent(real, 2)
lower_cholesky = Described(
    "a lower triangular matrix with a positive diagonal", _is_lower_cholesky, 2
)
corr_cholesky = Described(
    "a lower triangular matrix with a positive diagonal and rows of length 1", _is_corr_cholesky, 2
)
positive_definite = Described("a symmetric positive definite matrix", _is_positive_definite, 2)
nonsingular_positive_definite = Described(
    "a symmetric positive definite matrix that is not singular to rounding (if it is, add to its "
    "diagonal, or leave out its null directions)",
    _is_nonsingular,
    2,
)
corr_matrix = Described(
    "a symmetric positive definite matrix with ones on its diagonal", _is_corr_matrix, 2
)


def ends(bounds: Bounds) -> tuple[Node, Node]:
    """The bounds as floats, with infinities in place of None."""
    low, high = (
        promote(limit if x is None else x, inexact=True)[0]
        for x, limit in zip(bounds, (-math.inf, math.inf))
    )
    return low, high


def static_where(condition: Node, x: Node, y: Node) -> Node:
    """`where`, decided now if the condition is known and the same throughout.

    A bound that is infinite, or a map that is increasing, then leaves no trace of the other case.
    """
    known = known_value(condition)
    if known is None or np.any(known) != np.all(known):
        return pg.where(condition, x, y)
    return x if known.all() else y


def hull(several: Sequence[Bounds]) -> Bounds:
    """The tightest bounds that contain all of these."""
    lows, highs = ([x for x in side if x is not None] for side in zip(*several))
    return (
        functools.reduce(pg.minimum, dict.fromkeys(lows)) if len(lows) == len(several) else None,
        functools.reduce(pg.maximum, dict.fromkeys(highs)) if len(highs) == len(several) else None,
    )


def overlap(a: Bounds, b: Bounds) -> Bounds:
    """The bounds of the intersection of two intervals."""
    lows, highs = ([x for x in side if x is not None] for side in zip(a, b))
    return (
        functools.reduce(pg.maximum, lows) if lows else None,
        functools.reduce(pg.minimum, highs) if highs else None,
    )


def entry_constraint(support: Constraint) -> Constraint:
    """The constraint without any `Independent` around it."""
    return entry_constraint(support.base) if isinstance(support, Independent) else support


def is_box(support: Constraint) -> bool:
    """Whether the set is defined by bounds on each entry alone."""
    return isinstance(entry_constraint(support), Interval)


def has_volume(support: Constraint) -> bool:
    """Whether a density on it has as many dimensions as entries, unlike one on a simplex."""
    support = entry_constraint(support)
    ordered = ordered_vector, positive_ordered_vector
    return is_box(support) or support in ordered
