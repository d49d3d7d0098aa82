"""Network faults on real Gloo, with the ranks in network namespaces."""

import os
import socket
import stat
import subprocess
import sys
import textwrap
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dryrank
from hwmode.launch import coordinator
from hwmode.launch.worker_pool import keep_worker_pool, launch_options
from tests.backends.test_gloo_across_a_cut import CASES, STORE_CASES, scenario_of, store_program
from tests.hwmode.namespaces import need_namespaces
from tests.running import reduce_five_times, run, statuses, verdict

READY = Path(__file__).parents[2] / "scenarios"
REAL = {"hardware": True, "deadline": 60}
PARTITION = "partition: {rank: 1, before: all_reduce, nth: 3}"


@pytest.fixture(scope="module", autouse=True)
def worker_pool():
    with keep_worker_pool(2) as kept:
        yield kept


@pytest.fixture
def namespaces():
    need_namespaces()


def test_a_partition_is_silent_and_is_diagnosed(namespaces):
    result = run(reduce_five_times, faults=[PARTITION], timeout=1, **REAL)
    assert verdict(result) == ("hang", "link-down", [0, 1])
    assert all("Timed out waiting 1000ms" in rank.error.message for rank in result.ranks)
    assert [rank.stderr.count("hostname") for rank in result.ranks] == [0, 0]


def timed(size):
    def program(rank):
        dist.barrier()
        began = time.monotonic()
        (dist.recv if rank else dist.send)(torch.zeros(size, dtype=torch.uint8), 1 - rank)
        return time.monotonic() - began

    return program


@pytest.mark.parametrize(
    ("fault", "size", "least"),
    [
        # TCP's own retransmissions would come 1.4 s and 3 s after the first try.
        ("partition: {rank: 1, before: recv, for: 1500ms}", 1, 1.5),
        ("flap: {rank: 1, before: recv, down: 600ms, up: 200ms}", 1, 0.6),
        ("cut: {node: 1, before: recv, for: 500ms}", 1, 0.5),
        ("delay: {rank: 1, before: recv, by: 300ms}", 1, 0.6),  # readiness, and then the data
        ("throttle: {node: 1, before: recv, to: 16Mbps}", 1_000_000, 0.5),
    ],
    ids=lambda value: str(value).partition(":")[0],
)
def test_a_message_takes_as_long_as_the_fault_says(namespaces, fault, size, least):
    result = run(timed(size), nodes=2, faults=[fault], timeout=20, **REAL)
    assert result.passed
    assert least <= result.values[1] < least + 1.2


def test_ranks_reach_each_others_stores_by_any_name_and_nothing_else(namespaces):
    def program(rank, outside):
        store = dist.TCPStore("localhost", 29617, 2, rank == 1, timedelta(seconds=20))
        store.set(str(rank), os.readlink("/proc/self/ns/net"))
        both = store.get("0"), store.get("1")
        dist.barrier()
        with socket.socket() as probe:
            is_refused = probe.connect_ex(outside) != 0
        return len(set(both)), is_refused, sorted(name for _, name in socket.if_nameindex())

    with socket.create_server(("127.0.0.1", 0)) as server:
        outside = server.getsockname()
        fault = "cut: {node: 1, after: barrier, for: 1ms}"
        result = run(lambda rank: program(rank, outside), nodes=2, faults=[fault], **REAL)
    assert [value[:2] for value in result.values] == [(2, True)] * 2
    assert {"rail0", "socket0"} < set(result.values[0][2])


def test_a_partition_outlasts_a_restart_and_spares_the_launchers_store(namespaces, script):
    name = script("""
        import datetime, os, torch.distributed as dist
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        store = dist.PrefixStore(attempt, next(dist.rendezvous("env://"))[0])
        store.set(f"here {rank}", "")
        store.wait(["here 0", "here 1"])
        limit = datetime.timedelta(seconds=0.2 if int(attempt) else 1)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
        dist.barrier()
    """)
    result = run(name, max_restarts=1, faults=["partition: {rank: 0, before: barrier}"], **REAL)
    assert (result.restarts, verdict(result)[:2]) == (1, ("hang", "link-down"))
    assert any(rank.error and "connectFullMesh" in rank.error.message for rank in result.ranks)


AS_A_USER = """
    import ctypes, os, socket, sys, tempfile
    from hwmode.network import namespaces
    if os.getuid() == 0:
        os.setgroups([]), os.setgid(4242), os.setuid(4242)
        ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as after a login
    before, (reading, writing) = (os.getuid(), os.getgid()), os.pipe()
    if (holder := os.fork()) == 0:
        namespaces.leave_the_hosts_network()
        host = namespaces.Host(0)
        os.write(writing, b"%d" % host.namespace.fd)
        sys.stdin.read()
        os._exit(0)
    os.close(writing)
    namespaces.Namespace(holder, int(os.read(reading, 9))).enter_as_a_rank()
    with tempfile.NamedTemporaryFile(dir="/tmp") as file:
        os.chmod(file.name, 0o400)
        print((os.getuid(), os.getgid()) == before, os.stat(file.name).st_uid == before[0])
        print(os.access(file.name, os.W_OK, effective_ids=True), socket.if_nametoindex("rail0") > 0)
"""


