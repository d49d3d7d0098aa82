"""Every name and overload of torch's backends does on a stand-in what it does on the real class."""

import functools
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.running import error_of, run, values
from tests.torch_stubs import binding_surface, calls_of, stub_surface, unaccepted

c10d = torch._C._distributed_c10d
STUBS = "torch._C._distributed_c10d"
REAL = {name: getattr(c10d, name) for name in ("ProcessGroupGloo", "_ProcessGroupWrapper")}
# What dryrank refuses by name on Gloo. Only newer releases of torch have these.
REFUSED = {"split", "merge", "reconfigure", "get_reconfigure_handle"}
# A group of one has no peer. Real Gloo crashes, or waits for ever.
MESSAGES = {"send", "recv", "recv_anysource"}


def gloo():
    return dist.ProcessGroupGloo(dist.HashStore(), 0, 1, 30.0)


MAKERS = {
    "ProcessGroupGloo": gloo,
    "ProcessGroup": lambda: dist.group.WORLD,
    "_ProcessGroupWrapper": lambda: c10d._ProcessGroupWrapper(backend=gloo(), gloo_backend=gloo()),
    "ProcessGroupUCC": lambda: dist.ProcessGroupUCC(dist.HashStore(), 0, 1, timeout=30.0),
}
# By the start of a type's own name.
SAMPLES = {
    "Tensor": lambda: torch.ones(2),
    "timedelta": lambda: 12.5,
    "Supports": lambda: 0,
    "bool": lambda: False,
    "str": lambda: "127.0.0.1",
    "device": lambda: torch.device("cpu"),
    "dtype": lambda: torch.float32,
    "BackendType": lambda: dist.ProcessGroup.BackendType.GLOO,
    "ReduceOp": lambda: dist.ReduceOp.MAX,
    "Store": lambda: dist.HashStore(),
    "Options": lambda: dist.ProcessGroupGloo._Options(),
    "Callable": lambda: print,
    "object": lambda: print,
}


def sample(annotation):
    if inner := re.fullmatch(r"[\w.]*Sequence\[(.*)\]", annotation):
        return [sample(inner[1])] if "Tensor" in annotation else []
    name = re.match(r"[\w.]+", annotation)[0].rpartition(".")[2]
    if name.endswith("Options") and name != "Options":
        return getattr(c10d, name)()
    return next(make for start, make in SAMPLES.items() if name.startswith(start))()


def plain(value):
    if isinstance(value, dist.Work):
        return value.wait()
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, c10d.Backend.Options):
        return value.backend, value._timeout, value._threads, len(value._devices)
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return value if isinstance(value, int | str | None) else type(value).__name__


def outcome(function, *args, **kwargs):
    try:
        return plain(function(*args, **kwargs)), plain([*args, *kwargs.values()])
    except TypeError:
        return "TypeError"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def walk(rank, kind, surface):
    backend, seen = MAKERS[kind](), {}
    for name, overloads in surface.items():
        if not overloads:
            seen[name] = outcome(functools.partial(getattr, backend, name))
        for overload in overloads:
            for args, kwargs in calls_of(overload, lambda parameter: sample(parameter.annotation)):
                call = f"{name}{overload} with {len(args)} and {list(kwargs)}"
                seen[call] = outcome(getattr(backend, name), *args, **kwargs)
    return seen


def surface_of(cls, left_out):
    surface = binding_surface(cls)
    return {name: surface[name] for name in sorted(surface.keys() - left_out - {"__init__"})}


@pytest.mark.parametrize("kind", REAL)
def test_every_call_gives_what_the_real_class_gives(kind):
    surface = surface_of(REAL[kind], REFUSED | MESSAGES)
    (emulated,) = values(walk, 1, args=(kind, surface), backend=None)
    assert len(emulated) > 100
    assert emulated == walk(0, kind, surface)


def walk_a_group(rank, surface):
    """Each name gets a new group, since some rename it or shut it down."""
    seen = {}
    for name in surface:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        seen |= walk(rank, "ProcessGroup", {name: surface[name]})
        dist.destroy_process_group()
    for call in seen:
        if call.startswith(("_id(", "_backend_id(")):  # addresses
            seen[call] = type(seen[call][0])
    return seen


