"""Hidden Markov models against sums over every path."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.ppl.density.joint import Density

START = np.array([0.6, 0.4, 0.0])
MOVES = np.array([[0.7, 0.3, 0.0], [0.1, 0.5, 0.4], [0.2, 0.0, 0.8]])
LOCS = np.array([-1.0, 0.5, 2.0])
Y = np.array([0.3, np.nan, 1.9, -0.4, 2.2])
SEEN = ~np.isnan(Y)
DRAWS = 20_000


def on_host(*nodes):
    return evaluate(nodes, {})


def every_path(start, moves, log_emissions):
    """All paths of states, and the log joint probability of each with the data."""
    steps, count = log_emissions.shape
    paths = np.array(list(itertools.product(range(count), repeat=steps)))
    moves, t = np.broadcast_to(moves, (steps, count, count)), np.arange(steps)
    with np.errstate(divide="ignore"):
        prior = np.log(start[paths[:, 0]] * moves[t[:-1], paths[:, :-1], paths[:, 1:]].prod(1))
    return paths, prior + log_emissions[t, paths].sum(1)


def normal_paths(y=Y, start=START, moves=MOVES, locs=LOCS):
    return every_path(start, moves, np.nan_to_num(stats.norm.logpdf(y[:, None], locs)))


def marginals(paths, scores):
    return np.einsum("p,ptk->tk", special.softmax(scores), np.eye(3)[paths])


def family(locs=LOCS, moves=MOVES, steps=5, **options):
    return dist.HiddenMarkovModel(START, moves, dist.Normal(locs, 1), steps, **options)


@pytest.mark.parametrize("varying", [(), ("transition_matrix",), ("observation_distribution",)])
def test_a_batch_equals_brute_force(varying):
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.ones(3), (2, 5, 3)) if "transition_matrix" in varying else [MOVES] * 2
    locs = rng.normal(size=(2, 5, 3) if "observation_distribution" in varying else (2, 3))
    hmm = family(locs, np.array(moves), time_varying=varying)
    assert (hmm.batch_shape, hmm.event_shape) == ((2,), (5,))
    nodes = hmm.log_prob_observed(Y, SEEN), hmm.smooth(Y), hmm.viterbi(Y), hmm.filter(Y)
    for i, found in enumerate(zip(*on_host(*nodes, hmm.mean, hmm.variance))):
        log_prob, smoothed, best, filtered, mean, variance = found
        own = {"moves": moves[i], "locs": locs[i]}
        paths, scores = normal_paths(**own)
        np.testing.assert_allclose(log_prob, special.logsumexp(scores), rtol=1e-13)
        np.testing.assert_allclose(smoothed, marginals(paths, scores), atol=1e-13)
        np.testing.assert_array_equal(best, paths[scores.argmax()])
        for t in range(5):
            so_far = normal_paths(np.where(np.arange(5) <= t, Y, np.nan), **own)
            np.testing.assert_allclose(filtered[t], marginals(*so_far)[t], atol=1e-13)
        prior = marginals(*normal_paths(Y * np.nan, **own))
        np.testing.assert_allclose(mean, np.sum(prior * locs[i], 1))
        np.testing.assert_allclose(variance, 1 + np.sum(prior * locs[i] ** 2, 1) - mean**2)


def test_forbidden_moves_have_finite_gradients_at_any_length():
    weights, locs, y = pg.matrix("weights"), pg.vector("locs"), pg.vector("y")
    allowed = weights * (MOVES > 0)
    hmm = family(locs, allowed / allowed.sum(1, keepdims=True), y.shape[0])
    log_prob = hmm.log_prob_observed(y, ~pg.isnan(y))
    f = pg.function([weights, locs, y], [log_prob, *pg.grad(log_prob, [weights, locs])])

    def exact(y, step=0.0):
        weights = MOVES + np.reshape(step * (MOVES > 0).ravel(), (3, 3))
        return special.logsumexp(normal_paths(y, moves=weights / weights.sum(1)[:, None])[1])

    # The first 900 is best explained by a state that is forbidden there, and underflows the rest.
    for series in (Y, np.array([900.0, -900, 900, 900, 0]), Y[:1]):
        value, by_weights, by_locs = f(MOVES, LOCS, series)
        np.testing.assert_allclose(value, exact(series), rtol=1e-13)
        expected = [(exact(series, h) - exact(series, -h)) / 2e-4 for h in 1e-4 * np.eye(9)]
        np.testing.assert_allclose(by_weights.ravel(), expected, rtol=1e-5, atol=1e-5)
        pulls = marginals(*normal_paths(series)) * (series[:, None] - LOCS)
        np.testing.assert_allclose(by_locs, np.nansum(pulls, 0), rtol=1e-7)


def test_a_path_that_is_very_improbable_for_a_while_does_not_underflow():
    hmm = dist.HiddenMarkovModel([0.5, 0.5], np.eye(2), dist.Normal([0.0, 60.0], 1), 3)
    (smoothed,) = on_host(hmm.smooth([0.0, 60, 60]))
    np.testing.assert_allclose(smoothed, [[0, 1]] * 3)


def test_an_impossible_series_has_no_states():
    hmm = dist.HiddenMarkovModel([1.0, 0.0], np.eye(2), dist.Poisson([0.0, 3.0]), 2)
    assert on_host(hmm.log_prob([0, 2])) == [-np.inf]
    with pytest.raises(ValueError, match="No path of states"):
        hmm.viterbi([0, 2]).eval()


@pytest.mark.slow
def test_draws_follow_the_exact_distributions():
    hmm, rng, copies = family(), pg.RandomStream(0), np.tile(Y, (DRAWS, 1))
    nodes = hmm.sample_states(rng, Y, DRAWS), hmm.sample_missing(rng, copies, SEEN)
    states, filled, free = pg.function([], [*nodes, hmm.sample(rng, DRAWS)])()
    paths, scores = normal_paths()
    counts = np.bincount(np.ravel_multi_index(states.T, (3,) * 5), minlength=len(paths))
    null = stats.binom(DRAWS, special.softmax(scores))
    assert np.minimum(null.cdf(counts), null.sf(counts - 1)).min() > 1e-3 / len(paths)

    def mixture(weights):
        return lambda x: stats.norm.cdf(x[:, None], LOCS) @ weights

    np.testing.assert_array_equal(filled[:, SEEN], copies[:, SEEN])
    assert stats.kstest(filled[:, 1], mixture(marginals(paths, scores)[1])).pvalue > 1e-3
    assert stats.kstest(free[:, 2], mixture(START @ MOVES @ MOVES)).pvalue > 1e-3


VECTORS = np.array([[1.0, 0.0], [np.nan, 2.0], [np.nan, np.nan], [0.0, 1.0]])
PAIRS = np.array([[1.0, 2.0], [0.5, 0.1], [3.0, 1.0]])


@pytest.mark.parametrize(
    ("each", "entry", "y"),
    [
        (dist.Independent(dist.Poisson(PAIRS), 1), stats.poisson(PAIRS).logpmf, VECTORS),
        (dist.MultivariateNormal(PAIRS, np.eye(2)), stats.norm(PAIRS).logpdf, VECTORS),
        (
            dist.Multinomial(1, probs=PAIRS / PAIRS.sum(1, keepdims=True)),
            lambda y: y * np.log(PAIRS / PAIRS.sum(1, keepdims=True)),
            VECTORS[[0, 2, 2, 3]],
        ),
    ],
)
def test_vectors_with_gaps_are_observed(each, entry, y):
    m, hmm = pg.Model(), dist.HiddenMarkovModel(START, MOVES, each, 4)
    m.observe("y", hmm, y)
    _, scores = every_path(START, MOVES, np.nansum(entry(y[:, None]), -1))
    assert m.log_density({}) == pytest.approx(special.logsumexp(scores), rel=1e-13)
    assert hmm.sample_missing(pg.RandomStream(0), y, ~np.isnan(y)).shape == (4, 2)


def test_a_gap_that_cannot_be_summed_out_is_refused():
    hmm = dist.HiddenMarkovModel(START, MOVES, dist.Multinomial(1, logits=PAIRS), 2)
    with pytest.raises(ValueError, match="Such a gap cannot be summed out"):
        pg.Model().observe("y", hmm, [[1, 0], [np.nan, 1]])


def test_a_long_series_uses_scaled_probabilities_even_with_zero_emissions():
    m, y = pg.Model(), np.where(np.arange(250) % 7, np.arange(250) % 3, np.nan)
    moves = m.latent("moves", dist.Dirichlet(np.ones(3)), shape=(3, 3))
    weights = m.latent("weights", dist.LogNormal(), shape=(3, 3)) * (1 - np.eye(3))
    symbols = dist.Categorical(weights / weights.sum(1, keepdims=True))
    m.observe("y", dist.HiddenMarkovModel(START, moves, symbols, 250), y)

    def at_a_point(*disabled):
        density = Density(m, disabled)
        found = evaluate(density.value_and_grad(), {density.position: np.sin(np.arange(15.0))})
        assert density.fired["scale_forward_recursion"] == (not disabled)
        return np.append(*found)

    scaled = at_a_point()
    assert np.isfinite(scaled).all()
    np.testing.assert_allclose(scaled, at_a_point("scale_forward_recursion"), rtol=1e-10)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"moves": MOVES.T}, ValueError, "transition_matrix must be"),
        ({"moves": np.eye(2)}, pg.ShapeError, r"transition_matrix must end in \(3, 3\)"),
        ({"locs": 0.0}, pg.ShapeError, r"observation_distribution must end in \(3,\)"),
        ({"time_varying": "transition_matrix"}, pg.ShapeError, r"must end in \(5, 3, 3\)"),
        ({"time_varying": "initial_probs"}, ValueError, "time_varying may name"),
        ({"steps": 0}, ValueError, "num_steps must be"),
    ],
)
def test_bad_parameters_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        family(**change)


@pytest.mark.slow
def test_a_model_is_fitted_smoothed_and_forecast():
    m = pg.Model()
    shift, steps = m.latent("shift", dist.Normal(0, 1)), m.data("steps", 5)
    hmm = family(LOCS + shift, steps=steps)
    m.deterministic("states", hmm.smooth(m.observe("y", hmm, Y)))
    assert pg.sample_prior(m, 10, seed=1)["prior_predictive"]["y"].shape == (1, 10, 5)
    idata = pg.sample(m, 2000, chains=2, seed=1, progress=False)
    future = pg.sample_predictive(m, idata, data={"steps": 6}, seed=1)["posterior_predictive"]

    grid = np.linspace(-5, 5, 201)
    found = [normal_paths(np.append(Y, np.nan), locs=LOCS + x) for x in grid]
    weights = special.softmax([special.logsumexp(x) for _, x in found] - grid**2 / 2)
    states = np.tensordot(weights, [marginals(*x) for x in found], 1)
    table = pg.summary(idata).loc[[f"states[{t}, {k}]" for t in range(5) for k in range(3)]]
    assert not (abs(table["mean"] - states[:5].ravel()) > 4 * table["mcse_mean"]).any()
    ahead = future["y"].values[..., 5]
    error = ahead.std() / np.sqrt(pg.summary(idata)["ess_bulk"]["shift"])
    assert abs(ahead.mean() - states[5] @ LOCS - weights @ grid) < 4 * error
