"""The samplers' compiled programs, kept so that another fit of a model compiles nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax

from probgraph.core import backend, cache

KEPT_EXECUTABLES = 16

_executables: dict[Hashable, jax.stages.Compiled] = {}  # the most recently used is last


def executable(
    chunk: Callable[..., Any],
    fixed: tuple[Hashable, ...],
    arguments: tuple[Any, ...],
    on_compile: Callable[[], object] | None,
) -> jax.stages.Compiled:
    """`partial(chunk, *fixed)`, compiled for arguments like these."""
    leaves = jax.tree.leaves(arguments)
    layouts = [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves]
    key = chunk, fixed, cache.jax_settings(), *layouts
    compiled = _executables.pop(key, None) or backend.compile_function(
        partial(chunk, *fixed), *arguments, one_kernel=True, on_compile=on_compile
    )
    _executables[key] = compiled
    for stale in list(_executables)[:-KEPT_EXECUTABLES]:
        _executables.pop(stale, None)
    return compiled
