"""Fit a model: `python scripts/fit.py model=sir` is `probgraph task=fit model=sir`."""

from probgraph.experiments.cli.command import main

if __name__ == "__main__":
    main("fit")
