"""`fixed_point`: iteration to x = f(x), differentiated by the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph.core.body import Body
from probgraph.core.gradients.grad import pull
from probgraph.core.graph import substitute
from probgraph.core.leaves import constant, placeholder
from probgraph.core.loops.tracing import while_loop
from probgraph.core.node import ArrayLike, Node, Op
from probgraph.core.ops import reductions
from probgraph.core.ops.creation import zeros_like
from probgraph.core.ops.elementwise import abs, isfinite
from probgraph.core.ops.identity import results, stop_gradient
from probgraph.core.solvers import states
from probgraph.core.solvers.states import Check, Outcome, State, every
from probgraph.core.thresholds import Threshold
from probgraph.core.types import INT, Type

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
        rtol: It has converged once a step moves each entry by at most `atol + rtol * abs(x)`.
            The default is eps^(2/3) for the dtype, which is 4e-11 for float64.
        atol: The default is 100 eps.
        max_steps: The most steps to take.
        full_output: Return `(x, info)` with the nodes `info.success` and `info.steps`. A failure
            then gives NaN and no error.
    """
    states.require_args(args)
    states.require_count("max_steps", max_steps)
    start, structure = states.flatten_start(x0, "x0")
    rtol, atol = states.tolerances(rtol, atol, _default_tolerances(start[0].dtype))

    def update(x: list[Node]) -> list[Node]:
        return states.flatten_like(func(jax.tree.unflatten(structure, x), *args), structure, x)

    search = _Search("the iteration of fixed_point", rtol, int(max_steps), raises=not full_output)
    outcome = search.run(update, start, atol)
    x = jax.tree.unflatten(structure, outcome.guarded(search.raises))
    return (x, outcome.info) if full_output else x


def _default_tolerances(dtype: np.dtype) -> tuple[float, float]:
    eps = float(np.finfo(dtype).eps)
    return eps ** (2 / 3), 100 * eps


def _attainable(rtol: float) -> Node:
    """A relative tolerance, which is eased to float32's default if the graph is recast to that."""
    return Threshold(rtol, max(rtol, _default_tolerances(np.dtype("float32"))[0]))()


class _Search(NamedTuple):
    """The settings of an iteration, which that for its derivative inherits."""

    name: str
    rtol: float
    max_steps: int
    raises: bool

    def run(self, update: Update, start: list[Node], atol: ArrayLike) -> Outcome:
        body, parameters = states.closed(update, start)
        rtol = _attainable(self.rtol)

        def step(state: Any) -> Any:
            x, count, _, _ = state
            new = body(*x, *parameters)
            finite = every([reductions.all(isfinite(b)) for b in new])
            close = [reductions.all(abs(b - a) <= atol + rtol * abs(b)) for a, b in zip(x, new)]
            return new, count + 1, finite, every(close)

        def goes_on(state: Any) -> Node:
            _, count, finite, close = state
            return finite & ~close & (count < self.max_steps)

        x, count, finite, close = while_loop(goes_on, step, (start, constant(0, INT), True, False))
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
    search: _Search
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

        def pulled(u: list[Node], positions: Sequence[int]) -> list[Node]:
            inner = [placeholder(each.type) for each in (*point, *u)]
            seeds = list(zip(self.update(*inner[: len(point)]), inner[len(point) :]))
            found = pull(seeds, [inner[i] for i in positions])
            parts = [zeros_like(inner[i]) if y is None else y for i, y in zip(positions, found)]
            return substitute(parts, dict(zip(inner, [*point, *u])))

        # The equation is linear in g, so its tolerance must scale with g.
        rtol = self.search.rtol or _default_tolerances(x[0].dtype)[0]
        size = sum(reductions.sum(abs(part)) for part in g) / sum(part.size for part in g)
        atol = _attainable(rtol) * size
        search = self.search._replace(name="the derivative of fixed_point", rtol=rtol)
        outcome = search.run(
            lambda u: [a + b for a, b in zip(g, pulled(u, range(len(x))))], g, atol
        )
        positions = [i for i in range(len(x), len(point)) if wanted[i]]
        found = dict(zip(positions, pulled(outcome.guarded(search.raises), positions)))
        return [found.get(i) for i in range(len(point))]
