"""Chains on several devices: one program runs a filter for each chain.

Chains exchange nothing, whereas a sharded filter exchanges its weights at every step. The chains
take turns on one host thread. Each first announces the filter run that it needs, and the first to
ask for its result launches them all. Nothing depends on timing, so processes stay in step.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from probgraph.core.graph.body import Body
from probgraph.core.runtime import xla
from probgraph.core.runtime.devices import (
    abstract_argument,
    padded_count,
    sharding_along,
    to_devices,
    to_host,
)
from probgraph.inference.hardware import is_cpu
from probgraph.inference.smc import metropolis
from probgraph.inference.smc.filter_graph import filter_program
from probgraph.inference.smc.metropolis import ParticleBuffer, ParticleChain, ParticlePlan
from probgraph.inference.smc.target import Estimate, NoisyTarget, key_from


class ShardedEstimator:
    """An `Estimator` that makes the runs of all `chains` at once."""

    def __init__(self, target: NoisyTarget, mesh: Mesh, chains: int, particles: int) -> None:
        program = filter_program(*target.graphs(particles))
        self._mesh, self._count = mesh, padded_count(chains, mesh)
        self._expected: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
        self._ready: dict[bytes, Estimate] = {}
        max_batch = 1 if is_cpu(mesh) else target.graph.max_particles // particles
        with xla.double_precision():
            self._constants = to_devices((*target.data.values(), *program.constants), mesh)
        self.executable = _compile(program.body, mesh, self._count, max_batch)

    def expect(self, position: np.ndarray, rng: np.random.Generator) -> bytes:
        """Add this run to the next launch, whose result a call with these arguments gets."""
        key = key_from(rng)
        if (name := position.tobytes() + key.tobytes()) not in self._ready:
            self._expected[name] = position, key
        return name

    def __call__(self, position: np.ndarray, rng: np.random.Generator) -> Estimate:
        return self.each([position], [rng])[0]

    def each(
        self, positions: Sequence[np.ndarray], rngs: Sequence[np.random.Generator]
    ) -> list[Estimate]:
        names = list(map(self.expect, positions, rngs))
        if any(name not in self._ready for name in names):
            self._run_expected()
        return [self._ready.pop(name) for name in names]

    def _run_expected(self) -> None:
        expected, self._expected = self._expected, {}
        padded = np.arange(self._count) % len(expected)
        arguments = [np.array(column)[padded] for column in zip(*expected.values())]
        found = to_host(self.executable(*to_devices(arguments, self._mesh, 0), self._constants))
        self._ready.update(zip(expected, map(Estimate.of, *found)))


class ShardedChain(ParticleChain):
    """A chain whose plans have a `ShardedEstimator`. Run all such chains on one thread."""

    def _iterate(self, buffer: ParticleBuffer, plan: ParticlePlan, draw: int) -> Iterator[int]:
        assert isinstance(plan.estimate, ShardedEstimator)
        rng = self.state.rng()
        plan.estimate.expect(metropolis.propose(self.state, plan.proposal, rng)[0], rng)
        yield draw
        self._step(buffer, plan, draw)
        if self._is_stuck(plan):
            plan.estimate.expect(self.state.position, self.state.rng())
            yield draw
            self._refresh(plan)


def run_filters(
    body: Body, mesh: Mesh, max_batch: int, positions: Any, keys: Any, constants: Sequence[Any]
) -> Any:
    """A run for each position and key. A device vectorises up to `max_batch` of its own."""

    def on_device(positions: Any, keys: Any, constants: Sequence[Any]) -> Any:
        def run(own: tuple[Any, Any]) -> list[jax.Array]:
            return [jnp.asarray(x) for x in body.lower(*own, *constants)]

        batch = min(max_batch, len(keys))
        return lax.map(run, (positions, keys), batch_size=batch if batch > 1 else None)

    sharded, copied = sharding_along(mesh).spec, sharding_along(mesh, None).spec
    layouts = sharded, sharded, copied
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=layouts, out_specs=sharded, check_vma=False
    )
    return mapped(positions, keys, constants)


def _compile(body: Body, mesh: Mesh, count: int, max_batch: int) -> xla.Executable:
    with xla.double_precision():
        own = [
            jax.ShapeDtypeStruct((count, *x.shape), x.dtype, sharding=sharding_along(mesh))
            for x in body.arguments[:2]
        ]
        constants = tuple(abstract_argument(x, mesh) for x in body.arguments[2:])
    function = functools.partial(run_filters, body, mesh, max_batch)
    return xla.compile_function(function, *own, constants, one_kernel=True)
