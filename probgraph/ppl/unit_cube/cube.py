"""A model as a likelihood over the unit cube, whose integral is the model's evidence.

Where the model is undefined the likelihood is NaN, which the sampler counts and reports. A density
would give minus infinity there, and hide the fault.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import evaluate, free_variables, substitute
from probgraph.core.primitives.elementwise import SELECT
from probgraph.core.primitives.indexing import Index
from probgraph.distributions import Distribution
from probgraph.distributions.base.atoms import has_atoms
from probgraph.distributions.base.distribution import log_prob_inside, requirements_of
from probgraph.distributions.base.parameters import Requirement
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.constraints import is_box
from probgraph.distributions.unit_cube import Cube, from_cube, ordered_from_cube
from probgraph.ppl import checks
from probgraph.ppl.density import circles, marginalisation
from probgraph.ppl.density.coordinates import Coordinates, coordinates_of, flatten
from probgraph.ppl.density.gaussian.costs import leapfrog_cost
from probgraph.ppl.density.gaussian.planning import Plan, Planner
from probgraph.ppl.density.gaussian.policy import WHITEN, Policy
from probgraph.ppl.density.joint import Density, Parts
from probgraph.ppl.spec.model_spec import ModelBase, bind, gap_latents, variables_of
from probgraph.ppl.spec.variables import Factor, Latent, Observed, Term
from probgraph.ppl.unit_cube.proper import ProperPrior, parts_of, proper_prior

MAX_CHOICES = 256  # a discrete latent with more values is quicker to sample than to sum out
_GRID, _MASS_TOLERANCE = 2**14, 0.01
_KEEP_NAN = pg.add, pg.subtract, pg.multiply, pg.divide, pg.exp, pg.log, pg.sqrt


class CubeLikelihood(Density):
    """log p(data | x(u)), where x takes a uniform position u to a draw from the prior.

    It is the joint density in coordinates whose Jacobian cancels the prior, so it has the same
    rewrites. Discrete latents with few values are summed out, and the others are in the cube.
    Given a policy for `effects`, Gaussian ones under a normal likelihood are integrated out.

    Attributes:
        periodic: For each entry of the position, whether 0 and 1 lead to the same point.
        owners: For each entry of the position, the name of its latent.
    """

    def __init__(
        self,
        model: ModelBase,
        disable_rules: str | Collection[str] = (),
        effects: Policy | None = None,
    ) -> None:
        self._maps: list[CubeMap] = []
        self._priors: dict[Latent, ProperPrior] = {}
        super().__init__(model, disable_rules, effects=effects)
        mapped = {block.latent for block in self.blocks}
        self.periodic = [
            flag or each.block.latent in self.circles
            for each in self._maps
            if each.block.latent in mapped
            for flag in each.periodic
        ]
        self.owners = [b.latent.name for b in self.blocks for _ in range(b.free.size)]
        for each in self._maps:
            if each.ratios is not None:
                with checks.about(each.block.latent.label):
                    self._require_unit_mass(each)

    def build_parts(self) -> Parts:
        model, priors = self.model, self._priors
        gaps = gap_latents(model)
        for latent in variables_of(model, Latent):
            if latent not in gaps:
                with checks.about(latent.label):
                    priors[latent] = proper_prior(latent, model)
        terms, summed = _likelihood(model, priors, marginalisation.CHAINS not in self.disabled)
        if circles.CIRCULAR not in self.disabled:
            written = bind(model, [x.log_prob for x in variables_of(model, Term)])
            self.circles = circles.find_circles(model, written)
        for latent in variables_of(model, Latent):
            if latent in gaps:  # the observed variable scores them, so their own density is 1
                self._maps.append(_reference_map(latent, model, None))
            elif all(latent is not x.latent for x in summed):
                with checks.about(latent.label):
                    self._maps.append(cube_map(latent, model, priors[latent]))
        return terms, summed, [each.block for each in self._maps]

    def plan_effects(self, policy: Policy) -> Plan:
        """The blocks to integrate out, whose priors then join the terms of the likelihood."""
        latents = [x for x in self._priors if x.node.type.is_inexact]
        priors = dict(zip(latents, bind(self.model, [x.log_prob for x in latents])))
        # The planner tries a block near 0, and looks in a frame for what a prior reads.
        blocks = [
            x._replace(
                forward=substitute([x.forward], {x.free: x.free + 0.5})[0], frame=[x.log_det]
            )
            for x in self.blocks
        ]
        planner = Planner(self.model, self.terms | priors, blocks, policy, {*self.disabled, WHITEN})
        plan = planner.plan(lambda: leapfrog_cost(self._rewrite_sum([*self.terms.values()]), 0))
        self.terms |= {x: priors[x] for block in plan.integrated for x in block.latents}
        return plan

    def total(self, term: Term | None = None, jacobian: bool = True) -> Node:
        """The log likelihood, or one term of it, given the blocks' coordinates."""
        if term is not None:
            return super().total(term, jacobian)
        total = super().total(jacobian=False)
        integrals = {block.latents[0] for block in self.integrated}
        weights = [
            x for term, x in self._log_dets.items() if term in integrals or not x.is_constant
        ]
        # Where a vague prior lets scales differ by 1e8, a factorisation fails through no fault of
        # the model's. A posterior that reaches so far does not pass `keeps_its_digits`.
        for block in self.integrated:
            is_factorised = pg.isfinite(self._log_dets[block.latents[0]])
            total = pg.where(is_factorised, total, -math.inf)
            weights = [pg.where(is_factorised, x, 0) for x in weights]
        total = self._nan_if_undefined(total)
        if not (jacobian and weights):
            return self._simplify(total)
        weight = functools.reduce(pg.add, weights)
        return self._simplify(pg.where(weight == -math.inf, weight, total + weight))

    def _nan_if_undefined(self, total: Node) -> Node:
        """The total, or NaN where a parameter is NaN, or a prior with no map has an invalid one."""
        model, summed = self.model, frozenset(x.value for x in self.summed)
        with_gaps = [x for x in variables_of(model, Observed) if np.isnan(x.value).any()]
        whole = [x for x in variables_of(model, Observed) if x not in with_gaps]
        at_zero = {x.value: pg.zeros_like(x.value) for b in self.integrated for x in b.members}
        # At a gap in the data a parameter may well be NaN, and then does no harm.
        if faults := _undefined_parameters(model, with_gaps, summed):
            total = pg.where(
                total == -math.inf, total + self._sum_of(substitute(faults, at_zero)), total
            )
        faults = _undefined_parameters(model, whole, summed)
        scored = [x.latent for x in self.summed] + [x for b in self.integrated for x in b.latents]
        faults += [_nan_if_invalid(self._priors[x].distribution, summed) for x in scored]
        factors = bind(model, [x.log_prob for x in variables_of(model, Factor)])
        faults += [_nan_or_zero(x) for x in factors if at_zero.keys() & free_variables([x])]
        faults = [x for x in substitute(faults, at_zero) if not x.is_constant]
        return total + self._sum_of(faults) if faults else total

    def _require_unit_mass(self, each: CubeMap) -> None:
        """Integrate a prior that is only a density, with earlier latents in mid-cube."""
        assert each.ratios is not None
        (ratios,), free = substitute([each.ratios], self._values), each.block.free
        grid = np.broadcast_to((np.arange(_GRID)[:, None] + 0.5) / _GRID, (_GRID, free.size))
        middle = {b.free: np.full(b.free.shape, 0.5) for b in self.blocks}
        (masses,) = evaluate([pg.mean(pg.exp(pg.vectorize(ratios, {free: grid})), 0)], middle)
        if (is_off := ~(np.abs(masses - 1) < _MASS_TOLERANCE)).any():
            raise ValueError(
                f"Its prior defines only a density, which integrates to {masses[is_off][0]:.3g} "
                "and not to 1, so it may be improper. If it is normalised, define its _log_tails, "
                "or a _typical_range that says where its mass is."
            )


