"""The keys under which a checkpoint stores particle MCMC. See `mcmc/storage.py`."""

from __future__ import annotations

from probgraph.inference.checkpoint.schema import Record
from probgraph.inference.mcmc.storage import threaded_chains
from probgraph.inference.smc.metropolis import Mark, Proposal, State
from probgraph.inference.smc.target import Estimate
from probgraph.inference.smc.warmup import ParticleWarmup

_PROPOSAL = Record(Proposal, centre="centre", factor="factor", independent_share="share")
_WARMUP = Record(
    ParticleWarmup,
    history="history",
    proposal=("proposal", _PROPOSAL),
    particles="particles",
    window="window",
    thin="thin",
    log_likelihood_sd="spread",
)
_ESTIMATE = Record(
    Estimate, log_prior="log_prior", log_likelihood="log_likelihood", path="path", steps="steps"
)
_CHAIN = Record(
    State,
    key="key",
    iteration="iteration",
    position="position",
    estimate=("estimate", _ESTIMATE),
    log_scale="log_scale",
    rejections="rejections",
)
PARTICLE_MCMC = threaded_chains(
    _WARMUP,
    Record(Mark, draw_count="count", chain=("state", _CHAIN)),
    Record(dict, positions="positions", log_densities="logs", statistics="outcomes"),
)
