"""Particle methods, for models whose hidden states can be simulated but not summed out."""

from probgraph.inference.smc.filtering import FilterResult, particle_filter
from probgraph.inference.smc.process import Guide, MarkovProcess
from probgraph.inference.smc.sampling import particle_mcmc

__all__ = ["FilterResult", "Guide", "MarkovProcess", "particle_filter", "particle_mcmc"]
