"""Checks of single options. Each returns the value as a plain one, or raises with its name."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import Any

Names = str | Sequence[str]


def integer(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        span = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {span}, not {value}")
    return int(value)


def positive(name: str, value: object, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < below:
        span = "positive and finite" if below == math.inf else f"above 0 and below {below}"
        raise ValueError(f"{name} must be {span}, not {value}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def selected(
    var_names: Names | None, known: Collection[str], also: Collection[str] = ()
) -> list[str]:
    """The names that `var_names` picks, in its order. None picks all the `known` ones."""
    if var_names is None:
        return list(known)
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    if not names or not all(name in known or name in also for name in names):
        raise ValueError(f"var_names must be one or more of {list(known)}, not {names}.")
    return names


def settle(settings: object, name: str, check: Callable[..., Any], *limits: Any) -> None:
    """Check a field of a frozen dataclass in place. It may be None if that is its default."""
    value = getattr(settings, name)
    if value is not None or getattr(type(settings), name) is not None:
        object.__setattr__(settings, name, check(name, value, *limits))
