"""Effects on a map, under which neighbouring areas are alike."""

from probgraph.models.spatial.effects import bym2, car, icar
from probgraph.models.spatial.neighbours import Neighbours

__all__ = ["Neighbours", "bym2", "car", "icar"]
