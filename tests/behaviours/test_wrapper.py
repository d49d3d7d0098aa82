"""The wrapper that compares the members' collectives, over Gloo and over NCCL."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.behaviours.calls import debug_detail, device_for, no_findings, store_for
from tests.running import error_of

pytestmark = [pytest.mark.ranks(2, backend="gloo"), no_findings]

OPTIONS = (
    "TensorOptions(dtype=float (default), device={}, layout=Strided (default), "
    "requires_grad=false (default), pinned_memory=false (default), memory_format=(nullopt))"
)


def by_the_variable(name, timeout):
    with debug_detail():
        return dist.new_group(timeout=timeout)


def by_hand(name, timeout):
    rank, size, store = dist.get_rank(), dist.get_world_size(), store_for(name)
    if dist.get_backend() == "nccl":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        inner = dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        inner = dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    return distributed_c10d._create_process_group_wrapper(inner, name, store, rank, size, timeout)


@pytest.fixture(params=[by_the_variable, by_hand])
def wrap(request):
    return lambda name, seconds=20: request.param(name, timedelta(seconds=seconds))


ON_NCCL = [pytest.mark.ranks(backend="nccl"), pytest.mark.only_on("nccl")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_NCCL)], ids=["gloo", "nccl"])
def device(request, rank):
    return device_for(request.param, rank)


def attempt(call, *args):
    return error_of(lambda: call(*args).wait())


def check_that_it_goes_on(group, device):
    total = torch.tensor([group.rank() + 1], device=device)
    group.allreduce([total]).wait()
    assert total.item() == 3


def fingerprint(device, number, op, shape=None, dtype="Float"):
    if shape is None:
        return f"CollectiveFingerPrint(SequenceNumber={number}OpType={op})"
    return (
        f"CollectiveFingerPrint(SequenceNumber={number}, OpType={op}, TensorShape={shape}, "
        f"TensorDtypes={dtype}, TensorDeviceTypes={OPTIONS.format(device.type)})"
    )


def check_mismatch(error, prints, aspect, values, is_garbled=False):
    """Real torch garbles the peer's fingerprint where that is of another length."""
    rank = dist.get_rank()
    own = (
        "RuntimeError: Detected mismatch between collectives on ranks. "
        f"Rank {rank} is running collective: {prints[rank]}, but Rank {1 - rank} is running "
    )
    assert error.startswith(own)
    assert "Collectives differ in the following aspects: " in error
    assert is_garbled or error.startswith(
        f"{own}collective: {prints[1 - rank]}.Collectives differ in the following "
        f"aspects:   {aspect}: {values[rank]}vs {values[1 - rank]}"
    )


@pytest.mark.ranks(3)
@pytest.mark.earns("deadlock")
def test_a_rank_that_never_joins_is_named(rank, device, wrap):
    group = wrap("absence", seconds=2)
    error = None if rank == 1 else attempt(group.allreduce, [torch.ones(1, device=device)])
    dist.barrier()  # rank 1 is absent, not gone
    if rank == 0:
        assert error == "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms"
    if rank == 2:
        assert error.startswith("RuntimeError: Rank 2 successfully reached monitoredBarrier")
        assert "Please check rank 0 logs for faulty rank" in error


@pytest.mark.earns("kind-mismatch")
def test_other_operations_fail_everywhere_and_the_group_goes_on(rank, device, wrap, is_real):
    group, own = wrap("operations"), torch.ones(2, 3, device=device)
    for _ in range(500):
        group.allreduce([own.zero_()]).wait()
    calls = {
        "ALLREDUCE": (group.allreduce, [own]),
        "REDUCE": (group.reduce, [own]),
        "BARRIER": (group.barrier,),
        "BROADCAST": (group.broadcast, [own]),
        "ALLGATHER": (group.allgather, [[torch.zeros_like(own) for _ in range(2)]], [own]),
    }
    for ops in ("ALLREDUCE", "REDUCE"), ("REDUCE", "BARRIER"), ("BROADCAST", "ALLGATHER"):
        prints = [fingerprint(device, 500, op, None if op == "BARRIER" else [2, 3]) for op in ops]
        error = attempt(*calls[ops[rank]])
        check_mismatch(error, prints, "Op type", ops, is_real and "BARRIER" in ops)
    check_that_it_goes_on(group, device)


@pytest.mark.earns("size-mismatch")
def test_other_tensors_fail_everywhere_and_the_group_goes_on(rank, device, wrap, is_real):
    group = wrap("tensors")
    cases = ("ALLREDUCE", [4, 2], [4, 3]), ("ALLREDUCE", [4, 2], [4, 2, 1]), ("SCATTER", [1], [2])
    for op, *shapes in cases:
        own = torch.ones(shapes[rank], device=device)
        lists = [[own.clone(), own.clone()]] if rank == 0 else []
        call = (group.scatter, [own], lists) if op == "SCATTER" else (group.allreduce, [own])
        prints = [fingerprint(device, 0, op, shape) for shape in shapes]
        values = [" ".join(map(str, shape)) for shape in shapes]
        is_garbled = is_real and len(shapes[0]) != len(shapes[1])
        check_mismatch(attempt(*call), prints, "Tensor Tensor shapes", values, is_garbled)
    own = torch.ones(2, dtype=[torch.float, torch.long][rank], device=device)
    prints = [fingerprint(device, 0, "ALLREDUCE", [2], dtype) for dtype in ("Float", "Long")]
    error = attempt(group.allreduce, [own])
    check_mismatch(error, prints, "Tensor Tensor dtypes", ["Float", "Long"])
    check_that_it_goes_on(group, device)


@pytest.mark.usefixtures("device")
def test_objects_pass_the_checks(rank):
    objects = [None, None]
    with debug_detail():
        dist.all_gather_object(objects, "x" * (rank + 1), dist.new_group())
    assert objects == ["x", "xx"]


@pytest.fixture
def the_level_is_left_alone():
    before = dist.get_debug_level()
    yield
    assert dist.get_debug_level() == before


@pytest.mark.usefixtures("the_level_is_left_alone")
def test_the_debug_level_is_each_ranks_own(rank):
    level = [dist.DebugLevel.INFO, dist.DebugLevel.DETAIL][rank]
    dist.set_debug_level(level)
    dist.barrier()
    assert dist.get_debug_level() == level


def test_gloo_can_be_built_directly_with_options(rank):
    chosen = dist.ProcessGroupGloo._Options()
    chosen._timeout, chosen._threads = timedelta(seconds=15), 3
    chosen._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    backend = dist.ProcessGroupGloo(store_for("options"), rank, 2, chosen)
    work = backend.allreduce([torch.tensor([rank + 1])])
    work.wait()
    assert work.result()[0].item() == 3
    kept = backend.options
    assert (backend.name(), kept._timeout.seconds, kept._threads) == ("gloo", 15, 3)
