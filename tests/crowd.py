"""Real processes that meet on loopback, for the tests of many hosts."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

PATIENCE = 600  # seconds, for what takes up to 20 on a quiet machine
ROOT = Path(__file__).parents[1]
COMMAND = ROOT / "scripts/fit.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Member:
    """A Python process in a folder of its own, so that no two share a file by accident."""

    def __init__(self, words, folder, variables):
        folder.mkdir(exist_ok=True)
        self.folder, self._log = folder, folder.with_name(f"{folder.name}-{time.time_ns()}.log")
        kept = {k: x for k, x in os.environ.items() if not k.lower().endswith("_proxy")}
        path = os.pathsep.join(filter(None, [str(ROOT), kept.get("PYTHONPATH")]))
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *map(str, words)],
                cwd=folder,
                env=kept | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | variables,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text()

    def status(self, within=PATIENCE):
        """Its exit status, once it has ended."""
        try:
            return self.process.wait(within)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"It still runs after {within} s:\n{self.output}") from None

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def listening(self):
        """The address and the port of each TCP socket on which it listens."""
        own, folder = set(), Path(f"/proc/{self.process.pid}")
        for descriptor in (folder / "fd").iterdir():
            with contextlib.suppress(OSError):
                own.add(os.readlink(descriptor))
        tables = [x for x in (folder / "net/tcp", folder / "net/tcp6") if x.exists()]
        rows = [line.split() for x in tables for line in x.read_text().splitlines()[1:]]
        return [_address(x[1]) for x in rows if x[3] == "0A" and f"socket:[{x[9]}]" in own]


def _address(text):
    host, port = text.split(":")
    words = [int(host[i : i + 8], 16).to_bytes(4, sys.byteorder) for i in range(0, len(host), 8)]
    address = ipaddress.ip_address(b"".join(words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


@contextlib.contextmanager
def crowd(folder):
    """A function that starts a member. Those that are left at the end are killed."""
    members = []

    def start(index, *words, **variables):
        members.append(Member(words, folder / f"host{index}", variables))
        return members[-1]

    try:
        yield start
    finally:
        for member in members:
            member.process.kill()
            member.process.wait()
