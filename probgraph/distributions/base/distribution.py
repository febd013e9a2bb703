"""The base class of every distribution, and the op that marks a node as a draw from one.

A family defines the methods with an underscore. Code outside the family uses the public methods,
and the functions of this module for what users have no need to see.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Node
from probgraph.core.graph.traversal import known_length
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.casting import promote, threshold
from probgraph.core.primitives.elementwise import GUARD
from probgraph.core.primitives.identity import Annotation, require
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.shapes import ShapeLike, as_lengths
from probgraph.distributions import constraints
from probgraph.distributions.base import quantiles
from probgraph.distributions.base.parameters import Parameter, Requirement, as_argument
from probgraph.distributions.base.tree import NodeTree, nodes_of, tree_map
from probgraph.distributions.constraints import Constraint, ends, last_axes
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import exact_count, refuse_rounding

Shape = tuple[Any, ...]  # each length is an int or a scalar node
Pair = tuple[Node, Node]

# A real parameter that is not finite spoils the density by itself, so no check is compiled in.
_UNCHECKED = (constraints.real, constraints.extended_real, constraints.real_vector)


class Distribution(NodeTree):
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
    _computed = ("batch_shape", "event_shape")
    _advice: ClassVar[str] = ""  # see `fitting_advice`

    def __init_subclass__(cls) -> None:
        own = {name: x for name, x in vars(cls).items() if isinstance(x, Parameter)}
        cls._declared = own or cls._declared
        cls._signature = inspect.Signature([*map(as_argument, cls._declared.values())])
        # What help() shows, unless the family spells out its own arguments.
        is_generic = cls.__init__ is Distribution.__init__
        cls.__signature__ = cls._signature if is_generic else None  # type: ignore[attr-defined]

    def __init__(self, *args: ArrayLike, **kwargs: ArrayLike) -> None:
        self.parameters: dict[str, Any] = {**self._parts(), **self._bind(args, kwargs)}
        self._recompute()
        for requirement in self._requirements:
            requirement.enforce(type(self).__name__)

    def _recompute(self) -> None:
        try:
            self.batch_shape: Shape = pg.broadcast_shapes(*self._batch_shapes())
        except ShapeError as error:
            raise ShapeError(f"The parameters of {self!r} do not fit: {error}.") from None
        self.event_shape: Shape = self._event_shape()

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
            if declared.constraint.is_discrete:
                refuse_rounding(value, f"In {family}, {name}")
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

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        """A draw. `shape` is the sample shape and then the batch shape, without event axes."""
        u = variates.uniform(rng, shape, self._dtype)
        try:
            return self._quantile(u, 1 - u)
        except NotImplementedError:
            raise self._lacks("a way to draw from it") from None

    def _mean(self) -> Node:
        raise self._lacks("a mean")

    def _variance(self) -> Node:
        raise self._lacks("a variance")

    def _entropy(self) -> Node:
        raise self._lacks("an entropy in closed form")

    def _log_tails(self, x: Node) -> Pair:
        """log P(X <= x) and log P(X > x), for a family that finds the two together."""
        raise self._lacks("a distribution function")

    def _log_cdf(self, x: Node) -> Node:
        return self._log_tails(x)[0]

    def _log_sf(self, x: Node) -> Node:
        return self._log_tails(x)[1]

    def _quantile(self, lower: Node, upper: Node) -> Node:
        """The value with these masses below and above it. The smaller mass is the exact one.

        Unless a family knows better, it is searched for in the tails.
        """
        return search_quantile(self, lower, upper)

    def _quantile_guess(self, lower: Node, upper: Node) -> Node | None:
        """Where the search for a quantile starts."""
        typical = self._typical_range()
        return None if typical is None else (typical[0] + typical[1]) / 2

    def _typical_range(self) -> Pair | None:
        """A rough central range, in which samplers start. See `typical_range`."""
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
        """How many trailing axes make up one draw."""
        return len(self.event_shape)

    @property
    def _dtype(self) -> np.dtype:
        """The floats that it computes in."""
        return self._zero.dtype

    @functools.cached_property
    def _requirements(self) -> list[Requirement]:
        found = []
        for name, x in self.parameters.items():
            if isinstance(x, Node):
                allowed = self._declared[name].constraint
                if x.is_constant or allowed not in _UNCHECKED:
                    rule = f"{name} must be {allowed}"
                    found.append(Requirement(allowed.contains(x), rule, {name: x}))
        return [*found, *self._relations()]

    def log_prob(self, value: ArrayLike) -> Node:
        """The log density or mass: -inf outside the support, or where a parameter is invalid."""
        x = self._as_value(value)
        inside = log_prob_inside(self, x)
        outside = pg.where(pg.any(pg.isnan(x), last_axes(self.event_dim)), math.nan, -math.inf)
        return pg.where(self.support.contains(x), inside, outside)

    def sample(self, rng: Keys, shape: ShapeLike = ()) -> Node:
        """Draws of shape `shape + batch_shape + event_shape`, from a `RandomStream`.

        Continuous draws are differentiable in the parameters, and discrete ones are integers.
        An invalid parameter is an error when the draw is computed.
        """
        return draw_from(self, rng, (*as_lengths(shape), *self.batch_shape))

    @property
    def mean(self) -> Node:
        """The mean: infinite if it diverges, and NaN if it is undefined."""
        return self._summary(self._mean(), self.event_shape)

    @property
    def variance(self) -> Node:
        """The variance of each entry: infinite if it diverges, and NaN if it is undefined."""
        return self._summary(self._variance(), self.event_shape)

    def entropy(self) -> Node:
        """-E[log p(X)], in nats."""
        return self._summary(self._entropy(), ())

    def log_cdf(self, value: ArrayLike) -> Node:
        """log P(X <= value)."""
        return self._tail(self._log_cdf, value, -math.inf, 0.0)

    def log_sf(self, value: ArrayLike) -> Node:
        """log P(X > value)."""
        return self._tail(self._log_sf, value, 0.0, -math.inf)

    def cdf(self, value: ArrayLike) -> Node:
        """P(X <= value)."""
        return pg.exp(self.log_cdf(value))

    def icdf(self, q: ArrayLike) -> Node:
        """The least x in the support with P(X <= x) >= q, as a float. NaN unless 0 <= q <= 1."""
        q, _ = promote(as_float(q), self._zero)
        if self.support.is_discrete:  # so that rounding in cdf(k) does not give k + 1
            q = pg.where(q < 1, q * threshold(lambda limits: 1 - 2 * limits.eps, q.dtype), q)
        return checked_quantile(self, q, 1 - q)

    def isf(self, q: ArrayLike) -> Node:
        """`icdf(1 - q)`, but exact however small q is."""
        q, _ = promote(as_float(q), self._zero)
        return checked_quantile(self, 1 - q, q)

    def _as_value(self, value: ArrayLike) -> Node:
        self._refuse_rounding(value)
        return as_events(value, self.event_shape, type(self).__name__)

    def _refuse_rounding(self, value: ArrayLike) -> None:
        """Refuse an integer that a float would round, if a parameter is a total or a limit."""
        if any(declared.constraint.is_discrete for declared in self._declared.values()):
            refuse_rounding(value, f"A value of {type(self).__name__}")

    @property
    def _zero(self) -> Node:
        """Zero in the parameters' common type, which is weak if all of theirs are."""
        kinds = (pg.constant(np.zeros((), x.dtype)) for x in nodes_of(self) if not x.type.weak)
        return promote(0.0, *kinds)[0]

    def _summary(self, result: ArrayLike, event_shape: Shape) -> Node:
        result, _ = promote(result, self._zero)
        result = pg.broadcast_to(result, self.batch_shape + event_shape)
        for holds, _, _ in self._requirements:
            if not holds.is_constant:
                result = pg.where(
                    pg.expand_dims(holds, last_axes(len(event_shape))), result, math.nan
                )
        return result

    def _tail(
        self, inside: Callable[[Node], Node], value: ArrayLike, before: float, after: float
    ) -> Node:
        """`inside(value)` within the support, and the constants `before` and `after` beyond it."""
        (low, high), (x, _) = support_ends(self), promote(as_float(value), self._zero)
        is_discrete = self.support.is_discrete
        self._refuse_rounding(value)
        if is_discrete and x.dtype != (given := as_float(value)).dtype:
            is_kept = pg.all(~(pg.abs(given) > 2**24) | (pg.astype(x, given.dtype) == given))
            x = require(x, is_kept, "a count past 2**24 needs parameters in float64")
        result = inside(pg.floor(x) if is_discrete else x)
        is_before = (x < low) | (x == -math.inf) if is_discrete else x <= low
        result = pg.where(x >= high, after, pg.where(is_before, before, result))
        return self._entrywise(pg.where(pg.isnan(x), math.nan, result))

    def _entrywise(self, result: Node) -> Node:
        shape = pg.broadcast_shapes(self.batch_shape, result.shape)
        return pg.broadcast_to(where_valid(self, result, math.nan), shape)

    def _if_valid(self, result: Node) -> Node:
        """`result`, which is an error to compute if a parameter is invalid."""
        for holds, rule, _ in self._requirements:
            result = require(result, pg.all(holds), f"in {type(self).__name__}, {rule}")
        return result

    def _runtime_checks(self) -> list[Node]:
        """The conditions on the parameters that can be checked only when the graph is run."""
        return [r.holds for r in self._requirements if not r.holds.is_constant]

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {what}.")


