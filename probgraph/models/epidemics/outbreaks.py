"""Deterministic SIR and SEIR models of daily counts of the infectious."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from probgraph import distributions as dist
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.models.compartments import Flow, integrate
from probgraph.ppl import Model

Priors = Mapping[str, dist.Distribution]

# SEIR needs more, since a plausible latent period may be as short as a few hours.
SIR_STEPS, SEIR_STEPS = 8, 16


def sir(
    counts: ArrayLike,
    *,
    population: float,
    priors: Priors | None = None,
    initial_infectious: float = 1,
    steps_per_day: int = SIR_STEPS,
) -> Model:
    """The SIR model of an outbreak in a closed population of size N.

        dS/dt = -beta S I / N,   dI/dt = beta S I / N - gamma I,   dR/dt = gamma I
        counts[t] ~ negative binomial with mean I(t) and variance I + phi_inv I^2

    It also records `r0` = beta / gamma, and each compartment by `day`.

    Args:
        counts: The number who are infectious at t = 1, 2, ... days.
        population: N.
        priors: Replacements, by name, for `beta` ~ N(2, 1) and `gamma` ~ N(0.4, 0.5), both cut
            at zero, and `phi_inv` ~ Exponential(rate 5).
        initial_infectious: I(0). Everyone else is susceptible.
        steps_per_day: Runge-Kutta steps. Rates too fast for them are rejected, which shows as
            divergences.
    """
    outbreak = _Outbreak(counts, population, initial_infectious, steps_per_day)
    defaults = {
        "beta": dist.TruncatedNormal(2.0, 1.0, low=0.0),
        "gamma": dist.TruncatedNormal(0.4, 0.5, low=0.0),
        "phi_inv": dist.Exponential(5.0),
    }
    beta, gamma, phi_inv = outbreak.parameters(defaults, priors)
    outbreak.model.deterministic("r0", beta / gamma)
    flows = [
        Flow("susceptible", "infectious", lambda y: beta / population * y["infectious"]),
        Flow("infectious", "recovered", gamma),
    ]
    return outbreak.observe(flows, phi_inv)


def seir(
    counts: ArrayLike,
    *,
    population: float,
    priors: Priors | None = None,
    initial_infectious: float = 1,
    steps_per_day: int = SEIR_STEPS,
) -> Model:
    """The SEIR model: `sir`, with a latent period between infection and infectiousness.

        dS/dt = -beta S I / N,                     dE/dt = beta S I / N - E / latent_period
        dI/dt = E / latent_period - gamma I,       dR/dt = gamma I

    It also records `beta` = r0 / infectious_period, `gamma` = 1 / infectious_period, and each
    compartment by `day`. The arguments are those of `sir`. The default priors are log-normal
    for `r0` (median 3, log-sd 0.75), `latent_period` (1.5 days, 0.5) and `infectious_period`
    (2.5 days, 0.5), and Exponential(rate 5) for `phi_inv`.
    """
    outbreak = _Outbreak(counts, population, initial_infectious, steps_per_day)
    defaults = {
        "r0": dist.LogNormal(math.log(3.0), 0.75),
        "latent_period": dist.LogNormal(math.log(1.5), 0.5),
        "infectious_period": dist.LogNormal(math.log(2.5), 0.5),
        "phi_inv": dist.Exponential(5.0),
    }
    r0, latent_period, infectious_period, phi_inv = outbreak.parameters(defaults, priors)
    beta = outbreak.model.deterministic("beta", r0 / infectious_period)
    gamma = outbreak.model.deterministic("gamma", 1 / infectious_period)
    flows = [
        Flow("susceptible", "exposed", lambda y: beta / population * y["infectious"]),
        Flow("exposed", "infectious", 1 / latent_period),
        Flow("infectious", "recovered", gamma),
    ]
    return outbreak.observe(flows, phi_inv)


class _Outbreak:
    """What the epidemic models share: checked inputs, replaceable priors, and the likelihood."""

    def __init__(
        self, counts: ArrayLike, population: float, initial_infectious: float, steps_per_day: int
    ) -> None:
        if not (isinstance(population, Real) and 0 < population < math.inf):
            raise ValueError(f"population must be a positive number, not {population!r}.")
        if not (isinstance(initial_infectious, Real) and 0 < initial_infectious <= population):
            raise ValueError(
                f"initial_infectious must be above 0 and at most the population of {population}, "
                f"not {initial_infectious!r}."
            )
        if not (isinstance(steps_per_day, Integral) and steps_per_day >= 1):
            raise ValueError(f"steps_per_day must be a positive integer, not {steps_per_day!r}.")
        self.counts: np.ndarray = _checked_counts(counts, population)
        self.start: dict[str, float] = {
            "susceptible": population - initial_infectious,
            "infectious": initial_infectious,
        }
        self.steps_per_day: int = int(steps_per_day)
        self.model: Model = Model(coords={"day": np.arange(1, len(self.counts) + 1)})

    def parameters(self, defaults: Priors, priors: Priors | None) -> list[Node]:
        """A positive latent for each default, with the user's prior where one is given."""
        chosen = {**defaults, **(priors or {})}
        for name, prior in chosen.items():
            if name not in defaults:
                raise ValueError(f"priors has no {name!r}. The names are {', '.join(defaults)}.")
            _check_prior(name, prior)
        return [self.model.latent(name, prior) for name, prior in chosen.items()]

    def observe(self, flows: Sequence[Flow], phi_inv: Node) -> Model:
        """Finish the model: integrate the flows, and tie the counts to the infectious."""
        initial = {name: self.start.get(name, 0) for flow in flows for name in flow[:2]}
        sizes = integrate(flows, initial, days=len(self.counts), steps_per_day=self.steps_per_day)
        for name, size in sizes.items():
            self.model.deterministic(name, size, dims="day")
        noise = dist.NegativeBinomial2(sizes["infectious"], 1 / phi_inv)
        self.model.observe("counts", noise, self.counts, dims="day")
        return self.model


def _checked_counts(counts: ArrayLike, population: float) -> np.ndarray:
    values = np.asarray(counts)
    if values.ndim != 1 or values.size == 0 or values.dtype.kind not in "iuf":
        raise ValueError(
            f"counts must be one number for each day, not {values.dtype} of shape {values.shape}."
        )
    valid = (values >= 0) & (values <= population) & (values == np.round(values))
    if not valid.all():
        day = int(np.argmin(valid))
        raise ValueError(
            f"counts must be whole numbers from 0 to the population of {population}, "
            f"but day {day + 1} has {values[day]}."
        )
    return values.astype(np.int64)


def _check_prior(name: str, prior: dist.Distribution) -> None:
    if not isinstance(prior, dist.Distribution):
        raise TypeError(f"priors[{name!r}] must be a distribution, not {prior!r}.")
    lower, _ = prior.support.bounds
    least = None if lower is None else known_value(lower)
    if prior.batch_shape or prior.event_shape or least is None or least < 0:
        raise ValueError(
            f"priors[{name!r}] must be over single positive numbers, but this "
            f"{type(prior).__name__} is not. Try LogNormal, Gamma or TruncatedNormal(..., low=0)."
        )
