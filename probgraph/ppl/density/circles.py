"""Coordinates for a circular latent: one in which the density is periodic over its whole range.

The usual map onto an interval puts a wall at the *cut*, where the two bounds meet, and so splits a
mode that lies across it. Each `Chart` here has no wall there, and keeps the value within the
bounds, so it is exact for any density.

Samplers take `in_plane`, where an angle is the direction of a point whose distance r from the
origin is independent of all else. With a flat density of the angle, that of the point is

    logistic((r - R) / w) / (2 pi w^2 softplus(R / w)),

a ring of radius R and unit variance that integrates to 1. So the density stays proper, has each
mode once, and keeps its evidence. A normal ring would make steps that suit the middle of an arc
diverge at its ends, whereas the logistic's force is bounded. A mode whose angle has the deviation s
is round if R = 1 / s, so R is `MIN_RADIUS` plus the point's centring weight, which warm-up chooses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value, substitute
from probgraph.core.graph.types import FLOAT, Type
from probgraph.distributions import Flat, bijectors
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.constraints import entry_constraint, is_box, overlap
from probgraph.ppl.density import periodicity
from probgraph.ppl.density.coordinates import Coordinates
from probgraph.ppl.spec.model_spec import ModelBase, bind, variables_of
from probgraph.ppl.spec.variables import Latent

CIRCULAR = "join_circular_ends"
MIN_RADIUS = 6.0  # a smaller ring is quicker to go round, but steps near the origin diverge
WIDTH = math.sqrt(3) / math.pi
MIN_RADIUS_CHANGE = 2.0  # the factor that is worth a change of coordinates
MAX_COVARIANCE = 10.0


class Circle(NamedTuple):
    """The bounds of a circular latent's entries."""

    low: np.ndarray
    high: np.ndarray

    @property
    def middle(self) -> np.ndarray:
        return (self.low + self.high) / 2

    @property
    def period(self) -> np.ndarray:
        return self.high - self.low

    def wrap(self, x: Node, middle: np.ndarray) -> Node:
        """The same point of the circle, within half a period of `middle`."""
        return x - self.period * pg.rint((x - middle) / self.period)

    def to_radians(self, value: Node) -> Node:
        return (value - self.middle) * (math.tau / self.period)

    def from_radians(self, angle: Node) -> Node:
        return self.middle + angle * (self.period / math.tau)


Chart = Callable[[Coordinates, Circle], Coordinates]


def find_circles(model: ModelBase, terms: Iterable[Node]) -> dict[Latent, Circle]:
    """The latents in which the bound terms, and the bounds of other latents, are periodic."""
    latents = variables_of(model, Latent)
    circles = {x: circle for x in latents if (circle := _range_of(x, model)) is not None}
    if not circles:
        return {}
    bounds = nodes_of([(x.distribution.support, x.restriction) for x in latents])
    graphs = [*terms, *bind(model, bounds)]
    if not periodicity.has_periodic_op(graphs):
        return {}
    return {
        x: circle
        for x, circle in circles.items()
        if periodicity.is_periodic(graphs, bind(model, [x.node])[0], *circle)
    }


def _range_of(latent: Latent, model: ModelBase) -> Circle | None:
    """A latent's bounds, if they are known. A flat one with none may be an unwrapped angle."""
    sets = [x for x in (latent.distribution.support, latent.restriction) if x is not None]
    if not latent.node.type.is_inexact or not math.prod(latent.shape) or not all(map(is_box, sets)):
        return None
    low, high = overlap(entry_constraint(sets[0]).bounds, entry_constraint(sets[-1]).bounds)
    if low is None and high is None and isinstance(latent.distribution, Flat):
        low, high = pg.constant(-math.pi), pg.constant(math.pi)
    if low is None or high is None:
        return None
    ends = [known_value(x) for x in bind(model, [low, high])]
    if any(x is None or not np.isfinite(x).all() for x in ends):
        return None
    return Circle(*(np.asarray(x, float) for x in ends))


