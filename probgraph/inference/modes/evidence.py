"""What makes the mass of a model's density its evidence: priors that have a mass of 1."""

from __future__ import annotations

import math

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.traversal import evaluate, substitute
from probgraph.ppl import checks
from probgraph.ppl.density.joint import Density
from probgraph.ppl.spec.model_spec import bind, gap_latents, variables_of
from probgraph.ppl.spec.variables import Latent
from probgraph.ppl.unit_cube.proper import proper_prior


def log_prior_mass(density: Density, position: np.ndarray) -> float:
    """The log of the mass that the priors have within each latent's `support=`.

    It is the constant by which their log densities fall short of the normalised ones that nested
    sampling uses, so any `position` of finite density gives it.

    Raises:
        ValueError: A prior is improper, or its mass is unknown or depends on other latents.
    """
    model, total = density.model, pg.zeros(())
    gaps = gap_latents(model)
    for latent in variables_of(model, Latent):
        if latent in gaps:
            continue
        with checks.about(latent.label):
            prior, is_sorted = proper_prior(latent, model)
        if latent.restriction is not None:
            value, written = bind(model, [latent.node, latent.log_prob])
            total += pg.sum(written) - pg.sum(prior.log_prob(value))
            if is_sorted:  # each row has n! orders
                total -= value.size / value.shape[-1] * math.lgamma(value.shape[-1] + 1)
    for summed in density.summed:
        (total,) = substitute(
            [total], {summed.value: summed.draw(pg.full(summed.value.shape, 0.5))}
        )
    return float(evaluate(density.at_position([total]), {density.position: position})[0])
