"""The `probgraph` command: a Hydra application."""
