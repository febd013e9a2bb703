"""Score past forecasts: `python scripts/backtest.py seed=1` is `probgraph task=backtest seed=1`."""

from probgraph.experiments.cli.command import main

if __name__ == "__main__":
    main("backtest")
