"""References for the posteriors that have no published draws: a long NumPyro run, made once.

`python -m benchmarks.nuts.long_runs POSTERIOR` makes one afresh.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.nuts import posteriors, rule
from benchmarks.processes import ROOT

DRAWS = 4000
# irt is centred, and has the neck of a funnel at small sigma_a.
TARGET_ACCEPT = {"radon": 0.8, "irt": 0.95}
FORMAT = 2


def path(posterior: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "probgraph-benchmarks" / f"{posterior}-v{FORMAT}.npz"


def load(posterior: str) -> rule.Draws:
    """The draws, made if need be in another process, since NumPyro must set JAX up itself."""
    if not path(posterior).exists():
        print(f"Making {path(posterior)}, which takes minutes.", file=sys.stderr)
        command = [sys.executable, "-m", __name__, posterior]
        subprocess.run(command, cwd=ROOT, check=True)
    with np.load(path(posterior)) as draws:
        return dict(draws)


def check_converged(draws: rule.Draws) -> None:
    """Refuse a run whose chains disagree, since right fits would then be counted as wrong."""
    columns = rule.scalars(draws)
    for name, r_hat in zip(columns, rule.diagnose(columns)["r_hat"]):
        if not r_hat < 1.01:
            raise RuntimeError(f"The long run is no reference: {name} has R-hat {r_hat:.3f}.")


def main(posterior: str) -> None:
    from benchmarks.nuts.with_numpyro import long_run

    data = posteriors.load_data(posterior)
    draws = long_run(posterior, data, DRAWS, target_accept_prob=TARGET_ACCEPT[posterior])
    check_converged(draws)
    path(posterior).parent.mkdir(parents=True, exist_ok=True)
    unfinished = path(posterior).with_suffix(f".{os.getpid()}.npz")
    np.savez(unfinished, **draws)
    unfinished.replace(path(posterior))


if __name__ == "__main__":
    main(*sys.argv[1:])
