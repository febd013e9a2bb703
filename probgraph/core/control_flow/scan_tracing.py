"""Theano's description of a loop (sequences, taps and updates), traced into a `LoopSpec`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probgraph.core.control_flow.loop import LoopSpec, Results, Steps
from probgraph.core.control_flow.tracing import trace
from probgraph.core.graph.leaves import SharedVariable, as_node, placeholder
from probgraph.core.graph.node import ArrayLike, Node, toposort
from probgraph.core.graph.traversal import MissingInputError, dependents, known_length, substitute
from probgraph.core.graph.types import BOOL, ShapeError
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.elementwise import clip, minimum
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.random import KeyState
from probgraph.core.primitives.shapes import as_length

# Up to this depth each past value is a state of its own. Beyond it they share a ring buffer.
_MAX_REGISTERS = 16


@dataclass(frozen=True, eq=False)
class until:
    """Returned by a scan's step, after its outputs: a true `condition` makes this step the last."""

    condition: ArrayLike


class Scan:
    """A traced scan. Its states are those of each recurrent output, and then the shared variables.

    Attributes:
        spec: The loop. Its ys are the step's outputs.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        sequences: Any,
        outputs_info: Any,
        non_sequences: Any,
        n_steps: ArrayLike | None = None,
        *,
        max_steps: ArrayLike | None = None,
        truncate_gradient: int = -1,
        go_backwards: bool = False,
        strict: bool = False,
    ) -> None:
        if truncate_gradient < -1:
            raise ValueError(f"truncate_gradient is -1 or a count, not {truncate_gradient}.")
        self._fn, self._strict = fn, strict
        self._non_sequences = [as_node(x) for x in _as_list(non_sequences)]
        self.recurrences = [
            Recurrence.of(x, f"outputs_info[{i}]") for i, x in enumerate(_as_list(outputs_info))
        ]
        rows = [_sequence_rows(x, f"sequences[{i}]") for i, x in enumerate(_as_list(sequences))]
        xs = [x[::-1] if go_backwards else x for x in itertools.chain(*rows)]
        bound, stop, xs = _lengths(xs, n_steps, max_steps)
        truncate = None if truncate_gradient == -1 else truncate_gradient
        steps = Steps(bound, as_length(0), stop, truncate=truncate)

        self._shared: list[Node] = []
        while True:  # tracing once shows which shared variables are states
            carried = list(self._shared)
            states = [
                (x, f"outputs_info[{i}]")
                for i, recurrence in enumerate(self.recurrences)
                for x in (recurrence.init if recurrence else ())
            ] + [(x, f"shared variable {x.name or ''}".strip()) for x in carried]
            step = functools.partial(self._step, carried)
            self.spec: LoopSpec = trace(
                step, steps, [x for x, _ in states], xs, [n for _, n in states]
            )
            if len(carried) == len(self._shared):
                break

    def updates(self, ran: Results) -> dict[Node, Node]:
        """The last value of each shared variable that the step updates."""
        finals = list(ran.finals.values())
        return dict(zip(self._shared, finals[len(finals) - len(self._shared) :]))

    def _step(
        self, carried: list[Node], t: Node, states: list[Node], rows: list[Node]
    ) -> tuple[list[Node], list[Node], Node | None]:
        remaining = iter(states)
        own = [[next(remaining) for _ in r.init] if r else [] for r in self.recurrences]
        past = [r.read(mine, t, k) for r, mine in zip(self.recurrences, own) if r for k in r.taps]
        # What is passed explicitly keeps its outer value, even if it stems from a shared variable.
        # The rest is passed as it is, so that a step can take a derivative of one in another.
        moving = dependents(toposort(self._non_sequences), carried) - set(carried)
        passed = [placeholder(x.type, x.name) if x in moving else x for x in self._non_sequences]
        outputs, updates, flag = _parse(_call_step(self._fn, rows, past, passed))
        if self.recurrences and len(outputs) != len(self.recurrences):
            raise ValueError(
                f"The step returns {len(outputs)} outputs, but outputs_info has "
                f"{len(self.recurrences)} entries. Put None for an output that is not fed back."
            )
        found = [*outputs, *(updates.get(x, x) for x in carried), *flag]
        if self._strict:
            _refuse_captured([*found, *updates.values()], {t, *states, *rows, *passed})
        self._shared.extend(x for x in updates if x not in set(self._shared))

        outer = {new: old for new, old in zip(passed, self._non_sequences) if new is not old}
        found = substitute(found, outer | dict(zip(carried, remaining)))
        outputs, rest = found[: len(outputs)], found[len(outputs) :]
        following: list[Node] = []
        for i, (r, mine) in enumerate(zip(self.recurrences, own)):
            if r is not None:
                following += r.advance(mine, t, outputs[i])
                # The history has the state's dtype, even if the step gives a narrower one.
                outputs[i] = astype(outputs[i], (outputs[i] + mine[0].dtype.type(0)).dtype)
        return following + rest[: len(carried)], outputs, rest[-1] if flag else None


def _call_step(
    fn: Callable[..., Any], rows: list[Node], past: list[Node], fixed: list[Node]
) -> Any:
    try:
        return fn(*rows, *past, *fixed)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next:  # from inside the step
            raise
        raise TypeError(
            f"A scan's step gets one argument for each tap: {len(rows)} from sequences, then "
            f"{len(past)} from outputs_info, then {len(fixed)} from non_sequences. But {error}."
        ) from None


def _lengths(
    xs: list[Node], n_steps: ArrayLike | None, max_steps: ArrayLike | None
) -> tuple[Node, Node, list[Node]]:
    """The bound and the stop of the loop, and the sequences cut to the bound."""
    lengths = list(dict.fromkeys(as_length(x.shape[0]) for x in xs))
    shortest = functools.reduce(minimum, lengths) if lengths else None
    if n_steps is None:
        n_steps, max_steps = max_steps if shortest is None else shortest, None
    if n_steps is None:
        raise ValueError("A scan needs sequences or n_steps.")
    count = as_length(n_steps)
    if (known := known_length(count)) is not None and known < 0:
        raise ValueError(f"n_steps cannot be negative, but is {known}.")
    bound = count if max_steps is None else as_length(max_steps)
    if shortest is not None and count is not shortest:
        message = "a sequence has rows for {} steps, but n_steps is {}"
        count = require(count, count <= shortest, message, shortest, count)
        bound = count if max_steps is None else minimum(bound, shortest)
    xs = [x if as_length(x.shape[0]) is bound else x[:bound] for x in xs]
    if max_steps is None:
        return bound, bound, xs
    message = "n_steps is {}, but must be from 0 to max_steps, which is {}"
    return (
        bound,
        require(clip(count, 0, bound), (count >= 0) & (count <= bound), message, count, bound),
        xs,
    )


def _parse(result: Any) -> tuple[list[Node], dict[Node, Node], list[Node]]:
    """A step's outputs, its updates, and its stop flag (one or none)."""
    outputs: list[Any] = []
    updates: dict[Node, Node] = {}
    flag: list[Node] = []
    for item in [result] if _is_updates(result) else _as_list(result):
        if isinstance(item, until):
            flag = [astype(item.condition, BOOL)]
        elif _is_updates(item):
            updates |= {x: as_node(value) for x, value in dict(item).items()}
        else:
            outputs += _as_list(item)
    if flag and flag[0].ndim:
        raise ShapeError(f"until needs a scalar, not {flag[0]}. Reduce it with pg.any or pg.all.")
    if others := [x for x in updates if not isinstance(x, SharedVariable)]:
        raise TypeError(
            f"Only a shared variable can be updated, not {others[0]!r}. A dict from a scan's step "
            "is its updates: for outputs in a dict, use pg.loop."
        )
    return [as_node(x) for x in outputs], updates, flag


