"""Simulation-based calibration. See docs/inference/calibration.md for the method."""

from probgraph.inference.calibration.result import Calibration
from probgraph.inference.calibration.run import calibrate

__all__ = ["Calibration", "calibrate"]
