"""Counts drawn by NumPy, for the report and the fit's picture.

XLA takes about as long to compile a sampler of counts as all the rest of a report takes. So the
graph computes only the distribution's parameters, and NumPy draws from it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph import models
from probgraph.core.graph.node import Node
from probgraph.inference.results import inference_data
from probgraph.models import Epidemic


class Sampler(NamedTuple):
    """A distribution's parameters as graphs, and `draw(rng, *their values)`."""

    parameters: Callable[[Any], list[Node]]
    draw: Callable[..., np.ndarray]


def negative_binomial(rng: np.random.Generator, mean: Any, concentration: Any) -> np.ndarray:
    """A gamma mixture of Poissons."""
    return np.asarray(rng.poisson(rng.gamma(concentration, mean / concentration)))


def _trials(d: Any) -> list[Node]:
    return [d.total_count.astype("int64"), d.probs if d.logits is None else pg.sigmoid(d.logits)]


# By exact type, since a subclass may draw in another way.
SAMPLERS: dict[type, Sampler] = {
    dist.Poisson: Sampler(lambda d: [d.rate], np.random.Generator.poisson),
    dist.Binomial: Sampler(_trials, np.random.Generator.binomial),
    dist.NegativeBinomial2: Sampler(lambda d: [d.mean, d.concentration], negative_binomial),
}


def replicate_counts(model: Epidemic, idata: Any, seed: int) -> models.Forecast:
    """Like `models.forecast(model, idata, 0)`, but from the means that the posterior holds."""
    if any(isinstance(series.counts, models.Tally) for series in model.series):
        return models.forecast(model, idata, 0, seed=seed)
    drawn, rng = inference_data.group_arrays(idata, "posterior"), np.random.default_rng(seed)
    known = inference_data.group_arrays(idata, "constant_data") | drawn
    for series in model.series:
        mean = drawn[series.variable_name("expected")]
        if series.counts.noise == "poisson":
            counts = rng.poisson(mean.to_numpy())
        else:
            phi_inv = known[series.variable_name("phi_inv")].broadcast_like(mean).to_numpy()
            counts = negative_binomial(rng, mean.to_numpy(), 1 / phi_inv)
        drawn[series.name] = mean.copy(data=counts)
    dims = {name: [str(dim) for dim in x.dims[2:]] for name, x in drawn.items()}
    found = inference_data.to_arviz({"posterior_predictive": drawn}, dims=dims, coords=model.coords)
    return models.Forecast(model, 0, found)
