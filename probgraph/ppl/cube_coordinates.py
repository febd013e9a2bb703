"""A latent's coordinates in the unit cube."""

from __future__ import annotations

import math
from typing import NamedTuple

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph import substitute
from probgraph.core.node import Node
from probgraph.distributions import Distribution
from probgraph.distributions.base.atoms import has_atoms
from probgraph.distributions.base.bounds import is_box
from probgraph.distributions.base.distribution import log_prob_inside
from probgraph.distributions.unit_cube import Cube, from_cube, ordered_from_cube
from probgraph.ppl.coordinates import Coordinates, coordinates_of, flat
from probgraph.ppl.cube_faults import invalid_prior
from probgraph.ppl.ledger import bind
from probgraph.ppl.model import Model
from probgraph.ppl.proper import Proper
from probgraph.ppl.variables import Latent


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


def exact_or_by_reference(latent: Latent, model: Model, prior: Proper) -> CubeMap:
    """The map that gives the prior itself if there is one, and otherwise `by_reference`."""
    cube, distribution = Cube(), prior.distribution
    shape = latent.shape[: len(latent.shape) - distribution.event_dim]
    try:
        value = (ordered_from_cube if prior.is_sorted else from_cube)(distribution, cube, shape)
    except NotImplementedError as error:
        if prior.is_sorted or has_atoms(distribution.support):
            raise ValueError(f"Its prior has no map from the unit cube. {error}") from None
        return by_reference(latent, model, distribution)
    return _joined(latent, model, cube, value, invalid_prior(distribution))


def by_reference(latent: Latent, model: Model, prior: Distribution | None) -> CubeMap:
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
        return _joined(latent, model, cube, value, ratio)

    block = coordinates_of(latent, model)
    reference = _wide_around(block)
    free = from_cube(reference, cube, block.free.shape)
    value, log_det = substitute([block.forward, block.log_det], {block.free: free})
    log_prior = (dist.Flat() if prior is None else prior).log_prob(value)
    # Far out in the reference's tails the value rounds to an end of its range, or overflows.
    log_prior = pg.where(pg.isfinite(log_prior), log_prior, -math.inf)
    log_reference = log_prob_inside(reference, free)
    ratio = pg.sum(log_prior) + log_det - pg.sum(log_reference)
    if prior is None or prior.event_dim:
        return _joined(latent, model, cube, value, ratio)
    (slopes,) = substitute([pg.grad(pg.sum(block.forward), block.free)], {block.free: free})
    ratios = pg.where(log_prior > -math.inf, log_prior + pg.log(pg.abs(slopes)), -math.inf)
    return _joined(latent, model, cube, value, ratio, ratios - log_reference)


def _wide_around(block: Coordinates) -> dist.Cauchy:
    """A distribution of the free coordinates, with heavy tails and the prior's bulk if known."""
    if not block.typical:
        return dist.Cauchy()
    low, high = block.typical
    is_known = pg.isfinite(high - low) & (low != high)
    middle, reach = (low + high) / 2, pg.abs(high - low) / 2
    return dist.Cauchy(pg.where(is_known, middle, 0.0), pg.where(is_known, reach, 1.0))


def _joined(
    latent: Latent, model: Model, cube: Cube, value: Node, ratio: Node, ratios: Node | None = None
) -> CubeMap:
    """The map on one flat vector of coordinates."""
    (leaf,), used = bind(model, [latent.node]), cube.used_by([value])
    free, pieces = flat(list(used), latent.name)
    value = pg.astype(pg.broadcast_to(value, latent.shape), leaf.dtype)
    value, ratio = substitute([value, ratio], pieces)
    no_inverse = pg.full(free.shape, math.nan)
    return CubeMap(
        Coordinates(latent, leaf, free, value, ratio, no_inverse, [], []),
        [is_periodic for x, is_periodic in used.items() for _ in range(x.size)],
        None if ratios is None else substitute([ratios], pieces)[0],
    )
