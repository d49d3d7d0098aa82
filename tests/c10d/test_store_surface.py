"""Every name of torch's stores, and their details, against the real stores."""

import functools
import os
import re
import socket
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.running import error_of, run, survivors, values
from tests.torch_stubs import binding_surface, calls_of, stub_surface, unaccepted

REAL = {name: getattr(dist, name) for name in ("TCPStore", "FileStore", "HashStore", "PrefixStore")}


def server(*args, **kwargs):
    return dist.TCPStore("127.0.0.1", 0, *args, is_master=True, **kwargs)


MAKERS = {
    "TCPStore": lambda path: server(1),
    "legacy TCPStore": lambda path: server(use_libuv=False, timeout=10.0),
    "FileStore": lambda path: dist.FileStore(path, 1),
    "HashStore": lambda path: dist.HashStore(),
    "PrefixStore": lambda path: dist.PrefixStore(b"p", dist.FileStore(path)),
}
SAMPLES = {"Sequence": ["7"], "str": "7", "timedelta": 2.5, "Supports": 1, "bool": False}
VARYING = {"port", "path", "__repr__"}


def plain(value):
    if isinstance(value, dist.Store):
        return type(value).__name__, value.timeout
    return sorted(value) if isinstance(value, list) else value


def outcome(function, *args, **kwargs):
    try:
        return plain(function(*args, **kwargs))
    except TypeError:
        return "TypeError"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def assert_same(program, tmp_path, *args):
    emulated = survivors(lambda rank: program(f"{tmp_path}/emulated", *args), 1, backend=None)
    assert emulated == [program(f"{tmp_path}/real", *args)]


def walk(path, kind, surface):
    def sample(parameter):
        return next(value for word, value in SAMPLES.items() if word in parameter.annotation)

    store, seen = MAKERS[kind](path), {}
    for name, overloads in surface.items():
        if not overloads:
            seen[name] = outcome(getattr, store, name)
        for overload in overloads:
            for args, kwargs in calls_of(overload, sample):
                store.set("7", "0")
                if name == "queue_pop":
                    outcome(store.queue_push, "7", "item")
                if name == "barrier":
                    store.delete_key("7/num_members")
                call = f"{name}{overload} with {len(args)} and {list(kwargs)}"
                seen[call] = outcome(getattr(store, name), *args, **kwargs)
    return seen


@pytest.mark.parametrize("kind", MAKERS)
def test_every_call_gives_what_the_real_store_gives(kind, tmp_path):
    surface = binding_surface(REAL[kind.split()[-1]])
    called = {name: surface[name] for name in sorted(surface.keys() - VARYING - {"__init__"})}
    assert len(called) > 18
    assert_same(walk, tmp_path, kind, called)


def test_the_stores_have_the_names_and_constructors_of_the_installed_torch(tmp_path):
    surfaces = {kind: binding_surface(real) for kind, real in REAL.items()}

    def program(rank):
        problems = []
        for kind, surface in surfaces.items():
            store = MAKERS[kind](f"{tmp_path}/{kind}")
            stubbed = {*stub_surface("torch._C._distributed_c10d", "Store")}
            problems += sorted((surface.keys() | stubbed) - {*dir(store)})
            problems += unaccepted(store.__init__, surface["__init__"])
            problems += ["barrier"] * (hasattr(store, "barrier") != ("barrier" in surface))
        return problems

    assert values(program, 1, backend=None) == [[]]


def conversions(path):
    store = server(1, timeout=timedelta(microseconds=1_001_700))
    calls = [
        *((store.add, "n", n) for n in (True, 1.0, 1 << 63, torch.tensor(2), "1")),
        *((store.check, keys) for keys in (("n",), {"n"}, "n", [])),
        *((store.wait, ["n"], timeout) for timeout in (0.5, 1, None)),
        *((store.set_timeout, timeout) for timeout in (1, None)),
        (functools.partial(store.set, key="k", value="v"),),
        *((dist.TCPStore, "127.0.0.1", port, 1, True) for port in ("1", 70000)),
        (dist.TCPStore, "127.0.0.1", 0, 1, 1),
        (functools.partial(server, timeout=1),),
        (functools.partial(server, nonesuch=None),),
        (server, 0),
        (store.multi_set, ["a", "b"], "12"),
        (dist.PrefixStore, "p", None),
    ]
    return store.timeout, [outcome(*call) for call in calls]


def large_numbers(path):
    store = dist.HashStore()
    store.set("large", str(1 << 63))
    amounts = (1 << 63) - 1, 1, -1
    return [store.add("n", amount) for amount in amounts], outcome(store.add, "large", 0)


def own_keys(path):
    store, counts = server(-1), []
    for options in ({}, {"world_size": 2, "wait_for_workers": False}, {"world_size": 2}):
        counts.append(dist.TCPStore("127.0.0.1", store.port, **options).num_keys())
    return counts, store.list_keys()


def life_of_a_file(path):
    def step(store):
        return os.path.exists(path), store.check(["k"]), store.num_keys()

    first = dist.FileStore(path, 1)
    first.set("k", "v")
    seen = [step(first), step(first.clone()), step(dist.FileStore(path, 1))]
    del first
    seen.append(os.path.exists(path))
    dist.FileStore(path, 2).set("k", "v")
    seen += [step(dist.FileStore(path, 2)), os.path.exists(path)]
    dist.FileStore(path).set("k", "v")
    seen.append(step(dist.FileStore(path)))
    os.remove(path)
    return [*seen, step(dist.FileStore(path))]


