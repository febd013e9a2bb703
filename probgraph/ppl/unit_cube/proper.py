"""A latent's prior with a mass of exactly 1, as an evidence needs it, or the reason why not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.distributions import Distribution, constraints
from probgraph.distributions.combinators.censored import CensoredLikelihood
from probgraph.distributions.combinators.truncated import log_interval_mass
from probgraph.distributions.constraints import Constraint, entry_constraint, is_box
from probgraph.ppl.spec import restricted
from probgraph.ppl.spec.model_spec import ModelBase, bind_tree
from probgraph.ppl.spec.variables import Latent


class ProperPrior(NamedTuple):
    """A bound distribution, whose draws may then be sorted along their last axis."""

    distribution: Distribution
    is_sorted: bool = False


class _FlatCorrCholesky(dist.LKJCholesky):
    """Uniform in the entries below the diagonal: each row's are uniform in the unit ball."""

    @property
    def _shapes(self) -> Node:
        return pg.ones(self.dimension)


def proper_prior(latent: Latent, model: ModelBase) -> ProperPrior:
    """The prior divided by its mass within the latent's `support=`.

    That mass must be a constant. Dividing by one that depends on other latents would change their
    posterior from the one that the model's density gives.
    """
    prior, support = bind_tree(model, (latent.distribution, latent.restriction))
    found = ProperPrior(prior) if support is None else _restrict(prior, support, latent.shape)
    for part in parts_of(found.distribution):
        if isinstance(part, dist.Flat):
            raise _improper_error()
        if isinstance(part, CensoredLikelihood):
            raise ValueError(f"{type(part).__name__} scores data, and cannot be a prior.")
    return found


def parts_of(distribution: Distribution) -> Iterator[Distribution]:
    """The distribution, and all those that it is built from."""
    yield distribution
    for part in distribution.parameters.values():
        if isinstance(part, Distribution):
            yield from parts_of(part)


def _restrict(prior: Distribution, support: Constraint, shape: tuple[int, ...]) -> ProperPrior:
    while isinstance(prior, dist.Independent):
        prior = prior.base_dist
    support = entry_constraint(support)
    if support == prior.support:
        return ProperPrior(prior)
    if isinstance(prior, dist.Flat):
        return ProperPrior(_uniform_on(support, shape))
    if is_box(support):
        return ProperPrior(_truncate(prior, support))
    if support not in (constraints.ordered_vector, constraints.positive_ordered_vector):
        raise _unknown_mass_error(prior, support, "Give it a prior that lies there by itself.")
    if not restricted.is_sorted_draw(prior, constraints.ordered_vector):
        raise _unknown_mass_error(
            prior,
            support,
            "Give every entry the same continuous prior, or pass the prior through "
            "TransformedDistribution(prior, bijectors.Ordered()).",
        )
    is_positive = support == constraints.positive_ordered_vector
    return ProperPrior(_truncate(prior, constraints.positive) if is_positive else prior, True)


def _uniform_on(support: Constraint, shape: tuple[int, ...]) -> Distribution:
    if support == constraints.simplex:
        return dist.Dirichlet(np.ones(shape[-1]))
    if support == constraints.corr_matrix:
        return dist.LKJ(shape[-1])
    if support == constraints.corr_cholesky:
        return _FlatCorrCholesky(shape[-1])
    low, high = support.bounds
    if not is_box(support) or low is None or high is None:
        raise _improper_error()
    if (width := known_value(high - low)) is None:
        raise _varying_mass_error(dist.Flat(), support, "Uniform")
    if np.isinf(width).any():
        raise _improper_error()
    return dist.Uniform(low, high)


def _truncate(prior: Distribution, support: Constraint) -> Distribution:
    bounds = restricted.closed_bounds(prior, support)
    if restricted.cuts_nothing(bounds, prior.support.bounds):
        return prior
    if prior.event_dim:
        raise _unknown_mass_error(prior, support, "Give it a prior that lies there by itself.")
    if not restricted.has_constant_mass(prior, bounds):
        raise _varying_mass_error(prior, support, "TruncatedDistribution")
    truncated = dist.TruncatedDistribution(prior, *bounds)
    try:
        mass = known_value(log_interval_mass(truncated))
    except NotImplementedError:
        raise _unknown_mass_error(prior, support, "Define its _log_tails.") from None
    if mass is not None and np.isneginf(mass).any():
        raise ValueError(f"Its prior has no mass where it is {support}.")
    return truncated


def _improper_error() -> ValueError:
    return ValueError(
        "Its prior is improper, so the model has no evidence. In place of Flat, give it a proper "
        "prior, or a support= with both bounds."
    )


def _unknown_mass_error(prior: Distribution, support: Constraint, advice: str) -> ValueError:
    return ValueError(
        f"An evidence needs a normalised prior, but the mass that this {type(prior).__name__} has "
        f"where it is {support} is not known exactly. {advice}"
    )


def _varying_mass_error(prior: Distribution, support: Constraint, family: str) -> ValueError:
    return ValueError(
        f"An evidence needs a normalised prior, but the mass that this {type(prior).__name__} has "
        f"where it is {support} depends on other latents. In place of support=, use {family}, "
        "which is normalised at each value of theirs."
    )
