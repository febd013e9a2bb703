"""An epidemic's fitted days with new noise, for a picture that should not wait for a compiler."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph import models
from probgraph.experiments.host_draws import negative_binomial
from probgraph.inference.results import inference_data
from probgraph.models.epidemics.model import Epidemic


def replay(model: Epidemic, idata: Any, seed: int) -> models.Forecast:
    """What `models.forecast(model, idata, 0)` gives, from the means that the posterior holds."""
    if any(isinstance(series.counts, models.Tally) for series in model.series):
        return models.forecast(model, idata, 0, seed=seed)
    drawn, rng = inference_data.group_arrays(idata, "posterior"), np.random.default_rng(seed)
    known = inference_data.group_arrays(idata, "constant_data") | drawn
    for series in model.series:
        mean = drawn[series.own("expected")]
        if series.counts.noise == "poisson":
            counts = rng.poisson(mean.to_numpy())
        else:
            phi_inv = known[series.own("phi_inv")].broadcast_like(mean).to_numpy()
            counts = negative_binomial(rng, mean.to_numpy(), 1 / phi_inv)
        drawn[series.name] = mean.copy(data=counts)
    dims = {name: [str(dim) for dim in x.dims[2:]] for name, x in drawn.items()}
    found = inference_data.to_arviz({"posterior_predictive": drawn}, dims=dims, coords=model.coords)
    return models.Forecast(model, 0, found)
