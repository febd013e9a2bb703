"""Ignoring or collecting warnings in one thread alone.

`warnings.catch_warnings` swaps the filters of the whole process. It would hide another thread's
warning about a bad fit, and two blocks that overlap would leave such warnings hidden for good.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Literal

_collecting = threading.RLock()  # so that each block puts back the hook that it found


def ignoring_warnings(
    category: type[Warning] = Warning, message: str = "", module: str = ""
) -> contextlib.AbstractContextManager[None]:
    """A block that ignores this thread's warnings. The arguments are those of `filterwarnings`."""
    return _thread_filter("ignore", category, message, module)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[Warning]]:
    """A block in which this thread's warnings go into a list, and are not shown."""
    thread, caught = threading.get_ident(), list[Warning]()

    def collect(message: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            caught.append(message)
        else:
            show(message, *args, **kwargs)

    with _collecting, _thread_filter("always", Warning, "", ""):
        show, warnings.showwarning = warnings.showwarning, collect
        try:
            yield caught
        finally:
            warnings.showwarning = show


@contextlib.contextmanager
def _thread_filter(
    action: Literal["ignore", "always"], category: type[Warning], message: str, module: str
) -> Iterator[None]:
    """A filter whose category has subclasses only when this thread asks, within this block."""
    threads = {threading.get_ident()}

    class InThisBlock(type):
        def __subclasscheck__(cls, kind: type) -> bool:
            return threading.get_ident() in threads and issubclass(kind, category)

    own: Any = InThisBlock("InThisBlock", (Warning,), {})
    warnings.filterwarnings(action, message, own, module)
    try:
        yield
    finally:
        threads.clear()  # in case the filters were copied meanwhile
        filters: Any = warnings.filters
        for rule in [x for x in list(filters) if x[2] is own]:
            filters.remove(rule)
