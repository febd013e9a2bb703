"""`Trainer(devices=)`: the run of one device, with the work on several."""

import json
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph.models.layers import dropout
from probgraph.models.rl import ActorLearner, CartPole, FrameStack, FrameStackMLP
from probgraph.models.training import Loss, NonFiniteError, Trainer, epochs, in_batches
from tests.shares import flops_of, shapes_in

slow = pytest.mark.slow(optimised=False)
rng = np.random.default_rng(0)
DATA = rng.normal(size=(23, 24)), rng.normal(size=(23, 16))
START = {"w": rng.normal(size=(24, 16))}


def squares(params, batch, context):
    return pg.mean((batch[0] @ params["w"] - batch[1]) ** 2)


def noisy(params, batch, context):
    """It has dropout, statistics across the batch, and a running mean."""
    centre = pg.mean(batch[0], 0) if context.training else context.state
    x = dropout(batch[0] - centre, 0.25, context.rng if context.training else None)
    value = squares(params, (x, batch[1]), context)
    return Loss(value, metrics={"top": pg.max(x)}, state=0.9 * context.state + 0.1 * centre)


def noisy_trainer(**options):
    options = {"state": np.zeros(24), "evaluation": in_batches(DATA, 20), "seed": 1} | options
    return Trainer(noisy, START, optax.adam(0.1), epochs(DATA, 7), **options)


def everything(trainer):
    tables = dict(trainer.history.training), dict(trainer.history.evaluation)
    return trainer.params, trainer.state, tables


def assert_same_run(found, expected, rtol=1e-10, atol=0.0):
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, rtol, atol), *map(everything, (found, expected))
    )


@pytest.mark.parametrize(("devices", "rows"), [(1, 5), (2, 5), (4, 8), (4, 5), (4, 1)])
def test_steps_equal_numpys(devices, rows):
    x, y = (a[:rows] for a in DATA)
    trainer = Trainer(squares, START, optax.sgd(0.1), lambda *_: (x, y), devices=devices)
    history, w = trainer.run(3, progress=False), START["w"]
    for loss in history.training["loss"]:
        assert loss == pytest.approx(np.mean((x @ w - y) ** 2), rel=1e-12)
        w = w - 0.1 * 2 * x.T @ (x @ w - y) / y.size
    assert_allclose(trainer.params["w"], w, rtol=1e-11)


@slow
def test_dropout_state_and_evaluation_resume_on_other_devices(tmp_path):
    alone = noisy_trainer()
    alone.run(6, evaluate_every=2, progress=False)
    for steps, devices in (2, 4), (4, None), (6, 2):
        trainer = noisy_trainer(devices=devices, checkpoint=tmp_path / "run.npz")
        assert trainer.step == steps - 2
        trainer.run(steps, evaluate_every=2, progress=False)
    assert_same_run(trainer, alone)


@pytest.mark.parametrize("devices", [2, 4])
def test_accumulated_steps_of_a_weighted_loss_equal_numpys(devices):
    kept = (np.arange(16) < np.array([[16], [0], [3], [1], [9]])).astype(float)
    batches = [(DATA[0][k : k + 5], DATA[1][k : k + 5], np.roll(kept, k, 0)) for k in (0, 1)]

    def loss(params, batch, context):
        x, y, kept = batch
        return Loss(pg.sum(kept * (x @ params["w"] - y) ** 2) / pg.sum(kept), pg.sum(kept))

    with jax.enable_x64(True):  # or Optax narrows the dtype
        optimizer = optax.MultiSteps(optax.sgd(0.1), 2, accumulator_dtype=np.float64)
    trainer = Trainer(loss, START, optimizer, lambda _, step: batches[step], devices=devices)
    trainer.run(2, progress=False)
    gradients = [2 * x.T @ (kept * (x @ START["w"] - y)) / 29 for x, y, kept in batches]
    assert_allclose(trainer.params["w"], START["w"] - 0.1 * np.mean(gradients, 0), rtol=1e-11)
    assert trainer._tables.training.pairs("loss")[:, 1].tolist() == [29, 29]


@pytest.mark.parametrize("devices", [1, 4])
def test_the_params_stay_on_the_devices(devices, monkeypatch):
    options = {"evaluation": [(DATA[0][:2], DATA[1][:2])], "devices": devices}
    trainer = Trainer(squares, START, optax.adam(0.1), epochs(DATA, 4), **options)
    sent, placed = set(), pg.core.runtime.devices.to_devices
    monkeypatch.setattr(
        "probgraph.core.runtime.devices.to_devices",
        lambda x, *where: sent.add(x.shape) or placed(x, *where),
    )
    trainer.run(3, progress=False)
    assert (4, 24) in sent
    assert START["w"].shape not in sent


