"""Ranks compute side by side, and the run is the same as on one core."""

import ctypes
import mmap
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from emulator.hosts.process.overlap import system_calls, tracer
from emulator.kernel.real_time import monotonic
from tests.running import run

pytestmark = pytest.mark.skipif(not system_calls.NAMES, reason="ranks take turns on this system")


@pytest.fixture
def on_cores(monkeypatch, tmp_path):
    def on_cores(count, program, **options):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)))
        (folder := tmp_path / str(count)).mkdir()
        (folder / "shared").write_bytes(bytes(8))
        monkeypatch.chdir(folder)
        return run(program, 3, isolation="process", **options)

    return on_cores


def compute_until(condition, seconds):
    until = monotonic() + seconds
    while monotonic() < until and not condition():
        pass
    return condition()


def has_printed(pid):
    """No program would look here, and it is the one place where an early start shows."""
    return os.stat(f"/proc/{pid}/fd/1").st_size > 0


def pids():
    dist.all_gather_object(found := [None] * 3, os.getpid())
    return found


def sees_the_last_rank_start(rank, seconds=4):
    """A rank that spins for longer is set aside."""
    last, values = pids()[-1], torch.ones(1 << 18)
    time.sleep(1)
    dist.all_reduce(values, async_op=True).wait()
    time.sleep(1)
    work = dist.all_reduce(values * 2, async_op=True)
    print("started")
    answer = rank == 0 and compute_until(lambda: has_printed(last), seconds)
    work.wait()
    return answer


def test_later_ranks_compute_during_the_first_ones_turn(on_cores):
    assert on_cores(3, sees_the_last_rank_start).values[0]


def test_a_data_loaders_workers_do_not_keep_a_rank_from_starting_early(on_cores):
    def program(rank):
        batches = iter(torch.utils.data.DataLoader(range(8), num_workers=1))
        next(batches)
        return sees_the_last_rank_start(rank)

    assert on_cores(3, program).values[0]


def test_a_parked_thread_does_not_keep_a_rank_from_starting_early(on_cores):
    def program(rank):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return sees_the_last_rank_start(rank)

    assert on_cores(3, program).values[0]


@pytest.mark.parametrize(
    ("cores", "options"), [(1, {}), (3, {"seed": 1}), (3, {"faults": ["crash: {rank: 0, at: 1h}"]})]
)
def test_ranks_take_turns_without_a_core_or_a_certain_order(on_cores, cores, options, monkeypatch):
    monkeypatch.setattr(tracer.Tracer, "confine", lambda _: pytest.fail("a rank has started early"))
    assert not on_cores(cores, lambda rank: compute_until(bool, 0.02), **options).values[0]


def test_no_more_ranks_run_than_there_are_cores(on_cores):
    assert on_cores(2, lambda rank: sees_the_last_rank_start(rank, 0.1)).values[0] is False


def test_ranks_take_turns_where_tracing_is_forbidden(on_cores, monkeypatch):
    monkeypatch.setattr(tracer.Tracer, "_request", lambda *_, **__: False)
    result = on_cores(3, lambda rank: sees_the_last_rank_start(rank, 0.1))
    assert (result.outcome, result.values[0]) == ("ok", False)


# Each yields once all is set up, and then returns what the rank sees of those before it.


def through_an_open_file(rank):
    with open("shared", "ab+", buffering=0) as file:
        yield
        file.write(b"%d" % rank)
        yield os.pread(file.fileno(), 16, 8)


def through_checkpoints(rank):
    yield
    torch.save(rank, f"{rank}.pt")
    yield [torch.load(f"{other}.pt") for other in range(3) if os.path.exists(f"{other}.pt")]


def through_native_code(rank):
    libc = ctypes.CDLL(None)
    yield
    yield libc.mkdir(b"lock", 0o700)


def through_a_mapped_file(rank):
    with open("shared", "rb+") as file:
        mapped = mmap.mmap(file.fileno(), 8)
    yield
    mapped[0] += 1
    yield mapped[0]


def through_a_checkpoint_that_is_mapped(rank):
    if rank == 0:
        torch.save(torch.zeros(8), "model.pt")
    dist.barrier()
    loaded = torch.load("model.pt", mmap=True)
    yield
    if rank == 0:
        torch.save(torch.ones(8), "model.pt")
    yield loaded.sum().item()


def through_a_child(rank):
    asked, done = multiprocessing.RawValue("b"), multiprocessing.RawValue("b")

    def touch_when_asked():
        compute_until(lambda: asked.value, 30)
        Path("touched").touch()
        done.value = 1

    if rank == 2:
        multiprocessing.get_context("fork").Process(target=touch_when_asked).start()
    yield
    asked.value = 1
    yield compute_until(lambda: done.value, 30) if rank == 2 else os.path.exists("touched")


def through_its_own_thread(rank):
    def compute():
        time.sleep(1)
        compute_until(bool, 0.03)
        seen.append("thread")

    seen = []
    yield
    (thread := threading.Thread(target=compute)).start()
    time.sleep(1)
    seen.append("main")
    thread.join()
    yield seen


def through_inherited_memory(rank):
    yield
    yield COUNTER.add_(1).item()


def through_a_sleep(rank):
    yield
    time.sleep(3 - rank)
    Path(f"{rank}").touch()
    yield sorted(os.listdir())


def through_a_signal_to_itself(rank):
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(Path("shared").read_bytes()))
    yield
    signal.raise_signal(signal.SIGUSR1)
    Path("shared").write_text(str(rank))
    yield seen


def until_a_crash(rank):
    yield
    print("so far")
    yield ctypes.string_at(0) if rank == 2 else None


def until_an_error(rank):
    yield
    yield 1 / rank


COUNTER = None


@pytest.mark.parametrize(
    "steps",
    [
        through_an_open_file,
        through_checkpoints,
        through_native_code,
        through_a_mapped_file,
        through_a_checkpoint_that_is_mapped,
        through_a_child,
        through_its_own_thread,
        through_inherited_memory,
        through_a_sleep,
        through_a_signal_to_itself,
        until_a_crash,
        until_an_error,
    ],
)
def test_digest_output_and_verdict_are_the_same_on_one_core_as_on_all(on_cores, steps, monkeypatch):
    def program(rank):
        next(own := steps(rank))
        dist.barrier()
        compute_until(bool, 0.03 * (2 - rank))  # so that they would come in reverse order
        print(seen := next(own))
        dist.all_reduce(torch.tensor(list(repr(seen).encode())).sum())

    def seen_on(cores):
        if steps is through_inherited_memory:
            monkeypatch.setitem(globals(), "COUNTER", torch.zeros(1).share_memory_())
        result = on_cores(cores, program)
        return (
            result.digest,
            [rank.stdout for rank in result.ranks],
            result.outcome,
            result.culprits,
        )

    one = seen_on(1)
    assert seen_on(3) == one
    assert (one[2] == "ok") == steps.__name__.startswith("through")
    assert "_trace" not in str(threading.enumerate())
