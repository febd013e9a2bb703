from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import probgraph as pg
from examples import cartpole
from probgraph.models import rl

FRAMES, LIMIT = 3, 15


@pytest.fixture(scope="module")
def played():
    environment, rng = rl.FrameStack(rl.CartPole(LIMIT), FRAMES), pg.RandomStream(0)
    episodes = rl.begin_episodes(environment, rng, 8)
    logits = np.log(np.tile(np.float32([0.4, 0.6]), (8, 1)))
    return pg.function([], rl.rollout(environment, lambda _: logits, episodes, rng, 60)[1])()


def test_the_cart_pole_obeys_lagranges_equations(played):
    before, after = (
        x[:, :, -1].reshape(-1, 4) for x in (played.observations, played.next_observations)
    )
    assert after.dtype == np.float32
    cart, pole, half = 1.0, 0.1, 0.5
    for state, action, reached in zip(before.astype(float), played.actions.ravel(), after):
        _, velocity, angle, spin = state
        coupling, weight = pole * half * np.cos(angle), pole * half * np.sin(angle)
        masses = [[cart + pole, coupling], [coupling, pole * (2 * half) ** 2 / 3]]
        forces = [(-10, 10)[action] + weight * spin**2, 9.8 * weight]
        linear, angular = np.linalg.solve(masses, forces)
        expected = state + 0.02 * np.array([velocity, linear, spin, angular])
        np.testing.assert_allclose(reached, expected, atol=1e-6)
    np.testing.assert_array_equal(played.terminated.ravel(), np.abs(after[:, 2]) > np.radians(12))


def test_episodes_end_and_begin_again(played):
    ended, age = played.terminated | played.truncated, np.zeros(8)
    assert min(played.terminated.sum(), played.truncated.sum()) > 3
    for t in range(59):
        age += 1
        np.testing.assert_array_equal(played.returns[t], age)
        np.testing.assert_array_equal(played.truncated[t], (age == LIMIT) & ~played.terminated[t])
        same = (played.observations[t + 1] == played.next_observations[t]).all((1, 2))
        np.testing.assert_array_equal(same, ~ended[t])
        age[ended[t]] = 0
    starts = played.observations[played.returns == 1][:, -1]
    assert np.abs(starts).max() < 0.05
    assert len(np.unique(starts, axis=0)) == len(starts)
    np.testing.assert_allclose(np.exp(played.log_probs), 0.4 + 0.2 * played.actions, 1e-6)


def test_a_stack_never_reaches_into_the_episode_before(played):
    seen, age = played.observations[:, :, -1], played.returns.astype(int) - 1
    time, member = np.indices(age.shape)
    expected = np.stack([seen[time - np.minimum(age, back), member] for back in (2, 1, 0)], 2)
    np.testing.assert_array_equal(played.observations, expected)
    stacked = rl.stack_frames(seen, played.terminated | played.truncated, FRAMES)
    np.testing.assert_array_equal(stacked.eval({}), expected)


def jittered(params):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: x + rng.standard_normal(x.shape, np.float32) / 20, params)


def dense(params, x):
    return x @ params["weight"] + params["bias"]


def test_the_perceptron_equals_numpy(played):
    network = rl.FrameStackMLP(4, 2, frames=FRAMES, width=5)
    params, seen = jittered(network.init(0)), pg.tensor("seen", (None,) * 4, "float32")
    logits, value = pg.function([seen], network(params, seen))(played.observations)
    for found, tower in (logits, params["policy"]), (value[..., None], params["value"]):
        x = np.tanh(dense(tower["0"], played.observations.reshape(60, 8, -1)))
        expected = dense(tower["2"], np.tanh(dense(tower["1"], x)))
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    with pytest.raises(pg.ShapeError, match=r"last axes are \(3, 4\).*FrameStack"):
        network(params, np.ones(4))


