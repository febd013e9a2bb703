"""A model's joint density as a function of one flat vector of free coordinates."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph import core as pg
from probgraph.core.autodiff.grad import drop_accuracy_checks
from probgraph.core.compile.precision import with_single_thresholds
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.graph.types import FLOAT
from probgraph.core.rewrites import phases
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.loop_motion import hoist_loop_invariants
from probgraph.ppl.density import circles, coordinates, marginalisation
from probgraph.ppl.density.batched import Batch, BatchedGraph, Values
from probgraph.ppl.density.circles import CIRCULAR, Chart, Circle
from probgraph.ppl.density.coordinates import Coordinates, coordinates_of, flatten
from probgraph.ppl.density.gaussian import costs, planning, policy
from probgraph.ppl.density.gaussian.planning import Plan
from probgraph.ppl.density.gaussian.policy import Policy
from probgraph.ppl.density.rewrites import cheaper, sums
from probgraph.ppl.density.rewrites.forward import scale_forward_recursion
from probgraph.ppl.spec.model_spec import ModelBase, bind, variables_of
from probgraph.ppl.spec.variables import Latent, Term

if TYPE_CHECKING:
    from probgraph.ppl.density.gaussian.block import GaussianBlock

Parts = tuple[dict[Term, Node], list[marginalisation.SummedLatent], list[Coordinates]]

CENTRING = "choose_centring"
CHECKED_DRAWS = 24
_CHEAPER = Phase(
    "cheaper forms", (*phases.SIMPLIFY.rules, *cheaper.BEFORE_GRADIENT, hoist_loop_invariants)
)
_SHARED = Phase("shared work", cheaper.AFTER_GRADIENT)

# What each rule does that a user can switch off, beside those of the core.
RULES = {
    CENTRING: "Choose in warm-up how far to centre each latent whose scale is unknown.",
    CIRCULAR: "Join the two bounds of each latent in which the density is periodic.",
    marginalisation.CHAINS: "Keep chains of discrete latents out of nested sampling's cube.",
    **policy.RULES,
    **sums.RULES,
    **{rule.name: str(rule.apply.__doc__) for rule in cheaper.BEFORE_GRADIENT + _SHARED.rules},
}


class Density:
    """log p(x(u), data) + log |det dx/du|, where the position u holds every latent's coordinates.

    Given a policy for `effects`, Gaussian ones are integrated out or whitened where that pays.

    Attributes:
        blocks: Each continuous latent's coordinates, in the order in which the position has them.
        summed: The discrete latents, in the order in which they were summed out.
        circles: The circular latents, with their bounds. `chart` gives them their coordinates.
        integrated: The blocks of Gaussian effects that the position leaves out.
        whitened: Those that it has whitened coordinates for, each before any that reads it.
        position: The leaf that stands for u.
        centring: The leaf for the centring weights, one for each of `centred`. They run from 0 to
            1, but for those of an angle, which set the radius of its ring. What each whitened
            block has learnt follows them. With all ones, the model is as it was written.
        centred: The entries of the position that have a choice of centring.
        parents: The leaves that some block's bounds or prior depend on.
        terms: For each variable that has one, its part of the sum, given the latents' values.
        fired: How often each rule has applied.
    """

    def __init__(
        self,
        model: ModelBase,
        disable_rules: str | Collection[str] = (),
        chart: Chart = circles.in_plane,
        effects: Policy | None = None,
    ) -> None:
        self.model, self.fired = model, Counter[str]()
        self.disabled = phases.rule_names(disable_rules, RULES | phases.RULES)
        self.circles: dict[Latent, Circle] = {}
        self._chart = chart
        self.terms, self.summed, self.blocks = self.build_parts()
        self._rewritten: Node | None = None
        self._plan = Plan() if effects is None else self.plan_effects(effects)
        self.integrated, self.whitened = self._plan.integrated, self._plan.whitened
        if stand_ins := {x: term for block in self.integrated for x, term in block.terms.items()}:
            self.terms, self._rewritten = self.terms | stand_ins, None
        gone = {x for block in self.integrated for x in block.latents}
        self.blocks = [block for block in self.blocks if block.latent not in gone]
        gaussian = {x for block in self.whitened for x in block.latents}
        plain = [block for block in self.blocks if block.latent not in gaussian]
        uses = [
            x for block in self.blocks for x in (block.forward, *block.typical, *block.landmarks)
        ]
        self.parents = set(free_variables(uses))

        self.position, self._slices = flatten([block.free for block in self.blocks], "position")
        self._frames = {} if CENTRING in self.disabled else _frames(plain, self.circles)
        weights = {free: placeholder(free.type) for free in self._frames}
        self.centring, pieces = flatten(
            [*weights.values(), *(block.learnt for block in self.whitened)], "centring"
        )
        self._slices |= pieces
        sizes = [block.free.size for block in self.blocks]
        self.centred = np.flatnonzero(np.repeat([b.free in weights for b in self.blocks], sizes))
        self._recentred = [
            b.latent for b in self.blocks if b.free in weights and b.latent not in self.circles
        ]
        self.fired.update([CENTRING] * len(self._recentred) + [CIRCULAR] * len(self.circles))

        self._values: dict[Node, Node] = {}
        self._log_dets: dict[Term, Node] = {}
        for block in plain:
            self._add_block(block, weights.get(block.free))
        free = {block.latent: block.free for block in self.blocks}
        for each in self.whitened:
            self._add_effects(each, each.at([free[x] for x in each.latents]))
        for other in self.integrated:
            self._add_effects(other, other.at_mode())

    def for_single_precision(self) -> Density:
        """The same density, by the formulas that suit float32. Its graphs are still float64."""

        def for_float32(graphs: Mapping[Any, Node]) -> dict[Any, Node]:
            return dict(zip(graphs, with_single_thresholds(list(graphs.values()))))

        other = copy.copy(self)
        other.terms, other._log_dets = for_float32(self.terms), for_float32(self._log_dets)
        values = for_float32(self._values)
        other._values = dict(zip(with_single_thresholds(list(values)), values.values()))
        other._rewritten = None
        # Out of log space, the forward algorithm counts on the range of float64.
        other.disabled, other.fired = self.disabled | {scale_forward_recursion.name}, Counter()
        return other

    def at_position(self, outputs: Sequence[Node]) -> list[Node]:
        """Bound graphs, as functions of the position and the centring."""
        return substitute(substitute(outputs, self._values), self._slices)

    def draw_effects(self, outputs: Sequence[Node]) -> tuple[list[Node], Node]:
        """Bound graphs with the integrated effects drawn again, and the normal noise that takes."""
        outputs, noise = list(outputs), []
        for block in self.integrated:
            if not {*free_variables(outputs)}.isdisjoint(x.value for x in block.members):
                noise.append(pg.tensor(None, block.size))
                outputs = substitute(outputs, block.draw(noise[-1]))
        vector, pieces = flatten(noise, "noise")
        return substitute(outputs, pieces), vector

    def keeps_its_digits(
        self, positions: np.ndarray, centring: np.ndarray, given: Values | None = None
    ) -> bool:
        """Whether rounding leaves the integrals over Gaussian effects right at a posterior's draws.

        Their normal equations fail if the noise is about a millionth of the effects' scale, or if
        predictors are collinear to as many digits. `given` has the values of any other inputs.
        """
        if not self.integrated:
            return True
        rows = positions.reshape(-1, self.position.size)
        rows = rows[np.linspace(0, len(rows) - 1, CHECKED_DRAWS).astype(int)]
        errors = BatchedGraph(self.at_position([block.error for block in self.integrated]))
        batch = Batch({self.position: rows}, {**(given or {}), self.centring: centring})
        return bool(np.sum(~(sum(errors(batch)) < planning.MAX_ERROR)) <= 1)

    def frames(self) -> list[Node]:
        """The location and the log scale of each of `centred`, at the position."""
        pairs = [
            [pg.ravel(pg.broadcast_to(x, free.shape)) for x in (location, pg.log(scale))]
            for free, (location, scale) in self._frames.items()
        ]
        return phases.optimise(self.at_position([pg.concatenate(side) for side in zip(*pairs)]))

    def best_centring(
        self, y: np.ndarray, gradient: np.ndarray, c: np.ndarray, *frames: np.ndarray
    ) -> np.ndarray | None:
        """A clearly better centring than c, if any, from draws of `centred` and their `frames`."""
        new, is_plain, start = c.copy(), np.ones(len(c), bool), 0
        for block in (b for b in self.blocks if b.free in self._frames):
            if block.latent in self.circles:
                ring = start + np.arange(block.free.size).reshape(2, -1)
                new[ring] = circles.best_weights(y[:, ring], gradient[:, ring], c[ring])
                is_plain[ring] = False
            start += block.free.size
        if is_plain.any():
            found = coordinates.best_centring(
                *(x[..., is_plain] for x in (y, gradient, c, *frames))
            )
            new[is_plain] = c[is_plain] if found is None else found
        return None if np.array_equal(new, c) else new

    def total(self, term: Term | None = None, jacobian: bool = True) -> Node:
        """The density, or one term as it was written, given the blocks' free coordinates."""
        if term is None:
            (total,), log_dets = substitute([self._sum()], self._values), [*self._log_dets.values()]
        else:
            (total,) = substitute([pg.sum(self.terms[term])], self._values)
            log_dets = [self._log_dets.get(term, pg.zeros(()))]
        return self._simplify(functools.reduce(pg.add, log_dets if jacobian else [], total))

    def value(self, term: Term | None = None, jacobian: bool = True) -> list[Node]:
        """`total` at the position."""
        return self.finish([self.total(term, jacobian)])

    def value_and_grad(self, term: Term | None = None, jacobian: bool = True) -> list[Node]:
        """`total` and its gradient, at the position, as a sampler takes them."""
        total = self.total(term, jacobian)
        return self.finish([total, drop_accuracy_checks(self.gradient(total))])

    def gradient(self, total: Node) -> Node:
        """The flat gradient of a scalar function of the blocks' free coordinates."""
        # Taken block by block and joined: a gradient in the position would be a sum of scatters.
        parts = pg.grad(total, [block.free for block in self.blocks], disconnected_inputs="ignore")
        return pg.concatenate([pg.ravel(part) for part in parts] or [pg.zeros(0)])

    def finish(self, outputs: Sequence[Node]) -> list[Node]:
        """Functions of the blocks' free coordinates, at the position and ready to compile."""
        outputs = phases.optimise(substitute(outputs, self._slices), self.disabled, self.fired)
        return rewrite(outputs, [_SHARED], self.disabled, self.fired)

    def explain(self) -> str:
        """What is summed out and rewritten, one line for each."""
        self.value_and_grad()
        lines = [x.describe() for x in self.summed] + self._plan.describe()
        lines += [f"Centring is chosen for: {x.label}" for x in self._recentred]
        lines += [f"Circular: {x.label}" for x in self.circles]
        described = RULES | phases.RULES
        fired = [name for name in described if self.fired[name]]
        lines += [f"{name} ({self.fired[name]}): {described[name]}" for name in fired]
        return "\n".join(lines or ["No rule fired."])

    def build_parts(self) -> Parts:
        """The terms, the latents that were summed out of them, and the coordinates of the rest."""
        variables, latents = variables_of(self.model, Term), variables_of(self.model, Latent)
        terms = dict(zip(variables, bind(self.model, [x.log_prob for x in variables])))
        terms, summed = marginalisation.sum_out_all(self.model, terms)
        blocks = [coordinates_of(x, self.model) for x in latents if x.node.type.is_inexact]
        if CIRCULAR not in self.disabled:
            self.circles = circles.find_circles(self.model, terms.values())
        for i, block in enumerate(blocks):
            if block.latent in self.circles:
                blocks[i] = circles.without_wall(block, self.circles[block.latent], self._chart)
        return terms, summed, blocks

    def plan_effects(self, effects: Policy) -> Plan:
        """The blocks of Gaussian effects, once the parts are built."""
        size = sum(block.free.size for block in self.blocks)
        planner = planning.Planner(self.model, self.terms, self.blocks, effects, self.disabled)
        return planner.plan(lambda: costs.leapfrog_cost(self._sum(), size))

    def _sum(self) -> Node:
        """The rewritten sum of all terms, given the latents' values."""
        if self._rewritten is None:
            self._rewritten = self._rewrite_sum(list(self.terms.values()))
        return self._rewritten

    def _sum_of(self, terms: Sequence[Node]) -> Node:
        """The rewritten sum of terms that have the model's data put in, in free coordinates."""
        return substitute([self._rewrite_sum(terms)], self._values)[0]

    def _rewrite_sum(self, terms: Sequence[Node]) -> Node:
        terms = phases.optimise(terms or [pg.zeros(())], self.disabled, self.fired, final=False)
        terms = rewrite(terms, [_CHEAPER], self.disabled, self.fired)
        return sums.sum_terms(terms, self.disabled, self.fired)

    def _simplify(self, total: Node) -> Node:
        return phases.optimise([pg.astype(total, FLOAT)], self.disabled, self.fired, final=False)[0]

    def _add_effects(self, block: GaussianBlock, values: Mapping[Node, Node]) -> None:
        log_det, *found = substitute([block.log_det, *values.values()], self._values)
        self._values |= dict(zip(values, found))
        self._log_dets[block.latents[0]] = log_det
        self.fired[block.rule] += 1

    def _add_block(self, block: Coordinates, c: Node | None) -> None:
        """Record a latent's value and log Jacobian, given its coordinates and earlier values."""
        forward, log_det = block.forward, block.log_det
        if c is not None and block.latent in self.circles:
            log_det = circles.ring_log_density(block.free, self.circles[block.latent], c)
        elif c is not None:
            location, scale = self._frames[block.free]
            deviation, stretch = coordinates.deviation(block.free, c, location, scale)
            forward, log_det = substitute([forward, log_det], {block.free: location + deviation})
            log_det += stretch
            # The prior subtracts the location again, which would lose a small deviation.
            self._values[block.inverse - location] = substitute([deviation], self._values)[0]
        value, log_det = substitute([forward, log_det], self._values)
        self._values[block.value], self._log_dets[block.latent] = value, log_det


def _frames(
    blocks: Sequence[Coordinates], angles: Collection[Latent]
) -> Mapping[Node, Sequence[Node]]:
    """The location and scale of those coordinates that have a choice of centring.

    They are the points on a ring, and those whose scale depends on continuous latents.
    """
    continuous = {block.value for block in blocks}
    return {
        block.free: block.frame
        for block in blocks
        if block.frame
        and (
            block.latent in angles
            or (not block.frame[1].is_constant and continuous >= {*free_variables(block.frame)})
        )
    }
