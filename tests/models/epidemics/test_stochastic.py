import itertools
import math
import os
from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from examples import ebola_stochastic as ebola
from probgraph import distributions as dist
from probgraph import models
from probgraph.core.graph.traversal import known_value
from probgraph.inference.results import inference_data
from probgraph.models import (
    Counts,
    Tally,
    chain_binomial,
    chain_binomial_log_prob,
    stochastic_epidemic,
    stochastic_seir,
)
from probgraph.ppl.spec.model_spec import bind

NAN = np.nan
ONSETS, REMOVALS = [1, 0, 2, 1, 3, 1, 2, 0], [0, 1, 1, 0, 2, 1, 1, 2]


def outcomes(size, rates):
    """Every way for `size` people to take exits with these rates, and its probability."""
    total = sum(rates)
    chances = [-math.expm1(-total) * rate / total if total else 0 for rate in rates]
    for counts in itertools.product(range(size + 1), repeat=len(rates)):
        if (stay := size - sum(counts)) >= 0:
            ways = math.factorial(size) / math.prod(map(math.factorial, (*counts, stay)))
            mass = ways * math.exp(-total * stay) * math.prod(map(pow, chances, counts))
            if mass:
                yield counts, mass


def enumerated(start, exits, weight, days):
    """The log likelihood, by summing over every path.

    `exits(sizes)` gives {source: [(target, rate), ...]}, by position. `weight(t, sizes, counts)`
    is the probability of day t's data, given the new sizes and the counts in the order of `exits`.
    """
    masses = {tuple(start): 1.0}
    for t in range(days):
        later = defaultdict(float)
        for sizes, mass in masses.items():
            table = exits(sizes)
            moves = [(a, b) for a, own in table.items() for b, _ in own]
            choices = (outcomes(sizes[a], [r for _, r in own]) for a, own in table.items())
            for choice in itertools.product(*choices):
                counts, after = [k for part, _ in choice for k in part], list(sizes)
                for (a, b), k in zip(moves, counts):
                    after[a], after[b] = after[a] - k, after[b] + k
                if fit := weight(t, after, counts):
                    later[tuple(after)] += mass * fit * math.prod(p for _, p in choice)
        masses = later
    return math.log(sum(masses.values()))


def thinned(y, count, chance):
    if np.isnan(y):
        return 1
    return y <= count and math.comb(count, int(y)) * chance**y * (1 - chance) ** (count - y)


def small_exact(beta):
    """Only S is hidden, so sum over the infections alone."""
    masses, infectious, passed = {17: 1.0}, 2, 2
    for c, d in zip(ONSETS, REMOVALS):
        later = defaultdict(float)
        for s, mass in masses.items():
            mass *= thinned(c, 20 - s - passed, -math.expm1(-0.5))
            mass *= thinned(d, infectious, -math.expm1(-0.3))
            for (b,), chance in outcomes(s, [beta * infectious / 20]) if mass else ():
                later[s - b] += mass * chance
        masses, infectious, passed = later, infectious + c - d, passed + c
    return math.log(sum(masses.values()))


def assert_agrees(found, exact, most_error):
    assert abs(found.log_likelihood - exact) < 4 * found.log_likelihood_error < 4 * most_error


def test_given_transitions_are_scored_before_each_move():
    def infect(s, _):
        return s - pg.trunc(0.277792 * s), pg.trunc(0.277792 * s)

    transitions = {
        "infections": pg.loop(infect, 100.0, length=8)[1],
        "onsets": np.array([3, 5, 8, 13, 21, 26, 10, 3]),
        "removals": np.array([1, 2, 3, 7, 9, 11, 5, 1]),
    }
    periods = -1 / np.log1p(-np.array([0.135330, 0.108753]))
    p = {
        "beta": 1.0,
        "population": 175,
        "latent_period": periods[0],
        "infectious_period": periods[1],
    }
    initial = {"susceptible": 100, "exposed": 50, "infectious": 25}
    scored = chain_binomial_log_prob(models.SEIR, initial, p, transitions)
    sizes, log_probs = pg.function([], scored)()
    assert [sizes[name][-1] for name in initial] == [9, 52, 75]
    assert log_probs["onsets"].sum() == pytest.approx(-33.9767524, abs=1e-7)
    assert log_probs["removals"].sum() == pytest.approx(-24.2738763, abs=1e-7)


