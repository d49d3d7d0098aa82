"""The size of a virtual GPU, running out of it, and filling another rank's."""

import json
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import dryrank
from emulator.errors import InputError
from tests.running import error_of, lines, run, scenario, values, verdict

MIB = 2**20
HUGE = 10**15  # elements, more than any host's address space


def mebibytes(count, device="cuda"):
    return torch.empty(count * MIB, dtype=torch.uint8, device=device)


def describe_the_gpu(rank):
    total = torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.mem_get_info() == (total, total)
    return torch.cuda.get_device_name(), torch.cuda.get_device_capability(), total // 2**30


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("NVIDIA H100 80GB HBM3", (9, 0), 80)),
        ({"cluster": {"gpu": "v100"}}, ("Tesla V100-SXM2-32GB", (7, 0), 32)),
        ({"cluster": {"gpu": "l40s"}, "gpu_memory": "2GiB"}, ("NVIDIA L40S", (8, 9), 2)),
        ({"gpu_memory": 2**32}, ("NVIDIA H100 80GB HBM3", (9, 0), 4)),
    ],
)
def test_a_gpu_is_the_clusters_with_the_memory_that_was_asked_for(options, expected):
    assert values(describe_the_gpu, 1, gpus=1, **options) == [expected]


@pytest.mark.parametrize("size", ["lots", 16, "-1GiB", True, "1e30", [1]])
def test_a_bad_size_is_an_error_in_the_input(size):
    with pytest.raises(InputError, match=r"^gpu_memory: expected a size"):
        run(describe_the_gpu, gpu_memory=size)


def test_a_program_can_catch_the_error_and_go_on_with_less(isolation):
    def program(rank):
        batch = 64
        while True:
            try:
                inputs = mebibytes(batch)
                outputs = inputs + 1
                break
            except torch.cuda.OutOfMemoryError as error:
                message, inputs, batch = str(error), None, batch // 2
        dist.all_reduce(outputs[:1])
        return batch, torch.cuda.memory_stats()["num_ooms"], torch.cuda.memory_allocated(), message

    result = run(program, backend="nccl", gpu_memory="10MiB", isolation=isolation)
    assert (result.outcome, result.findings) == ("ok", [])
    assert result.values[1][:3] == (4, 4, 8 * MIB)
    assert result.values[1][3].startswith(
        "CUDA out of memory. Tried to allocate 8.00 MiB. GPU 1 has a total capacity of 10.00 MiB "
        "of which 2.00 MiB is free."
    )


def test_a_fraction_limits_one_gpu():
    def program(rank):
        torch.cuda.set_per_process_memory_fraction(0.25, 1)
        assert "2.00 MiB allowed; " in error_of(mebibytes, 3, "cuda:1")
        assert error_of(mebibytes, 2, "cuda:1") is error_of(mebibytes, 8, "cuda:0") is None
        assert error_of(torch.cuda.set_per_process_memory_fraction, 1).startswith("TypeError")
        assert error_of(torch.cuda.set_per_process_memory_fraction, 1.5).startswith("ValueError")
        return torch.cuda.get_per_process_memory_fraction(1), torch.cuda.mem_get_info(1)[1]

    assert values(program, 1, gpus=2, gpu_memory="8MiB") == [(0.25, 8 * MIB)]


def leak(rank):
    weights = mebibytes(3)
    small = [torch.ones(1, device="cuda") for _ in range(3)]
    kept = []
    for _ in range(9):
        dist.all_reduce(small[0])
        kept.append(mebibytes(rank * 16))
    return len(weights)


