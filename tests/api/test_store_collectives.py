from datetime import timedelta

import pytest
import torch.distributed as dist

import dryrank
from tests.running import error_of, values

BRIEF = timedelta(milliseconds=10)
IMPLEMENTATIONS = [
    dryrank.StoreCollectives,
    pytest.param(
        getattr(dist, "_StoreCollectives", None),
        marks=pytest.mark.skipif(not hasattr(dist, "_StoreCollectives"), reason="gone from torch"),
        id="torch",
    ),
]


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return request.param


@pytest.fixture
def alone(implementation):
    """Rank 1 of 4, on a real store that no other rank uses."""
    return implementation(dist.HashStore(), 1, 4)


def test_all_collectives_work_beside_ranks_of_either_implementation(implementation):
    def program(rank):
        store = dist.TCPStore("localhost", 1234, 3, rank == 0)
        team = (implementation if rank else dryrank.StoreCollectives)(store, rank, 3)
        team.barrier("start")
        if rank == 1:
            got = [
                team.broadcast_send("b", "hello"),
                team.gather_recv("g", "one"),
                team.scatter_send("s", ["x", "y", "z"]),
            ]
        else:
            got = [
                team.broadcast_recv("b"),
                team.gather_send("g", f"{rank}"),
                team.scatter_recv("s"),
            ]
        return [*got, team.all_gather("a", f"{rank}"), team.all_sum("t", rank + 1)]

    shared = [[b"0", b"1", b"2"], 6]
    assert values(program, 3, backend=None) == [
        [b"hello", None, b"x", *shared],
        [None, [b"0", b"one", b"2"], b"y", *shared],
        [b"hello", None, b"z", *shared],
    ]


@pytest.mark.parametrize("name", ["broadcast_recv", "scatter_recv"])
def test_receiving_alone_times_out(alone, name):
    assert error_of(getattr(alone, name), "key", BRIEF) == "DistStoreError: Wait timeout"


@pytest.mark.parametrize(
    ("name", "data", "reported_as"),
    [
        ("barrier", [], "barrier"),
        ("gather_recv", ["x"], "gather"),
        ("all_gather", ["x"], "all_gather"),
        ("all_sum", [1], "barrier"),
    ],
)
def test_the_missing_ranks_are_named(alone, name, data, reported_as):
    error = error_of(getattr(alone, name), "key", *data, BRIEF)
    assert error.startswith(
        f"RuntimeError: {reported_as} failed -- missing ranks: 0, 2, 3, Wait timeout"
    )


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("barrier", []),
        ("broadcast_send", ["x"]),
        ("broadcast_recv", []),
        ("gather_send", ["x"]),
        ("gather_recv", ["x"]),
        ("scatter_send", [["x"] * 4]),
        ("scatter_recv", []),
        ("all_gather", ["x"]),
        ("all_sum", [1]),
    ],
)
def test_a_key_serves_once(alone, name, data):
    alone.broadcast_send("foo", "x")
    assert "Key foo has already been used" in error_of(getattr(alone, name), "foo", *data, BRIEF)
