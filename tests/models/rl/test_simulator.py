import functools

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import probgraph as pg
from probgraph.models import rl
from probgraph.models.training import Trainer, epochs
from probgraph.models.transformers import CausalLanguageModel

# Observations are pairs of whole numbers from 0 to 4.
PAIRS = rl.Serializer([-0.5, -0.5], [4.5, 4.5], actions=2, bins=5, memory=2)


def test_a_value_comes_back_to_within_half_a_cell():
    serializer = rl.Serializer([-1, 0], [1, 1000], actions=2, bins=10, digits=3)
    x = pg.matrix("x")
    tokens = serializer.encode(x)
    function = pg.function([x], [tokens, serializer.decode(tokens)])
    values = np.random.default_rng(0).uniform([-1, 0], [1, 1000], (50, 2))
    values[:2] = [-1, 1000], [0.001, 123.4]
    tokens, back = function(values)
    assert tokens[:2].tolist() == [[0, 0, 0, 9, 9, 9], [5, 0, 0, 1, 2, 3]]
    assert (np.abs(back - values) <= np.array([0.001, 0.5]) * 1.001).all()
    for bad in 1.01, np.nan:
        values[7, 0] = bad
        with pytest.raises(ValueError, match="not between the serializer's low and high"):
            function(values)
    with pytest.raises(ValueError, match="low < high"):
        rl.Serializer([0, 1], [1, 1], actions=2)


def test_what_is_out_of_range_is_nan_where_nothing_can_be_raised():
    x, action = pg.matrix("x", "float32"), pg.vector("action", "int32")
    cart = rl.CartPole().step(None, pg.zeros((1, 4), "float32"), action)[0]
    outputs = PAIRS.decode(PAIRS.encode(x)), cart[0, 1], PAIRS.action_tokens(action)
    back, velocity, token = jax.jit(pg.to_jax([x, action], outputs))(
        np.float32([[1, 9]]), np.int32([-1])
    )
    assert np.isnan(back).all()
    assert np.isnan(velocity)
    assert token == PAIRS.vocab_size


def test_training_sequences_stop_at_the_end_of_an_episode():
    seen = np.array([[0, 1], [1, 2], [4, 4], [3, 3]])
    reached = np.array([[1, 2], [2, 3], [3, 3], [2, 2]])
    ended, never = np.array([0, 1, 0, 0], bool), np.zeros(4, bool)
    played = rl.Trajectory(seen, np.array([0, 1, 1, 0]), None, None, reached, never, ended, None)
    tokens, weights = pg.function([], PAIRS.sequences(played))()
    assert tokens[[0, 2]].tolist() == [[0, 1, 5, 1, 2, 6, 2, 3], [4, 4, 6, 3, 3, 5, 2, 2]]
    assert weights.tolist() == [[0, 0, 0, 1, 1, 0, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]] * 2


def rule(tokens):
    """The first entry is that of two steps ago, or 0, plus the action plus 1. The second is that
    new first entry with the chance 0.7, and otherwise the one after it."""
    previous = pg.pad(tokens, ((0, 0), (5, 0)))[:, :-5]
    first = pg.one_hot((previous + tokens - 4) % 5, 7)
    second = 0.7 * pg.one_hot(tokens % 5, 7) + 0.3 * pg.one_hot((tokens + 1) % 5, 7)
    chances = pg.where((tokens >= 5)[..., None], first, second)
    return pg.log(chances + (np.arange(7) >= 5))  # it would also write actions, if it were let


def simulator(model):
    return rl.LearnedSimulator(
        model,
        PAIRS,
        start=lambda rng, count: np.arange(2 * count).reshape(count, 2) % 3,
        reward=lambda before, action, after: after[:, 0] - before[:, 0] + 10 * action,
        terminated=lambda after: after[:, 1] == 4,
    )


