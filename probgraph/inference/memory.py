"""Refusing a request that would not fit in memory, before any time is spent on it.

Linux grants an allocation at once and ends the process when it is used, so trying is no test.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

NEGLIGIBLE_BYTES = 2**26  # less than JAX takes to start, so not worth a look
ROOT = Path("/")

# By version: where control groups are mounted, their limit, their usage, and a prefix of their
# statistics.
_GROUPS_1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_GROUPS_2 = "sys/fs/cgroup", "memory.max", "memory.current", ""


def fits(needed: float) -> bool:
    return needed < NEGLIGIBLE_BYTES or needed <= available()[0]


def require(needed: float, request: str, advice: str) -> None:
    """Raise `MemoryError`, with both figures, if there is no room for `needed` more bytes."""
    if not fits(needed):
        free, where = available()
        raise MemoryError(
            f"{request} would take about {_in_units(needed)} of memory, but only "
            f"{_in_units(free)} is available {where}. {advice}"
        )


def available() -> tuple[float, str]:
    """The bytes that this process may yet use, and what sets that limit."""
    own = _number("proc/self/limits", "Max address space")
    own -= 1024 * _number("proc/self/status", "VmSize:", 0)
    return min(
        (_on_machine(), "on this machine"),
        (min(_in_groups(), default=math.inf), "within the limit of this container or job"),
        (own, "within the limit of this process"),
    )


def _on_machine() -> float:
    free = _number("proc/meminfo", "MemAvailable:") + _number("proc/meminfo", "SwapFree:", 0)
    if free == math.inf:  # this is not Linux
        with contextlib.suppress(AttributeError, ValueError, OSError):
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 1024 * free


def _in_groups() -> Iterator[float]:
    """The room in each control group above this process. Cached files give way, so they count."""
    for controllers, place in re.findall(r"^\d+:(.*?):/(.*)$", _text("proc/self/cgroup"), re.M):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, prefix = _GROUPS_1 if controllers else _GROUPS_2
        for group in (Path(place), *Path(place).parents):
            folder = mount / group
            kinds = (f"{prefix}active_file", f"{prefix}inactive_file")
            cached = sum(_number(folder / "memory.stat", kind, 0) for kind in kinds)
            yield _number(folder / limit, "") - _number(folder / usage, "", 0) + cached


def _number(file: str | Path, label: str, default: float = math.inf) -> float:
    """The number that follows `label` at the start of a line."""
    found = re.search(rf"^{label}\s*(\d+)", _text(file), re.M)
    return int(found[1]) if found else default


def _text(file: str | Path) -> str:
    try:
        return (ROOT / file).read_text(errors="replace")
    except OSError:
        return ""


def _in_units(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1000)), 5)
    return f"{max(count, 0) / 1000**power:,.1f} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
