"""What `torch.cuda` and `torch.accelerator` answer, and to whom."""

import json
import os
import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.cuda import Event, device_count

from emulator.cuda.devices import current_gpus
from emulator.runtime.function_modes import all_modes
from tests.running import error_of, lines, run, values


def test_each_rank_has_a_current_device_of_its_own(isolation):
    def program(rank):
        torch.accelerator.set_device_index(rank)
        dist.barrier()
        with torch.cuda.device(2):
            within = torch.accelerator.current_device_index()
        kind = torch.accelerator.current_accelerator().type
        return kind, device_count(), within, torch.cuda.current_device()

    assert values(program, gpus=3, isolation=isolation) == [("cuda", 3, 2, 0), ("cuda", 3, 2, 1)]


def test_a_gpu_that_is_not_there_is_an_invalid_ordinal():
    def program(rank):
        return error_of(torch.cuda.set_device, 2), error_of(torch.ones, 1, device="cuda:2")

    errors = values(program, 1, gpus=2)[0]
    assert all("CUDA error: invalid device ordinal" in error for error in errors)


def test_cuda_visible_devices_narrows_and_renumbers_until_cuda_is_first_used(isolation):
    def program(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = ["3,1", "2,9,0", ""][rank]
        if not torch.cuda.is_available():
            return error_of(torch.ones(1).cuda)
        torch.ones(1).cuda()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        return [current_gpus().physical(index) for index in range(torch.cuda.device_count())]

    expected = [[3, 1], [2], "RuntimeError: No CUDA GPUs are available"]
    assert values(program, 3, gpus=4, isolation=isolation) == expected


def test_a_ranks_thread_sees_its_gpus_and_starts_on_the_first(isolation):
    def program(rank):
        torch.cuda.set_device(1)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.ones(1).cuda().get_device()))
        thread.start()
        thread.join()
        return seen

    assert values(program, 1, gpus=2, isolation=isolation) == [[0]]


def outside():
    return (
        torch.cuda.is_available(),
        torch.accelerator.current_accelerator(),
        torch.get_device_module(),
        torch.cuda.is_initialized(),
        torch.cuda._is_compiled(),
    )


def test_code_outside_the_ranks_notices_nothing_and_all_is_put_back():
    def namespaces():
        owners = (
            torch._C,
            torch.cuda,
            torch.cuda.nvtx,
            torch.Tensor,
            torch.UntypedStorage,
            dist.Reducer,
        )
        return [dict(vars(owner)) for owner in owners], type(torch.cuda), torch.Generator, Event

    asked, answered, seen = threading.Event(), threading.Event(), []

    def bystander():
        asked.wait()
        seen.append(outside())
        answered.set()

    def program(rank):
        assert torch.get_device_module() is torch.cuda
        torch.ones(1).cuda()
        asked.set()
        answered.wait()

    before, names, thread = outside(), namespaces(), threading.Thread(target=bystander)
    thread.start()
    values(program, 1, gpus=1)
    thread.join()
    assert seen == [before] == [outside()]
    assert namespaces() == names


