import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.models import rl

NAMES = "v_tm1", "v_t", "r_t", "discount_t", "rho_tm1"


def random_steps(shape, seed=0):
    rng = np.random.default_rng(seed)
    discount = rng.uniform(0.5, 1, shape) * (rng.random(shape) > 0.2)
    return *rng.normal(size=(3, *shape)), discount, rng.lognormal(size=shape)


def papers_sum(v_tm1, v_t, r, discount, rho, alpha, lambda_, clip):
    """Equation 1 of Espeholt et al., less V(x_s), with the leaky ratios of Zahavy et al."""
    weight = alpha * jnp.minimum(clip, rho) + (1 - alpha) * rho
    c = lambda_ * (alpha * jnp.minimum(1, rho) + (1 - alpha) * rho)
    delta, steps = weight * (r + discount * v_t - v_tm1), range(len(r))
    return jnp.stack(
        [
            sum(math.prod(discount[i] * c[i] for i in steps[s:t]) * delta[t] for t in steps[s:])
            for s in steps
        ]
    )


def by_rlax(v_tm1, v_t, r, discount, rho, alpha, lambda_, clip, stop=False):
    rlax = pytest.importorskip("rlax")

    def column(*arrays):
        return rlax.leaky_vtrace(*arrays[:5], alpha, arrays[5], clip, stop)

    return jax.vmap(column, 1, 1)(v_tm1, v_t, r, discount, rho, lambda_)


@pytest.mark.quick_for("by_rlax-False")
@pytest.mark.parametrize(
    ("oracle", "stop"), [(papers_sum, False), (by_rlax, False), (by_rlax, True)]
)
def test_values_and_gradients_agree(oracle, stop):
    shape, rng = (4, 30), np.random.default_rng(1)
    values = [*random_steps(shape), 0.7, rng.uniform(0.5, 1, shape), 1.5]
    inputs, weights = [pg.tensor(shape=[None] * np.ndim(x)) for x in values], rng.normal(size=shape)
    errors = rl.leaky_vtrace(*inputs, stop_target_gradients=stop)
    gradients = pg.grad(pg.sum(weights * errors**2), inputs, disconnected_inputs="ignore")
    found = pg.function(inputs, [errors, *gradients])(*values)

    def expected(*values):
        errors, pull = jax.vjp(lambda *x: oracle(*x, *[True] * stop), *values)
        return errors, *pull(2 * weights * errors)

    with jax.enable_x64():
        for x, y in zip(found, jax.jit(expected)(*values), strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-11, atol=1e-12)


def test_vtrace_under_jax_equals_rlax_in_float32():
    rlax = pytest.importorskip("rlax")
    inputs = [pg.vector(name, "float32") for name in NAMES]
    values = [x.astype(np.float32) for x in random_steps((5, 20))]
    lambda_ = np.linspace(0.5, 1, 20, dtype=np.float32)

    def ours(*values):
        return pg.to_jax(inputs, rl.vtrace(*inputs, lambda_, 2.0))(*values)

    def run(vtrace):
        cost = jax.value_and_grad(lambda *x: jnp.sum(vtrace(*x) ** 2), range(5))
        return jax.tree.leaves(jax.jit(jax.vmap(cost))(*values))

    expected = run(lambda *x: rlax.vtrace(*x, lambda_, 2.0))
    for x, y in zip(run(ours), expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5, strict=True)


def test_the_signatures_are_the_published_ones():
    options = {"lambda_": 1.0, "clip_rho_threshold": 1.0, "stop_target_gradients": True}
    for function, extra in (rl.vtrace, {}), (rl.leaky_vtrace, {"alpha_": 1.0}):
        found = [(x.name, x.default) for x in inspect.signature(function).parameters.values()]
        assert found == [*((x, inspect.Parameter.empty) for x in NAMES), *(extra | options).items()]


@pytest.fixture(scope="module")
def targets():
    inputs = [pg.vector(name) for name in NAMES[:3]] + [pg.vector("rho")]
    ends = {name: pg.vector(name, bool) for name in ("terminated", "truncated")}
    found = rl.vtrace_targets(*inputs[:3], 0.9, inputs[3], **ends)
    return pg.function([*inputs, *ends.values()], found)


NEVER, SECOND, LAST, NAN = [0, 0, 0], [0, 1, 0], [0, 0, 1], np.nan


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ([2, 3, 50], [3, 4, 60], [1, 1, 0], [0.5, 2, 1], NEVER, SECOND),
            ([3.57, 4.6, 54], [1.57, 1.6, 4]),
        ),
        (
            ([0.5, 1, 1.5], [1, 1.5, 10], [1, 0, 2], [1, 1, 1], NEVER, NEVER),
            ([9.91, 9.9, 11], [9.41, 8.9, 9.5]),
        ),
        (([0, 0, 0], [0, 0, 0], [0, 0, 1], [1, 1, 1], LAST, NEVER), ([0.81, 0.9, 1],) * 2),
        # A true end outranks a time limit, and neither its value nor the next episode is read.
        (
            ([0, 0, NAN], [0, NAN, 0], [0, 1, 0], [np.inf, 1, 1], SECOND, SECOND),
            ([0.9, 1, NAN],) * 2,
        ),
    ],
)
def test_worked_cases(targets, arguments, expected):
    np.testing.assert_allclose(targets(*arguments), expected, rtol=1e-14)


