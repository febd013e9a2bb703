"""State-space models: sums of components, stochastic volatility, and the ensemble Kalman filter."""

from probgraph.models.state_space.components import (
    Autoregression,
    Component,
    Level,
    Regression,
    Season,
    Trend,
)
from probgraph.models.state_space.ensemble import EnsembleResult, ensemble_kalman_filter
from probgraph.models.state_space.structural_model import decompose, structural
from probgraph.models.state_space.volatility import stochastic_volatility

__all__ = [
    "Autoregression",
    "Component",
    "EnsembleResult",
    "Level",
    "Regression",
    "Season",
    "Trend",
    "decompose",
    "ensemble_kalman_filter",
    "stochastic_volatility",
    "structural",
]
