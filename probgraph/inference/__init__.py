"""Samplers, and their results in the form that ArviZ takes."""
