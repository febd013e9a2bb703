"""Stochastic volatility."""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.models.checks import ArrayLike, Priors, override_priors
from probgraph.ppl import Model


def stochastic_volatility(returns: ArrayLike, *, priors: Priors | None = None) -> Model:
    """Returns whose log variance h is a stationary autoregression (Kim, Shephard and Chib 1998).

        h[0] = mu + sigma shocks[0] / sqrt(1 - phi²)
        h[t] = mu + phi (h[t - 1] - mu) + sigma shocks[t],     shocks[t] ~ N(0, 1)
        returns[t] ~ N(0, volatility[t]²),                     volatility = exp(h / 2)

    To forecast, give `sample_predictive` more labels along `time`.

    Args:
        returns: A series with its mean taken off, in which NaN marks a gap. A pandas index
            becomes the labels along `time`.
        priors: Replacements, by name, for `mu` ~ N(0, 10), `phi` ~ 2 Beta(20, 1.5) - 1 and
            `sigma` ~ HalfNormal(1).
    """
    if np.ndim(returns) != 1 or not len(returns):
        raise ValueError(f"returns must be one series, not of shape {np.shape(returns)}.")
    m = Model(coords={"time": returns.index if hasattr(returns, "iloc") else range(len(returns))})
    defaults = {
        "mu": dist.Normal(0.0, 10.0),
        "phi": dist.TransformedDistribution(dist.Beta(20.0, 1.5), dist.bijectors.Affine(-1.0, 2.0)),
        "sigma": dist.HalfNormal(1.0),
    }
    mu, phi, sigma = (m.latent(*x, shape=()) for x in override_priors(defaults, priors).items())
    # The shocks are the unknowns, since one return says too little of h to centre on it.
    shocks = m.latent("shocks", dist.Normal(0.0, 1.0), dims="time")
    shocks = shocks.at[0].set(shocks[0] / pg.sqrt(1 - phi**2))
    _, deviation = pg.loop(lambda x, shock: (phi * x + shock,) * 2, 0.0, shocks)
    volatility = m.deterministic("volatility", pg.exp((mu + sigma * deviation) / 2), dims="time")
    m.observe("returns", dist.Normal(0.0, volatility), returns, dims="time")
    return m
