"""Small posteriors whose moments are known exactly, and a way to stop a vectorized run."""

import itertools
import warnings

import numpy as np
from scipy import integrate, special, stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments, moments, scalars
from probgraph import distributions as dist
from probgraph.inference.mcmc.backends.vectorized import VectorizedBuffer, VectorizedChains

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
DOSES = np.linspace(-2, 2, 203)  # no count of devices divides it
DEATHS = np.random.default_rng(0).random(len(DOSES)) < special.expit(0.5 + DOSES)
SIZES = np.random.default_rng(0).normal(5 * special.expit(0.2 * np.arange(40) - 3), 0.5)


def sample(model, draws=None, **options):
    usual = {"seed": 1, "progress": False, "chain_method": "vectorized"}
    return pg.sample(model, draws, **usual | options)


def unchecked(model, draws=None, **options):
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return sample(model, draws, **options)


def assert_right(idata, exact):
    """Means and deviations are within 4.5 Monte Carlo errors, of at most a tenth of a deviation."""
    columns = scalars({name: x.values for name, x in idata["posterior"].data_vars.items()})
    for name, right in exact.items():
        found = moments(columns[name])
        assert found.mcse_mean < 0.1 * right.sd, name
        assert abs(found.mean - right.mean) < 4.5 * found.mcse_mean, name
        assert abs(found.sd - right.sd) < 4.5 * found.mcse_sd, name


def on_grid(log_density, **axes):
    """The moments of each axis, by Simpson's rule in two dimensions."""
    first, second = axes.values()
    grids = np.meshgrid(first, second, indexing="ij")
    logs = log_density(*grids)

    def mean(values):
        return integrate.simpson(
            integrate.simpson(values * np.exp(logs - logs.max()), second), first
        )

    means = [mean(x) / mean(1) for x in grids]
    deviations = [np.sqrt(mean((x - m) ** 2) / mean(1)) for x, m in zip(grids, means)]
    return dict(zip(axes, map(Moments, means, deviations)))


def schools():
    """Centred, as it is meant."""
    m = pg.Model()
    mu, tau = m.latent("mu", dist.Normal(0, 5)), m.latent("tau", dist.HalfNormal(5))
    theta = m.latent("theta", dist.Normal(mu, tau), shape=8)
    m.observe("y", dist.Normal(theta, ERRORS), EFFECTS)
    return m


def schools_exact():
    def log_density(mu, tau):
        fit = stats.norm.logpdf(EFFECTS, mu[..., None], np.hypot(tau[..., None], ERRORS))
        return fit.sum(axis=-1) - (mu**2 + tau**2) / 50

    return on_grid(log_density, mu=np.linspace(-20, 30, 201), tau=np.linspace(0, 30, 201))


def logistic():
    m = pg.Model()
    a, b = m.latent("a", dist.Normal(0, 2)), m.latent("b", dist.Normal(0, 2))
    m.observe("y", dist.Bernoulli(logits=a + b * DOSES), DEATHS)
    return m


def logistic_log_density(a, b):
    logits = a[..., None] + b[..., None] * DOSES
    prior = stats.norm.logpdf(a, 0, 2) + stats.norm.logpdf(b, 0, 2)
    return prior + special.log_expit(np.where(DEATHS, logits, -logits)).sum(axis=-1)


def logistic_exact():
    return on_grid(logistic_log_density, a=np.linspace(-1, 2, 81), b=np.linspace(-0.5, 3, 81))


def growth():
    """Logistic growth at an unknown rate up to an unknown limit, as a scan."""
    m = pg.Model()
    rate, limit = m.latent("rate", dist.Uniform(0, 1)), m.latent("limit", dist.Uniform(2, 8))
    sizes, _ = pg.scan(
        lambda x: x + rate * x * (1 - x / limit), outputs_info=pg.ones(()) / 4, n_steps=len(SIZES)
    )
    m.observe("y", dist.Normal(sizes, 0.5), SIZES)
    return m


def growth_exact():
    def log_density(rate, limit):
        x, total = 0.25, 0.0
        for seen in SIZES:
            x = x + rate * x * (1 - x / limit)
            total = total + stats.norm.logpdf(seen, x, 0.5)
        return total

    return on_grid(log_density, rate=np.linspace(0, 1, 801), limit=np.linspace(2, 8, 401))


def stop_at(patch, moment):
    """Cut a run into small chunks and press Ctrl-C in one of them. Returns their counter."""
    counter, add = itertools.count(), VectorizedBuffer.add

    def watched(self, records, counts):
        if next(counter) == moment:
            raise KeyboardInterrupt
        add(self, records, counts)

    patch.setattr(VectorizedChains, "_pace", lambda self, *_: setattr(self, "_ticks", 40))
    patch.setattr(VectorizedBuffer, "add", watched)
    return counter