def test_an_ordinary_user_keeps_their_ids_and_gains_no_access(namespaces):
    if not Path("/dev/net/tun").stat().st_mode & stat.S_IWOTH:
        pytest.skip("only root may open /dev/net/tun here")
    command = [sys.executable, "-uc", textwrap.dedent(AS_A_USER)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline() for _ in range(2)]
    assert lines == [b"True True\n", b"False True\n"]


def test_where_no_namespace_can_be_made_the_skip_gives_the_systems_reason(namespaces, monkeypatch):
    def use_up_namespaces():
        from hwmode.network.namespaces import _CLONE_NEWUSER, _call

        _call("unshare", _CLONE_NEWUSER)  # the limit below is that of this new user namespace
        Path("/proc/sys/user/max_net_namespaces").write_text("0")

    options = launch_options({}) | {"preexec_fn": use_up_namespaces}
    monkeypatch.setattr(coordinator, "launch_options", lambda variables: options)
    with pytest.raises(dryrank.MachineError, match=r"which cannot be made here \(unshare: \w"):
        run(reduce_five_times, faults=[PARTITION], **REAL)


@pytest.mark.parametrize("where", ["darwin", "torchrun"])
def test_elsewhere_a_network_fault_is_skipped(command, monkeypatch, where):
    from hwmode.network import run_network

    monkeypatch.setattr(run_network, "sys", type("sys", (), {"platform": where}))
    reason = "which only Linux has"
    if where == "torchrun":
        run_network.sys.platform, reason = "linux", "under your own torchrun"
        monkeypatch.setattr(run_network, "torchrun_rank", lambda: 0)
    status, _, err = command("run", "--hardware", READY / "network/dead_cable.yaml")
    assert (status, err.startswith("dryrank: skipped: "), reason in err) == (3, True, True)


def test_a_cut_well_before_a_call_excuses_no_difference(namespaces, command, script):
    program = """
        import os, time, torch, torch.distributed as dist
        def main(rank):
            time.sleep(0.8)
            is_real = "GLOO_DEVICE_TRANSPORT" in os.environ
            dist.all_reduce(torch.ones(0 if is_real else 1))  # an empty tensor needs no link
    """
    script(program, "jobs.py")
    keys = "world: 2, backend: gloo, timeout: 1s, entry: 'jobs:main'"
    path = script(f"{{{keys}, faults: [partition: {{rank: 1, at: 400ms}}]}}", "job.yaml")
    status, out, _ = command("compare", path)
    assert (status, "packets-in-flight" in out) == (1, False)


def test_a_partition_that_stops_nothing_for_real_is_no_race(namespaces, command, script):
    program = """
        import os, torch, torch.distributed as dist
        def main(rank):
            is_real = "GLOO_DEVICE_TRANSPORT" in os.environ
            for _ in range(5):
                dist.all_reduce(torch.ones(0 if is_real else 1))
    """
    script(program, "jobs.py")
    keys = "world: 2, backend: gloo, timeout: 1s, entry: 'jobs:main'"
    status, out, _ = command("compare", script(f"{{{keys}, faults: [{PARTITION}]}}", "job.yaml"))
    assert (status, "packets-in-flight" in out) == (1, False)


def test_a_harmless_delay_does_not_take_the_blame_for_a_stall(namespaces):
    faults = ["delay: {rank: 0, by: 1ms}", "stall: {rank: 1, during: all_reduce, nth: 3}"]
    result = run(reduce_five_times, faults=faults, timeout=1, **REAL)
    assert verdict(result) == ("hang", "stalled", [1])


def test_a_program_that_names_its_interface_still_gets_the_runs_network(namespaces):
    def program(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", timeout=timedelta(seconds=5))
        reduce_five_times(rank)

    fault = "partition: {rank: 1, before: all_reduce, for: 100ms}"
    assert dryrank.run(program, 2, faults=[fault], **REAL).outcome == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(f"network/{name}" for name in ("congested_link", "dead_cable", "dead_nic")),
        *(f"network/{name}" for name in ("flapping_link", "one_way_firewall", "spine_outage")),
        "recovery/partition_heals",
    ],
)
def test_the_ready_scenarios_agree(namespaces, command, name):
    status, out, _ = command("compare", "--backend=gloo", READY / f"{name}.yaml")
    assert status == 0, out


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_real_gloo_meets_a_cut_as_the_emulator_does(namespaces, command, script, name):
    status, out, _ = command("compare", script(scenario_of(name), "cut.yaml"))
    assert status == 0, out


@pytest.mark.slow
@pytest.mark.parametrize(("call", "lasts", "status"), STORE_CASES)
def test_a_real_store_meets_a_cut_as_the_emulator_does(namespaces, call, lasts, status):
    fault = f"partition: {{rank: 1, after: store_check, for: {lasts}}}"
    program = store_program(call)
    result = dryrank.run(program, 2, faults=[fault], hardware=True, deadline=6)
    assert statuses(result) == ["finished", status]
