import itertools
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import probgraph as pg
from probgraph.core.runtime import archive
from probgraph.models.training import (
    Loss,
    NonFiniteError,
    Trainer,
    epochs,
    in_batches,
    load_params,
)
from probgraph.models.transformers import TokenLoss

pytestmark = pytest.mark.usefixtures("shared_executables")

QUIET = {"progress": False}
X = np.sin(np.arange(30.0) ** 2).reshape(10, 3).astype(np.float32)
DATA = {"x": X, "y": X @ np.float32([1, -2, 3])}
START = {"w": np.zeros(3, np.float32)}


def squares(params, batch, context):
    return pg.mean(pg.square(batch["x"] @ params["w"] - batch["y"]))


def noisy(params, batch, context):
    """It uses all that a run can depend on: draws, the state and the step."""
    noise = context.rng.standard_normal(dtype="float32")
    value = squares(params, batch, context) + noise * params["w"][0] + context.state["sum"]
    metrics = {"noise": noise, "row": batch["y"][0], "count": context.step}
    return Loss(value, metrics=metrics, state={"sum": context.state["sum"] + noise})


def noisy_trainer(batches=None, **options):
    ordered = epochs(DATA, 4, seed=0)

    def jittered(rng, step):
        batch = ordered(rng, step)
        return batch | {"x": batch["x"] + rng.standard_normal(3, np.float32) / 100}

    options = {"state": {"sum": np.float32(0)}, "evaluation": [DATA], "seed": 1} | options
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 20))
    return Trainer(noisy, START, optimizer, batches(jittered) if batches else jittered, **options)


def stored(trainer, folder):
    trainer.save(folder / "stored.npz")
    return (folder / "stored.npz").read_bytes()


def test_steps_equal_gradient_descent_by_hand(capsys):
    trainer = Trainer(squares, START, optax.sgd(0.1), lambda rng, step: DATA)
    history = trainer.run(5)
    w, losses, norms = np.zeros(3), [], []
    for _ in range(5):
        residual = X @ w - DATA["y"]
        gradient = 2 * X.T @ residual / len(X)
        losses.append(np.mean(residual**2))
        norms.append(np.linalg.norm(gradient))
        w -= 0.1 * gradient
    np.testing.assert_allclose(trainer.params["w"], w.astype(np.float32), 1e-5, strict=True)
    np.testing.assert_allclose(history.training["loss"], losses, 1e-5)
    np.testing.assert_allclose(history.training["gradient_norm"], norms, 1e-5)
    assert history.training["step"].tolist() == [1, 2, 3, 4, 5]
    assert "5/5" in capsys.readouterr().err


def test_evaluation_is_the_mean_over_examples_however_they_are_batched():
    def loss(params, batch, context):
        errors, counted = batch["x"] @ params["w"] - batch["y"], batch["y"] > 0
        positive = pg.sum(pg.where(counted, errors, 0)) / pg.sum(counted), pg.sum(counted)
        metrics = {"positive": positive, "training": context.training}
        return Loss(pg.mean(errors**2), metrics=metrics)

    rows = jax.tree.map(lambda x: x[np.argsort(DATA["y"])], DATA)
    batches = in_batches(rows, 3)
    assert (batches[0]["y"] < 0).all()  # its mean is 0 / 0, with no weight
    found = Trainer(loss, START, optax.sgd(0.1), epochs(DATA, 3), evaluation=batches).evaluate()
    y = DATA["y"]
    expected = {"loss": np.mean(y**2), "positive": -y[y > 0].mean(), "training": 0}
    assert found == pytest.approx(expected, rel=1e-6)


def test_draws_follow_from_the_seed_and_the_step():
    first, other = noisy_trainer(), noisy_trainer(seed=None)
    again = noisy_trainer(seed=other.seed, evaluation=[])
    noise = [x.run(8, evaluate_every=3, **QUIET).training["noise"] for x in (first, other, again)]
    assert len({*noise[0], *noise[1], *first.history.evaluation["noise"]}) == 8 + 8 + 1
    np.testing.assert_array_equal(noise[1], noise[2])
    assert first.state["sum"] == pytest.approx(noise[0].sum(), abs=1e-5)
    assert first.history.training["count"].tolist() == list(range(8))
    assert first.history.evaluation["step"].tolist() == [0, 3, 6, 8]


