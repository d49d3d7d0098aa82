import sys

import pytest

from emulator.backends.gloo import rules
from emulator.comm.protocol import Drop
from emulator.model.operations import OpKind
from emulator.model.units import SECOND
from tests.scripted_ranks import TIMEOUT, floats, run_scripted, values_of


def all_reduce(rank, *values):
    return rank.call(OpKind.ALL_REDUCE, floats(*values or [1]), reduce_op="SUM")


def test_a_broadcast_ends_for_those_that_do_not_need_a_late_member():
    def program(rank):
        yield from rank.sleep(5 * SECOND if rank.index == 3 else 0)
        yield from rank.call(OpKind.BROADCAST, floats(1), root=0)
        return rank.now // SECOND

    assert run_scripted(program, 4, "gloo").values == [0, 5, 0, 5]  # 3 is the child of 1


def test_a_third_collective_waits_for_one_of_the_two_workers():
    def program(rank):
        ops = [rank.post(OpKind.ALL_REDUCE, floats(1), reduce_op="SUM") for _ in range(3)]
        yield from rank.wait(ops[-1])

    first, second, third = (call.ended for call in run_scripted(program, 2, "gloo").trace.calls[:3])
    assert first == second == third - rules.LATENCY - 4


def test_a_lost_peer_is_noticed_by_its_neighbours_and_then_by_theirs():
    def program(rank):
        if rank.index == 0:
            return (yield from rank.sleep(SECOND))
        return (yield from all_reduce(rank)).error

    run = run_scripted(program, 6, "gloo")
    blamed = [(failure.wait.rank, failure.closed_by) for failure in run.trace.failures]
    assert blamed == [(1, 0), (5, 0), (2, 1), (4, 5), (3, 4)]
    assert run.values[1] == rules.peer_closed(0)


def test_a_timeout_starts_anew_when_a_neighbour_arrives():
    def program(rank):
        yield from rank.sleep([0, 4 * SECOND, 100 * SECOND][rank.index])
        error = (yield from all_reduce(rank)).error
        return "Timed out" in error, rank.now // SECOND

    assert run_scripted(program, 3, "gloo").values[0] == (True, 4 + TIMEOUT // SECOND)


def test_a_timeout_closes_the_group_for_later_calls():
    def program(rank):
        if rank.index == 1:
            return (yield from rank.sleep(100 * SECOND))
        yield from all_reduce(rank)
        return (yield from all_reduce(rank)).error

    assert run_scripted(program, 2, "gloo").values[0] == rules.CLOSED_BY_TIMEOUT


def test_a_message_is_timed_from_the_wait_for_it():
    def program(rank):
        if rank.index == 1:
            return (yield from rank.sleep(100 * SECOND))
        op = rank.post(OpKind.RECV, nbytes=4, peer=1)
        yield from rank.sleep(30 * SECOND)
        return (yield from rank.wait(op, timeout=2 * SECOND)).error, rank.now // SECOND

    assert run_scripted(program, 2, "gloo").values[0] == (rules.timed_out(False, 2 * SECOND), 32)


def test_a_dropped_receive_leaves_the_message_to_the_next():
    def program(rank):
        if rank.index == 0:
            yield from rank.sleep(SECOND)
            return (yield from rank.call(OpKind.SEND, floats(7), peer=1))
        rank.tell(Drop(rank.post(OpKind.RECV, nbytes=4, peer=0)))
        return values_of((yield from rank.call(OpKind.RECV, nbytes=4, peer=None)))

    assert run_scripted(program, 2, "gloo").values[1] == [[7]]


def test_a_rank_that_is_sent_too_much_aborts():
    def program(rank):
        if rank.index == 0:
            return rank.call(OpKind.SEND, floats(1, 2), peer=1)
        return rank.call(OpKind.RECV, nbytes=4, peer=0)

    run = run_scripted(program, 2, "gloo")
    assert (run.trace.ends[1].error.type, run.stderr[1]) == ("SIGABRT", rules.overrun(8, 4) + "\n")


def lines_executed(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("failure", ["crash", "stall", "timeout"])
def test_the_work_of_a_failure_grows_in_proportion_to_the_ranks(failure):
    def program(rank):
        is_late = failure == "timeout" and rank.index == 7
        yield from rank.sleep(100 * SECOND if is_late else SECOND)
        yield from rank.call(OpKind.ALL_REDUCE, nbytes=4, reduce_op="SUM", has_data=False)

    def fail(size):
        faults = [] if failure == "timeout" else [{failure: {"rank": 7, "at": "1s"}}]
        assert len(run_scripted(program, size, "gloo", faults).trace.failures) >= size - 1

    few, many = (lines_executed(lambda size=size: fail(size)) for size in (150, 1500))
    assert many < 11 * few
