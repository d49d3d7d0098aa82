"""Made-up logs, for orders of events that a real run shows only now and then, or only on GPUs."""

import signal

import pytest

from emulator.backends.gloo import rules as gloo
from emulator.comm.protocol import Exit
from emulator.diagnosis.diagnose import diagnose
from emulator.model.job import Function, Isolation, Job
from emulator.model.operations import OpKind, Signature
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.rendezvous import GroupSpec
from emulator.model.tracebacks import Traceback
from emulator.model.units import MILLISECOND
from hwmode import protocol
from hwmode.record import entries
from hwmode.record.assembly import assemble
from hwmode.record.rank_log import RankLog

REDUCES = entries.OpPosted(
    0, 0, 1, Signature(OpKind.ALL_REDUCE, "float32", ((8,),), 32), CallSite(), False
)


def log_of(rank, *timed, backend="gloo", killed=None, stderr=""):
    log = RankLog(rank)
    enrolment = GroupSpec(0, "", "0", rank, 3, (), True)
    for ms, entry in [
        (0, entries.WaitForGroup(0, "s", enrolment, CallSite(), backend)),
        (1, entries.CallReturned()),
        *timed,
    ]:
        log.add(ms * MILLISECOND, entry)
    log.output.add("stderr", stderr.encode())
    log.process_exit = killed and protocol.RankExited(killed[0] * MILLISECOND, -killed[1])
    return log


def fails(ms, message):
    error = ErrorInfo("RuntimeError", message, (), (message,), Traceback.without_frames(message))
    return (10, REDUCES), (ms, entries.OpEnded(0, message)), (ms + 1, Exit(error))


def diagnosis_of(*logs):
    found = diagnose(assemble(Job(Function(print), 3, Isolation.PROCESS), logs, []))
    return found.outcome, found.culprits, [finding.code for finding in found.findings]


def test_a_death_that_is_noticed_after_its_effects_is_still_the_cause():
    peers = [log_of(rank, *fails(20, gloo.peer_reset(2))) for rank in (0, 1)]
    assert diagnosis_of(*peers, log_of(2, killed=(60, signal.SIGKILL))) == ("crash", (2,), ["died"])


def test_a_timeout_that_is_written_down_after_the_closure_it_caused_is_still_the_cause():
    first = log_of(0, *fails(1015, gloo.timed_out(False, 1000 * MILLISECOND)))
    second = log_of(1, *fails(1010, gloo.peer_closed(0)))
    late = log_of(2, (5000, REDUCES), *fails(5001, gloo.peer_closed(0))[1:])
    assert diagnosis_of(first, second, late) == ("timeout", (2,), ["slow-rank"])


def test_ranks_that_nccls_watchdog_aborts_are_not_the_culprits():
    words = (
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, "
        "OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=2000) ran for 2001 milliseconds"
    )
    ends = (10, REDUCES), (62_000, entries.OpEnded(0, None))  # as the abort ends the kernel
    aborted = {"backend": "nccl", "killed": (62_100, signal.SIGABRT), "stderr": words}
    logs = [log_of(rank, *ends, **aborted) for rank in (0, 1)]
    assert diagnosis_of(*logs, log_of(2, (5, Exit()))) == ("hang", (2,), ["left-early"])


@pytest.mark.parametrize(
    ("backend", "partner_tag"),
    [("gloo", 2), ("ucc", 2), ("nccl", 1), ("nccl2", 1), ("cpu:gloo,cuda:nccl-lazy", 1)],
)
def test_a_receive_is_matched_by_its_tag_unless_the_backend_ignores_tags(backend, partner_tag):
    def posts(op, kind, peer, tag):
        signature = Signature(kind, "float32", ((8,),), 32, peer=peer, tag=tag)
        return 10 + op, entries.OpPosted(op, 0, op, signature, CallSite(), False)

    calls = [
        [posts(0, OpKind.SEND, 1, 1), posts(1, OpKind.SEND, 1, 2)],
        [posts(2, OpKind.RECV, 0, 2)],
        [],
    ]
    logs = [log_of(rank, *calls[rank], (20, Exit()), backend=backend) for rank in range(3)]
    receive = assemble(Job(Function(print), 3, Isolation.PROCESS), logs, []).calls[-1]
    assert receive.partner.signature.tag == partner_tag


def test_an_entry_that_a_kill_cut_short_is_left_out():
    whole, log = entries.encode(1, REDUCES), RankLog(0)
    data = whole + whole[:-3]
    pieces = [
        protocol.PipeData(protocol.RECORDS, data[at : at + 7]) for at in range(0, len(data), 7)
    ]
    assert [entry for piece in pieces for entry in log.decode(piece)] == [(1, REDUCES)]
