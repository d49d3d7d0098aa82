"""The program finds only its own modes on the stack of torch function modes."""

import torch
import torch.distributed as dist
from torch.overrides import BaseTorchFunctionMode

from emulator.runtime.function_modes import all_modes
from tests.running import error_of, values


def test_the_program_counts_reads_and_pops_only_its_own_modes():
    def program(rank):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        assert (len(all_modes()), torch._C._len_torch_function_stack()) == (2, 0)
        leaked = BaseTorchFunctionMode().__enter__()
        assert torch._C._len_torch_function_stack() == 1
        assert torch._C._get_function_stack_at(0) is leaked
        assert torch._C._pop_torch_function_stack() is leaked
        assert "empty mode stack" in error_of(torch._C._pop_torch_function_stack)
        work.wait()
        return torch.ones(1).cuda().is_cuda

    assert values(program, gpus=1) == [True, True]


def test_a_leaked_default_device_is_counted_and_popped_from_below():
    def program(rank):
        torch.device("meta").__enter__()
        depth = torch._C._len_torch_function_stack()
        popped = torch._C._pop_torch_function_stack()
        return depth, popped.device.type, torch.ones(1).is_cpu, torch.ones(1).cuda().is_cuda

    assert values(program, 1, gpus=1) == [(1, "meta", True, True)]
