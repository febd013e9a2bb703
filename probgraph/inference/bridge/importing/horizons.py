"""Scans that run past their data, under a `condition` with fewer values than there are steps.

NumPyro draws the later steps. Here a fit leaves them out, and a prediction draws them.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from probgraph.inference.bridge.importing.sites import own_name
from probgraph.inference.bridge.importing.tracing import Program, is_scan


class Unconditioned(Messenger):
    """The program in which such a series is a latent.

    Attributes:
        scans: Once it has run, the length of each such series in each scan, by name.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.scans: list[dict[str, int]] = []

    def __enter__(self) -> None:
        super().__enter__()
        self.scans = []

    def process_message(self, message: dict[str, Any]) -> None:
        if is_scan(message):
            self.scans.append({})
            stack = message["kwargs"]["substitute_stack"]
            stack[:] = [
                (kind, functools.partial(self._value, message, x) if kind == "condition" else x)
                for kind, x in stack
            ]

    def _value(self, scan: dict[str, Any], data: Any, site: dict[str, Any]) -> Any:
        value = data(site) if callable(data) else data.get(site["name"])
        rank = len(site["fn"].shape(site["kwargs"]["sample_shape"]))
        if value is None:
            return None
        if np.ndim(value) != rank + 1 or len(value) >= _length(scan):
            return jnp.asarray(value)  # which the step's index can read
        self.scans[-1][own_name(site["name"])] = len(value)
        return None


class Shortened(Messenger):
    """The program in which such a scan stops where its data do. What it would return is NaN."""

    def __init__(self, whole: Unconditioned) -> None:
        super().__init__(whole)  # which will find no series that ends early
        self._lengths = whole.scans

    def __enter__(self) -> None:
        super().__enter__()
        self._scans, self._names, self._left = iter(self._lengths), dict[str, int](), 0

    def process_message(self, message: dict[str, Any]) -> None:
        if is_scan(message):
            self._names = next(self._scans)
            if self._names:
                step, init, xs, _, is_reversed = message["args"]
                steps, *others = set(self._names.values())
                if others or is_reversed:
                    self._refuse("its series must end together, and it cannot be reversed")
                self._left = _length(message) - steps
                message["args"] = step, init, jax.tree.map(lambda x: x[:steps], xs), steps, False
        elif message.get("_control_flow_done"):
            name = own_name(message["name"])
            if self._names and message.get("is_observed") and name not in self._names:
                self._refuse(f"{name!r} cannot have data for the later steps")
        elif self._left and message["type"] == "deterministic":
            message["stop"] = True  # it may read the later steps, so only a prediction has it

    def postprocess_message(self, message: dict[str, Any]) -> None:
        if is_scan(message) and self._names:
            (count, key, carry), (trace, ys) = message["value"]
            carry = jax.tree.map(lambda x: x * np.nan, carry)
            ys = jax.tree.map(
                lambda y: jnp.concatenate([y, jnp.full((self._left, *y.shape[1:]), np.nan)]), ys
            )
            message["value"] = (count, key, carry), (trace, ys)

    def _refuse(self, rule: str) -> None:
        raise ValueError(
            f"A scan runs past the data of {min(self._names)!r}, so {rule}. Give every "
            "step a value, and mark those that are missing with obs_mask."
        )


def _length(scan: dict[str, Any]) -> int:
    _, _, xs, length, _ = scan["args"]
    return len(jax.tree.leaves(xs)[0]) if length is None else length
