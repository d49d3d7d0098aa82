"""Pinning the host's memory through the CUDA runtime, and counting what torch has pinned."""

import torch
from torch.distributed._state_dict_utils import _copy_state_dict, _create_cpu_state_dict

from tests.running import error_of, lines, run, values


def test_a_range_is_pinned_from_its_registration_to_its_end():
    def program(rank):
        cudart, x = torch.cuda.cudart(), torch.zeros(1024)
        start, seen = x.data_ptr(), [x.is_pinned()]
        assert cudart.cudaHostRegister(start, x.nbytes, 0) == cudart.cudaError.success
        seen += x.is_pinned(), x[8:].is_pinned(), x.clone().is_pinned(), x.pin_memory() is x
        codes = [
            cudart.cudaHostRegister(start + x.nbytes - 1, 2, 0),
            cudart.cudaHostRegister(start - 1, 2, 0),
            cudart.cudaHostRegister(start - 1, 1, 0),
            cudart.cudaHostRegister(start, 0, 0),
            cudart.cudaHostUnregister(start + 4),
            cudart.cudaHostUnregister(start),
        ]
        error = error_of(torch.cuda.check_error, cudart.cudaHostUnregister(start))
        return [*seen, x.is_pinned()], list(map(int, codes)), error

    seen, codes, error = values(program, 1, gpus=1)[0]
    assert seen == [False, True, True, False, True, False]
    assert codes == [712, 712, 0, 1, 713, 0]
    assert error.startswith("CudaError: pointer does not correspond to a registered memory region")


def test_a_checkpoint_is_staged_in_shared_pinned_memory():
    def program(rank):
        state = {"w": torch.arange(4.0, device="cuda")}
        staged = _create_cpu_state_dict(state, pin_memory=True, share_memory=True)
        _copy_state_dict(state, staged, non_blocking=True)
        torch.cuda.synchronize()
        return staged["w"].is_pinned(), staged["w"].is_shared(), staged["w"].tolist()

    assert values(program, gpus=1) == [(True, True, [0, 1, 2, 3])] * 2


def test_a_copy_to_registered_memory_does_not_wait_and_so_can_race():
    def program(rank):
        staged = torch.zeros(4)
        torch.cuda.cudart().cudaHostRegister(staged.data_ptr(), staged.nbytes, 0)
        staged.copy_(torch.ones(4, device="cuda"), non_blocking=True)
        return staged.sum().item()

    (finding,) = run(program, 1, gpus=1).findings
    assert finding.code == "stream-race"
    assert "return staged.sum().item()" in lines(finding, 0)


def test_the_hosts_statistics_count_pinned_blocks_in_powers_of_two():
    def program(rank):
        torch.cuda.init()
        kept = torch.empty(1000, dtype=torch.uint8, pin_memory=True)
        torch.empty(16).pin_memory()
        first = torch.cuda.host_memory_stats()
        torch.cuda.reset_peak_host_memory_stats()
        names = "allocated_bytes.current", "allocated_bytes.peak", "num_host_alloc"
        later = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
        return [first[name] for name in names], later, kept.is_pinned()

    assert values(program, 1, gpus=1) == [([1024, 1088, 2], 1024, True)]
