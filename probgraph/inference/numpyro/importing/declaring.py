"""Declaring traced sites as the variables of a `Model`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import Constant, as_node
from probgraph.core.graph.node import ArrayLike, Node, toposort
from probgraph.core.graph.traversal import evaluate, free_variables, known_value, substitute
from probgraph.core.graph.types import FLOAT
from probgraph.distributions import Distribution, Flat, Independent, constraints
from probgraph.distributions.base.distribution import log_prob_inside
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.constraints import Constraint, entry_constraint, last_axes
from probgraph.inference.numpyro.importing.families import Weighted, expand
from probgraph.inference.numpyro.importing.series import LatentGroup, ScanLatent, Simulator
from probgraph.inference.numpyro.importing.sites import Site, SiteKind
from probgraph.ppl import Model, checks
from probgraph.ppl.spec.model_spec import bind, checked_values


class ImportedModel(Model):
    """A model that `from_numpyro` made.

    Entries of a latent that are masked out and that nothing reads keep their prior here, where in
    NumPyro they are flat and drift without end. No other variable's posterior changes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unread_priors: dict[str, Node] = {}

    def log_density(self, values: Mapping[str, ArrayLike]) -> float:
        """NumPyro's joint log density, which leaves out the priors of those entries."""
        total = super().log_density(values)
        if not math.isfinite(total):
            return total
        unread = bind(self, list(self.unread_priors.values()))
        return total - float(sum(evaluate(unread, checked_values(self, values))))


class ModelBuilder:
    """Declares the sites, each after the latents that it depends on.

    Args:
        sites: The sites, on `leaves`.
        leaves: The placetree of each latent, by name.
        simulator: Gives the draws of a group of latents, by their names.
        idle: The latents whose masked entries nothing reads.

    Attributes:
        groups: The names of the sites that were declared together.
        current: The site being declared, which an error is about.
        with_nan: The scored sites that depend on an array with NaN in it.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        leaves: Mapping[str, Node],
        simulator: Callable[[Sequence[str]], Simulator],
        unread: Collection[str] = (),
    ) -> None:
        self._sites, self._leaves, self._simulator, self._unread = sites, leaves, simulator, unread
        self._values: dict[Node, Node] = {}
        self._taken = {site.name for site in sites} | {"chain", "draw"}
        self.model = ImportedModel()
        self.groups: list[list[str]] = []
        self.with_nan: set[str] = set()
        self.current: Site | None = None

    def declare(self) -> ImportedModel:
        for group, is_cyclic in _sort_sites(self._sites, self._leaves):
            self.groups.append([site.name for site in group])
            self.current = group[0]
            if is_cyclic:
                self._declare_series(group)
            else:
                self._declare_site(self._bind(group[0]))
        return self.model

    def _declare_site(self, site: Site) -> None:
        if site.kind is SiteKind.DETERMINISTIC:
            self.model.deterministic(site.name, site.value, dims=self._dims(site))
        elif site.kind is SiteKind.FACTOR:
            self.model.factor(site.name, site.value)
        elif site.kind is SiteKind.OBSERVED:
            self._declare_observed(site)
        else:
            with checks.about(site.label):
                prior, restriction = self._prior(site)
            self._declare_latent(site, prior, restriction)
            if site.name in self._unread:
                self._record_unread_prior(site, self._values[self._leaves[site.name]])

    def _declare_latent(
        self, site: Site, prior: Distribution, restriction: Constraint | None
    ) -> None:
        leaf = self._leaves[site.name]
        node = self.model.latent(
            site.name, prior, shape=leaf.shape, dims=self._dims(site), support=restriction
        )
        self._values[leaf] = pg.reshape(node, leaf.shape)  # the jaxpr's shapes are fixed

    def _declare_observed(self, site: Site) -> None:
        value = as_node(site.value)
        with checks.about(site.label):
            base, data = _base(site), known_value(value)
            mask = None if site.mask is None else known_value(site.mask)
            if data is not None and (mask is not None or site.mask is None):
                kept = np.expand_dims(True if mask is None else mask, last_axes(base.event_dim))
                if np.isnan(np.where(kept, data, 0)).any():
                    raise ValueError("Its data have NaN where they are not masked out.")
                data = data if kept.all() else np.where(kept, data, np.nan)
                site = site._replace(mask=None)  # they are gaps now, which LOO leaves out
            scored = _apply_weights(base, site.mask, site.scale)
            if data is not None and (extra := site.event_dim - base.event_dim):
                batch = value.shape[: value.ndim - base.event_dim]
                scored = Independent(expand(scored, batch), extra)
        if data is None:
            self.model.factor(site.name, scored.log_prob(value))
        else:
            self.model.observe(site.name, scored, data, dims=self._dims(site))

    def _declare_series(self, sites: Sequence[Site]) -> None:
        members = {site.name: self._leaves[site.name] for site in sites}
        terms, supports, is_normalised = [], [], True
        for site in sites:
            self.current = site
            with checks.about(site.label):
                prior, restriction = self._prior(self._mask_nan(site))
                supports.append(entry_constraint(restriction or prior.support))
                if set(members.values()) & set(free_variables(nodes_of(supports[-1]))):
                    raise NotImplementedError(
                        "Its bounds depend on earlier steps of the same scan. Sample a variable "
                        "with fixed bounds in each step, and work this one out from it."
                    )
            terms.append(pg.sum(log_prob_inside(prior, members[site.name])))
            is_normalised &= not isinstance(prior, Flat | Weighted)
        read = set(free_variables(nodes_of(sites)))
        parents = {k: x for k, x in self._leaves.items() if x in read and k not in members}
        simulate = self._simulator(list(members))
        group = LatentGroup(members, parents, sum(terms[1:], terms[0]), simulate, is_normalised)
        for site, support in zip(sites, supports):
            known = {**parents, **members}.items()
            given = {name: self._values[x] for name, x in known if x in self._values}
            self._declare_latent(
                site, ScanLatent(group, site.name, given, _substitute(support, self._values)), None
            )
        for site in sites:
            if site.name in self._unread:
                self._record_unread_prior(self._bind(site), self._values[members[site.name]])

    def _prior(self, site: Site) -> tuple[Distribution, Constraint | None]:
        restriction = None if site.restriction is None else site.restriction.build()
        if restriction is not None:  # a flat density is the same under any mask or scale
            return _base(site), None if restriction is constraints.real else restriction
        if site.name not in self._unread:
            return _apply_weights(_base(site), site.mask, site.scale), None
        # A scaled prior is not normalised, so unread entries would bias its parameters.
        scale = None if site.scale is None else pg.where(site.mask, site.scale, 1)
        return _apply_weights(_base(site), None, scale), None

    def _record_unread_prior(self, site: Site, value: Node) -> None:
        rest = _apply_weights(_base(site), ~site.mask, None)
        self.model.unread_priors[site.name] = pg.sum(log_prob_inside(rest, value))

    def _bind(self, site: Site) -> Site:
        """The site on the model's own nodes."""
        return _substitute(self._mask_nan(site), self._values)

    def _mask_nan(self, site: Site) -> Site:
        """Rebuild each constant with NaN as a `where`, since a model refuses such an array."""
        arrays = [x for x in toposort(nodes_of(site)) if isinstance(x.op, Constant) and x.ndim]
        with_gaps = {x: gaps for x in arrays if (gaps := np.isnan(x.op.value)).any()}
        if with_gaps and site.kind is not SiteKind.DETERMINISTIC:
            self.with_nan.add(site.name)
        rebuilt = {
            x: pg.where(gaps, np.nan, np.where(gaps, 0, x.op.value))
            for x, gaps in with_gaps.items()
        }
        return _substitute(site, rebuilt) if with_gaps else site

    def _dims(self, site: Site) -> list[str | None]:
        """The plates, less any whose name is taken or was used for another length."""
        coords = self.model.coords
        return [
            None if name in self._taken or len(coords.get(name or "", range(n))) != n else name
            for name, n in zip(site.plates, np.shape(site.value))
        ]


