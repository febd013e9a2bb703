import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph.models import rl

TIME, BATCH, ACTIONS = 5, 3, 4


@pytest.fixture(scope="module")
def impala():
    logits, values = pg.tensor("logits", (TIME, BATCH, ACTIONS)), pg.matrix("values")
    actions, mask = pg.matrix("actions", "int64"), pg.tensor("mask", logits.shape, bool)
    behaviour, rewards = pg.matrix("behaviour"), pg.matrix("rewards")
    loss = rl.impala_loss(
        logits, actions, behaviour, values[:-1], values[1:], rewards, 0.9,
        action_mask=mask, lambda_=0.8, value_cost=0.3, entropy_cost=0.2,
    )  # fmt: skip
    outputs = [loss, *pg.grad(loss.total, [logits, values])]
    return pg.function([logits, values, actions, behaviour, rewards, mask], outputs)


@pytest.fixture
def played():
    rng, shape = np.random.default_rng(0), (TIME, BATCH)
    actions = rng.integers(ACTIONS, size=shape)
    return {
        "logits": rng.normal(size=(*shape, ACTIONS)),
        "values": rng.normal(size=(TIME + 1, BATCH)),
        "actions": actions,
        "behaviour": np.log(rng.uniform(0.1, 0.9, shape)),
        "rewards": rng.normal(size=shape),
        "mask": (rng.random((*shape, ACTIONS)) < 0.6) | (actions[..., None] == np.arange(ACTIONS)),
    }


def test_the_impala_loss_and_its_gradient_equal_those_from_rlax(impala, played):
    rlax = pytest.importorskip("rlax")

    def column(logits, values, actions, behaviour, rewards, mask):
        logits, ones = jnp.where(mask, logits, -1e4), jnp.ones(TIME)
        rho = jnp.exp(rlax.softmax().logprob(actions, logits) - behaviour)
        trace = rlax.vtrace_td_error_and_advantage(
            values[:-1], values[1:], rewards, 0.9 * ones, rho, 0.8
        )
        policy = rlax.policy_gradient_loss(logits, actions, trace.pg_advantage, ones)
        value, entropy = rlax.l2_loss(trace.errors).mean(), -rlax.entropy_loss(logits, ones)
        return jnp.stack([policy + 0.3 * value - 0.2 * entropy, policy, value, entropy])

    def total(*arrays):
        parts = jax.vmap(column, 1)(*arrays).mean(0)
        return parts[0], parts

    with jax.enable_x64():
        gradients, parts = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*played.values())
    for found, expected in zip(impala(**played), [parts, *gradients]):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("filler", [np.nan, np.inf, -np.inf])
def test_the_logit_of_a_masked_action_has_no_effect(impala, played, filler):
    played["mask"][2, 1], played["actions"][2, 1], played["behaviour"][2, 1] = False, -1, filler
    expected = impala(**played)
    played["logits"][~played["mask"]] = filler
    if filler == -np.inf:
        played["mask"][:] = True
    for x, y in zip(impala(**played), expected):
        assert np.isfinite(x).all()
        np.testing.assert_array_equal(x, y)


def test_an_impossible_action_is_an_error(impala, played):
    played["mask"][0, 0] = np.arange(ACTIONS) != played["actions"][0, 0]
    with pytest.raises(ValueError, match="action was taken that is ruled out"):
        impala(**played)
    played["actions"][0, 0] = -1
    with pytest.raises(ValueError, match="chosen action is outside the range from 0 to 3"):
        impala(**played)


def test_probabilities_are_not_taken_for_their_logs_nor_logs_for_ratios(impala, played):
    with pytest.raises(ValueError, match="give log probabilities"):
        impala(**played | {"behaviour": np.exp(played["behaviour"])})
    with pytest.raises(ValueError, match="give ratios, not logs"):
        rl.vtrace_targets([0.0], [0.0], [1.0], 0.9, np.log([0.5]))


def test_no_action_is_made_up_from_nan():
    logits = pg.vector("logits", "float32")
    drawn = rl.sample_actions(pg.RandomStream(0), logits)
    action, log_prob = jax.jit(pg.to_jax([logits], drawn))(
        np.float32([0, np.nan]), key=jax.random.key(0)
    )
    assert action == -1
    assert np.isnan(log_prob)
    for bad in np.nan, np.inf:
        with pytest.raises(ValueError, match="logits that are NaN or"):
            rl.sample_actions(pg.RandomStream(0), [0, bad])


