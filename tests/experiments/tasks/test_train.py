import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread

from probgraph.models.transformers import CharacterCorpus

ROOT = Path(__file__).parents[3]
CHARACTERS = "task=train", "model=characters"

pytestmark = pytest.mark.usefixtures("shared_executables")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=cartpole"], "'model': this one needs task=train"),
        (["task=train", "model=sir"], "'model': this one needs task=fit"),
        (["task=train", "inference=nuts"], "'inference': task=train takes none"),
        (["task=train", "task.step=5"], "The nearest is 'task.steps'"),
        (["task=train", "task.steps=0"], "'task.steps': must be at least 1"),
        (["task=train", "task.learning_rate=nan"], "'task.learning_rate': must be above 0"),
        (["task=train", "model.discount=1.5"], "'model.discount': must be at least 0 and below 1"),
        ([*CHARACTERS], "'model.path': set it to the path"),
        ([*CHARACTERS, "model.heads=5"], "'model.heads': must divide model.width"),
        ([*CHARACTERS, "model.path=absent.txt"], "'model.path': [Errno 2] No such file"),
        ([*CHARACTERS, "model.path=binary"], "binary is not utf-8 text"),
        ([*CHARACTERS, "model.path=short"], "'model.context': must be below the 27 characters"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_key(refusal, tmp_path, overrides, message):
    (tmp_path / "binary").write_bytes(b"\xff" * 100)
    (tmp_path / "short").write_text("abc" * 10)
    assert message in refusal(*overrides)


@pytest.mark.slow
def test_the_script_learns_the_cart_pole_across_a_ctrl_c(command, tmp_path):
    arguments = ["hydra.run.dir=run", "task.checkpoint_every=5"]
    with subprocess.Popen(
        [sys.executable, ROOT / "scripts" / "train.py", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        # The progress bar shows a return once the first update is over.
        next(line for line in process.stderr if "return=" in line)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert process.returncode == 130, errors
    assert f"resume={tmp_path / 'run'}" in output

    status, output, errors = command("resume=run")
    assert status == 0, errors
    assert "Resuming after step" in output
    history = pd.read_csv(tmp_path / "run" / "history.csv").groupby("split")
    steps, last = history.get_group("training")["step"], history.get_group("evaluation").iloc[-1]
    assert steps.tolist() == list(range(1, last["step"] + 1))
    assert last["return"] >= 450
    assert f"Average return {last['return']:.1f} of 500" in output
    assert imread(tmp_path / "run" / "history.png").std() > 0.05


@pytest.mark.slow
def test_the_language_model_beats_bigrams(command, tmp_path):
    text = (ROOT / "LICENSE").read_text()
    (tmp_path / "a.txt").write_text(text)
    sizes = "model.layers=1", "model.context=16", "task.steps=600", "task.evaluate_every=100"
    status, output, errors = command(*CHARACTERS, *sizes, "model.path=a.txt", "hydra.run.dir=run")
    assert status == 0, errors
    history = pd.read_csv(tmp_path / "run" / "history.csv")
    best, baseline = (
        history.query("split == 'evaluation'")["loss"].min(),
        CharacterCorpus(text).bigram_loss(),
    )
    assert best < baseline
    assert f"Held-out loss {best:.3f}" in output
    assert f"bigram model has {baseline:.3f}" in output
    assert set((tmp_path / "run" / "samples.txt").read_text()) <= set(text)


@pytest.mark.slow
def test_training_is_extended_from_anywhere_on_the_same_text(
    succeeds, refusal, tmp_path, monkeypatch
):
    (tmp_path / "a.txt").write_text("abcab" * 100)
    sizes = "model.layers=1", "model.context=4", "model.width=4", "model.heads=1"
    options = *CHARACTERS, *sizes, "model.path=a.txt", "task.evaluate_every=2"
    succeeds(*options, "task.steps=8", "hydra.run.dir=whole")
    succeeds(*options, "task.steps=4", "hydra.run.dir=run")
    monkeypatch.chdir("run")
    assert "Resuming after step 4" in succeeds("resume=.", "task.steps=8")
    assert Path("history.csv").read_text() == Path("../whole/history.csv").read_text()

    before = Path("checkpoint.npz").read_bytes()
    (tmp_path / "a.txt").write_text("abcba" * 100)
    assert "a.txt has changed" in refusal("resume=.", "task.steps=12")
    assert Path("checkpoint.npz").read_bytes() == before