def _likelihood(
    model: ModelBase, priors: dict[Latent, ProperPrior], with_chains: bool
) -> tuple[dict[Term, Node], list[marginalisation.SummedLatent]]:
    """The bound observations and factors, with as many latents summed out of them as can be."""
    scored: list[Term] = [*variables_of(model, Observed, Factor)]
    terms = dict(zip(scored, bind(model, [x.log_prob for x in scored])))
    best: tuple[dict[Term, Node], list[marginalisation.SummedLatent]] = terms, []
    needed: set[Node] = set()  # the values that some map from the cube depends on
    for latent, (prior, _) in reversed(priors.items()):
        (value,) = bind(model, [latent.node])
        if prior.support.is_discrete and value not in needed:
            tried: dict[Term, Node] = {latent: log_prob_inside(prior, value), **terms}
            try:
                found = marginalisation.sum_out_all(model, tried, MAX_CHOICES)
            except marginalisation.NotSummableError:
                found = None
            # Summing entries that are all tied together would only try each of their values.
            if found and all(
                x.width is None or (with_chains and x.width + 1 < x.value.size) for x in found[1]
            ):
                best, terms = found, tried
                continue
        needed.update(free_variables(nodes_of(prior)))
    return best


class CubeMap(NamedTuple):
    """One latent's part of the cube.

    Attributes:
        block: The map. Its `log_det` has the log prior in it too, so is zero if the map is exact.
        periodic: For each of its coordinates, whether the ends meet.
        ratios: For a univariate prior that is only a density, each entry's part of `log_det`.
    """

    block: Coordinates
    periodic: list[bool]
    ratios: Node | None = None


def cube_map(latent: Latent, model: ModelBase, prior: ProperPrior) -> CubeMap:
    """The map that gives the prior itself if there is one, and otherwise `_reference_map`."""
    cube, distribution = Cube(), prior.distribution
    shape = latent.shape[: len(latent.shape) - distribution.event_dim]
    try:
        value = (ordered_from_cube if prior.is_sorted else from_cube)(distribution, cube, shape)
    except NotImplementedError as error:
        if prior.is_sorted or has_atoms(distribution.support):
            raise ValueError(f"Its prior has no map from the unit cube. {error}") from None
        return _reference_map(latent, model, distribution)
    return _flat_map(latent, model, cube, value, _nan_if_invalid(distribution))


