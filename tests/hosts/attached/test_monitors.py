"""Helpers and threads that watch their rank, as those of libraries for fault tolerance do."""

import multiprocessing
import os
import queue
import threading
import time
from datetime import timedelta

import psutil
import torch.distributed as dist

from emulator.runtime.children.descendants import is_running
from tests.hosts.attached.test_helper import PORT, connect, on_processes
from tests.running import error_of, verdict

FORK = multiprocessing.get_context("fork")


def start(target, *args):
    FORK.Process(target=target, args=args, daemon=True).start()


def as_a_daemon(target):
    """Leaves the session, and has no parent that is alive."""

    def detach():
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                target()

    (starter := FORK.Process(target=detach)).start()
    starter.join()


def test_a_subclass_of_a_store_makes_a_helper():
    def program(rank):
        class OwnStore(dist.TCPStore):
            def __init__(self):
                super().__init__("127.0.0.1", PORT)

        store = connect(is_master=True)
        start(lambda: OwnStore().set("key", "value"))
        return store.get("key")

    result = on_processes(program, 1)
    assert (result.outcome, result.values) == ("ok", [b"value"]), str(result)


def test_a_helpers_store_of_a_class_from_before_the_run_is_refused(tmp_path):
    class EarlyStore(dist.FileStore):
        pass

    def program(rank):
        (helper := FORK.Process(target=EarlyStore, args=[str(tmp_path / "store")])).start()
        helper.join()

    result = on_processes(program, 1)
    assert verdict(result) == ("undecided", "unsupported", [])
    assert "EarlyStore" in result.findings[0].message


def test_a_daemon_gets_time_to_open_its_store():
    def monitor():
        time.sleep(0.3)
        connect().set("key", "value")

    def program(rank):
        store = connect(is_master=True)
        as_a_daemon(monitor)
        return store.get("key")

    result = on_processes(program, 1)
    assert (result.outcome, result.values) == ("ok", [b"value"]), str(result)


def test_a_daemon_that_a_rank_has_forked_ends_with_the_run():
    def program(rank):
        own, other = FORK.Pipe()
        as_a_daemon(lambda: (other.send(os.getpid()), time.sleep(60)))
        return own.recv()

    (pid,) = on_processes(program, 1).values
    assert not (psutil.pid_exists(pid) and is_running(psutil.Process(pid)))


def test_a_monitor_reads_its_ranks_heartbeats_in_virtual_time_and_on_one_clock():
    def monitor(beats):
        store, last = connect(), None
        store.set("ready", "")
        threading.Thread(target=time.sleep, args=[10_000], daemon=True).start()
        try:
            while True:
                last = beats.get(timeout=100)
        except queue.Empty:
            store.set("silence", str(time.monotonic() - last))

    def program(rank):
        time.sleep(1000)
        store, beats = connect(is_master=True), FORK.Queue()
        start(monitor, beats)
        store.wait(["ready"])
        for _ in range(10):
            time.sleep(60)
            beats.put(time.monotonic())
        store.wait(["silence"], timedelta(seconds=111))
        return float(store.get("silence"))

    result = on_processes(program, 1)
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    assert 100 <= result.values[0] <= 111


def test_a_helper_reaches_a_store_while_its_rank_is_frozen():
    def monitor():
        store = connect()
        store.set("ready", "")
        time.sleep(20)
        store.add("alive", 1)

    def program(rank):
        store = connect(is_master=rank == 0)
        if rank == 0:
            return store.get("alive")
        start(monitor)
        store.wait(["ready"])
        return time.sleep(30)

    result = on_processes(program, faults=[{"stall": {"rank": 1, "at": "10s", "for": "100s"}}])
    assert (result.outcome, result.values) == ("ok", [b"1", None]), str(result)


def watch_for_a_key(store):
    while True:
        error_of(lambda: store.wait(["key"], timedelta(seconds=1)))


def test_a_thread_that_watches_for_a_key_gets_no_warning():
    def program(rank):
        threading.Thread(target=watch_for_a_key, args=[dist.HashStore()], daemon=True).start()
        time.sleep(5)

    result = on_processes(program, 1)
    assert (result.outcome, result.findings) == ("ok", []), str(result)


def test_a_rank_that_polls_beside_a_heartbeat_ends_at_the_wall_limit():
    def beat(store):
        while True:
            store.add("beats", 1)
            time.sleep(0.05)

    def program(rank):
        threading.Thread(target=beat, args=[dist.HashStore()], daemon=True).start()
        while True:
            time.sleep(0.005)

    assert verdict(on_processes(program, 1, wall_limit=1))[:2] == ("undecided", "wall-limit")


def test_the_thread_of_a_helper_may_lose_its_store_after_its_rank_has_ended():
    def monitor():
        store = connect()
        store.set("ready", "")
        threading.Thread(target=store.get, args=["key"]).start()
        time.sleep(10)

    def program(rank):
        store = connect(is_master=True)
        as_a_daemon(monitor)
        store.wait(["ready"])

    result = on_processes(program, 1)
    assert (result.outcome, result.findings) == ("ok", []), str(result)
