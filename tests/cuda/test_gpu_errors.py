"""The fault gpu_error."""

import pytest
import torch
import torch.distributed as dist

from emulator.errors import MachineError
from tests.running import error_of, lines, run, scenario, verdict

ECC = "AcceleratorError: CUDA error: uncorrectable ECC error encountered"


def test_every_later_call_on_that_gpu_raises_and_others_work(isolation):
    def program(rank):
        x = torch.ones(2, device=1)  # the current device stays 0
        dist.all_reduce(x)
        on_it = [
            lambda: dist.all_reduce(x),
            lambda: x + 1,
            lambda: x.cpu(),
            lambda: torch.ones(1, device=1),
            lambda: torch.cuda.synchronize(1),
        ]
        errors = {error_of(call).partition("\n")[0] for call in on_it}
        dist.all_reduce(on_the_cpu := torch.ones(1))
        return errors, (on_the_cpu.cuda(0) + 1).item()

    faults = ["gpu_error: {rank: 0, before: all_reduce, nth: 2}"]
    result = run(program, 1, gpus=2, faults=faults, isolation=isolation)
    assert result.passed, str(result)
    assert result.values == [({ECC}, 2)]


def train(rank):
    x = torch.ones(2, device="cuda")
    for _ in range(3):
        dist.all_reduce(x)
        torch.cuda.synchronize()
    return x[0].item()


def test_after_a_collective_the_next_call_raises():
    fault = "gpu_error: {rank: 1, after: all_reduce, message: unspecified launch failure}"
    result = run(train, backend="nccl", faults=[fault], teardown=True)
    assert verdict(result) == ("crash", "exception", [1])
    assert result.ranks[1].error.message.startswith("CUDA error: unspecified launch failure\n")
    assert lines(result.findings[0], 1)[0] == "torch.cuda.synchronize()"


def test_a_restart_gets_a_sound_gpu():
    faults = ["gpu_error: {rank: 1, before: all_reduce, nth: 2}"]
    result = run(train, backend="nccl", faults=faults, max_restarts=1)
    assert (result.outcome, result.restarts, result.values) == ("ok", 1, [8, 8])


@pytest.mark.parametrize("gpus", [0, 2])
def test_it_does_not_fire_on_a_rank_that_uses_no_gpu(gpus):
    faults = ["gpu_error: {rank: 1, before: all_reduce}"]
    result = run(lambda rank: dist.all_reduce(torch.ones(1)), gpus=gpus, faults=faults)
    assert not result.passed
    assert "before the rank had used a GPU" in result.faults[0].why_not


STEPS = """
    {world: 2, backend: nccl, data: false, steps: [all_reduce],
     faults: [gpu_error: {rank: 1, before: all_reduce}]}
"""


def test_steps_without_data_get_tensors_for_it():
    result = scenario(STEPS)
    assert verdict(result) == ("crash", "exception", [1])
    assert any("gpu_error" in notice for notice in result.notices)


def test_hardware_mode_says_that_it_cannot_inject_it():
    with pytest.raises(MachineError, match="only for virtual GPUs"):
        scenario(STEPS, hardware=True)
