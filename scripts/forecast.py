"""Look ahead: `python scripts/forecast.py seed=1` is `probgraph task=forecast seed=1`."""

from probgraph.experiments.cli.command import main

if __name__ == "__main__":
    main("forecast")
