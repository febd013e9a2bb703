"""Ready-made models, each written on the graph with the public interface."""

from probgraph.models.epidemics import seir, sir

__all__ = ["seir", "sir"]
