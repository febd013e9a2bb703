"""An exported model in NumPyro's free coordinates: where to start, and how to report."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import util

from probgraph.core import backend
from probgraph.core.graph import evaluate
from probgraph.core.leaves import placeholder
from probgraph.core.node import ArrayLike, Node
from probgraph.inference.bridge.exporting.model import to_numpyro
from probgraph.inference.mcmc.driver import START_ATTEMPTS
from probgraph.inference.recording import Recorder
from probgraph.ppl import Model, starts
from probgraph.ppl.density import CENTRING, Density, Parts
from probgraph.ppl.ledger import checked_values

Point = dict[str, Any]  # an array for each continuous latent


class Posterior:
    """Use it under `backend.double_precision`.

    Attributes:
        potential: Minus the log density of a point of free coordinates.
        recorder: Makes the result, from rows of the latents' values.
        shapes: The shape of each continuous latent's value.
    """

    def __init__(self, model: Model, var_names: Sequence[str] | None, log_likelihood: bool) -> None:
        backend.prepare()
        self._exported = to_numpyro(model)
        self._density = Density(model, [CENTRING])
        if not self._density.position.size:
            raise ValueError("There is nothing to sample: the model has no continuous latent.")
        self.recorder = Recorder(_ByValue(model, [CENTRING]), var_names, log_likelihood)
        self.shapes = {block.latent.name: block.value.shape for block in self._density.blocks}
        self.potential = jax.jit(self._alone(util.potential_energy))
        self._place = jax.jit(self._placed)

    def start(self, init: Mapping[str, ArrayLike], rng: np.random.Generator) -> util.ParamInfo:
        """The first of our usual proposals at which the density and its gradient are finite."""
        density, given = self._density, checked_values(self._density.model, init)
        graphs = density.at_position([block.value for block in density.blocks])
        for attempt in range(START_ATTEMPTS):
            position = starts.propose(density, given, rng, attempt)
            found = self._place(
                dict(zip(self.shapes, evaluate(graphs, {density.position: position})))
            )
            if all(np.isfinite(x).all() for x in jax.tree.leaves(found)):
                return found
        fault = starts.blame(density, starts.propose(density, given, rng, 0))
        raise ValueError(f"There was no usable start in {START_ATTEMPTS} attempts. At one: {fault}")

    def row(self, point: Point) -> jax.Array:
        """The latents' values at a point, as one vector."""
        values = self._alone(util.constrain_fn)(point)
        return jax.numpy.concatenate([values[name].ravel() for name in self.shapes])

    def to_arviz(self, rows: np.ndarray, stats: dict[str, Any], attrs: dict[str, Any]) -> Any:
        """The whole result, for rows of shape (chain, draw, size). `attrs` has the seed."""
        return self.recorder.to_arviz(rows, np.ones(0), stats, attrs)

    def _placed(self, values: Point) -> util.ParamInfo:
        point = self._alone(util.unconstrain_fn)(values)
        return util.ParamInfo(point, *jax.value_and_grad(self.potential)(point))

    def _alone(self, utility: Any) -> Any:
        """One of NumPyro's functions of the model, whose sites no outer handler sees."""
        return handlers.block(functools.partial(utility, self._exported, (), {}))


class _ByValue(Density):
    """Positions that hold the latents' own values, since NumPyro's coordinates are not ours."""

    def _parts(self) -> Parts:
        terms, summed, blocks = super()._parts()
        leaves: list[Node] = [placeholder(block.value.type) for block in blocks]
        plain = [
            block._replace(free=leaf, forward=leaf, inverse=block.value)
            for block, leaf in zip(blocks, leaves)
        ]
        return terms, summed, plain
