"""What a watchdog makes another thread run, through Python's C API."""

import ctypes
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.running import run


class Restart(BaseException):
    pass


def raise_in(thread, kind=Restart):
    exception = ctypes.py_object(kind) if kind else None
    return ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), exception)


def seconds_until_restart(block):
    began = time.monotonic()
    try:
        block()
    except Restart:
        return round(time.monotonic() - began)
    return None


def test_an_exception_from_a_watchdog_comes_when_the_collective_returns():
    def program(rank):
        if rank == 1:
            time.sleep(10)
        else:
            threading.Timer(1, raise_in, [threading.current_thread()]).start()
        seconds = seconds_until_restart(dist.barrier)
        dist.barrier()
        return seconds

    result = run(program, 2, isolation="process")
    assert (result.outcome, result.values) == ("ok", [10, None]), str(result)


@pytest.mark.parametrize(("is_taken_back", "expected"), [(False, 5), (True, None)])
def test_an_exception_for_a_sleeping_thread_comes_after_its_sleep(is_taken_back, expected):
    def program(rank):
        seen = []
        thread = threading.Thread(
            target=lambda: seen.append(seconds_until_restart(lambda: time.sleep(5)))
        )
        thread.start()
        time.sleep(1)
        assert raise_in(thread) == 1
        if is_taken_back:
            raise_in(thread, None)
        thread.join()
        return seen

    assert run(program, 1).values == [[expected]]


def test_a_pending_call_runs_when_the_main_thread_is_back_in_python():
    def program(rank):
        began, calls = time.monotonic(), []

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
        def note_the_time(_):
            calls.append(round(time.monotonic() - began))
            return 0

        def watch():
            for _ in range(3):
                time.sleep(100)
                ctypes.pythonapi.Py_AddPendingCall(note_the_time, None)

        threading.Thread(target=watch).start()
        with pytest.raises(dist.DistStoreError):
            dist.HashStore().wait(["key"], timedelta(seconds=1000))
        return calls

    assert run(program, 1, isolation="process").values == [[1000] * 3]
