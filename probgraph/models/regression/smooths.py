"""Penalised smooths as Gaussian effects (Wood 2017, Generalized Additive Models, 5.5 and 5.8).

A thin plate spline is a linear part plus f(x) = Σ δ[j] η(|x - knot[j]|), for δ orthogonal to linear
functions of the knots. η(r) is r³ in one dimension and r² log r in two. Its penalty, the integral
of the squared second derivatives, is δ' η(knots) δ. The basis here makes that a sum of squares.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.regression.design import Design
from probgraph.models.regression.syntax import Expr
from probgraph.models.regression.tables import Limits

KNOTS_PER_VARIABLE, MAX_KNOTS = 20, 500
MARGIN = 0.25  # how far a smooth reaches beyond its data, as a share of their range


def smooth_basis(design: Design, variables: Sequence[Expr], options: dict[str, Expr]) -> Node:
    """The penalised part of a smooth: a basis whose squares sum to 1 in the average row."""
    count = KNOTS_PER_VARIABLE * len(variables)
    count = options["k"].count(3, MAX_KNOTS) if "k" in options else count
    design.require_room(count)
    if len(variables) > 1 and options.keys() & {"period", "lower", "upper"}:
        raise ValueError("period, lower and upper are for a smooth of one variable.")
    if "period" in options:
        return _cyclic(design.number(variables[0]), options["period"].literal(), count)
    z, low, high = zip(*(_within_limits(design, x, options) for x in variables))
    x = design.value(points := pg.stack(z, 1))
    knots = np.concatenate([_inner_knots(x, count), _outer_knots(x, low, high)])
    kernel = design.value(_radial(pg.asarray(knots), knots))

    free = np.linalg.qr(_linear(knots), "complete")[0][:, x.shape[1] + 1 :]
    penalties, directions = np.linalg.eigh(free.T @ kernel @ free)
    is_kept = penalties > 1e-13 * penalties[-1]  # the rest are lost in rounding
    weights = free @ directions[:, is_kept] / np.sqrt(penalties[is_kept])
    values = design.value(radial := _radial(points, knots)) @ weights
    trend = np.linalg.lstsq(_linear(x), values, rcond=None)[0]
    values -= _linear(x) @ trend
    rotation = _principal_axes(values, kernel @ weights - _linear(knots) @ trend)
    rotation /= np.sqrt(np.sum(values**2) / len(x))
    return radial @ (weights @ rotation) - trend[0] @ rotation - points @ (trend[1:] @ rotation)


def _cyclic(x: Node, period: float, count: int) -> Node:
    """Harmonics, whose scales fall as 1 / frequency² under the same penalty."""
    if isinstance(period, str) or not period > 0:
        raise ValueError(f"The period must be a positive number, not {period!r}.")
    harmonics = np.arange(1.0, count // 2 + 1)
    angles, scales = x[:, None] * (2 * np.pi * harmonics / period), harmonics**-2
    scales /= np.linalg.norm(scales)
    return pg.concatenate([pg.sin(angles) * scales, pg.cos(angles) * scales], 1)


def _within_limits(
    design: Design, expr: Expr, options: dict[str, Expr]
) -> tuple[Node, float, float]:
    """A standardised variable, and the limits of the smooth on that scale."""
    z, mean, sd = design.standardised(expr)
    x = design.value(node := design.number(expr))
    if len(np.unique(x)) < 3:
        raise ValueError(f"A smooth needs 3 or more distinct values of {expr}.")
    low, high = x.min() - MARGIN * np.ptp(x), x.max() + MARGIN * np.ptp(x)
    low = min(low, options["lower"].literal()) if "lower" in options else low
    high = max(high, options["upper"].literal()) if "upper" in options else high
    problem = f"{expr} is beyond the reach of its smooth, {low:g} to {high:g},"
    remedy = f"To go further, fit s({expr}, lower=..., upper=...)."
    design.limit(Limits(node, low, high, problem, remedy))
    return z, (low - mean) / sd, (high - mean) / sd


def _inner_knots(x: np.ndarray, count: int) -> np.ndarray:
    """Quantiles of the distinct values. In a plane, each is the farthest from those before."""
    points = np.unique(x, axis=0)
    if len(points) <= count:
        return points
    if x.shape[1] == 1:
        return np.quantile(points, np.linspace(0, 1, count), axis=0)
    chosen, distance = [0], np.full(len(points), np.inf)
    while len(chosen) < count:
        distance = np.minimum(distance, np.sum((points - points[chosen[-1]]) ** 2, 1).round(9))
        chosen.append(int(distance.argmax()))
    return points[chosen]


def _outer_knots(x: np.ndarray, low: Sequence[float], high: Sequence[float]) -> np.ndarray:
    """Knots beyond the data. Without them the smooth would go on as a line, too sure of itself."""
    sides = np.array([s for s in itertools.product((-1, 0, 1), repeat=x.shape[1]) if any(s)])
    edge = np.choose(sides + 1, [x.min(0), x.mean(0), x.max(0)])
    limit = np.choose(sides + 1, [np.array(low), x.mean(0), np.array(high)])
    return np.concatenate([(edge + limit) / 2, limit])


def _radial(points: Node, knots: np.ndarray) -> Node:
    if knots.shape[1] == 1:
        return pg.abs(points[:, 0][:, None] - knots[:, 0]) ** 3
    squares = pg.sum((points[:, None, :] - knots) ** 2, 2)
    return squares * pg.log(squares + 1e-300)


def _linear(x: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(x)), x])


def _principal_axes(on_rows: np.ndarray, on_knots: np.ndarray) -> np.ndarray:
    """The rotation that makes the basis orthogonal over the rows, which helps a sampler.

    A stored fit needs the same basis on every machine, so the values at the knots, unevenly
    weighted, settle the ties and the signs that would be left to rounding.
    """
    on_knots = on_knots * np.sqrt(np.arange(2.0, len(on_knots) + 2))[:, None]
    axes = np.linalg.svd(np.concatenate([on_rows, 1e-3 * on_knots]), full_matrices=False)[2].T
    return axes * np.where((on_knots @ axes).sum(0) < 0, -1, 1)