def without_wall(block: Coordinates, circle: Circle, chart: Chart) -> Coordinates:
    """A latent's usual coordinates, replaced by the chart's."""
    new = chart(block._replace(frame=[]), circle)
    (converted,) = substitute([new.inverse], {block.value: block.forward})
    return new._replace(
        inverse=pg.where(pg.isnan(block.inverse), math.nan, new.inverse),  # outside the bounds
        typical=[substitute([converted], {block.free: x})[0] for x in block.typical],
    )


def in_plane(block: Coordinates, circle: Circle) -> Coordinates:
    """Coordinates of shape (2, *shape): a point of the plane for each entry."""
    free = placeholder(Type((2, *block.value.shape), FLOAT), block.latent.name)
    angle = circle.to_radians(block.value)
    return block._replace(
        free=free,
        forward=circle.from_radians(pg.arctan2(free[1], free[0])),
        log_det=ring_log_density(free, circle, pg.ones(free.shape)),
        inverse=(MIN_RADIUS + 1) * pg.stack([pg.cos(angle), pg.sin(angle)]),
        frame=[free / _distance(free), pg.ones(())],  # a new centring moves it onto the new ring
    )


def ring_log_density(point: Node, circle: Circle, weights: Node) -> Node:
    """What `in_plane` adds to the log density, given the centring weights of the points."""
    radius = (MIN_RADIUS + weights[0]) / WIDTH
    half = (_distance(point) / WIDTH - radius) / 2
    area = math.tau * WIDTH**2 * pg.softplus(radius)
    return pg.sum(pg.log(circle.period / area) - 2 * pg.logaddexp(half, -half))


def _distance(point: Node) -> Node:
    return pg.sqrt(pg.square(point[0]) + pg.square(point[1]))


def best_weights(points: np.ndarray, gradients: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The centring that makes each angle's draws round, or `weights` if those are about as good.

    An angle's deviation is estimated as a diagonal metric's is, by (Var x / Var gradient)^(1/4).
    The draws have shape (draw, 2, angle), and the weights (2, angle).
    """
    torque = points[:, 0] * gradients[:, 1] - points[:, 1] * gradients[:, 0]
    directions = points / np.linalg.norm(points, axis=1, keepdims=True)
    offsets = directions - directions.mean(axis=0)
    with np.errstate(all="ignore"):
        radius = np.maximum(
            (torque.var(axis=0) / directions.var(axis=0).sum(axis=0)) ** 0.25, MIN_RADIUS
        )
        change = np.abs(np.log(radius / (MIN_RADIUS + weights[0])))
        # This covariance is at most 1 in equilibrium. A chain on its way there needs a small ring.
        covariance = np.linalg.norm((offsets * torque[:, None]).mean(axis=0), axis=0)
    is_known = np.isfinite(change) & (covariance < MAX_COVARIANCE)
    is_worthwhile = np.any(change[is_known] > math.log(MIN_RADIUS_CHANGE))
    return np.where(is_known & is_worthwhile, radius - MIN_RADIUS, weights)


def unrolled(block: Coordinates, circle: Circle) -> Coordinates:
    """The angle on the whole line, where every mode repeats. It suits only an optimiser."""
    return block._replace(
        forward=circle.wrap(circle.from_radians(block.free), circle.middle),
        log_det=pg.sum(pg.broadcast_to(np.log(circle.period / math.tau), block.free.shape)),
        inverse=circle.to_radians(block.value),
    )


def cut_opposite(
    centres: Mapping[str, np.ndarray], block: Coordinates, circle: Circle
) -> Coordinates:
    """The usual coordinates, with the wall moved to the far side of the latent's centre."""
    centre = centres[block.latent.name]
    bijector = bijectors.Interval(centre - circle.period / 2, centre + circle.period / 2)
    value, log_det = bijector.forward_and_log_det(block.free)
    return block._replace(
        forward=circle.wrap(value, circle.middle),
        log_det=pg.sum(log_det),
        inverse=bijector.inverse(circle.wrap(block.value, centre)),
    )
