"""The free coordinates of a latent: real numbers that map onto its support.

A latent z whose scale s is itself unknown is partly centred (Gorinova, Moore and Hoffman 2020).
With its location m, it is sampled as y, where

    z = m + s^(1 - c) (y - c m),   with a c from 0 to 1 for each entry.

With c = 1, y is z, which suits entries that the data pin down. With c = 0 it is (z - m) / s,
which suits those that follow their prior, and removes the funnel.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, known_value
from probgraph.core.graph.types import FLOAT, ShapeError, Type
from probgraph.core.rewrites.phases import optimise
from probgraph.distributions import LogNormal, bijectors, constraints
from probgraph.distributions.base.distribution import typical_range
from probgraph.distributions.bijectors import Bijector, biject_to
from probgraph.distributions.combinators.mixture import component_middles
from probgraph.distributions.constraints import Constraint, Interval, overlap
from probgraph.distributions.continuous.location_scale import LocationScale
from probgraph.ppl import checks
from probgraph.ppl.spec.model_spec import ModelBase, bind
from probgraph.ppl.spec.variables import Latent

CENTRING_GRID = np.linspace(0, 1, 11)
# The centring changes if log(Var(y) Var(gradient)) falls this much on average, or at any entry.
MIN_MEAN_GAIN, MIN_ENTRY_GAIN = 0.1, 1.0


class Coordinates(NamedTuple):
    """One latent's change of variables, as bound graphs that may use earlier latents' values.

    Attributes:
        value: The leaf that stands for the latent.
        free: The leaf that stands for its coordinates.
        forward: The value, given `free`.
        log_det: The sum of log |det d value / d free|, given `free`.
        inverse: The coordinates, given `value`.
        typical: The coordinates of the two ends of the prior's bulk, if it has one.
        landmarks: Those of the middle of each component, if the prior is a mixture.
        frame: The location and the scale of the coordinates, if their prior has them.
    """

    latent: Latent
    value: Node
    free: Node
    forward: Node
    log_det: Node
    inverse: Node
    typical: list[Node]
    landmarks: list[Node]
    frame: list[Node]


def coordinates_of(latent: Latent, model: ModelBase) -> Coordinates:
    """The map from unconstrained numbers onto a continuous latent's support."""
    with checks.about(latent.label):
        bijector = _bijector(latent.distribution.support, latent.restriction)
        free = placeholder(Type(bijector.inverse_shape(latent.shape), FLOAT), latent.name)
        forward, log_det = bijector.forward_and_log_det(free)
        ends = typical_range(latent.distribution) or ()
        points = [*ends, *component_middles(latent.distribution)]
        typical = [bijector.inverse(pg.broadcast_to(x, latent.shape)) for x in points]
        graphs = [latent.node, forward, pg.sum(log_det), bijector.inverse(latent.node), *typical]
        value, forward, log_det, inverse, *typical = bind(model, graphs, keep=[free])
        if not all(x.type.is_inexact for x in free_variables([forward])):
            raise ValueError("Its bounds cannot depend on a discrete latent.")
        if not all(x.type.is_inexact for x in free_variables(typical)):
            typical = []  # a discrete latent has no start to go by
        if forward.shape != latent.shape:
            raise ShapeError(f"Its bounds have shape {forward.shape}, but it has {latent.shape}.")
    frame = bind(model, _location_and_scale(latent)) if latent.restriction is None else []
    typical = optimise(typical)
    typical, landmarks = typical[: len(ends)], typical[len(ends) :]
    return Coordinates(latent, value, free, forward, log_det, inverse, typical, landmarks, frame)


def flatten(leaves: Sequence[Node], name: str) -> tuple[Node, dict[Node, Node]]:
    """A vector that holds all the leaves, and each of them as a part of it."""
    vector = placeholder(Type((sum(leaf.size for leaf in leaves),), FLOAT), name)
    return vector, unflatten(vector, leaves)


