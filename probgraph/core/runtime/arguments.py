"""Checks of the kinds of argument that many functions take: options and counts."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from numbers import Integral


def check_choice(name: str, value: object, choices: Collection[Hashable]) -> None:
    """Refuse a value of the argument `name` that is not among the choices, and list them."""
    if not isinstance(value, Hashable) or value not in set(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_count(name: str, value: object) -> None:
    """Refuse a value of the argument `name` that is not a positive whole number."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
