"""The samplers' progress bar."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, TextIO

from probgraph.core import processes


def progress_bar(**options: Any) -> Any:
    """A `tqdm` on standard error. If that is a log on a full disk, the run goes on unseen.

    Only the leader's is seen. The others still count, so that all processes take the same paths.
    """
    from tqdm import tqdm

    stream = _Forgiving(sys.stderr) if processes.is_leader() else _Silent(sys.stderr)
    return tqdm(file=stream, dynamic_ncols=True, **options)


class _Forgiving:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


class _Silent(_Forgiving):
    def write(self, text: str) -> None:
        pass
