import ctypes
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.running import lines, run, verdict


def test_the_others_errors_are_folded_under_the_crash(isolation):
    def program(rank):
        if rank == 2:
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))

    result = run(program, 6, isolation=isolation)
    (finding,) = result.findings
    assert verdict(result) == ("crash", "exception", [2])
    assert finding.message == "rank 2 raised ValueError: bad batch"
    assert lines(finding, 2) == ['raise ValueError("bad batch")']
    assert "ranks 0-1, 3-5  then got RuntimeError: Connection closed by peer\n" in finding.text
    assert "emulator" not in result.ranks[2].error.traceback


def test_a_crash_explains_a_key_that_it_would_have_set():
    def program(rank):
        store = dist.TCPStore("localhost", 1234, 2, rank == 0)
        store.set("key", str(1 / 0)) if rank else store.get("key")

    result = run(program)
    assert verdict(result) == ("crash", "exception", [1])
    assert len(result.findings) == 1


def test_an_exception_is_found_behind_the_barrier_of_its_clean_up():
    def program(rank):
        try:
            assert rank != 1, "no data"
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()

    result = run(program, 3)
    assert verdict(result) == ("crash", "exception", [1])
    assert "no data" in result.findings[0].message
    assert len(result.findings) == 1


def test_a_collective_in_a_handler_that_recovers_is_a_mismatch():
    def program(rank):
        try:
            dist.all_reduce(torch.ones(1) / (1 / rank))
        except ArithmeticError as error:
            if "zero" not in str(error):
                raise
            dist.barrier()

    assert verdict(run(program, 3)) == ("mismatch", "kind-mismatch", [0])


@pytest.mark.parametrize(
    ("end", "code", "error"),
    [
        (lambda: os._exit(3), "died", "Exit"),
        (lambda: os.abort(), "died", "SIGABRT"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died", "SIGKILL"),
        (lambda: sys.exit(2), "exception", "SystemExit"),
    ],
)
def test_a_sudden_end_is_reported_with_its_line(end, code, error, isolation):
    def program(rank):
        if rank == 1:
            end()
        dist.barrier()

    result = run(program, 3, isolation=isolation)
    assert verdict(result) == ("crash", code, [1])
    assert result.ranks[1].error.type == error
    assert "end()" in lines(result.findings[0], 1)


@pytest.mark.parametrize("end", [lambda: os._exit(0), sys.exit])
def test_exit_status_zero_counts_as_finished(end, isolation):
    assert run(lambda rank: end(), isolation=isolation).outcome == "ok"


def test_a_segfault_is_reported_with_its_stack():
    def program(rank):
        if rank == 1:
            ctypes.string_at(0)
        dist.barrier()

    result = run(program, isolation="process")
    assert verdict(result) == ("crash", "died", [1])
    assert result.ranks[1].error.type == "SIGSEGV"
    assert lines(result.findings[0], 1) == ["ctypes.string_at(0)"]


def test_a_rank_that_spins_is_reported_with_its_stack(isolation):
    def spin():
        while True:
            pass

    def program(rank):
        spin() if rank == 1 else dist.barrier()

    result = run(program, 3, isolation=isolation, wall_limit=1.5)
    assert verdict(result) == ("undecided", "wall-limit", [])
    assert "spin() if rank == 1 else dist.barrier()" in lines(result.findings[0], 1)
    assert result.ranks[1].status == "stuck"


def test_a_backend_that_is_not_emulated_is_refused_by_name():
    result = run(lambda rank: dist.init_process_group("xccl"), backend=None)
    assert verdict(result) == ("undecided", "unsupported", [])
    assert "the xccl backend" in result.findings[0].message


def test_control_characters_in_an_error_do_not_reach_the_terminal():
    def program(rank):
        time.sleep(rank)
        raise ValueError("\x1b[2J[s]")

    result = run(program, 1)
    assert "\x1b" not in str(result)
    assert "raised ValueError: \\x1b[2J[s]" in str(result)
    assert result.ranks[0].error.message == "\x1b[2J[s]"


@pytest.mark.parametrize("look", [lambda: time.sleep(0.001), lambda: threading.Event().wait(0.05)])
def test_sleeps_and_timed_waits_do_not_renew_the_wall_limit(look):
    def program(rank):
        for _ in itertools.count():
            sum(range(20_000))
            look()

    result = run(program, 1, wall_limit=1)
    assert (result.outcome, result.ranks[0].status) == ("undecided", "stuck")
    assert result.findings[0].code == "wall-limit"