def log_prob_inside(distribution: Distribution, value: ArrayLike) -> Node:
    """`log_prob` for a value that is known to be in the support, without that check."""
    x = distribution._as_value(value)
    batch = x.shape[: x.ndim - distribution.event_dim]
    shape = pg.broadcast_shapes(distribution.batch_shape, batch)
    result, _ = promote(distribution._log_prob(x), x)
    return pg.broadcast_to(where_valid(distribution, result, -math.inf), shape)


def typical_range(distribution: Distribution) -> Pair | None:
    """Cheap bounds on roughly the central two thirds of the mass, or None if there are none."""
    return distribution._typical_range()


def requirements_of(distribution: Distribution) -> list[Requirement]:
    """The conditions that a distribution's own parameters must meet."""
    return distribution._requirements


def is_valid(distribution: Distribution) -> Node:
    """For each member of the batch, whether its parameters are valid, and those of its base."""
    found = distribution._runtime_checks()
    if (base := getattr(distribution, "base_dist", None)) is not None:
        merged = last_axes(distribution.event_dim - base.event_dim)
        if not (own := is_valid(base)).is_constant:
            found.append(pg.all(pg.broadcast_to(own, base.batch_shape), merged))
    return functools.reduce(pg.logical_and, found) if found else pg.constant(True)


