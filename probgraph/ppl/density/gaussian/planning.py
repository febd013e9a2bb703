"""Choosing the blocks of Gaussian effects in a model, and what to do with each.

A block starts from the largest Gaussian latent that has an unknown scale, and takes in every other
that leaves its predictors affine. It is integrated out if all its terms are Gaussian, and otherwise
whitened. If that costs too much, the first latent goes alone, and the next block has the others.
A later block is sampled outside the earlier ones, which it takes to be at their mean.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, evaluate, free_variables
from probgraph.core.rewrites import phases
from probgraph.distributions import constraints
from probgraph.distributions.base.tree import nodes_of
from probgraph.imports import importing
from probgraph.ppl.density.coordinates import Coordinates
from probgraph.ppl.density.gaussian.costs import FILLS_IN, TooCostlyError
from probgraph.ppl.density.gaussian.degrees import (
    AFFINE,
    NONLINEAR,
    Degrees,
    count_unknowns,
    degrees_in,
    links_entries,
    mixes_nonlinearly,
    scales_in,
)
from probgraph.ppl.density.gaussian.policy import INTEGRATE, RULES, WHITEN, Attempt, Policy
from probgraph.ppl.density.gaussian.variables import (
    Variable,
    Variables,
    sums_to_zero,
    with_row_scales_outside,
    without_support_checks,
)
from probgraph.ppl.spec.model_spec import ModelBase, bind
from probgraph.ppl.spec.variables import Latent, Observed, Term

if TYPE_CHECKING:
    from probgraph.ppl.density.gaussian.block import GaussianBlock, IntegratedBlock, WhitenedBlock

MIN_EFFECTS, MAX_LATENTS, MAX_BLOCKS = 4, 64, 4
PROBE = 0.125  # near the origin, which may itself be singular
MAX_ERROR = 0.01  # that rounding may make in a log density
MAX_CLOSED_FORM_ERROR, CLOSED_FORM_STEP = 1e-7, 1e5  # and the cost of a step from which it pays
QUICK_STEP, FEW_SCALES = 5e4, 16
MIN_BINARY_ROWS = 4  # for each independent effect
# What a block may add to a leapfrog step: so many times its cost, and so many nanoseconds more.
INTEGRATION_GAIN, WHITENING_GAIN, FREE_COST = 130, 6, 6e4


class Plan(NamedTuple):
    """The blocks, each of which may read later ones, and why other latents have none."""

    blocks: Sequence[GaussianBlock] = ()
    reasons: Mapping[Latent, str] = {}

    @property
    def integrated(self) -> list[IntegratedBlock]:
        return [cast("IntegratedBlock", x) for x in self.blocks if x.rule == INTEGRATE]

    @property
    def whitened(self) -> list[WhitenedBlock]:
        return [cast("WhitenedBlock", x) for x in self.blocks[::-1] if x.rule == WHITEN]

    def describe(self) -> list[str]:
        """A line for each block, and for each latent that was left alone."""
        lines = [
            f"{block.treatment}: {', '.join(x.label for x in block.latents)} "
            f"({block.size:,} effects)"
            for block in self.blocks
        ]
        return lines + [
            f"Left as written: {x.label}, since {why}" for x, why in self.reasons.items()
        ]


class Planner:
    """Finds the `Plan` of one density.

    Args:
        model: The model.
        terms: Its bound terms, with that of each latent that may be in a block.
        coordinates: Those of its continuous latents.
        policy: What the sampler asks.
        disabled: The rules that are switched off.
    """

    def __init__(
        self,
        model: ModelBase,
        terms: Mapping[Term, Node],
        coordinates: Sequence[Coordinates],
        policy: Policy,
        disabled: Collection[str],
    ) -> None:
        self._model, self._terms, self._coordinates = model, terms, coordinates
        self._policy, self._disabled = policy, disabled
        self._blocks: list[GaussianBlock] = []

    def plan(self, step_cost: Callable[[], float]) -> Plan:
        """The plan, for a density whose leapfrog step would cost so many nanoseconds without it."""
        self._step_cost = functools.cache(step_cost)
        candidates, reasons = self._candidates(), {}
        for seed in candidates:
            if seed.latent in self._placed():
                continue
            try:
                self._blocks.append(self._block_from(seed, candidates))
            except TooCostlyError as error:
                if seed.leaf.size >= MIN_EFFECTS:
                    reasons[seed.latent] = str(error)
        return Plan(self._blocks, {x: why for x, why in reasons.items() if x not in self._placed()})

    def _candidates(self) -> list[Variable]:
        """The variables whose own priors are Gaussian, largest first. It readies the analysis."""
        unbounded = [x for x in self._coordinates if _is_unbounded(x.latent) and x.free.size]
        unbounded.sort(key=lambda x: -x.value.size)
        values = {x.latent: x.value for x in unbounded[:MAX_LATENTS] if x.latent in self._terms}
        if sum(x.size for x in values.values()) < MIN_EFFECTS or {*RULES} <= {*self._disabled}:
            return []
        terms = [without_support_checks(x, values) for x in self._terms.values()]
        terms = with_row_scales_outside(phases.optimise(terms, self._disabled, final=False))
        self._variables = variables = Variables(
            values, dict(zip(self._terms, terms)), self.at_probe
        )
        self._order = toposort(variables.terms.values())
        observed = [x for x in self._terms if isinstance(x, Observed)]
        self._parameters = bind(self._model, nodes_of([x.distribution for x in observed]))
        forwards = {x: [variable.forward] for x, variable in variables.by_latent.items()}
        self._parents = {
            x.latent: {
                *free_variables([x.forward, *x.typical, *x.frame, *forwards.get(x.latent, [])])
            }
            for x in self._coordinates
        }
        return [
            x
            for x in variables.by_latent.values()
            if self._degrees([x]).get(variables.terms[x.latent], 0) < NONLINEAR
        ]

    def _placed(self) -> set[Latent]:
        return {x for block in self._blocks for x in block.latents}

    def _degrees(self, members: Sequence[Variable]) -> Degrees:
        return degrees_in((x.leaf for x in members), self._order)

    def _block_from(self, seed: Variable, candidates: Sequence[Variable]) -> GaussianBlock:
        """The best block that has the seed in it."""
        if reason := self._obstacle(seed, []):
            raise TooCostlyError(reason)
        group = self._grow([seed], [x for x in candidates if x.latent not in self._placed()])
        failure = TooCostlyError("no rule that is switched on applies")
        for members in [group, [seed]][: 1 + (len(group) > 1)]:
            fills_in = False
            for attempt in self._attempts(members):
                try:
                    if attempt.diagonal or not fills_in:
                        return self._build(members, attempt)
                except TooCostlyError as error:
                    failure, fills_in = error, str(error) == FILLS_IN
        raise failure

    def _build(self, members: Sequence[Variable], attempt: Attempt) -> GaussianBlock:
        with importing:
            from probgraph.ppl.density.gaussian.building import build_block
        block = build_block(members, self._variables, self._degrees(members), attempt, self._blocks)
        if attempt.approximated:
            return block
        error = self.at_probe(block.error)
        if attempt.is_closed_form and not error < MAX_CLOSED_FORM_ERROR:
            return self._build(members, attempt._replace(is_closed_form=False))
        if not error < MAX_ERROR:
            raise TooCostlyError("its precision matrix is singular, or nearly so")
        return block

    def at_probe(self, node: Node) -> np.ndarray:
        """A node's value where every coordinate is `PROBE`, and any other input is 1."""
        graphs = [node, *(x.forward for x in self._coordinates)]
        values = {x: np.ones(x.shape, x.dtype) for x in free_variables(graphs)}
        for x in self._coordinates:
            (values[x.value],) = evaluate(
                [x.forward], values | {x.free: np.full(x.free.shape, PROBE)}
            )
        return evaluate([node], values)[0]

    def _obstacle(self, x: Variable, members: Sequence[Variable]) -> str | None:
        """Why a variable cannot join these, or start a block."""
        inside = self._placed() | {x.latent, *(member.latent for member in members)}
        for other, parents in self._parents.items():
            if other not in inside and (x.leaf in parents or x.value in parents):
                return f"the prior of {other.label} depends on it"
        for block in self._blocks:
            if not {x.leaf, x.value}.isdisjoint(free_variables(self._scales(block.members))):
                return f"it scales {block.latents[0].label}"
        return f"there are {MAX_BLOCKS} blocks already" if len(self._blocks) == MAX_BLOCKS else None

    def _grow(self, members: list[Variable], candidates: Sequence[Variable]) -> list[Variable]:
        """The members, and each candidate that belongs with them and raises no node's degree."""
        degrees, others = self._degrees(members), [x for x in candidates if x is not members[0]]
        count = 0
        while count < len(members):  # a parent can join only once its children have
            count = len(members)
            for x in (
                x for x in others if x.leaf not in degrees and not self._obstacle(x, members)
            ):
                own, joint = self._degrees([x]), self._degrees([*members, x])
                is_kept = all(joint[node] == degree for node, degree in degrees.items())
                is_kept &= self._is_gaussian(degrees) == self._is_gaussian(joint)
                is_joined = any(own.get(node) == AFFINE == joint[node] for node in degrees)
                if is_kept and (is_joined or self._reads_latents(self._scales([x]))):
                    members, degrees = [*members, x], joint
        return members

    def _is_gaussian(self, degrees: Degrees) -> bool:
        return all(degrees.get(term, 0) < NONLINEAR for term in self._variables.terms.values())

    def _scales(self, members: Sequence[Variable]) -> list[Node]:
        """What multiplies the members in priors and factors, or on their way to a parameter."""
        terms = [node for x, node in self._variables.terms.items() if not isinstance(x, Observed)]
        as_written = degrees_in((x.value for x in members), toposort(self._parameters))
        return scales_in(terms, self._degrees(members)) + scales_in(self._parameters, as_written)

    def _reads_latents(self, nodes: Sequence[Node]) -> bool:
        latents = {x.value for x in self._coordinates}
        return not latents.isdisjoint(free_variables(self._variables.in_values(nodes)))

    def _attempts(self, members: Sequence[Variable]) -> Iterator[Attempt]:
        """What to try with these members, best first."""
        degrees, size = self._degrees(members), sum(x.leaf.size for x in members)
        terms = {x: node for x, node in self._variables.terms.items() if node in degrees}
        inner = dependents(self._order, (x.leaf for block in self._blocks for x in block.members))
        exact = [x for x, node in terms.items() if degrees[node] < NONLINEAR and node not in inner]
        for_leverages = self._policy.for_leverages
        rest = max(sum(x.free.size for x in self._coordinates) - size, for_leverages)
        can_integrate = len(exact) == len(terms) and rest and INTEGRATE not in self._disabled
        scaled = sum(x.leaf.size for x in members if self._reads_latents(self._scales([x])))
        is_large = size >= self._policy.min_size and (
            for_leverages or self._reads_latents(scales_in(terms.values(), degrees))
        )
        if scaled < MIN_EFFECTS and not (is_large and can_integrate):
            raise TooCostlyError("its scale is known, so the sampler's metric does as well")

        step, max_steps = self._step_cost(), self._policy.max_steps
        cheap = WHITENING_GAIN * step + FREE_COST
        if can_integrate:
            dear, unsplit = INTEGRATION_GAIN * step / math.sqrt(rest), cheap + 5 * FREE_COST
            is_closed_form = step > CLOSED_FORM_STEP and not for_leverages
            yield Attempt(exact, [], max(cheap, dear), max_steps, unsplit, is_closed_form)
        priors = [x for x in exact if not isinstance(x, Observed)]
        if WHITEN in self._disabled or scaled < MIN_EFFECTS or len(priors) == len(terms):
            return
        plain = [x for x in priors if not links_entries(terms[x], degrees)]
        others = [x for x in terms if x not in plain]
        if mixes_nonlinearly(terms.values(), degrees):
            raise TooCostlyError("it is mixed after a nonlinear function, or in a loop or a solver")
        if count_unknowns(self._scales(members)) <= FEW_SCALES:
            if _are_sparsely_binary(others, members):
                raise TooCostlyError("so few binary outcomes for each effect say little of it")
        elif step < QUICK_STEP and not self._blocks:
            raise TooCostlyError("whitening for so many scales would take longer than the fit")
        yield Attempt(priors, [x for x in terms if x not in priors], cheap, max_steps)
        if smooth := [x for x in priors if x not in plain]:
            yield Attempt(plain, others, cheap, max_steps, diagonal=smooth)
        if len(members) == 1:
            yield Attempt(plain, others, cheap, max_steps, diagonal=others)


def _are_sparsely_binary(terms: Sequence[Term], members: Sequence[Variable]) -> bool:
    """Whether independent effects have only a few binary outcomes each, which say little."""
    outcomes = [x for x in terms if isinstance(x, Observed)]
    is_binary = all(x.distribution.support is constraints.boolean for x in outcomes)
    rows, size = sum(x.value.size for x in outcomes), sum(x.leaf.size for x in members)
    return len(outcomes) == len(terms) and is_binary and rows < MIN_BINARY_ROWS * size


def _is_unbounded(latent: Latent) -> bool:
    support = constraints.entry_constraint(latent.distribution.support)
    return latent.restriction is None and (support is constraints.real or sums_to_zero(latent))
