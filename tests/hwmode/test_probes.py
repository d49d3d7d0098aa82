"""The GPU path, as far as it goes without a GPU: on real Gloo's Work, and on made-up results."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dryrank
from emulator.c10d import torch_groups
from emulator.c10d.first_barrier import AssignedGpu
from emulator.runtime.rank_base import any_rank
from hwmode.rank import operations, pending_ops, probes
from hwmode.record.errors import ErrorCause, cause_of

RESULTS = torch._C._distributed_c10d.WorkResult


@pytest.fixture(scope="module", autouse=True)
def worker_pool():
    with dryrank.keep_warm():
        yield


def test_an_error_on_a_stream_is_in_the_trace_and_the_program_still_gets_it():
    def program(rank):
        """Like UCC's, Gloo's Work is complete after an error, which its wait() raises."""
        state = torch_groups.state_of(dist.group.WORLD)
        assert probes._backend_on_gpus(state) == "gloo"
        pending_ops.host_probe = lambda kind, work: probes.stream_probe(state, work, 0)
        torch.cuda.is_current_stream_capturing = bool
        torch.cuda.device = contextlib.nullcontext
        dist.all_reduce(torch.ones(4))
        if rank == 0:
            with pytest.raises(RuntimeError, match="Connection"):
                dist.all_reduce(torch.ones(4))

    result = dryrank.run(program, 2, "gloo", hardware=True, deadline=60)
    calls = [call for call in result.trace["calls"] if call["rank"] == 0]
    assert ["Connection" in call.get("error", "") for call in calls] == [False, True]
    assert [(rank.status, rank.stderr) for rank in result.ranks] == [("finished", "")] * 2


def test_a_real_backend_gets_the_assigned_gpu_in_a_groups_first_barrier_only():
    def program(rank):
        any_rank().part(AssignedGpu).index = 5
        write, passed = operations.write_call, []

        def note_device_ids(*args):
            passed.append((written := write(*args))[2])
            return written

        operations.write_call = note_device_ids
        dist.barrier()
        dist.barrier()
        dist.new_group().barrier(options := dist.BarrierOptions()).wait()
        options.device_ids = [3]
        dist.new_group().barrier(options).wait()
        return passed

    result = dryrank.run(program, 2, "gloo", hardware=True, deadline=60)
    assert result.values == [[[5], [], [5], [3]]] * 2


@pytest.fixture
def nccl_probe(monkeypatch):
    """The Work has no wait(), since NCCL's would abort the communicator."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(probes, "_backend_on_gpus", lambda state: "nccl")
    monkeypatch.setattr(probes, "_is_completed", lambda work: work.is_over)

    def make(is_over, result):
        future = torch.futures.Future()
        if isinstance(result, RESULTS):
            future.set_result(int(result))
        answer = mock.Mock(side_effect=[result if isinstance(result, Exception) else future])
        work = types.SimpleNamespace(is_over=is_over, get_future_result=answer)
        return probes.stream_probe(None, work, 0)

    return make


@pytest.mark.parametrize(
    ("result", "cause"), [(RESULTS.TIMEOUT, ErrorCause.TIMEOUT), (RESULTS.COMM_ERROR, None)]
)
def test_nccls_work_that_is_complete_with_an_error_has_failed(nccl_probe, result, cause):
    with pytest.raises(RuntimeError, match="NCCL") as raised:
        nccl_probe(True, result)()
    assert cause_of(str(raised.value)) is cause


@pytest.mark.parametrize("result", [RESULTS.SUCCESS, None, RuntimeError("not implemented")])
def test_nccls_work_that_is_complete_with_no_error_has_succeeded(nccl_probe, result):
    assert nccl_probe(True, result)() is True


def test_nccls_work_goes_on_after_a_timeout_until_it_is_complete(nccl_probe):
    assert nccl_probe(False, RESULTS.TIMEOUT)() is False
