"""`--multirun`: jobs that fail independently, and one table of their results.

A launcher may run the jobs on other machines, so the table is read from their folders.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from probgraph.core.runtime.archive import write_atomically
from probgraph.experiments.config import errors
from probgraph.experiments.config.arguments import Arguments
from probgraph.experiments.tasks import runs

RECORD, JOB = "sweep.json", "job.json"


@contextlib.contextmanager
def record_job(show_traceback: bool) -> Iterator[None]:
    """Report a failure and record it, but keep it from Hydra, which would end the sweep."""
    hydra, problem = HydraConfig.get(), None
    settings = Arguments(list(hydra.overrides.task), []).settings()
    record = {"format": runs.VERSION, "number": int(hydra.job.num), "settings": settings}
    path = Path(hydra.runtime.output_dir, JOB)
    runs.write_json(path, record | {"error": "It was killed, or had not ended."})
    try:
        yield
    except Exception as error:
        problem = errors.explain(error)
        told = traceback.format_exc() if show_traceback else problem
        errors.print_error(f"job {hydra.job.num}: {told}")
    runs.write_json(path, record | {"error": problem})


@contextlib.contextmanager
def finish_if_launcher_fails() -> Iterator[None]:
    """End a sweep with its table even if its launcher gives up, as when a job is killed."""
    try:
        yield
    except Exception as error:
        if (sweep := SweepCallback.current) is None or not sweep.has_jobs():
            raise
        errors.print_error(f"The launcher gave up. {errors.explain(error).splitlines()[0]}")
        sweep.end()
        sys.exit(1)
    finally:
        SweepCallback.current = None


class SweepCallback(Callback):
    """Records a sweep before its jobs are launched, and tabulates them afterwards."""

    current: ClassVar[SweepCallback | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        SweepCallback.current = self
        self._folder = Path(config.hydra.sweep.dir).absolute()
        self._record = {"format": runs.VERSION, "directory": str(Path.cwd())}
        self._record["arguments"] = sys.argv[1:]
        self._earlier = (self._folder / RECORD).read_bytes() if self._has(RECORD) else None
        for stale in self._folder.rglob(JOB):
            stale.unlink()
        if config.resume is None:  # a resumption's own overrides are kept once they have worked
            runs.write_json(self._folder / RECORD, self._record)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        self.end()

    def has_jobs(self) -> bool:
        return any(self._folder.rglob(JOB))

    def end(self) -> None:
        """Write the table, and exit if any job failed."""
        from probgraph.experiments.tasks.comparison import FILE

        try:
            if self._has(FILE) and _has_finished_run_that_failed(self._folder):
                if self._earlier is not None:
                    with write_atomically(self._folder / RECORD) as file:
                        file.write(self._earlier)
                raise ValueError(f"Finished jobs could not go on, so {FILE} is left as it was.")
            failed, count = _write_table(self._folder)
        except Exception as error:  # Hydra would make it a warning, and exit with 0
            errors.print_error(errors.explain(error))
            sys.exit(1)
        if failed:
            errors.print_error(f"{failed} of {count} jobs failed.")
            sys.exit(1)
        runs.write_json(self._folder / RECORD, self._record)

    def _has(self, name: str) -> bool:
        return (self._folder / name).exists()


def _has_finished_run_that_failed(folder: Path) -> bool:
    """Whether a job failed in a folder that still holds a finished run, as when it is refused."""
    failed = (x.parent for x in folder.rglob(JOB) if runs.read_json(x, "error")["error"])
    for path in (x / runs.RECORD for x in failed):
        with contextlib.suppress(OSError, ValueError):  # the job's own error says so
            if runs.read_json(path, "status")["status"] == "finished":
                return True
    return False


def _write_table(folder: Path) -> tuple[int, int]:
    """Print and save the table, and give the number of jobs that failed and the number in all."""
    import pandas as pd

    from probgraph.experiments.tables import writing
    from probgraph.experiments.tasks import comparison

    found = {path.parent: runs.read_json(path, "number", "error") for path in folder.rglob(JOB)}
    jobs = dict(sorted(found.items(), key=lambda item: item[1]["number"]))
    names = {path: str(path.relative_to(folder)) for path in jobs}
    settings = pd.DataFrame([x["settings"] for x in jobs.values()], list(names.values()))
    table = settings.loc[:, settings.nunique(dropna=False) > 1].copy()
    table["status"] = ["failed" if x["error"] else "finished" for x in jobs.values()]

    entries = {}
    for path in (path for path, x in jobs.items() if not x["error"]):
        record = runs.read_json(path / runs.RECORD, "results")
        stats = record["results"] | {"seconds": record["seconds"]}
        entries[names[path]] = comparison.Entry(path, record["data_hash"], stats)
    table = table.join(comparison.table(entries), rsuffix=" (result)").rename_axis("job")
    print(f"\n{writing.as_text(comparison.headline(table, keep=settings))}\n")
    if failed := len(jobs) - len(entries):
        table["error"] = [x["error"] for x in jobs.values()]
    writing.write_csv(table, folder / comparison.FILE)
    print(f"Wrote {comparison.FILE} to {folder}")
    return failed, len(jobs)
