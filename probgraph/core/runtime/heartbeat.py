"""Ending every process of a run, with the reason, when one of them fails or dies.

JAX notices a death too, but only aborts, and it leaves the others waiting after an exception. So
each process writes a heartbeat to the coordinator's store: a count, or why the run must stop.
Threads do this, since the main one may be in a collective that will never return.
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

FAILED, INTERRUPTED = 1, 130

# As fractions of the timeout: the silence after which a process counts as dead, the leader's time
# to save its work, and the interval between beats.
_SILENCE, _GRACE, _INTERVAL = 0.7, 0.15, 0.02
_MAX_INTERVAL_SECONDS = 0.5
_DISCONNECTED_SILENCE_SECONDS = 3.0  # a shorter silence is enough once a connection has broken
_KEY_PREFIX = "probgraph/heartbeat/"
_DISCONNECTED = re.compile(r"Gloo|NCCL|UNAVAILABLE")
_ADVICE = "A run with a checkpoint can be resumed."

# JAX may abort a worker the moment that the coordinator's socket closes, before Python can say why.
# So a small watchdog process waits for the worker to end, and prints why if the leader is gone.
_WATCHDOG = """
import socket, sys, time
sys.stdin.read()
time.sleep(0.2)  # a dying process closes its sockets one by one
try:
    socket.create_connection((sys.argv[1], sys.argv[2]), 5).close()
except OSError:
    print(sys.argv[3], file=sys.stderr)
"""

_current: Monitor | None = None


def start(index: int, count: int, coordinator: tuple[str, int], timeout: float) -> None:
    """Watch the other processes until this one ends, and tell them if it ends badly."""
    global _current
    _current = monitor = Monitor(index, count, coordinator, timeout)
    show = sys.excepthook
    sys.excepthook = lambda *raised: monitor.fail(raised[1], functools.partial(show, *raised))
    atexit.register(monitor.finish)  # which comes before JAX's own shutdown
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_default and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, monitor.interrupt)


def fail(error: BaseException, show: Callable[[], object]) -> None:
    """`show` an error that ends this process. Among several, end the others, and do not return."""
    if _current is not None:
        _current.fail(error, show)
    show()


def exit_now(message: str | None, status: int = FAILED) -> NoReturn:
    """End the process now. Python's own exit would wait for threads and for the other processes."""
    with contextlib.suppress(OSError, ValueError):
        if message is not None:
            print(f"probgraph: {message}", file=sys.stderr)
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(status)


