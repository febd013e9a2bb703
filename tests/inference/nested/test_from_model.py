"""Evidences of whole models, against closed forms."""

import math
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import probgraph as pg
from benchmarks.nuts.posteriors import BOARDING_SCHOOL
from probgraph import distributions as dist
from probgraph import models
from probgraph.distributions import constraints
from probgraph.inference.nested.from_model import problem_of
from probgraph.ppl.unit_cube.cube import CubeLikelihood

Y = np.array([0.8, -0.4, 1.9])
ROWS = np.array([[0.5, 0.9], [-1.2, -0.7], [0.3, -0.1], [1.5, 1.1]])


def hierarchical(m):
    theta = m.latent("theta", dist.Normal(m.latent("mu", dist.Normal(0, 2)), 1.5), shape=3)
    m.observe("y", dist.Normal(theta, 0.5), Y)
    return stats.multivariate_normal(cov=4 + 2.5 * np.eye(3)).logpdf(Y)


def dirichlet(m):
    a, counts = np.array([0.7, 2.0, 3.0]), np.array([9, 2, 4])
    m.observe("y", dist.Multinomial(15, m.latent("p", dist.Dirichlet(a))), counts)
    return stats.dirichlet_multinomial.logpmf(counts, a, 15)


def wishart(m):
    precision = m.latent("precision", dist.Wishart(3.0, np.eye(2)))
    m.observe("y", dist.MultivariateNormal(0.0, precision_matrix=precision), ROWS)
    gammas = special.multigammaln(3.5, 2) - special.multigammaln(1.5, 2)
    return gammas - 4 * math.log(math.pi) - 3.5 * np.linalg.slogdet(np.eye(2) + ROWS.T @ ROWS)[1]


def lkj(m):
    factor = m.latent("factor", dist.LKJCholesky(2, 2.0))
    m.observe("y", dist.MultivariateNormal(0.0, scale_tril=factor), ROWS)

    def joint(r):
        return 0.75 * (1 - r**2) * stats.multivariate_normal(cov=[[1, r], [r, 1]]).pdf(ROWS).prod()

    return math.log(integrate.quad(joint, -1, 1)[0])


def ordered_and_truncated(m):
    cuts = m.latent("cuts", dist.Normal(), shape=2, support=constraints.ordered_vector)
    m.observe("y", dist.Normal(cuts), Y[:2])
    m.observe("z", dist.Normal(m.latent("x", dist.Normal(), support=constraints.positive)), -1.0)
    # Each is the unrestricted evidence times the posterior's mass within, over the prior's.
    free = stats.norm(0, 2**0.5).logpdf([*Y[:2], -1.0]).sum()
    return free + stats.norm.logcdf([(Y[1] - Y[0]) / 2, -(0.5**0.5)]).sum() + 2 * math.log(2)


def angle(m):
    m.observe("y", dist.VonMises(m.latent("mu", dist.VonMises(2.0, 1.0)), 20.0), [3.1, -3.0])
    resultant = abs(np.exp(1j * np.array([2.0, 3.1, -3.0])) @ [1, 20, 20])
    return math.log(special.i0(resultant) / special.i0(1) / (2 * math.pi * special.i0(20)) ** 2)


def discrete(m):
    caught = m.latent("n", dist.Poisson(12.0))
    m.observe("y", dist.Binomial(caught, 0.25), 5)
    labels = m.latent("labels", dist.Bernoulli(0.3), shape=3)
    m.observe("z", dist.Normal(2 * labels), Y)
    mixed = np.log(0.7 * stats.norm.pdf(Y) + 0.3 * stats.norm.pdf(Y - 2)).sum()
    return stats.poisson.logpmf(5, 3.0) + mixed


def mixture_with_a_gap(m):
    prior = dist.Mixture(dist.Categorical([0.3, 0.7]), dist.Normal([-2.0, 3.0], 1.0))
    m.observe("y", dist.Normal(m.latent("x", prior)), 0.2)
    m.observe("t", dist.MultivariateStudentT(4.0, 0.0, np.eye(2)), [0.5, np.nan])
    return math.log(stats.norm([-2, 3], 2**0.5).pdf(0.2) @ [0.3, 0.7]) + stats.t(4).logpdf(0.5)


