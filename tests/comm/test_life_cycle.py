"""What holds for an operation on every backend."""

import subprocess
import sys
from pathlib import Path

import pytest

from emulator.kernel.choices import Choices
from emulator.model.operations import OpKind
from emulator.model.trace.waits import Status
from emulator.model.units import MICROSECOND, SECOND
from tests.scripted_ranks import BACKENDS, floats, run_scripted, values_of

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def all_reduce(rank, **options):
    return rank.call(OpKind.ALL_REDUCE, floats(rank.index), reduce_op="SUM", **options)


def test_the_engine_imports_no_torch():
    script = (
        "import sys; from tests.scripted_ranks import *\n"
        "[run_scripted(lambda rank: rank.sleep(1), 2, backend) for backend in BACKENDS]\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@every_backend
def test_a_collective_ends_for_all_after_the_last_member_has_come(backend):
    def program(rank):
        yield from rank.sleep(rank.index * SECOND)
        return values_of((yield from all_reduce(rank))), rank.now // SECOND

    run = run_scripted(program, 3, backend)
    assert run.values == [([[3]], 2)] * 3
    assert len({call.ended for call in run.trace.calls}) == 1


@every_backend
@pytest.mark.parametrize(
    ("kind", "root", "expected"),
    [
        (OpKind.BROADCAST, 1, [[[1]], [], [[1]]]),
        (OpKind.GATHER, 1, [[], [[0], [1], [2]], []]),
        (OpKind.ALL_GATHER, None, [[[0], [1], [2]]] * 3),
    ],
)
def test_each_member_receives_what_the_operation_gives_it(backend, kind, root, expected):
    def program(rank):
        return values_of((yield from rank.call(kind, floats(rank.index), root=root)))

    assert run_scripted(program, 3, backend).values == expected


@every_backend
def test_a_blocking_post_is_a_post_and_the_wait_for_it(backend):
    def apart(rank):
        return rank.wait(rank.post(OpKind.ALL_REDUCE, floats(rank.index), reduce_op="SUM"))

    one, two = (run_scripted(each, 4, backend, choices=Choices(7)) for each in (all_reduce, apart))
    assert (one.values, one.trace.digest) == (two.values, two.trace.digest)


@every_backend
def test_a_collective_without_data_takes_the_same_time_and_delivers_nothing(backend):
    with_data = run_scripted(all_reduce, 2, backend)
    without = run_scripted(lambda rank: all_reduce(rank, has_data=False), 2, backend)
    assert [completion.payload for completion in without.values] == [(), ()]
    assert without.trace.duration == with_data.trace.duration


@every_backend
def test_messages_between_two_ranks_keep_their_order(backend):
    def program(rank):
        if rank.index == 0:
            ops = [rank.post(OpKind.SEND, floats(value), peer=1) for value in (1, 2)]
        else:
            ops = [rank.post(OpKind.RECV, nbytes=4, peer=0) for _ in range(2)]
        for op in ops:
            yield from rank.wait(op)
        return [(values_of(rank.ended[op]), rank.ended[op].source) for op in ops]

    assert run_scripted(program, 2, backend).values[1] == [([[1]], 0), ([[2]], 0)]


@pytest.mark.parametrize("backend", ["nccl", "ucc"])
def test_an_operation_on_a_stream_starts_when_the_one_before_it_ends(backend):
    def program(rank):
        yield from rank.sleep(rank.index * SECOND)
        first = rank.post(OpKind.ALL_REDUCE, floats(1), reduce_op="SUM")
        yield from all_reduce(rank, after=(first,))

    first, second = (
        call for call in run_scripted(program, 2, backend).trace.calls if not call.rank
    )
    assert (second.posted, second.started, second.after) == (0, first.ended, (first,))


@every_backend
def test_a_partition_that_heals_in_time_only_holds_an_operation_up(backend):
    def program(rank):
        yield from rank.sleep(SECOND)
        return values_of((yield from all_reduce(rank))), rank.now // SECOND

    run = run_scripted(program, 3, backend, [{"partition": {"rank": 1, "at": "1ms", "for": "4s"}}])
    assert run.values == [([[3]], 4)] * 3
    assert set(run.trace.blocked_by) == set(run.trace.unblocked_at) == set(run.trace.calls)


@every_backend
@pytest.mark.parametrize("finished", [0, 1, 2])
def test_how_many_peers_finish_an_operation_that_a_crash_cuts_short_is_a_choice(backend, finished):
    def program(rank):
        yield from rank.sleep(SECOND - rank.now - 50 * MICROSECOND)
        yield from all_reduce(rank)

    class Reach(Choices):
        def pick(self, options, topic=None, about=None):
            return finished if topic == "reach" else 0

    crash = {"crash": {"rank": 0, "at": "1s"}}
    trace = run_scripted(program, 3, backend, [crash], choices=Reach(0)).trace
    assert trace.ends[0].status is Status.FAILED
    assert sum(call.ended is not None and not call.error for call in trace.calls) == finished