class Monitor:
    """One process's threads that send its heartbeat and check those of the others."""

    def __init__(
        self, index: int, count: int, coordinator: tuple[str, int], timeout: float
    ) -> None:
        self._index, self._store = index, jax_internals.coordinator_store()
        self._silence, self._grace = _SILENCE * timeout, _GRACE * timeout
        self._interval = min(_INTERVAL * timeout, _MAX_INTERVAL_SECONDS)
        self._last_seen = dict.fromkeys(range(count), time.monotonic())
        self._beats: dict[int, str] = {}
        self._reason: str | None = None
        self._status, self._lock = FAILED, threading.RLock()
        self._is_stopping, self._is_over = threading.Event(), threading.Event()
        self._watchdog = self._start_watchdog(coordinator)
        self._threads = [threading.Thread(target=x, daemon=True) for x in (self._beat, self._check)]
        for thread in self._threads:
            thread.start()

    def interrupt(self, *_: object) -> None:
        """Stop the whole run on Ctrl-C. A sampler would catch it, and leave the others waiting."""
        self._stop(f"process {self._index} was interrupted", INTERRUPTED)
        raise KeyboardInterrupt

    def fail(self, error: BaseException, show: Callable[[], object]) -> NoReturn:
        """End the run. An error that only follows from another's end is not shown."""
        if isinstance(error, RuntimeError | ValueError) and _DISCONNECTED.search(str(error)):
            self._silence = min(self._silence, _DISCONNECTED_SILENCE_SECONDS)
            self._is_stopping.wait(self._silence + 4 * self._interval)
        # All raise a HostsError at once, so there is no telling whose came first.
        is_own = not self._is_stopping.is_set() or isinstance(error, processes.HostsError)
        if is_own and not isinstance(error, processes.StoppedError):
            show()
        cause = str(error).strip().partition("\n")[0][:500]
        self._stop(f"process {self._index} failed ({type(error).__name__}: {cause})", quietly=True)
        self._exit()

    def finish(self) -> None:
        """Wait for the others at the end of the program, which JAX would do for 5 minutes only."""
        try:
            processes.all_gather(None, "the end of the program")
        except (Exception, KeyboardInterrupt) as error:
            self.fail(error, functools.partial(print, f"probgraph: {error}", file=sys.stderr))
        if self._is_stopping.is_set():
            self._exit()
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        self._stop_watchdog()

    def _beat(self) -> None:
        store: Any = self._store
        for count in itertools.count():
            beat = str(count) if self._reason is None else f"{self._status} {self._reason}"
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # `_check` notices the silence
                store.key_value_set(f"{_KEY_PREFIX}{self._index}", beat, allow_overwrite=True)
                for key, theirs in store.key_value_dir_get(_KEY_PREFIX):
                    self._receive(int(key.rpartition("/")[2]), theirs)
            if self._is_over.wait(self._interval):
                return

    def _receive(self, index: int, beat: str) -> None:
        if beat != self._beats.get(index):
            self._beats[index], self._last_seen[index] = beat, time.monotonic()
        status, _, reason = beat.partition(" ")
        if reason:
            self._stop(reason, int(status))

    def _check(self) -> None:
        """Stop the run once a process falls silent.

        It has a thread of its own, since `_beat` hangs if the leader's machine has vanished.
        """
        while not self._is_stopping.is_set():
            if self._is_over.wait(self._interval) or not jax.distributed.is_initialized():
                return
            if (index := self._silent_process()) is not None:
                self._stop(_death_message(index))
        if self._index == 0:  # its main thread may be unwinding, and writing a checkpoint
            time.sleep(self._grace)
        self._exit()

    def _silent_process(self) -> int | None:
        """A process that has been silent too long: the leader, if our own beats are lost too."""
        now, index = time.monotonic(), min(self._last_seen, key=self._last_seen.__getitem__)
        if now - self._last_seen[index] < self._silence:
            return None
        hears_itself = now - self._last_seen[self._index] < self._silence / 2
        return index if hears_itself else (0 if self._index else None)

    def _stop(self, reason: str, status: int = FAILED, quietly: bool = False) -> None:
        with self._lock:
            if self._reason is not None:
                return
            self._status, self._reason = status, reason
            if not quietly:
                with contextlib.suppress(OSError, RuntimeError):  # a full disk, or a nested write
                    print(f"\n{self._notice(reason)}", file=sys.stderr, flush=True)
            processes.abandon(reason)
            self._is_stopping.set()

    def _exit(self) -> NoReturn:
        """Exit once the reason is in the store. The leader hosts that, so it waits for the rest."""
        waited_for = list(self._last_seen) if self._index == 0 else [self._index]
        deadline = time.monotonic() + 3 * self._interval
        while time.monotonic() < deadline and not all(map(self._has_stopped, waited_for)):
            time.sleep(self._interval / 10)
        self._stop_watchdog()
        exit_now(None, self._status)

    def _has_stopped(self, index: int) -> bool:
        return " " in self._beats.get(index, "")

    def _notice(self, reason: str) -> str:
        return f"probgraph: process {self._index} stops, because {reason}. {_ADVICE}"

    def _start_watchdog(self, coordinator: tuple[str, int]) -> subprocess.Popen[bytes] | None:
        if self._index == 0:
            return None
        arguments = [*map(str, coordinator), self._notice(_death_message(0))]
        command = [sys.executable, "-IS", "-c", _WATCHDOG, *arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def _stop_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.kill()
            self._watchdog.wait()


def _death_message(index: int) -> str:
    return f"process {index} has died or cannot be reached"
