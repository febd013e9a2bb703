"""`join_hosts`: starting JAX's distributed runtime, with nothing left to its detection."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from numbers import Real

import jax
import numpy as np

from probgraph.core.runtime import addresses, devices, heartbeat, jax_internals, processes, xla
from probgraph.core.runtime.addresses import Address, Place
from probgraph.core.runtime.fingerprint import fingerprint
from probgraph.core.runtime.processes import HostsError

_LEAST_TIMEOUT, _MOST_TIMEOUT = 1, 3000  # JAX's coordinator gives up on arrivals after an hour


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
        if not (isinstance(seconds, Real) and _LEAST_TIMEOUT <= seconds <= _MOST_TIMEOUT):
            raise ValueError(
                f"{name} must be from {_LEAST_TIMEOUT} to {_MOST_TIMEOUT} seconds, not {seconds!r}."
            )
    is_detected = processes is None and index is None
    place = addresses.under_slurm(os.environ) if is_detected else addresses.given(processes, index)
    if coordinator is not None:
        place = place._replace(coordinator=Address.parse(coordinator))
    if local_devices is not None:
        place = place._replace(local_devices=list(local_devices))
    if place.processes > 1:
        _join(place, listen, timeout, join_timeout)


def _join(place: Place, listen: str | None, timeout: float, join_timeout: float) -> None:
    if jax.distributed.is_initialized() or jax_internals.has_started():
        raise HostsError(
            "join_hosts must be called once, before a model is built or JAX computes anything."
        )
    coordinator = addresses.resolved(place.coordinator, "coordinator")
    listening = addresses.resolved(coordinator._replace(host=listen), "listen") if listen else None
    if place.rank == 0:
        addresses.check_free(listening or coordinator)
    own_host = addresses.own_host(coordinator, listening)
    xla.prepare()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM

    def initialize() -> None:
        # JAX's own limits end the process without a word of ours, so they are only a backstop.
        jax.distributed.initialize(
            str(coordinator),
            place.processes,
            place.rank,
            place.local_devices,
            cluster_detection_method="deactivate",  # it would ask clouds' metadata servers
            coordinator_bind_address=str(listening or coordinator),
            initialization_timeout=math.ceil(2 * join_timeout + 30),
            heartbeat_timeout_seconds=math.ceil(2 * timeout + 30),
        )

    if not _ends_within(join_timeout, initialize):
        heartbeat.end(
            f"process {place.rank} gave up after {join_timeout:g} s, since not all "
            f"{place.processes} processes came to {place.coordinator}. Check that each was started "
            "with this coordinator and its own index, and can reach it."
        )
    heartbeat.begin(place.rank, place.processes, coordinator, timeout)
    _connect_devices(place, own_host, timeout)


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
        heartbeat.end("interrupted", heartbeat.INTERRUPTED)
    outcome.result()
    return True


def _connect_devices(place: Place, own_host: str, timeout: float) -> None:
    processes.require_same(
        **{"the release of probgraph": fingerprint(()), "the release of JAX": jax.__version__},
        processes=place.processes,
        timeout=float(timeout),
    )
    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        jax_internals.listen_for_cpu_collectives(own_host)
    # The first collective opens the connections, and gives up on a process that comes 30 s late,
    # as one might after a long compilation. So it is made now, while they are together.
    mesh = devices.mesh_of("all")
    devices.to_host(devices.placed(np.arange(mesh.size, dtype=np.int32), mesh, axis=0))
