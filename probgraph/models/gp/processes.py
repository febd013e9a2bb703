"""Latent Gaussian processes, each a linear function of standard normal coefficients."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.core.runtime.arguments import require_count
from probgraph.models.checks import ArrayLike
from probgraph.models.gp.basis import Basis, leaves
from probgraph.models.gp.kernels import Kernel, Matern, as_inputs
from probgraph.ppl import Model

JITTER = 1e-8  # of the mean variance, which keeps a smooth kernel's matrix positive definite
DOMAIN_WIDTH = 1.2  # by default, as a multiple of the range of the fitted inputs


def exact(
    model: Model, name: str, kernel: Kernel, x: ArrayLike, *, dims: str | None = None
) -> Node:
    """Declare a process with mean zero, and return its values at `x`. A gradient costs n³.

        f = cholesky(kernel(x)) z,      z ~ N(0, I)

    Args:
        model: The model, which gains the deterministic `name` and the latent `{name}_z`.
        name: The name of f.
        kernel: Its covariance function, whose parameters may be latents.
        x: The inputs, of shape (n,) or (n, d). Declare them with `Model.data` to predict at others.
        dims: The dimension of the rows.
    """
    covariance = kernel(x)
    count = covariance.shape[0]
    jitter = JITTER * pg.mean(pg.diagonal(covariance)) * pg.eye(count)
    z = model.latent(f"{name}_z", dist.Normal(0, 1), shape=count, dims=dims)
    return model.deterministic(name, pg.linalg.cholesky(covariance + jitter) @ z, dims=dims)


def hilbert(
    model: Model,
    name: str,
    kernel: Kernel,
    x: ArrayLike,
    *,
    basis: int | Sequence[int] | None = None,
    boundary: float | Sequence[float] = 2.0,
    harmonics: int | Sequence[int] = 10,
    domain: tuple[ArrayLike, ArrayLike] | None = None,
    dims: str | None = None,
) -> Node:
    """Declare a process as `exact` does, but in m basis functions. A gradient costs n m.

    This is the Hilbert-space approximation of Solin and Särkkä (2020). If the fitted length scales
    call for other settings, `sample` warns and gives them. A setting may differ between columns.

    Args:
        model: The model, which gains the deterministic `name` and the latent `{name}_z`.
        name: The name of the process.
        kernel: Sums and products of any kernels but `White` and `RationalQuadratic`.
        x: The inputs, of shape (n,) or (n, d).
        basis: The number of sines along a column, which short lengths need more of. The default is
            60, or 20 if a kernel reads two columns, or 8 if it reads more.
        boundary: The width of the box that the sines span, over that of the domain. Long lengths
            need a wider one.
        harmonics: The number of multiples of a periodic kernel's frequency.
        domain: The least and the greatest input, of the fit and of any prediction. The default is
            the range of the fitted inputs, and a tenth of it more at each end.
        dims: The dimension of the rows.
    """
    x = as_inputs(x)
    columns = np.arange(int(x.shape[1]))
    boxed = [k.select(columns) for k in leaves(kernel) if isinstance(k, Matern)]
    if basis is None:
        basis = {1: 60, 2: 20}.get(max(map(len, boxed), default=1), 8)
    widths = _for_each("boundary", boundary, len(columns)).astype(float)
    if not np.all((widths > 1) & np.isfinite(widths)):
        raise ValueError(f"boundary must be above 1, not {boundary!r}.")
    sines, orders = (
        _counts("basis", basis, len(columns)),
        _counts("harmonics", harmonics, len(columns)),
    )
    if domain is None:
        low, high = x.min(0), x.max(0)
        centre, radius = (low + high) / 2, DOMAIN_WIDTH * (high - low) / 2
    elif len(domain) == 2:
        low, high = (pg.asarray(_for_each("domain", end, len(columns)), float) for end in domain)
        centre, radius = (low + high) / 2, (high - low) / 2
    else:
        raise ValueError(f"domain must be the least and the greatest input, not {domain!r}.")
    for i in sorted({int(i) for each in boxed for i in each}):
        x = _within_domain(name, x, i, centre[i], radius[i])

    settings = Basis(centre, radius, widths, sines, orders)
    functions, weights = settings.expand(kernel, x)
    z = model.latent(f"{name}_z", dist.Normal(0, 1), shape=weights.shape)
    process = model.deterministic(name, functions @ (weights * z), dims=dims)
    model.check(settings.needs(kernel), functools.partial(settings.judge, name))
    return process


def _within_domain(name: str, x: Node, column: int, centre: Node, radius: Node) -> Node:
    """`x`, provided that a column lies where the basis holds. Towards the walls it fails."""
    x = pg.require(x, radius > 0, f"the domain of {name!r} has no width in column {column}")
    distance = pg.abs(x[:, column] - centre)
    message = (
        f"an input of {name!r} lies beyond the domain of its basis, from {{:.6g}} to {{:.6g}} in "
        f"column {column}. Fit it with a domain= that covers every input to predict at"
    )
    slack = 1e-12 * (radius + pg.abs(centre))  # for the rounding at the ends
    return pg.require(
        x, pg.all(distance <= radius + slack), message, centre - radius, centre + radius
    )


def _for_each(name: str, value: ArrayLike, columns: int) -> np.ndarray:
    if np.shape(value) not in [(), (columns,)]:
        raise ValueError(
            f"{name} takes one number or one for each of {columns} columns: {value!r}."
        )
    return np.broadcast_to(value, columns)


def _counts(name: str, value: ArrayLike, columns: int) -> np.ndarray:
    for count in (counts := _for_each(name, value, columns)).tolist():
        require_count(name, count)
    return counts
