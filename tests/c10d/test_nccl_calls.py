"""Timing, hooks, extra time and the results of calls on NCCL."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, quantization_hooks

from emulator.cuda.streams import QUEUE_DEPTH
from tests.running import error_of, run, values
from tests.torch_versions import NCCL_IS_NCCL2

needs_hooks = pytest.mark.skipif(NCCL_IS_NCCL2, reason="nccl2 has no completion hook")


def connect(rank):
    torch.cuda.set_device(rank)
    dist.barrier()
    return dist.group.WORLD._get_backend(torch.device("cuda"))


def start():
    return dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)


def test_a_timed_work_knows_how_long_it_was_on_the_gpu():
    def program(rank):
        connect(rank)
        untimed = start()
        dist.group.WORLD._enable_collectives_timing()
        untimed.wait(timeout=60.0)
        time.sleep(3 * rank)
        work = start()
        errors = [error_of(each._get_duration) for each in (untimed, work)]
        torch.cuda.synchronize()
        return errors, round(work._get_duration())

    (errors, waiting), (_, late) = values(program, backend="nccl")
    assert "only works if timing was enabled" in errors[0]
    assert "must be completed" in errors[1]
    assert (waiting, late) == (3000, 0)


@needs_hooks
def test_the_hook_hears_of_each_work_once():
    def program(rank):
        connect(rank)
        group, seen = dist.new_group(), []
        errors = [error_of(group._register_on_completion_hook, seen.append)]
        group._enable_collectives_timing()
        group._register_on_completion_hook(seen.append)
        errors.append(error_of(group._register_on_completion_hook, seen.append))
        tensors = [torch.ones(1, device="cuda") for _ in range(3)]
        dist.broadcast(tensors[0], 0, group)
        dist.barrier(group, async_op=True)
        pair = zip((dist.isend, dist.irecv), tensors[1:], strict=True)
        dist.batch_isend_irecv([dist.P2POp(call, it, 1 - rank, group) for call, it in pair])
        dist.destroy_process_group(group)
        assert all(it.time_started <= it.time_finished - it.active_duration for it in seen)
        assert isinstance(seen[0], torch._C._distributed_c10d.WorkInfo)
        kinds = [error.partition(":")[0] for error in errors]
        return kinds, [(it.op_type.name, it.seq, it.active_duration > timedelta()) for it in seen]

    works = [("BROADCAST", 1, True), ("ALLREDUCE", 2, True), ("COALESCED", 1, True)]
    assert values(program, backend="nccl") == [(["ValueError", "DistBackendError"], works)] * 2


@needs_hooks
def test_a_hooks_exception_is_the_reason_of_the_abort():
    def program(rank):
        connect(rank)
        dist.group.WORLD._enable_collectives_timing()
        dist.group.WORLD._register_on_completion_hook(lambda info: info.typo)
        start()
        dist.group.WORLD._wait_for_pending_works()
        return error_of(start)

    result = run(program, 1, backend="nccl")
    reason = "hook for ProcessGroupNCCL: AttributeError: 'WorkInfo' object has no attribute 'typo'"
    assert reason in result.values[0].partition("Original reason for failure was")[2]
    assert reason in " ".join(str(result).split())


@needs_hooks
def test_a_hook_does_not_hold_up_the_gpu_while_the_host_waits_for_a_store():
    def program(rank):
        connect(rank)
        store, seen = dist.distributed_c10d._get_default_store(), []
        dist.group.WORLD._enable_collectives_timing()
        dist.group.WORLD._register_on_completion_hook(lambda info: seen.append(time.sleep(1)))
        total = torch.ones(1, device="cuda")
        for _ in range(2):
            dist.all_reduce(total)
        store.set("total", str(total.item())) if rank else store.wait(["total"])
        dist.group.WORLD._wait_for_pending_works()
        return len(seen), total.item()

    assert values(program, backend="nccl") == [(2, 4)] * 2


@pytest.mark.parametrize(("late_at", "outcome"), [(0, "ok"), (1, "timeout")])
def test_an_ephemeral_timeout_lasts_until_the_next_call_has_ended(late_at, outcome):
    def program(rank):
        backend = connect(rank)
        backend._set_default_timeout(3.0)
        backend._add_ephemeral_timeout(10.0)
        for step in range(2):
            time.sleep(8 * rank * (step == late_at))
            start()
            torch.cuda.synchronize()

    result = run(program, backend="nccl")
    assert (result.outcome == "ok") == (outcome == "ok"), str(result)


def test_an_estimate_is_the_time_that_the_call_takes_and_runs_nothing():
    def program(rank):
        backend, tensor = connect(rank), torch.ones(2**20, device="cuda")
        if rank:
            with dist._time_estimator(device=tensor.device) as estimate:
                dist.all_reduce(tensor)
        backend._enable_collectives_timing()
        torch.cuda.synchronize()
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        return tensor[0].item(), rank and estimate.estimated_time / 1000 / work._get_duration()

    assert values(program, backend="nccl") == [(2, 0), (2, pytest.approx(1))]


def test_estimated_batches_do_not_run_and_estimated_works_are_complete():
    def program(rank):
        connect(rank)
        tensor, works = torch.full([2], float(rank), device="cuda"), []
        if rank:
            with dist._time_estimator(device=tensor.device) as estimate:
                with dist._coalescing_manager(device=tensor.device):
                    dist.broadcast(tensor, 0)
                pair = [dist.P2POp(call, tensor, 0) for call in (dist.isend, dist.irecv)]
                works += *dist.batch_isend_irecv(pair), start()
                works[-1].get_future().wait()
            assert estimate.estimated_time > 0
        dist.all_reduce(tensor)
        return tensor.tolist(), [work.is_completed() and work.wait() for work in works]

    assert values(program, backend="nccl") == [([1, 1], []), ([1, 1], [True, True])]


def test_the_work_of_a_list_all_gather_holds_one_stacked_tensor():
    def program(rank):
        connect(rank)
        time.sleep(rank)
        shares = [torch.zeros(2, device="cuda") for _ in range(2)]
        work = dist.all_gather(shares, torch.full([2], rank + 1.0, device="cuda"), async_op=True)
        (stacked,) = work.get_future().wait()
        return (stacked * 2).tolist(), stacked.device.index, shares[1].tolist()

    assert values(program, backend="nccl") == [([[2, 2], [4, 4]], at, [2, 2]) for at in range(2)]


@pytest.mark.parametrize(
    "hook",
    [
        quantization_hooks.quantization_pertensor_hook,
        quantization_hooks.quantization_perchannel_hook,
        default_hooks.bf16_compress_hook,
    ],
)
def test_ddps_compressing_hooks_average_the_gradients(hook):
    def program(rank):
        torch.cuda.set_device(rank)
        layer = torch.nn.Linear(4, 1, bias=False).cuda()
        model = torch.nn.parallel.DistributedDataParallel(layer)
        model.register_comm_hook(None, hook)
        model(torch.arange(4.0, device="cuda") * (rank + 1)).backward()
        return layer.weight.grad[0].tolist()

    assert values(program, backend="nccl") == [pytest.approx([0, 1.5, 3, 4.5], abs=0.05)] * 2


@pytest.mark.slow
def test_collectives_that_nobody_waits_for_block_the_host_once_the_queue_is_full():
    def program(rank):
        connect(rank)
        began, times = time.monotonic(), []
        time.sleep(5 * rank)
        for count in (QUEUE_DEPTH, 2):
            for _ in range(count):
                start()
            times.append(round(time.monotonic() - began))
        return times

    assert values(program, backend="nccl")[0] == [0, 5]


def test_variables_are_read_as_strictly_as_by_torch(monkeypatch):
    def program(rank):
        errors = []
        for name, value in (("BLOCKING_WAIT", "2"), ("ASYNC_ERROR_HANDLING", "yes")):
            with monkeypatch.context() as patch:
                patch.setenv(f"TORCH_NCCL_{name}", value)
                errors.append(error_of(dist.ProcessGroupNCCL, dist.HashStore(), 0, 1))
        return errors

    invalid = "RuntimeError: Invalid value for environment variable: TORCH_NCCL_"
    assert values(program, 1, backend="nccl") == [
        [f"{invalid}BLOCKING_WAIT", f"{invalid}ASYNC_ERROR_HANDLING"]
    ]