def test_the_finding_has_the_line_the_peak_and_what_held_the_memory(isolation):
    result = run(leak, backend="nccl", gpu_memory="64MiB", teardown=True, isolation=isolation)
    assert verdict(result) == ("crash", "out-of-memory", [1])
    (finding,) = result.findings
    assert result.ranks[1].error.type == "OutOfMemoryError"
    assert "kept.append(mebibytes(rank * 16))" in lines(finding, 1)
    assert "16.00 MiB more" in finding.message
    assert "a peak of 51.00 MiB" in finding.message
    assert "held 51.00 MiB in 4 tensors" in finding.text
    assert [rank.peak_gpu_bytes // MIB for rank in result.ranks] == [3, 51]


def test_holders_are_told_apart_by_their_lines_and_the_freed_are_left_out():
    def program(rank):
        freed = torch.empty(MIB, device="cuda")
        del freed
        weights = torch.empty(MIB // 2, device="cuda")
        states = [torch.empty(MIB // 2, device="cuda") for _ in range(2)]
        return weights, states, torch.empty(MIB, device="cuda")

    rows = run(program, 1, gpus=1, gpu_memory="8MiB").findings[0].detail.rows
    assert [(row.text, row.places[0].source.split()[0]) for row in rows[1:]] == [
        ("held 4.00 MiB in 2 tensors from", "states"),
        ("held 2.00 MiB in 1 tensor from", "weights"),
    ]


def test_an_imitated_error_stays_an_exception():
    message = "CUDA out of memory. Tried to allocate 2.00 GiB."
    options = {"rank": 1, "before": "barrier", "error": "OutOfMemoryError", "message": message}
    result = run(lambda rank: dist.barrier(), faults=[{"raise": options}])
    assert verdict(result) == ("crash", "exception", [1])


def test_a_tensor_that_is_too_large_is_never_made_on_the_host():
    def program(rank):
        count, one = 2**28, torch.ones(1, device="cuda")
        makers = [
            lambda: torch.zeros(count, device="cuda"),
            lambda: torch.randn((2**14, 2**14), device="cuda"),
            lambda: torch.full(size=[count], fill_value=1, device="cuda"),
            lambda: torch.randint(0, 9, [count], device="cuda"),
            lambda: torch.arange(count, device="cuda"),
            lambda: torch.eye(2**14, device="cuda"),
            lambda: torch.ones(1).expand(count).cuda(),
            lambda: torch.ones_like(one.expand(count)),
            lambda: one.new_ones(count),
            lambda: one.repeat(count),
            lambda: one.expand(HUGE) * 2,
            lambda: one.untyped_storage().resize_(HUGE),
        ]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        errors = {error_of(make).partition(":")[0] for make in makers}
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before
        return errors, growth < 1.5, torch.cuda.memory_allocated()

    found = values(program, 1, gpus=1, gpu_memory="16MiB", isolation="process")
    assert found == [({"OutOfMemoryError"}, True, 512)]


def test_what_takes_no_memory_does_not_run_out():
    def program(rank):
        one = torch.ones(1, device="cuda")
        one.expand(2**30)
        one.new_empty(2**30, device="meta")
        torch.zeros(2**15, 2**15, layout=torch.sparse_coo, device="cuda").clone()
        torch.Tensor._make_wrapper_subclass(Wrapper, [2**30], device="cuda")
        with FakeTensorMode():
            torch.empty(2**30, device="cuda")
        return error_of(torch.zeros, -1, -(2**40), device="cuda").partition(":")[0]

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return NotImplemented

    assert values(program, 1, gpus=1, gpu_memory="1MiB") == ["RuntimeError"]


def test_a_tensor_that_only_the_host_refuses_leaves_the_run_undecided():
    result = run(lambda rank: torch.zeros(2**48, device="cuda"), 1, gpus=1, gpu_memory="1024TiB")
    assert verdict(result) == ("undecided", "unsupported", [])
    assert "fits the GPU but not the host" in result.findings[0].message


def test_the_peak_is_of_the_fullest_gpu_and_outlasts_a_reset_and_a_kill(isolation):
    def program(rank):
        if rank:
            mebibytes(5, "cuda:2"), mebibytes(2, "cuda:3")
            torch.cuda.reset_peak_memory_stats(2)
        dist.barrier()

    faults = ["crash: {rank: 1, before: barrier}"]
    result = run(program, gpus=4, faults=faults, isolation=isolation)
    assert [rank.peak_gpu_bytes for rank in result.ranks] == [0, 5 * MIB]


STEPS = "{world: 2, backend: nccl, data: false, steps: [all_reduce: {bytes: 2MiB}], %s}"


def test_a_scenario_sets_the_size_and_the_caller_overrides_it():
    assert scenario(STEPS % "gpu_memory: 1MiB").findings[0].code == "out-of-memory"
    assert scenario(STEPS % "gpu_memory: 1MiB", gpu_memory="1GiB").outcome == "ok"
    assert scenario(STEPS % "seed: 0").ranks[0].peak_gpu_bytes is None


def test_a_replay_file_keeps_the_size(tmp_path):
    file = tmp_path / "found.json"
    steps = {"world": 2, "backend": "nccl", "steps": [{"all_reduce": {"bytes": "2MiB"}}]}
    dryrank.explore(steps, gpu_memory="1MiB", runs=2, workers=1, save=file)
    assert json.loads(Path(file).read_text())["options"]["gpu_memory"] == MIB
    assert dryrank.replay(file).findings[0].code == "out-of-memory"


@pytest.mark.ranks(1, gpus=1, gpu_memory="3MiB", isolation="thread")
def test_the_marker_sets_the_size():
    assert torch.cuda.mem_get_info()[1] == 3 * MIB


def test_ranks_that_fill_the_first_gpu_of_their_nodes_get_one_warning():
    def program(rank):
        stray = torch.ones(1024, device="cuda:0")
        dist.all_reduce(stray.cuda(torch.cuda.current_device()))

    result = run(program, 4, backend="nccl", nodes=2)
    (finding,) = result.findings
    assert (result.outcome, finding.code, finding.culprits) == ("ok", "wrong-gpu", [1, 3])
    assert finding.message == "ranks 1, 3 take memory on the GPUs of ranks 0, 2"
    assert lines(finding, 3)[0] == 'stray = torch.ones(1024, device="cuda:0")'


def two_gpus_each(rank):
    dist.barrier()  # on the GPU that has the rank's number, which for rank 1 is one of rank 0's
    return [mebibytes(1, 2 * rank + n).numel() for n in range(2)]


def all_on_one_gpu(rank):
    torch.cuda.set_device(0)
    dist.all_reduce(mebibytes(1))


def all_on_every_gpu(rank):
    torch.cuda.set_device(rank)
    for device in range(2):
        dist.all_reduce(mebibytes(1, device))


def no_rank_chooses(rank):
    return [mebibytes(1, device).numel() for device in range(2)]


def a_scalar_strays(rank):
    dist.all_reduce(torch.ones(1, device=0).cuda(rank))


@pytest.mark.parametrize(
    ("program", "backend"),
    [
        (two_gpus_each, "nccl"),
        (all_on_one_gpu, "gloo"),
        (all_on_every_gpu, "gloo"),
        (no_rank_chooses, "gloo"),
        (a_scalar_strays, "nccl"),
    ],
)
def test_gpus_that_are_spare_or_shared_on_purpose_get_no_warning(program, backend):
    assert run(program, backend=backend, gpus=4).findings == []


@pytest.mark.parametrize(("elements", "codes"), [(1000, []), (10**6, ["wrong-gpu"])])
def test_only_large_tensors_in_gathered_objects_are_warned_of(elements, codes):
    def program(rank):
        dist.all_gather_object([None, None], torch.zeros(elements, device="cuda"))

    assert [finding.code for finding in run(program, backend="nccl").findings] == codes
