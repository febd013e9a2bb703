"""Make references afresh: `python -m benchmarks.nuts.hard.references POSTERIOR...`."""

from __future__ import annotations

import sys

import numpy as np

from benchmarks.nuts.files import Data
from benchmarks.nuts.hard.data import LOADERS
from benchmarks.nuts.hard.references import election, quadrature, stored
from benchmarks.nuts.long_runs import check_converged
from benchmarks.nuts.rule import Draws

SEED = 10**6  # which no timed run is given by default


def long_run(posterior: str, data: Data) -> Draws:
    """Four long chains. Each library is imported only for the posteriors that need it."""
    if posterior == "election88":
        return election.sample(data, 4, 20_000, np.random.default_rng(SEED))
    if posterior == "ovarian":
        from benchmarks.nuts.hard.references import horseshoe

        return horseshoe.sample(data, 4, 6000, np.random.default_rng(SEED))
    if posterior == "nyc_bym2":
        from benchmarks.nuts import with_nutpie

        return with_nutpie.fit(posterior, data, SEED, draws=2500, target_accept=0.85).draws
    from benchmarks.nuts import with_numpyro

    draws, options = {
        "verbagg": (2000, {"target_accept_prob": 0.9, "dense_mass": [("b", "sd_item", "z_item")]}),
        "lsat": (4000, {"target_accept_prob": 0.9}),
        "accel_gp": (3000, {"target_accept_prob": 0.995, "max_tree_depth": 11}),
    }[posterior]
    return with_numpyro.long_run(posterior, data, draws, **options)


def main(posteriors: list[str]) -> None:
    for posterior in posteriors:
        data = LOADERS[posterior]()
        if model := getattr(quadrature, posterior, None):
            reference = quadrature.reference(model(data), data["y"])
        else:
            draws = long_run(posterior, data)
            check_converged(draws)
            reference = stored.from_draws(draws)
        stored.save(posterior, reference)
        ess = min((x.sd / x.mcse_mean) ** 2 for x in stored.expected_moments(reference).values())
        print(f"{posterior}: every mean is worth at least {ess:,.0f} independent draws")


if __name__ == "__main__":
    main(sys.argv[1:])
