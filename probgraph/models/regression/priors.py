"""The priors of a model from a formula: defaults that follow the data, and their replacements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.core.graph.traversal import known_value
from probgraph.models.checks import Priors, override_priors
from probgraph.ppl import Model

WIDTH = 2.5  # a default prior's scale, in units of the outcome's spread


class PriorChoice:
    """Declares latents, each with the user's prior for its name or its class, or else a default.

    Attributes:
        lines: Each latent and its prior, as text.
    """

    def __init__(self, model: Model, given: Priors | None) -> None:
        self._model, self._given, self._names = model, dict(given or {}), dict[str, Any]()
        self.lines: list[str] = []

    def given(self, name: str, kind: str = "") -> dist.Distribution | None:
        self._names |= dict.fromkeys(filter(None, [name, kind]))
        return self._given.get(name, self._given.get(kind))

    def latent(self, name: str, default: dist.Distribution, kind: str = "", **options: Any) -> Node:
        """A latent. If its default is positive, a prior on the whole line is cut at zero."""
        prior = self.given(name, kind) or default
        is_cut = getattr(prior, "support", None) is dist.constraints.real is not default.support
        if is_cut := is_cut and not default.event_shape:
            options["support"] = dist.constraints.positive
        node = self._model.latent(name, prior, **options)
        self.lines.append(f"{name} ~ {_describe(prior)}{', cut at 0' * is_cut}")
        return node

    def refuse_unused(self) -> None:
        override_priors(self._names, self._given)


def coefficient_scales(x: np.ndarray, titles: Sequence[str], remedy: str) -> np.ndarray:
    """For each column, one over the root mean square of the part that the others do not explain.

    These are the marginal scales of Zellner's prior, sqrt(n diag (X'X)⁻¹). Unlike 1 / sd(x), they
    allow the large coefficients that go with a product or a power of an uncentred predictor.
    """
    sizes = np.sqrt(np.mean(x**2, 0))
    root = np.zeros((x.shape[1],) * 2)
    root[: len(x)] = np.linalg.qr(x / np.where(sizes, sizes, 1), "r") / np.sqrt(len(x))
    for j in np.flatnonzero(abs(np.diag(root)) < 1e-9)[:1]:
        shares = np.linalg.solve(root[:j, :j], root[:j, j])
        others = [title for title, share in zip(titles, shares) if abs(share) > 1e-6]
        cause = f"is a combination of {', '.join(others[:9])}" if others else "does not vary"
        raise ValueError(f"{titles[j]} {cause}, so the data cannot tell its effect. {remedy}")
    return np.linalg.norm(np.linalg.inv(root), axis=1) / sizes


def _describe(prior: dist.Distribution) -> str:
    def text(node: Node) -> str:
        style: Any = {"float_kind": "{:.4g}".format}
        value = np.asarray(known_value(node))
        return np.array2string(value, 999, separator=", ", formatter=style, threshold=8)

    parts = [_describe(prior.base_dist)] if hasattr(prior, "base_dist") else []
    parts += [f"{name}={text(x)}" for name, x in prior.parameters.items()]
    return f"{type(prior).__name__}({', '.join(parts)})"
