"""The tasks. Each module has a function of its own name: `(experiment, run) -> stats`."""
