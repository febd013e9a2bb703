"""NumPyro's constraints as our supports, and distributions for which we have no family.

Such a foreign distribution works through its own traced `log_prob`, support and sampler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.distributions import constraints as theirs

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.random import Keys, Noise
from probgraph.core.runtime.thread_warnings import ignoring_warnings
from probgraph.distributions import Distribution, Flat, bijectors, constraints
from probgraph.distributions.base.distribution import Pair, Shape, as_float
from probgraph.distributions.constraints import Constraint
from probgraph.inference.numpyro.importing.deferred import Deferred, defer, numpyro_name
from probgraph.inference.numpyro.jaxprs import TracedFunction, Translator
from probgraph.inference.numpyro.jaxprs.values import as_operand, inner_jaxpr, type_of
from probgraph.inference.numpyro.supports import SHARED_SETS, with_event_dim

BULK_QUANTILES = (0.16, 0.84)


def foreign(
    d: Any, value: Any, rank: int, support: Deferred | None, is_latent: bool, step: Any
) -> Deferred:
    """The deferred construction of a `Foreign`.

    Args:
        d: NumPyro's distribution.
        value: Something with the shape and dtype of the site's value.
        rank: How many of its axes are one event.
        support: Its support, or None for any numbers.
        is_latent: Whether a sampler will need a place to start.
        step: If `d` was stacked by a scan, the distribution of one step.
    """
    batch = value.shape[: value.ndim - rank]

    def log_prob(x: jax.Array) -> jax.Array:
        terms = jnp.asarray(d.log_prob(x))
        return jnp.broadcast_to(terms.sum(range(len(batch), terms.ndim)), batch)

    def sample(key: jax.Array) -> jax.Array:
        own = value.shape[: value.ndim - d.event_dim]
        drawn = d.expand(own).sample(key) if step is None else _sample_by_step(d, step, key, own)
        return jnp.reshape(drawn, value.shape)

    def quantiles() -> list[jax.Array]:
        return [jnp.broadcast_to(d.icdf(q), value.shape) for q in BULK_QUANTILES]

    def moments() -> list[jax.Array]:
        spread = jnp.sqrt(d.variance)
        return [jnp.broadcast_to(d.mean + side * spread, value.shape) for side in (-1, 1)]

    bulk = (_try_trace(quantiles) or _try_trace(moments)) if is_latent else None
    sampler = _try_trace(sample, jax.eval_shape(jax.random.key, 0))
    density = TracedFunction.of(log_prob, value)
    return defer(Foreign, type(d).__name__, density, sampler, bulk, support, _is_improper(d))


def _try_trace(function: Callable[..., Any], *examples: Any) -> TracedFunction | None:
    try:
        with ignoring_warnings():
            return TracedFunction.of(function, *examples)
    except Exception:  # a fit needs none of these methods, so they may be missing or broken
        return None


def _sample_by_step(stacked: Any, step: Any, key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """Draw each step of a distribution that a scan stacked, lest the steps share their noise."""
    examples, structure = jax.tree.flatten(step)
    leaves = [
        jnp.reshape(x, (batch[0], *jnp.shape(like)))
        for x, like in zip(jax.tree.leaves(stacked), examples, strict=True)
    ]

    def draw(key: jax.Array, leaves: list[jax.Array]) -> jax.Array:
        return jax.tree.unflatten(structure, leaves).expand(batch[1:]).sample(key)

    return jax.vmap(draw)(jax.random.split(key, batch[0]), leaves)


def _is_improper(d: Any) -> bool:
    is_itself = numpyro_name(d) in ("ImproperUniform", "MaskedDistribution")
    return is_itself or (hasattr(d, "base_dist") and _is_improper(d.base_dist))


class Foreign(Distribution):
    """One site's distribution, as the traced methods of NumPyro's. It has the site's shape."""

    def __init__(
        self,
        name: str,
        density: TracedFunction,
        sampler: TracedFunction | None,
        bulk: TracedFunction | None,
        support: Constraint | None,
        is_improper: bool,
    ) -> None:
        self.name, self.density, self.sampler, self.bulk = name, density, sampler, bulk
        self.inside, self.is_improper = support or constraints.extended_real, is_improper
        super().__init__()

    def __repr__(self) -> str:
        return f"NumPyro's {self.name}"

    def _parts(self) -> dict[str, Any]:
        return {"base_dist": Flat()} if self.is_improper else {}

    def _batch_shapes(self) -> Iterator[Shape]:
        yield self.density.closed.out_avals[0].shape

    def _event_shape(self) -> Shape:
        return self.density.closed.in_avals[0].shape[len(self.batch_shape) :]

    @property
    def support(self) -> Constraint:
        return with_event_dim(self.inside, self.event_dim)

    def _log_prob(self, x: Node) -> Node:
        return self.density(x)[0]

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        if self.sampler is None or shape != self.batch_shape:
            raise self._lacks(f"a way to draw a batch of shape {shape} that JAX can trace")
        closed, consts = self.sampler
        own = type_of(closed.out_avals[0])
        operands = map(as_operand, consts, (var.aval for var in inner_jaxpr(closed).constvars))
        return _Sampled(closed)(rng.next_key(), pg.zeros(own.shape, own.dtype), *operands)

    def _typical_range(self) -> Pair | None:
        if self.bulk is None:
            return None
        low, high = Translator()(self.bulk.closed, [], self.bulk.consts)
        return pg.astype(low, np.float64), pg.astype(high, np.float64)

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self!r} does not define {what}.")