def _reference_map(latent: Latent, model: ModelBase, prior: Distribution | None) -> CubeMap:
    """A map that gives a wide distribution q, with prior / q left for the likelihood to carry.

    That changes neither the evidence nor the posterior. A prior of None has the density 1.
    """
    cube = Cube()
    if prior is not None and prior.support.is_discrete:
        low, high = prior.support.bounds
        if low is None or high is None or not is_box(prior.support):
            raise ValueError("Its prior has no map from the unit cube. Define its _log_tails.")
        value = from_cube(even := dist.DiscreteUniform(low, high), cube, latent.shape)
        ratio = pg.sum(prior.log_prob(value)) - pg.sum(log_prob_inside(even, value))
        return _flat_map(latent, model, cube, value, ratio)

    block = coordinates_of(latent, model)
    reference = wide_around(block)
    free = from_cube(reference, cube, block.free.shape)
    value, log_det = substitute([block.forward, block.log_det], {block.free: free})
    log_prior = (dist.Flat() if prior is None else prior).log_prob(value)
    # Far out in the reference's tails the value rounds to an end of its range, or overflows.
    log_prior = pg.where(pg.isfinite(log_prior), log_prior, -math.inf)
    log_reference = log_prob_inside(reference, free)
    ratio = pg.sum(log_prior) + log_det - pg.sum(log_reference)
    if prior is None or prior.event_dim:
        return _flat_map(latent, model, cube, value, ratio)
    (derivatives,) = substitute([pg.grad(pg.sum(block.forward), block.free)], {block.free: free})
    ratios = pg.where(log_prior > -math.inf, log_prior + pg.log(pg.abs(derivatives)), -math.inf)
    return _flat_map(latent, model, cube, value, ratio, ratios - log_reference)


def wide_around(block: Coordinates) -> dist.Cauchy:
    """A distribution of the free coordinates, with heavy tails and the prior's bulk if known."""
    if not block.typical:
        return dist.Cauchy()
    low, high = block.typical
    is_known = pg.isfinite(high - low) & (low != high)
    middle, half_width = (low + high) / 2, pg.abs(high - low) / 2
    return dist.Cauchy(pg.where(is_known, middle, 0.0), pg.where(is_known, half_width, 1.0))


def _flat_map(
    latent: Latent,
    model: ModelBase,
    cube: Cube,
    value: Node,
    ratio: Node,
    ratios: Node | None = None,
) -> CubeMap:
    """The map on one flat vector of coordinates."""
    (leaf,), used = bind(model, [latent.node]), cube.used_by([value])
    free, pieces = flatten(list(used), latent.name)
    value = pg.astype(pg.broadcast_to(value, latent.shape), leaf.dtype)
    value, ratio = substitute([value, ratio], pieces)
    no_inverse = pg.full(free.shape, math.nan)
    return CubeMap(
        Coordinates(latent, leaf, free, value, ratio, no_inverse, [], [], []),
        [is_periodic for x, is_periodic in used.items() for _ in range(x.size)],
        None if ratios is None else substitute([ratios], pieces)[0],
    )


def _nan_if_invalid(prior: Distribution, summed: frozenset[Node] = frozenset()) -> Node:
    """NaN if the prior's parameters are invalid, which takes mass from the evidence, or else 0."""
    fault = pg.constant(0.0)
    for holds, _, _ in _requirements(prior):
        if not holds.is_constant and summed.isdisjoint(free_variables([holds])):
            fault = pg.where(pg.all(holds), fault, math.nan)
    return fault


def _undefined_parameters(
    model: ModelBase, observed: Iterable[Observed], summed: frozenset[Node]
) -> list[Node]:
    """Arrays that are NaN where a parameter is, and otherwise 0. They use no `summed` value."""
    requirements = [each for x in observed for each in _requirements(x.distribution)]
    operands = [x for each in requirements for x in each.operands.values()]
    watched = (part for x in bind(model, operands) for part in _nan_sources(x, summed))
    return [
        _nan_or_zero(x)
        for x in dict.fromkeys(watched)
        if x.inputs and not x.is_constant and x.type.is_inexact
    ]


def _nan_or_zero(x: Node) -> Node:
    return pg.where(pg.isnan(x), math.nan, 0.0)


def _requirements(distribution: Distribution) -> list[Requirement]:
    return [each for part in parts_of(distribution) for each in requirements_of(part)]


def _nan_sources(node: Node, summed: frozenset[Node]) -> Iterator[Node]:
    """The parts of a parameter that pass their NaN to it, for some choice of the summed latents."""
    waiting, seen = [node], set()
    while waiting:
        if (x := waiting.pop()) in seen:
            continue
        seen.add(x)
        if summed.isdisjoint(free_variables([x])):
            yield x
        elif x.op in _KEEP_NAN:
            waiting += x.inputs
        elif isinstance(x.op, Index):
            waiting.append(x.inputs[0])
        elif x.op is SELECT and summed.issuperset(free_variables(x.inputs[:1])):
            waiting += x.inputs[1:]
