"""A process's place in a run: where the coordinator is, and which address it may listen on."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from probgraph.core.runtime.processes import HostsError

LOOPBACK, PORT = "127.0.0.1", 29_400
_SLURM = ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_JOB_ID", "SLURM_STEP_NODELIST")
_SLURM_PORTS = range(61_440, 65_536)  # above those that Linux hands out by itself


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> Address:
        found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d+))?", str(text))
        if not (isinstance(text, str) and found and 0 < int(found[3] or PORT) < 2**16):
            raise ValueError(f'coordinator must be an address such as "node1:29400", not {text!r}.')
        return cls(found[1] or found[2], int(found[3] or PORT))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Place(NamedTuple):
    """`local_devices` numbers the GPUs of its host that a process takes. None takes them all."""

    coordinator: Address
    processes: int
    rank: int
    local_devices: Sequence[int] | None = None


def given(processes: object, index: object) -> Place:
    if isinstance(processes, bool) or not isinstance(processes, Integral) or int(processes) < 1:
        raise ValueError(f"processes must be a whole number of at least 1, not {processes!r}.")
    count = int(processes)
    if isinstance(index, bool) or not isinstance(index, Integral) or not 0 <= int(index) < count:
        raise ValueError(f"index must be a whole number from 0 to {count - 1}, not {index!r}.")
    return Place(Address(LOOPBACK, PORT), count, int(index))


def under_slurm(variables: Mapping[str, str]) -> Place:
    """The place that `srun` gave this task. A step on one node stays on loopback."""
    if missing := [name for name in _SLURM if name not in variables]:
        raise HostsError(
            f"This is not a task of Slurm's srun, since {missing[0]} is not set. Start it with "
            "srun, or give the number of processes and the index of this one."
        )
    count, index, local, job = (int(variables[name]) for name in _SLURM[:4])
    nodes = variables["SLURM_STEP_NODELIST"]  # such as "gpu[07-09,12],cpu3"
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    step = int(variables.get("SLURM_STEP_ID", 0))
    port = _SLURM_PORTS[(job + 257 * step) % len(_SLURM_PORTS)]
    host = LOOPBACK if first == nodes else first
    # Tasks that share a node take a GPU each, unless Slurm has shown each only its own.
    shares_node = count > int(variables.get("SLURM_STEP_NUM_NODES", 1))
    is_bound = "SLURM_GPUS_PER_TASK" in variables
    own = [local] if shares_node and not is_bound else None
    return Place(Address(host, port), count, index, own)


def resolved(address: Address, name: str) -> Address:
    """With the host as a number, IPv4 if it has one, so that all of its users mean one socket."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ValueError(f"{name} has the unknown host {address.host!r}: {error}") from error
    return address._replace(host=str(min(found, key=lambda x: x[0] != socket.AF_INET)[4][0]))


def own_host(coordinator: Address, listening: Address | None) -> str:
    """The address at which the others reach this process: the one that faces the coordinator."""
    if listening is not None and not ipaddress.ip_address(listening.host).is_unspecified:
        return listening.host
    with socket.socket(_family(coordinator), socket.SOCK_DGRAM) as probe:
        probe.connect(coordinator)  # which sends nothing, and only chooses a route
        return str(probe.getsockname()[0])


def check_free(address: Address) -> None:
    """gRPC would share a port with another run's coordinator, or crash on one that is not ours."""
    with socket.socket(_family(address)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(address)
        except OSError as error:
            raise HostsError(
                f"Process 0 cannot listen on {address}: {error.strerror}. The coordinator must be "
                "an address of its machine, with a port that no other run is using."
            ) from error


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address.host else socket.AF_INET
