"""Refitting a model that has a `MarkovProcess`."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph.inference.calibration.ranking import Arrays, Posterior
from probgraph.inference.calibration.refitting import OpenModel, latents_at
from probgraph.inference.mcmc import Settings
from probgraph.inference.smc.filtering import MOST_SPREAD
from probgraph.inference.smc.sampling import check_effort, run_chains
from probgraph.inference.smc.target import NoisyTarget


class ParticleSampler:
    """`pg.particle_mcmc` for an open model. It compiles once for each number of particles."""

    options = ("chains", "particles", "thin", "threads", "warmup")

    def __init__(
        self, model: OpenModel, particles: Any = None, thin: Any = None, **options: Any
    ) -> None:
        check_effort(particles, thin)
        self._particles, self._thin = particles, thin
        self._options = {"chains": 1, **options, "progress": False}
        self._leaves = list(model.inputs.values())
        blanks = {x: np.zeros(x.shape, x.dtype) for x in self._leaves}
        self._target = NoisyTarget(model.model, blanks)
        self._latents = latents_at(model, self._target.with_path(), self._leaves)

    def __call__(self, data: Arrays, draws: int, seed: int) -> Posterior:
        target, settings = self._target, Settings(**self._options, draws=draws, seed=seed)
        target.data.update(zip(self._leaves, data.values()))
        given = [target.data] * settings.chains
        run = run_chains(target, settings, given, self._particles, self._thin)
        if run.info["interrupted"]:
            raise KeyboardInterrupt
        is_noisy = run.info["log_likelihood_sd"] > MOST_SPREAD
        doubts = ("its filter had too few particles",) if is_noisy else ()
        return Posterior(self._latents(run.rows, list(data.values()), seed), doubts)
