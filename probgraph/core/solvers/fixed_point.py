"""`fixed_point`: iteration to x = f(x), differentiated by the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph.core.autodiff.grad import pull_cotangents
from probgraph.core.control_flow.tracing import while_loop
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import Node, Op
from probgraph.core.graph.traversal import substitute
from probgraph.core.graph.types import INT, Type
from probgraph.core.primitives.casting import Threshold, threshold
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.elementwise import abs, conj, isfinite, maximum, real
from probgraph.core.primitives.identity import results, stop_gradient
from probgraph.core.runtime.arguments import require_count
from probgraph.core.solvers import common
from probgraph.core.solvers.common import Check, Outcome, State, all_true, magnitudes

Update = Callable[[list[Node]], list[Node]]


def fixed_point(
    func: Callable[..., State],
    x0: State,
    args: tuple[Any, ...] = (),
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 1000,
    full_output: bool = False,
) -> Any:
    """The x with x = func(x, *args), found by repeating `func` from `x0`.

    Its derivative in any node p that `func` uses is (I - df/dx)^-1 df/dp, so no step is stored.
    Failing to converge is a `ValueError` under `function`, and NaN in a sampler.

    Args:
        func: Builds the next x. It must draw points near the solution towards it.
        x0: A node, or a tuple, list or dict of them.
        args: Further arguments for `func`.
        rtol: It has converged once each entry is within `atol + rtol * abs(x)` of its limit, to
            judge by how its steps shrink. The default is eps^(2/3), which is 4e-11 for float64.
        atol: By default it is the rounding error of `func`, so that units do not matter.
        max_steps: The most steps to take.
        full_output: Return `(x, info)` with the nodes `info.success` and `info.steps`. A failure
            then gives NaN and no error.
    """
    common.require_args(args)
    require_count("max_steps", max_steps)
    start, structure = common.flatten_start(x0, "x0")
    rtol, atol = common.tolerances(rtol, atol, _default_rtol(start[0].dtype))

    def update(x: list[Node]) -> list[Node]:
        return common.flatten_like(func(jax.tree.unflatten(structure, x), *args), structure, x)

    iteration = _Iteration(
        "the iteration of fixed_point", rtol, int(max_steps), raises=not full_output
    )
    outcome = iteration.run(update, start, atol)
    x = jax.tree.unflatten(structure, outcome.checked_values(iteration.raises))
    return (x, outcome.info) if full_output else x


def _default_rtol(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps) ** (2 / 3)


def _attainable_rtol(rtol: float) -> Node:
    """A relative tolerance, which is loosened to float32's default if the graph is recast."""
    return Threshold(rtol, max(rtol, _default_rtol(np.dtype("float32"))))()


class _Iterate(NamedTuple):
    """One leaf of the state, its last step, its largest size, and which entries have converged."""

    x: Node
    step: Node
    peak: Node
    is_close: Node

    def advance(self, x: Node, tolerance: Node, noise: Node) -> _Iterate:
        """The next iterate. Steps that shrink by the ratio r have step / (1 - r) still to go."""
        step = x - self.x
        now, before = abs(step), abs(self.step)
        shrinks = now / tolerance <= (before - now - noise) / before
        turns = real(step / abs(step) * conj(self.step)) < 0  # the limit lies between the two
        is_close = (now <= noise) | ((now <= tolerance) & (self.is_close | shrinks | turns))
        return _Iterate(x, step, maximum(self.peak, abs(x)), is_close)


class _Iteration(NamedTuple):
    """The settings of an iteration. The iteration for its derivative inherits them."""

    name: str
    rtol: float
    max_steps: int
    raises: bool

    def run(self, update: Update, start: list[Node], atol: float | None = None) -> Outcome:
        body, parameters = common.trace_body(update, start)
        sizes = Body(body.arguments, magnitudes(body.outputs, body.arguments[: len(start)]))
        rtol, eps = (
            _attainable_rtol(self.rtol),
            threshold(lambda limits: limits.eps, start[0].dtype),
        )

        def step(state: Any) -> Any:
            entries, count, _, _ = state
            point = [*(entry.x for entry in entries), *parameters]
            entries = [
                entry.advance(x, (atol or 0) + rtol * abs(x), 2 * eps * size)
                for entry, x, size in zip(entries, body(*point), sizes(*point))
            ]
            finite = all_true(isfinite(entry.x) for entry in entries)
            return entries, count + 1, finite, all_true(entry.is_close for entry in entries)

        def should_continue(state: Any) -> Node:
            _, count, finite, close = state
            return finite & ~close & (count < self.max_steps)

        first = [_Iterate(x, zeros_like(x), abs(x), zeros_like(x, bool)) for x in start]
        state = first, constant(0, INT), True, False
        entries, count, finite, _ = while_loop(should_continue, step, state)
        # No relative tolerance is ever met on the way to zero.
        done = [e.is_close | (abs(e.x) + abs(e.step) <= 100 * eps * e.peak) for e in entries]
        close = all_true(done)
        x = [entry.x for entry in entries]
        checks = [
            Check(finite, self.name + " met a value that is not finite at step {}", (count,)),
            Check(close, self.name + " had not converged after max_steps, which is {}", (count,)),
        ]
        solution = Implicit(body, self)(*map(stop_gradient, x), *parameters)
        return Outcome(results(solution), count, checks)


@dataclass(frozen=True)
class Implicit(Op):
    """(*x, *parameters) -> x, where x is a fixed point of `update`, which takes the same inputs."""

    update: Body
    iteration: _Iteration
    costly = True

    def infer(self, *inputs: Node) -> Type:
        return Type.tuple_of(x.type for x in inputs[: len(self.update.outputs)])

    def lower(self, node: Node, *args: Any) -> Any:
        return args[: len(self.update.outputs)]

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self.lower(node, *args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """u' df/dp, where u = g + u' df/dx: a fixed point again, so higher orders are right too."""
        x = results(node)
        g = [zeros_like(part) if own is None else own for part, own in zip(x, g)]
        point = [*x, *node.inputs[len(x) :]]

        def pull_back(u: list[Node], positions: Sequence[int]) -> list[Node]:
            inner = [placeholder(each.type) for each in (*point, *u)]
            seeds = list(zip(self.update(*inner[: len(point)]), inner[len(point) :]))
            found = pull_cotangents(seeds, [inner[i] for i in positions])
            parts = [zeros_like(inner[i]) if y is None else y for i, y in zip(positions, found)]
            return substitute(parts, dict(zip(inner, [*point, *u])))

        rtol = self.iteration.rtol or _default_rtol(x[0].dtype)
        iteration = self.iteration._replace(name="the derivative of fixed_point", rtol=rtol)
        outcome = iteration.run(
            lambda u: [a + b for a, b in zip(g, pull_back(u, range(len(x))))], g
        )
        positions = [i for i in range(len(x), len(point)) if wanted[i]]
        found = dict(zip(positions, pull_back(outcome.checked_values(iteration.raises), positions)))
        return [found.get(i) for i in range(len(point))]
