"""Draw data: `python scripts/simulate.py seed=1` is `probgraph task=simulate seed=1`."""

from probgraph.experiments.cli.command import main

if __name__ == "__main__":
    main("simulate")
