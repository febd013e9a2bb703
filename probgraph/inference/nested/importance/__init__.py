"""The last stage: importance sampling from a mixture fitted to the runs' points."""
