"""A model as a likelihood over the unit cube, whose integral is the model's evidence."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import evaluate, free_variables, substitute
from probgraph.core.node import Node
from probgraph.distributions.base.distribution import log_prob_inside
from probgraph.distributions.base.tree import nodes_of
from probgraph.ppl import checks, enumeration
from probgraph.ppl.cube_coordinates import CubeMap, by_reference, exact_or_by_reference
from probgraph.ppl.cube_faults import invalid_prior, undefined_parameters
from probgraph.ppl.density import Density, Parts
from probgraph.ppl.ledger import bind, gap_latents, variables_of
from probgraph.ppl.model import Model
from probgraph.ppl.proper import Proper, proper_prior
from probgraph.ppl.variables import Factor, Latent, Observed, Term

MOST_CHOICES = 256  # a discrete latent with more values is quicker to sample than to sum out
_GRID, _MASS_TOLERANCE = 2**14, 0.01


class CubeLikelihood(Density):
    """log p(data | x(u)), where x takes a uniform position u to a draw from the prior.

    It is the joint density in coordinates whose Jacobian cancels the prior, so it has the same
    rewrites. Discrete latents with few values are summed out, and the others are in the cube.

    Attributes:
        periodic: For each entry of the position, whether 0 and 1 lead to the same point.
        owners: For each entry of the position, the name of its latent.
    """

    def __init__(self, model: Model, disable_rules: str | Collection[str] = ()) -> None:
        self._maps: list[CubeMap] = []
        self._priors: dict[Latent, Proper] = {}
        super().__init__(model, disable_rules)
        self.periodic = [flag for each in self._maps for flag in each.periodic]
        self.owners = [b.latent.name for b in self.blocks for _ in range(b.free.size)]
        for each in self._maps:
            if each.ratios is not None:
                with checks.about(each.block.latent.label):
                    self._require_unit_mass(each)

    def _parts(self) -> Parts:
        model, priors = self.model, self._priors
        gaps = gap_latents(model)
        for latent in variables_of(model, Latent):
            if latent not in gaps:
                with checks.about(latent.label):
                    priors[latent] = proper_prior(latent, model)
        terms, summed = _likelihood(model, priors)
        for latent in variables_of(model, Latent):
            if latent in gaps:  # the observed variable scores them, so their own density is 1
                self._maps.append(by_reference(latent, model, None))
            elif all(latent is not x.latent for x in summed):
                with checks.about(latent.label):
                    self._maps.append(exact_or_by_reference(latent, model, priors[latent]))
        return terms, summed, [each.block for each in self._maps]

    def total(self, term: Term | None = None, jacobian: bool = True) -> Node:
        """The log likelihood, or one term of it, given the blocks' coordinates."""
        if term is not None:
            return super().total(term, jacobian)
        total = self._with_faults(super().total(jacobian=False))
        weights = [x for x in self._log_dets.values() if not x.is_constant]
        if not (jacobian and weights):
            return self._simplified(total)
        weight = functools.reduce(pg.add, weights)
        return self._simplified(pg.where(weight == -math.inf, weight, total + weight))

    def _with_faults(self, total: Node) -> Node:
        """The total, or NaN where a parameter is NaN, or one of a summed prior is invalid."""
        model, summed = self.model, frozenset(x.value for x in self.summed)
        holed = [x for x in variables_of(model, Observed) if np.isnan(x.value).any()]
        whole = [x for x in variables_of(model, Observed) if x not in holed]
        # At a gap in the data a parameter may well be NaN, and then does no harm.
        if faults := undefined_parameters(model, holed, summed):
            total = pg.where(total == -math.inf, total + self._sum_of(faults), total)
        faults = undefined_parameters(model, whole, summed)
        faults += [invalid_prior(self._priors[x.latent].distribution, summed) for x in self.summed]
        faults = [x for x in faults if not x.is_constant]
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
    model: Model, priors: dict[Latent, Proper]
) -> tuple[dict[Term, Node], list[enumeration.Summed]]:
    """The bound observations and factors, with as many latents summed out of them as can be."""
    scored: list[Term] = [*variables_of(model, Observed, Factor)]
    terms = dict(zip(scored, bind(model, [x.log_prob for x in scored])))
    best: tuple[dict[Term, Node], list[enumeration.Summed]] = terms, []
    needed: set[Node] = set()  # the values that some map from the cube depends on
    for latent, (prior, _) in reversed(priors.items()):
        (value,) = bind(model, [latent.node])
        if prior.support.is_discrete and value not in needed:
            tried: dict[Term, Node] = {latent: log_prob_inside(prior, value), **terms}
            try:
                best, terms = enumeration.sum_out_all(model, tried, MOST_CHOICES), tried
                continue
            except enumeration.NotSummableError:
                pass
        needed.update(free_variables(nodes_of(prior)))
    return best
