"""What both directions know of supports."""

from __future__ import annotations

from probgraph.distributions import constraints
from probgraph.distributions.constraints import Constraint

# The sets that have one name, and one measure for their densities, in both libraries.
SHARED_SETS = (
    "corr_cholesky",
    "corr_matrix",
    "lower_cholesky",
    "ordered_vector",
    "positive_definite",
    "positive_ordered_vector",
    "simplex",
)


def innermost(support: Constraint) -> Constraint:
    """The set, with no batch axes counted as part of one value."""
    while isinstance(support, constraints.Independent):
        support = support.base
    return support


def with_rank(support: Constraint, event_dim: int) -> Constraint:
    """The set, with that many axes to one value."""
    support = innermost(support)
    return constraints.independent(support, event_dim - support.event_dim)
