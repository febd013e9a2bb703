"""One run, in a process of its own: `worker SAMPLER PROBLEM SEED`."""

from __future__ import annotations

import json
import sys
import time

from benchmarks.nested.problems import CASES
from benchmarks.nested.samplers import SAMPLERS


def main(sampler: str, problem: str, seed: str) -> None:
    figures = SAMPLERS[sampler](CASES[problem], int(seed))
    print(json.dumps(figures | {"finished_at": time.time()}, default=float))


if __name__ == "__main__":
    main(*sys.argv[1:])
