"""Ending every process of a run, with the reason, when one of them fails or dies.

JAX notices a death too, but only aborts, and it leaves the others waiting after an exception. So
each process keeps a pulse in the coordinator's store: a count, or why the run must stop. Threads
do this, since the main one may be in a collective that will never return.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from probgraph.core.runtime import jax_internals, processes
from probgraph.core.runtime.addresses import Address

FAILED, INTERRUPTED = 1, 130

# Shares of the timeout: the silence that means death, and the leader's time to save its work.
_SILENCE, _GRACE, _PULSE = 0.7, 0.15, 0.02
_LONGEST_PULSE = 0.5
_SILENCE_ONCE_CUT_OFF = 3.0  # seconds that suffice, when a connection has broken as well
_PULSES = "probgraph/pulse/"
_CUT_OFF = re.compile(r"Gloo|NCCL|UNAVAILABLE")
_ADVICE = "A run with a checkpoint can be resumed."

# JAX may abort a worker the moment that the coordinator's socket closes, and Python gets no say. So
# a tiny process awaits the worker's end, and speaks for it if that was sudden and the leader gone.
_LAST_WORDS = """
import socket, sys, time
sys.stdin.read()
time.sleep(0.2)  # a dying process closes its sockets one by one
try:
    socket.create_connection((sys.argv[1], sys.argv[2]), 5).close()
except OSError:
    print(sys.argv[3], file=sys.stderr)
"""

_current: Watch | None = None


def begin(index: int, count: int, coordinator: Address, timeout: float) -> None:
    """Watch the other processes until this one ends, and tell them if it ends badly."""
    global _current
    _current = watch = Watch(index, count, coordinator, timeout)
    show = sys.excepthook
    sys.excepthook = lambda *raised: watch.fail(raised[1], functools.partial(show, *raised))
    atexit.register(watch.finish)  # which comes before JAX's own farewell
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_default and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, watch.interrupt)


def fail(error: BaseException, show: Callable[[], object]) -> None:
    """`show` an error that ends this process. Among several, end the others, and do not return."""
    if _current is not None:
        _current.fail(error, show)
    show()


def end(message: str | None, status: int = FAILED) -> NoReturn:
    """End the process now. Python's own exit would wait for threads and for the other processes."""
    with contextlib.suppress(OSError, ValueError):
        if message is not None:
            print(f"probgraph: {message}", file=sys.stderr)
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(status)


