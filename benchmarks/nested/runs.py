"""Runs in fresh processes, and the file that records them."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

Key = tuple[str, str, int]  # sampler, problem, seed
# Those and the figures. A timed run has "seconds"; one that did not finish has "limit" or "fault".
Run = dict[str, Any]


class Record:
    """Runs by key, kept in a file of JSON lines if one is named. Later lines add to earlier."""

    def __init__(self, path: Path | None) -> None:
        self.runs: dict[Key, Run] = {}
        self._path = path
        for line in path.read_text().splitlines() if path and path.exists() else []:
            self._note(json.loads(line))

    def add(self, key: Key, figures: Run) -> None:
        run = dict(zip(("sampler", "problem", "seed"), key)) | figures
        self._note(run)
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps(run), file=file)

    def _note(self, run: Run) -> None:
        self.runs.setdefault((run["sampler"], run["problem"], run["seed"]), {}).update(run)


def measure(key: Key, time_limit: float) -> Run:
    """The figures of a process that starts with no compiled code, timed from its start."""
    command = [sys.executable, "-m", "benchmarks.nested.worker", *map(str, key)]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "PROBGRAPH_CACHE": folder}
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        started_at = time.time()
        try:
            process = subprocess.run(
                command,
                cwd=folder,  # jaxns leaves a log file there
                env=environment,
                capture_output=True,
                text=True,
                timeout=time_limit,
            )
        except subprocess.TimeoutExpired:
            return {"limit": time_limit}
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        return {"fault": f"exited with status {process.returncode}"}
    figures = json.loads(process.stdout.splitlines()[-1])
    figures["seconds"] = figures.pop("finished_at") - started_at
    return figures
