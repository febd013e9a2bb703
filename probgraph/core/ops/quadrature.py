"""A fixed Gauss-Legendre rule, for the tails of densities that fall off like a Gaussian or faster.

Over the range in which its log falls by `DROP`, such a density is smooth enough for the rule to
reach double precision, and what lies beyond is lost in rounding.
"""

from __future__ import annotations

from typing import Any

import numpy as np

DROP = 45.0

_points, _weights = np.polynomial.legendre.leggauss(36)
POINTS, WEIGHTS = (_points + 1) / 2, _weights / 2  # on the unit interval


def reach(slope: Any, curvature: Any = 1.0) -> Any:
    """The t > 0 at which slope t + curvature t² / 2 is `DROP`, for arrays or nodes."""
    size = abs(slope) + curvature**0.5  # scaled, so that no square overflows
    root = ((slope / size) ** 2 + 2 * DROP * (curvature / size / size)) ** 0.5
    return 2 * DROP / (slope + size * root)
