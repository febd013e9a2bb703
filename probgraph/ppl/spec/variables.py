"""The records that a model keeps of what was declared."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from probgraph.core.graph.node import Node
from probgraph.distributions import Distribution
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.constraints import Constraint
from probgraph.ppl.labels.dimensions import Dims


@dataclass(frozen=True, eq=False)
class Variable:
    """Something with a name in a model.

    Attributes:
        node: What stands for it in the model's graphs.
        shape: Its shape with the present data.
        dims: For each axis, the name of its dimension or None.
    """

    name: str
    node: Node
    shape: tuple[int, ...]
    dims: Dims

    @property
    def label(self) -> str:
        """Its kind and name, for messages."""
        return f"{type(self).__name__.lower()} {self.name!r}"


@dataclass(frozen=True, eq=False)
class Data(Variable):
    """A known array."""

    value: np.ndarray


@dataclass(frozen=True, eq=False)
class GroupIndex(Data):
    """Positions along the dimension `into`, which were given as its labels."""

    into: str

    @property
    def label(self) -> str:
        return f"index {self.name!r}"


@dataclass(frozen=True, eq=False)
class Deterministic(Variable):
    """A function of other variables, which by default a fit records if `is_recorded`."""

    is_recorded: bool = True


@dataclass(frozen=True, eq=False)
class Term(Variable):
    """A variable that adds the sum of `log_prob` to the joint log density."""

    log_prob: Node


@dataclass(frozen=True, eq=False)
class Factor(Term):
    """A term that belongs to no distribution."""


@dataclass(frozen=True, eq=False)
class Latent(Term):
    """An unknown.

    Attributes:
        restriction: The `support=` that it was given, if any.
        lengths: Its shape as it was declared, with a node for a length that follows the data.
    """

    distribution: Distribution
    restriction: Constraint | None
    lengths: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Observed(Term):
    """A known array that is scored under a distribution.

    Attributes:
        value: The data, with NaN for a gap.
        scored: If some events are missing altogether, which are not. `log_prob` is then a vector
            with an entry for each of those.
        gaps: The latent that stands for the missing entries, if they could not be summed out.
        categories: If it was given as an ordered categorical, what its codes stand for.
    """

    distribution: Distribution
    value: np.ndarray
    scored: np.ndarray | None = None
    gaps: Latent | None = None
    categories: Any = None


@dataclass(frozen=True, eq=False)
class Imputed(Observed):
    """A predictor that is scored too. Its gaps are latent, and a prediction keeps its values."""


def is_outcome(x: Variable) -> bool:
    """Whether it is an observed variable that the model predicts, unlike an imputed predictor."""
    return type(x) is Observed


def formulas_of(x: Variable) -> list[Node]:
    """The nodes that a variable is computed or drawn from."""
    if isinstance(x, Latent):
        return nodes_of([x.distribution, x.restriction, x.lengths])
    if isinstance(x, Observed):
        return nodes_of(x.distribution)
    return [x.node] if isinstance(x, Deterministic) else []


def event_rank(x: Variable) -> int:
    """How many of a variable's last axes hold entries that its distribution draws together."""
    return unwrap_independent(x.distribution).event_dim if isinstance(x, Latent | Observed) else 0
