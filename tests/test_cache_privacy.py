"""No entry point leaves data in the disk cache. The entries are searched for marked values."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import optax
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import cache, hoisting, xla
from probgraph.models.training import Trainer, epochs

X, Y = np.random.default_rng(0).uniform(0.5, 1.5, (2, 5))
LONG = np.random.default_rng(1).uniform(0.5, 1.5, 300)
SCALAR, COUNT = 0.7182736455463728, 918_273_645
STATISTICS = [f(x) for x in (X, Y, LONG) for f in (np.sum, np.mean, np.std, lambda x: x @ x)]
MARKS = np.concatenate([X, Y, LONG, STATISTICS, [SCALAR, COUNT]])
QUIET = {"seed": 1, "progress": False}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBGRAPH_CACHE", str(tmp_path))
    monkeypatch.setattr(xla, "_MIN_COMPILE_SECONDS", 0)
    xla._in_memory.cache_clear()
    yield tmp_path
    xla._in_memory.cache_clear()


def decoded(path):
    """An entry's bytes, which are not compressed, and the text of its program."""
    content = path.read_bytes()
    _, in_tree, _ = pickle.loads(content[cache._DIGEST_BYTES :])
    return content + cache.load(path, jax.devices()[:1], in_tree).as_text().encode()


def marks_in(folder):
    """A float's last byte is left out of the search, since the order of a sum changes it."""
    content = b"".join(map(decoded, folder.iterdir()))
    return [x for x in MARKS if x.tobytes()[1:] in content or f"{x:.15g}".encode() in content]


def model():
    m = pg.Model()
    b = m.latent("b", dist.Normal(Y.mean(), Y.std()))
    _, level = pg.loop(lambda c, x: (c / 2 + SCALAR * b * x, c), 0.0, m.data("x", X))
    m.deterministic("scaled", b * X / X.sum())
    m.observe("y", dist.Normal(level, 1), Y)
    m.observe("long", dist.Normal(b, 5), LONG)
    m.observe("one", dist.Normal(b, 1), SCALAR)
    m.observe("count", dist.Poisson(1e9 * pg.exp(b / 1e4 - 0.085)), COUNT)
    return m


def imported():
    def program(x, y):
        b = numpyro.sample("b", nd.Normal(y.mean(), y.std()))
        numpyro.sample("y", nd.Normal(b * x + SCALAR, 1), obs=y)

    return pg.from_numpyro(program, X, Y)


def hidden_path():
    m = pg.Model()
    b = m.latent("b", dist.Normal(0, 1))
    process = pg.MarkovProcess(SCALAR, lambda rng, z, x: rng.normal(b * z + x, X.std()), inputs=X)
    m.observe("y", dist.Normal(m.latent("path", process), 1), Y)
    return m


def function():
    a, n = pg.vector("a"), pg.scalar("n", "int64")
    looped, _ = pg.loop(lambda c, x: (SCALAR * c + x, None), 0.0, a)
    found = pg.function([a, n], [a * X + Y.mean(), looped, n + COUNT])(np.ones(5), 1)
    np.testing.assert_allclose(found[0], X + Y.mean(), 1e-15)
    assert found[1:] == pytest.approx([(1 - SCALAR**5) / (1 - SCALAR), COUNT + 1], 1e-14)


def decay(method):
    a = pg.scalar("a")
    path = pg.odeint(lambda y, t: -SCALAR * a * y, Y, np.array([0.0, 1.0]), method=method)
    np.testing.assert_allclose(path.eval({a: 1.0})[-1], Y * np.exp(-SCALAR), 1e-4)


def stiff():
    pytest.importorskip("diffrax")
    decay("kvaerno5")


def wrapped():
    a = pg.scalar("a")
    pg.wrap_jax(lambda a: jnp.sum(jnp.sin(a * LONG)) + SCALAR * a)(a).eval({a: 1.0})


def predictive():
    idata = pg.sample(model(), 50, chains=1, log_likelihood=True, **QUIET)
    pg.sample_predictive(model(), idata, seed=1)


def train():
    def loss(params, batch, context):
        return pg.mean((params["w"] * batch * X - Y) ** 2)

    trainer = Trainer(loss, {"w": np.ones(5)}, optax.sgd(0.1), epochs(np.ones((4, 5)), 2), seed=0)
    trainer.run(1, progress=False)


# Each with the least number of programs that it stores.
USES = {
    "function": (function, 1),
    "ode": (lambda: decay("dopri5"), 1),
    "stiff": (stiff, 1),
    "wrap_jax": (wrapped, 0),
    "sample_prior": (lambda: pg.sample_prior(model(), 10, seed=1), 1),
    "sample_predictive": (predictive, 3),
    "numpyro": (lambda: pg.sample(model(), 9, chains=1, warmup=9, sampler="numpyro", **QUIET), 1),
    "variational": (lambda: pg.fit_variational(model(), 10, max_steps=500, **QUIET), 1),
    "from_numpyro": (lambda: pg.sample(imported(), 10, chains=1, **QUIET), 2),
    "lanes": (lambda: pg.sample(model(), 10, chains=16, sampler="chees", warmup=20, **QUIET), 2),
    "nested": (lambda: pg.nested_sample(model(), max_calls=5000, **QUIET).to_arviz(), 2),
    "laplace": (lambda: pg.laplace(model(), 10, seed=1), 2),
    "particles": (lambda: pg.particle_filter(hidden_path(), {"b": 0.5}, seed=1), 1),
    "trainer": (train, 0),
}


@pytest.mark.quick_for("function", "wrap_jax")
@pytest.mark.ci_for("function", "ode", "wrap_jax", "sample_prior", "sample_predictive", "numpyro")
@pytest.mark.parametrize("name", USES)
def test_no_entry_holds_data(folder, name):
    use, stored = USES[name]
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        use()
    assert len(list(folder.iterdir())) >= stored
    assert marks_in(folder) == []


def test_search_detects_constants_that_are_compiled_in(folder, monkeypatch):
    monkeypatch.setattr(hoisting.HoistedConstants, "_stays_in_code", lambda *_: True)
    function()
    assert {*X, Y.mean(), SCALAR, COUNT} <= set(marks_in(folder))


def test_a_program_that_reads_a_constant_in_another_way_is_not_stored(folder, monkeypatch):
    monkeypatch.setattr("probgraph.core.graph.leaves.traced_constant", lambda value: value)
    function()
    assert not list(folder.iterdir())
