"""The base of every distribution, and how a family declares its parameters."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any, ClassVar

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.casting import promote
from probgraph.core.ops.elementwise import GUARD
from probgraph.core.types import ShapeError
from probgraph.distributions import constraints
from probgraph.distributions.constraints import Constraint, last_axes
from probgraph.distributions.validity import Requirement

Shape = tuple[Any, ...]  # each length is an int or a scalar node
Pair = tuple[Node, Node]

# A real parameter that is not finite spoils the density by itself, so no check is compiled in.
_UNWATCHED = (constraints.real, constraints.extended_real, constraints.real_vector)


class Parameter:
    """Declares a parameter of a family. Its place in the class is its place in the signature.

    Args:
        constraint: The values that it may take. Its event axes are not batch axes.
        default: Its value when none is given. With None, the parameter may be left out.
        keyword_only: Whether it must be given by name.
    """

    def __init__(
        self,
        constraint: Constraint,
        default: Any = inspect.Parameter.empty,
        *,
        keyword_only: bool = False,
    ) -> None:
        self.constraint, self.default, self.keyword_only = constraint, default, keyword_only

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Node:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.parameters.get(self.name)

    def as_argument(self) -> inspect.Parameter:
        kinds = inspect.Parameter
        kind = kinds.KEYWORD_ONLY if self.keyword_only else kinds.POSITIONAL_OR_KEYWORD
        return inspect.Parameter(self.name, kind, default=self.default)


class Distribution:
    """A batch of probability distributions, whose methods build graphs.

    A family declares each `Parameter` and its `support`, and defines `_log_prob`. The methods
    with an underscore see only valid parameters and values inside the support; the public ones
    convert, broadcast and deal with the rest.

    Attributes:
        parameters: The nodes, and any nested distributions, that it was built from.
        batch_shape: The axes along which the parameters differ.
        event_shape: The shape of one draw.
    """

    _declared: ClassVar[dict[str, Parameter]] = {}
    _signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls) -> None:
        own = {name: x for name, x in vars(cls).items() if isinstance(x, Parameter)}
        cls._declared = own or cls._declared
        cls._signature = inspect.Signature([x.as_argument() for x in cls._declared.values()])
        # What help() shows, unless the family spells out its own arguments.
        is_generic = cls.__init__ is Distribution.__init__
        cls.__signature__ = cls._signature if is_generic else None  # type: ignore[attr-defined]

    def __init__(self, *args: ArrayLike, **kwargs: ArrayLike) -> None:
        self.parameters: dict[str, Any] = {**self._parts(), **self._bind(args, kwargs)}
        try:
            self.batch_shape: Shape = pg.broadcast_shapes(*self._batch_shapes())
        except ShapeError as error:
            raise ShapeError(f"The parameters of {self!r} do not fit: {error}.") from None
        self.event_shape: Shape = self._event_shape()
        for requirement in self.requirements:
            requirement.enforce(type(self).__name__)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Node]:
        family = type(self).__name__
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{family}{self._signature}: {error}.") from None
        bound.apply_defaults()
        nodes = {}
        for name, value in bound.arguments.items():
            declared = self._declared[name]
            if value is None and declared.default is None:
                continue
            if isinstance(value, Distribution):
                raise TypeError(
                    f"In {family}, {name} must be a number or a node, not a distribution. "
                    "Declare it with Model.latent, and pass the node that this returns."
                )
            nodes[name] = as_float(value)
            if nodes[name].ndim < declared.constraint.event_dim:
                raise ShapeError(
                    f"In {family}, {name} must be {declared.constraint}, "
                    f"but it has shape {nodes[name].type.shape}."
                )
        return nodes

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={x!r}" for name, x in self.parameters.items())
        return f"{type(self).__name__}({arguments})"

    # What a family defines

    @property
    def support(self) -> Constraint:
        """The values that can be drawn."""
        raise self._lacks("a support")

    def _log_prob(self, x: Node) -> Node:
        raise self._lacks("a density")

    def _typical_range(self) -> Pair | None:
        return None

    def _event_shape(self) -> Shape:
        return ()

    def _relations(self) -> Iterator[Requirement]:
        """The conditions that tie parameters to each other."""
        return iter(())

    def _parts(self) -> dict[str, Any]:
        """The nested distributions, by name."""
        return {}

    def _batch_shapes(self) -> Iterator[Shape]:
        for name, x in self.parameters.items():
            if isinstance(x, Distribution):
                yield x.batch_shape
            else:
                yield x.shape[: x.ndim - self._declared[name].constraint.event_dim]

    # What every family then offers

    @property
    def event_dim(self) -> int:
        return len(self.event_shape)

    @functools.cached_property
    def requirements(self) -> list[Requirement]:
        """The conditions that the distribution's own parameters must meet."""
        found = []
        for name, x in self.parameters.items():
            if isinstance(x, Node):
                allowed = self._declared[name].constraint
                if x.is_constant or allowed not in _UNWATCHED:
                    rule = f"{name} must be {allowed}"
                    found.append(Requirement(allowed.contains(x), rule, {name: x}))
        return [*found, *self._relations()]

    def log_prob(self, value: ArrayLike) -> Node:
        """The log density or mass: -inf outside the support, or where a parameter is invalid."""
        x = self._as_value(value)
        inside = self.log_prob_inside(x)
        outside = pg.where(pg.any(pg.isnan(x), last_axes(self.event_dim)), math.nan, -math.inf)
        return pg.where(self.support.contains(x), inside, outside)

    def log_prob_inside(self, value: ArrayLike) -> Node:
        """`log_prob` for a value that is known to be in the support, without that check."""
        x = self._as_value(value)
        shape = pg.broadcast_shapes(self.batch_shape, x.shape[: x.ndim - self.event_dim])
        result, _ = promote(self._log_prob(x), x)
        return pg.broadcast_to(self._guarded(result, -math.inf), shape)

    def typical_range(self) -> Pair | None:
        """Cheap bounds on roughly the central two thirds of the mass, or None if there are none."""
        return self._typical_range()

    def _as_value(self, value: ArrayLike) -> Node:
        x = as_float(value)
        given = x.type.shape[max(x.ndim - self.event_dim, 0) :]
        if len(given) < self.event_dim or any(
            isinstance(n, int) and m not in (None, n) for m, n in zip(given, self.event_shape)
        ):
            raise ShapeError(
                f"A value of {type(self).__name__} must end in the event shape "
                f"{self.event_shape}, but this one has shape {x.type.shape}."
            )
        return x

    def _guarded(self, result: Node, otherwise: float) -> Node:
        """`result` where the parameters are valid. It has the batch's axes last."""
        watched = [r.holds for r in self.requirements if not r.holds.is_constant]
        if not watched:
            return result
        return GUARD(functools.reduce(pg.logical_and, watched), result, otherwise)

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {what}.")


def as_float(value: ArrayLike) -> Node:
    """A node of floats. Whole numbers keep every digit, yet give way to float32."""
    (x,) = promote(value, inexact=True)
    if x.dtype.kind == "c":
        raise TypeError(f"A distribution takes real numbers, not {x}.")
    return x


def exactly_one(family: Distribution, *names: str) -> None:
    """Refuse a distribution that was not given exactly one of several alternative parameters."""
    if sum(name in family.parameters for name in names) != 1:
        raise TypeError(f"{type(family).__name__} takes exactly one of {' and '.join(names)}.")
