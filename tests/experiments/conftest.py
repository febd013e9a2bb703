import logging
import sys

import hydra
import pytest
from hydra.core.hydra_config import HydraConfig

from probgraph.experiments.cli.command import main
from probgraph.experiments.config import hydra_versions, nodes, schema
from probgraph.experiments.config.arguments import Arguments

# Its settings are data, so that every test shares one compiled sampler.
TINY = """\
import numpy as np

import probgraph as pg
from probgraph import distributions as dist


def model(centre=0.0, values="y.txt"):
    m = pg.Model()
    mu = m.latent("mu", dist.Normal(m.data("centre", centre + 0.25), 2.0))
    m.observe("y", dist.Normal(mu, 1.0), np.loadtxt(values))
    return m
"""


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Run the command in this process and a scratch folder, for its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra sets its own
    # It also closes all other handlers, and absl's would close the stream that pytest captures.
    monkeypatch.setattr(logging, "_handlerList", [])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["probgraph", *arguments])
        try:
            main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def succeeds(command):
    """The output of a command that must work."""

    def run(*arguments):
        status, output, errors = command(*arguments)
        assert status == 0, errors
        return output

    return run


@pytest.fixture
def refusal(command):
    """The message of a command that must fail with one line."""

    def run(*arguments):
        status, _, errors = command(*arguments)
        assert (status, errors.count("\n")) == (1, 1), errors
        return errors

    return run


@pytest.fixture
def tiny(tmp_path, shared_executables):
    """The overrides that quickly fit a normal mean, from `tiny.py` and `y.txt`."""
    (tmp_path / "tiny.py").write_text(TINY)
    (tmp_path / "y.txt").write_text("0.3 1.1 -0.4 0.9 1.6 0.2 0.8 1.3")
    return "model=custom", "model.path=tiny.py", "inference.progress=false", "report=false"


@pytest.fixture
def problem(monkeypatch, tmp_path):
    """The model and the data that some overrides ask for, without a fit."""
    monkeypatch.chdir(tmp_path)
    # Hydra remembers the working directory of an earlier test's command.
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    schema.register()

    def build(*overrides):
        with hydra_versions.initialize(nodes.FOLDER):
            config = hydra.compose("config", Arguments.parse(overrides).overrides)
        return schema.load(config).problem()

    return build
