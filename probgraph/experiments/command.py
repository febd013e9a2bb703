"""The `probgraph` command: a Hydra application over `conf/`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from probgraph.experiments import schema
from probgraph.experiments.errors import explain
from probgraph.experiments.fit import fit

_FULL_ERROR = "HYDRA_FULL_ERROR"


def main() -> None:
    """Run what the command line asks for. A failure prints one message and exits non-zero."""
    schema.register()
    sys.argv[1:] = map(_quote_prior, sys.argv[1:])
    show_traceback = os.environ.get(_FULL_ERROR) == "1"

    @hydra.main(str(config_folder()), "config", version_base="1.3")
    def application(config: DictConfig) -> None:
        _run(config, show_traceback)

    with _errors_as_messages(show_traceback):
        application()


def config_folder() -> Path:
    """Where `conf/` is: inside the package when installed, and beside it in a checkout."""
    here = Path(__file__).resolve().parent
    return here / "conf" if (here / "conf").is_dir() else here.parents[1] / "conf"


def _run(config: DictConfig, show_traceback: bool) -> None:
    job = HydraConfig.get()
    # In a sweep the error goes through Hydra, which runs the other jobs and says which one failed.
    with _errors_as_messages(show_traceback) if job.mode == RunMode.RUN else nullcontext():
        experiment, folder = schema.load(config), Path(job.runtime.output_dir)
        if isinstance(experiment.task, schema.Fit):
            fit(experiment, folder)
        else:
            # Imported only now, so that help and mistakes in the config are answered at once.
            from probgraph.experiments.train import train

            train(experiment, folder)


def _quote_prior(argument: str) -> str:
    """Quote `model.priors.r0=Gamma(2, 1)`, which Hydra would read as a call of its own."""
    return re.sub(r"^(\S*\.priors\.\w+)=(?!choice\()(\w+\(.*)$", r'\1="\2"', argument)


@contextmanager
def _errors_as_messages(show_traceback: bool) -> Iterator[None]:
    if show_traceback:
        yield
        return
    os.environ[_FULL_ERROR] = "1"  # so that Hydra raises, and does not print a traceback itself
    try:
        yield
    except KeyboardInterrupt:
        print("probgraph: interrupted", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        print(f"probgraph: {explain(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        os.environ.pop(_FULL_ERROR, None)