def a_file_that_the_program_writes(path):
    file, seen = Path(path), []
    for content in (b"", b"\0", b"the program's own"):
        dist.FileStore(path, 1).set("k", "v")
        file.write_bytes(content)
        dist.HashStore().set("k", "v")
        seen.append(file.read_bytes())
        file.unlink()
    for changes in ([], [file.touch], [lambda: file.write_bytes(b"")], [file.unlink, file.touch]):
        for stays_open in (False, True):
            (store := dist.FileStore(path)).set("k", "v")
            store = store if stays_open else None
            for change in changes:
                change()
            seen.append(dist.FileStore(path).check(["k"]))
            file.unlink()
            del store
    return seen


def clones(path):
    under = server(1)
    store = dist.PrefixStore("p", under)
    store.clone().set_timeout(1.0)
    store.clone().set("k", "v")
    in_memory = dist.HashStore()
    shown = [re.sub(r"SocketImpl\(.*?\)|\d+", "", repr(it)) for it in (under, under.clone())]
    return under.timeout, under.list_keys(), in_memory.clone() is in_memory, shown


def a_clones_connection(path):
    store = server()
    store.set("k", "word")
    seen = [error_of(store.clone().add, "k", 1).partition(":")[0], store.get("k")]
    clone = store.clone()
    del store
    time.sleep(0.2)
    return seen, error_of(clone.get, "k").partition(":")[0]


def large_values(path):
    modern, legacy = server(), server(use_libuv=False)
    modern.set("k", bytes(8 << 20))
    legacy.set("k", bytes(1 if legacy.libuvBackend else 9 << 20))  # newer releases have no other
    seen = len(modern.get("k")), len(legacy.get("k"))
    error_of(modern.set, "k", bytes(9 << 20))  # whether this one notices is a race
    return seen, error_of(modern.get, "k").partition(":")[0]


def listening_sockets(path):
    seen = []
    for uses_libuv, names_the_port in ((True, True), (True, False), (False, True), (False, False)):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        options = {"master_listen_fd": listener.detach(), "use_libuv": uses_libuv}
        try:
            store = dist.TCPStore("127.0.0.1", port * names_the_port, 1, True, **options)
            seen.append((store.port == port, dist.TCPStore("127.0.0.1", port).num_keys()))
        except dist.DistError as error:
            seen.append((type(error).__name__, re.sub(r"\d+", "", str(error))))
    return seen


def life_of_a_listening_socket(path):
    def is_open():
        return error_of(os.fstat, descriptor) is None and os.fstat(descriptor).st_ino == inode

    seen = []
    for uses_libuv in (True, False):
        listener = socket.create_server(("127.0.0.1", 0))
        address, descriptor = listener.getsockname(), listener.detach()
        inode = os.fstat(descriptor).st_ino
        options = {"is_master": True, "multi_tenant": True, "use_libuv": uses_libuv}
        stores = [dist.TCPStore(*address, master_listen_fd=descriptor, **options)]
        stores += dist.TCPStore(*address, **options), stores[0].clone()
        while stores:
            del stores[0]
            seen.append(is_open())
    return seen


def a_taken_port(path):
    first = server(use_libuv=False)
    error = error_of(dist.TCPStore, "127.0.0.1", first.port, is_master=True, use_libuv=False)
    return f":{first.port} (errno: 98 - Address already in use)" in error


def held_only_by_cpp(path):
    group = dist.ProcessGroup(dist.FileStore(path, 1), 0, 1)
    seen = [group.get_group_store().add("k", 2), os.path.exists(path)]
    del group
    if hasattr(dist, "_StoreCollectives"):
        seen.append(dist._StoreCollectives(dist.HashStore(), 0, 1).all_sum("k", 3))
    return seen, os.path.exists(path)


DETAILS = (
    *(conversions, large_numbers, own_keys, large_values, held_only_by_cpp),
    *(life_of_a_file, a_file_that_the_program_writes, clones, a_clones_connection),
    *(listening_sockets, life_of_a_listening_socket, a_taken_port),
)


@pytest.mark.parametrize("program", DETAILS)
def test_details_are_those_of_the_real_stores(program, tmp_path):
    assert_same(program, tmp_path)


def test_a_server_does_not_count_a_client_that_gives_no_world_size():
    def program(rank):
        sizes = {"world_size": 2, "is_master": True} if rank == 0 else {}
        store = dist.TCPStore("localhost", 1234, timeout=5.0, **sizes)
        time.sleep(10)
        del store

    result = run(program, backend=None)
    assert result.ranks[0].error.message.endswith("1/2 clients joined.")
    assert result.findings[0].message.startswith("rank 1 finished while rank 0 waits for it")
    assert "world_size" in str(result)


@pytest.mark.skipif(not hasattr(dist, "_StoreCollectives"), reason="gone from torch")
def test_a_timeout_that_cpp_sets_for_one_call_is_applied():
    def program(rank):
        seen = []
        for store in (dist.HashStore(), dist.PrefixStore("p", dist.HashStore())):
            began = time.monotonic()
            error_of(dist._StoreCollectives(store, 0, 2).broadcast_recv, "k", timedelta(seconds=7))
            seen.append((round(time.monotonic() - began), store.timeout.seconds))
        return seen

    assert survivors(program, 1, backend=None) == [[(7, 300)] * 2]
