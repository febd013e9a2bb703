"""Naming the site at which an import failed."""

from __future__ import annotations

import ast
import linecache
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

_PRIMITIVES = ("sample", "deterministic", "factor", "param")
_LIBRARIES = ("jax", "numpy", "numpyro", "probgraph")  # whose source need not be read


@contextmanager
def naming_running_site(reached: Sequence[str]) -> Iterator[None]:
    """An error of the model's own code names its site, or else the last that was `reached`."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        places = traceback.extract_tb(error.__traceback__, len(frames))
        if name := next(filter(None, map(_site_at, frames[::-1], places[::-1])), None):
            _prefix(error, f"Site {name!r}")
        else:
            _prefix(error, f"After the site {reached[-1]!r}" if reached else "Before any site")
        raise


@contextmanager
def naming_first_failure(names: Iterable[str], attempt: Callable[[str], object]) -> Iterator[None]:
    """An error of work on all sites names the first whose `attempt` alone fails in that way."""
    try:
        yield
    except Exception as error:
        for name in names:
            try:
                attempt(name)
            except Exception as again:
                if type(again) is type(error):
                    _prefix(again, f"Site {name!r}")
                    raise again from None
        raise


def _prefix(error: Exception, place: str) -> None:
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{place}: {error}",)
    else:
        error.add_note(f"{place}: the model could not be imported.")


def _site_at(frame: FrameType, place: traceback.FrameSummary) -> str | None:
    """The site that a frame is running, or whose arguments it is computing."""
    module = frame.f_globals.get("__name__", "")
    if module == "numpyro.primitives" and place.name in _PRIMITIVES:
        return frame.f_locals.get("name")
    if module.partition(".")[0] in _LIBRARIES or place.colno is None:
        return None
    with suppress(SyntaxError):  # the file may have changed since it was imported
        for node in ast.walk(ast.parse("".join(linecache.getlines(place.filename)))):
            match node:
                case ast.Call(
                    ast.Name(called) | ast.Attribute(attr=called), [ast.Constant(str(name)), *_]
                ) if called in _PRIMITIVES:
                    start, end = (
                        (node.lineno, node.col_offset),
                        (node.end_lineno, node.end_col_offset),
                    )
                    if start <= (place.lineno, place.colno) < end:
                        return name
    return None
