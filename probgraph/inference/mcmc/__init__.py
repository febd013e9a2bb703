"""Markov chain Monte Carlo over a flat vector. See docs/inference.md for the method."""
