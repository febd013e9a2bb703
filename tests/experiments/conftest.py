import logging
import sys

import pytest

from probgraph.experiments.command import main


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Run the command in this process and a scratch folder, for its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra sets its own

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["probgraph", *arguments])
        try:
            main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
