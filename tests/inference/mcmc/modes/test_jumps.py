"""The jump is exact however badly the modes are fitted. Nothing here is compiled."""

import itertools

import numpy as np
import pytest
from scipy import stats

from probgraph.inference.mcmc.kernels.hamiltonian import DrawStats
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.mcmc.kernels.yeo_johnson import YeoJohnson, untransform
from probgraph.inference.mcmc.modes import regions
from probgraph.inference.mcmc.modes.jumps import Jumps
from probgraph.inference.mcmc.state import AdaptedState, DrawPlan, Mode

WEIGHTS, MEANS, SDS = np.array([0.6, 0.3, 0.1]), np.array([-2, 1, 4.0]), np.array([1, 0.3, 0.6])
CHAINS = 4000


def cdf(x):
    return stats.norm.cdf(x[:, None], MEANS, SDS) @ WEIGHTS


class RandomWalk:
    """A back end for the mixture, whose transition is one Metropolis step."""

    def evaluate_many(self, chains, y):
        x, log_det = untransform(chains.transform, y)
        terms = stats.norm.logpdf(x, MEANS, SDS) + np.log(WEIGHTS)
        return np.logaddexp.reduce(terms, axis=1) + log_det, 0 * y

    def transition(self, tunings, labels, start, plan, rng):
        y, table = start[0].copy(), np.zeros((len(labels), len(DrawStats._fields)))
        for k, tuning in enumerate(tunings):
            trial = y + tuning.step_sizes[0] * rng.normal(size=y.shape)
            lp = self.evaluate_many(tuning, trial)[0]
            is_taken = (labels == k) & (np.log(rng.random(len(y))) < lp - start[1])
            y[is_taken] = trial[is_taken]
            table[labels == k, 0] = np.where(is_taken, lp, start[1])[labels == k]
        return y, table


def mode(centre, scale, step, skew=0.0):
    transform = YeoJohnson(*np.array([[centre], [scale], [skew]])) if skew else None
    chains = AdaptedState.at(np.zeros((1, 1)), np.zeros(0))
    chains = chains._replace(step_sizes=np.array([step]), transform=transform)
    y = centre + scale * np.random.default_rng(0).normal(size=(200, 1))
    shape = Metric.diagonal(np.array([scale]))
    return Mode(chains, np.array([centre]), shape, DrawsAndGradients(y, y), y[:, 0], 0)


FITS = {
    "right": [mode(m, s, s) for m, s in zip(MEANS, SDS)],
    "wrong": [mode(-1, 2, 3, skew=0.5), mode(1.3, 0.2, 0.05), mode(3, 1, 1, skew=-0.4)],
    "twice the same": [mode(-2, 1, 4), mode(-1.5, 0.5, 0.1), mode(2, 2, 2)],
}


@pytest.mark.parametrize("name", FITS)
def test_chains_from_the_lightest_mode_reach_the_posterior(name):
    backend = RandomWalk()
    jumps = Jumps(backend, None, FITS[name])
    draws = jumps.draws(np.full((CHAINS, 1), 4.0), DrawPlan(1), seed=0)
    x, table = next(itertools.islice(draws, 60, None))
    assert stats.kstest(x[:, 0], cdf).pvalue > 0.001
    np.testing.assert_allclose(DrawStats.of(table).lp, backend.evaluate_many(jumps.common, x)[0])


def test_the_gap_shows_whether_the_jumps_mix():
    assert Jumps(RandomWalk(), None, FITS["right"]).spectral_gap() > 0.9
    # The second fit is of the gap between two modes, but its draws are from one of them.
    first, second = mode(-2, 1, 1), mode(1, 0.3, 1)._replace(centre=np.array([2.5]))
    second = second._replace(shape=Metric.diagonal(np.array([0.01])))
    assert Jumps(RandomWalk(), None, [first, second]).spectral_gap() < 0.01


def test_a_normal_is_fitted_exactly_from_draws_that_are_not_typical_of_it():
    rng = np.random.default_rng(0)
    root, mean = rng.normal(size=(4, 4)), np.arange(4.0)
    y = 5 + 0.1 * rng.normal(size=(60, 4))
    draws = DrawsAndGradients(y, (mean - y) @ np.linalg.inv(root @ root.T))
    fitted = regions.refit(Mode(None, y[0], Metric.diagonal(np.ones(4)), draws, y[:, 0], 0))
    np.testing.assert_allclose(fitted.centre, mean, atol=1e-4)
    assert fitted.shape.log_det == pytest.approx(np.linalg.slogdet(root)[1], abs=1e-4)
