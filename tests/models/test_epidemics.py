import warnings

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import probgraph as pg
from benchmarks.nuts.posteriors import BOARDING_SCHOOL, SIR_MOMENTS, Moments, faults, moments
from probgraph import distributions as dist
from probgraph import models

COUNTS = BOARDING_SCHOOL["counts"]


def sample_without_warnings(model, **options):
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        idata = pg.sample(model, seed=1, progress=False, **options)
    return {name: x.values for name, x in idata["posterior"].data_vars.items()}


@pytest.mark.parametrize("factory", [models.sir, models.seir])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"counts": [3, -1]}, "counts .* day 2 has -1"),
        ({"counts": [3, 4, 1.5]}, "counts .* day 3 has 1.5"),
        ({"counts": [np.nan]}, "counts .* day 1 has nan"),
        ({"counts": [800]}, "population of 763, but day 1 has 800"),
        ({"counts": []}, "counts must be one number for each day"),
        ({"counts": [[1, 2]]}, "counts must be one number for each day"),
        ({"population": 0}, "population must be"),
        ({"initial_infectious": 0}, "initial_infectious must be"),
        ({"initial_infectious": 764}, "initial_infectious must be"),
        ({"steps_per_day": 2.5}, "steps_per_day must be"),
        ({"priors": {"phi": dist.Exponential(1)}}, "no 'phi'. The names are .*phi_inv"),
        ({"priors": {"phi_inv": 0.1}}, "'phi_inv'.* must be a distribution"),
        ({"priors": {"phi_inv": dist.Normal(1, 1)}}, "'phi_inv'.* positive"),
        ({"priors": {"phi_inv": dist.Uniform(-1, 1)}}, "'phi_inv'.* positive"),
        ({"priors": {"phi_inv": dist.Exponential([1, 2])}}, "'phi_inv'.* single"),
    ],
)
def test_bad_arguments_are_named(factory, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        factory(**{"counts": COUNTS, "population": 763, **arguments})


@pytest.mark.slow
def test_the_sir_reference_is_what_quadrature_gives():
    beta, gamma = np.meshgrid(np.linspace(1.2, 2.5, 100), np.linspace(0.2, 1.1, 100))
    beta, gamma = beta.ravel(), gamma.ravel()
    phi_inv = np.geomspace(1e-3, 3, 80)[:, None]

    def derivative(t, y):
        s, i = y.reshape(2, -1)
        return np.concatenate([-beta * s * i / 763, beta * s * i / 763 - gamma * i])

    start, days = np.repeat([762.0, 1.0], beta.size), np.arange(1, 15)
    solution = solve_ivp(derivative, (0, 14), start, "DOP853", days, rtol=1e-10, atol=1e-10)
    log_weight = stats.norm.logpdf(beta, 2, 1) + stats.norm.logpdf(gamma, 0.4, 0.5)
    log_weight = log_weight - 5 * phi_inv + np.log(phi_inv)  # the grid is even in log(phi_inv)
    for count, mean in zip(COUNTS, solution.y[beta.size :].T):
        log_weight += stats.nbinom.logpmf(count, 1 / phi_inv, 1 / (1 + mean * phi_inv))
    weight = np.exp(log_weight) / np.exp(log_weight).sum()

    for name, x in {"beta": beta, "gamma": gamma, "phi_inv": phi_inv, "r0": beta / gamma}.items():
        mean = np.sum(weight * x)
        sd = np.sqrt(np.sum(weight * (x - mean) ** 2))
        assert (mean, sd) == pytest.approx(SIR_MOMENTS[name][:2], abs=1e-4), name


@pytest.mark.slow
def test_sir_matches_quadrature():
    draws = sample_without_warnings(models.sir(COUNTS, population=763), draws=10_000)
    assert faults(draws, SIR_MOMENTS) == []


@pytest.mark.slow
def test_a_replaced_prior_is_used():
    # So narrow that the likelihood is flat across it, and the posterior is the prior.
    model = models.sir(COUNTS, population=763, priors={"gamma": dist.Uniform(0.5, 0.50001)})
    expected = {"gamma": Moments(0.500005, 1e-5 / 12**0.5)}
    assert faults(sample_without_warnings(model), expected) == []


@pytest.mark.slow
def test_seir_gives_no_warning_and_matches_a_long_numpyro_run():
    import jax
    import jax.numpy as jnp
    import numpyro
    from jax.experimental.ode import odeint
    from numpyro import distributions as nd
    from numpyro.infer import MCMC, NUTS, init_to_median

    def model():
        r0 = numpyro.sample("r0", nd.LogNormal(np.log(3), 0.75))
        latent = numpyro.sample("latent_period", nd.LogNormal(np.log(1.5), 0.5))
        infectious = numpyro.sample("infectious_period", nd.LogNormal(np.log(2.5), 0.5))
        phi_inv = numpyro.sample("phi_inv", nd.Exponential(5.0))
        beta = numpyro.deterministic("beta", r0 / infectious)
        gamma = numpyro.deterministic("gamma", 1 / infectious)

        def derivative(y, t, beta, latent, gamma):
            s, e, i = y
            infections = beta * s * i / 763
            return jnp.stack([-infections, infections - e / latent, e / latent - gamma * i])

        # An adaptive solver, so that our fixed steps are checked too.
        start, days = jnp.array([762.0, 0.0, 1.0]), jnp.arange(15.0)
        path = odeint(
            derivative, start, days, beta, latent, gamma, rtol=1e-7, atol=1e-7, mxstep=500
        )
        numpyro.sample("counts", nd.NegativeBinomial2(path[1:, 2], 1 / phi_inv), obs=COUNTS)

    def chain(key):
        kernel = NUTS(model, dense_mass=True, init_strategy=init_to_median, target_accept_prob=0.9)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=10_000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    with jax.enable_x64(True), numpyro.validation_enabled(False):
        keys = jax.random.split(jax.random.key(1), 4)
        theirs = jax.device_get(jax.jit(lambda keys: jax.lax.map(chain, keys))(keys))
    expected = {name: moments(draws) for name, draws in theirs.items()}

    assert len(expected) == 6
    assert all(each.mcse_mean < 0.02 * each.sd for each in expected.values())
    assert faults(sample_without_warnings(models.seir(COUNTS, population=763)), expected) == []
