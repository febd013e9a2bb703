"""The lines along which slice moves go, and the jumps between modes."""

from __future__ import annotations

import math

import numpy as np

from probgraph.inference.nested import geometry
from probgraph.inference.nested.kernel import direction_count

BRACKET = 8.0  # in standard deviations: about twice the mean chord of an ellipsoid
JUMP_EVERY = 8
_MOST_GUIDES = 512


def directions(
    guides: np.ndarray, periodic: tuple[bool, ...], rng: np.random.Generator
) -> np.ndarray:
    """The kernel's table of directions, from points that show the shape of the contour.

    Sweeps of the whitened axes, which suit one round or boxlike mode, alternate with differences
    between two points of one mode, which suit curved modes and those of unlike shapes. With
    several modes, some rows are jumps by the difference of two centres.
    """
    size, count = guides.shape[1], direction_count(guides.shape[1])
    guides = guides[rng.permutation(len(guides))[: max(_MOST_GUIDES, 8 * size)]]
    groups = geometry.islands(geometry.turned(guides, -geometry.seam_of(guides, periodic)), 12)
    centres = np.array([group.mean(0) for group in groups])
    offsets = np.concatenate([group - centre for group, centre in zip(groups, centres)])
    partners = np.concatenate([np.roll(group, 1, 0) - group for group in groups])

    table = np.zeros((count, size + 1))
    sweeps = np.argsort(rng.random((count // size, size))).ravel()[: count // 2]
    table[::2, :-1] = BRACKET * geometry.shape_of(offsets).axes[sweeps]
    chosen = rng.integers(len(partners), size=count // 2)
    table[1::2, :-1] = BRACKET / math.sqrt(2 * size) * partners[chosen]
    if len(groups) > 1:
        jumps = table[1::JUMP_EVERY]
        starts = rng.integers(len(groups), size=len(jumps))
        ends = (starts + rng.integers(1, len(groups), size=len(jumps))) % len(groups)
        jumps[:, :-1], jumps[:, -1] = centres[ends] - centres[starts], 1.0
    return table
