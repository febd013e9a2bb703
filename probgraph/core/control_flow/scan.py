"""`scan` and its relatives, with Theano's arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from probgraph.core.control_flow.loop import INDEX, Carry, LoopSpec, Steps
from probgraph.core.control_flow.scan_tracing import Scan
from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.sizes import Padded
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import minimum
from probgraph.core.primitives.shapes import as_length, concatenate, reshape


def scan(
    fn: Callable[..., Any],
    sequences: Any = None,
    outputs_info: Any = None,
    non_sequences: Any = None,
    n_steps: ArrayLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    *,
    name: str | None = None,
    strict: bool = False,
    return_list: bool = False,
    return_updates: bool = True,
    max_steps: ArrayLike | None = None,
) -> Any:
    """Run `fn` step by step, and stack what it returns.

    Args:
        fn: Takes the taps of each sequence, then those of each recurrent output, then the
            non-sequences. Returns its outputs, and if it likes a dict of updates to shared
            variables and an `until`.
        sequences: Arrays read row by row, each alone or as `{"input": x, "taps": [-1, 0]}`.
            All are cut to the shortest.
        outputs_info: For each output: None if it is not fed back, its initial value, or
            `{"initial": x, "taps": [-3, -1]}`, where x has a row for each past step, oldest first.
        non_sequences: Values that are the same at each step. `fn` may also just use them.
        n_steps: The number of steps, which may be a scalar node.
        truncate_gradient: Gradients pass through this many of the last steps; -1 is all.
        go_backwards: Whether to read the sequences from their ends. Outputs are in step order.
        name: A label for the outputs.
        strict: Whether to refuse variables that `fn` uses without their being passed.
        return_list: Whether a single output comes in a list.
        return_updates: Whether to return `(outputs, updates)`, or the outputs alone.
        max_steps: A bound on `n_steps`, needed if that is computed from the values of arrays.
            One compilation then serves every count.
    """
    traced = Scan(
        fn,
        sequences,
        outputs_info,
        non_sequences,
        n_steps,
        max_steps=max_steps,
        truncate_gradient=truncate_gradient,
        go_backwards=go_backwards,
        strict=strict,
    )
    return _package(*_histories(traced, traced.spec), name, return_updates, return_list)


def scan_checkpoints(
    fn: Callable[..., Any],
    sequences: Any = None,
    outputs_info: Any = None,
    non_sequences: Any = None,
    name: str | None = None,
    n_steps: ArrayLike | None = None,
    save_every_N: int = 10,
    padding: bool = True,
    *,
    go_backwards: bool = False,
    return_updates: bool = True,
    max_steps: ArrayLike | None = None,
) -> Any:
    """A `scan` that keeps only the outputs of every `save_every_N`-th step, and of the last.

    For T steps its gradient stores T / N + N states in place of T, and runs each step twice.
    Any length works, so `padding` has no effect.
    """
    if operator.index(save_every_N) < 1:
        raise ValueError(f"save_every_N must be at least 1, not {save_every_N}.")
    arguments = fn, sequences, outputs_info, non_sequences, n_steps
    traced = Scan(*arguments, go_backwards=go_backwards, max_steps=max_steps)
    spec = _in_blocks(traced.spec, operator.index(save_every_N))
    return _package(*_histories(traced, spec), name, return_updates)


def map(
    fn: Callable[..., Any],
    sequences: Any,
    non_sequences: Any = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    *,
    name: str | None = None,
    return_updates: bool = True,
) -> Any:
    """A `scan` in which no output is fed back."""
    return scan(
        fn,
        sequences,
        None,
        non_sequences,
        None,
        truncate_gradient,
        go_backwards,
        name=name,
        return_updates=return_updates,
    )


def reduce(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    go_backwards: bool = False,
    *,
    name: str | None = None,
    return_updates: bool = True,
) -> Any:
    """The last outputs of a `scan`. With no steps, a recurrent output is its initial value."""
    traced = Scan(fn, sequences, outputs_info, non_sequences, go_backwards=go_backwards)
    ran = traced.spec.build()
    states = iter(ran.finals.values())
    last = [Padded()(y, ran.edge) for y in ran.ys]
    for i, recurrence in enumerate(traced.recurrences or [None] * len(last)):
        if recurrence is None:
            last[i] = last[i][-1]
        else:
            last[i] = recurrence.read([next(states) for _ in recurrence.init], ran.edge, -1)
    return _package(last, traced.updates(ran), name, return_updates)


def foldl(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    *,
    name: str | None = None,
    return_updates: bool = True,
) -> Any:
    """`reduce`, from the first row to the last."""
    return reduce(
        fn, sequences, outputs_info, non_sequences, False, name=name, return_updates=return_updates
    )


def foldr(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    *,
    name: str | None = None,
    return_updates: bool = True,
) -> Any:
    """`reduce`, from the last row to the first."""
    return reduce(
        fn, sequences, outputs_info, non_sequences, True, name=name, return_updates=return_updates
    )


def _histories(traced: Scan, spec: LoopSpec) -> tuple[list[Node], dict[Node, Node]]:
    ran = spec.build()
    is_whole = spec.until is None and spec.steps.is_full
    return [y if is_whole else Padded()(y, ran.edge) for y in ran.ys], traced.updates(ran)


def _package(
    outputs: list[Node],
    updates: dict[Node, Node],
    name: str | None,
    return_updates: bool,
    return_list: bool = False,
) -> Any:
    if updates and not return_updates:
        raise ValueError(f"The step updates {list(updates)}, so return_updates must be True.")
    outputs = [x.named(name) for x in outputs] if name else outputs
    result = outputs if return_list or len(outputs) > 1 else next(iter(outputs), None)
    return (result, updates) if return_updates else result


def _in_blocks(spec: LoopSpec, size: int) -> LoopSpec:
    """A forward loop as a loop over blocks of `size` steps, keeping each block's last outputs.

    The reverse pass stores the states between blocks, and runs one block again at a time.
    """
    steps = spec.steps
    count = as_length((steps.bound + size - 1) // size)
    block, t, stop = (placeholder(INDEX) for _ in range(3))
    offset = placeholder(INDEX)
    consts = {x: placeholder(x.type) for x in spec.consts}
    states = {x: placeholder(x.type) for x in spec.carries}
    rows = {x: placeholder(x.type.with_shape((size, *x.type.shape))) for x in spec.xs}

    body = spec.substitute({spec.index: offset + t})
    carries = {x: Carry(states[x], carry.update) for x, carry in body.carries.items()}
    stopped = placeholder(constant(False).type)
    if body.until is not None:
        carries[stopped] = Carry(constant(False), body.until)
    finals, ys, edge = body.replace(
        steps=Steps(as_length(size), as_length(0), minimum(stop - block * size, size)),
        index=t,
        consts=consts | {offset: block * size},
        carries=carries,
        xs=rows,
    ).build()

    last_block = count if steps.is_full else as_length((steps.stop + size - 1) // size)
    return LoopSpec(
        Steps(count, as_length(0), last_block),
        block,
        {consts[x]: outer for x, outer in spec.consts.items()} | {stop: steps.stop},
        {states[x]: Carry(carry.init, finals[x]) for x, carry in spec.carries.items()},
        {rows[x]: _split_rows(outer, count, size) for x, outer in spec.xs.items()},
        [y[edge - 1] for y in ys],
        finals.get(stopped),
    )


def _split_rows(x: Node, count: Node, size: int) -> Node:
    padding = zeros((count * size - x.shape[0], *x.shape[1:]), x.dtype)
    return reshape(concatenate([x, padding]), (count, size, *x.shape[1:]))
