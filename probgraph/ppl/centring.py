"""Partial centring of latents whose scale is itself unknown (Gorinova, Moore and Hoffman 2020).

A latent z with location m and scale s is sampled as y, where

    z = m + s^(1 - c) (y - c m),   with a c from 0 to 1 for each entry.

With c = 1, y is z, which suits entries that the data pin down. With c = 0 it is (z - m) / s,
which suits those that follow their prior, and removes the funnel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.distributions import Distribution, LogNormal
from probgraph.distributions.continuous.location_scale import LocationScale

CHOICES = np.linspace(0, 1, 11)
# A change is made if the log of Var(y) Var(gradient) falls this much: on average, or anywhere.
MEAN_GAIN, LARGEST_GAIN = 0.1, 1.0


def location_and_scale(distribution: Distribution) -> Sequence[Node]:
    """Those of the distribution's free coordinates, if they form a location-scale family."""
    is_family = isinstance(distribution, LocationScale | LogNormal)
    return (distribution.loc, distribution.scale) if is_family else ()  # type: ignore[attr-defined]


def deviation(y: Node, c: Node, location: Node, scale: Node) -> tuple[Node, Node]:
    """z - m, and the log Jacobian of z in y."""
    log_stretch = (1 - c) * pg.log(scale)
    return pg.exp(log_stretch) * (y - c * location), pg.sum(log_stretch)


def recentred(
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
        spread = recentred(y, c, new, location, log_scale).var(axis=0)
        pull = (np.exp((c - new) * log_scale) * gradient).var(axis=0)
        return np.nan_to_num(np.log(spread * pull), nan=np.inf, neginf=np.inf)

    with np.errstate(all="ignore"):
        losses = np.array([loss(choice) for choice in CHOICES])
        gains = loss(c) - losses.min(axis=0)
    gains = np.where(gains > 0, gains, 0)
    if gains.mean() < MEAN_GAIN and gains.max() < LARGEST_GAIN:
        return None
    return np.where(gains > 0, CHOICES[losses.argmin(axis=0)], c)
