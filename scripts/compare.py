"""Rank models: `python scripts/compare.py seed=1` is `probgraph task=compare seed=1`."""

from probgraph.experiments.cli.command import main

if __name__ == "__main__":
    main("compare")
