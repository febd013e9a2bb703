"""Checks of the sizes, parameters and arrays that networks and losses are given.

Arrays must line up exactly, since broadcasting (T,) against (T, 1) would give T² wrong terms.
"""

from __future__ import annotations
from collections.abc import Collection
from collections.abc import Mapping
from collections.abc import Sequence
from typing import TypeVar
from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import shapes_agree
from probgraph.core.numpy.indexing import require_labels
from probgraph.core.primitives.identity import require
from probgraph.core.runtime.arguments import require_count
from probgraph.distributions import Distribution


def shaped_like(value: ArrayLike, name: str, like: Node, described: str) -> Node:
    """`value`, which must have the very shape of `like`. Open lengths are compared at the call."""
    x = pg.asarray(value)
    if not shapes_agree(x.type.shape, like.type.shape):
        raise pg.ShapeError(
            f"{name} must have the shape of {described}, which is {like.type.shape} with rank "
            f"{like.ndim}, but its shape is {x.type.shape} with rank {x.ndim}."
        )
    for axis, (found, wanted) in enumerate(zip(x.shape, like.shape)):
        message = f"the length of {name} along axis {axis} is {{}}, but that of {described} is {{}}"
        x = require(x, pg.equal(found, wanted), message, found, wanted)
    return x


def scalar_or_shaped_like(value: ArrayLike, name: str, like: Node, described: str) -> Node:
    x = pg.asarray(value)
    return shaped_like(x, name, like, described) if x.ndim else x


def flags_like(value: ArrayLike, name: str, like: Node, described: str) -> Node:
    """Booleans of the shape of `like`. None is all false."""
    if value is None:
        return pg.zeros(like.shape, bool)
    return as_flags(shaped_like(value, name, like, described), name)


def as_flags(x: Node, name: str) -> Node:
    return pg.astype(require_flags(x, **{name: x}), bool)


def require_flags(x: Node, /, **flags: ArrayLike) -> Node:
    """`x`, provided that each of `flags` is None, booleans, or 0 and 1.

    Where no error can be raised a float `x` becomes NaN, which the booleans could not show.
    """
    for name, value in flags.items():
        if value is not None and (value := pg.asarray(value)).dtype != bool:
            are_flags = pg.all((value == 0) | (value == 1))
            x = require(x, are_flags, f"{name} must be booleans, or 0 and 1")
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


def scalar(value: ArrayLike, name: str) -> Node:
    x = pg.asarray(value)
    if x.ndim:
        raise pg.ShapeError(f"{name} must be a scalar, but its shape is {x.type.shape}.")
    return x


def with_axes(value: ArrayLike, name: str, *axes: str) -> Node:
    """`value`, which must have at least these axes."""
    x = pg.asarray(value)
    if x.ndim < len(axes):
        raise pg.ShapeError(
            f"{name} needs an axis for {' and one for '.join(axes)}, but its shape is "
            f"{x.type.shape} with rank {x.ndim}."
        )
    return x


def features(x: ArrayLike, width: int, layer: object) -> Node:
    """`x`, whose last axis must have the length `width`."""
    return ending_in(x, (width,), f"{layer} needs a last axis of length {width}")


def ending_in(x: ArrayLike, shape: tuple[int, ...], rule: str) -> Node:
    """`x`, whose last axes must have this shape. Open lengths are compared at the call."""
    x = pg.asarray(x)
    if not shapes_agree(x.type.shape[-len(shape) :], shape):
        raise pg.ShapeError(f"{rule}, but got {x}.")
    for axis, (found, wanted) in enumerate(zip(x.shape[-len(shape) :], shape), -len(shape)):
        x = require(x, found == wanted, f"{rule}, but axis {axis} has the length {{}}", found)
    return x


def checked_ids(ids: ArrayLike, count: ArrayLike, noun: str) -> Node:
    """Integers from 0 to `count` - 1.

    Where no error can be raised, any other becomes `count`, which reads NaN from a table. A
    negative one would count from its end.
    """
    ids = require_labels(ids, count, noun)
    return pg.where((ids >= 0) & (ids < count), ids, count)


def check_names(params: object, names: Collection[str], layer: object) -> None:
    if not isinstance(params, Mapping) or params.keys() != set(names):
        found = list(params) if isinstance(params, Mapping) else f"a {type(params).__name__}"
        kind = type(layer).__name__
        raise ValueError(f"This {kind} needs the parameters {list(names)}, but got {found}.")


def check_sizes(layer: object, *names: str, optional: Sequence[str] = ()) -> None:
    """Refuse a field that is not a positive whole number. The `optional` ones may be None."""
    for name in [*names, *(name for name in optional if getattr(layer, name) is not None)]:
        require_count(f"In {type(layer).__name__}, {name}", getattr(layer, name))


# MERGED """Default priors that a user may replace by name."""


Priors = Mapping[str, Distribution]
P = TypeVar("P")


def override_priors(defaults: Mapping[str, P], priors: Mapping[str, P] | None) -> dict[str, P]:
    """The defaults in their order, with the user's prior wherever one is given."""
    if unknown := [name for name in priors or {} if name not in defaults]:
        raise ValueError(f"priors has no {unknown[0]!r}. The names are {', '.join(defaults)}.")
    return {**defaults, **(priors or {})}
