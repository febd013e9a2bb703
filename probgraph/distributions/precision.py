"""When a textbook density is accurate enough.

The terms of a gamma or count density grow as n log n while their sum stays near log n. Up to a
moderate n that costs no digit that matters, and the textbook form is the cheapest and the one
that rewrites can see into. Beyond it the families use the saddle-point form.
"""

from __future__ import annotations

import numpy as np

from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.core.ops.casting import promote
from probgraph.core.thresholds import Threshold


def is_moderate(size: Node, *operands: Node) -> Node:
    """Whether `size` is moderate at the precision that it and the operands are computed in."""
    dtype = promote(size, *operands)[0].dtype
    return size < Threshold(1e5 if dtype == np.float64 else 100, single=100)()


def known_moderate(size: Node, *operands: Node) -> bool:
    """Whether `size` is a constant, and moderate throughout."""
    known = known_value(is_moderate(size, *operands))
    return known is not None and bool(known.all())
