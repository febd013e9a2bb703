import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread

from probgraph.models.transformers import CharacterCorpus

ROOT = Path(__file__).parents[2]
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
        ([*CHARACTERS], "'model.text': set it to the path"),
        ([*CHARACTERS, "model.heads=5"], "'model.heads': must divide model.width"),
        ([*CHARACTERS, "model.text=absent.txt"], "'model.text': [Errno 2] No such file"),
        ([*CHARACTERS, "model.text=binary"], "binary is not utf-8 text"),
        ([*CHARACTERS, "model.text=short"], "'model.context': must be below the 27 characters"),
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
def test_the_language_model_beats_bigrams_and_keeps_to_its_text(command, tmp_path):
    text = (ROOT / "LICENSE").read_text()
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.txt").write_text(text[::-1])
    sizes = "model.layers=1", "model.context=16", "task.steps=600", "task.evaluate_every=100"
    status, output, errors = command(*CHARACTERS, *sizes, "model.text=a.txt", "hydra.run.dir=run")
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

    before = (tmp_path / "run" / "checkpoint.npz").read_bytes()
    status, _, errors = command(*CHARACTERS, *sizes, "model.text=b.txt", "hydra.run.dir=run")
    assert status == 1
    assert "b.txt has changed" in errors
    assert (tmp_path / "run" / "checkpoint.npz").read_bytes() == before
