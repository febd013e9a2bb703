"""Chains of discrete latents that are summed out, against a sum over every path."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.body import every_node
from probgraph.core.graph.node import toposort
from probgraph.core.graph.traversal import evaluate
from probgraph.ppl.density.discrete.repeats import without_repeats
from probgraph.ppl.density.joint import Density
from probgraph.ppl.density.marginalisation import CHAINS, draw_all
from probgraph.ppl.density.pointwise import log_likelihood_terms
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Latent, Term
from probgraph.ppl.unit_cube.cube import CubeLikelihood

Y = np.array([0.3, 1.9, -0.4, 1.1, 2.2, 0.1, 0.8, 1.4])
RNG = np.random.default_rng(0)
MOVES, PAIRS = RNG.normal(size=(3, 3)), RNG.normal(size=(2, 2, 2))


def moves(a, count=3):
    return pg.special.softmax(a * MOVES[:count, :count], -1)


def markov(transition, steps, shape=()):
    def generate(rng):
        def step(before):
            return dist.Categorical(transition[before]).sample(rng)

        return pg.scan(step, outputs_info=[np.zeros(shape, int)], n_steps=steps)[0]

    return dist.Derived(generate)


def emit(m, mean):
    m.observe("y", dist.Normal(mean, 0.8), Y[: mean.size].reshape(mean.shape))


def first_order(m, a):
    emit(m, a * m.latent("z", markov(moves(a), 5)))


def second_order(m, a):
    def generate(rng):
        def step(older, newer):
            return dist.Categorical(logits=(a * PAIRS)[older, newer]).sample(rng)

        start = {"initial": np.array([1, 0]), "taps": [-2, -1]}
        return pg.scan(step, outputs_info=[start], n_steps=7)[0]

    emit(m, a * m.latent("z", dist.Derived(generate)))


def individuals(m, a):
    emit(m, a * m.latent("z", markov(moves(a, 2), 4, (2,))))


def batch_of_chains(m, a):
    emit(m, a * m.latent("z", markov(moves(a, 2), 4), shape=(2, 4)))


def drawn_start(m, a):
    def generate(rng):
        first = dist.Categorical(np.array([0.2, 0.8])).sample(rng)
        rest, _ = pg.scan(
            lambda z: dist.Categorical(moves(a, 2)[z]).sample(rng), outputs_info=[first], n_steps=5
        )
        return pg.concatenate([first[None], rest])

    emit(m, a * m.latent("z", dist.Derived(generate)))


def indexed(m, a):
    z = m.latent("z", dist.DiscreteUniform(1, 3), shape=5)
    m.factor("moves", pg.log(moves(a))[z[:-1] - 1, z[1:] - 1])
    emit(m, a * z)


def ising_ring(m, a):
    z = m.latent("z", dist.Bernoulli(0.4), shape=8)
    m.factor("ties", 1.0 - a * pg.sum(z != pg.roll(z, 1)) / 2)
    emit(m, a * z)


def shuffled_rows(m, a):
    previous = np.array([5, 0, 7, 0, 0, 1, 3, 6])
    is_first = np.isin(np.arange(8), [1, 3])
    z = m.latent("z", dist.Bernoulli(0.5), shape=8)
    m.factor("moves", pg.where(is_first, 0, pg.log(moves(a, 2))[z[previous], z]))
    emit(m, a * z)


def ragged(m, a):
    """One chain among many single entries, which share lanes."""
    z = m.latent("z", dist.Bernoulli(0.3), shape=12)
    m.factor("moves", pg.log(moves(a, 2))[z[2:8], z[3:9]])
    emit(m, a * z[4:])


def factorial(m, a):
    emit(m, m.latent("w", markov(moves(a, 2), 3)) - a * m.latent("z", markov(moves(-a), 3)))


def mixed_emissions(m, a):
    z = m.latent("z", markov(moves(a, 2), 4))
    emit(m, a * z + m.latent("label", dist.Bernoulli(0.2 + 0.5 * z)))


def classes(m, a):
    kind = m.latent("kind", dist.Bernoulli(0.3), shape=2)
    shift = m.latent("shift", dist.Bernoulli(0.6))
    emit(m, m.latent("z", markov(moves(a, 2), 3, (2,))) * (a + kind) - shift)


def switching_autoregression(m, a):
    z = m.latent("z", markov(moves(a, 2), 6))
    emit(m, pg.stack([a, -0.5])[z] * np.append(0, Y[:5]) + z)


def absorbing(m, a):
    """Left to right, with counts that the first state cannot give."""
    p = pg.sigmoid(a)
    z = m.latent(
        "z", markov(pg.stack([pg.stack([p, 1 - p, 0]), pg.stack([0, p, 1 - p]), np.eye(3)[2]]), 5)
    )
    m.observe("y", dist.Poisson(z * p), [0, 0, 2, 0, 1])


def gaps(m, a):
    z = m.latent("z", markov(moves(a), 5))
    m.observe("y", dist.Normal(a * z, 1), [0.3, np.nan, np.nan, 2.0, 1.0])


def all_tied(m, a):
    emit(m, a * pg.cumsum(m.latent("z", dist.Bernoulli(0.3), shape=4)))


CASES = [
    *(first_order, second_order, individuals, batch_of_chains, drawn_start, indexed, ising_ring),
    *(shuffled_rows, ragged, factorial, mixed_emissions, classes, switching_autoregression),
    *(absorbing, gaps, all_tied),
]
each_case = pytest.mark.parametrize("case", CASES)


def model_of(case):
    m = pg.Model()
    case(m, m.latent("a", dist.Normal(0, 1)))
    return m


def every_path(m, a):
    """All values of the discrete latents, and each term's log densities at them."""
    latents = variables_of(m, Latent)[1:]
    ranges = [
        range(int(low.eval().min()), int(high.eval().max()) + 1)
        for x in latents
        for low, high in [dist.constraints.entry_constraint(x.distribution.support).bounds]
        for _ in range(np.prod(x.shape, dtype=int))
    ]
    paths = np.array(list(itertools.product(*ranges)))
    columns = np.split(paths, np.cumsum([np.prod(x.shape, dtype=int) for x in latents])[:-1], 1)
    leaf, *leaves = bind(m, [m["a"], *(x.node for x in latents)])
    batch = {x: z.reshape(-1, *x.shape) for x, z in zip(leaves, columns)}
    terms = variables_of(m, Term)
    logs = evaluate(pg.vectorize(bind(m, [x.log_prob for x in terms]), batch), {leaf: np.array(a)})
    return paths, {x.name: y.reshape(len(paths), -1) for x, y in zip(terms, logs)}


