"""The ICAR, CAR and BYM2 priors, each of which declares an effect for every area of a map."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.checks import ArrayLike, as_scalar
from probgraph.models.spatial.fields import IntrinsicField, ProperField
from probgraph.models.spatial.neighbours import Neighbours, in_order
from probgraph.ppl import Model

Prior = dist.Distribution | ArrayLike  # or else a fixed value, or a node of the model


def icar(
    model: Model,
    name: str,
    neighbours: Any,
    *,
    sigma: Prior = None,
    scaled: bool = True,
    dims: str = "area",
) -> Node:
    """Declare an intrinsic conditional autoregression (Besag, York and Mollié 1991).

    Given the rest, an area is normal about the mean of its neighbours. The effects sum to zero in
    each connected component of the map, and an island's is N(0, sigma²).

    Args:
        model: The model, which gains `name`, `{name}_sigma`, and the field `{name}_raw`.
        name: The name of the effect.
        neighbours: A `Neighbours`, or anything from which one is made.
        sigma: A prior, a number or a node. The default is HalfNormal(1).
        scaled: Whether sigma is an area's typical standard deviation, on any map. If not, it is
            that of an area given its one neighbour, as in Stan and PyMC.
        dims: The dimension of the areas. If it and the map have labels, they are matched.
    """
    field = IntrinsicField(_weights(model, name, neighbours, dims), scaled)
    sigma = _parameter(model, f"{name}_sigma", sigma, dist.HalfNormal(1), 0, np.inf)
    phi = field.centre(model.latent(f"{name}_raw", field, dims=dims))
    return model.deterministic(name, sigma * phi, dims=dims)


def bym2(
    model: Model,
    name: str,
    neighbours: Any,
    *,
    sigma: Prior = None,
    rho: Prior = None,
    dims: str = "area",
) -> Node:
    """Declare an effect that is partly spatial and partly each area's own (Riebler et al. 2016).

        effect = sigma (√rho phi + √(1 - rho) theta),    phi ~ scaled ICAR,    theta ~ N(0, I)

    Args:
        model: The model, which gains `name`, `{name}_sigma`, `{name}_rho`, the spatial part
            `{name}_spatial`, and the latents `{name}_raw` and `{name}_theta`.
        name: The name of the effect.
        neighbours: A `Neighbours`, or anything from which one is made.
        sigma: The standard deviation: a prior, a number or a node. HalfNormal(1) by default.
        rho: The spatial share of the variance, likewise. Beta(½, ½) by default.
        dims: The dimension of the areas. If it and the map have labels, they are matched.
    """
    field = IntrinsicField(_weights(model, name, neighbours, dims))
    sigma = _parameter(model, f"{name}_sigma", sigma, dist.HalfNormal(1), 0, np.inf)
    rho = _parameter(model, f"{name}_rho", rho, dist.Beta(0.5, 0.5), 0, 1)
    phi = field.centre(model.latent(f"{name}_raw", field, dims=dims))
    theta = model.latent(f"{name}_theta", dist.Normal(0, 1), dims=dims)
    spatial = model.deterministic(f"{name}_spatial", sigma * pg.sqrt(rho) * phi, dims=dims)
    return model.deterministic(name, spatial + sigma * pg.sqrt(1 - rho) * theta, dims=dims)


def car(
    model: Model,
    name: str,
    neighbours: Any,
    *,
    sigma: Prior = None,
    rho: Prior = None,
    dims: str = "area",
) -> Node:
    """Declare a proper conditional autoregression (Besag 1974).

        effect ~ N(0, sigma² (D - rho W)⁻¹)

    W holds the weights of neighbours, and the diagonal D their sums. An island's is N(0, sigma²).

    Args:
        model: The model, which gains `name`, `{name}_sigma`, `{name}_rho` and `{name}_raw`.
        name: The name of the effect.
        neighbours: A `Neighbours`, or anything from which one is made.
        sigma: The standard deviation of an area given its one neighbour: a prior, a number or a
            node. HalfNormal(1) by default.
        rho: The dependence, between -1 and 1, likewise. Uniform(0, 1) by default.
        dims: The dimension of the areas. If it and the map have labels, they are matched.
    """
    weights = _weights(model, name, neighbours, dims)
    sigma = _parameter(model, f"{name}_sigma", sigma, dist.HalfNormal(1), 0, np.inf)
    rho = _parameter(model, f"{name}_rho", rho, dist.Uniform(0, 1), -1, 1)
    rho = pg.require(rho, pg.abs(rho) < 1, "a CAR needs -1 < rho < 1. For rho = 1, use icar")
    raw = model.latent(f"{name}_raw", ProperField(weights, rho), dims=dims)
    return model.deterministic(name, sigma * raw, dims=dims)


def _weights(model: Model, name: str, neighbours: Any, dim: str) -> sparse.csr_array:
    """The weights in the order of a dimension, which gets the map's labels if it is new."""
    found = neighbours if isinstance(neighbours, Neighbours) else Neighbours(neighbours)
    if dim in model.coords:
        return in_order(found, model.coords[dim], dim).matrix
    if found.areas is not None:
        counts = pd.Series(np.diff(found.matrix.indptr), found.areas.rename(dim))
        model.data(f"{name}_neighbours", counts, dims=dim)
    return found.matrix


def _parameter(
    model: Model, name: str, value: Prior, default: dist.Distribution, low: float, high: float
) -> Node:
    """A scalar from `low` to `high`, which is a new latent if it was given a prior."""
    value = default if value is None else value
    x = as_scalar(
        model.latent(name, value) if isinstance(value, dist.Distribution) else value, name
    )
    return pg.require(
        x, (x >= low) & (x <= high), f"the value of {name} must be from {low} to {high}"
    )
