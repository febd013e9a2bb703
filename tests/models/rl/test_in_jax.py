"""V-trace as it is called from someone's own JAX code, with the mistakes that people make."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import probgraph as pg
from probgraph.models import rl

TIME, BATCH, ACTIONS = 5, 3, 4

rng = np.random.default_rng(0)
V_TM1, V_T, REWARDS = rng.standard_normal((3, TIME, BATCH), np.float32)
LOG_RHO = rng.standard_normal((TIME, BATCH), np.float32)
DONE = rng.random((TIME, BATCH)) < 0.3
DISCOUNTS = np.float32(0.9 * ~DONE)
LOGITS = rng.standard_normal((TIME, BATCH, ACTIONS), np.float32)
TAKEN = rng.integers(ACTIONS, size=(TIME, BATCH))
BEHAVIOUR = np.log(rng.uniform(0.1, 0.9, (TIME, BATCH))).astype(np.float32)

COMMON = {"r_t": REWARDS, "discount_t": DISCOUNTS}
STEPS = {"v_tm1": V_TM1, "v_t": V_T, **COMMON, "rho_tm1": np.exp(LOG_RHO)}
PLAYED = {"logits_tm1": LOGITS, "a_tm1": TAKEN, "behaviour_log_prob_tm1": BEHAVIOUR}
ARGUMENTS = {
    rl.vtrace: STEPS,
    rl.leaky_vtrace: STEPS | {"alpha_": 0.5},
    rl.vtrace_targets: STEPS,
    rl.impala_loss: PLAYED | {"v_tm1": V_TM1, "v_t": V_T, **COMMON},
    rl.q_learning_loss: {"q_tm1": LOGITS, "a_tm1": TAKEN, **COMMON, "q_t": -LOGITS},
}


def assert_same(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6, equal_nan=False, strict=True)


@pytest.mark.quick_for("True")
@pytest.mark.parametrize("x64", [False, True])
def test_vtrace_replaces_rlax_with_every_option_traced(x64):
    rlax = pytest.importorskip("rlax")
    batch_major = [x.T for x in STEPS.values()]

    def run(vtrace):
        def cost(arrays, lambda_, stop):
            return jnp.sum(jax.vmap(lambda *x: vtrace(*x, lambda_, 2.0, stop))(*arrays) ** 2)

        both = jax.jit(jax.value_and_grad(cost, (0, 1)))
        return [both(batch_major, np.float32(0.9), stop) for stop in (True, False)]

    with jax.enable_x64(x64):
        assert_same(run(pg.to_jax(rl.vtrace)), run(rlax.vtrace))


@pytest.mark.slow
def test_optax_steps_on_the_impala_loss_equal_those_on_rlax():
    rlax = pytest.importorskip("rlax")
    impala_loss, optimizer = pg.to_jax(rl.impala_loss), optax.sgd(0.5, momentum=0.9)

    def ours(logits, v):
        steps = v[:-1], v[1:], REWARDS, 0.9
        return impala_loss(logits, TAKEN, BEHAVIOUR, *steps, terminated=np.float32(DONE)).total

    def theirs(logits, v):
        log_p = jax.nn.log_softmax(logits)
        taken = jnp.take_along_axis(log_p, TAKEN[..., None], -1)[..., 0]
        steps = v[:-1], v[1:], REWARDS, DISCOUNTS, jnp.exp(taken - BEHAVIOUR)
        errors, advantages, _ = jax.vmap(rlax.vtrace_td_error_and_advantage, 1, 1)(*steps)
        policy, entropy = -jax.lax.stop_gradient(advantages) * taken, -jnp.exp(log_p) * log_p
        return jnp.mean(policy + errors**2 / 4 - 0.01 * entropy.sum(-1))

    def train(loss):
        def step(carry, _):
            params, state = carry
            value, gradient = jax.value_and_grad(lambda params: loss(*params))(params)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(params, updates), state), value

        params = LOGITS, np.vstack([V_TM1, V_T[-1]])
        return jax.lax.scan(step, (params, optimizer.init(params)), length=10)

    assert_same(train(ours), train(theirs))


def test_a_traced_huber_delta():
    rlax = pytest.importorskip("rlax")
    arrays = [x[0] for x in ARGUMENTS[rl.q_learning_loss].values()]
    found = jax.jit(pg.to_jax(rl.q_learning_loss))(*arrays, huber_delta=0.5)
    assert_same(
        found,
        jax.jit(lambda *x: rlax.huber_loss(jax.vmap(rlax.q_learning)(*x), 0.5).mean())(*arrays),
    )


@pytest.mark.parametrize("function", ARGUMENTS)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"r_t": REWARDS.T}, pg.ShapeError, r"r_t must have the shape.*\(5, 3\).*\(3, 5\)"),
        ({"r_t": REWARDS[1:]}, pg.ShapeError, r"r_t must have the shape.*\(5, 3\).*\(4, 3\)"),
        ({"discount_t": DONE}, TypeError, r"give gamma \* \(1 - done\)"),
    ],
)
def test_mistakes_of_shape_and_dtype_are_errors_under_jit(function, change, error, message):
    with pytest.raises(error, match=message):
        jax.jit(pg.to_jax(function))(**ARGUMENTS[function] | change)


ADDITIVE_MASK = np.float32(-1e9 * (np.arange(ACTIONS) != TAKEN[..., None]))


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (rl.vtrace, {"rho_tm1": LOG_RHO}, "give ratios, not logs"),
        (rl.vtrace_targets, {"rho_tm1": LOG_RHO}, "give ratios, not logs"),
        (rl.vtrace_targets, {"terminated": DISCOUNTS}, "erminated must be booleans"),
        (rl.impala_loss, {"behaviour_log_prob_tm1": np.exp(BEHAVIOUR)}, "give log probabilities"),
        (rl.impala_loss, {"action_mask": ADDITIVE_MASK}, "mask must be booleans"),
        (rl.q_learning_loss, {"terminated": DISCOUNTS}, "erminated must be booleans"),
        (rl.q_learning_loss, {"huber_delta": -1.0}, "huber_delta must be positive"),
    ],
)
def test_bad_values_give_nan_under_jit_and_an_error_on_the_graph(function, change, message):
    arguments = ARGUMENTS[function] | change
    first, *_ = jax.tree.leaves(jax.jit(pg.to_jax(function))(**arguments))
    assert np.isnan(first).any()
    with pytest.raises(ValueError, match=message):
        function(**arguments)


def test_log_ratios_passed_at_call_time_are_refused():
    rho = pg.matrix("rho", "float32")
    with pytest.raises(ValueError, match="give ratios, not logs"):
        rl.vtrace(**STEPS | {"rho_tm1": rho}).eval({rho: LOG_RHO})


def test_errors_say_how_to_call_from_jax():
    with pytest.raises(TypeError, match=r"use pg\.to_jax\(function\)"):
        jax.jit(rl.vtrace)(**STEPS)
    sample = pg.to_jax(rl.sample_actions)
    for key in jax.random.key(0), jax.random.PRNGKey(0):
        with pytest.raises(TypeError, match="takes a JAX key as key="):
            sample(key, LOGITS)


@pytest.mark.slow
def test_no_setting_of_the_process_changes():
    script = """
import os, jax
def settings():
    return dict(jax.config.values), os.environ.get("XLA_FLAGS")
before = settings()
import probgraph as pg
from probgraph.models import rl
x = jax.numpy.ones(3)
assert jax.jit(jax.grad(lambda v: pg.to_jax(rl.vtrace)(v, x, x, 0.9, x).sum()))(x).dtype == x.dtype
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow  # only then does LLVM optimise
def test_the_nan_of_a_failed_check_survives_exp_in_float32():
    """These arguments give a program in which jax 0.10 would fold a constant NaN away."""
    arguments = LOGITS, TAKEN, np.exp(BEHAVIOUR), V_TM1, V_T, REWARDS, 0.9
    loss = pg.to_jax(rl.impala_loss)(*arguments)
    assert np.isnan([loss.total, loss.policy, loss.value]).all()