def test_concatenated_episodes_equal_rlax_on_each_episode():
    rlax = pytest.importorskip("rlax")
    v_tm1, v_t, r, _, rho = random_steps((3, 4))  # three episodes of four steps
    v_t[:, :-1], ends = v_tm1[:, 1:], np.arange(12)
    discount = np.where(ends == 7, 0, 0.9).reshape(3, 4)
    options = {"lambda_": 0.8, "clip_rho_threshold": 2.0, "clip_pg_rho_threshold": 1.5}
    flat = [x.ravel() for x in (v_tm1, v_t, r, rho)]
    found = rl.vtrace_targets(
        *flat[:3], 0.9, flat[3], terminated=ends == 7, truncated=ends == 3, alpha_=0.6, **options
    )
    with jax.enable_x64():
        each = jax.vmap(lambda *x: rlax.leaky_vtrace_td_error_and_advantage(*x, 0.6, **options))
        expected = jax.tree.map(np.ravel, jax.jit(each)(v_tm1, v_t, r, discount, rho))
    found = pg.function([], found)()
    np.testing.assert_allclose(found.targets, expected.errors + flat[0], rtol=1e-12)
    np.testing.assert_allclose(found.advantages, expected.pg_advantage, rtol=1e-12)


@pytest.mark.parametrize("shape", [(3, 3, 2), (1,), (0, 2)])
def test_any_batch_axes_and_a_lambda_for_each_time(shape):
    values, lambda_ = random_steps(shape), np.linspace(0.2, 1, shape[0])
    v_tm1, v_t, r, discount, rho = values
    expected, later = np.zeros(shape), 0
    for t in reversed(range(shape[0])):
        error = r[t] + discount[t] * (v_t[t] + lambda_[t] * later) - v_tm1[t]
        expected[t] = later = np.minimum(1, rho[t]) * error
    np.testing.assert_allclose(rl.vtrace(*values, lambda_).eval({}), expected, strict=True)


def test_float32_stays_float32_and_a_small_error_keeps_its_digits():
    v, whole = np.float32([1e6]), np.array([0])
    errors = rl.vtrace(v, v, np.float32([1.0]), 1, np.float32([1e-3]))
    np.testing.assert_array_equal(errors.eval({}), np.float32([1e-3]), strict=True)
    found = rl.vtrace_targets(v, v, whole, 0.9, v, terminated=[True], alpha_=0.5, lambda_=0.9)
    assert {x.dtype for x in found} == {np.dtype("float32")}


def test_vtrace_works_inside_a_model():
    *_, r, discount, rho = random_steps((6,))
    m = pg.Model()
    v = m.latent("v", dist.Normal(0, 1), shape=7)
    errors = rl.vtrace(v[:-1], v[1:], m.data("r", r), discount, rho, stop_target_gradients=False)
    m.observe("zero", dist.Normal(errors, 1), np.zeros(6))

    def by_hand(v):  # linear in v, so the posterior is Gaussian
        found = [0]
        for t in reversed(range(6)):
            found.insert(0, min(1, rho[t]) * (r[t] + discount[t] * (v[t + 1] + found[0]) - v[t]))
        return np.array(found[:-1])

    offset = by_hand(np.zeros(7))
    slope = np.transpose([by_hand(x) - offset for x in np.eye(7)])
    mode = np.linalg.solve(np.eye(7) + slope.T @ slope, -slope.T @ offset)
    np.testing.assert_allclose(pg.find_map(m, seed=0)["v"], mode, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r_t": np.ones((3, 2, 1))}, r"r_t must have the shape of v_tm1.*rank 2.*rank 3"),
        ({"v_t": np.ones((4, 2))}, r"v_t must have the shape of v_tm1.*\(3, 2\).*\(4, 2\)"),
        ({"rho_tm1": np.ones((3, 1))}, "rho_tm1 must have the shape"),
        ({"discount_t": np.ones(2)}, "discount_t must have the shape"),
        ({"lambda_": np.ones(2)}, "lambda_ must have the shape of the time axis"),
        ({"alpha_": np.ones(2)}, "alpha_ must be a scalar"),
        ({"clip_rho_threshold": np.ones(2)}, "clip_rho_threshold must be a scalar"),
        (dict.fromkeys(NAMES, 1.0), "v_tm1 needs an axis for time"),
    ],
)
def test_wrong_shapes_are_refused(change, message):
    with pytest.raises(pg.ShapeError, match=message):
        rl.leaky_vtrace(**dict.fromkeys(NAMES, np.ones((3, 2))) | change)


def test_open_lengths_are_compared_at_the_call(targets):
    with pytest.raises(ValueError, match="length of r_t along axis 0 is 1, but that of v_tm1 is 3"):
        targets(NEVER, NEVER, [1], NEVER, NEVER, NEVER)
