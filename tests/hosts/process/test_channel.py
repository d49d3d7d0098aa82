import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from emulator.hosts.process import channel
from emulator.hosts.process.channel import Channel, ChannelToRank
from emulator.model import chunks

LONG = bytes(range(256)) * 20_000


@pytest.fixture
def ends():
    one, other = socket.socketpair()
    pair = ChannelToRank(one.detach()), Channel(other.detach())
    yield pair
    for end in pair:
        end.close()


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


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="there is no shared memory")
def test_large_chunks_go_back_and_forth_uncopied_and_leave_no_descriptor(ends):
    engine, rank = ends
    before = len(os.listdir("/dev/fd"))
    whole, other = chunks.copy_of([LONG], len(LONG)), chunks.copy_of([LONG[::-1]], len(LONG))
    sent = [whole[5:100_000], whole[100_000:], whole[:3], other, b"small"]
    rank.send(sent)
    engine.send(engine.receive())
    back = rank.receive()
    assert back == sent
    assert back[0].obj is back[1].obj
    assert os.path.sameopenfile(back[3].obj.fd, other.obj.fd)
    del whole, other, sent, back
    assert len(os.listdir("/dev/fd")) == before


def test_chunks_are_copied_once_they_would_take_too_many_descriptors(ends, monkeypatch):
    engine, rank = ends
    rank.send([chunks.copy_of([LONG], len(LONG)) for _ in range(3)])
    monkeypatch.setattr(chunks.resource, "getrlimit", lambda _: (8, 8))
    before = len(os.listdir("/dev/fd"))
    held = [*engine.receive(), chunks.copy_of([LONG], len(LONG))]
    assert held == [LONG] * 4
    assert len(os.listdir("/dev/fd")) <= before + 2


def test_chunks_are_copied_while_the_system_takes_no_more_descriptors(ends, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ETOOMANYREFS, "Too many references")

    engine, rank = ends
    monkeypatch.setattr(channel, "send_fds", refuse)
    whole = chunks.copy_of([LONG], len(LONG))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rank.send, [whole[:100_000], whole[100_000:]])
        assert engine.receive() == [LONG[:100_000], LONG[100_000:]]
