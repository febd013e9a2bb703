"""Check a fit: `python scripts/calibrate.py seed=1` is `probgraph task=calibrate seed=1`."""

from probgraph.experiments.cli.command import main

if __name__ == "__main__":
    main("calibrate")
