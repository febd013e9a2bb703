"""How often the search finds a narrow mode of a likelihood whose components it cannot see.

Two round normals of equal mass have centres uniform on (-5, 5), under a prior that is uniform on
(-10, 10). One has a scale of 1, and the other is `ratio` times narrower. Only the search is run.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import jax.numpy as jnp
import numpy as np

from probgraph.inference.nested.evidence import Points, join
from probgraph.inference.nested.problem import CubeProblem, NestedSettings, choose_heuristics
from probgraph.inference.nested.proposals.kernel import WalkKernel
from probgraph.inference.nested.proposals.pool import LikelihoodPool
from probgraph.inference.nested.search import find_peaks

RATIOS = (1.5, 2, 3, 10)


def two_normals(position: Any, data: Any) -> Any:
    centres, scales = data
    z = (20 * position - 10 - centres) / scales
    return jnp.logaddexp(*jnp.sum(-(z**2) / 2 - jnp.log(scales), axis=1))


def finds_both(size: int, ratio: float, is_costly: bool, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    centres, scales = rng.uniform(-5, 5, (2, size)), np.array([[1], [1 / ratio]])
    problem = CubeProblem(size, two_normals, (centres, scales), is_costly=is_costly)
    heuristics, settings = choose_heuristics(problem), NestedSettings(progress=False)
    count = heuristics.live_points
    with LikelihoodPool(WalkKernel(problem), settings, time.perf_counter()) as pool:
        positions = rng.random((count, size))
        (values,) = pool.map(lambda x, likelihood: likelihood.evaluate(x), [positions])
        draws = join([Points(positions, values, np.full(count, -np.inf), np.zeros(count, int))])
        peaks = find_peaks(draws, heuristics.probes * count, heuristics, pool, rng)
    found = np.array([20 * peak.position - 10 for peak in peaks])
    return bool((np.linalg.norm(found[:, None] - centres, axis=-1).min(0) < scales[:, 0]).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5, 10, 20])
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    print("| Dimensions | Likelihood | " + " | ".join(f"{x}" for x in RATIOS) + " |")
    for size in options.sizes:
        for name, is_costly in ("compiled", False), ("Python", True):
            counts = [
                sum(finds_both(size, ratio, is_costly, seed) for seed in range(options.seeds))
                for ratio in RATIOS
            ]
            print(f"| {size} | {name} | " + " | ".join(map(str, counts)) + " |", flush=True)


if __name__ == "__main__":
    main()
