"""Maps from the unit interval to the line.

Under normal priors, a likelihood that ties parameters together makes a ridge that is straight in
probit coordinates and curved in the cube. Under uniform priors it is the other way round.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probgraph.imports import importing
from probgraph.inference.nested import geometry

Map = Callable[[np.ndarray], np.ndarray]


class Link(NamedTuple):
    """A map z(u), its inverse, log du/dz as a function of z, and about the variance of z."""

    to_line: Map
    to_cube: Map
    log_slope: Map
    variance: float


def _inside(positions: np.ndarray) -> np.ndarray:
    return np.clip(positions, np.finfo(float).tiny, 1 - 2.0**-53)


def _logit(positions: np.ndarray) -> np.ndarray:
    inside = _inside(positions)
    return np.log(inside / (1 - inside))


def _logistic(z: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-z))


def _probit(positions: np.ndarray) -> np.ndarray:
    with importing:
        from scipy.special import ndtri
    return ndtri(_inside(positions))


def _normal_cdf(z: np.ndarray) -> np.ndarray:
    with importing:
        from scipy.special import ndtr
    return ndtr(z)


LOGIT = Link(_logit, _logistic, lambda z: -np.abs(z) - 2 * np.log(1 + np.exp(-np.abs(z))), 2.5)
PROBIT = Link(_probit, _normal_cdf, lambda z: -(z**2 + math.log(2 * math.pi)) / 2, 1.0)


def probit_gain(positions: np.ndarray) -> float:
    """How much better one Gaussian fits the points in probit coordinates, in nats for each."""
    z = PROBIT.to_line(positions)
    in_probit = geometry.shape_of(z).log_det + PROBIT.log_slope(z).sum(1).mean()
    return geometry.shape_of(positions).log_det - in_probit
