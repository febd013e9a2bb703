"""Train a network: `python scripts/train.py seed=1` is `probgraph task=train seed=1`."""

from probgraph.experiments.cli.command import main

if __name__ == "__main__":
    main("train")
