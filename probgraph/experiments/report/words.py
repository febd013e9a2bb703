"""Numbers, lists and failures as the report words them."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable

import numpy as np


def number(x: float, digits: int = 3) -> str:
    """At least `digits` significant digits, with an exponent only for the very large or small."""
    if math.isnan(x):
        return "\N{EN DASH}"
    if x and not 1e-4 <= abs(x) < 1e9:
        return f"{x:.{digits}g}"
    places = 0 if x == round(x) else digits - 1 - math.floor(math.log10(abs(x)))
    return f"{x:,.{max(places, 0)}f}"


def rounded(x: float, digits: int = 3) -> str:
    """An estimate, with no more than `digits` significant digits."""
    return number(float(f"{x:.{digits}g}"), digits)


def chance(happens: np.ndarray) -> str:
    """The share of draws in which something happens. No model can claim certainty."""
    share = float(np.mean(happens))
    return "over 99%" if share > 0.99 else "under 1%" if share < 0.01 else f"{share:.0%}"


def day(date: np.datetime64 | int, *, year: bool = True) -> str:
    """A date, as in "1 Feb 2025", or a numbered day."""
    if not isinstance(date, np.datetime64):
        return f"day {date}"
    found = date.astype("datetime64[D]").item()
    return f"{found.day} {found:%b}" + f" {found.year}" * year


def duration(days: int) -> str:
    return pluralize(days, "day") if days % 7 else pluralize(days // 7, "week")


def span(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join(items: Iterable[str], most: int = 6) -> str:
    """Items as in a sentence. Those past the first `most` are only counted."""
    shown = list(items)
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most:,} others"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def cause(error: Exception) -> str:
    """The first line of an error's message, to follow a colon."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    line = re.sub(r"^(The|Its?|In|A) ", lambda found: found[0].lower(), line)
    return textwrap.shorten(line, 300, placeholder=" ...").removesuffix(".") + "."