def test_without_gpus_no_mode_is_on_the_stack():
    assert values(lambda rank: len(all_modes()), 1, gpus=0) == [0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_race_is_found_at_its_line(device):
    def program(rank):
        x = torch.ones(4, device=device)
        work = dist.all_reduce(x, async_op=True)
        x.add_(1)
        work.wait()

    assert "x.add_(1)" in lines(run(program, gpus=2).findings[0], 0)


def test_each_gpu_has_random_numbers_apart_from_the_cpus(isolation):
    def program(rank):
        torch.manual_seed(5)
        cpu = torch.get_rng_state()
        first, state = torch.rand(2, device=0).tolist(), torch.cuda.get_rng_state(0)
        dist.barrier()
        second, elsewhere = torch.rand(2, device=0).tolist(), torch.rand(2, device=1).tolist()
        torch.cuda.set_rng_state(state, 0)
        again = torch.rand(2, device=0).tolist()
        return first == elsewhere, first != second == again, cpu.equal(torch.get_rng_state())

    assert values(program, gpus=2, isolation=isolation) == [(True, True, True)] * 2


def test_unseeded_numbers_differ_between_ranks_and_repeat_between_runs():
    first, second = (values(lambda rank: torch.rand(1, device=0).item(), gpus=1) for _ in "12")
    assert first == second
    assert first[0] != first[1]


def test_a_generator_serves_only_its_own_kind_of_device():
    def program(rank):
        own, cpu = torch.Generator(device="cuda").manual_seed(1), torch.Generator()
        draws = [torch.rand(1, device="cuda", generator=own).item() for _ in range(2)]
        assert torch.rand(1, device="cuda", generator=own.manual_seed(1)) == draws[0] != draws[1]
        assert isinstance(own, torch.Generator)
        assert isinstance(pickle.loads(pickle.dumps(cpu)), torch.Generator)
        return error_of(torch.rand, 1, generator=own), error_of(
            torch.rand, 1, generator=cpu, device=0
        )

    assert values(program, 1, gpus=1)[0] == (
        "RuntimeError: Expected a 'cpu' device type for generator but found 'cuda'",
        "RuntimeError: Expected a 'cuda' device type for generator but found 'cpu'",
    )


def test_memory_queries_count_the_ranks_live_tensors():
    def program(rank):
        x = torch.empty(1024, device=1)
        x.repeat(2)
        held = torch.cuda.memory_allocated(1), torch.accelerator.max_memory_allocated(1)
        free, total = torch.cuda.mem_get_info(1)
        assert "Allocated memory" in torch.cuda.memory_summary(1)
        x.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(1)
        return *held, total - free, torch.cuda.max_memory_reserved(1), torch.cuda.memory_allocated()

    assert values(program, gpus=2) == [(4096, 12288, 4096, 0, 0)] * 2


def test_a_stream_is_current_within_its_block():
    def program(rank):
        side, generic = torch.cuda.Stream(1), torch.Stream("cuda")
        with torch.cuda.stream(side):
            assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (side, 1)
            torch.ones(1).cuda().record_stream(side)
        with generic:
            assert torch.accelerator.current_stream() == generic != side
        assert isinstance(side, torch.cuda.Stream)
        return torch.cuda.current_stream() == torch.cuda.default_stream(0)

    assert values(program, 1, gpus=2) == [True]


def test_events_measure_virtual_time():
    def program(rank):
        start, end = Event(enable_timing=True), torch.Event(enable_timing=True)
        start.record()
        time.sleep(2)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    assert values(program, 1, gpus=1) == [pytest.approx(2000, abs=1)]


@pytest.mark.parametrize("polls", [False, True])
def test_what_is_pending_passes_from_stream_to_stream_by_an_event(polls):
    def program(rank):
        x, side = torch.ones(1).cuda(), torch.cuda.Stream()
        dist.all_reduce(x)
        x.item()
        time.sleep(rank)
        with torch.cuda.stream(side):
            dist.all_reduce(x)
        was_idle = torch.cuda.current_stream().query(), side.query()
        side.record_event().wait()
        while polls and not torch.cuda.current_stream().query():
            pass
        torch.cuda.current_stream().synchronize()
        return was_idle, side.query(), x.item()

    assert values(program, backend="nccl") == [((True, False), True, 4)] * 2


def test_what_needs_the_real_driver_is_refused_by_name():
    result = run(lambda rank: torch.cuda.current_blas_handle(), 1, gpus=1)
    assert result.findings[0].code == "unsupported"
    assert "torch.cuda.current_blas_handle" in str(result)


@pytest.mark.parametrize("kinds", [["CUDA"], ["CPU", "CUDA"]])
def test_a_profile_of_cuda_shows_the_operators_and_no_complaint(isolation, kinds):
    def program(rank):
        activities = {getattr(torch.profiler.ProfilerActivity, kind) for kind in kinds}
        with torch.profiler.profile(activities=activities) as profile:
            torch.ones(2, device=rank).sigmoid()
        table = profile.key_averages().table(sort_by="self_cuda_time_total")
        return "aten::sigmoid" in table, activities <= torch.profiler.supported_activities()

    result = run(program, 1, gpus=1, isolation=isolation)
    assert result.values == [(True, True)], str(result)
    assert "Failed to record" not in result.ranks[0].stderr


def test_an_exported_profile_says_what_each_nccl_call_was_about(isolation, tmp_path):
    def program(rank):
        group, share = dist.new_group([0, 2]), torch.ones(3, device=rank)
        if rank == 1:
            return None
        with torch.profiler.profile() as profile:
            dist.all_gather([share.clone(), share.clone()], share, group, async_op=True).wait()
        profile.export_chrome_trace(f"{tmp_path}/{rank}.json")
        return [event.name for event in profile.events()].count("record_param_comms")

    assert values(program, 3, backend="nccl", isolation=isolation) == [2, None, 2]
    trace = json.loads((tmp_path / "2.json").read_text())
    events = trace if isolation == "thread" else trace["traceEvents"]
    call, wait = (event["args"] for event in events if event["name"] == "record_param_comms")
    assert (call["Collective name"], wait["Collective name"]) == ("all_gather", "wait")
    assert (call["dtype"], call["In msg nelems"], call["Out msg nelems"]) == ("Float", 3, 6)
    assert (call["Process Group Ranks"], call["Global rank stride"]) == ("[0, 2]", 2)