def total(logs):
    return sum(x.sum(1) for x in logs.values())


def value_and_gradient(density, a):
    at = {density.position: np.array([a]), density.centring: np.ones(density.centring.shape)}
    return np.append(*evaluate(density.value_and_grad(), at))


@pytest.mark.quick_for("first_order")
@each_case
def test_the_density_and_its_gradient_equal_a_sum_over_all_paths(case):
    m = model_of(case)
    low, value, high = (
        special.logsumexp(total(every_path(m, 0.7 + h)[1])) for h in (-1e-5, 0, 1e-5)
    )
    assert_allclose(value_and_gradient(Density(m), 0.7), [value, (high - low) / 2e-5], rtol=1e-7)


@pytest.mark.quick_for("second_order")
@each_case
def test_paths_are_drawn_from_their_joint_conditional(case):
    m, count = model_of(case), 20_000
    paths, logs = every_path(m, 0.7)
    leaf, *leaves = bind(m, [x.node for x in variables_of(m, Latent)])
    uniform = pg.tensor("uniform", paths.shape[1])
    drawn = pg.concatenate([pg.ravel(x) for x in draw_all(Density(m).summed, leaves, uniform)])
    numbers = np.random.default_rng(1).random((count, paths.shape[1]))
    (draws,) = evaluate([pg.vectorize(drawn, {uniform: numbers})], {leaf: np.array(0.7)})
    digits = 4 ** np.arange(paths.shape[1])[::-1]
    seen = np.bincount(np.searchsorted(paths @ digits, draws @ digits), minlength=len(paths))
    expected = count * special.softmax(total(logs))
    assert not seen[expected == 0].any()
    bins = np.unique(
        np.where(expected < 5, expected.argmax(), range(len(paths))), return_inverse=True
    )[1]
    assert stats.chisquare(np.bincount(bins, seen), np.bincount(bins, expected)).pvalue > 1e-4


@pytest.mark.quick_for("absorbing")
@each_case
def test_the_pointwise_log_likelihood_is_given_the_other_observations(case):
    m = model_of(case)
    _, logs = every_path(m, 0.7)
    rows = range(logs["y"].shape[1])
    without = [special.logsumexp(total(logs | {"y": np.delete(logs["y"], i, 1)})) for i in rows]
    (found,) = evaluate([log_likelihood_terms(m)["y"].node], {bind(m, [m["a"]])[0]: np.array(0.7)})
    assert_allclose(found.ravel(), special.logsumexp(total(logs)) - np.array(without), atol=1e-10)


@pytest.mark.slow
def test_a_transition_probability_of_zero_keeps_its_gradient():
    m = pg.Model()
    a = m.latent("a", dist.Normal(0, 1))
    emit(m, 1.0 * m.latent("z", markov(pg.stack([pg.stack([1 - a, a]), np.array([0.3, 0.7])]), 5)))
    value, high = (special.logsumexp(total(every_path(m, a)[1])) for a in (0.0, 1e-9))
    assert_allclose(value_and_gradient(Density(m), 0.0), [value, (high - value) / 1e-9], rtol=1e-5)


def long_chain(steps):
    m, y = pg.Model(), np.random.default_rng(0).normal(size=steps)
    a = m.latent("a", dist.Normal(0, 1))
    m.observe("y", dist.Normal(a * m.latent("z", markov(moves(a), steps)), 0.8), y)
    return m, y


@pytest.mark.slow
def test_a_long_chain_equals_a_hidden_markov_model_and_its_graph_does_not_grow():
    m, y = long_chain(3000)
    other = pg.Model()
    a = other.latent("a", dist.Normal(0, 1))
    states = dist.Normal(a * np.arange(3), 0.8)
    other.observe("y", dist.HiddenMarkovModel(moves(a)[0], moves(a), states, num_steps=3000), y)
    density, results = Density(m), []
    for each in density, Density(other):
        compiled = pg.function([each.position], each.value_and_grad())
        results.append(np.append(*compiled(np.array([0.7]))))
    assert_allclose(*results, rtol=1e-9)
    sizes = [len(list(every_node(x.value()))) for x in (density, Density(long_chain(30_000)[0]))]
    assert sizes[0] == sizes[1]


@pytest.mark.slow
def test_repeated_entries_are_computed_once_and_keep_their_gradients():
    x, rows = pg.tensor("x", (3, 2)), RNG.integers(3, size=(4, 50))
    logs = pg.log(x)[rows, 0] * (rows % 2) - pg.logsumexp(x[rows], -1)
    table = pg.concatenate(
        [pg.where(rows < 2, logs, 0), 1 / (x[0, 0] * np.where(rows, 0.0, -0.0)) > 0]
    )
    (fewer,) = without_repeats([table])
    assert max(y.size for y in toposort([fewer]) if y.op in (pg.log, pg.multiply)) <= 6
    at = {x: np.array([[0.2, 0.5], [1.5, -1.0], [-3.0, 2.0]])}  # the last row's log is not taken
    for ours, plain in zip(*(evaluate([y, pg.grad(pg.sum(y**2), x)], at) for y in (fewer, table))):
        assert_allclose(ours, plain, equal_nan=False)


@pytest.mark.slow
def test_a_series_that_a_chain_drives_is_summed_but_has_no_pointwise_terms():
    y, m, plain = np.sin(np.arange(40)), pg.Model(), pg.Model()

    def state(model):
        a = model.latent("a", dist.Normal(0, 1))
        return model.latent("z", markov(moves(a, 2), 40))

    def series(rng):
        return pg.scan(lambda z, x: rng.normal(z * x, 1 + z), state(m), outputs_info=[0.0])[0]

    m.observe("y", dist.Derived(series), y)
    z = state(plain)
    plain.observe("y", dist.Normal(z * np.append(0, y[:-1]), 1 + z), y)
    assert_allclose(*(value_and_gradient(Density(x), 0.7) for x in (m, plain)))
    with pytest.raises(pg.NotSummableError, match=r"latent 'z'.*joint=True"):
        log_likelihood_terms(m)


def test_a_grid_too_wide_to_sum_is_refused_by_name():
    m = pg.Model()
    z = m.latent("z", dist.Bernoulli(0.5), shape=(30, 30))
    m.factor("ties", pg.sum(z[1:] == z[:-1]) + pg.sum(z[:, 1:] == z[:, :-1]))
    with pytest.raises(pg.NotSummableError, match=r"'z'.*factor 'ties' depends on several"):
        m.explain()


@pytest.mark.slow
def test_explain_and_the_cube_know_of_the_chain():
    m = model_of(second_order)
    assert "latent 'z', over 2 values, along a chain of order 2" in m.explain()
    assert CubeLikelihood(m).owners == ["a"]
    assert set(CubeLikelihood(m, CHAINS).owners) == {"a", "z"}
