"""Keeping the processes of one run in step. With a single process, none of this costs anything.

Every process runs the same program, and must launch the same compiled calls in the same order. So
whatever may differ between them, such as a clock, a file or fresh entropy, comes from the leader.

Messages go through the store of JAX's coordinator. Unlike a collective, that compiles nothing and
can be interrupted. Every process must make each exchange, from one thread and in the same order.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from probgraph.core.runtime import jax_internals

_PIECE_BYTES = 2**26  # one message of gRPC holds under 2 GiB
_WAIT_MS = 1000  # between chances for Ctrl-C

_rounds = itertools.count()
_depth_alone = 0
_abandoned: list[str] = []


class HostsError(RuntimeError):
    """The processes of a run cannot meet, or were not given the same work."""


class StoppedError(HostsError):
    """The run was given up while this process waited for the others."""


def are_joined() -> bool:
    """Whether JAX spans several processes, even if this one is working alone just now."""
    return jax.distributed.is_initialized() and jax_internals.process_count() > 1


def are_several() -> bool:
    """Whether this is one of several processes that work in step. Asking starts no backend."""
    return are_joined() and not _depth_alone


def count() -> int:
    """How many processes work in step."""
    return jax_internals.process_count() if are_several() else 1


def is_leader() -> bool:
    """Whether this is the process that writes files: the first of a run, or one that is alone."""
    return not are_several() or jax_internals.process_index() == 0


@contextlib.contextmanager
def this_host_alone() -> Iterator[None]:
    """A block in which this process, with all its threads, acts as if there were no others."""
    global _depth_alone
    _depth_alone += 1
    try:
        yield
    finally:
        _depth_alone -= 1


def default_devices(devices: Any) -> Any:
    """A call's `devices`, for which None stands for "all" among several processes."""
    return "all" if devices is None and are_several() else devices


def all_gather(value: Any, topic: str = "a value") -> list[Any]:
    """The `value` of every process, in order. It is sent as JSON; `topic` names it in errors."""
    if not are_several():
        return [value]
    return [json.loads(each) for each in _exchange(json.dumps(value).encode(), topic)]


def broadcast(value: Any) -> Any:
    """The leader's `value`, in every process. It is sent as JSON."""
    return all_gather(value if is_leader() else None, "the leader's value")[0]


def broadcast_bytes(content: bytes) -> bytes:
    """The leader's `content`, in every process."""
    if not are_several():
        return content
    pieces: list[bytes] = []
    while not pieces or len(pieces[-1]) == _PIECE_BYTES:
        start = len(pieces) * _PIECE_BYTES
        own = content[start : start + _PIECE_BYTES] if is_leader() else b""
        pieces.append(_exchange(own, "the leader's bytes")[0])
    return b"".join(pieces)


def broadcast_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The leader's arrays by name, in every process."""
    shared = {}
    for name in broadcast(list(arrays)):
        file = io.BytesIO()
        if are_several() and is_leader():
            np.save(file, arrays[name], allow_pickle=False)
        content = io.BytesIO(broadcast_bytes(file.getvalue()))
        shared[name] = arrays[name] if is_leader() else np.load(content, allow_pickle=False)
    return shared


@contextlib.contextmanager
def shared_errors(*kinds: type[Exception]) -> Iterator[None]:
    """A block whose error, if it is of one of these kinds, is raised in every process."""
    try:
        yield
    except kinds as error:
        all_gather([[isinstance(error, kind) for kind in kinds].index(True), str(error)], "errors")
        raise
    for number, text in filter(None, all_gather(None, "errors")):
        raise kinds[number](text)


def require_same(**things: Any) -> None:
    """Raise `HostsError` in every process unless all were given the same plain values."""
    if not are_several():
        return
    first, *others = all_gather({name: repr(x) for name, x in things.items()}, "their settings")
    for index, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise HostsError(
                    f"Every process must be given the same work, but {name} is {first.get(name)} "
                    f"in process 0, and {other.get(name)} in process {index}."
                )


def abandon(reason: str) -> None:
    """From any thread, make this process's exchanges raise in place of waiting."""
    _abandoned.append(reason)


def _exchange(content: bytes, topic: str) -> list[bytes]:
    """The `content` of every process. It waits until all have made the call."""
    store, number = jax_internals.coordinator_store(), next(_rounds)
    own_index = jax_internals.process_index()
    own = topic.encode() + b"\n" + content
    store.key_value_set_bytes(_key(number, own_index), own)
    messages = [
        own if index == own_index else _wait_for(store, _key(number, index))
        for index in range(jax_internals.process_count())
    ]
    if number:  # all have written to this round, so all have read the one before
        store.key_value_delete(_key(number - 1, own_index))
    topics, contents = zip(*(message.split(b"\n", 1) for message in messages))
    for index, other in enumerate(topics):
        if other != topics[0]:
            raise HostsError(
                f"The processes are out of step: process 0 waits for {topics[0].decode()}, and "
                f"process {index} for {other.decode()}. Each must make the same calls in the same "
                "order, except under `with probgraph.this_host_alone():`."
            )
    return list(contents)


def _key(number: int, index: int) -> str:
    return f"probgraph/round/{number}/{index}"


def _wait_for(store: Any, key: str) -> bytes:
    while not _abandoned:
        try:
            return store.blocking_key_value_get_bytes(key, _WAIT_MS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
    raise StoppedError(f"The run has stopped, because {_abandoned[0]}.")
