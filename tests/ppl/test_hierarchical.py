"""A statistician's path: a table with gaps, correlated varying effects, ArviZ and a new group."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist

CLINICS, ROWS = list("ABCDEFGHIJ"), 200
_rng = np.random.default_rng(0)
EFFECTS = _rng.multivariate_normal([1, 2], [[1, 0.4], [0.4, 0.5]], len(CLINICS))
GROUP, DOSE = _rng.integers(len(CLINICS), size=ROWS), _rng.normal(1, 1, ROWS)
RESPONSE = _rng.normal(EFFECTS[GROUP, 0] + EFFECTS[GROUP, 1] * DOSE, 0.5)
NO_DOSE, NO_RESPONSE = _rng.random((2, ROWS)) < 0.1
TABLE = pd.DataFrame(
    {
        "clinic": np.take(CLINICS, GROUP),
        "dose": np.where(NO_DOSE, np.nan, DOSE),
        "response": np.where(NO_RESPONSE, np.nan, RESPONSE),
    },
    index=[f"case {i}" for i in range(ROWS)],
).convert_dtypes()


@pytest.fixture(scope="module")
def model():
    m = pg.Model(coords={"effect": ["intercept", "slope"]})
    clinic = m.index("clinic_of", TABLE["clinic"], into="clinic", dims="row")
    usual = dist.Normal(m.latent("usual", dist.Normal(0, 3)), 1)
    dose = m.impute("dose", usual, TABLE["dose"], dims="row")
    mu = m.latent("mu", dist.Normal(0, 5), dims="effect")
    sd = m.latent("sd", dist.HalfNormal(2), dims="effect")
    factor = m.latent("factor", dist.LKJCholesky(2, 2))
    population = dist.MultivariateNormal(mu, scale_tril=sd[:, None] * factor)
    b = m.latent("b", population, dims=("clinic", "effect"))
    response = dist.Normal(b[clinic, 0] + b[clinic, 1] * dose, 0.5)
    m.observe("response", response, TABLE["response"], dims="row")
    return m


@pytest.fixture(scope="module")
def idata(model):
    return pg.sample(model, 500, chains=2, seed=1, log_likelihood=True, progress=False)


def test_the_density_is_scipys(model):
    r, sd = 0.3, np.array([1.2, 0.7])
    values = {"usual": 0.8, "dose_missing": DOSE[NO_DOSE], "mu": [1, 2], "sd": sd, "b": EFFECTS}
    mean = EFFECTS[GROUP, 0] + EFFECTS[GROUP, 1] * DOSE
    terms = [
        stats.norm.logpdf([0.8, 1, 2], 0, [3, 5, 5]),
        stats.norm.logpdf(DOSE, 0.8),
        stats.halfnorm.logpdf(sd, scale=2),
        stats.beta.logpdf(r, 2, 2, loc=-1, scale=2),
        stats.multivariate_normal.logpdf(EFFECTS, [1, 2], np.outer(sd, sd) * [[1, r], [r, 1]]),
        stats.norm.logpdf(RESPONSE, mean, 0.5)[~NO_RESPONSE],
    ]
    found = model.log_density(values | {"factor": [[1, 0], [r, np.sqrt(1 - r**2)]]})
    assert found == pytest.approx(sum(map(np.sum, terms)))


@pytest.mark.slow
def test_the_summary_finds_the_effects_and_the_missing_doses(idata):
    truth = {f"dose_missing[case {i}]": DOSE[i] for i in np.flatnonzero(NO_DOSE)}
    truth |= {f"b[{name}, slope]": x for name, x in zip(CLINICS, EFFECTS[:, 1])}
    rows = pg.summary(idata).loc[list(truth)]
    assert (abs(rows["mean"] - pd.Series(truth)) < 4 * rows["sd"]).all()
    assert rows["sd"].median() < 0.4  # the priors' are 1 or more


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # a gap rests on its row alone
def test_arviz_sees_the_response_as_the_only_outcome(model, idata, tmp_path):
    idata.to_netcdf(path := str(tmp_path / "fit.nc"))
    loaded = az.from_netcdf(path)
    assert az.loo(loaded).n_data_points == (~NO_RESPONSE).sum()
    replicates = pg.sample_predictive(model, loaded, seed=1)["posterior_predictive"]
    assert list(replicates.data_vars) == list(loaded["observed_data"].data_vars) == ["response"]


@pytest.mark.slow
def test_an_old_clinic_keeps_its_effects_and_a_new_one_gets_the_populations(model, idata):
    cases = pd.DataFrame({"clinic_of": ["new", "C", "C"], "dose": [2, 2, None]})
    new = pg.sample_predictive(model, idata, data=cases, coords={"clinic": ["new", "C"]}, seed=1)
    fit = {name: x.to_numpy() for name, x in idata["posterior"].data_vars.items()}
    intercept, slope = np.moveaxis(fit["b"][..., CLINICS.index("C"), :], -1, 0)
    spread = np.linalg.norm([1, 2] @ (fit["sd"][..., None] * fit["factor"]), axis=-1)
    # Given a posterior draw, each response is normal.
    moments = [
        (fit["mu"] @ [1, 2], np.hypot(spread, 0.5)),
        (intercept + 2 * slope, 0.5),
        (intercept + fit["usual"] * slope, np.hypot(slope, 0.5)),
    ]
    responses = new["posterior_predictive"]["response"].to_numpy()
    for row, (mean, sd) in enumerate(moments):
        assert stats.kstest(((responses[..., row] - mean) / sd).ravel(), "norm").pvalue > 1e-3


def test_new_data_must_have_names(model):
    with pytest.raises(TypeError, match="data must hold values by name"):
        pg.sample_predictive(model, None, data=[1.0, 2.0])
