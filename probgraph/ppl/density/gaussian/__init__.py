"""Gaussian effects: found in the graph, and then integrated out or whitened."""
