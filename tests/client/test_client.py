"""The client on the real engine, with bytearrays for tensors and no torch."""

import pytest

from emulator.backends.registry import backend_named
from emulator.client.client import Client
from emulator.client.cpu_groups import CpuGroup
from emulator.client.faults.injector import FaultInjector
from emulator.client.groups import GroupOptions
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import finish_collectives
from emulator.client.stream_groups import StreamGroup
from emulator.client.stream_ops import synchronize
from emulator.comm.protocol import RUN_STORE, Exit
from emulator.engine.engine import Engine
from emulator.hosts.generator.host import GeneratorHost
from emulator.kernel.choices import Choices
from emulator.model.job import Function, Isolation, Job
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import UnobservedError
from emulator.model.trace.rendezvous import GroupSpec
from emulator.model.units import SECOND
from emulator.scenario.base import Scope
from emulator.scenario.loading import numbered, read_fault
from emulator.steps.without_data.calls import PlainGpus
from emulator.steps.without_data.issuer import HandleIssuer
from tests.plain_calls import buffers, call, tensor

BACKENDS = ["gloo", "nccl", "ucc"]
BYTE = tensor(1, dtype="uint8")


class PlainRank:
    def __init__(self, job, index, notes):
        self.index, self.client, self.gpus = index, Client(job, index, notes.append), PlainGpus(2)

    def live(self, backend, program):
        yield Exit()
        policy = backend_named(backend).call_policy
        spec = GroupSpec(RUN_STORE, "pg/", "0", self.index, 2, (), True)
        options = GroupOptions(spec, SECOND, lambda: SECOND, {})
        if policy.traits.uses_streams:
            self.group = StreamGroup(self.client, policy, options, self.gpus)
        else:
            self.group = CpuGroup(self.client, policy, options)
        yield from self.group.join(options)
        yield Exit(value=(yield from program(self)))

    def all_reduce(self, tensors=None, **fields):
        return Invocation(
            call("allreduce_", [BYTE], position=self.index, **fields), CallSite(), tensors
        )

    def issue(self, invocation):
        return self.group.issue(invocation, self.index)

    def finish(self, handle):
        yield from handle.wait()
        yield from synchronize(self.client, self.gpus, CallSite())


def run(backend, program, *faults):
    """Returns the ranks' values, and the trace."""
    faults = numbered(read_fault(list(faults), Scope(2), "the fault"))
    function = Function(program, is_steps=True)
    job = Job(function, 2, Isolation.THREAD, gpus=2, faults=faults, teardown=False)
    hosts = [GeneratorHost(None) for _ in range(2)]
    for index, host in enumerate(hosts):
        host.adopt(PlainRank(job, index, host.notes).live(backend, program))
    engine = Engine(job, hosts, Choices(0))
    trace = engine.run()
    return engine.values, trace


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_result_is_written_when_the_operation_ends(backend):
    def program(rank):
        tensors = buffers([bytes([rank.index + 1])])
        handle = yield from rank.issue(rank.all_reduce(tensors))
        before = tensors.sources[0][0]
        yield from rank.finish(handle)
        return before, tensors.sources[0][0]

    assert run(backend, program)[0] == [(1, 3), (2, 3)]


@pytest.mark.parametrize(("backend", "blocks"), [("gloo", True), ("nccl", False), ("ucc", False)])
def test_a_wait_blocks_the_host_unless_the_call_is_on_a_stream(backend, blocks):
    def program(rank):
        handle = yield from rank.issue(rank.all_reduce())
        yield from handle.wait()
        is_over = handle.is_over
        yield from finish_collectives(rank.client)
        return is_over, handle.is_over

    assert run(backend, program)[0] == [(blocks, True)] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_request_for_a_blocking_call_leaves_the_trace_of_a_post_and_a_wait(backend):
    def program_that(runs):
        def program(rank):
            invocation, ran = rank.all_reduce(is_async=False), 0
            for _ in range(3):
                if runs and rank.group.can_run(invocation, rank.index):
                    ran += 1
                    yield from rank.group.run(invocation, rank.index)
                else:
                    yield from rank.finish((yield from rank.issue(invocation)))
            return ran

        return program

    def calls(trace):
        return [(c.rank, c.seq, c.ended, [a.seq for a in c.after]) for c in trace.calls]

    (ran, short), (_, long) = (run(backend, program_that(runs)) for runs in (True, False))
    assert min(ran) >= 2
    assert (short.digest, calls(short)) == (long.digest, calls(long))


def test_a_batch_is_posted_when_it_ends_and_counts_as_one_for_the_watchdog():
    def program(rank):
        tensors, peer = [buffers([bytes([rank.index])], []), buffers([], [b"?"])], 1 - rank.index
        specs = [call("send", [BYTE], [], peer=peer), call("recv_", [], [BYTE], peer=peer)]
        rank.group.start_batch()
        for spec, own in zip(specs, tensors, strict=True):
            assert not (yield from rank.issue(Invocation(spec, CallSite(), own))).is_posted
        yield from rank.finish((yield from rank.group.end_batch()))
        return tensors[1].targets[0][0], rank.group.messages, rank.group.launched_messages

    assert run("nccl", program)[0] == [(1, 2, 1), (0, 2, 1)]


def test_a_wait_that_times_out_aborts_an_nccl_group():
    def program(rank):
        yield from rank.finish((yield from rank.issue(rank.all_reduce())))
        if rank.index == 0:
            handle = yield from rank.issue(rank.all_reduce())
            with pytest.raises(RuntimeError, match="timeout"):
                yield from handle.wait(SECOND // 10)
            with pytest.raises(RuntimeError, match="communicator was aborted"):
                yield from rank.issue(rank.all_reduce())
        return rank.group.is_aborted

    assert run("nccl", program)[0] == [True, False]


@pytest.mark.parametrize("looks", [True, False])
def test_an_error_that_the_program_never_sees_is_reported_at_its_exit(looks):
    def program(rank):
        handle = yield from rank.issue(rank.all_reduce(reduce_op="PREMUL_SUM"))
        if looks:
            with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
                yield from handle.wait()
        yield from finish_collectives(rank.client)

    events = [event.event for event in run("gloo", program)[1].events]
    assert events == ([] if looks else [UnobservedError(0, 1)] * 2)


@pytest.mark.parametrize(
    ("fault", "sizes"),
    [("skip", [2]), ("repeat", [1, 1, 2]), ("swap", [2, 1]), ("wrong_shape", [2, 2])],
)
def test_a_fault_changes_the_calls_that_are_posted(fault, sizes):
    def program(rank):
        faults, issuer = FaultInjector(rank.client), HandleIssuer(rank.group, None)
        for size in (1, 2):
            invocation = Invocation(call("allreduce_", [tensor(size, dtype="uint8")]), CallSite())
            due = yield from faults.count_call(invocation, (0, 1), "default")
            yield from faults.issue(invocation, issuer, due)
        yield from finish_collectives(rank.client)

    faults = [{fault: {"rank": rank, "before": "all_reduce"}} for rank in (0, 1)]
    calls = run("gloo", program, *faults)[1].calls
    assert [each.signature.nbytes for each in calls if each.rank == 0] == sizes
