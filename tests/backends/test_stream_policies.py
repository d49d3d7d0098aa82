"""The policies of NCCL and UCC."""

import pytest

from emulator.backends.nccl.rules import WatchdogSettings
from emulator.backends.registry import traits_of
from emulator.model.operations import OpKind
from emulator.model.trace.waits import Status
from emulator.model.units import MILLISECOND, SECOND
from tests.scripted_ranks import TIMEOUT, floats, run_scripted, values_of

both = pytest.mark.parametrize("backend", ["nccl", "ucc"])


def all_reduce(rank):
    return rank.post(OpKind.ALL_REDUCE, floats(1), reduce_op="SUM")


def abandoned(rank):
    """Rank 1 exits, and rank 0 waits for it."""
    if rank.index == 0:
        return (yield from rank.wait(all_reduce(rank))).error, rank.now
    return None


def watchdog(**settings):
    variables = {f"TORCH_NCCL_{name}": str(value) for name, value in settings.items()}
    return WatchdogSettings.read("", variables, 0, True)


@both
def test_nobody_finishes_a_broadcast_before_all_have_come(backend):
    def program(rank):
        yield from rank.sleep(5 * SECOND if rank.index == 3 else 0)
        yield from rank.call(OpKind.BROADCAST, floats(1), root=0)
        return rank.now // SECOND

    assert run_scripted(program, 4, backend).values == [5] * 4


@both
def test_collectives_of_different_sizes_hang(backend):
    def program(rank):
        return rank.call(OpKind.ALL_REDUCE, floats(*range(rank.index + 1)), reduce_op="SUM")

    assert all(call.error for call in run_scripted(program, 2, backend).trace.calls)


@both
@pytest.mark.parametrize(("excess", "ends_at"), [(0, 0), (4, 5)])
def test_only_a_send_that_fits_the_buffer_ends_before_its_receive(backend, excess, ends_at):
    def program(rank):
        yield from rank.sleep(5 * SECOND * rank.index)
        kind, nbytes = [OpKind.SEND, OpKind.RECV][rank.index], traits_of(backend).send_buffers[0]
        yield from rank.call(kind, nbytes=nbytes + excess, peer=1 - rank.index, has_data=False)
        return rank.now // SECOND

    assert run_scripted(program, 2, backend).values == [ends_at, 5]


@pytest.mark.parametrize(("backend", "received"), [("nccl", [[1]]), ("ucc", [[2]])])
def test_nccl_ignores_tags_and_ucc_does_not(backend, received):
    def program(rank):
        if rank.index == 1:
            return values_of((yield from rank.call(OpKind.RECV, nbytes=4, peer=0, tag=2)))
        for tag in (1, 2):
            yield from rank.call(OpKind.SEND, floats(tag), peer=1, tag=tag)
        return None

    assert run_scripted(program, 2, backend).values[1] == received


def test_nccls_barrier_matches_an_all_reduce_of_one_float():
    def program(rank):
        return rank.wait(all_reduce(rank)) if rank.index else rank.call(OpKind.BARRIER)

    assert values_of(run_scripted(program, 2, "nccl").values[1]) == [[1]]


def test_the_watchdog_aborts_the_process_after_the_time_for_a_dump():
    run = run_scripted(abandoned, 2, "nccl")
    end = run.trace.ends[0]
    assert (end.error.type, end.time) == ("SIGABRT", TIMEOUT + 100 * MILLISECOND + 60 * SECOND)
    assert "Watchdog caught collective operation timeout" in run.stderr[0]


def test_a_watchdog_that_only_cleans_up_ends_the_operation():
    settings = watchdog(ASYNC_ERROR_HANDLING=2, DUMP_ON_TIMEOUT=0)
    error, _ = run_scripted(abandoned, 2, "nccl", watchdog=settings).values[0]
    assert "communicator was aborted" in error


def test_without_error_handling_or_a_monitor_a_hang_never_ends():
    settings = watchdog(ASYNC_ERROR_HANDLING=0, ENABLE_MONITORING=0)
    assert (
        run_scripted(abandoned, 2, "nccl", watchdog=settings).trace.ends[0].status is Status.STUCK
    )


def test_the_monitor_ends_a_rank_that_was_told_to_dump():
    def program(rank):
        return rank.sleep(3600 * SECOND) if rank.index else rank.wait(all_reduce(rank))

    run = run_scripted(program, 2, "nccl", watchdog=watchdog(HEARTBEAT_TIMEOUT_SEC=100))
    assert run.trace.ends[1].time // SECOND == 10 + 1 + 100
    assert "Received a dump signal" in run.stderr[1]


def test_a_wait_with_a_timeout_raises_and_aborts_the_group():
    def program(rank):
        if rank.index == 0:
            return (yield from rank.wait(all_reduce(rank), 2 * SECOND)).type, list(rank.ended)
        return None

    assert run_scripted(program, 2, "nccl").values[0] == ("DistBackendError", [0])


def test_nccl2s_watchdog_checks_each_second_and_signals_nobody():
    run = run_scripted(abandoned, 2, "nccl", watchdog=WatchdogSettings.read_for_nccl2("", {}))
    assert run.trace.ends[0].time == TIMEOUT + SECOND + 15 * SECOND
    assert "dump signal" not in run.stderr[0]


def test_ucc_ends_an_operation_at_its_timeout():
    assert run_scripted(abandoned, 2, "ucc").values[0] == ("Timeout expired", TIMEOUT + 1)


@pytest.mark.parametrize(("backend", "ends_at"), [("nccl", 0), ("ucc", 5)])
def test_only_ucc_reports_operations_in_the_order_of_posting(backend, ends_at):
    def program(rank):
        yield from rank.sleep(5 * SECOND * rank.index)
        collective = all_reduce(rank)
        yield from rank.call(OpKind.SEND, floats(1), peer=1 - rank.index, tag=rank.index)
        sent_at = rank.now // SECOND
        yield from rank.wait(collective)
        return sent_at

    assert run_scripted(program, 2, backend).values[0] == ends_at
