"""As little of a model as a simulation needs, so that the rest can neither stop nor slow it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables
from probgraph.distributions.base.tree import nodes_of
from probgraph.experiments.host_draws import SAMPLERS
from probgraph.ppl import Model
from probgraph.ppl.spec.model_spec import variables_of, without
from probgraph.ppl.spec.variables import Data, Latent, Observed


class Part:
    """A copy of a model with its data, some of its variables, and whatever those rest on.

    Attributes:
        model: The copy, in which counts that nothing reads are replaced by their parameters.
        outputs: The variables to simulate in it, which `finish` takes.
    """

    def __init__(self, model: Model, names: Collection[str]) -> None:
        kept, read = _ancestry(model, names)
        counts = [
            x
            for x in variables_of(model, Observed)
            if x.name in names and type(x.distribution) in SAMPLERS and x.node not in read
        ]
        kept -= {x.name for x in counts}
        data = {x.name for x in variables_of(model, Data)}
        self.model: Any = without(model, set(model) - kept - data)
        self._plain = [name for name in names if name in kept]
        self._counts: dict[Observed, list[str]] = {x: [] for x in counts}
        for x, parameters in self._counts.items():
            for node in SAMPLERS[type(x.distribution)].parameters(x.distribution):
                parameters.append(f"parameter {len(parameters)} of {x.name}")
                self.model.deterministic(parameters[-1], node)
        self.outputs = [*self._plain, *(name for each in self._counts.values() for name in each)]

    def finish(self, drawn: Mapping[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
        """The variables that were asked for. All arrays have a row for each draw."""
        rng, values = np.random.default_rng(seed), {name: drawn[name] for name in self._plain}
        for x, names in self._counts.items():
            parameters = [
                np.expand_dims(rows, tuple(range(1, 2 + len(x.shape) - rows.ndim)))
                for rows in map(drawn.__getitem__, names)
            ]
            # The data's own length holds along any axis on which the parameters are all alike.
            batch = np.broadcast_shapes(*(each.shape for each in parameters))
            shape = batch[0], *(own if n == 1 else n for n, own in zip(batch[1:], x.shape))
            draw = SAMPLERS[type(x.distribution)].draw
            values[x.name] = draw(rng, *(np.broadcast_to(each, shape) for each in parameters))
        return values


def sources(model: Model, name: str) -> set[str]:
    """The latent and observed variables that this one rests on, itself included."""
    return _ancestry(model, [name])[0]


def _ancestry(model: Model, names: Collection[str]) -> tuple[set[str], set[Node]]:
    """The names of these variables and of all that they rest on, and the leaves that they read."""
    needed, read = set(names), set(free_variables([model[x] for x in names]))
    variables: list[Any] = variables_of(model, Latent, Observed)
    read -= {x.node for x in variables if x.name in names}
    for x in reversed(variables):
        if x.name in needed or not read.isdisjoint(free_variables([x.node])):
            needed.add(x.name)
            held = [x.distribution, getattr(x, "restriction", None)]
            gaps = [x.gaps.node] if getattr(x, "gaps", None) else []
            read.update(free_variables([*nodes_of(held), *gaps]))
    return needed, read
