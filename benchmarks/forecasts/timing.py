"""The time and memory of the command that forecasts all of FluSight's locations, from cold."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import compile_bytecode, figures_of, peak_megabytes


def measure(folder: Path) -> tuple[float, float]:
    """The seconds from the start of a fresh process with no cache to its end, and its peak MB."""
    compile_bytecode()
    newest = max((folder / "as_published").glob("*.csv")).resolve()
    options = ["task=forecast", "data=csv", f"data.path={newest}", "data.kind=incidence"]
    options += ["data.count_column=value", "data.group_column=location", "task.days=28"]
    options += [f"data.population={folder.resolve() / 'locations.csv'}", "report=false"]
    with tempfile.TemporaryDirectory() as scratch:
        figures = figures_of([__file__, *options], {"PROBGRAPH_CACHE": "off"}, folder=scratch)
    return figures["total_time"], figures["megabytes"]


if __name__ == "__main__":
    from probgraph.experiments.cli.command import main

    main()
    json.dump({"finished_at": time.time(), "megabytes": peak_megabytes()}, sys.stdout)
