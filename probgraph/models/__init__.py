"""Ready-made models, written on the graph."""
