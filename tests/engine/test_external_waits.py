import glob
import os
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.running import run, values, verdict


@pytest.fixture
def real_sleeps(monkeypatch):
    """The engine's."""
    lengths, sleep = [], time.sleep
    monkeypatch.setattr(
        "emulator.engine.external_waits.sleep", lambda it: (lengths.append(it), sleep(it))
    )
    return lengths


@pytest.fixture
def later():
    """Does something from outside the job, a while after a rank has asked for it."""
    ask, done = os.pipe(), []

    def schedule(action):
        def wait():
            os.read(ask[0], 1)
            time.sleep(0.3)
            action()

        done.append(threading.Thread(target=wait))
        done[0].start()
        return lambda: os.write(ask[1], b".")

    yield schedule
    os.close(ask[1])
    done[0].join()
    os.close(ask[0])


def can_open(path):
    try:
        open(path).close()
    except FileNotFoundError:
        return False
    return True


LOOKS = {
    "exists": os.path.exists,
    "pathlib": lambda path: path.is_file(),
    "access": lambda path: os.access(path, os.R_OK),
    "open": can_open,
    "glob": lambda path: glob.glob(f"{path.parent}/*"),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_a_file_from_outside_comes_in_time(look, later, tmp_path):
    ask = later((path := tmp_path / "staged").touch)

    def program(rank):
        ask()
        for _ in range(100):
            if look(path):
                return dist.barrier()
            time.sleep(0.1)
        raise TimeoutError

    assert values(program) == [None, None]


def test_a_port_that_opens_late_comes_in_time(later):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        ask, address = later(server.listen), server.getsockname()

        def program(rank):
            ask()
            for _ in range(100):
                try:
                    return socket.create_connection(address).close()
                except ConnectionRefusedError:
                    time.sleep(0.1)
            raise TimeoutError

        assert values(program, 1) == [None]


def test_one_long_sleep_gives_a_child_its_time_and_no_more(tmp_path, isolation, real_sleeps):
    def program(rank):
        if rank == 0:
            subprocess.Popen(["sh", "-c", 'sleep 0.3; touch "$0"', tmp_path / "ready"])
            time.sleep(600)
            assert (tmp_path / "ready").exists()
        dist.barrier()

    assert values(program, isolation=isolation, outside_wait=60) == [None, None]
    assert 0 < sum(real_sleeps) < 60


@pytest.mark.parametrize(
    "start", [lambda it: os.system(it), lambda it: subprocess.run(it, shell=True)]
)
def test_what_a_shell_has_left_in_the_background_counts_as_a_child(start, tmp_path, isolation):
    def program(rank):
        start(f"(sleep 0.3; touch {tmp_path}/ready) &")
        time.sleep(60)
        return (tmp_path / "ready").exists()

    assert values(program, 1, isolation=isolation) == [True]


def test_a_child_that_is_at_work_may_be_polled_past_the_allowance():
    work = "import time\nwhile time.process_time() < 0.8: pass"

    def program(rank):
        child = subprocess.Popen([sys.executable, "-c", work])
        while rank and child.poll() is None:
            time.sleep(0.05)
        dist.barrier()
        child.wait()

    assert values(program, timeout=60, outside_wait=0.3) == [None, None]


def test_other_sleeps_are_free(tmp_path, real_sleeps):
    def program(rank):
        os.path.exists(tmp_path / "checkpoint")
        dist.all_reduce(torch.ones(1))
        subprocess.run(["true"], check=True)
        time.sleep(100)
        if rank:
            time.sleep(300)
            (tmp_path / "ready").touch()
        while not (tmp_path / "ready").exists():
            time.sleep(1)

    assert values(program) == [None, None]
    assert real_sleeps == []


def test_a_verdict_says_what_was_assumed_and_how_to_wait_longer(tmp_path, real_sleeps):
    def program(rank, waits_for):
        for _ in range(waits_for * rank):
            os.path.exists(tmp_path / "never")
            time.sleep(1)
        dist.barrier()

    result = run(program, 3, args=(100,), timeout=60, outside_wait=0.2)
    assert verdict(result) == ("timeout", "slow-rank", [1, 2])
    (notice,) = result.notices
    assert all(it in notice for it in ("never' was missing", "0.2 s", "--outside-wait"))
    assert sum(real_sleeps) < 0.25  # for both ranks together
    assert run(program, args=(10,), outside_wait=0.1).notices == []
