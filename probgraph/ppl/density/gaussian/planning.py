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
from probgraph.ppl.density.gaussian.costs import Allowance, TooCostlyError
from probgraph.ppl.density.gaussian.degrees import (
    AFFINE,
    NONLINEAR,
    Degrees,
    degrees_in,
    predictors_in,
    scales_in,
)
from probgraph.ppl.density.gaussian.variables import Variable, Variables, without_finiteness_checks
from probgraph.ppl.spec.model_spec import ModelBase, bind
from probgraph.ppl.spec.variables import Latent, Observed, Term

if TYPE_CHECKING:
    from probgraph.ppl.density.gaussian.block import GaussianBlock, IntegratedBlock, WhitenedBlock

INTEGRATE, WHITEN = "integrate_effects", "whiten_effects"
RULES = {
    INTEGRATE: "Integrate Gaussian effects out under a normal likelihood, and draw them afterwards.",
    WHITEN: "Sample Gaussian effects in coordinates whitened by their approximate conditional.",
}
MIN_EFFECTS, MAX_LATENTS, MAX_BLOCKS = 4, 64, 4
MAX_ERROR = 0.01  # that rounding may make in a log density
# What a block may add to a leapfrog step: so many times its cost, and so many nanoseconds more.
INTEGRATION_GAIN, WHITENING_GAIN, FREE_COST = 130, 6, 6e4


class Policy(NamedTuple):
    """What a sampler asks of the rewrite.

    Attributes:
        min_size: The fewest effects of known scale that it would rather not sample.
        max_steps: The longest loop that a factorisation may add.
    """

    min_size: int = 100
    max_steps: float = math.inf


