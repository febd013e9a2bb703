"""Default priors in natural units, each of which can be replaced or fixed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.ppl import Model

# A distribution for a parameter that is estimated, or numbers for one that is known.
Prior = dist.Distribution | ArrayLike | Mapping[Any, float]
Priors = Mapping[str, Prior]

DIVISORS = ("latent_period", "infectious_period", "gamma", "half_life", "volatility", "phi_inv")


def log_normal(median: float, log_sd: float) -> dist.Distribution:
    """The log-normal distribution with this median."""
    return dist.LogNormal(math.log(median), log_sd)


def in_group_order(value: Any, groups: Any, what: str) -> Any:
    """A mapping or a pandas Series as a list in the order of the groups. Anything else as it is."""
    if not hasattr(value, "items"):
        return value
    labelled, labels = dict(value.items()), [] if groups is None else groups.tolist()
    if len(value) != len(labels) or labelled.keys() != set(labels):
        raise ValueError(f"{what} has the labels {list(labelled)}, but the groups are {labels}.")
    return [labelled[label] for label in labels]


def declare_parameter(model: Model, name: str, prior: Prior, *, fraction: bool = False) -> Node:
    """A latent for a distribution, and data for numbers, which may differ along `group`.

    It is never negative, and at most 1 if it is a fraction.
    """
    groups = model.coords.get("group")
    prior = in_group_order(prior, groups, f"priors[{name!r}]")
    least, most, shape = _bounds_and_shape(name, prior)
    if shape and (groups is None or shape not in ((1,), (len(groups),))):
        each = "" if groups is None else f", or one for each of the {len(groups)} groups"
        raise ValueError(f"priors[{name!r}] must be over single numbers{each}, not {shape}.")
    if not (least >= 0 and (most <= 1 or not fraction)):
        wanted = "numbers from 0 to 1" if fraction else "positive numbers"
        raise ValueError(
            f"priors[{name!r}] must be over single {wanted}, but reaches from {least:g} to "
            f"{most:g}. Try {'Beta' if fraction else 'LogNormal, Gamma'} or Uniform."
        )
    if least == 0 and not isinstance(prior, dist.Distribution) and name.startswith(DIVISORS):
        raise ValueError(f"priors[{name!r}] must be above 0.")
    dims = "group" if shape else None
    if isinstance(prior, dist.Distribution):
        return model.latent(name, prior, dims=dims)
    value = np.asarray(prior, float)
    return model.data(name, np.resize(value, len(model.coords[dims])) if dims else value, dims=dims)


def _bounds_and_shape(name: str, prior: Prior) -> tuple[float, float, tuple[object, ...]]:
    """The least and the most that a parameter can be, and its shape."""
    if isinstance(prior, dist.Distribution):
        low, high = (None if x is None else pg.known_value(x) for x in prior.support.bounds)
        least = -math.inf if low is None else float(low.min())
        most = math.inf if high is None else float(high.max())
        return least, most, prior.batch_shape + prior.event_shape
    value = np.asarray(prior)
    if value.dtype.kind not in "iuf" or not value.size or not np.isfinite(value).all():
        raise TypeError(f"priors[{name!r}] must be a distribution or a number, not {prior!r}.")
    return float(value.min()), float(value.max()), value.shape
