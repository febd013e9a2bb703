"""`loop` and `while_loop`: Python step functions made into loop nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from probgraph.core.control_flow.loop import INDEX, UNBOUNDED, Carry, LoopSpec, Steps
from probgraph.core.graph.body import Scope, at_step
from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import BOOL, ShapeError, Type, promote_types, shapes_agree
from probgraph.core.primitives.casting import Cast, astype
from probgraph.core.primitives.elementwise import where
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import as_length

# (index, states, rows) -> (next states, ys, stop flag or None)
FlatStep = Callable[[Node, list[Node], list[Node]], tuple[list[Node], list[Node], Node | None]]


def loop(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, ys[t] = step(carry, xs[t])` for each t, and return the last carry and the ys.

    `step` is called on symbolic values to build the body, and may use any node from outside.

    Args:
        step: `(carry, x) -> (carry, y)`. Each is a node, None, or a tuple, list or dict of them.
        init: The first carry. Every step must keep its structure, shapes and dtypes.
        xs: Arrays that are read row by row, all with the same number of rows.
        length: The number of steps, an int or an integer scalar node. Needed if there are no xs.
        reverse: Whether to go from the last row to the first. The ys keep the order of the xs.
    """
    first, carry_structure, labels = _flatten_state(init)
    leaves, xs_structure = jax.tree.flatten(xs)
    sequences = [as_node(x) for x in leaves]
    if any(x.ndim == 0 for x in sequences):
        raise ShapeError(
            f"Each of xs needs an axis to loop over, but they are {sequences}. A list is taken "
            "as several sequences: make a list of numbers an array."
        )
    if length is None and not sequences:
        raise ValueError("A loop needs xs or a length.")
    y_structure: Any = None

    def flat_step(_: Node, states: list[Node], rows: list[Node]) -> tuple[Any, Any, None]:
        nonlocal y_structure
        result = step(
            jax.tree.unflatten(carry_structure, states), jax.tree.unflatten(xs_structure, rows)
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"A loop's step must return a pair (carry, y), not {result!r}.")
        ys, y_structure = jax.tree.flatten(result[1])
        return _same_structure(result[0], carry_structure), [as_node(y) for y in ys], None

    steps = Steps.counting(sequences[0].shape[0] if length is None else length, reverse)
    finals, ys, _ = trace(flat_step, steps, first, sequences, labels).build()
    return jax.tree.unflatten(carry_structure, finals.values()), jax.tree.unflatten(y_structure, ys)


def trace(
    step: FlatStep, steps: Steps, init: Sequence[Node], xs: Sequence[Node], labels: Sequence[str]
) -> LoopSpec:
    """Call `step` on fresh arguments, and close what it returns into a loop.

    A state that starts as a Python number takes its dtype from the step, which is then called
    again. `labels` name the states in messages.
    """
    while True:
        scope = Scope()
        index = scope.argument(INDEX, "step")
        states = [scope.argument(x.type, label) for x, label in zip(init, labels)]
        rows = [scope.argument(x.type.with_shape(x.type.shape[1:]), x.name) for x in xs]
        with at_step(index):
            updates, ys, until = step(index, states, rows)
        types = [_state_type(*state) for state in zip(init, updates, labels)]
        if all(x.type == wanted for x, wanted in zip(init, types)):
            break
        init = [Cast(wanted.dtype, wanted.weak)(x) for x, wanted in zip(init, types)]
    updates = [Cast(wanted.dtype, wanted.weak)(x) for x, wanted in zip(updates, types)]
    carries = {x: Carry(*state) for x, *state in zip(states, init, updates)}
    spec = LoopSpec(steps, index, {}, carries, dict(zip(rows, xs)), ys, until)
    stand_ins = scope.stand_ins(spec.outputs)
    return spec.substitute(stand_ins).replace(consts={new: old for old, new in stand_ins.items()})


def run_loop(
    step: FlatStep, steps: Steps, init: Sequence[Node], xs: Sequence[Node] = ()
) -> list[Node]:
    """Trace a loop and build it, for the last values of its states."""
    return list(trace(step, steps, init, xs, ["state"] * len(init)).build().finals.values())


def _state_type(init: Node, update: Node, label: str) -> Type:
    before, after = init.type, update.type
    dtype, weak = promote_types((before.dtype, before.weak), (after.dtype, after.weak))
    message = f"The loop's {label} starts as {before}, but a step makes it {after}."
    if not shapes_agree(before.shape, after.shape):
        raise ShapeError(f"{message} Start it in the shape that it keeps.")
    if not before.weak and dtype != before.dtype:
        raise TypeError(f"{message} Start it as {dtype}, or convert the step's result.")
    return Type(before.shape, dtype, weak and before.weak)


def while_loop(
    cond_fun: Callable[[Any], ArrayLike],
    body_fun: Callable[[Any], Any],
    init_val: Any,
    *,
    max_steps: ArrayLike | None = None,
) -> Any:
    """`while cond_fun(state): state = body_fun(state)`, for a node or a structure of nodes.

    A gradient needs `max_steps`, the most steps that it may have to store. A loop that is not
    done by then is an error.
    """
    leaves, structure, labels = _flatten_state(init_val)

    def should_continue(states: Sequence[Node]) -> Node:
        condition = astype(cond_fun(jax.tree.unflatten(structure, states)), BOOL)
        if condition.ndim:
            raise ShapeError(f"The condition of a while loop must be a scalar, not {condition}.")
        return condition

    def flat_step(_: Node, states: list[Node], rows: list[Node]) -> tuple[Any, Any, Node]:
        updates = _same_structure(body_fun(jax.tree.unflatten(structure, states[:-1])), structure)
        more = should_continue(updates)
        return [*updates, more], [], ~more

    bound, begins = (
        as_length(UNBOUNDED if max_steps is None else max_steps),
        should_continue(leaves),
    )
    steps = Steps(bound, as_length(0), where(begins, bound, 0))
    ran = trace(flat_step, steps, [*leaves, begins], [], [*labels, "condition"]).build()
    *finals, unfinished = ran.finals.values()
    message = "a while loop was not done after max_steps, which is {}"
    return jax.tree.unflatten(structure, [require(x, ~unfinished, message, bound) for x in finals])


def _flatten_state(init: Any) -> tuple[list[Node], Any, list[str]]:
    paths, structure = jax.tree.flatten_with_path(init)
    labels = ["carry" + jax.tree_util.keystr(path) for path, _ in paths]
    return [as_node(x) for _, x in paths], structure, labels


def _same_structure(carry: Any, expected: Any) -> list[Node]:
    leaves, structure = jax.tree.flatten(carry)
    if structure != expected:
        raise TypeError(f"The carry starts as {expected}, but a step returns {structure}.")
    return [as_node(x) for x in leaves]
