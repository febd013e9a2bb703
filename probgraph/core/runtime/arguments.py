"""Arguments that name one of a few options."""

from __future__ import annotations

from collections.abc import Collection, Hashable


def check_choice(name: str, value: object, choices: Collection[Hashable]) -> None:
    """Refuse a value of the argument `name` that is not among the choices, and list them."""
    if not isinstance(value, Hashable) or value not in set(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
