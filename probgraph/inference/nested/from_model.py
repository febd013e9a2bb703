"""Between a model and the sampler: its likelihood going in, and its variables coming out."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.runtime import callbacks, xla
from probgraph.inference.nested.named import Arrays, Layout, StoredValues
from probgraph.inference.nested.problem import Data, Problem
from probgraph.inference.options import Names
from probgraph.inference.results.recording import Recorder, chosen
from probgraph.ppl import Model
from probgraph.ppl.spec import variables
from probgraph.ppl.spec.model_spec import constant_data, outcomes, variables_of
from probgraph.ppl.unit_cube.cube import CubeLikelihood

_PROBES, _PROBED_ENTRIES = 16, 8


@dataclass(frozen=True)
class _Evaluate:
    """Equal for equal graphs, so that another run of the same model finds its kernel compiled."""

    body: Body

    def __call__(self, position: jax.Array, data: Data) -> jax.Array:
        return jax.numpy.asarray(self.body.lower(position[: self.body.arguments[0].size], *data)[0])


def problem_of(likelihood: CubeLikelihood, periodic: Collection[str] = ()) -> Problem:
    """The sampler's view. A model with nothing in the cube gets one idle coordinate."""
    if unknown := [name for name in periodic if name not in likelihood.owners]:
        names = ", ".join(dict.fromkeys(likelihood.owners))
        raise ValueError(
            f"periodic takes names from among the latents {names}, not {unknown[0]!r}."
        )
    flags = [own or name in periodic for own, name in zip(likelihood.periodic, likelihood.owners)]
    program = Program([likelihood.position], likelihood.value(), 0)
    return Problem(
        size=max(likelihood.position.size, 1),
        log_likelihood=_Evaluate(program.body),
        data=program.constants,
        periodic=tuple(flags) if any(flags) else (),
        is_costly=program.calls_host,
    )


def layout_of(model: Model, problem: Problem) -> Layout:
    return Layout(
        {x.name: x.value for x in outcomes(model)},
        constant_data(model),
        {x.name: x.dims for x in variables_of(model, variables.Variable)},
        dict(model.coords),
        problem.periodic or (False,) * problem.size,
    )


def kept_names(model: Model, var_names: Names | None) -> list[str]:
    kept = chosen(variables_of(model, variables.Latent, variables.Deterministic), var_names)
    return list(dict.fromkeys(x.name for x in kept))


class ModelValues:
    """The `Values` of a run, from the model as it was then. They are compiled on first use."""

    def __init__(
        self,
        likelihood: CubeLikelihood,
        problem: Problem,
        positions: np.ndarray,
        var_names: Names | None,
        seed: int,
    ) -> None:
        self._names = kept_names(likelihood.model, var_names)
        self._recorder = Recorder(likelihood, var_names, log_likelihood=False)
        self._problem, self._positions, self._seed = problem, positions, seed
        self._size = likelihood.position.size
        self._summed = sum(x.value.size for x in likelihood.summed)

    @functools.cached_property
    def samples(self) -> Arrays:
        return self._record(self._positions[:, : self._size])

    @functools.cached_property
    def signature(self) -> np.ndarray:
        problem = self._problem
        # Multiples of square roots fill the cube evenly, and are the same under any NumPy.
        probes = np.outer(np.arange(1, _PROBES + 1), np.sqrt(np.arange(problem.size) + np.pi)) % 1
        run = xla.compile_function(problem.log_likelihood, probes[0], problem.data)
        with xla.double_precision(), callbacks.original_errors():
            parts = [np.array([run(probe, problem.data) for probe in probes], float)]
        medians = np.full((_PROBES, self._summed), 0.5)  # for the summed latents, whatever the seed
        for values in self._record(np.hstack([probes[:, : self._size], medians])).values():
            parts.append(values.reshape(_PROBES, -1)[:, :_PROBED_ENTRIES].ravel())
        return np.concatenate(parts)

    def _record(self, rows: np.ndarray) -> Arrays:
        """The variables. Summed latents are drawn again, unless the rows end in their quantiles."""
        if not self._names:
            return {}
        with callbacks.original_errors():
            chains = self._recorder.posterior(rows[None], np.zeros(0), self._seed)
        return {name: chain for name, (chain,) in zip(self._names, chains)}

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredValues, (self.samples, self.signature)
