"""Markov chain Monte Carlo over a flat vector. See docs/inference.md for the method."""

from probgraph.inference.mcmc.driver import Chains, run_chains
from probgraph.inference.mcmc.settings import Settings

__all__ = ["Chains", "Settings", "run_chains"]