@pytest.mark.slow
def test_competing_flows_are_simulated_and_scored_as_a_multinomial():
    # Groups that never meet serve as independent replicates.
    flows = {"a": models.Flow("in", "left", 0.3), "b": models.Flow("in", "right", "rate")}
    setup = models.Compartments(flows), {"in": np.full(4000, 4)}, {}
    daily = {"rate": np.array([0.6, 0.1])}
    path = chain_binomial(*setup, 2, pg.RandomStream(1), daily=daily)
    scored = chain_binomial_log_prob(*setup, {k: path[k] for k in flows}, daily=daily)
    path, log_probs = pg.function([], (path, scored.log_probs))()
    assert (path["in"] + path["left"] + path["right"] == 4).all()
    masses = dict(outcomes(4, [0.3, 0.6]))
    first = list(zip(path["a"][0].tolist(), path["b"][0].tolist()))
    expected = 4000 * np.array(list(masses.values()))
    assert stats.chisquare([first.count(k) for k in masses], expected).pvalue > 1e-3
    np.testing.assert_allclose(np.exp(sum(log_probs.values())[0]), [masses[k] for k in first])


@pytest.fixture(scope="module")
def small():
    return stochastic_seir(
        {"onsets": Tally(ONSETS), "removals": Tally(REMOVALS)},
        population=20,
        initial_infectious=2,
        priors={"beta": dist.Gamma(2, 2), "latent_period": 2, "gamma": 0.3, "initial_exposed": 1},
    )


def test_the_filter_sums_out_the_infections(small):
    assert small_exact(0.9) == pytest.approx(-17.91847259, abs=1e-8)
    found = pg.particle_filter(small, {"beta": 0.9}, particles=128, runs=400, seed=1)
    assert_agrees(found, -17.91847259, 0.01)
    assert (found.paths[..., list(small.coords["entry"]).index("onsets")] == ONSETS).all()
    assert (found.paths[..., :4].sum(-1) == 20).all()


@pytest.mark.slow(optimised=False)
def test_the_filter_survives_exact_counts_that_need_unlikely_infections(small):
    found = pg.particle_filter(small, {"beta": 0.1}, particles=128, runs=400, seed=1)
    assert_agrees(found, small_exact(0.1), 0.05)
    # Here the likelihood is exp(-70), and the estimates are too skewed for a standard error.
    found = pg.particle_filter(small, {"beta": 0.001}, particles=128, runs=400, seed=1)
    assert (found.died_at == -1).all()


@pytest.mark.slow
def test_forecasts_continue_from_smoothed_paths(small):
    paths = pg.particle_filter(small, {"beta": 0.9}, particles=128, runs=400, seed=1).paths
    posterior = {"beta": np.full((1, 400), 0.9), "state": paths[None].astype(int)}
    idata = inference_data.to_arviz({"posterior": posterior})
    ahead = models.forecast(small, idata, days=3, scenario=0.0, seed=1)
    np.testing.assert_array_equal(ahead["exposed"][0, :, :8], paths[..., 1])
    assert not ahead["infections"][..., 8:].any()
    waiting, onsets = int(ahead["exposed"][..., 7].sum()), int(ahead["onsets"][..., 8].sum())
    assert stats.binomtest(onsets, waiting, -math.expm1(-0.5)).pvalue > 1e-3

    # What was seen before an earlier intervention stays as it was.
    earlier = models.forecast(small, idata, days=0, scenario={5: 0.0}, seed=1)
    np.testing.assert_array_equal(earlier["state"][0, :, :4], paths[:, :4])
    assert not earlier["infections"][..., 4:].any()


@pytest.mark.slow(optimised=False)
def test_a_path_with_as_many_days_as_entries_is_forecast():
    priors = {"beta": dist.Gamma(2, 2), "latent_period": 2, "gamma": 0.3, "initial_exposed": 1}
    onsets = {"onsets": Tally([0] * 7)}
    model = stochastic_seir(onsets, population=20, initial_infectious=2, priors=priors)
    assert len(model.coords["entry"]) == model.calendar.days
    paths = np.tile([17, 1, 2, 0, 0, 0, 0], (4, 7, 1))
    posterior = {"beta": np.full((1, 4), 0.9), "state": paths[None]}
    ahead = models.forecast(model, inference_data.to_arviz({"posterior": posterior}), 4, seed=1)
    assert ahead["state"].shape == (1, 4, 11, 7)
    np.testing.assert_array_equal(ahead["state"][0, :, :7], paths)


