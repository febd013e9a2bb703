"""NUTS on known posteriors: `python -m benchmarks.nuts`."""