def test_time_first_batches_with_arrays_that_have_no_batch_axis():
    batch = {
        "x": rng.normal(size=(3, 38, 24)),
        "by_time": DATA[1][:3, :1, None],
        "scale": np.array(2),
    }
    axes = {"x": 1, "by_time": None, "scale": 0}

    def loss(params, batch, context):
        return batch["scale"] * pg.mean(batch["by_time"] * pg.tanh(batch["x"] @ params["w"]))

    one, four = (
        Trainer(loss, START, optax.sgd(1.0), lambda *_: batch, batch_axis=axes, devices=devices)
        for devices in (None, 4)
    )
    one.run(2, progress=False), four.run(2, progress=False)
    assert_same_run(four, one)
    assert one._tables.training.pairs("loss")[:, 1].tolist() == [38, 38]
    assert (3, 10, 24) in shapes_in(four)
    assert flops_of(four) < 0.35 * flops_of(one)


@pytest.mark.parametrize("axis", [-1, 2, True, "time", (0, 0, 0), {"x": 0}])
def test_a_batch_axis_that_does_not_fit(axis):
    with pytest.raises(ValueError, match=r"batch_axis=.* does not fit the batch"):
        Trainer(squares, START, optax.sgd(0.1), epochs(DATA, 4), batch_axis=axis)


def test_nan_in_the_last_devices_rows_stops_the_step():
    x = DATA[0].copy()
    x[-1] = np.nan
    trainer = Trainer(squares, START, optax.sgd(0.1), lambda *_: (x, DATA[1]), devices=4)
    with pytest.raises(NonFiniteError, match="Step 1"):
        trainer.run(1, progress=False)
    assert (trainer.params["w"] == START["w"]).all()


@pytest.mark.long
def test_an_optimiser_that_holds_a_random_key(tmp_path):
    def run(steps, **options):
        optimizer = optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), optax.sgd(0.1))
        trainer = Trainer(squares, START, optimizer, epochs(DATA, 7), seed=0, **options)
        trainer.run(steps, progress=False)
        return trainer

    run(2, devices=4, checkpoint=tmp_path / "run.npz")
    assert_same_run(run(4, devices=2, checkpoint=tmp_path / "run.npz"), run(4))


@pytest.mark.long
def test_actors_are_divided_among_the_devices():
    network = FrameStackMLP(4, 2, width=16, layers=1)
    learner = ActorLearner(
        FrameStack(CartPole(20), 1), network, actors=26, unroll=5, evaluation_episodes=6
    )
    one, four = (learner.trainer(optax.sgd(0.01), seed=0, devices=n) for n in (None, 4))
    one.run(4, progress=False), four.run(4, progress=False)
    assert_same_run(four, one, rtol=1e-4, atol=1e-6)  # in float32
    assert {(26, 16), (5, 26, 16)} <= shapes_in(one) - shapes_in(four)
    assert flops_of(four) < 0.5 * flops_of(one)


WORKER = """
import json, sys
import jax
port, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
import numpy as np, pytest
import probgraph as pg
from tests.models.training import test_trainer_devices as tests

tests.START["w"] += index  # the leader's count
path = f"{folder}/{index}.npz"
first = tests.noisy_trainer(checkpoint=path, seed=None)
first.run(4, evaluate_every=2, until=lambda _: (first.step == 2) != bool(index))
second = tests.noisy_trainer(devices="all", checkpoint=path, seed=None)
resumed = second.step
second.run(4, evaluate_every=2)
with pytest.raises(ValueError, match="belongs to another run"):
    tests.noisy_trainer(devices="all", checkpoint=path, about={"other": 1})
with pytest.raises(RuntimeError, match="the same work, but evaluation is"):
    tests.noisy_trainer(evaluation=[tuple(x + index for x in tests.DATA)])
with pytest.raises(ValueError, match="is damaged"):
    second.save(f"{folder}/notes.txt")

x = pg.vector("x")
u = pg.RandomStream().uniform()
draws = pg.function([x], x + u, devices="all", split=[x])(np.arange(6.0))
print(json.dumps([second.seed, resumed, second.params["w"].tolist(), draws.tolist()]))
"""


@slow
def test_two_processes_train_as_one(tmp_path, pytestconfig):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": pytestconfig.rootpath}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, str(port), index, tmp_path], **options)
        for index in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=120) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    leader, other = (json.loads(out.splitlines()[-1]) for out, _ in outputs)
    assert leader == other
    assert [b"Training" in errors for _, errors in outputs] == [True, False]
    assert {path.name for path in tmp_path.iterdir()} == {"0.npz", "notes.txt"}

    seed, resumed, weights, draws = leader
    alone = noisy_trainer(seed=seed)
    alone.run(4, evaluate_every=2, progress=False)
    assert resumed == 2
    assert_allclose(weights, alone.params["w"], rtol=1e-9)
    assert_same_run(noisy_trainer(seed=seed, checkpoint=tmp_path / "0.npz"), alone, rtol=1e-9)
    assert_allclose(np.diff(draws), np.ones(5))  # the processes drew the same number
