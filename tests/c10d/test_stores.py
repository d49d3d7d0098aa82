import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import TCPStore

import dryrank
from tests.running import error_of, survivors, values

BRIEF = timedelta(milliseconds=20)

keys = st.sampled_from("abc")
texts = st.sampled_from(["", "1", "-5", "word"])
calls = st.one_of(
    st.tuples(st.sampled_from(["set", "append"]), keys, texts),
    st.tuples(st.just("add"), st.just("n"), st.integers(-3, 3)),
    st.tuples(st.just("compare_set"), keys, texts, texts),
    st.tuples(st.just("delete_key"), keys),
    st.tuples(st.just("get"), st.sampled_from("abcn")),
    st.tuples(
        st.sampled_from(["check", "wait", "multi_get"]), st.lists(keys, min_size=1, max_size=2)
    ),
    st.tuples(st.just("multi_set"), st.just(["a", "b"]), st.lists(texts, min_size=2, max_size=2)),
    st.tuples(st.just("queue_push"), st.just("q"), texts),
    st.tuples(st.just("queue_pop"), st.just("q"), st.booleans()),
    st.tuples(st.just("queue_len"), st.just("q")),
    st.tuples(st.just("num_keys")),
)


def perform(open_store, program):
    store = open_store()
    store.set_timeout(BRIEF)
    answers = []
    for name, *args in program:
        try:
            answers.append(getattr(store, name)(*args))
        except Exception as error:
            answers.append((type(error).__name__, str(error)))
    return answers


def assert_same(open_store, program):
    emulated = survivors(lambda rank: perform(open_store, program), 1, backend=None)
    assert emulated == [perform(open_store, program)]


def tcp_store():
    return dist.TCPStore("127.0.0.1", 0, 1, is_master=True)


@pytest.mark.parametrize(
    "open_store",
    [tcp_store, lambda: dist.HashStore(), lambda: dist.PrefixStore("p", tcp_store())],
    ids=["tcp", "hash", "prefix"],
)
@settings(max_examples=30)
@given(program=st.lists(calls, min_size=5, max_size=15))
def test_random_calls_get_the_real_stores_answers(open_store, program):
    assert_same(open_store, program)


def test_a_file_store_gives_the_real_answers(tmp_path):
    program = [
        ("set", "a", "word"),
        ("add", "a", 1),
        ("add", "n", 2),
        ("get", "n"),
        ("compare_set", "b", "x", "y"),
        ("delete_key", "a"),
        ("delete_key", "a"),
        ("get", "missing"),
        ("wait", ["missing"]),
        ("queue_pop", "q", False),
        ("has_extended_api",),
    ]
    assert_same(lambda: dist.PrefixStore("p", dist.FileStore(f"{tmp_path}/store", 1)), program)


@pytest.mark.skipif(not hasattr(dist.Store, "barrier"), reason="this torch's stores have none")
@pytest.mark.parametrize("open_store", [tcp_store, lambda: dist.HashStore()])
def test_a_barrier_gives_the_real_answers(open_store):
    assert_same(open_store, [("barrier", "alone", 1), ("barrier", "pair", 2, BRIEF)])


def test_get_blocks_in_virtual_time_until_the_key_is_set(isolation):
    def program(rank):
        store = TCPStore("localhost", 1234, 2, rank == 0)  # imported before the run began
        if rank:
            time.sleep(200)
            store.set("key", "value")
        return store.get("key"), round(time.monotonic() - 1000), isinstance(store, dist.TCPStore)

    assert values(program, backend=None, isolation=isolation) == [(b"value", 200, True)] * 2


def test_polling_a_store_moves_virtual_time():
    def program(rank):
        store = TCPStore("localhost", 1234, 2, rank == 0)
        if rank:
            time.sleep(500)
            store.add("ready", 1)
        while store.add("ready", 0) == 0:
            pass
        return time.monotonic() - 1000

    assert 500 < values(program, backend=None)[0] < 502