def as_float(value: ArrayLike) -> Node:
    """A node of floats. Whole numbers keep every digit, yet give way to float32."""
    (x,) = promote(value, inexact=True)
    if x.dtype.kind == "c":
        raise TypeError(f"A distribution takes real numbers, not {x}.")
    return x


def as_events(value: ArrayLike, event_shape: Shape, owner: str) -> Node:
    """A node of floats that ends in the event shape, along which nothing may broadcast."""
    x, rank = as_float(value), len(event_shape)
    given = x.type.shape[max(x.ndim - rank, 0) :]
    if len(given) < rank or any(
        isinstance(n, int) and m not in (None, n) for m, n in zip(given, event_shape)
    ):
        raise ShapeError(
            f"A value of {owner} must end in the event shape {event_shape}, "
            f"but this one has shape {x.type.shape}."
        )
    for m, n in zip(x.shape[x.ndim - rank :], event_shape):
        if m is not n:  # either may be known only at call time
            x = require(x, m == n, "a value has {} entries along an event axis of {}", m, n)
    return x


def exactly_one(family: Distribution, *names: str) -> None:
    """Refuse a distribution that was not given exactly one of several alternative parameters."""
    if sum(name in family.parameters for name in names) != 1:
        raise TypeError(f"{type(family).__name__} takes exactly one of {' and '.join(names)}.")


