"""Our supports as NumPyro's constraints, whose bounds may be functions of earlier sites."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.distributions import constraints as theirs
from numpyro.distributions.transforms import Transform

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, known_value
from probgraph.core.primitives.casting import jax_dtype
from probgraph.core.primitives.random import KeyState
from probgraph.distributions import constraints
from probgraph.distributions.base.atoms import WithAtoms
from probgraph.distributions.constraints import Constraint, entry_constraint
from probgraph.inference.numpyro.supports import SHARED_SETS
from probgraph.ppl.density.coordinates import Coordinates

Values = Mapping[Node, Any]  # by the leaf that stands for each site


class SiteFunction:
    """Graphs of a model as a JAX function of the values of the sites that they read."""

    def __init__(self, *outputs: Node) -> None:
        self.leaves = [x for x in free_variables(outputs) if not isinstance(x.op, KeyState)]
        self._function = pg.to_jax(self.leaves, list(outputs))

    def __call__(self, values: Values, key: jax.Array | None = None) -> list[jax.Array]:
        arrays = (jnp.asarray(values[x]).astype(jax_dtype(x)) for x in self.leaves)
        return self._function(*arrays, key=key)

    def as_function_of(self, leaf: Node, values: Values) -> Callable[[Any], jax.Array]:
        """Its one output as a function of one leaf, whose value may have more axes in front."""

        def function(x: Any) -> jax.Array:
            if jnp.ndim(x) > leaf.ndim:
                return jax.vmap(function)(x)
            return self({**values, leaf: jnp.broadcast_to(x, leaf.shape)})[0]

        return function


Support = Callable[[Values], Any]  # NumPyro's constraint, given the values of earlier sites


def builtin_constraint(support: Constraint) -> Support | None:
    """NumPyro's own constraint for a support, or None if it has no equivalent."""
    support = entry_constraint(support)
    if isinstance(support, WithAtoms):
        return None
    if isinstance(support, constraints.Interval):
        return _interval(support)
    if isinstance(support, constraints.ZeroSum):
        return lambda _: theirs.zero_sum(support.event_dim)
    if isinstance(support, constraints.Multinomial):
        total = _bound(support.total)
        return lambda values: theirs.multinomial(total(values))
    for name in SHARED_SETS:
        if support == getattr(constraints, name):
            return functools.partial(lambda name, _: getattr(theirs, name), name)
    return None


def _interval(support: constraints.Interval) -> Support | None:
    known = [known_value(x) for x in support.bounds if x is not None]
    if not all(x is None or np.isfinite(x).all() for x in known):
        return None  # NumPyro's maps need every entry to have a bound, or none
    low, high = (None if x is None else _bound(x) for x in support.bounds)

    def given(values: Values) -> Any:
        if low is not None and high is not None:
            between = theirs.integer_interval if support.is_discrete else theirs.interval
            return between(low(values), high(values))
        if support.is_discrete:
            return theirs.integer_greater_than(-np.inf if low is None else low(values))
        if low is not None:
            return (theirs.greater_than if support.strict else theirs.greater_than_eq)(low(values))
        if high is not None:
            return (theirs.less_than if support.strict else theirs.less_than_eq)(high(values))
        return theirs.real

    return given


def _bound(node: Node) -> Callable[[Values], Any]:
    if (known := known_value(node)) is not None:
        # NumPyro takes any bound but a Python number to depend on latents.
        return lambda _: known if known.ndim else known.item()
    function = SiteFunction(node)
    return lambda values: function(values)[0]


def transformed_constraint(block: Coordinates, contains: Node) -> Support:
    """A constraint that NumPyro lacks, with our change of variables as its transform."""
    graphs = contains, block.forward, block.inverse, block.log_det
    leaves = block.value, block.free, block.value, block.free
    functions = [SiteFunction(graph) for graph in graphs]
    return lambda values: _GraphConstraint(
        block, *(f.as_function_of(x, values) for f, x in zip(functions, leaves))
    )


class _GraphConstraint(theirs.Constraint):
    def __init__(self, block: Coordinates, *functions: Callable[[Any], Any]) -> None:
        self.shape, self.free_shape = block.value.shape, block.free.shape
        self.event_dim = len(self.shape)
        self.contains, self.forward, self.inverse, self.log_det = functions

    def __call__(self, x: Any) -> Any:
        return self.contains(x)


@biject_to.register(_GraphConstraint)
class _GraphTransform(Transform):
    def __init__(self, image: _GraphConstraint) -> None:
        self.image = image

    @property
    def domain(self) -> Any:
        return theirs.independent(theirs.real, len(self.image.free_shape))

    @property
    def codomain(self) -> Any:
        return self.image

    def __call__(self, x: Any) -> Any:
        return self.image.forward(x)

    def _inverse(self, y: Any) -> Any:
        return self.image.inverse(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return self.image.log_det(x)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[: len(shape) - len(self.image.free_shape)] + self.image.shape

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[: len(shape) - len(self.image.shape)] + self.image.free_shape
