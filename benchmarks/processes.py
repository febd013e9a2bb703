"""Measurements in fresh processes, so that no run inherits another's imports or compiled code."""

from __future__ import annotations

import compileall
import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


class UnfinishedError(Exception):
    """A process gave no figures. The message says why."""


class OverLimitError(UnfinishedError):
    """A process was stopped at its time limit."""


def figures_of(
    arguments: Sequence[object],
    environment: Mapping[str, str | None],
    time_limit: float | None = None,
    folder: str | Path = ROOT,
) -> dict[str, Any]:
    """The JSON on the last line that Python prints, when it is run in `folder` with `arguments`.

    `environment` changes that of this process, where None removes a variable. A figure
    `finished_at`, from `time.time`, becomes `total_time`: the seconds from the process's start.
    """
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": paths, **environment}
    started_at = time.time()
    try:
        process = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env={name: value for name, value in variables.items() if value is not None},
            capture_output=True,
            text=True,
            timeout=time_limit,
        )
    except subprocess.TimeoutExpired:
        raise OverLimitError(f"passed the limit of {time_limit:g} s") from None
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        raise UnfinishedError(f"exited with status {process.returncode}")
    figures = json.loads(process.stdout.splitlines()[-1])
    if "finished_at" in figures:
        figures["total_time"] = figures.pop("finished_at") - started_at
    return figures


def compile_bytecode(checkout: Path = ROOT) -> None:
    """Installed peers come with their bytecode, and a checkout may not."""
    for package in "probgraph", "benchmarks":
        compileall.compile_dir(checkout / package, quiet=1)


def peak_megabytes() -> float:
    """Linux starts a child's `ru_maxrss` at its parent's size, so its own record comes first."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return 1024 * int(found[1]) / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
