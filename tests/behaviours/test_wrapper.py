"""The wrapper that compares the members' collectives, over Gloo and over NCCL."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.behaviours.calls import debug_detail, device_for, store_for
from tests.running import error_of

OPTIONS = (
    "TensorOptions(dtype=float (default), device={}, layout=Strided (default), "
    "requires_grad=false (default), pinned_memory=false (default), memory_format=(nullopt))"
)


def by_the_variable(name, timeout):
    with debug_detail():
        return dist.new_group(timeout=timeout)


def by_hand(name, timeout):
    rank, size, store = dist.get_rank(), dist.get_world_size(), store_for(name)
    kind = dist.ProcessGroupNCCL if dist.get_backend() == "nccl" else dist.ProcessGroupGloo
    inner = kind(store, rank, size, timeout=timeout)
    return distributed_c10d._create_process_group_wrapper(inner, name, store, rank, size, timeout)


def wrapped(wrap, name, seconds=20):
    device = device_for("cuda" if dist.get_backend() == "nccl" else "cpu", dist.get_rank())
    return wrap(name, timedelta(seconds=seconds)), device


def attempt(call, *args):
    return error_of(lambda: call(*args).wait())


def rank_one_stays_away(rank, wrap):
    group, device = wrapped(wrap, "absence", seconds=2)
    error = None if rank == 1 else attempt(group.allreduce, [torch.ones(1, device=device)])
    dist.barrier()  # rank 1 is absent, not gone
    return error


def other_operations(rank, wrap):
    group, device = wrapped(wrap, "operations")
    own, total = torch.ones(2, 3, device=device), torch.tensor([rank + 1], device=device)
    for _ in range(500):
        group.allreduce([own.zero_()]).wait()
    shares = [torch.zeros_like(own) for _ in range(2)]
    pairs = [
        [(group.allreduce, [own]), (group.reduce, [own])],
        [(group.reduce, [own]), (group.barrier,)],
        [(group.broadcast, [own]), (group.allgather, [shares], [own])],
    ]
    errors = [attempt(*pair[rank]) for pair in pairs]
    group.allreduce([total]).wait()
    return errors, total.item()


def other_tensors(rank, wrap):
    group, device = wrapped(wrap, "tensors")

    def ones(*shapes, dtypes=(torch.float, torch.float)):
        return torch.ones(shapes[rank], dtype=dtypes[rank], device=device)

    share, total = ones([1], [2]), torch.tensor([rank + 1], device=device)
    lists = [[share.clone(), share.clone()]] if rank == 0 else []
    errors = [
        attempt(group.allreduce, [ones([4, 2], [4, 3])]),
        attempt(group.allreduce, [ones([4, 2], [4, 2, 1])]),
        attempt(group.scatter, [share], lists),
        attempt(group.allreduce, [ones([2], [2], dtypes=(torch.float, torch.long))]),
    ]
    group.allreduce([total]).wait()
    return errors, total.item()


def fingerprint(device, number, op, shape=None, dtype="Float"):
    if shape is None:
        return f"CollectiveFingerPrint(SequenceNumber={number}OpType={op})"
    return (
        f"CollectiveFingerPrint(SequenceNumber={number}, OpType={op}, TensorShape={shape}, "
        f"TensorDtypes={dtype}, TensorDeviceTypes={OPTIONS.format(device)})"
    )


def check_mismatch(errors, prints, aspect, values, is_real=False):
    """`is_real` leaves out the peer's side: torch garbles a fingerprint of another length."""
    for rank, error in enumerate(errors):
        own = (
            "RuntimeError: Detected mismatch between collectives on ranks. "
            f"Rank {rank} is running collective: {prints[rank]}, but Rank {1 - rank} is running "
        )
        assert error.startswith(own)
        assert "Collectives differ in the following aspects: " in error
        if not is_real:
            assert error.startswith(
                f"{own}collective: {prints[1 - rank]}.Collectives differ in the following "
                f"aspects:   {aspect}: {values[rank]}vs {values[1 - rank]}"
            )


