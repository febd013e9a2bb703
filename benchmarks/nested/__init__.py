"""Nested sampling on problems with known evidence: `python -m benchmarks.nested`."""