@pytest.mark.slow(optimised=False)
def test_until_stops_at_an_evaluation_round():
    trainer = noisy_trainer()
    trainer.run(50, evaluate_every=4, until=lambda metrics: metrics["count"] > 5, **QUIET)
    assert trainer.step == 8


def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path):
    whole, path = noisy_trainer(), tmp_path / "run.npz"
    whole.run(12, evaluate_every=3, **QUIET)
    noisy_trainer(checkpoint=path).run(3, evaluate_every=3, **QUIET)
    resumed = noisy_trainer(checkpoint=path, seed=None)
    assert resumed.step == 3
    resumed.run(12, evaluate_every=3, **QUIET)
    assert path.read_bytes() == stored(whole, tmp_path)
    np.testing.assert_array_equal(load_params(path, START)["w"], whole.params["w"], strict=True)


@pytest.mark.slow
def test_an_optimizer_that_holds_a_key_and_reads_the_loss_resumes(tmp_path):
    def trainer(**options):
        noise = optax.add_noise(0.1, 0.5, key=jax.random.key(0))
        optimizer = optax.chain(noise, optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1))
        return Trainer(squares, START, optimizer, epochs(DATA, 4), seed=0, **options)

    whole, path = trainer(), tmp_path / "run.npz"
    whole.run(6, **QUIET)
    for steps in 3, 6:
        trainer(checkpoint=path).run(steps, **QUIET)
    assert path.read_bytes() == stored(whole, tmp_path)


@pytest.mark.quick_for("batch")
@pytest.mark.parametrize("place", ["batch", "history"])
def test_ctrl_c_loses_nothing(tmp_path, monkeypatch, place):
    calls = itertools.count()

    def pressing(function):
        def call(*args):
            found = function(*args)
            if next(calls) == 5:
                signal.raise_signal(signal.SIGINT)
            return found

        return call

    whole, path = noisy_trainer(), tmp_path / "run.npz"
    whole.run(9, **QUIET)
    trainer = noisy_trainer(pressing if place == "batch" else None, checkpoint=path)
    if place == "history":
        table = trainer._tables.training
        monkeypatch.setattr(table, "record", pressing(table.record))
    with pytest.warns(UserWarning, match="interrupted after step [45]"):
        history = trainer.run(9, **QUIET)
    assert trainer.interrupted
    assert len(history.training["loss"]) == trainer.step
    for going_on in noisy_trainer(checkpoint=path), trainer:
        going_on.run(9, **QUIET)
        assert not going_on.interrupted
        assert path.read_bytes() == stored(whole, tmp_path)


def test_checkpoints_are_written_during_a_run(tmp_path):
    path, seen = tmp_path / "run.npz", []

    def look(_):
        seen.append(archive.load(path, kind="training checkpoint", version=1).metadata["step"])

    noisy_trainer(checkpoint=path).run(5, evaluate_every=1, checkpoint_every=2, until=look, **QUIET)
    assert seen == [0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ((np.nan, 0, 1), "its loss is nan"),
        ((1, 1, 1), "the gradient's norm of params/b is not finite"),
        ((1, 0, 1e150), "the new value of params/a is not finite"),
    ],
)
def test_a_step_that_is_not_finite_is_reported_and_not_taken(tmp_path, bad, cause):
    def loss(params, batch, context):
        offset, stuck, slope = batch
        return offset + pg.sqrt(params["b"] * (1 - stuck)) + slope * params["a"]

    def batches(rng, step):
        return tuple(np.float64(bad if step == 2 else (0, 0, 0)))

    start, path = {"a": 0.0, "b": 1e300}, tmp_path / "run.npz"
    trainer = Trainer(loss, start, optax.sgd(1e200), batches, checkpoint=path)
    with pytest.raises(NonFiniteError, match=f"Step 3 was not taken, since {cause}"):
        trainer.run(5, **QUIET)
    assert trainer.step == len(trainer.history.training["loss"]) == 2
    assert load_params(path, start) == trainer.params == start


