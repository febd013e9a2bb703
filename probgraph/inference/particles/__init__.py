"""Particle methods, for models whose hidden states can be simulated but not summed out."""

from probgraph.inference.particles.filtering import FilterResult, particle_filter
from probgraph.inference.particles.process import Guide, MarkovProcess
from probgraph.inference.particles.sampling import particle_mcmc

__all__ = ["FilterResult", "Guide", "MarkovProcess", "particle_filter", "particle_mcmc"]
