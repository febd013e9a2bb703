"""The keys under which a checkpoint stores particle MCMC. See `mcmc/storage.py`."""

from __future__ import annotations

from probgraph.inference.checkpoint.schema import Record
from probgraph.inference.mcmc.storage import threaded_chains
from probgraph.inference.smc.metropolis import ParticleSnapshot, ParticleState, Proposal
from probgraph.inference.smc.target import Estimate
from probgraph.inference.smc.tuning import ParticleWarmup

_PROPOSAL = Record(Proposal, centre="centre", factor="factor", independent_share="share")
_WARMUP = Record(
    ParticleWarmup,
    history="history",
    proposal=("proposal", _PROPOSAL),
    particles="particles",
    window="window",
    thin="thin",
    log_likelihood_sd="log_likelihood_sd",
)
_ESTIMATE = Record(
    Estimate, log_prior="log_prior", log_likelihood="log_likelihood", path="path", steps="steps"
)
_CHAIN = Record(
    ParticleState,
    key="key",
    iteration="iteration",
    position="position",
    estimate=("estimate", _ESTIMATE),
    log_scale="log_scale",
    rejections="rejections",
)
PARTICLE_MCMC = threaded_chains(
    _WARMUP,
    Record(ParticleSnapshot, draw_count="count", chain=("state", _CHAIN)),
    Record(dict, positions="positions", log_densities="log_densities", statistics="statistics"),
)