def test_the_convolution_net_equals_numpy():
    network = rl.AtariNet(5, frames=2, height=36, width=29, hidden=7)
    params = jittered(network.init(0))
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 2, 36, 29), dtype=np.uint8)
    x = pixels / 255
    for layer, stride in (params["first"], 4), (params["second"], 2):
        windows = sliding_window_view(x, layer["weight"].shape[2:], (3, 4))
        x = np.einsum("tbcijkl,fckl->tbfij", windows[:, :, :, ::stride, ::stride], layer["weight"])
        x = np.maximum(x + layer["bias"][:, None, None], 0)
    x = np.maximum(dense(params["hidden"], x.reshape(2, 3, -1)), 0)
    seen = pg.tensor("seen", (None, None, 2, 36, 29), "uint8")
    logits, value = pg.function([seen], network(params, seen))(pixels)
    assert logits.dtype == value.dtype == np.float32
    np.testing.assert_allclose(logits, dense(params["policy"], x), atol=1e-4)
    np.testing.assert_allclose(value, dense(params["value"], x)[..., 0], atol=1e-4)
    assert rl.AtariNet(6).init(0)["hidden"]["weight"].shape == (32 * 9 * 9, 256)
    with pytest.raises(ValueError, match="at least 20 by 20"):
        rl.AtariNet(6, height=19)


@pytest.mark.slow
def test_the_convolution_nets_gradient_equals_that_of_jax():
    network = rl.AtariNet(3, frames=2, height=29, width=22, hidden=7)  # the strides leave a rim
    params = jittered(network.init(0))
    pixels = np.random.default_rng(0).integers(256, size=(3, 2, 29, 22), dtype=np.uint8)

    def by_jax(params):
        x = pixels / np.float32(255)
        for layer, stride in (params["first"], 4), (params["second"], 2):
            x = jax.lax.conv(x, layer["weight"], (stride, stride), "VALID")
            x = jax.nn.relu(x + layer["bias"][:, None, None])
        x = jax.nn.relu(dense(params["hidden"], x.reshape(3, -1)))
        return sum((dense(params[head], x) ** 2).sum() for head in ("policy", "value"))

    nodes = jax.tree.map(pg.shared, params)
    cost = sum(pg.sum(y**2) for y in network(nodes, pixels))
    found = pg.function([], pg.grad(cost, nodes))(), jax.jit(jax.grad(by_jax))(params)
    for ours, theirs in zip(*map(jax.tree.leaves, found), strict=True):
        assert ours.any()
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_a_trailing_frame_axis_is_refused_even_at_call_time():
    network, seen = rl.FrameStackMLP(4, 2, frames=2), pg.tensor("seen", (None,) * 3, "float32")
    with pytest.raises(ValueError, match="axis -2 has the length 4"):
        network(network.init(0), seen)[0].eval({seen: np.ones((1, 4, 2), np.float32)})


@dataclass
class Bandit:
    """Action 1 earns 1. Odd members fall at once, and even ones last until the time limit."""

    time_limit = 3

    def reset(self, rng, count):
        return pg.astype(pg.arange(count) % 2, "float32")

    def observe(self, state):
        return state

    def step(self, rng, state, action):
        return state, action, state > 0


class Lookup:
    def init(self, seed):
        return {"logits": np.zeros(2, np.float32), "slope": np.float32(0)}

    def __call__(self, params, seen):
        return pg.broadcast_to(params["logits"], (*seen.shape, 2)), params["slope"] * (1 - seen)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_executables")
def test_actors_use_stale_weights_and_truncation_is_not_termination(tmp_path):
    learner = rl.ActorLearner(Bandit(), Lookup(), actors=16, unroll=4, lag=3, discount=0.8)
    trainer = learner.trainer(optax.sgd(1.0), seed=0)
    past = [trainer.params]
    for step in range(1, 8):
        trainer.run(step, progress=False)
        past.append(trainer.params)
        stale = past[max(step // 3 * 3 - 1, 0)]
        np.testing.assert_array_equal(trainer.state["weights"]["logits"], stale["logits"])
    trainer.save(tmp_path / "run.npz")  # in the middle of episodes, and between two copies
    history = trainer.run(400, progress=False)
    resumed = learner.trainer(optax.sgd(1.0), checkpoint=tmp_path / "run.npz")
    losses = resumed.run(30, progress=False).training["loss"]
    np.testing.assert_array_equal(losses, history.training["loss"][:30])
    # Were the time limit an end, the value could not pass 1 + 0.8 + 0.64.
    assert trainer.params["slope"] == pytest.approx(1 / (1 - 0.8), rel=0.05)
    assert history.evaluation["return"][-1] == pytest.approx((1 + 3) / 2, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.usefixtures("shared_executables")
def test_cart_pole_is_learned(seed):
    trainer = cartpole.learn(seed, progress=False)
    assert trainer.history.evaluation["return"][0] < 30
    assert trainer.history.evaluation["return"][-1] >= 450