def _substitute(tree: Any, replacements: Mapping[Node, Node]) -> Any:
    nodes = nodes_of(tree)
    return replace_nodes(tree, dict(zip(nodes, substitute(nodes, replacements))))


def _base(site: Site) -> Distribution:
    assert site.prior is not None
    return site.prior.build()


def _apply_weights(base: Distribution, mask: Node | None, scale: Node | None) -> Distribution:
    weights = pg.astype(
        pg.where(True if mask is None else mask, 1 if scale is None else scale, 0), FLOAT
    )
    is_plain = (known := known_value(weights)) is not None and (known == 1).all()
    return base if is_plain else Weighted(base, weights)


def _sort_sites(
    sites: Sequence[Site], leaves: Mapping[str, Node]
) -> Iterator[tuple[list[Site], bool]]:
    """Groups of sites that can be declared in turn, and whether each depends on itself.

    It is the order of the trace, but for the sites of a scan, which may read each other's past.
    """
    names = {leaf: name for name, leaf in leaves.items()}
    pending = {site.name: site for site in sites}
    reads = {}
    for site in sites:
        used = nodes_of(site._replace(value=None) if site.kind is SiteKind.LATENT else site)
        reads[site.name] = {names[leaf] for leaf in free_variables(used)}

    def ancestors(name: str) -> set[str]:
        found: set[str] = set()
        todo = [name]
        while todo:
            new = (reads[todo.pop()] & pending.keys()) - found
            found |= new
            todo += new
        return found

    while pending:
        first = next(x for x in pending if all(x in ancestors(y) for y in ancestors(x)))
        cycle = ancestors(first)
        yield [pending.pop(x) for x in ([x for x in pending if x in cycle] or [first])], bool(cycle)
