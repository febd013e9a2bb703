"""Checks that arrays line up. Broadcasting (T,) against (T, 1) would give T² wrong terms."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.identity import require
from probgraph.core.types import shapes_agree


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
    """Booleans of the shape of `like`. Any number but zero is true, and None is all false."""
    if value is None:
        return pg.zeros(like.shape, bool)
    return pg.astype(shaped_like(value, name, like, described), bool)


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


def along_leading_axes(x: Node, like: Node) -> Node:
    """`x` with axes added at its end, so that it broadcasts along the first axes of `like`."""
    return pg.expand_dims(x, range(x.ndim, like.ndim))
