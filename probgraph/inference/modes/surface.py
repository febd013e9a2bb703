"""A model's log density and its derivatives, as functions on NumPy vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import evaluate
from probgraph.core.runtime import callbacks, xla
from probgraph.inference import scales
from probgraph.ppl.density.joint import Density
from probgraph.ppl.spec.variables import Latent


class Surface:
    """The log density over the free coordinates of a `Density` that has no centring.

    Attributes:
        uses_gradient: Whether calls return a gradient after the value.
        owners: The latent that each coordinate belongs to.
    """

    def __init__(self, density: Density, *, jacobian: bool, gradient: bool) -> None:
        self.density, self.size, self.uses_gradient = density, density.position.size, gradient
        self.owners: list[Latent] = [b.latent for b in density.blocks for _ in range(b.free.size)]
        total = density.total(jacobian=jacobian)
        self._gradient = [density.gradient(total)] if gradient else []
        self._first = _compiled([density.position], density.finished([total, *self._gradient]))
        self._values = density.at_position([block.value for block in density.blocks])

    def __call__(self, position: np.ndarray) -> list[np.ndarray]:
        return self._first(position)

    def height(self, position: np.ndarray) -> float:
        return float(self(position)[0])

    def scales(self, position: np.ndarray, guess: np.ndarray | None = None) -> np.ndarray:
        """The length of each coordinate over which the log density bends by about 1."""
        guess = np.ones(self.size) if guess is None else guess
        if not self.uses_gradient:
            return scales.from_values(self.height, position, guess)
        return scales.from_gradients(
            lambda x: np.array([self(row)[1] for row in x]), position, guess
        )

    def hessian(self, position: np.ndarray) -> np.ndarray:
        """Exact, and a column at a time, which needs the working memory of only one."""
        columns = np.array([self._product(position, axis)[0] for axis in np.eye(self.size)])
        return (columns + columns.T) / 2

    def values(self, position: np.ndarray) -> np.ndarray:
        """The entries of every latent, on its own scale, in one vector."""
        found = evaluate(self._values, {self.density.position: position})
        return np.concatenate([np.ravel(x) for x in found])

    def blamed(self, direction: np.ndarray) -> str:
        """The latent that moves most along `direction`."""
        return self.owners[int(np.argmax(np.abs(direction)))].label

    @functools.cached_property
    def _product(self) -> Callable[..., list[np.ndarray]]:
        density, vector = self.density, placeholder(self.density.position.type)
        product = density.gradient(pg.sum(self._gradient[0] * vector))
        return _compiled([density.position, vector], density.finished([product]))


def _compiled(inputs: Sequence[Node], outputs: Sequence[Node]) -> Callable[..., list[np.ndarray]]:
    program = Program(inputs, outputs, 0)
    xla.prepare()  # before the data start the backend
    with xla.double_precision():
        constants = jax.device_put(program.constants)
    examples = *(np.zeros(x.shape) for x in inputs), *constants
    function = functools.partial(Body.lower, program.body)
    run = xla.compile_function(function, *examples, one_kernel=True)

    def call(*vectors: Any) -> list[np.ndarray]:
        with xla.double_precision(), callbacks.original_errors():
            return [np.array(x) for x in run(*vectors, *constants)]

    return call
