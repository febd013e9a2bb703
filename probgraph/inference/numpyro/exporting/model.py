"""`to_numpyro`: a site for each variable, whose density and draws are our graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import constraints as theirs
from numpyro.distributions.util import validate_sample

from probgraph import core as pg
from probgraph.core.autodiff.grad import UncheckedGradient
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.graph.types import FLOAT, Type
from probgraph.distributions import constraints
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.constraints import Constraint, entry_constraint, last_axes
from probgraph.distributions.streams import RandomStream
from probgraph.inference.numpyro.exporting.supports import (
    SiteFunction,
    Support,
    Values,
    builtin_constraint,
    transformed_constraint,
)
from probgraph.inference.options import require_model
from probgraph.ppl import Model
from probgraph.ppl.density import marginalisation
from probgraph.ppl.density.coordinates import Coordinates, coordinates_of
from probgraph.ppl.spec import restricted
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Deterministic, Factor, Latent, Observed, Term

Step = Callable[[dict[Node, Any], bool], None]  # runs a site, and adds its value to those so far


def to_numpyro(model: Model, *, sum_out: bool = True) -> Callable[..., None]:
    """The model as a NumPyro model, with a site of the same name for each variable.

    The result takes one argument, `observed=True`. With False the observed sites are left to be
    drawn, as `Predictive` needs. It computes at the precision that JAX is set to.

    Args:
        model: The model.
        sum_out: Whether to sum out discrete latents, as NUTS and SVI need. All that depends on
            one is then a single factor under its name. With False, they are ordinary sites.
    """
    return _model_function(_Exporter(model, sum_out).steps())


def export_for_fitting(model: Model, blocks: Sequence[Coordinates] = ()) -> Callable[..., None]:
    """`to_numpyro`, without the checks on the accuracy of gradients.

    The latents of `blocks` take those coordinates in place of NumPyro's.
    """
    exporter = _Exporter(model, sum_out=True)
    exporter.blocks = {block.latent: block for block in blocks}
    marked = {x: UncheckedGradient()(x) for x in exporter.leaves.values() if x.type.is_inexact}
    exporter.terms = dict(zip(exporter.terms, substitute([*exporter.terms.values()], marked)))
    return _model_function(exporter.steps())


def _model_function(steps: Sequence[Step]) -> Callable[..., None]:
    def probgraph_model(observed: bool = True) -> None:
        values: dict[Node, Any] = {}
        for step in steps:
            step(values, observed)

    return probgraph_model


class _Exporter:
    """Builds one `Step` for each variable of a model, in the model's order."""

    def __init__(self, model: Model, sum_out: bool) -> None:
        require_model(model)
        self.model = model
        # Observed values are arguments too, so that a handler can change them.
        self.leaves = {x.node: bind(model, [x.node])[0] for x in variables_of(model, Latent)}
        for x in variables_of(model, Observed):
            dtype = x.node.dtype if x.distribution.support.is_discrete else FLOAT
            self.leaves[x.node] = placeholder(Type(x.shape, dtype), x.name)
        variables = variables_of(model, Term)
        self.terms = dict(zip(variables, self.bind([x.log_prob for x in variables])))
        self.summed: dict[Node, Latent] = {}
        self.blocks: dict[Latent, Coordinates] = {}
        if sum_out and any(x.distribution.support.is_discrete for x in variables_of(model, Latent)):
            bound = dict(zip(variables, bind(model, [x.log_prob for x in variables])))
            try:
                left, summed = marginalisation.sum_out_all(model, bound)
            except ValueError as error:
                error.add_note("With sum_out=False, to_numpyro leaves it as a discrete site.")
                raise
            self.summed = {x.value: x.latent for x in summed}
            self.terms = {x: self.terms[x] if left[x] is bound[x] else left[x] for x in left}

    def bind(self, nodes: Sequence[Node]) -> list[Node]:
        return bind(self.model, substitute(nodes, self.leaves), keep=self.leaves.values())

    def bind_within(self, tree: Any) -> Any:
        nodes = nodes_of(tree)
        return replace_nodes(tree, dict(zip(nodes, self.bind(nodes))))

    def steps(self) -> list[Step]:
        steps, summed = [], self.summed.values()
        for x in variables_of(self.model, Latent, Observed, Deterministic, Factor):
            if isinstance(x, Latent) and x not in summed:
                steps.append(self.latent(x))
            elif isinstance(x, Observed):
                steps.append(self.observed(x))
            elif isinstance(x, Factor) and x in self.terms:
                steps.append(_factor(x.name, self.terms[x]))
            elif isinstance(x, Deterministic):
                (value,) = self.bind([x.node])
                if self.summed.keys().isdisjoint(free_variables([value])):
                    steps.append(_deterministic(x.name, value))
        return steps + [_factor(x.name, self.terms[x]) for x in summed if x in self.terms]

    def latent(self, x: Latent) -> Step:
        leaf, support = self.leaves[x.node], self.support_of(x)
        is_scored = x in self.terms  # or else its prior is within the factor of a discrete latent
        density = self.terms[x] if is_scored else pg.zeros(x.shape)
        if x.restriction is not None and x.distribution.support.is_discrete:
            # No change of variables keeps a discrete site within its `support=`.
            inside = self.bind_within(x.restriction).contains(leaf)
            inside = pg.all(inside, last_axes(max(inside.ndim - density.ndim, 0)))
            inside = pg.expand_dims(inside, last_axes(density.ndim - inside.ndim))
            density = pg.where(inside, density, -np.inf)
        site = _Site(leaf, density, functools.partial(self.draw, x) if is_scored else None)

        def step(values: dict[Node, Any], _: bool) -> None:
            values[leaf] = numpyro.sample(x.name, _GraphDistribution(site, support(values), values))

        return step

    def observed(self, x: Observed) -> Step:
        leaf, data = self.leaves[x.node], SiteFunction(*bind(self.model, [x.node]))
        if x not in self.terms:
            return lambda values, _: values.update({leaf: data(values)[0]})
        density = self.terms[x]
        if x.scored is not None:
            flat = pg.zeros(x.scored.size).at[np.flatnonzero(x.scored)].set(density)
            density = flat.reshape(x.scored.shape)
        site = _Site(leaf, density, functools.partial(self.draw, x))
        support = builtin_constraint(self.bind_within(x.distribution.support)) or (
            lambda _: theirs.real
        )

        def step(values: dict[Node, Any], observed: bool) -> None:
            # Our graph checks the support itself, and knows a gap from a value outside it.
            fn = _GraphDistribution(site, support(values), values, validate_args=False)
            values[leaf] = numpyro.sample(x.name, fn, obs=data(values)[0] if observed else None)

        return step

    def support_of(self, x: Latent) -> Support:
        sets: list[Constraint] = [entry_constraint(self.bind_within(x.distribution.support))]
        if x.restriction is not None:
            is_free = isinstance(sets[0], constraints.Interval) and not nodes_of(sets[0])
            sets = [*sets[is_free:], self.bind_within(x.restriction)]
        is_whole = (len(sets) == 1 and x not in self.blocks) or x.distribution.support.is_discrete
        if is_whole and (support := builtin_constraint(sets[0])) is not None:
            return support
        block = self.blocks.get(x) or coordinates_of(x, self.model)
        return transformed_constraint(
            block, pg.all(pg.stack([s.contains(block.value).all() for s in sets]))
        )

    def draw(self, x: Latent | Observed) -> Node:
        prior, restriction = self.bind_within((x.distribution, getattr(x, "restriction", None)))
        return restricted.draw(
            *restricted.truncate_to_support(prior, restriction), RandomStream(0), x.shape
        )


