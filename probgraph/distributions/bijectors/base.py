"""The base of invertible maps, and the ways to combine them."""

from __future__ import annotations

from collections.abc import Sequence

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair, Shape, as_float
from probgraph.distributions.base.parameters import Requirement
from probgraph.distributions.constraints import Constraint, last_axes


class Bijector:
    """A smooth one-to-one map. A subclass defines `_forward` and `_inverse`.

    Where a set has fewer dimensions than entries, the Jacobian is that of its free entries: all
    but the last of a simplex, and the lower triangle of a symmetric matrix.

    Attributes:
        domain: The set of inputs.
        codomain: The set of outputs.
        parameter_shape: What the bijector's own parameters broadcast an output to.
    """

    domain: Constraint = constraints.real
    codomain: Constraint = constraints.real
    parameter_shape: Shape = ()

    def _forward(self, x: Node) -> Pair:
        """The image of x, and log |det J| with the event axes reduced."""
        raise NotImplementedError

    def _inverse(self, y: Node) -> Node:
        raise NotImplementedError

    @property
    def event_dim(self) -> int:
        """How many trailing axes make up one output."""
        return self.codomain.event_dim

    def forward(self, x: ArrayLike) -> Node:
        """The image of x."""
        return self._forward(self._operand(x, self.domain))[0]

    def inverse(self, y: ArrayLike) -> Node:
        """The point whose image is y."""
        return self._inverse(self._operand(y, self.codomain))

    def forward_and_log_det(self, x: ArrayLike) -> Pair:
        """The image of x, and log |det dy/dx| for each event."""
        y, log_det = self._forward(self._operand(x, self.domain))
        return y, pg.broadcast_to(log_det, y.shape[: y.ndim - self.event_dim])

    def inverse_and_log_det(self, y: ArrayLike) -> Pair:
        """The point whose image is y, and log |det dx/dy| for each event."""
        x = self.inverse(y)
        return x, -self.forward_and_log_det(x)[1]

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the output, given that of the input."""
        return pg.broadcast_shapes(shape, self.parameter_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of the input, given that of the output."""
        return tuple(shape)

    def __repr__(self) -> str:
        return f"<bijector {type(self).__name__}>"

    def _parameter(self, name: str, value: ArrayLike, allowed: Constraint) -> Node:
        """A parameter as a node. It is refused if it is a constant that is not allowed."""
        x = self._operand(value, allowed)
        rule = f"{name} must be {allowed}"
        Requirement(allowed.contains(x), rule, {name: x}).enforce(type(self).__name__)
        return x

    def _operand(self, value: ArrayLike, space: Constraint) -> Node:
        x = as_float(value)
        if x.ndim < space.event_dim:
            raise ShapeError(f"{type(self).__name__} needs {space}, but got {x}.")
        return x


class Identity(Bijector):
    """y = x."""

    def _forward(self, x: Node) -> Pair:
        return x, pg.zeros((), x.dtype)

    def _inverse(self, y: Node) -> Node:
        return y


class Independent(Bijector):
    """`base`, with that many more trailing axes counted as part of the event."""

    def __init__(self, base: Bijector, reinterpreted_batch_ndims: int) -> None:
        self.base, self.reinterpreted_batch_ndims = base, reinterpreted_batch_ndims
        self.domain = constraints.independent(base.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base.codomain, reinterpreted_batch_ndims)

    def _forward(self, x: Node) -> Pair:
        y, log_det = self.base.forward_and_log_det(x)
        return y, pg.sum(log_det, last_axes(self.reinterpreted_batch_ndims))

    def _inverse(self, y: Node) -> Node:
        return self.base.inverse(y)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.base.inverse_shape(shape)


class Invert(Bijector):
    """The inverse of `base`."""

    def __init__(self, base: Bijector) -> None:
        self.base, self.domain, self.codomain = base, base.codomain, base.domain

    def _forward(self, x: Node) -> Pair:
        return self.base.inverse_and_log_det(x)

    def _inverse(self, y: Node) -> Node:
        return self.base.forward(y)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.base.forward_shape(shape)


class Chain(Bijector):
    """The bijectors applied one after another, the first one first."""

    def __init__(self, parts: Sequence[Bijector]) -> None:
        parts = list(parts) or [Identity()]
        # The least input rank for which every part gets a whole event.
        rank = growth = 0
        for part in parts:
            rank = max(rank, part.domain.event_dim - growth)
            growth += part.event_dim - part.domain.event_dim
        self.parts: list[Bijector] = []
        for part in parts:
            extra = rank - part.domain.event_dim
            self.parts.append(Independent(part, extra) if extra else part)
            rank = self.parts[-1].event_dim
        self.domain, self.codomain = self.parts[0].domain, self.parts[-1].codomain

    def _forward(self, x: Node) -> Pair:
        x, total = self.parts[0].forward_and_log_det(x)
        for part in self.parts[1:]:
            x, log_det = part.forward_and_log_det(x)
            total = total + log_det
        return x, total

    def _inverse(self, y: Node) -> Node:
        for part in reversed(self.parts):
            y = part.inverse(y)
        return y

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape
