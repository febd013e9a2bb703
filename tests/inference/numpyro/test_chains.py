"""Imported hidden Markov and capture-recapture models, against NumPyro's enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.ops.indexing import Vindex
from scipy import special

import probgraph as pg
from probgraph.core.graph.traversal import evaluate
from probgraph.ppl.density.joint import Density

RNG = np.random.default_rng(0)
MOVES, PAIRS = RNG.normal(size=(3, 3)), RNG.normal(size=(3, 3, 3))
NOTES, LENGTHS = RNG.integers(2, size=(6, 4, 2)), np.array([6, 3, 5, 1])  # (step, tune, note)
SEEN = np.array([[1, 0, 1, 0, 0], [0, 1, 1, 0, 1], [0, 0, 0, 1, 0], [1, 0, 0, 0, 0]]).T
Y = np.array([0.3, 1.9, -0.4, 1.1, 2.2, 0.1])


def state(name, probs):
    return sample(name, nd.Categorical(probs))


def series(a, data=Y, length=None):
    def step(z, y):
        z = state("z", jax.nn.softmax(a * MOVES)[z])
        sample("y", nd.Normal(a * z, 0.8), obs=y)
        return z, None

    scan(step, 0, data, length)


def tunes(a, advance, start, history=1, lengths=LENGTHS):
    """Padded tunes, where `advance` draws the states and gives the logits of the notes."""

    def step(carry, notes):
        states, t = carry
        with plate("tunes", 4, dim=-2), handlers.mask(mask=(t < lengths)[:, None]):
            states, logits = advance(states, notes)
            with plate("notes", 2, dim=-1):
                sample("y", nd.Bernoulli(logits=logits), obs=notes)
        return (states, t + 1), None

    scan(step, (start, 0), NOTES, history=history)


def zeros(width=1):
    return jnp.zeros((4, width), jnp.int32)


def ragged(a):
    def advance(x, _):
        x = state("x", jax.nn.softmax(a * MOVES)[x])
        return x, (a * MOVES[:, :2])[x.squeeze(-1)]

    tunes(a, advance, zeros())


def autoregressive(a):
    def advance(carry, notes):
        x = state("x", jax.nn.softmax(a * MOVES)[carry[0]])
        return (x, notes), (a * PAIRS)[x, carry[1], np.arange(2)]

    tunes(a, advance, (zeros(), zeros(2)))


def factorial(a):
    def advance(carry, _):
        w = state("w", jax.nn.softmax(a * MOVES[:2, :2])[carry[0]])
        x = state("x", Vindex(jax.nn.softmax(a * PAIRS))[w, carry[1]])
        return (w, x), (a * PAIRS)[w, x, np.arange(2)]

    tunes(a, advance, (zeros(), zeros()))


def second_order(a):
    def advance(carry, _):
        x = state("x", Vindex(jax.nn.softmax(a * PAIRS))[carry])
        return (carry[1], x), (a * MOVES[:, :2])[x.squeeze(-1)]

    tunes(a, advance, (zeros(), zeros()), history=2)


def scalar_start(a):
    def step(z, y):
        with plate("units", 2):
            z = state("z", jax.nn.softmax(a * MOVES)[z])
            sample("y", nd.Normal(a * z), obs=y)
        return z, None

    scan(step, 0, Y.reshape(3, 2))


def recapture(a):
    """Cormack-Jolly-Seber: death is absorbing, and an animal counts from its first capture."""
    survival, capture = jax.nn.sigmoid(a), jax.nn.sigmoid(a / 2 - 1)

    def step(carry, seen):
        is_marked, alive = carry
        with plate("animals", 4), handlers.mask(mask=is_marked):
            p = is_marked * survival * alive + (1 - is_marked)
            alive = sample("alive", nd.Bernoulli(nd.util.clamp_probs(p)))
            sample("y", nd.Bernoulli(nd.util.clamp_probs(capture * alive)), obs=seen)
        return (is_marked | seen.astype(bool), alive), None

    scan(step, (SEEN[0].astype(bool), jnp.ones(4, jnp.int32)), SEEN[1:])


def with_prior(case):
    return lambda *args, **kwargs: case(sample("a", nd.Normal()), *args, **kwargs)


def value_and_gradient(model, a):
    density = Density(model)
    at = {density.position: np.array([a]), density.centring: np.ones(density.centring.shape)}
    return np.append(*evaluate(density.value_and_grad(), at))


def enumerated(model, a):
    from numpyro.contrib import funsor

    def log_density(a):
        return funsor.log_density(
            funsor.enum(funsor.config_enumerate(model), -3), (), {}, {"a": a}
        )[0]

    with jax.enable_x64(True):
        return np.array(jax.jit(jax.value_and_grad(log_density))(a))


# NumPyro counts each value of a padded state, where here its prior sums to one.
PADDED = (6 - LENGTHS).sum()
CASES = {
    series: 0,
    ragged: PADDED * np.log(3),
    autoregressive: PADDED * np.log(3),
    factorial: PADDED * np.log(6),
    second_order: PADDED * np.log(3),
    scalar_start: 0,
    recapture: 0,
}


@pytest.mark.slow(optimised=False)
@pytest.mark.ci_for("ragged", "second_order", "recapture")
@pytest.mark.parametrize("case", CASES)
def test_the_density_and_its_gradient_equal_numpyros_enumeration(case):
    pytest.importorskip("funsor")
    model = with_prior(case)
    ours = value_and_gradient(pg.from_numpyro(model), 0.7) + np.array([CASES[case], 0])
    assert_allclose(ours, enumerated(model, 0.7), rtol=1e-9)


@pytest.mark.slow(optimised=False)
def test_a_fit_draws_the_states_and_a_forecast_goes_on_from_them():
    def model(y, future=0):
        sample("unused", nd.Normal())
        with handlers.condition(data={"y": y}):
            series(1.0, None, len(y) + future)

    fit = pg.sample(pg.from_numpyro(model, Y), draws=1000, chains=2, seed=1, progress=False)
    ahead = pg.sample_predictive(pg.from_numpyro(model, Y, future=2), fit, seed=1)
    moves = special.softmax(MOVES, -1)
    probs = np.eye(3)[0]
    for y in Y:
        probs = special.softmax(np.log(probs @ moves) - (y - np.arange(3)) ** 2 / (2 * 0.8**2))
    last = fit["posterior"]["z"].to_numpy()[..., -1].ravel()
    assert_allclose(np.bincount(last) / 2000, probs, atol=4 * 0.5 / np.sqrt(2000))
    means = [probs @ np.linalg.matrix_power(moves, h) @ np.arange(3) for h in (1, 2)]
    found = ahead["posterior_predictive"]["y"].to_numpy()[..., -2:]
    assert_allclose(found.mean((0, 1)), means, atol=4 * found.std() / np.sqrt(2000))
