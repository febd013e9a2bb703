"""Regression: models from a formula and a table, and sparse regression with interactions."""

from probgraph.models.regression.families import FAMILIES
from probgraph.models.regression.interactions import (
    effects,
    interaction_kernel,
    sparse_interactions,
)
from probgraph.models.regression.model import glm

__all__ = ["FAMILIES", "effects", "glm", "interaction_kernel", "sparse_interactions"]
