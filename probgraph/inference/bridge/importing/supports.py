"""NumPyro's constraints as our supports."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import biject_to
from numpyro.distributions import constraints as theirs

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.distributions import bijectors, constraints
from probgraph.distributions.base.distribution import Pair, Shape, as_float
from probgraph.distributions.constraints import Constraint
from probgraph.inference.bridge.importing.plans import Plan, numpyro_name, plan
from probgraph.inference.bridge.jaxprs import Traced
from probgraph.inference.bridge.sets import SHARED_SETS

_STRICT = ("_GreaterThan", "_LessThan", "_OpenInterval", "_Positive", "_SoftplusPositive")
_CLOSED = (
    "_Circular",
    "_GreaterThanEq",
    "_Interval",
    "_LessThanEq",
    "_Nonnegative",
    "_UnitInterval",
)
_WHOLE = ("_IntegerGreaterThan", "_IntegerInterval", "_IntegerNonnegative", "_IntegerPositive")
_NAMED = {
    **{type(getattr(theirs, name)).__name__: name for name in (*SHARED_SETS, "boolean", "real")},
    "_SoftplusLowerCholesky": "lower_cholesky",
}


def known_support(constraint: Any) -> Plan | None:
    """The innermost set, if we have one like it."""
    while isinstance(constraint, theirs.independent):
        constraint = constraint.base_constraint
    name = numpyro_name(constraint)
    if name in _NAMED:
        return plan(getattr, constraints, _NAMED[name])
    if name in _STRICT + _CLOSED + _WHOLE:
        bounds = (getattr(constraint, end, None) for end in ("lower_bound", "upper_bound"))
        return plan(_interval, *bounds, strict=name in _STRICT, is_discrete=name in _WHOLE)
    if name == "_Multinomial":
        return plan(constraints.multinomial, constraint.upper_bound)
    return plan(constraints.zero_sum, constraint.event_dim) if name == "_ZeroSum" else None


def latent_support(constraint: Any, shape: tuple[int, ...]) -> Plan:
    """Ours if there is one, and otherwise the constraint's own test and change of variables."""
    if constraint is None or theirs.is_dependent(constraint):
        raise ValueError("Its distribution has no support, which a latent needs. Declare one.")
    if (known := known_support(constraint)) is not None:
        return known
    value = jax.ShapeDtypeStruct(shape, float)
    test, name = Traced.of(constraint, value), type(constraint).__name__.strip("_")
    if constraint.is_discrete:
        return plan(ForeignSet, name, test, constraint.event_dim, None)
    try:
        transform = biject_to(constraint)
    except NotImplementedError:
        raise ValueError(
            f"NumPyro has no map onto its support, {name}, so no sampler can move on it. Use a "
            "reparam handler, or register the support with biject_to."
        ) from None

    def forward(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = transform(x)
        log_det = jnp.broadcast_to(transform.log_abs_det_jacobian(x, y), batch)
        return y, log_det

    free = jax.ShapeDtypeStruct(transform.inverse_shape(shape), float)
    rank = transform.codomain.event_dim
    batch = shape[: len(shape) - rank]
    maps = Traced.of(forward, free), Traced.of(lambda y: transform.inv(y), value)
    return plan(ForeignSet, name, test, rank, plan(_ForeignBijector, *maps, free.shape, len(batch)))


def _interval(lower: ArrayLike, upper: ArrayLike, strict: bool, is_discrete: bool) -> Constraint:
    return constraints.Interval(*constraints.interval(lower, upper).bounds, strict, is_discrete)


class ForeignSet(Constraint):
    """A constraint of NumPyro's. `biject_to` gives its `bijector`, which a discrete one lacks."""

    def __init__(
        self, name: str, test: Traced, event_dim: int, bijector: bijectors.Bijector | None
    ) -> None:
        self.name, self.test, self.event_dim, self.bijector = name, test, event_dim, bijector
        self.is_discrete = bijector is None

    def contains(self, value: ArrayLike) -> Node:
        return self.test(as_float(value))[0]

    def __str__(self) -> str:
        return f"in NumPyro's {self.name}"


class _ForeignBijector(bijectors.Bijector):
    def __init__(self, forward: Traced, inverse: Traced, free_shape: Shape, batch_dim: int) -> None:
        self.there, self.back, self.free_shape = forward, inverse, tuple(free_shape)
        ranks = (len(f.closed.in_avals[0].shape) - batch_dim for f in (forward, inverse))
        self.domain, self.codomain = (constraints.independent(constraints.real, n) for n in ranks)

    def _forward(self, x: Node) -> Pair:
        y, log_det = self.there(x)
        return y, log_det

    def _inverse(self, y: Node) -> Node:
        return self.back(y)[0]

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.free_shape