def _factor(name: str, log_prob: Node) -> Step:
    function = SiteFunction(log_prob)
    return lambda values, _: numpyro.factor(name, function(values)[0])


def _deterministic(name: str, value: Node) -> Step:
    function = SiteFunction(value)
    # No other site reads it, and it need not have a derivative.
    return lambda values, _: numpyro.deterministic(
        name, function({x: jax.lax.stop_gradient(values[x]) for x in function.leaves})[0]
    )


class _Site:
    """The functions of one variable, which every run of the model shares."""

    def __init__(self, leaf: Node, density: Node, draw: Callable[[], Node] | None) -> None:
        self.leaf, self._density, self._draw = leaf, density, draw
        self._by_rank: dict[int, SiteFunction] = {}
        self.event_dim = leaf.ndim - density.ndim

    def density(self, event_dim: int) -> SiteFunction:
        """The log density of each event of that many axes."""
        if event_dim not in self._by_rank:
            summed = pg.sum(self._density, last_axes(event_dim - self.event_dim))
            self._by_rank[event_dim] = SiteFunction(summed)
        return self._by_rank[event_dim]

    @functools.cached_property
    def sampler(self) -> SiteFunction:
        if self._draw is None:
            raise NotImplementedError(f"{self.leaf.name!r} depends on a latent that is summed out.")
        try:
            return SiteFunction(self._draw())
        except ValueError as error:  # NumPyro's starts fall back only on NotImplementedError
            raise NotImplementedError(f"{self.leaf.name!r}: {error}") from None


class _GraphDistribution(numpyro.distributions.Distribution):
    """A site's distribution, given the values of those before it."""

    def __init__(
        self, site: _Site, support: Any, values: Values, validate_args: bool | None = None
    ) -> None:
        rank, shape = max(site.event_dim, support.event_dim), site.leaf.shape
        self._site, self._values = site, dict(values)
        extra = rank - support.event_dim
        self._support = theirs.independent(support, extra) if extra else support
        split = len(shape) - rank
        super().__init__(shape[:split], shape[split:], validate_args=validate_args)

    @validate_sample
    def log_prob(self, value: Any) -> jax.Array:
        return self._site.density(self.event_dim).as_function_of(self._site.leaf, self._values)(
            value
        )

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return _draw_batch(lambda own: self._site.sampler(self._values, own)[0], key, sample_shape)

    @property
    def has_enumerate_support(self) -> bool:
        ends = (getattr(self.support, name, None) for name in ("lower_bound", "upper_bound"))
        return self.support.is_discrete and all(isinstance(x, int | float) for x in ends)

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        choices = jnp.arange(int(self.support.lower_bound), int(self.support.upper_bound) + 1)
        column = choices.reshape(-1, *[1] * len(self.batch_shape))
        return jnp.broadcast_to(column, (len(choices), *self.batch_shape)) if expand else column


def _draw_batch(
    draw: Callable[[jax.Array], jax.Array], key: jax.Array, shape: Sequence[int]
) -> Any:
    """Independent draws, stacked along leading axes of the given `shape`."""
    if not shape:
        return draw(key)
    return jax.vmap(lambda own: _draw_batch(draw, own, shape[1:]))(jax.random.split(key, shape[0]))
