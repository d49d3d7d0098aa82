"""Thread ranks run the engine themselves between their turns."""

import os
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dryrank
from emulator.engine.engine import Engine
from emulator.hosts.thread.host import ThreadHost
from tests.running import run, verdict


@pytest.mark.skipif(sys.gettrace() is not None, reason="traced ranks never run the engine")
def test_a_rank_that_blocks_wakes_the_next_one_itself():
    def program(rank):
        for _ in range(50):
            dist.all_reduce(torch.ones(1))
            time.sleep(1)

    def resume(host, reply):
        resumed_by.append(threading.current_thread())
        real(host, reply)

    resumed_by, real = [], ThreadHost.resume
    with mock.patch.object(ThreadHost, "resume", resume):
        assert run(program, 4, isolation="thread").outcome == "ok"
    # On a busy machine a few turns are late, and the main thread takes those over.
    assert resumed_by.count(threading.main_thread()) < len(resumed_by) / 4


def test_a_rank_does_not_inherit_the_state_of_another_ranks_thread():
    def program(rank):
        return signal.SIGUSR1 in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    assert dryrank.run(program, 4, isolation="thread").values == [False] * 4


def test_a_rank_that_flushes_denormals_does_not_change_a_reduction():
    def program(rank):
        denormal = torch.ones(1, dtype=torch.int32).view(torch.float32)
        torch.set_flush_denormal(True)
        dist.all_reduce(denormal)
        return denormal.view(torch.int32).item()

    assert run(program, 3, isolation="thread").values == [3] * 3


@pytest.mark.parametrize("watch", [sys.settrace, sys.setprofile])
def test_a_ranks_debugger_or_profiler_does_not_see_the_engine(watch):
    def program(rank):
        modules = set()
        watch(lambda frame, event, argument: modules.add(frame.f_globals.get("__name__")))
        for _ in range(5):
            dist.barrier()
        watch(None)
        return Engine.__module__ in modules

    assert run(program, 2, isolation="thread").values == [False] * 2


def test_a_runaway_recursion_fails_in_the_program():
    def program(rank):
        dist.barrier()
        program(rank)

    result = run(program, 2, isolation="thread")
    assert verdict(result)[:2] == ("crash", "exception")
    assert result.ranks[0].error.type == "RecursionError"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of a fork beside threads
def test_a_fork_of_a_rank_starts_no_other_rank(tmp_path):
    def program(rank):
        with (tmp_path / "starts").open("a") as starts:
            starts.write(str(rank))
        if rank == 0:
            if (pid := os.fork()) == 0:
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0

    assert dryrank.run(program, 2, isolation="thread").outcome == "ok"
    assert (tmp_path / "starts").read_text() == "01"


def test_an_interruption_shows_what_the_other_ranks_wait_in():
    def program(rank):
        dist.barrier()
        if rank == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                pass
        dist.all_reduce(torch.ones(1))

    with pytest.raises(KeyboardInterrupt, match=r"ranks 0-1 +wait in all_reduce"):
        run(program, 3, isolation="thread")
