"""Samplers on posteriors with several modes: `python -m benchmarks.modes`."""