def draw_from(distribution: Distribution, rng: Keys, size: ShapeLike) -> Node:
    """A draw of shape `size + event_shape`. Unlike in `sample`, `size` includes the batch axes."""
    if not isinstance(rng, Keys):
        raise TypeError(f"A draw needs a probgraph.RandomStream, not {rng!r}.")
    shape = tuple(n if (m := known_length(n)) is None else m for n in as_lengths(size))
    try:
        pg.broadcast_to(pg.zeros(distribution.batch_shape), shape)
    except ShapeError:
        raise ShapeError(
            f"The size {shape} does not fit {distribution!r}, "
            f"whose batch shape is {distribution.batch_shape}."
        ) from None
    value = pg.broadcast_to(distribution._sample(rng, shape), shape + distribution.event_shape)
    if distribution.support.is_discrete:
        value = exact_count(value, type(distribution).__name__)
    for holds, rule, _ in distribution._requirements:
        if not holds.is_constant:
            value = require(value, pg.all(holds), f"in {type(distribution).__name__}, {rule}")
    return mark_draw(value, distribution)


def checked_quantile(distribution: Distribution, lower: Node, upper: Node) -> Node:
    """The value with these masses below and above it, kept in the support. NaN if one is < 0."""
    low, high = support_ends(distribution)
    x = distribution._quantile(lower, upper)
    x = pg.where(x < low, low, pg.where(x > high, high, x))  # rounding may step outside
    x = pg.where(lower == 0, low, pg.where(upper == 0, high, x))
    return distribution._entrywise(pg.where((lower >= 0) & (upper >= 0), x, math.nan))


def support_ends(distribution: Distribution) -> Pair:
    """The least and the greatest value of a univariate distribution."""
    if distribution.event_shape:
        raise not_defined(
            distribution, "a distribution function or quantiles, as it is not univariate"
        )
    return ends(distribution.support.bounds)


def where_valid(distribution: Distribution, result: Node, otherwise: float) -> Node:
    """`result`, whose last axes are the batch's, where the parameters are valid."""
    checks = distribution._runtime_checks()
    if not checks:
        return result
    return GUARD(functools.reduce(pg.logical_and, checks), result, otherwise)


def not_defined(distribution: Distribution, what: str) -> NotImplementedError:
    """The error for something that a family does not define."""
    return distribution._lacks(what)


def search_quantile(distribution: Distribution, lower: Node, upper: Node) -> Node:
    """The least x with a mass of `lower` at or below it, found by a search in the log tails."""
    support_ends(distribution)  # refuses one that is not univariate
    shape = pg.broadcast_shapes(distribution.batch_shape, lower.shape, upper.shape)
    is_lower, fixed = (
        pg.broadcast_to(lower < upper, shape),
        quantiles.without_gradients(distribution),
    )
    guess = fixed._quantile_guess(pg.stop_gradient(lower), pg.stop_gradient(upper))
    return quantiles.solve_tail(
        distribution, is_lower, pg.log(pg.where(is_lower, lower, upper)), guess
    )


def declared_parameters(family: Distribution | type[Distribution]) -> Mapping[str, Parameter]:
    """Each `Parameter` of a family, by name and in the order of its signature."""
    return family._declared


def float_dtype(distribution: Distribution) -> np.dtype:
    """The floats that a distribution computes in."""
    return distribution._dtype


def fitting_advice(distribution: Distribution) -> str:
    """How to fit a latent of a family that needs a sampler of its own. Empty for the others."""
    return distribution._advice


def set_requirements(distribution: Distribution, requirements: list[Requirement]) -> None:
    """Replace the conditions on the parameters of a distribution that was just built."""
    distribution._requirements = requirements


@dataclass(frozen=True)
class _Slot:
    position: int


@dataclass(frozen=True, eq=False)
class Draw(Annotation):
    """An identity op that records which distribution a random node was drawn from.

    Its inputs are the value and then the nodes of the distribution.

    Attributes:
        template: The distribution with a slot for each node. The nodes themselves are inputs, so
            that they follow every substitution.
    """

    template: Any

    @property
    def label(self) -> str:
        return f"{type(self.template).__name__} draw"

    def distribution(self, node: Node) -> Distribution:
        """The distribution that `node` is drawn from, on the node's present inputs."""
        return tree_map(self.template, _Slot, lambda slot: node.inputs[slot.position])

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Batched:
        """The members of a batch may share their noise, so together they are no longer a draw."""
        return inputs[0]


def mark_draw(value: Node, distribution: Distribution) -> Node:
    """`value`, marked as a draw from `distribution`."""
    slots = {x: _Slot(i) for i, x in enumerate(nodes_of(distribution), 1)}
    return Draw(tree_map(distribution, Node, slots.__getitem__, recompute=False))(value, *slots)