def stepper(environment, count):
    """The first state, and one compiled step."""
    rng = pg.RandomStream(0)
    first = environment.reset(rng, count)
    state = jax.tree.map(lambda x: pg.tensor(None, x.shape, x.dtype), first)
    action = pg.vector("action", "int64", shape=count)
    step = pg.function([*state, action], environment.step(rng, state, action))
    return pg.function([], first)(), step


def test_the_simulator_samples_from_the_model_given_each_episodes_own_past():
    count, rng = 200, np.random.default_rng(0)
    first, step = stepper(simulator(rule), count)
    state, earlier, slips = first, np.zeros(count), []
    for _ in range(10):
        action, before = rng.integers(2, size=count), state.observation[:, 0]
        state, reward, ended = step(*state, action)
        after, second = state.observation.T
        np.testing.assert_array_equal(after, (earlier + action + 1) % 5)
        np.testing.assert_array_equal(reward, after - before + 10 * action)
        np.testing.assert_array_equal(ended, second == 4)
        slips.extend((second - after) % 5)
        state = [np.where(ended, x.T, y.T).T for x, y in zip(first, state)]
        state, earlier = first._make(state), np.where(ended, 0, before)
    assert set(slips) == {0, 1}
    assert stats.binomtest(int(sum(slips)), len(slips), 0.3).pvalue > 1e-3


@pytest.mark.slow
def test_a_transformer_learns_a_slippery_ring_and_is_played():
    """Action 1 moves a step on with the chance 0.8, and action 0 stays."""
    rng, count = np.random.default_rng(0), 4000
    seen, actions = rng.integers(5, size=(count, 1)), rng.integers(2, size=count)
    reached = (seen + (actions * (rng.random(count) < 0.8))[:, None]) % 5
    ends = np.ones(count, bool)
    played = rl.Trajectory(seen, actions, None, None, reached, ends, ~ends, None)
    serializer = rl.Serializer([-0.5], [4.5], actions=2, bins=5)
    model = CausalLanguageModel(serializer.vocab_size, width=32, heads=2, layers=1, max_length=2)

    def loss(params, batch, context):
        return model.loss(params, batch[0], weights=batch[1]).mean

    data = pg.function([], serializer.sequences(played))()
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 400))
    trainer = Trainer(loss, model.init, optimizer, epochs(data, 128, seed=0), seed=0)
    trainer.run(400, progress=False)
    environment = rl.LearnedSimulator(
        functools.partial(model, trainer.params),
        serializer,
        start=lambda rng, count: np.zeros((count, 1)),
        reward=lambda before, action, after: (after - before)[:, 0] % 5,
    )
    stream = pg.RandomStream(0)
    episodes = rl.begin_episodes(environment, stream, 200)
    _, dreamt = rl.rollout(environment, lambda _: pg.zeros((200, 2)), episodes, stream, 20)
    moves, actions = pg.function([], [dreamt.rewards, dreamt.actions])()
    assert np.mean(moves[actions == 0] == 0) > 0.98
    # The data and the simulation each have a standard error of 0.009.
    assert np.mean(moves[actions == 1] == 1) == pytest.approx(0.8, abs=0.045)


@pytest.mark.slow(optimised=False)
def test_an_actor_learner_can_play_the_learned_simulator():
    environment = rl.FrameStack(simulator(rule), 2)
    learner = rl.ActorLearner(environment, rl.FrameStackMLP(2, 2, frames=2, layers=1), actors=5)
    past, frames = learner.trainer(optax.sgd(1)).state["episodes"].state
    assert (past.tokens.shape, frames.shape) == ((5, PAIRS.length), (5, 2, 2))


def test_a_model_of_another_vocabulary_is_refused():
    environment, rng = simulator(lambda tokens: rule(tokens)[..., :6]), pg.RandomStream(0)
    with pytest.raises(pg.ShapeError, match=r"logits of shape \(3, 7, 7\)"):
        environment.step(rng, environment.reset(rng, 3), np.zeros(3, int))
