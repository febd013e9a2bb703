"""A module for each task, with a function of the same name: `(experiment, run) -> figures`."""
