"""The command line: parsing it, resuming a run, sweeps, and `probgraph info`."""
