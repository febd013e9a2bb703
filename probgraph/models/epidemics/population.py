"""Who is at risk, how their groups mix, and where they start."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.epidemics.compartments import (
    Compartments,
    Values,
    infected_compartments,
    infection_flows,
    infectious_compartments,
)
from probgraph.models.epidemics.priors import Priors
from probgraph.ppl import Model


class Population(NamedTuple):
    """A closed population: one size, or the sizes of labelled groups and their contact matrix."""

    sizes: np.ndarray
    groups: np.ndarray | None = None
    contacts: np.ndarray | None = None

    @classmethod
    def parse(cls, population: Any, contacts: ArrayLike | None) -> Population:
        """From a number, a sequence, or a mapping or pandas Series of sizes by label."""
        labelled = dict(population.items()) if hasattr(population, "items") else None
        sizes = np.asarray(population if labelled is None else list(labelled.values()))
        is_numbers = sizes.dtype.kind in "iuf" and sizes.ndim <= 1 and sizes.size
        if not (is_numbers and (sizes >= 1).all() and np.isfinite(sizes).all()):
            raise ValueError(
                f"population must be a number of at least 1, or one for each group, "
                f"not {population!r}."
            )
        if (contacts is None) != (sizes.ndim == 0):
            raise ValueError("contacts is needed if, and only if, the population has groups.")
        if contacts is None:
            return cls(sizes.astype(float))
        groups = np.arange(len(sizes)) if labelled is None else np.array(list(labelled))
        return cls(sizes.astype(float), groups, _contact_matrix(contacts, groups))

    @property
    def coords(self) -> dict[str, np.ndarray]:
        return {} if self.groups is None else {"group": self.groups, "contact_group": self.groups}

    @property
    def values(self) -> dict[str, Node]:
        """The parameters that `Infection` reads, as constants."""
        arrays = {"population": self.sizes, "contacts": self.contacts}
        return {name: pg.constant(x) for name, x in arrays.items() if x is not None}

    def declare(self, model: Model, prefix: str = "") -> dict[str, Node]:
        """Declare `values` as the model's data, which a prediction may replace."""
        dims = tuple(self.coords)
        return {
            name: model.data(prefix + name, pg.known_value(x), dims=dims[: x.ndim])
            for name, x in self.values.items()
        }


def initial_priors(
    compartments: Compartments, population: Population, given: Priors, estimated: bool
) -> Priors:
    """Defaults for the initial sizes that are parameters: the infectious, and any given."""
    seed, source = infectious_compartments(compartments)[0], infection_flows(compartments)[0].source
    others = [f"initial_{name}" for name in compartments.names if name not in (source, seed)]
    unknown = dist.LogUniform(0.1, population.sizes.sum() / 4)
    defaults = {f"initial_{seed}": unknown if estimated else 1.0}
    return defaults | {name: 0.0 for name in others if name in given}


def initial_sizes(compartments: Compartments, p: Values, data: Values) -> dict[str, Node]:
    """Each compartment's size at t = 0. Everyone who is in no other is susceptible.

    One number is shared among the groups in proportion to their sizes. If the number infectious is
    estimated, the outbreak is under way, and by default as many again are newly infected. `p` has
    the parameters as nodes, and `data` the values of those that are fixed, which are checked.
    """
    susceptible, entry, _ = infection_flows(compartments)[0]
    names = {x: f"initial_{x}" for x in compartments.names if f"initial_{x}" in p}
    label = names[infectious_compartments(compartments)[0]]
    if label not in data:
        names.setdefault(entry, label)

    def by_group(values: Values) -> dict[str, Any]:
        everyone = values["population"]
        sizes = {name: values[x] for name, x in names.items() if x in values}
        if not everyone.ndim:
            return sizes
        return {k: x if x.ndim else x * everyone / everyone.sum() for k, x in sizes.items()}

    sizes, fixed = by_group(p), by_group(data)
    if np.any(sum(fixed.values()) > data["population"]):
        raise ValueError(f"{label} must be at most the population, with the other initial sizes.")
    if not any(np.any(fixed.get(x, 1)) for x in infected_compartments(compartments) if x in sizes):
        raise ValueError(f"{label} must be above 0, since nobody else is infected at the start.")
    return {susceptible: p["population"] - sum(sizes.values())} | sizes


def _contact_matrix(contacts: Any, groups: np.ndarray) -> np.ndarray:
    if hasattr(contacts, "columns"):
        if not set(contacts.index) == set(contacts.columns) == set(groups):
            raise ValueError(f"contacts must have the groups {groups.tolist()} on both axes.")
        contacts = contacts.loc[groups, groups]
    matrix = np.asarray(contacts, float)
    if matrix.shape != (len(groups),) * 2:
        raise ValueError(f"contacts must have the shape {(len(groups),) * 2}, not {matrix.shape}.")
    if not (np.isfinite(matrix).all() and (matrix >= 0).all() and matrix.any()):
        raise ValueError("contacts must be finite, never negative, and not all zero.")
    return matrix