def test_r0_is_1_at_the_threshold_of_the_chain():
    priors = {"r0": 1, "latent_period": 2, "infectious_period": 2.5}
    model = stochastic_seir(
        [1], population=99, kind="prevalence", stages={"infectious": 2}, priors=priors
    )
    beta = known_value(bind(model, [model["beta"]])[0])
    onset, onward = -math.expm1(-1 / 2), -math.expm1(-2 / 2.5)
    day = [[1 - onset, beta, beta], [onset, 1 - onward, 0], [0, onward, 1 - onward]]  # of the means
    assert max(abs(np.linalg.eigvals(day))) == pytest.approx(1, abs=1e-12)


def test_the_final_size_counts_the_first_cases_as_they_were_rounded():
    model = stochastic_seir([1], population=9, kind="prevalence", initial_infectious=1.5)
    day = {"susceptible": 4, "exposed": 3, "infectious": 1, "recovered": 1}
    day |= {"infections": 3, "onsets": 0, "removals": 1}
    path = np.array([[day[name] for name in model.coords["entry"]]])
    size = pg.substitute(model["final_size"], {model["state"]: path})
    assert known_value(bind(model, [size])[0]) == 5


@pytest.mark.slow
def test_stages_competing_flows_thinning_and_gaps_equal_enumeration():
    onsets, deaths = [NAN, NAN, 0, 2, 1, 0], [NAN, 0, 0, 0, 1, 2]
    model = stochastic_epidemic(
        models.SEIRD.with_stages(exposed=2),
        {"onsets": Tally(onsets, reporting=0.7), "deaths": Tally(deaths)},
        population=6,
        initial_infectious=1.5,  # 1 or 2, with equal chances
        priors={"beta": 1.2, "latent_period": 1.5, "gamma": 0.5, "fatality": 0.6},
    )

    def exits(x):
        return {0: [(1, 0.2 * x[3])], 1: [(2, 4 / 3)], 2: [(3, 4 / 3)], 3: [(4, 0.2), (4, 0.3)]}

    def weight(t, _, counts):
        return thinned(onsets[t], counts[2], 0.7) * thinned(deaths[t], counts[4], 1)

    exact = np.logaddexp(*(enumerated([6 - i, 0, 0, i, 0], exits, weight, 6) for i in (1, 2)))
    found = pg.particle_filter(model, particles=128, runs=1000, seed=1)
    assert_agrees(found, exact - math.log(2), 0.02)


@pytest.mark.slow
def test_groups_with_noisy_prevalence_and_a_delay_equal_enumeration():
    contacts, sizes = np.array([[1.0, 0.5], [0.2, 2.0]]), np.array([2, 3])
    infections, ill = np.array([[0, 1], [1, NAN], [0, 1], [0, 0]]), [2, NAN, 4, 1]
    model = stochastic_epidemic(
        models.SIR,
        {
            "infections": Tally(infections, reporting=np.array([0.9, 0.6])),
            "infectious": Counts(ill, reporting=0.8),
            "recovered": Counts([0, 1, 0, 2], delay=[0, 1], noise="poisson"),
        },
        population=sizes,
        contacts=contacts,
        initial_infectious=np.array([1, 0]),
        priors={"beta": 1.5, "gamma": 0.4, "phi_inv_infectious": 0.25},
    )

    def exits(x):
        force = 1.5 * contacts @ (np.array(x[2:4]) / sizes)
        return {0: [(2, force[0])], 1: [(3, force[1])], 2: [(4, 0.4)], 3: [(4, 0.4)]}

    def weight(t, x, counts):
        tallies = math.prod(map(thinned, infections[t], counts, [0.9, 0.6]))
        if not tallies:
            return 0
        mean, yesterday = 0.8 * (x[2] + x[3]), x[4] - counts[2] - counts[3]
        noisy = 1 if np.isnan(ill[t]) else stats.nbinom.pmf(ill[t], 4, 4 / (4 + mean))
        late = [0, 1, 0, 2][t]
        return tallies * noisy * yesterday**late * math.exp(-yesterday) / math.factorial(late)

    exact = enumerated([1, 3, 1, 0, 0], exits, weight, 4)
    assert_agrees(pg.particle_filter(model, particles=256, runs=500, seed=1), exact, 0.03)


