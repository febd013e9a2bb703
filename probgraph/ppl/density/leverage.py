"""The distribution of each row of a normal outcome given the others, with its Gaussian effects out.

Let e be a row's residual at the mode of the effects, s its scale and h its leverage. Then

    y | the other rows, θ  ~  N(y - e / (1 - h), s² / (1 - h)).

If the row's log density is multiplied by a weight w, then h = d log det A / dw at w = 1, where A is
the effects' precision. So one gradient through the sparse factorisation gives every leverage.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.distributions import LogNormal, Normal
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.ppl.density.coordinates import coordinates_of
from probgraph.ppl.density.gaussian import costs
from probgraph.ppl.density.gaussian.planning import Planner
from probgraph.ppl.density.gaussian.policy import WHITEN, Policy
from probgraph.ppl.spec.model_spec import ModelBase, bind, variables_of
from probgraph.ppl.spec.variables import Latent, Observed, Term

if TYPE_CHECKING:
    from probgraph.ppl.density.gaussian.block import IntegratedBlock

MIN_MARGIN = 1e4  # by which 1 - h must exceed its rounding error
# A term is computed once for each draw, so it may cost more than a step of a sampler.
STEPS_PER_TERM, FREE_COST = 4, 1e5


class RowConditionals(NamedTuple):
    """For each present entry of an outcome, its distribution given the others, as bound graphs.

    Attributes:
        latents: The effects that are integrated out.
        is_sound: Where the distribution holds. Elsewhere h is too near 1 to keep any digits.
        is_doubtful: Where it is unsound even with all scales at 1, as for a row that alone
            decides an effect with a flat prior.
    """

    outcome: Observed
    latents: list[Latent]
    distribution: Normal | LogNormal
    is_sound: Node
    is_doubtful: np.ndarray


def row_conditionals(
    model: ModelBase, log_probs: Mapping[Observed, Node]
) -> Iterator[RowConditionals]:
    """Those of each outcome that has a block of Gaussian effects.

    `log_probs` has the bound log density of each present entry, for the outcomes to consider.
    """
    weights = {
        x: pg.tensor("weights", node.shape)
        for x, node in log_probs.items()
        if type(unwrap_independent(x.distribution)) in (Normal, LogNormal) and node.size
    }
    if not weights:
        return
    latents = [x for x in variables_of(model, Latent) if x.node.type.is_inexact]
    try:
        coordinates = [coordinates_of(x, model) for x in latents]
    except (ValueError, NotImplementedError):  # NUTS cannot fit it, and it keeps its effects too
        return
    variables = variables_of(model, Term)
    terms = dict(zip(variables, bind(model, [x.log_prob for x in variables])))
    step_cost = STEPS_PER_TERM * sum(costs.leapfrog_cost(node, 0) for node in terms.values())
    terms |= {x: leaf * log_probs[x] for x, leaf in weights.items()}
    # With an effect for every other row, leverages are high even if all scales are known.
    min_size = min(Policy().min_size, math.ceil(sum(x.size for x in weights.values()) / 2))
    planner = Planner(model, terms, coordinates, Policy(min_size, for_leverages=True), [WHITEN])
    at_one = {leaf: pg.ones(leaf.shape) for leaf in weights.values()}
    for block in planner.plan(lambda: step_cost + FREE_COST).integrated:
        reads = set(free_variables([block.log_det]))
        for x in (x for x, leaf in weights.items() if leaf in reads):
            loc, scale, is_sound = substitute(_moments(model, x, block, weights[x]), at_one)
            # A discrete latent is better summed out, which its draw here would undo.
            if all(leaf.type.is_inexact for leaf in free_variables([loc, scale])):
                family = LogNormal if _is_log_normal(x) else Normal
                is_doubtful = ~planner.at_probe(is_sound)
                yield RowConditionals(x, block.latents, family(loc, scale), is_sound, is_doubtful)


def _moments(model: ModelBase, x: Observed, block: IntegratedBlock, weights: Node) -> list[Node]:
    """The location and the scale of each present entry, and whether those are sound."""
    d, present = unwrap_independent(x.distribution), np.flatnonzero(~np.isnan(x.value))
    assert isinstance(d, Normal | LogNormal)
    y, loc, scale = (
        pg.ravel(pg.broadcast_to(node, x.shape))[present]
        for node in bind(model, [pg.log(x.node) if _is_log_normal(x) else x.node, d.loc, d.scale])
    )
    (residual,) = substitute([y - loc], block.at_mode())
    slack = 1 + 2 * pg.ravel(pg.grad(block.log_det, weights))  # 1 - h
    is_sound = slack > MIN_MARGIN * block.error
    return [
        pg.where(is_sound, y - residual / slack, 0),
        pg.where(is_sound, scale / pg.sqrt(slack), 1),
        is_sound,
    ]


def _is_log_normal(x: Observed) -> bool:
    return isinstance(unwrap_independent(x.distribution), LogNormal)
