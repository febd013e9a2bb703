"""Supports, as both importing and exporting need them."""

from __future__ import annotations

from probgraph.distributions import constraints
from probgraph.distributions.constraints import Constraint, entry_constraint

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


def with_event_dim(support: Constraint, event_dim: int) -> Constraint:
    """The same support, with its last `event_dim` axes counted as one event."""
    support = entry_constraint(support)
    return constraints.independent(support, event_dim - support.event_dim)
