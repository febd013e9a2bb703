"""Latents in a scan whose distributions depend on their own earlier values, or on each other's."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.core.primitives.random import Keys
from probgraph.core.runtime.xla import double_precision
from probgraph.distributions import Distribution
from probgraph.distributions.base.distribution import Shape, draw_from, not_defined
from probgraph.distributions.constraints import Constraint
from probgraph.distributions.unit_cube import Cube, cube_map
from probgraph.inference.numpyro.importing import tracing
from probgraph.inference.numpyro.importing.deferred import extract_arrays, fill_slots
from probgraph.inference.numpyro.importing.families import not_normalised_error
from probgraph.inference.numpyro.importing.sites import (
    Message,
    SiteKind,
    is_latent,
    prior_of,
    site_name,
    unwrap,
)
from probgraph.inference.numpyro.jaxprs import Translator
from probgraph.inference.numpyro.jaxprs.values import Equation, type_of
from probgraph.inference.numpyro.supports import with_event_dim

Simulator = Callable[..., list[Node]]  # (rng, latents by name, steps that are done=0) -> members


@dataclass(frozen=True, eq=False)
class _DrawSpec:
    """The parameter of `_draw`: a deferred prior with slots for operands, and the result type."""

    prior: Any
    example: jax.ShapeDtypeStruct


_draw = Primitive("probgraph_draw")
_draw.def_abstract_eval(
    lambda *_, drawing: jax.core.ShapedArray(drawing.example.shape, drawing.example.dtype)
)


def simulator(
    program: tracing.BoundModel,
    latents: tracing.Examples,
    as_foreign: Collection[str],
    members: Sequence[str],
) -> Simulator:
    """A function that draws `members` given the other latents, by running the model's scan."""

    def simulate(done: int, *values: jax.Array) -> list[jax.Array]:
        def value_of(message: Message) -> Any:
            if not is_latent(message):
                return None
            name = site_name(message["name"])
            given = dict(zip(latents, values))[name]
            if name not in members:
                return given
            example, core = tracing.example_of(message), unwrap(message["fn"])
            prior, arrays = extract_arrays(
                prior_of(core, example, 0, SiteKind.LATENT, name in as_foreign)
            )
            drawn = _draw.bind(*arrays, drawing=_DrawSpec(prior["prior"], example))
            step = message["infer"].get("_scan_current_index")
            return jax.numpy.where(step < done, given[step], drawn) if done else drawn

        found = {site_name(name): x for name, x in tracing.run(program, value_of).items()}
        return [found[name]["value"] for name in members]

    @functools.cache
    def trace_from(done: int) -> Any:
        with double_precision():
            return jax.make_jaxpr(functools.partial(simulate, done))(*latents.values())

    trace_from(0)  # now, before the function's data can change

    def graph(rng: Keys, given: Mapping[str, Node], done: int = 0) -> list[Node]:
        def draw(equation: Equation, *operands: Node) -> Node:
            drawing = equation.params["drawing"]
            prior, shape = fill_slots(drawing.prior, operands).build(), drawing.example.shape
            return draw_from(prior, rng, shape[: len(shape) - prior.event_dim])

        # The members do not depend on the latents that are not given.
        zeros = {name: pg.zeros(*type_of(x)[:2]) for name, x in latents.items()}
        return Translator({_draw.name: draw})(trace_from(done), list({**zeros, **given}.values()))

    return graph


class LatentGroup:
    """Latents with one joint distribution, which does not factor into one after another.

    Args:
        members: The leaves that stand for them, by name.
        parents: Those of the other latents that they depend on.
        log_prob: Their joint log density, on those leaves.
        simulate: Draws them all, given the parents by name, or goes on from their first steps.
        is_normalised: Whether none of them is masked, scaled or improper.
    """

    def __init__(
        self,
        members: Mapping[str, Node],
        parents: Mapping[str, Node],
        log_prob: Node,
        simulate: Simulator,
        is_normalised: bool,
    ) -> None:
        self.members, self.parents, self.log_prob = members, parents, log_prob
        self.simulate, self.is_normalised = simulate, is_normalised
        self.drawn: weakref.WeakKeyDictionary[Keys, list[Node]] = weakref.WeakKeyDictionary()


class ScanLatent(Distribution):
    """One member of a group, as a single event.

    A model declares its latents in turn. So the last member has the whole group's density, and the
    first makes the draws of all.

    Args:
        given: The values of the parents and of the earlier members, by name.
    """

    def __init__(
        self, group: LatentGroup, name: str, given: dict[str, Node], inside: Constraint
    ) -> None:
        self.group, self.name, self.given, self.inside = group, name, given, inside
        super().__init__()

    def _batch_shapes(self) -> Iterator[Shape]:
        yield ()

    def _event_shape(self) -> Shape:
        return self.group.members[self.name].shape

    @property
    def support(self) -> Constraint:
        return with_event_dim(self.inside, self.event_dim)

    def _log_prob(self, x: Node) -> Node:
        if self.name != list(self.group.members)[-1]:
            return pg.zeros(())
        leaves = {**self.group.parents, **self.group.members}
        values = {leaves[name]: y for name, y in {**self.given, self.name: x}.items()}
        exact = {leaf: pg.astype(y, leaf.dtype).reshape(leaf.shape) for leaf, y in values.items()}
        return substitute([self.group.log_prob], exact)[0]

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        group, place = self.group, list(self.group.members).index(self.name)
        if place == 0:
            group.drawn[rng] = group.simulate(rng, self.given)
        if shape or rng not in group.drawn:
            raise self._lacks(f"a draw apart from one of all of {', '.join(group.members)}")
        return group.drawn[rng][place]


@cube_map.register
def _(distribution: ScanLatent, cube: Cube, shape: Shape) -> Node:
    if not distribution.group.is_normalised:
        raise not_normalised_error()
    if len(distribution.group.members) > 1:  # each would get coordinates for the others' noise
        raise not_defined(distribution, "a map of its own from the cube")
    return cube_map.dispatch(object)(distribution, cube, shape)
