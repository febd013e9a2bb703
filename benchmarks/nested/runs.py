"""Runs in fresh processes, and the file that records them."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.processes import OverLimitError, UnfinishedError, figures_of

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
    command = ["-m", "benchmarks.nested.worker", *key]
    with tempfile.TemporaryDirectory() as folder:  # jaxns leaves a log file where it runs
        cold = {
            "JAX_PLATFORMS": "cpu",
            "PROBGRAPH_CACHE": folder,
            "JAX_COMPILATION_CACHE_DIR": None,
        }
        try:
            figures = figures_of(command, cold, time_limit, folder)
        except OverLimitError:
            return {"limit": time_limit}
        except UnfinishedError as error:
            return {"fault": str(error)}
    figures["seconds"] = figures.pop("total_time")
    return figures
