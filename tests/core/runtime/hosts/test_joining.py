import signal
import socket
import sys
import time

import pytest

import probgraph as pg
from probgraph.core.runtime import hosts
from tests.crowd import free_port

TIMEOUT = 8

JOIN = """
import sys, time
import numpy as np
import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import devices, processes

index, port, timeout = map(int, sys.argv[1:])
pg.join_hosts(processes=2, index=index, coordinator=f"localhost:{port}", timeout=timeout)
"""

# The one that is named goes its own way, and the other waits for it in a collective.
STUCK = """
import jax
mesh = devices.mesh_of("all")
total, numbers = jax.jit(lambda x: x.sum()), devices.to_devices(np.ones(2, "f4"), mesh, 0)
print("ready", total(numbers))
if index == {}:
    {}
print("summed", total(numbers))
"""


def pair(start, program, timeout=TIMEOUT):
    port = free_port()
    return [start(index, "-c", JOIN + program, index, port, timeout) for index in (0, 1)]


def slurm(nodes, **others):
    usual = {"NTASKS": 4, "PROCID": 3, "LOCALID": 1, "JOB_ID": 4097, "STEP_NODELIST": nodes}
    return {f"SLURM_{name}": str(x) for name, x in (usual | others).items()}


@pytest.mark.parametrize(
    ("nodes", "host"),
    [
        ("gpu07", "127.0.0.1"),
        ("gpu07,gpu09", "gpu07"),
        ("gpu[07-09,12],cpu3", "gpu07"),
        ("rack[1,4]-node[03-04]-ib", "rack1-node03-ib"),
    ],
)
def test_slurm_names_the_first_node_unless_it_is_the_only_one(nodes, host):
    assert hosts.slurm_role(slurm(nodes))[:3] == ((host, 61441), 4, 3)


def test_slurm_tasks_that_share_a_node_take_a_gpu_each():
    def taken(**others):
        return hosts.slurm_role(slurm("n[1-4]", **others)).local_devices

    assert taken(STEP_NUM_NODES=2) == [1]
    assert taken(STEP_NUM_NODES=4) is None
    assert taken(STEP_NUM_NODES=2, GPUS_PER_TASK=1) is None


@pytest.mark.parametrize("text", ["node1:80", "[::1]:29400", "127.0.0.1:65535"])
def test_an_address_is_read_as_it_is_written(text):
    assert str(hosts.Address.parse(text)) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processes": 2}, "index must be a whole number from 0 to 1, not None"),
        ({"processes": 2, "index": 2}, "index must be a whole number from 0 to 1, not 2"),
        ({"index": 0}, "processes must be a whole number"),
        ({"processes": 1, "index": 0, "coordinator": "localhost:99999"}, "coordinator must be"),
        ({"processes": 1, "index": 0, "timeout": float("nan")}, "timeout must be from 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pg.join_hosts(**options)


def test_joining_needs_slurm_or_an_index_and_must_come_first(monkeypatch):
    monkeypatch.delenv("SLURM_NTASKS", raising=False)
    with pytest.raises(pg.HostsError, match="SLURM_NTASKS is not set"):
        pg.join_hosts()
    pg.function([], pg.constant(1.0))()
    pg.join_hosts(processes=1, index=0)
    assert pg.is_leader()
    with pytest.raises(pg.HostsError, match="before a model is built"):
        pg.join_hosts(processes=2, index=0, coordinator=f"127.0.0.1:{free_port()}")


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=sys.platform != "win32") as other:
        address = hosts.Address(*other.getsockname())
        with pytest.raises(pg.HostsError, match=f"cannot listen on {address}"):
            hosts.check_free(address)


