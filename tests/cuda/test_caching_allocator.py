"""Reserved memory follows torch's caching allocator."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from emulator.cuda.caching_allocator import CachingAllocator
from tests.running import values

MIB = 1 << 20


def megabytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8, device="cuda")


def test_a_freed_block_serves_its_own_stream_until_the_cache_is_emptied():
    def program(rank):
        seen = []
        for stream, size in ((None, 3), (None, 100), (None, 60), (torch.cuda.Stream(), 60)):
            with torch.cuda.stream(stream):
                megabytes(size)
            seen.append(torch.cuda.memory_reserved() // MIB)
        torch.cuda.empty_cache()
        return seen, torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved() // MIB

    assert values(program, 1, gpus=1) == [([20, 120, 120, 180], 0, 180)]


@pytest.mark.parametrize(("settings", "reserved"), [("", 300), ("expandable_segments:True", 200)])
def test_expandable_segments_leave_no_gaps(monkeypatch, settings, reserved):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)

    def one_by_one(rank):
        for size in (100, 200):
            megabytes(size)
        return torch.cuda.max_memory_reserved() // MIB

    assert values(one_by_one, 1, gpus=1) == [reserved]


@given(st.lists(st.tuples(st.integers(2, 64), st.integers(0, 1), st.integers(0, 20)), max_size=40))
def test_blocks_never_overlap_and_all_memory_comes_back(requests):
    allocator, held = CachingAllocator(), []
    for size, stream, freed in requests:
        held.append(allocator.take(size * MIB, stream, limit=256 * MIB))
        assert held[-1].size >= size * MIB
        if freed < len(held):
            allocator.freed.append(held.pop(freed))
        ordered = sorted(held, key=lambda block: block.address)
        assert all(a.address + a.size <= b.address for a, b in itertools.pairwise(ordered))
    allocator.freed += held
    allocator.empty_cache()
    assert allocator.reserved(0) == 0
