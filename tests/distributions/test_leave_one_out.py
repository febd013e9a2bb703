"""Each entry's density given the others, against marginal densities and quadrature."""

import numpy as np
import pytest
from scipy import integrate, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions.leave_one_out import log_prob_given_rest
from tests.host import on_host

RNG, N = np.random.default_rng(0), 6
ROOT, X = np.tril(RNG.normal(size=(N, N))) / 2 + 2 * np.eye(N), RNG.normal(size=(2, N))
SEEN = np.array([[1, 0, 1, 1, 0, 1], [0, 1, 1, 1, 1, 0]], bool)
STATES = [0.3, 0.7], [[0.9, 0.1], [0.0, 1.0]]


def ar(init=None):
    return dist.AR([0.2, 0.6, -0.3], [0.7, 1.5], steps=N - 2, constant=True, init_dist=init)


def state_space(steps):
    moves, view = RNG.normal(size=(steps, 3, 3)) / 2, RNG.normal(size=(2, 3))
    noises = np.diag([1.0, 0.5, 0.0]), [[1, 0.3], [0.3, 0.5]]
    return dist.LinearGaussianStateSpace(
        moves, noises[0], view, noises[1], 1.0, 1e6 * np.eye(3), steps,
        time_varying="transition_matrix",
    )  # fmt: skip


FAMILIES = {
    "covariance": lambda: dist.MultivariateNormal(1.0, ROOT @ ROOT.T),
    "precision": lambda: dist.MultivariateNormal(X[0, ::-1], precision_matrix=ROOT @ ROOT.T),
    "factor": lambda: dist.MultivariateNormal(scale_tril=ROOT),
    "low rank": lambda: dist.LowRankMultivariateNormal(1.0, ROOT[:, :2], np.arange(1.0, 7)),
    "walk": lambda: dist.GaussianRandomWalk([0.5, 2.0], N),
    "ar": ar,
    "ar, joint start": lambda: ar(dist.MultivariateNormal([1, 2], [[2, 1], [1, 1]])),
    "state space": lambda: state_space(N),
    "hidden markov": lambda: dist.HiddenMarkovModel(*STATES, dist.Normal([-1, 1], [1, 0.01]), N),
}


@pytest.mark.parametrize("seen", [np.ones_like(SEEN), SEEN], ids=["whole", "gaps"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_conditional_density_is_the_joint_over_the_marginal_of_the_rest(name, seen):
    d, x = FAMILIES[name](), X
    if name == "state space":
        x, seen = x.T, seen.T
    found = on_host(log_prob_given_rest(d, pg.constant(np.where(seen, x, np.nan)), seen))
    places = np.argwhere(seen)
    masks = np.stack([seen] * (len(places) + 1))
    masks[(np.arange(len(places)), *places.T)] = False
    logs = on_host(d.log_prob_observed(x + 0 * masks, masks)).reshape(len(masks), -1).sum(1)
    np.testing.assert_allclose(found[seen], logs[-1] - logs[:-1], 1e-7, 1e-9)


def ar_density(x):
    later = stats.norm.logpdf(x[2:], 0.6 * x[1:-1] - 0.3 * x[:-2], 0.7)
    return stats.laplace.logpdf(x[:2]).sum() + later.sum()


@pytest.mark.parametrize(
    ("d", "density", "x"),
    [
        (
            dist.MultivariateStudentT(3.0, 1.0, ROOT),
            stats.multivariate_t(np.ones(N), ROOT @ ROOT.T, 3).logpdf,
            X[0],
        ),
        (dist.AR([0.6, -0.3], 0.7, steps=N - 2, init_dist=dist.Laplace()), ar_density, X[0]),
        (
            dist.TransformedDistribution(dist.GaussianRandomWalk(0.5, N), dist.bijectors.Exp()),
            lambda x: np.sum(-2 * np.diff(np.log(x), prepend=0) ** 2 - np.log(x)),
            np.exp(X[0]),
        ),
    ],
    ids=["t", "ar with a laplace start", "log-normal walk"],
)
def test_a_conditional_density_is_the_joint_normalised_over_one_entry(d, density, x):
    found = on_host(log_prob_given_rest(d, pg.constant(x), np.ones(N, bool)))
    for i in 0, 1, N - 1:

        def ratio(u, i=i):
            return np.exp(density(np.where(np.arange(N) == i, u, x)) - density(x))

        spans = [(0, np.inf)] if x.min() > 0 else [(-np.inf, 0), (0, np.inf)]
        total = sum(integrate.quad(ratio, *span)[0] for span in spans)
        assert found[i] == pytest.approx(-np.log(total), abs=1e-6)