def test_a_state_that_becomes_nan_is_reported_at_that_step():
    def loss(params, batch, context):
        return Loss(params**2, state=context.state | {"mean": context.state["mean"] + batch})

    state = {"best": np.inf, "mean": 0.0, "unset": np.nan}
    trainer = Trainer(loss, 1.0, optax.sgd(0.1), lambda _, i: [1.0, np.nan][i], state=state)
    with pytest.raises(NonFiniteError, match=r"Step 2 was not taken.*state/mean"):
        trainer.run(2, **QUIET)
    assert trainer.state["mean"] == 1


def test_evaluation_checks_every_weight():
    def loss(params, batch, context):
        return TokenLoss(params * batch, batch, None, None)

    trainer = Trainer(loss, 1.0, optax.sgd(1), lambda rng, step: 1.0)
    assert trainer.evaluate([1.0, 3.0]) == {"loss": (1 + 9) / 4}
    for weight in -1.0, np.nan:
        with pytest.raises(ValueError, match="weight of the loss must be finite and at least 0"):
            trainer.evaluate([weight])
    with pytest.raises(TypeError, match="in_batches"):
        trainer.evaluate(np.ones(3))


def test_evaluation_refuses_batches_whose_weights_are_ambiguous():
    small = np.ones(2), np.ones(1)
    trainer = Trainer(lambda w, batch, _: w * batch[1].mean(), 1.0, optax.sgd(1), lambda *_: small)
    assert trainer.evaluate([small, (np.ones(4), np.full(2, 4.0))]) == {"loss": 3}
    with pytest.raises(ValueError, match=r"Return Loss\(value, weight\)"):
        trainer.evaluate([small, (np.ones(2), np.full(2, 4.0))])


def test_the_order_of_an_epoch_follows_the_trainers_seed():
    def rows(seed):
        def loss(params, row, context):
            return Loss(params**2, metrics={"row": row[0]})

        trainer = Trainer(loss, 1.0, optax.sgd(0.1), epochs(np.arange(10), 1), seed=seed)
        return trainer.run(10, **QUIET).training["row"].tolist()

    first, again, other = map(rows, (1, 1, 2))
    assert first == again != other
    assert sorted(first) == sorted(other) == list(range(10))


def test_zero_weight_is_allowed_but_a_nonfinite_evaluation_warns():
    def loss(params, batch, context):
        return Loss(params * batch, weight=batch != 0)

    trainer = Trainer(loss, 1.0, optax.sgd(1), lambda rng, step: 0.0, evaluation=[np.inf])
    with pytest.warns(UserWarning, match="evaluation loss at step . is inf"):
        assert np.isnan(trainer.run(1, **QUIET).training["loss"]).all()


def test_an_index_out_of_range_is_an_error():
    trainer = Trainer(lambda p, i, _: p[i], np.ones(3), optax.sgd(1), lambda rng, step: step)
    with pytest.raises(IndexError, match="3"):
        trainer.run(5, **QUIET)
    assert (trainer.step, trainer.params.tolist()) == (3, [0, 0, 0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"loss": lambda p, b, c: p["w"]}, pg.ShapeError, r"loss must be a scalar.*3"),
        ({"loss": lambda p, b, c: None}, TypeError, "must return a node or a Loss"),
        ({"loss": lambda p, b, c: Loss(None)}, ValueError, "needs a value"),
        ({"loss": lambda p, b, c: pg.sum(b["y"])}, ValueError, "nothing to train"),
        ({"loss": lambda p, b, c: p["w"][0] * pg.shared(1.0, "s")}, pg.MissingInputError, "s"),
        ({"loss": lambda p, b, c: p["w"][0] * pg.RandomStream().normal()}, ValueError, "context"),
        ({"loss": lambda p, b, c: Loss(p["w"][0], metrics={"step": 1})}, ValueError, "Rename"),
        ({"loss": lambda p, b, c: Loss(p["w"][0], metrics={"split": 1})}, ValueError, "Rename"),
        (
            {"loss": lambda p, b, c: Loss(p["w"][0], state=p["w"]), "state": np.ones(2, "f")},
            TypeError,
            r"state is float32\[3\], where float32\[2\]",
        ),
        ({"params": {"w": np.zeros(4)}}, pg.ShapeError, "4"),
        ({"params": {"w": np.zeros(3, int)}}, TypeError, "params/w is int64"),
        ({"params": {"w": np.full(3, np.nan)}}, ValueError, "params/w starts"),
        ({"evaluation": [{"x": X.T, "y": X[0]}]}, pg.ShapeError, "10"),
        ({"evaluation": DATA}, TypeError, "in_batches"),
        ({"batches": iter([DATA])}, TypeError, "epochs"),
        ({"batches": lambda rng, step: {"x": "text"}}, TypeError, "batch/x must be"),
        ({"optimizer": optax.adam}, TypeError, "optax.adam"),
        ({"seed": -1}, ValueError, "seed must be"),
    ],
)
def test_mistakes_are_found_before_training(change, error, message):
    usual = {
        "loss": squares,
        "params": START,
        "optimizer": optax.sgd(1),
        "batches": epochs(DATA, 4),
    }
    with pytest.raises(error, match=message):
        Trainer(**usual | change)


