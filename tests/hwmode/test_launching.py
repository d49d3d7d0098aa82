"""The command as a process of its own: under torchrun, and ended from outside."""

import contextlib
import glob
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from hwmode.settings import LOOPBACK, LOOPBACK_INTERFACE
from tests.hwmode.namespaces import need_namespaces

MESSY = """
    import subprocess, time, torch.distributed as dist
    dist.init_process_group("gloo")
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    dist.barrier()
    print("connected")
    dist.barrier()
"""
FAILS_AT_FIRST = """
    import os
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": os._exit(1)
"""
STALL = "--fault=stall: {rank: 1, before: barrier, nth: 2}"
CRASH = "--fault=crash: {rank: 1, before: barrier, nth: 2}"
PARTITION = "--fault=partition: {rank: 1, before: barrier, nth: 2}"


class Sandbox:
    """Marks every process that it starts, and gives them a folder for temporary files."""

    def __init__(self, folder):
        self.mark, self.temporary = uuid.uuid4().hex, folder / "tmp"
        self.temporary.mkdir()

    def start(self, *words):
        variables = {
            "MARK": self.mark,
            "TMPDIR": str(self.temporary),
            "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [sys.executable, "-m", *map(str, words)], env=os.environ | variables, **pipes
        )

    def processes(self):
        found = psutil.process_iter(["environ", "cmdline"])
        return [it for it in found if (it.info["environ"] or {}).get("MARK") == self.mark]

    def leftovers(self, patience=0):
        until = time.monotonic() + patience
        while self.processes() and time.monotonic() < until:
            time.sleep(0.1)
        return [it.info["cmdline"] for it in self.processes()] + list(self.temporary.iterdir())


@pytest.fixture
def sandbox(tmp_path):
    yield (box := Sandbox(tmp_path))
    for process in box.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.mark.slow
def test_a_scenario_runs_under_two_torchrun_agents_as_two_nodes(sandbox, tmp_path):
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    (path := tmp_path / "nodes.yaml").write_text(
        "{cluster: {nodes: 2, gpus_per_node: 1}, steps: [all_reduce, all_reduce],"
        " faults: [node_loss: {node: 1, nth: 2}], expect: {outcome: crash, culprits: [1]}}"
    )
    agents = [
        sandbox.start(
            *("torch.distributed.run", "--nnodes=2", f"--node-rank={node}", "--log-dir=/dev/null"),
            *(f"--master-addr={LOOPBACK}", f"--master-port={port}"),
            *("-m", "dryrank", "run", "--hardware", path, "--json", tmp_path / "out.json"),
        )
        for node in range(2)
    ]
    reports = [agent.communicate(timeout=120)[1] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], reports
    assert ["crash: rank 1 died" in report for report in reports] == [True, False]
    assert json.loads((tmp_path / "out.json").read_text())["mode"] == "hardware"
    assert sandbox.leftovers() == []


def test_ctrl_c_shows_the_ranks_and_leaves_nothing(sandbox, script):
    process = sandbox.start("dryrank", "run", "--hardware", "-n2", STALL, script(MESSY))
    assert process.stdout.readline() == "connected\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=30)
    assert (process.returncode, sandbox.leftovers()) == (130, [])
    assert "rank 1  is stalled" in err
    assert "train.py:6   dist.barrier()" in err


@pytest.mark.slow
@pytest.mark.parametrize("number", range(70))
def test_a_run_leaves_nothing_however_it_ends(sandbox, script, number):
    options, ending, status = [
        ([CRASH], None, 1),
        ([STALL, "--deadline=1"], None, 1),
        ([STALL], signal.SIGINT, 130),
        ([STALL], signal.SIGTERM, 130),
        ([STALL], signal.SIGKILL, -signal.SIGKILL),
    ][number % 5]
    source = MESSY
    if number >= 50:
        source, options = FAILS_AT_FIRST + MESSY, [*options, "--max-restarts=1"]
    process = sandbox.start("dryrank", "run", "--hardware", "-n2", *options, script(source))
    if ending is not None:
        if number % 2:
            process.stdout.readline()
        else:  # while the workers are starting
            while len(sandbox.processes()) < 2:
                time.sleep(0.05)
            time.sleep(random.Random(number).uniform(0, 6))
        process.send_signal(ending)
    _, err = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in err) == (status, False)
    assert sandbox.leftovers(patience=60 * (ending == signal.SIGKILL)) == []


def namespaces_of(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(OSError):
            paths = [f"/proc/{process.pid}/ns/net", *glob.glob(f"/proc/{process.pid}/fd/*")]
            found |= {link for link in map(os.readlink, paths) if link.startswith("net:")}
    return found - {os.readlink("/proc/self/ns/net")}


@pytest.mark.slow
@pytest.mark.parametrize("number", range(30))
def test_a_run_in_namespaces_leaves_nothing_whatever_is_killed(sandbox, script, number):
    need_namespaces()
    victim, ending, status = [
        ("rank", signal.SIGKILL, 1),
        ("supervisor", signal.SIGKILL, 3),
        ("switch", signal.SIGKILL, 3),
        ("dryrank", signal.SIGKILL, -signal.SIGKILL),
        ("dryrank", signal.SIGINT, 130),
    ][number % 5]
    source = MESSY.replace('"connected"', "__import__('os').getpid()")
    options, interfaces = [PARTITION], socket.if_nameindex()
    if number >= 20:
        source, options = FAILS_AT_FIRST + source, [*options, "--max-restarts=1"]
    process = sandbox.start("dryrank", "run", "--hardware", "-n2", *options, script(source))
    if victim == "dryrank" and number % 2:  # while the workers are starting
        while len(sandbox.processes()) < 3:
            time.sleep(0.05)
        time.sleep(random.Random(number).uniform(0, 4))
        rank = None
    else:
        rank = psutil.Process(int(process.stdout.readline()))
    (switch,) = (it for it in sandbox.processes() if "hwmode.network" in it.info["cmdline"])
    assert len(made := namespaces_of([switch])) == 3
    victims = {"rank": rank, "supervisor": rank and rank.parent(), "switch": switch}
    victims.get(victim, process).send_signal(ending)
    _, err = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in err) == (status, False), err
    assert sandbox.leftovers(patience=60 * (status < 0)) == []
    assert made.isdisjoint(namespaces_of(psutil.process_iter()))
    assert socket.if_nameindex() == interfaces
