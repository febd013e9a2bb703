import sys

import jax
import pytest

from probgraph.experiments.cli.command import main

INFO = "import sys; from probgraph.experiments.cli.command import main; main()", "info"


def facts(text):
    return {line.split("  ")[0]: line.split("  ", 1)[-1].strip() for line in text.splitlines()}


def test_info_lists_versions_and_devices(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["probgraph", "info"])
    main()
    found = facts(capsys.readouterr().out)
    assert found["jax"] == jax.__version__
    assert found["devices"].startswith(f"{jax.device_count()} x ")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "state"), [("", "on"), ("--xla_disable_hlo_passes=small-while-loop-hoisting", "off")]
)
def test_info_finds_out_whether_loops_become_one_kernel(start, flags, state):
    member = start(0, "-c", *INFO, XLA_FLAGS=flags)
    assert member.status() == 0, member.output
    assert facts(member.output)["fast CPU path"].startswith(f"{state}:"), member.output