def in_jax(m):
    x = m.latent("x", dist.Uniform(-5, 5), shape=2)
    m.factor("peak", pg.wrap_jax(lambda x: -jnp.sum(jnp.square(x / 0.2)) / 2)(x))
    return math.log(2 * math.pi * 0.04 / 100)


def in_numpy(m):
    x = m.latent("x", dist.Uniform(-5, 5), shape=2)
    m.factor("peak", pg.wrap_numpy(lambda x: -np.sum(np.square(x / 0.2)) / 2)(x))
    return math.log(2 * math.pi * 0.04 / 100)


def no_latents(m):
    m.observe("y", dist.Normal(), Y)
    return stats.norm.logpdf(Y).sum()


SLOW = hierarchical, dirichlet, wishart, lkj, ordered_and_truncated, angle, discrete
SLOW += mixture_with_a_gap, in_jax, no_latents


@pytest.mark.filterwarnings("error::probgraph.SamplingWarning")
@pytest.mark.parametrize(
    "build", [in_numpy, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_the_evidence_is_within_four_errors(build):
    model = pg.Model()
    exact = build(model)
    result = pg.nested_sample(model, live_points=200, seed=1, progress=False)
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_error + 1e-9 < 0.5


@pytest.mark.slow
def test_coarse_steps_leave_the_evidence_of_sir_alone():
    model = models.sir(
        BOARDING_SCHOOL["counts"], population=763, kind="prevalence", steps_per_day=4
    )
    result = pg.nested_sample(model, seed=1, progress=False)
    assert result.n_nans == 0
    assert abs(result.log_evidence + 67.2398) < 4 * result.log_evidence_error < 0.5


@pytest.mark.slow(optimised=False)
def test_points_whose_likelihood_is_nan_are_counted_and_have_no_weight():
    model = pg.Model()
    model.factor("root", pg.log(pg.sqrt(model.latent("x", dist.Uniform(-1, 1)))))
    with pytest.warns(pg.SamplingWarning, match=r"NaN in [\d,]+ of [\d,]+ calls, such as at x=-"):
        result = pg.nested_sample(model, live_points=200, seed=1, progress=False)
    assert result.n_nans > 0
    assert abs(result.log_evidence - math.log(1 / 3)) < 4 * result.log_evidence_error < 0.5


@pytest.mark.slow
def test_the_command_gives_the_evidence_of_sir(tmp_path):
    script = "from probgraph.experiments.cli.command import main; main()"
    options = "model=sir", "inference=nested", f"hydra.run.dir={tmp_path}"
    done = subprocess.run([sys.executable, "-c", script, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = pg.NestedResult.load(tmp_path / "nested.npz")
    assert abs(result.log_evidence + 67.2398) < 4 * result.log_evidence_error < 0.5
    assert f"{result.log_evidence:.4f} ± {result.log_evidence_error:.4f}" in done.stdout
    assert all("NaN" in text for text in result.warnings)  # the solver rejects the fastest rates


def test_the_sampler_is_told_of_angles_and_of_calls_to_python():
    for build, is_costly in (in_jax, False), (in_numpy, True):
        build(model := pg.Model())
        model.latent("phase", dist.Uniform(0, 2 * math.pi))
        problem = problem_of(CubeLikelihood(model), ["phase"])
        assert (problem.is_costly, problem.periodic) == (is_costly, (False, False, True))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nlive": 500}, TypeError, "Use live_points="),
        ({"dlogz": 0.1}, TypeError, "Use target_error="),
        ({"maxcall": 1000}, TypeError, "Use max_calls="),
        ({"live_point": 500}, TypeError, "Use live_points="),
        ({"periodic": "y"}, ValueError, "the latents mu, theta, not 'y'"),
        ({"var_names": ["y"]}, ValueError, "var_names must be"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    hierarchical(model := pg.Model())
    with pytest.raises(error, match=message):
        pg.nested_sample(model, **options)


@pytest.mark.slow
def test_the_evidence_needs_no_slow_import():
    script = """
import sys, probgraph as pg
m = pg.Model()
m.factor("f", -m.latent("x", pg.distributions.Uniform()) ** 2)
pg.nested_sample(m, seed=0, progress=False).log_evidence
print({"arviz", "arviz_stats", "xarray", "pandas", "matplotlib"} & set(sys.modules))
"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert found.stdout == "set()\n", found.stderr
