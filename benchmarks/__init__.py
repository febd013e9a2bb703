"""Benchmarks beside other libraries. See docs/benchmarks.md."""
