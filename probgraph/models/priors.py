"""Default priors that a user may replace by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from probgraph.distributions import Distribution

Priors = Mapping[str, Distribution]
P = TypeVar("P")


def replaced(defaults: Mapping[str, P], priors: Mapping[str, P] | None) -> dict[str, P]:
    """The defaults in their order, with the user's prior wherever one is given."""
    if unknown := [name for name in priors or {} if name not in defaults]:
        raise ValueError(f"priors has no {unknown[0]!r}. The names are {', '.join(defaults)}.")
    return {**defaults, **(priors or {})}
