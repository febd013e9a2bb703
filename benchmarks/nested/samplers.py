"""Each sampler at its defaults, with the likelihood in the form that it runs fastest."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

from benchmarks.nested.problems import Case

Figures = dict[str, Any]  # log_evidence, error and calls, at least


@functools.cache
def model_of(case: Case) -> Any:
    import jax.numpy as jnp

    import probgraph as pg
    from probgraph import distributions as dist

    model = pg.Model()
    x = model.latent("x", dist.Uniform(case.low, case.high), shape=case.size)
    model.factor("likelihood", pg.wrap_jax(functools.partial(case.log_likelihood, jnp))(x))
    return model


def probgraph(case: Case, seed: int, with_plain: bool = False) -> Figures:
    import probgraph as pg

    with warnings.catch_warnings(action="ignore"):  # they are counted below
        result = pg.nested_sample(model_of(case), seed=seed, progress=False)
    figures = {
        "log_evidence": result.log_evidence,
        "error": result.log_evidence_error,
        "calls": result.n_calls,
        "is_sharpened": bool(result.importance and result.importance.passed),
        "warnings": list(result.warnings),
    }
    if with_plain:
        figures["plain"], figures["plain_error"] = map(float, result.plain_log_evidence)
    return figures


def dynesty(case: Case, seed: int) -> Figures:
    from dynesty import NestedSampler

    likelihood, rng = functools.partial(case.log_likelihood, np), np.random.default_rng(seed)
    sampler = NestedSampler(likelihood, case.from_cube, case.size, rstate=rng)
    sampler.run_nested(print_progress=False)
    found = sampler.results
    return {"log_evidence": found.logz[-1], "error": found.logzerr[-1], "calls": sampler.ncall}


def jaxns(case: Case, seed: int) -> Figures:
    import jax

    jax.config.update("jax_enable_x64", True)
    from jaxns.core import NestedSampler
    from jaxns.model import Model
    from jaxns.priors import Prior
    from tensorflow_probability.substrates import jax as tfp

    def prior_model() -> Any:
        ones = jax.numpy.ones(case.size)
        x = Prior(tfp.distributions.Uniform(case.low * ones, case.high * ones), name="x").realise()
        return case.log_likelihood(jax.numpy, x)

    sampler = NestedSampler(model=Model(prior_model=prior_model))
    found = sampler.run(key=jax.random.PRNGKey(seed)).to_result()
    return {
        "log_evidence": float(found.log_Z_mean),
        "error": float(found.log_Z_uncert),
        "calls": int(found.total_num_likelihood_evaluations),
    }


def nautilus(case: Case, seed: int) -> Figures:
    from nautilus import Sampler

    likelihood = functools.partial(case.log_likelihood, np)
    sampler = Sampler(case.from_cube, likelihood, n_dim=case.size, vectorized=True, seed=seed)
    sampler.run()
    return {"log_evidence": sampler.log_z, "error": sampler.n_eff**-0.5, "calls": sampler.n_like}


# Each is named after its package. The first is ours.
SAMPLERS = {run.__name__: run for run in (probgraph, dynesty, jaxns, nautilus)}
OURS, *PEERS = SAMPLERS
