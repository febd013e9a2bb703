"""Keeping the processes of one run in step. With a single process, none of this costs anything.

Every process runs the same program, and must launch the same compiled calls in the same order. So
whatever may differ between them, such as a clock, a file or fresh entropy, comes from the leader.
"""

from __future__ import annotations

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def are_several() -> bool:
    """Whether this is one of several processes. Asking starts no backend in a lone one."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_leader() -> bool:
    """Whether this is the process that writes files and shows progress."""
    return not are_several() or jax.process_index() == 0


def leaders_bytes(content: bytes) -> bytes:
    """What the leader passed. Every process must call this."""
    if not are_several():
        return content
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(content))))
    own = np.frombuffer(content, np.uint8) if is_leader() else np.zeros(length, np.uint8)
    return multihost_utils.broadcast_one_to_all(own).astype(np.uint8).tobytes() if length else b""


def leaders(value: Any) -> Any:
    """The leader's `value`, which JSON can hold. Every process must call this."""
    return json.loads(leaders_bytes(json.dumps(value).encode())) if are_several() else value
