"""The components of a likelihood that its graph shows to be a mixture.

The basin of a narrow component can be too small for any draw of the prior to land in. Taken alone,
the component leads to its peak from anywhere.
"""

from __future__ import annotations

import math

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents
from probgraph.core.primitives.reductions import Logsumexp


def select_component(total: Node, position: Node, selector: Node) -> tuple[Node, int]:
    """A scalar that is `total` if `selector` is 0 and component k if it is k, and their number.

    A component is a term of a sum in log space that gives one number. Such a sum comes from a
    `Mixture`, a discrete latent that is summed out, `logsumexp` or `logaddexp`.
    """
    order = toposort([total])
    varying = dependents(order, [position])
    sums = [x for x in order if x.op is pg.logaddexp or isinstance(x.op, Logsumexp)]
    terms = dict.fromkeys(term for x in sums if x.size == 1 for term in x.inputs if term in varying)
    chosen, count = pg.constant(0.0), 0
    for term in terms:
        numbers = count + 1.0 + np.arange(term.size).reshape(term.shape)
        chosen, count = chosen + pg.sum(pg.where(selector == numbers, term, 0.0)), count + term.size
    chosen = pg.where(pg.isfinite(chosen), chosen, -math.inf)
    return pg.where(selector == 0.0, total, chosen) if count else total, count
