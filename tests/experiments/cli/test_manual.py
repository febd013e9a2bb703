"""The `probgraph` commands in the manual, on made-up files and with few draws."""

import re
import shlex
import shutil

import hydra
import numpy as np
import pandas as pd
import pytest

from probgraph.experiments.config import hydra_versions, nodes, schema
from probgraph.experiments.config.arguments import Arguments
from tests.blocks import ROOT, blocks, commands

FOLDER_OF_A_RUN = re.compile(r"(?<=resume=)\S*<[^>]*>(\S*>)?")
FOUND = {re.sub(FOLDER_OF_A_RUN, "fit", x) for x in commands() if re.match("probgraph|srun", x)}
ON_A_CLUSTER = {x for x in FOUND if re.search("srun|hosts=|launcher=slurm", x)}


def normalize_name(line):
    words = shlex.split(line, comments=True)
    return words[words.index("probgraph") + 1 :]


def shortened(words):
    if words == ["info"]:
        return words
    if "task=train" in words:
        return [*words, "task.steps=2"]
    short = [*words, "report=false", "inference.draws=20"]
    short += [f"inference.chains={8 if 'inference=chees' in words else 2}"]
    if "task=compare" in words:
        short += [
            "task.nested.live_points=40",
            "task.nested.runs=2",
            "task.nested.importance=false",
        ]
    return short


@pytest.fixture
def files(tmp_path):
    """Those that the commands name. The manual itself shows the model and the configs."""
    for name, start, step, counts in [
        ("cases.csv", "2024-03-01", "D", [1, 3, 6, 18, 41, 88, 130, 142, 110, 64, 33, 14]),
        ("weekly.csv", "1995-04-10", "7D", [2, 5, 11, 24, 48, 41, 23, 9, 5]),
    ]:
        dates = pd.date_range(start, periods=len(counts), freq=step)
        pd.DataFrame({"date": dates, "cases": counts}).to_csv(tmp_path / name, index=False)
    weekly = pd.read_csv(tmp_path / "weekly.csv").rename(columns={"cases": "value"})
    places = pd.DataFrame({"location": ["01", "02"], "population": [5_000_000, 700_000]})
    places.to_csv(tmp_path / "locations.csv", index=False)
    weekly.merge(places["location"], "cross").to_csv(tmp_path / "admissions.csv", index=False)
    x, noise = np.random.default_rng(0).normal(size=(2, 24))
    table = {"y": x + noise, "x": x, "count": np.arange(24) % 5, "group": [*"abcd"] * 6}
    pd.DataFrame(table).to_csv(tmp_path / "table.csv", index=False)
    shutil.copy(ROOT / "LICENSE", tmp_path / "book.txt")
    pages = ROOT / "docs" / "experiments.md", ROOT / "docs" / "experiments" / "forecasts.md"
    for block in (block for page in pages for block in blocks(page)):
        if block.language == "yaml":
            path = tmp_path / re.match(r"# (\S+),", block.code)[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.code)
        elif re.search(r"def \w+\(data", block.code):
            with open(tmp_path / "mine.py", "a") as file:
                file.write(f"{block.code}\n")


@pytest.mark.slow(optimised=False)
@pytest.mark.long_for(
    *("name:walk", "admissions.csv", "model=renewal", "growth", "task=backtest", "table.csv"),
    *("task.models=[sir,seir]", "--multirun model=sir,seir"),  # each has a fuller twin that runs
)
@pytest.mark.usefixtures("files", "shared_executables")
@pytest.mark.parametrize("line", sorted(FOUND - ON_A_CLUSTER), ids=str)
def test_a_command_runs(line, succeeds):
    words = normalize_name(line)
    if "resume=fit" in words:
        succeeds(*shortened(["hydra.run.dir=fit"]))
    assert re.search("jax" if words == ["info"] else "Wrote ", succeeds(*shortened(words)))


@pytest.mark.parametrize("line", sorted(ON_A_CLUSTER))
def test_a_command_for_a_cluster_has_a_valid_config(line):
    """It is only composed, so no host is contacted. A sweep gives its first job."""
    first = [x.partition(",")[0] for x in Arguments.parse(normalize_name(line)).overrides]
    schema.register()
    with hydra_versions.initialize(nodes.FOLDER):
        hosts = schema.load(hydra.compose("config", first)).hosts
    assert f"hosts={hosts.choice}" in [*first, "hosts=single"]
