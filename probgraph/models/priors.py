"""Default priors that a user may replace by name."""

from __future__ import annotations

from collections.abc import Mapping

from probgraph.distributions import Distribution

Priors = Mapping[str, Distribution]


def replaced(defaults: Priors, priors: Priors | None) -> Priors:
    """The defaults in their order, with the user's prior wherever one is given."""
    if unknown := [name for name in priors or {} if name not in defaults]:
        raise ValueError(f"priors has no {unknown[0]!r}. The names are {', '.join(defaults)}.")
    return {**defaults, **(priors or {})}