def test_the_entropy_with_an_action_ruled_out():
    logits = pg.vector("logits")
    entropy = rl.policy_entropy(logits)
    function = pg.function([logits], [entropy, pg.grad(entropy, logits)])
    value, gradient = function([0, np.log(3), -np.inf])
    assert value == pytest.approx(0.56233514461881, abs=1e-13)
    np.testing.assert_allclose(gradient, [0.2059898, -0.2059898, 0], atol=1e-7)
    np.testing.assert_array_equal(np.hstack(function([-np.inf] * 3)), 0)
    assert np.isnan(function([0, np.nan, 0])[0])


def test_actions_are_drawn_from_the_masked_softmax():
    logits, mask, count = np.float32([1, 9, -1, 0]), pg.vector("mask", bool), 20_000
    rows = [pg.broadcast_to(x, (count, 4)) for x in (logits, mask)]
    draw = pg.function([mask], rl.sample_actions(pg.RandomStream(0), rows[0], action_mask=rows[1]))
    actions, log_probs = draw([True, False, True, True])
    chances = special.softmax(np.float64([1, -np.inf, -1, 0]))
    np.testing.assert_allclose(np.exp(log_probs), np.float32(chances[actions]), 1e-6, strict=True)
    counts = np.bincount(actions)
    assert counts[1] == 0
    assert stats.chisquare(np.delete(counts, 1), count * np.delete(chances, 1)).pvalue > 1e-3
    with pytest.raises(ValueError, match="every action is ruled out"):
        draw([False] * 4)


@pytest.mark.parametrize(("double", "delta"), [(False, None), (True, 1.0)])
def test_q_learning_equals_the_rule_row_by_row(double, delta):
    rng, count = np.random.default_rng(0), 40
    q_tm1, q_t, selector = rng.normal(size=(3, count, ACTIONS)).astype(np.float32)
    actions, rewards = rng.integers(ACTIONS, size=count), rng.standard_normal(count, np.float32)
    mask, terminated = rng.random(q_t.shape) < 0.5, rng.random(count) < 0.2
    mask[0], terminated[0], q_t[terminated], q_t[~mask] = False, False, np.nan, np.nan
    errors = rewards - q_tm1[np.arange(count), actions]
    for row in np.flatnonzero(mask.any(1) & ~terminated):
        best = max(np.flatnonzero(mask[row]), key=(selector if double else q_t)[row].__getitem__)
        errors[row] += 0.9 * q_t[row, best]

    inputs = [pg.matrix(dtype="float32") for _ in range(2)]
    loss = rl.q_learning_loss(
        inputs[0], actions, rewards, 0.9, inputs[1], terminated=terminated, action_mask=mask,
        q_t_selector=selector if double else None, huber_delta=delta,
    )  # fmt: skip
    gradients = pg.grad(loss, inputs, disconnected_inputs="ignore")
    value, own, other = pg.function(inputs, [loss, *gradients])(q_tm1, q_t)
    limit = delta or 1e9
    assert value.dtype == np.float32
    assert value == pytest.approx(special.huber(limit, errors).mean(), rel=1e-5)
    slopes = -np.clip(errors, -limit, limit) / count
    np.testing.assert_allclose(own, slopes[:, None] * np.eye(ACTIONS)[actions], atol=1e-7)
    assert not other.any()


def test_wrong_shapes_are_refused():
    q, row = np.ones((3, 2), np.float32), np.ones(3, np.float32)
    actions = np.zeros(3, np.uint8)
    assert rl.impala_loss(q, actions, -row, row, row, row, 0.9).total.dtype == np.float32
    with pytest.raises(
        pg.ShapeError, match="logits_tm1 needs an axis for time and one for actions"
    ):
        rl.impala_loss(row, actions, row, row, row, row, 0.9)
    with pytest.raises(pg.ShapeError, match="v_tm1 must have the shape of logits_tm1 without"):
        rl.impala_loss(q, actions, row, row[:, None], row, row, 0.9)
    with pytest.raises(pg.ShapeError, match="action_mask must have the shape of logits"):
        rl.impala_loss(q, actions, row, row, row, row, 0.9, action_mask=[True, False])
    with pytest.raises(pg.ShapeError, match="r_t must have the shape of q_tm1 without"):
        rl.q_learning_loss(q, actions, row[:, None], 0.9, q)
    with pytest.raises(TypeError, match="must be integers"):
        rl.q_learning_loss(q, row, row, 0.9, q)