def test_each_item_of_a_queue_goes_to_one_rank():
    def program(rank):
        store = TCPStore("localhost", 1234, 3, rank == 0)
        if rank:
            return store.queue_pop("jobs")
        for job in "ab":
            time.sleep(1)
            store.queue_push("jobs", job)
        return b""

    assert sorted(values(program, 3, backend=None)) == [b"", b"a", b"b"]


def test_a_server_short_of_clients_counts_them():
    def program(rank):
        return error_of(TCPStore, "localhost", 1234, 3, rank == 0, timedelta(seconds=2))

    expected = "DistStoreError: Timed out after 3 seconds waiting for clients. 2/3 clients joined."
    assert survivors(program, backend=None) == [expected, None]


def test_a_client_without_a_server_times_out():
    def program(rank):
        return error_of(TCPStore, "127.0.0.1", 1234, timeout=timedelta(seconds=1))

    assert survivors(program, 1, backend=None) == [
        "DistNetworkError: The client socket has timed out after 1000ms while trying to connect "
        "to (127.0.0.1, 1234)."
    ]


def test_a_port_is_taken_until_its_server_is_freed():
    def program(rank):
        first = TCPStore("localhost", 1234, is_master=True)
        taken = error_of(TCPStore, "localhost", 1234, is_master=True)
        del first
        return taken, error_of(TCPStore, "localhost", 1234, is_master=True)

    ((taken, free),) = values(program, 1, backend=None)
    assert taken.endswith("name: EADDRINUSE, message: address already in use")
    assert free is None


def test_a_dead_server_fails_a_get_swallows_a_set_and_then_breaks_the_pipe():
    def program(rank):
        store = TCPStore("localhost", 1234, 2, rank == 0)
        if rank:
            return [
                error_of(store.get, "k"),
                error_of(store.set, "k", ""),
                error_of(store.get, "k"),
            ]
        return None

    lost, swallowed, broken = survivors(program, backend=None)[1]
    assert lost.startswith("DistNetworkError: Failed to recv, got 0 bytes")
    assert (swallowed, broken) == (None, "DistNetworkError: Broken pipe")


def test_rendezvous_without_a_rank_gives_the_real_errors(tmp_path):
    def program(rank, method):
        return error_of(dist.init_process_group, "gloo", method, timedelta(seconds=2), 3, rank)

    assert dryrank.run(program, 2, args=("env://",)).values == [
        "DistStoreError: Timed out after 3 seconds waiting for clients. 2/3 clients joined.",
        "DistStoreError: wait timeout after 2000ms, keys: /default_pg/0//cpu//0/0",
    ]
    on_file = dryrank.run(program, 2, args=(f"file://{tmp_path}/store",))
    assert on_file.values == ["RuntimeError: Wait timeout"] * 2


def test_a_file_store_waits_for_its_folder(tmp_path):
    def program(rank):
        if rank == 0:
            time.sleep(100)
            (tmp_path / "late").mkdir()
        dist.init_process_group("gloo", f"file://{tmp_path}/late/store", BRIEF * 100, 2, rank)
        return time.monotonic() - 1000

    assert values(program, backend=None, outside_wait=0) == [pytest.approx(100, abs=1.1)] * 2


def test_a_folder_that_never_appears_is_named_after_the_stores_timeout(tmp_path):
    def program(rank):
        error = error_of(dist.FileStore, path := f"{tmp_path}/never/store")
        return error.replace(path, "PATH"), round(time.monotonic() - 1000)

    error = "DistStoreError: open(PATH): No such file or directory"
    assert values(program, 1, backend=None, outside_wait=0) == [(error, 301)]


@pytest.mark.parametrize(("nodes", "outcome"), [(1, "crash"), (2, "undecided")])
def test_two_servers_on_one_port_are_the_programs_fault_only_on_one_node(nodes, outcome):
    def program(rank):
        store = TCPStore("localhost", 29600, is_master=True)
        time.sleep(1)
        store.set("key", "value")

    assert dryrank.run(program, 2, nodes=nodes).outcome == outcome