def _is_updates(item: Any) -> bool:
    if isinstance(item, Mapping):
        return True
    return isinstance(item, list | tuple) and bool(item) and all(map(_is_update, item))


def _is_update(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], SharedVariable)


def _refuse_captured(outputs: Sequence[Node], allowed: set[Node]) -> None:
    for x in toposort(outputs, stop=allowed.__contains__):
        if not (x.inputs or x.is_constant or x in allowed or isinstance(x.op, KeyState)):
            raise MissingInputError(f"The scan is strict, but {x} is not among its non_sequences.")


def _as_list(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _sequence_rows(description: Any, label: str) -> list[Node]:
    """One array for each tap of a sequence, shifted so that row t is what step t reads."""
    value, taps = _unpack(description, "input", label)
    x, taps = as_node(value), taps or [0]
    if not x.ndim:
        raise ShapeError(
            f"{label} needs an axis to loop over, but is {x}. A list is taken as several "
            "sequences: make a list of numbers an array."
        )
    first, last = min(*taps, 0), max(*taps, 0)
    return [x[tap - first or None : tap - last or None] for tap in taps]


@dataclass(frozen=True, eq=False)
class Recurrence:
    """An output whose past values the step reads.

    Attributes:
        taps: How far back each is, as negative numbers.
        init: The first states: the past values from the oldest on, or one ring buffer of them.
    """

    taps: list[int]
    init: list[Node]

    @classmethod
    def of(cls, description: Any, label: str) -> Recurrence | None:
        """The recurrence that an entry of `outputs_info` describes, if any."""
        value, taps = _unpack(description, "initial", label)
        if value is None:
            if taps:
                raise ValueError(f"{label} has taps, so it needs an initial value.")
            return None
        initial, taps = as_node(value), taps or [-1]
        if max(taps) >= 0:
            raise ValueError(f"{label} can read only past values, but has the taps {taps}.")
        if taps == [-1]:
            return cls(taps, [initial])
        depth = -min(taps)
        problem = f"{label} reaches {depth} steps back, so its initial value needs {depth} rows"
        if not initial.ndim or initial.type.shape[0] not in (None, depth):
            raise ShapeError(f"{problem}, but is {initial.type}.")
        initial = require(initial, initial.shape[0] == depth, problem)
        if depth > _MAX_REGISTERS:
            return cls(taps, [initial])
        return cls(taps, [initial[i] for i in range(depth)])

    @property
    def depth(self) -> int:
        return -min(self.taps)

    def read(self, states: Sequence[Node], t: Node, tap: int) -> Node:
        """The output of step t + tap."""
        return states[0][(t + tap) % self.depth] if self.depth > _MAX_REGISTERS else states[tap]

    def advance(self, states: Sequence[Node], t: Node, new: Node) -> list[Node]:
        """The states after step t, whose output is `new`."""
        if self.depth > _MAX_REGISTERS:
            return [states[0].at[t % self.depth].set(new)]
        return [*states[1:], new]


def _unpack(description: Any, key: str, label: str) -> tuple[Any, list[int]]:
    if not isinstance(description, Mapping):
        return description, []
    if unknown := description.keys() - {key, "taps"}:
        raise ValueError(f"{label} takes the keys {key!r} and 'taps', not {unknown.pop()!r}.")
    taps = description.get("taps")
    taps = [] if taps is None else taps if hasattr(taps, "__iter__") else [taps]
    return description.get(key), [operator.index(tap) for tap in taps]