def unflatten(vector: Node, leaves: Sequence[Node]) -> dict[Node, Node]:
    """For each leaf, its part of a vector that holds them all in order."""
    ends = [0, *itertools.accumulate(leaf.size for leaf in leaves)]
    spans = itertools.starmap(slice, itertools.pairwise(ends))
    return {leaf: pg.reshape(vector[span], leaf.shape) for leaf, span in zip(leaves, spans)}


def _bijector(support: Constraint, restriction: Constraint | None) -> Bijector:
    """A map onto the values that are in both sets.

    If there is none at hand, it is onto the restriction, and the density rules out the rest.
    """
    if restriction is None:
        return biject_to(support)
    if isinstance(support, Interval) and isinstance(restriction, Interval):
        return biject_to(constraints.interval(*overlap(support.bounds, restriction.bounds)))
    if restriction is constraints.positive_ordered_vector and isinstance(support, Interval):
        support = constraints.interval(*overlap(support.bounds, constraints.positive.bounds))
        restriction = constraints.ordered_vector
    if restriction is constraints.ordered_vector and isinstance(support, Interval):
        return _ordered_within(*support.bounds)
    if support.event_dim > restriction.event_dim and not isinstance(
        support, constraints.Independent
    ):
        raise NotImplementedError(f"There is no map onto {support} in which each is {restriction}.")
    return biject_to(restriction)


def _ordered_within(lower: Node | None, upper: Node | None) -> Bijector:
    """An increasing map of an ordered vector is ordered, if every entry has the same bounds."""
    bounds = [bound for bound in (lower, upper) if bound is not None]
    if not bounds or any(bound.ndim for bound in bounds):
        return bijectors.Ordered()
    if upper is None and lower is not None and known_value(lower) == 0:
        return bijectors.PositiveOrdered()
    return bijectors.Chain([bijectors.Ordered(), bijectors.Interval(lower, upper)])


def _location_and_scale(latent: Latent) -> Sequence[Node]:
    """The location and scale of a latent's free coordinates, if their prior has them."""
    distribution = latent.distribution
    if isinstance(distribution, LocationScale | LogNormal):
        return distribution.loc, distribution.scale
    return ()


def deviation(y: Node, c: Node, location: Node, scale: Node) -> tuple[Node, Node]:
    """z - m, and the log Jacobian of z in y."""
    log_stretch = (1 - c) * pg.log(scale)
    return pg.exp(log_stretch) * (y - c * location), pg.sum(log_stretch)


def recentre(
    y: np.ndarray,
    old: np.ndarray,
    new: np.ndarray | float,
    location: np.ndarray,
    log_scale: np.ndarray,
) -> np.ndarray:
    """The coordinates of the same points under another centring."""
    return new * location + np.exp((new - old) * log_scale) * (y - old * location)


def best_centring(
    y: np.ndarray, gradient: np.ndarray, c: np.ndarray, location: np.ndarray, log_scale: np.ndarray
) -> np.ndarray | None:
    """The centring that makes each column of some draws most Gaussian, unless c is about as good.

    Var(y) Var(gradient) is at least 1, and is 1 only for a normal that is independent of the other
    coordinates. Both follow for any c from the draws at hand, with no new likelihood calls.
    """

    def loss(new: np.ndarray | float) -> np.ndarray:
        variance = recentre(y, c, new, location, log_scale).var(axis=0)
        gradient_variance = (np.exp((c - new) * log_scale) * gradient).var(axis=0)
        return np.nan_to_num(np.log(variance * gradient_variance), nan=np.inf, neginf=np.inf)

    with np.errstate(all="ignore"):
        losses = np.array([loss(choice) for choice in CENTRING_GRID])
        gains = loss(c) - losses.min(axis=0)
    gains = np.where(gains > 0, gains, 0)
    if gains.mean() < MIN_MEAN_GAIN and gains.max() < MIN_ENTRY_GAIN:
        return None
    return np.where(gains > 0, CENTRING_GRID[losses.argmin(axis=0)], c)
