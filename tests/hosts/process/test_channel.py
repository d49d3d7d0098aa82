import errno
import gc
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from emulator.hosts.process.channel import Channel, ChannelToRank
from emulator.model import chunks, segments

LONG = bytes(range(256)) * 20_000


@pytest.fixture
def ends():
    one, other = socket.socketpair()
    pair = ChannelToRank(one.detach()), Channel(other.detach())
    yield pair
    for end in pair:
        end.close()
    segments.forget_all()


def segment_of(chunk):
    return segments.lease_of(chunk).segment


needs_shared_memory = pytest.mark.skipif(
    not hasattr(os, "memfd_create"), reason="there is no shared memory"
)


def test_the_engine_does_not_wait_for_a_rank_to_read_and_loses_nothing(ends):
    engine, rank = ends
    engine.send(LONG)
    engine.send("next")
    assert not engine.poll(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: rank.send([rank.receive(), rank.receive()]))
        assert engine.poll(60)
        assert engine.receive() == [LONG, "next"]


def test_a_rank_that_dies_with_a_reply_half_sent_is_noticed(ends):
    engine, rank = ends
    engine.send(LONG)
    rank.close()
    assert engine.poll(60)
    with pytest.raises((EOFError, ConnectionError)):
        engine.receive()


@needs_shared_memory
def test_large_chunks_go_back_and_forth_uncopied_and_leave_no_descriptor(ends):
    engine, rank = ends
    before = len(os.listdir("/dev/fd"))
    whole, other = chunks.copy_of([LONG], len(LONG)), chunks.copy_of([LONG[::-1]], len(LONG))
    sent = [whole[5:100_000], whole[100_000:], whole[:3], other, b"small"]
    rank.send(sent)
    engine.send(engine.receive())
    back = rank.receive()
    assert back == sent
    assert [segment_of(back[at]) for at in (0, 1, 3)] == [*map(segment_of, (whole, whole, other))]
    del whole, other, sent, back
    engine.forget_leases(), rank.forget_leases()
    assert len(os.listdir("/dev/fd")) == before


@needs_shared_memory
def test_memory_is_used_again_once_the_receiver_is_done_with_it_and_not_before(ends):
    def exchange(data):
        rank.send(chunks.copy_of([data], len(data)))
        received = engine.receive()
        engine.send("next"), rank.receive()
        return received

    engine, rank = ends
    first = exchange(LONG)[5:]
    second, memory = exchange(LONG[::-1]), segment_of(first)
    assert (first, second) == (LONG[5:], LONG[::-1])
    del first
    engine.send("next"), rank.receive()
    assert segment_of(exchange(LONG[:-9])) is memory


@needs_shared_memory
def test_a_fork_leaves_its_parents_memory_alone(ends):
    held = chunks.copy_of([LONG], len(LONG))
    spare = segment_of(chunks.copy_of([LONG], len(LONG)))
    if not (pid := os.fork()):
        del held
        os._exit(len([chunks.copy_of([LONG[::-1]], len(LONG)) for _ in range(2)]))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2
    assert held == spare[: len(LONG)] == LONG


@needs_shared_memory
def test_only_so_much_memory_is_kept_for_later(ends, monkeypatch):
    monkeypatch.setattr(segments, "_MOST_SPARE_BYTES", 2 << 20)
    used = [chunks.copy_of([LONG[: 1 << 20]], 1 << 20) for _ in range(5)]
    memory = list(map(segment_of, used))
    used.clear()
    assert sum(os.fstat(segment.fd).st_size for segment in memory) == 2 << 20


def test_chunks_are_copied_once_they_would_take_too_many_descriptors(ends, monkeypatch):
    engine, rank = ends
    rank.send([chunks.copy_of([LONG], len(LONG)) for _ in range(3)])
    rank.forget_leases()
    monkeypatch.setattr(segments.resource, "getrlimit", lambda _: (8, 8))
    before = len(os.listdir("/dev/fd"))
    held = [*engine.receive(), chunks.copy_of([LONG], len(LONG))]
    assert held == [LONG] * 4
    assert len(os.listdir("/dev/fd")) <= before + 2


def test_chunks_are_copied_while_the_system_takes_no_more_descriptors(ends, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ETOOMANYREFS, "Too many references")

    engine, rank = ends
    monkeypatch.setattr(socket.socket, "sendmsg", refuse)
    whole = chunks.copy_of([LONG], len(LONG))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rank.send, [whole[:100_000], whole[100_000:]])
        assert engine.receive() == [LONG[:100_000], LONG[100_000:]]


def test_a_message_that_a_signal_handler_interrupts_is_finished_before_the_next(ends):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine, rank = ends
    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(KeyboardInterrupt):
        rank.send(LONG)
    signal.signal(signal.SIGALRM, before)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rank.send, "next")
        assert [engine.receive(), engine.receive()] == [LONG, "next"]


@needs_shared_memory
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_spare_segment_is_open_however_its_last_use_has_ended(ends, monkeypatch):
    monkeypatch.setattr(segments, "_MOST_SPARE_BYTES", 2 << 20)
    used = [chunks.copy_of([LONG[: 1 << 20]], 1 << 20) for _ in range(6)]
    segments.unmap_idle()
    del used[:4]
    used.append(used)  # so the collector ends the last two
    del used
    gc.collect()
    assert [os.fstat(it.fd).st_size for it in segments._pool.spare] == [1 << 20] * 2


@needs_shared_memory
def test_spare_segments_give_way_to_one_of_another_size(ends, monkeypatch):
    monkeypatch.setattr(segments.resource, "getrlimit", lambda _: (64, 64))
    [chunks.allocate(chunks.LARGE) for _ in range(8)].clear()
    assert segments.lease_of(chunks.allocate(1 << 22)) is not None
