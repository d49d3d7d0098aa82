"""The right values from the less common parts of `torch.cuda`."""

import pytest
import torch
from torch.cuda._device_limits import GPULimits

from tests.running import error_of, run, values


def test_a_stream_is_found_again_by_its_numbers():
    def program(rank):
        side = torch.cuda.Stream(1, priority=-9)
        ids = {name: getattr(side, name) for name in ("stream_id", "device_index", "device_type")}
        torch._C._cuda_setStream(**ids)
        assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (side, 1)
        assert torch._C._cuda_getCurrentStream(1) == tuple(ids.values())
        assert torch._C._cuda_getCurrentRawStream(1) == side.cuda_stream == side.native_handle
        again = [torch.cuda.Stream(**ids), torch.Stream(**ids), torch.Stream(*ids.values())]
        again += torch.cuda.ExternalStream(side.cuda_stream), torch.accelerator.current_stream()
        assert all(stream is side for stream in again)
        assert torch.cuda.get_stream_from_external(0, 0) is torch.cuda.default_stream(0)
        event = side.record_event()
        return side.priority, error_of(event.record, torch.cuda.default_stream(0))

    error = "RuntimeError: Event device 1 does not match recording stream's device 0."
    assert values(program, 1, gpus=2) == [(-3, error)]


def test_a_lazy_call_waits_until_cuda_is_initialized():
    def program(rank):
        calls = []
        torch.cuda._lazy_call(lambda: calls.append(torch.cuda.current_device()))
        torch.cuda._set_rng_state_offset(8, 1)
        before = list(calls), torch.cuda.is_initialized()
        torch.cuda._lazy_init()
        torch.cuda._lazy_call(lambda: calls.append("at once"))
        return before, calls, torch.cuda._get_rng_state_offset(1)

    assert values(program, gpus=2) == [(([], False), [0, "at once"], 8)] * 2


def test_each_rank_reads_its_own_settings_back():
    def program(rank):
        torch.cuda.set_sync_debug_mode(["default", "warn"][rank])
        torch.cuda.set_device(rank)
        torch.distributed.barrier()
        contexts = [torch._C._cuda_hasPrimaryContext(index) for index in range(2)]
        return torch.cuda.get_sync_debug_mode(), contexts

    assert values(program, gpus=2) == [(0, [True, False]), (1, [False, True])]


@pytest.mark.parametrize(
    ("gpu", "arch", "bandwidth", "shared"),
    [("a100", "sm_80", 2039, 163), ("h200", "sm_90", 4800, 227), ("l40s", "sm_89", 864, 99)],
)
def test_the_properties_agree_with_the_gpus_published_figures(gpu, arch, bandwidth, shared):
    def program(rank):
        properties = torch.cuda.get_device_properties()
        assert isinstance(properties, torch.cuda._CudaDeviceProperties)
        assert torch.cuda._raw_device_uuid_nvml() == [f"GPU-{properties.uuid}"]
        gigabytes = round(GPULimits(torch.device(0)).get_memory_bandwidth_Bps() / 1e9)
        return torch.cuda.get_arch_list(), gigabytes, properties.shared_memory_per_block_optin

    assert values(program, 1, gpus=1, cluster={"gpu": gpu}) == [([arch], bandwidth, shared * 1024)]


def test_the_accelerators_graph_replays():
    if not hasattr(torch.accelerator, "Graph"):
        pytest.skip("this torch has none")

    def program(rank):
        x, graph = torch.zeros(1, device="cuda"), torch.accelerator.Graph()
        with torch.Stream(), graph:
            x += 1
        graph.replay()
        graph.replay()
        return x.item()

    assert values(program, 1, gpus=1) == [2]


class OwnEvent(torch.cuda.Event):
    pass


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (OwnEvent, "a subclass of torch.cuda.Event"),
        (lambda: torch.cuda.ExternalStream(0x7F00), "a CUDA stream that was made outside torch"),
        (lambda: torch.cuda.Event.from_ipc_handle(0, b""), "torch.cuda.Event.from_ipc_handle"),
        (lambda: torch.cuda.nccl.unique_id(), "torch.cuda.nccl.unique_id"),
        (lambda: torch._C._cuda_cudaHostAllocator(), "torch._C._cuda_cudaHostAllocator"),
    ],
)
def test_a_refusal_names_what_the_program_called(call, name):
    result = run(lambda rank: call(), 1, gpus=1)
    assert (result.outcome, result.findings[0].code) == ("undecided", "unsupported")
    assert name in " ".join(str(result).split())