class Plan(NamedTuple):
    """The blocks, each of which may read the values of later ones, and why other latents have none."""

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
            f"{block.treatment}: {', '.join(x.label for x in block.latents)} ({block.size:,} effects)"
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
        self._model, self._coordinates = model, coordinates
        self._policy, self._disabled = policy, disabled
        values = {
            x.latent: x.value for x in coordinates if _is_unbounded(x.latent) and x.value.size
        }
        self._values = values = {x: value for x, value in values.items() if x in terms}
        self._terms = terms
        self._blocks: list[GaussianBlock] = []
        self._reasons: dict[Latent, str] = {}

    def plan(self, step_cost: Callable[[], float]) -> Plan:
        """The plan, for a density whose leapfrog steps would cost so many nanoseconds without it."""
        values, self._step_cost = self._values, functools.cache(step_cost)
        if sum(x.size for x in values.values()) < MIN_EFFECTS or {*RULES} <= {*self._disabled}:
            return Plan()
        if len(values) > MAX_LATENTS:
            values = {x: value for x, value in values.items() if value.size > 1}
        terms = [*map(without_finiteness_checks, self._terms.values())]
        terms = phases.optimise(terms, self._disabled, final=False)
        self._variables = variables = Variables(values, dict(zip(self._terms, terms)))
        self._order = toposort(variables.terms.values())
        left = [x for x in variables.by_latent.values() if self._is_gaussian(x)]
        left.sort(key=lambda x: -x.leaf.size)
        for seed in left[:MAX_LATENTS]:
            if seed.latent in self._placed() or len(self._blocks) == MAX_BLOCKS:
                continue
            try:
                self._blocks.append(self._block_from(seed, left))
            except TooCostlyError as error:
                self._reasons[seed.latent] = str(error)
        left_out = {x: why for x, why in self._reasons.items() if x not in self._placed()}
        return Plan(
            self._blocks, {x: why for x, why in left_out.items() if values[x].size >= MIN_EFFECTS}
        )

    def _placed(self) -> set[Latent]:
        return {x for block in self._blocks for x in block.latents}

    def _degrees(self, members: Sequence[Variable]) -> Degrees:
        return degrees_in((x.leaf for x in members), self._order)

    def _is_gaussian(self, x: Variable) -> bool:
        prior = self._variables.terms[x.latent]
        return degrees_in([x.leaf], toposort([prior])).get(prior, 0) < NONLINEAR

    def _block_from(self, seed: Variable, candidates: Sequence[Variable]) -> GaussianBlock:
        if reason := self._obstacle(seed, []):
            raise TooCostlyError(reason)
        group = self._grow([seed], [x for x in candidates if x.latent not in self._placed()])
        failure = TooCostlyError("its scale is known, so the sampler's metric does as well")
        for members in [group, [seed]][: 1 + (len(group) > 1)]:
            for attempt in self._attempts(members, is_last=len(members) == 1):
                try:
                    with importing:
                        from probgraph.ppl.density.gaussian.building import build_block
                    block = build_block(
                        members, self._variables, self._degrees(members), attempt, self._blocks
                    )
                    if attempt.approximated or self._is_accurate(block):
                        return block
                    failure = TooCostlyError("its precision matrix is singular, or nearly so")
                except TooCostlyError as error:
                    failure = error
        raise failure

    def _is_accurate(self, block: GaussianBlock) -> bool:
        """Whether rounding does no harm where every coordinate is 0, and any other input is 1."""
        values: dict[Node, np.ndarray] = {
            x: np.ones(x.shape, x.dtype) for x in free_variables([block.error])
        }
        for x in self._coordinates:
            inputs = {y: np.ones(y.shape, y.dtype) for y in free_variables([x.forward])}
            (values[x.value],) = evaluate(
                [x.forward], inputs | values | {x.free: np.zeros(x.free.shape)}
            )
        return bool(evaluate([block.error], values)[0] < MAX_ERROR)

    def _obstacle(self, x: Variable, members: Sequence[Variable]) -> str | None:
        """Why a variable cannot join these, or start a block."""
        inside = self._placed() | {x.latent, *(member.latent for member in members)}
        for other in self._coordinates:
            variable = self._variables.by_latent.get(other.latent)
            reads = [
                other.forward,
                *other.typical,
                *other.frame,
                *[variable.forward if variable else other.value],
            ]
            if other.latent not in inside and not {x.leaf, x.value}.isdisjoint(
                free_variables(reads)
            ):
                return f"the prior of {other.latent.label} depends on it"
        for block in self._blocks:
            if x.leaf in {*free_variables(self._scales(block.members))}:
                return f"it scales {block.latents[0].label}"
        return None

    def _grow(self, members: list[Variable], candidates: Sequence[Variable]) -> list[Variable]:
        """The members, and each candidate that shares a predictor with them and spoils none."""
        degrees, terms = self._degrees(members), self._variables.terms.values()
        for x in candidates:
            if any(x is member for member in members) or self._obstacle(x, members):
                continue
            own, joint = self._degrees([x]), self._degrees([*members, x])
            is_joined = any(own.get(node) == AFFINE == joint[node] for node in degrees)
            is_kept = all(joint[node] == n for node, n in degrees.items() if n == AFFINE)
            is_exact = [
                all(found.get(term, 0) < NONLINEAR for term in terms) for found in (degrees, joint)
            ]
            if (
                is_kept
                and is_exact[0] == is_exact[1]
                and (is_joined or self._has_unknown_scale([x]))
            ):
                return self._grow([*members, x], candidates)
        return members

    def _scales(self, members: Sequence[Variable]) -> list[Node]:
        """What multiplies the members in their priors, in factors, or on their way to a parameter."""
        terms, degrees = self._variables.terms, self._degrees(members)
        found = scales_in(
            [node for x, node in terms.items() if not isinstance(x, Observed)], degrees
        )
        parameters = [
            node for x in terms if isinstance(x, Observed) for node in nodes_of(x.distribution)
        ]
        parameters = bind(self._model, parameters)
        return found + scales_in(
            parameters, degrees_in((x.value for x in members), toposort(parameters))
        )

    def _has_unknown_scale(self, members: Sequence[Variable]) -> bool:
        return self._reads_latents(self._scales(members))

    def _reads_latents(self, nodes: Sequence[Node]) -> bool:
        latents = {x.value for x in self._coordinates} | {
            x.leaf for x in self._variables.by_latent.values()
        }
        return not latents.isdisjoint(free_variables(nodes))

    def _attempts(self, members: Sequence[Variable], is_last: bool) -> Iterator[Attempt]:
        """What to try with these members, best first."""
        degrees, size = self._degrees(members), sum(x.leaf.size for x in members)
        terms = {x: node for x, node in self._variables.terms.items() if node in degrees}
        inner = dependents(self._order, (x.leaf for block in self._blocks for x in block.members))
        scaled = sum(x.leaf.size for x in members if self._has_unknown_scale([x]))
        rest = sum(x.free.size for x in self._coordinates) - size
        is_gaussian = {
            x: degrees[node] < NONLINEAR and node not in inner for x, node in terms.items()
        }
        is_large = size >= self._policy.min_size and self._reads_latents(
            scales_in(terms.values(), degrees)
        )
        if scaled < MIN_EFFECTS and not is_large:
            return
        cheap, steps = WHITENING_GAIN * self._step_cost() + FREE_COST, self._policy.max_steps
        if all(is_gaussian.values()) and INTEGRATE not in self._disabled and rest:
            dear = INTEGRATION_GAIN * self._step_cost() / math.sqrt(rest)
            yield Attempt(
                [*terms.values()], [], Allowance(max(cheap, dear), steps), cheap + 5 * FREE_COST
            )
        if WHITEN in self._disabled or scaled < MIN_EFFECTS:
            return
        exact = [
            node for x, node in terms.items() if is_gaussian[x] and not isinstance(x, Observed)
        ]
        others = [node for node in terms.values() if node not in set(exact)]
        if not others:
            return
        predictors = predictors_in(others, degrees)
        if any(
            node.op.bodies or node.type.parts
            for node in toposort(others, stop=set(predictors).__contains__)
            if node in degrees
        ):
            raise TooCostlyError("it enters a loop, which no sparse Gaussian approximates")
        yield Attempt(exact, others, Allowance(cheap, steps))
        if is_last:
            own = [terms[x.latent] for x in members if x.latent in terms]
            exact = [node for node in exact if node in set(own)]
            yield Attempt(
                exact,
                [node for node in terms.values() if node not in set(exact)],
                Allowance(cheap, steps),
                is_diagonal=True,
            )


class Attempt(NamedTuple):
    """One way to treat a block.

    Attributes:
        exact: The terms that are Gaussian, and taken as they are.
        approximated: The others. With none, the block is integrated out.
        allowance: What it may cost.
        split_cost: What it may cost if its priors are independent, so that it could be split.
        is_diagonal: Whether the approximation leaves out what links two entries.
    """

    exact: Sequence[Node]
    approximated: Sequence[Node]
    allowance: Allowance
    split_cost: float = math.inf
    is_diagonal: bool = False


def _is_unbounded(latent: Latent) -> bool:
    support = constraints.entry_constraint(latent.distribution.support)
    return latent.restriction is None and support is constraints.real
