import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from emulator.errors import InputError
from tests.running import lines, run, scenario, statuses, values, verdict


def on_sigterm(handler):
    signal.signal(signal.SIGTERM, lambda *_: handler())


def timed_handler():
    """Returns a list that gets the seconds after which each SIGTERM is handled."""
    began, times = time.monotonic(), []
    on_sigterm(lambda: times.append(round(time.monotonic() - began)))
    return times


def preempt(options):
    return [f"preempt: {{{options}}}"]


# Teardown


def test_the_launchers_sigterm_runs_a_handler_and_its_finally_blocks(isolation):
    def program(rank):
        on_sigterm(lambda: sys.exit(print("handler")))
        dist.barrier()
        try:
            time.sleep(60 / (1 - rank))
        finally:
            print("finally")

    result = run(program, teardown=True, isolation=isolation)
    assert verdict(result) == ("crash", "exception", [1])
    assert (statuses(result), result.ranks[0].stdout) == (
        ["killed", "failed"],
        "handler\nfinally\n",
    )
    assert (result.virtual_seconds, result.notices) == (pytest.approx(0.1, abs=0.01), [])


@pytest.mark.parametrize("handler", [lambda *_: None, signal.SIG_IGN])
def test_a_rank_that_goes_on_gets_sigkill_after_thirty_seconds(handler):
    def program(rank):
        signal.signal(signal.SIGTERM, handler)
        for _ in range(100 // (1 - rank)):
            time.sleep(7)
            print(end=".")

    result = run(program, teardown=True)
    assert result.ranks[0].stdout == "...."
    assert result.virtual_seconds == pytest.approx(30.1, abs=0.01)
    assert "rank 0 did not end within 30 s, and got SIGKILL at test_signals.py" in result.notices[0]


def test_a_rank_that_has_removed_its_handler_dies_at_once():
    def program(rank):
        before = signal.signal(signal.SIGTERM, print)
        assert signal.signal(signal.SIGTERM, before) is print
        time.sleep(60 / (1 - rank))

    result = run(program, teardown=True)
    assert (result.ranks[0].stdout, result.culprits) == ("", [1])
    assert result.virtual_seconds < 1


@pytest.mark.parametrize(
    "handler",
    [
        dist.barrier,
        lambda: dist.all_reduce(torch.ones(3)),
        lambda: dist.new_group([0, 1]),
        lambda: 1 / 0,
        lambda: sys.exit(0),
        lambda: os._exit(1),
        lambda: None,
    ],
)
@pytest.mark.parametrize("mistake", ["late", "raises", "skips", "no key"])
def test_the_diagnosis_is_the_same_whatever_the_handlers_do(handler, mistake):
    def program(rank, has_handler):
        store = dist.distributed_c10d._get_default_store()
        if has_handler:
            on_sigterm(handler)
        time.sleep(10 * (rank == 2) + (rank == 1))
        if mistake == "no key":
            store.set("key", "1") if rank == 2 else store.wait(["key"])
        assert mistake != "raises" or rank != 1
        if mistake != "skips" or rank != 2:
            dist.all_reduce(torch.ones(1))

    plain, handled = (run(program, 3, args=[it], timeout=3, teardown=True) for it in (False, True))
    assert plain.outcome != "ok"
    assert (handled.findings, handled.ranks) == (plain.findings, plain.ranks)
    assert handled.count() == plain.count()


def test_a_handler_runs_once_a_peers_death_has_ended_its_collective():
    def program(rank):
        pair = dist.new_group([0, 1])
        if rank == 0:
            on_sigterm(lambda: sys.exit(print("handler")))
            dist.barrier(pair)
        time.sleep(60 / (2 - rank))

    result = run(program, 3, teardown=True)
    assert (result.culprits, result.ranks[0].stdout) == ([2], "handler\n")


def test_ranks_that_wait_for_each_other_never_get_to_their_handlers():
    def program(rank):
        on_sigterm(lambda: print("handler"))
        dist.recv(torch.ones(1), 1 - rank) if rank < 2 else sys.exit(1)

    result = run(program, 3, teardown=True)
    assert (result.culprits, result.ranks[0].stdout) == ([2], "")
    assert result.virtual_seconds == pytest.approx(30.1, abs=0.01)


def test_the_next_attempt_finds_what_a_handler_has_saved(isolation):
    def program(rank):
        saved = Path(os.environ["DRYRANK_SCRATCH"], "saved")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            on_sigterm(lambda: (time.sleep(5), saved.write_text("yes"), 1 / 0))
            time.sleep(60 / (1 - rank))
        return saved.read_text()

    result = run(program, max_restarts=1, isolation=isolation)
    assert (result.outcome, result.values) == ("ok", ["yes", "yes"])
    assert result.virtual_seconds == pytest.approx(6.1, abs=0.01)
    assert "rank 0 raised ZeroDivisionError" in result.notices[0]


def test_a_restart_is_not_judged_if_a_handler_needed_what_is_not_emulated():
    def program(rank):
        from emulator.runtime.current_rank import current

        on_sigterm(lambda: current().refuse("this"))
        time.sleep(60 / (1 - rank))

    assert run(program, max_restarts=1).outcome == "undecided"
    assert run(program, teardown=True).outcome == "crash"


def test_a_signal_reaches_a_process_that_is_blocked_outside_the_engine():
    def program(rank):
        on_sigterm(lambda: sys.exit(print("handler")))
        os.read(os.pipe()[0], 1) if rank == 0 else sys.exit(1)

    result = run(program, teardown=True, isolation="process")
    assert (result.culprits, result.ranks[0].stdout) == ([1], "handler\n")


# Which calls a signal interrupts, as under real torchrun


def wait_for_a_key(rank):
    store = dist.distributed_c10d._get_default_store()
    store.set("key", "1") if rank else store.get("key")


@pytest.mark.parametrize(
    ("call", "handled_after"),
    [
        (lambda rank: time.sleep(5), 1),
        (lambda rank: threading.Event().wait(5), 1),
        (lambda rank: dist.all_reduce(torch.ones(1)), 5),
        (lambda rank: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(), 5),
        (lambda rank: (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank), 5),
        (lambda rank: dist.new_group(), 5),
        (wait_for_a_key, 5),
    ],
)
def test_a_handler_interrupts_a_sleep_and_waits_for_torch(call, handled_after):
    def program(rank):
        times, began = timed_handler(), time.monotonic()
        time.sleep(5 * rank)
        call(rank)
        return times, round(time.monotonic() - began)

    assert values(program, faults=preempt("rank: 0, at: 1s"))[0] == ([handled_after], 5)


@pytest.mark.parametrize(("phase", "seen"), [("before", 1), ("during", 2), ("after", 2)])
def test_a_handler_runs_before_the_call_or_once_it_is_over(phase, seen, isolation):
    def program(rank):
        tensor, found = torch.ones(1), []
        on_sigterm(lambda: found.append(tensor.item()))
        dist.all_reduce(tensor)
        return found

    faults = preempt(f"rank: 1, {phase}: all_reduce")
    assert values(program, faults=faults, isolation=isolation) == [[], [seen]]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_handler_may_use_the_result_of_the_wait_that_held_it_up(backend):
    def program(rank):
        tensor, found = torch.ones(1, device="cuda" if backend == "nccl" else "cpu"), []
        on_sigterm(lambda: found.append((tensor.item(), tensor.device.type)))
        dist.barrier()
        time.sleep(5 * rank)
        dist.all_reduce(tensor, async_op=True).wait()
        tensor.sum().item()
        return found

    found = values(program, backend=backend, faults=preempt("rank: 0, at: 1s"))[0]
    assert found == [(2, "cuda" if backend == "nccl" else "cpu")]


@pytest.mark.parametrize("trigger", ["at: 1s", "before: barrier", "during: barrier"])
def test_a_handler_runs_on_the_main_thread_while_another_is_in_a_collective(trigger, isolation):
    def program(rank):
        handled, on_main, main = threading.Event(), [], threading.get_ident()
        on_sigterm(lambda: (on_main.append(threading.get_ident() == main), handled.set()))
        time.sleep(5 * rank)
        began, thread = time.monotonic(), threading.Thread(target=dist.barrier)
        thread.start()
        if rank == 0:
            handled.wait()
        waited = time.monotonic() - began
        thread.join()
        return on_main, waited < 2

    faults = preempt(f"rank: 0, {trigger}")
    assert values(program, faults=faults, isolation=isolation)[0] == ([True], True)


def test_a_handler_may_wait_for_a_thread_that_saves_a_checkpoint(isolation):
    def program(rank):
        thread = threading.Thread(target=lambda: (time.sleep(10), print("saved")))
        on_sigterm(lambda: sys.exit(thread.join()))
        if rank == 0:
            thread.start()
        time.sleep(60 / (1 - rank))

    result = run(program, teardown=True, isolation=isolation)
    assert (result.culprits, result.ranks[0].stdout) == ([1], "saved\n")
    assert result.virtual_seconds == pytest.approx(10, abs=0.01)


def test_a_slow_rank_handles_its_signal_while_it_is_held_up():
    def program(rank):
        times = timed_handler()
        dist.barrier()
        return times

    faults = ["slow: {rank: 0, before: barrier, by: 9s}", *preempt("rank: 0, at: 2s")]
    assert values(program, faults=faults)[0] == [2]


def test_ranks_on_threads_have_handlers_of_their_own():
    def program(rank):
        got = []
        signal.signal(signal.SIGUSR1, lambda number, frame: got.append((rank, number)))
        dist.barrier()
        os.kill(os.getpid(), signal.SIGUSR1)
        return got

    assert values(program) == [[(0, signal.SIGUSR1)], [(1, signal.SIGUSR1)]]
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


def test_a_rank_on_a_thread_cannot_handle_what_the_system_sends_to_the_process():
    assert run(lambda rank: signal.signal(signal.SIGALRM, print)).outcome == "undecided"


# The fault


def test_a_preempted_rank_with_no_handler_dies_of_sigterm():
    result = run(lambda rank: dist.barrier(), faults=preempt("rank: 1, before: barrier"))
    assert verdict(result) == ("crash", "died", [1])
    assert (statuses(result)[1], result.ranks[1].error.type) == ("killed", "SIGTERM")


def test_a_preempted_rank_is_killed_where_it_is_after_the_grace_period():
    def program(rank):
        on_sigterm(lambda: None)
        dist.barrier()
        time.sleep(100 * rank)

    result = run(program, faults=preempt("rank: 1, before: barrier, grace: 1min"))
    assert (result.outcome, result.ranks[1].error.type) == ("ok", "SIGKILL")
    assert lines(result.findings[0], 1) == ["time.sleep(100 * rank)"]
    assert result.virtual_seconds == pytest.approx(60, abs=0.01)


@pytest.mark.parametrize(
    ("leave", "outcome"), [(lambda: sys.exit(1), "ok"), (lambda: 1 / 0, "crash")]
)
def test_a_preempted_rank_may_exit_but_its_exception_is_its_own(leave, outcome):
    def program(rank):
        on_sigterm(leave)
        time.sleep(2)

    assert run(program, faults=preempt("rank: 1, at: 1s")).outcome == outcome


def test_a_handler_that_sends_the_signal_again_dies_of_the_fault(isolation):
    def again():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    def program(rank):
        on_sigterm(again)
        time.sleep(2)

    result = run(program, faults=preempt("rank: 1, at: 1s"), isolation=isolation)
    assert (result.outcome, statuses(result)) == ("ok", ["finished", "killed"])


@pytest.mark.parametrize("data", ["true", "false"])
def test_preempting_a_node_hits_all_its_ranks_at_once(data):
    result = scenario(f"""
        {{world: 4, nodes: 2, data: {data}, steps: [barrier, barrier],
          faults: [preempt: {{node: 1, before: barrier, nth: 2}}]}}
    """)
    assert (result.culprits, result.faults[0].fired[0].ranks) == ([2, 3], [2, 3])


def test_only_a_node_can_be_away():
    with pytest.raises(InputError, match="`for` says how long a node is away"):
        run(print, faults=preempt("rank: 1, at: 1s, for: 5s"))
