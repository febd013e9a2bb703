"""Nonlinear state-space models: stochastic volatility, and the ensemble Kalman filter."""

from probgraph.models.state_space.ensemble import EnsembleResult, ensemble_kalman_filter
from probgraph.models.state_space.volatility import stochastic_volatility

__all__ = ["EnsembleResult", "ensemble_kalman_filter", "stochastic_volatility"]
