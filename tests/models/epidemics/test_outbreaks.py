import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import probgraph as pg
from benchmarks.nuts.posteriors import BOARDING_SCHOOL, SIR_MOMENTS, Moments, faults, moments
from probgraph import distributions as dist
from probgraph import models
from probgraph.models import Flow, Infection
from probgraph.models.epidemics.counts import delay_probabilities

COUNTS = BOARDING_SCHOOL["counts"]


def sample_without_warnings(model, **options):
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        idata = pg.sample(model, seed=1, progress=False, **options)
    return {name: x.values for name, x in idata["posterior"].data_vars.items()}


def dated(*dates, **options):
    return models.Counts([1] * len(dates), dates=dates, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"counts": [3, -1]}, "counts .* day 2 has -1"),
        ({"counts": [3, 4, 1.5], "start_date": "2020-02-28"}, "counts .* 2020-03-01 has 1.5"),
        ({"counts": [np.nan, None]}, "all missing"),
        ({"counts": [800]}, "population of 763, but day 1 has 800"),
        ({"counts": []}, "counts must be one number for each day"),
        ({"counts": [[1, 2]]}, "counts must be one number for each day"),
        ({"counts": ["a"]}, "counts must be numbers"),
        ({"counts": {"cases": [1]}}, "cannot be of 'cases'.* onsets"),
        ({"counts": {"onsets": [1]}, "kind": "prevalence"}, "are incidence"),
        ({"counts": dated("2020-01-01", "2020-01-01")}, "2020-01-01 more than once"),
        ({"counts": dated("1/2/2020")}, "is not a date"),
        ({"counts": dated("2020-01-01", "3020-01-01")}, "the limit is"),
        ({"counts": dated("2020-01-01"), "start_date": "2020-01-02"}, "cannot begin before"),
        (
            {"counts": dated("2020-01-01", "2020-01-09", every=7, of="onsets"), "kind": None},
            "multiples",
        ),
        ({"counts": models.Counts([1], every=7)}, "prevalence, which has no totals"),
        ({"counts": models.Counts([1], reporting=1.5)}, "from 0 to 1"),
        ({"counts": models.Counts([1], delay=[0.5, 0.4])}, "sum to 1"),
        ({"counts": models.Counts([1], delay=[0, 1])}, "before the shortest delay"),
        ({"counts": models.Counts([1], delay=dist.Normal(3, 2))}, "delay must lie from 0"),
        ({"kind": None}, "Pass kind='incidence' if the counts are new cases"),
        ({"kind": "cumulative"}, "kind must be"),
        ({"population": 0}, "population must be"),
        ({"population": [700, 63]}, "contacts is needed"),
        ({"population": [700, 63], "contacts": np.eye(3)}, "contacts must have the shape"),
        ({"initial_infectious": 0}, "initial_infectious must be"),
        ({"initial_infectious": 764}, "initial_infectious must be"),
        ({"steps_per_day": 2.5}, "steps_per_day must be"),
        ({"transmission": models.RandomWalk}, "transmission must be"),
        ({"transmission": models.Decay("2020-01-01")}, "no dates"),
        ({"transmission": models.Decay(15)}, "not among the 14 fitted days"),
        ({"transmission": models.Changes(5, 3)}, "in order"),
        ({"priors": {"phi": dist.Exponential(1)}}, "no 'phi'. The names are .*phi_inv"),
        ({"priors": {"r0": 2, "beta": 1}}, "both 'r0' and 'beta'"),
        ({"priors": {"phi_inv": "small"}}, "'phi_inv'.* must be a distribution"),
        ({"priors": {"phi_inv": dist.Normal(1, 1)}}, "'phi_inv'.* positive"),
        ({"priors": {"phi_inv": dist.Uniform(-1, 1)}}, "'phi_inv'.* positive"),
        ({"priors": {"phi_inv": dist.Exponential([1, 2])}}, "'phi_inv'.* single"),
        ({"priors": {"latent_period": 0}}, "'latent_period'.* above 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.seir(**{"counts": COUNTS, "population": 763, "kind": "prevalence", **arguments})


def test_the_density_of_two_reported_series_is_what_scipy_gives():
    days, start = 28, "2021-03-03"  # a Wednesday
    cases = pd.Series(np.arange(days) % 9 + 1.0, pd.date_range(start, periods=days))
    kept = cases.drop(cases.index[[4, 11]]).iloc[::-1].mask(lambda x: x == 9)
    weekly, delay = [1, None, 6, 9], [0.2, 0.5, 0.3]
    model = models.seird(
        {
            "onsets": models.Counts(
                kept, absent="missing", reporting=dist.Beta(2, 2), delay=delay, weekday=True
            ),
            "deaths": models.Counts(weekly, every=7, noise="poisson"),
        },
        population=5000,
        start_date=start,
        transmission=models.Changes("2021-03-13", 20),
        priors={"latent_period": 2, "infectious_period": 3, "initial_recovered": 500},
    )
    shares = np.array([3, 2, 2, 2, 2, 1, 2]) / 14
    at = {"r0": 2.1, "fatality": 0.1, "change_1": 0.5, "change_2": 1.4, "initial_infectious": 8}
    at |= {"reporting_onsets": 0.4, "phi_inv_onsets": 0.2, "weekday_share_onsets": shares}

    def derivative(t, y, beta):
        new = beta * y[0] * y[2] / 5000
        return [-new, new - y[1] / 2, y[1] / 2 - y[2] / 3, y[1] / 2, 0.1 * y[2] / 3]

    y, flows = [4484, 8, 8], []
    for beta in np.repeat([0.7, 0.35, 0.49], [10, 9, 9]):
        y = solve_ivp(derivative, (0, 1), [*y[:3], 0, 0], args=[beta], rtol=1e-10).y[:, -1]
        flows.append(y[3:])
    onsets, deaths = np.transpose(flows)
    mean = 0.4 * np.convolve(onsets, delay)[:days] * 7 * shares[cases.index.weekday]
    expected = [
        np.nansum(stats.nbinom.logpmf(kept.reindex(cases.index), 5, 5 / (5 + mean))),
        stats.poisson.logpmf([1, 6, 9], deaths.reshape(4, 7).sum(1)[[0, 2, 3]]).sum(),
        stats.lognorm.logpdf([2.1, 0.5, 1.4], [0.75, 1, 1], scale=[3, 1, 1]).sum(),
        stats.loguniform.logpdf(8, 0.1, 1250),
        stats.beta.logpdf(0.4, 2, 2),
        stats.expon.logpdf(0.2, scale=0.2),
        stats.dirichlet.logpdf(shares, [5] * 7),
    ]
    assert model.log_density(at) == pytest.approx(sum(expected), abs=1e-4)


@pytest.mark.parametrize("delay", [dist.Gamma(3, 0.5), dist.Exponential(2), dist.Poisson(4)])
def test_a_delay_in_whole_days_keeps_its_mean(delay):
    chances = delay_probabilities(delay)
    assert chances @ np.arange(len(chances)) == pytest.approx(delay.mean.eval(), abs=3e-3)


@pytest.mark.slow(optimised=False)
def test_outcomes_of_groups_meet_the_final_size_equation():
    sizes = pd.Series({"young": 2000.0, "old": 6000.0})
    contacts = pd.DataFrame([[2.0, 1.0], [3.0, 6.0]], ["old", "young"], ["old", "young"])
    model = models.seir(
        np.zeros(250),
        population=sizes,
        kind="prevalence",
        contacts=contacts,
        stages={"exposed": 2, "infectious": 3},
        initial_infectious=[2, 0],
        priors={"latent_period": 2, "infectious_period": 3, "r0": dist.Uniform(2, 3)},
    )
    names = ["r0", "r_t", "susceptible", "infectious", "peak", "peak_day", "final_size"]
    prior = pg.sample_prior(model, 3, seed=1, var_names=names)["prior"]
    matrix, sizes = np.array([[6.0, 3.0], [1.0, 2.0]]), sizes.to_numpy()
    for k in range(3):
        draw = {name: x.values[0, k] for name, x in prior.data_vars.items()}
        mixing = draw["r0"] * matrix / max(np.linalg.eigvals(matrix))
        left = np.zeros(2)
        for _ in range(200):
            left = (sizes - [2, 0]) * np.exp(-mixing @ (1 - left / sizes))
        assert draw["final_size"] == pytest.approx(8000 - left.sum(), rel=1e-6)
        by_day = (draw["susceptible"] / sizes)[:, :, None] * mixing
        np.testing.assert_allclose(draw["r_t"], np.linalg.eigvals(by_day).max(1), rtol=1e-9)
        assert draw["peak"] == pytest.approx(draw["infectious"][draw["peak_day"] - 1].sum())
        assert draw["peak"] == pytest.approx(draw["infectious"].sum(1).max())


def test_custom_compartments_peak_where_theory_says():
    flows = {"cases": Flow("well", "ill", Infection(ill=1)), "cures": Flow("ill", "immune", "cure")}
    own, options = (
        models.Compartments(flows),
        {"population": 1e6, "kind": "prevalence", "initial_infectious": 1000},
    )
    with pytest.raises(ValueError, match="priors needs 'cure'"):
        models.epidemic(own, [1], **options)
    model = models.epidemic(own, np.zeros(400), priors={"r0": 2, "cure": 0.05}, **options)
    prior = pg.sample_prior(model, 1, seed=1, var_names=["peak", "beta"])["prior"]
    assert prior["beta"].item() == pytest.approx(0.1)
    assert prior["peak"].item() == pytest.approx(1e6 * (1 - (1 + np.log(1.998)) / 2), rel=2e-4)


@pytest.mark.slow(optimised=False)
def test_the_prior_of_a_random_walk_is_one_and_every_draw_is_solved():
    # A rate of 40 a day is far too fast for 8 fixed steps.
    walk, priors = models.RandomWalk(every=2), {"volatility": 0.3, "beta": 40, "gamma": 0.5}
    model = models.sir(
        np.ones(61), population=1e4, kind="prevalence", transmission=walk, priors=priors
    )
    names = [*models.SIR.names, "infections", "transmission"]
    prior = pg.sample_prior(model, 1000, seed=1, var_names=names)["prior"].isel(chain=0)
    total = prior["susceptible"] + prior["infectious"] + prior["recovered"]
    np.testing.assert_allclose(total, 1e4, rtol=1e-11)
    assert (prior["susceptible"] >= 0).all()

    levels = np.log(prior["transmission"].values)
    np.testing.assert_array_equal(levels[:, 1::2], levels[:, :-1:2])
    steps = np.diff(levels[:, ::2]) / (0.3 * 2**0.5)
    assert np.abs(steps.T @ steps / 1000 - np.eye(30)).max() < 4.5 * (2 / 1000) ** 0.5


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
    draws = sample_without_warnings(
        models.sir(COUNTS, population=763, kind="prevalence"), draws=10_000
    )
    assert faults(draws, SIR_MOMENTS) == []


@pytest.mark.slow
def test_a_replaced_prior_is_used():
    # So narrow that the likelihood is flat across it, and the posterior is the prior.
    model = models.sir(
        COUNTS, population=763, kind="prevalence", priors={"gamma": dist.Uniform(0.5, 0.50001)}
    )
    expected = {"gamma": Moments(0.500005, 1e-5 / 12**0.5)}
    assert faults(sample_without_warnings(model), expected) == []


@pytest.mark.long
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
    assert (
        faults(
            sample_without_warnings(models.seir(COUNTS, population=763, kind="prevalence")),
            expected,
        )
        == []
    )


@pytest.mark.long
def test_seir_is_calibrated():
    counts = models.Counts([*[0] * 9, None, *[0] * 10], reporting=0.5)
    priors = {"r0": dist.LogNormal(1, 0.3), "initial_infectious": dist.LogNormal(1.5, 0.5)}
    model = models.seir(counts, population=2000, kind="incidence", priors=priors, steps_per_day=8)
    result = pg.calibrate(model, 100, draws=31, seed=1, progress=False)
    print(result)
    assert result.passed, result


@pytest.mark.slow
def test_the_steps_in_a_day_do_not_change_the_posterior():
    counts = [1080, 1395, 1272, 1107, 939, 790, 787, 974, 846, 877, 835, 778, 559, 707, 836, 830]
    counts = models.Counts([*counts, 853, 836, 757, 684, 765], reporting=0.02)
    priors = {"latent_period": 3, "infectious_period": 3}
    model = models.seir(counts, population=57e6, kind="incidence", priors=priors, steps_per_day=4)
    r0 = sample_without_warnings(model, chains=2)["r0"]
    assert (r0.mean(), r0.std()) == pytest.approx((0.88, 0.03), abs=0.01)