@pytest.mark.slow
def test_the_guide_stays_stable_over_years_of_counts():
    rng, sizes, moves = np.random.default_rng(0), np.array([990, 50, 60, 900]), []
    for _ in range(2000):
        rates = np.array([0.4 * sizes[2] / 2000, 1 / 4, 1 / 5, 1 / 70])
        moves.append(rng.binomial(sizes, -np.expm1(-rates)))
        sizes += np.roll(moves[-1], 1) - moves[-1]
    _, onsets, removals, _ = rng.binomial(moves, 0.8).T
    waning = models.Flow("recovered", "susceptible", 1 / 70)
    model = stochastic_epidemic(
        models.Compartments({**models.SEIR.flows, "waning": waning}),
        {"onsets": Tally(onsets, reporting=0.8), "removals": Tally(removals, reporting=0.8)},
        population=2000,
        initial_infectious=60,
        priors={"beta": 0.4, "latent_period": 4, "infectious_period": 5}
        | {"initial_exposed": 50, "initial_recovered": 900},
    )
    assert pg.particle_filter(model, particles=200, runs=5, seed=1).log_likelihoods.std() < 2


def test_totals_over_days_are_kept_in_the_state():
    model = stochastic_seir({"onsets": Tally([3, 5], every=3)}, population=99, priors={"r0": 2})
    state, path = np.zeros(len(model.coords["entry"]), int), []
    for onsets in [1, 2, 4, 8, 16, 32]:
        counts = {"infections": 0, "onsets": onsets, "removals": 0}
        path.append(state := known_value(model.chain.next_state(pg.constant(state), counts)))
    mean = pg.substitute(model["expected_onsets"], {model["state"]: np.array(path)})
    assert known_value(bind(model, [mean])[0]).tolist() == [1, 3, 7, 14, 28, 56]


@pytest.mark.long
def test_calibration_on_a_small_population():
    days, gap = 10, [NAN, NAN]
    model = stochastic_seir(
        {
            "onsets": Tally(gap + [0] * (days - 2), reporting=0.8),
            "removals": Tally(np.zeros(days)),
        },
        population=30,
        initial_infectious=3,
        priors={
            "r0": dist.LogNormal(1, 0.4),
            "latent_period": dist.LogNormal(0.7, 0.4),
            "infectious_period": dist.LogNormal(1, 0.4),
        },
    )
    names = ["r0", "latent_period", "infectious_period", "final_size"]
    options = {"warmup": 100, "particles": 32, "thin": 3, "progress": False}
    result = pg.calibrate(model, 40, draws=19, var_names=names, seed=1, **options)
    assert result.passed, result


@pytest.mark.slow
@pytest.mark.skipif("EPIDEMICS" not in os.environ, reason="EPIDEMICS does not name the data")
def test_the_kikwit_outbreak_survives_its_unrecorded_days():
    model = ebola.build(ebola.read(os.environ["EPIDEMICS"]))
    values = {"r0": 1.6, "latent_period": 9.0, "infectious_period": 7.0, "half_life": 5.0}
    values |= {"reporting_onsets": 0.96, "reporting_deaths": 0.78}
    found = pg.particle_filter(model, values, particles=128, runs=50, seed=1)
    assert found.log_likelihoods.std() < 1.5
    # At this R0 hardly any outbreak lasts 53 days.
    with pytest.warns(pg.SamplingWarning, match="have an sd"):
        unlikely = pg.particle_filter(model, values | {"r0": 0.3}, particles=128, seed=1)
    assert (unlikely.died_at == -1).all()


@pytest.mark.long
@pytest.mark.skipif("EPIDEMICS" not in os.environ, reason="EPIDEMICS does not name the data")
def test_kikwit_converges_and_new_outbreaks_look_like_the_data():
    model = ebola.build(ebola.read(os.environ["EPIDEMICS"]))
    idata = pg.particle_mcmc(model, seed=1, progress=False)
    assert pg.summary(idata, ebola.SHOWN)["r_hat"].max() < 1.02
    table = ebola.checks(model, idata)
    assert table["observed"].between(table["5%"], table["95%"]).all(), table
    # Three standard errors below 90%, for 138 days.
    assert (ebola.next_day_coverage(idata) > 0.82).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: stochastic_seir([1, 2], population=10.5), "whole number of people"),
        (lambda: Tally([1, 2], delay=[0, 1]), "no delay"),
        (lambda: chain_binomial_log_prob(models.SIR, {}, {}, {"x": [1]}), "must count"),
        (
            lambda: pg.sample(stochastic_seir([1, 2], population=9, kind="prevalence")),
            "pg.particle_mcmc",
        ),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
