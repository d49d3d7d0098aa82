"""Payloads that are large enough for shared memory arrive as small ones do."""

import contextlib
import gc
import os
import resource
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from emulator.model import segments
from emulator.model.borrowed_buffers import BLOCK
from tests.running import values

WORLD, LENGTH = 3, BLOCK // 12 + 5
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def wrong_results(rank, device):
    everyones = torch.arange(WORLD * WORLD * LENGTH).view(WORLD, WORLD, LENGTH).float() % 1021
    total, wrong = everyones.sum(0), []

    def check(name, expected, call, output=None):
        own = everyones[rank].to(device, copy=True)
        output = own if output is None else torch.zeros(output, device=device)
        call(own, output)
        is_input_kept = output is own or torch.equal(own.cpu(), everyones[rank])
        if not (torch.equal(output.cpu().flatten(), expected.flatten()) and is_input_kept):
            wrong.append(name)

    check("all_reduce", total, lambda own, _: dist.all_reduce(own))
    check("async", total, lambda own, _: dist.all_reduce(own, async_op=True).wait())
    check("broadcast", everyones[1], lambda own, _: dist.broadcast(own, 1))
    size = [WORLD * WORLD, LENGTH]
    check("all_gather", everyones, lambda own, out: all_gather(out, own), size)
    check("reduce_scatter", total[rank], lambda own, out: reduce_scatter(out, own), [1, LENGTH])
    size = [WORLD, LENGTH]
    check("all_to_all", everyones[:, rank], lambda own, out: dist.all_to_all_single(out, own), size)
    return wrong


@pytest.mark.parametrize(
    ("backend", "device"), [("gloo", "cpu"), ("nccl", "cuda"), ("ucc", "cuda"), ("ucc", "cpu")]
)
def test_each_collective_gives_its_values_and_keeps_its_input(backend, device, isolation):
    options = {"backend": backend, "isolation": isolation, "args": (device,)}
    assert values(wrong_results, WORLD, **options) == [[]] * WORLD


def test_a_program_may_forbid_sockets_and_leave_few_descriptors():
    def program(rank):
        dist.all_reduce(large := torch.ones(LENGTH // 2))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 1,) * 2)
        with mock.patch("socket.socket", side_effect=RuntimeError), contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                while True:
                    last = stack.enter_context(open(os.devnull))
            last.close()
            dist.all_reduce(large)
        return large.unique().tolist()

    assert values(program, isolation="process") == [[4.0]] * 2


def open_segments():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum(segments.PATH in link for link in links)


@pytest.mark.skipif(sys.platform != "linux", reason="there is no shared memory")
def test_a_run_leaves_no_shared_memory(isolation):
    def program(rank):
        dist.all_reduce(torch.ones(LENGTH), async_op=True).wait()

    values(program, isolation=isolation)
    gc.collect()
    assert open_segments() == 0
