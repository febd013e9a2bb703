"""What both directions know of supports."""

from __future__ import annotations

from probgraph.distributions import constraints
from probgraph.distributions.constraints import Constraint, innermost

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


def with_rank(support: Constraint, event_dim: int) -> Constraint:
    """The set, with that many axes to one value."""
    support = innermost(support)
    return constraints.independent(support, event_dim - support.event_dim)
