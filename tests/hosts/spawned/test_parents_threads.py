"""Under `pytest --dryrank`, a test's own threads use torch.distributed, and may outlive a run."""

import subprocess
import sys

SUITE = """
import queue, threading, time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import multi_threaded_pg


def alone(backend, path):
    dist.init_process_group(backend, init_method=f"file://{path}", rank=0, world_size=1)
    dist.destroy_process_group()


def test_a_thread_begins_the_run(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(alone, "ucc", tmp_path / "store").result()


def test_time_passes_while_the_test_joins_the_thread_that_begins_the_run():
    def wait_in_vain():
        with pytest.raises(dist.DistStoreError):
            dist.HashStore().wait(["key"], timedelta(minutes=10))

    thread = threading.Thread(target=wait_in_vain)
    thread.start()
    thread.join(3600)
    assert not thread.is_alive()


def test_torchs_threaded_backend_runs_on_gpus_and_in_virtual_time():
    def member(rank):
        dist.init_process_group("threaded", rank=rank, world_size=2, store=store)
        time.sleep(3600 * rank)
        dist.all_reduce(total := torch.tensor(rank + 1, device="cuda"))
        dist.destroy_process_group()
        return total.item(), total.is_cuda

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(member, range(2))) == [(3, True)] * 2
    multi_threaded_pg._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    alone("gloo", tmp_path_factory.mktemp("echo") / "store")
    questions, answers = queue.Queue(), queue.Queue()

    def serve():
        while True:
            answers.put(questions.get())
            time.sleep(0.01)

    threading.Thread(target=serve, daemon=True).start()
    return lambda question: questions.put(question) or answers.get(timeout=30)


@pytest.mark.parametrize("question", range(3))
def test_a_fixtures_thread_outlives_the_run(echo, question):
    assert echo(question) == question
"""


def test_a_tests_threads_take_turns_and_go_on_afterwards(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--dryrank",
        "--dryrank-gpus=1",
        "-Werror::pytest.PytestWarning",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "6 passed" in done.stdout, done.stdout
    assert done.returncode == 0, done.stdout