@dataclass(frozen=True, eq=False)
class _Sampled(Noise):
    """(key, an array like the result, *consts) -> the result of a jaxpr of the key."""

    closed: Any

    def draw(self, key: jax.Array, x: Any, *rest: Any) -> Any:
        return jax.core.eval_jaxpr(inner_jaxpr(self.closed), [jnp.asarray(x) for x in rest], key)[0]


_STRICT = ("_GreaterThan", "_LessThan", "_OpenInterval", "_Positive", "_SoftplusPositive")
_CLOSED = (
    "_Circular",
    "_GreaterThanEq",
    "_Interval",
    "_LessThanEq",
    "_Nonnegative",
    "_UnitInterval",
)
_INTEGER = ("_IntegerGreaterThan", "_IntegerInterval", "_IntegerNonnegative", "_IntegerPositive")
_NAMED = {
    **{type(getattr(theirs, name)).__name__: name for name in (*SHARED_SETS, "boolean", "real")},
    "_SoftplusLowerCholesky": "lower_cholesky",
}


def known_support(constraint: Any) -> Deferred | None:
    """Our equivalent of a constraint, less any `independent` around it, or None."""
    while isinstance(constraint, theirs.independent):
        constraint = constraint.base_constraint
    name = numpyro_name(constraint)
    if name in _NAMED:
        return defer(getattr, constraints, _NAMED[name])
    if name in _STRICT + _CLOSED + _INTEGER:
        bounds = (getattr(constraint, end, None) for end in ("lower_bound", "upper_bound"))
        return defer(_interval, *bounds, strict=name in _STRICT, is_discrete=name in _INTEGER)
    if name == "_Multinomial":
        return defer(constraints.multinomial, constraint.upper_bound)
    return defer(constraints.zero_sum, constraint.event_dim) if name == "_ZeroSum" else None


def latent_support(constraint: Any, shape: tuple[int, ...]) -> Deferred:
    """Our equivalent of a constraint, or else a `ForeignSet` with NumPyro's test and transform."""
    if constraint is None or theirs.is_dependent(constraint):
        raise ValueError("Its distribution has no support, which a latent needs. Declare one.")
    if (known := known_support(constraint)) is not None:
        return known
    value = jax.ShapeDtypeStruct(shape, float)
    test, name = TracedFunction.of(constraint, value), type(constraint).__name__.strip("_")
    if constraint.is_discrete:
        return defer(ForeignSet, name, test, constraint.event_dim, None)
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
    maps = TracedFunction.of(forward, free), TracedFunction.of(lambda y: transform.inv(y), value)
    return defer(
        ForeignSet, name, test, rank, defer(_ForeignBijector, *maps, free.shape, len(batch))
    )


def _interval(lower: ArrayLike, upper: ArrayLike, strict: bool, is_discrete: bool) -> Constraint:
    return constraints.Interval(*constraints.interval(lower, upper).bounds, strict, is_discrete)


class ForeignSet(Constraint):
    """A constraint of NumPyro's. `biject_to` gives its `bijector`, which a discrete one lacks."""

    def __init__(
        self, name: str, test: TracedFunction, event_dim: int, bijector: bijectors.Bijector | None
    ) -> None:
        self.name, self.test, self.event_dim, self.bijector = name, test, event_dim, bijector
        self.is_discrete = bijector is None

    def contains(self, value: ArrayLike) -> Node:
        return self.test(as_float(value))[0]

    def __str__(self) -> str:
        return f"in NumPyro's {self.name}"


class _ForeignBijector(bijectors.Bijector):
    def __init__(
        self, forward: TracedFunction, inverse: TracedFunction, free_shape: Shape, batch_dim: int
    ) -> None:
        self._traced_forward, self._traced_inverse, self.free_shape = (
            forward,
            inverse,
            tuple(free_shape),
        )
        ranks = (len(f.closed.in_avals[0].shape) - batch_dim for f in (forward, inverse))
        self.domain, self.codomain = (constraints.independent(constraints.real, n) for n in ranks)

    def _forward(self, x: Node) -> Pair:
        y, log_det = self._traced_forward(x)
        return y, log_det

    def _inverse(self, y: Node) -> Node:
        return self._traced_inverse(y)[0]

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.free_shape
