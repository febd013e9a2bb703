"""The densities between a model's prior and its posterior, and independent draws from the prior.

With q the prior and f the joint density, the density at the inverse temperature β is

    q^(1 - β) f^β = q L^β,   where L = f / q.

As in nested sampling, observations and factors are the likelihood, and a prior that `support=` cuts
is normalised. A latent that cannot be drawn, such as a gap in the data, has a wide Cauchy in q,
and L carries the ratio. That changes neither the posterior nor the evidence.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from probgraph import core as pg
from probgraph.core.autodiff.grad import drop_accuracy_checks
from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import tensor
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.rewrites.phases import optimise
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.unit_cube import Cube, from_cube, ordered_from_cube
from probgraph.inference.nested.components import select_component
from probgraph.ppl import checks
from probgraph.ppl.density.circles import CIRCULAR
from probgraph.ppl.density.coordinates import flatten
from probgraph.ppl.density.joint import Density
from probgraph.ppl.density.marginalisation import sum_out_all
from probgraph.ppl.spec.model_spec import ModelBase, bind, gap_latents, variables_of
from probgraph.ppl.spec.variables import Latent, Term
from probgraph.ppl.unit_cube.cube import CubeLikelihood, wide_around
from probgraph.ppl.unit_cube.proper import ProperPrior, proper_prior

MARGIN = 1.1  # a position is resolved if even this multiple of it stays off the support's edge


@dataclass(frozen=True)
class Formula:
    """Graphs as a JAX function, whose last argument holds their data. Equal for equal graphs."""

    body: Body

    def __call__(self, *arguments: Any) -> list[Array]:
        return [*map(jnp.asarray, self.body.lower(*arguments[:-1], *arguments[-1]))]


class Path(NamedTuple):
    """What the kernel computes of a model, or else the data of each of these.

    Attributes:
        evaluate: `(position, centring, β) -> log density, its gradient, log L`.
        recentre: `(position, centring, another centring) -> position`.
        draw: `uniforms -> position`, of a draw from q with a centring of 1.
        is_resolved: `(position, centring) -> bool`. A vague prior has draws that round onto the
            edge of its support. They have lost their coordinates, and are not resolved.
    """

    evaluate: Any
    recentre: Any
    draw: Any
    is_resolved: Any


class PathDensity(Density):
    """The joint density, and the prior in the same coordinates.

    Attributes:
        uniforms: The leaf for the uniform numbers that one draw from the prior takes.

    Raises:
        ValueError: A prior is improper, or its mass is unknown.
    """

    def __init__(self, model: ModelBase, disable_rules: Collection[str] = ()) -> None:
        # A draw from the prior must set every coordinate. Such draws reach both sides of a cut.
        super().__init__(model, [*disable_rules, CIRCULAR])
        self._cube = Cube()
        self._draws: dict[Node, Node] = {}
        self._prior_terms: dict[Term, Node] = {}
        self._wide_terms: dict[Term, Node] = {}
        for latent, prior in _needed_priors(model).items():
            self._add_prior(latent, prior)
        if self._wide_terms.keys() - gap_latents(model):
            CubeLikelihood(model)  # which checks that a prior that is only a density has mass 1
        used = self._cube.used_by([*self._draws.values()])
        self.uniforms, self._pieces = flatten([*used], "uniforms")

    def path(self) -> tuple[Path, Path]:
        """The functions, and their data."""
        beta, other = tensor("beta", ()), tensor("other", self.centring.shape)
        programs = [
            Program([self.position, self.centring, beta], self._tempered(beta), 0),
            Program([self.position, self.centring, other], [self._in_centring(other)], 0),
            Program([self.uniforms], optimise([self._drawn_position()]), 0),
            Program([self.position, self.centring], [self._is_resolved()], 0),
        ]
        return Path(*(Formula(x.body) for x in programs)), Path(*(x.constants for x in programs))

    def components(self) -> tuple[Formula, tuple[np.ndarray, ...], int]:
        """`(position, centring, k) -> log density, gradient`, its data, and the greatest k.

        With k = 0 that is the joint density, and otherwise one of the terms that it mixes.
        """
        (joint,), k = substitute([self.total()], self._slices), tensor("component", ())
        value, count = select_component(joint, self.position, k)
        gradient = pg.grad(value, self.position, disconnected_inputs="ignore")
        outputs = self.finish([value, drop_accuracy_checks(gradient)])
        program = Program([self.position, self.centring, k], outputs, 0)
        return Formula(program.body), program.constants, count

    def _add_prior(self, latent: Latent, prior: ProperPrior | None) -> None:
        """Record a latent's term of q, and a draw of it given the draws of earlier ones."""
        (value,) = bind(self.model, [latent.node])
        drawn = None if prior is None else self._exact_draw(latent, prior)
        if prior is not None and drawn is not None:
            term = prior.distribution.log_prob(value)
            if prior.is_sorted:  # each row has n! orders
                term += math.lgamma(value.shape[-1] + 1) / value.shape[-1]
            self._prior_terms[latent] = term
        elif block := next((x for x in self.blocks if x.latent is latent), None):
            wide = wide_around(block)
            free = from_cube(wide, self._cube, block.free.shape)
            (drawn,) = substitute([block.forward], {block.free: free})
            self._wide_terms[latent] = wide.log_prob(block.inverse)
        else:
            return
        (self._draws[value],) = substitute([pg.astype(drawn, value.dtype)], self._draws)

    def _exact_draw(self, latent: Latent, prior: ProperPrior) -> Node | None:
        distribution = prior.distribution
        if not self._draws.keys() >= {*free_variables(nodes_of(distribution))}:
            return None
        shape = latent.shape[: len(latent.shape) - distribution.event_dim]
        draw = ordered_from_cube if prior.is_sorted else from_cube
        try:
            return pg.broadcast_to(draw(distribution, self._cube, shape), latent.shape)
        except NotImplementedError:
            return None

    def _log_prior(self) -> Node:
        """log q, given the blocks' free coordinates."""
        terms, _ = sum_out_all(self.model, self._prior_terms)
        log_dets = [x for latent, x in self._log_dets.items() if latent in self._prior_terms]
        total = self._sum_of([*terms.values(), *self._wide_terms.values()])
        return self._simplify(functools.reduce(pg.add, log_dets, total))

    def _tempered(self, beta: Node) -> list[Node]:
        joint, prior = self.total(), self._log_prior()
        total = beta * joint + (1 - beta) * prior
        return self.finish([total, drop_accuracy_checks(self.gradient(total)), joint - prior])

    def _in_centring(self, other: Node) -> Node:
        """The formula of `coordinates.recentre`."""
        if not self.centring.size:
            return self.position
        (location, log_scale), old = self.frames(), self.centring
        deviation = self.position[self.centred] - old * location
        moved = other * location + pg.exp((other - old) * log_scale) * deviation
        return optimise([self.position.at[self.centred].set(moved)])[0]

    def _coordinates(self, values: dict[Node, Node]) -> Node:
        """The position of these values. The `where` stops a rewrite from undoing their rounding."""
        rounded = {
            x.value: pg.where(pg.isfinite(values[x.value]), values[x.value], np.nan)
            for x in self.blocks
        }
        return pg.concatenate(substitute([pg.ravel(x.inverse) for x in self.blocks], rounded))

    def _drawn_position(self) -> Node:
        return substitute([self._coordinates(self._draws)], self._pieces)[0]

    def _is_resolved(self) -> Node:
        leaves = [block.value for block in self.blocks]
        values = substitute(self.at_position(leaves), {self.position: MARGIN * self.position})
        return pg.all(pg.isfinite(self._coordinates(dict(zip(leaves, values)))))


def _needed_priors(model: ModelBase) -> dict[Latent, ProperPrior | None]:
    """The priors of the continuous latents, and of the discrete ones that those depend on."""
    gaps, priors = gap_latents(model), dict[Latent, ProperPrior | None]()
    for latent in variables_of(model, Latent):
        with checks.about(latent.label):
            priors[latent] = None if latent in gaps else proper_prior(latent, model)
    parents: set[Node] = set()
    for latent, prior in reversed([*priors.items()]):
        (value,) = bind(model, [latent.node])
        if not (value.type.is_inexact or value in parents):
            del priors[latent]
        elif prior is not None:
            parents.update(free_variables(nodes_of(prior.distribution)))
    return priors
