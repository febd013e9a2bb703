"""A model as particle MCMC sees it: a density of the parameters that is known only with noise."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.body import every_node
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.inference.smc.filter_graph import CompiledFilter, FilterGraph
from probgraph.inference.smc.noise import KEY
from probgraph.ppl import Model
from probgraph.ppl.density.circles import CIRCULAR
from probgraph.ppl.density.joint import CENTRING, Density
from probgraph.ppl.spec.model_spec import bind, without_variables
from probgraph.ppl.spec.variables import Variable

V = TypeVar("V", bound=Variable)


class Estimate(NamedTuple):
    """One run of the filter at a position.

    Attributes:
        log_prior: The terms that are known exactly, with the Jacobian.
        log_likelihood: The log of an unbiased estimate of the rest.
        path: A path that is a posterior draw if this estimate is accepted.
        steps: How many steps the filter got through.
    """

    log_prior: float
    log_likelihood: float
    path: np.ndarray
    steps: int

    @classmethod
    def of(cls, numbers: Any, path: Any) -> Estimate:
        """From the values of `NoisyTarget.graphs`."""
        log_prior, log_likelihood, steps = np.asarray(numbers).tolist()
        return cls(log_prior, log_likelihood, np.asarray(path), int(steps))

    @property
    def log_density(self) -> float:
        """NaN counts as impossible."""
        total = self.log_prior + self.log_likelihood
        return total if total < np.inf else -np.inf


class NoisyTarget:
    """The posterior of a model's parameters, with its path left to a filter.

    Attributes:
        graph: The filter.
        density: The terms that do not read the path, over the parameters' free coordinates.
        size: The length of a position.
        data: Values for the leaves that the model has in place of observed data, if it has any.
            They may be replaced with no new compilation.
    """

    def __init__(
        self,
        model: Model,
        data: Mapping[Node, np.ndarray] | None = None,
        disable_rules: Collection[str] = (),
    ) -> None:
        self.data = dict(data or {})
        self.graph = graph = FilterGraph(model)
        self.density = Density(
            without_variables(model, [x.name for x in (graph.latent, *graph.terms)]),
            [CENTRING, CIRCULAR, *disable_rules],  # the filter may read an angle in any way
        )
        self.size = self.density.position.size
        used = set(free_variables(bind(model, [x.log_prob for x in (graph.latent, *graph.terms)])))
        if discrete := [x.latent for x in self.density.summed if x.value in used]:
            raise ValueError(
                f"The filter depends on the discrete {discrete[0].label}, which cannot be summed "
                "out of it. Draw it as a part of the initial state."
            )
        self._estimators: dict[int, Estimator] = {}

    @property
    def calls_host(self) -> bool:
        exact = every_node(self.density.value())
        return self.graph.calls_host or any(node.op.calls_host for node in exact)

    def graphs(self, particles: int) -> tuple[list[Node], list[Node]]:
        """The leaves (position, key, *data), and an estimate's numbers and path from those."""
        run, density = self.graph.run(particles), self.density
        numbers = [pg.sum(run.increments), pg.sum(run.increments > -np.inf)]
        *numbers, path = density.at_position([*numbers, run.path])
        outputs = [pg.stack([*density.value(), *numbers]), path]
        return [density.position, self.graph.key, *self.data], outputs

    def estimator(self, particles: int) -> Estimator:
        if particles not in self._estimators:
            self._estimators[particles] = Estimator(self, particles)
        return self._estimators[particles]

    def with_path(self) -> Density:
        """The whole model, at positions that are followed by the entries of a path."""
        density, path, size = self.density, self.graph.path, self.size
        joint: Any = copy.copy(density)
        joint.model, joint.position = self.graph.model, pg.tensor("row", size + path.size)
        parts = {
            density.position: joint.position[:size],
            path: pg.astype(joint.position[size:].reshape(path.shape), path.dtype),
        }

        def at_position(outputs: Sequence[Node]) -> list[Node]:
            return substitute(density.at_position(outputs), parts)

        joint.at_position = at_position
        return joint


class Estimator:
    """A compiled filter. Call it under `double_precision`."""

    def __init__(self, target: NoisyTarget, particles: int) -> None:
        self._kernel, self._data = CompiledFilter(*target.graphs(particles)), target.data

    def __call__(self, position: np.ndarray, rng: np.random.Generator) -> Estimate:
        return Estimate.of(*self._kernel(position, key_from(rng), *self._data.values()))

    def each(
        self, positions: Sequence[np.ndarray], rngs: Sequence[np.random.Generator]
    ) -> list[Estimate]:
        return list(map(self, positions, rngs))


def key_from(rng: np.random.Generator) -> np.ndarray:
    return rng.bit_generator.random_raw(1).view(KEY.dtype)
