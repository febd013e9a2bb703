"""Three discs in the unit square, as a contour with several modes."""

import numpy as np

CENTRES, RADIUS = np.array([[0.0, 0.5], [0.5, 0.2], [0.55, 0.8]]), 0.03
PERIODIC = (True, False)


def in_discs(rng, count):
    """Uniform in three discs, of which the first lies across the ends of the first coordinate."""
    angle, radius = 2 * np.pi * rng.random(count), RADIUS * np.sqrt(rng.random(count))
    offsets = radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    return (CENTRES[rng.integers(3, size=count)] + offsets) % 1


def distances(points):
    return np.linalg.norm((points[:, None] - CENTRES + 0.5) % 1 - 0.5, axis=2) / RADIUS
