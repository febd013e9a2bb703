"""Train a network: `python scripts/train.py seed=1` is `probgraph task=train seed=1`."""

import sys

from probgraph.experiments.command import main

if __name__ == "__main__":
    # Hydra takes the overrides as one run, with its flags before or after them.
    overrides = (i for i, word in enumerate(sys.argv[1:], 1) if "=" in word and word[0] != "-")
    sys.argv.insert(next(overrides, len(sys.argv)), "task=train")
    main()
