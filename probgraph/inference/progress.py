"""The samplers' progress bar."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Self, TextIO

from probgraph.core.runtime import processes

CHUNK_SECONDS = 0.05  # how long progress and Ctrl-C may have to wait for compiled code
REFRESH_SECONDS = 0.1


def progress_bar(**options: Any) -> Any:
    """A `tqdm` on standard error. If that is a log on a full disk, the run goes on unseen.

    Only the leader's is seen. The others still count, so that all processes take the same paths.
    """
    from tqdm import tqdm

    stream = _TolerantStream(sys.stderr) if processes.is_leader() else _SilentStream(sys.stderr)
    return tqdm(file=stream, dynamic_ncols=True, **options)


class Stages:
    """A progress bar with named stages. It does nothing unless `is_shown`."""

    def __init__(self, is_shown: bool, unit: str, **options: Any) -> None:
        self._bar = progress_bar(desc="Starting", unit=unit, **options) if is_shown else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def count(self) -> int:
        return 0 if self._bar is None else int(self._bar.n)

    def rename(self, stage: str, status: str = "") -> None:
        """Begin a stage that goes on with the same count."""
        if self._bar is not None:
            self._bar.set_description_str(stage, refresh=False)
            self._bar.set_postfix_str(status, refresh=False)

    def restart(self, stage: str, total: int | None) -> None:
        """Begin a stage that counts from zero, up to a `total` if that is known."""
        self.rename(stage)
        if self._bar is not None:
            self._bar.total = total
            self._bar.reset()

    def show(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _TolerantStream:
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


class _SilentStream(_TolerantStream):
    def write(self, text: str) -> None:
        pass
