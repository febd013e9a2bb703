"""An exported model in NumPyro's unconstrained coordinates, shared by NUTS and SVI."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import util

from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import evaluate
from probgraph.core.runtime import xla
from probgraph.inference.numpyro.exporting.model import export_for_fitting
from probgraph.inference.options import Names
from probgraph.inference.results.recording import Recorder
from probgraph.inference.target import find_start, require_continuous
from probgraph.ppl import Model
from probgraph.ppl.density import starts
from probgraph.ppl.density.circles import CIRCULAR
from probgraph.ppl.density.joint import CENTRING, Density, Parts
from probgraph.ppl.spec.model_spec import checked_values

Point = dict[str, Any]  # an array for each continuous latent


class ExportedPosterior:
    """Finds starting points and records results. Use it in double precision.

    Circular latents keep the coordinates that `density` gives them, by default those of samplers.

    Attributes:
        potential: Minus the log density of a point of free coordinates.
        recorder: Makes the result, from rows of the latents' values.
        shapes: The shape of each continuous latent's value.
    """

    def __init__(
        self,
        model: Model,
        var_names: Names | None,
        log_likelihood: bool,
        density: Density | None = None,
    ) -> None:
        xla.prepare()
        self._density = density = density or Density(model, [CENTRING])
        require_continuous(density)
        angles = [block for block in density.blocks if block.latent in density.circles]
        self._exported = export_for_fitting(model, angles)
        plain = _ConstrainedDensity(model, [CENTRING, CIRCULAR])
        self.recorder = Recorder(plain, var_names, log_likelihood)
        self.shapes = {block.latent.name: block.value.shape for block in self._density.blocks}
        self.potential = jax.jit(self._bind_model(util.potential_energy))
        self._place = jax.jit(self._param_info)

    def start(self, init: Mapping[str, ArrayLike], rng: np.random.Generator) -> util.ParamInfo:
        """The first of our usual proposals at which the density and its gradient are finite."""
        density, given = self._density, checked_values(self._density.model, init)
        graphs = density.at_position([block.value for block in density.blocks])

        def place(position: np.ndarray) -> util.ParamInfo | None:
            values = evaluate(graphs, {density.position: position})
            found = self._place(dict(zip(self.shapes, values)))
            return found if all(np.isfinite(x).all() for x in jax.tree.leaves(found)) else None

        propose = functools.partial(starts.propose, density, given, rng)
        return find_start(
            propose, place, functools.partial(starts.explain_failure, density), "NumPyro"
        )

    def row(self, point: Point) -> jax.Array:
        """The latents' values at a point, as one vector."""
        values = self._bind_model(util.constrain_fn)(point)
        return jax.numpy.concatenate([values[name].ravel() for name in self.shapes])

    def to_arviz(self, rows: np.ndarray, stats: dict[str, Any], attrs: dict[str, Any]) -> Any:
        """The whole result, for rows of shape (chain, draw, size). `attrs` has the seed."""
        return self.recorder.to_arviz(rows, np.ones(0), stats, attrs)

    def _param_info(self, values: Point) -> util.ParamInfo:
        point = self._bind_model(util.unconstrain_fn)(values)
        return util.ParamInfo(point, *jax.value_and_grad(self.potential)(point))

    def _bind_model(self, utility: Any) -> Any:
        """One of NumPyro's utilities applied to the model, with its sites hidden from handlers."""
        return handlers.block(functools.partial(utility, self._exported, (), {}))


class _ConstrainedDensity(Density):
    """Positions that hold the latents' own values, since NumPyro's coordinates are not ours."""

    def build_parts(self) -> Parts:
        terms, summed, blocks = super().build_parts()
        leaves: list[Node] = [placeholder(block.value.type) for block in blocks]
        plain = [
            block._replace(free=leaf, forward=leaf, inverse=block.value)
            for block, leaf in zip(blocks, leaves)
        ]
        return terms, summed, plain
