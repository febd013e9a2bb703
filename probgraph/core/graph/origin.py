"""The line of the user's code that built a node, for error messages."""

from __future__ import annotations

import linecache
import os
import sys
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"


class Origin(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.filename, self.line).strip()
        return f"{self.filename}:{self.line}" + (f": {source}" if source else "")


_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)


class attributed_to:
    """In this block, new nodes take `origin`: a derived node reports its source's line."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def __enter__(self) -> None:
        self.token = _inherited.set(self.origin)

    def __exit__(self, *exception: object) -> None:
        _inherited.reset(self.token)


def current_origin() -> Origin:
    """The inherited origin, or else the innermost caller outside this package."""
    if origin := _inherited.get():
        return origin
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)


def callers_level() -> int:
    """The `stacklevel` at which a warning names the innermost caller outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return level
