"""Differential equations and fixed points, written on the graph's own loops."""
