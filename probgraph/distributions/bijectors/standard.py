"""The bijector that maps free numbers onto each constraint."""

from __future__ import annotations

from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.distributions import constraints
from probgraph.distributions.bijectors.bijector import Bijector, Chain, Identity, Independent
from probgraph.distributions.bijectors.matrix import (
    CorrCholesky,
    CorrelationFromCholesky,
    CovarianceFromCholesky,
    LowerCholesky,
)
from probgraph.distributions.bijectors.scalar import Exp, Interval, Sigmoid
from probgraph.distributions.bijectors.vector import (
    Ordered,
    PositiveOrdered,
    StickBreaking,
    ZeroSum,
)
from probgraph.distributions.constraints import Constraint

_FIXED: dict[Constraint, Bijector] = {
    constraints.ordered_vector: Ordered(),
    constraints.positive_ordered_vector: PositiveOrdered(),
    constraints.simplex: StickBreaking(),
    constraints.lower_cholesky: LowerCholesky(),
    constraints.corr_cholesky: CorrCholesky(),
    constraints.positive_definite: Chain([LowerCholesky(), CovarianceFromCholesky()]),
    constraints.nonsingular_positive_definite: Chain([LowerCholesky(), CovarianceFromCholesky()]),
    constraints.corr_matrix: Chain([CorrCholesky(), CorrelationFromCholesky()]),
}


def biject_to(constraint: Constraint) -> Bijector:
    """A bijector from unconstrained real numbers onto the set, which may bring its own."""
    if constraint.is_discrete:
        raise ValueError(f"No smooth map leads onto a discrete set ({constraint}).")
    if isinstance(constraint, constraints.Independent):
        return Independent(biject_to(constraint.base), constraint.ndim)
    if isinstance(constraint, constraints.Interval):
        return _onto_interval(*constraint.bounds)
    if isinstance(constraint, constraints.ZeroSum):
        return ZeroSum(constraint.event_dim)
    if isinstance(own := getattr(constraint, "bijector", None), Bijector):
        return own
    if constraint not in _FIXED:
        raise NotImplementedError(f"No bijector is known that gives {constraint}.")
    return _FIXED[constraint]


def _onto_interval(lower: Node | None, upper: Node | None) -> Bijector:
    if lower is None and upper is None:
        return Identity()
    if _equals(lower, 0) and upper is None:
        return Exp()
    return Sigmoid() if _equals(lower, 0) and _equals(upper, 1) else Interval(lower, upper)


def _equals(bound: Node | None, number: float) -> bool:
    return bound is not None and not bound.ndim and bool(known_value(bound) == number)