def check_absence(errors):
    assert errors[:2] == [
        "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms",
        None,
    ]
    for rank, error in enumerate(errors[2:], 2):
        assert error.startswith(f"RuntimeError: Rank {rank} successfully reached monitoredBarrier")
        assert "Please check rank 0 logs for faulty rank" in error


def check_operations(answers, device, is_real):
    errors, totals = zip(*answers, strict=True)
    pairs = ("ALLREDUCE", "REDUCE"), ("REDUCE", "BARRIER"), ("BROADCAST", "ALLGATHER")
    for each, ops in zip(zip(*errors, strict=True), pairs, strict=True):
        prints = [fingerprint(device, 500, op, None if op == "BARRIER" else [2, 3]) for op in ops]
        check_mismatch(each, prints, "Op type", ops, is_real and "BARRIER" in ops)
    assert totals == (3, 3)


def check_tensors(answers, device, is_real):
    errors, totals = zip(*answers, strict=True)
    *of_shapes, of_dtypes = zip(*errors, strict=True)
    cases = ("ALLREDUCE", [4, 2], [4, 3]), ("ALLREDUCE", [4, 2], [4, 2, 1]), ("SCATTER", [1], [2])
    for each, (op, *shapes) in zip(of_shapes, cases, strict=True):
        prints = [fingerprint(device, 0, op, shape) for shape in shapes]
        values = [" ".join(map(str, shape)) for shape in shapes]
        is_garbled = is_real and len(shapes[0]) != len(shapes[1])
        check_mismatch(each, prints, "Tensor Tensor shapes", values, is_garbled)
    prints = [fingerprint(device, 0, "ALLREDUCE", [2], dtype) for dtype in ("Float", "Long")]
    check_mismatch(of_dtypes, prints, "Tensor Tensor dtypes", ["Float", "Long"])
    assert totals == (3, 3)


each_way = pytest.mark.parametrize("wrap", [by_the_variable, by_hand])
each_backend = pytest.mark.parametrize(("backend", "device"), [("gloo", "cpu"), ("nccl", "cuda")])


@each_way
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_rank_that_never_joins_is_named(ranks, backend, wrap):
    check_absence(ranks(rank_one_stays_away, 3, backend, args=[wrap], findings=["deadlock"]))


@each_way
@each_backend
def test_other_operations_fail_everywhere_and_the_group_goes_on(ranks, backend, device, wrap):
    answers = ranks(other_operations, 2, backend, args=[wrap], findings=["kind-mismatch"])
    check_operations(answers, device, ranks.is_real)


@each_way
@each_backend
def test_other_tensors_fail_everywhere_and_the_group_goes_on(ranks, backend, device, wrap):
    answers = ranks(other_tensors, 2, backend, args=[wrap], findings=["size-mismatch"])
    check_tensors(answers, device, ranks.is_real)


@each_backend
def test_objects_pass_the_checks(ranks, backend, device):
    def body(rank):
        objects = [None, None]
        device_for(device, rank)
        with debug_detail():
            dist.all_gather_object(objects, "x" * (rank + 1), dist.new_group())
        return objects

    assert ranks(body, 2, backend) == [["x", "xx"]] * 2


def test_the_debug_level_is_each_ranks_own(ranks):
    def body(rank):
        dist.set_debug_level([dist.DebugLevel.INFO, dist.DebugLevel.DETAIL][rank])
        dist.barrier()
        return dist.get_debug_level().name

    before = dist.get_debug_level()
    assert ranks(body, 2, "gloo") == ["INFO", "DETAIL"]
    assert dist.get_debug_level() == before


def built_with_options(rank):
    chosen = dist.ProcessGroupGloo._Options()
    chosen._timeout, chosen._threads = timedelta(seconds=15), 3
    chosen._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    backend = dist.ProcessGroupGloo(store_for("options"), rank, 2, chosen)
    work = backend.allreduce([torch.tensor([rank + 1])])
    work.wait()
    kept = backend.options
    return backend.name(), kept._timeout.seconds, kept._threads, work.result()[0].item()


def test_gloo_can_be_built_directly_with_options(ranks):
    assert ranks(built_with_options, 2, "gloo") == [("gloo", 15, 3, 3)] * 2
