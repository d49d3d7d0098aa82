"""A correct program gets its values, and no finding, however far its host runs ahead."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

import dryrank
from tests.running import values


def as_a_bound(own):
    count = own[:1].clone()
    dist.all_reduce(count)
    return len(torch.ones(1, 9)[0, :count])


def on_a_new_thread(own):
    dist.all_reduce(own)
    seen = []
    thread = threading.Thread(target=lambda: seen.append(own[0].item()))
    thread.start()
    thread.join()
    return seen[0]


def after_waiting_for_a_later_one(own):
    dist.all_reduce(own, async_op=True)
    dist.all_reduce(own.new_ones(1), async_op=True).wait()
    return (own + 0)[0].item()


def as_the_next_ones_input(own):
    dist.all_reduce(own, async_op=True)
    dist.all_reduce(own, async_op=True).wait()
    return own[0].item() / 2


def from_a_future(own):
    return dist.all_reduce(own, async_op=True).get_future().wait()[0][0].item()


def beside_another_streams_work(own):
    first, second, side = own[:1], own[1:], torch.cuda.Stream()
    with torch.cuda.stream(side):
        dist.all_reduce(first)
    second.add_(torch.ones_like(first))
    view = own.view(-1).detach()
    torch.cuda.current_stream().wait_stream(side)
    return view[0].item()


@pytest.mark.parametrize("backend", ["nccl", "ucc"])
@pytest.mark.parametrize(
    "use",
    [
        as_a_bound,
        on_a_new_thread,
        after_waiting_for_a_later_one,
        as_the_next_ones_input,
        from_a_future,
        beside_another_streams_work,
    ],
)
def test_a_sum_is_there_when_it_is_used(use, backend):
    def program(rank):
        dist.barrier()
        own = torch.full([2], rank + 1).cuda()
        time.sleep(rank)
        return use(own)

    assert values(program, backend=backend) == [3, 3]


def test_the_first_call_has_the_groups_timeout_to_connect():
    def program(rank):
        time.sleep(0 if rank else 400)
        return dist.barrier()

    assert values(program, backend="nccl") == [None, None]


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_a_group_with_a_device_can_have_gloo_beside_it(backend):
    def program(rank):
        dist.init_process_group(backend, device_id=torch.device("cuda", rank))
        total = torch.tensor(rank + 1)
        dist.all_reduce(total, group=dist.new_group(backend="gloo"))
        return total.item()

    assert dryrank.run(program, 2).values == [3, 3]


def test_a_gradient_for_an_edge_and_a_future_for_a_device_are_on_the_gpu():
    def program(rank):
        weight = torch.ones(2, device=rank, requires_grad=True)
        edges = [get_gradient_edge(tensor) for tensor in (weight * 2, weight)]
        future = torch.futures.Future(devices=[weight.device])
        future.set_result(torch.autograd.grad(edges[:1], edges[1:], [torch.ones(2)])[0])
        return future.wait().get_device()

    assert values(program, backend="nccl") == [0, 1]


def test_a_reduction_does_not_make_the_host_wait_for_earlier_operations():
    def program(rank):
        first, second = torch.ones(1).cuda(), torch.ones(1).cuda()
        dist.barrier()
        time.sleep(5 * rank)
        began = time.monotonic()
        dist.all_reduce(first)
        dist.all_reduce(second)
        return time.monotonic() - began < 1, second.item()

    assert values(program, world=2, backend="nccl") == [(True, 2), (True, 2)]