class Watch:
    """One process's view of whether the run can go on."""

    def __init__(self, index: int, count: int, coordinator: Address, timeout: float) -> None:
        self._index, self._store = index, jax_internals.coordinator_store()
        self._silence, self._grace = _SILENCE * timeout, _GRACE * timeout
        self._pause = min(_PULSE * timeout, _LONGEST_PULSE)
        self._heard = dict.fromkeys(range(count), time.monotonic())
        self._pulses: dict[int, str] = {}
        self._reason: str | None = None
        self._status, self._deciding = FAILED, threading.RLock()
        self._is_stopping, self._is_over = threading.Event(), threading.Event()
        self._spokesman = self._start_spokesman(coordinator)
        self._threads = [threading.Thread(target=x, daemon=True) for x in (self._beat, self._judge)]
        for thread in self._threads:
            thread.start()

    def interrupt(self, *_: object) -> None:
        """A sampler would catch Ctrl-C and return, and leave the others in mid-run."""
        self._stop(f"process {self._index} was interrupted", INTERRUPTED)
        raise KeyboardInterrupt

    def fail(self, error: BaseException, show: Callable[[], object]) -> NoReturn:
        """End the run. An error that only follows from another's end is not shown."""
        if isinstance(error, RuntimeError | ValueError) and _CUT_OFF.search(str(error)):
            self._silence = min(self._silence, _SILENCE_ONCE_CUT_OFF)
            self._is_stopping.wait(self._silence + 4 * self._pause)
        # All raise a HostsError at once, so there is no telling whose came first.
        is_own = not self._is_stopping.is_set() or isinstance(error, processes.HostsError)
        if is_own and not isinstance(error, processes.StoppedError):
            show()
        cause = str(error).strip().partition("\n")[0][:500]
        self._stop(f"process {self._index} failed ({type(error).__name__}: {cause})", quietly=True)
        self._leave()

    def finish(self) -> None:
        """Wait for the others at the end of the program, which JAX would do for 5 minutes only."""
        try:
            processes.everyones(None, "the end of the program")
        except (Exception, KeyboardInterrupt) as error:
            self.fail(error, functools.partial(print, f"probgraph: {error}", file=sys.stderr))
        if self._is_stopping.is_set():
            self._leave()
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        self._dismiss_spokesman()

    def _beat(self) -> None:
        store: Any = self._store
        for count in itertools.count():
            pulse = str(count) if self._reason is None else f"{self._status} {self._reason}"
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # the silence will tell
                store.key_value_set(f"{_PULSES}{self._index}", pulse, allow_overwrite=True)
                for key, theirs in store.key_value_dir_get(_PULSES):
                    self._hear(int(key.rpartition("/")[2]), theirs)
            if self._is_over.wait(self._pause):
                return

    def _hear(self, index: int, pulse: str) -> None:
        if pulse != self._pulses.get(index):
            self._pulses[index], self._heard[index] = pulse, time.monotonic()
        status, _, reason = pulse.partition(" ")
        if reason:
            self._stop(reason, int(status))

    def _judge(self) -> None:
        """Apart from `_beat`, whose calls never return if the leader's machine has vanished."""
        while not self._is_stopping.is_set():
            if self._is_over.wait(self._pause) or not jax.distributed.is_initialized():
                return
            if (index := self._silent()) is not None:
                self._stop(_death_of(index))
        if self._index == 0:  # its main thread may be unwinding, and writing a checkpoint
            time.sleep(self._grace)
        self._leave()

    def _silent(self) -> int | None:
        """A process that has been silent too long. With no echo of our own, it is the leader."""
        now, index = time.monotonic(), min(self._heard, key=self._heard.__getitem__)
        if now - self._heard[index] < self._silence:
            return None
        has_echo = now - self._heard[self._index] < self._silence / 2
        return index if has_echo else (0 if self._index else None)

    def _stop(self, reason: str, status: int = FAILED, quietly: bool = False) -> None:
        with self._deciding:
            if self._reason is not None:
                return
            self._status, self._reason = status, reason
            if not quietly:
                with contextlib.suppress(OSError, RuntimeError):  # a full disk, or a nested write
                    print(f"\n{self._notice(reason)}", file=sys.stderr, flush=True)
            processes.abandon(reason)
            self._is_stopping.set()

    def _leave(self) -> NoReturn:
        """End, once the reason is in the store. The leader holds that, so it waits for readers."""
        waited_for = list(self._heard) if self._index == 0 else [self._index]
        deadline = time.monotonic() + 3 * self._pause
        while time.monotonic() < deadline and not all(map(self._knows, waited_for)):
            time.sleep(self._pause / 10)
        self._dismiss_spokesman()
        end(None, self._status)

    def _knows(self, index: int) -> bool:
        return " " in self._pulses.get(index, "")

    def _notice(self, reason: str) -> str:
        return f"probgraph: process {self._index} stops, because {reason}. {_ADVICE}"

    def _start_spokesman(self, coordinator: Address) -> subprocess.Popen[bytes] | None:
        if self._index == 0:
            return None
        words = [coordinator.host, str(coordinator.port), self._notice(_death_of(0))]
        command = [sys.executable, "-IS", "-c", _LAST_WORDS, *words]
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def _dismiss_spokesman(self) -> None:
        if self._spokesman is not None:
            self._spokesman.kill()
            self._spokesman.wait()


def _death_of(index: int) -> str:
    return f"process {index} has died or cannot be reached"