@pytest.mark.slow
def test_joining_times_out_if_a_process_is_missing(start):
    program = "import probgraph as pg; pg.join_hosts(processes=2, index={}, coordinator='{}', "
    with socket.socket() as reserved:  # nothing listens here, and nothing else can
        reserved.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{x}" for x in (free_port(), reserved.getsockname()[1])]
        alone = [
            start(index, "-c", program.format(index, address) + "join_timeout=1)")
            for index, address in enumerate(addresses)
        ]
        for member, address in zip(alone, addresses):
            assert member.status() == 1
            assert f"after 1 s, since not all 2 processes came to {address}" in member.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "sent", "status", "reason"),
    [
        (0, "SIGKILL", None, "has died or cannot be reached"),
        (1, "SIGSTOP", 1, "has died or cannot be reached"),  # its sockets stay open
        (1, "SIGINT", 130, "was interrupted"),
        pytest.param(0, "SIGSTOP", 1, "has died or cannot be reached", marks=pytest.mark.long),
        pytest.param(1, "SIGTERM", 1, "has died or cannot be reached", marks=pytest.mark.long),
    ],
)
def test_a_signal_to_one_stops_the_other_in_a_collective(start, victim, sent, status, reason):
    members = pair(start, STUCK.format(victim, "time.sleep(600)"))
    other = members[1 - victim]
    for member in members:
        member.wait_for("ready 2.0")
    time.sleep(0.3)
    members[victim].process.send_signal(getattr(signal, sent))
    assert other.status(within=4 * TIMEOUT) != 0  # JAX's own limit is 46 s
    assert status in (None, other.status())
    other_ended = time.monotonic()
    while f"process {1 - victim} stops, because process {victim} {reason}" not in other.output:
        assert time.monotonic() < other_ended + TIMEOUT, other.output
        time.sleep(0.05)
    assert "Traceback" not in other.output


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, pytest.param(1, marks=pytest.mark.long)])
def test_an_error_in_one_stops_the_other_without_waiting_for_the_timeout(start, culprit):
    members = pair(start, STUCK.format(culprit, "raise KeyError('colour')"), timeout=3000)
    assert [member.status() for member in members] == [1, 1]
    assert "Traceback" in members[culprit].output
    assert f"process {culprit} failed (KeyError: 'colour')" in members[1 - culprit].output


DIFFERENCES = """
from probgraph.inference.run import open_run

def model(scale=1.0, y=(1.0, 2.0)):
    m = pg.Model()
    m.observe("y", dist.Normal(m.latent("mu", dist.Normal(0, scale)), 1), y)
    return m

def attempt(m, path=None, **fixed):
    try:
        with open_run(path, m, None, sampler="nuts", **fixed) as (seed, _):
            print("seed", seed)
    except (pg.HostsError, pg.CheckpointError) as error:
        print(error)

attempt(model())
attempt(model(), "fresh.npz")
attempt(model(y=(1.0, 2.0 + index)))
attempt(model(scale=1.0 + index))
attempt(model(), chains=4 + index)
if pg.is_leader():
    open("bad.npz", "w").write("not a zip")
attempt(model(), "bad.npz")

processes._PIECE_BYTES = 64
sent = {"a": np.asfortranarray(np.arange(24.0).reshape(4, 6)), "b": np.zeros(0, bool)}
got = processes.broadcast_arrays(sent if pg.is_leader() else {})
np.testing.assert_equal(got, sent)
assert got["a"].flags.f_contiguous
with pg.this_host_alone():
    assert pg.is_leader() and devices.mesh_of("all").size == 1
print("shared", devices.mesh_of("all").size)
if pg.is_leader():
    attempt(model())
    raise SystemExit
"""


@pytest.mark.slow
def test_processes_with_different_work_are_refused(start):
    leader, worker = pair(start, DIFFERENCES, timeout=60)
    assert 0 not in [leader.status(), worker.status()]
    for member in leader, worker:
        for text in [
            "other data: the values of the observed 'y'",
            "the density of the latent 'mu' is not the same",
            "chains is 4 in process 0, and 5 in process 1",
            "host0/bad.npz is damaged",
            "shared 2",
            "process 0 waits for their settings, and process 1 for the end of the program",
        ]:
            assert text in member.output
    seeds = [[x for x in m.output.splitlines() if x.startswith("seed")] for m in (leader, worker)]
    assert seeds[0] == seeds[1]
    assert len(set(seeds[0])) == 2
    assert not list(worker.folder.iterdir())