def test_an_unused_parameter_is_named():
    with pytest.warns(UserWarning, match="does not depend on params/spare"):
        Trainer(squares, START | {"spare": 1.0}, optax.sgd(1), epochs(DATA, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 2}, "its seed is 1, not 2"),
        ({"about": {"text": "b"}}, "its text is 'a', not 'b'"),
        ({"state": {"sum": 0.0}}, r"state/sum is float32\[\], where float64\[\]"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept_intact(tmp_path, options, message):
    path = tmp_path / "run.npz"
    noisy_trainer(about={"text": "a"}).save(path)
    before = path.read_bytes()
    with pytest.raises(pg.CheckpointError, match=rf"run\.npz belongs to another.*{message}"):
        noisy_trainer(**{"checkpoint": path, "about": {"text": "a"}} | options)
    assert path.read_bytes() == before


def test_a_file_that_is_not_a_checkpoint_is_refused_and_kept_intact(tmp_path):
    trainer, path = noisy_trainer(), tmp_path / "run.npz"
    for content in stored(trainer, tmp_path)[:-40], b"notes", b"":
        path.write_bytes(content)
        for use in (
            lambda path: noisy_trainer(checkpoint=path),
            trainer.save,
            lambda path: load_params(path, {}),
        ):
            with pytest.raises(
                pg.CheckpointError, match=r"run\.npz is damaged, or is not a training"
            ):
                use(path)
        assert path.read_bytes() == content


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """The file holds 3 steps of this very trainer, and is never to be made again."""
    path = shutil.copy(Path(__file__).with_name("checkpoint_1.npz"), tmp_path)
    old, new = noisy_trainer(checkpoint=path), noisy_trainer()
    assert old.step == 3
    found, expected = (x.run(6, **QUIET).training for x in (old, new))
    for name in expected:  # another processor may round otherwise
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4)
    np.testing.assert_allclose(old.params["w"], new.params["w"], rtol=1e-4)


def test_the_history_as_a_table_and_a_figure():
    from matplotlib import pyplot

    history = noisy_trainer().run(400, evaluate_every=200, **QUIET)
    frame = history.to_frame()
    assert frame["split"].value_counts().to_dict() == {"training": 400, "evaluation": 3}
    np.testing.assert_array_equal(frame["loss"][400:], history.evaluation["loss"])
    figure = history.plot()
    assert [axes.get_title() for axes in figure.axes] == list(history.training)[1:]
    training, evaluation = figure.axes[0].lines
    np.testing.assert_allclose(
        training.get_ydata(), history.training["loss"].reshape(-1, 2).mean(1)
    )
    assert evaluation.get_xdata().tolist() == [0, 200, 400]
    pyplot.close(figure)
    with pytest.raises(ValueError, match="no metric named 'los'"):
        history.plot("los")


@pytest.mark.parametrize("size", [1, 4, 25])
def test_each_epoch_visits_every_row_once(size):
    batch = epochs((np.arange(10), -np.arange(10)), size, seed=3)
    rows, negated = np.concatenate([batch(None, step) for step in range(100 // size)], 1)
    np.testing.assert_array_equal(rows, -negated)
    assert (np.sort(rows.reshape(10, 10)) == np.arange(10)).all()
    assert len(np.unique(rows.reshape(10, 10), axis=0)) == 10
    with pytest.raises(ValueError, match="equally many rows"):
        epochs((np.ones(3), np.ones(4)), size)
