"""Fit a model to data: `python scripts/fit.py model=sir` is `probgraph model=sir`."""

from probgraph.experiments.command import main

if __name__ == "__main__":
    main()
