"""`join_hosts`: one run across several processes, on `jax.distributed`. See docs/scaling/hosts.md.

Every address is chosen here, and nothing is left to JAX's own detection of clusters.
"""

from __future__ import annotations

import ipaddress
import math
import os
import re
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from numbers import Integral, Real
from typing import NamedTuple

import jax
import numpy as np

from probgraph.core.runtime import devices, heartbeat, jax_internals, processes, xla
from probgraph.core.runtime.cache import fingerprint
from probgraph.core.runtime.processes import HostsError

_MIN_TIMEOUT, _MAX_TIMEOUT = 1, 3000  # JAX's coordinator gives up on arrivals after an hour
LOOPBACK, PORT = "127.0.0.1", 29_400
_SLURM = ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_JOB_ID", "SLURM_STEP_NODELIST")
_SLURM_PORTS = range(61_440, 65_536)  # above those that Linux hands out by itself


class Address(NamedTuple):
    """A host and a port."""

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


class Role(NamedTuple):
    """One process's part in a run.

    Attributes:
        local_devices: The numbers of the GPUs of its host that it takes. None takes them all.
    """

    coordinator: Address
    processes: int
    rank: int
    local_devices: Sequence[int] | None = None


def join_hosts(
    *,
    processes: int | None = None,
    index: int | None = None,
    coordinator: str | None = None,
    listen: str | None = None,
    local_devices: Sequence[int] | None = None,
    timeout: float = 60,
    join_timeout: float = 300,
) -> None:
    """Make this process one of several that run the same program on all their devices.

    Call it in each, before anything else. From then on an uncaught error, Ctrl-C or the death of
    any one ends them all. The connections are open to whoever can reach them, so anything but
    loopback needs a trusted network.

    Args:
        processes: How many there are. Without this and `index`, both come from Slurm.
        index: Which this one is, from 0. Process 0 is the leader, and runs the coordinator.
        coordinator: The leader's "host:port". The default is "127.0.0.1:29400", or under Slurm
            the step's first node if it has several.
        listen: The address of this machine to listen on. By default the leader takes the
            coordinator's, and the others that from which they reach it.
        local_devices: The numbers of the GPUs of this machine that this process takes.
        timeout: The seconds within which the others stop when one has died.
        join_timeout: The seconds to wait for all to arrive, after which this process ends.

    Raises:
        HostsError: JAX has started, Slurm is absent, or the coordinator's port is taken.
    """
    for name, seconds in {"timeout": timeout, "join_timeout": join_timeout}.items():
        if not (isinstance(seconds, Real) and _MIN_TIMEOUT <= seconds <= _MAX_TIMEOUT):
            raise ValueError(
                f"{name} must be from {_MIN_TIMEOUT} to {_MAX_TIMEOUT} seconds, not {seconds!r}."
            )
    is_detected = processes is None and index is None
    role = slurm_role(os.environ) if is_detected else _manual_role(processes, index)
    if coordinator is not None:
        role = role._replace(coordinator=Address.parse(coordinator))
    if local_devices is not None:
        role = role._replace(local_devices=list(local_devices))
    if role.processes > 1:
        _join(role, listen, timeout, join_timeout)


def _join(role: Role, listen: str | None, timeout: float, join_timeout: float) -> None:
    if jax.distributed.is_initialized() or jax_internals.has_started():
        raise HostsError(
            "join_hosts must be called once, before a model is built or JAX computes anything."
        )
    coordinator = _resolve(role.coordinator, "coordinator")
    listening = _resolve(coordinator._replace(host=listen), "listen") if listen else None
    if role.rank == 0:
        check_free(listening or coordinator)
    own_host = _own_host(coordinator, listening)
    xla.prepare()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM

    def initialize() -> None:
        # JAX's own limits end the process without our message, so they are set later than ours.
        jax.distributed.initialize(
            str(coordinator),
            role.processes,
            role.rank,
            role.local_devices,
            cluster_detection_method="deactivate",  # it would ask clouds' metadata servers
            coordinator_bind_address=str(listening or coordinator),
            initialization_timeout=math.ceil(2 * join_timeout + 30),
            heartbeat_timeout_seconds=math.ceil(2 * timeout + 30),
        )

    if not _ends_within(join_timeout, initialize):
        heartbeat.exit_now(
            f"process {role.rank} gave up after {join_timeout:g} s, since not all "
            f"{role.processes} processes came to {role.coordinator}. Check that each was started "
            "with this coordinator and its own index, and can reach it."
        )
    heartbeat.start(role.rank, role.processes, coordinator, timeout)
    _connect_devices(role, own_host, timeout)


def _ends_within(seconds: float, work: Callable[[], None]) -> bool:
    """Run a call that nothing can interrupt on a thread, which is abandoned if it takes longer."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="probgraph-join", daemon=True).start()
    try:
        if not wait([outcome], seconds).done:
            return False
    except KeyboardInterrupt:  # an orderly exit would wait for the others
        heartbeat.exit_now("interrupted", heartbeat.INTERRUPTED)
    outcome.result()
    return True


def _connect_devices(role: Role, own_host: str, timeout: float) -> None:
    processes.require_same(
        **{"the release of probgraph": fingerprint(()), "the release of JAX": jax.__version__},
        processes=role.processes,
        timeout=float(timeout),
    )
    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        jax_internals.listen_for_cpu_collectives(own_host)
    # The first collective opens the connections, and gives up on a process that comes 30 s late,
    # as one might after a long compilation. So it is made now, while they are together.
    mesh = devices.mesh_of("all")
    devices.to_host(devices.to_devices(np.arange(mesh.size, dtype=np.int32), mesh, axis=0))


def _manual_role(processes: object, index: object) -> Role:
    if isinstance(processes, bool) or not isinstance(processes, Integral) or int(processes) < 1:
        raise ValueError(f"processes must be a whole number of at least 1, not {processes!r}.")
    count = int(processes)
    if isinstance(index, bool) or not isinstance(index, Integral) or not 0 <= int(index) < count:
        raise ValueError(f"index must be a whole number from 0 to {count - 1}, not {index!r}.")
    return Role(Address(LOOPBACK, PORT), count, int(index))


def slurm_role(variables: Mapping[str, str]) -> Role:
    """The role that `srun` gave this task. A step on one node stays on loopback."""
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
    return Role(Address(host, port), count, index, own)


def _resolve(address: Address, name: str) -> Address:
    """The address with a numeric host, IPv4 if it has one, so that it names just one socket."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ValueError(f"{name} has the unknown host {address.host!r}: {error}") from error
    return address._replace(host=str(min(found, key=lambda x: x[0] != socket.AF_INET)[4][0]))


def _own_host(coordinator: Address, listening: Address | None) -> str:
    """The address at which the others reach this process: the one that faces the coordinator."""
    if listening is not None and not ipaddress.ip_address(listening.host).is_unspecified:
        return listening.host
    with socket.socket(_family(coordinator), socket.SOCK_DGRAM) as probe:
        probe.connect(coordinator)  # which sends nothing, and only chooses a route
        return str(probe.getsockname()[0])


def check_free(address: Address) -> None:
    """Refuse a port that is in use, which gRPC would share with another run, or crash on."""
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