def test_every_call_on_torchs_group_gives_what_it_gives_over_real_gloo(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    need_more = {"unbox", "_register_backend", "split_group", "merge_remote_group"}
    surface = surface_of(dist.ProcessGroup, REFUSED | MESSAGES | need_more)
    (emulated,) = values(walk_a_group, 1, args=(surface,), backend=None)
    assert len(emulated) > 100
    assert emulated == walk_a_group(0, surface)


def test_every_call_on_ucc_works_or_says_that_ucc_lacks_it():
    surface = surface_of(c10d.Backend, REFUSED | MESSAGES | {"options"})
    (emulated,) = values(walk, 1, args=("ProcessGroupUCC", surface), backend=None)
    errors = {call: seen for call, seen in emulated.items() if isinstance(seen, str)}
    lacks = "does not support|does not implement|missing implementation|Only ProcessGrouppNCCL"
    assert {call: error for call, error in errors.items() if not re.search(lacks, error)} == {}
    assert len(emulated) - len(errors) > 80


@pytest.mark.parametrize("name", sorted(REFUSED & vars(c10d.Backend).keys()))
def test_the_rest_is_refused_by_name_when_it_is_called(name):
    assert values(lambda rank: hasattr(gloo(), name), 1, backend=None) == [True]
    result = run(lambda rank: getattr(gloo(), name)(), 1, backend=None)
    assert result.outcome == "undecided"
    assert f"ProcessGroupGloo.{name}" in result.findings[0].message


def test_messages_take_torchs_keywords():
    def program(rank):
        backend, own = dist.group.WORLD._get_backend(torch.device("cpu")), [torch.ones(1) * rank]
        if rank:
            backend.send(tensors=own, dstRank=0, tag=3).wait()
            backend.send([own[0] + 1], 0, 4).wait()
            return None
        backend.recv(tensors=own, srcRank=1, tag=3).wait()
        backend.recv_anysource([other := torch.zeros(1)], 4).wait()
        return own[0].item(), other.item()

    assert values(program)[0] == (1, 2)


def test_the_classes_have_the_constructors_and_names_of_the_bindings_and_stubs():
    stubbed_only = {"get_error", "Options", "wrapped_pg", "options"}
    wanted = {kind: binding_surface(real) for kind, real in REAL.items()}
    wanted["ProcessGroupUCC"] = binding_surface(c10d.Backend) | stub_surface(
        STUBS, "ProcessGroupUCC"
    )

    def program(rank):
        problems = []
        for kind, surface in wanted.items():
            backend = MAKERS[kind]()
            names = {*surface, *stub_surface(STUBS, kind)} - stubbed_only
            problems += sorted(names - {*dir(type(backend))})
            problems += unaccepted(backend.__init__, surface["__init__"])
        return problems

    assert values(program, 1, backend=None) == [[]]


def constructions(rank):
    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._threads = 7.0, 3
    seen = [error_of(dist.ProcessGroupGloo, dist.HashStore(), 0, 1, options)]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    for given in (options, gloo().options, 0.0015, timedelta(minutes=1), 5):
        seen.append(outcome(lambda: dist.ProcessGroupGloo(dist.HashStore(), 0, 1, given).options))  # noqa: B023
    seen.append(dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options=options).options is options)
    seen.append(error_of(dist.ProcessGroupGloo, dist.HashStore(), 2, 1).rpartition("] ")[2])
    return [*seen, error_of(dist.ProcessGroupGloo.create_device)]


def test_gloo_is_constructed_as_the_real_one():
    assert values(constructions, 1, backend=None) == [constructions(0)]


@pytest.mark.parametrize(("threads", "overtakes"), [(2, False), (3, True)])
def test_gloo_runs_as_many_collectives_at_a_time_as_it_has_threads(threads, overtakes):
    def program(rank):
        """Rank 1 holds up the two sums. Rank 0 needs only rank 2 for the scatter."""
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._threads = threads
        group = dist.ProcessGroupGloo(
            dist.TCPStore("127.0.0.1", 1234, 3, rank == 0), rank, 3, options
        )
        time.sleep(10 * (rank == 1))
        began = time.monotonic()
        sums = [group.allreduce(torch.ones(1)) for _ in range(2)]
        group.scatter(torch.ones(1), [torch.ones(1) for _ in range(3)] * (rank == 2), 2).wait()
        waited = time.monotonic() - began
        for work in sums:
            work.wait()
        return waited < 5

    assert values(program, 3, backend=None)[0] == overtakes


class _Unreadable(torch.Tensor):
    """It says that it is on a GPU, which is all that Gloo's checks look at."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise AssertionError("Gloo went past its checks")


def bad_arguments(rank, on_a_gpu):
    backend, dense, double = gloo(), torch.ones(2), torch.ones(2, dtype=torch.float64)
    sparse, first, second = dense.to_sparse(), on_a_gpu(0), on_a_gpu(1)
    in_place = [[], [dense, sparse], [dense, first], [dense, double]]
    pairs = [(dense, first), (dense, sparse), (sparse, sparse), (double, dense)]
    pairs.append((dense.bool(), dense))
    calls = [
        *((name, each) for name in ("allreduce", "broadcast", "reduce") for each in in_place),
        *((name, [sparse]) for name in ("broadcast", "reduce")),
        *(
            ("allreduce_coalesced", each)
            for each in (*in_place, [sparse], [first], [first, second])
        ),
        *((name, [], []) for name in ("allgather", "allgather_coalesced", "gather", "scatter")),
        *((name, [], []) for name in ("alltoall", "reduce_scatter")),
        *((name, [[a]], [b]) for name in ("allgather", "gather") for a, b in pairs),
        *(("allgather_coalesced", [[a]], [b]) for a, b in pairs),
        *(("scatter", [a], [[b]]) for a, b in pairs),
        *(("alltoall", [a], [b]) for a, b in pairs),
        *(("alltoall_base", a, b, [], []) for a, b in pairs[:3]),
        ("allgather_coalesced", [[first, second]], [first, second]),
        ("send", [], 0, 0),
    ]
    return [(name, error_of(getattr(backend, name), *args)) for name, *args in calls]


def test_empty_lists_sparse_tensors_and_mixed_devices_get_gloos_own_errors():
    make = torch.Tensor._make_wrapper_subclass
    real = bad_arguments(0, lambda gpu: make(_Unreadable, (2,), device=f"cuda:{gpu}"))
    assert all(error.startswith("RuntimeError") for _, error in real)
    on_a_gpu = (lambda gpu: torch.ones(2, device=f"cuda:{gpu}"),)
    (emulated,) = values(bad_arguments, 1, args=on_a_gpu, backend=None, gpus=2)
    for own, theirs in zip(emulated, real, strict=True):
        assert own == theirs
