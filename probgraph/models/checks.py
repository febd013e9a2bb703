"""Checks of the sizes, parameters, arrays and priors that the models are given.

Arrays must line up exactly, since broadcasting (T,) against (T, 1) would give T² wrong terms.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.primitives.casting import promote
from probgraph.core.runtime.arguments import require_count
from probgraph.distributions import Distribution

ArrayLike = Any  # whatever `pg.asarray` takes, or None for an argument that is left out
Priors = Mapping[str, Distribution]
P = TypeVar("P")


def as_floats(*values: ArrayLike) -> list[Node]:
    """The values in their common float dtype. Whole numbers keep every digit beside float64."""
    return promote(*values, inexact=True)


def shapes_agree(left: Sequence[int | None], right: Sequence[int | None]) -> bool:
    """Whether two shapes are equal as far as both are known."""
    return len(left) == len(right) and all(None in (m, n) or m == n for m, n in zip(left, right))


def require_lengths(x: Node, condition: ArrayLike, message: str, *lengths: ArrayLike) -> Node:
    """`pg.require` for a condition on lengths, which is a ShapeError if they are known already."""
    if condition is False:
        raise pg.ShapeError(f"{message[0].upper()}{message[1:]}.".format(*lengths))
    return pg.require(x, condition, message, *lengths)


def match_shape(value: ArrayLike, name: str, like: Node, described: str) -> Node:
    """`value`, which must have the very shape of `like`. Open lengths are compared at the call."""
    x = pg.asarray(value)
    if not shapes_agree(x.type.shape, like.type.shape):
        raise pg.ShapeError(
            f"{name} must have the shape of {described}, which is {like.type.shape} with rank "
            f"{like.ndim}, but its shape is {x.type.shape} with rank {x.ndim}."
        )
    for axis, (found, wanted) in enumerate(zip(x.shape, like.shape)):
        message = f"the length of {name} along axis {axis} is {{}}, but that of {described} is {{}}"
        x = pg.require(x, pg.equal(found, wanted), message, found, wanted)
    return x


def match_shape_or_scalar(value: ArrayLike, name: str, like: Node, described: str) -> Node:
    x = pg.asarray(value)
    return match_shape(x, name, like, described) if x.ndim else x


def match_flags(value: ArrayLike, name: str, like: Node, described: str) -> Node:
    """Booleans of the shape of `like`. None is all false."""
    if value is None:
        return pg.zeros(like.shape, bool)
    return as_flags(match_shape(value, name, like, described), name)


def as_flags(x: Node, name: str) -> Node:
    return pg.astype(require_flags(x, **{name: x}), bool)


def require_flags(x: Node, /, **flags: ArrayLike) -> Node:
    """`x`, provided that each of `flags` is None, booleans, or 0 and 1.

    Where no error can be raised a float `x` becomes NaN, which the booleans could not show.
    """
    for name, value in flags.items():
        if value is not None and (value := pg.asarray(value)).dtype != bool:
            are_flags = pg.all((value == 0) | (value == 1))
            x = pg.require(x, are_flags, f"{name} must be booleans, or 0 and 1")
    return x


def as_discounts(discount_t: ArrayLike) -> Node:
    """Booleans are refused, since they may mark either the steps that end or those that go on."""
    x = pg.asarray(discount_t)
    if x.dtype == bool:
        raise TypeError(
            "discount_t must be numbers, not booleans. With flags that are true at an episode's "
            "end, give gamma * (1 - done)."
        )
    return x


def as_scalar(value: ArrayLike, name: str) -> Node:
    x = pg.asarray(value)
    if x.ndim:
        raise pg.ShapeError(f"{name} must be a scalar, but its shape is {x.type.shape}.")
    return x


def require_axes(value: ArrayLike, name: str, *axes: str) -> Node:
    """`value`, which must have at least these axes."""
    x = pg.asarray(value)
    if x.ndim < len(axes):
        raise pg.ShapeError(
            f"{name} needs an axis for {' and one for '.join(axes)}, but its shape is "
            f"{x.type.shape} with rank {x.ndim}."
        )
    return x


def require_features(x: ArrayLike, width: int, layer: object) -> Node:
    """`x`, whose last axis must have the length `width`."""
    return require_last_axes(x, (width,), f"{layer} needs a last axis of length {width}")


def require_last_axes(x: ArrayLike, shape: tuple[int, ...], rule: str) -> Node:
    """`x`, whose last axes must have this shape. Open lengths are compared at the call."""
    x = pg.asarray(x)
    if not shapes_agree(x.type.shape[-len(shape) :], shape):
        raise pg.ShapeError(f"{rule}, but got {x}.")
    for axis, (found, wanted) in enumerate(zip(x.shape[-len(shape) :], shape), -len(shape)):
        x = pg.require(x, found == wanted, f"{rule}, but axis {axis} has the length {{}}", found)
    return x


def as_indices(ids: ArrayLike, count: ArrayLike, noun: str) -> Node:
    """Integers from 0 to `count` - 1.

    Where no error can be raised, any other becomes `count`, which reads NaN from a table. A
    negative one would count from its end.
    """
    ids = pg.asarray(ids)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{noun.capitalize()}s must be integers, not {ids}.")
    ids = pg.astype(ids, "int64")  # a count of 256 does not fit the dtype of bytes
    inside = (ids >= 0) & (ids < count)
    ids = pg.require(
        ids, pg.all(inside), f"a {noun} is outside the range from 0 to {{}}", count - 1
    )
    return pg.where(inside, ids, count)


def check_names(params: object, names: Collection[str], layer: object) -> None:
    if not isinstance(params, Mapping) or params.keys() != set(names):
        found = list(params) if isinstance(params, Mapping) else f"a {type(params).__name__}"
        kind = type(layer).__name__
        raise ValueError(f"This {kind} needs the parameters {list(names)}, but got {found}.")


def check_sizes(layer: object, *names: str, optional: Sequence[str] = ()) -> None:
    """Refuse a field that is not a positive whole number. The `optional` ones may be None."""
    for name in [*names, *(name for name in optional if getattr(layer, name) is not None)]:
        require_count(f"In {type(layer).__name__}, {name}", getattr(layer, name))


def override_priors(defaults: Mapping[str, P], priors: Mapping[str, P] | None) -> dict[str, P]:
    """The defaults in their order, with the user's prior wherever one is given."""
    if unknown := [name for name in priors or {} if name not in defaults]:
        raise ValueError(f"priors has no {unknown[0]!r}. The names are {', '.join(defaults)}.")
    return {**defaults, **(priors or {})}
