import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from emulator.hosts.process.channel import Channel, ChannelToRank

LONG = bytes(range(256)) * 20_000


@pytest.fixture(params=["pipes", "socket"])
def ends(request):
    if request.param == "pipes":
        (from_rank, to_engine), (from_engine, to_rank) = os.pipe(), os.pipe()
    else:
        from_rank, from_engine = to_rank, to_engine = [end.detach() for end in socket.socketpair()]
    pair = ChannelToRank(from_rank, to_rank), Channel(from_engine, to_engine)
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
